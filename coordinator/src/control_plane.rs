//! This module wires a node's control plane together, on whatever runtime, store and network it is given.

use std::{
    collections::BTreeSet,
    path::PathBuf,
    sync::{Arc, atomic::Ordering},
};

use anyhow::Result;
use openraft::async_runtime::WatchReceiver;
use tokio::runtime::Handle;
use tracing::{info, warn};

use crate::{
    PipelineParser, Timing, Version, Worker, gauges,
    leader::{LeaderWatcher, NodeContext},
    peers::Peers,
    raft::{self, Identity, Store},
    server::Readiness,
    supervisor::{Job, JobHandle, NodeFailure, Supervisor},
    worker::{Discovery, Lease, Link, stand_for_elections},
};

pub(crate) struct Setup {
    pub store: Store,
    /// Only error messages use the path.
    pub data_dir: PathBuf,
    pub identity: Identity,
    pub peers: Arc<Peers>,
    pub join: Vec<String>,
    pub may_found: bool,
    pub timing: Timing,
    pub version: Version,
    pub parser: Arc<dyn PipelineParser>,
    pub host_runtime: Handle,
}

pub(crate) struct ControlPlane {
    pub watcher: LeaderWatcher,
    pub worker: Worker,
    pub readiness: Readiness,
    pub supervisor: Supervisor,
    pub store: Store,
    link: JobHandle,
}

impl ControlPlane {
    /// The caller is left to serve `watcher` to other nodes.
    pub async fn start(setup: Setup) -> Result<Self> {
        let Setup {
            store,
            data_dir,
            identity,
            peers,
            join,
            may_found,
            timing,
            version,
            parser,
            host_runtime,
        } = setup;
        store.save_identity(identity.clone()).await?;
        let (raft, replica) = raft::start(&store, peers.clone(), &timing).await?;
        if identity.founder && !raft.is_initialized().await? {
            raft.initialize(BTreeSet::from([identity.node])).await?;
        }
        let supervisor = Supervisor::start_root().await?;
        let lease = Arc::new(Lease::new());
        let watcher = LeaderWatcher::new(NodeContext {
            raft: raft.clone(),
            replica,
            peers: peers.clone(),
            lease: lease.clone(),
            timing: timing.clone(),
            version: version.clone(),
            parser,
            host_runtime,
            supervisor: supervisor.clone(),
        });
        let readiness = Readiness {
            lease: lease.clone(),
            leaving: Arc::default(),
        };
        let worker = Worker::new(peers.clone(), lease.clone(), Handle::current());
        let zone = identity.zone.clone();

        supervisor.start_fallible(Job::RaftMonitor, raft_failure(raft.clone(), data_dir));
        let leaving = readiness.leaving.clone();
        let elections = stand_for_elections(raft.clone(), peers.clone(), lease.clone(), leaving, timing.clone());
        supervisor.start(Job::Elections, elections);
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
        supervisor.start_fallible(Job::Discovery, async {
            let Err(error) = discovery.run().await;
            NodeFailure::Discovery(error)
        });
        let link = Link {
            worker: worker.clone(),
            zone: zone.clone(),
            timing,
            version,
        };
        let link = supervisor.start_fallible(Job::LinkToLeader, link.run());
        supervisor.start(Job::LeaderWatcher, watcher.clone().run());
        supervisor.start_restartable(Job::Metrics, {
            let (watcher, worker) = (watcher.clone(), worker.clone());
            move || gauges::publish(watcher.clone(), worker.clone(), zone.clone())
        });
        Ok(Self {
            watcher,
            worker,
            readiness,
            supervisor,
            store,
            link,
        })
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

    pub async fn end_session(&self) {
        self.link.stop();
        self.link.ended().await;
        let has_failed = self.supervisor.has_node_failed();
        if !has_failed && let Err(error) = self.worker.end_session().await {
            info!("the lease is left to run out: {error:#}");
        }
    }
}

impl Drop for ControlPlane {
    fn drop(&mut self) {
        self.link.stop();
        self.worker.drop_lease();
    }
}

async fn raft_failure(raft: raft::Raft, data_dir: PathBuf) -> NodeFailure {
    let mut metrics = raft.metrics();
    let cause = loop {
        if let Err(cause) = metrics.borrow_and_update().running_state.clone() {
            break cause.to_string();
        }
        if metrics.changed().await.is_err() {
            break "it ended unexpectedly".to_owned();
        }
    };
    NodeFailure::RaftStopped { cause, data_dir }
}
