//! This module runs `switch`. Tailrace only reads the source, so the operator stops the writes there.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use serde::Serialize;
use tailrace_proto::{Pipeline, TableVerdict, VerifyRequest};

use crate::connection::{ClusterArgs, Failure};
use crate::output::{print, print_to_stderr};
use crate::{WaitArgs, exit, pipelines, verify};

const RETRY_PAUSE: Duration = Duration::from_secs(1);
/// A comparison reads every row, so none is begun while the target is further behind than this.
const NEAR_SECONDS: f64 = 5.0;

#[derive(Debug, Args)]
pub struct SwitchArgs {
    /// Name the pipeline
    pipeline: String,
    /// Wait at most this long for the targets to catch up. A comparison that has begun runs to its end
    #[arg(long, default_value = "10m", value_parser = humantime::parse_duration, value_name = "DURATION")]
    timeout: Duration,
    #[command(flatten)]
    cluster: ClusterArgs,
}

#[derive(Serialize)]
struct Switched {
    pipeline: String,
    tables: Vec<TableVerdict>,
    reverse_settings: Vec<String>,
}

pub(crate) async fn switch(
    SwitchArgs {
        pipeline,
        timeout,
        cluster,
    }: SwitchArgs,
) -> Result<()> {
    let (connection, started) = (cluster.connect()?, Instant::now());
    let request = VerifyRequest {
        pipeline: pipeline.clone(),
        prepares_switch: true,
        ..VerifyRequest::default()
    };
    let mut told = String::new();
    let response = loop {
        let listed = pipelines::fetch(&connection, Some(pipeline.clone())).await?.pop();
        let listed = listed.with_context(|| format!("there is no pipeline {pipeline}"))?;
        let awaited = match obstacle(&listed)? {
            Some(awaited) => awaited,
            None => {
                let response = verify::compare(&cluster, request.clone()).await?;
                if !response.reverse_settings.is_empty() {
                    break response;
                }
                if response
                    .tables
                    .iter()
                    .any(|it| verify::differences(it) > 0 || !it.skipped.is_empty())
                {
                    print(cluster.json, &response.tables, |it| verify::render(&pipeline, it))?;
                    bail!(not_equal("verify has not found every table equal"));
                }
                "the writes on the source to stop"
            }
        };
        if started.elapsed() >= timeout {
            bail!(Failure {
                code: exit::STILL_WAITING,
                message: format!("still waiting for {awaited}; nothing was switched, and pipeline {pipeline} goes on"),
            });
        }
        if !cluster.json && told != awaited {
            print_to_stderr(&format!("waiting for {awaited}"));
            awaited.clone_into(&mut told);
        }
        tokio::time::sleep(RETRY_PAUSE).await;
    };
    pipelines::pause_and_wait(
        &connection,
        &pipeline,
        &WaitArgs {
            no_wait: false,
            timeout,
        },
    )
    .await?;
    let switched = Switched {
        pipeline,
        tables: response.tables,
        reverse_settings: response.reverse_settings,
    };
    print(cluster.json, &switched, render)
}

fn not_equal(cause: &str) -> Failure {
    let message = format!("nothing was switched, since {cause}");
    // The caller prints no message for this code.
    print_to_stderr(&message);
    Failure {
        code: exit::UNHEALTHY,
        message,
    }
}

/// This function returns what must happen before the targets can be compared.
fn obstacle(pipeline: &Pipeline) -> Result<Option<&'static str>> {
    let has_tables = |state: &str| pipeline.table_counts.contains_key(state);
    ensure!(
        !has_tables("diverged"),
        not_equal("a table is diverged; `tailrace status` says how to mend it")
    );
    Ok(match pipeline.state.as_str() {
        "paused" => None,
        "running" if has_tables("copying") || has_tables("repairing") => Some("its copies and repairs to end"),
        "running" if pipeline.max_lag_seconds.is_some_and(|lag| lag > NEAR_SECONDS) => Some("its targets to catch up"),
        "running" => None,
        _ => Some("all of its tasks to run"),
    })
}

fn render(switched: &Switched) -> String {
    format!(
        "{}\nPipeline {} is paused, and its targets are ready for writes. Delete it once you no longer need it.\n\
         For a pipeline in the other direction, put this under its [source], and apply it before the writes begin:\n\n{}",
        verify::render(&switched.pipeline, &switched.tables),
        switched.pipeline,
        switched.reverse_settings.join("\n")
    )
}
