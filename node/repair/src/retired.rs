//! This module finds the rows of a retired shard that a purge may delete.
//!
//! They are the keys whose last record is that shard's, unless the source of a present shard has the key too.

use std::ops::Range;
use std::path::Path;

use bytes::{Buf, BufMut};
use tailrace_change::Result;
use tailrace_connector::Locator;
use tailrace_spill::SpillMap;
use tailrace_spill::sorter::{Sorted, Sorter};

use crate::digest::{get_locator, put_locator};
use crate::{Difference, SinkIndex, SourceRows};

const BATCH_ROWS: usize = 5000;
const BATCH_BYTES: usize = 4 << 20;

/// The sink has so many rows of one of the retired shard's parts.
#[derive(Debug, Default, Clone, Copy)]
pub struct RetiredCounts {
    pub deletable: u64,
    /// A present shard has these keys too.
    pub shared: u64,
    /// These of the deletable rows have no key. Only an index with keys can tell.
    pub keyless: u64,
}

pub struct RetiredRows {
    /// The rows are in the order of their parts, and then of their locators.
    sorted: Sorted,
    /// The first retired part comes first.
    pub counts: Vec<RetiredCounts>,
}

impl RetiredRows {
    /// The parts before `retired` are those of present shards, and `present` has whichever of their rows were read.
    pub fn find(present: SourceRows, index: &SinkIndex, retired: Range<usize>, folder: &Path) -> Result<Self> {
        let mut claimed = SpillMap::new(folder)?;
        let mut rows = Sorter::new(folder);
        let mut counts = vec![RetiredCounts::default(); retired.len()];
        present.compare(index, 0..retired.end, &mut |part, found| {
            let hash = found.hash.to_be_bytes();
            let counts = match (part.checked_sub(retired.start), found.difference) {
                // Under any other key of a present shard's source, the last record is that shard's own.
                (None, Difference::Missing | Difference::Overwritten) => {
                    return claimed.write([(hash.to_vec(), Some(Vec::new()))]);
                }
                (Some(number), Difference::Extra) => &mut counts[number],
                _ => return Ok(()),
            };
            if claimed.get(&hash)?.is_some() {
                counts.shared += found.rows;
                return Ok(());
            }
            counts.deletable += found.rows;
            if found.key().is_empty() {
                counts.keyless += found.rows;
            }
            let (locator, bytes) = found.stored;
            let mut key = (part as u32).to_be_bytes().to_vec();
            put_locator(&mut key, locator);
            let key_length = key.len();
            for copy in 0..found.rows {
                key.truncate(key_length);
                key.put_u64(copy);
                rows.insert(&key, &bytes.to_be_bytes())?;
            }
            Ok(())
        })?;
        let sorted = tokio::task::block_in_place(|| rows.finish())?;
        Ok(Self { sorted, counts })
    }

    /// This method returns the next rows, which are all of one part.
    pub fn next_batch(&mut self) -> Result<Option<(usize, Vec<Locator>)>> {
        let (mut batch_part, mut locators, mut bytes) = (None, Vec::new(), 0);
        while let Some((mut key, mut value)) = self.sorted.current() {
            let part = key.get_u32() as usize;
            if *batch_part.get_or_insert(part) != part || locators.len() >= BATCH_ROWS || bytes >= BATCH_BYTES {
                break;
            }
            locators.push(get_locator(&mut key));
            bytes += value.get_u32() as usize;
            self.sorted.advance()?;
        }
        Ok(batch_part.map(|part| (part, locators)))
    }
}
