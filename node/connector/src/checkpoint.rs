//! A checkpoint stores a task's position, table states and warnings, in the same form in every sink.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use tailrace_change::{Cause, Error, ErrorKind, Result, State, TableState, TableStates, TableStatus};

use crate::{Ack, CheckpointMetadata, Progress, WarningList};

const VERSION: u32 = 1;

#[derive(Deserialize)]
struct Versioned {
    version: u32,
}

#[derive(Deserialize)]
struct Stored<'a> {
    reset: Option<String>,
    #[serde(default)]
    reset_number: u64,
    #[serde(default)]
    #[serde(rename = "provenance")]
    metadata: CheckpointMetadata,
    #[serde(default)]
    tables: Vec<TableState>,
    #[serde(default)]
    repair: RepairMemory,
    #[serde(default)]
    warnings: WarningList,
    #[serde(borrow)]
    position: &'a RawValue,
}

/// Repair must remember this beside the table states.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct RepairMemory {
    /// It names the layout of the keys that the task has written.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub keys: Option<String>,
    /// Each table has the id of the last `accept` that was carried out for it.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub accepted: BTreeMap<String, String>,
    /// These are checksums of the columns that are gone, whose values the sink may still hold under their names.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub former_columns: BTreeSet<u32>,
    /// Any table of these databases may have been dropped, with no state to say so.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub dropped_databases: BTreeSet<String>,
    /// The task has learnt this of the columns that rules hide.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub columns: Option<serde_json::Value>,
}

/// An operator orders a task with this to go on from another position.
#[derive(Clone, Copy)]
pub struct Reset<'a> {
    pub id: &'a str,
    pub position: &'a str,
    pub number: u64,
    /// The reset came with a backup, so later ones may have been used since.
    pub is_restored: bool,
}

/// A task goes on from this.
pub struct Resumed {
    pub checkpointer: Checkpointer,
    pub position: Option<String>,
    /// A reset has taken the place of a position that the task had reached.
    pub has_jumped: bool,
    /// The operator has asked for a copy of every table, beside a log that goes on.
    pub is_copied_again: bool,
}

/// This type builds one task's checkpoints. Whatever is done to the states before [`Self::seal`] is stored with that
/// batch.
#[derive(Default)]
pub struct Checkpointer {
    /// The checkpoint names the last reset that took effect, so that each does so once.
    reset: Option<String>,
    reset_number: u64,
    metadata: CheckpointMetadata,
    pub tables: TableStates,
    memory: RepairMemory,
    warnings: Arc<WarningList>,
    /// All but the position is rendered only once for each revision of the states.
    rendered: Option<Rendered>,
}

struct Rendered {
    revision: u64,
    opening: String,
    statuses: Arc<[TableStatus]>,
}

impl Checkpointer {
    pub fn resume(stored: Option<&str>, reset: Option<Reset>) -> Result<Resumed> {
        let is_reset_taken = |reset: &Reset| stored.is_some_and(|stored| stored.contains(reset.id));
        let read = match stored.map(read).transpose() {
            // A reset is the way past a damaged checkpoint, unless a newer release took that reset long ago.
            Err(_) if reset.is_some_and(|reset| !is_reset_taken(&reset)) => None,
            read => read?,
        };
        let mut checkpointer = Self::default();
        let mut position = None;
        if let Some(read) = read {
            position = Some(read.position.get().to_owned());
            checkpointer = Self {
                reset: read.reset,
                reset_number: read.reset_number,
                metadata: read.metadata,
                tables: read.tables.into_iter().collect(),
                memory: read.repair,
                warnings: Arc::new(read.warnings),
                rendered: None,
            };
        }
        let reset = reset.filter(|reset| !checkpointer.has_used(reset));
        if let Some(reset) = reset {
            checkpointer.reset = Some(reset.id.to_owned());
            checkpointer.reset_number = reset.number;
            position = Some(reset.position.to_owned());
        }
        Ok(Resumed {
            checkpointer,
            position,
            has_jumped: reset.is_some() && stored.is_some(),
            is_copied_again: false,
        })
    }

    /// This method returns a checkpoint at the position, for a shard that goes on from this one and from the others.
    pub fn joined_with(mut self, others: &[Self], position: &str) -> String {
        let mut states = BTreeMap::new();
        for state in [&self].into_iter().chain(others).flat_map(|it| it.tables.iter()) {
            let known = states.entry(state.name.clone());
            known
                .and_modify(|known| join_states(known, state.clone()))
                .or_insert_with(|| state.clone());
        }
        self.tables = states.into_values().collect();
        for other in others {
            self.metadata.numbering.join(other.metadata.numbering);
            let memory = &mut self.memory;
            memory.former_columns.extend(&other.memory.former_columns);
            memory
                .dropped_databases
                .extend(other.memory.dropped_databases.iter().cloned());
        }
        self.rendered = None;
        self.at(position)
    }

    /// Numbers count only for a restored reset, since another cluster numbers its own from the start.
    pub fn has_used(&self, reset: &Reset) -> bool {
        let is_overtaken = reset.is_restored && reset.number <= self.reset_number;
        self.reset
            .as_deref()
            .is_some_and(|last| last == reset.id || is_overtaken)
    }

    pub fn metadata(&self) -> &CheckpointMetadata {
        &self.metadata
    }

    pub fn metadata_mut(&mut self) -> &mut CheckpointMetadata {
        self.rendered = None;
        &mut self.metadata
    }

    /// This method hands the stored warnings to the task. It must come before the first checkpoint is sealed.
    pub fn restore_warnings(&self, progress: &Progress) {
        progress.restore_warnings(&self.warnings);
    }

    pub fn memory(&self) -> &RepairMemory {
        &self.memory
    }

    pub fn memory_mut(&mut self) -> &mut RepairMemory {
        self.rendered = None;
        &mut self.memory
    }

    pub fn statuses(&mut self) -> Arc<[TableStatus]> {
        self.render().statuses.clone()
    }

    /// This method returns the checkpoint just after the `Ack`'s batch. The states are reported once the `Ack` is
    /// complete.
    pub fn seal(&mut self, ack: &mut Ack) -> String {
        let warnings = ack.warnings();
        if !Arc::ptr_eq(&warnings, &self.warnings) {
            self.warnings = warnings;
            self.rendered = None;
        }
        ack.carry(self.statuses());
        self.at(ack.position())
    }

    fn at(&mut self, position: &str) -> String {
        [&self.render().opening, position, "}"].concat()
    }

    fn render(&mut self) -> &Rendered {
        let revision = self.tables.revision();
        self.rendered.take_if(|rendered| rendered.revision != revision);
        self.rendered.get_or_insert_with(|| {
            let mut opening = format!(r#"{{"version":{VERSION},"reset":{},"#, serde_json::json!(self.reset));
            if self.reset_number > 0 {
                opening += &format!(r#""reset_number":{},"#, self.reset_number);
            }
            if self.metadata != CheckpointMetadata::default() {
                opening += &format!(r#""provenance":{},"#, serde_json::json!(self.metadata));
            }
            if !self.tables.is_empty() {
                opening += &format!(r#""tables":{},"#, serde_json::json!(Vec::from_iter(self.tables.iter())));
            }
            if self.memory != RepairMemory::default() {
                opening += &format!(r#""repair":{},"#, serde_json::json!(self.memory));
            }
            if !self.warnings.list.is_empty() {
                opening += &format!(r#""warnings":{},"#, serde_json::json!(*self.warnings));
            }
            opening += r#""position":"#;
            Rendered {
                revision,
                opening,
                statuses: self.tables.iter().map(TableState::status).collect(),
            }
        })
    }
}

/// The state that needs the operator most stands, with all that either knows of the table.
fn join_states(kept: &mut TableState, mut other: TableState) {
    let weight = |it: &TableState| {
        let state = match it.state {
            State::Dropped => 0,
            State::Copying => 1,
            State::Repairing => 2,
            State::Diverged => 3,
        };
        (it.is_parked, state, it.obstacle.is_some() && !it.is_retried)
    };
    if weight(&other) > weight(kept) {
        std::mem::swap(kept, &mut other);
    }
    // A copy of one shard has not sent the other's rows again.
    let is_copied = |it: &TableState| it.causes.is_empty() || it.causes.contains(&Cause::Copied);
    let are_both_copied = is_copied(kept) && is_copied(&other);
    kept.causes.extend(other.causes);
    kept.causes.retain(|cause| *cause != Cause::Copied || are_both_copied);
    kept.columns.extend(other.columns);
    other
        .skipped
        .retain(|skipped| kept.skipped.iter().all(|it| it.id != skipped.id));
    kept.skipped.extend(other.skipped);
}

fn read(stored: &str) -> Result<Stored<'_>> {
    let damaged = |error| {
        Error::of(
            ErrorKind::Corrupt,
            format!("the stored checkpoint cannot be read: {error}"),
        )
    };
    match serde_json::from_str(stored).map_err(damaged)? {
        Versioned { version: ..=VERSION } => serde_json::from_str(stored).map_err(damaged),
        Versioned { version } => Err(Error::of(
            ErrorKind::NewerFormat,
            format!("the stored checkpoint has format {version}, and this release knows only up to {VERSION}"),
        )),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use tailrace_change::TableName;

    fn resume(stored: &str, reset: &str) -> Resumed {
        let reset = Reset {
            id: reset,
            position: "\"copy\"",
            number: 5,
            is_restored: false,
        };
        Checkpointer::resume(Some(stored), Some(reset)).unwrap()
    }

    #[test]
    fn format_1_opens_and_a_newer_one_is_refused() {
        let stored = r#"{"version":1,"reset":"r1","position":{"gtids":""}}"#;
        let Resumed {
            mut checkpointer,
            position,
            ..
        } = Checkpointer::resume(Some(stored), None).unwrap();
        assert_eq!(checkpointer.at(&position.unwrap()), stored);
        assert!(
            Checkpointer::resume(Some(r#"{"version":9}"#), None)
                .err()
                .unwrap()
                .cause
                .contains("format 9")
        );
    }

    #[test]
    fn a_merge_keeps_what_each_predecessor_knows_of_a_table_and_a_parked_one_stays_parked() {
        let table = TableName::new("shop", "t");
        for is_parked_first in [true, false] {
            let (mut first, mut second) = (Checkpointer::default(), Checkpointer::default());
            first
                .tables
                .park(&table, Error::new(ErrorKind::Config, "it is refused", "Allow it."));
            second
                .tables
                .repair(&table, Cause::NewValues)
                .columns
                .insert("v".into());
            if !is_parked_first {
                std::mem::swap(&mut first, &mut second);
            }
            let joined = Checkpointer::resume(Some(&first.joined_with(&[second], "7")), None).unwrap();
            let state = joined.checkpointer.tables.get(&table).unwrap();
            assert!(state.is_parked && state.state == State::Diverged && state.columns.contains("v"));
            assert_eq!(state.causes, [Cause::NewValues, Cause::Gap].into());
        }
    }

    #[test]
    fn a_reset_takes_effect_once() {
        let Resumed {
            mut checkpointer,
            position,
            has_jumped,
            ..
        } = resume("damaged", "r1");
        assert_eq!((position.unwrap().as_str(), has_jumped), ("\"copy\"", true));
        let stored = checkpointer.at("7");
        assert_eq!(resume(&stored, "r1").position.unwrap(), "7");
        assert!(!resume(&stored, "r1").has_jumped);
        assert_eq!(resume(&stored, "r2").position.unwrap(), "\"copy\"");
    }

    #[test]
    fn a_reset_from_a_backup_counts_only_if_it_is_later_than_the_last_that_was_used() {
        let stored = resume("damaged", "r5").checkpointer.at("7");
        let jumps = |number, is_restored| {
            let reset = Reset {
                id: "other",
                position: "0",
                number,
                is_restored,
            };
            Checkpointer::resume(Some(&stored), Some(reset)).unwrap().has_jumped
        };
        assert_eq!([jumps(4, true), jumps(6, true), jumps(4, false)], [false, true, true]);
    }

    #[test]
    fn states_outlast_a_restart_and_a_reset_and_a_streaming_table_costs_nothing() {
        let (mut checkpointer, table) = (Checkpointer::default(), TableName::new("shop", "t"));
        let plain = checkpointer.at("7");
        checkpointer.tables.park(
            &table,
            Error::new(ErrorKind::Config, "its topic is refused", "Allow it."),
        );
        let mut resumed = resume(&checkpointer.at("7"), "r1").checkpointer;
        assert_eq!(resumed.statuses(), checkpointer.statuses());
        assert_eq!(resumed.statuses()[0].state, State::Diverged);
        checkpointer.tables.clear(&table);
        assert_eq!(checkpointer.at("7"), plain);
    }
}
