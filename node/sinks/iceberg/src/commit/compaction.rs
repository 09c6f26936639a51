//! Rewrites small files, and those with many dead rows, while commits go on.
//!
//! Rows keep their order, so a row that dies meanwhile is found in the new file by counting, and deleted there in the
//! same commit. Only a file that someone else has removed voids its part of the work.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Instant;

use arrow_array::BooleanArray;
use futures_util::TryStreamExt;
use iceberg::spec::{DataContentType, DataFile};
use roaring::RoaringBitmap;
use tailrace_change::Result;
use tokio::sync::Semaphore;

use super::deletes::Dead;
use super::listing::{Listing, LiveFile};
use super::snapshot::Edit;
use super::tiers;
use crate::catalog::Loaded;
use crate::error::cannot;
use crate::files::{Encoding, Spool, describe};
use crate::file_names::Names;
use crate::lake::Lake;

/// A file is rewritten once more than one row in this many is dead.
const DEAD_SHARE: u64 = 4;
/// One job writes about this many full files.
const MOST_FILES: u64 = 4;

/// All of a node's tables share these permits, since each job holds row groups in memory.
static RUNNING: Semaphore = Semaphore::const_new(2);

/// These files of one partition become one. Each comes with its dead rows as the job began.
pub struct Merge(Vec<(Arc<LiveFile>, RoaringBitmap)>);

pub struct Compacted {
    pub started: Instant,
    merges: Vec<(Merge, DataFile)>,
}

impl Merge {
    pub fn bytes(&self) -> u64 {
        self.0.iter().map(|(file, _)| file.bytes).sum()
    }
}

pub fn choose(listing: &Listing, dead: &Dead, full: u64) -> Vec<Merge> {
    // Rewritten rows would escape the equality deletes.
    if listing.files(DataContentType::EqualityDeletes).next().is_some() {
        return Vec::new();
    }
    let mut by_part = HashMap::<_, Vec<_>>::new();
    for file in listing.files(DataContentType::Data).filter(|file| file.is_numbered && file.rows < u32::MAX.into()) {
        by_part.entry(&file.part).or_default().push(file);
    }
    let dead_rows = |file: &LiveFile| dead.get(&file.location).map_or(0, RoaringBitmap::len);
    let mut merges = Vec::new();
    for files in by_part.into_values() {
        // A small file waits until it can be merged with others.
        let is_worn = |file: &&Arc<LiveFile>| dead_rows(file) * DEAD_SHARE > file.rows && file.bytes > full / 128;
        let (worn, mut sound): (Vec<_>, Vec<_>) = files.into_iter().partition(is_worn);
        let chosen = tiers::take_small(&mut sound, |file| file.bytes, full).into_iter().chain(worn);
        for run in tiers::pack(chosen, |file| file.bytes, full) {
if run.len() == 1 && !is_worn(&run[0]) {
continue;
}
            let with_dead =
                |file: &Arc<LiveFile>| (file.clone(), dead.get(&file.location).cloned().unwrap_or_default());
            merges.push(Merge(run.into_iter().map(with_dead).collect()));
        }
    }
    merges.sort_by_key(Merge::bytes);
    tiers::pack(merges, Merge::bytes, full * MOST_FILES).into_iter().next().unwrap_or_default()
}

pub async fn run(lake: Arc<Lake>, names: Names, table: Arc<Loaded>, merges: Vec<Merge>) -> Result<Compacted> {
    const DOING: &str = "compact files";
    let _turn = RUNNING.acquire().await;
    let mut compacted = Compacted { started: Instant::now(), merges: Vec::new() };
    let schema = table.metadata.current_schema();
    let arrow = Arc::new(iceberg::arrow::schema_to_arrow_schema(schema).map_err(cannot(DOING))?);
    for merge in merges {
        let mut spool = Spool::new(&lake, arrow.clone(), Encoding::of(&table))?;
        for (file, dead) in &merge.0 {
            let mut batches = file.open(&lake.store)?.read(arrow.clone()).await?;
let mut rows = 0..;
            while let Some(batch) = batches.try_next().await? {
                let is_live: Vec<_> = rows.by_ref().take(batch.num_rows()).map(|row| !dead.contains(row)).collect();
                let live = arrow_select::filter::filter_record_batch(&batch, &BooleanArray::from(is_live));
                tokio::task::block_in_place(|| spool.write(&live.map_err(cannot(DOING))?))?;
            }
        }
        let location = names.parquet(table.metadata.uuid(), &table.folder("data"), "");
        let stored = spool.store(&lake, &location).await?;
        let (spec, values) = merge.0[0].0.part.clone();
        let file =
            describe(&location, stored.bytes, &stored.footer, schema).partition_spec_id(spec).partition(values).build();
        compacted.merges.push((merge, file.map_err(cannot(DOING))?));
    }
    Ok(compacted)
}

impl Compacted {
    /// Returns the edit of the table as it now is, and the rows of the new files that have died since.
    pub fn edit(&self, table: &Loaded, listing: &Listing, dead: &Dead) -> Result<(Edit, Dead)> {
        let mut edit = Edit { is_upkeep: true, ..Edit::default() };
let mut died = Dead::new();
        if listing.files(DataContentType::EqualityDeletes).next().is_some() {
            return Ok((edit, died));
        }
        let live: HashSet<_> = listing.files(DataContentType::Data).map(|file| &file.location).collect();
        let none = RoaringBitmap::new();
        let dead_now = |file: &LiveFile| dead.get(&file.location).unwrap_or(&none);
        // A rollback may have brought rows back.
        let stands = |(file, then): &(Arc<LiveFile>, RoaringBitmap)| {
            live.contains(&file.location) && then.is_subset(dead_now(file))
        };
        for (Merge(inputs), output) in self.merges.iter().filter(|(merge, _)| merge.0.iter().all(stands)) {
            let new = LiveFile::new(table, inputs[0].0.part.0, output)?;
            // A widened partition value would not fit the manifest.
            if new.part.1 != *output.partition() {
                continue;
            }
            let mut first = 0;
let mut moved = RoaringBitmap::new();
            for (file, then) in inputs {
                let died_since = dead_now(file) - then;
// A row has moved up by the number of rows before it that the merge left out.
moved.extend(died_since.iter().map(|row| (first + u64::from(row) - then.rank(row)) as u32));
                first += file.rows - then.range_cardinality(..file.rows as u32);
                edit.removed.push(file.clone());
            }
            if !moved.is_empty() {
died.insert(new.location.clone(), moved);
}
if new.rows > 0 {
edit.added.push((new, output.clone()));
}
        }
        Ok((edit, died))
    }
}
