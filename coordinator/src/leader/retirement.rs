//! The leader asks sources to free what their servers keep for removed tasks, which the state lists as tombstones.
//!
//! Each round claims some tombstones, calls their sources, and then clears or releases each. A task that returns cannot
//! run while its tombstone is claimed, so a claim must outlast every call that was made under it. A call's time limit
//! therefore starts before its claim is proposed, and a new leader leaves the claims that it finds for that long.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures_util::future::join_all;
use parking_lot::Mutex;
use tailrace_proto::Problem;
use tailrace_supervision::{Backoff, contained};
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::task::AbortOnDropHandle;
use tonic::Status;
use tracing::{debug, info, warn};

use super::LeaderState;
use crate::{
    Shard, TaskKey,
    state::{ClusterState, Command},
};

const TICK: Duration = Duration::from_millis(250);
const CONCURRENT_CALLS: usize = 32;
const RETRY_BACKOFF: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(300));

/// The key is a tombstone's id.
pub(super) type Retirements = Mutex<BTreeMap<u64, Retirement>>;

/// The leader knows this much of a tombstone beyond the replicated state.
pub(super) struct Retirement {
    key: TaskKey,
    grace_ends: Instant,
    next_attempt: Instant,
    backoff: Backoff,
    last_failure: Option<String>,
}

impl LeaderState {
    pub(super) async fn retire_tombstones(self: Arc<Self>) {
        // A duty that starts again after a panic treats its earlier claims as another leader's.
        self.retirements.lock().clear();
        loop {
            let due = self.due_tombstones();
            if due.is_empty() {
                sleep(TICK).await;
            } else if let Err(status) = self.retire_batch(due).await {
                debug!("cannot retire removed tasks: {}", status.message());
                sleep(TICK).await;
            }
        }
    }

    /// This method returns the next batch. Claimed tombstones come first, since a task may wait for them, and then
    /// those that have been due for longest.
    fn due_tombstones(&self) -> Vec<(TaskKey, u64)> {
        let timing = &self.context.timing;
        let state = self.context.replica.read();
        let now = Instant::now();
        let mut retirements = self.retirements.lock();
        retirements.retain(|id, retirement| {
            let remains = state.tombstones().get(&retirement.key).is_some_and(|it| it.id == *id);
            if !remains {
                let TaskKey { pipeline, shard } = &retirement.key;
                info!(
                    pipeline,
                    shard, "the shard has returned, so its source is not asked to free anything"
                );
            }
            remains
        });

        let mut due = Vec::new();
        for (key, tombstone) in state.tombstones() {
            let retirement = retirements.entry(tombstone.id).or_insert_with(|| Retirement {
                key: key.clone(),
                grace_ends: now + timing.retire_grace,
                next_attempt: if tombstone.is_claimed {
                    now + timing.retire_timeout
                } else {
                    now
                },
                backoff: RETRY_BACKOFF,
                last_failure: None,
            });
            let due_at = if tombstone.is_due {
                retirement.next_attempt
            } else {
                retirement.next_attempt.max(retirement.grace_ends)
            };
            if due_at <= now {
                due.push((!tombstone.is_claimed, due_at, tombstone.id, key));
            }
        }
        due.sort_unstable();
        due.truncate(CONCURRENT_CALLS);
        due.into_iter().map(|(.., id, key)| (key.clone(), id)).collect()
    }

    async fn retire_batch(&self, due: Vec<(TaskKey, u64)>) -> Result<(), Status> {
        let deadline = Instant::now() + self.context.timing.retire_timeout;
        // A claim that exists is proposed again, which proves that this node still leads.
        self.propose(Command::ClaimTombstones {
            tombstones: due.clone(),
        })
        .await?;

        let mut calls = Vec::new();
        for (key, id) in due {
            // The task may have returned just before the claim.
            let claimed = self.context.replica.read().claimed_tombstone(&key, id);
            if let Some((definition, shard)) = claimed {
                calls.push(async move {
                    let outcome = self.call_source(definition, key.shard.clone(), shard, deadline).await;
                    (key, id, outcome)
                });
            }
        }

        let mut freed = Vec::new();
        let mut failed = Vec::new();
        for (key, id, outcome) in join_all(calls).await {
            let TaskKey { pipeline, shard } = &key;
            match outcome {
                Ok(()) => {
                    info!(
                        pipeline,
                        shard, "the source has freed what it kept for the removed task"
                    );
                    freed.push((key, id));
                }
                Err(cause) => {
                    warn!(
                        pipeline,
                        shard,
                        "the source has not freed what it keeps for the removed task, and will be asked again: {cause}"
                    );
                    if let Some(retirement) = self.retirements.lock().get_mut(&id) {
                        retirement.next_attempt = Instant::now() + retirement.backoff.next_pause();
                        retirement.last_failure = Some(cause);
                    }
                    failed.push((key, id));
                }
            }
        }

        if !freed.is_empty() {
            self.propose(Command::ClearTombstones {
                tombstones: freed.clone(),
            })
            .await?;
            let mut retirements = self.retirements.lock();
            for (_, id) in freed {
                retirements.remove(&id);
            }
        }
        if !failed.is_empty() {
            self.propose(Command::ReleaseTombstones { tombstones: failed }).await?;
        }
        Ok(())
    }

    /// This method calls the source on the data plane's runtime. The call has ended when the method returns.
    async fn call_source(
        &self,
        definition: Arc<str>,
        name: String,
        shard: Shard,
        deadline: Instant,
    ) -> Result<(), String> {
        let parser = self.context.parser.clone();
        let cluster = self.context.peers.cluster().unwrap_or_default().to_owned();
        let time_limit = self.context.timing.retire_timeout;
        let call = async move {
            // The deadline is looked at first, so that a process that wakes from a long stall takes no further step.
            tokio::select! {
                biased;
                () = sleep_until(deadline) => Err(format!("no answer in {time_limit:?}")),
                outcome = parser.retire(&definition, (&name, &shard), &cluster) => outcome,
            }
        };
        let call = AbortOnDropHandle::new(self.context.host_runtime.spawn(contained(call)));
        call.await.map_err(|_| "the call ended without an answer".to_owned())?
    }

    /// This method returns one problem for each pipeline whose source has failed to free something.
    pub(super) fn retirement_problems(&self, state: &ClusterState) -> Vec<Problem> {
        let retirements = self.retirements.lock();
        let mut problems = BTreeMap::new();
        for (key, tombstone) in state.tombstones() {
            let Some(cause) = retirements.get(&tombstone.id).and_then(|it| it.last_failure.as_ref()) else {
                continue;
            };
            let problem = problems.entry(&key.pipeline).or_insert_with(|| Problem {
                pipeline: key.pipeline.clone(),
                state: "removed".to_owned(),
                tasks: 0,
                shard: key.shard.clone(),
                problem: Some(format!(
                    "its source has not freed what the server keeps for it: {cause}"
                )),
                fix: Some("let the leader reach that server; it tries again by itself".to_owned()),
            });
            problem.tasks += 1;
        }
        problems.into_values().collect()
    }
}
