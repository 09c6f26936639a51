//! A worker records its tasks' checkpoints in the cluster, and tells the data plane which cluster that is.

use std::collections::VecDeque;

use anyhow::{Context, Result, bail};
use parking_lot::Mutex;
use tailrace_proto::RecordProgressRequest;
use tokio::sync::oneshot::{self, error::TryRecvError};

use super::{CALL_TIMEOUT, Worker};
use crate::{CheckpointRecord, TaskKey, state::RECOVERY_EPOCH_GAP, version::PROGRESS_FORMAT, wire};

const TASKS_IN_CALL: usize = 250;

/// All tasks of a node have news at once after an upgrade or a restore, so they share their calls.
#[derive(Default)]
pub(super) struct Queue {
    waiting: Mutex<VecDeque<(tailrace_proto::Checkpointed, oneshot::Sender<()>)>>,
    /// Whoever holds this lock calls for all who wait.
    calling: tokio::sync::Mutex<()>,
}

impl Worker {
    /// This method returns the cluster's id, once this node has joined it.
    pub fn cluster(&self) -> Option<&str> {
        self.0.peers.cluster()
    }

    /// This method returns how many restores and recoveries lie behind the cluster, as the epochs of this node's tasks
    /// tell.
    pub fn restores(&self) -> u64 {
        self.0
            .assignments
            .borrow()
            .tasks
            .values()
            .next()
            .map_or(0, |task| task.epoch / RECOVERY_EPOCH_GAP)
    }

    /// This method returns whether the stored format in use allows [`Self::record_progress`].
    pub fn records_progress(&self) -> bool {
        self.format() >= PROGRESS_FORMAT
    }

    /// A record has no effect at a stale epoch.
    pub async fn record_progress(&self, task: &TaskKey, epoch: u64, record: CheckpointRecord) -> Result<()> {
        let queue = &self.0.progress;
        let CheckpointRecord {
            sink,
            reset,
            copies,
            former_names,
            requests,
            handover,
        } = record;
        let owned = Some(wire::owned_task(task, epoch));
        let former_names = former_names.into_iter().collect();
        let entry = tailrace_proto::Checkpointed {
            task: owned,
            handover: handover.map(|step| serde_json::json!(step).to_string()),
            sink,
            reset,
            copies,
            former_names,
            requests: requests.into_iter().collect(),
        };
        let (recorded, mut answer) = oneshot::channel();
        queue.waiting.lock().push_back((entry, recorded));
        let _calling = queue.calling.lock().await;
        loop {
            match answer.try_recv() {
                Ok(()) => return Ok(()),
                Err(TryRecvError::Closed) => bail!("the call that carried the progress of {task} has failed"),
                Err(TryRecvError::Empty) => self.record_some_progress().await?,
            }
        }
    }

    async fn record_some_progress(&self) -> Result<()> {
        let (tasks, waiters): (Vec<_>, Vec<_>) = {
            let mut waiting = self.0.progress.waiting.lock();
            let count = waiting.len().min(TASKS_IN_CALL);
            waiting.drain(..count).unzip()
        };
        let request = RecordProgressRequest {
            caller: self.caller(),
            tasks,
        };
        let answer = self.call(CALL_TIMEOUT, request, |mut leader, it| async move {
            leader.record_progress(it).await
        });
        answer.await.context("cannot record the tasks' progress")?;
        for waiter in waiters {
            // A task that has stopped no longer listens.
            let _ = waiter.send(());
        }
        Ok(())
    }
}
