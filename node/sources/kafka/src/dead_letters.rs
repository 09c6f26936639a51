use rdkafka::Message;
use rdkafka::message::{BorrowedMessage, Header, OwnedHeaders};
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};
use tailrace_change::{Error, Result};
use tailrace_kafka::{Connection, Listener, send_and_wait};

/// Takes unreadable records as they are, at least once.
pub struct DeadLetters(BaseProducer<Listener>);

impl DeadLetters {
    pub fn new(connection: &Connection) -> Result<Self> {
        connection.create(&[("linger.ms", "0"), ("message.max.bytes", "1000000000")]).map(Self)
    }

    /// Returns once the record is stored.
    pub fn send(&self, connection: &Connection, topic: &str, message: &BorrowedMessage, cause: &str) -> Result<()> {
        let failed = |error| {
            let explained = connection.explain(&format!("write to topic {topic}"), &error, self.0.context());
            Error { fix: format!("Create the topic if it is missing. {}", explained.fix), ..explained }
        };
        connection.authorize(self.0.client())?;
        let (partition, offset) = (message.partition().to_string(), message.offset().to_string());
        let about = [("topic", message.topic()), ("partition", &partition), ("offset", &offset), ("cause", cause)];
        let headers = about.iter().fold(OwnedHeaders::new(), |headers, (name, value)| {
            headers.insert(Header { key: &format!("tailrace.{name}"), value: Some(*value) })
        });
        let record =
            BaseRecord { key: message.key(), payload: message.payload(), ..BaseRecord::to(topic).headers(headers) };
        send_and_wait(&self.0, record).map(drop).map_err(failed)
    }
}
