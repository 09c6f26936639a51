//! These commands run on this machine. Those that talk to a cluster are in `tailrace-admin`.

pub mod check;
pub mod compare;
pub mod examples;
pub mod export;
pub mod import;
pub mod init;
pub mod log;
pub mod node;
pub mod run;

use std::num::NonZeroU16;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use bytesize::ByteSize;
use tailrace_connector::MemoryPool;
use tailrace_coordinator::{Member, MemberConfig};
use tailrace_runtime::{Node, NodeResources, Pipeline, RegistryParser, Runner, from_url, install_metrics};
use tailrace_settings::Document;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::Semaphore;

use crate::wiring::REGISTRY;

#[derive(clap::Args)]
pub struct Resources {
    /// Use at most this much memory for the changes in flight of all tasks
    #[arg(long, default_value = "64 MiB", value_name = "SIZE", value_parser = memory)]
    memory: usize,
    /// Count the node as this many cores when tasks are placed [default: those that the process may use]
    #[arg(long, env = "TAILRACE_CORES", value_name = "N", value_parser = cores)]
    cores: Option<f64>,
    /// Let at most this many tasks connect to their sources at once
    #[arg(long, default_value = "64", value_name = "N")]
    max_connecting: NonZeroU16,
    /// Take the default brokers and converters for Kafka Connect's API from this worker's .properties
    #[arg(long, value_name = "FILE")]
    connect_worker: Option<PathBuf>,
}

fn memory(text: &str) -> Result<usize, String> {
    let size: ByteSize = text.parse()?;
    if size < ByteSize::mb(1) {
        Err("give at least 1 MB, with its unit, such as 256MiB".into())
    } else {
        Ok(size.0 as usize)
    }
}

fn cores(text: &str) -> Result<f64, String> {
    let cores = text.parse().ok().filter(|cores| (0.01..=100_000.0).contains(cores));
    cores.ok_or_else(|| "give a number from 0.01 to 100000, such as 4 or 0.5".into())
}

/// This function starts a node. `run` gives the definition of its one pipeline as `only`.
async fn start(
    config: MemberConfig,
    resources: &Resources,
    only: Option<String>,
    has_temporary_data: bool,
) -> Result<(Member, Runner)> {
    // Each task holds a socket or more, and the usual soft limit is 1,024.
    rlimit::increase_nofile_limit(u64::MAX).context("cannot raise the limit on open files")?;
    tailrace_supervision::start(&config.data_dir);
    let spill_dir = config.data_dir.clone();
    let parser = Arc::new(RegistryParser::new(&REGISTRY, spill_dir.clone()));
    if let Some(path) = &resources.connect_worker {
        tailrace_import::Inputs::default()
            .add_file(path)
            .context("--connect-worker")?;
    }
    let connect = tailrace_connect_api::routes(&REGISTRY, resources.connect_worker.clone());
    let member = Member::start(config, parser.clone(), install_metrics()?.merge(connect)).await?;
    parser.set_worker(member.worker());
    let available = std::thread::available_parallelism().map_or(1, usize::from);
    member.worker().set_cores(resources.cores.unwrap_or(available as f64));
    tracing::info!("listening on {}", member.address());
    let resources = NodeResources {
        memory: MemoryPool::new(resources.memory),
        connecting: Arc::new(Semaphore::new(resources.max_connecting.get().into())),
        spill_dir,
        has_temporary_data,
    };
    let node = Node {
        registry: &REGISTRY,
        worker: member.worker(),
        zone: member.zone().to_owned(),
        resources,
        only,
        meter: Default::default(),
        tasks: Arc::default(),
    };
    member.set_inspector(node.tasks.clone());
    Ok((member, Runner::new(node)))
}

/// This function reads a pipeline and its text from a file or a source's URL.
fn load(argument: &Path) -> Result<(Pipeline, String)> {
    let (name, text) = match argument.to_str().filter(|text| text.contains("://")) {
        Some(url) => (
            "the URL".to_owned(),
            from_url(&REGISTRY, url).map_err(anyhow::Error::msg)?,
        ),
        None => (
            argument.display().to_string(),
            tailrace_admin::read_pipeline_file(argument)?,
        ),
    };
    let pipeline = Pipeline::parse(&REGISTRY, &Document(&text))
        .map_err(anyhow::Error::msg)
        .context(name)?;
    Ok((pipeline, text))
}

/// A process stops gracefully at Ctrl-C and at SIGTERM.
struct Signals([Signal; 2]);

impl Signals {
    fn listen() -> Result<Self> {
        Ok(Self([
            signal(SignalKind::interrupt())?,
            signal(SignalKind::terminate())?,
        ]))
    }

    async fn next(&mut self) {
        let [interrupt, terminate] = &mut self.0;
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    }
}
