//! This module holds both halves of the lease protocol.
//!
//! A node has always stopped before its tasks are given away. Suppose that it sends a renewal at time S and gets a
//! grant.
//!
//! - The node stops at S + 0.95 lease by its own clock, however late the grant came.
//! - The leader that granted it recorded a time after S, and waits a whole lease from then. From the moment that it
//!   decides to end the session it grants nothing more, even if the decision is slow to commit.
//! - That leader heard from a quorum after S, so any later leader was elected after S; and a new leader counts each
//!   lease from when it first sees it.
//!
//! Only the rates of the clocks matter, and they may differ by the 5%. Waiting longer is always safe.

use std::{collections::BTreeMap, time::Duration};

use crate::{NodeId, SessionId, state::ClusterState};

/// This function returns when a node must have stopped, given when it sent its last renewal that was granted.
pub fn holder_deadline(sent: Duration, lease: Duration) -> Duration {
    sent + lease - lease / 20
}

/// A leader keeps this record of the leases for one term.
#[derive(Default)]
pub struct Leases {
    nodes: BTreeMap<NodeId, Lease>,
    last_quorum: Duration,
}

struct Lease {
    session: SessionId,
    length: Duration,
    counted_from: Duration,
    renewed: Option<Duration>,
    ending: bool,
}

impl Leases {
    /// The leader calls this whenever a quorum has confirmed it. After a time without one, no node could have renewed,
    /// so each gets a whole lease to do so; otherwise the return of the quorum would move every task.
    pub fn quorum_confirmed(&mut self, now: Duration) {
        let gap = now.saturating_sub(self.last_quorum);
        self.last_quorum = self.last_quorum.max(now);
        for lease in self.nodes.values_mut().filter(|lease| gap > lease.length / 2) {
            lease.counted_from = lease.counted_from.max(now);
        }
    }

    /// This method returns whether to grant a renewal. A quorum must have confirmed this leader since the renewal
    /// arrived.
    pub fn renew(&mut self, state: &ClusterState, node: NodeId, session: &SessionId, now: Duration) -> bool {
        match self.track(state, node, now) {
            Some(lease) if lease.session == *session && !lease.ending => {
                lease.counted_from = lease.counted_from.max(now);
                lease.renewed = Some(now);
                true
            }
            _ => false,
        }
    }

    /// This method returns the sessions to end, which are refused renewal from here on. A leader knows that it is
    /// alive, so its own is never among them.
    pub fn expire(&mut self, state: &ClusterState, leader: NodeId, now: Duration) -> Vec<(NodeId, SessionId)> {
        let overdue = self.overdue(state, leader, now);
        for (node, _) in &overdue {
            self.nodes.entry(*node).and_modify(|lease| lease.ending = true);
        }
        overdue
    }

    /// This method returns what `expire` would return. It also starts counting for sessions that this leader has not
    /// seen before.
    pub fn overdue(&mut self, state: &ClusterState, leader: NodeId, now: Duration) -> Vec<(NodeId, SessionId)> {
        self.nodes.retain(|node, _| state.session_of(*node).is_some());
        let mut overdue = Vec::new();
        for &node in state.nodes().keys().filter(|node| **node != leader) {
            if let Some(lease) = self.track(state, node, now)
                && (lease.ending || now >= lease.counted_from + lease.length)
            {
                overdue.push((node, lease.session.clone()));
            }
        }
        overdue
    }

    /// This method returns whether the node has renewed with this leader lately. No safety guarantee rests on it.
    pub fn is_responsive(&self, node: NodeId, now: Duration) -> bool {
        self.nodes
            .get(&node)
            .is_some_and(|lease| lease.renewed.is_some_and(|at| now < at + lease.length * 2 / 5))
    }

    fn track(&mut self, state: &ClusterState, node: NodeId, now: Duration) -> Option<&mut Lease> {
        let session = state.session_of(node)?;
        if self.nodes.get(&node).is_none_or(|lease| lease.session != session.id) {
            let (session, length) = (session.id.clone(), session.lease);
            self.nodes.insert(
                node,
                Lease {
                    session,
                    length,
                    counted_from: now,
                    renewed: None,
                    ending: false,
                },
            );
        }
        self.nodes.get_mut(&node)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::state::tests::{LEASE, cluster, session};

    const SECOND: Duration = Duration::from_secs(1);

    #[test]
    fn a_node_stops_before_the_leader_ends_its_session() {
        let (state, mut leases) = (cluster(2, 0), Leases::default());
        assert!(leases.renew(&state, 2, &session(2), SECOND));
        assert_eq!(leases.expire(&state, 1, holder_deadline(SECOND, LEASE)), []);
        assert_eq!(leases.expire(&state, 1, SECOND + LEASE), [(2, session(2))]);
    }

    #[test]
    fn renewal_is_refused_once_the_end_is_decided() {
        let (state, mut leases) = (cluster(2, 0), Leases::default());
        leases.renew(&state, 2, &session(2), SECOND);
        leases.expire(&state, 1, SECOND + LEASE);
        leases.quorum_confirmed(SECOND + LEASE);
        assert!(!leases.renew(&state, 2, &session(2), SECOND + LEASE));
        assert_eq!(
            leases.expire(&state, 1, SECOND + LEASE).len(),
            1,
            "it is proposed until it commits"
        );
    }

    #[test]
    fn a_new_leader_first_grants_a_whole_lease() {
        let (state, mut leases) = (cluster(2, 0), Leases::default());
        assert_eq!(leases.expire(&state, 1, SECOND * 100), []);
        assert_eq!(leases.expire(&state, 1, SECOND * 99 + LEASE), []);
        assert_eq!(leases.expire(&state, 1, SECOND * 100 + LEASE).len(), 1);
    }

    #[test]
    fn time_without_a_quorum_is_not_held_against_nodes() {
        let (state, mut leases) = (cluster(2, 0), Leases::default());
        leases.renew(&state, 2, &session(2), SECOND);
        leases.quorum_confirmed(SECOND * 60);
        assert_eq!(leases.expire(&state, 1, SECOND * 60), []);
    }

    #[test]
    fn only_the_current_session_is_renewed() {
        assert!(!Leases::default().renew(&cluster(2, 0), 2, &session(1), SECOND));
    }
}
