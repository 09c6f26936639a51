//! The keys that the log has changed since a comparison began.

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::Mutex;
use tailrace_change::{Batch, Change, Result, TableSchema};
use tailrace_connector::SinkView;
use tailrace_spill::SpillMap;

use crate::digest::key_hash;

const MOST_IN_MEMORY: usize = 16_384;

pub struct Touched {
    folder: PathBuf,
    keys: Mutex<Keys>,
}

#[derive(Default)]
struct Keys {
    recent: HashSet<(u32, u128)>,
    earlier: Option<SpillMap>,
}

fn disk_key((part, hash): (u32, u128)) -> Vec<u8> {
    [&part.to_be_bytes()[..], &hash.to_be_bytes()].concat()
}

impl Touched {
    pub fn new(folder: PathBuf) -> Self {
        Self { folder, keys: Mutex::default() }
    }

    /// Notes the keys of one table's changes, before and after. Returns false if they lack a column of `known`, which is
    /// the part's table. They may have more, as when the source may not read some.
    pub async fn note(
        &self,
        view: &dyn SinkView,
        part: usize,
        known: &Arc<TableSchema>,
        batch: &Batch,
        changes: &[Change],
    ) -> Result<bool> {
        if changes.first().is_none_or(|change| batch.table(change).has_columns_of(known)) {
            return self.add(view, part, batch, changes).await.map(|()| true);
        }
        match batch.narrowed_to(known, changes).filter(|_| !known.columns.is_empty()) {
            Some(narrow) => self.add(view, part, &narrow, &narrow.changes).await.map(|()| true),
            None => Ok(false),
        }
    }

    async fn add(&self, view: &dyn SinkView, part: usize, batch: &Batch, changes: &[Change]) -> Result<()> {
        let mut hashes = Vec::with_capacity(changes.len());
        view.project(part, batch, changes, &mut |_, image| hashes.push(key_hash(part, &image))).await?;
        let Keys { recent, earlier } = &mut *self.keys.lock();
        recent.extend(hashes.into_iter().map(|hash| (part as u32, hash)));
        if recent.len() > MOST_IN_MEMORY {
            let earlier = match earlier {
                Some(earlier) => earlier,
                None => earlier.insert(SpillMap::new(&self.folder)?),
            };
            let mut sorted: Vec<_> = recent.iter().copied().collect();
            sorted.sort_unstable();
            earlier.write(sorted.into_iter().map(|key| (disk_key(key), Some(Vec::new()))))?;
            recent.clear();
        }
        Ok(())
    }

    pub fn contains(&self, part: usize, hash: u128) -> Result<bool> {
        let (keys, key) = (self.keys.lock(), (part as u32, hash));
        match &keys.earlier {
            _ if keys.recent.contains(&key) => Ok(true),
            Some(earlier) => earlier.get(&disk_key(key)).map(|found| found.is_some()),
            None => Ok(false),
        }
    }
}
