//! This module reads names back from a record of either JSON format, since a topic may hold records from before an edit
//! of `format.type`.

use serde_json::{Map, Value};
use tailrace_change::TableName;
use tailrace_connector::format::{Record, Records, StoredRecord};

/// This function returns the table that a record names. Parsing is too slow for more than a sample of a topic.
pub fn table_of(record: StoredRecord) -> Option<TableName> {
    let value: Value = serde_json::from_slice(record.source.or(record.value)?).ok()?;
    let source = if record.source.is_some() {
        &value
    } else {
        &payload_of(&value)["source"]
    };
    let named = |block: &Value, database: &str, table: &str| {
        Some(TableName::new(block[database].as_str()?, block[table].as_str()?))
    };
    named(source, "schema", "table")
        .or_else(|| named(source, "db", "table"))
        .or_else(|| named(&value["metadata"], "schema-name", "table-name"))
}

/// This function returns the fields that tell which change a record is of, for the pointer that stands in for the
/// record.
pub fn origin_of(records: &Records, record: &Record) -> Map<String, Value> {
    let text = records.part(&record.value).unwrap_or_default();
    let value: Value = serde_json::from_slice(text).unwrap_or_default();
    let payload = payload_of(&value);
    let mut origin = Map::new();
    if value["metadata"]["record-type"].is_string() {
        origin.insert("metadata".into(), payload["metadata"].clone());
    } else {
        // A flattened row may have columns of these names, whose values must stay out of the pointer.
        let is_envelope = payload.get("before").is_some() && payload["source"].is_object();
        for name in ["op", "source"] {
            origin.insert(
                name.into(),
                if is_envelope {
                    payload[name].clone()
                } else {
                    Value::Null
                },
            );
        }
    }
    for (name, field) in payload.as_object().into_iter().flatten() {
        if name.ends_with("source_shard") || name.ends_with("source_sequence") {
            origin.insert(name.clone(), field.clone());
        }
    }
    origin
}

/// This function removes the schema around a value, if it has one.
fn payload_of(value: &Value) -> &Value {
    value.get("schema").and(value.get("payload")).unwrap_or(value)
}
