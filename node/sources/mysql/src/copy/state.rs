//! How far the copy has come. It is part of every position, so it stays small: tables are taken in a fixed order, and
//! only those under way are listed.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use tailrace_change::TableName;

use super::key::Key;
use super::sealing::{self, Seal};
use crate::executed_set::BinlogPosition;
use crate::table_filter::TableFilter;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct CopyState {
    /// The tables captured so far, by which an edit's additions are found.
    #[serde(default, skip_serializing_if = "Option::is_none", rename = "selection")]
    table_filter: Option<TableFilter>,
    #[serde(default, skip_serializing_if = "Vec::is_empty", rename = "sweeps")]
    pub queues: Vec<CopyQueue>,
    #[serde(default, skip_serializing_if = "Vec::is_empty", serialize_with = "sealing::serialize")]
    pub tables: Vec<TableCopy>,
    /// The id of the last request taken for each table.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    requests: BTreeMap<String, String>,
    /// DDL has named these tables, and the sink has yet to be sent their definitions.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub undefined: BTreeSet<TableName>,
    /// These tables have no key, and their unfinished copy may send rows that the sink has already.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub repeating: BTreeSet<TableName>,
}

/// Tables still to be begun.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct CopyQueue {
    pub tables: TableFilter,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    except: Option<TableFilter>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub after: Option<TableName>,
    /// The sink may hold rows of them that no longer exist.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub replaces: bool,
}

impl CopyQueue {
    pub fn awaits(&self, name: &TableName) -> bool {
        self.tables.contains(name)
            && !self.except.as_ref().is_some_and(|except| except.contains(name))
            && self.after.as_ref().is_none_or(|after| self.turn(after) < self.turn(name))
    }

    /// Those that it has still to begin, in their order.
    pub fn awaited<'a>(&self, names: impl Iterator<Item = &'a TableName>) -> Vec<TableName> {
        let mut awaited: Vec<_> = names.filter(|name| self.awaits(name)).collect();
        awaited.sort_by_cached_key(|name| self.turn(name));
        awaited.into_iter().cloned().collect()
    }

    fn turn<'a>(&self, name: &'a TableName) -> (Reverse<u32>, &'a TableName) {
        (Reverse(self.tables.load_order(name)), name)
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct TableCopy {
    pub name: TableName,
    /// The definition of the key by which `ranges` are bounded; `None` until the table has been looked at.
    pub key: Option<String>,
    /// What is left to read.
    pub ranges: Vec<KeyRange>,
    pub rows: u64,
    /// Only where the copy replaces what the sink holds.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub replacing: Option<Replacing>,
    /// It stands for `key` and `ranges` where the key is hidden, until the table has been looked at again.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sealed: Option<String>,
    /// It is set once the key is known to be hidden.
    #[serde(skip)]
    pub seal: Option<Seal>,
    /// The query that reads a table without a key shows no change that was logged after this place.
    #[serde(skip)]
    pub snapshot_end: Option<BinlogPosition>,
}

impl TableCopy {
    pub fn new(name: TableName, replacing: Option<Replacing>) -> Self {
        Self { name, key: None, ranges: Vec::new(), rows: 0, replacing, sealed: None, seal: None, snapshot_end: None }
    }
}

/// Whether the sink has been told that every row will be sent again.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Replacing {
    Unannounced,
    Announced,
}

/// An empty `after` is the table's start. A bound may be only the key's first columns.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct KeyRange {
    pub after: Key,
    pub upto: Key,
}

impl CopyState {
    pub fn is_active(&self) -> bool {
        !self.queues.is_empty() || !self.tables.is_empty()
    }

    pub fn table_filter(&self) -> Option<&TableFilter> {
        self.table_filter.as_ref()
    }

    pub fn requests(&self) -> &BTreeMap<String, String> {
        &self.requests
    }

    pub fn captures(&self, name: &TableName) -> bool {
        self.table_filter.as_ref().is_some_and(|table_filter| table_filter.contains(name))
    }

    pub fn copy_all(&mut self, tables: TableFilter, replaces: bool) {
        self.queues.push(CopyQueue { tables, except: None, after: None, replaces });
    }

    /// Takes on the pipeline's tables as they now are.
    pub fn select(&mut self, table_filter: TableFilter, copy_additions: bool) {
        self.tables.retain(|table| table_filter.contains(&table.name));
        self.undefined.retain(|name| table_filter.contains(name));
        let earlier = self.table_filter.replace(table_filter.clone());
        if copy_additions && earlier.as_ref().is_some_and(|earlier| *earlier != table_filter) {
            self.queues.push(CopyQueue { tables: table_filter, except: earlier, after: None, replaces: true });
        }
    }

    /// Copies a table from its start.
    pub fn begin(&mut self, name: &TableName, replaces: bool) {
        self.tables.retain(|table| table.name != *name);
        let replacing = replaces.then_some(Replacing::Unannounced);
        self.tables.push(TableCopy::new(name.clone(), replacing));
    }

    fn copy_again(&mut self, name: &TableName) {
        match self.queues.iter_mut().find(|queue| queue.awaits(name)) {
            Some(queue) => queue.replaces = true,
            None => self.begin(name, true),
        }
    }

    /// True if any was new. Each is for one `database.table`.
    pub fn take_requests(&mut self, requests: &BTreeMap<String, String>) -> bool {
        let new: Vec<_> = requests.iter().filter(|(table, id)| self.requests.get(*table) != Some(id)).collect();
        for (table, id) in &new {
            self.requests.insert(table.to_string(), id.to_string());
            let mut splits = table.match_indices('.').map(|(dot, _)| TableName::new(&table[..dot], &table[dot + 1..]));
            if let Some(name) = splits.find(|name| self.captures(name)) {
                self.copy_again(&name);
            }
        }
        !new.is_empty()
    }

    /// The log has changed a table without a key, in the event that ends at `log_position`. Its copy may show that change too.
    pub fn note_keyless_write(&mut self, name: &TableName, log_position: &BinlogPosition) {
        if self.repeating.contains(name) || !self.awaits(name) {
            return;
        }
        let snapshot_end = self.tables.iter().find(|table| table.name == *name).and_then(|it| it.snapshot_end.as_ref());
        if snapshot_end.is_none_or(|end| end.has_reached(log_position)) {
            self.repeating.insert(name.clone());
        }
    }

    /// Whether the table is being copied, or waits for its copy.
    pub fn awaits(&self, name: &TableName) -> bool {
        self.tables.iter().any(|table| table.name == *name) || self.queues.iter().any(|queue| queue.awaits(name))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::table_filter::tests::table_filter;

    fn t(table: &str) -> TableName {
        TableName::new("d", table)
    }

    fn finished(include: &[&str]) -> CopyState {
        let mut state = CopyState::default();
        state.select(table_filter(include, &[]), true);
        assert!(!state.is_active());
        state
    }

    #[test]
    fn an_edit_copies_only_the_tables_that_it_adds() {
        let mut state = finished(&["d.a"]);
        state.select(table_filter(&["d.*"], &[]), true);
        assert_eq!([t("a"), t("b")].map(|name| state.queues[0].awaits(&name)), [false, true]);
    }

    #[test]
    fn a_stored_sweep_goes_on_in_load_order() {
        let queue = r#"{"tables":{"include":[{"database":"d","table":"%","load_order":0},{"database":"d","table":"[y-z]","load_order":2}]},"after":{"database":"d","table":"y"}}"#;
        let opened: CopyQueue = serde_json::from_str(queue).unwrap();
        assert_eq!(opened.awaited([t("a"), t("y"), t("z")].iter()), [t("z"), t("a")]);
        assert_eq!(serde_json::json!(opened).to_string(), queue);
    }

    #[test]
    fn a_request_is_taken_once() {
        let (mut state, requests) = (finished(&["d.*"]), BTreeMap::from([("d.t".into(), "1".into())]));
        assert!(state.take_requests(&requests) && state.is_active());
        state.tables.clear();
        assert!(!state.take_requests(&requests) && !state.is_active());
    }
}
