//! Lists, describes and reads the source's topics.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;

use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::KafkaError;
use tailrace_change::{Error, Result};
use tailrace_kafka::{Connection, KafkaContext, REQUEST_TIMEOUT};

use crate::KafkaSourceConfig;
use crate::position::KnownTopic;

/// This is a `read_committed` client that joins no group and stores no offsets.
pub struct TopicClient {
    pub connection: Connection,
    pub consumer: BaseConsumer<KafkaContext>,
}

impl TopicClient {
    pub fn connect(config: &KafkaSourceConfig) -> Result<Self> {
        Self::connect_with(config, &[])
    }

    pub fn connect_with(config: &KafkaSourceConfig, overrides: &[(&str, &str)]) -> Result<Self> {
        let connection = config.connection();
        let group = format!("tailrace-{}", config.pipeline);
        let usual = [
            ("group.id", group.as_str()),
            ("enable.auto.commit", "false"),
            ("isolation.level", "read_committed"),
            ("auto.offset.reset", "error"),
            ("fetch.queue.backoff.ms", "5"),
            ("queued.max.messages.kbytes", "8192"),
            ("fetch.max.bytes", "4194304"),
        ];
        let consumer: BaseConsumer<KafkaContext> = connection.create(&[&usual, overrides].concat())?;
        connection.authorize(consumer.client())?;
        Ok(Self { connection, consumer })
    }

    pub fn explain(&self, doing: &str, error: &KafkaError) -> Error {
        self.connection.explain(doing, error, self.consumer.context())
    }

    /// This method returns the source's topics, each with its count of partitions.
    pub fn list(&self, config: &KafkaSourceConfig) -> Result<BTreeMap<String, usize>> {
        let metadata = self.consumer.fetch_metadata(None, REQUEST_TIMEOUT);
        let metadata = metadata.map_err(|error| self.explain("list the topics", &error))?;
        self.connection.has_signed_in.store(true, Relaxed);
        let wanted = metadata.topics().iter().filter(|topic| config.reads(topic.name()));
        Ok(wanted
            .map(|topic| (topic.name().to_owned(), topic.partitions().len()))
            .collect())
    }

    /// This method leaves out a topic that the broker cannot describe just now.
    pub fn describe<'a>(&self, names: impl Iterator<Item = &'a str>) -> Result<BTreeMap<String, KnownTopic>> {
        let names = Vec::from_iter(names);
        if names.is_empty() {
            return Ok(BTreeMap::new());
        }
        let answers = self
            .connection
            .runtime
            .block_on(self.connection.describe_topics(&names))?;
        let described = answers
            .into_iter()
            .filter_map(|(name, answer)| Some((name, answer.ok()?)));
        Ok(described
            .map(|(name, it)| {
                (
                    name,
                    KnownTopic {
                        id: it.id,
                        partitions: it.partitions,
                    },
                )
            })
            .collect())
    }

    /// This method returns the first offset, and the end of what is committed.
    pub fn ends(&self, topic: &str, partition: i32) -> Result<(i64, i64)> {
        let ends = self.consumer.fetch_watermarks(topic, partition, REQUEST_TIMEOUT);
        ends.map_err(|error| self.explain(&format!("read topic {topic}"), &error))
    }
}
