//! What a node does while it leads. A [`Leadership`] lasts one term, and all that it knows beyond the replicated
//! state (leases, health, warnings) goes with it; the next leader learns that again from the nodes.

mod apply;
mod delta;
mod duties;
mod link;
mod membership;
mod opening;
mod operations;
mod panics;
mod status;
mod tables;
mod tally;
mod topology;
mod upgrade;
mod views;

use std::{
    collections::BTreeMap,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, AtomicU64},
    },
    time::{Duration, SystemTime},
};

use openraft::{LinearizerOption, ReadPolicy, ServerState, async_runtime::WatchReceiver, errors::ForwardReason};
use parking_lot::Mutex;
use tailrace_supervision::restarting;
pub(crate) use tally::{Counts, Tally};
use tokio::{
    runtime::Handle,
    sync::watch,
    time::{Instant, sleep, timeout},
};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};
use tonic::Status;
use tracing::info;
pub(crate) use views::Condition;

use crate::{
    NodeId, PipelineParser, Timing, Version, blocking,
    decide::leases::Leases,
    node_name,
    peers::{Leader, Peers},
    raft::{Incoming, Proposal, Raft, Replica},
    state::{Command, MoveReason, Refusal},
    worker::Lease,
};

const QUORUM_PATIENCE: Duration = Duration::from_secs(2);
const COMMIT_PATIENCE: Duration = Duration::from_secs(10);
/// openraft sends no heartbeat while it writes proposals to disk, so only a few may wait for it.
const PROPOSALS_AT_ONCE: u32 = 8;
const RETRY_PAUSE: Duration = Duration::from_millis(25);

/// The parts of a node that outlast its terms.
#[derive(Clone)]
pub(crate) struct Parts {
    pub raft: Raft,
    pub replica: Arc<Replica>,
    pub peers: Arc<Peers>,
    pub lease: Arc<Lease>,
    pub timing: Timing,
    pub version: Version,
    pub catalog: Arc<dyn PipelineParser>,
    /// The data plane's. Code that is not ours runs there, where it cannot delay a renewal.
    pub host_runtime: Handle,
}

/// This node's leadership, whenever it has one.
#[derive(Clone)]
pub(crate) struct Office {
    pub parts: Parts,
    /// The snapshot that another leader is sending.
    pub incoming: Arc<Mutex<Incoming>>,
    current: watch::Sender<Option<Arc<Leadership>>>,
}

impl Office {
    pub fn new(parts: Parts) -> Self {
        Self { parts, incoming: Arc::default(), current: watch::Sender::new(None) }
    }

    /// Follows Raft, taking and leaving office with it. Returns when Raft has stopped.
    pub async fn run(self) {
        let mut server = self.parts.raft.server_metrics();
        let mut serving: Option<(u64, AbortOnDropHandle<()>, tokio_util::sync::DropGuard)> = None;
        loop {
            let (vote, state) = {
                let metrics = server.borrow_and_update();
                (metrics.vote, metrics.state)
            };
            let leader = Leader { term: vote.leader_id.term, node: vote.leader_id.node_id };
            let term = (state == ServerState::Leader).then_some(leader.term);
            if term != serving.as_ref().map(|(term, ..)| *term) {
                // Only a leader whose heir has failed it uses openraft's timer.
                self.parts.raft.runtime_config().elect(false);
                serving = term.map(|term| {
                    let leadership = Arc::new(Leadership::new(self.parts.clone(), term));
                    let guard = leadership.ended.clone().drop_guard();
                    (term, AbortOnDropHandle::new(tokio::spawn(self.clone().serve(leadership))), guard)
                });
            }
            if vote.is_committed() {
                self.parts.peers.note_leader(leader);
            }
            if server.changed().await.is_err() {
                return;
            }
        }
    }

    async fn serve(self, leadership: Arc<Leadership>) {
        let _check = AbortOnDropHandle::new(tokio::spawn(leadership.clone().fall_silent_when_deaf()));
        // Until then its state may lack what earlier leaders committed.
        while leadership.confirm_quorum().await.is_err() {
            sleep(RETRY_PAUSE).await;
        }
        info!(node = node_name(leadership.node), term = leadership.term, "leading the cluster");
        let totals = MoveReason::ALL.map(|reason| (reason, self.parts.replica.read().move_total(reason)));
        leadership.inherited_moves.get_or_init(|| totals.into());
        leadership.took_office.get_or_init(Instant::now);
        self.current.send_replace(Some(leadership.clone()));
        tokio::join!(
            restarting(|| leadership.expire_leases()),
            restarting(|| leadership.clone().reconcile()),
            restarting(|| leadership.manage_membership()),
            restarting(|| leadership.clone().follow_topologies()),
            restarting(|| leadership.raise_format()),
            restarting(|| leadership.record_notices()),
        );
    }

    pub fn current(&self) -> Option<Arc<Leadership>> {
        self.current.borrow().clone().filter(|leadership| !leadership.ended.is_cancelled())
    }

    /// Waits a moment for a node that has just been elected.
    pub async fn leadership(&self) -> Result<Arc<Leadership>, Status> {
        let mut changes = self.current.subscribe();
        if self.current().is_none() && self.parts.raft.server_metrics().borrow_watched().state == ServerState::Leader {
            let _ = timeout(Duration::from_secs(1), changes.changed()).await;
        }
        self.current().ok_or_else(|| Status::unavailable("it does not lead, or has no quorum"))
    }
}

/// Locks are taken in the order: state, links, the rest.
pub(crate) struct Leadership {
    parts: Parts,
    node: NodeId,
    term: u64,
    began: Instant,
    /// When its first entry was committed, and it began to answer nodes.
    took_office: OnceLock<Instant>,
    ended: CancellationToken,
    /// The node that has been asked to take over.
    heir: OnceLock<NodeId>,
    /// The heir has not taken over in time.
    has_resigned: AtomicBool,
    /// Shared by the proposals under way. Whoever holds it alone keeps the log from growing.
    proposing: Arc<tokio::sync::RwLock<()>>,
    leases: Mutex<Leases>,
    links: Mutex<link::Links>,
    /// Rises when the links' reports may have changed.
    reports_revision: AtomicU64,
    unrecorded: tables::Unrecorded,
    openings: Mutex<opening::Openings>,
    /// Held while a new stream's assignments are gathered. All at once, after an election, they would fill the control
    /// plane's threads for so long that no heartbeat went out.
    briefing: tokio::sync::Mutex<()>,
    marking_fenced: tokio::sync::Mutex<()>,
    /// When this node was first seen to be shutting down.
    leaving_since: Mutex<Option<Instant>>,
    /// The state's totals of moves when this leader took office.
    inherited_moves: OnceLock<BTreeMap<MoveReason, u64>>,
    /// By pipeline version.
    topology_warnings: Mutex<BTreeMap<u64, String>>,
}

impl Leadership {
    fn new(parts: Parts, term: u64) -> Self {
        Self {
            node: parts.peers.node(),
            parts,
            term,
            began: Instant::now(),
            took_office: Default::default(),
            ended: CancellationToken::new(),
            heir: Default::default(),
            has_resigned: Default::default(),
            proposing: tokio::sync::RwLock::with_max_readers((), PROPOSALS_AT_ONCE).into(),
            leases: Default::default(),
            links: Default::default(),
            reports_revision: Default::default(),
            unrecorded: Default::default(),
            openings: Default::default(),
            briefing: Default::default(),
            marking_fenced: Default::default(),
            leaving_since: Default::default(),
            inherited_moves: Default::default(),
            topology_warnings: Default::default(),
        }
    }

    fn now(&self) -> Duration {
        self.began.elapsed()
    }

    /// Proves that this node still led at some moment after the call, and that its state has all that was committed
    /// before it. Callers that arrive together share a round of heartbeats.
    pub async fn confirm_quorum(&self) -> Result<(), Status> {
        let fresh = LinearizerOption::from(ReadPolicy::ReadIndex).with_wait_timeout(QUORUM_PATIENCE);
        let confirm = async {
            loop {
                match self.parts.raft.ensure_linearizable(fresh.clone()).await {
                    Ok(read) if read.committed_leader_id().term == self.term => break,
                    _ => sleep(RETRY_PAUSE).await,
                }
            }
            self.leases.lock().quorum_confirmed(self.now());
        };
        self.within(QUORUM_PATIENCE, confirm).await
    }

    pub fn heir(&self) -> Option<NodeId> {
        self.heir.get().copied()
    }

    /// Whether the command changed anything. After `Unavailable` it may yet take effect.
    pub async fn propose(&self, command: Command) -> Result<bool, Status> {
        let unix_seconds = SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_secs());
        let proposal = Proposal { term: self.term, unix_seconds, command };
        let write = async {
            loop {
                let turn = self.proposing.clone().read_owned().await;
                let (raft, proposal) = (self.parts.raft.clone(), proposal.clone());
                // A caller that gives up cannot take its proposal back, so the turn lasts until Raft has done with it.
                let written = tokio::spawn(self.ended.clone().run_until_cancelled_owned(async move {
                    let _turn = turn;
                    raft.client_write(proposal).await
                }));
                match written.await.ok()?? {
                    // Raft takes no entry while the voters' answers are late, which on a busy machine soon passes.
                    Err(error)
                        if error.forward_to_leader().is_some_and(|it| it.reason == ForwardReason::LeaseExpired) =>
                    {
                        sleep(RETRY_PAUSE).await;
                    }
                    written => return written.ok(),
                }
            }
        };
        let written = self.within(COMMIT_PATIENCE, write).await?.ok_or(Refusal::Deposed)?;
        Ok(written.data?)
    }

    async fn within<T>(&self, patience: Duration, work: impl Future<Output = T>) -> Result<T, Status> {
        let done = self.ended.run_until_cancelled(timeout(patience, work)).await.ok_or(Refusal::Deposed)?;
        done.map_err(|_| Status::unavailable("it cannot reach a majority of the voters"))
    }

    pub fn inherited_moves(&self, reason: MoveReason) -> u64 {
        self.inherited_moves.get().and_then(|totals| totals.get(&reason).copied()).unwrap_or(0)
    }

    fn is_responsive(&self, node: NodeId) -> bool {
        self.link(node).is_some() && self.leases.lock().is_responsive(node, self.now())
    }

    /// Calls the catalog off the control plane's threads.
    async fn consult<T: Send + 'static>(
        &self,
        ask: impl FnOnce(&dyn PipelineParser) -> Result<T, String> + Send + 'static,
    ) -> Result<T, Status> {
        let catalog = self.parts.catalog.clone();
        let answer = blocking::spawn_on(&self.parts.host_runtime, move || ask(&*catalog)).await;
        answer.map_err(|_| Status::aborted("the leader failed to read the pipeline"))?.map_err(Status::invalid_argument)
    }
}
