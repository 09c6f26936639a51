//! This module holds what a node does while it leads. A [`LeaderState`] lasts one term, and all that it knows beyond
//! the replicated state (leases, health, warnings) goes with it; the next leader learns that again from the nodes.

mod apply;
mod audit;
mod delta;
mod duties;
mod incidents;
mod link;
mod membership;
mod operations;
mod panics;
mod purges;
mod retirement;
mod server_state;
mod sessions;
mod settling;
mod status;
mod table_reports;
mod tables;
mod task_counts;
mod topology;
mod unknown_tables;
mod upgrade;
mod views;
mod watcher;

use std::{
    collections::BTreeMap,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, AtomicU64},
    },
    time::{Duration, SystemTime},
};

use openraft::{LinearizerOption, ReadPolicy, errors::ForwardReason};
use parking_lot::Mutex;
pub(crate) use task_counts::{PipelineCounts, TaskCounts};
use tokio::{
    runtime::Handle,
    time::{Instant, sleep, timeout},
};
use tokio_util::sync::CancellationToken;
use tonic::Status;
pub(crate) use views::Condition;
pub(crate) use watcher::LeaderWatcher;

use crate::{
    NodeId, PipelineParser, Timing, Version, blocking,
    decide::leases::{Leases, Predecessor},
    peers::Peers,
    raft::{Proposal, Raft, Replica},
    state::{Command, CommandError, MoveReason},
    supervisor::Supervisor,
    worker::Lease,
};

const QUORUM_TIMEOUT: Duration = Duration::from_secs(2);
const COMMIT_TIMEOUT: Duration = Duration::from_secs(10);
/// openraft sends no heartbeat while it writes proposals to disk, so only a few may wait for it.
const PROPOSALS_AT_ONCE: u32 = 8;
const RETRY_PAUSE: Duration = Duration::from_millis(25);

/// These parts of a node outlast its terms.
#[derive(Clone)]
pub(crate) struct NodeContext {
    pub raft: Raft,
    pub replica: Arc<Replica>,
    pub peers: Arc<Peers>,
    pub lease: Arc<Lease>,
    pub timing: Timing,
    pub version: Version,
    pub parser: Arc<dyn PipelineParser>,
    /// This is the data plane's runtime. Code that is not ours runs there, where it cannot delay a renewal.
    pub host_runtime: Handle,
    /// The node's jobs run under this root supervisor.
    pub supervisor: Supervisor,
}

/// Locks are taken in the order: state, links, the rest.
pub(crate) struct LeaderState {
    context: NodeContext,
    node: NodeId,
    term: u64,
    began: Instant,
    /// The leader's first entry was committed at this time, and it began to answer nodes.
    ready_at: OnceLock<Instant>,
    ended: CancellationToken,
    /// This node has been asked to take over.
    successor: OnceLock<NodeId>,
    /// The successor has not taken over in time.
    has_resigned: AtomicBool,
    /// The proposals under way share this lock. Whoever holds it alone keeps the log from growing.
    proposing: Arc<tokio::sync::RwLock<()>>,
    leases: Mutex<Leases>,
    quorum_span: Mutex<settling::QuorumSpan>,
    links: Mutex<link::Links>,
    /// This number rises when the links' reports may have changed.
    reports_revision: AtomicU64,
    unrecorded: tables::UnrecordedNotices,
    retirements: retirement::Retirements,
    hello_order: Mutex<sessions::HelloOrder>,
    /// This lock is held while a new stream's assignments are gathered. All at once, after an election, they would fill
    /// the control plane's threads for so long that no heartbeat went out.
    initial_sync: tokio::sync::Mutex<()>,
    marking_fenced: tokio::sync::Mutex<()>,
    /// This node was first seen to be shutting down at this time.
    leaving_since: Mutex<Option<Instant>>,
    /// The state had these totals of moves when the term began.
    inherited_moves: OnceLock<BTreeMap<MoveReason, u64>>,
    /// The key is the pipeline's version.
    topology_warnings: Mutex<BTreeMap<u64, String>>,
}

impl LeaderState {
    fn new(context: NodeContext, term: u64) -> Self {
        // This node has not yet recorded itself as the leader.
        let former_leader = *context.peers.leader().borrow();
        let predecessor = former_leader.map(|leader| Predecessor {
            node: leader.node,
            gone_for: context.peers.leaderless_for(),
        });
        Self {
            node: context.peers.node(),
            context,
            term,
            began: Instant::now(),
            ready_at: Default::default(),
            ended: CancellationToken::new(),
            successor: Default::default(),
            has_resigned: Default::default(),
            proposing: tokio::sync::RwLock::with_max_readers((), PROPOSALS_AT_ONCE).into(),
            leases: Mutex::new(Leases::after(predecessor)),
            quorum_span: Default::default(),
            links: Default::default(),
            reports_revision: Default::default(),
            unrecorded: Default::default(),
            retirements: Default::default(),
            hello_order: Default::default(),
            initial_sync: Default::default(),
            marking_fenced: Default::default(),
            leaving_since: Default::default(),
            inherited_moves: Default::default(),
            topology_warnings: Default::default(),
        }
    }

    fn now(&self) -> Duration {
        self.began.elapsed()
    }

    /// This method proves that this node still led at some moment after the call, and that its state has all that was
    /// committed before it. Callers that arrive together share a round of heartbeats.
    pub async fn confirm_quorum(&self) -> Result<(), Status> {
        let fresh = LinearizerOption::from(ReadPolicy::ReadIndex).with_wait_timeout(QUORUM_TIMEOUT);
        let confirm = async {
            loop {
                self.context.peers.record_leadership(Duration::ZERO);
                match self.context.raft.ensure_linearizable(fresh.clone()).await {
                    Ok(read) if read.committed_leader_id().term == self.term => break,
                    _ => sleep(RETRY_PAUSE).await,
                }
            }
            self.leases.lock().quorum_confirmed(self.now());
            let silence = self.context.timing.silence_timeout();
            self.quorum_span.lock().extend(self.now(), silence);
        };
        self.within(QUORUM_TIMEOUT, confirm).await
    }

    pub fn successor(&self) -> Option<NodeId> {
        self.successor.get().copied()
    }

    /// This method returns whether the command changed anything. After `Unavailable` it may yet take effect.
    pub async fn propose(&self, command: Command) -> Result<bool, Status> {
        let unix_seconds = SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_secs());
        let proposal = Proposal {
            term: self.term,
            unix_seconds,
            command,
            audit: audit::waiting(),
        };
        let write = async {
            loop {
                let turn = self.proposing.clone().read_owned().await;
                let (raft, proposal) = (self.context.raft.clone(), proposal.clone());
                // A caller that gives up cannot take its proposal back, so the turn lasts until Raft has done with it.
                let written = tokio::spawn(self.ended.clone().run_until_cancelled_owned(async move {
                    let _turn = turn;
                    raft.client_write(proposal).await
                }));
                match written.await.ok()?? {
                    // Raft takes no entry while the voters' answers are late, which on a busy machine soon passes.
                    Err(error)
                        if error
                            .forward_to_leader()
                            .is_some_and(|it| it.reason == ForwardReason::LeaseExpired) =>
                    {
                        sleep(RETRY_PAUSE).await;
                    }
                    written => return written.ok(),
                }
            }
        };
        let written = self.within(COMMIT_TIMEOUT, write).await?.ok_or(CommandError::Deposed)?;
        let changed = written.data?;
        if changed {
            audit::mark_recorded();
        }
        Ok(changed)
    }

    async fn within<T>(&self, time_limit: Duration, work: impl Future<Output = T>) -> Result<T, Status> {
        let done = self
            .ended
            .run_until_cancelled(timeout(time_limit, work))
            .await
            .ok_or(CommandError::Deposed)?;
        done.map_err(|_| Status::unavailable("it cannot reach a majority of the voters"))
    }

    pub fn inherited_moves(&self, reason: MoveReason) -> u64 {
        self.inherited_moves
            .get()
            .and_then(|totals| totals.get(&reason).copied())
            .unwrap_or(0)
    }

    fn is_responsive(&self, node: NodeId) -> bool {
        self.link(node).is_some() && self.leases.lock().is_responsive(node, self.now())
    }

    /// This method calls the parser off the control plane's threads.
    async fn ask_parser<T: Send + 'static>(
        &self,
        ask: impl FnOnce(&dyn PipelineParser) -> Result<T, String> + Send + 'static,
    ) -> Result<T, Status> {
        let parser = self.context.parser.clone();
        let answer = blocking::spawn_on(&self.context.host_runtime, move || ask(&*parser)).await;
        answer
            .map_err(|_| Status::aborted("the leader failed to read the pipeline"))?
            .map_err(Status::invalid_argument)
    }
}
