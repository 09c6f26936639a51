//! This module formats table states for people.

use std::collections::BTreeMap;

use tailrace_coordinator::notices::to_the_second;
use tailrace_proto::{DIVERGED, TABLE_STATES, TableGroup};

use crate::output::{self, count};

/// Formats counts as in `1 diverged, 20 copying`.
pub(crate) fn format_counts(counts: &BTreeMap<String, u64>) -> String {
    let parts = TABLE_STATES
        .iter()
        .filter_map(|state| Some(format!("{} {state}", counts.get(*state)?)));
    parts.collect::<Vec<_>>().join(", ")
}

/// This function lists the first `limit` groups, and how many of the counted tables that leaves out.
pub(crate) fn render<'a>(
    groups: impl IntoIterator<Item = &'a TableGroup>,
    counts: &BTreeMap<String, u64>,
    limit: usize,
) -> String {
    let shown: Vec<_> = groups.into_iter().take(limit).collect();
    let mut text: String = shown.iter().copied().map(describe).collect();
    let listed: u64 = shown.iter().map(|group| group.tasks).sum();
    let unlisted = counts.values().sum::<u64>().saturating_sub(listed);
    if unlisted > 0 {
        let more = count(unlisted, "more table");
        text += &format!("and {more}; `tailrace tasks PIPELINE --shard SHARD --all` lists those of a running task\n");
    }
    if counts.contains_key(DIVERGED) {
        text += "To live with a difference instead, run `tailrace accept PIPELINE TABLE`.\n";
    }
    text
}

fn describe(
    TableGroup {
        pipeline,
        table,
        state,
        tasks,
        shard,
        cause,
        since,
        fix,
    }: &TableGroup,
) -> String {
    let others = if *tasks > 1 {
        format!(" and {} more", tasks - 1)
    } else {
        String::new()
    };
    let since = since
        .as_deref()
        .map(|since| format!(" since {}", to_the_second(since)))
        .unwrap_or_default();
    let subject = format!("{pipeline}/{shard}{others}: table {table} is {state}{since}");
    output::problem(&subject, cause.as_deref(), fix.as_deref())
}
