use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use tailrace_change::{Batch, Blocker, Change, Error, ErrorKind, State, TableName, TableStatus};

/// A sink leaves out the changes of a parked table, while the task's other tables go on.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ParkedTable {
    pub table: TableName,
    cause: String,
    way_out: String,
    /// Relayed changes have been left out from this offset on, in each topic.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub missed_from: BTreeMap<String, i64>,
    /// The sink tries the table again by itself.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    is_retried: bool,
    /// The table is parked for this alone.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub blocker: Option<Box<Blocker>>,
}

impl ParkedTable {
    pub fn new(table: TableName, error: Error) -> Self {
        Self {
            table,
            cause: error.cause,
            way_out: error.fix,
            missed_from: BTreeMap::new(),
            is_retried: false,
            blocker: error.blocker,
        }
    }

    pub fn retried(table: TableName, error: Error) -> Self {
        Self {
            is_retried: true,
            ..Self::new(table, error)
        }
    }

    /// Relayed changes come again only when their source replays them.
    pub fn resumes_itself(&self) -> bool {
        self.is_retried && self.missed_from.is_empty()
    }

    pub fn miss(&mut self, batch: &Batch, change: &Change) {
        let origin = &batch.origins[change.origin as usize];
        let Some(upstream) = origin.upstream else { return };
        let topic = batch.text(upstream.topic);
        if !self.missed_from.contains_key(topic) {
            self.missed_from.insert(topic.to_owned(), upstream.offset);
        }
    }

    pub fn status(&self) -> TableStatus {
        let effect = if self.resumes_itself() {
            "its changes do not arrive"
        } else {
            "its changes are left out"
        };
        TableStatus {
            table: self.table.clone(),
            state: State::Diverged,
            cause: format!("it is parked, so {effect}; {}", self.cause),
            fix: Some(self.error().fix),
            since_micros: None,
            parked_because: Some(self.cause.clone()),
            blocker: self.blocker.clone(),
            skipped: Vec::new(),
        }
    }

    pub fn error(&self) -> Error {
        let Self {
            table, cause, way_out, ..
        } = self;
        let way_out = way_out.trim_end_matches('.');
        let fix = match self.resumes_itself() {
            true => format!("{way_out}. The table then goes on by itself."),
            false => format!("{way_out}; then resume it with `tailrace copy PIPELINE {table}`."),
        };
        let error = Error::new(ErrorKind::Unsupported, format!("table {table} is parked: {cause}"), fix);
        match &self.blocker {
            Some(blocker) => error.stopped_by((**blocker).clone()),
            None => error,
        }
    }
}
