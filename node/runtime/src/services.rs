//! A task gets these from its cluster and from its node.

use std::path::PathBuf;
use std::sync::Arc;

use async_trait::async_trait;
use tailrace_change::Result;
use tailrace_connector::{CommitQueue, CoordinatorClient, FencingToken, MemoryPool};
use tailrace_coordinator::CheckpointRecord;
use tokio::sync::Semaphore;

/// The cluster serves one pipeline with these, for one session of this node.
#[derive(Clone)]
pub struct ClusterServices {
    pub coordinator: Arc<dyn CoordinatorClient>,
    pub commit_queue: Arc<dyn CommitQueue>,
    pub recorder: Arc<dyn ProgressRecorder>,
}

/// The cluster records where each task has a checkpoint, and which requests it has used.
#[async_trait]
pub trait ProgressRecorder: Send + Sync {
    /// A cluster that still has nodes of an older release keeps no such record.
    fn records_progress(&self) -> bool {
        true
    }

    /// A record with a stale token has no effect.
    async fn record_progress(&self, token: &FencingToken, record: CheckpointRecord) -> Result<()>;
}

/// All tasks on a node share these.
#[derive(Clone)]
pub struct NodeResources {
    pub memory: Arc<MemoryPool>,
    /// A task holds a permit while it connects to its source.
    pub connecting: Arc<Semaphore>,
    pub spill_dir: PathBuf,
    /// The node is a `run` whose data folder is removed when it ends.
    pub has_temporary_data: bool,
}
