//! Writes a column's values masked, hashed or truncated.

use tailrace_change::{Result, TableSchema, Value};
use tailrace_columns::{Hasher, Treatment, first_units};
use tailrace_format_json as json;

use crate::Settings;
use crate::config::Binary;
use crate::value::Style;

pub enum Disguise {
    /// This JSON text stands for every value, NULL too.
    Mask(Vec<u8>),
    Hash(Hasher),
    Truncate(usize),
}

impl Disguise {
    /// Returns the columns that a record's value holds, each with its mask.
    pub fn in_row(settings: &Settings, table: &TableSchema) -> Result<Vec<(usize, Option<Self>)>> {
        let mut shown = Vec::new();
        for column in 0..table.columns.len() {
            let disguise = match settings.rules.in_row(table, column)? {
                Some(Treatment::Exclude) => continue,
                Some(Treatment::Mask(length)) => Some(Self::Mask(json::quoted(&"*".repeat(length)))),
                Some(Treatment::Hash(hasher)) => Some(Self::Hash(hasher)),
                Some(Treatment::Truncate(length)) => Some(Self::Truncate(length)),
                None => None,
            };
            shown.push((column, disguise));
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

    pub fn write(&self, out: &mut Vec<u8>, style: &Style, value: Value) {
        match (self, value) {
            (_, Value::Unchanged) => json::put(out, "null"),
            (Self::Mask(mask), _) => out.extend_from_slice(mask),
            (Self::Hash(hasher), Value::Text(text)) => json::string(out, hasher.hash(text, &mut [0; _])),
            (Self::Hash(_), _) => json::put(out, "null"),
            (Self::Truncate(length), Value::Text(text)) => json::string(out, first_units(text, *length)),
            (Self::Truncate(length), Value::Bytes(bytes)) => {
                let start = out.len();
                style.write(out, Value::Bytes(&bytes[..bytes.len().min(*length)]));
                if style.binary != Binary::Bytes {
                    cut_ascii_string(out, start, *length);
                }
            }
            (Self::Truncate(_), _) => style.write(out, value),
        }
    }
}

/// Shortens the JSON string that starts at `start` and ends `out`.
fn cut_ascii_string(out: &mut Vec<u8>, start: usize, length: usize) {
    out.pop();
    out.truncate((start + 1).saturating_add(length));
    out.push(b'"');
}
