//! This crate copies a PostgreSQL shard's tables and follows its logical replication stream.
//!
//! [`wire`] speaks the protocol. [`start`] finds the primary, checks its history and takes the [`slot`]. [`stream`] turns
//! pgoutput's messages into changes, and [`copy`] lets [`tailrace_copy`] add the tables' rows. Both get values as text,
//! which [`decode`] reads. PostgreSQL logs no DDL, so [`catalog`] finds it by comparing the catalog with what it was.

mod catalog;
mod check;
mod config;
mod connector;
mod copy;
mod decode;
mod inspector;
mod lsn;
mod position;
mod slot;
mod snapshot;
mod start;
mod stream;
mod wire;

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::sync::Arc;

use async_trait::async_trait;
use catalog::Catalog;
pub use config::PostgresConfig;
use config::Start;
use copy::PostgresTableReader;
use position::{Position, Stored};
use serde_json::Value;
use slot::Slot;
use stream::Log;
use tailrace_change::{Error, ErrorKind, Result, TableColumns, TableDefinition, TableName, TableSchema};
use tailrace_connector::{BatchSender, Finding, Source, StartMode, TableSource};
use tailrace_copy::{ChangeLog, Copier};
use tailrace_sql::postgres::{SERVER_ID, definition_query};
use tokio::sync::watch;
use wire::Login;

struct PostgresSource {
    config: Arc<PostgresConfig>,
    login: Arc<Login>,
    shard: String,
    slot: Slot,
    /// The sink holds all up to this position durably.
    acknowledged: watch::Sender<String>,
}

impl PostgresSource {
    fn new(config: Arc<PostgresConfig>, shard: &str) -> Self {
        Self {
            login: Login::new(config.clone()),
            shard: shard.to_owned(),
            slot: Slot::of(&config, shard),
            acknowledged: watch::Sender::default(),
            config,
        }
    }

    async fn catalog(&self, hosts: &[String]) -> Result<Catalog> {
        let (_, mut connection) = start::find_primary(&self.login, hosts).await?;
        Catalog::read(&mut connection).await
    }
}

#[async_trait]
impl Source for PostgresSource {
    async fn capture(&self, checkpointed: Option<&str>, sender: &BatchSender) -> Result<Infallible> {
        let task = &sender.task;
        // An earlier attempt's position may belong to another history, so only this attempt's are reported.
        let acknowledged = self.acknowledged.subscribe();
        let connecting = task.turn_to_connect().await;
        let started = start::start(self, checkpointed, task).await?;
        drop(connecting);
        let (host, inspector, slot) = (started.host.clone(), started.inspector.clone(), started.slot.clone());
        task.progress.connected(&host.address);

        let (mut log, feedback) = Log::open(started, sender);
        let mut copier = Copier::new(PostgresTableReader::beside(&log), self.config.copy);
        let follow = async {
            log.send_start().await?;
            if task.requirements.stored_start && log.state().is_active() {
                // Otherwise a second start could begin later, and miss the delete of a row that this one has sent.
                task.progress.all_durable().await;
            }
            loop {
                copier.step(&mut log).await?;
            }
        };
        let mut settings = task.task_settings.clone();
        let is_unlisted = async {
            settings
                .wait_for(|now| !now.hosts.iter().any(|it| **it == *host.address))
                .await
                .is_ok()
        };
        tokio::select! {
            biased;
            Err(error) = feedback.run(acknowledged) => Err(error),
            failed = follow => failed,
            Err(error) = slot.report_retained_wal(&inspector, &self.config.pipeline, &self.shard), if task.is_owner => Err(error),
            true = is_unlisted => Err(Error::of(ErrorKind::Interrupted, format!("{} is no longer among the shard's hosts", host.address))),
        }
    }

    fn acknowledge(&self, position: &str) {
        self.acknowledged.send_modify(|last| position.clone_into(last));
    }

    /// A standby's synchronised copy of the slot goes by itself.
    async fn retire(&self, hosts: &[String], cluster: &str) -> Result<()> {
        let dropping = async {
            let (_, mut connection) = start::find_primary(&self.login, hosts).await?;
            if self.slot.is_read_by_other_cluster(&mut connection, cluster).await? {
                tracing::warn!(
                    "replication slot {} stays, since another cluster reads it",
                    self.slot.name
                );
                return Ok(());
            }
            self.slot.take_from_former_owner(&mut connection).await?;
            self.slot.drop_if_present(&mut connection).await
        };
        dropping.await.map_err(|error| Error {
            fix: format!("{} Or drop it yourself: {}", error.fix, self.slot.drop_statement()),
            ..error.context(format_args!(
                "replication slot {} is still there, and keeps WAL",
                self.slot.name
            ))
        })
    }

    async fn meter_server_state(&self, hosts: &[String]) -> Result<()> {
        let (_, mut connection) = start::find_primary(&self.login, hosts).await?;
        self.slot
            .meter(&mut connection, &self.config.pipeline, &self.shard)
            .await
    }

    async fn check(&self, hosts: &[String]) -> Vec<Finding> {
        check::check(&Login::new(self.config.clone()), &self.slot, hosts).await
    }

    fn table_source(&self) -> Option<&dyn TableSource> {
        Some(self)
    }

    fn selects(&self, table: &TableName) -> bool {
        if table.is_whole_database() {
            self.config.patterns.touches(&table.database)
        } else {
            self.config.patterns.matches(table)
        }
    }

    fn start_mode(&self) -> StartMode {
        match self.config.start {
            Start::Copy => StartMode::Copy,
            Start::Earliest => StartMode::Earliest,
            Start::Latest => StartMode::Latest,
        }
    }

    fn start_at(&self, _: &[String]) -> Option<String> {
        self.config.start_at.get(&self.shard).cloned()
    }

    fn copies_taken(&self, position: &str) -> BTreeMap<String, String> {
        Position::parse(position).map_or_else(BTreeMap::new, |position| position.copy.requests().clone())
    }

    fn partial_copies_taken(&self, position: &str) -> BTreeSet<String> {
        Position::parse(position).map_or_else(BTreeSet::new, |position| position.copy.partial_requests().clone())
    }

    fn rank(&self, position: &str) -> u64 {
        Position::parse(position).map_or(0, |position| position.commit.0)
    }

    async fn columns(&self, hosts: &[String]) -> Result<Option<Vec<TableColumns>>> {
        let catalog = self.catalog(hosts).await?;
        Ok(Some(
            catalog.tables.values().map(|table| table.column_names()).collect(),
        ))
    }

    async fn definition(&self, hosts: &[String], table: &TableName) -> Result<Option<TableDefinition>> {
        let (_, mut connection) = start::find_primary(&self.login, hosts).await?;
        connection
            .json("read a table's definition", &definition_query(table))
            .await
    }

    async fn server_id(&self, hosts: &[String]) -> Result<Option<String>> {
        let (_, mut connection) = start::find_primary(&self.login, hosts).await?;
        let [id] = connection.row("read its id", &format!("SELECT {SERVER_ID}")).await?;
        Ok(Some(id))
    }
}

#[async_trait]
impl TableSource for PostgresSource {
    async fn tables(&self, hosts: &[String]) -> Result<Vec<Arc<TableSchema>>> {
        let catalog = self.catalog(hosts).await?;
        Ok(catalog
            .tables
            .values()
            .map(|table| catalog.schema_of(table).into())
            .collect())
    }

    async fn hold_log(&self, hosts: &[String]) -> Result<Option<Box<dyn Send>>> {
        let (_, mut connection) = start::find_primary(&self.login, hosts).await?;
        self.slot.hold(&mut connection).await?;
        Ok(Some(Box::new(connection)))
    }

    fn verifying(&self, position: &str, tables: Option<&str>) -> Result<String> {
        let Stored::At(mut position) = Stored::parse(position)? else {
            return Err(tailrace_copy::copy_is_unfinished());
        };
        position
            .copy
            .begin_verifying(self.config.patterns.clone(), tables, false)?;
        // The rows that await a look-up are in flight, and so is all of a transaction that was sent in part.
        position.lsn = position.replay_from.take().unwrap_or(position.lsn);
        position.partial = None;
        Ok(position.to_json())
    }

    fn copying_again(&self, position: Option<&str>) -> Option<String> {
        let Some(position) = position else {
            return position::parse_reset("copy").ok();
        };
        let mut position = Position::parse(position)?;
        position.copies_all = true;
        position.copy.begin_copying_again(self.config.patterns.clone());
        Some(position.to_json())
    }

    async fn returning_tables(&self, position: &str, memory: &mut Value, hosts: &[String]) -> Result<Vec<TableName>> {
        let Some(position) = Position::parse(position) else {
            return Ok(Vec::new());
        };
        position
            .copy
            .returning_tables(&self.config.patterns, memory, self.tables(hosts))
            .await
    }

    fn has_new_selection(&self, position: &str) -> bool {
        Position::parse(position).is_some_and(|position| position.copy.has_new_selection(&self.config.patterns))
    }
}
