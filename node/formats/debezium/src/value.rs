//! This module writes columns' values in each of Debezium's modes.

use std::io::Write;

use num_bigint::BigInt;
use tailrace_change::{
    Array, ArrayItem, Column, DataType, LocalDateTime, Notation, Value, distant_date, distant_instant,
};
use tailrace_format_json::{self as json, put};

use crate::config::{Binary, DebeziumConfig, Decimals, Intervals, Times, UnsignedBigints};
use crate::text_values::{self, Interval};

/// Debezium makes this UUID of its placeholder.
const UNAVAILABLE_UUID: &str = "b68a35a7-17ad-35b3-af2a-ae46edb4545a";

/// A value writer holds the type of one column, and the settings that decide how its values are written.
pub struct ValueWriter {
    pub kind: DataType,
    pub nullable: bool,
    pub decimals: Decimals,
    pub binary: Binary,
    pub times: Times,
    /// The column is a BIGINT UNSIGNED that is written as a decimal.
    pub is_precise_bigint: bool,
    pub unit: Unit,
    pub intervals: Intervals,
    /// An array has a writer for its elements.
    pub element: Option<Box<ValueWriter>>,
}

/// A date or a time is written in such a unit.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Unit {
    Days,
    Millis,
    Micros,
    Nanos,
    Iso,
}

impl ValueWriter {
    pub fn new(column: &Column, config: &DebeziumConfig) -> Self {
        let unit = match (config.times, &column.kind) {
            (Times::Isostring, _) => Unit::Iso,
            (_, DataType::Date) => Unit::Days,
            (Times::Connect, _)
            | (Times::Adaptive | Times::AdaptiveTimeMicroseconds, DataType::DateTime { precision: 0..=3 })
            | (Times::Adaptive, DataType::TimeOfDay { precision: 0..=3 }) => Unit::Millis,
            (Times::Adaptive | Times::AdaptiveTimeMicroseconds | Times::Microseconds, _) => Unit::Micros,
            (Times::Nanoseconds, _) => Unit::Nanos,
        };
        let element = match &column.kind {
            DataType::Array(kind) => Some(Column {
                name: String::new(),
                kind: (**kind).clone(),
                nullable: true,
            }),
            _ => None,
        };
        Self {
            intervals: config.intervals,
            element: element.map(|element| Box::new(Self::new(&element, config))),
            kind: column.kind.clone(),
            nullable: column.nullable,
            decimals: config.decimals,
            binary: config.binary,
            times: config.times,
            is_precise_bigint: config.unsigned_bigints == UnsignedBigints::Precise
                && column.kind
                    == DataType::Int {
                        bytes: 8,
                        unsigned: true,
                    },
            unit,
        }
    }

    #[inline]
    pub fn write(&self, out: &mut Vec<u8>, value: Value) {
        match (value, &self.kind) {
            (Value::Null, _) => put(out, "null"),
            // Only a before image holds an unchanged value here, since the encoder refuses a partial after image.
            (Value::Unchanged, _) => self.unknown(out),
            (Value::Int(days), DataType::Date) if self.unit == Unit::Iso => distant_iso_date(out, days),
            (Value::Int(int), _) => json::integer(out, int),
            (
                Value::Text(text),
                DataType::BitString { .. } | DataType::ZonedTime | DataType::Interval | DataType::Array(_),
            ) => self.convert_text(out, text),
            (Value::Text(text), _) => json::string(out, text),
            (Value::UInt(bit), DataType::Boolean | DataType::Bit { bits: 1 }) => {
                put(out, if bit == 0 { "false" } else { "true" })
            }
            (Value::UInt(int), DataType::Bit { bits }) => {
                json::base64(out, &int.to_le_bytes()[..bits.div_ceil(8).min(8).into()])
            }
            (Value::UInt(int), _) if self.is_precise_bigint => twos_complement(out, int.into()),
            (Value::UInt(int), _) => json::integer(out, int),
            (Value::Float(float), _) => json::float(out, float),
            (Value::Double(special), DataType::Decimal { .. } | DataType::Numeric)
                if self.decimals == Decimals::String =>
            {
                let infinity = if special > 0.0 {
                    "POSITIVE_INFINITY"
                } else {
                    "NEGATIVE_INFINITY"
                };
                json::string(out, if special.is_nan() { "NAN" } else { infinity })
            }
            (Value::Double(float), _) => json::float(out, float),
            (Value::Decimal(digits), DataType::Numeric) if self.decimals == Decimals::Precise => {
                variable_scale(out, digits)
            }
            (Value::Decimal(digits), _) => match self.decimals {
                Decimals::Precise => unscaled(out, digits),
                Decimals::Double => json::float(out, digits.parse().unwrap_or(f64::NAN)),
                Decimals::String => json::string(out, digits),
            },
            (Value::Bytes(bytes), DataType::Geometry { point }) => geometry(out, bytes, *point),
            (Value::Bytes(bytes), DataType::Array(_)) => self.array(out, Array::of(bytes)),
            (Value::Bytes(bytes), DataType::Vector) => vector(out, bytes),
            (Value::Bytes(bytes), _) => match self.binary {
                Binary::Bytes | Binary::Base64 => json::base64(out, bytes),
                Binary::Base64UrlSafe => json::base64_url_safe(out, bytes),
                Binary::Hex => json::hex(out, bytes),
            },
            (Value::LocalDateTime(date_time), _) => self.date(out, date_time),
            (Value::ZeroTimestamp, _) if self.nullable => put(out, "null"),
            (Value::ZeroTimestamp, _) => instant(out, 0, 0),
            (Value::Micros(micros), DataType::Timestamp { precision }) => instant(out, micros, *precision),
            (Value::Micros(micros), DataType::DateTime { .. }) => self.date_time(out, micros),
            (Value::Micros(micros), _) => self.time(out, micros),
        }
    }

    /// This method says whether the column may hold a value that its Connect schema has no place for.
    pub fn may_exceed_schema(&self) -> bool {
        let is_decimal = matches!(self.kind, DataType::Decimal { .. } | DataType::Numeric);
        self.element.is_some() || is_decimal && self.decimals == Decimals::Precise
    }

    /// This method returns what the value is, if the column's Connect schema has no place for it.
    pub fn excess(&self, value: Value) -> Option<&'static str> {
        match (value, &self.element) {
            (Value::Double(_), None) if self.may_exceed_schema() => Some("NaN or an infinity"),
            (Value::Bytes(bytes), Some(element)) => Array::of(bytes).skip(1).find_map(|item| match item {
                ArrayItem::Open => Some("an array of several dimensions"),
                ArrayItem::Close => None,
                ArrayItem::Element(value) => element.excess(value),
            }),
            _ => None,
        }
    }

    /// A required field cannot be null, so Debezium gives it the zero of its type where the source has sent no value.
    fn unknown(&self, out: &mut Vec<u8>) {
        let zero = match &self.kind {
            _ if self.nullable => Value::Null,
            DataType::Int { .. } | DataType::Year => Value::Int(0),
            DataType::Boolean | DataType::Bit { .. } => Value::UInt(0),
            DataType::Float | DataType::Double => Value::Double(0.0),
            DataType::Decimal { .. } | DataType::Money | DataType::Numeric => Value::Decimal("0"),
            DataType::Date | DataType::DateTime { .. } => Value::LocalDateTime(LocalDateTime::from_epoch_micros(0)),
            DataType::Time { .. } | DataType::TimeOfDay { .. } => Value::Micros(0),
            DataType::Timestamp { .. } => Value::ZeroTimestamp,
            DataType::ZonedTime => Value::Text("00:00:00+00"),
            DataType::Interval => Value::Text("PT0S"),
            DataType::Geometry { .. } => Value::Bytes(&ORIGIN),
            DataType::Bytes | DataType::Vector => Value::Bytes(&[]),
            DataType::Array(_) => return put(out, "[]"),
            DataType::Text
            | DataType::Json
            | DataType::Notation(_)
            | DataType::BitString { .. }
            | DataType::Enum { .. }
            | DataType::Set { .. } => Value::Text(""),
        };
        self.write(out, zero);
    }

    #[inline(never)]
    fn convert_text(&self, out: &mut Vec<u8>, text: &str) {
        match (&self.kind, &self.element) {
            (_, Some(element)) => element.placeholder_array(out, text),
            (DataType::BitString { .. }, _) if text.starts_with('_') => json::base64(out, text.as_bytes()),
            (DataType::BitString { .. }, _) => text_values::bits(out, text),
            (DataType::ZonedTime, _) => text_values::zoned_time(out, text),
            _ => match (Interval::parse(text), self.intervals) {
                (Some(interval), Intervals::Numeric) => interval.write_micros(out),
                (Some(interval), Intervals::String) => interval.write_iso(out),
                (None, Intervals::Numeric) => {
                    json::integer(out, if text.starts_with('-') { i64::MIN } else { i64::MAX })
                }
                (None, Intervals::String) => json::string(out, text),
            },
        }
    }

    /// The only text in an array's column is the placeholder, which takes a form that this type of element can hold.
    fn placeholder_array(&self, out: &mut Vec<u8>, placeholder: &str) {
        out.push(b'[');
        match self.kind {
            DataType::Int { .. } | DataType::Float | DataType::Double => {
                for byte in placeholder.bytes() {
                    json::separate(out);
                    json::integer(out, byte);
                }
            }
            DataType::Bytes => self.write(out, Value::Bytes(placeholder.as_bytes())),
            DataType::Notation(Notation::Uuid) => json::string(out, UNAVAILABLE_UUID),
            _ => json::string(out, placeholder),
        }
        out.push(b']');
    }

    #[inline(never)]
    fn array(&self, out: &mut Vec<u8>, array: Array) {
        let mut is_first = true;
        for item in array {
            if !is_first && item != ArrayItem::Close {
                out.push(b',');
            }
            is_first = item == ArrayItem::Open;
            match (item, &self.element) {
                (ArrayItem::Open, _) => out.push(b'['),
                (ArrayItem::Element(value), Some(element)) => element.write(out, value),
                _ => out.push(b']'),
            }
        }
    }

    fn date_time(&self, out: &mut Vec<u8>, micros: i64) {
        match self.unit {
            Unit::Iso => instant(out, micros, fraction_digits(micros)),
            // The infinities are the same in each unit.
            _ if micros == i64::MAX || micros == i64::MIN => json::integer(out, micros),
            Unit::Days | Unit::Micros => json::integer(out, micros),
            Unit::Millis => json::integer(out, micros.div_euclid(1000)),
            Unit::Nanos => json::integer(out, i128::from(micros) * 1000),
        }
    }

    /// Connect's header converter writes decimals as numbers.
    pub fn write_in_header(&self, out: &mut Vec<u8>, value: Value) {
        match value {
            Value::Decimal(digits) if self.decimals == Decimals::Precise => put(out, digits),
            Value::UInt(int) if self.is_precise_bigint => json::integer(out, int),
            _ => self.write(out, value),
        }
    }

    /// An invalid date becomes null, or 1970-01-01 where null is not allowed.
    fn date(&self, out: &mut Vec<u8>, date_time: LocalDateTime) {
        let since_epoch = if self.unit == Unit::Days {
            date_time.epoch_days()
        } else {
            date_time.epoch_micros()
        };
        let since_epoch = match since_epoch {
            Some(since_epoch) => since_epoch,
            None if self.nullable => return put(out, "null"),
            None => 0,
        };
        match self.unit {
            Unit::Iso if self.kind == DataType::Date => {
                let LocalDateTime { year, month, day, .. } = LocalDateTime::from_epoch_micros(since_epoch);
                let _ = write!(out, "\"{year:04}-{month:02}-{day:02}Z\"");
            }
            _ => self.date_time(out, since_epoch),
        }
    }

    fn time(&self, out: &mut Vec<u8>, micros: i64) {
        match self.unit {
            Unit::Days | Unit::Micros => json::integer(out, micros),
            Unit::Millis => json::integer(out, micros / 1000),
            Unit::Nanos => json::integer(out, i128::from(micros) * 1000),
            Unit::Iso => {
                let sign = if micros < 0 { "-" } else { "" };
                let (seconds, fraction) = (micros.unsigned_abs() / 1_000_000, micros.unsigned_abs() % 1_000_000);
                let (hour, minute, second) = (seconds / 3600, seconds / 60 % 60, seconds % 60);
                let _ = write!(out, "\"{sign}{hour:02}:{minute:02}:{second:02}.{fraction:06}");
                let digits = usize::from(fraction_digits(micros));
                out.truncate(out.len() - if digits == 0 { 7 } else { 6 - digits });
                put(out, "Z\"");
            }
        }
    }
}

/// This is a geometry without an SRID that holds the point (0, 0).
const ORIGIN: [u8; 25] = {
    let mut bytes = [0; 25];
    (bytes[4], bytes[5]) = (1, 1);
    bytes
};

fn distant_iso_date(out: &mut Vec<u8>, days: i64) {
    let date = distant_date(days);
    let zone = if date.ends_with("infinity") { "" } else { "Z" };
    json::string(out, &format!("{date}{zone}"));
}

/// Debezium leaves out the zeros at the end of such a number's fraction.
fn variable_scale(out: &mut Vec<u8>, digits: &str) {
    let digits = if digits.contains('.') {
        digits.trim_end_matches('0')
    } else {
        digits
    };
    put(out, "{\"scale\":");
    json::integer(out, digits.split_once('.').map_or(0, |(_, fraction)| fraction.len()));
    put(out, ",\"value\":");
    unscaled(out, digits);
    out.push(b'}');
}

/// This function returns how many digits of the second's fraction are left without its trailing zeros.
fn fraction_digits(micros: i64) -> u8 {
    (0..6)
        .find(|&digits| micros % 10i64.pow(6 - u32::from(digits)) == 0)
        .unwrap_or(6)
}

fn twos_complement(out: &mut Vec<u8>, int: i128) {
    let sign_bits = if int < 0 {
        int.leading_ones()
    } else {
        int.leading_zeros()
    };
    json::base64(out, &int.to_be_bytes()[(sign_bits as usize - 1) / 8..]);
}

/// This function writes the digits as one integer, in the fewest big-endian two's complement bytes.
fn unscaled(out: &mut Vec<u8>, decimal: &str) {
    let mut digits = decimal.bytes().filter(u8::is_ascii_digit).map(|digit| digit - b'0');
    let sign: i8 = if decimal.starts_with('-') { -1 } else { 1 };
    if decimal.len() <= 18 {
        let magnitude = digits.fold(0i64, |sum, digit| sum * 10 + i64::from(digit));
        return twos_complement(out, (magnitude * i64::from(sign)).into());
    }
    match digits
        .clone()
        .try_fold(0i128, |sum, digit| sum.checked_mul(10)?.checked_add(digit.into()))
    {
        Some(magnitude) => twos_complement(out, magnitude * i128::from(sign)),
        None => {
            let magnitude = digits.by_ref().fold(BigInt::ZERO, |sum, digit| sum * 10u8 + digit);
            json::base64(out, &(magnitude * sign).to_signed_bytes_be());
        }
    }
}

fn instant(out: &mut Vec<u8>, micros: i64, precision: u8) {
    if let Some(text) = distant_instant(micros) {
        return json::string(out, &text);
    }
    let LocalDateTime {
        year,
        month,
        day,
        hour,
        minute,
        second,
        micros,
    } = LocalDateTime::from_epoch_micros(micros);
    let mut text = *b"0000-00-00T00:00:00.000000";
    let whole = [(2, year / 100 % 100), (4, year % 100)].map(|(end, pair)| (end, pair as u8));
    let fraction =
        [(22, micros / 10_000), (24, micros / 100 % 100), (26, micros % 100)].map(|(end, pair)| (end, pair as u8));
    for (end, pair) in whole
        .into_iter()
        .chain([(7, month), (10, day), (13, hour), (16, minute), (19, second)])
        .chain(fraction)
    {
        text[end - 2..end].copy_from_slice(&[b'0' + pair / 10, b'0' + pair % 10]);
    }
    out.push(b'"');
    out.extend_from_slice(
        &text[..if precision == 0 {
            19
        } else {
            20 + usize::from(precision.min(6))
        }],
    );
    put(out, "Z\"");
}

fn geometry(out: &mut Vec<u8>, bytes: &[u8], point: bool) {
    // A NOT NULL column added to old rows holds no bytes at all.
    let Some((srid, wkb)) = bytes.split_first_chunk::<4>() else {
        return put(out, "null");
    };
    out.push(b'{');
    if let (true, Some(([x, y], _))) = (point, wkb.get(5..).map(<[u8]>::as_chunks::<8>)) {
        for (name, coordinate) in [("\"x\":", x), ("\"y\":", y)] {
            put(out, name);
            json::float(out, f64::from_le_bytes(*coordinate));
            out.push(b',');
        }
    }
    put(out, "\"wkb\":");
    json::base64(out, wkb);
    put(out, ",\"srid\":");
    match u32::from_le_bytes(*srid) {
        0 => put(out, "null"),
        srid => json::integer(out, srid),
    }
    put(out, if point { "}" } else { ",\"extensions\":null}" });
}

fn vector(out: &mut Vec<u8>, bytes: &[u8]) {
    out.push(b'[');
    for (index, float) in bytes.as_chunks::<4>().0.iter().enumerate() {
        if index > 0 {
            out.push(b',');
        }
        json::float(out, f32::from_le_bytes(*float));
    }
    out.push(b']');
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn decimals_are_twos_complement_in_the_fewest_bytes() {
        let cases = [
            ("0.00", "AA=="),
            ("0.000000128", "AIA="),
            ("-1.28", "gA=="),
            ("-1.29", "/38="),
            ("-0.000000004", "/A=="),
            (
                &format!("-{}.99999", "9".repeat(60)),
                "/wzp2OOAPG91dBC5sca6EIXayfYAAAAAAAAAAQ==",
            ),
        ];
        for (decimal, expected) in cases {
            let mut out = Vec::new();
            unscaled(&mut out, decimal);
            assert_eq!(out, json::quoted(expected), "{decimal}");
        }
    }
}
