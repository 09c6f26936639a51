//! This module decodes a value that a query has returned into the cell that the binlog would give for it.

use mysql_async::Value;
use tailrace_change::{Batch, Cell, DataType, LocalDateTime};

use crate::decode::{Charset, Reader, compact_json, normalize_decimal};

/// This function returns `None` if the value is not of this type.
#[inline]
pub fn cell(kind: &DataType, charset: &Charset, value: &Value, batch: &mut Batch) -> Option<Cell> {
    Some(match (value, kind) {
        (Value::NULL, _) => Cell::Null,
        (Value::Int(int), DataType::Int { unsigned: true, .. }) => Cell::UInt(*int as u64),
        (Value::UInt(int), DataType::Int { .. }) => Cell::UInt(*int),
        (Value::Int(int), DataType::Int { .. } | DataType::Year) => Cell::Int(*int),
        (Value::Float(float), DataType::Float) => Cell::Float(*float),
        (Value::Double(float), DataType::Double) => Cell::Double(*float),
        (Value::Bytes(bytes), DataType::Text | DataType::Enum { .. } | DataType::Set { .. }) => {
            Cell::Text(batch.write_text(|out| charset.decode(bytes, out)).0)
        }
        (Value::Bytes(bytes), DataType::Bytes | DataType::Geometry { .. } | DataType::Vector) => {
            Cell::Bytes(batch.add_bytes(bytes, 0))
        }
        (Value::Bytes(text), DataType::Decimal { .. }) => {
            Cell::Decimal(batch.write_text(|out| normalize_decimal(text, out)).0)
        }
        (Value::Bytes(text), DataType::Json) => Cell::Text(
            batch
                .write_text(|out| compact_json(&String::from_utf8_lossy(text), out))
                .0,
        ),
        (Value::Bytes(bytes), DataType::Bit { .. }) => Cell::UInt(Reader(bytes).big(bytes.len()).ok()?),
        (&Value::Date(year, month, day, hour, minute, second, micros), _) => {
            let date_time = LocalDateTime {
                year,
                month,
                day,
                hour,
                minute,
                second,
                micros,
            };
            match kind {
                // The binlog has 0 for the zero date, so no TIMESTAMP stands for the epoch itself.
                DataType::Timestamp { .. } => match date_time.epoch_micros() {
                    None | Some(0) => Cell::ZeroTimestamp,
                    Some(micros) => Cell::Micros(micros),
                },
                DataType::Date | DataType::DateTime { .. } => Cell::LocalDateTime(date_time),
                _ => return None,
            }
        }
        (&Value::Time(negative, days, hours, minutes, seconds, micros), DataType::Time { .. }) => {
            let seconds =
                ((i64::from(days) * 24 + i64::from(hours)) * 60 + i64::from(minutes)) * 60 + i64::from(seconds);
            Cell::Micros(seconds.checked_mul(1_000_000)?.checked_add(micros.into())? * if negative { -1 } else { 1 })
        }
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_zero_timestamp_is_no_point_in_time() {
        let read = |value| {
            cell(
                &DataType::Timestamp { precision: 0 },
                &Charset::Utf8,
                &value,
                &mut Batch::default(),
            )
        };
        assert!(matches!(
            read(Value::Date(0, 0, 0, 0, 0, 0, 0)),
            Some(Cell::ZeroTimestamp)
        ));
        assert!(matches!(
            read(Value::Date(1970, 1, 1, 0, 0, 1, 0)),
            Some(Cell::Micros(1_000_000))
        ));
    }
}
