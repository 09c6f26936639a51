//! The Kafka source and the Kafka sink create their clients here: librdkafka's to read and to administer, and the
//! producer's to write.

mod config;
mod connection;
mod context;
mod explain;
mod iam;
mod oauth;
mod polling;
mod producer_client;
mod revealed;
mod tls;
mod tokens;

use std::time::Duration;

use tailrace_change::{Error, ErrorKind, Result};

pub use crate::config::{ClientSettings, ConnectionConfig};
pub use crate::connection::Connection;
pub use crate::context::KafkaContext;
pub use crate::iam::IamConfig;
pub use crate::polling::Polling;
pub use crate::producer_client::ProducerClient;

/// A request may take this long. The task then reports that Kafka is unavailable, and tries again.
pub const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

/// This function runs a blocking librdkafka call off the async threads.
pub async fn blocking<T: Send + 'static>(call: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    let call = || tailrace_supervision::contained_blocking(call);
    tokio::task::spawn_blocking(call).await.unwrap_or_else(|error| {
        Err(Error::new(
            ErrorKind::Interrupted,
            format!("a call to Kafka was cut short: {error}"),
            "The task restarts by itself.",
        ))
    })
}
