use std::io::IsTerminal;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use tailrace_admin::{NodeSecurityArgs, exit};
use tailrace_change::Recovery;
use tailrace_connector::{Finding, RunFolder, StartMode, Verdict};
use tailrace_coordinator::{MemberConfig, TaskKey, TaskState, Timing};
use tailrace_runtime::{
    NodeExit, Overview, Pipeline, Scope, TaskStatus, check_destination, check_source, url_usages, without_secrets,
};
use tailrace_settings::Document;
use tempfile::TempDir;
use tokio::sync::watch;

use super::log::LogArgs;
use super::{Resources, Signals};
use crate::display::Display;
use crate::wiring::REGISTRY;

/// With `--until-caught-up` a script is waiting, so retries do not go on for ever.
const GIVE_UP: Duration = Duration::from_secs(120);
const DIVERGENCES_SHOWN: usize = 20;

#[derive(clap::Args)]
pub struct RunArgs {
    #[arg(
        value_name = "FILE|URL",
        help = format!("Run this pipeline file, or print the changes of {}", url_usages(&REGISTRY))
    )]
    pipeline: PathBuf,
    /// Keep state in this folder. Kinesis needs one, and stdout starts afresh without it [default: one in a local
    /// warehouse, or else a temporary one]
    #[arg(long, value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// Exit once the copies and repairs are done and all that the source held at the start is checkpointed. Exit with 4
    /// if a table is diverged
    #[arg(long)]
    until_caught_up: bool,
    /// Copy every table again and follow the log from now on, whatever the checkpoints say
    #[arg(long)]
    copy_again: bool,
    /// Pass the row, record or transaction that ended the last run, whose error gives both values; its table becomes
    /// diverged
    #[arg(long, num_args = 2, value_names = ["SHARD", "ID"])]
    skip: Vec<String>,
    /// Serve /metrics and the admin API here [default: a free loopback port]
    #[arg(
        long,
        value_name = "HOST:PORT",
        default_value = "127.0.0.1:0",
        hide_default_value = true
    )]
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
    let prints_records = loaded
        .as_ref()
        .is_ok_and(|(pipeline, _)| pipeline.sink.connector.capabilities().uses_stdout);
    let display = args.log.start(!(prints_records && std::io::stdout().is_terminal()));
    let (pipeline, text) = loaded?;
    if prints_records {
        super::log::end_with_stdout();
    }
    let definition = without_secrets(&REGISTRY, &Document(&text)).map_err(anyhow::Error::msg)?;
    let mut signals = Signals::listen()?;

    // Nothing depends on the output of a URL's pipeline, or on what a terminal shows.
    let is_feed = prints_records && args.pipeline.exists() && !std::io::stdout().is_terminal();
    let (data_dir, temporary) = match args.data_dir {
        Some(given) => (given, None),
        None => usual_data_dir(&pipeline, is_feed)?,
    };
    let config = MemberConfig {
        data_dir,
        listen: args.listen,
        advertise: None,
        zone: "default".into(),
        join: Vec::new(),
        bootstrap: false,
        security: args.security.try_into()?,
        timing: Timing::default(),
        // A cluster of one cannot lose its lease.
        raises_priority: false,
    };
    let (member, runner) = super::start(config, &args.resources, Some(definition.clone()), temporary.is_some()).await?;
    member.apply_only(&definition).await?;
    if args.copy_again {
        member.copy_again(&pipeline.name).await?;
    }
    for [shard, id] in args.skip.as_chunks().0 {
        member.skip(TaskKey::new(&pipeline.name, shard), id.clone()).await?;
    }

    let resuming = if pipeline.source.entry.finds_own_shards {
        "run it again"
    } else {
        "run it with --copy-again"
    };
    let overview = runner.overview();
    let (outcome, node_exit) = runner
        .run(async {
            tokio::select! {
                () = signals.next() => Ok(Ending::Clean),
                () = crate::pipes::until_abandoned(prints_records) => Ok(Ending::Clean),
                error = member.failed() => Err(error),
                Err(error) = check(&pipeline) => Err(error),
                outcome = watch_tasks(overview, display.as_ref(), args.until_caught_up, resuming) => outcome,
            }
        })
        .await?;
    if let Some(display) = &display {
        display.clear();
    }
    if node_exit == NodeExit::Drained {
        member.shutdown().await;
    }
    if crate::pipes::is_abandoned(prints_records) {
        return Ok(crate::pipes::exit_code());
    }
    match outcome? {
        Ending::Clean => Ok(ExitCode::SUCCESS),
        Ending::Diverged(explanation) => {
            super::log::log_exit_cause(&explanation);
            Ok(ExitCode::from(exit::UNHEALTHY))
        }
    }
}

/// This function returns the folder for a `run` without `--data-dir`. A temporary one lasts until the second value is
/// dropped.
fn usual_data_dir(pipeline: &Pipeline, is_feed: bool) -> Result<(PathBuf, Option<TempDir>)> {
    let name = &pipeline.name;
    match pipeline.sink.connector.capabilities().run_folder {
        RunFolder::Required => bail!(
            "pipeline {name}: this sink's checkpoints are kept in the data folder; give --data-dir, the same each time"
        ),
        RunFolder::Within(folder) => Ok((folder.join(format!(".tailrace-{name}")), None)),
        RunFolder::Temporary if is_feed && pipeline.source.build("").start_mode() == StartMode::Latest => bail!(
            "pipeline {name}: with start = \"latest\" and no checkpoint, each run would skip the changes since the \
             last; give --data-dir, the same each time"
        ),
        RunFolder::Temporary => {
            let temporary = TempDir::with_prefix("tailrace-")?;
            Ok((temporary.path().to_owned(), Some(temporary)))
        }
    }
}

enum Ending {
    Clean,
    /// Every task has caught up, but some table differs from its source.
    Diverged(anyhow::Error),
}

/// This function makes the same trials as `tailrace check` beside the tasks, so that a shard that is down holds up no
/// other.
async fn check(pipeline: &Pipeline) -> Result<()> {
    let log = |findings: &[Finding]| {
        for Finding {
            subject, message, fix, ..
        } in findings.iter().filter(|finding| finding.verdict != Verdict::Ok)
        {
            tracing::warn!("{subject}: {message}. Fix: {}", fix.as_deref().unwrap_or_default());
        }
    };
    let source = async {
        let findings = check_source(pipeline, Scope::Whole).await;
        log(&findings);
        Ok(())
    };
    let sink = async {
        let findings = check_destination(pipeline, &[]).await;
        match findings.iter().find(|finding| finding.is_fatal()) {
            Some(Finding { message, fix, .. }) => {
                bail!(
                    "pipeline {}: {message}\nfix: {}",
                    pipeline.name,
                    fix.as_deref().unwrap_or_default()
                )
            }
            None => log(&findings),
        }
        Ok(())
    };
    tokio::try_join!(source, sink).map(drop)
}

/// This function resolves when there is no reason left to run.
async fn watch_tasks(
    mut overview: watch::Receiver<Overview>,
    display: Option<&Display>,
    until_caught_up: bool,
    resuming: &str,
) -> Result<Ending> {
    loop {
        overview.changed().await?;
        let overview = overview.borrow_and_update();
        if let Some(display) = display {
            display.show(&overview);
        }
        let has_failed = |status: &TaskStatus| {
            status.report.state == TaskState::Failed || until_caught_up && status.stuck_for > GIVE_UP
        };
        let is_done = |status: &TaskStatus| has_failed(status) || until_caught_up && status.stats.caught_up;
        if overview.tasks.len() < overview.expected.max(1) || !overview.tasks.iter().all(|(_, status)| is_done(status))
        {
            continue;
        }
        if let Some((key, status)) = overview.tasks.iter().find(|(_, status)| has_failed(status)) {
            return Err(explain_failure(key, status, resuming));
        }
        let rows: u64 = overview.tasks.iter().map(|(_, status)| status.report.rows).sum();
        tracing::info!("caught up, after {rows} rows");
        return Ok(explain_divergences(&overview, resuming).map_or(Ending::Clean, Ending::Diverged));
    }
}

fn explain_failure(key: &TaskKey, status: &TaskStatus, resuming: &str) -> anyhow::Error {
    let problem = status.report.problem.as_deref().unwrap_or_default();
    let fix = status.report.fix.as_deref().unwrap_or_default();
    // The fix then advises `tailrace copy`, which needs a process that still listens.
    let needs_copy = status
        .error
        .as_ref()
        .is_some_and(|error| error.kind.recovery() == Recovery::StopUntilCopied);
    let mut here = if needs_copy {
        format!(" Since this process ends, {resuming}.")
    } else {
        String::new()
    };
    if let Some(blocker) = status.error.as_ref().and_then(|error| error.blocker.as_ref()) {
        let [shard, id] = [&key.shard, &blocker.id].map(|word| tailrace_change::shell_word(word));
        here += &format!(" In place of `tailrace skip`, run it again with --skip {shard} {id}");
    }
    anyhow!("task {key}: {problem}\nfix: {fix}{here}")
}

fn explain_divergences(overview: &Overview, resuming: &str) -> Option<anyhow::Error> {
    let of_tasks = overview
        .tasks
        .iter()
        .map(|(key, status)| (key, &status.summary.divergences));
    let mut all = of_tasks.flat_map(|(key, divergences)| divergences.iter().map(move |divergence| (key, divergence)));
    let shown = all.by_ref().take(DIVERGENCES_SHOWN);
    let mut text: String = shown
        .map(|(key, it)| format!("task {key}: {it}\nfix: {}\n", it.fix))
        .collect();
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
