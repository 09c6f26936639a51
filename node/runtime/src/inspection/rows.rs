//! This module writes a change as JSON for people, where a pipeline has no format to do that.

use std::fmt::Write;

use serde_json::{Map, Value as Json, json};
use tailrace_change::{
    Array, Batch, Change, Column, DataType, LocalDateTime, Row, Value, distant_date, distant_instant,
};

/// A value that the source did not send is left out of its row.
pub(super) fn to_json(batch: &Batch, change: &Change) -> String {
    let columns = &batch.table(change).columns;
    let image = |row: Row| {
        let field =
            |(index, column): (usize, &Column)| Some((column.name.clone(), value(row.get(index), &column.kind)?));
        Map::from_iter(columns.iter().enumerate().filter_map(field))
    };
    json!({"before": batch.before(change).map(image), "after": batch.after(change).map(image)}).to_string()
}

fn value(value: Value, kind: &DataType) -> Option<Json> {
    Some(match (value, kind) {
        (Value::Unchanged, _) => return None,
        (Value::Null, _) => Json::Null,
        (Value::Int(days), DataType::Date) => distant_date(days).into(),
        (Value::Int(int), _) => int.into(),
        (Value::UInt(int), DataType::Boolean) => (int != 0).into(),
        (Value::UInt(int), _) => int.into(),
        (Value::Float(float), _) => number(&float.to_string()),
        (Value::Double(float), _) => number(&float.to_string()),
        (Value::Decimal(text) | Value::Text(text), _) => text.into(),
        (Value::Bytes(bytes), DataType::Array(_)) => Array::of(bytes).text.into(),
        (Value::Bytes(bytes), _) => hexadecimal(bytes).into(),
        (Value::LocalDateTime(LocalDateTime { year, month, day, .. }), DataType::Date) => {
            format!("{year:04}-{month:02}-{day:02}").into()
        }
        (Value::LocalDateTime(time), _) => time.to_string().into(),
        (Value::Micros(micros), DataType::Time { .. } | DataType::TimeOfDay { .. }) => duration(micros).into(),
        (Value::Micros(micros), _) => distant_instant(micros)
            .unwrap_or_else(|| format!("{}Z", LocalDateTime::from_epoch_micros(micros)))
            .into(),
        (Value::ZeroTimestamp, _) => LocalDateTime::default().to_string().into(),
    })
}

/// JSON has no number for NaN and the infinities, so they stay text.
fn number(text: &str) -> Json {
    serde_json::from_str(text).unwrap_or_else(|_| text.into())
}

fn hexadecimal(bytes: &[u8]) -> String {
    let mut text = String::from("0x");
    for byte in bytes {
        let _ = write!(text, "{byte:02x}");
    }
    text
}

fn duration(micros: i64) -> String {
    let sign = if micros < 0 { "-" } else { "" };
    let (seconds, fraction) = (micros.unsigned_abs() / 1_000_000, micros.unsigned_abs() % 1_000_000);
    let (hours, minutes) = (seconds / 3600, seconds / 60 % 60);
    format!("{sign}{hours:02}:{minutes:02}:{:02}.{fraction:06}", seconds % 60)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_read_as_their_source_writes_them() {
        let leap_day = Value::LocalDateTime(LocalDateTime::from_epoch_micros(951_782_400_000_000));
        let cases = [
            (leap_day, DataType::Date, json!("2000-02-29")),
            (Value::Float(0.1), DataType::Float, json!(0.1)),
            (Value::Double(f64::NAN), DataType::Double, json!("NaN")),
            (Value::Bytes(&[0, 255]), DataType::Bytes, json!("0x00ff")),
            (Value::UInt(1), DataType::Boolean, json!(true)),
            (
                Value::Micros(-90_061_000_001),
                DataType::Time { precision: 6 },
                json!("-25:01:01.000001"),
            ),
            (
                Value::Micros(-1),
                DataType::Timestamp { precision: 6 },
                json!("1969-12-31 23:59:59.999999Z"),
            ),
        ];
        for (given, kind, expected) in cases {
            assert_eq!(value(given, &kind), Some(expected));
        }
        assert_eq!(value(Value::Unchanged, &DataType::Text), None);
    }
}
