//! A few bytes stand for each row on disk.

use bytes::{Buf, BufMut};
use tailrace_connector::{Image, Locator};
use xxhash_rust::xxh3::xxh3_128_with_seed;

/// This function hashes a row's values, in the order of its part's fields.
pub fn row_digest(values: &[u64]) -> u64 {
    values.iter().fold(0x243F_6A88_85A3_08D3, |digest, value| {
        let product = u128::from(digest ^ value) * 0x9E37_79B9_7F4A_7C15;
        (product as u64 ^ (product >> 64) as u64).wrapping_add(digest.rotate_left(23))
    })
}

/// This function returns the hash by which a row is found. A row without a key is found by all of its values, within
/// its own part.
pub fn key_hash(part: usize, image: &Image) -> u128 {
    if !image.key.is_empty() {
        return xxh3_128_with_seed(image.key, image.place.into());
    }
    let seed = (part as u64 + 1) << 32 | u64::from(image.place);
    xxh3_128_with_seed(&row_digest(image.values).to_le_bytes(), seed)
}

/// Entries may keep what it takes to name a difference. `verify` needs that, and a repair does not.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Detail {
    None,
    KeysAndColumns,
}

impl Detail {
    /// This method appends the key's text, and a short hash of each field.
    pub fn write(self, image: &Image, out: &mut Vec<u8>) {
        const LONGEST_KEY: usize = 4096;
        if self == Self::KeysAndColumns {
            let key = &image.key[..image.key.len().min(LONGEST_KEY)];
            out.put_u16(key.len() as u16);
            out.put_slice(key);
            image
                .values
                .iter()
                .for_each(|value| out.put_u32((value ^ value >> 32) as u32));
        }
    }
}

/// This function returns the key's text and the fields' hashes.
pub fn read_detail(mut detail: &[u8]) -> (&[u8], &[[u8; 4]]) {
    let length = detail.try_get_u16().unwrap_or(0);
    let (key, fields) = detail.split_at(length.into());
    (key, fields.as_chunks().0)
}

pub fn put_locator(out: &mut Vec<u8>, locator: Locator) {
    out.put_u32(locator.segment);
    out.put_u64(locator.offset);
    out.put_i64(locator.version);
}

pub fn get_locator(input: &mut &[u8]) -> Locator {
    Locator {
        segment: input.get_u32(),
        offset: input.get_u64(),
        version: input.get_i64(),
    }
}
