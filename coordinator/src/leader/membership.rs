//! This module keeps Raft's membership in step with the nodes, one change at a time, and transfers the leadership.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, atomic::Ordering::SeqCst},
    time::Duration,
};

use openraft::{ChangeMembers, EmptyNode};
use tokio::time::{sleep, sleep_until, timeout};
use tracing::{debug, info};

use super::LeaderState;
use crate::{
    NodeId,
    decide::{
        replicas,
        voters::{self, Availability, Candidate},
    },
    node_name,
    raft::{self, Metrics},
    state::{ClusterState, Command, Node},
};

const TICK: Duration = Duration::from_millis(100);
/// A learner further behind than this many entries would hold up commits if it voted.
const PROMOTION_LAG: u64 = 64;

#[derive(Debug)]
enum Step {
    AddLearners(BTreeSet<NodeId>),
    SetVoters(BTreeSet<NodeId>),
    RemoveLearner(NodeId),
    Forget(NodeId),
    TransferLeadership(NodeId),
}

impl LeaderState {
    pub(super) async fn manage_membership(self: Arc<Self>) {
        let mut changes = self.context.replica.changes();
        let mut absent_since = BTreeMap::new();
        loop {
            let metrics = raft::metrics(&self.context.raft);
            self.context
                .peers
                .record_voters(metrics.membership_config.voter_ids().collect());
            let step = {
                let state = self.context.replica.read();
                let mut everyone = metrics
                    .membership_config
                    .nodes()
                    .map(|(id, _)| id)
                    .chain(state.nodes().keys());
                self.context.lease.set_alone(everyone.all(|id| *id == self.node));

                absent_since.retain(|id, _| state.nodes().get(id).is_some_and(|node| node.session.is_none()));
                for (id, _) in state.nodes().iter().filter(|(_, node)| node.session.is_none()) {
                    absent_since.entry(*id).or_insert(self.now());
                }
                MembershipView {
                    leader_state: &self,
                    state: &state,
                    metrics: &metrics,
                    absent_since: &absent_since,
                }
                .next_step()
            };
            match step {
                None => drop(timeout(TICK, changes.changed()).await),
                Some(step) => {
                    if let Err(error) = self.take_step(step).await {
                        debug!("cannot change the membership yet: {error}");
                        sleep(TICK).await;
                    }
                }
            }
        }
    }

    async fn take_step(&self, step: Step) -> anyhow::Result<()> {
        let (raft, peers) = (&self.context.raft, &self.context.peers);
        self.confirm_quorum().await?;
        match step {
            Step::AddLearners(nodes) => {
                let nodes = nodes.into_iter().map(|id| (id, EmptyNode {})).collect();
                raft.change_membership(ChangeMembers::AddNodes(nodes), true).await?;
            }
            Step::SetVoters(voters) => {
                let names: Vec<_> = voters.iter().copied().map(node_name).collect();
                raft.change_membership(ChangeMembers::ReplaceAllVoters(voters), true)
                    .await?;
                info!(voters = names.join(","), "the voters changed");
            }
            Step::RemoveLearner(node) => drop(
                raft.change_membership(ChangeMembers::RemoveNodes([node].into()), false)
                    .await?,
            ),
            Step::Forget(node) => {
                if self.propose(Command::Forget { node }).await? {
                    peers.forget(node);
                    info!(node = node_name(node), "a node is no longer part of the cluster");
                }
            }
            Step::TransferLeadership(successor) => self.transfer_leadership(successor).await?,
        }
        Ok(())
    }

    /// Raft grants nothing from the start of a transfer, and cannot take it back. So the successor first gets the whole
    /// log, which is held still for it. Once the transfer has begun, this call ends only with the term.
    async fn transfer_leadership(&self, successor: NodeId) -> anyhow::Result<()> {
        let raft = &self.context.raft;
        let election = self.context.timing.election;
        // The last election has used up a part of every lease, so the nodes renew them first.
        sleep_until(*self.ready_at.get().unwrap_or(&self.began) + election).await;
        let _still = timeout(election, self.proposing.write()).await?;
        let is_level = |metrics: &Metrics| matched(metrics, successor) == metrics.last_log_index;
        raft.wait(Some(election))
            .metrics(is_level, "the heir has the whole log")
            .await?;
        self.confirm_quorum().await?;

        info!(heir = node_name(successor), "passing on the leadership");
        self.successor.get_or_init(|| successor);
        raft.trigger().transfer_leader(successor).await?;
        sleep(election).await;

        // The successor may be gone, so any voter may now stand, this node too.
        self.has_resigned.store(true, SeqCst);
        raft.runtime_config().elect(true);
        std::future::pending().await
    }
}

/// This function returns the index up to which a follower is known to have the log.
fn matched(metrics: &Metrics, follower: NodeId) -> Option<u64> {
    Some(metrics.replication.as_ref()?.get(&follower)?.as_ref()?.index)
}

/// The next step follows from this one view of the nodes.
struct MembershipView<'a> {
    leader_state: &'a LeaderState,
    state: &'a ClusterState,
    metrics: &'a Metrics,
    absent_since: &'a BTreeMap<NodeId, Duration>,
}

impl MembershipView<'_> {
    fn next_step(&self) -> Option<Step> {
        let me = self.leader_state.node;
        let nodes = self.state.nodes();
        let own = nodes.get(&me)?;
        let membership = self.metrics.membership_config.membership();
        let is_member = |id: &NodeId| membership.get_node(id).is_some();
        let voters: BTreeSet<_> = membership.voter_ids().collect();

        // A leader died half-way through a change.
        if let [_, goal] = membership.get_joint_config().as_slice() {
            return Some(Step::SetVoters(goal.clone()));
        }
        let learners = self.learners(&voters, is_member);
        let newcomers: BTreeSet<_> = learners.iter().copied().filter(|id| !is_member(id)).collect();
        if !newcomers.is_empty() {
            return Some(Step::AddLearners(newcomers));
        }

        let candidates: Vec<_> = nodes
            .iter()
            .filter_map(|(id, it)| self.candidate(*id, it, voters.contains(id)))
            .collect();
        let chosen = voters::choose(&candidates);
        // A change to voters that cannot form a quorum could be neither finished nor undone.
        let responsive = chosen.iter().filter(|id| self.leader_state.is_responsive(**id)).count();
        if chosen != voters && responsive * 2 > chosen.len() {
            return Some(Step::SetVoters(chosen));
        }

        if own.is_leaving() || !voters.contains(&me) {
            let is_staying = |id: &NodeId| nodes.get(id).is_some_and(|node| !node.is_leaving() && !node.removing);
            let successors = voters
                .iter()
                .copied()
                .filter(|id| *id != me && is_staying(id) && self.is_fit_to_vote(*id));
            if let Some(successor) = successors.max_by_key(|id| matched(self.metrics, *id)) {
                return Some(Step::TransferLeadership(successor));
            }
        }

        let spare = nodes
            .iter()
            .filter(|(id, _)| **id != me && !voters.contains(id) && !learners.contains(id));
        for (id, node) in spare {
            if is_member(id) {
                return Some(Step::RemoveLearner(*id));
            }
            if self.is_unwanted(*id, node) {
                return Some(Step::Forget(*id));
            }
        }
        None
    }

    fn learners(&self, voters: &BTreeSet<NodeId>, is_member: impl Fn(&NodeId) -> bool) -> BTreeSet<NodeId> {
        let wanted = self
            .state
            .nodes()
            .iter()
            .filter(|(id, node)| !self.is_unwanted(**id, node));
        let candidates = wanted.map(|(&id, node)| replicas::Candidate {
            id,
            zone: &node.zone,
            availability: self.availability(id, node),
            is_voter: voters.contains(&id),
            is_member: is_member(&id),
        });
        replicas::learners(
            &candidates.collect::<Vec<_>>(),
            self.leader_state.context.timing.replicas,
        )
    }

    fn candidate<'a>(&self, id: NodeId, node: &'a Node, is_voter: bool) -> Option<Candidate<'a>> {
        let is_leader = id == self.leader_state.node;
        if node.removing || !(is_voter || (self.is_fit_to_vote(id) && !node.is_leaving())) {
            return None;
        }
        Some(Candidate {
            id,
            zone: &node.zone,
            availability: self.availability(id, node),
            is_voter,
            is_leader,
        })
    }

    fn availability(&self, id: NodeId, node: &Node) -> Availability {
        if self.absence(id) > self.leader_state.context.timing.voter_grace || self.is_replaced(node) {
            Availability::Gone
        } else if node.drained {
            Availability::Drained
        } else if node.session.is_none() || node.is_leaving() {
            Availability::Away
        } else {
            Availability::Up
        }
    }

    fn is_fit_to_vote(&self, id: NodeId) -> bool {
        let is_caught_up = matched(self.metrics, id).map(|index| index + PROMOTION_LAG) >= self.metrics.last_log_index;
        self.leader_state.is_responsive(id) && (is_caught_up || id == self.leader_state.node)
    }

    fn absence(&self, id: NodeId) -> Duration {
        self.absent_since
            .get(&id)
            .map_or(Duration::ZERO, |since| self.leader_state.now().saturating_sub(*since))
    }

    /// Another node is up at its address, as after its data folder was wiped.
    fn is_replaced(&self, node: &Node) -> bool {
        node.session.is_none()
            && self
                .state
                .nodes()
                .values()
                .any(|it| it.session.is_some() && it.address == node.address)
    }

    /// A drained node is not forgotten for its absence, since it would come back undrained.
    fn is_unwanted(&self, id: NodeId, node: &Node) -> bool {
        let is_long_gone = self.absence(id) > self.leader_state.context.timing.forget_after;
        node.removing || self.is_replaced(node) || (is_long_gone && !node.drained)
    }
}
