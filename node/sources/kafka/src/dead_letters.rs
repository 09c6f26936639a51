use rdkafka::Message;
use rdkafka::message::{BorrowedMessage, Header, OwnedHeaders};
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};
use tailrace_change::{Error, Result};
use tailrace_kafka::{Connection, KafkaContext, send_and_wait};

/// Takes unreadable records as they are, at least once.
pub struct DeadLetters {
    producer: BaseProducer<KafkaContext>,
    /// Nobody can say where a hidden column is in such a record, so only the headers that point to it are sent.
    hides: bool,
}

impl DeadLetters {
    pub fn new(connection: &Connection, hides: bool) -> Result<Self> {
        connection
            .create(&[("linger.ms", "0"), ("message.max.bytes", "1000000000")])
            .map(|producer| Self { producer, hides })
    }

    /// Returns once the record is stored.
    pub fn send(&self, connection: &Connection, topic: &str, message: &BorrowedMessage, cause: &str) -> Result<()> {
        let failed = |error| {
            let explained = connection.explain(&format!("write to topic {topic}"), &error, self.producer.context());
            Error { fix: format!("Create the topic if it is missing. {}", explained.fix), ..explained }
        };
        connection.authorize(self.producer.client())?;
        let (partition, offset) = (message.partition().to_string(), message.offset().to_string());
        let about = [("topic", message.topic()), ("partition", &partition), ("offset", &offset), ("cause", cause)];
        let headers = about.iter().fold(OwnedHeaders::new(), |headers, (name, value)| {
            headers.insert(Header { key: &format!("tailrace.{name}"), value: Some(*value) })
        });
        let [key, payload] = [message.key(), message.payload()].map(|part| part.filter(|_| !self.hides));
        let record = BaseRecord { key, payload, ..BaseRecord::to(topic).headers(headers) };
        send_and_wait(&self.producer, record).map(drop).map_err(failed)
    }
}
