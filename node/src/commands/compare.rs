use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, anyhow};
use tailrace_shadow::Comparison;

#[derive(clap::Args)]
pub struct CompareArgs {
    /// Read the trial's pipeline from this file
    file: PathBuf,
    /// Give the label that `import --beside` was given
    #[arg(long, value_name = "LABEL")]
    beside: String,
    /// Read this many of each topic's newest records
    #[arg(long, default_value = "20000", value_name = "N", value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
    records: u32,
    /// Do not count a record as missing if it is this close to the start or the end
    #[arg(long, default_value = "10s", value_name = "DURATION", value_parser = humantime::parse_duration)]
    margin: Duration,
    /// Print JSON, for scripts
    #[arg(long)]
    json: bool,
}

pub async fn run(args: CompareArgs) -> Result<ExitCode> {
    let (_, definition) = super::load(&args.file)?;
    let comparison = Comparison {
        label: args.beside,
        records: args.records,
        margin: args.margin,
    };
    let report = comparison
        .run(&definition)
        .await
        .map_err(|error| anyhow!(error.explain()))?;
    match args.json {
        true => writeln!(std::io::stdout(), "{:#}", serde_json::json!(report))?,
        false => write!(std::io::stdout(), "{report}")?,
    }
    Ok(if report.is_same() {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    })
}
