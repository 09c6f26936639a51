use std::sync::Arc;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::ApiKey;

use crate::Address;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, Clone, thiserror::Error)]
pub enum Error {
    /// The request was not sent.
    #[error("cannot connect to {broker}: {cause}")]
    Unreachable { broker: Address, cause: String },
    /// The request may have been carried out, or may yet be.
    #[error("{broker} gave no answer: {cause}")]
    NoAnswer { broker: Address, cause: String },
    #[error("the TLS handshake with {broker} failed: {cause}")]
    Tls { broker: Address, cause: String },
    #[error("SASL authentication at {broker} failed: {cause}")]
    Authentication { broker: Address, cause: String },
    #[error("{0}")]
    Token(Arc<dyn std::error::Error + Send + Sync>),
    #[error("{broker} has no version of {request:?} that this client has; it needs Kafka 1.0 or later")]
    Unsupported { broker: Address, request: ApiKey },
    #[error("the brokers now belong to another Kafka cluster")]
    OtherCluster,
    #[error("the broker answered {0}")]
    Broker(ResponseError),
    /// The list is never empty.
    #[error("topic {}: the broker answered {}", .0[0].topic, .0[0].code)]
    Topics(Vec<TopicFailure>),
    #[error("cannot compress records: {0}")]
    Compression(String),
    #[error("the commit may or may not have happened, since {0}")]
    CommitUnknown(Box<Error>),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct TopicFailure {
    pub topic: String,
    pub code: ResponseError,
}

impl Error {
    /// This method returns the protocol's code, if a broker gave one.
    pub fn code(&self) -> Option<ResponseError> {
        match self {
            Self::Broker(code) => Some(*code),
            Self::Topics(failures) => failures.first().map(|failure| failure.code),
            _ => None,
        }
    }

    /// A sign-in that has worked before may fail for a moment, as when MSK limits the rate of new connections.
    pub(crate) fn is_retriable(&self, has_signed_in: bool) -> bool {
        match self {
            Self::Unreachable { .. } | Self::NoAnswer { .. } => true,
            Self::Tls { .. } | Self::Authentication { .. } | Self::Token(_) => has_signed_in,
            _ => self.code().is_some_and(is_retriable),
        }
    }
}

pub fn is_retriable(code: ResponseError) -> bool {
    code.is_retriable() || code == ResponseError::ConcurrentTransactions
}

pub fn require_success(code: i16) -> Result<()> {
    ResponseError::try_from_code(code).map_or(Ok(()), |code| Err(Error::Broker(code)))
}

/// This function fails with the topics that are refused for good, or else with those that may yet work.
pub fn require_no_failure(mut failures: Vec<TopicFailure>) -> Result<()> {
    if failures.iter().any(|failure| !is_retriable(failure.code)) {
        failures.retain(|failure| !is_retriable(failure.code));
    }
    failures.dedup();
    if failures.is_empty() {
        Ok(())
    } else {
        Err(Error::Topics(failures))
    }
}
