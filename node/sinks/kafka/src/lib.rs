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
mod lingering;
mod producer;
mod topics;
mod transactions;

use std::collections::HashMap;
use std::sync::Arc;

use admission::Admission;
use async_trait::async_trait;
pub use check::check;
use client::Clients;
pub use config::KafkaConfig;
use tailrace_change::{Authority, Claim, Error, Parcel, Result, Sink, Writer};
use tailrace_formats::{Encoder, Format, Record, Records};
use topics::{Topic, Topics};
use transactions::{Delivery, Transactions};

/// A record's framing in a batch of its own, which counts towards a topic's limit.
const RECORD_OVERHEAD: usize = 128;

pub struct KafkaSink {
    format: Arc<dyn Format>,
    topics: Arc<Topics>,
    admission: Arc<Admission>,
}

impl KafkaSink {
    pub fn new(pipeline: &str, config: KafkaConfig, format: Arc<dyn Format>, authority: Arc<dyn Authority>) -> Self {
        let clients = Clients::new(pipeline, config);
        let topics = Topics::new(clients.clone());
        Self { format, admission: Admission::new(clients, topics.clone(), authority), topics }
    }
}

#[async_trait]
impl Sink for KafkaSink {
    async fn open(&self, claim: Claim) -> Result<(Box<dyn Writer>, Option<String>)> {
        let shard: Arc<str> = claim.shard.as_str().into();
        let (transactions, checkpoint) = self.admission.admit(claim).await?;
        let encoder = self.format.encoder(&shard);
        let writer = TaskWriter { shard, encoder, transactions, topics: self.topics.clone(), known: HashMap::new() };
        Ok((Box::new(writer), checkpoint))
    }

    async fn fence(&self) -> Result<()> {
        self.admission.fence().await
    }

    async fn settle(&self) {
        self.admission.settle().await;
    }
}

struct TaskWriter {
    shard: Arc<str>,
    encoder: Box<dyn Encoder>,
    transactions: Transactions,
    topics: Arc<Topics>,
    /// Looked up afresh by each attempt, so that a restart sees a raised limit or a deleted topic.
    known: HashMap<String, Arc<Topic>>,
}

#[async_trait]
impl Writer for TaskWriter {
    async fn write(&mut self, Parcel { batch, mut receipt }: Parcel, checkpoint: String) -> Result<()> {
        let records = self.encoder.encode(&batch)?;
        drop(batch);
        receipt.encoded(records.buffer.len());
        // Whatever could abort the shared transaction is ruled out here, where it fails only this task.
        let topics = self.topics_of(&records).await?;
        for record in &records.records {
            if let Some(topic) = &topics[record.route as usize]
                && record.size() + RECORD_OVERHEAD > topic.max_bytes
            {
                return Err(too_large(&records, record, topic));
            }
        }
        self.transactions.deliver(Delivery { shard: self.shard.clone(), records, topics, checkpoint, receipt });
        Ok(())
    }

    async fn broken(&mut self) -> Error {
        self.transactions.failure().await
    }
}

impl TaskWriter {
    /// The topic of each route that has records.
    async fn topics_of(&mut self, records: &Records) -> Result<Vec<Option<Arc<Topic>>>> {
        let mut names = vec![None; records.routes.len()];
        for record in &records.records {
            names[record.route as usize] = Some(records.routes[record.route as usize].topic.as_str());
        }
        let new: Vec<&str> = names.iter().flatten().copied().filter(|name| !self.known.contains_key(*name)).collect();
        if !new.is_empty() {
            let found = self.topics.for_records(&new).await?;
            self.known.extend(found.into_iter().map(|topic| (topic.name.clone(), topic)));
        }
        Ok(names.into_iter().map(|name| self.known.get(name?).cloned()).collect())
    }
}

fn too_large(records: &Records, record: &Record, topic: &Topic) -> Error {
    let table = &records.routes[record.route as usize].table;
    let key = String::from_utf8_lossy(records.part(&record.key).unwrap_or(b"(none)"));
    let needed = record.size() + RECORD_OVERHEAD;
    Error::lasting(
        format!(
            "table {table}, key {key}: its record takes {needed} bytes, and topic {} allows {}",
            topic.name, topic.max_bytes
        ),
        format!("Raise the topic's max.message.bytes to {needed} or more, then restart the task."),
    )
}
