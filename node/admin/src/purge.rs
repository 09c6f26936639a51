//! This module runs `purge`.

use anyhow::{Result, anyhow, bail, ensure};
use clap::Args;
use tailrace_proto::{PurgeItem, PurgeRequest, PurgeResponse, admin_client::AdminClient};

use crate::{
    confirmation::is_confirmed,
    connection::{ClusterArgs, Failure},
    exit,
    output::{print, print_to_stderr, printable, problem},
};

#[derive(Debug, Args)]
pub struct PurgeArgs {
    /// Name a deleted pipeline, or with --shard an existing one
    pipeline: String,
    /// Remove the rows of this retired shard from the sink, with its checkpoint and its slot
    #[arg(long)]
    shard: Option<String>,
    /// Only show what would be removed
    #[arg(long, conflicts_with = "yes")]
    dry_run: bool,
    /// Do not ask for confirmation
    #[arg(long)]
    yes: bool,
    /// Have the cluster forget what cannot be removed, as when its server is gone for good
    #[arg(long)]
    forget: bool,
    #[command(flatten)]
    cluster: ClusterArgs,
}

pub(crate) async fn purge(args: PurgeArgs) -> Result<()> {
    if !args.yes {
        let preview = call(&args, true).await?;
        let has_work = preview.items.iter().any(|item| item.outcome == PurgeItem::WOULD_REMOVE);
        if args.dry_run || !has_work {
            return conclude(&args, &preview);
        }
        print_to_stderr(render(&preview).trim_end());
        let (noun, name) = match &args.shard {
            Some(shard) => ("shard", shard),
            None => ("pipeline", &args.pipeline),
        };
        ensure!(
            is_confirmed(noun, name).await?,
            "nothing was removed; answer with the name, or give --yes in a script"
        );
    }
    conclude(&args, &call(&args, false).await?)
}

fn conclude(args: &PurgeArgs, response: &PurgeResponse) -> Result<()> {
    print(args.cluster.json, response, render)?;
    let incomplete = Failure {
        code: exit::UNHEALTHY,
        message: String::new(),
    };
    ensure!(response.is_complete, incomplete);
    Ok(())
}

async fn call(args: &PurgeArgs, dry_run: bool) -> Result<PurgeResponse> {
    let request = PurgeRequest {
        pipeline: args.pipeline.clone(),
        shard: args.shard.clone(),
        dry_run,
        forget: args.forget,
    };
    let mut responses = args.cluster.connect()?.call(AdminClient::purge, request).await?;
    loop {
        let response = match responses.message().await {
            Ok(Some(response)) => response,
            Err(status) if std::error::Error::source(&status).is_none() => {
                return Err(anyhow!("{}", printable(status.message())));
            }
            Ok(None) | Err(_) => bail!("the node stopped before the purge had ended; run it again"),
        };
        match &response.progress {
            Some(progress) if !args.cluster.json => print_to_stderr(progress),
            Some(_) => {}
            None => return Ok(response),
        }
    }
}

fn render(response: &PurgeResponse) -> String {
    let subject = match &response.shard {
        Some(shard) => format!("shard {shard} of pipeline {}", response.pipeline),
        None => format!("pipeline {}", response.pipeline),
    };
    let (removed, headings) = match response.dry_run {
        true => (PurgeItem::WOULD_REMOVE, ["Would remove", "Would keep", "Cannot remove"]),
        false => (PurgeItem::REMOVED, ["Removed", "Kept", "Could not remove"]),
    };
    let mut text = String::new();
    if response.items.iter().all(|item| item.outcome == PurgeItem::KEPT) {
        text += &format!("The cluster knows of nothing to remove for {subject}.\n");
    }
    for (outcome, heading) in [removed, PurgeItem::KEPT, PurgeItem::LEFT].iter().zip(headings) {
        let mut items = response.items.iter().filter(|item| item.outcome == *outcome).peekable();
        if items.peek().is_some() {
            text += &format!("{heading}, for {subject}:\n");
        }
        for item in items {
            let detail = item.count.map(|count| count.to_string()).or(item.why.clone());
            let lines = problem(&item.what, detail.as_deref(), item.fix.as_deref());
            text.extend(lines.lines().map(|line| format!("  {line}\n")));
        }
    }
    text
}
