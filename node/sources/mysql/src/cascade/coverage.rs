//! This module keeps track of which tables the index covers: how they are read into it, and what follows when it does
//! not cover one.

use std::collections::BTreeSet;

use tailrace_change::{Batch, Result, TableName};

use super::Cascades;
use super::entry::Entry;
use super::index::{Coverage, IndexedTable};
use crate::server::Host;

/// The whole index is given up when it holds this many entries that are no longer used, and more of them than of others.
const MOST_GARBAGE: u64 = 1_000_000;

impl Cascades {
    /// One report serves until its fills are done, since the table's repair cannot read it before then.
    pub(super) fn report_uncovered(&mut self, name: &TableName) {
        if self
            .tables
            .get(name)
            .is_none_or(|indexed| indexed.coverage != Coverage::Full)
        {
            self.unfilled.insert(name.clone());
        }
        if self.reported.insert(name.clone()) {
            self.changed.insert(name.clone());
        }
    }

    /// The table and all below it may have changed.
    pub(super) fn invalidate(&mut self, name: &TableName) {
        let mut invalid = self.graph.descendants(name);
        invalid.insert(name.clone());
        for name in &invalid {
            self.forget(name);
        }
        self.changed.extend(invalid);
    }

    pub(super) fn forget(&mut self, name: &TableName) {
        let Some(indexed) = self.tables.remove(name) else {
            return;
        };
        self.sent_at = None;
        if indexed.pending > 0 {
            self.changed.insert(name.clone());
        }
        self.garbage += indexed.rows;
        if self.garbage > MOST_GARBAGE.max(self.tables.values().map(|indexed| indexed.rows).sum()) {
            let tables = std::mem::take(&mut self.tables).into_iter();
            self.changed
                .extend(tables.filter(|(_, indexed)| indexed.pending > 0).map(|(name, _)| name));
            self.spill = None;
            self.garbage = 0;
        }
    }

    /// The table's entries cannot be completed, so it is read again from its start.
    pub(super) fn fill_anew(&mut self, name: &TableName) {
        self.forget(name);
        self.report_uncovered(name);
    }

    pub(super) fn empty(&mut self, name: &TableName) {
        // A truncate may end the table's repair, so the next cascade must be reported again.
        self.reported.remove(name);
        self.forget(name);
        if let Some(fill) = self.begin_fill(name) {
            self.end_fill(name, fill);
        }
    }

    /// A read of the whole table begins. Returns an id if the index wants its rows.
    pub fn begin_fill(&mut self, name: &TableName) -> Option<u32> {
        let is_child = self
            .graph
            .members
            .get(name)
            .is_some_and(|member| !member.keys_to_parents.is_empty());
        let is_full = self
            .tables
            .get(name)
            .is_some_and(|indexed| indexed.coverage == Coverage::Full);
        if !is_child || is_full || self.folder.is_none() {
            return None;
        }
        self.forget(name);
        self.last_id += 1;
        self.tables.insert(
            name.clone(),
            IndexedTable {
                id: self.last_id,
                coverage: Coverage::Filling,
                ..IndexedTable::default()
            },
        );
        Some(self.last_id)
    }

    /// This method adds rows that are as the log has left them by now.
    pub async fn fill(&mut self, host: &Host, fill: u32, batch: &Batch) -> Result<()> {
        let Some(table) = batch.tables.first() else {
            return Ok(());
        };
        if self.tables.get(&table.name).is_none_or(|indexed| indexed.id != fill) {
            return Ok(());
        }
        let Some(entries) = self.entries(host, batch).await? else {
            self.forget(&table.name);
            return Ok(());
        };
        self.edit(|index| entries.iter().try_for_each(|entry| index.put(&table.name, entry)))
    }

    /// This method returns the entries of a batch of one table's rows.
    pub(super) async fn entries(&mut self, host: &Host, batch: &Batch) -> Result<Option<Vec<Entry>>> {
        let Some(table) = batch.tables.first() else {
            return Ok(None);
        };
        let Some(layout) = self.layout(table) else {
            return Ok(None);
        };
        self.learn_key(table);
        let rows = batch.changes.iter().filter_map(|change| batch.after(change));
        let mut entries: Vec<_> = rows.map(|row| layout.entry(row)).collect();
        self.weigh(host, entries.iter_mut().map(|entry| (&table.name, entry)).collect())
            .await?;
        Ok(Some(entries))
    }

    pub fn end_fill(&mut self, name: &TableName, fill: u32) {
        if let Some(indexed) = self.tables.get_mut(name).filter(|indexed| indexed.id == fill) {
            indexed.coverage = Coverage::Full;
            self.stop_waiting_for(name);
        }
    }

    /// The table cannot be read, so its entries are given up and the next cascade is reported again.
    pub fn give_up(&mut self, name: &TableName) {
        self.forget(name);
        self.stop_waiting_for(name);
    }

    fn stop_waiting_for(&mut self, name: &TableName) {
        self.unfilled.remove(name);
        self.release_reported();
    }

    /// A table's repair may read it once it and all above it are filled. A later gap then needs a report of its own.
    fn release_reported(&mut self) {
        let Self {
            graph,
            unfilled,
            reported,
            ..
        } = self;
        reported.retain(|name| graph.ancestry(name).iter().any(|table| unfilled.contains(*table)));
    }

    /// A round reads rows that show all cascades so far.
    pub fn begin_round(&mut self) {
        self.release_reported();
    }

    /// A copy fills the index of the tables that it reads. Those between them, which it does not, are read beside it.
    pub fn fill_uncaptured(&mut self) {
        let is_full = |name| {
            self.tables
                .get(name)
                .is_some_and(|indexed| indexed.coverage == Coverage::Full)
        };
        let between = self
            .graph
            .members
            .iter()
            .filter(|(_, it)| !it.is_captured && !it.keys_to_parents.is_empty());
        let unfilled = between
            .map(|(name, _)| name)
            .filter(|name| self.folder.is_some() && !is_full(*name));
        self.unfilled.extend(unfilled.cloned());
    }

    /// A copy ends the table's repair, so the next cascade must be reported again.
    pub fn record_copy(&mut self, name: &TableName) {
        self.reported.remove(name);
        // The operator may have given the missing grant first.
        if !self.graph.hidden_parents.is_empty() {
            self.read_at = None;
        }
    }

    pub fn unfilled(&self) -> &BTreeSet<TableName> {
        &self.unfilled
    }

    pub fn holds_back_scan(&self, name: &TableName) -> bool {
        self.reported.contains(name)
            && self
                .graph
                .ancestry(name)
                .iter()
                .any(|table| self.unfilled.contains(*table))
    }
}
