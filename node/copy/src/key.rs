//! A cursor holds a key's values. Only the source ever compares them, so its collations decide the order.

use std::collections::HashSet;

use serde::{Deserialize, Serialize};
use tailrace_change::{DataType, Row, TableSchema, Value};
use xxhash_rust::xxh3::xxh3_128;

pub type Key = Vec<KeyPart>;

/// A part comes back from a stored position, so a source must treat it as input from outside.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum KeyPart {
    Number(String),
    /// The value is readable text, such as a date or an address.
    Plain(String),
    Hex(String),
}

/// The range holds the keys above `after`, up to and including `upto`. An empty `after` is the table's start, and an
/// empty `upto` its end. A bound may be only the key's first columns.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct KeyRange {
    pub after: Key,
    pub upto: Key,
}

/// This function returns a row's key. Numbers and microseconds are `Number`, bytes are `Hex`, and text and dates are
/// `Plain`.
pub fn key_of(row: Row, table: &TableSchema) -> Key {
    let part = |column: &usize| match row.get(*column) {
        Value::Int(int) | Value::Micros(int) => KeyPart::Number(int.to_string()),
        Value::UInt(int) => KeyPart::Number(int.to_string()),
        Value::Float(float) => KeyPart::Number(format!("{float:e}")),
        Value::Double(float) => KeyPart::Number(format!("{float:e}")),
        Value::Decimal(digits) => KeyPart::Number(digits.to_owned()),
        Value::Text(text) => KeyPart::Plain(text.to_owned()),
        Value::Bytes(bytes) => KeyPart::Hex(bytes.iter().map(|byte| format!("{byte:02x}")).collect()),
        Value::LocalDateTime(date_time) => KeyPart::Plain(date_time.to_string()),
        Value::ZeroTimestamp => KeyPart::Plain("0000-00-00 00:00:00".into()),
        // A key holds neither of these.
        Value::Null | Value::Unchanged => KeyPart::Plain(String::new()),
    };
    table.key.iter().map(part).collect()
}

/// This function says whether two different keys may read the same. An empty label reads like an invalid enum value or
/// the empty set, and a lax server lets labels repeat.
pub(crate) fn has_ambiguous_key(table: &TableSchema) -> bool {
    table.key.iter().any(|column| match &table.columns[*column].kind {
        DataType::Enum { labels } | DataType::Set { labels } => {
            let mut seen = HashSet::from([""]);
            !labels.iter().all(|label| seen.insert(label))
        }
        _ => false,
    })
}

/// This function hashes the exact values of a key. A change from `k` to `K` has both as images, so collations do not
/// matter.
pub(crate) fn digest(row: Row, table: &TableSchema, of_whole_row: bool, buffer: &mut Vec<u8>) -> u128 {
    buffer.clear();
    let further_columns = if of_whole_row { table.columns.len() } else { 0 };
    for column in table.key.iter().copied().chain(0..further_columns) {
        let (number, bytes): (u64, &[u8]) = match row.get(column) {
            Value::Null | Value::Unchanged => (0, &[]),
            // No timestamp has this many microseconds.
            Value::ZeroTimestamp => (i64::MIN as u64, &[]),
            Value::Int(int) | Value::Micros(int) => (int as u64, &[]),
            Value::UInt(int) => (int, &[]),
            Value::Float(float) => (float.to_bits().into(), &[]),
            Value::Double(float) => (float.to_bits(), &[]),
            Value::Decimal(text) | Value::Text(text) => (text.len() as u64, text.as_bytes()),
            Value::Bytes(bytes) => (bytes.len() as u64, bytes),
            Value::LocalDateTime(at) => (
                u64::from(at.year) << 32 | u64::from(at.micros),
                &[at.month, at.day, at.hour, at.minute, at.second],
            ),
        };
        buffer.extend(number.to_le_bytes());
        buffer.extend(bytes);
    }
    xxh3_128(buffer)
}
