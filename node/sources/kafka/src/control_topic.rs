//! This module tells whether the tables of a stopped Iceberg sink connector hold every record before its offsets.
//!
//! The connector's workers store their offsets in the transaction in which they announce their files on the control
//! topic. Its coordinator commits those files later, and moves its own group's offsets on that topic only when every
//! table has them. So the rows of an announcement past the coordinator's offsets may be in no table.

use std::collections::BTreeSet;
use std::time::Instant;

use rdkafka::consumer::Consumer;
use rdkafka::error::KafkaError;
use rdkafka::{Message, Offset, TopicPartitionList};
use serde_json::Value;
use tailrace_change::{Error, ErrorKind, Result};
use tailrace_kafka::{REQUEST_TIMEOUT, blocking};

use crate::KafkaSourceConfig;
use crate::topics::TopicClient;

const MAGIC: &[u8] = &[0xc2, 0x01];
const FIRST_FIELDS: [&str; 4] = ["id", "type", "timestamp", "group_id"];
const DATA_WRITTEN: i64 = 1;

/// This function fails unless the connector has committed all that it announced. The `group` is its consumer group.
pub async fn confirm_handover(config: KafkaSourceConfig, topic: String, group: String) -> Result<()> {
    blocking(move || {
        // An open transaction of another connector must hide no announcement. An aborted one costs only a second try.
        let settings = [
            ("group.id", &*format!("{group}-coord")),
            ("isolation.level", "read_uncommitted"),
            ("enable.partition.eof", "true"),
        ];
        ControlTopic {
            client: TopicClient::connect_with(&config, &settings)?,
            topic,
            group,
        }
        .confirm()
    })
    .await
}

struct ControlTopic {
    client: TopicClient,
    topic: String,
    group: String,
}

impl ControlTopic {
    fn confirm(&self) -> Result<()> {
        let committed = self.coordinator_offsets()?;
        let has_committed = committed
            .elements()
            .iter()
            .any(|it| matches!(it.offset(), Offset::Offset(_)));
        let mut unread = TopicPartitionList::new();
        for element in committed.elements() {
            let (first, end) = self.client.ends(&self.topic, element.partition())?;
            let from = match element.offset() {
                Offset::Offset(offset) => offset,
                // The coordinator stores no offset for a partition that has had no event in its time.
                _ if has_committed => first,
                _ => 0,
            };
            if !(first..=end).contains(&from) {
                return Err(
                    self.unconfirmed("no longer holds the events that tell whether the last files were committed")
                );
            }
            if from < end {
                let added = unread.add_partition_offset(&self.topic, element.partition(), Offset::Offset(from));
                added.map_err(|error| self.explain(&error))?;
            }
        }
        self.refuse_announcements(&unread)
    }

    fn coordinator_offsets(&self) -> Result<TopicPartitionList> {
        let consumer = &self.client.consumer;
        let metadata = consumer
            .fetch_metadata(Some(&self.topic), REQUEST_TIMEOUT)
            .map_err(|it| self.explain(&it))?;
        let mut partitions = TopicPartitionList::new();
        for partition in metadata.topics().iter().flat_map(|topic| topic.partitions()) {
            partitions.add_partition(&self.topic, partition.id());
        }
        if partitions.count() == 0 {
            let cause = format!("Kafka shows no control topic {}", self.topic);
            return Err(Error::new(
                ErrorKind::Config,
                cause,
                "Give the sink's own brokers, and allow Describe and Read on that topic.",
            ));
        }
        consumer
            .committed_offsets(partitions, REQUEST_TIMEOUT)
            .map_err(|error| self.explain(&error))
    }

    fn refuse_announcements(&self, unread: &TopicPartitionList) -> Result<()> {
        let consumer = &self.client.consumer;
        consumer.assign(unread).map_err(|error| self.explain(&error))?;
        let mut open: BTreeSet<_> = unread.elements().iter().map(|element| element.partition()).collect();
        let mut last_message_at = Instant::now();
        while !open.is_empty() {
            match consumer.poll(REQUEST_TIMEOUT / 10) {
                None if last_message_at.elapsed() < REQUEST_TIMEOUT => continue,
                None => {
                    return Err(Error::new(
                        ErrorKind::Unavailable,
                        format!("topic {} gives no answer", self.topic),
                        "Try again.",
                    ));
                }
                Some(Err(KafkaError::PartitionEOF(partition))) => drop(open.remove(&partition)),
                Some(Err(error)) => return Err(self.explain(&error)),
                Some(Ok(message)) => self.refuse_announcement(message.payload().unwrap_or_default())?,
            }
            last_message_at = Instant::now();
        }
        Ok(())
    }

    fn refuse_announcement(&self, event: &[u8]) -> Result<()> {
        match type_and_group(event) {
            Some((DATA_WRITTEN, group)) if group == self.group.as_bytes() => {
                Err(self.unconfirmed("holds files that the sink has announced and not committed"))
            }
            Some(_) => Ok(()),
            None => Err(Error::new(
                ErrorKind::Unsupported,
                format!(
                    "control topic {} holds an event that is not in Apache Iceberg's format",
                    self.topic
                ),
                "Move to Apache Iceberg's own sink first, and let it commit once.",
            )),
        }
    }

    fn unconfirmed(&self, finding: &str) -> Error {
        Error::new(
            ErrorKind::Rejected,
            format!(
                "control topic {} {finding}, so rows before the offsets may be in no table",
                self.topic
            ),
            "Resume the sink with iceberg.kafka.auto.offset.reset=earliest until it has committed, stop it, and import it again.",
        )
    }

    fn explain(&self, error: &KafkaError) -> Error {
        self.client.explain(
            &format!("read control topic {} as group {}-coord", self.topic, self.group),
            error,
        )
    }
}

/// An event is two magic bytes, its Avro schema after a length of two bytes, and the Avro record.
fn type_and_group(event: &[u8]) -> Option<(i64, &[u8])> {
    let (length, rest) = event.strip_prefix(MAGIC)?.split_first_chunk()?;
    let (schema, record) = rest.split_at_checked(u16::from_be_bytes(*length).into())?;
    let schema: Value = serde_json::from_slice(schema).ok()?;
    let names = schema["fields"]
        .as_array()?
        .iter()
        .filter_map(|field| field["name"].as_str());
    if !names.take(FIRST_FIELDS.len()).eq(FIRST_FIELDS) {
        return None;
    }
    let mut rest = record.get(size_of::<uuid::Bytes>()..)?;
    let kind = long(&mut rest)?;
    let _timestamp = long(&mut rest)?;
    let length = long(&mut rest)?;
    Some((kind, rest.get(..usize::try_from(length).ok()?)?))
}

/// This function reads one of Avro's zigzag numbers.
fn long(bytes: &mut &[u8]) -> Option<i64> {
    let length = bytes.iter().take(10).position(|byte| byte & 0x80 == 0)? + 1;
    let zigzag = bytes
        .split_off(..length)?
        .iter()
        .rev()
        .fold(0u64, |sum, byte| sum << 7 | u64::from(byte & 0x7f));
    Some((zigzag >> 1) as i64 ^ -((zigzag & 1) as i64))
}
