//! Text in any of the server's character sets becomes UTF-8 here.

use std::collections::HashMap;
use std::sync::Arc;

#[derive(Clone)]
pub enum Charset {
    Binary,
    Utf8,
    Utf16 { little_endian: bool },
    Utf32,
    Mapped(Arc<Mapping>),
}

/// A mapping converts a legacy character set as the server itself does.
pub struct Mapping {
    single: [char; 256],
    /// The key is the bytes as a big-endian number. A first byte is never 0, so lengths cannot clash.
    multiple: HashMap<u32, char>,
    longest: usize,
    keeps_ascii: bool,
}

impl Mapping {
    pub fn new(characters: impl IntoIterator<Item = (Vec<u8>, char)>) -> Self {
        let mut mapping = Self {
            single: ['?'; 256],
            multiple: HashMap::new(),
            longest: 1,
            keeps_ascii: false,
        };
        for (bytes, character) in characters {
            match bytes[..] {
                [byte] => mapping.single[usize::from(byte)] = character,
                _ => drop(mapping.multiple.insert(number(&bytes), character)),
            }
            mapping.longest = mapping.longest.max(bytes.len());
        }
        mapping.keeps_ascii = (0..128u8).all(|byte| mapping.single[usize::from(byte)] == char::from(byte));
        mapping
    }

    fn decode(&self, mut bytes: &[u8], out: &mut String) {
        while let Some(&first) = bytes.first() {
            let lengths = if first < 0x80 {
                0..0
            } else {
                2..self.longest.min(bytes.len()) + 1
            };
            let long = lengths
                .into_iter()
                .find_map(|length| Some((self.multibyte(&bytes[..length])?, length)));
            let (character, length) = long.unwrap_or((self.single[usize::from(first)], 1));
            out.push(character);
            bytes = &bytes[length..];
        }
    }

    fn multibyte(&self, bytes: &[u8]) -> Option<char> {
        self.multiple.get(&number(bytes)).copied().or_else(|| match *bytes {
            // Only gb18030 has four bytes. Beyond the basic plane they simply count, and are too many to ask for.
            [a @ 0x81..=0xFE, b @ b'0'..=b'9', c @ 0x81..=0xFE, d @ b'0'..=b'9'] => {
                let rest = (u32::from(b - b'0') * 126 + u32::from(c - 0x81)) * 10 + u32::from(d - b'0');
                Some(
                    a.checked_sub(0x90)
                        .and_then(|a| char::from_u32(0x10000 + u32::from(a) * 12_600 + rest))
                        .unwrap_or('?'),
                )
            }
            _ => None,
        })
    }
}

fn number(bytes: &[u8]) -> u32 {
    bytes.iter().fold(0, |sum, byte| sum << 8 | u32::from(*byte))
}

impl Charset {
    /// This function returns the character set if it needs no mapping.
    pub fn unicode(name: &str) -> Option<Self> {
        Some(match name {
            "binary" => Self::Binary,
            "utf8" | "utf8mb3" | "utf8mb4" => Self::Utf8,
            "ucs2" | "utf16" => Self::Utf16 { little_endian: false },
            "utf16le" => Self::Utf16 { little_endian: true },
            "utf32" => Self::Utf32,
            _ => return None,
        })
    }

    /// MySQL lets lone surrogates into Unicode columns. UTF-8 cannot hold them, so they become U+FFFD.
    #[inline]
    pub fn decode(&self, bytes: &[u8], out: &mut String) {
        match self {
            Self::Mapped(mapping) if !(mapping.keeps_ascii && bytes.is_ascii()) => mapping.decode(bytes, out),
            Self::Binary | Self::Utf8 | Self::Mapped(_) => match simdutf8::basic::from_utf8(bytes) {
                Ok(text) => out.push_str(text),
                Err(_) => out.push_str(&String::from_utf8_lossy(bytes)),
            },
            Self::Utf16 { little_endian } => {
                let unit = if *little_endian {
                    u16::from_le_bytes
                } else {
                    u16::from_be_bytes
                };
                let characters = char::decode_utf16(bytes.as_chunks().0.iter().copied().map(unit));
                out.extend(characters.map(|character| character.unwrap_or(char::REPLACEMENT_CHARACTER)));
            }
            Self::Utf32 => {
                let characters = bytes
                    .as_chunks()
                    .0
                    .iter()
                    .map(|unit| char::from_u32(u32::from_be_bytes(*unit)));
                out.extend(characters.map(|character| character.unwrap_or(char::REPLACEMENT_CHARACTER)));
            }
        }
    }

    pub fn to_string(&self, bytes: &[u8]) -> String {
        let mut out = String::new();
        self.decode(bytes, &mut out);
        out
    }
}
