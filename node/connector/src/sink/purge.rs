//! `tailrace purge` asks a sink through these to remove a deleted pipeline's bookkeeping, or a retired shard's rows.
//!
//! A purge may be interrupted anywhere, and the shard may then return instead of being purged again. So a sink removes a
//! shard's checkpoint before its first row, or together with it. A shard that returns then copies its tables again.
//! Whatever lists the shard's tables goes last, so that the next purge finds the rest.

use std::collections::BTreeSet;
use std::sync::Arc;

use async_trait::async_trait;
use tailrace_change::{Error, ErrorKind, Result, TableName, TableSchema};

use crate::Checkpointer;

/// The cluster remembers this much of a pipeline that has been deleted.
pub struct DeletedPipeline {
    /// Its plans were numbered in these [series](crate::PendingPlans::series).
    pub series: Vec<String>,
    /// The cluster kept these checkpoints, each with its shard's name.
    pub checkpoints: Vec<(String, String)>,
}

/// No shard of the pipeline writes under this key space any more.
pub struct RetiredShard {
    /// The rows bear this name.
    pub key_space: String,
    /// These shards have written under it.
    pub shards: Vec<String>,
    /// The cluster kept these checkpoints for them.
    pub checkpoints: Vec<String>,
    /// No task of the pipeline runs, and none will start before the purge has ended.
    pub is_paused: bool,
    /// These other pipelines of the cluster write rows under the same name.
    pub namesakes: Vec<String>,
}

/// The node finds a retired shard's rows through the sink's [reader](crate::SinkReader), for a sink that cannot select
/// them by itself.
#[async_trait]
pub trait ShardRowSearch: Send {
    /// The shard is known to have written `tables`. Unless `keys_name_shard`, a row stays if the source of a present
    /// shard has its key.
    async fn delete_rows(
        &mut self,
        tables: BTreeSet<TableName>,
        keys_name_shard: bool,
        deleter: &mut dyn RowDeleter,
        report: &mut PurgeReport,
    ) -> Result<()>;
}

#[async_trait]
pub trait RowDeleter: Send {
    /// The rows are [deletions](crate::SinkView::deletions). They are durably deleted when this method returns.
    async fn delete(&mut self, table: &Arc<TableSchema>, rows: Vec<Vec<u8>>) -> Result<()>;
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum PurgeOutcome {
    /// So many things were removed, or in a dry run would be.
    Removed(u64),
    /// The thing is meant to stay, for this reason.
    Kept(String),
    /// The thing should go, and has not.
    Left(Error),
}

/// A report lists what a purge has done. In a dry run nothing may be changed, and it lists what would be done.
#[derive(Default)]
pub struct PurgeReport {
    pub is_dry_run: bool,
    /// Each outcome comes with the name of what it concerns, as in "checkpoints in topic T".
    pub items: Vec<(String, PurgeOutcome)>,
    /// Another purge may remove more, so whatever leads to the rest must stay.
    pub is_unfinished: bool,
    /// Another cluster or `run` writes these shards now, and may be using their slots.
    pub taken_over: BTreeSet<String>,
}

impl PurgeReport {
    pub fn removed(&mut self, what: impl Into<String>, count: impl TryInto<u64>) {
        match count.try_into().unwrap_or(u64::MAX) {
            0 => {}
            count => self.items.push((what.into(), PurgeOutcome::Removed(count))),
        }
    }

    pub fn kept(&mut self, what: impl Into<String>, why: impl Into<String>) {
        self.items.push((what.into(), PurgeOutcome::Kept(why.into())));
    }

    /// No purge can remove the thing, so the error's fix says how the user can.
    pub fn impossible(&mut self, what: impl Into<String>, why: Error) {
        self.items.push((what.into(), PurgeOutcome::Left(why)));
    }

    /// A later purge may succeed. The usual advice is meant for a task, so it is replaced.
    pub fn failed(&mut self, what: impl Into<String>, mut why: Error) {
        if why.fix == why.kind.advice() || why.kind == ErrorKind::Unavailable {
            why.fix = "Run the purge again once that is mended.".into();
        }
        self.is_unfinished = true;
        self.impossible(what, why);
    }
}

/// This function returns the tables that have a state in the checkpoint. A writer no longer lists one that was dropped,
/// though the sink keeps its rows.
pub fn tables_with_states(checkpoint: &str) -> Vec<TableName> {
    let Ok(resumed) = Checkpointer::resume(Some(checkpoint), None) else {
        return Vec::new();
    };
    let names = resumed.checkpointer.tables.iter().map(|state| state.name.clone());
    names.filter(|name| !name.is_whole_database()).collect()
}
