//! This module holds the leader's duties, such as ending lapsed sessions and placing tasks, and what it answers to
//! nodes.

use std::{
    collections::BTreeSet,
    sync::{Arc, atomic::Ordering::SeqCst},
    time::Duration,
};

use tailrace_proto::{LeaveResponse, Load};
use tokio::time::{Instant, sleep, timeout};
use tonic::Status;
use tracing::{debug, warn};

use super::LeaderState;
use crate::{
    NodeId, SessionId, blocking,
    decide::{
        load::{NodeLoad, Sample},
        reconcile::Reconciler,
    },
    node_name, raft,
    state::{ClusterState, Command, Node},
    wire,
};

const TICK: Duration = Duration::from_millis(100);
/// A failover takes up to this much longer than the lease.
const EXPIRY_TICK: Duration = Duration::from_millis(50);
/// A leader that is shutting down tries for this long to transfer the leadership. Then it hands over its tasks
/// regardless.
const TRANSFER_TIMEOUT: Duration = Duration::from_secs(4);

impl LeaderState {
    pub(super) async fn expire_leases(self: Arc<Self>) {
        let replica = &self.context.replica;
        loop {
            let is_any_overdue = {
                let state = replica.read();
                !self.leases.lock().overdue(&state, self.node, self.now()).is_empty()
            };
            // Without a quorum nobody could renew, and the entries would commit just as they all came back.
            if is_any_overdue && self.confirm_quorum().await.is_ok() {
                let expired = {
                    let state = replica.read();
                    self.leases.lock().expire(&state, self.node, self.now())
                };
                for (node, session) in expired {
                    if let Ok(true) = self
                        .propose(Command::EndSession {
                            node,
                            session,
                            lost: true,
                        })
                        .await
                    {
                        warn!(node = node_name(node), "a node's lease ran out; its tasks go to others");
                    }
                }
            }
            sleep(EXPIRY_TICK).await;
        }
    }

    /// The heartbeats of a leader that hears nobody would keep the others from replacing it. Voters that get no grants
    /// call it, so it speaks again as soon as it can hear. The wait is short, since it and the election must both fit
    /// into what is left of the others' leases.
    ///
    /// openraft's `quorum_loss_probe_interval` goes by round trips instead, so it would unseat a leader that is only slow.
    pub(super) async fn mute_when_isolated(self: Arc<Self>) {
        let (peers, time_limit) = (&self.context.peers, self.context.timing.election);
        sleep(time_limit).await;
        loop {
            let membership = raft::metrics(&self.context.raft).membership_config.clone();
            let is_heard = |voter: &&NodeId| **voter == self.node || peers.was_heard_within(**voter, time_limit);
            let has_majority = |voters: &BTreeSet<NodeId>| voters.iter().filter(is_heard).count() * 2 > voters.len();
            let is_isolated = !membership.get_joint_config().iter().all(has_majority);
            peers.set_silent(self.term, is_isolated || self.has_resigned.load(SeqCst));
            sleep(TICK).await;
        }
    }

    pub(super) async fn reconcile(self: Arc<Self>) {
        let mut changes = self.context.replica.changes();
        let mut reconciler = Reconciler::default();
        let mut next_sample = Duration::ZERO;
        loop {
            changes.mark_unchanged();
            if self.now() >= next_sample {
                next_sample = self.now() + self.context.timing.load_interval;
                let state = self.context.replica.read();
                reconciler.observe(&state, self.load_sample(&state), self.now());
            }
            if reconciler.has_work(&self.context.replica.read(), self.now()) {
                let leader_state = self.clone();
                let decided = blocking::spawn(move || {
                    let state = leader_state.context.replica.read();
                    let held = leader_state.held_nodes(&state);
                    (
                        reconciler.decide(&state, &held, &leader_state.context.timing, leader_state.now()),
                        reconciler,
                    )
                });
                let commands;
                (commands, reconciler) = decided.await.unwrap_or_default();
                for command in commands {
                    if let Err(status) = self.propose(command).await {
                        debug!("cannot place tasks: {}", status.message());
                    }
                }
            }
            let _ = timeout(TICK, changes.changed()).await;
        }
    }

    fn load_sample(&self, state: &ClusterState) -> Sample {
        let load_of = |(&id, _): (&NodeId, &Node)| {
            let Load { size, used, tasks } = self.link(id).filter(|_| self.is_responsive(id))?.load.lock().clone()?;
            let tasks = tasks.into_iter().map(|it| (wire::key_and_epoch(it.task), it.cores));
            let owned = tasks.filter(|((key, epoch), _)| state.owner_at(key, *epoch) == Some(id));
            let tasks = owned.map(|((key, _), cores)| (key, cores)).collect();
            Some((id, NodeLoad { size, used, tasks }))
        };
        let takers = state.nodes().iter().filter(|(_, node)| node.takes_tasks());
        takers.filter_map(load_of).collect()
    }

    fn held_nodes(&self, state: &ClusterState) -> BTreeSet<NodeId> {
        let in_session = state
            .nodes()
            .iter()
            .filter(|(_, node)| node.session.is_some())
            .map(|(id, _)| *id);
        in_session
            .filter(|&id| !self.is_responsive(id) || (id == self.node && self.is_transferring_leadership(state)))
            .collect()
    }

    /// A leader that is shutting down transfers the leadership first, so that no stopped task waits for an election.
    fn is_transferring_leadership(&self, state: &ClusterState) -> bool {
        state.nodes().get(&self.node).is_some_and(Node::is_leaving)
            && self.leaving_since.lock().get_or_insert_with(Instant::now).elapsed() < TRANSFER_TIMEOUT
    }

    pub async fn leave(&self, node: NodeId, session: SessionId) -> Result<LeaveResponse, Status> {
        if self
            .context
            .replica
            .read()
            .session_of(node)
            .is_some_and(|current| current.id == session && !current.leaving)
        {
            self.propose(Command::Leave { node, session }).await?;
        }
        self.confirm_quorum().await?;
        let state = self.context.replica.read();
        // Around an election, nodes that are well are between streams, or have not called yet.
        let is_early = self.now() < self.context.timing.lease / 2;
        let is_well = |id| is_early || self.leases.lock().is_responsive(id, self.now());
        let has_taker = state
            .nodes()
            .iter()
            .any(|(&id, node)| node.takes_tasks() && is_well(id));
        let tasks_left = state.task_count_on(node) as u64;
        let is_needed = tasks_left > 0 || (node == self.node && self.is_transferring_leadership(&state));
        Ok(LeaveResponse {
            done: !(has_taker && is_needed),
            tasks_left,
        })
    }

    /// Every node that runs the pipeline reports the same sessions, and only the first report needs a log entry.
    pub async fn mark_fenced(&self, pipeline: String, sessions: Vec<SessionId>) -> Result<(), Status> {
        let _one_at_a_time = self.marking_fenced.lock().await;
        let is_new = self
            .context
            .replica
            .read()
            .unfenced(&pipeline)
            .iter()
            .any(|session| sessions.contains(session));
        if is_new {
            self.propose(Command::MarkFenced { pipeline, sessions }).await?;
        }
        Ok(())
    }

    /// This method reads the state linearizably.
    pub async fn read<T>(&self, look: impl FnOnce(&ClusterState) -> T) -> Result<T, Status> {
        self.confirm_quorum().await?;
        Ok(look(&self.context.replica.read()))
    }
}
