//! This module opens the writers of a pipeline's tasks on one node.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use async_trait::async_trait;
use tailrace_change::{Error, ErrorKind, Result};
use tailrace_connector::{ExistingRecords, FencingToken, Progress, Sink, SinkContext, SinkWriter, Source};

use crate::KafkaConfig;
use crate::client::Clients;
use crate::earlier_records::EarlierRecords;
use crate::layout::KeyLayout;
use crate::losses::LossDetector;
use crate::producer_manager::{Admitted, ProducerManager};
use crate::topic_resolver::TopicResolver;
use crate::topics::Topics;
use crate::writer::{Shared, TaskWriter};

pub struct KafkaSink {
    shared: Arc<Shared>,
    producers: Arc<ProducerManager>,
    earlier_records: EarlierRecords,
    is_run: bool,
    has_one_shard: bool,
    /// The pipeline has been seen with a checkpoint or without records, so a shard that has no checkpoint is new.
    is_intact: AtomicBool,
    sampling: tokio::sync::Mutex<()>,
}

impl KafkaSink {
    pub fn new(config: KafkaConfig, context: &SinkContext) -> Result<Self> {
        let format = context.pipeline.format()?;
        let coordinator = context.coordinator.clone();
        let clients = Clients::new(&context.pipeline.name, config);
        let topics = Topics::new(clients.clone());
        let is_run = coordinator.identity().is_run;
        let producers = ProducerManager::new(clients.clone(), topics.clone(), coordinator);
        let resolver = TopicResolver::new(clients.clone(), topics.clone(), format.clone());
        let losses = LossDetector::new(topics.clone(), format.clone());
        let shared = Arc::new(Shared {
            clients,
            format,
            topics,
            resolver,
            losses,
        });
        let earlier_records = EarlierRecords::new(shared.clone());
        Ok(Self {
            shared,
            producers,
            earlier_records,
            is_run,
            has_one_shard: context.pipeline.only_shard.is_some(),
            is_intact: AtomicBool::new(false),
            sampling: Default::default(),
        })
    }
}

#[async_trait]
impl Sink for KafkaSink {
    async fn open(
        &self,
        token: FencingToken,
        progress: Arc<Progress>,
    ) -> Result<(Box<dyn SinkWriter>, Option<String>)> {
        self.earlier_records.add_shard(&token.key_space.name);
        let Admitted {
            transactions,
            checkpoint,
            stored_layout,
            used_topics,
            writer_header,
            warnings,
        } = self.producers.admit(token.clone()).await?;
        self.is_intact.fetch_or(stored_layout.is_some(), Relaxed);
        let choice = self.shared.format.shard_key();
        let layout = KeyLayout::decide(choice, self.has_one_shard, stored_layout)?;
        for warning in warnings.into_iter().chain(layout.undecided_warning(choice)) {
            progress.warn(warning);
        }
        let mut writer = TaskWriter::new(
            self.shared.clone(),
            token,
            &layout,
            &writer_header,
            transactions,
            progress,
        )?;
        writer.verify_topics(used_topics).await?;
        Ok((Box::new(writer), checkpoint))
    }

    async fn identity(&self, _shard: &str) -> Result<String> {
        let unknown = || {
            Error::new(
                ErrorKind::Unavailable,
                "the id of the Kafka cluster is not yet known",
                "The task tries again.",
            )
        };
        Ok(format!("kafka:{}", self.producers.cluster_id().ok_or_else(unknown)?))
    }

    async fn has_written(&self, source: &dyn Source, hosts: &[String]) -> Result<ExistingRecords> {
        let _one_at_a_time = self.sampling.lock().await;
        if self.is_intact.load(Relaxed) {
            return Ok(ExistingRecords::No);
        }
        let mut written = match self.earlier_records.find(source, hosts).await? {
            // A cluster has its own record of where it has run.
            ExistingRecords::Unknown(_) if !self.is_run => ExistingRecords::No,
            written => written,
        };
        // Another node may have committed the pipeline's first records meanwhile, and a checkpoint with them.
        if written != ExistingRecords::No
            && self
                .producers
                .checkpoints
                .read(HashSet::new(), None)
                .await?
                .layout()?
                .is_some()
        {
            written = ExistingRecords::No;
        }
        self.is_intact.fetch_or(written == ExistingRecords::No, Relaxed);
        Ok(written)
    }

    fn checkpoint_store(&self) -> Option<String> {
        Some(format!("topic {}", self.shared.clients.checkpoint_topic))
    }

    async fn fence(&self) -> Result<()> {
        self.producers.fence_with_permit().await
    }

    async fn drain(&self) {
        self.producers.drain().await;
    }
}
