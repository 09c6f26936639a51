//! Real Debezium and Tailrace read the same changes with each option of `[format]`, and their records are compared.

mod cases;
mod compare;

use std::collections::{BTreeMap, BTreeSet};

use cases::{CASES, Case, HEARTBEATS};
use compare::{Difference, payload};
use testbed::machine::{self, Jvm, unique};
use testbed::{Connect, Kafka, MySql, Pipeline, Reader, Record, Tailrace, connect};

#[test]
fn each_option_gives_debeziums_records_but_for_the_listed_differences() {
    let (mysql, kafka) = (MySql::start_with(&[connect::MYSQL_OPTION]), Kafka::shared());
    let mut session = mysql.create_database("shop");
    session.run(include_str!("tables.sql"));
    let connect = Connect::start(kafka, Jvm::QuickStart);
    let pairs = Vec::from_iter(CASES.iter().map(|case| Pair::start(case, &mysql, kafka, &connect)));
    session.run(include_str!("changes.sql"));

    for pair in &pairs {
        Reader::new(kafka, &[format!("{}.shop.finish", pair.their_prefix)]).take(1);
        // A producer keeps no order among topics; stopping flushes it.
        connect.stop(&pair.their_prefix);
    }

    let surprises = Vec::from_iter(pairs.iter().flat_map(Pair::surprises));
    assert!(surprises.is_empty(), "\n{}", surprises.join("\n"));
}

/// A connector and a pipeline with the same options.
struct Pair {
    case: &'static Case,
    kafka: &'static Kafka,
    file: String,
    our_prefix: String,
    their_prefix: String,
}

impl Pair {
    /// This function returns once both have copied the tables.
    fn start(case: &'static Case, mysql: &MySql, kafka: &'static Kafka, connect: &Connect) -> Self {
        let (our_prefix, their_prefix) = (unique("ours"), unique("theirs"));
        connect.add_debezium(&their_prefix, mysql, "shop", &case.debezium_settings());
        let mut pipeline =
            Pipeline::new(&unique("p"), "shop")
                .from(&[mysql])
                .to(kafka)
                .set("sink.topics", "partitions", 1);
        // As after `import`, since Debezium has no counterpart of a repair's records.
        pipeline = pipeline.set("", "repair", "manual");
        for (key, patterns) in case.source {
            pipeline = pipeline.set("source", key, *patterns);
        }
        let file = pipeline.file();
        let text = format!(
            "{}\n[format]\ntopic_prefix = '{our_prefix}'\n{}\n",
            pipeline.text(),
            case.format
        );
        machine::write(file.as_ref(), text);
        let pair = Self {
            case,
            kafka,
            file,
            our_prefix,
            their_prefix,
        };
        pair.catch_up();
        pair
    }

    fn catch_up(&self) {
        let ended = Tailrace::command(&["run", &self.file, "--until-caught-up"]);
        // The truncate among the changes leaves its table diverged, wherever it is captured.
        let awaits_repair = ended.status.code() == Some(4) && ended.stderr.contains("repair is \"manual\"");
        assert!(ended.status.success() || awaits_repair, "{ended}");
    }

    fn surprises(&self) -> Vec<String> {
        self.catch_up();
        let mut surprises = Vec::new();
        let mut seen = BTreeMap::new();
        for &topic in self.case.topics {
            let (ours, theirs) = self.records(topic);
            if ours.len() != theirs.len() || ours.is_empty() {
                surprises.push(format!("{topic}: {}, not {}", outline(&ours), outline(&theirs)));
                continue;
            }
            for (index, (ours, theirs)) in ours.iter().zip(&theirs).enumerate() {
                if !ours.value.is_null() && compare::shard(ours) != "s1" {
                    surprises.push(format!("{topic}, record {index}: it does not name its shard"));
                }
                for Difference { path, ours, theirs } in compare::differences(ours, theirs) {
                    seen.entry((topic, path))
                        .or_insert(format!("in record {index} is {ours}, not {theirs}"));
                }
            }
        }
        let listed = BTreeSet::from_iter(
            self.case
                .differences
                .iter()
                .map(|(topic, path)| (*topic, path.to_string())),
        );
        for (topic, path) in listed.iter().filter(|listed| seen.remove(listed).is_none()) {
            surprises.push(format!("{topic}: {path} is listed, but the two agree"));
        }
        surprises.extend(seen.iter().map(|((topic, path), how)| format!("{topic}: {path} {how}")));
        for topic in self.case.absent {
            let names = [&self.our_prefix, &self.their_prefix].map(|prefix| topic.replace('@', prefix));
            let made = names.into_iter().filter(|name| self.kafka.partitions(name).is_some());
            surprises.extend(made.map(|name| format!("{name} exists")));
        }
        surprises
            .into_iter()
            .map(|surprise| format!("{}: {surprise}", self.case.name))
            .collect()
    }

    /// Ours, and theirs with our prefix in place of their own.
    fn records(&self, topic: &str) -> (Vec<Record>, Vec<Record>) {
        let (our_topic, their_topic) = (
            topic.replace('@', &self.our_prefix),
            topic.replace('@', &self.their_prefix),
        );
        let (ours, theirs) = if topic == HEARTBEATS {
            let _running = Tailrace::spawn(&["run", &self.file]);
            (
                Reader::new(self.kafka, &[our_topic]).take(1),
                Reader::new(self.kafka, &[their_topic]).take(1),
            )
        } else {
            (self.kafka.read(&our_topic), self.kafka.read(&their_topic))
        };
        (
            ours,
            theirs
                .iter()
                .filter(|record| is_expected_of_us(record))
                .map(|record| self.as_ours(record))
                .collect(),
        )
    }

    fn as_ours(&self, record: &Record) -> Record {
        let rename = |text: &str| text.replace(&self.their_prefix, &self.our_prefix);
        Record {
            key: record.key.as_deref().map(rename),
            value: serde_json::from_str(&rename(&record.value.to_string())).unwrap(),
            ..record.clone()
        }
    }
}

/// Debezium also makes up DDL for the tables that it copies, which Tailrace does not.
fn is_expected_of_us(record: &Record) -> bool {
    let value = payload(record);
    value["ddl"].is_null() || value["source"]["snapshot"] == "false"
}

fn outline(records: &[Record]) -> String {
    let brief = |record| {
        let value = payload(record);
        let told = ["op", "status", "event_count", "ddl"]
            .iter()
            .filter_map(|field| value.get(field));
        format!("({})", Vec::from_iter(told.map(ToString::to_string)).join(" "))
    };
    format!(
        "{} records {}",
        records.len(),
        records.iter().map(brief).collect::<String>()
    )
}
