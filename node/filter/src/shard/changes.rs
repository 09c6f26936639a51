//! This module leaves in a batch only the changes of the shard's own rows.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use tailrace_change::{Batch, BeforeImage, Cause, Change, ControlEvent, Error, ErrorKind, Op, Result, Row};

use super::{OwnedRows, ShardFilter};
use crate::Evaluator;

/// The cache is cleared at this size, since it gathers old versions.
const MOST_PLANS: usize = 20_000;

pub struct ShardChanges {
    filter: Arc<ShardFilter>,
    others: Option<Arc<OtherShards>>,
    plans: HashMap<u64, Plan>,
}

/// The filters of a key space's other shards show a row that no shard owns, or that two do.
pub struct OtherShards {
    pub filters: Vec<ShardFilter>,
    /// A row that no filter takes may then be of another key space.
    pub has_other_key_spaces: bool,
}

struct Plan {
    own: OwnedRows,
    /// A filter that does not fit the table has `None`. Its own shard reports that.
    others: Vec<Option<OwnedRows>>,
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
    Gap,
    Overlap,
}

impl ShardChanges {
    pub fn new(filter: Arc<ShardFilter>) -> Self {
        Self {
            filter,
            others: None,
            plans: HashMap::new(),
        }
    }

    /// With the others, a write of a row that has no owner or two makes its table diverged.
    pub fn among(self, others: Option<Arc<OtherShards>>) -> Self {
        Self { others, ..self }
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
            let is_owned = sent.is_some_and(|sent| sent.op != Op::Delete);
            if matches!(change.op, Op::Insert | Op::Update)
                && (is_owned || matches!(consequence, Some(Consequence::Foreign | Consequence::Moved)))
                && let Some(row) = batch.after(&change)
                && let Some(fault) = self.count_owners(&mut evaluator, batch.table(&change).version, row, is_owned)
            {
                consequences.insert((change.table, fault));
            }
            batch.changes[index] = sent.unwrap_or(change);
            is_kept.push(sent.is_some());
        }
        let mut is_kept = is_kept.into_iter();
        batch.retain_changes(|_| is_kept.next() == Some(true));
        for (table, consequence) in consequences {
            let table = batch.tables[table as usize].name.clone();
            let move_row = "Put the row on the shard that owns it";
            let (cause, fix) = match consequence {
                Consequence::Foreign => continue,
                Consequence::Repair(cause) => {
                    let columns = Vec::new();
                    batch.add_event(ControlEvent::Unlogged { table, cause, columns });
                    continue;
                }
                Consequence::Moved => (
                    "an update has moved a row across the shard's `where` and kept its key",
                    move_row,
                ),
                Consequence::Ownerless => (
                    "a change was left out, since the shard's `where` meets a NULL in its row",
                    move_row,
                ),
                Consequence::Gap => (
                    "a change was left out, since its row meets the `where` of no shard of the key space",
                    "List a shard with this `key_space` and a `where` for such rows",
                ),
                Consequence::Overlap => (
                    "a change is sent twice, since its row meets the `where` of two shards of the key space",
                    "Replace those shards with ones whose conditions do not overlap",
                ),
            };
            let fix = format!("{fix}, and run `tailrace copy PIPELINE {table}`.");
            let why = Error::new(ErrorKind::Unsupported, cause, fix);
            batch.add_event(ControlEvent::Diverged { table, why });
        }
        Ok(foreign.map(|id| batch.text(id).to_owned()))
    }

    /// A filter that cannot judge the row may own it, so it rules out a gap and shows no overlap.
    fn count_owners(&self, evaluator: &mut Evaluator, version: u64, row: Row, is_owned: bool) -> Option<Consequence> {
        let may_be_foreign = self.others.as_ref()?.has_other_key_spaces;
        let others = self.plans.get(&version)?.others.iter();
        let mut answers = others.map(|other| other.as_ref()?.owns(evaluator, row).ok()?);
        if is_owned {
            answers.any(|it| it == Some(true)).then_some(Consequence::Overlap)
        } else {
            (!may_be_foreign && answers.all(|it| it == Some(false))).then_some(Consequence::Gap)
        }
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
            let own = self.filter.owned_rows(table)?;
            let filters = self.others.iter().flat_map(|others| &others.filters);
            let others = filters.map(|filter| filter.owned_rows(table).ok()).collect();
            self.plans.insert(table.version, Plan { own, others });
        }
        let plan = &self.plans[&table.version].own;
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
