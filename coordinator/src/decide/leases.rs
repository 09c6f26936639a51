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
//! - The former leader's own lease is counted from earlier, so that the election does not add to its failover. One of
//!   the voters that elected the new leader was also in the quorum that confirmed the grant, after S and before its
//!   vote. Each voter tells with its vote when it last counted towards any leader's quorum, so the latest of those
//!   times is after S.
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
    predecessor: Option<Predecessor>,
}

/// This node led before the present term.
pub struct Predecessor {
    pub node: NodeId,
    /// When the term began, no earlier leader had been confirmed by a quorum for at least this long.
    pub gone_for: Duration,
}

struct Lease {
    session: SessionId,
    length: Duration,
    ends_at: Duration,
    renewed: Option<Duration>,
    ending: bool,
}

impl Leases {
    pub fn after(predecessor: Option<Predecessor>) -> Self {
        Self {
            predecessor,
            ..Self::default()
        }
    }

    /// The leader calls this whenever a quorum has confirmed it, which its own renewals bring about ten times in a
    /// lease. In a longer gap it was starved or cut off, and no node could have renewed. So that time is not counted,
    /// and after a long gap each node gets a whole lease; otherwise the leader's return would move every task.
    pub fn quorum_confirmed(&mut self, now: Duration) {
        let gap = now.saturating_sub(self.last_quorum);
        self.last_quorum = self.last_quorum.max(now);
        for lease in self.nodes.values_mut() {
            let whole = now + lease.length;
            if gap > lease.length / 2 {
                lease.ends_at = lease.ends_at.max(whole);
            } else if gap > lease.length / 4 {
                lease.ends_at = lease.ends_at.max(whole.min(lease.ends_at + gap));
            }
        }
    }

    /// This method returns whether to grant a renewal. A quorum must have confirmed this leader since the renewal
    /// arrived.
    pub fn renew(&mut self, state: &ClusterState, node: NodeId, session: &SessionId, now: Duration) -> bool {
        match self.track(state, node, now) {
            Some(lease) if lease.session == *session && !lease.ending => {
                lease.ends_at = lease.ends_at.max(now + lease.length);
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
                && (lease.ending || now >= lease.ends_at)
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
            .is_some_and(|lease| lease.renewed.is_some_and(|at| now < at + lease.length / 2))
    }

    fn track(&mut self, state: &ClusterState, node: NodeId, now: Duration) -> Option<&mut Lease> {
        let session = state.session_of(node)?;
        if self.nodes.get(&node).is_none_or(|lease| lease.session != session.id) {
            let (session, length) = (session.id.clone(), session.lease);
            let ends_at = match self.predecessor.take_if(|it| it.node == node) {
                // A former leader that is alive has time to call. After an outage it is like any other node.
                Some(Predecessor { gone_for, .. }) if gone_for < length => (length - gone_for).max(now + length / 3),
                _ => now + length,
            };
            self.nodes.insert(
                node,
                Lease {
                    session,
                    length,
                    ends_at,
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

    fn after_an_election_of(gone_for: Duration) -> Leases {
        Leases::after(Some(Predecessor { node: 2, gone_for }))
    }

    #[test]
    fn only_the_former_leaders_lease_is_counted_from_before_the_election() {
        let (state, mut leases) = (cluster(3, 0), after_an_election_of(SECOND));
        assert_eq!(leases.expire(&state, 1, Duration::ZERO), []);
        assert_eq!(leases.expire(&state, 1, LEASE - SECOND - SECOND / 100), []);
        assert_eq!(leases.expire(&state, 1, LEASE - SECOND), [(2, session(2))]);
    }

    #[test]
    fn a_former_leader_has_time_to_call_however_long_the_election_took() {
        for (gone_for, time_to_call) in [(LEASE * 9 / 10, LEASE / 3), (LEASE * 10, LEASE)] {
            let (state, mut leases) = (cluster(2, 0), after_an_election_of(gone_for));
            assert_eq!(leases.expire(&state, 1, Duration::ZERO), []);
            assert_eq!(leases.expire(&state, 1, time_to_call - SECOND / 100), []);
            assert_eq!(leases.expire(&state, 1, time_to_call).len(), 1);
        }
    }

    #[test]
    fn the_time_in_which_the_leader_was_starved_is_not_held_against_nodes() {
        let (state, mut leases) = (cluster(2, 0), Leases::default());
        leases.renew(&state, 2, &session(2), Duration::ZERO);
        for stall in 1..=6 {
            leases.quorum_confirmed(LEASE * stall / 3);
            assert_eq!(leases.expire(&state, 1, LEASE * stall / 3), []);
        }
        for tenth in 21..=30 {
            leases.quorum_confirmed(LEASE * tenth / 10);
        }
        assert_eq!(leases.expire(&state, 1, LEASE * 3).len(), 1);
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
