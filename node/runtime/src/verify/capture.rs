//! This module reads shards for the comparison instead of a sink, within the pipeline's limits.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use tailrace_change::{Batch, Cause, ControlEvent, Error, ErrorKind, Op, Result, SchemaChange, TableName};
use tailrace_connector::{
    BatchSender, MemoryPool, PendingBatch, Requirements, ShardTable, SinkView, Source, TaskContext, TaskSettings,
    Throttle,
};
use tailrace_filter::{RowFilter, ShardChanges, ShardFilter};
use tailrace_repair::{Detail, SourceRows, TouchedKeys};
use tokio::sync::{Mutex, Semaphore, watch};

use super::hiding::Maskers;
use super::{PartName, SHARDS_AT_ONCE, Verification};

const MEMORY: usize = 16 << 20;
const CHANGED: &str = "DDL changed it meanwhile; verify it again";

/// The captures gather their results here.
pub struct Captured {
    pub rows: SourceRows,
    /// These tables cannot be compared, each for its reason.
    pub skipped: BTreeMap<PartName, String>,
    /// These tables were read to their end.
    pub copied: HashSet<PartName>,
    /// A cascade may have changed these tables meanwhile, so a difference in them proves nothing.
    pub cascaded: HashSet<PartName>,
}

pub struct Capture<'a> {
    verification: &'a Verification,
    parts: &'a [ShardTable],
    numbers: HashMap<PartName, usize>,
    view: &'a dyn SinkView,
    pub touched: TouchedKeys,
    captured: Mutex<Captured>,
    maskers: Mutex<Maskers>,
    memory: Arc<MemoryPool>,
    throttle: Arc<Throttle>,
}

impl Captured {
    fn new(verification: &Verification) -> Self {
        let rows = SourceRows::new(&verification.spill_dir, Detail::KeysAndColumns);
        Self {
            rows,
            skipped: BTreeMap::new(),
            copied: HashSet::new(),
            cascaded: HashSet::new(),
        }
    }
}

impl<'a> Capture<'a> {
    pub fn new(
        verification: &'a Verification,
        parts: &'a [ShardTable],
        view: &'a dyn SinkView,
        maskers: Maskers,
    ) -> Self {
        let throttle = Arc::<Throttle>::default();
        throttle.set(verification.pipeline.limits.for_node(1, 1));
        let names = parts
            .iter()
            .map(|part| (part.key_space.clone(), part.table.name.clone()));
        Self {
            verification,
            parts,
            numbers: names.zip(0..).collect(),
            view,
            touched: TouchedKeys::new(verification.reader.clone(), verification.spill_dir.clone()),
            captured: Mutex::new(Captured::new(verification)),
            maskers: Mutex::new(maskers),
            memory: MemoryPool::new(MEMORY),
            throttle,
        }
    }

    pub async fn finish(&self) -> Captured {
        std::mem::replace(&mut *self.captured.lock().await, Captured::new(self.verification))
    }

    /// This method captures one shard until it has caught up, and returns the position that it has reached.
    pub async fn until_caught_up(&self, source: &dyn Source, shard: &str, position: &str) -> Result<String> {
        let Verification {
            pipeline,
            shards,
            spill_dir,
            ..
        } = self.verification;
        let hosts = shards.get(shard).map(|shard| shard.hosts.clone()).unwrap_or_default();
        let task_settings = watch::Sender::new(TaskSettings {
            hosts,
            ..TaskSettings::default()
        });
        let context = Arc::new(TaskContext {
            task_settings: task_settings.subscribe(),
            requirements: Arc::new(requirements_of_comparison(&pipeline.requirements)),
            cluster: String::new(),
            is_owner: false,
            is_transient: false,
            follows_cascades: false,
            schema_provider: None,
            progress: Arc::default(),
            memory: self.memory.share(),
            throttles: [Arc::default(), self.throttle.clone()],
            connecting: Arc::new(Semaphore::new(SHARDS_AT_ONCE)),
            spill_dir: spill_dir.clone(),
        });
        context.throttles[0].set(pipeline.limits.for_shard(shard));
        let (sender, mut batches) = BatchSender::new(context.clone());
        let conditions = shards.get(shard).map(|it| it.filter.clone()).unwrap_or_default();
        let shard_filter = ShardFilter::new(&conditions).map_err(|cause| Error::of(ErrorKind::Config, cause))?;
        let mut own_changes = shard_filter.map(|it| ShardChanges::new(it.into()));
        let gather = async {
            let mut reached = position.to_owned();
            let mut filter = pipeline.requirements.filters.as_ref().and_then(RowFilter::new);
            while !context.progress.read().caught_up
                && let Some(PendingBatch { mut batch, ack }) = batches.recv().await
            {
                if let Some(own_changes) = &mut own_changes {
                    own_changes.apply(&mut batch)?;
                }
                filter.iter_mut().for_each(|filter| filter.apply(&mut batch));
                if let Some(masker) = self.maskers.lock().await.get_mut(shard) {
                    masker.apply(&mut batch);
                }
                self.take(self.verification.key_space(shard), &batch).await?;
                reached = ack.position().to_owned();
                // No source listens to this progress, so the server lets go of nothing.
                ack.complete();
            }
            Ok(reached)
        };
        let outcome = tokio::select! {
            Err(error) = source.capture(Some(position), &sender) => Err(error),
            reached = gather => reached,
        };
        outcome.map_err(|error| error.context(format_args!("shard {shard}")))
    }

    async fn take(&self, key_space: &str, batch: &Batch) -> Result<()> {
        let captured = &mut *self.captured.lock().await;
        let name_of = |table: &TableName| (key_space.to_owned(), table.clone());
        let mut skip = |table: &TableName, why: &str| {
            if self.numbers.contains_key(&name_of(table)) {
                captured.skipped.entry(name_of(table)).or_insert_with(|| why.to_owned());
            }
        };
        let mut refused = Vec::new();
        for (_, event) in &batch.events {
            match event {
                ControlEvent::Unlogged {
                    table,
                    cause: Cause::Cascaded,
                    ..
                } => {
                    captured.cascaded.insert(name_of(table));
                }
                // That is about the comparison's own read, whose touched rows count as in flight.
                ControlEvent::Unlogged {
                    cause: Cause::Repeated, ..
                } => {}
                ControlEvent::Unlogged { table, .. } | ControlEvent::SchemaChange(SchemaChange::Dropped(table)) => {
                    skip(table, CHANGED)
                }
                ControlEvent::CopyFinished(table) => {
                    captured.copied.insert(name_of(table));
                }
                ControlEvent::Refused { table, why } => refused.push((name_of(table), why.explain())),
                _ => {}
            }
        }
        for changes in batch.changes.chunk_by(|a, b| a.table == b.table) {
            let table = batch.table(&changes[0]);
            let Some(&number) = self.numbers.get(&name_of(&table.name)) else {
                continue;
            };
            let known = &self.parts[number].table;
            let fits = match self.view.projection(number) {
                Err(error) => Err(error),
                Ok(_) if changes[0].op != Op::Read => {
                    self.touched.record(self.view, number, known, batch, changes).await
                }
                Ok(_) if !table.has_columns_of(known) => Ok(false),
                Ok(_) => captured
                    .rows
                    .add(self.view, number, 0, batch, changes)
                    .await
                    .map(|()| true),
            };
            match fits {
                Ok(true) => {}
                Ok(false) => skip(&table.name, CHANGED),
                Err(error) if error.is_fatal() => skip(&table.name, &error.explain()),
                Err(error) => return Err(error),
            }
        }
        captured.skipped.extend(refused);
        Ok(())
    }
}

/// The comparison reads the same tables and columns as the task, and needs none of the events that the sink asks for.
fn requirements_of_comparison(of_task: &Requirements) -> Requirements {
    Requirements {
        linger: of_task.linger,
        hides_columns: of_task.hides_columns,
        needs_keys: of_task.needs_keys,
        tables_at_once: of_task.tables_at_once,
        tables: of_task.tables.clone(),
        filters: of_task.filters.clone(),
        defaults: of_task.defaults,
        unused_columns: of_task.unused_columns.clone(),
        hidden_keys: of_task.hidden_keys.clone(),
        ..Requirements::default()
    }
}
