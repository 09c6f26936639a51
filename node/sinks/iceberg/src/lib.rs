//! Lands changes in Iceberg tables, as a log or as a mirror, exactly once.
//!
//! Thousands of tasks may feed one table, so they only [`write`] files. Each interval a node hands the cluster a
//! [`plan`] that lists them, together with its tasks' checkpoints; from then on the rows are safe. One node for each
//! pipeline then [`commit`]s what all have handed in, as one snapshot for each table.

mod catalog;
mod check;
mod commit;
mod config;
mod deletion;
mod error;
mod fence;
mod files;
mod key_columns;
mod lake;
mod plan;
mod queue;
mod reader;
mod routing;
mod schedule;
mod schema;
mod store;
#[cfg(test)]
mod testing;
mod watch;
mod write;

use std::path::PathBuf;
use std::sync::Arc;

use async_trait::async_trait;
pub use check::check;
use commit::Committer;
pub use config::IcebergConfig;
pub use key_columns::KeyColumns;
use lake::Lake;
pub use reader::IcebergContents;
use tailrace_change::Result;
use tailrace_connector::{CommitQueue, FencingToken, Progress, SchemaProvider, Sink, SinkWriter};
use tokio::sync::Mutex;
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;
use write::Station;

pub struct IcebergSink {
    station: Arc<Station>,
    committer: Arc<Mutex<Committer>>,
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
        Ok(format!("iceberg:{}", write::ShardState::place(&self.station.lake.config)?))
    }

    fn schema_provider(&self) -> Option<Arc<dyn SchemaProvider>> {
        Some(self.station.lake.clone())
    }

    async fn settle(&self) {
        self.station.hand_in_for_those_that_left().await;
        // Otherwise what was handed in would wait until the pipeline runs again.
        let duty = self.station.plans.duty();
        if duty.commits
            && (duty.is_halting || duty.shard_count <= self.station.tasks.closed() && self.station.awaits_commit())
        {
            schedule::commit(&self.station, &mut *self.committer.lock().await).await;
        }
    }
}
