//! The writer gathers batches, applies them, and commits them with their checkpoint between the source's transactions.

mod gather;

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use tailrace_change::{Batch, Cause, Change, Error, ErrorKind, Result, State, TableName, TableStates};
use tailrace_connector::{
    Ack, Checkpointer, Inherited, ParkedTable, PendingBatch, Progress, SinkWriter, Source, TaskContext,
};

use crate::apply::Gathered;
use crate::bookkeeping::WriterState;
use crate::schema::Catalog;

/// The rest of a large transaction is on its way, so its parts need not be small.
const LINGER: Duration = Duration::from_millis(20);
/// A commit waits this long for the rows that a cascade has changed.
const CASCADE_PATIENCE: Duration = Duration::from_secs(1);

pub struct DatabaseWriter {
    catalog: Catalog,
    progress: Arc<Progress>,
    state: WriterState,
    /// The target has been served by these servers, so changes that came from them are there already.
    server_ids: HashSet<String>,
    gathered: Gathered,
    acks: Vec<Ack>,
    gathered_at: Instant,
    is_in_transaction: bool,
    /// The present transaction or statement came from the target.
    is_echo: bool,
    is_relayed: bool,
    awaited_cascades: Vec<TableName>,
    awaited_since: Option<Instant>,
    /// The repairs of these tables have ended, so they may now take the constraints that they refused.
    repaired: Vec<TableName>,
    /// The task has just caught up, so every table may.
    has_settled: bool,
}

impl DatabaseWriter {
    pub fn new(catalog: Catalog, progress: Arc<Progress>, state: WriterState, server_ids: HashSet<String>) -> Self {
        progress.park(state.parked.clone());
        let mut moment = state.moment();
        moment.is_consistent &= catalog.intents.is_empty();
        progress.reached(moment);
        Self {
            catalog,
            progress,
            state,
            server_ids,
            gathered: Gathered::default(),
            acks: Vec::new(),
            gathered_at: Instant::now(),
            is_in_transaction: false,
            is_echo: false,
            is_relayed: false,
            awaited_cascades: Vec::new(),
            awaited_since: None,
            repaired: Vec::new(),
            has_settled: false,
        }
    }

    /// The source keeps reading while one lot is applied, so a lot takes half of what waits in a backlog.
    fn lot_bytes(&self) -> usize {
        let memory = self.catalog.task().map(|task| &task.memory);
        let bytes = memory.map_or(0, |memory| (memory.guaranteed() / 4).max(memory.held() / 2));
        bytes.clamp(64 << 10, 32 << 20)
    }

    fn is_parked(&self, table: &TableName, states: &TableStates) -> bool {
        states.is_parked(table) || self.state.parked.iter().any(|parked| parked.table == *table)
    }

    /// A source that relays changes can send them again, and any other has the table copied.
    fn park(&mut self, table: &TableName, mut why: Error, states: &mut TableStates) {
        tracing::warn!("table {table} is parked: {why}");
        self.state.copying.remove(table);
        if !self.is_relayed {
            // Nothing would bring back the events that the row has held up.
            why.blocker
                .take_if(|_| self.catalog.task().is_some_and(|task| task.requirements.events_only));
            states.park(table, why);
        } else if !self.is_parked(table, states) {
            self.state.parked.push(ParkedTable::new(table.clone(), why));
        }
    }

    fn miss(&mut self, batch: &Batch, change: &Change) {
        if let Some(parked) = self
            .state
            .parked
            .iter_mut()
            .find(|it| it.table == batch.table(change).name)
        {
            parked.miss(batch, change);
        }
    }

    async fn apply(&mut self, states: &mut TableStates) -> Result<()> {
        for stopped in std::mem::take(&mut self.gathered)
            .apply(&mut self.catalog, states)
            .await?
        {
            self.park(&stopped.table, stopped.why, states);
            self.progress.left_out(stopped.changes.len());
            stopped
                .changes
                .iter()
                .for_each(|(batch, change)| self.miss(batch, change));
        }
        self.acks.iter_mut().for_each(Ack::free_memory);
        Ok(())
    }

    fn start_repairs(&mut self, states: &mut TableStates) {
        let is_mirror = self.catalog.task().is_none_or(|task| !task.requirements.events_only);
        for (table, cause) in std::mem::take(&mut self.catalog.repairs) {
            if self.is_relayed {
                let cause = "the target lacks rows or values that were delivered earlier";
                let fix =
                    format!("Have its producer send the table again, and run `tailrace accept PIPELINE {table}`.");
                states.diverge(&table, Error::new(ErrorKind::Corrupt, cause, fix));
            } else if is_mirror && (cause != Cause::Copied || states.get(&table).is_none()) {
                states.repair(&table, cause);
            }
        }
    }

    fn awaits_cascades(&self) -> bool {
        self.awaited_cascades
            .iter()
            .any(|table| !self.catalog.has_native_cascades(table))
    }

    /// This method returns the time until which a commit waits for the rows of a cascade.
    fn held_until(&self) -> Option<Instant> {
        self.awaited_since.map(|since| since + CASCADE_PATIENCE)
    }

    /// MySQL commits before DDL, so the rows get their checkpoint first. The acks wait, since they say that the target
    /// is ready.
    async fn align_deferred(&mut self, checkpointer: &mut Checkpointer) -> Result<()> {
        self.start_repairs(&mut checkpointer.tables);
        self.seal_applied(checkpointer, false);
        let (has_settled, repaired) = (
            std::mem::take(&mut self.has_settled),
            std::mem::take(&mut self.repaired),
        );
        self.catalog
            .align_deferred(|table| has_settled || repaired.contains(table), &checkpointer.tables)
            .await
    }

    async fn seal(&mut self, checkpointer: &mut Checkpointer) -> Result<()> {
        self.apply(&mut checkpointer.tables).await?;
        if !self.is_in_transaction && (self.has_settled || !self.repaired.is_empty()) {
            self.align_deferred(checkpointer).await?;
        }
        self.start_repairs(&mut checkpointer.tables);
        self.seal_applied(checkpointer, true);
        Ok(())
    }

    fn seal_applied(&mut self, checkpointer: &mut Checkpointer, takes_acks: bool) {
        let states = &checkpointer.tables;
        let is_sound = states.iter().all(|state| state.state == State::Dropped) && self.state.parked.is_empty();
        let is_between = !self.is_in_transaction && !self.awaits_cascades() && self.catalog.intents.is_empty();
        self.state.is_consistent =
            self.state.has_caught_up && self.state.copying.is_empty() && is_sound && is_between && !self.is_relayed;
        if self.is_relayed {
            self.progress.park(self.state.parked.clone());
        }
        let Some(last) = self.acks.last_mut() else { return };
        let checkpoint = self
            .catalog
            .session
            .ledger
            .store_checkpoint(&checkpointer.seal(last), &self.state);
        let statements = self.catalog.take_statements();
        let acks = if takes_acks {
            std::mem::take(&mut self.acks)
        } else {
            Vec::new()
        };
        self.catalog
            .session
            .seal(acks, statements, checkpoint, self.state.moment());
    }
}

#[async_trait]
impl SinkWriter for DatabaseWriter {
    async fn write(
        &mut self,
        PendingBatch { batch, mut ack }: PendingBatch,
        checkpointer: &mut Checkpointer,
    ) -> Result<()> {
        self.catalog.learn_origin().await?;
        let batch = Arc::new(batch);
        let (echoes, left_out) = self.gather(&batch, &mut checkpointer.tables).await?;
        ack.withhold(echoes);
        ack.leave_out(left_out);
        ack.encoded(batch.size());
        if self.is_relayed || self.state.source_micros.is_none() {
            self.state.source_micros = self
                .state
                .source_micros
                .max(batch.origins.last().and_then(|origin| origin.commit_micros));
        }
        if ack.is_from_source() {
            self.awaited_cascades.clone_from(&batch.awaited_cascades);
            self.awaited_since = self
                .awaits_cascades()
                .then(|| self.awaited_since.unwrap_or_else(Instant::now));
        }
        self.state.has_caught_up |= ack.catches_up();
        self.has_settled |= ack.catches_up();
        if self.acks.is_empty() {
            self.gathered_at = Instant::now();
        }
        let is_urgent = ack.is_awaited();
        self.acks.push(ack);
        self.start_repairs(&mut checkpointer.tables);
        if is_urgent || self.gathered.bytes >= self.lot_bytes() || self.acks.len() >= 4096 {
            self.flush(checkpointer).await?;
        }
        Ok(())
    }

    fn flush_due(&self) -> Option<Instant> {
        match (self.acks.is_empty(), self.is_in_transaction) {
            (false, true) => Some(self.gathered_at + LINGER),
            (false, false) => Some(self.gathered_at),
            (true, false) if self.catalog.session.has_sealed() => self.held_until().or(Some(self.gathered_at)),
            (true, _) => None,
        }
    }

    async fn flush(&mut self, checkpointer: &mut Checkpointer) -> Result<()> {
        if !self.acks.is_empty() {
            self.seal(checkpointer).await?;
        }
        let is_held = self.is_in_transaction || self.held_until().is_some_and(|until| Instant::now() < until);
        if is_held || !self.catalog.session.has_sealed() {
            return Ok(());
        }
        self.awaited_since = self.awaited_since.map(|_| Instant::now());
        self.catalog.session.commit().await?;
        self.catalog.look_for_new_triggers().await
    }

    fn attach(&mut self, source: Arc<dyn Source>, task: Arc<TaskContext>) {
        self.catalog.source = Some((source, task));
    }

    async fn inherit(&mut self, predecessors: &[Inherited]) -> Result<()> {
        self.catalog.inherit(predecessors).await
    }

    fn lost_tables(&mut self) -> Vec<TableName> {
        self.catalog.take_lost_tables()
    }

    fn keep_only(&mut self, is_captured: &dyn Fn(&TableName) -> bool) {
        self.state.copying.retain(is_captured);
        self.state.parked.retain(|parked| is_captured(&parked.table));
    }

    async fn record_repaired(&mut self, table: &TableName) -> Result<()> {
        self.catalog.repaired(table);
        self.repaired.push(table.clone());
        Ok(())
    }

    fn written_tables(&self) -> Vec<TableName> {
        self.catalog.written_tables()
    }
}
