//! What a node's tasks have written since it last handed in a plan: one file for each table and partition.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use arrow_array::RecordBatch;
use futures_util::{StreamExt, TryFutureExt, TryStreamExt, stream};
use iceberg::spec::{Literal, Struct, Type};
use tailrace_change::{Error, Result, TableName};
use tailrace_connector::{Ack, FencingToken};
use uuid::Uuid;

use crate::config::Mode;
use crate::error::cannot;
use crate::files::Spool;
use crate::lake::{Lake, Names};
use crate::plan::{Clear, Partition, PlannedFile, TablePlan};
use crate::schema::{Group, Layout, Mapping};

/// Rows wait as Arrow, since an open row group costs much for each column. This is for all of a node's pipelines.
const MOST_WAITING_BYTES: usize = 32 << 20;
static WAITING_BYTES: AtomicUsize = AtomicUsize::new(0);
/// The committer holds a plan's keys in memory, and the cluster its list of files.
pub const MOST_ROWS: usize = 2_000_000;
const MOST_FILES: usize = 2000;
const MOST_MAPPINGS: usize = 5000;

pub enum Piece {
    /// Without a partition, the keys of deleted rows.
    Rows {
        layout: Arc<Layout>,
        /// A digest of the shard and the source table.
        feed: u64,
        partition: Option<Struct>,
        batch: RecordBatch,
    },
    Clear {
        name: TableName,
        uuid: Uuid,
        clear: Clear,
    },
    Mapped {
        name: TableName,
        shard: String,
        source: String,
        mapping: Arc<Mapping>,
    },
}

impl Piece {
    pub fn bytes(&self) -> usize {
        if let Self::Rows { batch, .. } = self { batch.get_array_memory_size() } else { 0 }
    }
}

#[derive(Default)]
pub struct Round {
    /// Each task's latest checkpoint, by shard.
    pub reached: BTreeMap<String, (FencingToken, String)>,
    pub acks: Vec<Ack>,
    files: Vec<OpenFile>,
    /// The file that takes the next rows of each kind.
    current: HashMap<FileKind, usize>,
    /// For each table and feed: the fields of its key, and how often they have changed.
    keys: HashMap<(Uuid, u64), (Vec<i32>, u32)>,
    clears: Vec<(TableName, Uuid, Clear)>,
    /// The latest for each table, shard and source table.
    mappings: BTreeMap<(Uuid, String, String), (TableName, Arc<Mapping>)>,
    rows: usize,
    /// A repair waits for one of its receipts.
    pub is_awaited: bool,
}

#[derive(PartialEq, Eq, Hash)]
struct FileKind {
    table: Uuid,
    columns: u128,
    identity: Vec<i32>,
    phase: u32,
    partition: Option<(i32, Struct)>,
}

struct OpenFile {
    layout: Arc<Layout>,
    partition: Option<Struct>,
    phase: u32,
    waiting: Vec<RecordBatch>,
    waiting_bytes: usize,
    spool: Option<Spool>,
}

impl Round {
    pub fn is_full(&self) -> bool {
        self.rows >= MOST_ROWS
            || self.files.len() + self.clears.len() >= MOST_FILES
            || self.mappings.len() >= MOST_MAPPINGS
    }

    pub fn add(&mut self, lake: &Lake, piece: Piece) -> Result<()> {
        let bytes = piece.bytes();
        let (layout, feed, partition, batch) = match piece {
            Piece::Rows { layout, feed, partition, batch } => (layout, feed, partition, batch),
            Piece::Clear { name, uuid, clear } => {
                self.clears.push((name, uuid, clear));
                return Ok(());
            }
            Piece::Mapped { name, shard, source, mapping } => {
                self.mappings.insert((mapping.table, shard, source), (name, mapping));
                return Ok(());
            }
        };
        let identity = if lake.config.mode == Mode::Upsert { layout.identity.clone() } else { Vec::new() };
        let (last, phase) = self.keys.entry((layout.uuid, feed)).or_insert_with(|| (identity.clone(), 0));
        *phase += u32::from(std::mem::replace(last, identity.clone()) != identity);
        let phase = *phase;
        let kind = FileKind {
            phase,
            table: layout.uuid,
            columns: if partition.is_some() { layout.rows.digest } else { layout.keys.digest },
            identity,
            partition: partition.clone().map(|values| (layout.spec_id, values)),
        };
        let has_room =
            |file: &OpenFile| file.spool.as_ref().is_none_or(|it| it.bytes() < lake.config.upkeep.file_size.0);
        let index =
            self.current.get(&kind).copied().filter(|index| has_room(&self.files[*index])).unwrap_or_else(|| {
                self.current.insert(kind, self.files.len());
                self.files.push(OpenFile {
                    layout,
                    partition,
                    phase,
                    waiting: Vec::new(),
                    waiting_bytes: 0,
                    spool: None,
                });
                self.files.len() - 1
            });
        self.rows += batch.num_rows();
        self.files[index].waiting.push(batch);
        self.files[index].waiting_bytes += bytes;
        let is_over = WAITING_BYTES.fetch_add(bytes, Relaxed) + bytes > MOST_WAITING_BYTES;
        let fullest = if is_over { self.files.iter_mut().max_by_key(|file| file.waiting_bytes) } else { None };
        // A quiet pipeline beside a busy one would otherwise write a row group for each batch.
        fullest.filter(|file| file.waiting_bytes > 64 << 10).map_or(Ok(()), |file| file.spill(lake))
    }

    /// An error comes with the table whose file was not stored.
    pub async fn store(&mut self, lake: &Lake, names: &Names) -> Result<Vec<TablePlan>, (TableName, Error)> {
        let store = |file: OpenFile| {
            let name = file.layout.name.clone();
            file.store(lake, names).map_err(|error| (name, error))
        };
        let files = stream::iter(std::mem::take(&mut self.files)).map(store);
        let stored: Vec<_> = files.buffered(4).boxed().try_collect().await?;
        let mut tables = BTreeMap::new();
        let empty = |name: &TableName, uuid| TablePlan {
            name: name.clone(),
            uuid,
            files: Vec::new(),
            clears: Vec::new(),
            mappings: Vec::new(),
        };
        for (layout, file) in stored.into_iter().flatten() {
            tables.entry(layout.uuid).or_insert_with(|| empty(&layout.name, layout.uuid)).files.push(file);
        }
        for (name, uuid, clear) in self.clears.drain(..) {
            tables.entry(uuid).or_insert_with(|| empty(&name, uuid)).clears.push(clear);
        }
        for ((uuid, shard, source), (name, mapping)) in std::mem::take(&mut self.mappings) {
            let groups = &mut tables.entry(uuid).or_insert_with(|| empty(&name, uuid)).mappings;
            let index = groups.iter().position(|group| group.mapping == *mapping).unwrap_or_else(|| {
                groups.push(Group { mapping: (*mapping).clone(), shards: BTreeMap::new() });
                groups.len() - 1
            });
            groups[index].shards.entry(source).or_default().insert(shard);
        }
        Ok(tables.into_values().collect())
    }
}

impl OpenFile {
    fn spill(&mut self, lake: &Lake) -> Result<()> {
        WAITING_BYTES.fetch_sub(std::mem::take(&mut self.waiting_bytes), Relaxed);
        tokio::task::block_in_place(|| {
            for batch in std::mem::take(&mut self.waiting) {
                let spool =
                    self.spool.take().map_or_else(|| Spool::new(lake, batch.schema(), self.layout.encoding), Ok)?;
                self.spool.insert(spool).write(&batch)?;
            }
            self.spool.as_mut().map_or(Ok(()), Spool::end_row_group)
        })
    }

    async fn store(mut self, lake: &Lake, names: &Names) -> Result<Option<(Arc<Layout>, PlannedFile)>> {
        self.spill(lake)?;
        let (Some(spool), layout) = (self.spool.take(), self.layout.clone()) else { return Ok(None) };
        let location = names.parquet(layout.uuid, &layout.folder, if self.partition.is_some() { "" } else { "-keys" });
        let (location, stored) = spool.store_or_hold(lake, location).await?;
        let values = |values| Literal::Struct(values).try_into_json(&Type::Struct(layout.partition_type.clone()));
        let values = self.partition.take().map(values).transpose().map_err(cannot("note a file's partition"))?;
        let file = PlannedFile {
            location,
            phase: self.phase,
            bytes: stored.bytes,
            rows: stored.footer.file_metadata().num_rows() as u64,
            partition: values.map(|values| Partition { spec: layout.spec_id, values }),
            identity: if lake.config.mode == Mode::Upsert { layout.identity.clone() } else { Vec::new() },
        };
        Ok(Some((layout, file)))
    }
}

impl Drop for OpenFile {
    fn drop(&mut self) {
        WAITING_BYTES.fetch_sub(self.waiting_bytes, Relaxed);
    }
}
