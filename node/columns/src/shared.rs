//! A pipeline's tasks share the aliases that they have learnt. A new shard has no checkpoint, and its log may begin
//! after the DDL that renamed a hidden column, so it takes them over from the others, by way of the cluster.

use std::collections::{BTreeSet, HashMap};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tailrace_change::{Aliases, TableColumns, TableName};
use tokio::sync::Notify;

use crate::history::ColumnHistory;

/// Shards often name their databases differently, so a former name holds for the table of that name in any database.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum FormerName {
    Column {
        table: String,
        column: String,
        was: String,
    },
    /// With no `database`, the former table was in the same one.
    Table {
        table: String,
        database: Option<String>,
        was: String,
    },
}

/// Each node keeps the aliases that it knows of for a pipeline.
#[derive(Default)]
pub struct SharedAliases {
    state: Mutex<State>,
    news: Notify,
}

#[derive(Default)]
struct State {
    by_table: HashMap<TableName, Aliases>,
    /// The cluster has stored these former names.
    recorded: BTreeSet<FormerName>,
    unrecorded: BTreeSet<FormerName>,
}

impl SharedAliases {
    /// This method returns what this node's tasks know of the table, for their sources to tell a hidden key by.
    pub fn of(&self, table: &TableName) -> Aliases {
        self.state.lock().by_table.get(table).cloned().unwrap_or_default()
    }

    /// This method returns the former names that the cluster has yet to hear of, in the form that it stores.
    pub fn unrecorded(&self) -> BTreeSet<String> {
        self.state
            .lock()
            .unrecorded
            .iter()
            .map(|name| serde_json::json!(name).to_string())
            .collect()
    }

    /// This method wakes one waiter when there is more to record.
    pub async fn news(&self) {
        self.news.notified().await;
    }

    /// The cluster has these former names.
    pub fn mark_recorded(&self, names: &BTreeSet<String>) {
        let mut state = self.state.lock();
        for name in names.iter().filter_map(|name| serde_json::from_str(name).ok()) {
            state.unrecorded.remove(&name);
            state.recorded.insert(name);
        }
    }

    pub(crate) fn add(&self, history: &ColumnHistory) {
        let mut state = self.state.lock();
        for (table, known) in history.tables().filter(|(_, known)| !known.aliases.is_empty()) {
            state
                .by_table
                .entry(table.clone())
                .or_default()
                .extend(known.aliases.clone());
            if known.is_gone {
                continue;
            }
            for name in former_names(table, &known.aliases) {
                if !state.recorded.contains(&name) && state.unrecorded.insert(name) {
                    self.news.notify_one();
                }
            }
        }
    }

    /// This method returns the aliases of a new shard's table. Those of a column that it lacks are left out, since they
    /// would pass a rule off as matched.
    pub(crate) fn inherited_by(&self, own: &TableColumns) -> Aliases {
        let has = |column: &str| own.is_partial || own.columns.iter().any(|name| name.to_lowercase() == column);
        let state = self.state.lock();
        let mut aliases = Aliases::default();
        for name in state.recorded.iter().chain(&state.unrecorded) {
            match name {
                FormerName::Column { table, column, was } if *table == own.name.table && has(column) => {
                    aliases.columns.entry(column.clone()).or_default().insert(was.clone());
                }
                FormerName::Table { table, database, was } if *table == own.name.table => {
                    aliases
                        .tables
                        .insert(TableName::new(database.as_ref().unwrap_or(&own.name.database), was));
                }
                _ => {}
            }
        }
        aliases
    }
}

fn former_names(name: &TableName, aliases: &Aliases) -> impl Iterator<Item = FormerName> {
    let of_table = aliases.tables.iter().map(|was| FormerName::Table {
        table: name.table.clone(),
        database: Some(was.database.clone()).filter(|database| *database != name.database),
        was: was.table.clone(),
    });
    let pairs = aliases
        .columns
        .iter()
        .flat_map(|(column, names)| names.iter().map(move |was| (column, was)));
    let of_column = |(column, was): (&String, &String)| FormerName::Column {
        table: name.table.clone(),
        column: column.clone(),
        was: was.clone(),
    };
    of_table.chain(pairs.map(of_column))
}
