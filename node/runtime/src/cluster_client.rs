//! This module serves a pipeline's sink and tasks from the node's worker.

use std::sync::Arc;

use async_trait::async_trait;
use tailrace_change::{Error, ErrorKind, Result};
use tailrace_connector::{
    CheckpointAdvance, CommitQueue, CommitterRole, CoordinatorClient, FencingToken, PendingPlan, PendingPlans,
    Safeguard, WriterIdentity,
};
use tailrace_coordinator::{CheckpointRecord, SessionId, TaskKey, Worker};

use crate::services::{ClusterServices, ProgressRecorder};

/// Every `run` of a pipeline writes under one name, so that it fences the one before, whatever its data folder.
pub const RUN_WRITER: &str = "run";

/// A client serves one pipeline, for one session of this node.
pub struct ClusterClient {
    pub worker: Worker,
    pub pipeline: String,
    pub session: SessionId,
    pub writer: String,
}

impl ClusterClient {
    pub fn into_services(self) -> ClusterServices {
        let client = Arc::new(self);
        ClusterServices {
            coordinator: client.clone(),
            commit_queue: client.clone(),
            recorder: client,
        }
    }

    fn key(&self, shard: &str) -> TaskKey {
        TaskKey {
            pipeline: self.pipeline.clone(),
            shard: shard.to_owned(),
        }
    }
}

fn unanswered(error: anyhow::Error) -> Error {
    let cause = format!("the cluster's leader did not agree or answer: {error:#}");
    Error::new(ErrorKind::Unavailable, cause, "See `tailrace status`.")
}

#[async_trait]
impl ProgressRecorder for ClusterClient {
    fn records_progress(&self) -> bool {
        self.worker.records_progress()
    }

    async fn record_progress(&self, token: &FencingToken, record: CheckpointRecord) -> Result<()> {
        self.worker
            .record_progress(&self.key(&token.shard), token.epoch, record)
            .await
            .map_err(unanswered)
    }
}

#[async_trait]
impl CoordinatorClient for ClusterClient {
    fn writer(&self) -> &str {
        &self.writer
    }

    fn identity(&self) -> WriterIdentity {
        let cluster = self.worker.cluster().unwrap_or_default().to_owned();
        WriterIdentity {
            cluster,
            is_run: self.writer == RUN_WRITER,
            restores: self.worker.restores(),
        }
    }

    fn has_run(&self, shard: &str) -> bool {
        let assignments = self.worker.assignments();
        assignments
            .borrow()
            .tasks
            .get(&self.key(shard))
            .is_some_and(|task| task.past.sink.is_some())
    }

    fn lease_held(&self) -> bool {
        self.worker.lease_held() && self.worker.assignments().borrow().session.as_ref() == Some(&self.session)
            || Safeguard::Leases.is_off()
    }

    async fn unfenced(&self) -> Result<Vec<String>> {
        let sessions = self.worker.unfenced(&self.pipeline).await.map_err(unanswered)?;
        Ok(sessions.iter().map(ToString::to_string).collect())
    }

    async fn fenced(&self, writers: &[String]) -> Result<()> {
        let mut sessions = self.worker.unfenced(&self.pipeline).await.map_err(unanswered)?;
        sessions.retain(|session| writers.contains(&session.to_string()));
        self.worker.fenced(&self.pipeline, &sessions).await.map_err(unanswered)
    }

    async fn confirm(&self, tokens: &[FencingToken]) -> Result<Vec<bool>> {
        let tasks: Vec<_> = tokens
            .iter()
            .map(|token| (self.key(&token.shard), token.epoch))
            .collect();
        self.worker.confirm(&self.session, &tasks).await.map_err(unanswered)
    }

    async fn load_checkpoint(&self, shard: &str) -> Result<Option<String>> {
        self.worker.load_checkpoint(&self.key(shard)).await.map_err(unanswered)
    }

    async fn store_checkpoint(&self, token: &FencingToken, checkpoint: String) -> Result<()> {
        self.worker
            .store_checkpoint(&self.key(&token.shard), token.epoch, checkpoint)
            .await
            .map_err(unanswered)
    }
}

#[async_trait]
impl CommitQueue for ClusterClient {
    fn committer_role(&self) -> CommitterRole {
        let assigned = self
            .worker
            .assignments()
            .borrow()
            .pipelines
            .get(&self.pipeline)
            .cloned();
        assigned.map_or(CommitterRole::default(), |assigned| CommitterRole {
            commits: assigned.commits && self.lease_held(),
            node: self.lease_held().then(|| self.worker.node()),
            is_halting: assigned.is_halting,
            shard_count: assigned.shard_count,
        })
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
        let encode = |CheckpointAdvance {
                          token: FencingToken { shard, epoch, .. },
                          from,
                          to,
                      }| tailrace_proto::Advance { shard, epoch, from, to };
        self.worker
            .submit_plan(&self.pipeline, advances.into_iter().map(encode).collect(), plan)
            .await
            .map_err(unanswered)
    }

    async fn pending(&self, with_plans: bool) -> Result<PendingPlans> {
        let listed = self
            .worker
            .list_plans(&self.pipeline, with_plans)
            .await
            .map_err(unanswered)?;
        let plans = listed.plans.into_iter().map(|it| PendingPlan {
            series: it.series,
            number: it.number,
            body: it.body,
        });
        Ok(PendingPlans {
            series: listed.series,
            last: listed.last,
            applied: listed.applied,
            plans: plans.collect(),
            shards: listed.shards,
            nodes: listed.nodes,
        })
    }

    async fn applied(&self, series: &str, through: u64) -> Result<()> {
        self.worker
            .drop_plans(&self.pipeline, series, through)
            .await
            .map_err(unanswered)
    }
}
