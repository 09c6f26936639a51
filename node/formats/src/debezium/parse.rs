//! Reads this format's own records back.

use std::fmt;

use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;
use tailrace_change::TableName;

use super::Settings;
use super::config::DELETED_FIELD;
use super::shape::SOURCE_HEADER;
use crate::{Fact, Meaning, Stored};

/// What a record means, and the JSON text of its value's schema if it has one.
pub fn parse<'a>(settings: &Settings, record: &'a Stored) -> Option<(Meaning, Option<&'a str>)> {
    let header = record.headers.iter().rfind(|(name, _)| name == SOURCE_HEADER);
    let (schema, payload) = match &record.value {
        Some(value) => {
            let (schema, payload) = unwrap(serde_json::from_slice(value).ok()?)?;
            (schema, Some(payload))
        }
        None => (None, None),
    };
    let (source, fact): (Source, _) = match header {
        Some((_, source)) => (serde_json::from_slice(source.as_ref()?).ok()?, flat_fact(settings, payload)),
        None => {
            let envelope = payload?;
            (envelope.parse("source")?, envelope_fact(&envelope)?)
        }
    };
    // Another pipeline may write to the same topic, with shards of the same names.
    let is_ours = source.name == settings.prefix;
    let table = TableName::new(source.db, source.table);
    is_ours.then_some((Meaning { shard: source.shard, table, micros: source.ts_us, fact }, schema))
}

#[derive(Deserialize)]
struct Source {
    name: String,
    shard: String,
    db: String,
    table: String,
    ts_us: i64,
}

/// Goes by the value's shape and not by the settings, which may have changed since. No column's value is an object
/// with a `type`, so a flattened row with columns named `schema` and `payload` is not mistaken.
fn unwrap(value: Fields<'_>) -> Option<(Option<&str>, Fields<'_>)> {
    match value.get("schema").filter(|schema| schema.starts_with("{\"type\":")) {
        Some(schema) => Some((Some(schema), value.parse("payload")?)),
        None => Some((None, value)),
    }
}

fn envelope_fact(envelope: &Fields) -> Option<Fact> {
    match envelope.parse("op")? {
        "r" | "c" | "u" => Some(envelope.parse::<Fields>("after")?.into_row(&[])),
        "d" => Some(Fact::Deleted),
        "t" => Some(Fact::Truncated),
        _ => None,
    }
}

fn flat_fact(settings: &Settings, value: Option<Fields>) -> Fact {
    let added = settings.config.flatten.as_ref().map_or(Vec::new(), |flatten| flatten.added_names());
    let is_rewritten = added.iter().any(|name| name == DELETED_FIELD);
    match value {
        Some(row) if !(is_rewritten && row.get(DELETED_FIELD) == Some("\"true\"")) => row.into_row(&added),
        _ => Fact::Deleted,
    }
}

/// An object's fields in their order, each with its text untouched.
struct Fields<'a>(Vec<(String, &'a RawValue)>);

impl<'a> Fields<'a> {
    fn get(&self, name: &str) -> Option<&'a str> {
        self.0.iter().find(|field| field.0 == name).map(|field| field.1.get())
    }

    fn parse<T: Deserialize<'a>>(&self, name: &str) -> Option<T> {
        serde_json::from_str(self.get(name)?).ok()
    }

    fn into_row(self, left_out: &[String]) -> Fact {
        let columns = self.0.into_iter().filter(|(name, _)| !left_out.contains(name));
        Fact::Row(columns.map(|(name, value)| (name, value.get().to_owned())).collect())
    }
}

impl<'a> Deserialize<'a> for Fields<'a> {
    fn deserialize<D: Deserializer<'a>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Fields(Vec::new()))
    }
}

impl<'a> Visitor<'a> for Fields<'a> {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<A: MapAccess<'a>>(mut self, mut object: A) -> Result<Self, A::Error> {
        while let Some(field) = object.next_entry()? {
            self.0.push(field);
        }
        Ok(self)
    }
}
