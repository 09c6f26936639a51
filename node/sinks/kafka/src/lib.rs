//! Writes records and checkpoints to Kafka in one transaction.
//!
//! A pipeline's tasks on one node share one transactional producer, driven by one thread ([`transactions`]). A batch
//! and the checkpoint after it always join the same transaction, so whichever way a transaction ends, the last
//! committed checkpoint describes exactly the committed records. After any failure the producer is destroyed and all
//! its tasks start again from what [`checkpoints`] reads; nothing is ever resumed from memory. [`admission`] holds the
//! order of steps that keeps former owners out, and [`takeover`] keeps other clusters out. [`losses`] finds the topics
//! that have gone since a task wrote to them.

mod admission;
mod check;
mod checkpoints;
mod client;
mod config;
mod congestion;
mod creation;
mod earlier_records;
mod fault;
mod layout;
mod lingering;
mod losses;
mod naming;
mod oversized;
mod pacing;
mod producer;
mod read_back;
mod reader;
mod shared_reader;
mod takeover;
mod topics;
mod transactions;
mod used_topics;
mod watch;
mod writer;

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use admission::{ProducerManager, Admitted};
use async_trait::async_trait;
pub use check::check;
use client::Clients;
pub use config::KafkaConfig;
use earlier_records::EarlierRecords;
use layout::Layout;
pub use layout::second_shard_refusal;
use losses::Losses;
use naming::Naming;
pub use read_back::KafkaReader;
use tailrace_change::{Error, Result};
use tailrace_connector::Format;
use tailrace_connector::{CoordinatorClient, ExistingRecords, FencingToken, Progress, Sink, SinkWriter, Source};
use topics::Topics;
use writer::{Shared, TaskWriter};

pub struct KafkaSink {
    shared: Arc<Shared>,
    admission: Arc<ProducerManager>,
    earlier_records: EarlierRecords,
    is_run: bool,
    has_one_shard: bool,
    /// The pipeline has been seen with a checkpoint or without records, so a shard that has no checkpoint is new.
    is_intact: AtomicBool,
    sampling: tokio::sync::Mutex<()>,
}

impl KafkaSink {
    /// `has_one_shard` says whether the pipeline's file lists exactly one.
    pub fn new(
        pipeline: &str,
        config: KafkaConfig,
        format: Arc<dyn Format>,
        coordinator: Arc<dyn CoordinatorClient>,
        has_one_shard: bool,
    ) -> Self {
        let clients = Clients::new(pipeline, config);
        let topics = Topics::new(clients.clone());
        let is_run = coordinator.identity().is_run;
        let admission = ProducerManager::new(clients.clone(), topics.clone(), coordinator);
        let naming = Naming::new(clients.clone(), topics.clone());
        let losses = Losses::new(topics.clone(), format.clone());
        let shared = Arc::new(Shared { clients, format, topics, naming, losses });
        let earlier_records = EarlierRecords::new(shared.clone());
        let (is_intact, sampling) = Default::default();
        Self { shared, admission, earlier_records, is_run, has_one_shard, is_intact, sampling }
    }
}

#[async_trait]
impl Sink for KafkaSink {
    async fn open(
        &self,
        claim: FencingToken,
        progress: Arc<Progress>,
    ) -> Result<(Box<dyn SinkWriter>, Option<String>)> {
        let shard = claim.shard.clone();
        self.earlier_records.add_shard(&shard);
        let Admitted { transactions, checkpoint, stored_layout, used_topics, signature, warnings } =
            self.admission.admit(claim).await?;
        self.is_intact.fetch_or(stored_layout.is_some(), Relaxed);
        let choice = self.shared.format.shard_key();
        let layout = Layout::decide(choice, self.has_one_shard, stored_layout)?;
        warnings.into_iter().chain(layout.question(choice)).for_each(|warning| progress.warn(warning));
        let mut writer = TaskWriter::new(self.shared.clone(), shard, &layout, &signature, transactions, progress)?;
        writer.verify_topics(used_topics).await?;
        Ok((Box::new(writer), checkpoint))
    }

    async fn identity(&self) -> Result<String> {
        let unknown = || Error::passing("the id of the Kafka cluster is not yet known", "The task tries again.");
        Ok(format!("kafka:{}", self.admission.cluster_id().ok_or_else(unknown)?))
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
            && self.admission.checkpoints.read(HashSet::new(), None).await?.layout()?.is_some()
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
        self.admission.fence_in_turn().await
    }

    async fn settle(&self) {
        self.admission.settle().await;
    }
}
