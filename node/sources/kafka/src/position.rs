use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use tailrace_change::{Error, Result, TableName};

/// Where a task is in its partition of each topic. Stored as JSON in every checkpoint, whose version covers it.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Position {
    /// The next offset to read. A topic that is not here is read from its start.
    pub offsets: BTreeMap<String, i64>,
    /// By topic, where records are read a second time for tables that were parked.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub replays: BTreeMap<String, Replay>,
    /// The topics that exist when it is first used are read from their ends.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_latest: bool,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Replay {
    /// Below this offset, only these tables are sent, each from its own.
    pub until: i64,
    pub tables: Vec<(TableName, i64)>,
}

impl Position {
    pub fn parse(json: &str) -> Result<Self> {
        serde_json::from_str(json).map_err(|error| {
            Error::lasting(format!("the checkpoint holds no Kafka position: {error}"), "Reset the task's position.")
        })
    }

    pub fn to_json(&self) -> String {
        serde_json::json!(self).to_string()
    }

    pub fn replay(&mut self, topic: &str, table: &TableName, from: i64) {
        let Some(offset) = self.offsets.get_mut(topic) else { return };
        let replay = self.replays.entry(topic.to_owned()).or_default();
        replay.until = replay.until.max(*offset);
        // Those that were being replayed have had all up to here.
        replay.tables.iter_mut().for_each(|(_, own)| *own = (*own).max(*offset));
        replay.tables.retain(|(other, _)| other != table);
        replay.tables.push((table.clone(), from));
        *offset = from.min(*offset);
    }

    pub fn wants(&self, topic: &str, offset: i64, table: &TableName) -> bool {
        let replay = self.replays.get(topic).filter(|replay| offset < replay.until);
        replay.is_none_or(|replay| replay.tables.iter().any(|(wanted, from)| wanted == table && offset >= *from))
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

/// Turns what an operator typed into a position.
pub fn parse_reset(text: &str) -> Result<String, String> {
    let position = match text.trim() {
        "earliest" | "copy" => Position::default(),
        "latest" => Position { is_latest: true, ..Position::default() },
        json => Position::parse(json).map_err(|_| {
            format!(r#"{text:?} is no position; give earliest, latest, or {{"offsets": {{"TOPIC": N}}}}"#)
        })?,
    };
    Ok(position.to_json())
}
