//! This module runs `apply`, `pipelines`, `pause`, `resume` and `delete`.

use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use clap::Args;
use serde::Serialize;
use tailrace_proto::{
    ApplyRequest, ApplyResponse, CheckRequest, Finding, ListPipelinesRequest, Pipeline, PipelineRequest,
    admin_client::AdminClient,
};

use crate::{
    PipelineChange, WaitArgs,
    connection::{Cluster, ClusterArgs, Failure},
    output::{self, count, format_counts, or_dash, print, seconds, some_of, table},
    states,
};

const DIFF_LINES_SHOWN: usize = 200;
const FINDINGS_SHOWN: usize = 20;
/// The node tries fewer shards than this.
const SHARDS_TO_CHECK_FIRST: usize = 100;

#[derive(Debug, Args)]
pub struct ApplyArgs {
    /// Read the pipeline from this file
    file: PathBuf,
    /// Show what would change, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Do not try the source and the sink
    #[arg(long)]
    no_check: bool,
    #[command(flatten)]
    cluster: ClusterArgs,
}

#[derive(Debug, Args)]
pub struct ListArgs {
    /// Show only this pipeline, with its definition
    pipeline: Option<String>,
    #[command(flatten)]
    cluster: ClusterArgs,
}

#[derive(Debug, Args)]
pub struct ResumeArgs {
    /// Name the pipeline
    pipeline: String,
    #[command(flatten)]
    cluster: ClusterArgs,
}

#[derive(Serialize)]
struct Applied {
    #[serde(flatten)]
    plan: ApplyResponse,
    findings: Vec<Finding>,
}

/// Most checks come after the change and cannot fail it, so that a pipeline can be edited while its services are down.
pub(crate) async fn apply(args: ApplyArgs) -> Result<()> {
    let definition = crate::read_pipeline_file(&args.file)?;
    let cluster = args.cluster.connect()?;
    if !args.no_check {
        require_no_refusal(&cluster, &definition)
            .await
            .with_context(|| format!("cannot apply {}", args.file.display()))?;
    }
    let request = ApplyRequest {
        definition: definition.clone(),
        dry_run: args.dry_run,
    };
    let plan = cluster.call(AdminClient::apply, request).await.map_err(|error| {
        if error.is::<Failure>() {
            error
        } else {
            error.context(format!("cannot apply {}", args.file.display()))
        }
    })?;
    if !args.cluster.json {
        print(false, &plan, render_plan)?;
    }
    let findings = if args.no_check {
        Vec::new()
    } else {
        check(&cluster, definition, &plan).await
    };
    if findings.is_empty() && !args.cluster.json {
        return Ok(());
    }
    print(args.cluster.json, &Applied { plan, findings }, |applied| {
        render_findings(&applied.findings)
    })
}

/// Any other fault of the file or the cluster is left to the change itself to report.
async fn require_no_refusal(cluster: &Cluster, definition: &str) -> Result<()> {
    let request = CheckRequest {
        definition: definition.to_owned(),
        shards: Vec::new(),
        only_refusals: true,
    };
    let refusals = cluster
        .call(AdminClient::check, request)
        .await
        .unwrap_or_default()
        .refusals;
    let Some(Finding {
        subject, message, fix, ..
    }) = refusals.first()
    else {
        return Ok(());
    };
    bail!("{subject}: {message}. {}", fix.as_deref().unwrap_or_default())
}

async fn check(cluster: &Cluster, definition: String, plan: &ApplyResponse) -> Vec<Finding> {
    let shards = plan
        .shards_changed
        .iter()
        .chain(&plan.shards_added)
        .take(SHARDS_TO_CHECK_FIRST)
        .cloned()
        .collect();
    match cluster
        .call(
            AdminClient::check,
            CheckRequest {
                definition,
                shards,
                only_refusals: false,
            },
        )
        .await
    {
        Ok(response) => response.findings,
        Err(error) => vec![Finding {
            verdict: "warn".to_owned(),
            subject: "checks".to_owned(),
            message: format!("no node ran them: {error}"),
            fix: Some("Run `tailrace check FILE` on a node.".to_owned()),
        }],
    }
}

/// Failures come first, and what is well is only counted.
fn render_findings(findings: &[Finding]) -> String {
    let with = |verdict: &'static str| findings.iter().filter(move |finding| finding.verdict == verdict);
    let mut notable = with("fail")
        .map(|it| ("FAIL", it))
        .chain(with("warn").map(|it| ("warn", it)));
    let mut text = String::new();
    for (
        label,
        Finding {
            subject, message, fix, ..
        },
    ) in notable.by_ref().take(FINDINGS_SHOWN)
    {
        text += &output::problem(&format!("{label} {subject}"), Some(message), fix.as_deref());
    }
    if notable.next().is_some() {
        text += "and more, which --json lists\n";
    }
    let [passed, warned, failed] = ["ok", "warn", "fail"].map(|verdict| with(verdict).count());
    text + &format!(
        "Checks: {passed} passed, {}, {failed} failed.",
        count(warned, "warning")
    )
}

fn render_plan(plan: &ApplyResponse) -> String {
    let mut lines = plan.diff.lines();
    let mut text: String = lines
        .by_ref()
        .take(DIFF_LINES_SHOWN)
        .flat_map(|line| [line, "\n"])
        .collect();
    match lines.count() {
        0 if text.is_empty() => {}
        0 => text += "\n",
        more => text += &format!("and {}, which --json shows\n\n", count(more, "more line")),
    }
    for (change, shards) in [
        ("added", &plan.shards_added),
        ("changed", &plan.shards_changed),
        ("removed", &plan.shards_removed),
    ] {
        if !shards.is_empty() {
            text += &format!("{} {change}: {}\n", count(shards.len(), "shard"), some_of(shards));
        }
    }
    text += &output::warnings(&plan.warnings);
    let (name, restarts) = (&plan.pipeline, count(plan.tasks_restarted, "task"));
    text + &match (plan.action.as_str(), plan.applied) {
        ("none", _) => format!("Pipeline {name} is unchanged."),
        ("create", true) => format!("Created pipeline {name}."),
        ("create", false) => format!("Would create pipeline {name}."),
        (_, true) => format!("Updated pipeline {name}, restarting {restarts}."),
        (_, false) => format!("Would update pipeline {name}, restarting {restarts}."),
    }
}

pub(crate) async fn list(args: ListArgs) -> Result<()> {
    let pipelines = fetch(&args.cluster.connect()?, args.pipeline).await?;
    print(args.cluster.json, &pipelines, |pipelines| {
        if pipelines.is_empty() {
            return "No pipelines. Add one with `tailrace apply FILE`.".to_owned();
        }
        let rows = pipelines.iter().map(|it| {
            let (lag, rate) = (
                or_dash(it.max_lag_seconds.map(seconds)),
                output::rate(it.rows_per_second),
            );
            [
                it.name.clone(),
                it.state.clone(),
                format_counts(&it.task_states),
                lag,
                rate,
            ]
        });
        let mut text = table(["PIPELINE", "STATE", "TASKS", "MAX LAG", "ROWS/S"], rows);
        for Pipeline {
            name,
            warnings,
            definition,
            bottleneck,
            table_counts,
            ..
        } in pipelines
        {
            if !table_counts.is_empty() {
                text += &format!("Tables of {name}: {}.\n", states::format_counts(table_counts));
            }
            if let Some(bottleneck) = bottleneck {
                text += &output::bottleneck(name, bottleneck);
            }
            text.extend(
                warnings
                    .iter()
                    .map(|warning| format!("warning: pipeline {name}: {warning}\n")),
            );
            if let Some(definition) = definition {
                text += &format!("\n{definition}");
            }
        }
        text
    })
}

pub(crate) async fn pause(args: PipelineChange) -> Result<()> {
    let name = args.pipeline;
    let (response, has_stopped) = pause_and_wait(&args.cluster.connect()?, &name, &args.wait).await?;
    let state = if has_stopped { "paused" } else { "pausing" };
    print(args.cluster.json, &response, |_| format!("Pipeline {name} is {state}."))
}

/// This function also returns whether the pipeline's tasks have stopped.
pub(crate) async fn pause_and_wait(
    cluster: &Cluster,
    name: &str,
    wait: &WaitArgs,
) -> Result<(tailrace_proto::PipelineResponse, bool)> {
    let response = cluster
        .call(AdminClient::pause_pipeline, PipelineRequest { pipeline: name.into() })
        .await?;
    let has_stopped = async || {
        Ok(fetch(cluster, Some(name.into()))
            .await?
            .iter()
            .all(|it| it.state != "pausing"))
    };
    Ok((response, wait.until("its tasks to stop", has_stopped).await?))
}

pub(crate) async fn resume(args: ResumeArgs) -> Result<()> {
    let request = PipelineRequest {
        pipeline: args.pipeline,
    };
    let response = args
        .cluster
        .connect()?
        .call(AdminClient::resume_pipeline, request)
        .await?;
    let state = if response.changed {
        "is resumed"
    } else {
        "was not paused"
    };
    print(args.cluster.json, &response, |response| {
        format!("Pipeline {} {state}.", response.pipeline)
    })
}

pub(crate) async fn delete(args: PipelineChange) -> Result<()> {
    let (cluster, name) = (args.cluster.connect()?, args.pipeline);
    let response = cluster
        .call(AdminClient::delete_pipeline, PipelineRequest { pipeline: name.clone() })
        .await?;
    let is_gone = async || {
        Ok(!fetch(&cluster, None)
            .await?
            .iter()
            .any(|it| it.name == name && it.state == "deleting"))
    };
    let state = if args.wait.until("its tasks to stop", is_gone).await? {
        "deleted"
    } else {
        "being deleted"
    };
    print(args.cluster.json, &response, |_| format!("Pipeline {name} is {state}."))
}

pub(crate) async fn fetch(cluster: &Cluster, pipeline: Option<String>) -> Result<Vec<Pipeline>> {
    Ok(cluster
        .call(AdminClient::list_pipelines, ListPipelinesRequest { pipeline })
        .await?
        .pipelines)
}
