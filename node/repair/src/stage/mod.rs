//! Stands between a task's capture and its writer. Every batch passes through it in order, so it is the one place that
//! changes table states and that adds a repair's records to the stream.

mod batches;
mod jobs;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use jobs::Running;
use tailrace_change::{Batch, Cause, ControlEvent, Result, TableName, TableSchema, TableState};
use tailrace_columns::{Policy, Screen};
use tailrace_connector::{
    Ack, Checkpointer, PendingBatch, Reservation, Resumed, Scans, SinkWriter, Source, TaskContext, TaskSettings,
};
use tokio::sync::{mpsc, watch};

use crate::job::Request;
use crate::pass::Passes;
use crate::policy::RepairMode;
use crate::triggers::Triggers;

/// What a task's repairs need, across its restarts.
pub struct Setup {
    pub shard: String,
    pub mode: RepairMode,
    pub columns: Arc<Policy>,
    pub source: Arc<dyn Source>,
    pub task: Arc<TaskContext>,
    /// A sink that cannot be read back has none.
    pub passes: Option<Arc<Passes>>,
}

impl Setup {
    /// All of a node's tasks ask at once after an upgrade or a restore, so they take turns.
    async fn tables(&self) -> Result<Vec<Arc<TableSchema>>> {
        let hosts = self.task.task_settings.borrow().hosts.clone();
        let _turn = self.task.turn_to_connect().await;
        self.source.tables(&hosts).await
    }
}

/// One attempt of a task. Its repairs end with it, and the next attempt begins them again from the stored states.
pub struct Stage {
    setup: Arc<Setup>,
    writer: Box<dyn SinkWriter>,
    checkpointer: Checkpointer,
    /// A pipeline that hides no column has none.
    screen: Option<Screen>,
    triggers: Triggers,
    scans: Arc<Scans>,
    task_settings: watch::Receiver<TaskSettings>,
    jobs: HashMap<TableName, Running>,
    jobs_started: u64,
    /// The revision of the states that the jobs were last made to match.
    reconciled: Option<u64>,
    /// Each request comes with the id of its job.
    requester: mpsc::UnboundedSender<(u64, Request)>,
    requests: mpsc::UnboundedReceiver<(u64, Request)>,
    /// The source's position after the last batch. The stage's own batches repeat it.
    position: Option<Arc<str>>,
    /// That of the last change seen, for a truncate of the stage's own.
    rank: u64,
    /// The source has caught up, and the sink is told so once the repairs are done.
    is_catching_up: bool,
}

impl Stage {
    pub async fn start(
        setup: Arc<Setup>,
        mut writer: Box<dyn SinkWriter>,
        resumed: Resumed,
        scans: Arc<Scans>,
    ) -> Result<Self> {
        let Resumed { mut checkpointer, position, has_jumped } = resumed;
        let triggers = Triggers { requirements: setup.task.requirements, is_readable: setup.passes.is_some() };
        if let Some(position) = &position {
            crate::migration::adopt_dropped_names(position, &mut checkpointer);
        }
        writer.keep_only(&|table| setup.source.selects(table));
        let will_copy = position.is_none() && setup.source.copies_at_start();
        if writer.is_new_to_tables() && !will_copy {
            let captured = setup.tables().await?.iter().map(|table| table.name.clone()).collect();
            for table in writer.adopt_tables(captured).await? {
                triggers.trigger(&mut checkpointer, &table, Cause::Gap, &[]);
            }
        }
        let names = checkpointer.tables.iter().map(|state| state.name.clone());
        for excluded in names.filter(|table| !setup.source.selects(table)).collect::<Vec<_>>() {
            checkpointer.tables.clear(&excluded);
        }
        let (layout, earlier) = (writer.key_layout(), checkpointer.memory().keys.clone());
        let has_new_keys = earlier.is_some() && layout.is_some() && layout != earlier;
        checkpointer.memory_mut().keys = layout;
        let causes = [(has_jumped, Cause::Gap), (has_new_keys, Cause::NewKeys)];
        if (has_jumped || has_new_keys) && !setup.task.requirements.events_only {
            let tables = setup.tables().await?;
            for table in &tables {
                for (_, cause) in causes.into_iter().filter(|(applies, _)| *applies) {
                    triggers.trigger(&mut checkpointer, &table.name, cause, &[]);
                }
            }
            if has_jumped && setup.source.lists_tables() {
                // The statement that dropped a table may lie in the part of the log that was passed over.
                let present: HashSet<_> = tables.iter().map(|table| &table.name).collect();
                for gone in writer.written_tables().iter().filter(|table| !present.contains(table)) {
                    crate::triggers::dropped(&mut checkpointer, gone);
                }
                writer.keep_only(&|table| present.contains(table));
            }
        }
        for table in writer.lost_tables().iter().filter(|table| setup.source.selects(table)) {
            triggers.trigger(&mut checkpointer, table, Cause::Gap, &[]);
        }
        let screen = Screen::start(&setup.columns, &*setup.source, &setup.task, &mut checkpointer).await?;
        let rank = position.as_deref().map_or(0, |position| setup.source.rank(position));
        let (requester, requests) = mpsc::unbounded_channel();
        let mut task_settings = setup.task.task_settings.clone();
        task_settings.mark_changed();
        Ok(Self {
            setup,
            writer,
            checkpointer,
            screen,
            triggers,
            scans,
            task_settings,
            jobs: HashMap::new(),
            jobs_started: 0,
            reconciled: None,
            requester,
            requests,
            position: position.filter(|_| !has_jumped).map(Into::into),
            rank,
            is_catching_up: false,
        })
    }

    /// Writes what capture sends until it is gone.
    pub async fn run(mut self, batches: &mut mpsc::Receiver<PendingBatch>) -> Result<()> {
        self.reconcile();
        loop {
            // A checkpoint needs a position, so until there is one the stage writes nothing of its own.
            let has_position = self.position.is_some();
            tokio::select! {
                biased;
                error = self.writer.failed() => return Err(error),
                Some((job, request)) = self.requests.recv() => self.serve(job, request).await?,
                Ok(()) = self.task_settings.changed(), if has_position => self.take_accepts().await?,
                pending = batches.recv() => match pending {
                    Some(pending) => self.pass_on(pending).await?,
                    None => return Ok(()),
                },
            }
            if self.is_catching_up && self.jobs.values().all(|job| job.has_concluded) {
                self.is_catching_up = false;
                self.write_own(Batch::default(), 0, None, Ack::set_caught_up).await?;
            }
        }
    }

    async fn write(&mut self, mut pending: PendingBatch) -> Result<()> {
        self.checkpointer.provenance().numbering.apply_to(&mut pending.batch);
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
        let Some(position) = self.position.clone() else { return Ok(()) };
        let task = &self.setup.task;
        let memory = memory.unwrap_or_else(|| task.memory.reserve_nothing());
        let mut ack = task.progress.issue(rows, 0, position, false, memory);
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
            let name = if table.table.is_empty() { format!("{}.*", table.database) } else { table.to_string() };
            accepts.get(&name).filter(|id| taken.get(&name) != Some(id))
        };
        let is_accepted = |state: &&TableState| new_id(&state.name).is_some_and(|id| state.is_accepted_by(id));
        let mut tables: Vec<_> =
            self.checkpointer.tables.iter().filter(is_accepted).map(|it| it.name.clone()).collect();
        let reading = self.setup.task.progress.read();
        let parked = reading.parked.iter().map(|parked| &parked.table);
        let known_to_sink = parked.chain(reading.diverged_in_sink.iter().map(|status| &status.table));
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
