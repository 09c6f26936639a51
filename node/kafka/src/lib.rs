//! The Kafka source and the Kafka sink create their librdkafka clients here.

mod config;
mod connection;
mod context;
mod describe;
mod iam;
mod polling;

use std::time::Duration;

use tailrace_change::{Error, ErrorKind, Result};

pub use crate::config::{ClientSettings, ConnectionConfig};
pub use crate::connection::Connection;
pub use crate::context::{KafkaContext, send_and_wait};
pub use crate::describe::{DescribeRequest, Descriptions, TopicDescription, describe_topics};
pub use crate::iam::IamConfig;
pub use crate::polling::Polling;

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
