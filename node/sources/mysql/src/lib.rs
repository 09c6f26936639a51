//! This crate copies a MySQL or MariaDB shard's tables and follows its binlog.
//!
//! [`server`] finds the host to read. [`binlog`] turns its events into committed changes, with [`decode`] for the rows
//! and [`sql`] for the few things that only statements say. [`copy`] lets [`tailrace_copy`] add the tables' rows.
//! [`cascade`] finds the rows that foreign keys change, and [`schema`] says where DDL changes rows. [`executed_set`] and
//! [`position`] say how far all this has come.

mod binlog;
mod cascade;
mod config;
mod connector;
mod copy;
mod decode;
mod executed_set;
mod position;
mod schema;
mod server;
mod sql;
mod start;
mod succession;
mod table_filter;

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use async_trait::async_trait;
use binlog::BinlogReader;
use cascade::Cascades;
pub use config::MysqlConfig;
use config::Start;
use copy::{CopyLog, MysqlTableReader};
use executed_set::ExecutedSet;
use position::Position;
use schema::SchemaSnapshot;
use serde_json::Value;
pub use server::crypto_provider;
use server::{HostFinder, Login, Server};
use tailrace_change::{Result, TableColumns, TableDefinition, TableName, TableSchema};
use tailrace_connector::{BatchSender, Finding, Source, StartMode, SuccessionSource, TableSource};
use tailrace_copy::Copier;
use tailrace_sql::mysql::{read_definition, server_id};
use tokio::sync::watch;

struct MysqlSource {
    config: Arc<MysqlConfig>,
    finder: HostFinder,
    /// The shard held these transactions when this task first reached it.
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
        let copies_additions = start.is_none() && self.config.start == Start::Copy;
        position
            .copy
            .select(position.table_filter(&self.config), copies_additions);
        if start == Some(Start::Copy) {
            position.copy.copy_all(position.table_filter(&self.config), replaces);
        }
        Ok(position)
    }
}

#[async_trait]
impl Source for MysqlSource {
    async fn capture(&self, checkpointed: Option<&str>, sender: &BatchSender) -> Result<Infallible> {
        let replaces = checkpointed.is_some() || sender.task.requirements.mirrors;
        let hosts = sender.task.task_settings.borrow().hosts.clone();
        let connecting = sender.task.turn_to_connect().await;
        let stored = start::beginning(&self.config, &self.finder, &hosts, checkpointed, &sender.task.spill_dir).await?;
        let is_start = matches!(stored, position::Stored::Start(_));
        let mut server = self.finder.find(&hosts, stored.published().as_ref()).await?;
        let flavor = server.flavor();
        let table_filter = server.table_filter();
        let snapshot = SchemaSnapshot::read(&mut server.session, flavor, &table_filter).await?;
        let position = self.starting_position(&mut server, stored, &snapshot, replaces).await?;
        let executed = server.executed_like(&position.executed_set);
        let goal = self.goal.get_or_init(|| executed).clone();
        let (sent, seen) = watch::channel(position.executed_set.clone());
        let host = server.host.clone();
        let identity = server.info.settings.identity().to_owned();
        let mut cascades = self.cascades.lock().await;
        cascades.resume(&sender.task, checkpointed, &position.cascades);
        let mut reader = BinlogReader::start(server, position, goal, sender, &mut cascades, sent).await?;
        reader.await_snapshot(snapshot);
        drop(connecting);
        sender.task.progress.connected(&host.address);
        if is_start && sender.task.requirements.stored_start {
            // The task stores its starting position first. Otherwise a restart could begin later and miss the delete
            // of a row already sent.
            reader.flush().await?;
            sender.task.progress.all_durable().await;
        }

        let mut copier = Copier::new(MysqlTableReader::beside(&reader), self.config.copy);
        let mut log = CopyLog(reader);
        let follow = async {
            loop {
                copier.step(&mut log).await?;
            }
        };
        let error = tokio::select! {
            failed = follow => return failed,
            error = server::watch_host(&host, &identity, &sender.task.progress, seen.clone()) => error,
            error = self.finder.watch(&host.address, sender.task.task_settings.clone(), seen) => error,
        };
        Err(error)
    }

    fn table_source(&self) -> Option<&dyn TableSource> {
        Some(self)
    }

    fn succession(&self) -> Option<&dyn SuccessionSource> {
        Some(self)
    }

    fn selects(&self, table: &TableName) -> bool {
        // No server has yet said whether it folds names.
        [false, true].into_iter().any(|folds_names| {
            let table_filter = self.config.table_filter(folds_names);
            if table.is_whole_database() {
                table_filter.touches(&table.database)
            } else {
                table_filter.matches(table)
            }
        })
    }

    fn start_mode(&self) -> StartMode {
        match self.config.start {
            Start::Copy => StartMode::Copy,
            Start::Earliest => StartMode::Earliest,
            Start::Latest => StartMode::Latest,
        }
    }

    fn start_at(&self, hosts: &[String]) -> Option<String> {
        self.config.start_at.of(hosts).map(|(_, json)| json.to_owned())
    }

    fn check_start_at(&self, hosts: &[String]) -> Result<()> {
        self.config.start_at.require_usable(hosts)
    }

    fn copies_taken(&self, position: &str) -> BTreeMap<String, String> {
        start::checkpointed(position)
            .map(|position| position.copy.requests().clone())
            .unwrap_or_default()
    }

    fn partial_copies_taken(&self, position: &str) -> BTreeSet<String> {
        start::checkpointed(position)
            .map(|position| position.copy.partial_requests().clone())
            .unwrap_or_default()
    }

    fn rank(&self, position: &str) -> u64 {
        start::checkpointed(position).map_or(0, |position| position.executed_set.rank())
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
        schema::list_columns(&mut self.finder.find(hosts, None).await?)
            .await
            .map(Some)
    }

    async fn definition(&self, hosts: &[String], table: &TableName) -> Result<Option<TableDefinition>> {
        let mut server = self.finder.find(hosts, None).await?;
        let (engine, session) = (server.flavor().into(), &mut server.session);
        let doing = format!("read the definition of table {table}");
        let settings = "SET NAMES utf8mb4, sql_mode = '', sql_quote_show_create = 1, time_zone = '+00:00'";
        session.run(&doing, settings).await?;
        let limit = session.slow_query_timeout();
        let reading = async {
            match read_definition(&mut session.conn, engine, table).await {
                // An account that may read only some columns may not see the table's definition.
                Err(mysql_async::Error::Server(error)) if error.code == 1142 => Ok(None),
                outcome => outcome.map(Some),
            }
        };
        session.host.within(limit, &doing, reading).await
    }

    async fn server_id(&self, hosts: &[String]) -> Result<Option<String>> {
        let mut server = self.finder.find(hosts, None).await?;
        let sql = format!("SELECT {}", server_id(server.flavor().into()));
        server.session.first("read its id", &sql).await
    }
}

#[async_trait]
impl TableSource for MysqlSource {
    async fn tables(&self, hosts: &[String]) -> Result<Vec<Arc<TableSchema>>> {
        copy::describe(self.finder.find(hosts, None).await?).await
    }

    fn verifying(&self, position: &str, tables: Option<&str>) -> Result<String> {
        let position::Stored::At(mut position) = position::Stored::parse(position)? else {
            return Err(tailrace_copy::copy_is_unfinished());
        };
        let table_filter = position.table_filter(&self.config);
        let folds_names = position.folds_names;
        position.copy.begin_verifying(table_filter, tables, folds_names)?;
        // All of a transaction that was sent in part is in flight.
        position.partial.clear();
        Ok(position.to_json())
    }

    fn copying_again(&self, position: Option<&str>) -> Option<String> {
        let Some(position) = position else {
            return position::parse_reset("copy").ok();
        };
        let mut position = start::checkpointed(position)?;
        let table_filter = position.table_filter(&self.config);
        position.copy.begin_copying_again(table_filter);
        Some(position.to_json())
    }

    async fn returning_tables(&self, position: &str, memory: &mut Value, hosts: &[String]) -> Result<Vec<TableName>> {
        let Some(position) = start::checkpointed(position) else {
            return Ok(Vec::new());
        };
        let present = position.present_patterns(&self.config);
        position
            .copy
            .returning_tables(&present, memory, self.tables(hosts))
            .await
    }

    fn has_new_selection(&self, position: &str) -> bool {
        let Some(position) = start::checkpointed(position) else {
            return false;
        };
        position
            .copy
            .has_new_selection(&position.present_patterns(&self.config))
    }
}
