//! The state says how far the copy has come. It is part of every position, so it stays small: tables are taken in a
//! fixed order, and only those under way are listed.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use tailrace_change::{Row, TableName, TableSchema};
use tailrace_connector::TaskSettings;

use crate::encryption::{self, CursorCipher};
use crate::{Filter, Key, KeyRange, LogOffset, TablePatterns, key_of};

/// If more keys than this wait to be read again, the whole table is read again instead.
const MOST_MOVED_KEYS: usize = 10_000;

/// A source stores this in its position. At each start it calls [`select`](Self::select), and at the first one also
/// [`copy_all`](Self::copy_all).
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct CopyState<F = TablePatterns> {
    /// These tables have been captured so far. An edit's additions are found by comparing with it.
    #[serde(rename = "selection", default, skip_serializing_if = "Option::is_none")]
    filter: Option<F>,
    #[serde(rename = "sweeps", default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) queues: Vec<CopyQueue<F>>,
    #[serde(
        default,
        skip_serializing_if = "Vec::is_empty",
        serialize_with = "encryption::serialize"
    )]
    pub(crate) tables: Vec<TableCopy>,
    /// Each table has the id of the last request that was taken for it.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    requests: BTreeMap<String, String>,
    /// Each of these partial copies, with its condition, waits until no other copy of its table is left.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    partial: Vec<(TableName, String)>,
    /// These requests for partial copies have been taken, and the cluster has yet to drop them.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    partial_requests: BTreeSet<String>,
    /// DDL has named these tables, and the sink has yet to be sent their definitions. The source adds to it under
    /// [`AfterEveryChange`](tailrace_connector::Definitions::AfterEveryChange).
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub undefined: BTreeSet<TableName>,
    /// These tables have no key, and their unfinished copy may send rows that the sink has already.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub(crate) repeating: BTreeSet<TableName>,
}

/// A queue stands for the tables that are still to be begun, without listing them.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct CopyQueue<F> {
    tables: F,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    except: Option<F>,
    /// This table was the last to be begun.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub after: Option<TableName>,
    /// The sink may hold rows of these tables that no longer exist.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub replaces: bool,
}

impl<F: Filter> CopyQueue<F> {
    pub fn awaits(&self, name: &TableName) -> bool {
        self.tables.contains(name)
            && !self.except.as_ref().is_some_and(|except| except.contains(name))
            && self
                .after
                .as_ref()
                .is_none_or(|after| self.sort_key(after) < self.sort_key(name))
    }

    /// This method returns the tables that are still to be begun, in their order.
    pub fn awaited<'a>(&self, names: impl Iterator<Item = &'a TableName>) -> Vec<TableName> {
        let mut awaited: Vec<_> = names.filter(|name| self.awaits(name)).collect();
        awaited.sort_by_cached_key(|name| self.sort_key(name));
        awaited.into_iter().cloned().collect()
    }

    fn sort_key<'a>(&self, name: &'a TableName) -> (Reverse<u32>, &'a TableName) {
        (Reverse(self.tables.patterns().load_order(name)), name)
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct TableCopy {
    pub name: TableName,
    /// This is the signature of the key that bounds `ranges`. A table that has not been looked at has none.
    pub key: Option<String>,
    /// These ranges are left to read.
    pub ranges: Vec<KeyRange>,
    pub rows: u64,
    /// Only a copy that replaces the sink's rows has this.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub replacing: Option<Replacing>,
    /// A partial copy sends only the rows that meet this.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub condition: Option<String>,
    /// Where the key is hidden, this stands for `key` and `ranges` until the table has been looked at again.
    #[serde(rename = "sealed", default, skip_serializing_if = "Option::is_none")]
    pub encrypted: Option<String>,
    /// The copy cannot end while it has this.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub moved: Option<MovedRows>,
    /// The cipher is set once the key is known to be hidden.
    #[serde(skip)]
    pub cipher: Option<CursorCipher>,
    /// The query that reads a table without a key shows no change that was logged after this offset.
    #[serde(skip)]
    pub snapshot_end: Option<LogOffset>,
}

impl TableCopy {
    pub fn new(name: TableName, replacing: Option<Replacing>) -> Self {
        Self {
            name,
            key: None,
            ranges: Vec::new(),
            rows: 0,
            replacing,
            condition: None,
            encrypted: None,
            moved: None,
            cipher: None,
            snapshot_end: None,
        }
    }

    /// This method says whether both stand at the same point of the same table's copy.
    pub fn has_cursor_of(&self, other: &Self) -> bool {
        self.name == other.name
            && self.key == other.key
            && self.ranges == other.ranges
            && self.rows == other.rows
            && self.replacing == other.replacing
            && self.condition == other.condition
            && self.encrypted == other.encrypted
    }
}

/// Partial updates have given rows new keys, which may lie in the part of the table that is done.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct MovedRows {
    /// The new keys, oldest first, are not stored since they may be many or hidden. Without them, as after a restart,
    /// the whole table is read again.
    #[serde(skip)]
    pub keys: Option<Vec<Key>>,
}

/// This says whether the sink has been told that every row will be sent again.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Replacing {
    Unannounced,
    Announced,
}

impl<F: Filter> CopyState<F> {
    /// This method says whether any table is being copied, or waits for its copy.
    pub fn is_active(&self) -> bool {
        !self.queues.is_empty() || !self.tables.is_empty() || !self.partial.is_empty()
    }

    /// This method says whether the sink still awaits rows or definitions, so that the task has not caught up.
    pub fn has_work(&self) -> bool {
        self.is_active() || !self.undefined.is_empty()
    }

    pub(crate) fn filter(&self) -> Option<&F> {
        self.filter.as_ref()
    }

    /// This method returns the answer to [`Source::copies_taken`](tailrace_connector::Source::copies_taken).
    pub fn requests(&self) -> &BTreeMap<String, String> {
        &self.requests
    }

    pub fn partial_requests(&self) -> &BTreeSet<String> {
        &self.partial_requests
    }

    pub fn captures(&self, name: &TableName) -> bool {
        self.filter.as_ref().is_some_and(|filter| filter.contains(name))
    }

    /// This method queues all of these tables. `replaces` says that the sink may hold rows of them already.
    pub fn copy_all(&mut self, tables: F, replaces: bool) {
        self.queues.push(CopyQueue {
            tables,
            except: None,
            after: None,
            replaces,
        });
    }

    /// This method takes on the pipeline's present tables. With `copy_additions`, those that an edit has added are
    /// queued.
    pub fn select(&mut self, filter: F, copy_additions: bool) {
        self.tables.retain(|table| filter.contains(&table.name));
        self.undefined.retain(|name| filter.contains(name));
        self.partial.retain(|(name, _)| filter.contains(name));
        let earlier = self.filter.replace(filter.clone());
        if copy_additions && earlier.as_ref().is_some_and(|earlier| *earlier != filter) {
            self.queues.push(CopyQueue {
                tables: filter,
                except: earlier,
                after: None,
                replaces: true,
            });
        }
    }

    /// This method copies a table from its start.
    pub(crate) fn begin(&mut self, name: &TableName, replaces: bool) {
        self.abandon(|table| table == name);
        let replacing = replaces.then_some(Replacing::Unannounced);
        self.tables.push(TableCopy::new(name.clone(), replacing));
    }

    /// This method ends copies that are under way. A partial one begins again later, since `copy_where` may keep its rows
    /// out of the copy that takes its place.
    pub(crate) fn abandon(&mut self, is_abandoned: impl Fn(&TableName) -> bool) {
        let abandoned = self.tables.extract_if(.., |table| is_abandoned(&table.name));
        self.partial
            .extend(abandoned.filter_map(|table| Some((table.name, table.condition?))));
    }

    pub(crate) fn begin_partial_copies(&mut self) {
        for (name, condition) in std::mem::take(&mut self.partial) {
            if self.awaits(&name) {
                self.partial.push((name, condition));
            } else {
                self.tables.push(TableCopy {
                    condition: Some(condition),
                    ..TableCopy::new(name, None)
                });
            }
        }
    }

    /// This method takes on the requests for whole and partial copies. Returns true if any was new.
    pub fn take_all_requests(&mut self, settings: &TaskSettings) -> bool {
        let mut has_new = self.take_requests(&settings.copies);
        self.partial_requests
            .retain(|id| settings.partial_copies.contains_key(id));
        for (id, request) in &settings.partial_copies {
            if self.partial_requests.insert(id.clone()) {
                has_new = true;
                let name = self.captured_as(&request.table);
                self.partial.extend(name.map(|name| (name, request.condition.clone())));
            }
        }
        has_new
    }

    /// A database's name may itself hold a dot.
    fn captured_as(&self, table: &str) -> Option<TableName> {
        let split = |(dot, _): (usize, &str)| TableName::new(&table[..dot], &table[dot + 1..]);
        table.match_indices('.').map(split).find(|name| self.captures(name))
    }

    fn copy_again(&mut self, name: &TableName) {
        match self.queues.iter_mut().find(|queue| queue.awaits(name)) {
            Some(queue) => queue.replaces = true,
            None => self.begin(name, true),
        }
    }

    /// This method takes on requests to copy, each for one `database.table`. Returns true if any was new.
    pub fn take_requests(&mut self, requests: &BTreeMap<String, String>) -> bool {
        let new: Vec<_> = requests
            .iter()
            .filter(|(table, id)| self.requests.get(*table) != Some(id))
            .collect();
        for (table, id) in &new {
            self.requests.insert(table.to_string(), id.to_string());
            if let Some(name) = self.captured_as(table) {
                self.copy_again(&name);
            }
        }
        !new.is_empty()
    }

    /// The log has changed a table without a key, in the event that ends at `offset`. Its copy may show that change too.
    pub fn record_keyless_write(&mut self, name: &TableName, offset: impl Into<LogOffset>) {
        if self.repeating.contains(name) || !self.awaits(name) {
            return;
        }
        let snapshot_end = self.table_mut(name).and_then(|table| table.snapshot_end);
        if snapshot_end.is_none_or(|end| end >= offset.into()) {
            self.repeating.insert(name.clone());
        }
    }

    /// A partial update has given a row the key of this image. A table that is not begun will be read whole anyway.
    pub(crate) fn record_moved_row(&mut self, schema: &TableSchema, before: Row, after: Row) {
        let Some(table) = self.table_mut(&schema.name) else {
            return;
        };
        // Once all ranges are sent, the sink lacks only the rows that are still listed. Listing any other would let
        // steady updates keep the copy from ending.
        let is_read = table.key.is_some() && table.ranges.is_empty();
        let is_awaited = table.moved.as_ref().is_some_and(|moved| match &moved.keys {
            Some(keys) => keys.contains(&key_of(before, schema)),
            None => true,
        });
        if is_read && !is_awaited {
            return;
        }
        let moved = table.moved.get_or_insert(MovedRows { keys: Some(Vec::new()) });
        match &mut moved.keys {
            Some(keys) if keys.len() < MOST_MOVED_KEYS => keys.push(key_of(after, schema)),
            _ => moved.keys = None,
        }
    }

    pub(crate) fn table_mut(&mut self, name: &TableName) -> Option<&mut TableCopy> {
        self.tables.iter_mut().find(|table| table.name == *name)
    }

    /// This method says whether the table is being copied, or waits for its copy.
    pub fn awaits(&self, name: &TableName) -> bool {
        self.tables.iter().any(|table| table.name == *name) || self.queues.iter().any(|queue| queue.awaits(name))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::filter::including;

    fn t(table: &str) -> TableName {
        TableName::new("d", table)
    }

    fn finished(include: &[&str]) -> CopyState {
        let mut state = CopyState::default();
        state.select(including(include), true);
        assert!(!state.is_active());
        state
    }

    #[test]
    fn an_edit_copies_only_the_tables_that_it_adds() {
        let mut state = finished(&["d.a"]);
        state.select(including(&["d.*"]), true);
        assert_eq!(
            [t("a"), t("b")].map(|name| state.queues[0].awaits(&name)),
            [false, true]
        );
    }

    #[test]
    fn a_stored_queue_goes_on_in_load_order() {
        let queue = r#"{"tables":{"include":[{"database":"d","table":"%","load_order":0},{"database":"d","table":"[y-z]","load_order":2}]},"after":{"database":"d","table":"y"}}"#;
        let opened: CopyQueue<TablePatterns> = serde_json::from_str(queue).unwrap();
        assert_eq!(opened.awaited([t("a"), t("y"), t("z")].iter()), [t("z"), t("a")]);
        assert_eq!(serde_json::json!(opened).to_string(), queue);
    }

    #[test]
    fn a_partial_copy_is_taken_once_and_runs_after_a_whole_copy_that_displaces_it() {
        let (mut state, mut settings) = (finished(&["d.*"]), TaskSettings::default());
        let request = tailrace_connector::PartialCopy {
            table: "d.t".into(),
            condition: "id > 5".into(),
        };
        settings.partial_copies.insert("1".into(), request);
        let running = |state: &mut CopyState| {
            state.begin_partial_copies();
            Vec::from_iter(state.tables.iter().map(|table| table.condition.is_some()))
        };
        assert!(state.take_all_requests(&settings));
        assert_eq!(running(&mut state), [true]);

        settings.copies.insert("d.t".into(), "2".into());
        assert!(state.take_all_requests(&settings));
        assert_eq!(running(&mut state), [false]);
        state.tables.clear();
        assert_eq!(running(&mut state), [true]);
        state.tables.clear();
        assert!(!state.take_all_requests(&settings) && !state.is_active());

        state.take_all_requests(&TaskSettings::default());
        assert!(state.partial_requests().is_empty());
    }

    #[test]
    fn a_request_is_taken_once() {
        let (mut state, requests) = (finished(&["d.*"]), BTreeMap::from([("d.t".into(), "1".into())]));
        assert!(state.take_requests(&requests) && state.is_active());
        state.tables.clear();
        assert!(!state.take_requests(&requests) && !state.is_active());
    }
}
