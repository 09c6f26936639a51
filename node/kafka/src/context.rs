//! This module receives librdkafka's callbacks.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::ConsumerContext;
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::message::ToBytes;
use rdkafka::producer::{BaseProducer, BaseRecord, DeliveryResult, Producer, ProducerContext};
use rdkafka::{ClientContext, Message};

use crate::Polling;

/// This type keeps what librdkafka says on the side, since a call's own error is often only "timed out".
#[derive(Default)]
pub struct KafkaContext {
    last_error: Mutex<Option<(Code, String)>>,
    disconnects: AtomicU64,
    /// The last delivery report gave this offset or error.
    delivered: Mutex<Option<Result<i64, Code>>>,
    /// The broker has refused writes to these topics, each for a reason of its own.
    refusals: Mutex<BTreeMap<String, Code>>,
    /// The client's IAM token was made at this time.
    pub(crate) token_made: Mutex<Option<Instant>>,
}

impl KafkaContext {
    /// This method counts the lost connections to the transaction coordinator.
    pub fn disconnects(&self) -> u64 {
        self.disconnects.load(Relaxed)
    }

    pub fn refusals(&self) -> BTreeMap<String, Code> {
        self.refusals.lock().clone()
    }

    pub fn record_failed_write(&self, topic: &str, code: Code) {
        if matches!(
            code,
            Code::TopicAuthorizationFailed | Code::InvalidTopic | Code::InvalidRecord | Code::MessageSizeTooLarge
        ) {
            self.refusals.lock().insert(topic.to_owned(), code);
        }
    }

    pub(crate) fn last_error(&self) -> Option<(Code, String)> {
        self.last_error.lock().clone()
    }

    pub fn clear_last_error(&self) {
        self.last_error.lock().take();
    }
}

impl ClientContext for KafkaContext {
    fn log(&self, _: RDKafkaLogLevel, facility: &str, message: &str) {
        if facility == "FAIL" && message.contains("TxnCoordinator") {
            self.disconnects.fetch_add(1, Relaxed);
        }
        tracing::debug!(target: "librdkafka", "{facility}: {message}");
    }

    fn error(&self, error: KafkaError, reason: &str) {
        let code = error.rdkafka_error_code().unwrap_or(Code::Fail);
        if !matches!(code, Code::AllBrokersDown | Code::PartitionEOF) {
            *self.last_error.lock() = Some((code, reason.to_owned()));
        }
    }
}

impl ConsumerContext for KafkaContext {}

impl ProducerContext for KafkaContext {
    type DeliveryOpaque = ();

    fn delivery(&self, result: &DeliveryResult<'_>, (): ()) {
        *self.delivered.lock() = Some(match result {
            Ok(message) => Ok(message.offset()),
            Err((error, _)) => Err(error.rdkafka_error_code().unwrap_or(Code::Fail)),
        });
        if let Err((KafkaError::MessageProduction(code), message)) = result
            && !matches!(code, Code::PurgeQueue | Code::PurgeInflight)
        {
            self.record_failed_write(message.topic(), *code);
            *self.last_error.lock() = Some((*code, format!("topic {}: {code}", message.topic())));
        }
    }
}

/// This function sends the only record that the producer has under way, and gives its offset once it is stored.
pub fn send_and_wait<K, P>(producer: &BaseProducer<KafkaContext>, record: BaseRecord<K, P>) -> Result<i64, KafkaError>
where
    K: ToBytes + ?Sized,
    P: ToBytes + ?Sized,
{
    producer.send(record).map_err(|(error, _)| error)?;
    let polling = Polling::start();
    loop {
        // The wrapper's own wait spins through its last millisecond.
        std::thread::sleep(polling.step());
        producer.poll(Duration::ZERO);
        let outcome = producer.context().delivered.lock().take();
        if outcome.is_some() || !polling.has_time() {
            return outcome
                .unwrap_or(Err(Code::MessageTimedOut))
                .map_err(KafkaError::MessageProduction);
        }
    }
}
