//! This module applies commands on tasks' table states.

use std::sync::Arc;

use tailrace_proto::Notices;

use super::{ClusterState, Task};
use crate::{
    TaskKey,
    notices::{is_accept_of, lists_all_persistent},
};

impl ClusterState {
    pub(super) fn accept(&mut self, tasks: Vec<(TaskKey, String)>, table: &str) -> bool {
        let mut changed = false;
        for (key, id) in tasks {
            changed |= self.edit_task(&key, |task| {
                Arc::make_mut(&mut task.assignment).accepts.insert(table.to_owned(), id);
            });
        }
        changed
    }

    pub(super) fn record_notices(&mut self, tasks: Vec<(TaskKey, u64, Notices)>) -> bool {
        let mut changed = false;
        for (key, epoch, notices) in tasks {
            if self.owner_at(&key, epoch).is_some() {
                changed |= self.edit_task(&key, |task| task.set_notices(notices));
            }
        }
        changed
    }
}

impl Task {
    /// This method sets the notices, and drops each request to accept a state that is over.
    pub(super) fn set_notices(&mut self, notices: Notices) {
        if !self.assignment.accepts.is_empty() && lists_all_persistent(&notices) {
            let is_pending = |table: &String, id: &mut String| {
                notices
                    .tables
                    .iter()
                    .any(|listed| listed.table == *table && is_accept_of(id, listed))
            };
            Arc::make_mut(&mut self.assignment).accepts.retain(is_pending);
        }
        self.notices = (notices != Notices::default()).then(|| Arc::new(notices));
    }
}
