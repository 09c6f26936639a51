//! The leader tells a source when a task has stopped and is deleted for good, so that it can free what it keeps.
//!
//! The replicated state forgets such a task at once, and so a new leader could not know of it. The leader therefore
//! calls the source before it proposes the command that removes the task, and a change of leader repeats both steps:
//!
//! - A task that has an owner goes with its release, which the owner sends until it is recorded.
//! - A task that has none goes with the edit or the deletion, which the operator's call or the topology's poll repeats.
//!
//! A duty retires every other removed task afterwards, from memory. Such a task went with its node's session, or
//! stopped just as the command was proposed, or its source was too slow. A change of leader can lose only those calls.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures_util::{StreamExt, stream};
use parking_lot::Mutex;
use tailrace_supervision::contained;
use tokio::{
    sync::{Semaphore, mpsc},
    time::{Instant, timeout, timeout_at},
};
use tokio_util::task::AbortOnDropHandle;
use tonic::Status;
use tracing::{info, warn};

use super::LeaderState;
use crate::{
    TaskKey,
    state::{Command, CommandError, RetiredTask},
};

/// A command waits this long for the sources of all the tasks that it removes.
pub(super) const REMOVAL_DELAY: Duration = Duration::from_secs(3);
const CALL_TIMEOUT: Duration = Duration::from_secs(10);
const CONCURRENT_CALLS: usize = 32;
/// The duty takes only some of the turns, so that a source that hangs there leaves turns for other deletions.
const CONCURRENT_CALLS_OF_DUTY: usize = CONCURRENT_CALLS / 2;

pub(super) struct Retirements {
    turns: Semaphore,
    /// The sources of these tasks have answered before the removal. The epoch shows whether a task has run since.
    answered: Mutex<BTreeMap<TaskKey, u64>>,
}

impl Default for Retirements {
    fn default() -> Self {
        Self {
            turns: Semaphore::new(CONCURRENT_CALLS),
            answered: Mutex::default(),
        }
    }
}

impl LeaderState {
    /// This method proposes a command that may remove tasks, and retires those first. At the deadline the rest are left
    /// to the duty.
    pub(super) async fn propose_removal(self: &Arc<Self>, command: Command, deadline: Instant) -> Result<bool, Status> {
        let removes_none = self.context.replica.read().tasks_removed_by(&command).is_empty();
        if removes_none {
            return self.propose(command).await;
        }
        // A leader that has been replaced may not know that a task runs again.
        let tasks = self.read(|state| state.tasks_removed_by(&command)).await?;
        // A source cannot take a retirement back, so the command must follow even if the caller gives up.
        let leader = self.clone();
        let removal = async move {
            let _ = timeout_at(deadline, leader.retire_before_removal(tasks)).await;
            leader.propose(command).await
        };
        match tokio::spawn(self.ended.clone().run_until_cancelled_owned(removal)).await {
            Ok(Some(outcome)) => outcome,
            Ok(None) | Err(_) => Err(CommandError::Deposed.into()),
        }
    }

    /// This method proposes an edit or the deletion of a pipeline.
    pub(super) async fn propose_edit(self: &Arc<Self>, command: Command) -> Result<bool, Status> {
        self.propose_removal(command, Instant::now() + REMOVAL_DELAY).await
    }

    async fn retire_before_removal(&self, tasks: Vec<RetiredTask>) {
        let retire = |task: RetiredTask| async move {
            let _turn = self.retirements.turns.acquire().await;
            self.call_source(&task).await;
            self.retirements.answered.lock().insert(task.key, task.assignment.epoch);
        };
        stream::iter(tasks).for_each_concurrent(CONCURRENT_CALLS, retire).await;
    }

    /// This method retires the removed tasks whose sources have not answered yet. The queue outlasts a restart of this
    /// duty.
    pub(super) async fn retire_removed(
        self: Arc<Self>,
        removed: Arc<tokio::sync::Mutex<mpsc::UnboundedReceiver<RetiredTask>>>,
    ) {
        let mut removed = removed.lock_owned().await;
        let removed = stream::poll_fn(move |context| removed.poll_recv(context));
        removed
            .for_each_concurrent(CONCURRENT_CALLS_OF_DUTY, |task| self.retire_after_removal(task))
            .await;
    }

    async fn retire_after_removal(&self, task: RetiredTask) {
        let answered_at = self.retirements.answered.lock().remove(&task.key);
        if answered_at == Some(task.assignment.epoch) {
            return;
        }
        let _turn = self.retirements.turns.acquire().await;
        let has_returned = self.context.replica.read().tasks().contains_key(&task.key);
        if has_returned {
            let TaskKey { pipeline, shard } = &task.key;
            info!(
                pipeline,
                shard, "the shard has returned, so its source keeps what it holds for it"
            );
            return;
        }
        self.call_source(&task).await;
    }

    /// This method calls the source on the data plane's runtime, and logs a failure.
    async fn call_source(&self, task: &RetiredTask) {
        let parser = self.context.parser.clone();
        let RetiredTask { key, assignment, spec } = task.clone();
        let call = async move { parser.retire(&spec.definition, (&key.shard, &assignment.shard)).await };
        let call = AbortOnDropHandle::new(self.context.host_runtime.spawn(contained(call)));
        let cause = match timeout(CALL_TIMEOUT, call).await {
            Ok(Ok(Ok(()))) => return,
            Ok(Ok(Err(cause))) => cause,
            Ok(Err(_)) => "the call ended without an answer".to_owned(),
            Err(_) => format!("no answer in {CALL_TIMEOUT:?}"),
        };
        let TaskKey { pipeline, shard } = &task.key;
        warn!(
            pipeline,
            shard, "the source has not freed what it keeps for the deleted task: {cause}; free it there by hand"
        );
    }
}
