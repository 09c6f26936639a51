//! This module stands between a task's capture and its writer. Every batch passes through it in order, so it is the one
//! place that changes table states and that adds a repair's records to the stream.

mod batches;
mod hiding;
mod jobs;
mod resume;
mod skips;

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Instant;

use jobs::JobHandle;
use resume::Resumption;
use tailrace_change::{Batch, ControlEvent, Result, TableName, TableSchema, TableState};
use tailrace_columns::{ColumnMasker, Policy};
use tailrace_connector::{
    Ack, Checkpointer, Format, PendingBatch, Reservation, Resumed, Scans, ShardTable, SinkWriter, Source, TaskContext,
    TaskSettings,
};
use tailrace_filter::{OtherShards, RowFilter, ShardChanges, ShardFilter};
use tokio::sync::{mpsc, watch};

use crate::job::Request;
use crate::policy::RepairMode;
use crate::shared_read::SharedReads;
use crate::tap::{Sender, Tap};
use crate::triggers::Triggers;

/// A task's repairs need these, which outlast its restarts.
pub struct StageSetup {
    pub shard: String,
    pub key_space: String,
    /// A shard that owns all of its rows has none.
    pub shard_filter: Option<Arc<ShardFilter>>,
    /// A shard that has yet to hand over has none, since its successors' filters overlap with its own.
    pub other_shards: Option<Arc<OtherShards>>,
    /// This transaction was the last to insert or update a row that another shard owns.
    pub foreign_write: parking_lot::Mutex<Option<String>>,
    pub mode: RepairMode,
    pub columns: Arc<Policy>,
    pub source: Arc<dyn Source>,
    pub task: Arc<TaskContext>,
    /// A sink that takes rows has none.
    pub format: Option<Arc<dyn Format>>,
    /// A sink that cannot be read back has none.
    pub shared_reads: Option<Arc<SharedReads>>,
    pub tap: Arc<Tap>,
}

impl StageSetup {
    fn hosts(&self) -> Vec<String> {
        self.task.task_settings.borrow().hosts.clone()
    }

    /// This method returns the captured tables, or none for a source that cannot list them.
    pub async fn tables(&self) -> Result<Vec<Arc<TableSchema>>> {
        let Some(source) = self.source.table_source() else {
            return Ok(Vec::new());
        };
        let hosts = self.hosts();
        // All of a node's tasks ask at once after an upgrade or a restore, so they take turns.
        let _turn = self.task.turn_to_connect().await;
        source.tables(&hosts).await
    }

    /// This method returns the shard's part of a table, for a comparison with the sink.
    pub(crate) fn part(&self, table: &Arc<TableSchema>) -> Result<ShardTable> {
        let owned = self.shard_filter.as_ref().map(|it| it.owned_rows(table)).transpose()?;
        let is_hidden = |column| self.columns.rules.hides(&table.name, &table.aliases, column);
        if let Some(owned) = owned.as_ref().filter(|owned| owned.columns().any(is_hidden)) {
            return Err(owned.doubt());
        }
        Ok(ShardTable {
            key_space: self.key_space.clone(),
            owned: owned.map(Arc::new),
            ..ShardTable::new(&self.shard, table.clone())
        })
    }

    /// This method returns another captured table whose records go to the same place under the same names.
    pub(crate) async fn namesake(&self, table: &TableName) -> Result<Option<TableName>> {
        let Some(format) = &self.format else {
            return Ok(None);
        };
        let is_stream = self.shared_reads.as_ref().is_some_and(|it| it.reader.is_stream());
        let name = format.name_in_records(table);
        let is_namesake = |other: &TableName| {
            other != table
                && format.name_in_records(other) == name
                && (is_stream || format.route(other).topic == format.route(table).topic)
        };
        Ok(self.tables().await?.iter().map(|it| it.name.clone()).find(is_namesake))
    }
}

/// A stage lasts for one attempt of a task. Its repairs end with it, and the next attempt begins them again from the
/// stored states.
pub struct Stage {
    setup: Arc<StageSetup>,
    writer: Box<dyn SinkWriter>,
    checkpointer: Checkpointer,
    own_changes: Option<ShardChanges>,
    filter: Option<RowFilter>,
    /// A pipeline that hides no column has none.
    masker: Option<ColumnMasker>,
    triggers: Triggers,
    scans: Arc<Scans>,
    task_settings: watch::Receiver<TaskSettings>,
    jobs: HashMap<TableName, JobHandle>,
    jobs_started: u64,
    /// The jobs were last made to match this revision of the states.
    reconciled: Option<u64>,
    /// Each request comes with the id of its job.
    requester: mpsc::UnboundedSender<(u64, Request)>,
    requests: mpsc::UnboundedReceiver<(u64, Request)>,
    /// The source had this position after the last batch. The stage's own batches repeat it.
    position: Option<Arc<str>>,
    /// The last change had this rank, and a truncate of the stage's own gets it too.
    rank: u64,
    /// The source has caught up, and the sink is told so once the repairs are done.
    is_catching_up: bool,
    /// The attempt began with these requests to skip. Their changes come before the source has caught up, or never.
    awaited_skips: BTreeSet<String>,
}

impl Stage {
    pub async fn start(
        setup: Arc<StageSetup>,
        mut writer: Box<dyn SinkWriter>,
        resumed: Resumed,
        scans: Arc<Scans>,
    ) -> Result<Self> {
        let Resumed {
            mut checkpointer,
            position,
            has_jumped,
            is_copied_again,
        } = resumed;
        writer.attach(setup.source.clone(), setup.task.clone());
        let triggers = Triggers {
            requirements: setup.task.requirements.clone(),
            is_readable: setup.shared_reads.as_ref().is_some_and(|it| !it.reader.is_stream()),
        };
        let resumption = Resumption {
            setup: &setup,
            triggers: &triggers,
            writer: &mut *writer,
            checkpointer: &mut checkpointer,
        };
        // A stream is read back only for a cause, so a copy alone would leave the rows that the source has lost.
        let is_stream = setup.shared_reads.as_ref().is_some_and(|it| it.reader.is_stream());
        let has_gap = has_jumped || is_copied_again && is_stream;
        resumption.update_states(position.as_deref(), has_gap).await?;
        let masker = hiding::start(&setup, &mut checkpointer).await?;
        let rank = position.as_deref().map_or(0, |position| setup.source.rank(position));
        let (requester, requests) = mpsc::unbounded_channel();
        let mut task_settings = setup.task.task_settings.clone();
        task_settings.mark_changed();
        let awaited_skips = task_settings.borrow().skips.clone();
        if has_jumped {
            skips::forget_records(&mut checkpointer.tables);
        }
        let own_changes = setup.shard_filter.clone().map(ShardChanges::new);
        Ok(Self {
            own_changes: own_changes.map(|it| it.among(setup.other_shards.clone())),
            filter: setup.task.requirements.filters.as_ref().and_then(RowFilter::new),
            setup,
            writer,
            checkpointer,
            masker,
            triggers,
            scans,
            task_settings,
            jobs: HashMap::new(),
            jobs_started: 0,
            reconciled: None,
            requester,
            requests,
            position: if has_jumped { None } else { position.map(Into::into) },
            rank,
            is_catching_up: false,
            awaited_skips,
        })
    }

    /// This method writes what capture sends until it is gone.
    pub async fn run(mut self, batches: &mut mpsc::Receiver<PendingBatch>) -> Result<()> {
        self.reconcile();
        loop {
            // A checkpoint needs a position, so until there is one the stage writes nothing of its own.
            let has_position = self.position.is_some();
            let flush_due = self.writer.flush_due();
            tokio::select! {
                biased;
                error = self.writer.failed() => return Err(error),
                Some((job, request)) = self.requests.recv() => self.serve(job, request).await?,
                Ok(()) = self.task_settings.changed(), if has_position => {
                    self.take_accepts().await?;
                    self.unblock_tables().await?;
                }
                pending = batches.recv() => match pending {
                    Some(pending) => self.pass_on(pending).await?,
                    None => return self.flush().await,
                },
                () = sleep_until(flush_due) => self.flush().await?,
            }
            if self.has_caught_up() {
                // What the writer has gathered may yet start a repair.
                self.flush().await?;
            }
            if self.has_caught_up() {
                self.is_catching_up = false;
                self.awaited_skips.clear();
                self.write_own(Batch::default(), 0, None, Ack::set_caught_up).await?;
            }
        }
    }

    fn has_caught_up(&self) -> bool {
        self.is_catching_up && self.jobs.values().all(|job| job.has_concluded)
    }

    async fn flush(&mut self) -> Result<()> {
        self.writer.flush(&mut self.checkpointer).await?;
        self.reconcile();
        Ok(())
    }

    async fn write(&mut self, mut pending: PendingBatch) -> Result<()> {
        self.checkpointer.metadata().numbering.apply_to(&mut pending.batch);
        let sender = Sender {
            shard: &self.setup.shard,
            key_space: &self.setup.key_space,
            format: self.writer.format().or(self.setup.format.as_ref()),
        };
        self.setup.tap.offer(sender, &pending.batch);
        self.reconcile();
        self.writer.write(pending, &mut self.checkpointer).await?;
        // The writer may have changed states too.
        self.reconcile();
        Ok(())
    }

    async fn write_own(
        &mut self,
        batch: Batch,
        rows: usize,
        memory: Option<Reservation>,
        prepare: impl FnOnce(&mut Ack),
    ) -> Result<()> {
        let Some(position) = self.position.clone() else {
            return Ok(());
        };
        let task = &self.setup.task;
        let memory = memory.unwrap_or_else(|| task.memory.reserve_nothing());
        let mut ack = task.progress.issue(rows, 0, position, false, memory);
        // The position is either one that the source hears of by its own batch, or one that only a reset names.
        ack.skip_source();
        ack.count_tables(&batch);
        prepare(&mut ack);
        self.write(PendingBatch { batch, ack }).await
    }

    async fn take_accepts(&mut self) -> Result<()> {
        let accepts = self.task_settings.borrow_and_update().accepts.clone();
        let taken = &self.checkpointer.memory().accepted;
        if accepts == *taken {
            return Ok(());
        }
        let new_id = |table: &TableName| {
            let name = if table.is_whole_database() {
                format!("{}.*", table.database)
            } else {
                table.to_string()
            };
            accepts.get(&name).filter(|id| taken.get(&name) != Some(id))
        };
        let is_accepted = |state: &&TableState| new_id(&state.name).is_some_and(|id| state.is_accepted_by(id));
        let mut tables: Vec<_> = self
            .checkpointer
            .tables
            .iter()
            .filter(is_accepted)
            .map(|it| it.name.clone())
            .collect();
        let stats = self.setup.task.progress.read();
        let parked = stats.parked.iter().map(|parked| &parked.table);
        let known_to_sink = parked.chain(stats.diverged_in_sink.iter().map(|status| &status.table));
        tables.extend(known_to_sink.filter(|table| new_id(table).is_some()).cloned());
        let mut batch = Batch::default();
        for table in tables {
            tracing::info!("table {table}: the operator has accepted its difference");
            self.checkpointer.tables.clear(&table);
            batch.add_event(ControlEvent::Resuming(table));
        }
        self.checkpointer.memory_mut().accepted = accepts;
        self.write_own(batch, 0, None, Ack::expedite).await
    }
}

async fn sleep_until(time: Option<Instant>) {
    match time {
        Some(time) if time > Instant::now() => tokio::time::sleep_until(time.into()).await,
        Some(_) => {}
        None => std::future::pending().await,
    }
}
