//! This module handles records that are too large for their topic.

use std::sync::Arc;

use serde::Serialize;
use tailrace_change::{Error, ErrorKind, Result, TableName, TableStates};
use tailrace_connector::format::{Record, RecordEncoder, Records, Route};

use crate::topic::Topic;

/// A record in a batch of its own takes this much framing, which counts towards a topic's limit.
const RECORD_OVERHEAD: usize = 128;
const LONGEST_KEY_SHOWN: usize = 200;

/// A pointer stands in the dead-letter topic for a record that was left out, under the same key.
#[derive(Serialize)]
struct Pointer {
    shard: String,
    #[serde(flatten)]
    name: TableName,
    topic: String,
    bytes: usize,
    limit: usize,
    #[serde(flatten)]
    origin: serde_json::Map<String, serde_json::Value>,
}

pub fn exceeds(record: &Record, topic: &Topic) -> bool {
    record.size() + RECORD_OVERHEAD > topic.max_bytes
}

/// This function returns the record's size and its topic, if it is too large for that topic.
fn excess<'a>(record: &Record, topics: &'a [Option<Arc<Topic>>]) -> Option<(usize, &'a Topic)> {
    let bytes = record.size() + RECORD_OVERHEAD;
    topics[record.route as usize]
        .as_deref()
        .filter(|topic| exceeds(record, topic))
        .map(|topic| (bytes, topic))
}

/// This function adds the table of each oversized record to the refused ones. It fails for a record of no table.
pub fn refuse(records: &mut Records, topics: &[Option<Arc<Topic>>]) -> Result<()> {
    for record in &records.records {
        let Some((bytes, topic)) = excess(record, topics) else {
            continue;
        };
        let route = &records.routes[record.route as usize];
        let Topic { name, max_bytes, .. } = topic;
        let key = String::from_utf8_lossy(records.part(&record.key).unwrap_or(b"(none)"));
        let (allows, also) = match topic.cleanup_policy {
            Some(_) => ("allows", ""),
            None => ("is taken to allow", " and allow DescribeConfigs on it"),
        };
        let why = Error::new(
            ErrorKind::Rejected,
            format!(
                "the record with the key {key:.LONGEST_KEY_SHOWN$} takes {bytes} bytes, and topic {name} {allows} \
                 {max_bytes}"
            ),
            format!("Raise the topic's max.message.bytes to {bytes} or more{also}, or set sink.dead_letter_topic."),
        );
        if !route.is_of_table() {
            return Err(why);
        }
        records.refused.push((route.table.clone(), why));
    }
    Ok(())
}

/// This function replaces each oversized record with a pointer in `dead_letters`, and returns how many there were.
/// Their tables diverge.
pub fn divert(
    records: &mut Records,
    topics: &[Option<Arc<Topic>>],
    encoder: &RecordEncoder,
    shard: &str,
    dead_letters: &str,
    states: &mut TableStates,
) -> usize {
    let mut diverted = 0;
    for index in 0..records.records.len() {
        let record = &records.records[index];
        let Some((bytes, topic)) = excess(record, topics) else {
            continue;
        };
        let name = records.routes[record.route as usize].table.clone();
        let limit = topic.max_bytes;
        if records.routes[record.route as usize].is_of_table() {
            let cause = format!(
                "records too large for topic {} went to the dead-letter topic",
                topic.name
            );
            let fix = format!(
                "Raise the topic's max.message.bytes, and mend it with `tailrace copy PIPELINE {name} --shard SHARD`."
            );
            states.diverge(&name, Error::new(ErrorKind::Rejected, cause, fix));
        }
        let route = Arc::new(Route::to(dead_letters.to_owned(), TableName::new("", dead_letters)));
        let pointer = Pointer {
            shard: shard.to_owned(),
            name,
            topic: topic.name.clone(),
            bytes,
            limit,
            origin: encoder.origin_of(records, record),
        };
        let key = record.key.clone();
        let start = records.buffer.len();
        records.buffer.extend(serde_json::json!(pointer).to_string().bytes());
        records.records[index] = Record {
            route: records.routes.len() as u32,
            key,
            value: Some(start..records.buffer.len()),
            ..Record::default()
        };
        records.routes.push(route);
        diverted += 1;
    }
    diverted
}
