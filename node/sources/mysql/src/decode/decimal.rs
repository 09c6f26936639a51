//! DECIMAL: groups of nine digits in four big-endian bytes, with the sign in the first bit.

use super::{Malformed, Parsed, Reader};

const BYTES_FOR_DIGITS: [usize; 10] = [0, 1, 1, 2, 2, 3, 3, 4, 4, 4];

pub fn read(input: &mut Reader, precision: u8, scale: u8, out: &mut String) -> Parsed<()> {
    let whole = usize::from(precision.checked_sub(scale).ok_or(Malformed("a decimal's scale exceeds its precision"))?);
    let scale = usize::from(scale);
    let negative = input.0.first().is_some_and(|first| first & 0x80 == 0);
    let nines = |digits: usize| std::iter::repeat_n(9, digits / 9);
    let groups = [whole % 9].into_iter().chain(nines(whole)).chain(nines(scale)).chain([scale % 9]);
    let mut digits = [0; 256];
    let mut length = 0;
    for count in groups.filter(|count| *count > 0) {
        let bits = BYTES_FOR_DIGITS[count] * 8;
        let sign_bit = if length == 0 { 1 << (bits - 1) } else { 0 };
        let mut group = input.big(bits / 8)? ^ sign_bit ^ if negative { (1 << bits) - 1 } else { 0 };
        for digit in digits[length..length + count].iter_mut().rev() {
            *digit = b'0' + (group % 10) as u8;
            group /= 10;
        }
        if group != 0 {
            return Err(Malformed("a decimal has too many digits"));
        }
        length += count;
    }
    write(negative, &digits[..whole], &digits[whole..length], out);
    Ok(())
}

/// The server's text for a decimal, less what ZEROFILL adds.
pub fn normalize(text: &[u8], out: &mut String) {
    let magnitude = text.strip_prefix(b"-");
    let mut parts = magnitude.unwrap_or(text).splitn(2, |byte| *byte == b'.');
    write(magnitude.is_some(), parts.next().unwrap_or_default(), parts.next().unwrap_or_default(), out);
}

fn write(negative: bool, whole: &[u8], fraction: &[u8], out: &mut String) {
    let whole = &whole[whole.iter().take_while(|digit| **digit == b'0').count()..];
    if negative && whole.iter().chain(fraction).any(|digit| *digit != b'0') {
        out.push('-');
    }
    out.extend(if whole.is_empty() { b"0" } else { whole }.iter().copied().map(char::from));
    if !fraction.is_empty() {
        out.push('.');
        out.extend(fraction.iter().copied().map(char::from));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_examples_of_the_format_read_back() {
        let positive = [0x81, 0x0D, 0xFB, 0x38, 0xD2, 0x04, 0xD2];
        for (bytes, expected) in [(positive, "1234567890.1234"), (positive.map(|byte| !byte), "-1234567890.1234")] {
            let mut out = String::new();
            read(&mut Reader(&bytes), 14, 4, &mut out).unwrap();
            assert_eq!(out, expected);
            assert!((0..7).all(|cut| read(&mut Reader(&bytes[..cut]), 14, 4, &mut out).is_err()));
        }
    }
}
