//! This module carries out `tailrace skip`. What follows depends on where the blocker stands.
//!
//! - The source cannot read it. The source passes it, and says so with an event.
//! - The sink has refused it and stopped the task, or its topic can be replayed. The task starts again, and the stage
//!   leaves out the change with that id.
//! - It has parked its table, and the log has gone on. The table is resumed, and a repair sends what it has missed, but
//!   for the row with that key. The log's later changes of the row are delivered as usual.
//!
//! In each case the table's state lists the blocker in the same checkpoint that passes it. That is what makes the table
//! diverged, and what tells the cluster that the request is used up.

use tailrace_change::{Batch, Blocker, Cause, Change, ControlEvent, Extent, Result, State, TableName, TableStates};
use tailrace_connector::{Ack, blocking_row, shown_key};

use super::Stage;

impl Stage {
    /// This method resumes the tables whose blocking rows are to be skipped.
    pub(super) async fn unblock_tables(&mut self) -> Result<()> {
        let task = &self.setup.task;
        if self.task_settings.borrow().skips.is_empty() {
            return Ok(());
        }
        let states = &mut self.checkpointer.tables;
        let in_states = states.iter().filter_map(|state| state.blocker.clone());
        let in_sink = task.progress.read().parked.into_iter().filter_map(|it| it.blocker);
        let is_asked = |blocker: &Blocker| blocker.extent == Extent::Row && task.skips(&blocker.id);
        let mut batch = Batch::default();
        for blocker in Vec::from_iter(in_states.chain(in_sink).filter(|it| is_asked(it))) {
            let Some(table) = blocker
                .tables
                .first()
                .filter(|table| !is_listed(states, table, &blocker))
            else {
                continue;
            };
            let state = states.enter(table, State::Repairing);
            (state.is_parked, state.blocker) = (false, None);
            // A copy that the operator has asked for is still owed.
            let copied = state.causes.get(&Cause::Copied).copied();
            let state = states.repair(table, Cause::Unblocked);
            state.causes.extend(copied.into_iter().chain([Cause::Gap]));
            state.skipped.push((*blocker).clone());
            self.awaited_skips.remove(&blocker.id);
            tracing::warn!("table {table}: the operator has skipped {}", blocker.describe());
            batch.add_event(ControlEvent::Resuming(table.clone()));
        }
        if batch.is_empty() {
            return Ok(());
        }
        self.write_own(batch, 0, None, Ack::expedite).await
    }

    /// This method leaves out the batch's changes that are to be skipped, and records those and what the source has skipped.
    pub(super) async fn skip_changes(&mut self, batch: &mut Batch, is_scan: bool) -> Result<()> {
        let mut skipped = Vec::from_iter(batch.events.iter().filter_map(|(_, event)| match event {
            ControlEvent::Skipped(blocker) => Some((**blocker).clone()),
            _ => None,
        }));
        let states = &self.checkpointer.tables;
        let earlier = |table: &TableName| states.get(table).map_or(&[][..], |state| &state.skipped);
        // A repair reads a skipped row again, and a topic is replayed from before a skipped record.
        let may_return = |blocker: &Blocker| is_scan || blocker.extent == Extent::Record;
        let has_earlier = || {
            batch
                .tables
                .iter()
                .any(|table| earlier(&table.name).iter().any(may_return))
        };
        if !self.awaited_skips.is_empty() || !states.is_empty() && has_earlier() {
            let format = self.setup.format.as_deref();
            let mut is_skipped = |change: &Change| {
                let earlier = earlier(&batch.table(change).name);
                let key = if is_scan {
                    shown_key(batch, change, format)
                } else {
                    None
                };
                if key.is_some() && earlier.iter().any(|it| it.key == key) {
                    return true;
                }
                let Some(blocker) = blocking_row(batch, change, format) else {
                    return false;
                };
                let is_replayed = blocker.extent == Extent::Record && earlier.iter().any(|it| it.id == blocker.id);
                let is_asked = self.awaited_skips.remove(&blocker.id);
                skipped.extend(is_asked.then_some(blocker));
                is_replayed || is_asked
            };
            let is_skipped = Vec::from_iter(batch.changes.iter().map(&mut is_skipped));
            let count = is_skipped.iter().filter(|is_skipped| **is_skipped).count();
            self.setup.task.progress.left_out(count);
            let mut is_skipped = is_skipped.into_iter();
            batch.retain_changes(|_| is_skipped.next() == Some(false));
        }
        for blocker in skipped {
            tracing::warn!("the operator has skipped {}", blocker.describe());
            for table in self.tables_of(&blocker).await? {
                let states = &mut self.checkpointer.tables;
                if !is_listed(states, &table, &blocker) {
                    let tables = vec![table.clone()];
                    let state = states.enter(&table, State::Diverged);
                    state.skipped.push(Blocker {
                        tables,
                        ..blocker.clone()
                    });
                }
                self.diverge_by_skip(&table);
            }
        }
        Ok(())
    }

    /// A repair has found the table equal to its source, or made it so. That has mended all but the skipped rows.
    pub(super) fn end_repair(&mut self, table: &TableName) {
        let states = &mut self.checkpointer.tables;
        let mut skipped = states.get(table).map(|it| it.skipped.clone()).unwrap_or_default();
        skipped.retain(|blocker| blocker.extent == Extent::Row);
        if skipped.is_empty() {
            return drop(states.clear(table));
        }
        let state = states.enter(table, State::Diverged);
        state.skipped = skipped;
        state.causes.clear();
        state.columns.clear();
        self.diverge_by_skip(table);
    }

    fn diverge_by_skip(&mut self, table: &TableName) {
        let name = if table.is_whole_database() {
            "*.*".into()
        } else {
            table.to_string()
        };
        let advice = match self.setup.source.table_source() {
            Some(_) => format!("Once the cause is gone, mend it with `tailrace copy PIPELINE {name} --shard SHARD`."),
            None => format!("Have those rows sent again, and run `tailrace accept PIPELINE {name} --shard SHARD`."),
        };
        self.checkpointer.tables.diverge_by_skip(table, &advice);
    }

    /// One state stands for all tables of a source that cannot list them.
    async fn tables_of(&mut self, blocker: &Blocker) -> Result<Vec<TableName>> {
        let named = &blocker.tables;
        if !named.is_empty() && !named.iter().any(TableName::is_whole_database) {
            return Ok(named.clone());
        } else if self.setup.source.table_source().is_none() {
            return Ok(vec![TableName::whole_database("*")]);
        }
        let captured = self.setup.tables().await?.into_iter().map(|table| table.name.clone());
        let is_concerned = |table: &TableName| named.is_empty() || named.iter().any(|name| name.covers(table));
        Ok(captured.filter(is_concerned).collect())
    }
}

fn is_listed(states: &TableStates, table: &TableName, blocker: &Blocker) -> bool {
    let state = states.get(table);
    state.is_some_and(|state| state.skipped.iter().any(|skipped| skipped.id == blocker.id))
}

/// A reset may read a skipped record again on purpose.
pub(super) fn forget_records(states: &mut TableStates) {
    let skipping = states.iter().filter(|state| !state.skipped.is_empty());
    for (table, state) in Vec::from_iter(skipping.map(|state| (state.name.clone(), state.state))) {
        let skipped = &mut states.enter(&table, state).skipped;
        skipped.retain(|blocker| blocker.extent != Extent::Record);
    }
}
