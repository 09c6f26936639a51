//! Prints one record's value a line, at least once. Its checkpoints are kept by the cluster.

use std::io::{BufWriter, Write};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use tailrace_change::{Error, Result};
use tailrace_connector::Format;
use tailrace_connector::format::{Encoder, Records};
use tailrace_connector::{
    CheckpointBatcher, Checkpointer, CoordinatorClient, FailureSender, FencingToken, PendingBatch, Progress, Sink,
    SinkWriter,
};

const CHECKPOINT_INTERVAL: Duration = Duration::from_millis(200);

pub struct StdoutSink {
    format: Arc<dyn Format>,
    coordinator: Arc<dyn CoordinatorClient>,
    checkpoint_batcher: Arc<CheckpointBatcher>,
}

impl StdoutSink {
    pub fn new(format: Arc<dyn Format>, coordinator: Arc<dyn CoordinatorClient>) -> Self {
        Self {
            format,
            checkpoint_batcher: CheckpointBatcher::new(coordinator.clone(), CHECKPOINT_INTERVAL),
            coordinator,
        }
    }
}

#[async_trait]
impl Sink for StdoutSink {
    async fn open(
        &self,
        claim: FencingToken,
        progress: Arc<Progress>,
    ) -> Result<(Box<dyn SinkWriter>, Option<String>)> {
        let checkpoint = self.coordinator.load_checkpoint(&claim.shard).await?;
        let encoder = self.format.encoder(&claim.shard);
        let writer = Printer {
            claim,
            encoder,
            progress,
            checkpoint_batcher: self.checkpoint_batcher.clone(),
            failure: FailureSender::new(None),
        };
        Ok((Box::new(writer), checkpoint))
    }

    async fn identity(&self) -> Result<String> {
        Ok("stdout".into())
    }

    async fn settle(&self) {
        self.checkpoint_batcher.store().await;
    }
}

struct Printer {
    claim: FencingToken,
    encoder: Box<dyn Encoder>,
    progress: Arc<Progress>,
    checkpoint_batcher: Arc<CheckpointBatcher>,
    failure: FailureSender,
}

#[async_trait]
impl SinkWriter for Printer {
    async fn write(
        &mut self,
        PendingBatch { batch, mut ack }: PendingBatch,
        checkpointer: &mut Checkpointer,
    ) -> Result<()> {
        self.encoder.note_resent_tables(&batch, &checkpointer.tables);
        let mut records = self.encoder.encode(&batch)?;
        records.park_refused(&batch, &mut checkpointer.tables, &mut ack, &self.progress);
        let checkpoint = checkpointer.seal(&mut ack);
        drop(batch);
        ack.encoded(records.buffer.len());
        let printed = tokio::task::spawn_blocking(move || print(&records)).await.map_err(std::io::Error::other);
        printed.flatten().map_err(|error| {
            Error::lasting(format!("cannot write to stdout: {error}"), "Keep the reader of the output running.")
        })?;
        self.checkpoint_batcher.enter(&self.claim, checkpoint, ack, &self.failure);
        Ok(())
    }

    async fn failed(&mut self) -> Error {
        tailrace_connector::first_failure(self.failure.subscribe()).await
    }
}

fn print(records: &Records) -> std::io::Result<()> {
    // Small enough to stay in the processor's cache until the kernel has copied it.
    let mut lines = BufWriter::with_capacity(128 << 10, std::io::stdout().lock());
    for value in records.records.iter().filter_map(|record| records.part(&record.value)) {
        let line = value.trim_ascii_end();
        // A line is never split between two writes, unless it is longer than the buffer.
        if lines.buffer().len() + line.len() >= lines.capacity() {
            lines.flush()?;
        }
        lines.write_all(line)?;
        lines.write_all(b"\n")?;
    }
    lines.flush()
}
