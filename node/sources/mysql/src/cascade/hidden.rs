//! This module handles cascades through a parent whose own foreign keys the account cannot see.
//!
//! Nearly any delete or update in the log may have started one, and nothing says which did. Repairing after each would
//! never end, so the tables below that parent are diverged until the account is given a grant on it.

use std::collections::BTreeMap;

use tailrace_change::{Error, ErrorKind, Op, Result, TableName};

use super::Cascades;
use super::graph::ForeignKeyGraph;
use crate::server::Session;
use crate::table_filter::TableFilter;

/// This function returns an error with its grant for each such parent.
pub async fn missing_grants(session: &mut Session, table_filter: &TableFilter) -> Result<Vec<Error>> {
    let graph = ForeignKeyGraph::read(session, table_filter).await?;
    Ok(graph.hidden_parents.into_iter().map(|parent| parent.why).collect())
}

impl Cascades {
    /// This method records a rows event whose session had foreign keys turned on. A table that is not read has no name
    /// here.
    pub fn record_write(&mut self, table: Option<&TableName>, op: Op) {
        if op == Op::Insert {
            return;
        }
        for parent in &self.graph.hidden_parents {
            // The parent may refer to itself, but the server lets no update cascade back into its own table.
            let is_harmless =
                |table: &TableName| parent.descendants.contains(table) || op == Op::Update && *table == parent.name;
            if table.is_some_and(is_harmless) {
                continue;
            }
            for name in if op == Op::Update {
                &parent.reached_by_updates
            } else {
                &parent.descendants
            } {
                if !self.diverged.contains_key(name) {
                    let Error { cause, fix, .. } = &parent.why;
                    let fix = format!("{fix} Then run `tailrace copy PIPELINE {name} --shard SHARD`.");
                    self.diverged
                        .insert(name.clone(), Error::new(ErrorKind::Blocked, cause.clone(), fix));
                }
            }
        }
    }

    /// This method returns the tables that such a cascade may have changed since the last call.
    pub fn take_diverged(&mut self) -> BTreeMap<TableName, Error> {
        std::mem::take(&mut self.diverged)
    }
}
