//! This module chooses the tables that a round works on.

use tailrace_change::TableName;
use tailrace_connector::ScanExtent;

use super::Copier;
use super::planning::FIRST_CHUNK_ROWS;
use crate::schedule::Purpose;
use crate::{ChangeLog, TableReader};

/// One round reads at most this many definitions, and looks keys up in at most this many tables.
const DEFINITIONS_AT_ONCE: usize = 16;
const LOOKUPS_AT_ONCE: usize = 4;
/// A small table takes more round trips to open, in the source and in the sink, than to read. So many share a round.
const SMALL_TABLES_AT_ONCE: usize = 32;

impl<L: ChangeLog, R: TableReader<L>> Copier<L, R> {
    /// A wrong estimate costs only time: the table's first chunk then has the usual ones after it.
    pub(super) fn is_small(&self, name: &TableName) -> bool {
        self.estimates
            .get(name)
            .is_some_and(|rows| *rows < FIRST_CHUNK_ROWS as u64)
    }

    pub(super) fn small_tables_at_once(&self, log: &L) -> usize {
        let allowed = log.sender().task.requirements.tables_at_once;
        let most = allowed.map_or(SMALL_TABLES_AT_ONCE, |most| SMALL_TABLES_AT_ONCE.min(most.get().into()));
        let fitting = self.largest_chunk(log).rows / FIRST_CHUNK_ROWS;
        fitting.min(most).max(self.connections.len())
    }

    pub(super) fn choose_undefined(&self, log: &L) -> Vec<TableName> {
        let ready = log
            .state()
            .undefined
            .iter()
            .filter(|name| !self.schedule.is_paused(name, log.offset()));
        ready.take(DEFINITIONS_AT_ONCE).cloned().collect()
    }

    /// The tables that await look-ups take turns.
    pub(super) fn choose_lookups(&self, log: &L) -> Vec<TableName> {
        let mut pending = self.pending_lookups(log);
        let first = self.rounds as usize * LOOKUPS_AT_ONCE % pending.len().max(1);
        pending.rotate_left(first);
        pending.truncate(LOOKUPS_AT_ONCE);
        pending
    }

    pub(super) fn choose_definition_scans(&self, log: &L) -> Vec<(Purpose, TableName)> {
        let scans = self
            .schedule
            .runnable(log)
            .into_iter()
            .filter(|read| read.extent == ScanExtent::Definition);
        scans
            .take(DEFINITIONS_AT_ONCE)
            .map(|read| (read.purpose, read.progress.name.clone()))
            .collect()
    }

    /// Copies and other reads take turns, and so do the other reads among themselves.
    pub(super) fn choose_reads(&self, log: &L) -> Vec<(Purpose, TableName)> {
        let connections = self.connections.len();
        let tables = log.state().tables.iter();
        let mut ready = Vec::from_iter(tables.filter(|table| !self.schedule.is_paused(&table.name, log.offset())));
        // Planning stops at a failure, so a table that keeps failing must not stand before the others.
        ready.sort_by_key(|table| self.schedule.has_failed(&table.name));
        let small = ready
            .iter()
            .take_while(|table| table.key.is_none() && self.is_small(&table.name));
        let count = small.count().clamp(connections, self.small_tables_at_once(log));
        let copies = Vec::from_iter(
            ready
                .iter()
                .take(count)
                .map(|table| (Purpose::Copy, table.name.clone())),
        );
        let others = self
            .schedule
            .runnable(log)
            .into_iter()
            .filter(|read| read.extent != ScanExtent::Definition);
        let mut others: Vec<_> = others.map(|read| (read.purpose, read.progress.name.clone())).collect();
        let is_turn_of_copies = !copies.is_empty() && self.rounds.is_multiple_of(2);
        if others.is_empty() || self.read_ahead.is_some() || is_turn_of_copies {
            return copies;
        }
        let first = (self.rounds / 2) as usize % others.len();
        others.rotate_left(first);
        others.truncate(connections);
        others
    }
}
