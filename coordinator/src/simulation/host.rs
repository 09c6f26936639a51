//! A host is one machine, with its disk, its clock, and the node's process if it is up.

use std::{
    cell::Cell,
    sync::{Arc, OnceLock},
    time::Duration,
};

use futures_util::FutureExt;
use redb::{BackendError, Database, StorageBackend, backends::InMemoryBackend};
use tokio::{
    runtime::{Builder, EnterGuard, Handle, Runtime},
    sync::Notify,
    task::JoinHandle,
};

use super::{
    data_plane::DataPlane,
    network::Millis,
    operator::FakeParser,
    transport::{Transport, address},
};
use crate::{
    Security, Timing, Worker,
    control_plane::{ControlPlane, Setup},
    leader::{LeaderWatcher, NodeContext},
    member::identify,
    peers::Peers,
    raft::Store,
    server,
};

/// An idle node is run this often, so its timers fire a little late, as on a busy machine.
const IDLE: std::ops::Range<Millis> = 10..50;

thread_local! {
    static NOW: Cell<Millis> = const { Cell::new(0) };
    /// This cell holds the host that is being run, and the longest that its blocking work takes.
    static CURRENT: Cell<Option<(usize, Millis)>> = const { Cell::new(None) };
}

pub fn set_time(now: Millis) {
    NOW.set(now);
}

/// This function returns what starts each line of the trace.
pub fn stamp() -> String {
    let host = CURRENT.get().map_or("--".to_owned(), |(index, _)| format!("n{index}"));
    format!("{:7.3} {host}", NOW.get() as f64 / 1000.0)
}

/// This function returns `None` outside a simulation.
pub fn blocking_delay() -> Option<Duration> {
    let (_, longest) = CURRENT.get()?;
    // Even a fast disk takes long enough now and then for a crash to come first.
    let longest = longest.max(rand::random_ratio(1, 8).into());
    Some(Duration::from_millis(rand::random_range(0..=longest)))
}

pub struct Host {
    pub index: usize,
    pub zone: String,
    /// The host's clock runs at this rate against the world's.
    pub rate: f64,
    pub disk_delay: Millis,
    pub is_frozen: bool,
    pub disk: Disk,
    pub process: Option<Process>,
}

pub struct Process {
    runtime: Runtime,
    went_idle: Arc<Notify>,
    started: Millis,
    clock: Millis,
    pub next_run: Millis,
    /// The cell is set once the node has started.
    node: Arc<OnceLock<(LeaderWatcher, Worker)>>,
    terminate: Arc<Notify>,
    main: JoinHandle<()>,
    pub data_plane: DataPlane,
}

impl Host {
    pub fn start(
        &mut self,
        now: Millis,
        transport: &Transport,
        join: Vec<String>,
        timing: Timing,
        parser: Arc<FakeParser>,
    ) {
        let (went_idle, terminate, node) = <(Arc<Notify>, Arc<Notify>, Arc<OnceLock<_>>)>::default();
        let idle = went_idle.clone();
        let mut builder = Builder::new_current_thread();
        let runtime = builder
            .enable_time()
            .start_paused(true)
            .on_thread_park(move || idle.notify_waiters());
        let runtime = runtime.build().unwrap();

        let store = Store::on(
            Database::builder().create_with_backend(self.disk.clone()).unwrap(),
            crate::version::FORMAT,
        )
        .unwrap();
        let (index, address) = (self.index, address(self.index));
        let identity = identify(
            store.identity().unwrap(),
            join.is_empty(),
            self.zone.clone(),
            address.clone(),
            None,
        );
        let peers = Arc::new(Peers::new(
            &identity,
            address.clone(),
            address,
            transport.dial_from(index),
        ));
        let host_runtime = runtime.handle().clone();
        let setup = Setup {
            store,
            data_dir: Default::default(),
            identity,
            peers,
            join,
            may_found: false,
            timing,
            version: crate::Version::current(),
            parser,
            host_runtime,
        };

        let (transport, started, terminated) = (transport.clone(), node.clone(), terminate.clone());
        let main = runtime.spawn(async move {
            let control_plane = ControlPlane::start(setup).await.unwrap();
            transport.listen(
                index,
                server::own_services(
                    control_plane.watcher.clone(),
                    Security {
                        insecure: true,
                        ..Security::default()
                    },
                ),
            );
            started.get_or_init(|| (control_plane.watcher.clone(), control_plane.worker.clone()));
            tokio::select! {
                error = control_plane.supervisor.node_failure() => panic!("n{index} stopped: {error:#}"),
                () = terminated.notified() => control_plane.hand_over().await,
            }
            control_plane.end_session().await;
        });
        let data_plane = DataPlane::default();
        self.process = Some(Process {
            runtime,
            went_idle,
            started: now,
            clock: 0,
            next_run: now,
            node,
            terminate,
            main,
            data_plane,
        });
    }

    pub fn crash(&mut self, transport: &Transport) {
        transport.close(self.index);
        self.process = None;
        self.is_frozen = false;
    }

    /// This method stops the process as SIGTERM does.
    pub fn terminate(&self) {
        if let Some(process) = &self.process {
            process.terminate.notify_one();
        }
    }

    pub fn has_exited(&self) -> bool {
        self.process.as_ref().is_some_and(|process| process.main.is_finished())
    }

    pub fn context(&self) -> Option<&NodeContext> {
        Some(&self.watcher()?.context)
    }

    pub fn watcher(&self) -> Option<&LeaderWatcher> {
        Some(&self.process.as_ref()?.node.get()?.0)
    }

    pub fn runtime(&self) -> Option<&Handle> {
        Some(self.process.as_ref()?.runtime.handle())
    }

    /// This method judges by the host's own clock at this instant, even while it is frozen.
    pub fn holds_lease(&mut self, now: Millis) -> bool {
        let Some(process) = &mut self.process else { return false };
        let node = process.node.clone();
        let _clock = process.enter_at(now, self.rate);
        node.get().is_some_and(|(_, worker)| worker.lease_held())
    }

    /// This method runs the process until it has nothing left to do at this instant.
    pub fn run(&mut self, now: Millis) {
        let Some(process) = &mut self.process else { return };
        CURRENT.set(Some((self.index, self.disk_delay)));
        drop(process.enter_at(now, self.rate));
        process.runtime.block_on(async {
            // Yielding makes the runtime look at its timers.
            tokio::task::yield_now().await;
            process.went_idle.notified().await;
        });
        if let Some((_, worker)) = process.node.get() {
            process.data_plane.follow(worker, process.runtime.handle(), now);
        }
        process.next_run = now + rand::random_range(IDLE);
        CURRENT.set(None);
    }
}

impl Process {
    /// This method moves the process's clock without running anything.
    fn enter_at(&mut self, now: Millis, rate: f64) -> EnterGuard<'_> {
        let clock = ((now - self.started) as f64 * rate) as Millis;
        let passed = Duration::from_millis(clock - std::mem::replace(&mut self.clock, clock));
        let context = self.runtime.enter();
        tokio::time::advance(passed).now_or_never();
        context
    }
}

/// A disk outlives the processes that open it.
#[derive(Clone, Debug, Default)]
pub struct Disk(Arc<InMemoryBackend>);

impl StorageBackend for Disk {
    fn len(&self) -> Result<u64, BackendError> {
        self.0.len()
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
        self.0.read(offset, out)
    }

    fn set_len(&self, len: u64) -> Result<(), BackendError> {
        self.0.set_len(len)
    }

    fn sync_data(&self) -> Result<(), BackendError> {
        self.0.sync_data()
    }

    fn write(&self, offset: u64, data: &[u8]) -> Result<(), BackendError> {
        self.0.write(offset, data)
    }
}
