use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use futures_util::{StreamExt, stream};
use tailrace_change::{Error, Finding, Verdict};

use crate::pipeline::Pipeline;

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
            let (source, sink) = tokio::join!(check_source(&pipeline), pipeline.sink.check(&pipeline.name));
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

pub async fn check_source(pipeline: &Pipeline) -> Vec<Finding> {
    if pipeline.source.finds_own_shards() {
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
