//! This module applies commands that change a task's owner, or what its owner is told.

use std::sync::Arc;

use super::{ClusterState, Departure, Move, MoveReason, Node, Pipeline, Release, Task};
use crate::{Assignment, NodeId, TaskKey};

const MAX_RECENT_MOVES: usize = 100;

impl ClusterState {
    pub(super) fn assign_all(&mut self, tasks: Vec<(TaskKey, NodeId)>) -> bool {
        self.last_epoch += 1;
        let mut changed = false;
        for (key, node) in tasks {
            changed |= self.assign(&key, node);
        }
        changed
    }

    pub(super) fn start_moves(&mut self, moves: Vec<(TaskKey, u64, NodeId, MoveReason)>) -> bool {
        let mut changed = false;
        for (key, epoch, to, reason) in moves {
            if let Some(from) = self.owner_at(&key, epoch)
                && self.nodes.get(&to).is_some_and(Node::takes_tasks)
            {
                self.edit_task(&key, |task| {
                    task.departure = Some(Departure {
                        from,
                        to: Some(to),
                        reason,
                    })
                });
                self.ask_to_stop(&key);
                changed = true;
            }
        }
        changed
    }

    pub(super) fn release_all(&mut self, releases: Vec<Release>) -> bool {
        self.last_epoch += 1;
        let mut changed = false;
        for Release {
            task: key,
            epoch,
            position,
            notices,
        } in releases
        {
            if self.owner_at(&key, epoch).is_some() {
                self.edit_task(&key, |task| {
                    task.rests_at_last_position = position.is_some();
                    task.last_position = position.or(task.last_position.take());
                    if let Some(notices) = notices {
                        task.set_notices(notices);
                    }
                });
                self.unassign(&key);
                changed = true;
            }
        }
        changed
    }

    /// This method returns whether the sink's checkpoint is the task's `last_position`. A plan may be stored before its
    /// task hears of that.
    pub fn is_at_last_position(&self, key: &TaskKey, task: &Task) -> bool {
        let stored = self
            .pipelines
            .get(&key.pipeline)
            .filter(|it| !it.spec.fences)
            .map(|it| &it.checkpoints);
        let stored = stored.and_then(|checkpoints| checkpoints.get(&key.shard));
        task.rests_at_last_position
            && stored
                .zip(task.last_position.as_ref())
                .is_none_or(|(stored, position)| stored.contains(position))
    }

    pub(super) fn edit_assignments(&mut self, keys: &[TaskKey], edit: impl Fn(&mut Assignment)) -> bool {
        let mut changed = false;
        for key in keys {
            changed |= self.edit_task(key, |task| {
                let reset = task.assignment.reset.clone();
                edit(Arc::make_mut(&mut task.assignment));
                task.rests_at_last_position &= task.assignment.reset == reset;
            });
        }
        changed
    }

    pub(super) fn ask_to_stop(&mut self, key: &TaskKey) {
        self.edit_task(key, |task| {
            if task.owner.is_some() {
                Arc::make_mut(&mut task.assignment).stop = true;
            }
        });
    }

    /// This method takes the task from an owner that no longer runs it, and completes its planned move if it still can.
    pub(super) fn unassign(&mut self, key: &TaskKey) {
        let (mut retired, mut destination) = (false, None);
        self.edit_task(key, |task| {
            task.owner = None;
            Arc::make_mut(&mut task.assignment).stop = false;
            retired = task.retired;
            destination = task.departure.as_mut().and_then(|departure| departure.to.take());
        });
        if retired {
            self.remove_task(key);
            self.finish_deleting(&key.pipeline);
        } else if let Some(node) = destination {
            self.assign(key, node);
        }
    }

    /// This method returns whether the task may get no owner while something of its past is being removed.
    pub(crate) fn is_held_back(&self, key: &TaskKey) -> bool {
        self.has_claimed_tombstone(key) || self.is_held_by_purge(key)
    }

    fn assign(&mut self, key: &TaskKey, node: NodeId) -> bool {
        let is_free = self
            .tasks
            .get(key)
            .is_some_and(|task| task.owner.is_none() && self.should_run(key, task));
        let allowed = is_free && !self.is_held_back(key) && self.nodes.get(&node).is_some_and(Node::takes_tasks);
        if allowed {
            self.set_owner(key, node);
        }
        allowed
    }

    /// The command must have raised `last_epoch`.
    pub(super) fn set_owner(&mut self, key: &TaskKey, node: NodeId) {
        let epoch = self.last_epoch;
        let version_to_retire = self.pipelines.get(&key.pipeline).and_then(Pipeline::version_to_retire);
        let mut departure = None;
        self.edit_task(key, |task| {
            task.owner = Some(node);
            task.version_to_retire = version_to_retire;
            task.rests_at_last_position = false;
            Arc::make_mut(&mut task.assignment).epoch = epoch;
            departure = task.departure.take().filter(|departure| departure.from != node);
            task.last_move = departure.map(|departure| departure.reason).or(task.last_move);
        });
        self.record_writer(&key.pipeline, node);

        if let Some(Departure { from, reason, .. }) = departure {
            *self.move_totals.entry(reason).or_default() += 1;
            let unix_seconds = self.unix_seconds;
            self.recent_moves.push_back(Move {
                task: key.clone(),
                from,
                to: node,
                reason,
                unix_seconds,
            });
            if self.recent_moves.len() > MAX_RECENT_MOVES {
                self.recent_moves.pop_front();
            }
        }
    }

    pub(super) fn record_writer(&mut self, pipeline: &str, node: NodeId) {
        if self
            .pipelines
            .get(pipeline)
            .is_some_and(|pipeline| pipeline.spec.fences)
            && let Some(session) = self.nodes.get(&node).and_then(|node| node.session.as_ref())
        {
            self.fences.add_writer(pipeline, &session.id);
        }
    }

    /// Every change to a task goes through here, which keeps the index true. The result is false if there is no such
    /// task.
    pub(super) fn edit_task(&mut self, key: &TaskKey, edit: impl FnOnce(&mut Task)) -> bool {
        let Some(task) = self.tasks.get_mut(key) else {
            return false;
        };
        let before = task.owner;
        edit(task);
        let index = &mut self.index;
        if let Some(node) = before
            && before != task.owner
        {
            index.owned.entry(node).or_default().remove(key);
        }
        if let Some(node) = task.owner {
            index.owned.entry(node).or_default().insert(key.clone(), index.revision);
        }
        for node in [before, task.owner].into_iter().flatten() {
            index.node_changed.insert(node, index.revision);
        }
        true
    }
}
