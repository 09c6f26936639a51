//! Reads shards' last committed checkpoints.
//!
//! The topic is read from its end backwards, in growing windows, so the time does not depend on how many checkpoints
//! have piled up before. Only a shard that has none needs the whole topic, which compaction keeps short.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode as Code};
use rdkafka::producer::{BaseProducer, Producer};
use rdkafka::{Message, Offset, TopicPartitionList};
use tailrace_change::Result;

use crate::client::{Clients, Listener, REQUEST_TIMEOUT, blocking};
use crate::lingering::Lingering;

const FIRST_WINDOW: i64 = 1000;

pub struct Checkpoints {
    clients: Arc<Clients>,
    readers: Lingering<Readers>,
}

struct Readers {
    committed: BaseConsumer<Listener>,
    /// Sees the topic's true end; a `read_committed` client's end is held back by anyone's open transaction.
    uncommitted: BaseProducer<Listener>,
}

impl Checkpoints {
    pub fn new(clients: Arc<Clients>) -> Self {
        Self { clients, readers: Lingering::default() }
    }

    pub async fn read(&self, shards: HashSet<String>) -> Result<HashMap<String, String>> {
        self.with_readers(|readers, topic| readers.read(topic, shards)).await
    }

    /// Fetches from the topic without waiting for anyone's open transaction.
    pub async fn try_reading(&self) -> Result<()> {
        self.with_readers(|readers, topic| readers.read_window(topic, 0, 0, &HashSet::new()).map(drop)).await
    }

    async fn with_readers<T: Send + 'static>(
        &self,
        read: impl FnOnce(&Readers, &str) -> KafkaResult<T> + Send + 'static,
    ) -> Result<T> {
        let clients = self.clients.clone();
        let readers = self.readers.get(|| Readers::new(&clients))?;
        let read = blocking(move || {
            let topic = &clients.checkpoint_topic;
            let explain = |error| clients.explain(&format!("read topic {topic}"), &error, readers.committed.context());
            read(&readers, topic).map_err(explain)
        });
        read.await.inspect_err(|_| self.readers.discard())
    }
}

impl Readers {
    fn new(clients: &Clients) -> Result<Self> {
        let committed = clients.create(&[
            // The client insists on a group, but never joins it or stores offsets in it.
            ("group.id", &format!("tailrace-{}", clients.pipeline)),
            ("enable.auto.commit", "false"),
            ("enable.partition.eof", "true"),
            ("isolation.level", "read_committed"),
            ("auto.offset.reset", "earliest"),
            ("fetch.wait.max.ms", "5"),
            ("fetch.queue.backoff.ms", "5"),
            ("fetch.error.backoff.ms", "20"),
            ("queued.max.messages.kbytes", "2048"),
        ])?;
        Ok(Self { committed, uncommitted: clients.create(&[("isolation.level", "read_uncommitted")])? })
    }

    fn read(&self, topic: &str, mut wanted: HashSet<String>) -> KafkaResult<HashMap<String, String>> {
        self.uncommitted.poll(Duration::ZERO);
        let (start, mut end) = patiently(|| self.uncommitted.client().fetch_watermarks(topic, 0, REQUEST_TIMEOUT))?;
        patiently(|| match self.committed.fetch_watermarks(topic, 0, REQUEST_TIMEOUT)? {
            (_, decided) if decided < end => Err(KafkaError::MetadataFetch(Code::ConcurrentTransactions)),
            _ => Ok(()),
        })?;
        let mut found = HashMap::new();
        let mut window = FIRST_WINDOW;
        while !wanted.is_empty() && end > start {
            let from = (end - window).max(start);
            for (shard, checkpoint) in self.read_window(topic, from, end, &wanted)? {
                wanted.remove(&shard);
                found.extend(checkpoint.map(|checkpoint| (shard, checkpoint)));
            }
            (end, window) = (from, window.saturating_mul(8));
        }
        Ok(found)
    }

    /// Each wanted shard's last record from `from` to before `end`; `None` for a tombstone.
    fn read_window(
        &self,
        topic: &str,
        from: i64,
        end: i64,
        wanted: &HashSet<String>,
    ) -> KafkaResult<HashMap<String, Option<String>>> {
        let mut assignment = TopicPartitionList::new();
        assignment.add_partition_offset(topic, 0, Offset::Offset(from))?;
        self.committed.assign(&assignment)?;
        let mut last = HashMap::new();
        let mut heard = Instant::now();
        loop {
            match self.committed.poll(Duration::from_millis(100)) {
                Some(Ok(message)) if message.offset() < end => {
                    heard = Instant::now();
                    let shard = String::from_utf8_lossy(message.key().unwrap_or_default());
                    if wanted.contains(&*shard) {
                        last.insert(
                            shard.into_owned(),
                            message.payload().map(|text| String::from_utf8_lossy(text).into()),
                        );
                    }
                }
                Some(Ok(_) | Err(KafkaError::PartitionEOF(_))) => break,
                Some(Err(error)) if error.rdkafka_error_code() != Some(Code::GroupAuthorizationFailed) => {
                    return Err(error);
                }
                _ if heard.elapsed() > REQUEST_TIMEOUT => {
                    return Err(KafkaError::MessageConsumption(Code::OperationTimedOut));
                }
                _ => {}
            }
        }
        self.committed.unassign()?;
        Ok(last)
    }
}

/// Waits out a partition that is still finding its leader, or a transaction that is still open.
fn patiently<T>(mut ask: impl FnMut() -> KafkaResult<T>) -> KafkaResult<T> {
    let deadline = Instant::now() + REQUEST_TIMEOUT;
    loop {
        match ask() {
            Err(error)
                if Instant::now() < deadline && error.rdkafka_error_code() != Some(Code::TopicAuthorizationFailed) =>
            {
                std::thread::sleep(Duration::from_millis(5));
            }
            answer => return answer,
        }
    }
}
