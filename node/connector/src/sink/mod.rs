//! A sink implements these traits, and the cluster serves it through [`CoordinatorClient`] and [`CommitQueue`].

mod checkpoint_batcher;
mod commit_queue;
mod ownership;
mod parked;
mod pending_batch;
mod purge;
mod reader;

use std::fmt;
use std::sync::Arc;
use std::time::Instant;

use async_trait::async_trait;
pub use checkpoint_batcher::{CheckpointBatcher, FailureSender};
pub use commit_queue::{CheckpointAdvance, CommitQueue, CommitterRole, PendingPlan, PendingPlans};
pub use ownership::{Ownership, PipelineOwner};
pub use parked::ParkedTable;
pub use pending_batch::PendingBatch;
pub use purge::{
    DeletedPipeline, PurgeOutcome, PurgeReport, RetiredShard, RowDeleter, ShardRowSearch, tables_with_states,
};
pub use reader::{
    DuplicateRule, Effect, Image, Locator, NULL_HASH, Owner, Projection, ShardTable, SinkReader, SinkView, StoredRow,
};
use serde::{Deserialize, Serialize};
use tailrace_change::{Column, Error, ErrorKind, Result, TableName};
use tokio::sync::watch;

use crate::{Checkpointer, Inherited, KeySpace, Progress, Source, TaskContext};

/// A task presents this token to show that it owns its shard at this epoch. Epochs rise within one cluster, and say
/// nothing across clusters. A task that restarts on its node keeps its epoch.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct FencingToken {
    pub shard: String,
    pub epoch: u64,
    pub key_space: KeySpace,
}

impl FencingToken {
    /// The shard of this token has a key space of its own.
    pub fn new(shard: &str, epoch: u64) -> Self {
        Self {
            shard: shard.to_owned(),
            epoch,
            key_space: KeySpace::whole(shard),
        }
    }
}

/// An identity names the cluster, or the `run`, that writes a pipeline.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct WriterIdentity {
    /// Its data folders hold this id. A restore makes a new one, and so does each `run` with a temporary folder.
    pub cluster: String,
    #[serde(default)]
    pub is_run: bool,
    /// This many restores and recoveries lie behind it.
    #[serde(default)]
    pub restores: u64,
}

impl fmt::Display for WriterIdentity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} {}",
            if self.is_run { "`tailrace run`" } else { "cluster" },
            self.cluster
        )
    }
}

/// A sink answers with this whether it holds records of a pipeline.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum ExistingRecords {
    No,
    Yes,
    /// The sink holds records that may not be read, and so may be anyone's.
    Unknown(Error),
}

/// A sink is one pipeline's destination on one node, and its tasks there share it.
#[async_trait]
pub trait Sink: Send + Sync {
    /// This method shuts out the shard's former owners, and returns its last checkpoint.
    async fn open(&self, token: FencingToken, progress: Arc<Progress>)
    -> Result<(Box<dyn SinkWriter>, Option<String>)>;

    /// This method names what the shard writes to, whatever the address. It is asked after each `open`, and a checkpoint that
    /// names another sink does not count.
    async fn identity(&self, shard: &str) -> Result<String>;

    /// This method says where it keeps its checkpoints, as in "topic T", unless the cluster keeps them.
    fn checkpoint_store(&self) -> Option<String> {
        None
    }

    /// This method says whether the sink holds records of the pipeline, though it has no checkpoint of any shard. It is
    /// asked of a shard that would otherwise be taken for new.
    async fn has_written(&self, _source: &dyn Source, _hosts: &[String]) -> Result<ExistingRecords> {
        Ok(ExistingRecords::No)
    }

    /// This method returns when this writer took the pipeline over from one whose checkpoints it cannot read, in
    /// microseconds since 1970. It is asked after each `open`.
    fn taken_over_at(&self) -> Option<i64> {
        None
    }

    fn schema_provider(&self) -> Option<Arc<dyn SchemaProvider>> {
        None
    }

    /// This method shuts out the writers of ended sessions, whose open work may be holding readers back.
    async fn fence(&self) -> Result<()> {
        Ok(())
    }

    /// This method returns once all that was written is durable or will never be committed. A task is released only
    /// after this.
    async fn drain(&self);
}

/// A sink gives the types that it already holds to a source whose records name none.
#[async_trait]
pub trait SchemaProvider: Send + Sync {
    async fn columns(&self, table: &TableName) -> Result<Vec<Column>>;
}

#[async_trait]
pub trait SinkWriter: Send {
    /// This method accepts a batch. It is durable, together with its checkpoint, when its `Ack` is complete. A writer
    /// that leaves anything out says so in the checkpointer's table states before it seals the checkpoint.
    async fn write(&mut self, pending: PendingBatch, checkpointer: &mut Checkpointer) -> Result<()>;

    /// A writer that gathers batches returns the time from which it wants [`Self::flush`], once no batch is waiting.
    fn flush_due(&self) -> Option<Instant> {
        None
    }

    /// This method writes the batches that have gathered. It is also called before a change of schema or a copy reaches
    /// the table states, before the task counts as caught up, and when it stops.
    async fn flush(&mut self, _checkpointer: &mut Checkpointer) -> Result<()> {
        Ok(())
    }

    /// A writer that makes tables like the source's asks the source about them. This method is called first.
    fn attach(&mut self, _source: Arc<dyn Source>, _task: Arc<TaskContext>) {}

    /// The task goes on from these checkpoints, and the writer takes on what it keeps in or beside them. The first is
    /// of its own key space, and is its own if the shard has kept its name. It is called right after `open`.
    async fn inherit(&mut self, _predecessors: &[Inherited]) -> Result<()> {
        Ok(())
    }

    /// A writer that adapts the pipeline's format returns the one that it encodes with.
    fn format(&self) -> Option<&Arc<dyn crate::Format>> {
        None
    }

    /// This method names the layout of the keys that it writes. When that changes, every table is repaired.
    fn key_layout(&self) -> Option<String> {
        None
    }

    /// This method returns the tables whose rows the sink has lost since the checkpoint. It is asked once, before the
    /// first batch.
    fn lost_tables(&mut self) -> Vec<TableName> {
        Vec::new()
    }

    /// This method resolves if accepted batches were lost, so that the task must start again from its checkpoint.
    async fn failed(&mut self) -> Error {
        std::future::pending().await
    }

    /// This method tells a writer that keeps something for each table which tables the pipeline still captures.
    fn keep_only(&mut self, _is_captured: &dyn Fn(&TableName) -> bool) {}

    /// This method says whether the checkpoint knows nothing of the sink's tables, so that the writer must
    /// [`Self::adopt_tables`].
    fn is_new_to_tables(&self) -> bool {
        false
    }

    /// This method returns those of the captured tables whose rows it cannot vouch for, such as an earlier pipeline's.
    async fn adopt_tables(&mut self, _captured: Vec<TableName>) -> Result<Vec<TableName>> {
        Ok(Vec::new())
    }

    /// A repair of the table has ended. It may have sent nothing, and the writer must still notice a later loss.
    async fn record_repaired(&mut self, _table: &TableName) -> Result<()> {
        Ok(())
    }

    /// This method returns the tables whose rows it knows the sink to hold.
    fn written_tables(&self) -> Vec<TableName> {
        Vec::new()
    }
}

/// This function implements [`SinkWriter::failed`] for a sink that announces its failure on a channel.
pub async fn first_failure(mut failure: watch::Receiver<Option<Error>>) -> Error {
    let announced = failure
        .wait_for(Option::is_some)
        .await
        .ok()
        .and_then(|error| error.clone());
    announced.unwrap_or_else(|| Error::of(ErrorKind::Interrupted, "the sink has stopped"))
}

/// A sink may ask this of the cluster, for one pipeline and one session of this node.
#[async_trait]
pub trait CoordinatorClient: Send + Sync {
    /// This method names this node's writer; no two live nodes share it.
    fn writer(&self) -> &str;

    fn identity(&self) -> WriterIdentity;

    /// This method says whether the cluster has recorded that the shard has a checkpoint.
    fn has_run(&self, shard: &str) -> bool;

    fn lease_held(&self) -> bool;

    fn require_lease(&self) -> Result<()> {
        if self.lease_held() {
            Ok(())
        } else {
            Err(Error::of(ErrorKind::LeaseLost, "this node's lease has run out"))
        }
    }

    /// This method returns the writers of ended sessions, by a linearizable read.
    async fn unfenced(&self) -> Result<Vec<String>>;

    async fn fenced(&self, writers: &[String]) -> Result<()>;

    /// This method says whether each token is still current, by a linearizable read.
    async fn confirm(&self, tokens: &[FencingToken]) -> Result<Vec<bool>>;

    /// The cluster keeps the checkpoints of a sink that cannot hold its own.
    async fn load_checkpoint(&self, shard: &str) -> Result<Option<String>>;

    async fn store_checkpoint(&self, token: &FencingToken, checkpoint: String) -> Result<()>;
}
