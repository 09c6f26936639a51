//! A flattened record holds a row with no envelope, so its topic names its table and its own fields tell of deletes.

use std::borrow::Cow;

use rdkafka::Message;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::value::{RawValue, to_raw_value};
use tailrace_change::DataType;

use crate::envelope::{Envelope, Members, Source, Text};
use crate::record_schema::is_shard_field;
use crate::types::{ColumnType, INT, LONG};

/// A topic with no dot in its name stands for a table of this database.
const DEFAULT_DATABASE: &str = "kafka";

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Flattened {
    /// A row is deleted if this field is `d` or `D`.
    operation_field: String,
    /// A row is deleted if this field is true.
    deleted_field: String,
    /// A tombstone deletes its key's row from a mirror.
    pub tombstones: bool,
    /// This added column holds the record's topic.
    topic_field: Option<String>,
    /// This added column holds the record's partition.
    partition_field: Option<String>,
    /// This added column holds the record's offset.
    offset_field: Option<String>,
}

impl Default for Flattened {
    fn default() -> Self {
        Self {
            operation_field: "__op".into(),
            deleted_field: "__deleted".into(),
            tombstones: true,
            topic_field: None,
            partition_field: None,
            offset_field: None,
        }
    }
}

impl Flattened {
    fn added_names(&self) -> [&Option<String>; 3] {
        [&self.topic_field, &self.partition_field, &self.offset_field]
    }

    pub fn added_type(&self, column: &str) -> Option<ColumnType> {
        let mut added = self.added_names().into_iter().zip([DataType::Text, INT, LONG]);
        added.find_map(|(name, kind)| (name.as_deref() == Some(column)).then(|| kind.into()))
    }

    pub fn added_values(&self, message: &impl Message) -> Vec<(String, Box<RawValue>)> {
        let value = |index| match index {
            0 => to_raw_value(message.topic()),
            1 => to_raw_value(&message.partition()),
            _ => to_raw_value(&message.offset()),
        };
        let names = self.added_names().into_iter().enumerate();
        Vec::from_iter(names.filter_map(|(index, name)| Some((name.clone()?, value(index).ok()?))))
    }

    /// This method returns the envelope that the row would have had. A tombstone has no row.
    pub fn envelope<'a>(
        &self,
        row: Option<Members<'a>>,
        source: Source<'a>,
        is_mirrored: bool,
    ) -> Result<Envelope<'a>, String> {
        let field = |name: &str| Some(row.as_ref()?.get(name)?.trim_matches('"'));
        let op = match field(&self.operation_field) {
            _ if row.is_none() || field(&self.deleted_field) == Some("true") => "d",
            Some("d" | "D") => "d",
            Some("u" | "U") => "u",
            Some("c" | "I" | "i") => "c",
            Some("r") => "r",
            None | Some("null") if is_mirrored => "u",
            None | Some("null") => "c",
            Some(_) => return Err(format!("its field {} names no operation", self.operation_field)),
        };
        let mut envelope = Envelope::default();
        (envelope.op, envelope.source) = (Some(Text(op.into())), Some(source));
        envelope.is_tombstone = row.is_none();
        (envelope.before, envelope.after) = if op == "d" { (row, None) } else { (None, row) };
        Ok(envelope)
    }
}

/// Debezium names a topic `prefix.database.table`. In a topic that shards share, a field of the key names the shard.
pub fn source<'a>(topic: &'a str, key: Option<&Members>, is_mirrored: bool) -> Source<'a> {
    let mut parts = topic.rsplitn(3, '.').map(|part| Text(part.into()));
    let table = parts.next();
    let database = parts.next().unwrap_or(Text(DEFAULT_DATABASE.into()));
    let shard = key
        .iter()
        .flat_map(|key| &key.0)
        .find(|(name, _)| is_shard_field(&name.0));
    Source {
        // The rows may be PostgreSQL's, which can lack values.
        schema: is_mirrored.then(|| Text(database.0.clone())),
        db: database,
        table,
        shard: shard.map(|(_, json)| Text(Cow::Owned(json.get().trim_matches('"').into()))),
        name: parts.next(),
        ..Source::default()
    }
}
