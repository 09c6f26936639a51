//! A Bloom filter holds the tables and their key columns. It is small enough for every position, and lets a task that
//! starts behind its log rule out that a dropped table existed, or that a dropped column was part of a key.

use base64_simd::STANDARD;
use serde::{Deserialize, Serialize};
use tailrace_change::TableName;
use xxhash_rust::xxh3::xxh3_128;

use super::structure::TableStructure;

const BYTES_PER_TABLE: usize = 6;
const MIN_BYTES: usize = 24;
const MAX_BYTES: usize = 510;
/// With more tables than this, a filter of the largest size would rule out little.
const MAX_TABLES: usize = 500;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct SchemaBloom(Vec<u8>);

enum BloomKey<'a> {
    Exists,
    KeyColumn(&'a str),
    /// The table has no primary key, or its key is not known.
    Irregular,
}

impl SchemaBloom {
    pub fn with_room_for(tables: usize) -> Option<Self> {
        (tables <= MAX_TABLES).then(|| Self(vec![0; (tables * BYTES_PER_TABLE).clamp(MIN_BYTES, MAX_BYTES)]))
    }

    pub fn add(&mut self, table: &TableName, structure: Option<&TableStructure>) {
        self.insert(table, BloomKey::Exists);
        match structure.and_then(|structure| structure.uniques.iter().find(|unique| unique.is_primary())) {
            Some(key) => key
                .columns
                .iter()
                .for_each(|column| self.insert(table, BloomKey::KeyColumn(column))),
            None => self.insert(table, BloomKey::Irregular),
        }
    }

    pub fn may_exist(&self, table: &TableName) -> bool {
        self.may_hold(table, BloomKey::Exists)
    }

    pub fn may_lack_primary(&self, table: &TableName) -> bool {
        !self.may_exist(table) || self.may_hold(table, BloomKey::Irregular)
    }

    /// `column` is in lower case.
    pub fn may_be_key(&self, table: &TableName, column: &str) -> bool {
        self.may_lack_primary(table) || self.may_hold(table, BloomKey::KeyColumn(column))
    }

    fn insert(&mut self, table: &TableName, bloom_key: BloomKey) {
        for bit in self.bits(table, bloom_key) {
            self.0[bit / 8] |= 1 << (bit % 8);
        }
    }

    fn may_hold(&self, table: &TableName, bloom_key: BloomKey) -> bool {
        self.bits(table, bloom_key)
            .iter()
            .all(|bit| self.0[bit / 8] & 1 << (bit % 8) != 0)
    }

    /// Positions are stored with these bits, so the way to choose them must not change.
    fn bits(&self, table: &TableName, bloom_key: BloomKey) -> [usize; 6] {
        let (tag, column) = match bloom_key {
            BloomKey::Exists => ("t", ""),
            BloomKey::KeyColumn(column) => ("k", column),
            BloomKey::Irregular => ("i", ""),
        };
        let hash = xxh3_128([tag, &table.database, &table.table, column].join("\0").as_bytes());
        std::array::from_fn(|nth| (hash >> (20 * nth) & 0xF_FFFF) as usize % (self.0.len() * 8))
    }
}

impl TryFrom<String> for SchemaBloom {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        STANDARD
            .decode_to_vec(text)
            .ok()
            .filter(|bytes| !bytes.is_empty())
            .map(Self)
            .ok_or("its outline is damaged")
    }
}

impl From<SchemaBloom> for String {
    fn from(bloom: SchemaBloom) -> Self {
        STANDARD.encode_to_string(bloom.0)
    }
}
