use std::io::Write;
use std::process::ExitCode;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::json;
use tailrace_admin::{ClusterArgs, Paused};
use tailrace_settings::Document;

use crate::wiring::REGISTRY;

#[derive(clap::Args)]
pub struct ExportArgs {
    /// Name a paused pipeline
    pipeline: String,
    /// Export this shard, if the source has several. Each becomes one connector
    #[arg(long)]
    shard: Option<String>,
    /// Use this as the connector's topic.prefix [default: the pipeline's, if it has one shard]
    #[arg(long, value_name = "PREFIX")]
    topic_prefix: Option<String>,
    #[command(flatten)]
    cluster: ClusterArgs,
}

pub async fn run(args: ExportArgs) -> Result<ExitCode> {
    tailrace_admin::conclude(export(args).await)
}

async fn export(args: ExportArgs) -> Result<()> {
    let name = &args.pipeline;
    let Paused {
        definition,
        mut positions,
    } = tailrace_admin::paused(&args.cluster, name).await?;
    let source = REGISTRY.source_of(&Document(&definition)).map_err(anyhow::Error::msg)?;
    let definition: toml::Table = definition.parse().context("cannot read the pipeline's definition")?;
    let setting = |section: &str, key: &str| definition.get(section)?.get(key)?.as_str();
    let shards = positions.len();
    positions.retain(|(shard, _)| args.shard.as_ref().is_none_or(|chosen| chosen == shard));
    ensure!(
        !positions.is_empty(),
        "pipeline {name} has no such shard; `tailrace tasks {name}` lists them"
    );

    let mut offsets = Vec::new();
    for (shard, position) in &positions {
        let not_yet = |cause| anyhow!("task {name}/{shard}: {cause}. Resume the pipeline, and pause it again later");
        let position = position
            .as_deref()
            .ok_or_else(|| not_yet("it did not stop at a checkpoint".into()))?;
        // Under any other prefix than its own, the connector would not see the offset, and say nothing.
        let usual = (shards == 1).then(|| setting("format", "topic_prefix").unwrap_or(name));
        let prefix = match args.topic_prefix.as_deref().or(usual) {
            Some(prefix) if positions.len() == 1 => prefix,
            _ if source.finds_own_shards => "",
            _ => bail!("pipeline {name} has {shards} shards; give --shard, and its connector's --topic-prefix"),
        };
        offsets.extend((source.connect_offsets)(shard, position, prefix).map_err(not_yet)?);
    }
    Ok(writeln!(std::io::stdout(), "{:#}", json!({ "offsets": offsets }))?)
}
