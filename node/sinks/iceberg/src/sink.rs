//! A node runs one sink for each pipeline, and the pipeline's tasks there share it.

use std::path::PathBuf;
use std::sync::Arc;

use async_trait::async_trait;
use tailrace_change::Result;
use tailrace_connector::{CommitQueue, FencingToken, Progress, SchemaProvider, Sink, SinkWriter};
use tokio::sync::Mutex;
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use crate::commit::Committer;
use crate::lake::Lake;
use crate::write::{ShardState, Station};
use crate::{IcebergConfig, schedule};

pub struct IcebergSink {
    station: Arc<Station>,
    committer: Arc<Mutex<Committer>>,
    /// The schedule never returns. A panic in it ends the node, and dropping the sink ends the schedule.
    _schedule: AbortOnDropHandle<()>,
}

impl IcebergSink {
    pub fn new(pipeline: &str, config: IcebergConfig, plans: Arc<dyn CommitQueue>, scratch: PathBuf) -> Result<Self> {
        let station = Arc::new(Station::new(pipeline, Lake::open(config, scratch)?.into(), plans));
        let committer = Arc::new(Mutex::new(Committer::new(station.clone())));
        let schedule =
            schedule::run(station.clone(), committer.clone()).instrument(tracing::info_span!("sink", %pipeline));
        Ok(Self { station, committer, _schedule: AbortOnDropHandle::new(tokio::spawn(schedule)) })
    }
}

#[async_trait]
impl Sink for IcebergSink {
    async fn open(
        &self,
        claim: FencingToken,
        progress: Arc<Progress>,
    ) -> Result<(Box<dyn SinkWriter>, Option<String>)> {
        let (writer, checkpoint) = self.station.join(claim, progress).await?;
        Ok((Box::new(writer), checkpoint))
    }

    async fn identity(&self) -> Result<String> {
        Ok(format!("iceberg:{}", ShardState::place(&self.station.lake.config)?))
    }

    fn schema_provider(&self) -> Option<Arc<dyn SchemaProvider>> {
        Some(self.station.lake.clone())
    }

    async fn drain(&self) {
        self.station.hand_in_for_those_that_left().await;
        // Otherwise what was handed in would wait until the pipeline runs again.
        let duty = self.station.plans.duty();
        let have_all_left = duty.shard_count <= self.station.tasks.closed();
        let is_ending = duty.is_halting || (have_all_left && self.station.awaits_commit());
        if duty.commits && is_ending {
            schedule::commit(&self.station, &mut *self.committer.lock().await).await;
        }
    }
}
