//! This module drives a transactional producer through librdkafka's own calls where the wrapper's cost too much. The
//! wrapper's `send` looks up the topic and allocates for each record, and its `flush` sleeps in steps of 100 ms.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::ffi::{CString, c_int, c_void};
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rdkafka::bindings as sys;
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode as Code};
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::{BaseProducer, BaseRecord, Producer as _};
use tailrace_change::{Error, Result};
use tailrace_connector::format::{Record, Records};
use tailrace_kafka::Polling;

use crate::client::{Clients, KafkaContext, REQUEST_TIMEOUT};
use crate::flow_control::FlowControl;
use crate::topic_monitor::{TopicMonitor, WatchedTopics};
use crate::topics::{Topic, WriteRefusal};

/// Kafka aborts a transaction that is open for longer, so this bounds how long a lost writer can hold readers back.
const TRANSACTION_TIMEOUT: Duration = Duration::from_secs(30);
const ANY_PARTITION: i32 = -1;

pub struct Producer {
    // These two fields stand before `inner`, since a topic's handle and the monitor must be dropped before their
    // client.
    handles: HashMap<String, TopicHandle>,
    monitor: TopicMonitor,
    inner: BaseProducer<KafkaContext>,
    /// Queued records point into these buffers. The field stands after `inner`, which may read them until it is gone.
    pinned_buffers: Vec<Arc<Records>>,
    clients: Arc<Clients>,
    flow_control: FlowControl,
}

struct TopicHandle(NonNull<sys::rd_kafka_topic_t>);

// SAFETY: librdkafka's topic handles may be used and destroyed from any thread.
unsafe impl Send for TopicHandle {}

impl Drop for TopicHandle {
    fn drop(&mut self) {
        // SAFETY: the handle came from `rd_kafka_topic_new`, is dropped once, and its client is still alive.
        unsafe { sys::rd_kafka_topic_destroy(self.0.as_ptr()) }
    }
}

impl Producer {
    /// This function fences every earlier producer of this writer, and waits until its open transaction has ended.
    pub fn start(clients: &Arc<Clients>, writer: &str, largest_batch: usize) -> Result<Self> {
        let batch_bytes = largest_batch / 2;
        let inner: BaseProducer<KafkaContext> = clients.create(&[
            ("transactional.id", &format!("tailrace-{}-{writer}", clients.pipeline)),
            ("transaction.timeout.ms", &TRANSACTION_TIMEOUT.as_millis().to_string()),
            ("partitioner", "murmur2_random"),
            ("compression.type", "lz4"),
            // A commit sends what lingers at once, so this costs no latency.
            ("linger.ms", "100"),
            ("batch.size", &batch_bytes.to_string()),
            // The topics' own limits and the node's budget rule in place of these.
            ("message.max.bytes", "1000000000"),
            ("queue.buffering.max.messages", "0"),
            ("queue.buffering.max.kbytes", "2147483647"),
            ("delivery.report.only.error", "true"),
        ])?;
        let chosen = clients
            .config
            .client
            .get("batch.size")
            .and_then(|size| size.reveal("").ok()?.parse().ok());
        let flow_control = FlowControl::new(chosen.unwrap_or(batch_bytes));
        let handles = HashMap::new();
        let monitor = TopicMonitor::new();
        let producer = Self {
            handles,
            monitor,
            inner,
            pinned_buffers: Vec::new(),
            clients: clients.clone(),
            flow_control,
        };
        producer.authorize()?;
        // The wait is in short steps: each call tries again at once, where the client alone would pause for 500 ms.
        let polling = Polling::start();
        loop {
            producer.serve_events();
            match producer
                .inner
                .init_transactions(polling.step().max(Duration::from_millis(20)))
            {
                Ok(()) => {
                    clients.has_signed_in.store(true, std::sync::atomic::Ordering::Relaxed);
                    return Ok(producer);
                }
                Err(KafkaError::Transaction(error)) if error.is_retriable() && polling.has_time() => {}
                Err(error) => return Err(producer.explain("start a transactional producer", &error)),
            }
        }
    }

    pub fn authorize(&self) -> Result<()> {
        self.clients.authorize(self.inner.client())
    }

    /// The id is empty if the brokers have none, which only an answer of theirs can show.
    pub fn cluster_id(&self) -> Result<String> {
        let client = self.inner.client();
        if let Some(id) = client.fetch_cluster_id(Duration::ZERO) {
            return Ok(id);
        }
        let metadata = client.fetch_metadata(Some(&self.clients.checkpoint_topic), REQUEST_TIMEOUT);
        metadata.map_err(|error| self.explain("learn the cluster's id", &error))?;
        Ok(client.fetch_cluster_id(REQUEST_TIMEOUT).unwrap_or_default())
    }

    /// This method returns how soon the producer must be polled while nothing is written.
    pub fn idle_poll(&self) -> Duration {
        let usual = Duration::from_secs(if self.clients.config.msk_iam.is_some() { 1 } else { 10 });
        usual.min(self.monitor.time_to_next_step())
    }

    pub fn watched(&self) -> Arc<WatchedTopics> {
        self.monitor.watched.clone()
    }

    /// This method fails if a topic that its tasks rely on seems to be lost.
    pub fn watch_topics(&mut self) -> Result<()> {
        // SAFETY: the order of the fields drops the monitor before the client.
        unsafe { self.monitor.step(self.inner.client()) }
    }

    pub fn begin(&self) -> Result<()> {
        self.authorize()?;
        self.inner.context().clear_last_error();
        self.inner
            .begin_transaction()
            .map_err(|error| self.explain("begin a transaction", &error))
    }

    /// Queues records of one topic, in order.
    pub fn send(&mut self, topic: &Topic, records: &Arc<Records>, mut chosen: &[&Record]) -> Result<()> {
        let length = |part| records.part(part).map_or(0, <[u8]>::len);
        loop {
            let sizes = chosen.iter().map(|record| length(&record.key) + length(&record.value));
            let (now, later) = chosen.split_at(self.flow_control.admit(topic, sizes));
            self.queue(&topic.name, records, now)?;
            if later.is_empty() {
                return Ok(());
            }
            self.flush()?;
            chosen = later;
        }
    }

    fn queue(&mut self, topic: &str, records: &Arc<Records>, mut chosen: &[&Record]) -> Result<()> {
        while !chosen.is_empty() {
            // The bulk call takes no headers.
            let plain = chosen.iter().take_while(|record| record.headers.is_empty()).count();
            let sent = match plain {
                0 => self.send_with_headers(topic, records, chosen[0]),
                _ => self.send_in_bulk(topic, records, &chosen[..plain]),
            };
            if let Err(KafkaError::MessageProduction(code)) = &sent {
                self.inner.context().record_failed_write(topic, *code);
            }
            sent.map_err(|error| self.explain(&format!("write to topic {topic}"), &error))?;
            chosen = &chosen[plain.max(1)..];
        }
        Ok(())
    }

    /// This method queues a record of the checkpoint topic.
    pub fn send_checkpoint(&self, key: &str, text: &str, headers: &[(&str, &str)]) -> Result<()> {
        let mut all = OwnedHeaders::new();
        for &(key, value) in headers {
            all = all.insert(Header {
                key,
                value: Some(value),
            });
        }
        let record = BaseRecord::to(&self.clients.checkpoint_topic)
            .partition(0)
            .key(key)
            .payload(text)
            .headers(all);
        self.inner
            .send(record)
            .map_err(|(error, _)| self.explain("write a checkpoint", &error))
    }

    fn send_with_headers(&self, topic: &str, records: &Records, record: &Record) -> KafkaResult<()> {
        let mut headers = OwnedHeaders::new();
        for (key, value) in &record.headers {
            headers = headers.insert(Header {
                key,
                value: records.part(value),
            });
        }
        let key = records.part(&record.key);
        let payload = records.part(&record.value);
        self.inner
            .send(BaseRecord {
                key,
                payload,
                ..BaseRecord::to(topic).headers(headers)
            })
            .map_err(|(error, _)| error)
    }

    fn send_in_bulk(&mut self, topic: &str, records: &Arc<Records>, chosen: &[&Record]) -> KafkaResult<()> {
        let handle = self.handle(topic)?;
        if !self
            .pinned_buffers
            .last()
            .is_some_and(|last| Arc::ptr_eq(last, records))
        {
            self.pinned_buffers.push(records.clone());
        }
        let raw =
            |part: Option<&[u8]>| part.map_or((ptr::null_mut(), 0), |part| (part.as_ptr() as *mut c_void, part.len()));
        let mut messages: Vec<_> = (chosen.iter())
            .map(|record| {
                let (key, key_len) = raw(records.part(&record.key));
                let (payload, len) = raw(records.part(&record.value));
                sys::rd_kafka_message_t {
                    err: sys::rd_kafka_resp_err_t::RD_KAFKA_RESP_ERR_NO_ERROR,
                    rkt: ptr::null_mut(),
                    partition: ANY_PARTITION,
                    payload,
                    len,
                    key,
                    key_len,
                    offset: 0,
                    _private: ptr::null_mut(),
                }
            })
            .collect();
        let count = messages.len() as c_int;
        // SAFETY: the handle is alive. The keys are copied, and the values only read: their buffer stays in
        // `pinned_buffers`, unchanged, until a flush finds that the client holds no record, or the client has been
        // destroyed.
        let queued =
            unsafe { sys::rd_kafka_produce_batch(handle.as_ptr(), ANY_PARTITION, 0, messages.as_mut_ptr(), count) };
        if queued == count {
            return Ok(());
        }
        let code = messages
            .iter()
            .map(|message| Code::from(message.err))
            .find(|code| *code != Code::NoError);
        Err(KafkaError::MessageProduction(code.unwrap_or(Code::Fail)))
    }

    fn handle(&mut self, topic: &str) -> KafkaResult<NonNull<sys::rd_kafka_topic_t>> {
        if let Some(handle) = self.handles.get(topic) {
            return Ok(handle.0);
        }
        let name = CString::new(topic)?;
        // SAFETY: the client is alive, the name ends in NUL, and a null configuration means the client's own.
        let handle =
            unsafe { sys::rd_kafka_topic_new(self.inner.client().native_ptr(), name.as_ptr(), ptr::null_mut()) };
        let handle = NonNull::new(handle).ok_or(KafkaError::MessageProduction(Code::InvalidTopic))?;
        self.handles.insert(topic.to_owned(), TopicHandle(handle));
        Ok(handle)
    }

    /// This method waits until every record has been acknowledged or has failed; a failure makes the commit fail.
    pub fn flush(&mut self) -> Result<()> {
        self.flow_control.flushed();
        let deadline = Instant::now() + TRANSACTION_TIMEOUT;
        loop {
            // SAFETY: the client is alive.
            let code = Code::from(unsafe { sys::rd_kafka_flush(self.inner.client().native_ptr(), 100) });
            // Failed records count as outstanding until their reports are served.
            self.serve_events();
            match code {
                Code::NoError => {
                    self.pinned_buffers.clear();
                    return Ok(());
                }
                Code::OperationTimedOut if Instant::now() < deadline => self.watch_topics()?,
                _ => return Err(self.explain("deliver records", &KafkaError::Flush(code))),
            }
        }
    }

    pub fn commit(&self) -> Result<()> {
        self.serve_events();
        let disconnects = self.inner.context().disconnects();
        let started = Instant::now();
        self.inner
            .commit_transaction(REQUEST_TIMEOUT)
            .map_err(|error| self.explain("commit", &error))?;
        self.serve_events();
        // A commit that was sent twice may have a duplicate still under way, which would end the next transaction
        // halfway. Only a new producer's epoch makes the duplicate harmless.
        if self.inner.context().disconnects() != disconnects || started.elapsed() >= REQUEST_TIMEOUT {
            return Err(self.explain("be sure of a commit", &KafkaError::Flush(Code::BrokerTransportFailure)));
        }
        Ok(())
    }

    /// This method frees readers sooner than the timeout would. Whether it works does not matter otherwise.
    pub fn try_abort(&self) {
        self.serve_events();
        let _ = self.inner.abort_transaction(Duration::from_millis(500));
    }

    /// This method returns the topics that Kafka would not let this producer write to.
    pub fn refusals(&self) -> Vec<WriteRefusal> {
        self.serve_events();
        let explain = |(topic, code): (String, Code)| {
            let doing = format!("write to topic {topic}");
            let why = self
                .clients
                .explain(&doing, &KafkaError::MessageProduction(code), &KafkaContext::default());
            WriteRefusal { topic, code, why }
        };
        self.inner.context().refusals().into_iter().map(explain).collect()
    }

    /// Each poll serves one event at most.
    pub fn serve_events(&self) {
        let mut outstanding = i32::MAX;
        while self.inner.in_flight_count() < outstanding {
            outstanding = self.inner.in_flight_count();
            self.inner.poll(Duration::ZERO);
        }
    }

    fn explain(&self, doing: &str, error: &KafkaError) -> Error {
        self.serve_events();
        self.clients.explain(doing, error, self.inner.context())
    }
}

#[cfg(test)]
mod tests {
    use rdkafka::mocking::MockCluster;
    use rdkafka::types::{RDKafkaApiKey as Request, RDKafkaRespErr as Response};

    use super::*;

    /// librdkafka's ordinary log keeps quiet about a disconnect that is like the last one.
    #[test]
    fn a_commit_that_was_sent_twice_fails_however_many_disconnects_came_before() {
        let kafka = MockCluster::new(1).unwrap();
        let config =
            serde_json::from_value(serde_json::json!({"type": "kafka", "brokers": kafka.bootstrap_servers()})).unwrap();
        let clients = Clients::new("p", config);
        kafka.create_topic(&clients.checkpoint_topic, 1, 1).unwrap();
        let mut producer = Producer::start(&clients, "writer", 1 << 20).unwrap();
        let mut commit = |disconnect_at: Option<Request>| {
            if let Some(request) = disconnect_at {
                kafka.request_errors(request, &[Response::RD_KAFKA_RESP_ERR__TRANSPORT]);
            }
            producer
                .begin()
                .and(producer.send_checkpoint("p/s1", "1", &[]))
                .and(producer.flush())
                .unwrap();
            producer.commit().map_err(|error| error.cause)
        };
        for _ in 0..3 {
            assert_eq!(commit(Some(Request::AddPartitionsToTxn)), Ok(()));
        }
        assert_eq!(commit(None), Ok(()));
        assert!(
            commit(Some(Request::EndTxn))
                .unwrap_err()
                .contains("be sure of a commit")
        );
    }
}
