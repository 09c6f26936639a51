//! This module reads the server's text of a value. The copy and the stream share it, so their values are the same.

mod nested;
mod time;

use tailrace_change::{Batch, Cell, DataType, Error, ErrorKind};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ColumnType {
    pub kind: DataType,
    /// Its values become JSON.
    pub is_hstore: bool,
}

impl ColumnType {
    /// This method returns `None` for text that is no such value, or a time that 64 bits cannot count from 1970.
    #[inline]
    pub fn cell(&self, text: &[u8], batch: &mut Batch) -> Option<Cell> {
        let text = simdutf8::basic::from_utf8(text).ok()?;
        if self.is_hstore {
            return Some(Cell::Text(batch.add_text(&nested::hstore_as_json(text)?)));
        }
        cell(&self.kind, text, batch)
    }
}

#[inline]
fn cell(kind: &DataType, text: &str, batch: &mut Batch) -> Option<Cell> {
    Some(match kind {
        DataType::Int { unsigned: false, .. } => Cell::Int(text.parse().ok()?),
        DataType::Int { .. } => Cell::UInt(text.parse().ok()?),
        DataType::Boolean => Cell::UInt(matches!(text, "t" | "1").into()),
        DataType::Float => Cell::Float(text.parse().ok()?),
        DataType::Double => Cell::Double(text.parse().ok()?),
        DataType::Decimal { .. } | DataType::Numeric => match text.as_bytes() {
            [.., b'N' | b'y'] => Cell::Double(text.parse().ok()?),
            _ => Cell::Decimal(batch.add_text(text)),
        },
        DataType::Money => Cell::Decimal(batch.write_text(|out| out.extend(text.split(['$', ',']))).0),
        DataType::Bytes => Cell::Bytes(batch.add_bytes(&hex::decode(text.strip_prefix("\\x")?).ok()?, 0)),
        DataType::Date => time::date(text)?,
        DataType::DateTime { .. } => time::local(text)?,
        DataType::Timestamp { .. } => Cell::Micros(time::instant(text)?),
        DataType::TimeOfDay { .. } => Cell::Micros(time::of_day(text)?),
        DataType::Geometry { .. } => Cell::Bytes(batch.add_bytes(&point(text)?, 0)),
        DataType::Array(element) => Cell::Bytes(batch.add_bytes(nested::array(text, element)?.as_bytes(), 0)),
        _ => Cell::Text(batch.add_text(text)),
    })
}

/// A point has no SRID, and its WKB is little-endian.
fn point(text: &str) -> Option<Vec<u8>> {
    const HEADER: [u8; 9] = [0, 0, 0, 0, 1, 1, 0, 0, 0];
    let (x, y) = text.strip_prefix('(')?.strip_suffix(')')?.split_once(',')?;
    Some(
        [
            &HEADER[..],
            &x.parse::<f64>().ok()?.to_le_bytes(),
            &y.parse::<f64>().ok()?.to_le_bytes(),
        ]
        .concat(),
    )
}

pub fn refusal(column: &str) -> Error {
    let cause = format!("column {column} holds a value that cannot be carried, such as a time after the year 294246");
    Error::new(
        ErrorKind::Unsupported,
        cause,
        "Correct that value, or leave the column out.",
    )
}
