//! This module draws the tasks' problems, their copies, and the list of tasks.

use std::{cmp::Reverse, collections::BTreeMap};

use maud::{Markup, html};
use tailrace_proto::{CopyProgress, DIVERGED, Task};

use super::{
    lag_map::{Shade, urgency},
    query::Query,
    text,
    view::View,
};

const PROBLEMS_SHOWN: usize = 8;
const COPIES_SHOWN: usize = 20;

/// Tasks of one pipeline that say the same are shown once.
pub(super) fn problems(tasks: &[&Task], warnings: &[String]) -> Markup {
    let mut groups = BTreeMap::new();
    for task in tasks
        .iter()
        .filter(|task| task.own_problem().is_some() || Shade::of(task) == Shade::Trouble)
    {
        groups
            .entry((&task.pipeline, &task.state, &task.problem))
            .or_insert((task, 0))
            .1 += 1;
    }
    let mut groups: Vec<(_, u64)> = groups.into_values().collect();
    groups.sort_by_key(|(task, count)| Reverse((task.state == "failed", Shade::of(task) == Shade::Trouble, *count)));
    html! {
        @if !groups.is_empty() || !warnings.is_empty() {
            section #problems {
                h2 { "Needs attention" }
                @for (task, count) in groups.iter().take(PROBLEMS_SHOWN) { (problem(task, count - 1)) }
                (text::rest(groups.len(), PROBLEMS_SHOWN, "Choose a pipeline, a node or a task to see its own."))
                @for warning in warnings.iter().take(PROBLEMS_SHOWN) {
                    div.problem { div { span.badge.warn { "warning" } } p { (text::prose(warning)) } }
                }
                (text::rest(warnings.len(), PROBLEMS_SHOWN, "`tailrace status --json` lists all warnings."))
            }
        }
    }
}

fn problem(task: &Task, others: u64) -> Markup {
    let alike = Query {
        state: task.state.clone(),
        ..Query::of_pipeline(&task.pipeline)
    };
    html! {
        div.problem {
            div { (text::badge(&task.state)) }
            div {
                p {
                    b { (link(task)) }
                    @if others > 0 { " and " a href=(alike.link()) { (text::whole(others)) " more" } }
                    @if let Some(cause) = &task.problem { ": " span.cause { (text::prose(cause)) } }
                }
                @if let Some(fix) = &task.fix { p.fix { span.faint { "Fix: " } (text::prose(fix)) } }
            }
        }
    }
}

/// This function sums up each pipeline's progress over the tasks that are still copying.
pub(super) fn copies(tasks: &[&Task]) -> Markup {
    let mut sums = BTreeMap::<&str, (usize, CopyProgress)>::new();
    for (task, copy) in tasks.iter().filter_map(|task| Some((task, task.copy?))) {
        let (shards, sum) = sums.entry(&task.pipeline).or_default();
        *shards += 1;
        sum.tables_done += copy.tables_done;
        sum.tables += copy.tables;
        sum.rows_done += copy.rows_done;
        // The server's estimate may be short.
        sum.rows_estimated += copy.rows_estimated.max(copy.rows_done);
        sum.seconds_left = sum.seconds_left.max(copy.seconds_left);
    }
    html! {
        @if !sums.is_empty() {
            section #copies {
                h2 { "Copying" }
                table {
                    @for (pipeline, (shards, sum)) in sums.iter().take(COPIES_SHOWN) {
                        tr {
                            td.name { a href=(Query::of_pipeline(pipeline).link()) { (pipeline) } }
                            td.wide {
                                svg.bar viewBox="0 0 100 1" preserveAspectRatio="none" {
                                    rect.copied width=(percent(sum)) height="1" {}
                                }
                            }
                            td.figure { b { (percent(sum)) "%" } }
                            td.figure {
                                (text::rounded(sum.rows_done as f64)) " of about "
                                (text::rounded(sum.rows_estimated as f64)) " rows"
                            }
                            td.figure {
                                (text::whole(sum.tables_done)) " of " (text::count(sum.tables as usize, "table"))
                                " on " (text::count(*shards, "shard"))
                            }
                            td.figure { @if let Some(left) = sum.seconds_left { (text::duration(left as f64)) " left" } }
                        }
                    }
                }
                (text::rest(sums.len(), COPIES_SHOWN, "Choose a pipeline to see its own."))
            }
        }
    }
}

/// A copy that is still under way is never at 100.
fn percent(copy: &CopyProgress) -> u64 {
    ((100.0 * copy.rows_done as f64 / copy.rows_estimated.max(1) as f64) as u64).min(99)
}

pub(super) fn list(view: &View, tasks: &[&Task], shown: usize) -> Markup {
    let mut tasks = tasks.to_vec();
    tasks.sort_by_cached_key(|task| Reverse((Shade::of(task) == Shade::Trouble, task.has_diverged(), urgency(task))));
    html! {
        section #tasks {
            h2 { "Tasks" small { "worst first" } }
            table {
                thead { tr {
                    th { "Task" } th { "State" } th { "Node" } th { "Reading" }
                    @for title in ["Copied", "Lag", "Rows/s", "Rows", "Restarts"] { th.figure { (title) } }
                } }
                @for task in tasks.iter().take(shown) {
                    tr {
                        td.name { (link(task)) }
                        td { (text::badge(&task.state)) @if task.has_diverged() { " " (text::badge(DIVERGED)) } }
                        td {
                            @if let Some(id) = &task.node { a href=(Query::of_node(id).link()) { (view.address_of(id)) } }
                            @else { (text::ABSENT) }
                        }
                        td { (task.host.as_deref().unwrap_or(text::ABSENT)) }
                        td.figure { @if let Some(copy) = &task.copy { (percent(copy)) "%" } @else { (text::ABSENT) } }
                        td.figure { (text::lag(task.lag_seconds)) }
                        td.figure { (text::rounded(task.rows_per_second)) }
                        td.figure { (text::rounded(task.rows as f64)) }
                        td.figure { (text::whole(task.restarts)) }
                    }
                }
            }
            (text::rest(tasks.len(), shown, "Search for one, or run `tailrace tasks --all`."))
        }
    }
}

fn link(task: &Task) -> Markup {
    html! { a href=(Query::of_task(&task.pipeline, &task.shard).link()) { (task.pipeline) "/" (task.shard) } }
}
