//! The catalog knows a writer's tables in the target, and makes or alters each so that it takes the source's rows.

mod alignment;
mod altering;
mod ddl;
mod design;
mod events;
mod fitting;
mod loosening;
mod record;
mod replay;
mod triggers;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

pub use alignment::Depth;
pub use record::Record;
use record::Records;
pub use replay::Intents;
use tailrace_change::{Cause, Error, ErrorKind, Result, TableDefinition, TableName, TableSchema, TableStates};
use tailrace_connector::{Inherited, KeySpace, PipelineInfo, Progress, Source, StartMode, TaskContext};

use crate::config::{Settings, ShardColumn};
use crate::layout::{Layout, Place};
use crate::session::Session;

const DESCRIBED_AT_ONCE: usize = 100;

/// The inner error stops only the table.
pub type Fit = Result<Result<Arc<Layout>, Error>>;

pub struct Catalog {
    pub session: Session,
    settings: Arc<Settings>,
    key_space: KeySpace,
    shard_column: ShardColumn,
    shares_target: bool,
    progress: Arc<Progress>,
    pub source: Option<(Arc<dyn Source>, Arc<TaskContext>)>,
    /// The source's server has this id, once it has been asked.
    origin: Option<String>,
    records: Records,
    layouts: HashMap<Place, Arc<Layout>>,
    /// These tables of the present batch have been described ahead.
    described: HashMap<TableName, TableDefinition>,
    pub intents: Intents,
    /// These tables need a repair, and the table states do not say so yet.
    pub repairs: Vec<(TableName, Cause)>,
    triggers_checked: Instant,
}

impl Catalog {
    pub async fn load(
        session: Session,
        pipeline: &PipelineInfo,
        key_space: KeySpace,
        progress: Arc<Progress>,
        intents: Intents,
    ) -> Result<Self> {
        let settings = session.server.target.settings.clone();
        Ok(Self {
            records: Records::load(&session).await?,
            shard_column: settings.shard_column(pipeline, &session.ledger.shard),
            shares_target: settings.shares_target(pipeline, &session.ledger.shard),
            key_space,
            settings,
            session,
            progress,
            source: None,
            origin: None,
            layouts: HashMap::new(),
            described: HashMap::new(),
            intents,
            repairs: Vec::new(),
            triggers_checked: Instant::now(),
        })
    }

    pub async fn inherit(&mut self, predecessors: &[Inherited]) -> Result<()> {
        self.records
            .inherit(&self.session, &self.key_space.name, predecessors)
            .await
    }

    fn place(&self, table: &TableName, shard: Option<&String>) -> Place {
        Place {
            table: self.settings.target_name(table),
            shard: shard.unwrap_or(&self.key_space.name).clone(),
        }
    }

    pub fn place_of(&self, schema: &TableSchema) -> Place {
        self.place(&schema.name, schema.shard.as_ref())
    }

    /// This method returns the last layout of a place, which may be that of another version of its table.
    pub fn last_layout(&self, place: &Place) -> Option<&Arc<Layout>> {
        self.layouts.get(place)
    }

    /// A new writer needs each table's definition, and asks for many in one round trip.
    pub async fn describe_ahead(&mut self, schemas: &[Arc<TableSchema>]) -> Result<()> {
        let is_due =
            |place: &Place| !self.layouts.contains_key(place) && self.records.get(place).is_some_and(Record::is_known);
        let due = schemas
            .iter()
            .map(|schema| self.place_of(schema))
            .filter(is_due)
            .map(|place| place.table);
        let due = Vec::from_iter(due.take(DESCRIBED_AT_ONCE));
        if due.len() > 1 {
            let definitions = self.session.server.describe_many(&due).await?;
            self.described = due.into_iter().zip(definitions).collect();
        }
        Ok(())
    }

    pub fn forget_described(&mut self) {
        self.described.clear();
    }

    /// This layout serves only to delete all of a shard's rows. There is none if another table has the place.
    pub fn bare_layout(&self, schema: &Arc<TableSchema>) -> Option<Arc<Layout>> {
        let place = self.place_of(schema);
        let is_own = self
            .records
            .get(&place)
            .is_none_or(|record| record.source == schema.name);
        let nothing = TableDefinition::absent(self.session.dialect.0);
        is_own.then(|| {
            Arc::new(Layout::new(
                self.session.dialect,
                schema,
                place,
                self.shard_column,
                &nothing,
            ))
        })
    }

    pub fn is_whole(&self, place: &Place) -> bool {
        self.records.get(place).is_some_and(|record| record.is_whole)
    }

    pub fn task(&self) -> Option<&TaskContext> {
        self.source.as_ref().map(|(_, task)| &**task)
    }

    /// The target is meant to have all of the source's rows.
    pub fn takes_all_rows(&self) -> bool {
        self.task()
            .is_none_or(|task| task.requirements.filters.is_none() && !task.requirements.events_only)
    }

    /// The target's foreign keys do what those of a MySQL source have done.
    pub fn cascades_natively(&self) -> bool {
        !self.session.dialect.is_postgres() && self.shard_column == ShardColumn::None && self.takes_all_rows()
    }

    pub fn has_native_cascades(&self, table: &TableName) -> bool {
        let layout = self.layouts.get(&self.place(table, None));
        self.cascades_natively() && layout.is_some_and(|layout| layout.has_foreign_keys())
    }

    fn copies(&self) -> bool {
        self.source
            .as_ref()
            .is_none_or(|(source, _)| source.start_mode() == StartMode::Copy)
    }

    async fn definition(&self, schema_name: &TableName) -> Result<Option<TableDefinition>> {
        let Some((source, task)) = &self.source else {
            return Ok(None);
        };
        let hosts = task.task_settings.borrow().hosts.clone();
        source.definition(&hosts, schema_name).await
    }

    /// Each transaction names the source's server, so that a pipeline in the other direction can pass over it.
    pub async fn learn_origin(&mut self) -> Result<()> {
        if let (None, Some((source, task))) = (&self.origin, &self.source) {
            let hosts = task.task_settings.borrow().hosts.clone();
            let origin = source.server_id(&hosts).await?.unwrap_or_default();
            self.session.set_origin(&origin);
            self.origin = Some(origin);
        }
        Ok(())
    }

    /// This method returns the columns of each unique key that the source's table has now.
    pub async fn source_uniques(&self, schema: &TableSchema) -> Result<Vec<Vec<String>>> {
        let is_plain = |name: &String| {
            schema
                .columns
                .iter()
                .enumerate()
                .any(|(at, it)| it.name == *name && !schema.masked.contains(&at))
        };
        let constraints = self
            .definition(&schema.name)
            .await?
            .map(|it| it.constraints)
            .unwrap_or_default();
        let uniques = constraints.into_iter().filter(|it| it.is_unique()).map(|it| it.columns);
        Ok(uniques
            .filter(|columns| !columns.is_empty() && columns.iter().all(is_plain))
            .collect())
    }

    pub fn repair(&mut self, table: &TableName) {
        self.repairs.push((table.clone(), Cause::ChangedInSink));
    }

    pub fn report_difference(&mut self, table: &TableName, how: &str) {
        let cause = format!("table {table} was changed in the target: {how}");
        let fix = "Let nothing but the pipeline write to the target. `tailrace verify PIPELINE` shows what differs.";
        self.progress.warn_of_event(Error::new(ErrorKind::Corrupt, cause, fix));
        self.repair(table);
    }

    /// This method returns the tables whose repair was called for just before a crash.
    pub fn take_lost_tables(&mut self) -> Vec<TableName> {
        let lost = self.records.iter().filter(|(_, record)| record.needs_repair);
        let lost = Vec::from_iter(lost.map(|(_, record)| record.source.clone()));
        self.records
            .edit(|record| record.needs_repair, |record| record.needs_repair = false);
        lost
    }

    /// These statements belong in the transaction of the checkpoint that is being sealed.
    pub fn take_statements(&mut self) -> Vec<String> {
        let mut statements = self.records.take_statements(&self.session);
        statements.extend(
            self.intents
                .take_settled()
                .map(|left| self.session.ledger.store_intents(&left)),
        );
        statements
    }

    /// This method tries again what the target has refused of these tables' definitions.
    pub async fn align_deferred(&mut self, is_due: impl Fn(&TableName) -> bool, states: &TableStates) -> Result<()> {
        let is_unaligned = |layout: &&Arc<Layout>| {
            self.records
                .get(&layout.place)
                .is_some_and(|it| it.is_unaligned && !it.is_dropped)
        };
        let schemas = Vec::from_iter(
            self.layouts
                .values()
                .filter(is_unaligned)
                .map(|layout| layout.schema.clone()),
        );
        for schema in schemas
            .iter()
            .filter(|it| is_due(&it.name) && states.get(&it.name).is_none())
        {
            // The table took its rows before, and the next row says if it no longer does.
            drop(
                self.fit(schema, Depth::Full, fitting::Occasion::Settled, states)
                    .await?,
            );
        }
        Ok(())
    }
}
