//! A DECIMAL is stored as groups of nine digits in four big-endian bytes, with the sign in the first bit.

use super::{Malformed, Parsed, Reader};

const BYTES_FOR_DIGITS: [usize; 10] = [0, 1, 1, 2, 2, 3, 3, 4, 4, 4];
const TOO_LONG: Malformed = Malformed("a decimal has too many digits");
/// This leaves room for a sign, a zero before the point, the point, and the most digits that the server allows.
const LONGEST: usize = 96;

/// This function reads a decimal, and gives its text to `take`.
pub fn read(input: &mut Reader, precision: u8, scale: u8, take: impl FnOnce(&str)) -> Parsed<()> {
    let whole = usize::from(
        precision
            .checked_sub(scale)
            .ok_or(Malformed("a decimal's scale exceeds its precision"))?,
    );
    let scale = usize::from(scale);
    if whole + scale + 3 > LONGEST {
        return Err(TOO_LONG);
    }
    let is_negative = input.0.first().is_some_and(|first| first & 0x80 == 0);
    let mut groups = Groups {
        input,
        is_negative,
        sign: 0x80,
        is_zero: true,
    };
    let mut text = [b'0'; LONGEST];
    let (point, end) = (2 + whole, if scale == 0 { 2 + whole } else { 3 + whole + scale });
    text[point] = b'.';
    text[2..point]
        .rchunks_mut(9)
        .rev()
        .try_for_each(|digits| groups.next(digits))?;
    text[point + 1..][..scale]
        .chunks_mut(9)
        .try_for_each(|digits| groups.next(digits))?;
    let mut start = text[..point - 1].iter().take_while(|digit| **digit == b'0').count();
    if is_negative && !groups.is_zero {
        start -= 1;
        text[start] = b'-';
    }
    str::from_utf8(&text[start..end]).map(take).map_err(|_| TOO_LONG)
}

struct Groups<'a, 'b> {
    input: &'a mut Reader<'b>,
    is_negative: bool,
    /// This bit is flipped in the next group's first byte.
    sign: u64,
    is_zero: bool,
}

impl Groups<'_, '_> {
    #[inline]
    fn next(&mut self, digits: &mut [u8]) -> Parsed<()> {
        let bits = BYTES_FOR_DIGITS[digits.len()] * 8;
        let flipped = std::mem::take(&mut self.sign) << (bits - 8) ^ if self.is_negative { (1 << bits) - 1 } else { 0 };
        let mut group = (self.input.big(bits / 8)? ^ flipped) as u32;
        self.is_zero &= group == 0;
        for digit in digits.iter_mut().rev() {
            *digit = b'0' + (group % 10) as u8;
            group /= 10;
        }
        if group == 0 { Ok(()) } else { Err(TOO_LONG) }
    }
}

/// This function writes the server's text for a decimal, less what ZEROFILL adds.
pub fn normalize(text: &[u8], out: &mut String) {
    let magnitude = text.strip_prefix(b"-").unwrap_or(text);
    if magnitude.len() < text.len() && magnitude.iter().any(|digit| matches!(digit, b'1'..=b'9')) {
        out.push('-');
    }
    let digits = &magnitude[magnitude.iter().take_while(|digit| **digit == b'0').count()..];
    if matches!(digits.first(), None | Some(b'.')) {
        out.push('0');
    }
    out.extend(digits.iter().copied().map(char::from));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_examples_of_the_format_read_back() {
        let positive = [0x81, 0x0D, 0xFB, 0x38, 0xD2, 0x04, 0xD2];
        for (bytes, expected) in [
            (positive, "1234567890.1234"),
            (positive.map(|byte| !byte), "-1234567890.1234"),
        ] {
            assert_eq!(text(&bytes, 14, 4).unwrap(), expected);
            assert!((0..7).all(|cut| text(&bytes[..cut], 14, 4).is_err()));
        }
    }

    #[test]
    fn there_is_one_digit_before_the_point_and_no_negative_zero() {
        let cases: [(&[u8], _, _, _); 5] = [
            (&[0x80 | 5], 2, 2, "0.05"),
            (&[!(0x80 | 5)], 2, 2, "-0.05"),
            (&[0x7F, 0xFF], 3, 1, "0.0"),
            (&[0x80, 0], 4, 0, "0"),
            (&[!(0x80 | 99)], 2, 0, "-99"),
        ];
        for (bytes, precision, scale, expected) in cases {
            assert_eq!(text(bytes, precision, scale).unwrap(), expected);
            let mut normalized = String::new();
            normalize(
                expected
                    .replacen(['0', '9'], if expected == "-99" { "009" } else { "000" }, 1)
                    .as_bytes(),
                &mut normalized,
            );
            assert_eq!(normalized, expected);
        }
    }

    fn text(bytes: &[u8], precision: u8, scale: u8) -> Parsed<String> {
        let mut out = String::new();
        read(&mut Reader(bytes), precision, scale, |text| out += text).map(|()| out)
    }
}
