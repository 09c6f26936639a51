//! Writes records and checkpoints to Kafka in one transaction.
//!
//! A pipeline's tasks on one node share one transactional producer, driven by one thread ([`transactions`]). A batch
//! and the checkpoint after it always join the same transaction, so whichever way a transaction ends, the last
//! committed checkpoint describes exactly the committed records. After any failure the producer is destroyed and all
//! its tasks start again from what [`checkpoints`] reads; nothing is ever resumed from memory. [`admission`] holds the
//! order of steps that keeps former owners out.

mod admission;
mod check;
mod checkpoints;
mod client;
mod config;
mod congestion;
mod contents;
mod lingering;
mod oversized;
mod pacing;
mod producer;
mod reader;
mod topics;
mod transactions;
mod vanished;
mod writer;

use std::path::PathBuf;
use std::sync::Arc;

use admission::Admission;
use async_trait::async_trait;
pub use check::check;
use client::Clients;
pub use config::KafkaConfig;
pub use contents::KafkaContents;
use tailrace_change::{Authority, Claim, Progress, Result, Sink, Writer};
use tailrace_formats::Format;
use topics::Topics;
use writer::{Shared, TaskWriter};

pub struct KafkaSink {
    shared: Arc<Shared>,
    admission: Arc<Admission>,
}

impl KafkaSink {
    pub fn new(
        pipeline: &str,
        config: KafkaConfig,
        format: Arc<dyn Format>,
        authority: Arc<dyn Authority>,
        spill_dir: PathBuf,
    ) -> Self {
        let clients = Clients::new(pipeline, config);
        let topics = Topics::new(clients.clone());
        let admission = Admission::new(clients.clone(), topics.clone(), authority);
        let marks = checkpoints::Checkpoints::new(clients.clone());
        Self { shared: Arc::new(Shared { clients, format, topics, marks, spill_dir }), admission }
    }
}

#[async_trait]
impl Sink for KafkaSink {
    async fn open(&self, claim: Claim, _: Arc<Progress>) -> Result<(Box<dyn Writer>, Option<String>)> {
        let shard = claim.shard.clone();
        let (transactions, checkpoint) = self.admission.admit(claim).await?;
        Ok((Box::new(TaskWriter::new(self.shared.clone(), shard, transactions)), checkpoint))
    }

    async fn fence(&self) -> Result<()> {
        self.admission.fence_in_turn().await
    }

    async fn settle(&self) {
        self.admission.settle().await;
    }
}
