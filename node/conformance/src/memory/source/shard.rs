//! A task calls these methods for its shard.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::num::NonZeroU8;
use std::sync::Arc;

use async_trait::async_trait;
use parking_lot::Mutex;
use serde_json::Value;
use tailrace_change::{Batch, Error, ErrorKind, Result, TableColumns, TableName, TableSchema};
use tailrace_connector::{BatchSender, Finding, Source, TableSource};
use tailrace_copy::{ChangeLog, Copier, CopyOptions};

use super::log::MemoryLog;
use super::reader::MemoryReader;
use super::{Database, MemorySourceConfig, Position};

pub struct MemorySource {
    config: Arc<MemorySourceConfig>,
    /// Acknowledgements go to the host that was read last.
    host: Mutex<Option<Arc<Database>>>,
}

impl MemorySource {
    pub fn new(config: Arc<MemorySourceConfig>) -> Self {
        Self {
            config,
            host: Mutex::default(),
        }
    }

    fn connect(&self, hosts: &[String]) -> Result<Arc<Database>> {
        let address = hosts
            .first()
            .ok_or_else(|| Error::of(ErrorKind::Config, "the shard has no host"))?;
        Database::connect(address, &self.config.password.reveal("source.password")?)
    }

    fn starting_position(&self, stored: Option<&str>, sender: &BatchSender) -> Result<Position> {
        let patterns = &self.config.patterns;
        let mut position = stored.map(Position::parse).transpose()?.unwrap_or_default();
        position.copy.select(patterns.clone(), stored.is_some());
        if stored.is_none() {
            position
                .copy
                .copy_all(patterns.clone(), sender.task.requirements.mirrors);
        }
        Ok(position)
    }
}

#[async_trait]
impl Source for MemorySource {
    async fn capture(&self, stored: Option<&str>, sender: &BatchSender) -> Result<Infallible> {
        let hosts = sender.task.task_settings.borrow().hosts.clone();
        let database = self.connect(&hosts)?;
        *self.host.lock() = Some(database.clone());
        sender.task.progress.connected(&hosts[0]);

        let position = self.starting_position(stored, sender)?;
        let is_new_start = position.offset.is_none();
        let mut log = MemoryLog::open(self.config.clone(), database.clone(), position, sender)?;
        if is_new_start && sender.task.requirements.stored_start {
            // Otherwise a second start could begin later, and miss the delete of a row that this one has sent.
            log.send(Batch::default()).await?;
            sender.task.progress.all_durable().await;
        }
        let options = CopyOptions {
            connections: NonZeroU8::MIN,
            chunk_rows: self.config.chunk_rows,
        };
        let mut copier = Copier::new(MemoryReader(database), options);
        loop {
            copier.step(&mut log).await?;
        }
    }

    fn acknowledge(&self, position: &str) {
        let offset = Position::parse(position).ok().and_then(|position| position.offset);
        if let (Some(database), Some(offset)) = (&*self.host.lock(), offset) {
            database.acknowledge(offset);
        }
    }

    async fn retire(&self, hosts: &[String], _cluster: &str) -> Result<()> {
        self.connect(hosts)?.retire();
        Ok(())
    }

    async fn check(&self, hosts: &[String]) -> Vec<Finding> {
        let finding = match self.connect(hosts) {
            Ok(_) => Finding::ok("source", "its host answers"),
            Err(error) => Finding::fail("source", error),
        };
        vec![finding]
    }

    fn table_source(&self) -> Option<&dyn TableSource> {
        Some(self)
    }

    fn selects(&self, table: &TableName) -> bool {
        let patterns = &self.config.patterns;
        if table.is_whole_database() {
            patterns.touches(&table.database)
        } else {
            patterns.matches(table)
        }
    }

    fn copies_taken(&self, position: &str) -> BTreeMap<String, String> {
        Position::parse(position)
            .map(|position| position.copy.requests().clone())
            .unwrap_or_default()
    }

    fn rank(&self, position: &str) -> u64 {
        Position::parse(position)
            .ok()
            .and_then(|position| position.offset)
            .unwrap_or(0)
    }

    async fn columns(&self, hosts: &[String]) -> Result<Option<Vec<TableColumns>>> {
        let describe = |table: &Arc<TableSchema>| TableColumns {
            name: table.name.clone(),
            columns: table.columns.iter().map(|column| column.name.clone()).collect(),
            computed: Vec::new(),
            is_partial: false,
        };
        Ok(Some(self.tables(hosts).await?.iter().map(describe).collect()))
    }
}

#[async_trait]
impl TableSource for MemorySource {
    async fn tables(&self, hosts: &[String]) -> Result<Vec<Arc<TableSchema>>> {
        let mut tables = vec![self.connect(hosts)?.schema()];
        tables.retain(|table| self.selects(&table.name));
        Ok(tables)
    }

    fn verifying(&self, position: &str, tables: Option<&str>) -> Result<String> {
        let mut position = Position::parse(position)?;
        position
            .copy
            .begin_verifying(self.config.patterns.clone(), tables, false)?;
        Ok(position.to_json())
    }

    fn copying_again(&self, position: Option<&str>) -> Option<String> {
        let mut position = position.map(Position::parse).transpose().ok()?.unwrap_or_default();
        position.copy.begin_copying_again(self.config.patterns.clone());
        Some(position.to_json())
    }

    async fn returning_tables(&self, position: &str, memory: &mut Value, hosts: &[String]) -> Result<Vec<TableName>> {
        // A reset may be the way past a position that cannot be read.
        let Ok(position) = Position::parse(position) else {
            return Ok(Vec::new());
        };
        position
            .copy
            .returning_tables(&self.config.patterns, memory, self.tables(hosts))
            .await
    }

    fn has_new_selection(&self, position: &str) -> bool {
        Position::parse(position).is_ok_and(|position| position.copy.has_new_selection(&self.config.patterns))
    }
}
