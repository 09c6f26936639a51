//! This module receives librdkafka's callbacks.

use std::time::Instant;

use parking_lot::Mutex;
use rdkafka::ClientContext;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::ConsumerContext;
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};

/// This type keeps what librdkafka says on the side, since a call's own error is often only "timed out".
#[derive(Default)]
pub struct KafkaContext {
    last_error: Mutex<Option<(Code, String)>>,
    /// The client needs a new token from this time on.
    pub(crate) token_stale_at: Mutex<Option<Instant>>,
}

impl KafkaContext {
    pub(crate) fn last_error(&self) -> Option<(Code, String)> {
        self.last_error.lock().clone()
    }
}

impl ClientContext for KafkaContext {
    fn log(&self, _: RDKafkaLogLevel, facility: &str, message: &str) {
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
