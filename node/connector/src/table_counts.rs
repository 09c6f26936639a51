//! A task counts its rows for each table. The counts stay on the node until an operator asks for them.
//!
//! Rows are counted once for each batch, so a row costs no allocation. A table costs a task 32 bytes, since all tasks of a
//! node share its name.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tailrace_change::{Batch, ControlEvent, State, TableName, TableStatus};

/// A batch has this many rows of each of its tables.
pub(crate) type BatchRows = Arc<[(Arc<TableName>, u64)]>;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct TableCount {
    pub table: Arc<TableName>,
    /// The sink holds this many rows durably.
    pub rows: u64,
    pub pending_rows: u64,
    /// The oldest of the pending rows has this age.
    pub oldest_pending: Option<Duration>,
    /// These two are as the table's latest copy has left them.
    pub copied_rows: u64,
    pub estimated_rows: u64,
}

struct Entry {
    table: Arc<TableName>,
    rows: u64,
    copied_rows: u64,
    estimated_rows: u64,
}

/// A batch that is not yet durable was read at this time, and its changes had this age then.
struct Pending {
    read_at: Instant,
    age: Duration,
    rows: BatchRows,
}

#[derive(Default)]
pub(crate) struct TableCounts {
    /// The entries are in the order of their names.
    entries: Vec<Entry>,
    /// The key is the number of the batch's ack. A repair's batches overtake those that wait in the channel.
    pending: BTreeMap<u64, Pending>,
}

/// This function returns how many rows a batch has of the table with each index.
pub(crate) fn rows_by_index(batch: &Batch) -> Vec<u64> {
    let mut rows = vec![0; batch.tables.len()];
    for change in &batch.changes {
        rows[change.table as usize] += u64::from(!change.is_repeat);
    }
    rows
}

impl TableCounts {
    /// This method notes a batch as pending, or replaces its counts. It returns them, if there are any.
    pub fn open(&mut self, ack: u64, batch: &Batch, by_index: Vec<u64>, age: Duration) -> Option<BatchRows> {
        let changed = batch.tables.iter().zip(by_index);
        let deleted = batch.events.iter().filter_map(|(_, event)| match event {
            ControlEvent::Stale { table, rows } => Some((table, rows.len() as u64)),
            _ => None,
        });
        let counted = changed.chain(deleted).filter(|(_, rows)| *rows > 0);
        let rows = Vec::from_iter(counted.map(|(table, rows)| (self.entry(&table.name).table.clone(), rows)));
        let earlier = self.pending.remove(&ack);
        if rows.is_empty() {
            return None;
        }
        let (read_at, age) = earlier.map_or((Instant::now(), age), |it| (it.read_at, it.age));
        let rows = BatchRows::from(rows);
        let pending = Pending {
            read_at,
            age,
            rows: rows.clone(),
        };
        self.pending.insert(ack, pending);
        Some(rows)
    }

    /// The sink has taken only `delivered` of the batch's rows. If that is not all, it has parked some tables.
    pub fn complete(&mut self, ack: u64, rows: &BatchRows, delivered: u64, is_parked: impl Fn(&TableName) -> bool) {
        self.pending.remove(&ack);
        let is_whole = rows.iter().map(|(_, rows)| rows).sum::<u64>() <= delivered;
        for (table, rows) in rows.iter().filter(|(table, _)| is_whole || !is_parked(table)) {
            self.entry(table).rows += rows;
        }
    }

    pub fn forget_pending(&mut self) {
        self.pending.clear();
    }

    /// A dropped table is forgotten once its state has ended, so that tables which come and go leave nothing behind. The
    /// tables of a dropped database have no states of their own, and are forgotten at once.
    pub fn forget_dropped(&mut self, earlier: &[TableStatus], now: &[TableStatus]) {
        let (earlier, now) = (dropped(earlier), dropped(now));
        if earlier == now {
            return;
        }
        let databases = Vec::from_iter(now.difference(&earlier).filter(|name| name.table == "*"));
        self.entries.retain(|Entry { table, .. }| {
            let has_ended = earlier.contains(&**table) && !now.contains(&**table);
            !has_ended && !databases.iter().any(|name| name.database == table.database)
        });
    }

    /// The source has these tables now. Others stay only if they have had rows.
    pub fn list<'a>(&mut self, tables: impl Iterator<Item = &'a TableName>) {
        let tables = BTreeSet::from_iter(tables);
        self.entries
            .retain(|entry| entry.rows > 0 || tables.contains(&*entry.table));
        for table in tables {
            self.entry(table);
        }
    }

    pub fn set_copied(&mut self, table: &TableName, copied_rows: u64, estimated_rows: u64) {
        let entry = self.entry(table);
        entry.copied_rows = copied_rows;
        entry.estimated_rows = estimated_rows.max(copied_rows);
    }

    /// The counts are in the order of their tables' names.
    pub fn read(&self) -> Vec<TableCount> {
        let mut counts = Vec::from_iter(self.entries.iter().map(|entry| TableCount {
            table: entry.table.clone(),
            rows: entry.rows,
            pending_rows: 0,
            oldest_pending: None,
            copied_rows: entry.copied_rows,
            estimated_rows: entry.estimated_rows,
        }));
        for pending in self.pending.values() {
            let age = pending.read_at.elapsed() + pending.age;
            for (table, rows) in pending.rows.iter() {
                if let Ok(index) = counts.binary_search_by(|count| count.table.cmp(table)) {
                    let count = &mut counts[index];
                    count.pending_rows += rows;
                    count.oldest_pending = count.oldest_pending.max(Some(age));
                }
            }
        }
        counts
    }

    fn entry(&mut self, table: &TableName) -> &mut Entry {
        let found = self.entries.binary_search_by(|entry| (*entry.table).cmp(table));
        let index = found.unwrap_or_else(|index| {
            let entry = Entry {
                table: shared_name(table),
                rows: 0,
                copied_rows: 0,
                estimated_rows: 0,
            };
            self.entries.insert(index, entry);
            index
        });
        &mut self.entries[index]
    }
}

fn dropped(statuses: &[TableStatus]) -> BTreeSet<&TableName> {
    let dropped = statuses.iter().filter(|status| status.state == State::Dropped);
    dropped.map(|status| &status.table).collect()
}

/// A task calls this only when it first meets a table.
fn shared_name(table: &TableName) -> Arc<TableName> {
    /// The names come with the count at which the unused ones are next removed.
    static NAMES: Mutex<(BTreeSet<Arc<TableName>>, usize)> = Mutex::new((BTreeSet::new(), 0));
    let (names, limit) = &mut *NAMES.lock();
    if let Some(name) = names.get(table) {
        return name.clone();
    }
    if names.len() >= *limit {
        names.retain(|name| Arc::strong_count(name) > 1);
        *limit = names.len() * 2 + 64;
    }
    let name = Arc::new(table.clone());
    names.insert(name.clone());
    name
}

#[cfg(test)]
mod tests {
    use tailrace_change::{Change, Op, TableSchema, TableState};

    use super::*;
    use crate::{Ack, MemoryPool, Progress};

    fn batch(tables: &[&str]) -> Batch {
        let mut batch = Batch::default();
        for name in tables {
            let table = batch.add_table(&TableSchema::new(TableName::new("d", *name), Vec::new(), Vec::new()));
            batch.changes.push(Change::new(Op::Insert, table, 0, 0));
        }
        batch
    }

    fn issue(progress: &Arc<Progress>, tables: &[&str]) -> Ack {
        let memory = MemoryPool::new(1000).share().reserve_nothing();
        let mut ack = progress.issue(tables.len(), 0, "{}".into(), false, memory);
        ack.count_tables(&batch(tables));
        ack
    }

    fn counts(progress: &Progress) -> Vec<String> {
        let show = |it: &TableCount| format!("{} {}+{}", it.table.table, it.rows, it.pending_rows);
        progress.table_counts().0.iter().map(show).collect()
    }

    #[test]
    fn a_row_is_pending_until_it_is_durable_and_counts_once_if_it_is_read_again() {
        let progress = Arc::<Progress>::default();
        let (first, lost) = (issue(&progress, &["a", "b", "a"]), issue(&progress, &["b"]));
        assert_eq!(counts(&progress), ["a 0+2", "b 0+2"]);
        first.complete();
        assert_eq!(counts(&progress), ["a 2+0", "b 1+1"]);
        drop(lost);
        progress.disconnected();
        assert_eq!(counts(&progress), ["a 2+0", "b 1+0"]);
        issue(&progress, &["b"]).complete();
        assert_eq!(counts(&progress), ["a 2+0", "b 2+0"]);
    }

    #[test]
    fn rows_that_a_filter_or_the_sink_leaves_out_do_not_count() {
        let progress = Arc::<Progress>::default();
        let mut ack = issue(&progress, &["filtered", "kept", "parked"]);
        ack.withhold(1);
        ack.count_tables(&batch(&["kept", "parked"]));
        ack.leave_out(1);
        let parked = TableStatus {
            parked_because: Some("it has no key".into()),
            ..TableState::new(TableName::new("d", "parked"), State::Diverged).status()
        };
        ack.carry([parked].into());
        ack.complete();
        assert_eq!(counts(&progress), ["filtered 0+0", "kept 1+0", "parked 0+0"]);
    }

    #[test]
    fn a_dropped_table_is_forgotten_with_its_state() {
        let progress = Arc::<Progress>::default();
        let dropped = TableState::new(TableName::new("d", "a"), State::Dropped).status();
        for (tables, states) in [(&["a", "b"][..], vec![dropped]), (&[], Vec::new())] {
            let mut ack = issue(&progress, tables);
            ack.carry(states.into());
            ack.complete();
        }
        assert_eq!(counts(&progress), ["b 1+0"]);

        let mut ack = issue(&progress, &["c"]);
        ack.carry([TableState::new(TableName::whole_database("d"), State::Dropped).status()].into());
        ack.complete();
        assert!(counts(&progress).is_empty());
    }

    #[test]
    fn tasks_share_the_names_of_their_tables() {
        let [first, second] = [0; 2].map(|_| {
            let progress = Arc::<Progress>::default();
            issue(&progress, &["shared"]).complete();
            progress.table_counts().0.remove(0).table
        });
        assert!(Arc::ptr_eq(&first, &second));
        assert_eq!(size_of::<Entry>(), 32);
    }
}
