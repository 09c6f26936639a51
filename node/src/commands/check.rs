use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use futures_util::{StreamExt, stream};
use tailrace_change::{Error, Finding, Verdict};

use crate::pipeline::{Pipeline, SinkConfig};

const SHARDS_AT_ONCE: usize = 32;

#[derive(clap::Args)]
pub struct CheckArgs {
    /// A pipeline file, or mysql://USER:PASSWORD@HOST:PORT/DATABASE
    #[arg(value_name = "FILE")]
    pipeline: PathBuf,
    /// Print the findings as a JSON array
    #[arg(long)]
    json: bool,
}

pub async fn run(args: CheckArgs) -> Result<ExitCode> {
    let findings = match super::load(&args.pipeline) {
        Ok((pipeline, _)) => {
            let (source, sink) = tokio::join!(check_source(&pipeline), check_output(&pipeline));
            [vec![Finding::ok("file", format!("pipeline {} is well formed", pipeline.name))], source, sink].concat()
        }
        Err(error) => vec![Finding::fail(
            "file",
            Error::lasting(format!("{error:#}"), "Correct it; docs/pipeline-file.md lists the keys."),
        )],
    };
    let mut out = std::io::stdout().lock();
    if args.json {
        writeln!(out, "{:#}", serde_json::json!(findings))?;
    } else {
        for Finding { verdict, subject, message, fix, .. } in &findings {
            let label = match verdict {
                Verdict::Ok => "ok  ",
                Verdict::Warn => "warn",
                Verdict::Fail => "FAIL",
            };
            writeln!(out, "{label} {subject}: {message}")?;
            fix.iter().try_for_each(|fix| writeln!(out, "     fix: {fix}"))?;
        }
    }
    Ok(if findings.iter().any(|finding| finding.verdict == Verdict::Fail) {
        ExitCode::FAILURE
    } else {
        ExitCode::SUCCESS
    })
}

/// The format against the tables of one shard, then the sink.
async fn check_output(pipeline: &Pipeline) -> Vec<Finding> {
    let (mut findings, mut keyings) = (Vec::new(), Vec::new());
    let needs_tables = matches!(pipeline.sink, SinkConfig::Kinesis(_)) || !pipeline.format.reads_back();
    if needs_tables && let Some((name, shard)) = pipeline.read_shards().await.unwrap_or_default().pop_first() {
        match pipeline.source.build(&name).tables(&shard.hosts).await {
            Ok(tables) => {
                for table in tables {
                    match pipeline.format.keying(&table) {
                        Ok(keying) => keyings.push((table.name.clone(), keying)),
                        Err(error) => findings.push(Finding::fail(format!("table {}", table.name), error)),
                    }
                }
            }
            Err(error) => findings.push(Finding::warn("format", format!("no table was looked at: {error}"), error.fix)),
        }
    }
    if let (SinkConfig::Stdout, Some(loss)) = (&pipeline.sink, pipeline.format.loss_in_values_alone()) {
        findings.push(Finding::warn("format", loss.cause, loss.fix));
    }
    findings.extend(keyings.iter().filter_map(|(table, keying)| keying.finding(table)));
    [findings, pipeline.sink.check(&pipeline.name, &keyings).await].concat()
}

pub async fn check_source(pipeline: &Pipeline) -> Vec<Finding> {
    if pipeline.source.kind.finds_own_shards {
        return pipeline.source.build("").check(&[]).await;
    }
    let shards = match pipeline
        .read_shards()
        .await
        .and_then(|shards| if shards.is_empty() { Err("it lists no shard".into()) } else { Ok(shards) })
    {
        Ok(shards) => shards,
        Err(cause) => {
            return vec![Finding::fail(
                "topology",
                Error::passing(cause, "Correct [source.topology], or what it points to."),
            )];
        }
    };
    let checks = stream::iter(shards).map(|(name, shard)| async move {
        let mut findings = pipeline.source.build(&name).check(&shard.hosts).await;
        findings.iter_mut().for_each(|finding| finding.subject = format!("shard {name}, {}", finding.subject));
        findings
    });
    checks.buffered(SHARDS_AT_ONCE).concat().await
}
