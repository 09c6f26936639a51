//! This module sends records that cannot be read to the dead-letter topic.

use rdkafka::Message;
use rdkafka::message::BorrowedMessage;
use tailrace_change::{Error, Result};
use tailrace_kafka::Connection;

/// The topic takes unreadable records as they are, at least once. This function returns once the record is stored.
///
/// Nobody can say where a hidden column is in such a record. So with `hides_columns`, only the headers that point to it
/// are sent.
pub fn send(
    connection: &Connection,
    topic: &str,
    message: &BorrowedMessage,
    cause: &str,
    hides_columns: bool,
) -> Result<()> {
    let failed = |error| {
        let explained = connection.explain_producer(&format!("write to topic {topic}"), &error);
        Error {
            fix: format!("Create the topic if it is missing. {}", explained.fix),
            ..explained
        }
    };
    let headers = [
        ("tailrace.topic", message.topic()),
        ("tailrace.partition", &message.partition().to_string()),
        ("tailrace.offset", &message.offset().to_string()),
        ("tailrace.cause", cause),
    ];
    let (key, value) = if hides_columns {
        (None, None)
    } else {
        (message.key(), message.payload())
    };
    connection.runtime.block_on(async {
        let producer = connection.producer_client().await?;
        let partitions = producer.client.partition_counts(&[topic]).await.map_err(failed)?[0];
        let partition = producer.partitioner.partition(key, partitions).unwrap_or(0);
        let record = (key, value, &headers[..]);
        producer
            .client
            .send_one(topic, partition, record)
            .await
            .map(drop)
            .map_err(failed)
    })
}
