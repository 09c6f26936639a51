//! Copies a MySQL or MariaDB shard's tables and follows its binlog.
//!
//! [`server`] finds the host to read. [`binlog`] turns its events into committed changes, with [`decode`] for the rows
//! and [`sql`] for the few things that only statements say. [`copy`] weaves the tables' rows into that stream.
//! [`schema`] says where DDL changes rows. [`executed_set`] and [`position`] say how far all this has come.

mod binlog;
mod cascade;
mod config;
mod connector;
mod copy;
mod decode;
mod executed_set;
mod former_filters;
mod position;
mod schema;
mod server;
mod sql;
mod start;
mod table_filter;

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use async_trait::async_trait;
use binlog::BinlogReader;
use cascade::Cascades;
pub use config::MysqlConfig;
use config::Start;
use copy::Copier;
use executed_set::ExecutedSet;
use former_filters::FormerFilters;
use position::Position;
use schema::SchemaSnapshot;
use serde_json::Value;
use server::{HostFinder, Login, Server};
pub use server::{SurveyedTable, survey};
use tailrace_change::{Error, Result, TableColumns, TableName, TableSchema};
use tailrace_connector::{BatchSender, Finding, Source};
use tailrace_settings::Pattern;
use tokio::sync::watch;

struct MysqlSource {
    config: Arc<MysqlConfig>,
    finder: HostFinder,
    /// What the shard held when this task first reached it.
    goal: OnceLock<ExecutedSet>,
    cascades: tokio::sync::Mutex<Cascades>,
}

impl MysqlSource {
    fn new(config: Arc<MysqlConfig>) -> Self {
        Self {
            finder: HostFinder::new(Login::new(config.clone())),
            config,
            goal: OnceLock::new(),
            cascades: Default::default(),
        }
    }

    async fn starting_position(
        &self,
        server: &mut Server,
        stored: position::Stored,
        snapshot: &SchemaSnapshot,
        replaces: bool,
    ) -> Result<Position> {
        let (mut position, start) = match stored {
            position::Stored::At(position) => (*position, None),
            position::Stored::Start(Start::Earliest) => {
                (Position::new(server.earliest().await?), Some(Start::Earliest))
            }
            position::Stored::Start(start) => (Position::new(server.info.executed.clone()), Some(start)),
        };
        position.folds_names = server.info.settings.folds_names();
        // A task that has run before judges such names only once its log has caught up, since the log may show a tool.
        if position.fingerprint.is_none() {
            let found = position.schema.listed_lookalikes(&server.table_filter(), snapshot);
            position.schema.lookalikes.extend(found);
        }
        position.copy.select(position.table_filter(&self.config), start.is_none() && self.config.start == Start::Copy);
        if start == Some(Start::Copy) {
            position.copy.copy_all(position.table_filter(&self.config), replaces);
        }
        Ok(position)
    }
}

#[async_trait]
impl Source for MysqlSource {
    async fn capture(&self, stored: Option<&str>, sender: &BatchSender) -> Result<Infallible> {
        let replaces = stored.is_some() || sender.task.requirements.mirrors;
        let checkpointed = stored;
        let hosts = sender.task.task_settings.borrow().hosts.clone();
        let connecting = sender.task.turn_to_connect().await;
        let stored = start::beginning(&self.config, &self.finder, &hosts, stored, &sender.task.spill_dir).await?;
        let is_start = matches!(stored, position::Stored::Start(_));
        let mut server = self.finder.find(&hosts, stored.published().as_ref()).await?;
        let (flavor, table_filter) = (server.flavor(), server.table_filter());
        let snapshot = SchemaSnapshot::read(&mut server.session, flavor, &table_filter).await?;
        let position = self.starting_position(&mut server, stored, &snapshot, replaces).await?;
        let executed = server.executed_like(&position.executed_set);
        let goal = self.goal.get_or_init(|| executed).clone();
        let (sent, seen) = watch::channel(position.executed_set.clone());
        let (host, identity) = (server.host.clone(), server.info.settings.identity().to_owned());
        let mut cascades = self.cascades.lock().await;
        cascades.resume(&sender.task, checkpointed, &position.cascades);
        let mut reader = BinlogReader::start(server, position, goal, sender, &mut cascades, sent).await?;
        reader.await_snapshot(snapshot);
        drop(connecting);
        sender.task.progress.connected(&host.address);
        if is_start && sender.task.requirements.stored_start {
            // Or a second start would choose a later place, and miss the delete of a row that the first had sent.
            reader.flush().await?;
            sender.task.progress.all_durable().await;
        }

        let follow = async {
            let mut copier = Copier::new(host.clone());
            loop {
                copier.step(&mut reader).await?;
            }
        };
        let error = tokio::select! {
            failed = follow => return failed,
            error = server::watch_host(&host, &identity, &sender.task.progress, seen.clone()) => error,
            error = self.finder.watch(&host.address, sender.task.task_settings.clone(), seen) => error,
        };
        Err(error)
    }

    fn verifying(&self, position: &str, tables: Option<&str>) -> Result<String> {
        let mut position = match position::Stored::parse(position)? {
            position::Stored::At(position) if !position.copy.is_active() => position,
            _ => return Err(Error::lasting("its copy is not finished", "Verify once it is.")),
        };
        let mut table_filter = position.table_filter(&self.config);
        position.copy.select(table_filter.clone(), false);
        if let Some(tables) = tables {
            let pattern = Pattern::try_from(tables.to_owned()).map_err(|cause| Error::lasting(cause, "Correct it."))?;
            table_filter.include = vec![if position.folds_names { pattern.in_lower_case() } else { pattern }];
        }
        position.copy.copy_all(table_filter, true);
        // All of a transaction that was sent in part is in flight.
        position.partial.clear();
        Ok(position.to_json())
    }

    fn selects(&self, table: &TableName) -> bool {
        // No server has yet said whether it folds names.
        [false, true].into_iter().any(|folds_names| {
            let table_filter = self.config.table_filter(folds_names);
            if table.table.is_empty() { table_filter.touches(&table.database) } else { table_filter.matches(table) }
        })
    }

    fn copies_at_start(&self) -> bool {
        self.config.start == Start::Copy
    }

    fn starts_at_end(&self) -> bool {
        self.config.start == Start::Latest
    }

    fn start_at(&self, hosts: &[String]) -> Option<String> {
        self.config.start_at.of(hosts).map(|(_, json)| json.to_owned())
    }

    fn check_start_at(&self, hosts: &[String]) -> Result<()> {
        self.config.start_at.require_usable(hosts)
    }

    fn copying_again(&self, position: Option<&str>) -> Option<String> {
        let Some(position) = position else { return position::parse_reset("copy").ok() };
        let mut position = start::checkpointed(position)?;
        position.copy.select(position.table_filter(&self.config), false);
        position.copy.queues.clear();
        position.copy.tables.clear();
        position.copy.copy_all(position.table_filter(&self.config), true);
        Some(position.to_json())
    }

    fn copies_taken(&self, position: &str) -> BTreeMap<String, String> {
        start::checkpointed(position).map(|position| position.copy.requests().clone()).unwrap_or_default()
    }

    fn rank(&self, position: &str) -> u64 {
        start::checkpointed(position).map_or(0, |position| position.executed_set.rank())
    }

    async fn returning_tables(&self, position: &str, memory: &mut Value, hosts: &[String]) -> Result<Vec<TableName>> {
        let last = start::checkpointed(position).and_then(|position| position.filter_before_edit(&self.config));
        let Some(last) = last else { return Ok(Vec::new()) };
        let mut former: FormerFilters = serde_json::from_value(memory.clone()).unwrap_or_default();
        let tables = if former.is_empty() { Vec::new() } else { self.tables(hosts).await? };
        let names = tables.iter().map(|table| &table.name);
        let returning = names.filter(|name| !last.matches(name) && former.matches(name)).cloned().collect();
        former.add(last);
        *memory = serde_json::json!(former);
        Ok(returning)
    }

    fn has_new_selection(&self, position: &str) -> bool {
        start::checkpointed(position).is_some_and(|position| position.filter_before_edit(&self.config).is_some())
    }

    fn lists_tables(&self) -> bool {
        true
    }

    async fn preview_reset(
        &self,
        current: Option<&str>,
        text: &str,
        hosts: &[String],
        spill_dir: &Path,
    ) -> Result<Vec<String>> {
        start::preview_reset(&self.config, &self.finder, hosts, current, text, spill_dir).await
    }

    async fn check(&self, hosts: &[String]) -> Vec<Finding> {
        server::check(&Login::new(self.config.clone()), hosts).await
    }

    async fn columns(&self, hosts: &[String]) -> Result<Option<Vec<TableColumns>>> {
        schema::list_columns(&mut self.finder.find(hosts, None).await?).await.map(Some)
    }

    async fn tables(&self, hosts: &[String]) -> Result<Vec<Arc<TableSchema>>> {
        copy::describe(self.finder.find(hosts, None).await?).await
    }
}
