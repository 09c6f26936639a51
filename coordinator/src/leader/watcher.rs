//! The watcher follows Raft, and starts and ends a term's duties as this node gains and loses the leadership.

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use openraft::{ServerState, async_runtime::WatchReceiver};
use parking_lot::Mutex;
use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout},
};
use tonic::Status;
use tracing::info;

use super::{LeaderState, NodeContext, RETRY_PAUSE};
use crate::{
    inspection::Inspector,
    node_name,
    peers::Leader,
    raft::Incoming,
    state::MoveReason,
    supervisor::{Job, Supervisor},
};

/// The gRPC services ask the watcher for the leader's state, which exists only while this node leads.
#[derive(Clone)]
pub(crate) struct LeaderWatcher {
    pub context: NodeContext,
    /// A snapshot that another leader is sending collects here.
    pub incoming: Arc<Mutex<Incoming>>,
    /// The data plane sets this once it has started.
    pub inspector: Arc<OnceLock<Arc<dyn Inspector>>>,
    current: watch::Sender<Option<Arc<LeaderState>>>,
}

/// Dropping a term stops its duties, and fails the calls that wait for it.
struct Term {
    state: Arc<LeaderState>,
    supervisor: Supervisor,
}

impl Drop for Term {
    fn drop(&mut self) {
        self.supervisor.kill();
        self.state.ended.cancel();
    }
}

impl LeaderWatcher {
    pub fn new(context: NodeContext) -> Self {
        Self {
            context,
            incoming: Arc::default(),
            inspector: Arc::default(),
            current: watch::Sender::new(None),
        }
    }

    /// This method runs until Raft has stopped.
    pub async fn run(self) {
        let mut server = self.context.raft.server_metrics();
        let mut term: Option<Term> = None;
        loop {
            let (vote, state) = {
                let metrics = server.borrow_and_update();
                (metrics.vote, metrics.state)
            };
            let leader = Leader {
                term: vote.leader_id.term,
                node: vote.leader_id.node_id,
            };
            let led_term = (state == ServerState::Leader).then_some(leader.term);
            if led_term != term.as_ref().map(|term| term.state.term) {
                // Only a leader whose successor has not taken over uses openraft's timer.
                self.context.raft.runtime_config().elect(false);
                drop(term.take());
                if let Some(number) = led_term {
                    // The root supervisor refuses a child only when the node is stopping.
                    let Ok(supervisor) = self.context.supervisor.start_child_supervisor().await else {
                        return;
                    };
                    term = Some(self.start_term(number, supervisor));
                }
            }
            if vote.is_committed() {
                self.context.peers.record_leader(leader);
            }
            if server.changed().await.is_err() {
                return;
            }
        }
    }

    fn start_term(&self, number: u64, supervisor: Supervisor) -> Term {
        let state = Arc::new(LeaderState::new(self.context.clone(), number));
        supervisor.start(Job::IsolationCheck, state.clone().mute_when_isolated());
        supervisor.start(
            Job::TermStart,
            self.clone().start_duties(state.clone(), supervisor.clone()),
        );
        Term { state, supervisor }
    }

    async fn start_duties(self, state: Arc<LeaderState>, supervisor: Supervisor) {
        // Until a quorum confirms it, the leader's replica may lack what earlier leaders committed.
        while state.confirm_quorum().await.is_err() {
            sleep(RETRY_PAUSE).await;
        }
        info!(node = node_name(state.node), term = state.term, "leading the cluster");
        let replica = &self.context.replica;
        let totals = MoveReason::ALL.map(|reason| (reason, replica.read().move_total(reason)));
        state.inherited_moves.get_or_init(|| totals.into());
        state.ready_at.get_or_init(Instant::now);
        self.current.send_replace(Some(state.clone()));

        start_duty(&supervisor, Job::LeaseExpiry, &state, LeaderState::expire_leases);
        start_duty(&supervisor, Job::Placement, &state, LeaderState::reconcile);
        start_duty(&supervisor, Job::Membership, &state, LeaderState::manage_membership);
        start_duty(&supervisor, Job::FormatUpgrade, &state, LeaderState::raise_format);
        start_duty(&supervisor, Job::NoticeRecording, &state, LeaderState::record_notices);
        start_duty(&supervisor, Job::Retirement, &state, LeaderState::retire_tombstones);
        start_duty(
            &supervisor,
            Job::ServerStateMeters,
            &state,
            LeaderState::meter_server_state,
        );
        let of_pollers = supervisor.clone();
        start_duty(&supervisor, Job::Topologies, &state, move |state| {
            state.follow_topologies(of_pollers.clone())
        });
    }

    pub fn current(&self) -> Option<Arc<LeaderState>> {
        self.current
            .borrow()
            .clone()
            .filter(|state| !state.ended.is_cancelled())
    }

    /// This method returns the leader's state. It waits a moment on a node that has just been elected.
    pub async fn leader_state(&self) -> Result<Arc<LeaderState>, Status> {
        let mut changes = self.current.subscribe();
        let is_elected = || self.context.raft.server_metrics().borrow_watched().state == ServerState::Leader;
        if self.current().is_none() && is_elected() {
            let _ = timeout(Duration::from_secs(1), changes.changed()).await;
        }
        self.current()
            .ok_or_else(|| Status::unavailable("it does not lead, or has no quorum"))
    }
}

fn start_duty<F: Future<Output = ()> + Send + 'static>(
    supervisor: &Supervisor,
    job: Job,
    state: &Arc<LeaderState>,
    duty: impl Fn(Arc<LeaderState>) -> F + Send + 'static,
) {
    let state = state.clone();
    supervisor.start_restartable(job, move || duty(state.clone()));
}
