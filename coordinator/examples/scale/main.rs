//! This example runs the real coordinator with 100,000 tasks on 100 nodes: `cargo run --release -p tailrace-coordinator
//! --example scale`
//!
//! Raft, its log on disk and gRPC on loopback are real, and so is the time; only the tasks are not. All the nodes share
//! this machine, so the times are upper bounds for a cluster in which each has its own.

mod cluster;
mod meter;
mod plane;

use std::{
    sync::atomic::Ordering::Relaxed,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use cluster::Cluster;
use futures_util::{StreamExt, TryStreamExt, stream};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tailrace_coordinator::LogWritten;
use tailrace_proto::{ApplyRequest, GetStatusRequest};
use tokio::time::{sleep, timeout};
use tracing_subscriber::EnvFilter;

const NODES: usize = 100;
const PIPELINES: usize = 100;
const SHARDS: usize = 1000;
const TASKS: usize = PIPELINES * SHARDS;
const STEADY: Duration = Duration::from_secs(10);
const STEP_TIMEOUT: Duration = Duration::from_secs(120);
/// The traffic at rest may grow by this factor, which is put down to chance.
const TOLERANCE: f64 = 1.1;

#[tokio::main]
async fn main() -> Result<()> {
    let filter = EnvFilter::try_from_default_env().unwrap_or_else(|_| "off".into());
    tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_writer(std::io::stderr)
        .init();
    // The nodes and their proxies need a few thousand sockets.
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most, most)?;

    let mut cluster = Cluster::default();
    timeout(STEP_TIMEOUT, form(&mut cluster))
        .await
        .context("the cluster did not form")??;
    println!("| {NODES} nodes | seconds | tasks started | Raft entries | Raft log, kB | between nodes, kB |");
    println!("|---|--:|--:|--:|--:|--:|");
    step(&cluster, "Place 1,000 tasks", SHARDS, place(&cluster, 0..1)).await?;
    let few = rest(&cluster, "At rest with 1,000 tasks").await?;
    step(
        &cluster,
        "Place 99,000 more",
        TASKS - SHARDS,
        place(&cluster, 1..PIPELINES),
    )
    .await?;
    let many = rest(&cluster, "At rest with 100,000 tasks").await?;
    step(&cluster, "Answer `tailrace status`", 0, status(&cluster)).await?;

    for (what, is_leader) in [
        ("Fail over from a crashed node", false),
        ("Fail over from a crashed leader", true),
    ] {
        let victim = cluster
            .take(if is_leader {
                |node| node.leader
            } else {
                |node| !node.voter
            })
            .await?;
        let tasks = victim.counts.running.load(Relaxed);
        let fail_over = async {
            drop(victim);
            cluster.wait_for_tasks(TASKS).await;
            Ok(())
        };
        step(&cluster, what, tasks, fail_over).await?;
    }

    println!("\nAt rest the nodes exchange {few:.0} bytes a second with 1,000 tasks, and {many:.0} with 100,000.");
    ensure!(
        many <= few * TOLERANCE,
        "the traffic at rest grows with the number of tasks"
    );
    Ok(())
}

async fn form(cluster: &mut Cluster) -> Result<()> {
    for _ in 0..NODES {
        cluster.add_node().await?;
    }
    loop {
        let nodes = cluster.listed().await.unwrap_or_default();
        let up = nodes.iter().filter(|node| node.state == "up");
        if up.clone().count() == NODES && up.filter(|node| node.voter).count() == 5 {
            return Ok(());
        }
        sleep(Duration::from_millis(100)).await;
    }
}

async fn place(cluster: &Cluster, pipelines: std::ops::Range<usize>) -> Result<()> {
    let (admin, tasks) = (cluster.admin()?, pipelines.end * SHARDS);
    let apply = |number| {
        let (mut admin, definition) = (admin.clone(), format!("pipeline-{number:03} {SHARDS}"));
        async move {
            admin
                .apply(ApplyRequest {
                    definition,
                    dry_run: false,
                })
                .await
                .map(drop)
        }
    };
    stream::iter(pipelines)
        .map(apply)
        .buffer_unordered(8)
        .try_collect::<()>()
        .await?;
    cluster.wait_for_tasks(tasks).await;
    Ok(())
}

async fn status(cluster: &Cluster) -> Result<()> {
    let tasks = cluster
        .admin()?
        .get_status(GetStatusRequest {})
        .await?
        .into_inner()
        .tasks;
    ensure!(
        tasks.get("running") == Some(&(TASKS as u64)),
        "the leader sees {tasks:?}"
    );
    Ok(())
}

/// This function returns the bytes a second.
async fn rest(cluster: &Cluster, what: &str) -> Result<f64> {
    // The last reports and log entries are still on their way.
    sleep(Duration::from_secs(2)).await;
    let wait = async {
        sleep(STEADY).await;
        Ok(())
    };
    step(cluster, what, 0, wait).await
}

/// This function prints a row, and returns the bytes a second. A task that starts beyond the `expected` has paused
/// needlessly.
async fn step(cluster: &Cluster, what: &str, expected: usize, work: impl Future<Output = Result<()>>) -> Result<f64> {
    let logs = || {
        cluster
            .nodes
            .iter()
            .map(|node| node.member.log_written())
            .collect::<Vec<_>>()
    };
    let starts = || {
        cluster
            .nodes
            .iter()
            .map(|node| node.counts.started.load(Relaxed))
            .sum::<usize>()
    };
    let (began, logs_before, starts_before, bytes_before) = (Instant::now(), logs(), starts(), meter::bytes());
    timeout(STEP_TIMEOUT, work)
        .await
        .map_err(anyhow::Error::from)
        .flatten()
        .with_context(|| format!("{what} failed"))?;

    let (seconds, started, bytes) = (
        began.elapsed().as_secs_f64(),
        starts() - starts_before,
        meter::bytes() - bytes_before,
    );
    let grown = logs().into_iter().zip(logs_before).map(|(now, before)| LogWritten {
        entries: now.entries - before.entries,
        bytes: now.bytes - before.bytes,
    });
    let log = grown.max_by_key(|log| log.entries).unwrap_or_default();
    println!(
        "| {what} | {seconds:.2} | {started} | {} | {} | {} |",
        log.entries,
        log.bytes / 1000,
        bytes / 1000
    );
    ensure!(started == expected, "{started} tasks started where {expected} had to");
    Ok(bytes as f64 / seconds)
}
