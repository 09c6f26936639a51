//! JSON columns are passed on as text. The binlog has them in a binary form and a query as the server prints them; both
//! become the server's text without its spaces.

use std::cell::RefCell;
use std::io::Write;

use super::{Charset, Malformed, Parsed, Reader, decimal, temporal};

const DAMAGED: Malformed = Malformed("a JSON value is damaged");
/// The server allows 100.
const MAX_DEPTH: u32 = 150;
const KEPT_SCRATCH: usize = 256 << 10;

const SMALL_OBJECT: u8 = 0;
const LARGE_OBJECT: u8 = 1;
const SMALL_ARRAY: u8 = 2;
const LARGE_ARRAY: u8 = 3;
const LITERAL: u8 = 4;
const INT16: u8 = 5;
const UINT16: u8 = 6;
const INT32: u8 = 7;
const UINT32: u8 = 8;
const INT64: u8 = 9;
const UINT64: u8 = 10;
const DOUBLE: u8 = 11;
const STRING: u8 = 12;
const OPAQUE: u8 = 15;

pub fn write(binary: &[u8], out: &mut String) -> Parsed<()> {
    // A NOT NULL column holds no bytes in rows that are older than it.
    let Some((kind, body)) = binary.split_first() else {
        out.push_str("null");
        return Ok(());
    };
    // Offsets may point anywhere, so damage could otherwise repeat a part without end.
    let limit = 12 * binary.len() + 512;
    // The value is printed as bytes, since checking the whole as UTF-8 costs far less than checking each string.
    thread_local!(static SCRATCH: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) });
    SCRATCH.with_borrow_mut(|scratch| {
        let printed = Printer { out: scratch, limit }.value(*kind, body, 0);
        Charset::Utf8.decode(scratch, out);
        scratch.clear();
        scratch.shrink_to(KEPT_SCRATCH);
        printed
    })
}

/// This function writes the server's text, less the spaces between values. Older servers leave the line breaks in
/// base64 unescaped.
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

struct Printer<'a> {
    out: &'a mut Vec<u8>,
    limit: usize,
}

impl Printer<'_> {
    #[inline(always)]
    fn value(&mut self, kind: u8, body: &[u8], depth: u32) -> Parsed<()> {
        if depth > MAX_DEPTH || self.out.len() > self.limit {
            return Err(DAMAGED);
        }
        let mut input = Reader(body);
        let mut digits = itoa::Buffer::new();
        let text = match kind {
            SMALL_OBJECT | SMALL_ARRAY => return self.container::<2>(kind == SMALL_OBJECT, body, depth),
            LARGE_OBJECT | LARGE_ARRAY => return self.container::<4>(kind == LARGE_OBJECT, body, depth),
            LITERAL => ["null", "true", "false"]
                .get(usize::from(input.byte()?))
                .ok_or(DAMAGED)?,
            INT16 => digits.format(i16::from_le_bytes(input.array()?)),
            UINT16 => digits.format(input.little(2)?),
            INT32 => digits.format(i32::from_le_bytes(input.array()?)),
            UINT32 => digits.format(input.little(4)?),
            INT64 => digits.format(i64::from_le_bytes(input.array()?)),
            UINT64 => digits.format(input.little(8)?),
            DOUBLE => return self.double(f64::from_le_bytes(input.array()?)),
            STRING => return length(&mut input).and_then(|length| self.first_as_string(input, length)),
            OPAQUE => return self.opaque(input.byte()?, length(&mut input).and_then(|length| input.take(length))?),
            _ => return Err(DAMAGED),
        };
        self.out.extend_from_slice(text.as_bytes());
        Ok(())
    }

    /// `WIDTH` is that of its counts and offsets.
    fn container<const WIDTH: usize>(&mut self, is_object: bool, body: &[u8], depth: u32) -> Parsed<()> {
        let mut entries = Reader(body);
        let count = entries.little(WIDTH)? as usize;
        entries.take(WIDTH)?;
        let mut keys = Reader(entries.take(if is_object { count * (WIDTH + 2) } else { 0 })?);
        let at = |offset: u64| body.get(offset as usize..).ok_or(DAMAGED);
        self.out.push(if is_object { b'{' } else { b'[' });
        for index in 0..count {
            if index > 0 {
                self.out.push(b',');
            }
            if is_object {
                self.first_as_string(Reader(at(keys.little(WIDTH)?)?), keys.little(2)? as usize)?;
                self.out.push(b':');
            }
            let (kind, entry) = (entries.byte()?, entries.take(WIDTH)?);
            let inline = matches!(kind, LITERAL | INT16 | UINT16) || WIDTH == 4 && matches!(kind, INT32 | UINT32);
            self.value(
                kind,
                if inline {
                    entry
                } else {
                    at(Reader(entry).little(WIDTH)?)?
                },
                depth + 1,
            )?;
        }
        self.out.push(if is_object { b'}' } else { b']' });
        Ok(())
    }

    /// Most keys and many strings are short, and are checked and copied as one block with whatever follows them.
    #[inline(always)]
    fn first_as_string(&mut self, mut input: Reader, length: usize) -> Parsed<()> {
        let marks = |block: &[u8; 16]| {
            let mut flags = [0; 16];
            flags
                .iter_mut()
                .zip(block)
                .for_each(|(flag, byte)| *flag = needs_escape(*byte).into());
            u128::from_le_bytes(flags)
        };
        match input.0.first_chunk() {
            Some(block) if marks(block).trailing_zeros() as usize / 8 >= length => {
                let end = self.out.len() + 1 + length;
                self.out.push(b'"');
                self.out.extend_from_slice(block);
                self.out.truncate(end);
                self.out.push(b'"');
            }
            _ => self.string(input.take(length)?),
        }
        Ok(())
    }

    fn string(&mut self, bytes: &[u8]) {
        let is_plain = |bytes: &[u8]| !bytes.iter().fold(false, |found, &byte| found | needs_escape(byte));
        let is_all_plain = match bytes.last_chunk::<16>() {
            Some(last) => bytes.as_chunks::<16>().0.iter().all(|block| is_plain(block)) && is_plain(last),
            None => is_plain(bytes),
        };
        if !is_all_plain {
            // serde_json escapes as the server does, and writing to a vector cannot fail.
            let _ = serde_json::to_writer(&mut *self.out, &String::from_utf8_lossy(bytes));
        } else {
            self.out.push(b'"');
            self.out.extend_from_slice(bytes);
            self.out.push(b'"');
        }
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
        if value.is_sign_negative() {
            self.out.push(b'-');
        }
        let _ = match point {
            _ if digits.is_empty() => write!(self.out, "0.0"),
            -14..=0 => write!(self.out, "0.{}{digits}", &ZEROS[..places]),
            1.. if count > point => write!(self.out, "{}.{}", &digits[..places], &digits[places..]),
            1..=15 => write!(self.out, "{digits}{}.0", &ZEROS[digits.len()..places]),
            _ => write!(
                self.out,
                "{}{}{}e{}",
                &digits[..1],
                if count > 1 { "." } else { "" },
                &digits[1..],
                point - 1
            ),
        };
        Ok(())
    }

    /// The server breaks its base64 into lines.
    fn base64(&mut self, column_type: u8, bytes: &[u8]) -> std::io::Result<()> {
        const BYTES_A_LINE: usize = 57;
        write!(self.out, "\"base64:type{column_type}:")?;
        for (index, line) in bytes.chunks(BYTES_A_LINE).enumerate() {
            self.out.extend_from_slice(if index > 0 { b"\\n" } else { b"" });
            base64_simd::STANDARD.encode_append(line, self.out);
        }
        self.out.write_all(b"\"")
    }

    /// This method prints a value of a SQL type that JSON lacks.
    fn opaque(&mut self, column_type: u8, bytes: &[u8]) -> Parsed<()> {
        let mut input = Reader(bytes);
        let _ = match column_type {
            246 => {
                let [precision, scale] = input.array()?;
                return decimal::read(&mut input, precision, scale, |text| {
                    self.out.extend_from_slice(text.as_bytes())
                });
            }
            253 => {
                self.string(bytes);
                Ok(())
            }
            10 | 14 => {
                write!(
                    self.out,
                    "\"{:.10}\"",
                    temporal::unpack_date_time(i64::from_le_bytes(input.array()?)).to_string()
                )
            }
            7 | 12 => write!(
                self.out,
                "\"{}\"",
                temporal::unpack_date_time(i64::from_le_bytes(input.array()?))
            ),
            11 => {
                let micros = temporal::unpack_time(i64::from_le_bytes(input.array()?));
                let sign = if micros < 0 { "-" } else { "" };
                let (seconds, micros) = (micros.abs() / 1_000_000, micros.abs() % 1_000_000);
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

/// This function returns the fewest digits that identify a number, and how many of them stand before the point. Between
/// two that are as near the server takes the even one, as zmij does and the standard library does not.
fn shortest_digits(magnitude: f64, buffer: &mut [u8; 32]) -> Option<(&str, i32)> {
    let mut printer = zmij::Buffer::new();
    let text = printer.format_finite(magnitude);
    let (mantissa, exponent) = text.split_once('e').unwrap_or((text, "0"));
    let point = mantissa.find('.').unwrap_or(mantissa.len()) as i32 + exponent.parse::<i32>().ok()?;
    let length = buffer
        .iter_mut()
        .zip(mantissa.bytes().filter(u8::is_ascii_digit))
        .map(|(to, digit)| *to = digit)
        .count();
    let digits = str::from_utf8(&buffer[..length]).ok()?.trim_start_matches('0');
    Some((digits.trim_end_matches('0'), point - (length - digits.len()) as i32))
}

#[inline]
fn needs_escape(byte: u8) -> bool {
    (byte < b' ') | (byte == b'"') | (byte == b'\\')
}

/// This function reads a length that has seven bits in each byte.
#[inline]
fn length(input: &mut Reader) -> Parsed<usize> {
    let mut length = 0;
    for shift in (0..35).step_by(7) {
        let byte = input.byte()?;
        length |= usize::from(byte & 0x7F) << shift;
        if byte < 0x80 {
            return Ok(length);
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
    fn a_string_ends_at_its_length_whatever_follows_it() {
        for (length, quote_at) in (0..40).flat_map(|length| (0..40).map(move |at| (length, at))) {
            let (mut stored, mut out) = ([b'a'; 40], String::new());
            stored[quote_at] = b'"';
            write(&[&[12, length as u8], &stored[..]].concat(), &mut out).unwrap();
            assert_eq!(
                serde_json::from_str::<String>(&out).unwrap().as_bytes(),
                &stored[..length]
            );
        }
    }

    #[test]
    fn a_double_halfway_between_two_texts_takes_the_even_one() {
        let mut out = String::new();
        write(
            &[&[11], &(-7636398840799197.0f64 / 4.0).to_le_bytes()[..]].concat(),
            &mut out,
        )
        .unwrap();
        assert_eq!(out, "-1909099710199799.2");
    }

    #[test]
    fn spaces_inside_strings_are_kept() {
        let mut out = String::new();
        compact(r#"{"a b": ["\\", "\" x"], "c": 1}"#, &mut out);
        assert_eq!(out, r#"{"a b":["\\","\" x"],"c":1}"#);
    }
}
