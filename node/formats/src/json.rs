//! JSON text, byte for byte as Kafka Connect's converter writes it: a key's bytes choose its partition.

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

/// No early exit, so that it is vectorised.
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

fn escaped(out: &mut Vec<u8>, text: &str) {
    let (bytes, mut at) = (text.as_bytes(), 0);
    // A whole block is copied in one instruction, and cut back to the first byte that needs an escape.
    while let Some(block) = bytes[at..].first_chunk::<BLOCK>() {
        out.extend_from_slice(block);
        let marks = u128::from_le_bytes(std::array::from_fn(|nth| u8::from(needs_escape(block[nth])).wrapping_neg()));
        let plain = marks.trailing_zeros() as usize / 8;
        at += plain;
        if plain < BLOCK {
            out.truncate(out.len() - (BLOCK - plain));
            at += escape_at(out, text, at);
        }
    }
    while let Some(&byte) = bytes.get(at) {
        if needs_escape(byte) {
            at += escape_at(out, text, at);
        } else {
            out.push(byte);
            at += 1;
        }
    }
}

/// Returns the length of the character that starts there.
#[inline]
fn escape_at(out: &mut Vec<u8>, text: &str, at: usize) -> usize {
    if let byte @ (b'"' | b'\\') = text.as_bytes()[at] {
        out.extend_from_slice(&[b'\\', byte]);
        return 1;
    }
    let special = text[at..].chars().next().unwrap_or_default();
    escape(out, special);
    special.len_utf8()
}

fn escape(out: &mut Vec<u8>, special: char) {
    let short = match special {
        '\u{8}' => b'b',
        '\t' => b't',
        '\n' => b'n',
        '\u{c}' => b'f',
        '\r' => b'r',
        _ => {
            for unit in special.encode_utf16(&mut [0; 2]) {
                put(out, "\\u");
                out.extend([12, 8, 4, 0].map(|shift| b"0123456789ABCDEF"[usize::from(*unit >> shift & 15)]));
            }
            return;
        }
    };
    out.extend([b'\\', short]);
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
    out.extend(bytes.iter().flat_map(|byte| [byte >> 4, byte & 15].map(|half| b"0123456789abcdef"[usize::from(half)])));
    out.push(b'"');
}

/// Writes a comma, unless an object or array has just been opened.
pub fn separate(out: &mut Vec<u8>) {
    if !matches!(out.last(), Some(b'{' | b'[')) {
        out.push(b',');
    }
}

/// Starts the next field of an object.
pub fn name(out: &mut Vec<u8>, name: &str) {
    separate(out);
    string(out, name);
    out.push(b':');
}

/// Writes the shortest digits in Java's layout: plain from 0.001 to below 10^7, otherwise `1.0E7`.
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
        let doubles = [0.0, -0.0, 1.0, 0.001, 0.0001, 9999999.0, 1e7, -99999999.9999, 1.5e300, 3e21];
        let texts =
            ["0.0", "-0.0", "1.0", "0.001", "1.0E-4", "9999999.0", "1.0E7", "-9.99999999999E7", "1.5E300", "3.0E21"];
        assert_eq!(doubles.map(java), texts);
        assert_eq!([1.1, f32::MIN, 1.2e-5, 0.001].map(java), ["1.1", "-3.4028235E38", "1.2E-5", "0.001"]);
    }

    #[test]
    fn strings_are_escaped_as_java_does() {
        assert_eq!(quoted("é/\"\\\n\u{1f}\u{7f}😀"), "\"é/\\\"\\\\\\n\\u001F\u{7f}\\uD83D\\uDE00\"".as_bytes());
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
