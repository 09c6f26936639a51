//! The parts of a node's control plane, wired together on whatever runtime, store and network they are given.

use std::{
    collections::BTreeSet,
    path::PathBuf,
    sync::{Arc, atomic::Ordering},
};

use anyhow::{Result, anyhow};
use openraft::async_runtime::WatchReceiver;
use tailrace_supervision::restarting;
use tokio::{runtime::Handle, sync::watch, task::JoinHandle};
use tracing::{info, warn};

use crate::{
    PipelineParser, Timing, Version, Worker, gauges,
    leader::{Office, Parts},
    peers::Peers,
    raft::{self, Identity, Store},
    server::Readiness,
    worker::{Discovery, Lease, Link, stand_for_elections},
};

pub(crate) struct Setup {
    pub store: Store,
    /// Only ever shown.
    pub data_dir: PathBuf,
    pub identity: Identity,
    pub peers: Arc<Peers>,
    pub join: Vec<String>,
    pub may_found: bool,
    pub timing: Timing,
    pub version: Version,
    pub catalog: Arc<dyn PipelineParser>,
    pub host_runtime: Handle,
}

pub(crate) struct Running {
    pub office: Office,
    pub worker: Worker,
    pub readiness: Readiness,
    pub failure: Failure,
    pub store: Store,
    link: JoinHandle<()>,
}

impl Running {
    /// The caller is left to serve `office` to other nodes.
    pub async fn start(setup: Setup) -> Result<Self> {
        let Setup { store, data_dir, identity, peers, join, may_found, timing, version, catalog, host_runtime } = setup;
        store.save_identity(identity.clone()).await?;
        let (raft, replica) = raft::start(&store, peers.clone(), &timing).await?;
        if identity.founder && !raft.is_initialized().await? {
            raft.initialize(BTreeSet::from([identity.node])).await?;
        }
        let lease = Arc::new(Lease::new());
        let office = Office::new(Parts {
            raft: raft.clone(),
            replica,
            peers: peers.clone(),
            lease: lease.clone(),
            timing: timing.clone(),
            version: version.clone(),
            catalog,
            host_runtime,
        });
        let readiness = Readiness { lease: lease.clone(), leaving: Arc::default() };
        let worker = Worker::new(peers.clone(), lease.clone(), Handle::current());
        let zone = identity.zone.clone();

        let failure = Failure::default();
        failure.watch(storage_failure(raft.clone(), data_dir));
        tokio::spawn(stand_for_elections(
            raft.clone(),
            peers.clone(),
            lease.clone(),
            readiness.leaving.clone(),
            timing.clone(),
        ));
        let discovery = Discovery {
            peers,
            lease,
            raft,
            store: store.clone(),
            identity,
            seeds: join,
            may_found,
            timing: timing.clone(),
        };
        failure.watch(async {
            let Err(error) = discovery.run().await;
            error
        });
        let link = failure.watch(Link { worker: worker.clone(), zone: zone.clone(), timing, version }.run());
        tokio::spawn(office.clone().run());
        let (its_office, its_worker) = (office.clone(), worker.clone());
        tokio::spawn(restarting(move || gauges::publish(its_office.clone(), its_worker.clone(), zone.clone())));
        Ok(Self { office, worker, readiness, failure, store, link })
    }

    pub async fn hand_over(&self) {
        self.readiness.leaving.store(true, Ordering::Relaxed);
        let mut assignments = self.worker.assignments();
        tokio::select! {
            handed = self.worker.hand_over() => if let Err(error) = handed {
                warn!("stopping without handing over: {error:#}");
            },
            // Without a lease there is nothing to hand over.
            _ = assignments.wait_for(|assignments| assignments.session.is_none()) => {}
        }
    }

    pub async fn end_session(&mut self) {
        self.link.abort();
        let _ = (&mut self.link).await;
        let has_failed = self.failure.0.borrow().is_some();
        if !has_failed && let Err(error) = self.worker.end_session().await {
            info!("the lease is left to run out: {error:#}");
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.link.abort();
        self.worker.drop_lease();
    }
}

async fn storage_failure(raft: raft::Raft, data_dir: PathBuf) -> anyhow::Error {
    let mut metrics = raft.metrics();
    let cause = loop {
        if let Err(cause) = metrics.borrow_and_update().running_state.clone() {
            break cause.to_string();
        }
        if metrics.changed().await.is_err() {
            break "it ended unexpectedly".to_owned();
        }
    };
    anyhow!("Raft has stopped: {cause}; check the disk that holds {}, and start the node again", data_dir.display())
}

/// The first error that stopped the node.
#[derive(Default)]
pub(crate) struct Failure(watch::Sender<Option<String>>);

impl Failure {
    pub async fn wait(&self) -> anyhow::Error {
        let mut failure = self.0.subscribe();
        let cause = failure.wait_for(Option::is_some).await.ok().and_then(|cause| cause.clone());
        anyhow!(cause.unwrap_or_default())
    }

    pub fn watch(&self, part: impl Future<Output = anyhow::Error> + Send + 'static) -> JoinHandle<()> {
        let failure = self.0.clone();
        tokio::spawn(async move {
            let error = part.await;
            failure.send_modify(|first| *first = first.take().or(Some(format!("{error:#}"))));
        })
    }
}
