//! This module holds the offsets that a task has reached.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use tailrace_change::{Error, ErrorKind, Result, TableName};

/// A position says where a task is in its partition of each topic. Every checkpoint stores it as JSON, and the
/// checkpoint's version covers it.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Position {
    /// Each topic is read from this offset. A topic that is not here is read from its start.
    pub offsets: BTreeMap<String, i64>,
    /// In these topics, records are read a second time for tables that were parked.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub replays: BTreeMap<String, Replay>,
    /// This map holds the id of the last request taken for each table.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub requests: BTreeMap<String, String>,
    /// The topics that exist when the position is first used are read from their ends.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_latest: bool,
    /// The offsets belong to these topics. Stored format 1 has no place for them.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub topics: BTreeMap<String, KnownTopic>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct KnownTopic {
    /// Brokers before Kafka 2.8 give no id.
    pub id: Option<String>,
    pub partitions: usize,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Replay {
    /// Below this offset, only these tables are sent, each from its own.
    pub until: i64,
    pub tables: Vec<(TableName, i64)>,
    /// An operator has dealt with the truncates of these tables.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub untruncated: Vec<TableName>,
}

impl Position {
    pub fn parse(json: &str) -> Result<Self> {
        serde_json::from_str(json).map_err(|error| {
            Error::new(
                ErrorKind::Corrupt,
                format!("the checkpoint holds no Kafka position: {error}"),
                "Reset the task's position.",
            )
        })
    }

    pub fn to_json(&self) -> String {
        serde_json::json!(self).to_string()
    }

    /// Release 0.2.0 refuses a field that it does not know.
    pub fn to_stored(&self, format: u32) -> String {
        if format >= 2 {
            self.to_json()
        } else {
            Self {
                topics: BTreeMap::new(),
                ..self.clone()
            }
            .to_json()
        }
    }

    pub fn replay(&mut self, topic: &str, table: &TableName, from: i64) {
        let Some(offset) = self.offsets.get_mut(topic) else {
            return;
        };
        let replay = self.replays.entry(topic.to_owned()).or_default();
        replay.until = replay.until.max(*offset);
        // The tables that were being replayed have had all their records up to here.
        for (_, start) in &mut replay.tables {
            *start = (*start).max(*offset);
        }
        replay.tables.retain(|(other, _)| other != table);
        replay.tables.push((table.clone(), from));
        *offset = from.min(*offset);
    }

    /// A request may come while a table is being replayed, and so is not parked. It counts for that replay.
    pub fn take_requests(&mut self, requests: BTreeMap<String, String>) {
        let is_asked = |table: &TableName| {
            let name = table.to_string();
            requests
                .get(&name)
                .is_some_and(|id| self.requests.get(&name) != Some(id))
        };
        for Replay {
            tables, untruncated, ..
        } in self.replays.values_mut()
        {
            untruncated.extend(
                tables
                    .iter()
                    .map(|(table, _)| table)
                    .filter(|table| is_asked(table))
                    .cloned(),
            );
        }
        self.requests = requests;
    }

    /// This method says whether the record's change is to be sent. With `is_doubtful`, it is a truncate that cannot be
    /// applied.
    pub fn should_send(&self, topic: &str, offset: i64, table: &TableName, is_doubtful: bool) -> bool {
        let Some(replay) = self.replays.get(topic).filter(|replay| offset < replay.until) else {
            return true;
        };
        replay
            .tables
            .iter()
            .any(|(wanted, from)| wanted == table && offset >= *from)
            && !(is_doubtful && replay.untruncated.contains(table))
    }

    pub fn advance(&mut self, topic: &str, next: i64) {
        match self.offsets.get_mut(topic) {
            Some(offset) => *offset = next.max(*offset),
            None => drop(self.offsets.insert(topic.to_owned(), next)),
        }
        if self.replays.get(topic).is_some_and(|replay| next >= replay.until) {
            self.replays.remove(topic);
        }
    }
}

/// This function returns a shard's checkpointed position as the entries that Kafka Connect takes for a sink connector.
pub fn connect_offsets(shard: &str, position: &str) -> Result<Vec<serde_json::Value>, String> {
    let position = Position::parse(position).map_err(|error| error.cause)?;
    if position.is_latest || !position.replays.is_empty() {
        return Err("it is still taking up a reset, or replaying records for a parked table".into());
    }
    let entry = |(topic, offset)| {
        let partition = serde_json::json!({ "kafka_topic": topic, "kafka_partition": crate::partition_of(shard) });
        serde_json::json!({ "partition": partition, "offset": { "kafka_offset": offset } })
    };
    Ok(position.offsets.into_iter().map(entry).collect())
}

/// This function turns what an operator typed into a position.
pub fn parse_reset(text: &str) -> Result<String, String> {
    let position = match text.trim() {
        "copy" => {
            return Err("a topic cannot be copied; reset the position to `earliest` to read all of it again".into());
        }
        "earliest" => Position::default(),
        "latest" => Position {
            is_latest: true,
            ..Position::default()
        },
        json => Position::parse(json).map_err(|_| {
            format!(r#"{text:?} is no position; give earliest, latest, or {{"offsets": {{"TOPIC": N}}}}"#)
        })?,
    };
    Ok(position.to_json())
}
