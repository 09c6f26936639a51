//! This module draws zones with their nodes, and the moves between them.

use std::{collections::BTreeMap, time::SystemTime};

use maud::{Markup, html};
use tailrace_proto::{Move, Node};

use super::{query::Query, text, view::View};

#[derive(Clone, Copy, Default)]
struct Load {
    running: u64,
    troubled: u64,
    rows_per_second: f64,
}

pub(super) fn zones(view: &View) -> Markup {
    let mut loads = BTreeMap::<&str, Load>::new();
    for task in &view.tasks {
        let load = loads.entry(task.node.as_deref().unwrap_or_default()).or_default();
        load.running += u64::from(task.state == "running");
        load.troubled += u64::from(matches!(text::tone(&task.state), "bad" | "warn"));
        load.rows_per_second += task.rows_per_second;
    }
    let most = view.nodes.iter().map(|node| node.tasks).max().unwrap_or(0).max(1);
    html! {
        div #zones {
            @for nodes in view.nodes.chunk_by(|a, b| a.zone == b.zone) {
                @let tasks: u64 = nodes.iter().map(|node| node.tasks).sum();
                section {
                    h2 {
                        "Zone " (nodes[0].zone)
                        small { (text::count(nodes.len(), "node")) ", " (text::count(tasks as usize, "task")) }
                    }
                    @for it in nodes { (node(it, loads.get(it.id.as_str()).copied().unwrap_or_default(), most)) }
                }
            }
        }
    }
}

/// The bar is as long as `most` tasks.
fn node(node: &Node, load: Load, most: u64) -> Markup {
    let role = match node {
        Node { leader: true, .. } => "leader",
        Node { voter: true, .. } => "voter",
        _ => "worker",
    };
    html! {
        a.node href=(Query::of_node(&node.id).link()) {
            div { b { (node.address) } span.faint { (role) } (text::badge(&node.state)) }
            svg.bar viewBox={ "0 0 " (most) " 1" } preserveAspectRatio="none" {
                rect.idle width=(node.tasks) height="1" {}
                rect.current width=(load.running) height="1" {}
                rect.trouble x=(load.running) width=(load.troubled) height="1" {}
            }
            div.faint {
                span {
                    (text::count(node.tasks as usize, "task")) ", " (text::rounded(load.rows_per_second)) " rows/s"
                }
                span { (node.id) @if let Some(version) = &node.version { ", v" (version) } }
            }
        }
    }
}

pub(super) fn moves(view: &View) -> Markup {
    let now = SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_secs());
    let node = |id: &str| html! { a href=(Query::of_node(id).link()) { (view.address_of(id)) } };
    html! {
        @if !view.status.recent_moves.is_empty() {
            section #moves {
                h2 { "Recent moves" }
                table {
                    thead { tr { th { "Task" } th { "From" } th { "To" } th { "Why" } th.figure { "When" } } }
                    @for Move { pipeline, shard, from, to, reason, unix_seconds } in &view.status.recent_moves {
                        tr {
                            td.name { a href=(Query::of_task(pipeline, shard).link()) { (pipeline) "/" (shard) } }
                            td { (node(from)) }
                            td { (node(to)) }
                            td { (explain(reason)) }
                            td.figure { (text::duration(now.saturating_sub(*unix_seconds) as f64)) " ago" }
                        }
                    }
                }
            }
        }
    }
}

fn explain(reason: &str) -> &str {
    match reason {
        "balance" => "to even out the nodes",
        "drain" => "its node was drained",
        "shutdown" => "its node shut down",
        "node_lost" => "its node was lost",
        newer => newer,
    }
}
