//! Notices are a task's table states and warnings. This module limits how much of them travels and is stored, and
//! groups those of many tasks.

use std::{cmp::Reverse, collections::BTreeMap};

use tailrace_proto::{DIVERGED, DROPPED, Notices, TableGroup, TableState, Task, Warning, table_state_rank};

/// The tasks in one message of a node share this many entries for their tables.
const TABLES_IN_MESSAGE: usize = 3000;
/// Each task gets this many entries however full the message is, and the cluster's state keeps as many.
pub(crate) const TABLES_KEPT: usize = 5;

/// This function returns how many tables each task of a message may list, if `tasks` of them have any.
pub(crate) fn share(tasks: usize) -> usize {
    (TABLES_IN_MESSAGE / tasks.max(1)).max(TABLES_KEPT)
}

/// This function returns the first `limit` tables and the `wanted` one, with the counts of all.
pub(crate) fn cut(notices: &Notices, limit: usize, wanted: Option<&str>) -> Notices {
    let (first, rest) = notices.tables.split_at(limit.min(notices.tables.len()));
    let wanted = wanted.and_then(|wanted| rest.iter().find(|table| table.table == wanted));
    Notices {
        tables: first.iter().chain(wanted).cloned().collect(),
        table_counts: notices.table_counts.clone(),
        warnings: notices.warnings.clone(),
    }
}

/// This function returns what is stored of a running task. Copies and repairs pass by themselves, so they cause no
/// write to the log.
pub(crate) fn persistent(notices: &Notices) -> Notices {
    let mut kept = cut(notices, TABLES_KEPT, None);
    kept.tables.retain(TableState::is_persistent);
    kept.table_counts
        .retain(|state, _| state == DIVERGED || state == DROPPED);
    kept
}

/// This function returns whether every diverged or dropped table is in the list.
pub(crate) fn lists_all_persistent(notices: &Notices) -> bool {
    let counted: u64 = [DIVERGED, DROPPED]
        .iter()
        .filter_map(|state| notices.table_counts.get(*state))
        .sum();
    notices.tables.iter().filter(|table| table.is_persistent()).count() as u64 == counted
}

/// A request to accept names the time at which the table entered its state, so that it cannot apply to a later state.
pub(crate) fn accept_id(unique: &str, table: &TableState) -> String {
    format!("{unique}@{}", table.since.as_deref().unwrap_or_default())
}

pub(crate) fn is_accept_of(id: &str, table: &TableState) -> bool {
    id.ends_with(&accept_id("", table))
}

/// This function returns a time in RFC 3339 form, without its fraction.
pub fn to_the_second(time: &str) -> String {
    time.split_once('.')
        .map_or(time.to_owned(), |(whole, _)| format!("{whole}Z"))
}

pub fn add_counts(sum: &mut BTreeMap<String, u64>, counts: &BTreeMap<String, u64>) {
    for (state, count) in counts {
        *sum.entry(state.clone()).or_default() += count;
    }
}

/// A group joins what the tasks of a pipeline say alike.
#[derive(Default)]
pub struct Groups {
    /// The key is the state's rank, the pipeline and the table.
    tables: BTreeMap<(usize, String, String), TableGroup>,
    /// A pipeline and a cause map to one shard, its fix, and the count of tasks.
    warnings: BTreeMap<(String, String), (String, String, u64)>,
}

impl Groups {
    pub fn of<'a>(tasks: impl IntoIterator<Item = &'a Task>) -> Self {
        let mut groups = Self::default();
        for task in tasks {
            groups.add(&task.pipeline, &task.shard, &task.tables, &task.warnings);
        }
        groups
    }

    pub(crate) fn add(&mut self, pipeline: &str, shard: &str, tables: &[TableState], warnings: &[Warning]) {
        for table in tables {
            let first_of_group = || {
                let TableState {
                    table,
                    state,
                    cause,
                    since,
                    fix,
                } = table.clone();
                TableGroup {
                    pipeline: pipeline.into(),
                    table,
                    state,
                    tasks: 0,
                    shard: shard.into(),
                    cause,
                    since,
                    fix,
                }
            };
            let key = (table_state_rank(&table.state), pipeline.to_owned(), table.table.clone());
            self.tables.entry(key).or_insert_with(first_of_group).tasks += 1;
        }
        for Warning { cause, fix, .. } in warnings {
            let group = self.warnings.entry((pipeline.to_owned(), cause.clone()));
            let (_, _, tasks) = group.or_insert_with(|| (shard.to_owned(), fix.clone(), 0));
            *tasks += 1;
        }
    }

    /// Diverged tables come first.
    pub fn tables(&self) -> impl Iterator<Item = &TableGroup> {
        self.tables.values()
    }

    /// This method returns one line for each warning. Those of the most tasks come first.
    pub fn warnings(&self) -> Vec<String> {
        let mut groups = Vec::from_iter(&self.warnings);
        groups.sort_by_key(|(_, (_, _, tasks))| Reverse(*tasks));
        let lines = groups
            .into_iter()
            .map(|((pipeline, cause), (shard, fix, tasks))| match tasks - 1 {
                0 => format!("{pipeline}/{shard}: {cause}. {fix}"),
                others => format!("{pipeline}/{shard} and {others} more: {cause}. {fix}"),
            });
        lines.collect()
    }
}
