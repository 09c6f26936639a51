//! This module puts a task's table states and warnings into the form that the operator sees.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use tailrace_change::{Error, ErrorKind, State, TableName, TableStatus, fill_in_task, rfc3339, shell_word};
use tailrace_connector::{ParkedTable, TaskStats, WarningList};
use tailrace_coordinator::TaskKey;
use tailrace_proto::{Notices, TableState, Warning, table_state_rank};

/// A cause may quote a server, and reports must stay small.
const LONGEST_TEXT: usize = 2000;

/// A summary is made anew only when what it was made from has changed, since a task may have thousands of tables.
pub struct Summary {
    pub notices: Arc<Notices>,
    /// Each diverged table has one.
    pub divergences: Vec<Error>,
    /// Each divergence has its table and the [`gist`] of its cause here.
    gists: Vec<(TableName, String)>,
    pub parked: usize,
    basis: Basis,
}

struct Basis {
    tables: Arc<[TableStatus]>,
    copying: Arc<[TableName]>,
    parked: Vec<ParkedTable>,
    diverged_in_sink: Arc<[TableStatus]>,
    warnings: Arc<WarningList>,
}

impl Summary {
    pub fn new(stats: &TaskStats, key: &TaskKey) -> Self {
        let statuses = statuses(stats);
        let mut notices = Notices::default();
        let (mut divergences, mut gists) = (Vec::new(), Vec::new());
        for status in &statuses {
            let listed = listed(status, key);
            if status.state == State::Diverged {
                gists.push((status.table.clone(), gist(&status.cause)));
                divergences.push(Error::new(
                    ErrorKind::Unsupported,
                    describe(status),
                    listed.fix.clone().unwrap_or_default(),
                ));
            }
            *notices.table_counts.entry(listed.state.clone()).or_default() += 1;
            notices.tables.push(listed);
        }
        for warning in &stats.warnings.list {
            let fix = fill_in_task(&warning.fix, &key.pipeline, &key.shard);
            notices.warnings.push(Warning {
                cause: warning.cause.clone(),
                fix,
                since: rfc3339(warning.since),
            });
        }
        let parked = statuses.iter().filter(|status| status.parked_because.is_some()).count();
        let basis = Basis {
            tables: stats.tables.clone(),
            copying: stats.copying.clone(),
            parked: stats.parked.clone(),
            diverged_in_sink: stats.diverged_in_sink.clone(),
            warnings: stats.warnings.clone(),
        };
        Self {
            notices: Arc::new(notices),
            divergences,
            gists,
            parked,
            basis,
        }
    }

    pub fn is_current(&self, stats: &TaskStats) -> bool {
        let Basis {
            tables,
            copying,
            parked,
            diverged_in_sink,
            warnings,
        } = &self.basis;
        Arc::ptr_eq(tables, &stats.tables)
            && Arc::ptr_eq(copying, &stats.copying)
            && Arc::ptr_eq(diverged_in_sink, &stats.diverged_in_sink)
            && Arc::ptr_eq(warnings, &stats.warnings)
            && *parked == stats.parked
    }

    /// This method returns the divergences that an earlier summary did not have.
    pub fn news_since(&self, earlier: &Self) -> Vec<&Error> {
        let known: HashSet<_> = earlier.gists.iter().collect();
        let all = self.divergences.iter().zip(&self.gists);
        all.filter(|(_, gist)| !known.contains(gist))
            .map(|(divergence, _)| divergence)
            .collect()
    }

    /// This method returns what a running task gives as its problem: its first diverged table, or else its newest
    /// warning.
    pub fn headline(&self) -> Option<Error> {
        let Some((first, others)) = self.divergences.split_first() else {
            let newest = self.notices.warnings.last()?;
            return Some(Error::new(ErrorKind::Blocked, &newest.cause, &newest.fix));
        };
        let mut headline = first.clone();
        if !others.is_empty() {
            headline.cause += &format!(" ({} more are diverged)", others.len());
        }
        Some(headline)
    }
}

/// This function returns each table that is not streaming, with its state as the operator sees it.
pub(crate) fn table_states(stats: &TaskStats, key: &TaskKey) -> impl Iterator<Item = (TableStatus, TableState)> {
    statuses(stats).into_iter().map(move |status| {
        let listed = listed(&status, key);
        (status, listed)
    })
}

fn listed(status: &TableStatus, key: &TaskKey) -> TableState {
    TableState {
        table: status.table.to_string(),
        state: status.state.name().to_owned(),
        cause: Some(shorten(&status.cause)).filter(|cause| !cause.is_empty()),
        since: status.since_micros.map(rfc3339),
        fix: status
            .fix
            .as_ref()
            .map(|fix| shorten(&fill_in_table(&status.table, fix, key))),
    }
}

/// This function returns one status for each table, in the order in which they are listed.
fn statuses(stats: &TaskStats) -> Vec<TableStatus> {
    let mut by_table: BTreeMap<_, _> = stats
        .tables
        .iter()
        .map(|status| (&status.table, status.clone()))
        .collect();
    for parked in &stats.parked {
        if by_table
            .get(&parked.table)
            .is_none_or(|stored| stored.parked_because.is_none())
        {
            by_table.insert(&parked.table, parked.status());
        }
    }
    for status in stats.diverged_in_sink.iter() {
        by_table.entry(&status.table).or_insert_with(|| status.clone());
    }
    for table in stats.copying.iter() {
        let first_copy = || TableStatus {
            table: table.clone(),
            state: State::Copying,
            cause: String::new(),
            fix: None,
            since_micros: None,
            parked_because: None,
            blocker: None,
            skipped: Vec::new(),
        };
        let status = by_table.entry(table).or_insert_with(first_copy);
        if status.state == State::Repairing {
            status.state = State::Copying;
        }
    }
    let mut statuses: Vec<_> = by_table.into_values().collect();
    statuses.sort_by_key(|status| table_state_rank(status.state.name()));
    statuses
}

/// The operator will paste the fix's command into a shell, and a table may have any name.
fn fill_in_table(table: &TableName, fix: &str, key: &TaskKey) -> String {
    // The name stays out of the text until the end, since it may look like a placeholder itself.
    const TABLE: &str = "\0";
    let fix = fix.replace(&format!(" PIPELINE {table}"), &format!(" PIPELINE {TABLE}"));
    fill_in_task(&fix, &key.pipeline, &key.shard).replace(TABLE, &shell_word(&table.to_string()))
}

fn describe(
    TableStatus {
        table,
        cause,
        parked_because,
        ..
    }: &TableStatus,
) -> String {
    match parked_because {
        Some(cause) => format!("table {table} is parked: {}", shorten(cause)),
        None => format!("table {table} is diverged: {}", shorten(cause)),
    }
}

/// Each try may name another file, request or duration, so words with digits do not make a cause another.
fn gist(cause: &str) -> String {
    let has_no_digit = |word: &&str| !word.contains(|letter: char| letter.is_ascii_digit());
    cause.split_whitespace().filter(has_no_digit).collect()
}

fn shorten(text: &str) -> String {
    text.char_indices()
        .nth(LONGEST_TEXT)
        .map_or(text.to_owned(), |(end, _)| format!("{}…", &text[..end]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_table_has_one_state_and_the_worst_come_first() {
        let name = |table| TableName::new("d", table);
        let stored = |table, state| tailrace_change::TableState::new(name(table), state).status();
        let stats = TaskStats {
            tables: [
                stored("b", State::Repairing),
                stored("c", State::Repairing),
                stored("z", State::Diverged),
            ]
            .into(),
            copying: [name("a"), name("b"), name("z")].into(),
            parked: vec![ParkedTable::new(
                name("y"),
                Error::new(ErrorKind::Unsupported, "it has no key", "Add one"),
            )],
            ..TaskStats::default()
        };
        let summary = Summary::new(&stats, &TaskKey::new("p", "s1"));
        let listed: Vec<_> = summary
            .notices
            .tables
            .iter()
            .map(|it| format!("{} {}", it.table, it.state))
            .collect();
        assert_eq!(
            listed,
            [
                "d.y diverged",
                "d.z diverged",
                "d.c repairing",
                "d.a copying",
                "d.b copying"
            ]
        );
        assert_eq!(
            summary.headline().unwrap().cause,
            "table d.y is parked: it has no key (1 more are diverged)"
        );
        assert!(summary.divergences[1].fix.contains("`tailrace copy p d.z --shard s1`"));
    }

    #[test]
    fn a_table_that_is_refused_again_under_another_file_s_name_is_no_news() {
        let summary = |table, cause: &str| {
            let error = Error::new(ErrorKind::Unavailable, cause, "Allow it.");
            let stats = TaskStats {
                parked: vec![ParkedTable::retried(TableName::new("d", table), error)],
                ..TaskStats::default()
            };
            Summary::new(&stats, &TaskKey::new("p", "s1"))
        };
        let earlier = summary("t1", "cannot write s3://b/3fa9.avro in 2ms: denied");
        let is_news = |table, cause| !summary(table, cause).news_since(&earlier).is_empty();
        assert!(!is_news("t1", "cannot write s3://b/c07e.avro in 1s: denied"));
        assert!(is_news("t1", "cannot write s3://b/c07e.avro in 1s: full"));
        assert!(is_news("t2", "cannot write s3://b/3fa9.avro in 2ms: denied"));
    }

    #[test]
    fn names_in_a_fix_stay_single_words_of_its_command() {
        let table = TableName::new("d", "it's $(a) SHARD");
        let fix = tailrace_change::TableState::new(table.clone(), State::Diverged)
            .status()
            .fix
            .unwrap();
        let fix = fill_in_table(&table, &fix, &TaskKey::new("p", "eu 1"));
        assert!(
            fix.contains(r"`tailrace copy p 'd.it'\''s $(a) SHARD' --shard 'eu 1'`"),
            "{fix}"
        );
    }
}
