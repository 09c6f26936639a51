//! This module applies commands on nodes and their sessions.

use std::time::Duration;

use super::{ClusterState, CommandError, Departure, MoveReason, Node, Outcome, Session};
use crate::{NodeId, SessionId, TaskKey, node_name};

const MAX_REMOVED_NODES: usize = 4096;

/// The gap is more epochs than a cluster can have used since the copy of its state that is being recovered.
pub(crate) const RECOVERY_EPOCH_GAP: u64 = 1_000_000_000;

impl ClusterState {
    pub(super) fn open_session(
        &mut self,
        id: NodeId,
        session: SessionId,
        address: String,
        zone: String,
        lease: Duration,
    ) -> Outcome {
        if self.was_removed(id) {
            return Err(CommandError::Conflict(format!(
                "node {} was removed from the cluster",
                node_name(id)
            )));
        }
        let node = self.nodes.entry(id).or_default();
        node.address = address;
        node.zone = zone;
        node.lost = false;
        if let Some(previous) = node.session.replace(Session {
            id: session,
            lease,
            leaving: false,
        }) {
            self.fences.end_session(&previous.id);
        }
        self.last_epoch += 1;
        for key in self.keys_on(id) {
            if self.tasks.get(&key).is_some_and(|task| task.assignment.stop) {
                self.unassign(&key);
            } else {
                self.set_owner(&key, id);
            }
        }
        self.notify_all_nodes();
        Ok(true)
    }

    pub(super) fn leave(&mut self, id: NodeId, session: &SessionId) -> bool {
        match self.nodes.get_mut(&id).and_then(|node| node.session.as_mut()) {
            Some(current) if current.id == *session => !std::mem::replace(&mut current.leaving, true),
            _ => false,
        }
    }

    pub(super) fn end_session(&mut self, id: NodeId, session: &SessionId, lost: bool) -> bool {
        if !self.is_live(id, session) {
            return false;
        }
        if let Some(node) = self.nodes.get_mut(&id) {
            node.session = None;
            node.lost = lost;
        }
        self.fences.end_session(session);
        self.last_epoch += 1;
        let reason = if lost {
            MoveReason::NodeLost
        } else {
            MoveReason::Shutdown
        };
        for key in self.keys_on(id) {
            self.edit_task(&key, |task| {
                task.departure.get_or_insert(Departure {
                    from: id,
                    to: None,
                    reason,
                });
            });
            self.unassign(&key);
        }
        self.notify_all_nodes();
        true
    }

    pub(super) fn set_drained(&mut self, id: NodeId, drained: bool) -> Outcome {
        if drained && self.task_count_on(id) > 0 && !self.any_other_node(id, Node::takes_tasks) {
            return Err(CommandError::Conflict(format!(
                "no other node can take the tasks of node {}; add or undrain one first",
                node_name(id)
            )));
        }
        Ok(std::mem::replace(&mut self.node_mut(id)?.drained, drained) != drained)
    }

    pub(super) fn start_removal(&mut self, id: NodeId) -> Outcome {
        let name = node_name(id);
        let has_tasks = self.task_count_on(id) > 0;
        let is_last = !self.any_other_node(id, |node| node.session.is_some() && !node.removing);
        let node = self.node_mut(id)?;
        if is_last {
            return Err(CommandError::Conflict(format!(
                "node {name} is the last one that is up; add another first"
            )));
        }
        if node.session.is_some() && (has_tasks || !node.drained) {
            return Err(CommandError::Conflict(format!(
                "node {name} is still in use; run `tailrace drain {name}` first"
            )));
        }
        Ok(!std::mem::replace(&mut node.removing, true))
    }

    pub(super) fn forget(&mut self, id: NodeId) -> bool {
        let Some(node) = self.nodes.get(&id).cloned() else {
            return false;
        };
        if !node.removing && node.session.is_some() {
            return false;
        }
        if let Some(session) = node.session {
            self.end_session(id, &session.id, false);
        }
        if node.removing {
            self.removed.push_back(id);
            if self.removed.len() > MAX_REMOVED_NODES {
                self.removed.pop_front();
            }
        }
        self.nodes.remove(&id);
        self.index.owned.remove(&id);
        self.index.node_changed.remove(&id);
        true
    }

    /// This method makes this the first state of a new cluster: no nodes, and every session unfenced.
    pub(crate) fn reset_for_recovery(&mut self) {
        for (id, node) in self.nodes.clone() {
            if let Some(session) = node.session {
                // Ending a session hands moving tasks to their destinations, whose own sessions end in turn.
                self.end_session(id, &session.id, true);
            }
        }
        self.nodes.clear();
        self.drop_tombstones();
        self.mark_restored();
        self.last_epoch += RECOVERY_EPOCH_GAP;
    }

    pub(crate) fn any_other_node(&self, id: NodeId, test: impl Fn(&Node) -> bool) -> bool {
        self.nodes.iter().any(|(other, node)| *other != id && test(node))
    }

    fn node_mut(&mut self, id: NodeId) -> Result<&mut Node, CommandError> {
        self.nodes
            .get_mut(&id)
            .ok_or_else(|| CommandError::no_node(&node_name(id)))
    }

    fn keys_on(&self, id: NodeId) -> Vec<TaskKey> {
        self.tasks_on(id).map(|(key, _)| key.clone()).collect()
    }
}
