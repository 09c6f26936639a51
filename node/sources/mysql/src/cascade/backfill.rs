//! This module brings into the index the rows that a parent's new key has carried past a fill.
//!
//! While a child is being read into the index, an update of its parent may move rows from the part that is still to be
//! read into the part that is done. Beginning the fill again would never end under frequent updates, so those rows are
//! read by their new value instead.

use std::collections::HashSet;

use tailrace_change::{Batch, Result, TableName, TableSchema};

use super::Cascades;
use super::entry::{Entry, Field, literal};
use super::graph::{Action, ColumnId, ForeignKey, ForeignKeyGraph};
use crate::server::Host;
use crate::sql::quote;

const VALUES_AT_ONCE: usize = 200;

/// The rows that the index may lack have these values in some of a child's columns.
#[derive(Debug, Clone)]
pub struct Unindexed(Vec<Field>);

impl Unindexed {
    /// This function returns what the key passes on to its child from these fields of the parent.
    fn inherited(key: &ForeignKey, parent: &[Field]) -> Self {
        let inherit = |(column, referenced): (&ColumnId, &ColumnId)| {
            let field = parent.iter().find(|field| field.column == *referenced)?;
            Some(Field {
                column: *column,
                ..field.clone()
            })
        };
        Self(key.columns.iter().zip(&key.referenced).filter_map(inherit).collect())
    }

    /// This function returns the rows that a parent's new values may have reached through the key, in each table below
    /// it.
    pub fn below<'a>(graph: &'a ForeignKeyGraph, key: usize, parent: &Entry) -> Vec<(&'a TableName, Self)> {
        let mut seen = HashSet::new();
        let mut reached = Vec::new();
        let mut open = vec![(key, parent.0.clone())];
        while let Some((index, fields)) = open.pop() {
            let key = &graph.keys[index];
            let rows = Self::inherited(key, &fields);
            // A reference that has become NULL refers to nothing, so no later cascade can miss its row.
            let has_value = key.on_update == Action::Cascade && rows.0.iter().any(|field| !field.is_null());
            if !has_value || !seen.insert((index, Vec::from_iter(rows.0.iter().map(|field| field.column)))) {
                continue;
            }
            let keys_from_children = graph.keys_from_children(&key.child);
            open.extend(keys_from_children.iter().map(|lower| (*lower, rows.0.clone())));
            reached.push((&key.child, rows));
        }
        reached
    }

    /// This method says whether some of these rows may be the children of this parent.
    pub fn may_refer_to(&self, key: &ForeignKey, parent: &Entry) -> bool {
        let children = Self::inherited(key, &parent.0);
        let conflicts = |ours: &Field| {
            children
                .0
                .iter()
                .any(|it| it.column == ours.column && it.weight != ours.weight)
        };
        !self.0.iter().any(conflicts)
    }
}

/// A refill is a query for some of a table's unindexed rows.
pub struct BackfillQuery {
    pub table: TableName,
    pub condition: String,
    /// The table has this id in the index, and the query covers `count` of its oldest values.
    id: u32,
    count: usize,
}

impl Cascades {
    pub fn awaits_refill(&self, name: &TableName) -> bool {
        self.tables
            .get(name)
            .is_some_and(|indexed| !indexed.unindexed.is_empty())
    }

    /// This method returns `None` if no query can be trusted to find the rows, and the table is then read anew.
    pub fn begin_refill(&mut self, table: &TableSchema) -> Option<BackfillQuery> {
        let indexed = self.tables.get(&table.name)?;
        let values = &indexed.unindexed[..indexed.unindexed.len().min(VALUES_AT_ONCE)];
        let (id, count) = (indexed.id, values.len());
        let matches = |rows: &Unindexed| {
            let terms: Option<Vec<_>> = rows.0.iter().map(|field| self.term(table, field)).collect();
            Some(terms?.join(" AND "))
        };
        let Some(alternatives) = values.iter().map(matches).collect::<Option<Vec<_>>>() else {
            self.fill_anew(&table.name);
            return None;
        };
        Some(BackfillQuery {
            table: table.name.clone(),
            condition: format!("WHERE {}", alternatives.join(" OR ")),
            id,
            count,
        })
    }

    fn term(&self, table: &TableSchema, field: &Field) -> Option<String> {
        let column = table
            .columns
            .iter()
            .find(|column| ColumnId::of(&column.name) == field.column)?;
        if field.is_null() {
            return Some(format!("{} IS NULL", quote(&column.name)));
        }
        // In other character sets, text may not survive the way back from Unicode.
        let collation = self.graph.members.get(&table.name)?.columns.get(&field.column)?;
        let is_unicode = collation
            .as_ref()
            .is_some_and(|it| it.charset.starts_with("utf8") || it.charset == "latin1");
        if !is_unicode && field.text().is_some_and(|text| !text.is_ascii()) {
            return None;
        }
        let value = field.decode(&column.kind)?;
        Some(format!("{} = {}", quote(&column.name), literal(value)))
    }

    /// `found` holds the rows that the query gave and that the log has not touched since. A cascade that has reached
    /// them meanwhile has asked for another refill, which corrects them.
    pub async fn end_refill(
        &mut self,
        host: &Host,
        backfill: BackfillQuery,
        found: &Batch,
        is_whole: bool,
    ) -> Result<()> {
        let Some(indexed) = self
            .tables
            .get_mut(&backfill.table)
            .filter(|indexed| indexed.id == backfill.id)
        else {
            return Ok(());
        };
        if !is_whole {
            self.fill_anew(&backfill.table);
            return Ok(());
        }
        indexed.unindexed.drain(..backfill.count);
        self.fill(host, backfill.id, found).await
    }
}
