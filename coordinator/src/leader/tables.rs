//! The leader records and serves table states. The tasks' checkpoints hold the truth. The cluster's state keeps a copy
//! of what waits for an operator, so that it stays in sight while a task has no owner and after an election.

use std::{
    collections::BTreeSet,
    sync::{Arc, atomic::Ordering::SeqCst},
    time::Duration,
};

use parking_lot::Mutex;
use tailrace_proto::{AcceptRequest, AcceptResponse, Notices, Survey};
use tokio::{sync::Notify, time::sleep};
use tonic::Status;

use super::{LeaderState, operations::require_table_name, views::select};
use crate::{
    TaskKey,
    model::unique_id,
    notices::{accept_id, lists_all_persistent, persistent},
    state::{ClusterState, Command, Task},
    version::TABLE_STATES_FORMAT,
};

const TASKS_IN_ENTRY: usize = 250;
/// Changes that come in a burst share an entry of the log.
const PAUSE: Duration = Duration::from_millis(100);

/// The reports of these tasks may say more than the cluster's state does.
#[derive(Default)]
pub(super) struct UnrecordedNotices {
    tasks: Mutex<BTreeSet<TaskKey>>,
    added: Notify,
}

impl UnrecordedNotices {
    pub fn add_if_changed(&self, key: &TaskKey, task: &Task, reported: &Notices) {
        if unrecorded_change(task, reported).is_some() {
            self.tasks.lock().insert(key.clone());
            self.added.notify_one();
        }
    }

    fn take_some(&self) -> Vec<TaskKey> {
        let mut tasks = self.tasks.lock();
        std::iter::from_fn(|| tasks.pop_first()).take(TASKS_IN_ENTRY).collect()
    }
}

/// This function returns what should be recorded of a task, unless it is so already.
fn unrecorded_change(task: &Task, reported: &Notices) -> Option<Notices> {
    let wanted = persistent(reported);
    (wanted != *task.notices.as_deref().unwrap_or(&Notices::default())).then_some(wanted)
}

impl LeaderState {
    pub(super) async fn record_notices(self: Arc<Self>) {
        loop {
            self.unrecorded.added.notified().await;
            while !self.unrecorded.tasks.lock().is_empty() {
                if self.stores_table_states() {
                    self.record_some_notices().await;
                }
                sleep(PAUSE).await;
            }
        }
    }

    async fn record_some_notices(&self) {
        let tasks: Vec<_> = {
            let state = self.context.replica.read();
            let with_change = |key: TaskKey| {
                let task = state.tasks().get(&key)?;
                let notices =
                    self.with_report(&key, task, |report| unrecorded_change(task, report.notices.as_ref()?))??;
                Some((key, task.assignment.epoch, notices))
            };
            self.unrecorded
                .take_some()
                .into_iter()
                .filter_map(with_change)
                .collect()
        };
        if tasks.is_empty() {
            return;
        }
        let keys: Vec<_> = tasks.iter().map(|(key, ..)| key.clone()).collect();
        // The write may fail or a newer report may overtake it, so these tasks are looked at once more.
        let _ = self.propose(Command::RecordNotices { tasks }).await;
        self.unrecorded.tasks.lock().extend(keys);
        self.reports_revision.fetch_add(1, SeqCst);
    }

    pub(super) fn stores_table_states(&self) -> bool {
        self.context.replica.read().format() >= TABLE_STATES_FORMAT
    }

    /// This method looks at what the task's owner reports, or else at what was last recorded.
    pub(super) fn with_notices<T>(&self, key: &TaskKey, task: &Task, mut look: impl FnMut(&Notices) -> T) -> Option<T> {
        let reported = self
            .with_report(key, task, |report| report.notices.as_ref().map(&mut look))
            .flatten();
        reported.or_else(|| task.notices.as_deref().map(look))
    }

    pub async fn accept(&self, request: AcceptRequest) -> Result<AcceptResponse, Status> {
        require_table_name(&request.table)?;
        let AcceptRequest { pipeline, table, shard } = request.clone();
        let survey = Survey {
            pipeline: Some(pipeline.clone()),
            shard,
            table: Some(table.clone()),
            ..Survey::default()
        };
        self.survey(survey).await;
        let tasks = self.read(|state| self.tasks_to_accept(state, &request)).await??;
        if !self.stores_table_states() {
            return Err(Status::failed_precondition(format!(
                "accept needs stored format {TABLE_STATES_FORMAT}; upgrade the node that `tailrace status` names"
            )));
        }
        let shards = tasks.iter().map(|(key, _)| key.shard.clone()).collect();
        self.propose(Command::Accept {
            tasks,
            table: table.clone(),
        })
        .await?;
        Ok(AcceptResponse {
            pipeline,
            table,
            shards,
        })
    }

    /// This method returns the tasks on which the table is diverged or dropped, each with the id of its request.
    fn tasks_to_accept(&self, state: &ClusterState, request: &AcceptRequest) -> Result<Vec<(TaskKey, String)>, Status> {
        let AcceptRequest { pipeline, table, shard } = request;
        let (unique, mut chosen) = (unique_id(), Vec::new());
        let look = |notices: &Notices| {
            let listed = notices
                .tables
                .iter()
                .find(|listed| listed.table == *table && listed.is_persistent());
            (
                listed.map(|listed| accept_id(&unique, listed)),
                lists_all_persistent(notices),
            )
        };
        for (key, task) in select(state, pipeline, shard.as_deref())? {
            let is_reported = || self.with_report(key, task, |report| report.notices.is_some()) == Some(true);
            match self.with_notices(key, task, look) {
                Some((Some(id), _)) => chosen.push((key.clone(), id)),
                Some((None, false)) if !is_reported() => {
                    return Err(Status::failed_precondition(format!(
                        "task {key} is not running, and the cluster knows only some of its tables; \
                         try again once it runs"
                    )));
                }
                _ => {}
            }
        }
        if chosen.is_empty() {
            let place = shard
                .as_ref()
                .map_or("any shard".to_owned(), |shard| format!("shard {shard}"));
            return Err(Status::failed_precondition(format!(
                "table {table} is not diverged or dropped on {place} of pipeline {pipeline}, so there is nothing to \
                 accept; `tailrace tasks {pipeline}` lists the tables that are"
            )));
        }
        Ok(chosen)
    }
}
