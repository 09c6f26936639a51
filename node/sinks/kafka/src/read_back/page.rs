//! A page carries parsed records from the thread that reads a topic.

use tailrace_change::Result;
use tailrace_connector::format::{DecodedRow, RecordSource};
use tailrace_connector::{Effect, Image, Locator, Owner, StoredRow};

const FULL_BYTES: usize = 256 << 10;

#[derive(Default)]
pub struct Page {
    entries: Vec<Entry>,
    keys: Vec<u8>,
    values: Vec<u64>,
}

struct Entry {
    author: RecordSource,
    effect: Effect,
    key_end: usize,
    values_end: usize,
    locator: Locator,
    bytes: u32,
}

impl Page {
    #[inline]
    pub fn add(&mut self, row: &DecodedRow, locator: Locator, bytes: u32) {
        self.keys.extend_from_slice(row.key);
        self.values.extend_from_slice(row.values);
        let author = row.author.clone();
        let effect = row.effect;
        let key_end = self.keys.len();
        let values_end = self.values.len();
        self.entries.push(Entry {
            author,
            effect,
            key_end,
            values_end,
            locator,
            bytes,
        });
    }

    #[inline]
    pub fn is_full(&self) -> bool {
        size_of_val(&*self.entries) + self.keys.len() + size_of_val(&*self.values) >= FULL_BYTES
    }

    /// This method leaves an empty page with room for as much.
    pub fn take(&mut self) -> Self {
        let empty = Self {
            entries: Vec::with_capacity(self.entries.len()),
            keys: Vec::with_capacity(self.keys.len()),
            values: Vec::with_capacity(self.values.len()),
        };
        std::mem::replace(self, empty)
    }

    pub fn visit(&self, place: u32, visit: &mut (dyn FnMut(StoredRow) -> Result<()> + Send)) -> Result<()> {
        let mut key_start = 0;
        let mut values_start = 0;
        for entry in &self.entries {
            let owner = match &entry.author {
                RecordSource::Part(index) => Owner::Part(*index),
                RecordSource::Other(other) => Owner::Other {
                    shard: &other.0,
                    table: &other.1,
                },
                RecordSource::Unknown => Owner::Unknown,
            };
            let key = &self.keys[key_start..entry.key_end];
            let values = &self.values[values_start..entry.values_end];
            let image = Image { place, key, values };
            visit(StoredRow {
                owner,
                effect: entry.effect,
                image,
                locator: entry.locator,
                bytes: entry.bytes,
            })?;
            key_start = entry.key_end;
            values_start = entry.values_end;
        }
        Ok(())
    }
}
