//! This module reads what is committed in a topic, up to a known end.

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::ops::{ControlFlow, Range};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode as Code};
use rdkafka::message::{BorrowedMessage, Headers};
use rdkafka::{Message, Offset, TopicPartitionList};
use tailrace_change::{Error, ErrorKind, Result};
use tailrace_connector::Safeguard;
use tailrace_connector::format::{SOURCE_HEADER, StoredRecord};
use tailrace_kafka::Polling;

use crate::client::{Clients, KafkaContext, REQUEST_TIMEOUT};
use crate::topic_error::TopicError;

#[derive(Clone, Copy)]
pub enum Purpose {
    /// The reader fetches a few records.
    Lookup,
    /// The reader fetches whole topics, and fetches the next records while the last are parsed.
    Bulk,
}

#[derive(Clone, Copy, PartialEq)]
pub enum End {
    /// The read ends when the broker reports the end of the partition.
    Reported,
    /// A record lies beyond the end, so a broker that does not show one is behind.
    BeforeBarrier,
}

pub struct Reader {
    clients: Arc<Clients>,
    committed: BaseConsumer<KafkaContext>,
    /// This client sees a topic's true end. Anyone's open transaction holds back the end that a `read_committed` client
    /// sees.
    uncommitted: OnceCell<BaseConsumer<KafkaContext>>,
}

impl Reader {
    pub fn new(clients: &Arc<Clients>, purpose: Purpose) -> Result<Self> {
        let backoff_ms = match purpose {
            Purpose::Lookup => "5",
            Purpose::Bulk => "1",
        };
        let committed = clients.create(&[
            // The client insists on a group, but never joins it or stores offsets in it.
            ("group.id", &format!("tailrace-{}", clients.pipeline)),
            ("enable.auto.commit", "false"),
            ("enable.partition.eof", "true"),
            ("isolation.level", "read_committed"),
            ("auto.offset.reset", "earliest"),
            ("fetch.wait.max.ms", "5"),
            ("fetch.queue.backoff.ms", backoff_ms),
            ("fetch.error.backoff.ms", "20"),
            ("queued.max.messages.kbytes", "2048"),
            // An answer takes about ten times its size once it is inflated and queued.
            ("max.partition.fetch.bytes", "262144"),
        ])?;
        Ok(Self {
            clients: clients.clone(),
            committed,
            uncommitted: OnceCell::new(),
        })
    }

    fn authorize(&self) -> Result<()> {
        self.clients.authorize(self.committed.client())
    }

    /// This method returns the offsets before a record of a topic's first partition, once they are decided.
    pub fn decided_before(&self, topic: &str, offset: i64) -> Result<Range<i64>> {
        self.authorize()?;
        Ok(self.wait_until_decided(topic, 0, offset + 1)?..offset)
    }

    /// This method returns a partition's offsets as they are now, once every transaction among them has ended.
    fn decided(&self, topic: &str, partition: i32) -> Result<Range<i64>, TopicError> {
        self.authorize()?;
        let uncommitted = self.uncommitted()?;
        self.clients.authorize(uncommitted.client())?;
        uncommitted.poll(Duration::ZERO);
        let written = with_retries(|| uncommitted.fetch_watermarks(topic, partition, REQUEST_TIMEOUT));
        let (_, end) = written.map_err(|error| self.explain(topic, &error))?;
        Ok(self.wait_until_decided(topic, partition, end)?..end)
    }

    fn uncommitted(&self) -> Result<&BaseConsumer<KafkaContext>> {
        if let Some(client) = self.uncommitted.get() {
            return Ok(client);
        }
        let client = self.clients.create(&[("isolation.level", "read_uncommitted")])?;
        Ok(self.uncommitted.get_or_init(|| client))
    }

    /// This method returns the partition's first offset.
    fn wait_until_decided(&self, topic: &str, partition: i32, end: i64) -> Result<i64, TopicError> {
        let start = with_retries(
            || match self.committed.fetch_watermarks(topic, partition, REQUEST_TIMEOUT)? {
                (start, decided) if decided >= end || Safeguard::Fencing.is_off() => Ok(start),
                _ => Err(KafkaError::MetadataFetch(Code::ConcurrentTransactions)),
            },
        );
        start.map_err(|error| self.explain(topic, &error))
    }

    /// This method returns [`Self::decided`] for each partition. A topic that does not exist has none.
    pub fn partitions(&self, topic: &str) -> Result<BTreeMap<i32, Range<i64>>, TopicError> {
        self.authorize()?;
        let metadata = self.committed.fetch_metadata(Some(topic), REQUEST_TIMEOUT);
        let metadata = metadata.map_err(|error| self.explain(topic, &error))?;
        let mut partitions = BTreeMap::new();
        for found in metadata.topics() {
            if let Some(code) = found
                .error()
                .map(Code::from)
                .filter(|code| *code != Code::UnknownTopicOrPartition)
            {
                return Err(self.explain(topic, &KafkaError::MetadataFetch(code)));
            }
            for partition in found.partitions() {
                partitions.insert(partition.id(), self.decided(topic, partition.id())?);
            }
        }
        Ok(partitions)
    }

    /// This method says whether some partition no longer starts at its first offset.
    pub fn has_lost_its_start(&self, topic: &str, partitions: usize) -> Result<bool, TopicError> {
        for partition in 0..partitions as i32 {
            if self.wait_until_decided(topic, partition, 0)? > 0 {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// This method fetches from the topic without waiting for anyone's open transaction.
    pub fn try_reading(&self, topic: &str) -> Result<(), TopicError> {
        self.read(topic, 0, 0..0, End::Reported, |_| ControlFlow::Break(()))
    }

    pub fn read(
        &self,
        topic: &str,
        partition: i32,
        offsets: Range<i64>,
        end: End,
        mut visit: impl FnMut(&BorrowedMessage) -> ControlFlow<()>,
    ) -> Result<(), TopicError> {
        let explain = |error| self.explain(topic, &error);
        let mut assignment = TopicPartitionList::new();
        assignment
            .add_partition_offset(topic, partition, Offset::Offset(offsets.start))
            .map_err(explain)?;
        self.committed.assign(&assignment).map_err(explain)?;
        let mut last_message_at = Instant::now();
        loop {
            self.authorize()?;
            match self.committed.poll(Duration::from_millis(100)) {
                Some(Ok(message)) if message.offset() < offsets.end && visit(&message).is_continue() => {
                    last_message_at = Instant::now();
                }
                Some(Err(KafkaError::PartitionEOF(_))) if end == End::BeforeBarrier && !Safeguard::Fencing.is_off() => {
                }
                Some(Ok(_) | Err(KafkaError::PartitionEOF(_))) => return self.committed.unassign().map_err(explain),
                Some(Err(error)) if error.rdkafka_error_code() != Some(Code::GroupAuthorizationFailed) => {
                    return Err(explain(error));
                }
                _ if last_message_at.elapsed() > REQUEST_TIMEOUT => {
                    return Err(explain(KafkaError::MessageConsumption(Code::OperationTimedOut)));
                }
                _ => {}
            }
        }
    }

    fn explain(&self, topic: &str, error: &KafkaError) -> TopicError {
        let explained = self
            .clients
            .explain(&format!("read topic {topic}"), error, self.committed.context());
        match error.rdkafka_error_code() {
            Some(Code::TopicAuthorizationFailed) if topic != self.clients.checkpoint_topic => {
                TopicError::Refused(Error::new(
                    ErrorKind::PermissionDenied,
                    explained.cause,
                    format!("Allow Read on topic {topic}."),
                ))
            }
            _ => TopicError::Other(explained),
        }
    }
}

#[inline]
pub fn stored<'a>(message: &'a BorrowedMessage) -> StoredRecord<'a> {
    StoredRecord {
        key: message.key(),
        value: message.payload(),
        source: header(message, SOURCE_HEADER),
    }
}

#[inline]
pub fn header<'a>(message: &'a BorrowedMessage, name: &str) -> Option<&'a [u8]> {
    message
        .headers()?
        .iter()
        .filter(|header| header.key == name)
        .last()?
        .value
}

/// This function waits out a partition that is still finding its leader, or a transaction that is still open.
fn with_retries<T>(mut ask: impl FnMut() -> KafkaResult<T>) -> KafkaResult<T> {
    let polling = Polling::start();
    let is_refusal = |error: &KafkaError| error.rdkafka_error_code() == Some(Code::TopicAuthorizationFailed);
    loop {
        match ask() {
            Err(error) if polling.has_time() && !is_refusal(&error) => std::thread::sleep(polling.step()),
            answer => return answer,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_broker_that_is_not_ready_is_asked_ever_less_often() {
        let ready = Instant::now() + Duration::from_millis(500);
        let mut questions = 0;
        let answer = with_retries(|| {
            questions += 1;
            if Instant::now() < ready {
                Err(KafkaError::MetadataFetch(Code::LeaderNotAvailable))
            } else {
                Ok(())
            }
        });
        // A slow machine only asks less.
        assert!(answer.is_ok() && questions < 25, "{questions} questions");
    }
}
