//! This module chooses a record's partition.

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum KeyHash {
    /// Java's client uses this one.
    #[default]
    Murmur2,
    /// librdkafka calls this one `consistent`.
    Crc32,
    /// Sarama uses this one.
    Fnv1a,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Partitioner {
    pub hash: KeyHash,
    /// A record without a key counts as having an empty one. Otherwise it may go anywhere.
    pub hashes_missing_keys: bool,
}

impl Partitioner {
    /// This method returns `None` for a record that may go to any partition.
    #[inline]
    pub fn partition(&self, key: Option<&[u8]>, partitions: usize) -> Option<usize> {
        if partitions == 1 {
            return Some(0);
        }
        let key = key.or(self.hashes_missing_keys.then_some(&[]))?;
        let hash = match self.hash {
            KeyHash::Murmur2 => murmur2(key) & 0x7fff_ffff,
            KeyHash::Crc32 => crc32fast::hash(key),
            KeyHash::Fnv1a => fnv1a(key).cast_signed().unsigned_abs(),
        };
        Some(hash as usize % partitions)
    }
}

fn murmur2(key: &[u8]) -> u32 {
    const SEED: u32 = 0x9747_b28c;
    const FACTOR: u32 = 0x5bd1_e995;
    let mut hash = SEED ^ key.len() as u32;
    let (words, tail) = key.as_chunks();
    for word in words {
        let word = u32::from_le_bytes(*word).wrapping_mul(FACTOR);
        hash = hash.wrapping_mul(FACTOR) ^ (word ^ (word >> 24)).wrapping_mul(FACTOR);
    }
    if !tail.is_empty() {
        let word = tail.iter().rev().fold(0, |word, byte| word << 8 | u32::from(*byte));
        hash = (hash ^ word).wrapping_mul(FACTOR);
    }
    hash = (hash ^ (hash >> 13)).wrapping_mul(FACTOR);
    hash ^ (hash >> 15)
}

fn fnv1a(key: &[u8]) -> u32 {
    let step = |hash: u32, byte: &u8| (hash ^ u32::from(*byte)).wrapping_mul(0x0100_0193);
    key.iter().fold(0x811c_9dc5, step)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn murmur2_gives_the_values_of_javas_client() {
        let known: [(&[u8], i32); 4] = [
            (b"21", -973_932_308),
            (b"foobar", -790_332_482),
            (b"a-little-bit-long-string", -985_981_536),
            (b"abc", 479_470_107),
        ];
        for (key, hash) in known {
            assert_eq!(murmur2(key).cast_signed(), hash);
        }
    }
}
