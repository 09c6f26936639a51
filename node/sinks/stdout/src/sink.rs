//! This module prints each batch, and then has the cluster store its checkpoint.
//!
//! A checkpoint is stored only after its batch is printed. So a task that crashes between the two prints some lines
//! again, and never loses one.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use tailrace_change::{Error, Result};
use tailrace_connector::format::RecordEncoder;
use tailrace_connector::{
    CheckpointBatcher, Checkpointer, CoordinatorClient, FailureSender, FencingToken, Format, PendingBatch, Progress,
    Sink, SinkContext, SinkWriter, first_failure,
};

use crate::output::Output;

/// Each checkpoint is a write to the cluster's log, so a task stores at most one in this time.
const CHECKPOINT_INTERVAL: Duration = Duration::from_millis(200);

/// A pipeline's tasks on one node share the sink.
pub struct StdoutSink {
    output: Arc<Output>,
    format: Arc<dyn Format>,
    coordinator: Arc<dyn CoordinatorClient>,
    checkpoints: Arc<CheckpointBatcher>,
}

impl StdoutSink {
    pub fn new(context: &SinkContext, output: Output) -> Result<Self> {
        Ok(Self {
            output: Arc::new(output),
            format: context.pipeline.format()?,
            coordinator: context.coordinator.clone(),
            checkpoints: CheckpointBatcher::new(context.coordinator.clone(), CHECKPOINT_INTERVAL),
        })
    }
}

#[async_trait]
impl Sink for StdoutSink {
    /// Stdout cannot fence a former owner, but the cluster refuses a checkpoint that comes with its token.
    async fn open(
        &self,
        token: FencingToken,
        progress: Arc<Progress>,
    ) -> Result<(Box<dyn SinkWriter>, Option<String>)> {
        let checkpoint = self.coordinator.load_checkpoint(&token.shard).await?;
        let writer = StdoutWriter {
            encoder: RecordEncoder::new(&self.format, &token.key_space.name, progress),
            token,
            output: self.output.clone(),
            checkpoints: self.checkpoints.clone(),
            failure: FailureSender::new(None),
        };
        Ok((Box::new(writer), checkpoint))
    }

    async fn identity(&self, _shard: &str) -> Result<String> {
        Ok("stdout".into())
    }

    async fn drain(&self) {
        self.checkpoints.store().await;
    }
}

/// Each attempt of a task has a writer of its own.
struct StdoutWriter {
    token: FencingToken,
    encoder: RecordEncoder,
    output: Arc<Output>,
    checkpoints: Arc<CheckpointBatcher>,
    /// The batcher reports here that a checkpoint could not be stored.
    failure: FailureSender,
}

#[async_trait]
impl SinkWriter for StdoutWriter {
    async fn write(&mut self, pending: PendingBatch, checkpointer: &mut Checkpointer) -> Result<()> {
        let PendingBatch { batch, mut ack } = pending;

        // Encoding may park a table. The checkpoint must record that, so it is sealed afterwards.
        let records = self.encoder.encode(&batch, &mut ack, &mut checkpointer.tables).await?;
        let checkpoint = checkpointer.seal(&mut ack);

        // The records take the place of the batch in the task's memory quota.
        drop(batch);
        ack.encoded(records.buffer.len());

        self.output.clone().print(records).await?;

        // The batcher completes the ack once the checkpoint is stored.
        self.checkpoints.enter(&self.token, checkpoint, ack, &self.failure);
        Ok(())
    }

    async fn failed(&mut self) -> Error {
        first_failure(self.failure.subscribe()).await
    }
}
