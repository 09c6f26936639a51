//! Turns what a source reports into table states. It does no I/O.

use tailrace_change::{Batch, Cause, ColumnEdit, ControlEvent, Op, State, TableName};

use tailrace_connector::{Checkpointer, Requirements};

use crate::policy::removes_rows;

/// Past this many, the oldest dropped tables are remembered only by their database.
const MOST_DROPPED: usize = 500;
/// Past this many, every new column is taken for one that has come back.
const MOST_FORMER_COLUMNS: usize = 2000;
const ANY_COLUMN: u32 = 0;

pub struct Triggers {
    pub requirements: Requirements,
    pub is_readable: bool,
}

impl Triggers {
    /// Follows a batch's notes and truncates in order. Returns the truncates to add, by the index of their note.
    pub fn follow(&self, batch: &Batch, checkpointer: &mut Checkpointer) -> Vec<(usize, TableName)> {
        // A truncate comes with a table's name alone, so most batches need no look at their changes.
        let has_truncates = batch.tables.iter().any(|table| table.columns.is_empty());
        let changes = if has_truncates { &batch.changes[..] } else { &[] };
        let mut truncates = changes.iter().enumerate().filter(|(_, change)| change.op == Op::Truncate).peekable();
        let mut added = Vec::new();
        for (index, (at, note)) in batch.events.iter().enumerate() {
            while let Some((_, change)) = truncates.next_if(|(place, _)| place < at) {
                self.truncated(checkpointer, &batch.table(change).name);
            }
            added.extend(self.note(checkpointer, note).map(|table| (index, table.clone())));
        }
        truncates.for_each(|(_, change)| self.truncated(checkpointer, &batch.table(change).name));
        added
    }

    pub fn trigger(&self, checkpointer: &mut Checkpointer, table: &TableName, cause: Cause, columns: &[String]) {
        if !self.requirements.events_only {
            let state = checkpointer.tables.repair(table, cause);
            state.columns.extend(columns.iter().map(|column| column.to_lowercase()));
        }
    }

    /// A truncate record is the only way to remove rows from a sink that cannot be read back.
    fn removes_by_truncate(&self) -> bool {
        !self.is_readable && self.requirements.announces_truncates && !self.requirements.events_only
    }

    fn truncated(&self, checkpointer: &mut Checkpointer, table: &TableName) {
        if !self.requirements.applies_truncates && !self.removes_by_truncate() {
            self.trigger(checkpointer, table, Cause::Truncated, &[]);
        } else if !checkpointer.tables.is_parked(table) {
            checkpointer.tables.clear(table);
        }
    }

    /// Returns a table that the sink must be told to empty just before the note.
    fn note<'a>(&self, checkpointer: &mut Checkpointer, note: &'a ControlEvent) -> Option<&'a TableName> {
        match note {
            // The repair that follows such a copy deletes the repeats.
            ControlEvent::Unlogged { table, cause: Cause::Repeated, .. }
                if self.is_readable
                    && checkpointer.tables.get(table).is_some_and(|state| state.causes.contains(&Cause::Copied)) => {}
            ControlEvent::Unlogged { table, cause, columns } => self.trigger(checkpointer, table, *cause, columns),
            ControlEvent::Columns { table, edits } if !self.requirements.events_only => {
                let reused = reused_columns(checkpointer, table, edits);
                if !reused.is_empty() {
                    self.trigger(checkpointer, table, Cause::NewValues, &reused);
                }
            }
            ControlEvent::Dropped(table) if !self.requirements.events_only => dropped(checkpointer, table),
            ControlEvent::Created(table) if take_dropped(checkpointer, table) => {
                if self.removes_by_truncate() {
                    return Some(table);
                }
                self.trigger(checkpointer, table, Cause::Recreated, &[]);
            }
            ControlEvent::Refused { table, why } => checkpointer.tables.park(table, why.clone()),
            ControlEvent::Diverged { table, why } => checkpointer.tables.diverge(table, why.clone()),
            // A sink that can be read back shows after the copy which rows are gone.
            ControlEvent::CopyRequested(table) if !self.is_readable && !self.requirements.applies_truncates => {
                self.trigger(checkpointer, table, Cause::Gap, &[]);
            }
            ControlEvent::CopyStarted(table) => {
                let mut causes = checkpointer.tables.clear(table).map(|state| state.causes).unwrap_or_default();
                causes.retain(|cause| removes_rows(*cause));
                if self.removes_by_truncate() {
                    checkpointer.tables.repair(table, Cause::Copied);
                    return (!causes.is_empty()).then_some(table);
                } else if !self.requirements.applies_truncates {
                    checkpointer.tables.repair(table, Cause::Copied).causes.extend(causes);
                }
            }
            ControlEvent::CopyFinished(table) if !self.requirements.applies_truncates => {
                // A trigger during the copy has made this a repair that the operator did not ask for.
                let state = checkpointer.tables.get(table);
                if state.map_or(self.is_readable, |state| state.causes.contains(&Cause::Copied)) {
                    checkpointer.tables.repair(table, Cause::Copied);
                }
            }
            _ => {}
        }
        None
    }
}

pub fn dropped(checkpointer: &mut Checkpointer, table: &TableName) {
    let mut forgotten = Vec::new();
    if table.table.is_empty() {
        let tables = checkpointer.tables.iter().filter(|state| state.name.database == table.database);
        forgotten.extend(tables.map(|state| state.name.clone()));
        checkpointer.memory_mut().dropped_databases.insert(table.database.clone());
    }
    let mut known: Vec<_> = checkpointer.tables.iter().filter(|state| state.state == State::Dropped).collect();
    if known.len() >= MOST_DROPPED {
        known.sort_by_key(|state| state.since);
        let oldest = known[0].name.clone();
        checkpointer.memory_mut().dropped_databases.insert(oldest.database.clone());
        forgotten.push(oldest);
    }
    for name in forgotten.iter().chain([table]) {
        checkpointer.tables.clear(name);
    }
    checkpointer.tables.enter(table, State::Dropped);
}

/// Returns whether the sink may hold the rows of an earlier table of this name.
fn take_dropped(checkpointer: &mut Checkpointer, table: &TableName) -> bool {
    checkpointer.tables.clear(&TableName::new(&table.database, ""));
    // `CREATE TABLE IF NOT EXISTS` may be reported for a table that is there, whose state must stay.
    let was_dropped = checkpointer.tables.get(table).is_some_and(|state| state.state == State::Dropped);
    if was_dropped {
        checkpointer.tables.clear(table);
    }
    was_dropped || checkpointer.memory().dropped_databases.contains(&table.database)
}

/// Returns the columns that take a name under which the sink may still hold an earlier column's values.
pub fn reused_columns(checkpointer: &mut Checkpointer, table: &TableName, edits: &[ColumnEdit]) -> Vec<String> {
    let checksum = |column: &str| crc32fast::hash(format!("{table}.{}", column.to_lowercase()).as_bytes());
    let former = &mut checkpointer.memory_mut().former_columns;
    for edit in edits {
        match edit {
            ColumnEdit::Dropped(name) => former.insert(checksum(name)),
            ColumnEdit::Renamed { from, to } => {
                from.to_lowercase() != to.to_lowercase() && former.insert(checksum(from))
            }
            // The columns of the table that was replaced are not known, so the empty name stands for them all.
            ColumnEdit::Replaced => former.insert(checksum("")),
            ColumnEdit::Added(_) => false,
        };
    }
    if former.len() > MOST_FORMER_COLUMNS {
        *former = [ANY_COLUMN].into();
    }
    let mut reused = Vec::new();
    for edit in edits {
        if let ColumnEdit::Added(name) | ColumnEdit::Renamed { to: name, .. } = edit
            && (former.remove(&checksum(name)) || former.contains(&checksum("")) || former.contains(&ANY_COLUMN))
        {
            reused.push(name.clone());
        }
    }
    reused
}

#[cfg(test)]
mod tests {
    use super::*;

    fn t(number: usize) -> TableName {
        TableName::new("d", format!("t{number}"))
    }

    fn follow(checkpointer: &mut Checkpointer, note: ControlEvent) {
        Triggers { requirements: Requirements::default(), is_readable: true }
            .follow(&Batch::of_event(note), checkpointer);
    }

    #[test]
    fn no_dropped_table_is_forgotten_however_many_there_are() {
        let mut checkpointer = Checkpointer::default();
        follow(&mut checkpointer, ControlEvent::Created(t(0)));
        assert!(checkpointer.tables.is_empty());
        (0..2000).for_each(|number| follow(&mut checkpointer, ControlEvent::Dropped(t(number))));
        assert_eq!(checkpointer.tables.iter().count(), MOST_DROPPED);
        (0..2000).for_each(|number| follow(&mut checkpointer, ControlEvent::Created(t(number))));
        assert_eq!(checkpointer.tables.iter().filter(|state| state.state == State::Repairing).count(), 2000);
    }

    #[test]
    fn a_swap_during_a_copy_is_not_taken_for_what_the_operator_asked() {
        let mut checkpointer = Checkpointer::default();
        follow(&mut checkpointer, ControlEvent::CopyStarted(t(0)));
        follow(&mut checkpointer, ControlEvent::Unlogged { table: t(0), cause: Cause::Replaced, columns: Vec::new() });
        follow(&mut checkpointer, ControlEvent::CopyFinished(t(0)));
        assert_eq!(checkpointer.tables.get(&t(0)).unwrap().causes, [Cause::Replaced].into());
    }

    #[test]
    fn only_a_column_that_takes_a_former_name_is_a_trigger() {
        let mut checkpointer = Checkpointer::default();
        let mut reuses = |edit| !reused_columns(&mut checkpointer, &t(0), &[edit]).is_empty();
        (0..100).for_each(|number| assert!(!reuses(ColumnEdit::Dropped(format!("c{number}")))));
        assert!(!reuses(ColumnEdit::Added("new".into())));
        assert!(reuses(ColumnEdit::Added("C0".into())));
        assert!(reuses(ColumnEdit::Renamed { from: "new".into(), to: "c1".into() }));
    }
}
