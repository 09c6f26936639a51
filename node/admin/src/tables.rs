//! This module runs `copy` and `accept`.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use clap::Args;
use tailrace_change::{ErrorKind, Recovery};
use tailrace_proto::{
    AcceptRequest, AcceptResponse, CopyRequest, CopyWhereRequest, GetStatusRequest, ListTasksRequest,
    ResetPositionRequest, Task, admin_client::AdminClient,
};

use crate::{
    WaitArgs,
    connection::ClusterArgs,
    output::{print, some_of},
};

/// Until this stored format is in use, a task may be on a node that leaves its log for any copy of all tables.
const KEEP_LOG_FORMAT: u32 = 2;

#[derive(Debug, Args)]
pub struct CopyArgs {
    /// Name the pipeline
    pipeline: String,
    /// Copy only this database.table. Otherwise all are copied, and a log that cannot be read is given up
    table: Option<String>,
    /// Send only the rows that meet this condition, which is written as a filter's `where` is, such as "id >= 100 && id < 200".
    /// Nothing is deleted, and the table keeps its state
    #[arg(
        long = "where",
        requires = "table",
        value_name = "CONDITION",
        allow_hyphen_values = true
    )]
    condition: Option<String>,
    /// Keep to this shard
    #[arg(long)]
    shard: Option<String>,
    #[command(flatten)]
    cluster: ClusterArgs,
}

#[derive(Debug, Args)]
pub struct AcceptArgs {
    /// Name the pipeline
    pipeline: String,
    /// Accept this database.table, or database.* for a dropped database
    table: String,
    /// Keep to this shard
    #[arg(long)]
    shard: Option<String>,
    #[command(flatten)]
    wait: WaitArgs,
    #[command(flatten)]
    cluster: ClusterArgs,
}

pub(crate) async fn copy(
    CopyArgs {
        pipeline,
        table,
        condition,
        shard,
        cluster: args,
    }: CopyArgs,
) -> Result<()> {
    if let Some((table, condition)) = table.clone().zip(condition) {
        let request = CopyWhereRequest {
            pipeline,
            table,
            shard,
            condition,
        };
        return copy_where(&args, request).await;
    }
    let cluster = args.connect()?;
    let request = ListTasksRequest {
        pipeline: Some(pipeline.clone()),
        shard: shard.clone(),
        ..Default::default()
    };
    let tasks = cluster.call(AdminClient::list_tasks, request).await?.tasks;
    // A task that cannot follow its log has missed changes of every table, so one table's copy would not be enough.
    let (whole, one): (Vec<_>, Vec<_>) = tasks.into_iter().partition(|task| table.is_none() || has_gap(task));
    if !whole.iter().all(has_gap) {
        ensure!(
            cluster
                .call(AdminClient::get_status, GetStatusRequest::default())
                .await?
                .format
                >= KEEP_LOG_FORMAT,
            "until every node is upgraded, a copy of all tables would skip the unread log; finish the upgrade, name a \
             table, or skip it with `tailrace position {pipeline} --shard SHARD --reset copy`"
        );
    }
    let whole: Vec<_> = whole.into_iter().map(|task| task.shard).collect();
    let one: Vec<_> = one.into_iter().map(|task| task.shard).collect();
    if let Some(table) = table.clone() {
        cluster
            .call(
                AdminClient::copy,
                CopyRequest {
                    pipeline: pipeline.clone(),
                    table,
                    shard,
                },
            )
            .await?;
    }
    for shard in whole.clone() {
        let request = ResetPositionRequest {
            pipeline: pipeline.clone(),
            shard,
            position: "copy".into(),
            keep_log: true,
        };
        cluster.call(AdminClient::reset_position, request).await?;
    }
    let done = serde_json::json!({ "pipeline": pipeline, "table": table, "shards": one, "shards_copied_whole": whole });
    print(args.json, &done, |_| {
        let mut text = String::new();
        for (what, shards) in [(table.as_deref().unwrap_or_default(), &one), ("every table", &whole)] {
            if !shards.is_empty() {
                text += &format!("Copying {what} again on {}.\n", some_of(shards));
            }
        }
        text + &format!("`tailrace tasks {pipeline}` shows the progress.")
    })
}

async fn copy_where(args: &ClusterArgs, request: CopyWhereRequest) -> Result<()> {
    let shards = args
        .connect()?
        .call(AdminClient::copy_where, request.clone())
        .await?
        .shards;
    let CopyWhereRequest {
        pipeline,
        table,
        condition,
        ..
    } = request;
    let done = serde_json::json!({ "pipeline": pipeline, "table": table, "where": condition, "shards": shards });
    print(args.json, &done, |_| {
        format!(
            "Copying the chosen rows of {table} again on {}. Nothing is deleted, and the table keeps its state.\n\
             `tailrace tasks {pipeline}` shows the progress.",
            some_of(&shards)
        )
    })
}

fn has_gap(task: &Task) -> bool {
    if task.state != "failed" {
        return false;
    }
    match &task.error_kind {
        Some(name) => ErrorKind::from_name(name).is_some_and(|kind| kind.recovery() == Recovery::StopUntilCopied),
        None => task.fix.as_deref().is_some_and(is_gap_advice_of_release_0_2),
    }
}

/// Release 0.2 sends no kind, as a task's node or as the leader, so only its advice shows a gap.
fn is_gap_advice_of_release_0_2(fix: &str) -> bool {
    fix.contains("copy all of the shard's tables again with ")
}

pub(crate) async fn accept(
    AcceptArgs {
        pipeline,
        table,
        shard,
        wait,
        cluster: args,
    }: AcceptArgs,
) -> Result<()> {
    let cluster = args.connect()?;
    let listing = ListTasksRequest {
        pipeline: Some(pipeline.clone()),
        shard: shard.clone(),
        ..Default::default()
    };
    let list = async || anyhow::Ok(cluster.call(AdminClient::list_tasks, listing.clone()).await?.tasks);
    let before = list().await?;
    let response = cluster
        .call(AdminClient::accept, AcceptRequest { pipeline, table, shard })
        .await?;

    // The table may diverge again at once, so the wait is for the state of that time to go.
    let since = |task: &Task| {
        let listed = task
            .tables
            .iter()
            .find(|listed| listed.table == response.table && listed.is_persistent());
        listed.map(|listed| listed.since.clone())
    };
    let accepted: BTreeMap<_, _> = before
        .iter()
        .filter_map(|task| Some((&task.shard, since(task)?)))
        .collect();
    let is_pending = |task: &Task| since(task).is_some_and(|since| accepted.get(&task.shard) == Some(&since));
    let is_at_rest = |task: &Task| matches!(task.state.as_str(), "paused" | "failed" | "retrying" | "unassigned");
    let is_done = async || Ok(list().await?.iter().all(|task| !is_pending(task) || is_at_rest(task)));
    let has_waited = wait.until("its tasks to clear the state", is_done).await?;
    let is_cleared = has_waited && !list().await?.iter().any(is_pending);

    print(args.json, &response, |AcceptResponse { table, shards, .. }| {
        let rest = if is_cleared {
            ""
        } else {
            " Each task clears the state as soon as it runs."
        };
        format!("Accepted {table} as the sink holds it, on {}.{rest}", some_of(shards))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const GAP_ADVICE: &str =
        "Keep binlogs for longer, and copy all of the shard's tables again with `tailrace copy p`.";

    fn task(state: &str, kind: Option<&str>, fix: &str) -> Task {
        Task {
            state: state.into(),
            error_kind: kind.map(Into::into),
            fix: Some(fix.into()),
            ..Task::default()
        }
    }

    #[test]
    fn the_kind_of_a_failure_tells_a_gap_whatever_the_advice_says() {
        assert!(has_gap(&task("failed", Some("log_gap"), "Start anew.")));
        assert!(has_gap(&task("failed", Some("checkpoint_lost"), "Start anew.")));
        assert!(!has_gap(&task("failed", Some("config"), GAP_ADVICE)));
        assert!(!has_gap(&task("failed", Some("of_a_later_release"), GAP_ADVICE)));
        assert!(!has_gap(&task("starting", Some("log_gap"), GAP_ADVICE)));
    }

    #[test]
    fn the_advice_tells_a_gap_where_a_node_sends_no_kind() {
        assert!(has_gap(&task("failed", None, GAP_ADVICE)));
        assert!(!has_gap(&task("failed", None, "Correct it.")));
    }
}
