//! Position deletes say which rows of each data file are dead.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::{Arc, LazyLock};

use arrow_array::cast::AsArray;
use arrow_array::types::Int64Type;
use arrow_array::{Int64Array, RecordBatch, StringArray};
use futures_util::TryStreamExt;
use iceberg::spec::{DataContentType, DataFile, NestedField, PrimitiveType, Schema, Type};
use roaring::RoaringBitmap;
use tailrace_change::{Error, ErrorKind, Result};

use super::manifest_cache::{LiveFile, ManifestCache, PartitionKey};
use super::snapshot::{CommitAttempt, SnapshotEdit};
use super::tiers;
use crate::error::cannot;
use crate::files::{DataFileWriter, Encoding, describe};
use crate::store::Store;

/// The map holds the positions of each data file's dead rows.
pub type DeadRows = BTreeMap<Arc<str>, RoaringBitmap>;

/// A full delete file holds this many positions.
const FULL_FILE: u64 = 4_000_000;

static SCHEMA: LazyLock<(Schema, arrow_schema::SchemaRef)> = LazyLock::new(|| {
    let fields = [
        (2_147_483_546, "file_path", PrimitiveType::String),
        (2_147_483_545, "pos", PrimitiveType::Long),
    ];
    let fields = fields.map(|(id, name, kind)| Arc::new(NestedField::required(id, name, Type::Primitive(kind))));
    let schema = Schema::builder()
        .with_fields(fields)
        .build()
        .expect("the specification's schema is valid");
    let arrow = iceberg::arrow::schema_to_arrow_schema(&schema).expect("its types exist in Arrow");
    (schema, arrow.into())
});

/// The cache keeps what each delete file holds, since those files never change.
#[derive(Default)]
pub struct DeleteFileCache(HashMap<Arc<str>, DeadRows>);

pub fn add_all(to: &mut DeadRows, from: &DeadRows) {
    for (file, rows) in from {
        *to.entry(file.clone()).or_default() |= rows;
    }
}

impl DeleteFileCache {
    /// This method returns the dead rows of all delete files in the snapshot.
    pub async fn update(&mut self, store: &Arc<Store>, manifest_cache: &ManifestCache) -> Result<DeadRows> {
        let live: HashSet<_> = manifest_cache
            .files(DataContentType::PositionDeletes)
            .map(|file| &file.location)
            .collect();
        self.0.retain(|location, _| live.contains(location));
        let mut dead = DeadRows::new();
        for file in manifest_cache.files(DataContentType::PositionDeletes) {
            if !self.0.contains_key(&file.location) {
                self.0.insert(file.location.clone(), read(store, file).await?);
            }
            add_all(&mut dead, &self.0[&file.location]);
        }
        Ok(dead)
    }

    /// This method completes an edit of data files: files that are wholly dead go, the `newly` dead rows of the rest
    /// are written down, and delete files that are spent or small go or are merged.
    pub async fn record(
        &mut self,
        attempt: &CommitAttempt<'_>,
        edit: &mut SnapshotEdit,
        already: &DeadRows,
        newly: DeadRows,
    ) -> Result<()> {
        let is_spent = |file: &LiveFile| {
            let count = |dead: &DeadRows| dead.get(&file.location).map_or(0, RoaringBitmap::len);
            newly.contains_key(&file.location) && count(already) + count(&newly) >= file.rows
        };
        edit.added.retain(|(file, _)| !is_spent(file));
        edit.removed.extend(
            attempt
                .manifest_cache
                .files(DataContentType::Data)
                .filter(|file| is_spent(file))
                .cloned(),
        );
        let removed: HashSet<_> = edit.removed.iter().map(|file| file.location.clone()).collect();
        let live = attempt
            .manifest_cache
            .files(DataContentType::Data)
            .chain(edit.added.iter().map(|(file, _)| file));
        let parts: HashMap<_, _> = live
            .filter(|it| !removed.contains(&it.location))
            .map(|it| (it.location.clone(), it.part.clone()))
            .collect();

        let mut to_write = HashMap::<PartitionKey, DeadRows>::new();
        let keep = |to_write: &mut HashMap<PartitionKey, DeadRows>, dead: &DeadRows| {
            for (file, rows) in dead {
                let Some(part) = parts.get(file) else { continue };
                *to_write
                    .entry(part.clone())
                    .or_default()
                    .entry(file.clone())
                    .or_default() |= rows;
            }
        };
        keep(&mut to_write, &newly);
        if edit.added.is_empty() && removed.is_empty() && to_write.is_empty() {
            return Ok(());
        }
        for file in self.obsolete(attempt, &parts) {
            if let Some(dead) = self.0.get(&file.location) {
                keep(&mut to_write, dead);
            }
            edit.removed.push(file);
        }
        for (part, dead) in to_write {
            let file = write(attempt, &part, &dead).await?;
            self.0.insert(file.file_path().into(), dead);
            edit.added.push((LiveFile::new(attempt.table, part.0, &file)?, file));
        }
        Ok(())
    }

    /// This method returns the delete files that are mostly about data files which are gone, and the small ones where
    /// they are many.
    fn obsolete(&self, attempt: &CommitAttempt, live: &HashMap<Arc<str>, PartitionKey>) -> Vec<Arc<LiveFile>> {
        let compacts = attempt.warehouse.config.upkeep.compact;
        let mut obsolete = Vec::new();
        let mut by_part = HashMap::<_, Vec<_>>::new();
        for file in attempt.manifest_cache.files(DataContentType::PositionDeletes) {
            let held = self.0.get(&file.location).into_iter().flatten();
            let useful: u64 = held
                .filter(|(data, _)| live.contains_key(*data))
                .map(|(_, rows)| rows.len())
                .sum();
            let is_mostly_useless = useful < file.rows / 2;
            if useful == 0 || (compacts && is_mostly_useless) {
                obsolete.push(file.clone());
            } else {
                by_part.entry(&file.part).or_default().push(file.clone());
            }
        }
        if compacts {
            for mut files in by_part.into_values() {
                obsolete.extend(tiers::take_small(&mut files, |file| file.rows, FULL_FILE));
            }
        }
        obsolete
    }
}

async fn read(store: &Arc<Store>, file: &LiveFile) -> Result<DeadRows> {
    let mut batches = file.open(store)?.read(SCHEMA.1.clone()).await?;
    let mut dead = DeadRows::new();
    while let Some(batch) = batches.try_next().await? {
        let files = batch.column(0).as_string::<i32>();
        let positions = batch.column(1).as_primitive::<Int64Type>();
        let mut start = 0;
        while start < batch.num_rows() {
            let run = (start..batch.num_rows())
                .take_while(|row| files.value(*row) == files.value(start))
                .count();
            let rows = positions.values()[start..start + run]
                .iter()
                .map(|position| u32::try_from(*position));
            let beyond = |_| {
                Error::new(
                    ErrorKind::Blocked,
                    format!("{} names a row beyond 2^32", file.location),
                    "Write smaller files.",
                )
            };
            let rows: Vec<u32> = rows.collect::<Result<_, _>>().map_err(beyond)?;
            dead.entry(files.value(start).into()).or_default().extend(rows);
            start += run;
        }
    }
    Ok(dead)
}

async fn write(attempt: &CommitAttempt<'_>, part: &PartitionKey, dead: &DeadRows) -> Result<DataFile> {
    const DOING: &str = "write a delete file";
    let mut encoding = Encoding::of(attempt.table);
    encoding.has_whole_bounds = true;
    let mut file_writer = DataFileWriter::new(attempt.warehouse, SCHEMA.1.clone(), encoding)?;
    tokio::task::block_in_place(|| {
        for (file, rows) in dead {
            let mut rows = rows.iter().map(i64::from);
            while rows.len() > 0 {
                let positions = Int64Array::from_iter_values(rows.by_ref().take(8192));
                let files = StringArray::new_repeated(file, positions.len());
                let batch = RecordBatch::try_new(SCHEMA.1.clone(), vec![Arc::new(files), Arc::new(positions)]);
                file_writer.write(&batch.map_err(cannot(DOING))?)?;
            }
        }
        Ok::<_, Error>(())
    })?;
    let location = attempt
        .names
        .parquet(attempt.table.metadata.uuid(), &attempt.table.folder("data"), "-deletes");
    let stored = file_writer.store(attempt.warehouse, &location).await?;
    let mut file = describe(&location, stored.bytes, &stored.footer, &SCHEMA.0);
    file.content(DataContentType::PositionDeletes)
        .partition_spec_id(part.0)
        .partition(part.1.clone());
    file.build().map_err(cannot(DOING))
}
