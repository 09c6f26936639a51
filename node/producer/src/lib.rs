//! This crate writes to Kafka. It starts no thread and no task: all work happens in the futures that its caller awaits.
//!
//! A [`BatchEncoder`] turns records into compressed [`Batches`] without any I/O, so one transaction can be encoded while
//! another commits. A [`TransactionalProducer`] sends them, with every partition of a broker in one request. After any
//! error it must be dropped, and a new one started.

mod api;
mod batch;
mod client;
mod compression;
mod config;
mod connection;
mod delivery;
mod error;
mod metadata;
mod partitioner;
mod retry;
mod sasl;
mod scram;
mod topics;
mod transactional;
mod transport;

pub use kafka_protocol::ResponseError;

pub use crate::batch::{BatchEncoder, Batches, Record};
pub use crate::client::Client;
pub use crate::compression::{Codec, Compression};
pub use crate::config::{Address, BearerToken, Config, Sasl, Tls, TokenProvider};
pub use crate::error::{Error, Result, TopicFailure};
pub use crate::partitioner::{KeyHash, Partitioner};
pub use crate::scram::ScramDigest;
pub use crate::topics::{ByTopic, TopicDescription};
pub use crate::transactional::TransactionalProducer;
