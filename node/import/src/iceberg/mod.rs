//! This module translates an Iceberg sink connector that reads Debezium's records.

mod catalog;
mod handover;
mod tables;

use std::collections::BTreeMap;

pub use handover::SinkHandover;
use toml::{Table, Value};
use wildmatch::WildMatch;

use crate::input::Job;
use crate::report::Verdict;
use crate::translation::{Translation, list, number};
use crate::{Handover, Options, client, connect, globs};

const NOT_NEEDED: &[(&str, &str)] = &[
    (
        "iceberg.control.* iceberg.kafka.* iceberg.coordinator.* iceberg.connect.group-id",
        "there is no control topic",
    ),
    (
        "iceberg.tables.auto-create-enabled",
        "missing tables are always created",
    ),
    (
        "iceberg.tables.evolve-schema-enabled",
        "missing columns are always added",
    ),
    (
        "iceberg.tables.schema-force-optional",
        "a log's columns are always optional",
    ),
    (
        "iceberg.tables.schema-case-insensitive",
        "columns are always matched in any case",
    ),
    ("iceberg.tables.replace-null-with-default", "a NULL always stays null"),
    (
        "iceberg.tables.default-id-columns iceberg.table.*.id-columns",
        "a log has no key, as the sink writes no deletes",
    ),
];

const REFUSED: &[(&str, &str)] = &[
    ("iceberg.hadoop*", "Tailrace does not use Hadoop's libraries"),
    (
        "iceberg.tables.cdc-field",
        "Tailrace cannot go on in a mirror that it did not write; use new tables",
    ),
];

pub fn translate(translation: &mut Translation, job: &Job, options: &Options) {
    source(translation, job, options);
    translation.set("sink.type", "iceberg");
    translation.set("sink.mode", "append");
    translation.set("sink.commit_interval", "5m");
    translation.map_setting("iceberg.control.commit.interval-ms", "sink.commit_interval", |millis| {
        number(millis).map(|millis| format!("{millis}ms"))
    });
    catalog::translate(translation);
    tables::translate(translation, options);
    let why = "without it the sink leaves out the columns that a table lacks, and Tailrace would add them. --set it to \
               true, and list those that must stay out in format.exclude_columns";
    translation.require_true("iceberg.tables.evolve-schema-enabled", why);
    // Expiring snapshots would remove the tables' history within the hour.
    translation.set("sink.upkeep.expire_snapshots", false);
    translation
        .notes
        .push("Snapshots are kept, as the sink kept them; see [sink.upkeep] to have them expired.".into());

    connect::remaining(translation);
    translation.fixed("iceberg.tables.upsert-mode-enabled", "false");
    translation.not_needed(NOT_NEEDED);
    translation.refuse_all(REFUSED);
    connect::worker(translation, "consumer");
}

fn source(translation: &mut Translation, job: &Job, options: &Options) {
    translation.set("source.type", "kafka");
    let brokers = [
        "consumer.override.bootstrap.servers",
        "worker:consumer.bootstrap.servers",
        "worker:bootstrap.servers",
        "iceberg.kafka.bootstrap.servers",
    ];
    connect::brokers(translation, options, &brokers, "source.brokers");
    translation.map_setting("topics", "source.topics", |topics| Ok(list(topics)));
    translation.map_setting("topics.regex", "source.topics", globs::globs);
    if translation.get("topics.regex").is_none() {
        translation.require("topics", "source.topics");
    }
    translation.map_setting(
        "errors.deadletterqueue.topic.name",
        "source.dead_letter_topic",
        |topic| match &options.handover {
            Handover::Beside(label) => Ok(format!("{label}.{topic}")),
            _ => Ok(topic.to_owned()),
        },
    );
    connect::converter(translation, "key", "source.type");
    if connect::converter(translation, "value", "source.type") == Some(false) {
        // The sink typed new columns by their JSON too.
        translation.set("source.guess_types", true);
    }
    client::translate(translation, &["consumer.override.", "worker:consumer."], "source");
    for key in [
        "consumer.override.auto.offset.reset",
        "worker:consumer.auto.offset.reset",
    ] {
        translation.fixed(key, "earliest");
    }
    let entries = connect::offsets(translation, job, options);
    start_at(translation, entries);
}

fn start_at(translation: &mut Translation, entries: &[serde_json::Value]) {
    let patterns = translation
        .value("source.topics")
        .and_then(Value::as_array)
        .into_iter()
        .flatten();
    let patterns: Vec<_> = patterns.filter_map(Value::as_str).map(WildMatch::new).collect();
    let mut topics = BTreeMap::<_, Table>::new();
    for entry in entries {
        let (place, offset) = (&entry["partition"], entry["offset"]["kafka_offset"].as_i64());
        let (Some(topic), Some(partition), Some(offset)) =
            (place["kafka_topic"].as_str(), place["kafka_partition"].as_u64(), offset)
        else {
            return translation.refuse("offsets", "an entry lacks kafka_topic, kafka_partition or kafka_offset");
        };
        // A group keeps the offsets of topics that it no longer reads.
        if patterns.iter().any(|pattern| pattern.matches(topic)) {
            topics
                .entry(topic)
                .or_default()
                .insert(partition.to_string(), offset.into());
        }
        translation.record("offsets", Verdict::Translated, "source.start_at");
    }
    for (topic, offsets) in topics {
        translation.set(&format!("source.start_at/{topic}"), offsets);
    }
}
