//! This module has a `read_committed` reader of topics that need not exist yet.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::KafkaError;
use rdkafka::message::{BorrowedMessage, Headers};
use rdkafka::{Message, Offset, TopicPartitionList};
use serde_json::Value;

use crate::kafka::Kafka;
use crate::wait::PATIENCE;

#[derive(Clone, Debug, PartialEq)]
pub struct Record {
    pub partition: i32,
    /// The key's exact text.
    pub key: Option<String>,
    /// A tombstone's value is `Null`.
    pub value: Value,
    pub headers: BTreeMap<String, String>,
}

impl Record {
    pub fn of(message: &BorrowedMessage) -> Self {
        let text = |bytes: &[u8]| String::from_utf8(bytes.to_vec()).expect("UTF-8");
        let headers = message.headers().into_iter().flat_map(|headers| headers.iter());
        Self {
            partition: message.partition(),
            key: message.key().map(text),
            value: message
                .payload()
                .map_or(Value::Null, |bytes| serde_json::from_slice(bytes).expect("JSON")),
            headers: headers
                .map(|header| (header.key.into(), text(header.value.unwrap_or_default())))
                .collect(),
        }
    }
}

pub struct Reader {
    consumer: BaseConsumer,
    /// Topics that did not exist when last looked for.
    awaited: Vec<String>,
    next_look: Instant,
    /// The first poll assigns these. An earlier assignment would report an end that has long moved on by then.
    starts: Option<TopicPartitionList>,
    assigned: Vec<(String, i32)>,
    /// The partitions whose last event was their end. librdkafka does not say of which topic.
    at_end: BTreeSet<i32>,
}

impl Reader {
    pub fn new(kafka: &Kafka, topics: &[impl AsRef<str>]) -> Self {
        let mut config = kafka.client_config();
        config
            .set("group.id", "testbed")
            .set("isolation.level", "read_committed")
            .set("enable.auto.commit", "false")
            .set("enable.partition.eof", "true")
            .set("auto.offset.reset", "earliest")
            .set("fetch.wait.max.ms", "100")
            .set("fetch.error.backoff.ms", "50")
            .set("fetch.queue.backoff.ms", "10");
        Self {
            consumer: config.create().unwrap(),
            awaited: topics.iter().map(|topic| topic.as_ref().into()).collect(),
            next_look: Instant::now(),
            starts: None,
            assigned: Vec::new(),
            at_end: BTreeSet::new(),
        }
    }

    /// This function returns a reader of the records that a topic, which must exist, gets from now on.
    pub fn from_now(kafka: &Kafka, topic: &str) -> Self {
        let mut reader = Self::new(kafka, &[] as &[&str]);
        let mut ends = TopicPartitionList::new();
        for partition in 0..kafka.partitions(topic).expect("the topic exists") as i32 {
            let (_, end) = reader
                .consumer
                .fetch_watermarks(topic, partition, PATIENCE)
                .expect("Kafka answers");
            ends.add_partition_offset(topic, partition, Offset::Offset(end))
                .unwrap();
            reader.assigned.push((topic.into(), partition));
        }
        reader.starts = Some(ends);
        reader
    }

    /// This function returns the next message, unparsed, if one comes within a moment.
    pub fn poll_raw(&mut self) -> Option<BorrowedMessage<'_>> {
        if let Some(starts) = self.starts.take() {
            self.consumer.incremental_assign(&starts).unwrap();
        }
        self.look_for_topics();
        match self.consumer.poll(Duration::from_millis(50))? {
            Ok(message) => {
                self.at_end.remove(&message.partition());
                Some(message)
            }
            Err(KafkaError::PartitionEOF(partition)) => {
                self.at_end.insert(partition);
                None
            }
            // The broker is away, and librdkafka carries on when it is back.
            Err(_) => None,
        }
    }

    pub fn poll(&mut self) -> Option<Record> {
        self.poll_raw().map(|message| Record::of(&message))
    }

    /// This method waits for the next `count` records.
    #[track_caller]
    pub fn take(&mut self, count: usize) -> Vec<Record> {
        let (start, mut records) = (Instant::now(), Vec::new());
        while records.len() < count {
            assert!(
                start.elapsed() < PATIENCE,
                "only {} of {count} records came",
                records.len()
            );
            records.extend(self.poll());
        }
        records
    }

    /// This function says whether a reader of one topic has reached the end of each partition.
    pub fn is_at_end(&self) -> bool {
        self.awaited.is_empty() && self.at_end.len() == self.assigned.len()
    }

    /// A reader of one topic returns the records up to its end.
    #[track_caller]
    pub fn read_to_end(&mut self) -> Vec<Record> {
        // An end that it reached before may have moved on.
        let (start, mut records) = (Instant::now(), Vec::from_iter(self.poll()));
        while !self.is_at_end() {
            assert!(
                start.elapsed() < PATIENCE,
                "the end was not reached; missing topics: {:?}",
                self.awaited
            );
            records.extend(self.poll());
        }
        records
    }

    /// The sum of the topics' end offsets, found without reading them. It counts transaction markers too.
    pub fn offsets_written(kafka: &Kafka, topics: &[String]) -> impl FnMut() -> u64 + use<> {
        let consumer: BaseConsumer = kafka.client_config().create().unwrap();
        let topics = topics.to_vec();
        move || {
            let Ok(metadata) = consumer.fetch_metadata(None, PATIENCE) else {
                return 0;
            };
            let mut sum = 0;
            for topic in metadata
                .topics()
                .iter()
                .filter(|topic| topics.iter().any(|name| name == topic.name()))
            {
                for partition in topic.partitions() {
                    sum += consumer
                        .fetch_watermarks(topic.name(), partition.id(), PATIENCE)
                        .map_or(0, |ends| ends.1);
                }
            }
            sum as u64
        }
    }

    fn look_for_topics(&mut self) {
        if self.awaited.is_empty() || Instant::now() < self.next_look {
            return;
        }
        self.next_look = Instant::now() + Duration::from_millis(100);
        let Ok(metadata) = self.consumer.fetch_metadata(None, Duration::from_secs(2)) else {
            return;
        };
        let mut found = TopicPartitionList::new();
        for topic in metadata.topics().iter().filter(|topic| !topic.partitions().is_empty()) {
            let Some(index) = self.awaited.iter().position(|name| name == topic.name()) else {
                continue;
            };
            self.awaited.swap_remove(index);
            for partition in topic.partitions() {
                found
                    .add_partition_offset(topic.name(), partition.id(), Offset::Offset(0))
                    .unwrap();
                self.assigned.push((topic.name().into(), partition.id()));
            }
        }
        if found.count() > 0 {
            self.consumer.incremental_assign(&found).unwrap();
        }
    }
}
