//! The node gives these to a task's source.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tailrace_change::{Batch, Error, ErrorKind, Result};
use tokio::sync::{Semaphore, mpsc, oneshot, watch};

use crate::{MemoryQuota, PendingBatch, Progress, Requirements, Reservation, Scans, SchemaProvider, Throttle};

/// An operator can change these while a task runs.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct TaskSettings {
    pub hosts: Vec<String>,
    /// These tables are to be copied again. Each request has an id, by which it is carried out only once.
    pub copies: BTreeMap<String, String>,
    /// The operator accepts the difference of these tables. Each request has such an id too.
    pub accepts: BTreeMap<String, String>,
    /// Some rows of these tables are to be copied again. Each request is listed by its id.
    pub partial_copies: BTreeMap<String, PartialCopy>,
    /// The [blockers](tailrace_change::Blocker) with these ids are to be passed.
    pub skips: BTreeSet<String>,
    /// The cluster has this stored format in use.
    pub format: u32,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct PartialCopy {
    /// The name is `database.table`.
    pub table: String,
    /// The condition is in the language of `[[filters]]`.
    pub condition: String,
}

/// The node gives a task these, and they outlast its restarts.
pub struct TaskContext {
    pub task_settings: watch::Receiver<TaskSettings>,
    pub requirements: Arc<Requirements>,
    /// The owner names its cluster to a server that keeps state for the task.
    pub cluster: String,
    /// The capture of `verify` is not the owner. It must leave alone whatever the server keeps for the task.
    pub is_owner: bool,
    /// The task's checkpoints end with this process, so the server should keep nothing for it beyond its connection.
    pub is_transient: bool,
    /// Repair is automatic, so the source should send what cascades change.
    pub follows_cascades: bool,
    pub schema_provider: Option<Arc<dyn SchemaProvider>>,
    pub progress: Arc<Progress>,
    pub memory: Arc<MemoryQuota>,
    /// The first has the shard's own limits, and the second the pipeline's.
    pub throttles: [Arc<Throttle>; 2],
    /// A task holds a permit while it connects, so that a node's tasks do not all storm their servers at once.
    pub connecting: Arc<Semaphore>,
    /// What exceeds the memory budget may be kept here.
    pub spill_dir: PathBuf,
}

impl TaskContext {
    /// This method says whether an operator has asked to pass the blocker with this id.
    pub fn skips(&self, id: &str) -> bool {
        self.task_settings.borrow().skips.contains(id)
    }

    /// This method returns the size in bytes at which a batch should be sent.
    pub fn batch_bytes(&self) -> usize {
        let largest = if self.requirements.linger.is_some() {
            2 << 20
        } else {
            256 << 10
        };
        let by_memory = (self.memory.guaranteed() / 8).clamp(16 << 10, largest);
        let rates = self
            .throttles
            .iter()
            .filter_map(|throttle| throttle.rates().bytes_per_second);
        rates.map(tenth).fold(by_memory, usize::min)
    }

    /// This method returns the count of rows at which a batch should be sent, so that a limit is met smoothly.
    pub fn batch_rows(&self) -> usize {
        let rates = self
            .throttles
            .iter()
            .filter_map(|throttle| throttle.rates().rows_per_second);
        rates.map(tenth).min().unwrap_or(usize::MAX)
    }

    /// This method waits for the limits, and then for memory.
    pub async fn admit(&self, rows: usize, bytes: usize) -> Reservation {
        for throttle in &self.throttles {
            throttle.pass(rows, bytes).await;
        }
        self.memory.reserve(bytes).await
    }

    /// The turn ends when the result is dropped, or after a moment, so that silent hosts do not hold up other tasks.
    pub async fn turn_to_connect(&self) -> impl Send + use<> {
        let permit = self.connecting.clone().acquire_owned().await;
        let (turn, ended) = oneshot::channel::<()>();
        tokio::spawn(async move {
            let _ = tokio::time::timeout(Duration::from_secs(2), ended).await;
            drop(permit);
        });
        turn
    }
}

/// Capture sends its batches to apply through this. Sending waits for the limits and for memory, which is what slows
/// the reader.
pub struct BatchSender {
    pub task: Arc<TaskContext>,
    pub scans: Arc<Scans>,
    batches: mpsc::Sender<PendingBatch>,
}

impl BatchSender {
    pub fn new(task: Arc<TaskContext>) -> (Self, mpsc::Receiver<PendingBatch>) {
        // A batch grows when it is encoded, so few may wait at the price of their raw size. A database takes all that has
        // gathered during its last commit, and only the memory budget limits that.
        let (batches, receiver) = mpsc::channel(if task.requirements.replicates { 1024 } else { 2 });
        (
            Self {
                task,
                scans: Arc::default(),
                batches,
            },
            receiver,
        )
    }

    /// `caught_up` says that with this batch the copies are done, and all that the source held at the start is sent.
    pub async fn send(&self, batch: Batch, position: String, caught_up: bool) -> Result<()> {
        let rows = batch.changes.iter().filter(|change| !change.is_repeat).count();
        let bytes = batch.size();
        self.task.progress.throttled();
        let memory = self.task.admit(rows, bytes).await;
        let mut ack = self
            .task
            .progress
            .issue(rows, bytes, position.into(), caught_up, memory);
        ack.count_tables(&batch);
        let sent = self.batches.send(PendingBatch { batch, ack }).await;
        sent.map_err(|_| Error::of(ErrorKind::Interrupted, "the sink has stopped"))
    }
}

fn tenth(rate: f64) -> usize {
    (rate / 10.0).ceil() as usize
}
