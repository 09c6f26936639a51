//! The commands that run on this machine; those that talk to a cluster are in `tailrace-admin`.

pub mod check;
pub mod examples;
pub mod export;
pub mod import;
pub mod init;
pub mod log;
pub mod node;
pub mod run;

use std::num::NonZeroU16;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use bytesize::ByteSize;
use tailrace_connector::MemoryPool;
use tailrace_coordinator::{Member, MemberConfig};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::Semaphore;

use crate::pipeline::{self, Document, Pipeline, PipelineCatalog};
use crate::runner::{Node, Runner};

#[derive(clap::Args)]
pub struct Resources {
    /// The most memory for changes in flight, shared by all tasks
    #[arg(long, default_value = "64 MiB", value_name = "SIZE", value_parser = memory)]
    memory: usize,
    /// How many tasks may be connecting to their sources at once
    #[arg(long, default_value = "64", value_name = "N")]
    max_connecting: NonZeroU16,
}

fn memory(text: &str) -> Result<usize, String> {
    let size: ByteSize = text.parse()?;
    if size < ByteSize::mb(1) {
        Err("give at least 1 MB, with its unit, such as 256MiB".into())
    } else {
        Ok(size.0 as usize)
    }
}

/// `only`: the one pipeline of `run`.
async fn start(config: MemberConfig, resources: &Resources, only: Option<String>) -> Result<(Member, Runner)> {
    // Each task holds a socket or more, and the usual soft limit is 1,024.
    rlimit::increase_nofile_limit(u64::MAX).context("cannot raise the limit on open files")?;
    tailrace_supervision::start(&config.data_dir);
    let spill_dir = config.data_dir.clone();
    let catalog = Arc::new(PipelineCatalog { spill_dir: spill_dir.clone(), worker: Default::default() });
    let member = Member::start(config, catalog.clone(), crate::meters::install()?).await?;
    catalog.worker.get_or_init(|| member.worker());
    tracing::info!("listening on {}", member.address());
    let connecting = Arc::new(Semaphore::new(resources.max_connecting.get().into()));
    let node = Node {
        worker: member.worker(),
        zone: member.zone().to_owned(),
        budget: MemoryPool::new(resources.memory),
        connecting,
        spill_dir,
        only,
    };
    Ok((member, Runner::new(node)))
}

/// A pipeline and its text, from a file or a `mysql://` URL.
fn load(argument: &Path) -> Result<(Pipeline, String)> {
    let (name, text) = match argument.to_str().filter(|text| text.contains("://")) {
        Some(url) if url.starts_with("mysql://") => ("the URL".to_owned(), pipeline::from_url(url)?),
        Some(_) => anyhow::bail!("a URL must start with mysql://"),
        None => (argument.display().to_string(), tailrace_admin::read_pipeline_file(argument)?),
    };
    let pipeline = Pipeline::parse(&Document(&text)).map_err(anyhow::Error::msg).context(name)?;
    Ok((pipeline, text))
}

/// Ctrl-C and SIGTERM.
struct Signals([Signal; 2]);

impl Signals {
    fn listen() -> Result<Self> {
        Ok(Self([signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?]))
    }

    async fn next(&mut self) {
        let [interrupt, terminate] = &mut self.0;
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    }
}
