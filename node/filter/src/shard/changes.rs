//! This module leaves in a batch only the changes of the shard's own rows.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use tailrace_change::{Batch, BeforeImage, Cause, Change, ControlEvent, Error, ErrorKind, Op, Result};

use super::{OwnedRows, ShardFilter};
use crate::Evaluator;

/// The cache is cleared at this size, since it gathers old versions.
const MOST_PLANS: usize = 20_000;

pub struct ShardChanges {
    filter: Arc<ShardFilter>,
    plans: HashMap<u64, OwnedRows>,
}

/// A change has one of these consequences, beside being sent or not.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Consequence {
    /// It writes another shard's row.
    Foreign,
    /// It removes rows whose owners only the sink knows.
    Repair(Cause),
    /// It gives a row to another shard under the same key. Two tasks keep no common order.
    Moved,
    Ownerless,
}

impl ShardChanges {
    pub fn new(filter: Arc<ShardFilter>) -> Self {
        Self {
            filter,
            plans: HashMap::new(),
        }
    }

    /// This method returns the id of the batch's last transaction that has inserted or updated another shard's row.
    pub fn apply(&mut self, batch: &mut Batch) -> Result<Option<String>> {
        if self.plans.len() > MOST_PLANS {
            self.plans.clear();
        }
        let is_look_up = matches!(batch.events.first(), Some((_, ControlEvent::Cascaded)));
        let mut evaluator = Evaluator::default();
        let mut consequences = BTreeSet::new();
        let mut foreign = None;
        let mut is_kept = Vec::with_capacity(batch.changes.len());
        for index in 0..batch.changes.len() {
            let change = batch.changes[index];
            let (sent, consequence) = self.judge(&mut evaluator, batch, change, is_look_up)?;
            match consequence {
                Some(Consequence::Foreign) => foreign = batch.origins[change.origin as usize].transaction,
                other => consequences.extend(other.map(|it| (change.table, it))),
            }
            batch.changes[index] = sent.unwrap_or(change);
            is_kept.push(sent.is_some());
        }
        let mut is_kept = is_kept.into_iter();
        batch.retain_changes(|_| is_kept.next() == Some(true));
        for (table, consequence) in consequences {
            let table = batch.tables[table as usize].name.clone();
            let cause = match consequence {
                Consequence::Foreign => continue,
                Consequence::Repair(cause) => {
                    let columns = Vec::new();
                    batch.add_event(ControlEvent::Unlogged { table, cause, columns });
                    continue;
                }
                Consequence::Moved => "an update has moved a row across the shard's `where` and kept its key",
                Consequence::Ownerless => "a change was left out, since the shard's `where` meets a NULL in its row",
            };
            let fix = format!("Put the row on the shard that owns it, and run `tailrace copy PIPELINE {table}`.");
            let why = Error::new(ErrorKind::Unsupported, cause, fix);
            batch.add_event(ControlEvent::Diverged { table, why });
        }
        Ok(foreign.map(|id| batch.text(id).to_owned()))
    }

    /// This method returns what is sent in the change's place.
    fn judge(
        &mut self,
        evaluator: &mut Evaluator,
        batch: &Batch,
        change: Change,
        is_look_up: bool,
    ) -> Result<(Option<Change>, Option<Consequence>)> {
        if change.op == Op::Truncate {
            return Ok((None, Some(Consequence::Repair(Cause::Truncated))));
        }
        let table = batch.table(&change);
        if !self.plans.contains_key(&table.version) {
            self.plans.insert(table.version, self.filter.owned_rows(table)?);
        }
        let plan = &self.plans[&table.version];
        let is_whole = change.before == BeforeImage::Full && !is_look_up;
        let old = batch.before(&change).filter(|_| is_whole || plan.reads_only_key);
        let new = batch.after(&change);
        let owned = old.map(|row| plan.owns(evaluator, row)).transpose()?;
        let owns = new.map(|row| plan.owns(evaluator, row)).transpose()?;
        let keeps_key = || {
            let both = old.zip(new).filter(|_| !table.key.is_empty());
            both.is_some_and(|(old, new)| table.key.iter().all(|column| old.get(*column) == new.get(*column)))
        };
        Ok(match (owned, owns) {
            (None, None) => (None, Some(Consequence::Repair(Cause::Cascaded))),
            (Some(None), _) | (_, Some(None)) => (None, Some(Consequence::Ownerless)),
            (Some(Some(true)) | None, Some(Some(true)) | None) => (Some(change), None),
            (Some(Some(false)), None) => (None, None),
            (Some(Some(false)) | None, Some(Some(false))) => {
                (None, (change.op != Op::Read).then_some(Consequence::Foreign))
            }
            (_, Some(Some(owns))) if keeps_key() => (owns.then_some(change), Some(Consequence::Moved)),
            (_, Some(Some(true))) => {
                let insert = Change {
                    op: Op::Insert,
                    before: BeforeImage::Absent,
                    first_cell: change.first_cell + table.columns.len() as u32,
                    ..change
                };
                (Some(insert), None)
            }
            (_, Some(Some(false))) => {
                let delete = Change {
                    op: Op::Delete,
                    is_partial: false,
                    ..change
                };
                (Some(delete), Some(Consequence::Foreign))
            }
        })
    }
}
