//! The window holds a round's rows back, and follows what the log does to them meanwhile.

use std::collections::{HashMap, HashSet};

use tailrace_change::{Batch, BeforeImage, Change, Op, Row, TableName, Value};

use crate::key::{digest, has_ambiguous_key};
use crate::{CopyState, Filter};

#[derive(Default)]
pub struct Window {
    held: Vec<HeldChunk>,
    /// What was read of these tables is void, mostly since DDL has named them.
    altered: HashSet<TableName>,
    /// A partial update has changed a key of these tables.
    moved: HashSet<TableName>,
    is_open: bool,
    /// A touched row is copied as the log left it, instead of being left to the log.
    keeps_touched: bool,
    /// The window belongs to a reader that runs ahead of the task, and so can merge nothing.
    is_ahead: bool,
}

impl Window {
    /// This method follows a batch's changes from `first` on, which must be committed. It may change `state`, so the
    /// source calls it before it takes the position that goes with the batch.
    #[inline]
    pub fn record_changes<F: Filter>(&mut self, state: &mut CopyState<F>, log: &Batch, first: usize) {
        if !self.is_open && state.tables.is_empty() {
            return;
        }
        for change in &log.changes[first..] {
            let is_whole = match change.op {
                Op::Read | Op::Insert => true,
                Op::Update | Op::Delete => change.before == BeforeImage::Full && !change.is_partial,
                Op::Truncate => false,
            };
            if !is_whole {
                self.record_incomplete(state, log, change);
            }
        }
        self.update_held(log, first);
    }

    /// DDL has named a table or a [whole database](TableName::whole_database). A truncate among the changes needs no call.
    pub fn record_ddl(&mut self, name: &TableName) {
        if self.is_open {
            self.altered.insert(name.clone());
        }
    }

    /// This method follows a change that does not bring both of its rows whole.
    fn record_incomplete<F: Filter>(&mut self, state: &mut CopyState<F>, log: &Batch, change: &Change) {
        let table = log.table(change);
        if change.op == Op::Truncate {
            return self.record_ddl(&table.name);
        }
        // Only whole images tell apart two rows whose keys read the same.
        if has_ambiguous_key(table) || change.is_partial && self.is_ahead {
            self.record_ddl(&table.name);
        }
        if change.is_partial
            && let (Some(before), Some(after)) = (log.before(change), log.after(change))
            && table.key.iter().any(|column| !is_same(before, after, *column))
        {
            state.record_moved_row(table, before, after);
            if self.is_open {
                self.moved.insert(table.name.clone());
            }
        }
    }

    fn update_held(&mut self, log: &Batch, first: usize) {
        let mut buffer = Vec::new();
        for chunk in &mut self.held {
            for change in &log.changes[first..] {
                let name = &log.table(change).name;
                if chunk.batch.tables.first().is_none_or(|copied| copied.name != *name) {
                    continue;
                }
                if !change.is_partial {
                    chunk.follow_whole(log, change, self.keeps_touched, &mut buffer);
                } else if chunk.follow_partial(log, change, &mut buffer).is_none() {
                    self.altered.insert(name.clone());
                }
            }
        }
    }

    pub(crate) fn open(&mut self, keeps_touched: bool) {
        self.is_open = true;
        self.keeps_touched = keeps_touched;
    }

    pub(crate) fn open_ahead(&mut self) {
        self.is_open = true;
        self.is_ahead = true;
    }

    pub(crate) fn close(&mut self) {
        self.is_open = false;
    }

    pub(crate) fn hold(&mut self, batches: Vec<Batch>) {
        self.held = batches.into_iter().map(HeldChunk::new).collect();
    }

    /// This method returns the batches in the order given, with the rows that are still to be sent.
    pub(crate) fn release(&mut self) -> Vec<Batch> {
        self.held.drain(..).map(HeldChunk::release).collect()
    }

    pub(crate) fn take_altered(&mut self) -> HashSet<TableName> {
        std::mem::take(&mut self.altered)
    }

    pub(crate) fn take_moved(&mut self) -> HashSet<TableName> {
        std::mem::take(&mut self.moved)
    }
}

/// This function compares two images of one change as their digests do, for which 0.0 is not -0.0 and NaN is itself.
fn is_same(before: Row, after: Row, column: usize) -> bool {
    match before.get(column) {
        Value::Float(_) | Value::Double(_) => before.repeats(&after, column),
        value => value == after.get(column),
    }
}

/// Only a chunk's own keys are looked for, so a busy log takes no memory here.
struct HeldChunk {
    batch: Batch,
    /// Two keys may read the same, so rows are told apart by all of their values.
    is_ambiguous: bool,
    /// This maps each key's digest to its row. It is made when the log first touches the table.
    untouched: Option<HashMap<u128, usize>>,
    /// A touched row that is still to be sent has its newest image here, as a batch of one. One that is gone has `None`.
    newest: HashMap<u128, Option<Batch>>,
}

impl HeldChunk {
    fn new(batch: Batch) -> Self {
        let is_ambiguous = batch.tables.first().is_some_and(|table| has_ambiguous_key(table));
        Self {
            batch,
            is_ambiguous,
            untouched: None,
            newest: HashMap::new(),
        }
    }

    /// This method marks a key as touched. Returns the index of its copied row, unless it has none or was touched
    /// before.
    fn touch(&mut self, key: u128, buffer: &mut Vec<u8>) -> Option<usize> {
        let batch = &self.batch;
        let untouched = self.untouched.get_or_insert_with(|| {
            let rows = batch.changes.iter().filter_map(|change| batch.after(change));
            let digests = rows.map(|row| digest(row, &batch.tables[0], self.is_ambiguous, buffer));
            digests.enumerate().map(|(index, key)| (key, index)).collect()
        });
        untouched.remove(&key)
    }

    /// This method follows a change that stands for its row, or removes it.
    fn follow_whole(&mut self, log: &Batch, change: &Change, keeps_touched: bool, buffer: &mut Vec<u8>) {
        let mut is_held = false;
        for (row, remains) in [(log.before(change), false), (log.after(change), true)] {
            let Some(row) = row else { continue };
            let key = digest(row, log.table(change), self.is_ambiguous, buffer);
            let follows_held_row = is_held && self.is_ambiguous;
            is_held = self.touch(key, buffer).is_some() || self.newest.contains_key(&key) || follows_held_row;
            if !is_held {
                continue;
            }
            if keeps_touched {
                // The copy may lack columns that the account cannot read. After DDL the whole chunk is void.
                let image = if remains {
                    log.narrowed_to(&self.batch.tables[0], &[*change])
                } else {
                    None
                };
                self.newest.insert(key, image);
            } else {
                self.newest.remove(&key);
            }
        }
    }

    /// This method merges a partial update into its row. Returns `None` if the update lacks one of the chunk's columns.
    fn follow_partial(&mut self, log: &Batch, change: &Change, buffer: &mut Vec<u8>) -> Option<()> {
        let old_key = digest(log.old_key(change)?, log.table(change), self.is_ambiguous, buffer);
        let new_key = digest(log.after(change)?, log.table(change), self.is_ambiguous, buffer);
        if old_key != new_key {
            // What was copied under the new key may be another row that had it before, so that key is read again.
            for key in [old_key, new_key] {
                if self.touch(key, buffer).is_some() || self.newest.contains_key(&key) {
                    self.newest.insert(key, None);
                }
            }
            return Some(());
        }
        let earlier = match (self.touch(new_key, buffer), self.newest.get(&new_key)) {
            (Some(index), _) => self.batch.after(&self.batch.changes[index])?,
            (None, Some(Some(newest))) => only_row(newest)?,
            // The row is not this chunk's to send.
            (None, _) => return Some(()),
        };
        let table = &self.batch.tables[0];
        let narrowed = log.narrowed_to(table, &[*change])?;
        let update = only_row(&narrowed)?;
        let mut merged = Batch::default();
        merged.add_table(table);
        for column in 0..table.columns.len() {
            merged.add_value(match update.get(column) {
                Value::Unchanged => earlier.get(column),
                value => value,
            });
        }
        merged.changes.push(Change::new(Op::Read, 0, 0, 0));
        self.newest.insert(new_key, Some(merged));
        Some(())
    }

    fn release(self) -> Batch {
        let mut batch = self.batch;
        if let Some(untouched) = self.untouched {
            let kept: HashSet<usize> = untouched.into_values().collect();
            let mut indexes = 0..;
            batch
                .changes
                .retain(|_| indexes.next().is_some_and(|index| kept.contains(&index)));
        }
        for row in self.newest.values().flatten().filter_map(only_row) {
            // A chunk's batch has one table and one origin.
            let first_cell = batch.add_row(row);
            batch.changes.push(Change::new(Op::Read, 0, 0, first_cell));
        }
        batch
    }
}

fn only_row(batch: &Batch) -> Option<Row<'_>> {
    batch.after(batch.changes.first()?)
}

#[cfg(test)]
mod tests;
