use std::io::IsTerminal;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use tailrace_admin::{NodeSecurityArgs, exit};
use tailrace_connector::{Finding, Verdict};
use tailrace_coordinator::{MemberConfig, TaskState, Timing};
use tokio::sync::watch;

use super::check::Scope;
use super::log::LogArgs;
use super::{Resources, Signals};
use crate::display::Display;
use crate::pipeline::{Document, Pipeline, SinkConfig};
use crate::runner::Overview;
use crate::task::Status;

/// With `--until-caught-up` a script is waiting, so retries do not go on for ever.
const GIVE_UP: Duration = Duration::from_secs(120);
const DIVERGENCES_SHOWN: usize = 20;

#[derive(clap::Args)]
pub struct RunArgs {
    /// A pipeline file, or mysql://USER:PASSWORD@HOST:PORT/DATABASE to print that database's changes
    #[arg(value_name = "FILE|URL")]
    pipeline: PathBuf,
    /// Where to keep state [default: for a local Iceberg warehouse, a folder in it; for Kafka, which holds
    /// its own checkpoints, and for stdout, which then starts afresh, a temporary one]
    #[arg(long, value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// Exit once the copies and repairs are done and all that the source held at the start is checkpointed;
    /// exits with 4 if a table is diverged
    #[arg(long)]
    until_caught_up: bool,
    /// Copy every table again and follow the log from now on, whatever the checkpoints say
    #[arg(long)]
    copy_again: bool,
    /// Where to serve /metrics and the admin API [default: a free loopback port]
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:0", hide_default_value = true)]
    listen: String,
    #[command(flatten)]
    resources: Resources,
    #[command(flatten)]
    log: LogArgs,
    #[command(flatten)]
    security: NodeSecurityArgs,
}

pub async fn run(args: RunArgs) -> Result<ExitCode> {
    let loaded = super::load(&args.pipeline);
    let prints_records = loaded.as_ref().is_ok_and(|(pipeline, _)| matches!(pipeline.sink, SinkConfig::Stdout));
    let display = args.log.start(!(prints_records && std::io::stdout().is_terminal()));
    let (pipeline, text) = loaded?;
    if prints_records {
        super::log::end_with_stdout();
    }
    let definition = Document(&text).without_secrets().map_err(anyhow::Error::msg)?;
    let mut signals = Signals::listen()?;

    let mut temporary = None;
    let usual =
        || pipeline.sink.data_dir(&pipeline.name).map_err(|cause| anyhow!("pipeline {}: {cause}", pipeline.name));
    let data_dir = match args.data_dir.map_or_else(usual, |given| Ok(Some(given)))? {
        Some(data_dir) => data_dir,
        None => temporary.insert(tempfile::TempDir::with_prefix("tailrace-")?).path().to_owned(),
    };
    // Nothing depends on the output of a URL's pipeline, or on what a terminal shows.
    let is_feed = prints_records && args.pipeline.exists() && !std::io::stdout().is_terminal();
    if temporary.is_some() && is_feed && pipeline.source.build("").starts_at_end() {
        bail!(
            "pipeline {}: with start = \"latest\" and no checkpoint, each run would skip the changes since the last; \
             give --data-dir, the same each time",
            pipeline.name
        );
    }
    let (listen, security) = (args.listen, args.security.try_into()?);
    let config = MemberConfig {
        data_dir,
        listen,
        advertise: None,
        zone: "default".into(),
        join: Vec::new(),
        bootstrap: false,
        security,
        timing: Timing::default(),
    };
    let (member, runner) = super::start(config, &args.resources, Some(definition.clone())).await?;
    member.apply_only(&definition).await?;
    if args.copy_again {
        member.copy_again(&pipeline.name).await?;
    }

    let resuming = if pipeline.source.kind.finds_own_shards { "run it again" } else { "run it with --copy-again" };
    let overview = runner.overview();
    let (outcome, all_stopped) = runner
        .run(async {
            tokio::select! {
                () = signals.next() => Ok(Ending::Clean),
                () = crate::pipes::until_abandoned(prints_records) => Ok(Ending::Clean),
                error = member.failed() => Err(error),
                Err(error) = check(&pipeline) => Err(error),
                outcome = watch_tasks(overview, display.as_ref(), args.until_caught_up, resuming) => outcome,
            }
        })
        .await;
    display.iter().for_each(Display::clear);
    if all_stopped {
        member.shutdown().await;
    }
    if crate::pipes::is_abandoned(prints_records) {
        return Ok(crate::pipes::exit_code());
    }
    match outcome? {
        Ending::Clean => Ok(ExitCode::SUCCESS),
        Ending::Diverged(explanation) => {
            super::log::last_words(&explanation);
            Ok(ExitCode::from(exit::UNHEALTHY))
        }
    }
}

enum Ending {
    Clean,
    /// Every task has caught up, but some table differs from its source.
    Diverged(anyhow::Error),
}

/// The same trials as `tailrace check`, beside the tasks, so that a shard that is down holds up no other.
async fn check(pipeline: &Pipeline) -> Result<()> {
    let log = |findings: &[Finding]| {
        for Finding { subject, message, fix, .. } in findings.iter().filter(|finding| finding.verdict != Verdict::Ok) {
            tracing::warn!("{subject}: {message}. Fix: {}", fix.as_deref().unwrap_or_default());
        }
    };
    let source = async {
        let findings = super::check::check_source(pipeline, Scope::Whole).await;
        log(&findings);
        Ok(())
    };
    let sink = async {
        let findings = pipeline.sink.check(&pipeline.name, &[]).await;
        match findings.iter().find(|finding| finding.is_fatal()) {
            Some(Finding { message, fix, .. }) => {
                bail!("pipeline {}: {message}\nfix: {}", pipeline.name, fix.as_deref().unwrap_or_default())
            }
            None => log(&findings),
        }
        Ok(())
    };
    tokio::try_join!(source, sink).map(drop)
}

/// Resolves when there is no reason left to run.
async fn watch_tasks(
    mut overview: watch::Receiver<Overview>,
    display: Option<&Display>,
    until_caught_up: bool,
    resuming: &str,
) -> Result<Ending> {
    loop {
        overview.changed().await?;
        let overview = overview.borrow_and_update();
        display.iter().for_each(|display| display.show(&overview));
        let has_failed =
            |status: &Status| status.report.state == TaskState::Failed || until_caught_up && status.stuck_for > GIVE_UP;
        let is_done = |status: &Status| has_failed(status) || until_caught_up && status.reading.caught_up;
        if overview.tasks.len() < overview.expected.max(1) || !overview.tasks.iter().all(|(_, status)| is_done(status))
        {
            continue;
        }
        if let Some((key, status)) = overview.tasks.iter().find(|(_, status)| has_failed(status)) {
            let [problem, fix] =
                [&status.report.problem, &status.report.fix].map(|it| it.as_deref().unwrap_or_default());
            let needs_port = fix.contains("`tailrace copy ");
            let here = if needs_port { format!(" Since this process ends, {resuming}.") } else { String::new() };
            bail!("task {key}: {problem}\nfix: {fix}{here}");
        }
        let rows: u64 = overview.tasks.iter().map(|(_, status)| status.report.rows).sum();
        tracing::info!("caught up, after {rows} rows");
        return Ok(explain_divergences(&overview, resuming).map_or(Ending::Clean, Ending::Diverged));
    }
}

fn explain_divergences(overview: &Overview, resuming: &str) -> Option<anyhow::Error> {
    let of_tasks = overview.tasks.iter().map(|(key, status)| (key, &status.summary.divergences));
    let mut all = of_tasks.flat_map(|(key, divergences)| divergences.iter().map(move |divergence| (key, divergence)));
    let shown = all.by_ref().take(DIVERGENCES_SHOWN);
    let mut text: String = shown.map(|(key, it)| format!("task {key}: {it}\nfix: {}\n", it.fix)).collect();
    match all.count() {
        0 if text.is_empty() => return None,
        0 => {}
        more => text += &format!("{more} more tables are diverged.\n"),
    }
    Some(anyhow!(
        "{text}Since this process ends, {resuming}. Or run it without --until-caught-up, and send `tailrace copy` or \
         `tailrace accept` to the port that it logs, with --cluster."
    ))
}
