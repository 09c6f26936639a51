//! `copy` and `verify`

use anyhow::{Result, anyhow, bail};
use clap::Args;
use tailrace_proto::{
    CopyRequest, ListTasksRequest, ResetPositionRequest, TableVerdict, Task, VerifyRequest, admin_client::AdminClient,
};

use crate::{
    connection::{ClusterArgs, Failure},
    exit,
    output::{count, print, printable, some_of, table},
};

const KEYS_SHOWN: usize = 20;

#[derive(Debug, Args)]
pub struct CopyArgs {
    pipeline: String,
    /// As database.table. Without it, every table is copied and the log is followed from now on
    table: Option<String>,
    /// Only on this shard
    #[arg(long)]
    shard: Option<String>,
    #[command(flatten)]
    cluster: ClusterArgs,
}

#[derive(Debug, Args)]
pub struct VerifyArgs {
    pipeline: String,
    /// Only these: database.table, where * is any run of characters
    tables: Option<String>,
    /// Only this shard
    #[arg(long)]
    shard: Option<String>,
    #[command(flatten)]
    cluster: ClusterArgs,
}

pub(crate) async fn copy(CopyArgs { pipeline, table, shard, cluster: args }: CopyArgs) -> Result<()> {
    let cluster = args.connect()?;
    let request = ListTasksRequest { pipeline: Some(pipeline.clone()), shard: shard.clone(), ..Default::default() };
    let tasks = cluster.call(AdminClient::list_tasks, request).await?.tasks;
    // A task that cannot follow its log has missed changes of every table, so one table's copy would not be enough.
    let has_gap = |task: &Task| {
        task.state == "failed" && task.fix.as_ref().is_some_and(|fix| tailrace_change::asks_to_copy_again(fix))
    };
    let (whole, one): (Vec<_>, Vec<_>) = tasks.into_iter().partition(|task| table.is_none() || has_gap(task));
    let [whole, one] = [whole, one].map(|tasks| tasks.into_iter().map(|task| task.shard).collect::<Vec<_>>());
    if let Some(table) = table.clone() {
        cluster.call(AdminClient::copy, CopyRequest { pipeline: pipeline.clone(), table, shard }).await?;
    }
    for shard in whole.clone() {
        let request = ResetPositionRequest { pipeline: pipeline.clone(), shard, position: "copy".into() };
        cluster.call(AdminClient::reset_position, request).await?;
    }
    let done = serde_json::json!({ "pipeline": pipeline, "table": table, "shards": one, "shards_copied_whole": whole });
    print(args.json, &done, |_| {
        let lines = [(table.as_deref().unwrap_or_default(), &one), ("every table", &whole)];
        let lines = lines.into_iter().filter(|(_, shards)| !shards.is_empty());
        let text: String =
            lines.map(|(what, shards)| format!("Copying {what} again on {}.\n", some_of(shards))).collect();
        text + &format!("`tailrace tasks {pipeline}` shows the progress.")
    })
}

pub(crate) async fn verify(VerifyArgs { pipeline, tables, shard, cluster }: VerifyArgs) -> Result<()> {
    let mut responses = cluster.connect()?.call(AdminClient::verify, VerifyRequest { pipeline, shard, tables }).await?;
    let verdicts = loop {
        let response = responses.message().await.map_err(|status| anyhow!("{}", printable(status.message())))?;
        let Some(response) = response else { bail!("the node stopped before it had a result") };
        match response.progress {
            Some(progress) if !cluster.json => eprintln!("{}", printable(&progress)),
            Some(_) => {}
            None => break response.tables,
        }
    };
    print(cluster.json, &verdicts, |verdicts| render(verdicts))?;
    if verdicts.iter().any(|verdict| differences(verdict) > 0) {
        bail!(Failure { code: exit::UNHEALTHY, message: String::new() });
    }
    Ok(())
}

fn differences(verdict: &TableVerdict) -> u64 {
    verdict.missing + verdict.extra + verdict.different
}

fn render(verdicts: &[TableVerdict]) -> String {
    let rows = verdicts.iter().map(|it| {
        let [equal, in_flight, missing, extra, different] =
            [it.equal, it.in_flight, it.missing, it.extra, it.different].map(|count| count.to_string());
        [it.table.clone(), equal, in_flight, missing, extra, different]
    });
    let mut text = table(["TABLE", "EQUAL", "IN FLIGHT", "MISSING", "EXTRA", "DIFFERENT"], rows) + "\n";
    for verdict in verdicts {
        text.extend(
            verdict.skipped.iter().take(KEYS_SHOWN).map(|why| format!("{} was not compared on {why}\n", verdict.table)),
        );
        for difference in verdict.differences.iter().take(KEYS_SHOWN) {
            let columns = if difference.columns.is_empty() {
                String::new()
            } else {
                format!(" in {}", some_of(&difference.columns))
            };
            text += &format!(
                "{} on {}: key {} is {}{columns}\n",
                verdict.table, difference.shard, difference.key, difference.kind
            );
        }
    }
    match verdicts.iter().map(differences).sum::<u64>() {
        0 => text + &format!("No differences in {}.", count(verdicts.len(), "table")),
        keys => text + &format!("Differences in {}. `tailrace copy PIPELINE TABLE` mends a table.", count(keys, "key")),
    }
}
