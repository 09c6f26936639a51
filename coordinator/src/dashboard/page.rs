//! This module draws the page's frame, and chooses its parts.

use maud::{DOCTYPE, Markup, PreEscaped, html};
use tailrace_proto::Task;

use super::{
    chart, lag_map, nodes,
    query::Query,
    tables, tasks, text,
    view::{self, Answer, View},
};
use crate::{
    flow::{Sample, greater},
    notices::Groups,
};

const STYLE: &str = include_str!("style.css");
const WAVES: &str = "M2 5q3-3 6 0t6 0M2 11q3-3 6 0t6 0";
const SHORTEST_REFRESH_SECONDS: u64 = 5;
const TASKS_IN_OVERVIEW: usize = 10;
const TASKS_IN_SELECTION: usize = 200;

pub(super) struct Page {
    /// This node serves the page.
    pub node: String,
    pub query: Query,
    pub view: Answer,
    pub history: Vec<Sample>,
}

impl Page {
    pub fn draw(&self) -> Markup {
        let (tone, verdict) = match &self.view {
            Ok(view) if view.status.healthy => ("good", "healthy"),
            Ok(_) => ("warn", "not healthy"),
            Err(_) => ("bad", "no leader"),
        };
        let refresh = SHORTEST_REFRESH_SECONDS.max(view::cache_ttl(&self.view).as_secs());
        let icon = format!(
            "data:image/svg+xml,<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 16 16' fill='none' \
             stroke='teal' stroke-width='2'><path d='{WAVES}'/></svg>"
        );
        html! {
            (DOCTYPE)
            html lang="en" {
                head {
                    meta charset="utf-8";
                    meta name="viewport" content="width=device-width, initial-scale=1";
                    @if !self.query.is_still() { meta http-equiv="refresh" content=(refresh); }
                    title { "Tailrace: " (verdict) }
                    link rel="icon" href=(icon);
                    style { (PreEscaped(STYLE)) }
                }
                body {
                    header {
                        a.brand href="?" { svg viewBox="0 0 16 16" { path d=(WAVES) {} } "Tailrace" }
                        span #verdict .badge.(tone) { (verdict) }
                        (self.controls(refresh))
                    }
                    main {
                        @match &self.view {
                            Err(cause) => { (no_leader(cause)) (chart::charts(&self.history)) }
                            Ok(view) if self.query.filters().next().is_none() => { (self.overview(view)) }
                            Ok(view) => { (self.selection(view)) }
                        }
                    }
                    footer {
                        @if let Ok(view) = &self.view { "Cluster " (view.status.cluster) ", " }
                        "seen from node " (self.node)
                    }
                }
            }
        }
    }

    /// A refresh would wipe what is being typed, so only a still page has the search field.
    fn controls(&self, refresh: u64) -> Markup {
        let with = |refresh: &str| {
            Query {
                refresh: refresh.to_owned(),
                ..self.query.clone()
            }
            .link()
        };
        html! {
            nav {
                @if self.query.is_still() {
                    form {
                        input type="search" name="find" value=(self.query.find) autofocus
                            placeholder="Pipeline, shard or host" aria-label="Find tasks";
                        input type="hidden" name="refresh" value="off";
                    }
                    a #resume href=(with("")) { "Resume refreshing" }
                } @else {
                    span.faint { "Refreshes every " (refresh) " s" }
                    a #hold href=(with("off")) { "Hold and search" }
                }
            }
        }
    }

    fn overview(&self, view: &View) -> Markup {
        let all: Vec<_> = view.tasks.iter().collect();
        let up = view
            .nodes
            .iter()
            .filter(|node| matches!(node.state.as_str(), "up" | "draining" | "drained"))
            .count();
        html! {
            div.tiles { (tiles(&all)) (tile("Nodes up", out_of(up, view.nodes.len()))) }
            (tasks::problems(&all, &[&view.status.warnings[..], &bottlenecks(view, |_| true)].concat()))
            (tables::states(&all, &Groups::of(&view.tasks)))
            (chart::charts(&self.history))
            @if view.pipelines.is_empty() {
                section { p { (text::prose("There is no pipeline yet. Add one with `tailrace apply FILE`.")) } }
            }
            @if !all.is_empty() { (lag_map::draw(view, &all)) }
            (tasks::copies(&all))
            (nodes::zones(view))
            (nodes::moves(view))
            @if !all.is_empty() { (tasks::list(view, &all, TASKS_IN_OVERVIEW)) }
        }
    }

    fn selection(&self, view: &View) -> Markup {
        let chosen: Vec<_> = view.tasks.iter().filter(|task| self.query.selects(task)).collect();
        let pipeline = view
            .pipelines
            .iter()
            .find(|pipeline| pipeline.name == self.query.pipeline);
        let mut warnings = pipeline.map(|pipeline| pipeline.warnings.clone()).unwrap_or_default();
        warnings.extend(bottlenecks(view, |name| name == self.query.pipeline));
        let groups = Groups::of(chosen.iter().copied());
        warnings.extend(groups.warnings());
        html! {
            h1 {
                a href="?" { "Cluster" }
                @for (name, value) in self.query.filters() {
                    span.faint { " / " (name) " " }
                    @if name == "node" { (view.address_of(value)) } @else { (value) }
                }
            }
            @if !chosen.is_empty() { div.tiles { (tiles(&chosen)) } }
            (tasks::problems(&chosen, &warnings))
            (tables::states(&chosen, &groups))
            @if chosen.is_empty() {
                section { p { "No task matches." } }
            } @else {
                (lag_map::draw(view, &chosen))
                (tasks::copies(&chosen))
                (tasks::list(view, &chosen, TASKS_IN_SELECTION))
            }
        }
    }
}

/// This function lists what holds pipelines back, other than their sources' own pace.
fn bottlenecks(view: &View, is_shown: impl Fn(&str) -> bool) -> Vec<String> {
    let limited = view
        .status
        .bottlenecks
        .iter()
        .filter(|(name, limit)| is_shown(name) && limit.kind != "source");
    let mut lines: Vec<_> = limited
        .map(|(name, it)| format!("pipeline {name}: {}. {}", it.cause, it.fix))
        .collect();
    lines.sort();
    lines
}

fn no_leader(cause: &str) -> Markup {
    html! {
        section #problems {
            h2 { "This node cannot reach a leader" }
            p.cause { (cause) }
            p.fix {
                span.faint { "Fix: " }
                (text::prose("Start the nodes that are down; tasks resume by themselves. If most are gone for good, see `tailrace recover --help`."))
            }
        }
    }
}

fn tiles(tasks: &[&Task]) -> Markup {
    let running = tasks.iter().filter(|task| task.state == "running").count();
    let intended = tasks
        .iter()
        .filter(|task| !matches!(task.state.as_str(), "paused" | "stopping"))
        .count();
    let rate = tasks.iter().map(|task| task.rows_per_second).sum();
    let lag = tasks.iter().map(|task| task.lag_seconds).fold(None, greater);
    html! {
        (tile("Tasks running", out_of(running, intended)))
        (tile("Rows a second", html! { (text::rounded(rate)) }))
        (tile("Greatest lag", html! { (text::lag(lag)) }))
    }
}

fn tile(title: &str, figure: Markup) -> Markup {
    html! { section.tile { span.faint { (title) } b { (figure) } } }
}

fn out_of(part: usize, all: usize) -> Markup {
    html! { span.short[part < all] { (text::whole(part as u64)) } small { " of " (text::whole(all as u64)) } }
}
