//! This module decides what a repair may send. It does no I/O.

use std::collections::BTreeSet;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tailrace_change::{Cause, Divergence, TableName};
use tailrace_connector::Requirements;

use crate::compare::Difference;

/// A repair may delete this many rows of any table without a logged reason.
const MOST_DELETES: u64 = 10_000;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum RepairMode {
    /// Tailrace finds the differences and sends them.
    #[default]
    Auto,
    /// The table is `diverged` until you run `tailrace copy`.
    Manual,
}

/// The policy knows this much of a table before any of it is read.
#[derive(Debug, Clone)]
pub struct RepairCase {
    pub table: TableName,
    pub causes: BTreeSet<Cause>,
    pub mode: RepairMode,
    pub requirements: Arc<Requirements>,
    /// The pipeline began without a copy, so the sink is not meant to have every row.
    pub started_without_copy: bool,
}

/// A comparison counts its rows here. Differences in keys that the log has touched count only as `touched`.
#[derive(Debug, Clone, Copy, Default)]
pub struct Counts {
    pub equal: u64,
    pub missing: u64,
    pub extra: u64,
    pub different: u64,
    pub not_unique: u64,
    pub overwritten: u64,
    /// The sink has these rows too, and the log has touched them.
    pub touched: u64,
}

impl Counts {
    pub fn add(&mut self, difference: Difference, rows: u64) {
        let count = match difference {
            Difference::None => &mut self.equal,
            Difference::Missing => &mut self.missing,
            Difference::Extra | Difference::Surplus => &mut self.extra,
            Difference::Different => &mut self.different,
            Difference::NotUnique => &mut self.not_unique,
            Difference::Overwritten => &mut self.overwritten,
        };
        *count += rows;
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Outcome {
    Equal,
    /// Only `repair = "manual"` stands in the way.
    AwaitsOperator,
    HeldBack(Divergence),
    /// The obstacle may go away by itself.
    HeldBackForNow(Divergence),
    Dropped,
}

/// The policy says what to send after a comparison, and which state the table has once that is done.
#[derive(Debug, PartialEq, Eq)]
pub struct Corrections {
    pub sends_missing: bool,
    pub sends_different: bool,
    pub deletes: bool,
    pub outcome: Outcome,
}

/// A sink that cannot be read back gets this in place of [`Corrections`].
#[derive(Debug, PartialEq, Eq)]
pub struct SecondCopy {
    pub truncates: bool,
    pub copies: bool,
    pub outcome: Outcome,
}

/// This function says whether the cause can leave rows in the sink that the source no longer has.
pub fn removes_rows(cause: Cause) -> bool {
    !matches!(
        cause,
        Cause::NewValues | Cause::Restored | Cause::Copied | Cause::Repeated
    )
}

impl RepairCase {
    fn has(&self, causes: &[Cause]) -> bool {
        causes.iter().any(|cause| self.causes.contains(cause))
    }

    fn has_only(&self, causes: &[Cause]) -> bool {
        self.causes.iter().all(|cause| causes.contains(cause))
    }

    pub fn is_asked_for(&self) -> bool {
        self.has(&[Cause::Copied])
    }

    fn may_send(&self) -> bool {
        self.mode == RepairMode::Auto || self.is_asked_for() || self.has(&[Cause::Unblocked])
    }

    /// With `repair = "manual"` a table is read only where it may well be equal.
    pub fn is_worth_reading(&self) -> bool {
        let may_be_equal = |cause: &Cause| {
            matches!(cause, Cause::Recreated | Cause::Restored | Cause::Repeated)
                || *cause == Cause::Truncated && self.requirements.announces_truncates
                || *cause == Cause::NewValues && self.requirements.fills_new_columns
        };
        self.may_send() || self.causes.iter().all(may_be_equal)
    }

    fn copy_command(&self) -> String {
        format!("`tailrace copy PIPELINE {} --shard SHARD`", self.table)
    }

    fn obstacle(&self, cause: impl Into<String>, advice: &str) -> Divergence {
        Divergence {
            cause: cause.into(),
            fix: format!("{advice} {}.", self.copy_command()),
        }
    }

    fn needs_rows_added(&self) -> Outcome {
        let cause = "the sink lacks rows, and a pipeline that started without a copy adds none unasked";
        Outcome::HeldBack(self.obstacle(cause, "Send all of its rows with"))
    }

    fn has_no_key(&self) -> Outcome {
        Outcome::HeldBack(self.obstacle("it has no key, so its rows cannot be told apart", "Send it again with"))
    }

    fn cannot_count_rows(&self, why: &str) -> Outcome {
        Outcome::HeldBack(Divergence {
            cause: format!("it has no key, and {why}"),
            fix: format!(
                "Remove any repeats in the consumers, then run `tailrace accept PIPELINE {} --shard SHARD`.",
                self.table
            ),
        })
    }

    pub fn corrections(&self, is_keyed: bool, counts: Counts) -> Corrections {
        // A database can add or remove one of several equal rows, which a consumer of records cannot.
        let can_mend = is_keyed || self.requirements.replicates;
        let mut corrections = self.corrections_of_untouched(can_mend, counts);
        // Without a key, a row that the log has sent does not say how many like it the sink should have.
        if !can_mend && counts.touched > 0 && corrections.outcome == Outcome::Equal {
            corrections.outcome = self.was_written_meanwhile();
        }
        corrections
    }

    pub fn was_written_meanwhile(&self) -> Outcome {
        let cause = "it has no key, and rows that the sink may have too often were written during the comparison";
        Outcome::HeldBackForNow(self.obstacle(cause, "It is compared again, or run"))
    }

    fn corrections_of_untouched(&self, can_mend: bool, counts: Counts) -> Corrections {
        let nothing = |outcome| Corrections {
            sends_missing: false,
            sends_different: false,
            deletes: false,
            outcome,
        };
        let Counts {
            equal,
            missing,
            extra,
            different,
            not_unique,
            overwritten,
            touched,
        } = counts;
        let collisions = (overwritten > 0).then(|| {
            let cause = format!("{overwritten} of its rows have the key of another shard's or table's row in the sink");
            let advice = "Keep them apart with format.shard_key_field or a route's unique_keys, or remove one of each \
                          pair and run";
            Outcome::HeldBack(self.obstacle(cause, advice))
        });
        if self.is_asked_for() {
            let sends = !self.requirements.events_only;
            let outcome = match collisions {
                Some(held_back) if sends => held_back,
                _ => Outcome::Equal,
            };
            return Corrections {
                sends_missing: sends && can_mend,
                sends_different: sends,
                deletes: true,
                outcome,
            };
        }
        let lacks_rows = missing > 0 && (!self.started_without_copy || self.has(&[Cause::Replaced, Cause::Gap]));
        if !lacks_rows && extra + different + not_unique == 0 {
            return nothing(collisions.unwrap_or(Outcome::Equal));
        }
        if !self.may_send() {
            return nothing(Outcome::AwaitsOperator);
        }
        if !can_mend {
            return nothing(self.has_no_key());
        }
        if not_unique > 0 {
            let cause = format!("its custom key is not unique, as {not_unique} rows repeat one");
            return nothing(Outcome::HeldBack(
                self.obstacle(cause, "Give it a unique key, or send it again with"),
            ));
        }
        let is_removal_logged = self.has(&[Cause::Truncated, Cause::PartitionRemoved]);
        let is_altered = self.has_only(&[Cause::NewValues, Cause::NewKeys]);
        let may_have_new_keys = self.has(&[Cause::NewKeys])
            || is_altered
            || self.has(&[Cause::Replaced, Cause::Gap]) && equal + different == 0;
        if self.started_without_copy && may_have_new_keys && missing > 0 && extra > 0 {
            // Deleting the old keys alone would take rows away that the source still has.
            return nothing(self.needs_rows_added());
        }
        // A row that moves to a new key is not lost.
        let lost = if is_altered {
            extra.saturating_sub(missing)
        } else {
            extra
        };
        let held = equal + different + extra + touched;
        if !is_removal_logged && lost > MOST_DELETES && lost > held / 2 {
            let cause =
                format!("a repair would delete {extra} of its {held} rows, and the source may be what is wrong");
            return nothing(Outcome::HeldBackForNow(
                self.obstacle(cause, "If the source is right, run"),
            ));
        }
        let outcome = match self.started_without_copy && lacks_rows {
            true => self.needs_rows_added(),
            false => collisions.unwrap_or(Outcome::Equal),
        };
        Corrections {
            sends_missing: !self.started_without_copy,
            sends_different: true,
            deletes: true,
            outcome,
        }
    }

    /// This method says whether a stream is better not read. A second copy may have nothing to send. And a truncate is
    /// the surer way to remove rows that have other keys than before, or that the operator wants replaced.
    pub fn prefers_second_copy(&self, is_keyed: bool) -> bool {
        let SecondCopy { copies, outcome, .. } = self.second_copy(is_keyed, "");
        let replaces_rows = self.requirements.announces_truncates && self.has(&[Cause::Copied, Cause::NewKeys]);
        replaces_rows || !copies && outcome == Outcome::Equal
    }

    /// A table's truncate record would also empty another table whose records have the same names.
    pub fn without_truncates(mut self) -> Self {
        Arc::make_mut(&mut self.requirements).announces_truncates = false;
        self
    }

    /// `why` says why the sink cannot be read back.
    pub fn second_copy(&self, is_keyed: bool, why: &str) -> SecondCopy {
        let nothing = |outcome| SecondCopy {
            truncates: false,
            copies: false,
            outcome,
        };
        let is_told = |cause: &Cause| *cause == Cause::Truncated && self.requirements.announces_truncates;
        let has_lost_rows = self.causes.iter().any(|cause| removes_rows(*cause) && !is_told(cause));
        // A copy takes the place of earlier causes, but for those that remove rows. So new values came after it began.
        let has_changed_rows = self.has(&[
            Cause::NewKeys,
            Cause::Replaced,
            Cause::Cascaded,
            Cause::Gap,
            Cause::Restored,
        ]);
        let needs_rows = self.has(&[Cause::NewValues, Cause::Unblocked]) || has_changed_rows && !self.is_asked_for();
        if !has_lost_rows && !needs_rows {
            let may_have_repeats = !is_keyed && self.has(&[Cause::Repeated]);
            return nothing(if may_have_repeats {
                self.cannot_count_rows(why)
            } else {
                Outcome::Equal
            });
        }
        if !self.may_send() {
            return nothing(Outcome::AwaitsOperator);
        }
        let truncates = self.requirements.announces_truncates && (has_lost_rows || !is_keyed);
        if !self.is_asked_for() && (truncates || needs_rows) {
            if self.started_without_copy {
                return nothing(self.needs_rows_added());
            } else if !is_keyed {
                return nothing(self.has_no_key());
            }
        }
        let outcome = match has_lost_rows && !truncates {
            true => Outcome::HeldBack(Divergence {
                cause: format!("rows may be gone that the sink still has, and {why}"),
                fix: format!(
                    "Remove them in the consumers, then run `tailrace accept PIPELINE {} --shard SHARD`.",
                    self.table
                ),
            }),
            false => Outcome::Equal,
        };
        SecondCopy {
            truncates,
            copies: truncates || needs_rows,
            outcome,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn case(causes: &[Cause]) -> RepairCase {
        RepairCase {
            table: TableName::new("d", "t"),
            causes: causes.iter().copied().collect(),
            mode: RepairMode::Auto,
            requirements: Arc::default(),
            started_without_copy: false,
        }
    }

    fn counts(equal: u64, missing: u64, extra: u64) -> Counts {
        Counts {
            equal,
            missing,
            extra,
            ..Counts::default()
        }
    }

    fn deletes(case: &RepairCase, counts: Counts) -> bool {
        case.corrections(true, counts).deletes
    }

    #[test]
    fn a_mass_delete_needs_both_bounds_passed_and_no_logged_reason_to_be_held_back() {
        let swapped = case(&[Cause::Replaced]);
        assert!(deletes(&swapped, counts(0, 0, 10_000)));
        assert!(deletes(&swapped, counts(10_001, 0, 10_001)));
        let held = swapped.corrections(true, counts(10_000, 50_000, 10_001));
        assert!(matches!(held.outcome, Outcome::HeldBackForNow(_)));
        assert!(!held.deletes && !held.sends_missing && !held.sends_different);
        for cause in [Cause::Truncated, Cause::PartitionRemoved, Cause::Copied] {
            assert!(deletes(&case(&[Cause::Replaced, cause]), counts(0, 0, 50_000)));
        }
        assert!(deletes(&case(&[Cause::NewKeys]), counts(0, 50_000, 50_000)));
        assert!(!deletes(&case(&[Cause::NewKeys]), counts(0, 0, 50_000)));
    }

    #[test]
    fn a_pipeline_without_a_copy_gets_no_new_rows_and_loses_none_to_a_new_key() {
        let partial = |cause| RepairCase {
            started_without_copy: true,
            ..case(&[cause])
        };
        let repaired = partial(Cause::PartitionRemoved).corrections(true, counts(1, 5, 2));
        assert!(repaired.deletes && !repaired.sends_missing && repaired.outcome == Outcome::Equal);
        let gap = partial(Cause::Gap).corrections(true, counts(1, 5, 2));
        assert!(gap.deletes && !gap.sends_missing && matches!(gap.outcome, Outcome::HeldBack(_)));
        assert!(!deletes(&partial(Cause::NewKeys), counts(0, 5, 2)));
    }

    #[test]
    fn a_table_without_a_key_is_not_equal_while_it_may_have_a_touched_row_twice() {
        let (truncated, counts) = (
            case(&[Cause::Truncated]),
            Counts {
                equal: 2,
                touched: 2,
                ..Counts::default()
            },
        );
        assert_eq!(truncated.corrections(true, counts).outcome, Outcome::Equal);
        assert!(matches!(
            truncated.corrections(false, counts).outcome,
            Outcome::HeldBackForNow(_)
        ));
    }

    #[test]
    fn a_copy_that_may_have_repeated_rows_is_never_answered_with_another() {
        let repeated = RepairCase {
            requirements: Arc::new(Requirements {
                announces_truncates: true,
                ..Requirements::default()
            }),
            ..case(&[Cause::Repeated])
        };
        for is_keyed in [false, true] {
            let SecondCopy {
                truncates,
                copies,
                outcome,
            } = repeated.second_copy(is_keyed, "it is a stream");
            assert_eq!((truncates, copies, outcome == Outcome::Equal), (false, false, is_keyed));
        }
        assert_eq!(repeated.corrections(false, counts(5, 0, 0)).outcome, Outcome::Equal);
    }

    #[test]
    fn a_sink_that_cannot_be_read_is_told_what_it_can_be() {
        let plan = |case: RepairCase| {
            let SecondCopy {
                truncates,
                copies,
                outcome,
            } = case.second_copy(true, "it is a stream");
            (truncates, copies, outcome == Outcome::Equal)
        };
        let telling = |cause| RepairCase {
            requirements: Arc::new(Requirements {
                announces_truncates: true,
                ..Requirements::default()
            }),
            ..case(&[cause])
        };
        assert_eq!(plan(case(&[Cause::NewValues])), (false, true, true));
        assert_eq!(plan(case(&[Cause::Truncated])), (false, false, false));
        assert_eq!(plan(case(&[Cause::Replaced])), (false, true, false));
        assert_eq!(plan(case(&[Cause::Copied])), (false, false, true));
        assert_eq!(plan(telling(Cause::Truncated)), (false, false, true));
        assert_eq!(plan(telling(Cause::Replaced)), (true, true, true));
    }
}
