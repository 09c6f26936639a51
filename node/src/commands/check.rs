use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use tailrace_change::{Error, ErrorKind};
use tailrace_connector::{Finding, Verdict};
use tailrace_runtime::{Scope, check, url_usages};

use crate::wiring::REGISTRY;

#[derive(clap::Args)]
pub struct CheckArgs {
    #[arg(value_name = "FILE", help = format!("Check this pipeline file, or {}", url_usages(&REGISTRY)))]
    pipeline: PathBuf,
    /// Print JSON, for scripts
    #[arg(long)]
    json: bool,
}

pub async fn run(args: CheckArgs) -> Result<ExitCode> {
    let findings = match super::load(&args.pipeline) {
        Ok((pipeline, _)) => check(&pipeline, Scope::Whole).await,
        Err(error) => {
            let fix = "Correct it; docs/reference/settings.md lists the keys.";
            vec![Finding::fail(
                "file",
                Error::new(ErrorKind::Config, format!("{error:#}"), fix),
            )]
        }
    };
    let mut out = std::io::stdout().lock();
    if args.json {
        writeln!(out, "{:#}", serde_json::json!(findings))?;
    } else {
        for finding in &findings {
            print(finding, &mut out)?;
        }
    }
    let has_failure = findings.iter().any(|finding| finding.verdict == Verdict::Fail);
    Ok(if has_failure {
        ExitCode::FAILURE
    } else {
        ExitCode::SUCCESS
    })
}

fn print(finding: &Finding, out: &mut impl Write) -> std::io::Result<()> {
    let label = match finding.verdict {
        Verdict::Ok => "ok  ",
        Verdict::Warn => "warn",
        Verdict::Fail => "FAIL",
    };
    writeln!(out, "{label} {}: {}", finding.subject, finding.message)?;
    if let Some(fix) = &finding.fix {
        writeln!(out, "     fix: {fix}")?;
    }
    Ok(())
}
