//! Every source meets this contract. A position is JSON of the source's own making, which only that source reads.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::path::Path;
use std::sync::Arc;

use async_trait::async_trait;
use serde_json::Value;
use tailrace_change::{Result, TableColumns, TableDefinition, TableName, TableSchema};

use crate::{BatchSender, Finding, SuccessionSource};

/// The mode says where a task with no checkpoint begins.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum StartMode {
    /// The task copies its tables, so its sink is meant to have every row.
    Copy,
    /// The task reads all that the log holds, and copies nothing.
    Earliest,
    /// The task passes over all that the log holds.
    Latest,
}

/// A source reads one shard. It lives as long as its task, across restarts.
#[async_trait]
pub trait Source: Send + Sync {
    /// This method sends every change after `position`, until it fails or is dropped. It may be dropped at any point.
    /// If the log no longer reaches back to the position, it fails with [`LogGap`](tailrace_change::ErrorKind::LogGap).
    async fn capture(&self, position: Option<&str>, sender: &BatchSender) -> Result<Infallible>;

    /// The sink holds all changes up to this position durably, so the server may let go of them. Only the task's owner
    /// is told, in order, and it may not hear of every position. The method must not wait for the server.
    fn acknowledge(&self, _position: &str) {}

    /// The task has been deleted and has stopped, so the source frees what the server keeps for it. It may be asked
    /// twice, and on any node. It leaves what a cluster other than this one is using.
    async fn retire(&self, _hosts: &[String], _cluster: &str) -> Result<()> {
        Ok(())
    }

    /// The task is not running, so this method updates the metrics of what the server keeps for it.
    async fn meter_server_state(&self, _hosts: &[String]) -> Result<()> {
        Ok(())
    }

    /// This method tries each host as a capture would.
    async fn check(&self, hosts: &[String]) -> Vec<Finding>;

    /// A source without one carries only events, so its pipeline cannot be copied, repaired or verified.
    fn table_source(&self) -> Option<&dyn TableSource> {
        None
    }

    /// Only a source with one can have shards that replace others.
    fn succession(&self) -> Option<&dyn SuccessionSource> {
        None
    }

    /// This method says whether the settings may select this table, or any table of a whole database.
    fn selects(&self, _table: &TableName) -> bool {
        true
    }

    fn start_mode(&self) -> StartMode {
        StartMode::Copy
    }

    /// This method returns the shard's entry in `start_at`, if it has one.
    fn start_at(&self, _hosts: &[String]) -> Option<String> {
        None
    }

    /// This method fails if a task would refuse to begin at that entry.
    fn check_start_at(&self, _hosts: &[String]) -> Result<()> {
        Ok(())
    }

    /// This method returns the ids of the [requests to copy](crate::TaskSettings::copies) that a position has taken.
    fn copies_taken(&self, _position: &str) -> BTreeMap<String, String> {
        BTreeMap::new()
    }

    /// This method returns the ids of the [partial copies](crate::TaskSettings::partial_copies) that a position has taken.
    fn partial_copies_taken(&self, _position: &str) -> BTreeSet<String> {
        BTreeSet::new()
    }

    /// This method returns the [rank](tailrace_change::SourceInfo::rank) that a position has reached.
    fn rank(&self, _position: &str) -> u64 {
        0
    }

    /// This method says whether a task that had reached `from` may miss changes by going on at `to`, or at its usual
    /// start. Only a source without a [`TableSource`] is asked.
    async fn skips_changes(&self, _from: Option<&str>, _to: Option<&str>) -> Result<bool> {
        Ok(true)
    }

    /// This method says in sentences what a reset to the operator's `text` would skip or send again. A fatal error
    /// refuses it.
    async fn preview_reset(
        &self,
        _current: Option<&str>,
        _text: &str,
        _hosts: &[String],
        _spill_dir: &Path,
    ) -> Result<Vec<String>> {
        Ok(vec!["It may skip or repeat changes.".into()])
    }

    /// This method returns the columns of the tables that it would capture now, unless they cannot be known beforehand.
    async fn columns(&self, _hosts: &[String]) -> Result<Option<Vec<TableColumns>>> {
        Ok(None)
    }

    /// This method returns a table's present definition, if the source is a SQL database.
    async fn definition(&self, _hosts: &[String], _table: &TableName) -> Result<Option<TableDefinition>> {
        Ok(None)
    }

    /// This method returns the id by which a database sink would know the server that is being read.
    async fn server_id(&self, _hosts: &[String]) -> Result<Option<String>> {
        Ok(None)
    }
}

/// A source has this if it can list and read its tables. Its capture then serves the sender's [`Scans`](crate::Scans).
/// The crate `tailrace-copy` does that, and has a function for each method here but the first two.
#[async_trait]
pub trait TableSource: Send + Sync {
    /// This method returns the tables that the source would capture now.
    async fn tables(&self, hosts: &[String]) -> Result<Vec<Arc<TableSchema>>>;

    /// A server that lets go of its log at each checkpoint keeps the log from here on, until the result is dropped.
    /// `verify` asks for that before it reads the checkpoints.
    async fn hold_log(&self, _hosts: &[String]) -> Result<Option<Box<dyn Send>>> {
        Ok(None)
    }

    /// This method returns a position like this checkpointed one, from which a capture also copies every table, or
    /// those of a pattern. `verify` runs that capture beside the task's own.
    fn verifying(&self, position: &str, tables: Option<&str>) -> Result<String>;

    /// This method returns a position that goes on from a checkpointed one, and copies every table again in place of
    /// the sink's rows. With no checkpoint it starts at the log's end. Returns `None` if the position cannot be read.
    fn copying_again(&self, position: Option<&str>) -> Option<String>;

    /// This method returns the tables that an edit brings back, which were captured once but not at this position.
    /// `memory` is the source's own, and is kept in the checkpoint through resets.
    async fn returning_tables(&self, position: &str, memory: &mut Value, hosts: &[String]) -> Result<Vec<TableName>>;

    /// This method says whether an edit has changed the choice of tables since this checkpointed position.
    fn has_new_selection(&self, position: &str) -> bool;
}
