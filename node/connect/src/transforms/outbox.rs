//! The outbox router turns each row that is inserted into a table of events into that event's own record.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tailrace_settings::WholeRegex;

use super::payload::expand;
use crate::data::{ConnectRecord, Data, Header, Schema};
use crate::text::java_string;

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Outbox {
    /// This column gives the header `id`.
    id: String,
    /// This column gives the key.
    key: String,
    /// This column gives the value.
    payload: String,
    /// This column gives the record's time.
    timestamp: Option<String>,
    /// This column gives the schema's version.
    schema_version: Option<String>,
    /// This column chooses the topic.
    route_by: String,
    /// This is matched against that column's value.
    regex: WholeRegex,
    /// This names the topic, with the groups of `regex`.
    topic: String,
    /// A JSON payload becomes a structure.
    expand_json: bool,
    /// An expanded payload keeps its null members.
    keep_nulls: bool,
    /// These add columns, each as `COLUMN:header`, `COLUMN:envelope` or `COLUMN:partition`, with an optional `:ALIAS`.
    fields: Vec<Placement>,
    /// A column of `fields` may be missing.
    skip_missing: bool,
    /// An empty payload makes a tombstone.
    tombstone_on_empty_payload: bool,
    /// An update makes no event. It logs a warning or stops the task.
    updates: Updates,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Updates {
    Warn,
    Stop,
}

impl Default for Outbox {
    fn default() -> Self {
        Self {
            id: "id".into(),
            key: "aggregateid".into(),
            payload: "payload".into(),
            timestamp: None,
            schema_version: None,
            route_by: "aggregatetype".into(),
            regex: "(?<routedByValue>.*)"
                .to_owned()
                .try_into()
                .expect("the expression is valid"),
            topic: "outbox.event.${routedByValue}".into(),
            expand_json: false,
            keep_nulls: false,
            fields: Vec::new(),
            skip_missing: false,
            tombstone_on_empty_payload: false,
            updates: Updates::Warn,
        }
    }
}

/// The user writes `column:header`, `column:envelope` or `column:partition`, and perhaps `:alias` after it.
#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String")]
struct Placement {
    column: String,
    place: Place,
    alias: String,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Place {
    Header,
    Envelope,
    Partition,
}

impl TryFrom<String> for Placement {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let wrong = || format!("{text:?} is not of the form COLUMN:header, COLUMN:envelope or COLUMN:partition");
        let (column, place, alias) = match text.split(':').collect::<Vec<_>>()[..] {
            [column, place] => (column, place, column),
            [column, place, alias] => (column, place, alias),
            _ => return Err(wrong()),
        };
        Ok(Self {
            place: match &*place.to_lowercase() {
                "header" => Place::Header,
                "envelope" => Place::Envelope,
                "partition" => Place::Partition,
                _ => return Err(wrong()),
            },
            column: column.into(),
            alias: alias.into(),
        })
    }
}

impl Outbox {
    pub fn apply(&self, record: &mut ConnectRecord) -> Result<bool, String> {
        let Some(envelope) = record.value.take_if(|value| value.is_envelope()) else {
            return Ok(record.value.is_some());
        };
        match (envelope.value["op"].as_str(), self.updates) {
            (Some("c" | "r"), _) => {}
            (Some("u"), Updates::Stop) => return Err("a row of the outbox was updated".into()),
            (Some("u"), Updates::Warn) => {
                tracing::warn!(
                    "a row of the outbox behind {} was updated, which makes no event",
                    record.topic
                );
                return Ok(false);
            }
            _ => return Ok(false),
        }
        let row = envelope.require("after")?;
        let route = row.require(&self.route_by)?;
        if route.value.is_null() {
            return Err(format!("an event has NULL in {}, which names its topic", self.route_by));
        }
        let route = java_string(&route.schema, &route.value);
        record.topic = self.regex.replace(&route, &self.topic).unwrap_or_else(|| route.clone());
        record.key = Some(row.require(&self.key)?);
        record.unix_millis = match &self.timestamp {
            Some(column) => {
                Some(millis(&row.require(column)?).ok_or(format!("an event has no timestamp in {column}"))?)
            }
            None => envelope.value["ts_ms"].as_i64(),
        };
        record
            .headers
            .push(("id".into(), Header::Added(row.require(&self.id)?)));

        let mut payload = row.require(&self.payload)?;
        if self.expand_json
            && let Some(expanded) = expand(&self.payload, &payload.value, self.keep_nulls)
        {
            payload = expanded;
        }
        let is_empty = payload.value.is_null() || payload.value.as_str().is_some_and(|text| text.trim().is_empty());
        let beside = self.place_fields(&row, record)?;
        record.value = if is_empty && self.tombstone_on_empty_payload {
            None
        } else if self.fields.iter().any(|field| field.place == Place::Envelope) {
            Some(self.wrap(&row, &route, payload, beside)?)
        } else {
            Some(payload)
        };
        Ok(true)
    }

    /// This method returns the fields that stand beside the payload.
    fn place_fields(&self, row: &Data, record: &mut ConnectRecord) -> Result<Vec<(String, Data)>, String> {
        let mut beside = Vec::new();
        for Placement { column, place, alias } in &self.fields {
            let data = match row.require(column) {
                Err(_) if self.skip_missing => continue,
                found => found?,
            };
            match place {
                Place::Header => record.headers.push((alias.as_str().into(), Header::Added(data))),
                Place::Envelope => beside.push((alias.clone(), data)),
                Place::Partition if data.value.is_null() => {}
                Place::Partition => {
                    let partition = data.value.as_u64().and_then(|number| number.try_into().ok());
                    record.partition =
                        Some(partition.ok_or(format!("an event has no partition's number in {column}"))?);
                }
            }
        }
        Ok(beside)
    }

    fn wrap(&self, row: &Data, route: &str, mut payload: Data, beside: Vec<(String, Data)>) -> Result<Data, String> {
        let table = row.schema.name.as_deref().unwrap_or_default().trim_end_matches("Value");
        let version = self
            .schema_version
            .as_ref()
            .map(|column| row.require(column))
            .transpose()?;
        let like = Schema {
            name: Some(format!("{table}{route}.Value")),
            version: version.and_then(|version| version.value.as_i64()),
            ..Schema::default()
        };
        if payload.value.is_null() {
            Arc::make_mut(&mut payload.schema).optional = true;
        }
        Ok(Data::structure(
            &like,
            [("payload".to_owned(), payload)].into_iter().chain(beside),
        ))
    }
}

fn millis(time: &Data) -> Option<i64> {
    let millis = match time.schema.logical_type() {
        "Timestamp" => time.value.as_i64()?,
        "MicroTimestamp" => time.value.as_i64()? / 1000,
        "NanoTimestamp" => time.value.as_i64()? / 1_000_000,
        _ => chrono::DateTime::parse_from_rfc3339(time.value.as_str()?)
            .ok()?
            .timestamp_millis(),
    };
    (millis >= 0).then_some(millis)
}
