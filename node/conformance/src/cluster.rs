//! An in-memory cluster with one task, which keeps the rules of the real one's state machine.
//!
//! The task has one owner at one epoch, and only that owner stores a checkpoint or a plan. A session that has ended
//! stays listed until a sink has fenced it. A node may go on believing in its lease, as one with a wrong clock would.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use async_trait::async_trait;
use parking_lot::Mutex;
use tailrace_change::{Error, ErrorKind, Result};
use tailrace_connector::{
    CheckpointAdvance, CommitQueue, CommitterRole, CoordinatorClient, FencingToken, PendingPlan, PendingPlans,
    WriterIdentity,
};
use tailrace_coordinator::{CheckpointRecord, SinkHistory};
use tailrace_runtime::{ClusterServices, ProgressRecorder};

pub struct Cluster {
    id: String,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    last_epoch: u64,
    /// The session is named by the epoch at which it got the task.
    owner: Option<FencingToken>,
    unfenced: Vec<String>,
    history: SinkHistory,
    checkpoint: Option<String>,
    last_plan: u64,
    /// Each plan's body comes with its number, and the oldest is first.
    plans: VecDeque<(u64, String)>,
}

/// A session is one node's membership of the cluster, for which it has been given the task.
pub struct Session {
    cluster: Arc<Cluster>,
    pub token: FencingToken,
    writer: String,
    believes_in_lease: AtomicBool,
}

impl Cluster {
    pub fn new(id: &str) -> Arc<Self> {
        Arc::new(Self {
            id: id.to_owned(),
            state: Mutex::default(),
        })
    }

    /// This method ends the present owner's session without telling it, and gives the task to a new one.
    pub fn assign(self: &Arc<Self>, shard: &str) -> Arc<Session> {
        let mut state = self.state.lock();
        state.last_epoch += 1;
        let token = FencingToken::new(shard, state.last_epoch);
        if let Some(former) = state.owner.replace(token.clone()) {
            state.unfenced.push(writer_name(&former));
        }
        let writer = writer_name(&token);
        Arc::new(Session {
            cluster: self.clone(),
            token,
            writer,
            believes_in_lease: AtomicBool::new(true),
        })
    }

    fn series(&self) -> String {
        format!("{}-1", self.id)
    }
}

fn writer_name(token: &FencingToken) -> String {
    format!("session-{}", token.epoch)
}

impl State {
    fn require_owner(&self, token: &FencingToken) -> Result<()> {
        if self.owner.as_ref() != Some(token) {
            return Err(refusal(format!(
                "shard {} is no longer owned at epoch {}",
                token.shard, token.epoch
            )));
        }
        Ok(())
    }
}

/// A node cannot tell a refusal from a lost answer, so both are retried.
fn refusal(cause: String) -> Error {
    Error::of(ErrorKind::Unavailable, format!("the cluster did not agree: {cause}"))
}

impl Session {
    pub fn services(self: &Arc<Self>) -> ClusterServices {
        ClusterServices {
            coordinator: self.clone(),
            commit_queue: self.clone(),
            recorder: self.clone(),
        }
    }

    pub fn history(&self) -> SinkHistory {
        self.cluster.state.lock().history.clone()
    }

    pub fn lose_lease(&self) {
        self.believes_in_lease.store(false, SeqCst);
    }
}

#[async_trait]
impl CoordinatorClient for Session {
    fn writer(&self) -> &str {
        &self.writer
    }

    fn identity(&self) -> WriterIdentity {
        WriterIdentity {
            cluster: self.cluster.id.clone(),
            ..WriterIdentity::default()
        }
    }

    fn has_run(&self, _: &str) -> bool {
        self.history().sink.is_some()
    }

    fn lease_held(&self) -> bool {
        self.believes_in_lease.load(SeqCst)
    }

    async fn unfenced(&self) -> Result<Vec<String>> {
        Ok(self.cluster.state.lock().unfenced.clone())
    }

    async fn fenced(&self, writers: &[String]) -> Result<()> {
        self.cluster
            .state
            .lock()
            .unfenced
            .retain(|writer| !writers.contains(writer));
        Ok(())
    }

    async fn confirm(&self, tokens: &[FencingToken]) -> Result<Vec<bool>> {
        let state = self.cluster.state.lock();
        Ok(tokens
            .iter()
            .map(|token| *token == self.token && state.require_owner(token).is_ok())
            .collect())
    }

    async fn load_checkpoint(&self, _: &str) -> Result<Option<String>> {
        Ok(self.cluster.state.lock().checkpoint.clone())
    }

    async fn store_checkpoint(&self, token: &FencingToken, checkpoint: String) -> Result<()> {
        let mut state = self.cluster.state.lock();
        state.require_owner(token)?;
        state.checkpoint = Some(checkpoint);
        Ok(())
    }
}

#[async_trait]
impl CommitQueue for Session {
    fn committer_role(&self) -> CommitterRole {
        CommitterRole {
            commits: self.lease_held(),
            node: self.lease_held().then_some(1),
            is_halting: false,
            shard_count: 1,
        }
    }

    fn identity(&self) -> WriterIdentity {
        CoordinatorClient::identity(self)
    }

    fn has_run(&self, shard: &str) -> bool {
        CoordinatorClient::has_run(self, shard)
    }

    async fn checkpoint(&self, shard: &str) -> Result<Option<String>> {
        self.load_checkpoint(shard).await
    }

    async fn submit(&self, advances: Vec<CheckpointAdvance>, plan: Option<String>) -> Result<u64> {
        let mut state = self.cluster.state.lock();
        for advance in &advances {
            state.require_owner(&advance.token)?;
        }
        // A call may be repeated when its answer was lost.
        if advances
            .iter()
            .all(|advance| state.checkpoint.as_ref() == Some(&advance.to))
        {
            return Ok(state.last_plan);
        }
        if advances.iter().any(|advance| advance.from != state.checkpoint) {
            return Err(refusal("the task does not go on from its stored checkpoint".into()));
        }
        if let Some(body) = plan {
            state.last_plan += 1;
            let number = state.last_plan;
            state.plans.push_back((number, body));
        }
        for advance in advances {
            state.checkpoint = Some(advance.to);
        }
        Ok(state.last_plan)
    }

    async fn pending(&self, with_plans: bool) -> Result<PendingPlans> {
        let state = self.cluster.state.lock();
        let mut pending = PendingPlans {
            series: self.cluster.series(),
            last: state.last_plan,
            applied: state.plans.front().map_or(state.last_plan, |(number, _)| number - 1),
            ..PendingPlans::default()
        };
        if with_plans {
            pending.shards.push(self.token.shard.clone());
            for (number, body) in state.plans.iter().cloned() {
                pending.plans.push(PendingPlan {
                    series: self.cluster.series(),
                    number,
                    body,
                });
            }
        }
        Ok(pending)
    }

    async fn applied(&self, series: &str, through: u64) -> Result<()> {
        if series == self.cluster.series() {
            self.cluster.state.lock().plans.retain(|(number, _)| *number > through);
        }
        Ok(())
    }
}

#[async_trait]
impl ProgressRecorder for Session {
    /// The record of a former owner is passed over, and is no error.
    async fn record_progress(&self, token: &FencingToken, record: CheckpointRecord) -> Result<()> {
        let mut state = self.cluster.state.lock();
        if state.require_owner(token).is_ok() {
            let history = &mut state.history;
            history.earlier_sinks.extend(history.sink.take());
            history.earlier_sinks.retain(|earlier| *earlier != record.sink);
            history.sink = Some(record.sink);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn advance(session: &Session, from: Option<&str>, to: &str) -> Vec<CheckpointAdvance> {
        vec![CheckpointAdvance {
            token: session.token.clone(),
            from: from.map(Into::into),
            to: to.into(),
        }]
    }

    #[tokio::test]
    async fn a_former_owner_stores_nothing_and_is_listed_until_it_is_fenced() {
        let cluster = Cluster::new("c");
        let (former, owner) = (cluster.assign("s"), cluster.assign("s"));
        assert!(former.lease_held());
        assert_eq!(
            former.confirm(std::slice::from_ref(&former.token)).await.unwrap(),
            [false]
        );
        assert!(former.store_checkpoint(&former.token, "1".into()).await.is_err());
        assert!(
            former
                .submit(advance(&former, None, "1"), Some("plan".into()))
                .await
                .is_err()
        );

        let unfenced = owner.unfenced().await.unwrap();
        assert_eq!(unfenced, [former.writer()]);
        owner.fenced(&unfenced).await.unwrap();
        assert!(owner.unfenced().await.unwrap().is_empty());
    }

    #[tokio::test]
    async fn a_plan_is_taken_once_and_only_from_the_stored_checkpoint() {
        let owner = Cluster::new("c").assign("s");
        for _ in 0..2 {
            assert_eq!(
                owner
                    .submit(advance(&owner, None, "1"), Some("plan".into()))
                    .await
                    .unwrap(),
                1
            );
        }
        assert!(
            owner
                .submit(advance(&owner, None, "2"), Some("plan".into()))
                .await
                .is_err()
        );

        let pending = owner.pending(true).await.unwrap();
        assert_eq!((pending.applied, pending.plans.len()), (0, 1));
        owner.applied(&pending.series, 1).await.unwrap();
        assert_eq!(owner.pending(false).await.unwrap().applied, 1);
    }
}
