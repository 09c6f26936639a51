//! This module sums up the tables of a pipeline's tasks on this node.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use tailrace_change::{State, TableName};
use tailrace_connector::TaskStats;
use tailrace_coordinator::TaskKey;
use tailrace_coordinator::inspection::{STREAMING, Selection, TableSummary};
use tailrace_proto::{ReadTablesResponse, TableShard};
use tailrace_supervision::contained;
use tokio::time::timeout;

use super::LocalTask;
use crate::task::table_states;

/// A task knows only the tables that have had rows. The sources of this many are asked for the rest, since a question to
/// each of thousands of servers would be an incident of its own.
const SOURCES_ASKED: usize = 8;
/// A source that takes longer goes on by itself, and the next command has its answer.
const LIST_WAIT: Duration = Duration::from_secs(2);
/// A source is asked at most once in this time, however often the command is run.
const LIST_AGE: Duration = Duration::from_secs(30);

pub(super) async fn read(tasks: Vec<Arc<LocalTask>>, selection: &Selection) -> ReadTablesResponse {
    let asked = tasks.iter().take(SOURCES_ASKED).cloned();
    let lists = Vec::from_iter(asked.map(|task| tokio::spawn(contained(list_tables(task)))));
    let _ = timeout(LIST_WAIT, join_all(lists)).await;
    let mut summary = TableSummary::new(selection);
    let (mut shards, mut unlisted_shards) = (Vec::new(), 0);
    for task in tasks {
        let stats = task.setup.task.progress.read();
        // The states are not known until the checkpoint has been read.
        if !stats.has_resumed {
            continue;
        }
        for (table, shard) in tables_of(&task, &stats, selection) {
            summary.add_shard(table.to_string(), shard);
        }
        shards.push(task.setup.shard.clone());
        unlisted_shards += u64::from(!task.listed.lock().is_some_and(|(_, has_answered)| has_answered));
        tokio::task::yield_now().await;
    }
    let mut tables = summary.finish();
    tables.unlisted_shards = unlisted_shards;
    ReadTablesResponse {
        tables: Some(tables),
        shards,
    }
}

async fn list_tables(task: Arc<LocalTask>) {
    let progress = &task.setup.task.progress;
    if task.setup.source.table_source().is_none() || progress.read().host.is_none() {
        return;
    }
    {
        let mut listed = task.listed.lock();
        if listed.is_some_and(|(at, _)| at.elapsed() < LIST_AGE) {
            return;
        }
        *listed = Some((Instant::now(), listed.is_some_and(|(_, has_answered)| has_answered)));
    }
    if let Ok(Ok(tables)) = timeout(LIST_AGE, task.setup.tables()).await {
        progress.list_tables(tables.iter().map(|table| &table.name));
        *task.listed.lock() = Some((Instant::now(), true));
    }
}

fn tables_of(task: &LocalTask, stats: &TaskStats, selection: &Selection) -> BTreeMap<TableName, TableShard> {
    let is_selected = |table: &TableName| selection.includes(&table.database, &table.table);
    let (counts, unread) = task.setup.task.progress.table_counts();
    let seconds = |lag: Option<Duration>| lag.min(stats.lag).map(|lag| lag.as_millis() as f64 / 1000.0);
    let idle = || TableShard {
        shard: task.setup.shard.clone(),
        state: STREAMING.to_owned(),
        lag_seconds: seconds(unread),
        ..TableShard::default()
    };
    let mut tables = BTreeMap::new();
    for count in counts.iter().filter(|count| is_selected(&count.table)) {
        let shard = TableShard {
            rows: count.rows,
            pending_rows: count.pending_rows,
            lag_seconds: seconds(count.oldest_pending.max(unread)),
            ..idle()
        };
        tables.insert(TableName::clone(&count.table), shard);
    }
    let key = TaskKey::new(&selection.pipeline, &task.setup.shard);
    for (status, listed) in table_states(stats, &key).filter(|(status, _)| is_selected(&status.table)) {
        if status.state == State::Diverged && status.table.table == "*" {
            // One state stands for all tables of a source that cannot name them.
            let database = &status.table.database;
            let covered = tables
                .iter_mut()
                .filter(|(table, _)| database == "*" || *database == table.database);
            covered.for_each(|(_, shard)| shard.state.clone_from(&listed.state));
        }
        let shard = tables.entry(status.table.clone()).or_insert_with(idle);
        (shard.state, shard.cause, shard.fix) = (listed.state, listed.cause, listed.fix);
        if status.parked_because.is_some() || status.state == State::Dropped {
            shard.lag_seconds = None;
        }
        if status.state == State::Copying
            && let Ok(index) = counts.binary_search_by(|count| (*count.table).cmp(&status.table))
        {
            shard.copied_rows = Some(counts[index].copied_rows);
            shard.estimated_rows = Some(counts[index].estimated_rows);
        }
    }
    tables
}
