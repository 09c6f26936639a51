//! These tests run the reconciler for hours against loads that are steady, noisy or flapping.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use proptest::{collection::vec, prelude::*, test_runner::RngSeed};
use rand::{RngExt, SeedableRng, rngs::StdRng};

use super::{
    load::{NodeLoad, Sample},
    reconcile::Reconciler,
};
use crate::{
    NodeId, Timing,
    state::{
        ClusterState, Command, MoveReason,
        tests::{cluster, release_stopping},
    },
    version::FORMAT,
};

const MINUTE: u64 = 60;
const HOUR: u64 = 3600;

/// Nodes are numbered from 1, and tasks from 0 in the order of their keys.
struct World {
    state: ClusterState,
    reconciler: Reconciler,
    sizes: Vec<f64>,
    seconds: u64,
    /// Each task has moved this often.
    moves: Vec<usize>,
}

impl World {
    fn new(sizes: &[f64], tasks: usize) -> Self {
        let mut state = cluster(sizes.len() as u64, tasks);
        state.apply(Command::RaiseFormat { format: FORMAT }, 0).unwrap();
        let mut world = Self {
            state,
            reconciler: Reconciler::default(),
            sizes: sizes.into(),
            seconds: 0,
            moves: vec![0; tasks],
        };
        world.reconcile();
        world
    }

    /// These tasks get the same affinity key, and no other has any.
    fn give_affinity(&mut self, tasks: &[usize]) {
        let mut spec = self.state.pipelines()["p"].spec.clone();
        Arc::make_mut(&mut spec).affinity = Some(String::new());
        let mut shards = self.state.shards_of("p");
        for (_, shard) in shards
            .values_mut()
            .enumerate()
            .filter(|(index, _)| tasks.contains(index))
        {
            shard.hosts = vec!["db:3306".into()];
        }
        let (name, shards) = ("p".into(), Some(shards));
        self.state
            .apply(Command::PutPipeline { name, spec, shards }, 0)
            .unwrap();
    }

    fn owners(&self) -> Vec<NodeId> {
        Vec::from_iter(self.state.tasks().values().map(|task| task.owner.unwrap()))
    }

    fn tasks_on(&self, node: NodeId) -> Vec<usize> {
        let owners = self.owners();
        Vec::from_iter((0..owners.len()).filter(|task| owners[*task] == node))
    }

    fn unevenness(&self) -> usize {
        let counts = Vec::from_iter((1..=self.sizes.len() as u64).map(|node| self.state.task_count_on(node)));
        counts.iter().max().unwrap() - counts.iter().min().unwrap()
    }

    fn reconcile(&mut self) {
        let now = Duration::from_secs(self.seconds);
        if self.reconciler.has_work(&self.state, now) {
            for command in self
                .reconciler
                .decide(&self.state, &BTreeSet::new(), &Timing::default(), now)
            {
                self.state.apply(command, 0).unwrap();
            }
        }
        if self.state.tasks().values().any(|task| task.assignment.stop) {
            for (moves, task) in self.moves.iter_mut().zip(self.state.tasks().values()) {
                *moves += usize::from(task.assignment.stop);
            }
            release_stopping(&mut self.state);
        }
    }

    fn sample(&self, mut cores: impl FnMut(usize) -> f64) -> Sample {
        let empty = |size: &f64| NodeLoad {
            size: *size,
            ..NodeLoad::default()
        };
        let mut sample: Sample = (1..).zip(self.sizes.iter().map(empty)).collect();
        for (index, (key, task)) in self.state.tasks().iter().enumerate() {
            let (load, cores) = (sample.get_mut(&task.owner.unwrap()).unwrap(), cores(index));
            load.used += cores;
            load.tasks.extend((cores > 0.0).then(|| (key.clone(), cores)));
        }
        sample
    }

    /// `cores` gives a task's load at a time. The result is the number of moves.
    fn run(&mut self, seconds: u64, mut cores: impl FnMut(usize, u64) -> f64) -> usize {
        let before: usize = self.moves.iter().sum();
        for _ in 0..seconds / 5 {
            self.seconds += 5;
            let sample = self.sample(|task| cores(task, self.seconds));
            self.reconciler
                .observe(&self.state, sample, Duration::from_secs(self.seconds));
            self.reconcile();
        }
        self.moves.iter().sum::<usize>() - before
    }

    fn highest_utilization(&self, cores: &[f64]) -> f64 {
        let sample = self.sample(|task| cores[task]);
        sample.values().map(|it| it.used / it.size).fold(0.0, f64::max)
    }
}

#[test]
fn small_tasks_leave_a_small_node_only_while_it_is_busy() {
    let mut world = World::new(&[1.0, 8.0], 200);
    assert_eq!(world.run(10 * MINUTE, |_, _| 0.004), 0);
    world.run(10 * MINUTE, |_, _| 0.009);
    assert_eq!(world.state.task_count_on(1), 44, "that is 0.4 of its core");
    assert_eq!(world.run(HOUR, |_, _| 0.009), 0);
    assert_eq!(world.run(9 * MINUTE, |_, _| 0.0001), 0);
    world.run(3 * MINUTE, |_, _| 0.0001);
    assert_eq!(world.unevenness(), 0);
}

#[test]
fn a_node_with_one_hot_task_keeps_it_and_its_idle_ones() {
    let mut world = World::new(&[2.0; 3], 90);
    assert_eq!(world.run(HOUR, |task, _| if task == 0 { 1.5 } else { 0.001 }), 0);
}

#[test]
fn a_burst_that_is_shorter_than_the_window_moves_nothing() {
    let mut world = World::new(&[2.0; 3], 9);
    let hot = world.tasks_on(1);
    let cores = |task, seconds| {
        if hot.contains(&task) && seconds % 120 < 35 {
            0.6
        } else {
            0.0
        }
    };
    assert_eq!(world.run(HOUR, cores), 0);
}

#[test]
fn a_hot_task_that_must_move_goes_to_its_companion_unless_that_node_has_more_load() {
    for (node, companions_cores, is_joined) in [(2, 0.02, true), (3, 0.02, true), (4, 0.02, true), (3, 0.2, false)] {
        let mut world = World::new(&[2.0; 4], 12);
        let (hot, companion) = (world.tasks_on(1)[..2].to_vec(), world.tasks_on(node)[0]);
        world.give_affinity(&[hot[0], hot[1], companion]);
        assert_eq!(world.run(10 * MINUTE, |_, _| 0.0001), 0, "affinity alone moves nothing");
        let cores = |task, _| match task {
            _ if hot.contains(&task) => 0.6,
            _ if task == companion => companions_cores,
            _ => 0.0,
        };
        world.run(2 * MINUTE, cores);
        let owners = BTreeSet::from_iter(hot.iter().map(|task| world.owners()[*task]));
        assert_eq!((owners.len(), owners.contains(&node)), (2, is_joined), "node {node}");
        assert_eq!((world.run(HOUR, cores), world.unevenness()), (0, 0));
    }
}

fn any_sizes() -> impl Strategy<Value = Vec<f64>> {
    vec(prop::sample::select(vec![1.0, 2.0, 2.0, 8.0]), 2..5)
}

fn any_cores() -> impl Strategy<Value = f64> {
    prop_oneof![2 => Just(0.0), 2 => 0.0..0.02, 1 => 0.02..1.0]
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 48, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Default::default() })]

    #[test]
    fn three_hot_tasks_of_one_node_end_on_three_within_two_minutes_and_the_counts_stay_even(
        nodes in 3..6usize,
        tasks_each in 3..20usize,
        heat in 0.04..0.66,
        factors in vec(0.7..1.0, 3),
    ) {
        let mut world = World::new(&vec![2.0; nodes], nodes * tasks_each);
        let hot = world.tasks_on(1)[..3].to_vec();
        let cores = |task, _| hot.iter().position(|it| *it == task).map_or(0.0002, |index| heat * factors[index]);
        let moves = world.run(2 * MINUTE, cores);
        let owners = world.owners();
        prop_assert_eq!(BTreeSet::from_iter(hot.iter().map(|task| owners[*task])).len(), 3);
        prop_assert_eq!((moves, world.state.move_total(MoveReason::Load), world.unevenness()), (4, 2, 0));
        prop_assert_eq!(world.run(30 * MINUTE, cores), 0);
    }

    #[test]
    fn under_a_steady_load_with_noise_the_moves_end_and_no_node_is_worse_off_than_the_worst_was(
        sizes in any_sizes(),
        cores in vec(any_cores(), 2..24),
        seed in any::<u64>(),
    ) {
        let (mut world, mut random) = (World::new(&sizes, cores.len()), StdRng::seed_from_u64(seed));
        let before = world.highest_utilization(&cores);
        let mut noisy = |task: usize, _| cores[task] * random.random_range(0.95..1.05);
        world.run(30 * MINUTE, &mut noisy);
        prop_assert_eq!(world.run(HOUR, &mut noisy), 0);
        prop_assert!(world.highest_utilization(&cores) <= before.max(0.3) * 1.05);
    }

    #[test]
    fn a_load_that_flaps_moves_no_task_more_than_a_few_times(
        sizes in any_sizes(),
        tasks in vec((any_cores(), 10..15 * MINUTE, 0..HOUR), 2..16),
    ) {
        let mut world = World::new(&sizes, tasks.len());
        world.run(3 * HOUR, |task, seconds| {
            let (cores, half_period, shift) = tasks[task];
            cores * (((seconds + shift) / half_period) % 2) as f64
        });
        // The load has changed at least twelve times for each task, and the holds last 10, 40 and 160 minutes.
        prop_assert!(world.moves.iter().all(|moves| *moves <= 3), "{:?}", world.moves);
    }

    #[test]
    fn the_counts_come_back_to_within_one_when_the_load_has_gone(sizes in any_sizes(), cores in vec(any_cores(), 2..24)) {
        let mut world = World::new(&sizes, cores.len());
        world.run(5 * MINUTE, |task, _| cores[task]);
        world.run(HOUR + 30 * MINUTE, |_, _| 0.0001);
        prop_assert!(world.unevenness() <= 1);
    }
}
