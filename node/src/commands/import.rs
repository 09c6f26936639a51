use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use tailrace_import::{Handover, Imported, Inputs, Options, SinkHandover, Verdict};
use tailrace_runtime::Pipeline;
use tailrace_settings::Document;
use tailrace_source_kafka::confirm_handover;

use crate::wiring::REGISTRY;

/// Connect answers a request to stop before its tasks have stopped.
const TIME_TO_STOP: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub struct ImportArgs {
    /// Read these connectors (as JSON, .properties, YAML, Terraform or a script) with their offsets and worker's
    /// settings, this URL of Kafka Connect, or this JSON of DMS tasks and endpoints
    #[arg(required = true, value_name = "FILE|URL")]
    inputs: Vec<PathBuf>,
    /// Take only the connectors or tasks of this name, where * is any text
    #[arg(long, value_name = "NAME")]
    only: Vec<String>,
    /// Give the pipeline this name [default: the connector's or the task's]
    #[arg(long)]
    name: Option<String>,
    /// Use these Kafka brokers [default: the worker's, or else the connector's]
    #[arg(long, value_name = "HOST:PORT,...")]
    brokers: Option<String>,
    /// Import as if each connector had this setting
    #[arg(long, value_name = "KEY=VALUE", value_parser = setting)]
    set: Vec<(String, String)>,
    /// Import as if no connector had this setting, where * is any text
    #[arg(long, value_name = "KEY")]
    unset: Vec<String>,
    /// Write to topics of this prefix, in place of each Debezium connector's own
    #[arg(long, value_name = "PREFIX")]
    topic_prefix: Option<String>,
    /// Let every shard capture the tables of all connectors, where their lists differ
    #[arg(long)]
    merge_tables: bool,
    /// Make a pipeline that can run beside the old one, on topics, tables or a stream marked with this label
    #[arg(long, value_name = "LABEL", value_parser = label)]
    beside: Option<String>,
    /// Start as a new connector or task would, not where the old one stopped
    #[arg(long, conflicts_with = "beside")]
    no_offsets: bool,
    /// Print the pipeline and the account of each setting as one JSON object
    #[arg(long)]
    json: bool,
}

fn setting(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=')
        .map(|(key, value)| (key.trim().into(), value.trim().into()))
        .ok_or("give KEY=VALUE")
}

fn label(text: &str) -> Result<String, &'static str> {
    let is_legal = (1..=16).contains(&text.len()) && text.chars().all(|it| matches!(it, 'a'..='z' | '0'..='9'));
    if is_legal {
        Ok(text.into())
    } else {
        Err("give up to 16 small letters and digits, such as trial")
    }
}

pub async fn run(args: ImportArgs) -> Result<ExitCode> {
    let ImportArgs {
        inputs: given,
        only,
        name,
        brokers,
        set,
        unset,
        topic_prefix,
        merge_tables,
        beside,
        no_offsets,
        json,
    } = args;
    let handover = match beside {
        Some(label) => Handover::Beside(label),
        None if no_offsets => Handover::Afresh,
        None => Handover::TakeOver,
    };
    let options = Options {
        name,
        only,
        set,
        unset,
        brokers,
        topic_prefix,
        merge_tables,
        handover,
        keeps_secrets: false,
    };
    let start = Instant::now();
    let is_live = given.iter().any(|input| as_url(input).is_some());
    let mut imported = import(&given, &options).await?;
    while is_live && imported.found_a_connector_running() && start.elapsed() < TIME_TO_STOP {
        tokio::time::sleep(Duration::from_millis(500)).await;
        imported = import(&given, &options).await?;
    }
    if let Some(SinkHandover {
        source,
        control_topic,
        group,
    }) = imported.sink_handover.take()
        && let Err(error) = confirm_handover(source.try_into()?, control_topic, group).await
    {
        imported.refuse_offsets(error.explain());
    }
    if json {
        writeln!(std::io::stdout(), "{:#}", serde_json::json!(imported))?;
    } else {
        write!(super::log::Stderr, "{}", imported.account())?;
        write!(
            std::io::stdout(),
            "{}",
            imported.pipeline.as_deref().unwrap_or_default()
        )?;
    }
    let Some(text) = &imported.pipeline else {
        let refused = imported
            .settings
            .iter()
            .filter(|outcome| outcome.verdict == Verdict::Refused)
            .count();
        bail!(
            "settings refused: {refused}. Do as its line says, change one with --set KEY=VALUE, or do without it by --unset KEY"
        );
    };
    if let Err(cause) = Pipeline::parse(&REGISTRY, &Document(text)) {
        bail!("the pipeline was printed, but needs correcting: {cause}");
    }
    Ok(ExitCode::SUCCESS)
}

fn as_url(input: &Path) -> Option<&str> {
    input.to_str().filter(|text| text.contains("://"))
}

async fn import(given: &[PathBuf], options: &Options) -> Result<Imported> {
    let mut inputs = Inputs::default();
    for input in given {
        match as_url(input) {
            Some(url) => inputs.add_connect(url, options.handover == Handover::TakeOver).await?,
            None => inputs.add_file(input)?,
        }
    }
    tailrace_import::import(inputs, options)
}
