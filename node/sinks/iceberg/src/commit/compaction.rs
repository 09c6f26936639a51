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

use super::deletes::DeadRows;
use super::manifest_cache::{LiveFile, ManifestCache};
use super::snapshot::SnapshotEdit;
use super::tiers;
use crate::catalog::LoadedTable;
use crate::error::cannot;
use crate::file_names::FileNames;
use crate::files::{DataFileWriter, Encoding, describe};
use crate::warehouse::Warehouse;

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

pub fn choose(manifest_cache: &ManifestCache, dead: &DeadRows, full: u64) -> Vec<Merge> {
    // Rewritten rows would escape the equality deletes.
    if manifest_cache.files(DataContentType::EqualityDeletes).next().is_some() {
        return Vec::new();
    }
    let mut by_part = HashMap::<_, Vec<_>>::new();
    for file in manifest_cache
        .files(DataContentType::Data)
        .filter(|file| file.is_numbered && file.rows < u32::MAX.into())
    {
        by_part.entry(&file.part).or_default().push(file);
    }
    let dead_rows = |file: &LiveFile| dead.get(&file.location).map_or(0, RoaringBitmap::len);
    let mut merges = Vec::new();
    for files in by_part.into_values() {
        // A small file waits until it can be merged with others.
        let has_many_dead = |file: &&Arc<LiveFile>| dead_rows(file) * DEAD_SHARE > file.rows && file.bytes > full / 128;
        let (with_many_dead, mut others): (Vec<_>, Vec<_>) = files.into_iter().partition(has_many_dead);
        let chosen = tiers::take_small(&mut others, |file| file.bytes, full)
            .into_iter()
            .chain(with_many_dead);
        for run in tiers::pack(chosen, |file| file.bytes, full) {
            if run.len() == 1 && !has_many_dead(&run[0]) {
                continue;
            }
            let with_dead =
                |file: &Arc<LiveFile>| (file.clone(), dead.get(&file.location).cloned().unwrap_or_default());
            merges.push(Merge(run.into_iter().map(with_dead).collect()));
        }
    }
    merges.sort_by_key(Merge::bytes);
    tiers::pack(merges, Merge::bytes, full * MOST_FILES)
        .into_iter()
        .next()
        .unwrap_or_default()
}

pub async fn run(
    warehouse: Arc<Warehouse>,
    names: FileNames,
    table: Arc<LoadedTable>,
    merges: Vec<Merge>,
) -> Result<Compacted> {
    const DOING: &str = "compact files";
    let _turn = RUNNING.acquire().await;
    let mut compacted = Compacted {
        started: Instant::now(),
        merges: Vec::new(),
    };
    let schema = table.metadata.current_schema();
    let arrow = Arc::new(iceberg::arrow::schema_to_arrow_schema(schema).map_err(cannot(DOING))?);
    for merge in merges {
        let mut file_writer = DataFileWriter::new(&warehouse, arrow.clone(), Encoding::of(&table))?;
        for (file, dead) in &merge.0 {
            let mut batches = file.open(&warehouse.store)?.read(arrow.clone()).await?;
            let mut rows = 0..;
            while let Some(batch) = batches.try_next().await? {
                let is_live: Vec<_> = rows
                    .by_ref()
                    .take(batch.num_rows())
                    .map(|row| !dead.contains(row))
                    .collect();
                let live = arrow_select::filter::filter_record_batch(&batch, &BooleanArray::from(is_live));
                tokio::task::block_in_place(|| file_writer.write(&live.map_err(cannot(DOING))?))?;
            }
        }
        let location = names.parquet(table.metadata.uuid(), &table.folder("data"), "");
        let stored = file_writer.store(&warehouse, &location).await?;
        let (spec, values) = merge.0[0].0.part.clone();
        let file = describe(&location, stored.bytes, &stored.footer, schema)
            .partition_spec_id(spec)
            .partition(values)
            .build();
        compacted.merges.push((merge, file.map_err(cannot(DOING))?));
    }
    Ok(compacted)
}

impl Compacted {
    /// This method returns the edit of the table as it now is, and the rows of the new files that have died since.
    pub fn edit(
        &self,
        table: &LoadedTable,
        manifest_cache: &ManifestCache,
        dead: &DeadRows,
    ) -> Result<(SnapshotEdit, DeadRows)> {
        let mut edit = SnapshotEdit {
            is_upkeep: true,
            ..SnapshotEdit::default()
        };
        let mut died = DeadRows::new();
        if manifest_cache.files(DataContentType::EqualityDeletes).next().is_some() {
            return Ok((edit, died));
        }
        let live: HashSet<_> = manifest_cache
            .files(DataContentType::Data)
            .map(|file| &file.location)
            .collect();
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
                moved.extend(
                    died_since
                        .iter()
                        .map(|row| (first + u64::from(row) - then.rank(row)) as u32),
                );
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
