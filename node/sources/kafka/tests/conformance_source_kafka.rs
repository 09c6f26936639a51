//! This module runs the conformance suite against a real broker, to which the fixture writes what Debezium would.

use rdkafka::producer::{BaseProducer, BaseRecord, Producer};
use serde_json::{Value, json};
use tailrace_conformance::{Edit, Row, SourceFixture, TABLE};
use tailrace_source_kafka::KafkaSourceConfig;
use testbed::Kafka;

tailrace_conformance::source_suite!(Fixture, without_tables);

struct Fixture {
    kafka: &'static Kafka,
    producer: BaseProducer,
    /// The topic has the database's name.
    database: String,
    has_note: bool,
}

impl Fixture {
    fn image(&self, row: Option<&Row>) -> Value {
        let Some(Row {
            id,
            version,
            body,
            note,
        }) = row
        else {
            return Value::Null;
        };
        let mut image = json!({ "id": id, "version": version, "body": body });
        if self.has_note {
            image["note"] = json!(note);
        }
        image
    }

    fn send(&self, op: &str, before: Option<&Row>, after: Option<&Row>) {
        let source = json!({ "name": "upstream", "db": self.database, "table": TABLE, "ts_ms": 1 });
        let value = json!({ "before": self.image(before), "after": self.image(after), "source": source, "op": op });
        let value = value.to_string();
        let key = after.or(before).map(|row| json!({ "id": row.id }).to_string());
        let mut record = BaseRecord::<String, String>::to(&self.database).payload(&value);
        record.key = key.as_ref();
        self.producer
            .send(record)
            .map_err(|(error, _)| error)
            .expect("the producer has room");
    }
}

impl SourceFixture for Fixture {
    type Config = KafkaSourceConfig;

    fn create(name: &str) -> Self {
        let kafka = Kafka::shared();
        kafka.create_topic(name, 1, &[]);
        let producer = kafka
            .client_config()
            .set("enable.idempotence", "true")
            .create()
            .expect("a producer is made");
        Self {
            kafka,
            producer,
            database: name.to_owned(),
            has_note: false,
        }
    }

    fn section(&self) -> String {
        let (brokers, topic) = (self.kafka.brokers(), &self.database);
        format!("[source]\ntype = \"kafka\"\nbrokers = \"{brokers}\"\ntopics = [\"{topic}\"]\nguess_types = true")
    }

    fn section_with_secret(&self, secret: &str) -> Option<String> {
        Some(format!("{}\nclient.\"sasl.password\" = \"{secret}\"", self.section()))
    }

    fn write(&mut self, edits: &[Edit]) {
        for edit in edits {
            match edit {
                Edit::Insert(row) => self.send("c", None, Some(row)),
                Edit::Update { before, after } => self.send("u", Some(before), Some(after)),
                Edit::Delete(row) => self.send("d", Some(row), None),
                Edit::AddNote => self.has_note = true,
                Edit::Truncate => self.send("t", None, None),
            }
        }
        self.producer
            .flush(testbed::wait::PATIENCE)
            .expect("the broker takes the records");
    }

    fn purge_log(&mut self) {
        self.kafka.delete_records(&self.database, -1);
    }
}
