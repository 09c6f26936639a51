//! Column values in Debezium's default modes.

use std::io::Write;

use num_bigint::BigInt;
use tailrace_change::{Civil, Kind, Value};

use crate::json::{self, put};

/// What a column's values need beyond themselves to be written.
pub struct Style {
    pub kind: Kind,
    pub nullable: bool,
}

impl Style {
    #[inline]
    pub fn write(&self, out: &mut Vec<u8>, value: Value) {
        match (value, &self.kind) {
            (Value::Null, _) => put(out, "null"),
            (Value::Int(int), _) => json::integer(out, int),
            (Value::Text(text), _) => json::string(out, text),
            (Value::UInt(bit), Kind::Bit { bits: 1 }) => put(out, if bit == 0 { "false" } else { "true" }),
            (Value::UInt(int), Kind::Bit { bits }) => {
                json::base64(out, &int.to_le_bytes()[..bits.div_ceil(8).min(8).into()])
            }
            (Value::UInt(int), _) => json::integer(out, int),
            (Value::Float(float), _) => json::float(out, float),
            (Value::Double(float), _) => json::float(out, float),
            (Value::Decimal(digits), _) => unscaled(out, digits),
            (Value::Bytes(bytes), Kind::Geometry { point }) => geometry(out, bytes, *point),
            (Value::Bytes(bytes), Kind::Vector) => vector(out, bytes),
            (Value::Bytes(bytes), _) => json::base64(out, bytes),
            (Value::Civil(civil), Kind::Date) => self.date(out, civil.epoch_days()),
            (Value::Civil(civil), Kind::DateTime { precision: 0..=3 }) => {
                self.date(out, civil.epoch_micros().map(|micros| micros.div_euclid(1000)));
            }
            (Value::Civil(civil), _) => self.date(out, civil.epoch_micros()),
            (Value::Micros(0), Kind::Timestamp { .. }) if self.nullable => put(out, "null"),
            (Value::Micros(0), Kind::Timestamp { .. }) => instant(out, 0, 0),
            (Value::Micros(micros), Kind::Timestamp { precision }) => instant(out, micros, *precision),
            (Value::Micros(micros), _) => json::integer(out, micros),
        }
    }

    /// Connect's header converter writes decimals as numbers.
    pub fn write_in_header(&self, out: &mut Vec<u8>, value: Value) {
        match value {
            Value::Decimal(digits) => put(out, digits),
            _ => self.write(out, value),
        }
    }

    /// What is no real date becomes null, or 1970-01-01 where null is not allowed.
    fn date(&self, out: &mut Vec<u8>, since_epoch: Option<i64>) {
        match since_epoch {
            None if self.nullable => put(out, "null"),
            _ => json::integer(out, since_epoch.unwrap_or(0)),
        }
    }
}

/// The digits as one integer, in the fewest big-endian two's complement bytes.
fn unscaled(out: &mut Vec<u8>, decimal: &str) {
    let mut digits = decimal.bytes().filter(u8::is_ascii_digit).map(|digit| digit - b'0');
    let sign: i8 = if decimal.starts_with('-') { -1 } else { 1 };
    match digits.clone().try_fold(0i128, |sum, digit| sum.checked_mul(10)?.checked_add(digit.into())) {
        Some(magnitude) => {
            let int = magnitude * i128::from(sign);
            let sign_bits = if int < 0 { int.leading_ones() } else { int.leading_zeros() };
            json::base64(out, &int.to_be_bytes()[(sign_bits as usize - 1) / 8..]);
        }
        None => {
            let magnitude = digits.by_ref().fold(BigInt::ZERO, |sum, digit| sum * 10u8 + digit);
            json::base64(out, &(magnitude * sign).to_signed_bytes_be());
        }
    }
}

fn instant(out: &mut Vec<u8>, micros: i64, precision: u8) {
    let start = out.len();
    // Writing to a vector cannot fail.
    let _ = write!(out, "\"{}", Civil::from_epoch_micros(micros));
    out[start + 11] = b'T';
    out.truncate(start + if precision == 0 { 20 } else { 21 + usize::from(precision) });
    put(out, "Z\"");
}

fn geometry(out: &mut Vec<u8>, bytes: &[u8], point: bool) {
    // A NOT NULL column added to old rows holds no bytes at all.
    let Some((srid, wkb)) = bytes.split_first_chunk::<4>() else { return put(out, "null") };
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
            (&format!("-{}.99999", "9".repeat(60)), "/wzp2OOAPG91dBC5sca6EIXayfYAAAAAAAAAAQ=="),
        ];
        for (decimal, expected) in cases {
            let mut out = Vec::new();
            unscaled(&mut out, decimal);
            assert_eq!(out, json::quoted(expected), "{decimal}");
        }
    }
}
