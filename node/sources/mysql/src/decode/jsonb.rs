//! JSON columns as text. The binlog has them in a binary form and a query as the server prints them; both become the
//! server's text without its spaces.

use std::fmt::Write;

use super::{Malformed, Parsed, Reader, decimal, temporal};

const DAMAGED: Malformed = Malformed("a JSON value is damaged");
/// The server allows 100.
const DEEPEST: u32 = 150;

const LITERAL: u8 = 4;
const INT16: u8 = 5;
const UINT16: u8 = 6;
const INT32: u8 = 7;
const UINT32: u8 = 8;

pub fn write(binary: &[u8], out: &mut String) -> Parsed<()> {
    // What a NOT NULL column holds in rows that are older than it.
    let Some((kind, body)) = binary.split_first() else {
        out.push_str("null");
        return Ok(());
    };
    // Offsets may point anywhere, so damage could otherwise repeat a part without end.
    let limit = out.len() + 12 * binary.len() + 512;
    Printer { out, limit }.value(*kind, body, 0)
}

/// The server's text, less the spaces between values and the line breaks that it puts in base64.
pub fn compact(text: &str, out: &mut String) {
    let (mut in_string, mut escaped, mut kept_from) = (false, false, 0);
    for (at, byte) in text.bytes().enumerate() {
        if byte == b'\n' || byte == b' ' && !in_string {
            out.push_str(&text[kept_from..at]);
            kept_from = at + 1;
        }
        in_string ^= byte == b'"' && !escaped;
        escaped = byte == b'\\' && !escaped;
    }
    out.push_str(&text[kept_from..]);
}

pub fn write_string(mut text: &str, out: &mut String) {
    out.push('"');
    while let Some(at) = text.bytes().position(|byte| byte < b' ' || byte == b'"' || byte == b'\\') {
        out.push_str(&text[..at]);
        match text.as_bytes()[at] {
            b'"' => out.push_str("\\\""),
            b'\\' => out.push_str("\\\\"),
            8 => out.push_str("\\b"),
            b'\t' => out.push_str("\\t"),
            b'\n' => out.push_str("\\n"),
            12 => out.push_str("\\f"),
            b'\r' => out.push_str("\\r"),
            control => drop(write!(out, "\\u{control:04x}")),
        }
        text = &text[at + 1..];
    }
    out.push_str(text);
    out.push('"');
}

struct Printer<'a> {
    out: &'a mut String,
    limit: usize,
}

impl Printer<'_> {
    fn value(&mut self, kind: u8, body: &[u8], depth: u32) -> Parsed<()> {
        if depth > DEEPEST || self.out.len() > self.limit {
            return Err(DAMAGED);
        }
        let mut input = Reader(body);
        let mut digits = itoa::Buffer::new();
        let text = match kind {
            0..=3 => return self.container(kind < 2, if kind % 2 == 0 { 2 } else { 4 }, body, depth),
            LITERAL => ["null", "true", "false"].get(usize::from(input.byte()?)).ok_or(DAMAGED)?,
            INT16 => digits.format(i16::from_le_bytes(input.array()?)),
            UINT16 => digits.format(input.little(2)?),
            INT32 => digits.format(i32::from_le_bytes(input.array()?)),
            UINT32 => digits.format(input.little(4)?),
            9 => digits.format(i64::from_le_bytes(input.array()?)),
            10 => digits.format(input.little(8)?),
            11 => return self.double(f64::from_le_bytes(input.array()?)),
            12 => return sized(&mut input).map(|text| self.string(text)),
            15 => return self.opaque(input.byte()?, sized(&mut input)?),
            _ => return Err(DAMAGED),
        };
        self.out.push_str(text);
        Ok(())
    }

    /// `width` is that of its counts and offsets.
    fn container(&mut self, is_object: bool, width: usize, body: &[u8], depth: u32) -> Parsed<()> {
        let mut entries = Reader(body);
        let count = entries.little(width)? as usize;
        entries.take(width)?;
        let mut keys = Reader(entries.take(if is_object { count * (width + 2) } else { 0 })?);
        let at = |offset: u64| body.get(offset as usize..).ok_or(DAMAGED);
        self.out.push(if is_object { '{' } else { '[' });
        for index in 0..count {
            if index > 0 {
                self.out.push(',');
            }
            if is_object {
                self.string(Reader(at(keys.little(width)?)?).take(keys.little(2)? as usize)?);
                self.out.push(':');
            }
            let (kind, entry) = (entries.byte()?, entries.take(width)?);
            let inline = matches!(kind, LITERAL | INT16 | UINT16) || width == 4 && matches!(kind, INT32 | UINT32);
            self.value(kind, if inline { entry } else { at(Reader(entry).little(width)?)? }, depth + 1)?;
        }
        self.out.push(if is_object { '}' } else { ']' });
        Ok(())
    }

    fn string(&mut self, bytes: &[u8]) {
        write_string(&str::from_utf8(bytes).map_or_else(|_| String::from_utf8_lossy(bytes), Into::into), self.out);
    }

    /// The server uses an exponent only beyond fifteen places, and marks a whole number with `.0`.
    fn double(&mut self, value: f64) -> Parsed<()> {
        let start = self.out.len();
        let _ = write!(self.out, "{value:e}");
        let (mantissa, exponent) = self.out[start..].split_once('e').ok_or(DAMAGED)?;
        let digits = mantissa.bytes().filter(u8::is_ascii_digit).count() as i32;
        let point = exponent.parse::<i32>().map_err(|_| DAMAGED)? + 1;
        if point > -15 && (point <= 15 || digits > point) {
            self.out.truncate(start);
            let _ = write!(self.out, "{value}{}", if digits > point && value != 0.0 { "" } else { ".0" });
        }
        Ok(())
    }

    /// A value of a SQL type that JSON lacks.
    fn opaque(&mut self, column_type: u8, bytes: &[u8]) -> Parsed<()> {
        let mut input = Reader(bytes);
        let _ = match column_type {
            246 => {
                let [precision, scale] = input.array()?;
                return decimal::read(&mut input, precision, scale, self.out);
            }
            253 => {
                self.string(bytes);
                Ok(())
            }
            10 | 14 => {
                write!(self.out, "\"{:.10}\"", temporal::unpack_civil(i64::from_le_bytes(input.array()?)).to_string())
            }
            7 | 12 => write!(self.out, "\"{}\"", temporal::unpack_civil(i64::from_le_bytes(input.array()?))),
            11 => {
                let micros = temporal::unpack_time(i64::from_le_bytes(input.array()?));
                let (sign, seconds, micros) =
                    (if micros < 0 { "-" } else { "" }, micros.abs() / 1_000_000, micros.abs() % 1_000_000);
                write!(
                    self.out,
                    "\"{sign}{:02}:{:02}:{:02}.{micros:06}\"",
                    seconds / 3600,
                    seconds / 60 % 60,
                    seconds % 60
                )
            }
            _ => write!(self.out, "\"base64:type{column_type}:{}\"", base64_simd::STANDARD.encode_to_string(bytes)),
        };
        Ok(())
    }
}

/// Bytes after a length of seven bits a byte.
fn sized<'a>(input: &mut Reader<'a>) -> Parsed<&'a [u8]> {
    let mut length = 0;
    for shift in (0..35).step_by(7) {
        let byte = input.byte()?;
        length |= usize::from(byte & 0x7F) << shift;
        if byte < 0x80 {
            return input.take(length);
        }
    }
    Err(DAMAGED)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_that_contains_itself_is_refused() {
        let endless = [2, 2, 0, 10, 0, 2, 0, 0, 2, 0, 0];
        assert_eq!(write(&endless, &mut String::new()), Err(DAMAGED));
    }

    #[test]
    fn spaces_inside_strings_are_kept() {
        let mut out = String::new();
        compact(r#"{"a b": ["\\", "\" x"], "c": 1}"#, &mut out);
        assert_eq!(out, r#"{"a b":["\\","\" x"],"c":1}"#);
    }
}
