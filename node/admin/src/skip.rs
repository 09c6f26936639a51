//! This module runs `skip`.

use anyhow::{Result, bail, ensure};
use clap::Args;
use serde_json::json;
use tailrace_change::shell_word;
use tailrace_proto::{Blocker, FindBlockersRequest, ListTasksRequest, SkipRequest, admin_client::AdminClient};

use crate::{
    WaitArgs,
    confirmation::is_confirmed,
    connection::{Cluster, ClusterArgs},
    output::print,
};

#[derive(Debug, Args)]
pub struct SkipArgs {
    /// Name the pipeline
    pipeline: String,
    /// Name the shard whose task is blocked
    #[arg(long)]
    shard: String,
    /// Choose what blocks this table, as database.table, when several are blocked
    #[arg(long)]
    table: Option<String>,
    /// Refuse unless the blocker has this id, which an earlier run has shown
    #[arg(long)]
    id: Option<String>,
    /// Skip without asking; without it, --json only shows the blocker
    #[arg(long)]
    yes: bool,
    #[command(flatten)]
    wait: WaitArgs,
    #[command(flatten)]
    cluster: ClusterArgs,
}

pub(crate) async fn skip(args: SkipArgs) -> Result<()> {
    let SkipArgs { pipeline, shard, .. } = &args;
    let cluster = args.cluster.connect()?;
    let search = FindBlockersRequest {
        pipeline: pipeline.clone(),
        shard: shard.clone(),
    };
    let find = async || cluster.call(AdminClient::find_blockers, search.clone()).await;
    let blockers = find().await?.blockers;
    if blockers.is_empty() {
        bail!(nothing_to_skip(&cluster, pipeline, shard).await?);
    }
    let blocker = choose(&args, blockers)?;
    let answer = |state: &str| json!({ "pipeline": pipeline, "shard": shard, "blocker": blocker, "state": state });
    if !args.cluster.json {
        print(false, &(), |()| describe(&args, &blocker))?;
    } else if !args.yes {
        return print(true, &answer("blocked"), |_| String::new());
    }
    ensure!(
        args.yes || is_confirmed("shard", shard).await?,
        "nothing was skipped; answer with the name, or give --yes in a script"
    );

    let request = SkipRequest {
        pipeline: pipeline.clone(),
        shard: shard.clone(),
        id: blocker.id.clone(),
    };
    cluster.call(AdminClient::skip, request).await?;
    // Another blocker may stop the task before it has a checkpoint after this one.
    let stops_again = |other: &Blocker| other.stops_task && other.id != blocker.id;
    let has_acted = async || {
        let now = find().await?;
        Ok(!now.pending.contains(&blocker.id) || now.blockers.iter().any(stops_again))
    };
    let has_waited = args.wait.until("the task to pass it", has_acted).await?;
    let now = find().await?;
    let is_skipped = has_waited && !now.pending.contains(&blocker.id);
    print(
        args.cluster.json,
        &answer(if is_skipped { "skipped" } else { "requested" }),
        |_| {
            let mut text = match is_skipped {
                true => format!("Skipped the {}.", blocker.extent),
                false => format!("The task skips the {} when it gets there.", blocker.extent),
            };
            if now.blockers.iter().any(stops_again) {
                text += " Something else has stopped the task now; run the command again to see it.";
            }
            text + &format!(" `tailrace tasks {pipeline}` shows what is diverged, and how to mend it.")
        },
    )
}

/// A blocker that has stopped the task is the only choice by default, since nothing else can happen before it is passed.
fn choose(args: &SkipArgs, mut blockers: Vec<Blocker>) -> Result<Blocker> {
    let task = format!("{}/{}", args.pipeline, args.shard);
    let listed = Vec::from_iter(blockers.iter().map(|it| format!("{} ({})", tables(it), it.id))).join(", ");
    if let Some(id) = &args.id {
        blockers.retain(|blocker| blocker.id == *id);
        ensure!(
            !blockers.is_empty(),
            "no blocker of task {task} has the id {id:?}, so nothing was skipped; it is blocked in {listed}"
        );
    }
    if let Some(table) = &args.table {
        blockers.retain(|blocker| blocker.tables.contains(table));
    }
    match &blockers[..] {
        [] => bail!("nothing that can be skipped blocks that table of task {task}; it is blocked in {listed}"),
        [first, rest @ ..] if first.stops_task || rest.is_empty() => Ok(first.clone()),
        _ => bail!("several tables of task {task} are blocked, so choose one with --table: {listed}"),
    }
}

async fn nothing_to_skip(cluster: &Cluster, pipeline: &str, shard: &str) -> Result<String> {
    let request = ListTasksRequest {
        pipeline: Some(pipeline.to_owned()),
        shard: Some(shard.to_owned()),
        ..Default::default()
    };
    let task = cluster.call(AdminClient::list_tasks, request).await?.tasks.pop();
    let task = task.unwrap_or_default();
    let mut text = format!(
        "task {pipeline}/{shard} is {}, and no row, record or transaction that can be skipped blocks it",
        task.state
    );
    if let Some(problem) = &task.problem {
        text += &format!("; its problem is that {problem}. {}", task.fix.unwrap_or_default());
    }
    Ok(text)
}

fn tables(blocker: &Blocker) -> String {
    match blocker.tables.is_empty() {
        true => "any table".to_owned(),
        false => blocker.tables.join(", "),
    }
}

fn describe(args: &SkipArgs, blocker: &Blocker) -> String {
    let Blocker {
        id,
        extent,
        position,
        cause,
        ..
    } = blocker;
    let harm = if blocker.stops_task {
        "stopped"
    } else {
        "parked a table of"
    };
    let key = blocker.key.iter().map(|key| format!("  key       {key}\n"));
    let effect = match (extent.as_str(), blocker.stops_task) {
        ("transaction", _) => "The sink will lack those of its changes that cannot be read.",
        ("row", false) => "The sink will lack this row as it is now. A repair sends what else the table has missed.",
        _ => "The sink will lack this change.",
    };
    let marked = if blocker.tables.is_empty() {
        "Every table"
    } else {
        "The table"
    };
    format!(
        "A {extent} has {harm} task {}/{}.\n  table     {}\n  position  {position}\n{}  cause     {cause}\n  id        {}\n\
         {effect} {marked} will be marked diverged.",
        args.pipeline,
        args.shard,
        tables(blocker),
        String::from_iter(key),
        shell_word(id),
    )
}
