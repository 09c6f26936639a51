//! This module opens the writers of a pipeline's tasks on one node.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use async_trait::async_trait;
use tailrace_change::Result;
use tailrace_connector::format::RecordEncoder;
use tailrace_connector::{
    CheckpointBatcher, CoordinatorClient, FencingToken, Format, Progress, Sink, SinkContext, SinkWriter,
};
use tokio::sync::{mpsc, oneshot};

use crate::KinesisConfig;
use crate::ack_tracker::AckTracker;
use crate::cloudwatch::Publisher;
use crate::dispatcher::{Command, Dispatcher};
use crate::stream::Stream;
use crate::tag::WriterTag;
use crate::writer::TaskWriter;

const CHECKPOINT_INTERVAL: Duration = Duration::from_secs(1);

pub struct KinesisSink {
    stream: Arc<Stream>,
    tag: Arc<WriterTag>,
    format: Arc<dyn Format>,
    coordinator: Arc<dyn CoordinatorClient>,
    checkpoint_batcher: Arc<CheckpointBatcher>,
    dispatcher: mpsc::UnboundedSender<Command>,
    publisher: Option<Arc<Publisher>>,
    attempts: AtomicU64,
}

impl KinesisSink {
    pub fn new(config: KinesisConfig, context: &SinkContext) -> Result<Self> {
        let pipeline = &context.pipeline.name;
        let format = context.pipeline.format()?;
        let coordinator = context.coordinator.clone();
        let stream = Arc::new(Stream::new(config));
        let checkpoint_batcher = CheckpointBatcher::new(coordinator.clone(), CHECKPOINT_INTERVAL);
        let dispatcher = Dispatcher::spawn(pipeline, stream.clone(), coordinator.clone());
        let tag = WriterTag::spawn(pipeline, stream.clone(), coordinator.identity());
        let publisher = stream
            .config
            .cloudwatch
            .clone()
            .map(|config| Publisher::spawn(pipeline, config, stream.clone()));
        Ok(Self {
            publisher: publisher.transpose()?,
            stream,
            tag,
            format,
            coordinator,
            checkpoint_batcher,
            dispatcher,
            attempts: AtomicU64::new(0),
        })
    }
}

#[async_trait]
impl Sink for KinesisSink {
    async fn open(
        &self,
        token: FencingToken,
        progress: Arc<Progress>,
    ) -> Result<(Box<dyn SinkWriter>, Option<String>)> {
        // A task that cannot reach its stream is the one whose lag an alarm must see.
        let throughput = self.publisher.as_ref().map(|it| it.watch(&token.shard, &progress));
        let layout = self.stream.layout().await?;
        if let Some(warning) = self.tag.acquire(&token).await? {
            progress.warn(warning);
        }
        let checkpoint = self.coordinator.load_checkpoint(&token.shard).await?;
        progress.allow_silence(CHECKPOINT_INTERVAL);
        let shard = token.shard.clone();
        let encoder = RecordEncoder::new(&self.format, &token.key_space.name, progress.clone());
        let (tracker, receivers) = AckTracker::new(
            token,
            progress.clone(),
            self.checkpoint_batcher.clone(),
            throughput.clone(),
        );
        let writer = TaskWriter {
            attempt: self.attempts.fetch_add(1, Relaxed),
            shard,
            encoder,
            progress,
            stream: self.stream.clone(),
            largest_record: layout.summary.largest_record,
            retention_micros: layout.summary.retention_micros,
            throughput,
            dispatcher: self.dispatcher.clone(),
            receivers,
            displacement: self.tag.displacement(),
            handed_over: 0,
            is_unordered: false,
        };
        writer.send_command(Command::Open(writer.attempt, Box::new(tracker), layout))?;
        Ok((Box::new(writer), checkpoint))
    }

    async fn identity(&self, _shard: &str) -> Result<String> {
        Ok(self.stream.layout().await?.summary.identity.clone())
    }

    fn taken_over_at(&self) -> Option<i64> {
        self.tag.taken_over_at()
    }

    async fn drain(&self) {
        let (drained, waiting) = oneshot::channel();
        let _ = self.dispatcher.send(Command::Drain(drained));
        let _ = waiting.await;
        self.checkpoint_batcher.store().await;
    }
}
