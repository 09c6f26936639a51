//! Each task has a writer, which turns its batches into items for the node's next plan.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use async_trait::async_trait;
use tailrace_change::{Batch, Cause, ControlEvent, Error, ErrorKind, Op, Result, SchemaChange, TableName, TableSchema};
use tailrace_connector::{
    Checkpointer, FencingToken, Inherited, ParkedTable, PendingBatch, Progress, SinkWriter, first_failure,
};
use tokio::sync::watch;

use super::arrays::RowLabels;
use super::mappings::ShardMappings;
use super::pending_files::PlanItem;
use super::rows::{self, Numbered};
use super::splits::Splits;
use super::targets::TargetWatch;
use super::{ShardState, SharedWriter, partial_images};
use crate::catalog::LoadedTable;
use crate::config::Mode;
use crate::error::TableError;
use crate::routing::TableRoute;
use crate::schema::ColumnLineage;

/// One source table's values may name at most this many tables.
const MOST_TARGETS: usize = 1000;

pub struct TaskWriter {
    pub(super) shared: Arc<SharedWriter>,
    pub(super) token: FencingToken,
    pub(super) state: ShardState,
    pub(super) mappings: ShardMappings,
    pub(super) progress: Arc<Progress>,
    pub(super) splits: Arc<Splits>,
    pub(super) watched: TargetWatch,
    /// This channel reports a failure of the plans that follow on from this task's checkpoint.
    failure: watch::Receiver<Option<Error>>,
    /// The batch at hand has changed these mappings, and needs the repairs below.
    pub(super) reports: Vec<PlanItem>,
    pub(super) repairs: Vec<(TableName, Cause)>,
    /// The batch at hand has passed [`ControlEvent::Cascaded`].
    is_cascaded: bool,
    /// At this time the writer last tried the tables that the catalog or the store had refused.
    retried: Option<Instant>,
}

#[async_trait]
impl SinkWriter for TaskWriter {
    async fn write(
        &mut self,
        PendingBatch { batch, mut ack }: PendingBatch,
        checkpointer: &mut Checkpointer,
    ) -> Result<()> {
        self.shared.wait_for_room().await;
        self.check_targets(&batch, checkpointer).await?;
        self.retry_denied().await;
        self.prefetch_layouts(&batch).await;
        self.is_cascaded = false;
        let mut items = Vec::new();
        let mut start = 0;
        for (at, event) in &batch.events {
            self.take_changes(&batch, start..*at, &mut items).await?;
            self.take_event(event, &mut items).await?;
            start = *at;
        }
        self.take_changes(&batch, start..batch.changes.len(), &mut items)
            .await?;
        let is_copy = batch.changes.iter().all(|change| change.op == Op::Read);
        drop(batch);
        items.append(&mut self.reports);
        if !items.is_empty() {
            // The cluster would treat a plan as a repeat if its checkpoint had not changed.
            self.state.next_sequence();
        }
        for (table, cause) in self.repairs.drain(..) {
            checkpointer.tables.repair(&table, cause);
        }
        ack.encoded(items.iter().map(PlanItem::bytes).sum());
        self.record_losses(checkpointer);
        self.state.splits = self.splits.list();
        let checkpoint = self.state.add_to(&checkpointer.seal(&mut ack));
        self.shared
            .add(&self.token, &self.failure, items, is_copy, checkpoint, ack)
            .await
    }

    async fn inherit(&mut self, predecessors: &[Inherited]) -> Result<()> {
        self.inherit_state(predecessors).await
    }

    fn keep_only(&mut self, is_captured: &dyn Fn(&TableName) -> bool) {
        self.state.target_ids.keep_sources(is_captured);
        self.splits.set_dormant(true, |table| !is_captured(table));
    }

    fn is_new_to_tables(&self) -> bool {
        !self.state.target_ids.is_adopted
    }

    async fn adopt_tables(&mut self, captured: Vec<TableName>) -> Result<Vec<TableName>> {
        Ok(self.adopt_targets(captured).await)
    }

    async fn record_repaired(&mut self, table: &TableName) -> Result<()> {
        self.list_targets(table).await;
        Ok(())
    }

    fn written_tables(&self) -> Vec<TableName> {
        self.state.target_ids.sources()
    }

    async fn failed(&mut self) -> Error {
        let failure = first_failure(self.failure.clone());
        tokio::select! {
            error = failure => error,
            error = self.watch_targets() => error,
        }
    }
}

impl Drop for TaskWriter {
    fn drop(&mut self) {
        self.shared.tasks.leave(&self.token.shard);
    }
}

impl TaskWriter {
    pub(super) fn new(
        shared: Arc<SharedWriter>,
        token: FencingToken,
        state: ShardState,
        mappings: ShardMappings,
        progress: Arc<Progress>,
        failure: watch::Receiver<Option<Error>>,
    ) -> Self {
        let splits = shared.splits.add_task(state.splits.clone(), progress.clone());
        let watched = TargetWatch::new(shared.watch.subscribe());
        Self {
            shared,
            token,
            state,
            mappings,
            progress,
            splits,
            watched,
            failure,
            reports: Vec::new(),
            repairs: Vec::new(),
            is_cascaded: false,
            retried: None,
        }
    }

    async fn take_event(&mut self, event: &ControlEvent, items: &mut Vec<PlanItem>) -> Result<()> {
        match event {
            ControlEvent::SchemaChange(SchemaChange::Columns { table, edits }) => {
                self.state.table(table).lineage.follow(edits)
            }
            ControlEvent::Filled { table, column, value } => self.state.table(table).lineage.fill(column, value),
            ControlEvent::SchemaChange(SchemaChange::Defined(table))
                if self.state.table(&table.name).parked.is_none() =>
            {
                let outcome = self
                    .bind_all(table, &self.shared.warehouse.router.routes(&table.name))
                    .await;
                self.park_if_unfit(&table.name, outcome)?;
            }
            ControlEvent::CopyStarted(table) => {
                self.resume(table);
                self.state.target_ids.allow_any(table);
                // Where other shards own some of the rows, a repair finds those that the copy has not replaced.
                if !self.token.key_space.is_shared() {
                    self.state.table(table).copying_since = Some(self.state.next_sequence());
                }
            }
            ControlEvent::Resuming(table) => {
                self.resume(table);
                self.splits.edit(|splits| splits.retain(|split| split.source != *table));
            }
            ControlEvent::CopyFinished(table) => {
                if let Some(since) = self.state.table(table).copying_since.take() {
                    let outcome = self
                        .clear(&TableSchema::new(table.clone(), Vec::new(), Vec::new()), since, items)
                        .await;
                    self.park_if_unfit(table, outcome)?;
                }
            }
            ControlEvent::Stale { table, rows } if self.state.table(&table.name).parked.is_none() => {
                let outcome = self.delete_stale(table, rows, items).await;
                self.park_if_unfit(&table.name, outcome)?;
            }
            ControlEvent::SchemaChange(SchemaChange::Dropped(gone)) => {
                self.splits.set_dormant(true, |table| gone.covers(table))
            }
            ControlEvent::Cascaded => self.is_cascaded = true,
            _ => {}
        }
        Ok(())
    }

    /// Whoever fixed the table may have taken fields away, so each column is looked for afresh.
    fn resume(&mut self, source: &TableName) {
        if self.state.table(source).parked.take().is_some() {
            self.state.table(source).lineage.is_resumed = true;
        }
        let routes = self.shared.warehouse.router.routes(source);
        for target in self.targets(source, &routes) {
            self.shared.layout_cache.forget(&target);
        }
    }

    /// A table that is no longer refused goes on, and a repair sends what it missed. A relayed one is replayed instead.
    async fn retry_denied(&mut self) {
        if self
            .retried
            .is_some_and(|retried| retried.elapsed() < self.shared.warehouse.config.failure_timeout())
        {
            return;
        }
        self.retried = Some(Instant::now());
        'tables: for parked in self.state.parked().into_iter().filter(ParkedTable::resumes_itself) {
            let routes = self.shared.warehouse.router.routes(&parked.table);
            for target in self.targets(&parked.table, &routes) {
                if !self.shared.accepts_writes_again(&target).await {
                    continue 'tables;
                }
            }
            tracing::info!("table {} is no longer refused, and is repaired", parked.table);
            self.state.table(&parked.table).parked = None;
            self.repairs.push((parked.table, Cause::Gap));
        }
    }

    async fn take_changes(
        &mut self,
        batch: &Batch,
        range: std::ops::Range<usize>,
        items: &mut Vec<PlanItem>,
    ) -> Result<()> {
        // A table's versions come in the order in which they were first met.
        let mut by_table = BTreeMap::<u32, Vec<Numbered>>::new();
        for change in &batch.changes[range] {
            by_table
                .entry(change.table)
                .or_default()
                .push((change, self.state.next_pair(&self.token.key_space)));
        }
        let mut made = Vec::new();
        for (table, changes) in by_table {
            let source = &batch.tables[table as usize];
            let mut own = Vec::new();
            if self.state.table(&source.name).parked.is_none() {
                let outcome = match changes.last() {
                    Some(&(last, sequence)) if last.op == Op::Truncate => {
                        self.truncate(source, sequence, &mut own).await
                    }
                    _ => self
                        .convert(batch, source, &changes)
                        .await
                        .map(|converted| own = converted),
                };
                self.park_if_unfit(&source.name, outcome)?;
            }
            made.push((source, own, changes));
        }
        // A parked table is replayed from one offset, and its versions may be interleaved. So none of them is kept.
        let mut missed = Vec::new();
        for (source, own, changes) in made {
            let is_parked = self.state.table(&source.name).parked.is_some();
            if is_parked && (own.is_empty() || source.shard.is_some()) {
                missed.extend(changes);
            } else {
                items.extend(own);
            }
        }
        missed.sort_by_key(|(_, sequence)| *sequence);
        self.progress.left_out(missed.len());
        for (change, _) in missed {
            if let Some(parked) = &mut self.state.table(&batch.table(change).name).parked {
                parked.miss(batch, change);
            }
        }
        Ok(())
    }

    fn park_if_unfit(&mut self, table: &TableName, outcome: Result<(), TableError>) -> Result<()> {
        let parked = match outcome {
            Ok(()) => return Ok(()),
            Err(TableError::Failed(error)) => return Err(error.context(format_args!("table {table}"))),
            // A repair sends rows as they are now, so only a replay can make up for the changes that a log has missed.
            Err(refusal) if self.shared.warehouse.config.mode == Mode::Append && !self.state.target_ids.is_relayed => {
                let mut error = refusal.into_error();
                error.fix += " To go on without that table, add it to source.exclude_tables.";
                if let Some(blocker) = error.blocker.take() {
                    error = error.stopped_by(*blocker);
                }
                return Err(error.context(format_args!(
                    "the log cannot take the changes of {table}, and discards none"
                )));
            }
            Err(TableError::Unfit(error)) => ParkedTable::new(table.clone(), error),
            Err(TableError::Denied(error)) => ParkedTable::retried(table.clone(), error),
        };
        tracing::error!("{}. Fix: {}", parked.error(), parked.error().fix);
        self.state.table(table).parked = Some(parked);
        Ok(())
    }

    async fn convert(
        &mut self,
        batch: &Batch,
        source: &TableSchema,
        changes: &[Numbered<'_>],
    ) -> Result<Vec<PlanItem>, TableError> {
        let mode = self.shared.warehouse.config.mode;
        let routes = self.shared.warehouse.router.routes(&source.name);
        if let Some(refusal) = &source.refusal {
            return Err(TableError::Unfit(refusal.clone()));
        }
        if !self.state.table(&source.name).lineage.is_empty() {
            self.bind_all(source, &routes).await?;
        }
        let has_only_keys =
            self.is_cascaded && mode == Mode::Upsert && changes.iter().all(|(change, _)| change.op == Op::Delete);
        let lacks_values = changes.iter().any(|(change, _)| partial_images::lacks_values(change));
        if lacks_values {
            partial_images::require_routable(batch, source, &routes, changes)?;
        }
        let (routed, unrouted) = rows::route(batch, source, &routes, changes);
        let mut items = Vec::new();
        let name = source.name.to_string();
        for (target, routed) in routed {
            if !routes
                .iter()
                .any(|table_route| table_route.fixed().as_ref() == Some(&target))
            {
                self.add_named_target(&source.name, &target)?;
            }
            let layout = self
                .bind(source, &target, &ColumnLineage::default(), has_only_keys)
                .await?;
            self.adopt(source, &layout, false);
            let labels = RowLabels {
                shard: self.shard_of(source),
                source: &name,
                target: &target.to_string(),
            };
            let entries = rows::entries(batch, &routed, &layout.key, mode);
            if lacks_values {
                partial_images::require_identifiable(batch, source, &layout, &routed)?;
                partial_images::require_partitionable(source, &layout, &entries)?;
            }
            let made = rows::items(&layout, &entries, labels, mode);
            items.extend(made.map_err(|refusal| rows::name_row(refusal, batch, &routed, &layout, labels, mode))?);
        }
        if unrouted > 0 {
            self.progress.left_out(unrouted);
            let fix = "Add a route for them, or leave the table out of the source.";
            self.progress.warn(Error::new(
                ErrorKind::Blocked,
                format!("changes of {name} match no route, and are left out"),
                fix,
            ));
        }
        Ok(items)
    }

    /// A row's value has named this table. The checkpoint lists it, so that a truncate or a repair finds it.
    fn add_named_target(&mut self, source: &TableName, target: &TableName) -> Result<(), TableError> {
        let named = &mut self.state.table(source).targets;
        if named.len() >= MOST_TARGETS && !named.contains(target) {
            let cause = format!("its values name more than {MOST_TARGETS} tables");
            return Err(TableError::unfit(cause, "Narrow the route with `matches`"));
        }
        named.insert(target.clone());
        Ok(())
    }

    pub(super) fn shard_of<'a>(&'a self, source: &'a TableSchema) -> &'a str {
        source.shard.as_deref().unwrap_or(&self.token.key_space.name)
    }

    pub(super) fn targets(&mut self, source: &TableName, routes: &[TableRoute]) -> BTreeSet<TableName> {
        routes
            .iter()
            .filter_map(TableRoute::fixed)
            .chain(self.state.table(source).targets.iter().cloned())
            .collect()
    }

    /// This method returns `None` if the catalog does not show the table.
    pub(super) async fn load(&self, target: &TableName) -> Result<Option<LoadedTable>, TableError> {
        let loaded = self
            .shared
            .warehouse
            .catalog
            .load(target)
            .await
            .map_err(TableError::Failed);
        let table = self.shared.classify_failure(target, loaded).await?;
        if let Some(table) = &table {
            table.require_writable().map_err(TableError::Unfit)?;
        }
        Ok(table)
    }
}
