//! A member starts and stops a node's control plane, on threads of its own so that a busy data path cannot starve it.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, anyhow, ensure};
use tailrace_proto::ResetPositionRequest;
use tokio::{
    net::TcpListener,
    runtime::{Builder, Handle},
    sync::oneshot,
    time::timeout,
};
use tracing::{info, warn};

use crate::{
    Assignments, ClientTls, LogWritten, PipelineParser, Security, Timing, Version, Worker,
    control_plane::{ControlPlane, Setup},
    endpoint,
    model::{new_node_id, unique_id},
    node_name,
    peers::{Peers, dial_tcp},
    priority,
    raft::{Identity, Store},
    server,
    supervisor::{Job, NodeFailure},
};

pub const DEFAULT_ADDRESS: &str = "127.0.0.1:7400";
const APPLY_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Debug)]
pub struct MemberConfig {
    pub data_dir: PathBuf,
    /// Port 0 takes a free one. If it is empty, this field and `advertise` are as at the last start, or
    /// [`DEFAULT_ADDRESS`].
    pub listen: String,
    /// Other nodes reach this one here. Without it they use `listen`.
    pub advertise: Option<String>,
    /// If it is empty, the zone is as at the last start, or `default`.
    pub zone: String,
    /// If the list is empty, a new data folder founds a cluster.
    pub join: Vec<String>,
    /// The first node in `join` founds the cluster, once all the others there say that they have none.
    pub bootstrap: bool,
    pub security: Security,
    pub timing: Timing,
    /// The control plane's threads ask for a higher priority than the caller's.
    pub raises_priority: bool,
}

/// A member is a node's control plane. Dropping it stops it as a crash would.
pub struct Member {
    address: SocketAddr,
    zone: String,
    control_plane: ControlPlane,
    threads: Threads,
}

impl Member {
    /// This function returns once the port is served, which may be long before the node has joined or holds a lease.
    /// The parser and `routes` run on the caller's runtime.
    pub async fn start(config: MemberConfig, parser: Arc<dyn PipelineParser>, routes: axum::Router) -> Result<Self> {
        Self::start_as(Version::current(), config, parser, routes).await
    }

    /// This function poses as another release, to rehearse an upgrade.
    pub async fn start_as(
        version: Version,
        config: MemberConfig,
        parser: Arc<dyn PipelineParser>,
        routes: axum::Router,
    ) -> Result<Self> {
        let threads = Threads::start(config.raises_priority)?;
        let started = threads
            .runtime
            .spawn(start(version, config, parser, routes, Handle::current()))
            .await;
        match started.map_err(anyhow::Error::from).flatten() {
            Ok((address, zone, control_plane)) => Ok(Self {
                address,
                zone,
                control_plane,
                threads,
            }),
            Err(error) => {
                threads.stop().await;
                Err(error)
            }
        }
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// This method returns the id as `tailrace nodes` shows it.
    pub fn id(&self) -> String {
        node_name(self.control_plane.watcher.context.peers.node())
    }

    pub fn zone(&self) -> &str {
        &self.zone
    }

    pub fn worker(&self) -> Worker {
        self.control_plane.worker.clone()
    }

    /// `tailrace tables` and `tailrace tail` reach this node's tasks through the inspector.
    pub fn set_inspector(&self, inspector: Arc<dyn crate::inspection::Inspector>) {
        self.control_plane.watcher.inspector.get_or_init(|| inspector);
    }

    pub fn log_written(&self) -> LogWritten {
        self.control_plane.store.log_written()
    }

    /// This method makes this the only pipeline of a cluster of one, unpaused and with its failed tasks restarted. Once
    /// it returns, every assignment is either for this definition or marked to stop.
    pub async fn apply_only(&self, definition: &str) -> Result<()> {
        let (watcher, text) = (self.control_plane.watcher.clone(), definition.to_owned());
        let mut assignments = self.control_plane.worker.assignments();
        let applied = self.threads.runtime.spawn(async move {
            let apply = |_| async { watcher.leader_state().await?.apply_only(text.clone()).await };
            watcher.context.peers.call_leader(APPLY_TIMEOUT, apply).await
        });
        applied.await?.map_err(|status| anyhow!("{}", status.message()))?;

        let is_current = |assignments: &Arc<Assignments>| {
            let is_applied = |name| {
                assignments
                    .pipelines
                    .get(name)
                    .is_some_and(|it| it.definition == definition)
            };
            assignments.session.is_some()
                && assignments
                    .tasks
                    .iter()
                    .all(|(key, it)| it.stop || is_applied(&key.pipeline))
        };
        let current = timeout(APPLY_TIMEOUT * 3, assignments.wait_for(is_current)).await;
        current
            .map(drop)
            .context("the pipeline is stored, but this node did not get its tasks")
    }

    /// This method asks a task of a cluster of one to skip the blocker with this id, and returns when the node knows.
    pub async fn skip(&self, task: crate::TaskKey, id: String) -> Result<()> {
        let mut assignments = self.control_plane.worker.assignments();
        let has_task = |assignments: &Arc<Assignments>| assignments.tasks.get(&task).is_some_and(|it| !it.stop);
        let assigned = timeout(APPLY_TIMEOUT, assignments.wait_for(has_task)).await;
        drop(assigned.with_context(|| format!("--skip: there is no task {task}"))??);
        // A new data folder takes the newest format into use just after its first start. The request says if it has not.
        let raised = async {
            while self.control_plane.worker.format() < crate::version::INCIDENTS_FORMAT {
                tokio::time::sleep(Duration::from_millis(20)).await;
            }
        };
        let _ = timeout(APPLY_TIMEOUT, raised).await;
        let (watcher, request) = (self.control_plane.watcher.clone(), (task.clone(), id.clone()));
        let asking = async move { watcher.leader_state().await?.skip_when_met(request.0, request.1).await };
        let asked = self.threads.runtime.spawn(asking).await?;
        asked.map_err(|status| anyhow!("{}", status.message()))?;
        let knows =
            |assignments: &Arc<Assignments>| assignments.tasks.get(&task).is_some_and(|it| it.skips.contains(&id));
        let known = timeout(APPLY_TIMEOUT, assignments.wait_for(knows)).await;
        drop(known.context("the request to skip has not reached its task")??);
        Ok(())
    }

    /// This method asks each of a pipeline's tasks in a cluster of one to copy its tables again, and returns when the
    /// node knows.
    pub async fn copy_again(&self, pipeline: &str) -> Result<()> {
        let mut assignments = self.control_plane.worker.assignments();
        let has_tasks = |assignments: &Arc<Assignments>| {
            let tasks = assignments
                .tasks
                .iter()
                .filter(|(key, it)| key.pipeline == pipeline && !it.stop)
                .count();
            assignments
                .pipelines
                .get(pipeline)
                .is_some_and(|it| it.shard_count == tasks)
        };
        let assigned = timeout(APPLY_TIMEOUT * 3, assignments.wait_for(has_tasks)).await;
        let before = assigned.context("the pipeline has no shards to copy")??.clone();
        for (key, earlier) in before
            .tasks
            .iter()
            .filter(|(key, it)| key.pipeline == pipeline && !it.stop)
        {
            let (pipeline, shard) = (key.pipeline.clone(), key.shard.clone());
            let request = ResetPositionRequest {
                pipeline,
                shard,
                position: "copy".into(),
                keep_log: true,
            };
            let watcher = self.control_plane.watcher.clone();
            let reset = self
                .threads
                .runtime
                .spawn(async move { watcher.leader_state().await?.reset_position(request).await });
            reset.await?.map_err(|status| anyhow!("{}", status.message()))?;
            assignments
                .wait_for(|now| now.tasks.get(key).is_none_or(|it| it.reset != earlier.reset))
                .await?;
        }
        Ok(())
    }

    /// This method returns when this node's tasks have been released to others, or at once if none can take them. The
    /// data plane must go on releasing tasks meanwhile.
    pub async fn hand_over(&self) {
        self.control_plane.hand_over().await;
    }

    /// This method resolves if the node cannot go on: its storage failed, a job panicked, or it was removed or refused.
    pub async fn failed(&self) -> anyhow::Error {
        self.control_plane.supervisor.node_failure().await
    }

    /// This method ends the session, so that nobody waits out its lease. The node's tasks must have stopped.
    pub async fn shutdown(self) {
        self.control_plane.end_session().await;
        self.abort().await;
    }

    /// This method stops without telling any other node. Returns when the port and the data folder are free.
    pub async fn abort(self) {
        let Self {
            control_plane, threads, ..
        } = self;
        threads.stop().await;
        drop(control_plane);
    }
}

/// This function returns the address and the zone too, which the data folder may have supplied.
async fn start(
    version: Version,
    config: MemberConfig,
    parser: Arc<dyn PipelineParser>,
    routes: axum::Router,
    host_runtime: Handle,
) -> Result<(SocketAddr, String, ControlPlane)> {
    let MemberConfig {
        data_dir,
        listen,
        advertise,
        zone,
        join,
        bootstrap,
        security,
        timing,
        raises_priority: _,
    } = config;
    ensure!(Timing::LEASES.contains(&timing.lease), "--lease must be from 1s to 10m");
    ensure!(
        zone.len() <= 100 && zone.bytes().all(|byte| byte.is_ascii_graphic()),
        "--zone takes up to 100 printable ASCII characters without spaces"
    );
    for address in &join {
        endpoint(address, None).context("cannot use --join")?;
    }
    let store = Store::open(&data_dir, version.format)?;
    let identity = identify(store.identity()?, join.is_empty(), zone, listen, advertise);
    let Identity {
        zone,
        listen,
        advertise,
        ..
    } = identity.clone();
    let socket = resolve(&listen).await?;
    security.check(socket)?;
    let tls = security
        .tls
        .as_ref()
        .map(|tls| ClientTls::load(&tls.ca, Some((&tls.cert, &tls.key))))
        .transpose()?;

    let listener = TcpListener::bind(socket).await;
    let listener = listener.with_context(|| format!("cannot listen on {listen}; choose another --listen"))?;
    let address = listener.local_addr()?;
    let advertised = advertised(advertise, &listen, address, !join.is_empty())?;
    let may_found = bootstrap && join.first() == Some(&advertised);
    let dial = dial_tcp(tls, security.authenticates_by_user());
    let peers = Arc::new(Peers::new(&identity, advertised, local(address).to_string(), dial));
    let port = server::Port::new(listener, security)?;

    let node = node_name(identity.node);
    let release = version.name.clone();
    let setup = Setup {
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
    };
    let control_plane = ControlPlane::start(setup).await?;
    let serving = port.serve(
        control_plane.watcher.clone(),
        control_plane.worker.clone(),
        control_plane.readiness.clone(),
        routes,
    )?;
    let supervisor = &control_plane.supervisor;
    supervisor.start_fallible(Job::Server, async { NodeFailure::PortClosed(serving.await) });
    supervisor.start_fallible(Job::PanicMonitor, async {
        NodeFailure::Panicked {
            place: tailrace_supervision::fatal_panic().await,
        }
    });
    info!(node, %address, zone, version = release, "node started");
    Ok((address, zone, control_plane))
}

async fn resolve(listen: &str) -> Result<SocketAddr> {
    let malformed = || format!("--listen {listen:?} is not an address of the form HOST:PORT");
    let sockets = tokio::net::lookup_host(listen).await.with_context(malformed)?;
    sockets.min_by_key(SocketAddr::is_ipv6).with_context(malformed)
}

fn advertised(advertise: Option<String>, listen: &str, bound: SocketAddr, joins: bool) -> Result<String> {
    if let Some(address) = advertise {
        endpoint(&address, None).context("cannot use --advertise")?;
        return Ok(address);
    }
    // A local address is enough for a node that stays alone, as in a container.
    if bound.ip().is_unspecified() {
        ensure!(
            !joins,
            "--listen {listen} does not tell other nodes where this one is; add --advertise HOST:PORT"
        );
        warn!("no other machine can join this node unless it is given --advertise HOST:PORT");
        return Ok(local(bound).to_string());
    }
    Ok(format!(
        "{}:{}",
        listen.rsplit_once(':').map_or(listen, |(host, _)| host),
        bound.port()
    ))
}

/// This function returns the address at which a node reaches its own port.
fn local(bound: SocketAddr) -> SocketAddr {
    match bound.ip() {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => (Ipv4Addr::LOCALHOST, bound.port()).into(),
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => (Ipv6Addr::LOCALHOST, bound.port()).into(),
        _ => bound,
    }
}

pub(crate) fn identify(
    stored: Option<Identity>,
    may_found: bool,
    zone: String,
    listen: String,
    advertise: Option<String>,
) -> Identity {
    let mut identity = stored.unwrap_or_else(|| Identity {
        node: new_node_id(),
        zone: "default".to_owned(),
        listen: DEFAULT_ADDRESS.to_owned(),
        ..Identity::default()
    });
    if identity.cluster.is_none() && may_found {
        identity.cluster = Some(unique_id());
        identity.founder = true;
    }
    if !zone.is_empty() {
        identity.zone = zone;
    }
    if listen.is_empty() {
        identity.advertise = advertise.or(identity.advertise);
    } else {
        identity.listen = listen;
        identity.advertise = advertise;
    }
    identity
}

/// The runtime ends, with all its tasks, when this value is dropped.
struct Threads {
    runtime: Handle,
    stop: oneshot::Sender<()>,
    stopped: oneshot::Receiver<()>,
}

impl Threads {
    fn start(raises_priority: bool) -> Result<Self> {
        let mut builder = Builder::new_multi_thread();
        if raises_priority {
            builder.on_thread_start(priority::raiser());
        }
        let runtime = builder.worker_threads(2).thread_name("control").enable_all().build()?;
        let handle = runtime.handle().clone();
        let ((stop, stopping), (done, stopped)) = (oneshot::channel(), oneshot::channel::<()>());
        std::thread::Builder::new().name("control".into()).spawn(move || {
            let _ = stopping.blocking_recv();
            // The wait is long enough for a write to the disk, but a hung name lookup must not keep the process.
            runtime.shutdown_timeout(Duration::from_secs(5));
            drop(done);
        })?;
        Ok(Self {
            runtime: handle,
            stop,
            stopped,
        })
    }

    async fn stop(self) {
        drop(self.stop);
        let _ = self.stopped.await;
    }
}
