//! This crate writes JSON byte for byte as Kafka Connect's converter does, since a key's bytes choose its partition.

mod scanner;
mod stored;

pub use scanner::Scanner;
pub use stored::{origin_of, table_of};

#[inline]
pub fn put(out: &mut Vec<u8>, text: &str) {
    out.extend_from_slice(text.as_bytes());
}

#[inline]
pub fn integer(out: &mut Vec<u8>, value: impl itoa::Integer) {
    put(out, itoa::Buffer::new().format(value));
}

pub fn quoted(text: &str) -> Vec<u8> {
    let mut out = Vec::new();
    string(&mut out, text);
    out
}

#[inline]
fn needs_escape(byte: u8) -> bool {
    // Characters beyond the basic plane, whose first byte is 0xF0 or more, are written as surrogate pairs.
    (byte.wrapping_add(0x10) < 0x30) | (byte == b'"') | (byte == b'\\')
}

const BLOCK: usize = 16;

/// The loop has no early exit, so that the compiler vectorises it.
#[inline]
fn is_plain(bytes: &[u8]) -> bool {
    !bytes.iter().fold(false, |found, &byte| found | needs_escape(byte))
}

#[inline]
pub fn string(out: &mut Vec<u8>, text: &str) {
    let bytes = text.as_bytes();
    let is_all_plain = match bytes.last_chunk::<BLOCK>() {
        Some(last) => bytes.as_chunks::<BLOCK>().0.iter().all(|block| is_plain(block)) && is_plain(last),
        None => is_plain(bytes),
    };
    out.push(b'"');
    if is_all_plain {
        out.extend_from_slice(bytes)
    } else {
        escaped(out, text)
    }
    out.push(b'"');
}

/// The search for escapes looks at this many bytes at once.
const STRIDE: usize = 64;

/// This function returns a bit for each byte that needs an escape.
#[inline]
fn marks(stride: &[u8]) -> u64 {
    let mut flags = [0; STRIDE];
    flags
        .iter_mut()
        .zip(stride)
        .for_each(|(flag, byte)| *flag = needs_escape(*byte).into());
    // The product gathers eight bytes' lowest bits in its highest byte.
    let gather = |flags: &[u8; 8]| u64::from_le_bytes(*flags).wrapping_mul(0x0102_0408_1020_4080) >> 56;
    flags
        .as_chunks()
        .0
        .iter()
        .rev()
        .fold(0, |marks, flags| marks << 8 | gather(flags))
}

fn escaped(out: &mut Vec<u8>, text: &str) {
    // Each plain run is copied as a whole stride, which takes a few instructions, and its excess is then overwritten.
    let mut piece = [0; (LONGEST_ESCAPE + 2) * STRIDE];
    let bytes = text.as_bytes();
    let mut at = 0;
    let mut padded = [b' '; 3 * STRIDE];
    while at < bytes.len() {
        let (rest, end) = (&bytes[at..], (bytes.len() - at).min(STRIDE));
        let window = rest.first_chunk::<{ 2 * STRIDE }>().map_or_else(
            || {
                padded[..rest.len()].copy_from_slice(rest);
                padded[rest.len()..][..STRIDE].fill(b' ');
                &padded[..2 * STRIDE]
            },
            |window| &window[..],
        );
        let (mut marks, mut read, mut written) = (marks(&window[..STRIDE]), 0, 0);
        while marks != 0 {
            let mark = marks.trailing_zeros() as usize;
            marks &= marks - 1;
            piece[written..][..STRIDE].copy_from_slice(&window[read..][..STRIDE]);
            (written, read) = (written + mark - read, mark);
            if matches!(window[mark], b'"' | b'\\') {
                piece[written] = b'\\';
                written += 1;
            } else {
                let special = text[at + mark..].chars().next().unwrap_or_default();
                written += escape(special, &mut piece[written..]);
                read += special.len_utf8();
            }
        }
        if read < end {
            piece[written..][..STRIDE].copy_from_slice(&window[read..][..STRIDE]);
            (written, read) = (written + end - read, end);
        }
        out.extend_from_slice(&piece[..written]);
        at += read;
    }
}

/// One byte of text takes at most this many when it is escaped, as in `\u001F`.
const LONGEST_ESCAPE: usize = 6;

/// This function returns how many bytes it wrote.
fn escape(special: char, out: &mut [u8]) -> usize {
    let short = match special {
        '\u{8}' => b'b',
        '\t' => b't',
        '\n' => b'n',
        '\u{c}' => b'f',
        '\r' => b'r',
        _ => {
            let mut units = [0; 2];
            let units = special.encode_utf16(&mut units);
            for (unit, out) in units.iter().zip(out.as_chunks_mut().0) {
                let digit = |shift: u16| b"0123456789ABCDEF"[usize::from(*unit >> shift & 15)];
                *out = [b'\\', b'u', digit(12), digit(8), digit(4), digit(0)];
            }
            return units.len() * LONGEST_ESCAPE;
        }
    };
    out[..2].copy_from_slice(&[b'\\', short]);
    2
}

pub fn base64(out: &mut Vec<u8>, bytes: &[u8]) {
    out.push(b'"');
    base64_simd::STANDARD.encode_append(bytes, out);
    out.push(b'"');
}

pub fn base64_url_safe(out: &mut Vec<u8>, bytes: &[u8]) {
    out.push(b'"');
    base64_simd::URL_SAFE.encode_append(bytes, out);
    out.push(b'"');
}

pub fn hex(out: &mut Vec<u8>, bytes: &[u8]) {
    out.push(b'"');
    out.extend(
        bytes
            .iter()
            .flat_map(|byte| [byte >> 4, byte & 15].map(|half| b"0123456789abcdef"[usize::from(half)])),
    );
    out.push(b'"');
}

/// This function writes a comma, unless an object or array has just been opened.
pub fn separate(out: &mut Vec<u8>) {
    if !matches!(out.last(), Some(b'{' | b'[')) {
        out.push(b',');
    }
}

/// This function starts the next field of an object.
pub fn name(out: &mut Vec<u8>, name: &str) {
    separate(out);
    string(out, name);
    out.push(b':');
}

/// This function writes the shortest digits in Java's layout: plain from 0.001 to below 10^7, otherwise `1.0E7`.
pub fn float(out: &mut Vec<u8>, value: impl zmij::Float + Into<f64>) {
    let mut buffer = zmij::Buffer::new();
    let text = match buffer.format(value) {
        text if (1e-3..1e7).contains(&value.into().abs()) || value.into() == 0.0 => return put(out, text),
        "NaN" => return put(out, "\"NaN\""),
        "inf" => return put(out, "\"Infinity\""),
        "-inf" => return put(out, "\"-Infinity\""),
        text => text,
    };
    let magnitude = text.trim_start_matches('-');
    let (mantissa, exponent) = magnitude.split_once('e').unwrap_or((magnitude, "0"));
    let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
    let all_digits = || whole.bytes().chain(fraction.bytes());
    let leading_zeros = all_digits().take_while(|&digit| digit == b'0').count();
    let power = exponent.parse::<i32>().unwrap_or(0) + whole.len() as i32 - leading_zeros as i32 - 1;
    put(out, &text[..text.len() - magnitude.len()]);
    let first = out.len();
    out.extend(all_digits().skip(leading_zeros));
    out.insert(first + 1, b'.');
    while out.pop_if(|digit| *digit == b'0').is_some() {}
    put(out, if out.ends_with(b".") { "0E" } else { "E" });
    integer(out, power);
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn java(value: impl zmij::Float + Into<f64>) -> String {
        let mut out = Vec::new();
        float(&mut out, value);
        String::from_utf8(out).unwrap()
    }

    #[test]
    fn floats_are_laid_out_as_java_does() {
        let doubles = [
            0.0,
            -0.0,
            1.0,
            0.001,
            0.0001,
            9999999.0,
            1e7,
            -99999999.9999,
            1.5e300,
            3e21,
        ];
        let texts = [
            "0.0",
            "-0.0",
            "1.0",
            "0.001",
            "1.0E-4",
            "9999999.0",
            "1.0E7",
            "-9.99999999999E7",
            "1.5E300",
            "3.0E21",
        ];
        assert_eq!(doubles.map(java), texts);
        assert_eq!(
            [1.1, f32::MIN, 1.2e-5, 0.001].map(java),
            ["1.1", "-3.4028235E38", "1.2E-5", "0.001"]
        );
    }

    #[test]
    fn strings_are_escaped_as_java_does() {
        assert_eq!(
            quoted("é/\"\\\n\u{1f}\u{7f}😀"),
            "\"é/\\\"\\\\\\n\\u001F\u{7f}\\uD83D\\uDE00\"".as_bytes()
        );
    }

    #[test]
    fn the_longest_escapes_fit_wherever_a_stride_ends() {
        for count in 0..3 * STRIDE {
            for (last, its_escape) in [("😀", "\\uD83D\\uDE00"), ("\"", "\\\""), ("é", "é")] {
                let expected = format!("\"{}{its_escape}a\"", "\\u0001".repeat(count));
                assert_eq!(
                    quoted(&format!("{}{last}a", "\u{1}".repeat(count))),
                    expected.as_bytes()
                );
            }
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn another_reader_gets_the_same_string(text in r#"(?s)([a-zé]{0,40}(.|["\\\n😀])){0,8}[a-z]{0,20}"#) {
            prop_assert_eq!(serde_json::from_slice::<String>(&quoted(&text)).unwrap(), text);
        }

        #[test]
        fn another_reader_gets_the_same_float(value in prop::num::f64::NORMAL | prop::num::f64::SUBNORMAL) {
            prop_assert_eq!(serde_json::from_str::<f64>(&java(value)).unwrap(), value);
        }
    }
}
