use std::sync::Arc;

use parking_lot::Mutex;
use tailrace_change::{Budget, Directions, Outlet, Parcel, Result, Source, TaskContext, Throttle, Wants};
use tokio::sync::{Semaphore, watch};

use super::{Ledger, SHARDS_AT_ONCE, Verification};

const MEMORY: usize = 16 << 20;

/// Reads shards into the ledger instead of a sink, within the pipeline's limits.
pub struct Capture<'a> {
    verification: &'a Verification,
    ledger: &'a Mutex<Ledger>,
    budget: Arc<Budget>,
    throttle: Arc<Throttle>,
}

impl<'a> Capture<'a> {
    pub fn new(verification: &'a Verification, ledger: &'a Mutex<Ledger>) -> Self {
        let throttle = Arc::<Throttle>::default();
        throttle.set(verification.pipeline.limits.for_node(1, 1));
        Self { verification, ledger, budget: Budget::new(MEMORY), throttle }
    }

    /// Returns the position that it reached.
    pub async fn until_caught_up(&self, source: &dyn Source, shard: &str, position: &str) -> Result<String> {
        let Verification { pipeline, contents, shards, spill_dir, .. } = self.verification;
        let hosts = shards.get(shard).map(|shard| shard.hosts.clone()).unwrap_or_default();
        let directions = watch::Sender::new(Directions { hosts, ..Directions::default() });
        let context = Arc::new(TaskContext {
            directions: directions.subscribe(),
            wants: Wants { transactions: false, schema_changes: false, heartbeat: None, ..pipeline.wants() },
            hints: None,
            progress: Arc::default(),
            memory: self.budget.share(),
            throttles: [Arc::default(), self.throttle.clone()],
            connecting: Arc::new(Semaphore::new(SHARDS_AT_ONCE)),
            spill_dir: spill_dir.clone(),
        });
        context.throttles[0].set(pipeline.limits.for_shard(shard));
        let (outlet, mut parcels) = Outlet::new(context.clone());
        let gather = async {
            let mut reached = position.to_owned();
            while !context.progress.read().caught_up
                && let Some(Parcel { batch, receipt }) = parcels.recv().await
            {
                let sightings = contents.captured(shard, &batch).await?;
                self.ledger.lock().add_captured(shard, &batch, sightings)?;
                reached = receipt.position().to_owned();
                receipt.sign();
            }
            Ok(reached)
        };
        let outcome = tokio::select! {
            Err(error) = source.capture(Some(position), &outlet) => Err(error),
            reached = gather => reached,
        };
        outcome.map_err(|error| error.about(format_args!("shard {shard}")))
    }
}
