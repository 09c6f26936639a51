//! Puts records into a Kinesis stream, at least once and in each partition key's order.
//!
//! A task's [`writer`] encodes its batches and hands the records to the [`dispatcher`], of which a node has one for each
//! pipeline. There they wait in [`queues`] until their key is free and their shard's [`pace`] allows. A task's
//! [`account`] checkpoints the batches whose records have all been acknowledged, up to the first that has not.

mod account;
mod bottleneck;
mod check;
mod config;
mod dispatcher;
mod meters;
mod pace;
mod queues;
mod stream;
mod tag;
mod writer;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use account::AckTracker;
use async_trait::async_trait;
pub use check::check;
pub use config::KinesisConfig;
use dispatcher::{Command, Dispatcher};
use stream::Stream;
use tag::Tag;
use tailrace_change::Result;
use tailrace_connector::Format;
use tailrace_connector::{CheckpointBatcher, CoordinatorClient, FencingToken, Progress, Sink, SinkWriter};
use tokio::sync::{mpsc, oneshot};
use writer::TaskWriter;

const CHECKPOINT_INTERVAL: Duration = Duration::from_secs(1);

pub struct KinesisSink {
    stream: Arc<Stream>,
    tag: Arc<Tag>,
    format: Arc<dyn Format>,
    coordinator: Arc<dyn CoordinatorClient>,
    checkpoint_batcher: Arc<CheckpointBatcher>,
    dispatcher: mpsc::UnboundedSender<Command>,
    attempts: AtomicU64,
}

impl KinesisSink {
    pub fn new(
        pipeline: &str,
        config: &KinesisConfig,
        format: Arc<dyn Format>,
        coordinator: Arc<dyn CoordinatorClient>,
    ) -> Self {
        let stream = Arc::new(Stream::new(config.clone()));
        let checkpoint_batcher = CheckpointBatcher::new(coordinator.clone(), CHECKPOINT_INTERVAL);
        let dispatcher = Dispatcher::spawn(pipeline, stream.clone(), coordinator.clone());
        let tag = Tag::spawn(pipeline, stream.clone(), coordinator.identity());
        Self { stream, tag, format, coordinator, checkpoint_batcher, dispatcher, attempts: AtomicU64::new(0) }
    }
}

#[async_trait]
impl Sink for KinesisSink {
    async fn open(
        &self,
        claim: FencingToken,
        progress: Arc<Progress>,
    ) -> Result<(Box<dyn SinkWriter>, Option<String>)> {
        let layout = self.stream.layout().await?;
        self.tag.claim(&claim).await?.into_iter().for_each(|warning| progress.warn(warning));
        let checkpoint = self.coordinator.load_checkpoint(&claim.shard).await?;
        progress.allow_silence(CHECKPOINT_INTERVAL);
        let (encoder, shard) = (self.format.encoder(&claim.shard), claim.shard.clone());
        let (account, news) = AckTracker::new(claim, progress.clone(), self.checkpoint_batcher.clone());
        let writer = TaskWriter {
            attempt: self.attempts.fetch_add(1, Relaxed),
            shard,
            encoder,
            progress,
            stream: self.stream.clone(),
            largest_record: layout.largest_record,
            dispatcher: self.dispatcher.clone(),
            news,
            displacement: self.tag.displacement(),
            handed_over: 0,
            is_unordered: false,
        };
        writer.tell(Command::Open(writer.attempt, Box::new(account), layout))?;
        Ok((Box::new(writer), checkpoint))
    }

    async fn identity(&self) -> Result<String> {
        Ok(format!("kinesis:{}", self.stream.layout().await?.identity))
    }

    fn taken_over_at(&self) -> Option<i64> {
        self.tag.taken_over_at()
    }

    async fn settle(&self) {
        let (settled, waiting) = oneshot::channel();
        let _ = self.dispatcher.send(Command::Settle(settled));
        let _ = waiting.await;
        self.checkpoint_batcher.store().await;
    }
}
