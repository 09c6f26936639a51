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

/// The server's text, less the spaces between values. Older servers leave the line breaks in base64 unescaped.
pub fn compact(text: &str, out: &mut String) {
    let (mut in_string, mut escaped, mut kept_from) = (false, false, 0);
    for (at, byte) in text.bytes().enumerate() {
        if byte == b'\n' || byte == b' ' && !in_string {
            out.push_str(&text[kept_from..at]);
            out.push_str(if byte == b'\n' { "\\n" } else { "" });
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
            0..=3 => return self.container(kind < 2, if kind.is_multiple_of(2) { 2 } else { 4 }, body, depth),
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
        const ZEROS: &str = "000000000000000";
        if !value.is_finite() {
            return Err(DAMAGED);
        }
        let mut buffer = [0; 32];
        let (digits, point) = shortest_digits(value.abs(), &mut buffer).ok_or(DAMAGED)?;
        let (count, places) = (digits.len() as i32, point.unsigned_abs() as usize);
        self.out.push_str(if value.is_sign_negative() { "-" } else { "" });
        let _ = match point {
            _ if digits.is_empty() => write!(self.out, "0.0"),
            -14..=0 => write!(self.out, "0.{}{digits}", &ZEROS[..places]),
            1.. if count > point => write!(self.out, "{}.{}", &digits[..places], &digits[places..]),
            1..=15 => write!(self.out, "{digits}{}.0", &ZEROS[digits.len()..places]),
            _ => write!(self.out, "{}{}{}e{}", &digits[..1], if count > 1 { "." } else { "" }, &digits[1..], point - 1),
        };
        Ok(())
    }

    /// The server breaks its base64 into lines.
    fn base64(&mut self, column_type: u8, bytes: &[u8]) -> std::fmt::Result {
        const BYTES_A_LINE: usize = 57;
        write!(self.out, "\"base64:type{column_type}:")?;
        for (index, line) in bytes.chunks(BYTES_A_LINE).enumerate() {
            self.out.push_str(if index > 0 { "\\n" } else { "" });
            base64_simd::STANDARD.encode_append(line, self.out);
        }
        self.out.write_char('"')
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
            _ => self.base64(column_type, bytes),
        };
        Ok(())
    }
}

/// The fewest digits that identify a number, and how many of them stand before the point. Between two that are as near
/// the server takes the even one, as zmij does and the standard library does not.
fn shortest_digits(magnitude: f64, buffer: &mut [u8; 32]) -> Option<(&str, i32)> {
    let mut printer = zmij::Buffer::new();
    let text = printer.format_finite(magnitude);
    let (mantissa, exponent) = text.split_once('e').unwrap_or((text, "0"));
    let point = mantissa.find('.').unwrap_or(mantissa.len()) as i32 + exponent.parse::<i32>().ok()?;
    let length =
        buffer.iter_mut().zip(mantissa.bytes().filter(u8::is_ascii_digit)).map(|(to, digit)| *to = digit).count();
    let digits = str::from_utf8(&buffer[..length]).ok()?.trim_start_matches('0');
    Some((digits.trim_end_matches('0'), point - (length - digits.len()) as i32))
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
    fn a_double_halfway_between_two_texts_takes_the_even_one() {
        let mut out = String::new();
        write(&[&[11], &(-7636398840799197.0f64 / 4.0).to_le_bytes()[..]].concat(), &mut out).unwrap();
        assert_eq!(out, "-1909099710199799.2");
    }

    #[test]
    fn spaces_inside_strings_are_kept() {
        let mut out = String::new();
        compact(r#"{"a b": ["\\", "\" x"], "c": 1}"#, &mut out);
        assert_eq!(out, r#"{"a b":["\\","\" x"],"c":1}"#);
    }
}
