//! This module puts a batch's rows in the store's terms. The writer and the reader share this, so that their hashes
//! agree.

use serde_json::{Map, Value as Json};
use tailrace_change::{Row, TableSchema, Value};

/// This function returns the row's values by column. An unchanged value is left out, so that the store keeps the old
/// one.
pub fn cells(table: &TableSchema, row: Row) -> Map<String, Json> {
    let mut cells = Map::new();
    for (index, column) in table.columns.iter().enumerate() {
        if let Some(value) = to_json(row.get(index)) {
            cells.insert(column.name.clone(), value);
        }
    }
    cells
}

/// This function returns the text of an object that holds the key's columns.
pub fn key(table: &TableSchema, row: Row) -> String {
    let member = |index: &usize| {
        (
            table.columns[*index].name.clone(),
            to_json(row.get(*index)).unwrap_or_default(),
        )
    };
    Json::Object(table.key.iter().map(member).collect()).to_string()
}

fn to_json(value: Value) -> Option<Json> {
    let json = match value {
        Value::Unchanged => return None,
        Value::Null => Json::Null,
        Value::Int(int) | Value::Micros(int) => int.into(),
        Value::UInt(int) => int.into(),
        // JSON has no number for NaN or an infinity.
        Value::Float(float) => float.to_string().into(),
        Value::Double(float) => float.to_string().into(),
        Value::Decimal(text) | Value::Text(text) => text.into(),
        Value::Bytes(bytes) => bytes.into(),
        Value::LocalDateTime(date_time) => date_time.to_string().into(),
        Value::ZeroTimestamp => "0000-00-00".into(),
    };
    Some(json)
}
