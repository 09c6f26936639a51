//! This module runs `tasks`, `restart` and `position`.

use std::collections::BTreeMap;

use anyhow::Result;
use clap::Args;
use serde_json::{Value, json};
use tailrace_coordinator::notices::{Groups, add_counts};
use tailrace_proto::{
    CopyProgress, ListTasksRequest, Position, ResetPositionRequest, RestartTasksRequest, Task, TaskSelector,
    admin_client::AdminClient,
};

use crate::{
    connection::{Cluster, ClusterArgs, Failure},
    output::{self, count, format_counts, or_dash, print, seconds, some_of, table},
    states,
};

const ROWS_SHOWN: usize = 50;
const PROBLEMS_SHOWN: usize = 10;

#[derive(Debug, Args)]
pub struct ListArgs {
    /// List only this pipeline's tasks
    pipeline: Option<String>,
    /// Keep to this shard
    #[arg(long)]
    shard: Option<String>,
    /// List only the tasks on this node, given by its id, the start of its id, or its address
    #[arg(long)]
    node: Option<String>,
    /// List only the tasks that run in this zone
    #[arg(long)]
    zone: Option<String>,
    /// List only the tasks in these states, such as failed,stalled
    #[arg(long, value_delimiter = ',')]
    state: Vec<String>,
    /// List all tasks, as --json does, and not just the 50 that most need attention
    #[arg(long)]
    all: bool,
    #[command(flatten)]
    cluster: ClusterArgs,
}

#[derive(Debug, Args)]
pub struct RestartArgs {
    /// Name the pipeline
    pipeline: String,
    /// Restart this shard's task, failed or not
    #[arg(long)]
    shard: Option<String>,
    /// Restart every task, failed or not
    #[arg(long, conflicts_with = "shard")]
    all: bool,
    #[command(flatten)]
    cluster: ClusterArgs,
}

#[derive(Debug, Args)]
pub struct PositionArgs {
    /// Name the pipeline
    pipeline: String,
    /// Keep to this shard
    #[arg(long)]
    shard: Option<String>,
    /// Go on from this position: a GTID set, [HOST/]FILE:OFFSET, a time, a DMS checkpoint, Debezium's offset, "latest",
    /// "earliest" or "copy"
    #[arg(long, requires = "shard", value_name = "POSITION")]
    reset: Option<String>,
    /// Only say what the reset would skip or repeat
    #[arg(long, requires = "reset")]
    dry_run: bool,
    #[command(flatten)]
    cluster: ClusterArgs,
}

pub(crate) async fn list(args: ListArgs) -> Result<()> {
    let ListArgs {
        pipeline,
        shard,
        node,
        zone,
        state: states,
        all,
        cluster,
    } = args;
    let request = ListTasksRequest {
        pipeline,
        shard,
        node,
        zone,
        states,
    };
    let tasks = cluster.connect()?.call(AdminClient::list_tasks, request).await?.tasks;
    print(cluster.json, &tasks, |tasks| render(tasks, all))
}

fn render(tasks: &[Task], all: bool) -> String {
    let (limit, problem_limit) = if all {
        (usize::MAX, usize::MAX)
    } else {
        (ROWS_SHOWN, PROBLEMS_SHOWN)
    };
    if tasks.is_empty() {
        return "No tasks.".to_owned();
    }
    let shown = most_urgent(tasks, limit);
    let mut text = render_table(&shown) + "\n";

    for task in shown.iter().take(problem_limit) {
        let subject = format!("The target of {}/{}", task.pipeline, task.shard);
        text.extend(task.moment.iter().map(|it| output::moment(&subject, it) + ".\n"));
    }
    let mut troubled = shown.iter().filter(|task| task.own_problem().is_some());
    for task in troubled.by_ref().take(problem_limit) {
        let subject = format!("{}/{}", task.pipeline, task.shard);
        text += &output::problem(&subject, task.problem.as_deref(), task.fix.as_deref());
    }
    if troubled.next().is_some() {
        text += "More have problems; `tailrace status` groups them.\n";
    }

    let (mut task_counts, mut table_counts) = (BTreeMap::new(), BTreeMap::new());
    for task in tasks {
        *task_counts.entry(task.state.clone()).or_default() += 1;
        add_counts(&mut table_counts, &task.table_counts);
    }
    let groups = Groups::of(tasks);
    text += &states::render(groups.tables(), &table_counts, problem_limit);
    let warnings = groups.warnings();
    let (first, rest) = warnings.split_at(warnings.len().min(problem_limit));
    text += &output::warnings(first);
    if !rest.is_empty() {
        text += &format!("and {}, which --all shows\n", count(rest.len(), "more warning"));
    }
    text += &format!("{}: {}.", count(tasks.len(), "task"), format_counts(&task_counts));
    if tasks.len() > limit {
        text += &format!(" Shown are the {limit} that most need attention; filter, or pass --all.");
    }
    text
}

fn most_urgent(tasks: &[Task], limit: usize) -> Vec<&Task> {
    let mut shown: Vec<_> = tasks.iter().collect();
    if tasks.len() > limit {
        let urgency = |task: &Task| {
            (
                task.state == "failed",
                task.has_diverged(),
                !matches!(task.state.as_str(), "running" | "paused"),
            )
        };
        let lag = |task: &Task| task.lag_seconds.unwrap_or(0.0);
        shown.sort_by(|a, b| urgency(b).cmp(&urgency(a)).then(lag(b).total_cmp(&lag(a))));
        shown.truncate(limit);
    }
    shown
}

fn render_table(shown: &[&Task]) -> String {
    let rows = shown.iter().map(|&task| {
        [
            task.pipeline.clone(),
            task.shard.clone(),
            state(task),
            or_dash(task.node.as_ref()),
            or_dash(task.zone.as_ref()),
            task.epoch.to_string(),
            or_dash(task.host.as_ref()),
            or_dash(task.lag_seconds.map(seconds)),
            output::rate(task.rows_per_second),
            task.restarts.to_string(),
            format!("{:.2}", task.cores),
        ]
    });
    let header = [
        "PIPELINE", "SHARD", "STATE", "NODE", "ZONE", "EPOCH", "HOST", "LAG", "ROWS/S", "RESTARTS", "CORES",
    ];
    table(header, rows)
}

/// This function formats a task's state as in `running, 1 diverged`.
fn state(task: &Task) -> String {
    let mut counts = task.table_counts.clone();
    if task.copy.is_some() {
        counts.remove("copying");
    }
    let mut parts = vec![task.state.clone()];
    if !counts.is_empty() {
        parts.push(states::format_counts(&counts));
    }
    if let Some(copy) = &task.copy {
        parts.push(copying(copy));
    }
    parts.join(", ")
}

fn copying(copy: &CopyProgress) -> String {
    // The total is an estimate, so the copy may pass it.
    let percent = (copy.rows_done.saturating_mul(100) / copy.rows_estimated.max(1)).min(99);
    let left = copy
        .seconds_left
        .map(|left| format!(", {} left", seconds(left as f64)))
        .unwrap_or_default();
    format!("copying {percent}% ({}/{} tables{left})", copy.tables_done, copy.tables)
}

pub(crate) async fn restart(args: RestartArgs) -> Result<()> {
    let only_failed = !args.all && args.shard.is_none();
    let request = RestartTasksRequest {
        pipeline: args.pipeline,
        shard: args.shard,
        only_failed,
    };
    let response = args
        .cluster
        .connect()?
        .call(AdminClient::restart_tasks, request)
        .await?;
    print(args.cluster.json, &response, |response| match response.shards.len() {
        0 if only_failed => format!(
            "No task of {} has failed; --shard or --all restarts others.",
            response.pipeline
        ),
        0 => "Nothing to restart: paused and unassigned tasks do not run.".to_owned(),
        tasks => {
            format!(
                "Restarting {} of {}: {}.",
                count(tasks, "task"),
                response.pipeline,
                some_of(&response.shards)
            )
        }
    })
}

pub(crate) async fn position(args: PositionArgs) -> Result<()> {
    let PositionArgs {
        pipeline,
        shard,
        reset,
        dry_run,
        cluster,
    } = args;
    if let Some((shard, position)) = shard.clone().zip(reset) {
        let request = ResetPositionRequest {
            pipeline,
            shard,
            position,
            keep_log: false,
        };
        let effects = reset_position(&cluster.connect()?, &request, dry_run).await?;
        let ResetPositionRequest { pipeline, shard, .. } = request;
        let verb = if dry_run { "would" } else { "will" };
        let done = format!("Task {pipeline}/{shard} {verb} carry on from the new position.");
        let answer = json!({ "pipeline": pipeline, "shards": [shard], "effects": effects });
        return print(cluster.json, &answer, |_| {
            effects.iter().fold(done, |text, effect| text + "\n" + effect)
        });
    }

    let positions = cluster
        .connect()?
        .call(AdminClient::list_positions, TaskSelector { pipeline, shard })
        .await?
        .positions;
    let as_json = |Position {
                       pipeline,
                       shard,
                       position,
                       ..
                   }: &Position| {
        let position = position
            .as_deref()
            .map(|text| serde_json::from_str(text).unwrap_or(Value::from(text)));
        json!({ "pipeline": pipeline, "shard": shard, "position": position })
    };
    print(cluster.json, &positions.iter().map(as_json).collect::<Vec<_>>(), |_| {
        table(
            ["SHARD", "POSITION"],
            positions
                .iter()
                .map(|it| [it.shard.clone(), or_dash(it.position.as_ref())]),
        )
    })
}

/// This function returns what the reset skips or repeats.
async fn reset_position(cluster: &Cluster, request: &ResetPositionRequest, dry_run: bool) -> Result<Vec<String>> {
    let effects = match cluster.call(AdminClient::preview_reset, request.clone()).await {
        Ok(preview) => preview.effects,
        // A leader of an older release has no such call. Any other cause fails the reset too.
        Err(error) if error.is::<Failure>() && !dry_run => vec!["It may skip or repeat changes.".to_owned()],
        Err(error) => return Err(error),
    };
    if !dry_run {
        cluster.call(AdminClient::reset_position, request.clone()).await?;
    }
    Ok(effects)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ten_thousand_tasks_fit_a_screen_with_the_worst_first() {
        let task = |n| Task {
            shard: format!("s{n}"),
            state: "running".into(),
            ..Task::default()
        };
        let mut tasks: Vec<_> = (0..10_000).map(task).collect();
        tasks[7000].lag_seconds = Some(90.0);
        tasks[9000] = Task {
            state: "failed".into(),
            problem: Some("purged".into()),
            ..task(9000)
        };

        let text = render(&tasks, false);
        let lines: Vec<_> = text.lines().collect();
        assert!(
            lines.len() < 60 && lines[1].contains("s9000") && lines[2].contains("1m30s"),
            "{text}"
        );
        assert!(
            text.contains("s9000: purged") && text.contains("10000 tasks: 9999 running, 1 failed."),
            "{text}"
        );
    }
}
