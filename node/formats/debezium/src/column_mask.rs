//! This module writes a column's values masked, hashed or truncated.

use tailrace_change::{Result, TableSchema, Value};
use tailrace_columns::{Hasher, Treatment, first_units};
use tailrace_format_json as json;

use crate::Settings;
use crate::config::Binary;
use crate::value::ValueWriter;

pub enum ColumnMask {
    /// This JSON text stands for every value, NULL too.
    Constant(Vec<u8>),
    Hash(Hasher),
    Truncate(usize),
}

impl ColumnMask {
    /// This function returns the columns that a record's value holds, each with its mask.
    pub fn in_row(settings: &Settings, table: &TableSchema) -> Result<Vec<(usize, Option<Self>)>> {
        let mut shown = Vec::new();
        for column in 0..table.columns.len() {
            let mask = match settings.rules.in_row(table, column)? {
                Some(Treatment::Exclude) => continue,
                Some(Treatment::Mask(length)) => Some(Self::Constant(json::quoted(&"*".repeat(length)))),
                Some(Treatment::Hash(hasher)) => Some(Self::Hash(hasher)),
                Some(Treatment::Truncate(length)) => Some(Self::Truncate(length)),
                None => None,
            };
            shown.push((column, mask));
        }
        Ok(shown)
    }

    pub fn in_key(settings: &Settings, table: &TableSchema, column: usize) -> Result<(usize, Option<Self>)> {
        const OTHER_WAY: &str =
            "choose another key in format.keys; format.unmasked_keys = true shows it in keys as Debezium does";
        if settings.config.unmasked_keys {
            return Ok((column, None));
        }
        Ok((column, settings.rules.in_key(table, column, OTHER_WAY)?.map(Self::Hash)))
    }

    pub fn write(&self, out: &mut Vec<u8>, writer: &ValueWriter, value: Value) {
        match (self, value) {
            (_, Value::Unchanged) => writer.write(out, value),
            (Self::Constant(text), _) => out.extend_from_slice(text),
            (Self::Hash(hasher), Value::Text(text)) => json::string(out, hasher.hash(text, &mut [0; _])),
            (Self::Hash(_), _) => json::put(out, "null"),
            (Self::Truncate(length), Value::Text(text)) => json::string(out, first_units(text, *length)),
            (Self::Truncate(length), Value::Bytes(bytes)) => {
                let start = out.len();
                writer.write(out, Value::Bytes(&bytes[..bytes.len().min(*length)]));
                if writer.binary != Binary::Bytes {
                    cut_ascii_string(out, start, *length);
                }
            }
            (Self::Truncate(_), _) => writer.write(out, value),
        }
    }
}

/// This function shortens the JSON string that starts at `start` and ends `out`.
fn cut_ascii_string(out: &mut Vec<u8>, start: usize, length: usize) {
    out.pop();
    out.truncate((start + 1).saturating_add(length));
    out.push(b'"');
}
