use std::collections::HashSet;
use std::convert::identity;
use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use futures_util::{StreamExt, stream};
use tailrace_change::{Error, TableSchema};
use tailrace_columns::{Coverage, Screen};
use tailrace_connector::{Finding, Verdict};
use tailrace_coordinator::Shard;
use tokio::time::{Instant, timeout, timeout_at};

use crate::pipeline::{Pipeline, SinkConfig};

const SHARDS_AT_ONCE: usize = 32;
/// A check for `apply` must end well before the command gives up on the node.
const BRIEF_PATIENCE: Duration = Duration::from_secs(15);
/// An edit waits this long for a source that may be down.
const REFUSAL_PATIENCE: Duration = Duration::from_secs(5);

/// How much a check tries.
#[derive(Clone, Copy)]
pub enum Scope<'a> {
    Whole,
    /// As many shards as are tried at once, these first, and only until the deadline.
    Brief {
        first_shards: &'a [String],
        deadline: Instant,
    },
}

impl<'a> Scope<'a> {
    pub fn brief(first_shards: &'a [String]) -> Self {
        Self::Brief { first_shards, deadline: Instant::now() + BRIEF_PATIENCE }
    }

    /// The result of the work, or else a finding that says that its time ran out.
    async fn limit<T>(self, subject: &str, work: impl Future<Output = T>) -> Result<T, Vec<Finding>> {
        let Self::Brief { deadline, .. } = self else { return Ok(work.await) };
        timeout_at(deadline, work).await.map_err(|_| {
            let cause = format!("the check did not end within {BRIEF_PATIENCE:?}");
            vec![Finding::fail(subject, Error::passing(cause, "Run `tailrace check FILE` on a node to see the cause."))]
        })
    }

    /// Leaves the shards that are to be tried, and says so if those are not all.
    fn choose(self, shards: &mut Vec<(String, Shard)>) -> Option<Finding> {
        let Self::Brief { first_shards, .. } = self else { return None };
        if shards.len() <= SHARDS_AT_ONCE {
            return None;
        }
        let message = format!("only {SHARDS_AT_ONCE} of the {} shards were tried", shards.len());
        let first: HashSet<_> = first_shards.iter().collect();
        shards.sort_by_key(|(name, _)| !first.contains(name));
        shards.truncate(SHARDS_AT_ONCE);
        Some(Finding::warn("source", message, "Run `tailrace check FILE` on a node to try them all."))
    }
}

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
        Ok((pipeline, _)) => check(&pipeline, Scope::Whole).await,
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

pub async fn check(pipeline: &Pipeline, scope: Scope<'_>) -> Vec<Finding> {
    let (source, rules, sink) = tokio::join!(
        check_source(pipeline, scope),
        scope.limit("format", check_rules(pipeline, scope)),
        scope.limit("sink", check_output(pipeline)),
    );
    let file = Finding::ok("file", format!("pipeline {} is well formed", pipeline.name));
    [vec![file], source, rules.unwrap_or_else(identity), sink.unwrap_or_else(identity)].concat()
}

/// The rules that are known to match no column. A task refuses those that cannot be tried now.
pub async fn refusals(pipeline: &Pipeline) -> Vec<Finding> {
    let findings = timeout(REFUSAL_PATIENCE, check_rules(pipeline, Scope::brief(&[]))).await;
    findings.unwrap_or_default().into_iter().filter(|finding| finding.verdict == Verdict::Fail).collect()
}

/// The rules that hide columns against the columns of each shard.
async fn check_rules(pipeline: &Pipeline, scope: Scope<'_>) -> Vec<Finding> {
    if pipeline.columns.rules.is_empty() {
        return Vec::new();
    }
    // The source's own check reports a list of shards that cannot be read.
    let mut shards = Vec::from_iter(pipeline.read_shards().await.unwrap_or_default());
    if pipeline.source.kind.finds_own_shards {
        shards.truncate(1);
    }
    let is_whole = scope.choose(&mut shards).is_none();
    let listings = stream::iter(shards).map(|(name, shard): (String, Shard)| async move {
        let tables = pipeline.source.build(&name).columns(&shard.hosts).await;
        (format!("shard {name}, format"), tables)
    });
    let listings: Vec<_> = listings.buffered(SHARDS_AT_ONCE).boxed().collect().await;
    let (mut findings, mut coverages, count) = (Vec::new(), Vec::new(), listings.len());
    for (subject, listing) in listings {
        match listing {
            Ok(Some(tables)) => {
                let coverage = Screen::new(pipeline.columns.clone()).coverage(&tables);
                findings.extend(coverage.faults.iter().map(|fault| Finding::fail(&subject, fault.clone())));
                coverages.push(coverage);
            }
            Ok(None) => {}
            Err(error) => findings.push(Finding::warn(subject, format!("no column was looked at: {error}"), error.fix)),
        }
    }
    if is_whole && coverages.len() == count {
        findings.extend(Coverage::on_no_shard(&coverages).into_iter().map(|fault| Finding::fail("format", fault)));
    }
    if findings.is_empty() && !coverages.is_empty() {
        findings.push(Finding::ok("format", "each rule that hides columns matches one, or is optional"));
    }
    findings
}

/// One shard's tables as the sink would get them. One that the rules do not fit has a refusal.
async fn screened_tables(pipeline: &Pipeline, name: &str, shard: &Shard) -> Result<Vec<Arc<TableSchema>>, Error> {
    let source = pipeline.source.build(name);
    let mut tables = source.tables(&shard.hosts).await?;
    // The source's own check reports a table that it refuses.
    tables.retain(|table| table.refusal.is_none());
    if pipeline.columns.rules.is_empty() || tables.is_empty() {
        return Ok(tables);
    }
    let (mut screen, columns) = (Screen::new(pipeline.columns.clone()), source.columns(&shard.hosts).await?);
    let columns = columns.unwrap_or_default();
    let reported = screen.coverage(&columns).faults;
    screen.survey(&columns);
    let screened = tables.iter().map(|table| screen.table(table));
    Ok(screened.filter(|table| table.refusal.as_ref().is_none_or(|why| !reported.contains(why))).collect())
}

/// The format against the tables of one shard, then the sink.
async fn check_output(pipeline: &Pipeline) -> Vec<Finding> {
    let (mut findings, mut keyings) = (Vec::new(), Vec::new());
    let has_records = !matches!(pipeline.sink, SinkConfig::Iceberg(_));
    let needs_tables = has_records || !pipeline.columns.rules.is_empty();
    if needs_tables && let Some((name, shard)) = pipeline.read_shards().await.unwrap_or_default().pop_first() {
        match screened_tables(pipeline, &name, &shard).await {
            Ok(tables) => {
                for table in tables.into_iter().filter(|table| has_records || table.refusal.is_some()) {
                    match table.refusal.clone().map_or_else(|| pipeline.format.keying(&table), Err) {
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

pub async fn check_source(pipeline: &Pipeline, scope: Scope<'_>) -> Vec<Finding> {
    if pipeline.source.kind.finds_own_shards {
        return scope.limit("source", pipeline.source.build("").check(&[])).await.unwrap_or_else(identity);
    }
    let unusable = |cause: String| {
        vec![Finding::fail("topology", Error::passing(cause, "Correct [source.topology], or what it points to."))]
    };
    let mut shards = match scope.limit("topology", pipeline.read_shards()).await {
        Ok(Ok(shards)) if shards.is_empty() => return unusable("it lists no shard".into()),
        Ok(Ok(shards)) => Vec::from_iter(shards),
        Ok(Err(cause)) => return unusable(cause),
        Err(too_slow) => return too_slow,
    };
    let untried = scope.choose(&mut shards);
    let checks = stream::iter(shards).map(|(name, shard)| check_shard(pipeline, scope, name, shard));
    let findings = checks.buffered(SHARDS_AT_ONCE).concat().await;
    untried.into_iter().chain(findings).collect()
}

async fn check_shard(pipeline: &Pipeline, scope: Scope<'_>, name: String, shard: Shard) -> Vec<Finding> {
    let source = pipeline.source.build(&name);
    let mut findings = scope.limit("its hosts", source.check(&shard.hosts)).await.unwrap_or_else(identity);
    findings.iter_mut().for_each(|finding| finding.subject = format!("shard {name}, {}", finding.subject));
    findings
}
