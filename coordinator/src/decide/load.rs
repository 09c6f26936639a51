//! This module decides which tasks move because of their load, and which moves for even counts the load allows.
//!
//! A node's utilization is the cores that its tasks use, over the cores that it has. A hot task leaves a node that is
//! well above another, at any utilization. Small tasks leave only a node that is busy, so under light load the counts
//! stay even.
//!
//! Three things keep tasks still. A move must help even if its source stays at the lowest load of the last window, and
//! its destination at the highest. A task that has moved stays put for a time that grows with each move. And a node
//! that has been relieved counts as loaded for such a time after its load has gone, so that it is not filled again.
//!
//! Affinity never causes a move or prevents one. It only chooses among destinations that are about equally loaded.

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use crate::{NodeId, TaskKey};

const WINDOW: Duration = Duration::from_secs(40);
/// A task is hot if it uses this share of a node.
const HOT: f64 = 0.01;
/// Small tasks leave a node above `BUSY` until it is at `RELIEVED`, and even counts fill none beyond `LIGHT`.
const BUSY: f64 = 0.5;
const RELIEVED: f64 = 0.4;
const LIGHT: f64 = 0.3;
/// Another node must be lower by this share of a node's utilization, and the moves must gain the second share.
const LEAST_GAP: f64 = 0.3;
const LEAST_GAIN: f64 = 0.15;
/// Nodes whose utilizations differ by less than this are equally good destinations.
const ABOUT_EQUAL: f64 = 0.05;
const FIRST_HOLD: Duration = Duration::from_secs(600);
const LONGEST_HOLD: Duration = Duration::from_secs(24 * 3600);

/// All three figures are in cores.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeLoad {
    pub size: f64,
    pub used: f64,
    /// Only the node's hottest tasks are listed.
    pub tasks: BTreeMap<TaskKey, f64>,
}

/// A sample has the nodes that take tasks, and whose load is known.
pub type Sample = BTreeMap<NodeId, NodeLoad>;

/// A preference says what speaks for a node as a task's destination, apart from its load.
#[derive(Clone, Copy)]
pub struct Preference {
    pub is_in_zone: bool,
    /// The node has a task with the same affinity key.
    pub has_affinity: bool,
}

#[derive(Clone, Copy)]
struct Hold {
    until: Duration,
    length: Duration,
}

impl Hold {
    fn after(earlier: Option<Self>, now: Duration) -> Self {
        let length = match earlier {
            None => FIRST_HOLD,
            Some(earlier) if now < earlier.until => earlier.length,
            Some(earlier) => (earlier.length * 4).min(LONGEST_HOLD),
        };
        Self {
            until: now + length,
            length,
        }
    }

    /// A hold is remembered well beyond its end, so that the next can be longer.
    fn is_remembered(self, now: Duration) -> bool {
        now < self.until + LONGEST_HOLD
    }
}

/// A node's utilization has had these bounds during the window.
#[derive(Clone, Copy)]
struct Level {
    size: f64,
    low: f64,
    high: f64,
}

type Levels = BTreeMap<NodeId, Level>;

#[derive(Default)]
pub struct LoadBalancer {
    window: VecDeque<(Duration, Sample)>,
    /// This is the latest sample, with the moves that have been decided since.
    expected: Sample,
    moved_tasks: BTreeMap<TaskKey, Hold>,
    /// Each node comes with the utilization that it was left with.
    relieved_nodes: BTreeMap<NodeId, (Hold, f64)>,
}

impl NodeLoad {
    fn utilization(&self) -> f64 {
        self.used / self.size
    }
}

impl LoadBalancer {
    pub fn observe(&mut self, mut sample: Sample, now: Duration) {
        sample.retain(|_, load| load.size.is_normal() && load.size > 0.0 && load.used.is_finite());
        // A node that has joined or returned must get its share, whatever has moved before.
        if sample.keys().any(|node| !self.expected.contains_key(node)) {
            self.moved_tasks.clear();
            self.relieved_nodes.clear();
        }
        self.moved_tasks.retain(|_, hold| hold.is_remembered(now));
        self.relieved_nodes.retain(|node, (hold, level)| {
            if now < hold.until && sample.get(node).is_some_and(|it| it.utilization() > *level * 0.75) {
                hold.until = now + hold.length;
            }
            hold.is_remembered(now)
        });
        self.expected = sample.clone();
        self.window.push_back((now, sample));
        while self.window.get(1).is_some_and(|(at, _)| *at + WINDOW <= now) {
            self.window.pop_front();
        }
    }

    /// Samples say nothing of the present once tasks have moved.
    pub fn restart_window(&mut self) {
        self.window.clear();
    }

    fn hold(&mut self, task: &TaskKey, now: Duration) {
        let hold = Hold::after(self.moved_tasks.get(task).copied(), now);
        self.moved_tasks.insert(task.clone(), hold);
    }

    fn is_held(&self, task: &TaskKey, now: Duration) -> bool {
        self.moved_tasks.get(task).is_some_and(|hold| now < hold.until)
    }

    /// Even counts should be reached by moving other tasks than such a one.
    pub fn is_better_left(&self, task: &TaskKey, node: NodeId) -> bool {
        let is_hot = |load: &NodeLoad| load.tasks.get(task).is_some_and(|cores| cores / load.size >= HOT);
        self.moved_tasks.contains_key(task) || self.expected.get(&node).is_some_and(is_hot)
    }

    /// This method says whether a move for even counts leaves the load in balance, and if so counts it as made.
    pub fn admit(&mut self, task: &TaskKey, from: NodeId, to: NodeId, now: Duration) -> bool {
        let Some((source, destination)) = self.expected.get(&from).zip(self.expected.get(&to)) else {
            return true;
        };
        let share = source.tasks.get(task).map_or(0.0, |cores| cores / destination.size);
        let remembered = self.relieved_nodes.get(&to).filter(|(hold, _)| now < hold.until);
        let after = remembered
            .map_or(0.0, |(_, level)| *level)
            .max(destination.utilization())
            + share;
        let is_harmless = after <= source.utilization() || (share < HOT && after < LIGHT);
        let is_admitted = is_harmless && !self.is_held(task, now);
        if is_admitted {
            self.expect_move(task, from, to);
            // Otherwise one idle task would be the one to make room for every hot one.
            if !self.relieved_nodes.is_empty() {
                self.hold(task, now);
            }
        }
        is_admitted
    }

    fn expect_move(&mut self, task: &TaskKey, from: NodeId, to: NodeId) {
        let Some(source) = self.expected.get_mut(&from) else {
            return;
        };
        let cores = source.tasks.remove(task).unwrap_or_default();
        source.used -= cores;
        self.expected.entry(to).and_modify(|destination| {
            destination.used += cores;
            destination.tasks.insert(task.clone(), cores);
        });
    }

    /// This method returns tasks with their destinations, and counts the moves as made.
    pub fn plan(
        &mut self,
        now: Duration,
        preference: impl Fn(&TaskKey, NodeId) -> Preference,
    ) -> Vec<(TaskKey, NodeId)> {
        if self.window.front().is_none_or(|(at, _)| *at + WINDOW > now) {
            return Vec::new();
        }
        let mut levels = self.levels();
        let used: f64 = levels.values().map(|it| it.size * it.low).sum();
        let mean = used / levels.values().map(|it| it.size).sum::<f64>();
        let mut sources = Vec::from_iter(levels.keys().copied());
        sources.sort_by(|a, b| levels[b].low.total_cmp(&levels[a].low));
        let mut planned = Vec::new();
        for from in sources {
            let Some((moves, after)) = self.relieve(from, &levels, mean, now, &preference) else {
                continue;
            };
            levels = after;
            let earlier = self.relieved_nodes.get(&from).map(|(hold, _)| *hold);
            self.relieved_nodes
                .insert(from, (Hold::after(earlier, now), levels[&from].low));
            for (task, to) in moves {
                self.hold(&task, now);
                self.expect_move(&task, from, to);
                planned.push((task, to));
            }
        }
        if !planned.is_empty() {
            self.restart_window();
        }
        planned
    }

    /// This method covers the nodes that are in every sample.
    fn levels(&self) -> Levels {
        let level = |(node, load): (&NodeId, &NodeLoad)| {
            let mut level = Level {
                size: load.size,
                low: f64::INFINITY,
                high: 0.0,
            };
            for (_, sample) in &self.window {
                let utilization = sample.get(node)?.utilization();
                (level.low, level.high) = (level.low.min(utilization), level.high.max(utilization));
            }
            Some((*node, level))
        };
        self.expected.iter().filter_map(level).collect()
    }

    /// This method returns the tasks that have been on the node throughout, hottest first, with their mean load.
    fn candidates(&self, node: NodeId) -> Vec<(&TaskKey, f64)> {
        let mean = |task| {
            let loads = self.window.iter().map(|(_, sample)| sample[&node].tasks.get(task));
            Some((task, loads.sum::<Option<f64>>()? / self.window.len() as f64))
        };
        let mut candidates = Vec::from_iter(self.expected[&node].tasks.keys().filter_map(mean));
        candidates.sort_by(|a, b| b.1.total_cmp(&a.1));
        candidates
    }

    /// This method returns the moves from one node and the levels after them, if they are worth making.
    fn relieve(
        &self,
        from: NodeId,
        levels: &Levels,
        mean: f64,
        now: Duration,
        preference: impl Fn(&TaskKey, NodeId) -> Preference,
    ) -> Option<(Vec<(TaskKey, NodeId)>, Levels)> {
        let before = levels[&from];
        if levels.values().all(|other| other.high > before.low * (1.0 - LEAST_GAP)) {
            return None;
        }
        let (mut levels, mut moves) = (levels.clone(), Vec::new());
        let is_busy = before.low >= BUSY;
        for (task, cores) in self.candidates(from) {
            let (level, share) = (levels[&from].low, cores / before.size);
            let may_leave = share >= HOT || (is_busy && level > RELIEVED);
            if level <= mean || !may_leave || self.is_held(task, now) {
                continue;
            }
            // A move that only exchanges the two nodes' loads gains nothing.
            let after = levels.iter().map(|(node, it)| (*node, it.high + cores / it.size));
            let fitting = after.filter(|(node, after)| *node != from && *after <= level - share / 4.0);
            let choices = fitting.map(|(node, after)| (node, after, preference(task, node)));
            let Some(to) = best_destination(choices.collect()) else {
                continue;
            };
            for (node, change) in [(from, -cores), (to, cores)] {
                levels.entry(node).and_modify(|it| {
                    it.low += change / it.size;
                    it.high += change / it.size;
                });
            }
            moves.push((task.clone(), to));
        }
        // A busy node's unlisted tasks can follow in later rounds.
        let load = &self.expected[&from];
        let unlisted = (load.used - load.tasks.values().sum::<f64>()) / load.size;
        let gain = before.low - levels[&from].low + if is_busy { unlisted } else { 0.0 };
        (!moves.is_empty() && gain >= before.low * LEAST_GAIN).then_some((moves, levels))
    }
}

/// Each choice is a node, with its utilization after the move. The zone counts first, then the load, then affinity.
fn best_destination(mut choices: Vec<(NodeId, f64, Preference)>) -> Option<NodeId> {
    if choices.iter().any(|(.., preference)| preference.is_in_zone) {
        choices.retain(|(.., preference)| preference.is_in_zone);
    }
    choices.sort_by(|a, b| a.1.total_cmp(&b.1));
    let &(least_loaded, lowest, _) = choices.first()?;
    let mut about_equal = choices.iter().take_while(|(_, after, _)| *after < lowest + ABOUT_EQUAL);
    let with_affinity = about_equal.find(|(.., preference)| preference.has_affinity);
    Some(with_affinity.map_or(least_loaded, |(node, ..)| *node))
}
