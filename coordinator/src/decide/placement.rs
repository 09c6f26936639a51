//! This module decides where tasks should run, as a small numeric problem.
//!
//! With T tasks on N nodes, every node must end with T / N tasks, and T % N of them with one more. A task is taken
//! only from a node that has more than it may keep, and put only on one that has less than it must or may have. A
//! node is never both, and the places for one more go first to nodes that fill them already, so no solution has
//! fewer moves; and a placement that is even is left as it is.
//!
//! Load, zones and affinity decide only what that leaves open: which tasks go, and where to. That choice is greedy. Hot
//! tasks go last. A task goes to its shard's zone if there is room. Next it prefers a node with its companions, which
//! are the tasks with the same affinity key, and then the zone that has least of its pipeline for each node. When a task
//! leaves a node, its companions there follow it for as long as the counts need moves.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, BinaryHeap, HashMap},
};

/// Nodes, zones, pipelines and affinity keys are numbered from zero.
#[derive(Clone, Debug, Default)]
pub struct Problem {
    /// Each node that takes tasks has its zone here.
    pub node_zones: Vec<usize>,
    /// Spreading is best when each pipeline's tasks are adjacent.
    pub tasks: Vec<Task>,
}

#[derive(Clone, Copy, Debug)]
pub struct Task {
    pub pipeline: usize,
    pub preferred_zone: Option<usize>,
    /// Tasks with the same key are cheaper on one node.
    pub affinity: Option<usize>,
    pub node: Option<usize>,
    /// The task moves only if no other on its node can.
    pub is_better_left: bool,
}

/// This function returns the node for each task, or `None` if there are no nodes.
pub fn solve(problem: &Problem) -> Option<Vec<usize>> {
    if problem.node_zones.is_empty() {
        return None;
    }
    let mut solver = Solver::new(problem);
    solver.place_unassigned();
    solver.shed_surplus();
    solver.placed.into_iter().collect()
}

/// This factor makes shares of a zone whole numbers.
const SCALE: i64 = 720_720;

/// A gain measures what moving a task would achieve. The fields are in order of priority.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Gain {
    is_easy_to_move: bool,
    preference: i8,
    affinity: i8,
    spread: i64,
}

#[derive(Clone, Default)]
struct Zone {
    /// Each entry holds a node's task count, and then the node.
    nodes: BTreeSet<(usize, usize)>,
    tasks: usize,
}

impl Zone {
    fn per_node(&self, tasks: i64) -> i64 {
        tasks * SCALE / self.nodes.len() as i64
    }
}

struct Solver<'a> {
    problem: &'a Problem,
    placed: Vec<Option<usize>>,
    counts: Vec<usize>,
    zones: Vec<Zone>,
    /// The tasks are counted by pipeline and zone.
    spread: Vec<Vec<i64>>,
    /// Each affinity key has the nodes that run its tasks here, with how many each runs.
    key_counts: Vec<Vec<(usize, usize)>>,
    share: usize,
    allowed_above_share: usize,
    above_share: usize,
}

impl<'a> Solver<'a> {
    fn new(problem: &'a Problem) -> Self {
        let (nodes, tasks) = (problem.node_zones.len(), problem.tasks.len());
        let mut zones = vec![Zone::default(); problem.node_zones.iter().max().map_or(0, |zone| zone + 1)];
        for (node, &zone) in problem.node_zones.iter().enumerate() {
            zones[zone].nodes.insert((0, node));
        }
        let pipelines = problem.tasks.iter().map(|task| task.pipeline + 1).max().unwrap_or(0);
        let keys = problem.tasks.iter().filter_map(|task| task.affinity).max();
        let mut solver = Self {
            problem,
            placed: vec![None; tasks],
            counts: vec![0; nodes],
            spread: vec![vec![0; zones.len()]; pipelines],
            key_counts: vec![Vec::new(); keys.map_or(0, |key| key + 1)],
            zones,
            share: tasks / nodes,
            allowed_above_share: tasks % nodes,
            above_share: 0,
        };
        for (index, task) in problem.tasks.iter().enumerate() {
            if let Some(node) = task.node {
                solver.put(index, node);
            }
        }
        solver
    }

    /// Tasks with a preference choose first, so that the others do not take their room.
    fn place_unassigned(&mut self) {
        let order = self.unassigned();
        self.place_each(&order, |solver, task| {
            solver.beside_companions(task, Some(task.preferred_zone?))
        });
        self.place_each(&order, Self::in_preferred_zone);
        self.place_each(&order, |solver, task| solver.beside_companions(task, None));
        self.place_each(&order, Self::destination);
    }

    /// Companions come right after the first of them, so that a node that fills up parts only one key's tasks.
    fn unassigned(&self) -> Vec<usize> {
        let mut first_of_key = vec![None; self.key_counts.len()];
        let mut order = Vec::new();
        for (index, task) in self
            .problem
            .tasks
            .iter()
            .enumerate()
            .filter(|(_, it)| it.node.is_none())
        {
            let first = task
                .affinity
                .map_or(index, |key| *first_of_key[key].get_or_insert(index));
            order.push((first, index));
        }
        order.sort_unstable();
        order.into_iter().map(|(_, index)| index).collect()
    }

    fn place_each(&mut self, order: &[usize], choose: impl Fn(&Self, &Task) -> Option<usize>) {
        for &index in order {
            if self.placed[index].is_none()
                && let Some(node) = choose(self, &self.problem.tasks[index])
            {
                self.put(index, node);
            }
        }
    }

    fn shed_surplus(&mut self) {
        let tasks = &self.problem.tasks;
        // Tasks that are alike gain the same from a move, so they queue as one.
        let mut alike = BTreeMap::<_, Vec<usize>>::new();
        let mut companions = HashMap::<_, Vec<usize>>::new();
        for (index, task) in tasks.iter().enumerate() {
            let Some(node) = task.node.filter(|node| self.has_surplus(*node)) else {
                continue;
            };
            let affinity = self.affinity_gain(task, node);
            alike
                .entry((node, affinity, task.pipeline, task.preferred_zone, task.is_better_left))
                .or_default()
                .push(index);
            if task.affinity.is_some() && !task.is_better_left {
                companions
                    .entry((node, task.affinity, task.preferred_zone))
                    .or_default()
                    .push(index);
            }
        }
        let mut groups = Vec::from_iter(alike.into_iter().map(|((node, gain, ..), tasks)| (node, gain, tasks)));

        // Gains go stale as tasks move, so each is worked out again when it comes to the top.
        let unknown = Gain {
            is_easy_to_move: true,
            preference: i8::MAX,
            affinity: 0,
            spread: 0,
        };
        let mut queue: BinaryHeap<_> = (0..groups.len()).map(|group| (unknown, Reverse(group))).collect();
        while let Some((expected, Reverse(group))) = queue.pop() {
            let (from, affinity, ref mut members) = groups[group];
            while members.pop_if(|index| self.placed[*index] != Some(from)).is_some() {}
            let Some(&index) = members.last() else { continue };
            if !self.has_surplus(from) {
                continue;
            }
            let task = &tasks[index];
            let Some(to) = self.destination(task) else { return };
            let gain = self.gain(task, from, to, affinity);
            if gain >= expected {
                self.put(index, to);
                if let Some(followers) = companions.get_mut(&(from, task.affinity, task.preferred_zone)) {
                    self.move_along(followers, from, to);
                }
            }
            queue.push((gain, Reverse(group)));
        }
    }

    /// This method moves tasks for as long as the counts need moves between these two nodes.
    fn move_along(&mut self, followers: &mut Vec<usize>, from: usize, to: usize) {
        while self.has_surplus(from)
            && self.has_room(to)
            && let Some(index) = followers.pop()
        {
            if self.placed[index] == Some(from) {
                self.put(index, to);
            }
        }
    }

    fn has_surplus(&self, node: usize) -> bool {
        let count = self.counts[node];
        count > self.share + 1 || (count > self.share && self.above_share > self.allowed_above_share)
    }

    fn has_room(&self, node: usize) -> bool {
        let count = self.counts[node];
        count < self.share || (count == self.share && self.above_share < self.allowed_above_share)
    }

    /// This method returns the zone's emptiest node, if it may take a task.
    fn room_in(&self, zone: usize) -> Option<usize> {
        let &(_, node) = self.zones.get(zone)?.nodes.first()?;
        self.has_room(node).then_some(node)
    }

    /// Of the nodes that may take a task, in the zone if one is given, this method returns that with most companions.
    fn beside_companions(&self, task: &Task, zone: Option<usize>) -> Option<usize> {
        let fits = |node| self.has_room(node) && zone.is_none_or(|zone| self.problem.node_zones[node] == zone);
        let fitting = self.key_counts[task.affinity?].iter().filter(|(node, _)| fits(*node));
        let best = fitting.max_by_key(|(node, count)| (*count, Reverse(*node)));
        best.map(|(node, _)| *node)
    }

    fn in_preferred_zone(&self, task: &Task) -> Option<usize> {
        let zone = task.preferred_zone?;
        self.beside_companions(task, Some(zone)).or_else(|| self.room_in(zone))
    }

    fn destination(&self, task: &Task) -> Option<usize> {
        if let Some(node) = self
            .in_preferred_zone(task)
            .or_else(|| self.beside_companions(task, None))
        {
            return Some(node);
        }
        let choices = self.zones.iter().enumerate().filter_map(|(index, zone)| {
            let node = self.room_in(index)?;
            Some((
                zone.per_node(self.spread[task.pipeline][index]),
                zone.per_node(zone.tasks as i64),
                node,
            ))
        });
        choices.min().map(|(.., node)| node)
    }

    /// This method returns by how many the nodes with the task's key would get fewer, if the task alone moved.
    fn affinity_gain(&self, task: &Task, from: usize) -> i8 {
        let Some(key) = task.affinity else { return 0 };
        let is_alone = self.key_counts[key].contains(&(from, 1));
        i8::from(is_alone) - i8::from(self.beside_companions(task, None).is_none())
    }

    fn gain(&self, task: &Task, from: usize, to: usize, affinity: i8) -> Gain {
        let (from, to) = (self.problem.node_zones[from], self.problem.node_zones[to]);
        if from == to {
            return Gain {
                is_easy_to_move: !task.is_better_left,
                preference: 0,
                affinity,
                spread: 0,
            };
        }
        // The spread is the fall in the sum over zones of tasks² / nodes, which is least when the pipeline is spread
        // evenly.
        let tasks = &self.spread[task.pipeline];
        Gain {
            is_easy_to_move: !task.is_better_left,
            preference: i8::from(task.preferred_zone == Some(to)) - i8::from(task.preferred_zone == Some(from)),
            affinity,
            spread: self.zones[from].per_node(2 * tasks[from] - 1) - self.zones[to].per_node(2 * tasks[to] + 1),
        }
    }

    fn put(&mut self, index: usize, node: usize) {
        let task = &self.problem.tasks[index];
        if let Some(previous) = self.placed[index].replace(node) {
            self.count(task, previous, -1);
        }
        self.count(task, node, 1);
    }

    fn count(&mut self, task: &Task, node: usize, change: isize) {
        let (before, zone_index) = (self.counts[node], self.problem.node_zones[node]);
        let after = before.wrapping_add_signed(change);
        self.counts[node] = after;
        self.above_share = self.above_share + usize::from(after > self.share) - usize::from(before > self.share);
        self.spread[task.pipeline][zone_index] += change as i64;
        if let Some(key) = task.affinity {
            let counts = &mut self.key_counts[key];
            match counts.iter_mut().find(|(it, _)| *it == node) {
                Some((_, count)) => *count = count.wrapping_add_signed(change),
                None => counts.push((node, 1)),
            }
            counts.retain(|(_, count)| *count > 0);
        }
        let zone = &mut self.zones[zone_index];
        zone.tasks = zone.tasks.wrapping_add_signed(change);
        zone.nodes.remove(&(before, node));
        zone.nodes.insert((after, node));
    }
}
