use tailrace_change::{Batch, Error, Op, TableSchema, TableStates};

use crate::Ack;

/// A batch travels to its sink together with its ack.
pub struct PendingBatch {
    pub batch: Batch,
    pub ack: Ack,
}

impl PendingBatch {
    /// A sink that takes rows calls this first. It parks each table that the source or `refuse` refuses, removes the
    /// changes of all parked tables, and counts them as left out.
    pub fn park_refused(&mut self, states: &mut TableStates, refuse: impl Fn(&TableSchema) -> Option<Error>) {
        let mut has_rows = vec![false; self.batch.tables.len()];
        for change in &self.batch.changes {
            // A truncate comes with its table's name alone, so there is no schema to judge.
            has_rows[change.table as usize] |= change.op != Op::Truncate;
        }
        for (table, has_rows) in self.batch.tables.iter().zip(has_rows) {
            if has_rows && let Some(why) = table.refusal.clone().or_else(|| refuse(table)) {
                states.park(&table.name, why);
            }
        }
        let is_parked: Vec<bool> = self
            .batch
            .tables
            .iter()
            .map(|table| states.is_parked(&table.name))
            .collect();
        let mut left_out = 0;
        self.batch.retain_changes(|change| {
            let is_parked = is_parked[change.table as usize];
            left_out += usize::from(is_parked && !change.is_repeat);
            !is_parked
        });
        self.ack.leave_out(left_out);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use tailrace_change::{Change, ErrorKind, TableName};

    use super::*;
    use crate::{MemoryPool, Progress};

    #[test]
    fn a_refused_table_is_parked_and_its_changes_are_counted_as_left_out() {
        let mut batch = Batch::default();
        for (name, op) in [
            ("bad", Op::Insert),
            ("good", Op::Insert),
            ("bad_but_only_emptied", Op::Truncate),
        ] {
            let table = batch.add_table(&TableSchema::new(TableName::new("d", name), Vec::new(), Vec::new()));
            batch.changes.push(Change::new(op, table, 0, 0));
        }
        let progress = Arc::<Progress>::default();
        let memory = MemoryPool::new(1 << 20).share().reserve_nothing();
        let ack = progress.issue(3, 0, "{}".into(), false, memory);
        let mut pending = PendingBatch { batch, ack };
        let mut states = TableStates::default();

        pending.park_refused(&mut states, |table| {
            let is_bad = table.name.table.starts_with("bad");
            is_bad.then(|| Error::of(ErrorKind::Unsupported, "it is bad"))
        });

        assert!(states.is_parked(&TableName::new("d", "bad")));
        assert_eq!(
            Vec::from_iter(pending.batch.changes.iter().map(|change| change.table)),
            [1, 2]
        );
        pending.ack.complete();
        let stats = progress.read();
        assert_eq!((stats.left_out, stats.rows_out), (1, 2));
    }
}
