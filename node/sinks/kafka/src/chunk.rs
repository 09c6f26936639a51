//! This module gathers tasks' deliveries, and turns them into Kafka's batches.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use tailrace_connector::Ack;
use tailrace_connector::format::{Record, Records};
use tailrace_kafka::ProducerClient;
use tailrace_producer::{BatchEncoder, Batches, Result};

use crate::layout::LAYOUT_HEADER;
use crate::takeover::WRITER_HEADER;
use crate::topic::Topic;
use crate::used_topics::PAGES_HEADER;

pub struct Delivery {
    pub records: Records,
    /// Each route that has records has its topic here.
    pub topics: Vec<Option<Arc<Topic>>>,
    /// The checkpoint is stored under this key.
    pub key: String,
    pub checkpoint: Checkpoint,
    /// These are the keys and texts of those pages of the task's [topics](crate::used_topics) that are due.
    pub pages: Vec<(String, String)>,
    pub ack: Ack,
}

pub struct Checkpoint {
    pub text: String,
    /// This header holds the pipeline's [layout](crate::layout).
    pub layout: Arc<str>,
    /// This header names the [writer](crate::takeover).
    pub writer: Arc<str>,
    pub page_count: usize,
}

/// A chunk holds whole deliveries, each with its checkpoint, and always joins one transaction whole.
#[derive(Default)]
pub struct Chunk {
    pub bytes: usize,
    pub acks: Vec<Ack>,
    /// Each delivery's records come with the index in `topics` of each of its routes.
    records: Vec<(Records, Vec<usize>)>,
    topics: Vec<Arc<Topic>>,
    topic_indexes: HashMap<String, usize>,
    checkpoints: BTreeMap<String, Checkpoint>,
    pages: BTreeMap<String, String>,
}

impl Chunk {
    pub fn add(&mut self, delivery: Delivery) {
        let indexes = delivery
            .topics
            .into_iter()
            .map(|topic| topic.map_or(usize::MAX, |topic| self.index_of(topic)));
        let indexes = indexes.collect();
        self.bytes += delivery.records.buffer.len();
        self.records.push((delivery.records, indexes));
        self.checkpoints.insert(delivery.key, delivery.checkpoint);
        self.pages.extend(delivery.pages);
        self.acks.push(delivery.ack);
    }

    pub fn is_empty(&self) -> bool {
        self.records.is_empty()
    }

    pub fn topic_names(&self) -> impl Iterator<Item = &str> {
        self.topics.iter().map(|topic| topic.name.as_str())
    }

    /// The counts are those of the topics' partitions, in the order of [`Self::topic_names`].
    pub fn encode(&self, counts: &[usize], checkpoint_topic: &Topic, client: &ProducerClient) -> Result<Batches> {
        // A broker may compress a batch again in another way, so a batch keeps well below its topic's limit.
        let limit_of = |topic: &Topic| client.batch_bytes.min(topic.max_bytes / 2);
        let mut encoder = BatchEncoder::new(client.compression);
        for (topic, partitions) in self.topics.iter().zip(self.by_partition(counts, client)) {
            for (partition, records) in partitions.into_iter().enumerate().filter(|(_, it)| !it.is_empty()) {
                encoder.add(&topic.name, partition, limit_of(topic), records)?;
            }
        }

        let page_counts = Vec::from_iter(self.checkpoints.values().map(|it| it.page_count.to_string()));
        let headers = self
            .checkpoints
            .values()
            .zip(&page_counts)
            .map(|(checkpoint, page_count)| {
                [
                    (LAYOUT_HEADER, &*checkpoint.layout),
                    (WRITER_HEADER, &*checkpoint.writer),
                    (PAGES_HEADER, page_count.as_str()),
                ]
            });
        let headers = Vec::from_iter(headers);
        let pages = self.pages.iter().map(|(key, page)| (key, page, &[][..]));
        let checkpoints = self.checkpoints.iter().zip(&headers);
        let checkpoints = checkpoints.map(|((key, checkpoint), headers)| (key, &checkpoint.text, &headers[..]));
        let records = pages.chain(checkpoints);
        let records = records.map(|(key, text, headers)| (Some(key.as_bytes()), Some(text.as_bytes()), headers));
        encoder.add(&checkpoint_topic.name, 0, limit_of(checkpoint_topic), records)?;
        Ok(encoder.finish())
    }

    /// Two routes or two tasks may share a topic, whose records must stay in order. So topics are told apart by name.
    fn index_of(&mut self, topic: Arc<Topic>) -> usize {
        if let Some(&index) = self.topic_indexes.get(&topic.name) {
            // The later description may know of a lowered limit.
            self.topics[index] = topic;
            return index;
        }
        self.topic_indexes.insert(topic.name.clone(), self.topics.len());
        self.topics.push(topic);
        self.topics.len() - 1
    }

    /// This method returns the records of each partition of each topic, in their order.
    fn by_partition(&self, counts: &[usize], client: &ProducerClient) -> Vec<Vec<Vec<RecordView<'_>>>> {
        let mut topics = Vec::from_iter(counts.iter().map(|count| vec![Vec::new(); *count]));
        // Records that may go anywhere go to one partition together, and the next chunk's to another.
        let anywhere = rand::random::<u32>() as usize;
        for (records, indexes) in &self.records {
            for record in &records.records {
                let partitions = &mut topics[indexes[record.route as usize]];
                let chosen = match record.partition {
                    Some(given) => Some(given as usize % partitions.len()),
                    None => client
                        .partitioner
                        .partition(records.part(&record.key), partitions.len()),
                };
                let chosen = chosen.unwrap_or(anywhere % partitions.len());
                partitions[chosen].push(RecordView { records, record });
            }
        }
        topics
    }
}

#[derive(Clone, Copy)]
pub struct RecordView<'a> {
    pub records: &'a Records,
    pub record: &'a Record,
}

impl tailrace_producer::Record for RecordView<'_> {
    fn key(&self) -> Option<&[u8]> {
        self.records.part(&self.record.key)
    }

    fn value(&self) -> Option<&[u8]> {
        self.records.part(&self.record.value)
    }

    fn headers(&self) -> impl ExactSizeIterator<Item = (&str, Option<&[u8]>)> {
        let headers = self.record.headers.iter();
        headers.map(|(name, value)| (&**name, self.records.part(value)))
    }

    fn unix_millis(&self) -> Option<i64> {
        self.record.unix_millis
    }
}
