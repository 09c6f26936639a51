//! A task keeps a state for each table that is not simply streaming, and stores the states in its checkpoint.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::{Blocker, Error, ErrorKind, TableName, now_micros, rfc3339};

/// A cause says why a table in a sink may differ from its source, though every logged change was delivered.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    Truncated,
    /// A partition was dropped or truncated.
    PartitionRemoved,
    /// DDL or an edit of the pipeline gave existing rows new values, or gave their columns new names.
    NewValues,
    /// DDL or an edit of the pipeline gave existing rows new keys.
    NewKeys,
    /// The table may hold any rows now, as after a swap, an exchanged partition or DDL that is not understood.
    Replaced,
    /// The table was dropped and made again, so all of its present rows are in the log.
    Recreated,
    Cascaded,
    /// Changes were passed over, as by a reset of the position.
    Gap,
    /// The cluster was restored, and the task reads its log again from an older checkpoint.
    Restored,
    /// Every row has been sent again, so the sink can only hold too many.
    Copied,
    /// The table has no key, and its copy was begun again or the log changed it meanwhile.
    Repeated,
    /// The sink has found a row that it did not expect, or has missed one that it did.
    ChangedInSink,
    /// An operator has skipped the row that parked the table, and so has asked for the changes that it held up.
    Unblocked,
}

impl Cause {
    fn describe(self) -> &'static str {
        match self {
            Self::Truncated => "it was truncated",
            Self::PartitionRemoved => "a partition was dropped or truncated",
            Self::NewValues => "DDL or an edit changed existing rows",
            Self::NewKeys => "existing rows got new keys",
            Self::Replaced => "its rows were replaced",
            Self::Recreated => "it was dropped and made again",
            Self::Cascaded => "a foreign key cascaded to it",
            Self::Gap => "some of its changes were passed over",
            Self::Restored => "the cluster was restored",
            Self::Copied => "it was copied again",
            Self::Repeated => "its copy may have sent rows twice",
            Self::ChangedInSink => "its rows in the sink are not as they were written",
            Self::Unblocked => "the row that parked it was skipped",
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Copying,
    Repairing,
    Diverged,
    Dropped,
}

impl State {
    pub fn name(self) -> &'static str {
        match self {
            Self::Copying => "copying",
            Self::Repairing => "repairing",
            Self::Diverged => "diverged",
            Self::Dropped => "dropped",
        }
    }
}

/// A divergence says why a table stays diverged, and what the operator can do.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Divergence {
    pub cause: String,
    pub fix: String,
}

impl From<Error> for Divergence {
    fn from(error: Error) -> Self {
        Self {
            cause: error.cause,
            fix: error.fix,
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct TableState {
    #[serde(flatten)]
    pub name: TableName,
    pub state: State,
    /// The table stopped streaming or was dropped at this time, in microseconds since 1970.
    pub since: i64,
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub causes: BTreeSet<Cause>,
    /// [`Cause::NewValues`] concerns these columns, whose names are in lower case.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub columns: BTreeSet<String>,
    /// A diverged table has none if only `repair = "manual"` holds it back.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub obstacle: Option<Divergence>,
    /// The table's changes are left out.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_parked: bool,
    /// The obstacle may go away by itself, so the repair is tried again.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_retried: bool,
    /// The table is parked for this alone.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub blocker: Option<Box<Blocker>>,
    /// An operator has skipped these, oldest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub skipped: Vec<Blocker>,
    /// The number differs for each trigger in this process, so that a repair under way can tell that another has come.
    #[serde(skip)]
    pub trigger: u64,
}

impl TableState {
    pub fn new(name: TableName, state: State) -> Self {
        Self {
            name,
            state,
            since: now_micros(),
            causes: BTreeSet::new(),
            columns: BTreeSet::new(),
            obstacle: None,
            is_parked: false,
            is_retried: false,
            blocker: None,
            skipped: Vec::new(),
            trigger: 0,
        }
    }

    pub fn enter(&mut self, state: State) {
        if (self.state == State::Dropped) != (state == State::Dropped) {
            self.since = now_micros();
        }
        self.state = state;
    }

    /// This method says whether the request to accept with this id is about this state, and not about an earlier one of
    /// the table.
    pub fn is_accepted_by(&self, id: &str) -> bool {
        let awaits_operator = matches!(self.state, State::Diverged | State::Dropped);
        awaits_operator
            && id
                .split_once('@')
                .is_some_and(|(_, since)| since == rfc3339(self.since))
    }

    pub fn status(&self) -> TableStatus {
        let name = &self.name;
        let mut reasons: Vec<&str> = self.causes.iter().map(|cause| cause.describe()).collect();
        let copy_advice = format!("Mend it with `tailrace copy PIPELINE {name} --shard SHARD`.");
        let fix = match (self.state, &self.obstacle) {
            (State::Diverged, Some(obstacle)) if self.is_parked => {
                reasons = vec!["it is parked, so its changes are left out", &obstacle.cause];
                let resume = format!("Then resume it with `tailrace copy PIPELINE {name} --shard SHARD`.");
                let skip = self.blocker.as_ref().map(|blocker| blocker.extent.advice());
                Some(Vec::from_iter([obstacle.fix.clone(), resume].into_iter().chain(skip)).join(" "))
            }
            (State::Diverged, Some(obstacle)) => {
                reasons.push(&obstacle.cause);
                Some(obstacle.fix.clone())
            }
            (State::Diverged, None) => {
                reasons.push("repair is \"manual\"");
                Some(copy_advice)
            }
            (State::Dropped, _) => {
                reasons = vec!["it is gone from the source, and the sink keeps its rows"];
                None
            }
            (State::Copying | State::Repairing, _) => None,
        };
        let table = if name.is_whole_database() {
            TableName::new(&name.database, "*")
        } else {
            name.clone()
        };
        let parked_because = match &self.obstacle {
            Some(obstacle) if self.is_parked => Some(obstacle.cause.clone()),
            _ => None,
        };
        let cause = reasons.join("; ");
        TableStatus {
            table,
            state: self.state,
            cause,
            fix,
            since_micros: Some(self.since),
            parked_because,
            blocker: self.blocker.clone(),
            skipped: self.skipped.iter().map(|blocker| blocker.id.clone()).collect(),
        }
    }
}

/// The operator sees a table's state in this form. The node fills in `PIPELINE` and `SHARD` in the fix.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct TableStatus {
    pub table: TableName,
    pub state: State,
    /// The cause is empty for a first copy.
    pub cause: String,
    pub fix: Option<String>,
    pub since_micros: Option<i64>,
    /// A parked table's changes are left out for this reason.
    pub parked_because: Option<String>,
    pub blocker: Option<Box<Blocker>>,
    /// The requests to skip with these ids are used up.
    pub skipped: Vec<String>,
}

/// Each task has one such set of states. A dropped database stands in it as [`TableName::whole_database`].
#[derive(Debug, Default)]
pub struct TableStates {
    tables: BTreeMap<TableName, TableState>,
    /// The revision rises with each edit, so that the stored form is built only when it has changed.
    revision: u64,
}

impl FromIterator<TableState> for TableStates {
    fn from_iter<I: IntoIterator<Item = TableState>>(states: I) -> Self {
        Self {
            tables: states.into_iter().map(|state| (state.name.clone(), state)).collect(),
            revision: 0,
        }
    }
}

impl TableStates {
    pub fn revision(&self) -> u64 {
        self.revision
    }

    pub fn get(&self, table: &TableName) -> Option<&TableState> {
        self.tables.get(table)
    }

    pub fn iter(&self) -> impl Iterator<Item = &TableState> {
        self.tables.values()
    }

    pub fn is_empty(&self) -> bool {
        self.tables.is_empty()
    }

    pub fn is_parked(&self, table: &TableName) -> bool {
        self.get(table).is_some_and(|state| state.is_parked)
    }

    /// This method puts a table into a state, and keeps the causes that it had.
    pub fn enter(&mut self, table: &TableName, state: State) -> &mut TableState {
        self.revision += 1;
        let entry = self
            .tables
            .entry(table.clone())
            .or_insert_with(|| TableState::new(table.clone(), state));
        entry.enter(state);
        entry
    }

    /// The table needs a repair, and one that is under way must begin again. A parked table stays parked.
    pub fn repair(&mut self, table: &TableName, cause: Cause) -> &mut TableState {
        let trigger = self.revision + 1;
        let is_parked = self.is_parked(table);
        let state = self.enter(table, if is_parked { State::Diverged } else { State::Repairing });
        if !is_parked {
            state.obstacle = None;
            state.is_retried = false;
        }
        // The operator asked for a copy of the table as it was before this cause, and so for no more than that.
        state.causes.remove(&Cause::Copied);
        state.causes.insert(cause);
        state.trigger = trigger;
        state
    }

    /// The table is streaming from now on.
    pub fn clear(&mut self, table: &TableName) -> Option<TableState> {
        let cleared = self.tables.remove(table);
        if cleared.is_some() {
            self.revision += 1;
        }
        cleared
    }

    /// The sink lacks something of the table, and its later changes are still delivered. The fix must name the command
    /// that repairs it.
    pub fn diverge(&mut self, table: &TableName, why: Error) {
        let obstacle = Some(Divergence::from(why));
        if self
            .get(table)
            .is_none_or(|known| !known.is_parked && (known.obstacle != obstacle || known.is_retried))
        {
            let state = self.enter(table, State::Diverged);
            state.causes.insert(Cause::Gap);
            state.obstacle = obstacle;
            state.is_retried = false;
        }
    }

    /// The table's changes cannot be delivered. They are left out until the operator resumes it.
    pub fn park(&mut self, table: &TableName, why: Error) {
        if !self.is_parked(table) {
            let state = self.enter(table, State::Diverged);
            state.causes.insert(Cause::Gap);
            state.blocker.clone_from(&why.blocker);
            let is_met_again = |skipped: &Blocker| why.blocker.as_ref().is_some_and(|it| it.id == skipped.id);
            state.skipped.retain(|skipped| !is_met_again(skipped));
            state.obstacle = Some(why.into());
            state.is_parked = true;
            state.is_retried = false;
        }
    }

    /// The sink lacks what an operator has skipped. `advice` says how to mend that.
    pub fn diverge_by_skip(&mut self, table: &TableName, advice: &str) {
        let skipped = self.get(table).map_or(&[][..], |state| &state.skipped);
        let Some((last, earlier)) = skipped.split_last() else {
            return;
        };
        let mut cause = format!("an operator has skipped {}", last.describe());
        if !earlier.is_empty() {
            cause += &format!(", and {} more before that", earlier.len());
        }
        self.diverge(table, Error::new(ErrorKind::Rejected, cause, advice));
    }
}
