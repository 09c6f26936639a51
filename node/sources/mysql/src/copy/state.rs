//! How far the copy has come. It is part of every position, so it stays small: tables are taken in a fixed order, and
//! only those under way are listed.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use tailrace_change::{ColumnEdit, TableName};

use super::key::Key;
use crate::selection::{Selection, is_shadow};
use crate::sql::Effect;

const MOST_GONE: usize = 32;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct CopyState {
    /// The tables captured so far, by which an edit's additions are found.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    selection: Option<Selection>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub sweeps: Vec<Sweep>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tables: Vec<TableCopy>,
    /// The id of the last request taken for each table.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    requests: BTreeMap<String, String>,
    /// The last captured tables to be dropped or renamed away, whose rows the sink still holds. A dropped database
    /// stands here as a table with no name.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    gone: Vec<TableName>,
    /// Checksums of the last columns to be dropped or renamed away, whose values a mirror may still hold.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    gone_columns: Vec<u32>,
}

/// Tables still to be begun.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Sweep {
    pub tables: Selection,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    except: Option<Selection>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub after: Option<TableName>,
    /// The sink may hold rows of them that no longer exist.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub replaces: bool,
}

impl Sweep {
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
        !self.sweeps.is_empty() || !self.tables.is_empty()
    }

    pub fn captures(&self, name: &TableName) -> bool {
        self.selection.as_ref().is_some_and(|selection| selection.contains(name))
    }

    pub fn copy_all(&mut self, tables: Selection, replaces: bool) {
        self.sweeps.push(Sweep { tables, except: None, after: None, replaces });
    }

    /// Takes on the pipeline's tables as they now are.
    pub fn select(&mut self, selection: Selection, copy_additions: bool) {
        self.tables.retain(|table| selection.contains(&table.name));
        let earlier = self.selection.replace(selection.clone());
        if copy_additions && earlier.as_ref().is_some_and(|earlier| *earlier != selection) {
            self.sweeps.push(Sweep { tables: selection, except: earlier, after: None, replaces: true });
        }
    }

    /// Copies a table from its start.
    pub fn begin(&mut self, name: &TableName, replaces: bool) {
        self.tables.retain(|table| table.name != *name);
        let replacing = replaces.then_some(Replacing::Unannounced);
        self.tables.push(TableCopy { name: name.clone(), key: None, ranges: Vec::new(), rows: 0, replacing });
    }

    fn copy_again(&mut self, name: &TableName) {
        match self.sweeps.iter_mut().find(|sweep| sweep.awaits(name)) {
            Some(sweep) => sweep.replaces = true,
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

    /// Keeps track of the names that are gone. True if the effect puts a new table under one of them.
    fn reuses_name(&mut self, effect: &Effect) -> bool {
        let left = match effect {
            Effect::Dropped(name) | Effect::Renamed { from: name, .. } if self.captures(name) => Some(name.clone()),
            Effect::DroppedDatabase(name) if self.selection.as_ref().is_some_and(|chosen| chosen.touches(name)) => {
                Some(TableName::new(name, ""))
            }
            _ => None,
        };
        if let Some(left) = left.filter(|left| !self.gone.contains(left)) {
            self.gone.drain(..self.gone.len().saturating_sub(MOST_GONE - 1));
            self.gone.push(left);
        }
        let (Effect::Created(name) | Effect::Renamed { to: name, .. }) = effect else { return false };
        let was_gone = self.was_gone(name);
        self.gone.retain(|gone| gone != name);
        was_gone
    }

    pub fn was_gone(&self, name: &TableName) -> bool {
        self.gone.contains(name) || self.gone.contains(&TableName::new(&name.database, ""))
    }

    /// The same for a table's columns.
    pub fn reuses_column(&mut self, table: &TableName, edits: &[ColumnEdit]) -> bool {
        let checksum = |column: &str| crc32fast::hash(format!("{table}.{}", column.to_lowercase()).as_bytes());
        for edit in edits {
            if let ColumnEdit::Dropped(name) | ColumnEdit::Renamed { from: name, .. } = edit {
                self.gone_columns.drain(..self.gone_columns.len().saturating_sub(MOST_GONE - 1));
                self.gone_columns.push(checksum(name));
            }
        }
        edits.iter().any(|edit| match edit {
            ColumnEdit::Added(name) | ColumnEdit::Renamed { to: name, .. } => {
                self.gone_columns.contains(&checksum(name))
            }
            _ => false,
        })
    }

    /// Arranges to copy the tables that a statement filled or emptied without row events. If the pipeline `copies` nothing by
    /// itself, it returns them instead.
    pub fn follow_ddl(&mut self, effects: &[Effect], copies: bool) -> Vec<TableName> {
        let renamed_away = |name: &TableName| {
            effects.iter().any(|effect| matches!(effect, Effect::Renamed { from, .. } if from == name))
        };
        let mut uncopied = Vec::new();
        for effect in effects {
            let reuses_name = self.reuses_name(effect);
            let (name, has_same_rows) = match effect {
                Effect::Created(name) if reuses_name => (name, false),
                // An online schema change swaps in a shadow that holds the same rows.
                Effect::Renamed { from, to } => (to, is_shadow(from) && renamed_away(to)),
                Effect::RowsSwapped(name) => (name, false),
                _ => continue,
            };
            if self.tables.iter().any(|table| table.name == *name) {
                self.begin(name, true);
            } else if self.captures(name) && !has_same_rows {
                if copies { self.copy_again(name) } else { uncopied.push(name.clone()) }
            }
        }
        uncopied
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::selection::tests::selection;

    fn t(table: &str) -> TableName {
        TableName::new("d", table)
    }

    fn finished(include: &[&str]) -> CopyState {
        let mut state = CopyState::default();
        state.select(selection(include, &[]), true);
        assert!(!state.is_active());
        state
    }

    fn rename(from: &str, to: &str) -> Effect {
        Effect::Renamed { from: t(from), to: t(to) }
    }

    #[test]
    fn an_edit_copies_only_the_tables_that_it_adds() {
        let mut state = finished(&["d.a"]);
        state.select(selection(&["d.*"], &[]), true);
        assert_eq!([t("a"), t("b")].map(|name| state.sweeps[0].awaits(&name)), [false, true]);
    }

    #[test]
    fn a_renamed_table_is_copied_and_an_online_swap_is_not() {
        let mut state = finished(&["d.*"]);
        state.follow_ddl(&[rename("t", "_t_del"), rename("_t_gho", "t")], true);
        assert!(!state.is_active());
        assert_eq!(state.follow_ddl(&[rename("t", "u")], false), [t("u")]);
        state.follow_ddl(&[rename("t", "u")], true);
        assert_eq!(state.tables[0].name, t("u"));
    }

    #[test]
    fn only_a_table_that_takes_an_earlier_ones_name_is_copied_when_it_is_created() {
        let mut state = finished(&["d.*"]);
        let mut uncopied = |effect| state.follow_ddl(&[effect], false);
        assert_eq!(uncopied(Effect::Created(t("t"))), []);
        assert_eq!(uncopied(Effect::Dropped(t("t"))), []);
        assert_eq!(uncopied(Effect::Created(t("t"))), [t("t")]);
        assert_eq!(uncopied(Effect::Created(t("t"))), []);
        assert_eq!(uncopied(Effect::DroppedDatabase("d".into())), []);
        assert_eq!(uncopied(Effect::Created(t("u"))), [t("u")]);
        (0..100).for_each(|number| drop(uncopied(Effect::Dropped(t(&number.to_string())))));
        assert_eq!(state.gone.len(), MOST_GONE);
    }

    #[test]
    fn a_stored_sweep_goes_on_in_load_order() {
        let sweep = r#"{"tables":{"include":[{"database":"d","table":"%","load_order":0},{"database":"d","table":"[y-z]","load_order":2}]},"after":{"database":"d","table":"y"}}"#;
        let opened: Sweep = serde_json::from_str(sweep).unwrap();
        assert_eq!(opened.awaited([t("a"), t("y"), t("z")].iter()), [t("z"), t("a")]);
        assert_eq!(serde_json::json!(opened).to_string(), sweep);
    }

    #[test]
    fn a_request_is_taken_once() {
        let (mut state, requests) = (finished(&["d.*"]), BTreeMap::from([("d.t".into(), "1".into())]));
        assert!(state.take_requests(&requests) && state.is_active());
        state.tables.clear();
        assert!(!state.take_requests(&requests) && !state.is_active());
    }
}
