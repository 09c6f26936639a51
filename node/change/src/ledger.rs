//! The checkpoints of a sink that cannot hold its own, on their way to the cluster.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::{Authority, Claim, Error, Receipt};

const STORED_AT_ONCE: usize = 32;

/// Where a task's writer learns that it must start again.
pub type Failure = watch::Sender<Option<Error>>;

/// What has been delivered and not yet checkpointed.
pub struct Ledger {
    authority: Arc<dyn Authority>,
    /// Each checkpoint is a write to the Raft log, so they are gathered for this long.
    interval: Duration,
    delivered: Mutex<BTreeMap<String, Delivered>>,
    /// Held while storing, so that a task's checkpoints are stored in order.
    storing: tokio::sync::Mutex<()>,
}

struct Delivered {
    claim: Claim,
    checkpoint: String,
    receipts: Vec<Receipt>,
    failure: Failure,
}

impl Ledger {
    pub fn new(authority: Arc<dyn Authority>, interval: Duration) -> Arc<Self> {
        Arc::new(Self { authority, interval, delivered: Mutex::default(), storing: Default::default() })
    }

    /// The receipt's batch has been delivered, and all of the task's before it.
    pub fn enter(self: &Arc<Self>, claim: &Claim, checkpoint: String, mut receipt: Receipt, failure: &Failure) {
        receipt.free_memory();
        let mut delivered = self.delivered.lock();
        if delivered.is_empty() {
            let ledger = self.clone();
            tokio::spawn(async move {
                tokio::time::sleep(ledger.interval).await;
                ledger.store().await;
            });
        }
        let mut receipts = delivered.remove(&claim.shard).map_or(Vec::new(), |earlier| earlier.receipts);
        receipts.push(receipt);
        let entry = Delivered { claim: claim.clone(), checkpoint, receipts, failure: failure.clone() };
        delivered.insert(claim.shard.clone(), entry);
    }

    /// Returns once all that was entered is stored, or has failed.
    pub async fn store(&self) {
        let _in_order = self.storing.lock().await;
        let delivered: Vec<Delivered> = std::mem::take(&mut *self.delivered.lock()).into_values().collect();
        let store = |task: Delivered| async move {
            match self.authority.store_checkpoint(&task.claim, task.checkpoint).await {
                Ok(()) => task.receipts.into_iter().for_each(Receipt::sign),
                Err(error) => drop(task.failure.send_replace(Some(error))),
            }
        };
        stream::iter(delivered).for_each_concurrent(STORED_AT_ONCE, store).await;
    }
}
