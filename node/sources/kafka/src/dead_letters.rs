//! This module sends records that cannot be read to the dead-letter topic.

use rdkafka::Message;
use rdkafka::message::{BorrowedMessage, Header, OwnedHeaders};
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};
use tailrace_change::{Error, Result};
use tailrace_kafka::{Connection, KafkaContext, send_and_wait};

/// The topic takes unreadable records as they are, at least once.
pub struct DeadLetters {
    producer: BaseProducer<KafkaContext>,
    /// Nobody can say where a hidden column is in such a record, so only the headers that point to it are sent.
    hides_columns: bool,
}

impl DeadLetters {
    pub fn new(connection: &Connection, hides_columns: bool) -> Result<Self> {
        let producer = connection.create(&[("linger.ms", "0"), ("message.max.bytes", "1000000000")])?;
        Ok(Self {
            producer,
            hides_columns,
        })
    }

    /// This method returns once the record is stored.
    pub fn send(&self, connection: &Connection, topic: &str, message: &BorrowedMessage, cause: &str) -> Result<()> {
        let failed = |error| {
            let explained = connection.explain(&format!("write to topic {topic}"), &error, self.producer.context());
            Error {
                fix: format!("Create the topic if it is missing. {}", explained.fix),
                ..explained
            }
        };
        connection.authorize(self.producer.client())?;
        let partition = message.partition().to_string();
        let offset = message.offset().to_string();
        let about = [
            ("topic", message.topic()),
            ("partition", &partition),
            ("offset", &offset),
            ("cause", cause),
        ];
        let mut headers = OwnedHeaders::new();
        for (name, value) in about {
            headers = headers.insert(Header {
                key: &format!("tailrace.{name}"),
                value: Some(value),
            });
        }
        let (key, payload) = if self.hides_columns {
            (None, None)
        } else {
            (message.key(), message.payload())
        };
        let record = BaseRecord {
            key,
            payload,
            ..BaseRecord::to(topic).headers(headers)
        };
        send_and_wait(&self.producer, record).map(drop).map_err(failed)
    }
}
