//! This module computes the salted digest of a text.

use sha2::{Digest, Sha224, Sha256, Sha384, Sha512};
use tailrace_change::Result;

use crate::HashRule;
use crate::config::{Algorithm, HashInput};

/// The longest digest has this many digits.
pub const MAX_DIGITS: usize = 128;

pub struct Hasher {
    algorithm: Algorithm,
    input: HashInput,
    salt: String,
    length: usize,
}

impl Hasher {
    pub(crate) fn new(rule: &HashRule) -> Result<Self> {
        let salt = rule.salt.reveal("format.hash.salt")?;
        let length = rule.length.map_or(MAX_DIGITS, usize::from);
        Ok(Self {
            algorithm: rule.algorithm,
            input: rule.input,
            salt,
            length,
        })
    }

    /// A key needs the whole digest to tell rows apart.
    pub(crate) fn whole(self) -> Self {
        Self {
            length: MAX_DIGITS,
            ..self
        }
    }

    /// This method returns the digest in hexadecimal digits, which it writes into `digits`.
    pub fn hash<'a>(&self, text: &str, digits: &'a mut [u8; MAX_DIGITS]) -> &'a str {
        let written = match self.algorithm {
            Algorithm::Sha224 => self.write_digest::<Sha224>(text, digits),
            Algorithm::Sha256 => self.write_digest::<Sha256>(text, digits),
            Algorithm::Sha384 => self.write_digest::<Sha384>(text, digits),
            Algorithm::Sha512 => self.write_digest::<Sha512>(text, digits),
        };
        str::from_utf8(&digits[..written.min(self.length)]).unwrap_or_default()
    }

    fn write_digest<D: Digest>(&self, text: &str, digits: &mut [u8]) -> usize {
        const DIGITS: &[u8; 16] = b"0123456789abcdef";
        let mut digest = D::new_with_prefix(&self.salt);
        match self.input {
            HashInput::Utf8 => digest.update(text),
            HashInput::Java => serialise_as_java(text, |bytes| digest.update(bytes)),
        }
        let digest = digest.finalize();
        for (index, byte) in digest.iter().enumerate() {
            digits[2 * index] = DIGITS[usize::from(byte >> 4)];
            digits[2 * index + 1] = DIGITS[usize::from(byte & 0xF)];
        }
        2 * digest.len()
    }
}

/// This function writes an object stream that holds one string, by the Java Object Serialization Specification.
fn serialise_as_java(text: &str, mut write: impl FnMut(&[u8])) {
    const STREAM_HEADER: [u8; 4] = [0xAC, 0xED, 0, 5];
    const SHORT_STRING: u8 = 0x74;
    const LONG_STRING: u8 = 0x7C;
    let size: usize = text.encode_utf16().map(|unit| modified_utf8(unit).1).sum();
    write(&STREAM_HEADER);
    if let Ok(size) = u16::try_from(size) {
        write(&[SHORT_STRING]);
        write(&size.to_be_bytes());
    } else {
        write(&[LONG_STRING]);
        write(&(size as u64).to_be_bytes());
    }
    for (bytes, used) in text.encode_utf16().map(modified_utf8) {
        write(&bytes[..used]);
    }
}

fn modified_utf8(unit: u16) -> ([u8; 3], usize) {
    let continuation = |shift: u16| 0x80 | (unit >> shift & 0x3F) as u8;
    match unit {
        1..0x80 => ([unit as u8, 0, 0], 1),
        0 | 0x80..0x800 => ([0xC0 | (unit >> 6) as u8, continuation(0), 0], 2),
        _ => ([0xE0 | (unit >> 12) as u8, continuation(6), continuation(0)], 3),
    }
}
