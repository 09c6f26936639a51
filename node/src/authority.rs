use async_trait::async_trait;
use tailrace_change::{Authority, Claim, Error, Result, Safeguard};
use tailrace_coordinator::{SessionId, TaskKey, Worker};

/// The cluster's answers to one pipeline's sink, for one session of this node.
pub struct ClusterAuthority {
    pub worker: Worker,
    pub pipeline: String,
    pub session: SessionId,
    pub writer: String,
}

impl ClusterAuthority {
    fn key(&self, shard: &str) -> TaskKey {
        TaskKey { pipeline: self.pipeline.clone(), shard: shard.to_owned() }
    }
}

fn unanswered(error: anyhow::Error) -> Error {
    Error::passing(format!("the cluster's leader did not agree or answer: {error:#}"), "See `tailrace status`.")
}

#[async_trait]
impl Authority for ClusterAuthority {
    fn writer(&self) -> &str {
        &self.writer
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

    async fn confirm(&self, claims: &[Claim]) -> Result<Vec<bool>> {
        let tasks: Vec<_> = claims.iter().map(|claim| (self.key(&claim.shard), claim.epoch)).collect();
        self.worker.confirm(&self.session, &tasks).await.map_err(unanswered)
    }

    async fn load_checkpoint(&self, shard: &str) -> Result<Option<String>> {
        self.worker.load_checkpoint(&self.key(shard)).await.map_err(unanswered)
    }

    async fn store_checkpoint(&self, claim: &Claim, checkpoint: String) -> Result<()> {
        self.worker.store_checkpoint(&self.key(&claim.shard), claim.epoch, checkpoint).await.map_err(unanswered)
    }
}
