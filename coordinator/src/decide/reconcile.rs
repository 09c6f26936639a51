//! This module turns a placement into the commands that are due. Tasks without an owner are placed at once, and planned
//! moves are paced.
//!
//! Load comes before even counts: the counts are evened out around the moves that [`load`](super::load) wants, and only
//! by moves that it admits.

use std::{
    cell::LazyCell,
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use super::{
    affinity::{self, Numbering, OwnedKeys},
    load::{LoadBalancer, Preference, Sample},
    placement::{self, Problem},
};
use crate::{
    NodeId, TaskKey, Timing,
    state::{ClusterState, Command, MoveReason, Node, Task},
    version::LOAD_FORMAT,
};

/// This limit keeps log entries small enough to replicate within a heartbeat or two.
const ASSIGNMENTS_PER_ENTRY: usize = 4096;

#[derive(Default)]
pub struct Reconciler {
    /// This field holds the revision last solved, and when to solve it again if anything was left to do.
    solved: Option<(u64, Option<Duration>)>,
    next_balance: Duration,
    next_drain: Duration,
    load: LoadBalancer,
    /// These moves have been decided for the sake of load, and have not started yet.
    wanted: BTreeMap<TaskKey, WantedMove>,
    /// The load has kept the counts from being evened out.
    is_uneven: bool,
}

struct WantedMove {
    epoch: u64,
    to: NodeId,
}

impl Reconciler {
    pub fn observe(&mut self, state: &ClusterState, sample: Sample, now: Duration) {
        if state.format() < LOAD_FORMAT || !self.wanted.is_empty() {
            return;
        }
        self.load.observe(sample, now);
        // Nearly every sample moves nothing, and then the tasks need not be gone through.
        let owned_keys = LazyCell::new(|| OwnedKeys::new(state));
        let preference = |key: &TaskKey, node| {
            let zone = state
                .tasks()
                .get(key)
                .and_then(|task| task.assignment.shard.zone.as_ref());
            Preference {
                is_in_zone: zone.is_some() && zone == state.nodes().get(&node).map(|node| &node.zone),
                has_affinity: owned_keys.has_key_of(node, key),
            }
        };
        for (key, to) in self.load.plan(now, preference) {
            let epoch = state.tasks().get(&key).map_or(0, |task| task.assignment.epoch);
            self.wanted.insert(key, WantedMove { epoch, to });
        }
        if self.is_uneven || !self.wanted.is_empty() {
            self.solved = None;
        }
    }

    /// This test is cheap, whereas deciding is not.
    pub fn has_work(&self, state: &ClusterState, now: Duration) -> bool {
        self.solved
            .is_none_or(|(revision, again)| revision != state.placement_revision() || again.is_some_and(|at| now >= at))
    }

    /// No planned move starts from or to a node in `held`, since its task would wait there. The commands must be
    /// applied, or have failed, before the next call.
    pub fn decide(
        &mut self,
        state: &ClusterState,
        held: &BTreeSet<NodeId>,
        timing: &Timing,
        now: Duration,
    ) -> Vec<Command> {
        self.wanted.retain(|key, wanted| {
            let is_waiting =
                |task: &Task| task.owner.is_some() && task.assignment.epoch == wanted.epoch && !task.assignment.stop;
            let can_arrive = state.nodes().get(&wanted.to).is_some_and(Node::takes_tasks) && !held.contains(&wanted.to);
            can_arrive && state.tasks().get(key).is_some_and(is_waiting)
        });
        let misplaced = self.misplaced(state);
        // A move that the load does not admit is tried again with the next sample.
        let mut is_waiting = false;
        self.is_uneven = false;

        let mut under_way = BTreeMap::<MoveQuota, usize>::new();
        for departure in state
            .tasks()
            .values()
            .filter_map(|task| task.departure)
            .filter(|it| it.to.is_some())
        {
            *under_way
                .entry(MoveQuota::of(departure.from, departure.reason))
                .or_default() += 1;
        }
        // A held node may be about to go, and take the reason for balancing with it.
        let may_balance = now >= self.next_balance && held.is_empty();
        let may_drain = now >= self.next_drain;

        let (mut unassigned, mut moves) = (Vec::new(), Vec::new());
        for (key, task, to) in misplaced {
            let Some(from) = task.owner else {
                unassigned.push((key.clone(), to));
                is_waiting = true;
                continue;
            };
            let reason = match state.nodes().get(&from) {
                Some(node) if node.is_leaving() => MoveReason::Shutdown,
                Some(node) if !node.takes_tasks() => MoveReason::Drain,
                _ if self.wanted.contains_key(key) => MoveReason::Load,
                _ => MoveReason::Balance,
            };
            let quota = MoveQuota::of(from, reason);
            let (is_due, next, interval) = match quota {
                MoveQuota::Balance => (may_balance, &mut self.next_balance, timing.balance_interval),
                MoveQuota::Drain(_) => (may_drain, &mut self.next_drain, timing.drain_interval),
            };
            let moving = under_way.entry(quota).or_default();
            let may_start = is_due && *moving < timing.move_batch && !held.contains(&from) && !held.contains(&to);
            if may_start && reason == MoveReason::Balance && !self.load.admit(key, from, to, now) {
                self.is_uneven = true;
                continue;
            }
            is_waiting = true;
            if may_start {
                *moving += 1;
                *next = now + interval;
                moves.push((key.clone(), task.assignment.epoch, to, reason));
            }
        }
        let solve_again_at = is_waiting.then(|| now + timing.drain_interval);
        self.solved = Some((state.placement_revision(), solve_again_at));

        let mut commands: Vec<_> = unassigned
            .chunks(ASSIGNMENTS_PER_ENTRY)
            .map(|tasks| Command::Assign { tasks: tasks.to_vec() })
            .collect();
        if !moves.is_empty() {
            self.load.restart_window();
            commands.push(Command::StartMoves { moves });
        }
        commands
    }

    /// This method returns the tasks that are not where they belong and are not stopping already, each with where it
    /// belongs.
    fn misplaced<'a>(&self, state: &'a ClusterState) -> Vec<(&'a TaskKey, &'a Task, NodeId)> {
        let mut problem = Problem::default();
        let (mut nodes, mut zones) = (Vec::new(), BTreeMap::new());
        for (id, node) in state.nodes().iter().filter(|(_, node)| node.takes_tasks()) {
            let unused = zones.len();
            problem
                .node_zones
                .push(*zones.entry(node.zone.as_str()).or_insert(unused));
            nodes.push(*id);
        }

        let (mut tasks, mut affinities) = (Vec::new(), Numbering::default());
        for (index, (name, pipeline)) in state.pipelines().iter().enumerate() {
            for (key, task) in state
                .tasks_of(name)
                .filter(|(key, task)| !pipeline.paused && !task.retired && !state.is_held_back(key))
            {
                // A task on its way counts as having arrived.
                let wanted = self.wanted.get(key).map(|wanted| wanted.to);
                let node = wanted
                    .or(task.departure.and_then(|departure| departure.to))
                    .or(task.owner);
                problem.tasks.push(placement::Task {
                    pipeline: index,
                    preferred_zone: task
                        .assignment
                        .shard
                        .zone
                        .as_deref()
                        .and_then(|zone| zones.get(zone).copied()),
                    affinity: affinity::key_of(pipeline, task).map(|key| affinities.of(key)),
                    node: node.and_then(|node| nodes.binary_search(&node).ok()),
                    is_better_left: node.is_some_and(|node| self.load.is_better_left(key, node)),
                });
                tasks.push((key, task));
            }
        }

        let solution = placement::solve(&problem).unwrap_or_default();
        let placed = tasks
            .into_iter()
            .zip(solution)
            .map(|((key, task), node)| (key, task, self.wanted.get(key).map_or(nodes[node], |wanted| wanted.to)));
        placed
            .filter(|(_, task, node)| task.owner != Some(*node) && !task.assignment.stop)
            .collect()
    }
}

/// The moves of one quota count together against the batch size.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum MoveQuota {
    Balance,
    Drain(NodeId),
}

impl MoveQuota {
    fn of(from: NodeId, reason: MoveReason) -> Self {
        if matches!(reason, MoveReason::Balance | MoveReason::Load) {
            Self::Balance
        } else {
            Self::Drain(from)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::state::tests::{cluster, open, release_stopping, session};

    fn step(reconciler: &mut Reconciler, state: &mut ClusterState, held: &[NodeId], millis: u64) -> usize {
        let held = held.iter().copied().collect();
        for command in reconciler.decide(state, &held, &Timing::default(), Duration::from_millis(millis)) {
            state.apply(command, 0).unwrap();
        }
        state.tasks().values().filter(|task| task.assignment.stop).count()
    }

    #[test]
    fn a_joining_node_takes_its_share_at_a_pace() {
        let (mut state, mut reconciler) = (cluster(1, 100), Reconciler::default());
        step(&mut reconciler, &mut state, &[], 0);
        open(&mut state, 2, session(2));
        assert_eq!(step(&mut reconciler, &mut state, &[], 0), 32);
        assert_eq!(
            step(&mut reconciler, &mut state, &[], 5000),
            32,
            "none start while a batch is under way"
        );
        release_stopping(&mut state);
        assert_eq!(step(&mut reconciler, &mut state, &[], 999), 0);
        assert_eq!(step(&mut reconciler, &mut state, &[], 1000), 18);
        release_stopping(&mut state);
        assert_eq!(step(&mut reconciler, &mut state, &[], 9000), 0);
        assert_eq!(
            (state.task_count_on(2), state.move_total(MoveReason::Balance)),
            (50, 50)
        );
    }

    #[test]
    fn the_tasks_of_a_lost_node_are_placed_at_once_and_no_others_move() {
        let (mut state, mut reconciler) = (cluster(3, 301), Reconciler::default());
        step(&mut reconciler, &mut state, &[], 0);
        let lost = state.task_count_on(2) as u64;
        state
            .apply(
                Command::EndSession {
                    node: 2,
                    session: session(2),
                    lost: true,
                },
                0,
            )
            .unwrap();
        assert_eq!(step(&mut reconciler, &mut state, &[], 0), 0);
        assert_eq!(state.task_count_on(1) + state.task_count_on(3), 301);
        assert_eq!(state.move_total(MoveReason::NodeLost), lost);
    }

    #[test]
    fn no_task_is_stopped_for_a_move_to_a_silent_node() {
        let (mut state, mut reconciler) = (cluster(2, 10), Reconciler::default());
        step(&mut reconciler, &mut state, &[], 0);
        state.apply(Command::SetDrained { node: 1, drained: true }, 0).unwrap();
        assert_eq!(step(&mut reconciler, &mut state, &[2], 0), 0);
        assert_eq!(step(&mut reconciler, &mut state, &[], 0), 5);
    }
}
