//! This module runs `tables`.

use anyhow::{Result, bail, ensure};
use clap::Args;
use tailrace_change::shell_word;
use tailrace_coordinator::inspection::STREAMING;
use tailrace_proto::{
    ListTablesRequest, ListTablesResponse, MissingTasks, TableReport, TableShard, admin_client::AdminClient,
};

use crate::{
    connection::{Cluster, ClusterArgs, Failure},
    exit,
    output::{count, format_counts, or_dash, print, problem, seconds, some_of, table},
};

/// A shard with this much lag is named beside its table.
const BEHIND_SECONDS: f64 = 1.0;
const SHARDS_NAMED: usize = 3;

#[derive(Debug, Args)]
pub struct ListArgs {
    /// Name the pipeline
    pipeline: String,
    /// List only the tables that match this database.table, where * is any text. A single table is shown shard by shard
    table: Option<String>,
    /// Keep to this shard
    #[arg(long)]
    shard: Option<String>,
    #[command(flatten)]
    cluster: ClusterArgs,
}

pub(crate) async fn list(args: ListArgs) -> Result<()> {
    let request = ListTablesRequest {
        pipeline: args.pipeline.clone(),
        shard: args.shard.clone(),
        tables: args.table.clone(),
    };
    let cluster = args.cluster.connect()?;
    let response = cluster.call(AdminClient::list_tables, request.clone()).await?;
    if let Some(unknown) = unknown_table(&cluster, request, &response).await {
        bail!(unknown);
    }
    print(args.cluster.json, &response, |response| render(&args, response))?;
    ensure!(
        response.missing.iter().all(|missing| missing.node.is_none()),
        Failure {
            code: exit::UNHEALTHY,
            message: String::new()
        }
    );
    Ok(())
}

/// If every task has answered and none knows the table that was asked for, this function says so and names the others.
pub(crate) async fn unknown_table(
    cluster: &Cluster,
    mut request: ListTablesRequest,
    response: &ListTablesResponse,
) -> Option<String> {
    let pattern = request.tables.take()?;
    if !response.tables.is_empty() || !response.missing.is_empty() {
        return None;
    }
    let place = request.shard.as_ref().map(|shard| format!(" on shard {shard}"));
    let (pipeline, place) = (&request.pipeline, place.unwrap_or_default());
    let mut text = format!("pipeline {pipeline} knows no table {pattern:?}{place}");
    let all = cluster
        .call(AdminClient::list_tables, request)
        .await
        .unwrap_or_default();
    let mut names = Vec::from_iter(all.tables.into_iter().map(|it| it.table));
    names.sort();
    if !names.is_empty() {
        text += &format!("; it knows {}", some_of(&names));
    }
    if response.unlisted_shards > 0 {
        let shards = count(response.unlisted_shards, "shard");
        text += &format!("; on {shards}, a table is known only once it has had a row since its task started");
    }
    Some(text)
}

fn render(args: &ListArgs, response: &ListTablesResponse) -> String {
    let names_one = args.table.as_ref().is_some_and(|name| !name.contains(['*', '/']));
    let mut text = match &response.tables[..] {
        [] => "No table is known.\n".to_owned(),
        [only] if names_one => by_shard(only),
        tables => by_table(tables),
    };
    for table in &response.tables {
        if let Some(shard) = table.shards.iter().find(|shard| shard.cause.is_some()) {
            let subject = format!("{} is {} on {}", table.table, shard.state, shard.shard);
            text += &problem(&subject, shard.cause.as_deref(), shard.fix.as_deref());
        }
    }
    let has_more = |table: &&TableReport| table.shards.iter().filter(|it| is_notable(it)).count() > SHARDS_NAMED;
    if let Some(table) = response.tables.iter().find(has_more).filter(|_| !names_one) {
        let command = format!("tailrace tables {} {}", args.pipeline, shell_word(&table.table));
        text += &format!("`{command}` lists all shards of a table.\n");
    }
    text.extend(response.missing.iter().map(describe_missing));
    if response.is_cut {
        text +=
            "warning: only the worst tables are listed, and their figures may lack shards; name a table or a shard\n";
    }
    if response.unlisted_shards > 0 {
        let shards = count(response.unlisted_shards, "shard");
        text += &format!("On {shards}, a table counts only once it has had a row since its task started.\n");
    }
    text
}

fn by_table(tables: &[TableReport]) -> String {
    let rows = tables.iter().map(|it| {
        [
            it.table.clone(),
            it.state.clone(),
            match it.shard_counts.values().sum::<u64>() {
                shards if it.shard_counts.len() == 1 => shards.to_string(),
                _ => format_counts(&it.shard_counts),
            },
            it.rows.to_string(),
            it.pending_rows.to_string(),
            or_dash(it.lag_seconds.map(seconds)),
            copy(it.copied_rows, it.estimated_rows),
            worst_shards(it),
        ]
    });
    let header = [
        "TABLE",
        "STATE",
        "SHARDS",
        "ROWS",
        "PENDING",
        "LAG",
        "COPY",
        "WORST SHARDS",
    ];
    table(header, rows)
}

fn by_shard(report: &TableReport) -> String {
    let rows = report.shards.iter().map(|it| {
        [
            it.shard.clone(),
            it.state.clone(),
            it.rows.to_string(),
            it.pending_rows.to_string(),
            or_dash(it.lag_seconds.map(seconds)),
            copy(it.copied_rows, it.estimated_rows),
            it.task_state.clone(),
        ]
    });
    table(["SHARD", "STATE", "ROWS", "PENDING", "LAG", "COPY", "TASK"], rows)
}

fn is_notable(shard: &TableShard) -> bool {
    shard.state != STREAMING || shard.lag_seconds >= Some(BEHIND_SECONDS)
}

fn worst_shards(table: &TableReport) -> String {
    let describe = |shard: &TableShard| match shard.lag_seconds {
        Some(lag) if lag >= BEHIND_SECONDS => format!("{} ({})", shard.shard, seconds(lag)),
        _ => format!("{} ({})", shard.shard, shard.state),
    };
    let mut named = Vec::from_iter(table.shards.iter().filter(|shard| is_notable(shard)).map(describe));
    if named.len() > SHARDS_NAMED {
        named.truncate(SHARDS_NAMED);
        named.push("…".to_owned());
    }
    or_dash(Some(named.join(", ")).filter(|text| !text.is_empty()))
}

fn copy(copied: Option<u64>, estimated: Option<u64>) -> String {
    let progress = copied.zip(estimated);
    or_dash(progress.map(|(copied, estimated)| format!("{copied} of about {estimated}")))
}

fn describe_missing(MissingTasks { node, cause, shards }: &MissingTasks) -> String {
    let why = match node {
        Some(node) => format!("node {node} did not answer ({cause})"),
        None if shards.len() == 1 => format!("its task is {cause}"),
        None => format!("their tasks are {cause}"),
    };
    let (count, names) = (count(shards.len(), "shard"), some_of(shards));
    format!("warning: the figures lack {count} ({names}), since {why}\n")
}
