//! Only MariaDB has compressed events and columns, and types that its binlog shows as plain bytes.

use std::fmt::Write;
use std::io::Read;
use std::net::{Ipv4Addr, Ipv6Addr};

use flate2::bufread::{DeflateDecoder, ZlibDecoder};

use super::{Malformed, Parsed, Reader};

const DAMAGED: Malformed = Malformed("compressed data is damaged");
/// No packet, and so no value, is larger.
const LARGEST: u64 = 1 << 30;

/// The input is a header byte, the inflated length and zlib data, or else a zero byte and the data as it is.
pub fn inflate(compressed: &[u8]) -> Parsed<Vec<u8>> {
    const NO_ZLIB_WRAPPER: u8 = 8;
    let (header, mut input) = match compressed {
        [] => return Ok(Vec::new()),
        [0, plain @ ..] => return Ok(plain.to_vec()),
        [header, rest @ ..] => (header, Reader(rest)),
    };
    let length = input.big(usize::from(header & 7))?;
    let mut out = Vec::new();
    let read = match header & NO_ZLIB_WRAPPER {
        0 => ZlibDecoder::new(input.0)
            .take(length.min(LARGEST) + 1)
            .read_to_end(&mut out),
        _ => DeflateDecoder::new(input.0)
            .take(length.min(LARGEST) + 1)
            .read_to_end(&mut out),
    };
    if read.is_ok_and(|read| read as u64 == length) {
        Ok(out)
    } else {
        Err(DAMAGED)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Address {
    Uuid,
    Inet4,
    Inet6,
}

impl Address {
    pub fn named(data_type: &str) -> Option<Self> {
        [("uuid", Self::Uuid), ("inet4", Self::Inet4), ("inet6", Self::Inet6)]
            .into_iter()
            .find(|(name, _)| *name == data_type)
            .map(|(_, kind)| kind)
    }

    pub fn width(self) -> usize {
        if self == Self::Inet4 { 4 } else { 16 }
    }

    /// This method writes it as the server prints it. The binlog leaves out trailing zero bytes.
    pub fn write(self, trimmed: &[u8], out: &mut String) {
        let mut bytes = [0; 16];
        bytes.iter_mut().zip(trimmed).for_each(|(byte, stored)| *byte = *stored);
        let _ = match self {
            Self::Uuid => write!(out, "{}", uuid::Uuid::from_bytes(bytes)),
            Self::Inet4 => write!(out, "{}", Ipv4Addr::new(bytes[0], bytes[1], bytes[2], bytes[3])),
            Self::Inet6 => write!(out, "{}", inet6(Ipv6Addr::from(bytes))),
        };
    }
}

/// Unlike RFC 5952, the server shortens even a single zero group, and prints `::a.b.c.d`.
fn inet6(address: Ipv6Addr) -> String {
    let groups = address.segments();
    let zeros_from = |start: usize| groups[start..].iter().take_while(|group| **group == 0).count();
    let (start, length) = (0..8)
        .rev()
        .map(|start| (start, zeros_from(start)))
        .max_by_key(|(_, length)| *length)
        .unwrap_or_default();
    let join = |groups: &[u16]| {
        groups
            .iter()
            .map(|group| format!("{group:x}"))
            .collect::<Vec<_>>()
            .join(":")
    };
    match (start, length, address.to_ipv4()) {
        (_, 0, _) => join(&groups),
        (0, 6, Some(embedded)) => format!("::{embedded}"),
        (0, 5, Some(embedded)) => format!("::ffff:{embedded}"),
        _ => format!("{}::{}", join(&groups[..start]), join(&groups[start + length..])),
    }
}
