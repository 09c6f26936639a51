//! A comparison must know which keys the log has changed since it began.

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::Mutex;
use tailrace_change::{Batch, BeforeImage, Change, Error, ErrorKind, Op, Result, TableSchema};
use tailrace_connector::{SinkReader, SinkView};
use tailrace_spill::SpillMap;

use crate::digest::key_hash;

const MOST_IN_MEMORY: usize = 16_384;
/// A key that a partial change has touched is recorded a second time, with this bit set in its part's number.
const PARTIAL: u32 = 1 << 31;

pub struct TouchedKeys {
    reader: Arc<dyn SinkReader>,
    keys: Mutex<Keys>,
}

#[derive(Default)]
struct Keys {
    folder: PathBuf,
    recent: HashSet<(u32, u128)>,
    earlier: Option<SpillMap>,
    has_partial: bool,
    /// In these parts a difference was passed over, though the log may not have sent its row whole.
    doubted_parts: HashSet<u32>,
}

fn disk_key((part, hash): (u32, u128)) -> Vec<u8> {
    [&part.to_be_bytes()[..], &hash.to_be_bytes()].concat()
}

fn has_whole_images(change: &Change) -> bool {
    let had_row = matches!(change.op, Op::Update | Op::Delete);
    !change.is_partial && (!had_row || change.before == BeforeImage::Full)
}

impl TouchedKeys {
    pub fn new(reader: Arc<dyn SinkReader>, folder: PathBuf) -> Self {
        Self {
            reader,
            keys: Mutex::new(Keys {
                folder,
                ..Keys::default()
            }),
        }
    }

    /// This method records the keys of one table's changes, before and after. Returns false if they lack a column of
    /// `known`, which is the part's table. They may have more, as when the source may not read some.
    pub async fn record(
        &self,
        view: &dyn SinkView,
        part: usize,
        known: &Arc<TableSchema>,
        batch: &Batch,
        changes: &[Change],
    ) -> Result<bool> {
        // Every change shows its source's key, old and new. Any other key needs whole images.
        if !changes.iter().all(has_whole_images) && !self.reader.deletes_by_source_key(known) {
            return Err(Error::new(
                ErrorKind::Unsupported,
                "the sink finds its rows by columns that the source leaves out of some changes",
                "Have the source log whole rows of the table, before and after each change.",
            ));
        }
        if changes
            .first()
            .is_none_or(|change| batch.table(change).has_columns_of(known))
        {
            self.add(view, part, batch, changes).await?;
            return Ok(true);
        }
        if known.columns.is_empty() {
            return Ok(false);
        }
        let Some(narrow) = batch.narrowed_to(known, changes) else {
            return Ok(false);
        };
        self.add(view, part, &narrow, &narrow.changes).await?;
        Ok(true)
    }

    async fn add(&self, view: &dyn SinkView, part: usize, batch: &Batch, changes: &[Change]) -> Result<()> {
        let mut hashes = Vec::with_capacity(changes.len());
        view.project(part, batch, changes, &mut |index, image| {
            hashes.push((key_hash(part, &image), changes[index].is_partial));
        })
        .await?;
        self.keys.lock().add(part as u32, hashes)
    }

    pub fn contains(&self, part: usize, hash: u128) -> Result<bool> {
        self.keys.lock().contains((part as u32, hash))
    }

    /// This method says whether a repair must pass over a difference in this key, since the log has touched it.
    pub(crate) fn excuses(&self, part: usize, hash: u128) -> Result<bool> {
        self.keys.lock().excuses(part as u32, hash)
    }

    /// This method says whether a difference was excused by a partial change, which cannot have cured it for certain.
    pub(crate) fn may_hide_difference(&self, part: usize) -> bool {
        self.keys.lock().doubted_parts.contains(&(part as u32))
    }
}

impl Keys {
    /// Each hash comes with a flag that says whether its change was partial.
    fn add(&mut self, part: u32, hashes: impl IntoIterator<Item = (u128, bool)>) -> Result<()> {
        for (hash, is_partial) in hashes {
            self.recent.insert((part, hash));
            if is_partial {
                self.recent.insert((part | PARTIAL, hash));
                self.has_partial = true;
            }
        }
        if self.recent.len() > MOST_IN_MEMORY {
            self.spill()?;
        }
        Ok(())
    }

    fn spill(&mut self) -> Result<()> {
        let earlier = match &mut self.earlier {
            Some(earlier) => earlier,
            none => none.insert(SpillMap::new(&self.folder)?),
        };
        let mut sorted: Vec<_> = self.recent.iter().copied().collect();
        sorted.sort_unstable();
        earlier.write(sorted.into_iter().map(|key| (disk_key(key), Some(Vec::new()))))?;
        self.recent.clear();
        Ok(())
    }

    fn contains(&self, key: (u32, u128)) -> Result<bool> {
        if self.recent.contains(&key) {
            return Ok(true);
        }
        let Some(earlier) = &self.earlier else { return Ok(false) };
        Ok(earlier.get(&disk_key(key))?.is_some())
    }

    fn excuses(&mut self, part: u32, hash: u128) -> Result<bool> {
        if self.has_partial && self.contains((part | PARTIAL, hash))? {
            self.doubted_parts.insert(part);
        }
        self.contains((part, hash))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_difference_that_a_partial_change_excuses_leaves_its_part_in_doubt_even_after_a_spill() {
        let mut keys = Keys {
            folder: std::env::temp_dir(),
            ..Keys::default()
        };
        keys.add(3, [(1, false), (2, true)]).unwrap();
        keys.spill().unwrap();
        assert!(keys.excuses(3, 1).unwrap() && !keys.excuses(3, 7).unwrap() && !keys.excuses(4, 2).unwrap());
        assert!(keys.doubted_parts.is_empty());
        assert!(keys.excuses(3, 2).unwrap());
        assert_eq!(keys.doubted_parts, [3].into());
    }
}
