//! A sink that cannot hold its own checkpoints sends them to the cluster, many at a time.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use parking_lot::Mutex;
use tailrace_change::Error;
use tokio::sync::watch;

use crate::{Ack, CoordinatorClient, FencingToken};

const STORED_AT_ONCE: usize = 32;

/// A task's writer learns through this that it must start again.
pub type FailureSender = watch::Sender<Option<Error>>;

/// The batcher holds the `Ack`s of what has been delivered, until their checkpoints are stored.
pub struct CheckpointBatcher {
    coordinator: Arc<dyn CoordinatorClient>,
    /// Each checkpoint is a write to the Raft log, so they are gathered for this long.
    interval: Duration,
    delivered: Mutex<BTreeMap<String, Delivered>>,
    /// The lock is held while storing, so that a task's checkpoints are stored in order.
    storing: tokio::sync::Mutex<()>,
}

struct Delivered {
    token: FencingToken,
    checkpoint: String,
    acks: Vec<Ack>,
    failure: FailureSender,
}

impl CheckpointBatcher {
    pub fn new(coordinator: Arc<dyn CoordinatorClient>, interval: Duration) -> Arc<Self> {
        Arc::new(Self {
            coordinator,
            interval,
            delivered: Mutex::default(),
            storing: Default::default(),
        })
    }

    /// The `Ack`'s batch has been delivered, and all of the task's before it.
    pub fn enter(self: &Arc<Self>, token: &FencingToken, checkpoint: String, mut ack: Ack, failure: &FailureSender) {
        ack.free_memory();
        let mut delivered = self.delivered.lock();
        if delivered.is_empty() {
            let checkpoint_batcher = self.clone();
            tokio::spawn(async move {
                tokio::time::sleep(checkpoint_batcher.interval).await;
                checkpoint_batcher.store().await;
            });
        }
        let mut acks = delivered
            .remove(&token.shard)
            .map_or(Vec::new(), |earlier| earlier.acks);
        acks.push(ack);
        let entry = Delivered {
            token: token.clone(),
            checkpoint,
            acks,
            failure: failure.clone(),
        };
        delivered.insert(token.shard.clone(), entry);
    }

    /// This method returns once all that was entered is stored, or has failed.
    pub async fn store(&self) {
        let _in_order = self.storing.lock().await;
        let delivered: Vec<Delivered> = std::mem::take(&mut *self.delivered.lock()).into_values().collect();
        let store = |task: Delivered| async move {
            match self.coordinator.store_checkpoint(&task.token, task.checkpoint).await {
                Ok(()) => task.acks.into_iter().for_each(Ack::complete),
                Err(error) => drop(task.failure.send_replace(Some(error))),
            }
        };
        stream::iter(delivered).for_each_concurrent(STORED_AT_ONCE, store).await;
    }
}
