//! This module lists what an operator could skip in a task, and finds the requests that its checkpoint has used up.

use std::collections::BTreeSet;

use tailrace_change::{Blocker, Error};
use tailrace_connector::TaskStats;

use super::Task;

/// Each report carries the list. The others come up as these are dealt with.
const MOST_LISTED: usize = 8;

pub(super) fn list(failure: Option<&Error>, stats: &TaskStats) -> Vec<tailrace_proto::Blocker> {
    let stopping = failure.filter(|error| error.is_fatal());
    let stopping = stopping.and_then(|error| Some(encode(error.blocker.as_ref()?, &error.cause, true)));
    let in_states = stats
        .tables
        .iter()
        .filter_map(|status| Some(encode(status.blocker.as_ref()?, status.parked_because.as_ref()?, false)));
    let in_sink = stats.parked.iter().filter_map(|parked| {
        Some(encode(
            parked.blocker.as_ref()?,
            &parked.status().parked_because?,
            false,
        ))
    });
    let all = stopping.into_iter().chain(in_states).chain(in_sink);
    all.take(MOST_LISTED).collect()
}

fn encode(blocker: &Blocker, cause: &str, stops_task: bool) -> tailrace_proto::Blocker {
    tailrace_proto::Blocker {
        id: blocker.id.clone(),
        extent: blocker.extent.name().to_owned(),
        tables: blocker.tables.iter().map(ToString::to_string).collect(),
        position: blocker.position.clone(),
        cause: cause.to_owned(),
        key: blocker.key.clone(),
        stops_task,
    }
}

/// This function returns the ids of the skips and partial copies that the durable checkpoint has used up, and whether
/// those are all that the task has been asked for.
pub(super) fn used_requests(task: &Task, stats: &TaskStats) -> (BTreeSet<String>, bool) {
    let settings = task.context.task_settings.borrow().clone();
    let mut used = match &stats.position {
        Some(position) if !settings.partial_copies.is_empty() => task.source.partial_copies_taken(position),
        _ => BTreeSet::new(),
    };
    used.extend(stats.tables.iter().flat_map(|status| &status.skipped).cloned());
    used.retain(|id| settings.skips.contains(id) || settings.partial_copies.contains_key(id));
    let is_all = used.len() == settings.skips.len() + settings.partial_copies.len();
    (used, is_all)
}
