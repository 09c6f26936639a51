use std::collections::BTreeSet;

use proptest::{collection::vec, option, prelude::*, test_runner::RngSeed};
use tailrace_coordinator::decide::placement::{Problem, Task, solve};

fn any_problem(nodes: usize, tasks: usize) -> impl Strategy<Value = Problem> {
    vec(0..4usize, 1..=nodes).prop_flat_map(move |node_zones| {
        // The lesser of two draws crowds the first nodes, so that most problems are uneven.
        let node = (0..node_zones.len(), 0..node_zones.len()).prop_map(|(a, b)| a.min(b));
        let (zone, key) = (option::of(0..5usize), option::of(0..6usize));
        let task = (0..5usize, zone, key, option::weighted(0.8, node)).prop_map(
            |(pipeline, preferred_zone, affinity, node)| Task {
                pipeline,
                preferred_zone,
                affinity,
                node,
                is_better_left: pipeline == 4,
            },
        );
        vec(task, 0..=tasks).prop_map(move |tasks| Problem {
            node_zones: node_zones.clone(),
            tasks,
        })
    })
}

fn unplaced(zones: usize, nodes_each: usize, pipelines: &[usize]) -> Problem {
    let tasks = |(pipeline, size): (usize, &usize)| {
        vec![
            Task {
                pipeline,
                preferred_zone: None,
                affinity: None,
                node: None,
                is_better_left: false
            };
            *size
        ]
    };
    let node_zones = (0..zones * nodes_each).map(|node| node % zones).collect();
    Problem {
        node_zones,
        tasks: pipelines.iter().enumerate().flat_map(tasks).collect(),
    }
}

fn solved(problem: &Problem) -> Problem {
    let tasks = problem
        .tasks
        .iter()
        .zip(solve(problem).unwrap())
        .map(|(task, node)| Task {
            node: Some(node),
            ..*task
        });
    Problem {
        node_zones: problem.node_zones.clone(),
        tasks: tasks.collect(),
    }
}

/// This function returns the greatest difference between the numbers of items in any two of the bins.
fn unevenness(bins: usize, items: impl IntoIterator<Item = usize>) -> usize {
    let mut counts = vec![0; bins];
    items.into_iter().for_each(|bin| counts[bin] += 1);
    counts.iter().max().unwrap() - counts.iter().min().unwrap()
}

fn zone_unevenness(problem: &Problem, zones: usize, pipeline: usize) -> usize {
    let tasks = problem.tasks.iter().filter(|task| task.pipeline == pipeline);
    unevenness(zones, tasks.map(|task| problem.node_zones[task.node.unwrap()]))
}

fn moves(problem: &Problem, solution: &[usize]) -> usize {
    problem
        .tasks
        .iter()
        .zip(solution)
        .filter(|(task, node)| task.node.is_some_and(|from| from != **node))
        .count()
}

/// This function adds a pipeline that reads the same shards as all others, and so has the same keys.
fn add_pipeline(problem: &mut Problem, pipeline: usize, shards: usize) {
    problem.tasks.extend((0..shards).map(|shard| Task {
        pipeline,
        preferred_zone: None,
        affinity: Some(shard),
        node: None,
        is_better_left: false,
    }));
}

fn on_same_shards(zones: usize, nodes_each: usize, pipelines: usize, shards: usize) -> Problem {
    let mut problem = unplaced(zones, nodes_each, &[]);
    (0..pipelines).for_each(|pipeline| add_pipeline(&mut problem, pipeline, shards));
    solved(&problem)
}

/// Each node reads a shard's log once for all of its tasks with that key.
fn connections(problem: &Problem) -> usize {
    BTreeSet::from_iter(problem.tasks.iter().map(|task| (task.affinity, task.node))).len()
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn every_task_has_one_node_and_counts_are_within_one(problem in any_problem(12, 200)) {
        let solution = solve(&problem).unwrap();
        prop_assert_eq!(solution.len(), problem.tasks.len());
        prop_assert!(unevenness(problem.node_zones.len(), solution) <= 1);
    }

    #[test]
    fn solving_again_moves_nothing(problem in any_problem(12, 200)) {
        let problem = solved(&problem);
        prop_assert_eq!(moves(&problem, &solve(&problem).unwrap()), 0);
    }

    #[test]
    fn no_even_placement_has_fewer_moves(problem in any_problem(4, 6)) {
        let (nodes, tasks) = (problem.node_zones.len(), problem.tasks.len() as u32);
        let every = (0..nodes.pow(tasks)).map(|code| (0..tasks).map(|task| code / nodes.pow(task) % nodes).collect::<Vec<_>>());
        let fewest = every.filter(|it| unevenness(nodes, it.clone()) <= 1).map(|it| moves(&problem, &it)).min();
        prop_assert_eq!(Some(moves(&problem, &solve(&problem).unwrap())), fewest);
    }

    #[test]
    fn each_pipeline_is_spread_over_equal_zones(zones in 1..5usize, each in 1..4usize, sizes in vec(0..40usize, 1..8)) {
        let problem = solved(&unplaced(zones, each, &sizes));
        for pipeline in 0..sizes.len() {
            prop_assert!(zone_unevenness(&problem, zones, pipeline) <= 1);
        }
    }

    #[test]
    fn a_new_zone_takes_its_part_of_each_pipeline(sizes in vec(0..40usize, 1..8)) {
        let mut problem = solved(&unplaced(2, 1, &sizes));
        problem.node_zones.push(2);
        let problem = solved(&problem);
        for pipeline in 0..sizes.len() {
            prop_assert!(zone_unevenness(&problem, 3, pipeline) <= 2);
        }
    }

    #[test]
    fn pipelines_that_are_added_one_by_one_keep_each_shard_on_one_node_and_stay_spread(
        zones in 1..4usize, each in 1..4usize, shards_each in 1..6usize, pipelines in 1..8usize,
    ) {
        let (mut problem, shards) = (unplaced(zones, each, &[]), zones * each * shards_each);
        for pipeline in 0..pipelines {
            add_pipeline(&mut problem, pipeline, shards);
            problem = solved(&problem);
            prop_assert_eq!((connections(&problem), zone_unevenness(&problem, zones, pipeline)), (shards, 0));
        }
    }

    #[test]
    fn a_joining_node_splits_at_most_one_shard_of_each_other_node(
        zones in 1..4usize, each in 1..3usize, shards_each in 1..9usize, pipelines in 2..9usize, zone in 0..4usize,
    ) {
        let (nodes, shards) = (zones * each, zones * each * shards_each);
        let mut problem = on_same_shards(zones, each, pipelines, shards);
        problem.node_zones.push(zone);
        prop_assert!(connections(&solved(&problem)) <= shards + nodes);
    }

    #[test]
    fn a_lost_nodes_shards_are_split_only_where_a_node_fills_up(
        nodes in 2..7usize, shards_each in 1..9usize, pipelines in 2..9usize,
    ) {
        let shards = nodes * shards_each;
        let mut problem = on_same_shards(1, nodes, pipelines, shards);
        problem.node_zones.pop();
        problem.tasks.iter_mut().for_each(|task| task.node = task.node.filter(|node| *node < nodes - 1));
        prop_assert!(connections(&solved(&problem)) < shards + nodes - 1);
    }

    #[test]
    fn a_new_task_misses_its_companions_only_if_their_nodes_are_full(problem in any_problem(8, 60), key in 0..6usize) {
        let mut problem = solved(&problem);
        let count = |node| problem.tasks.iter().filter(|task| task.node == Some(node)).count();
        let fewest = (0..problem.node_zones.len()).map(count).min();
        let companions = problem.tasks.iter().filter(|task| task.affinity == Some(key));
        let with_room = Vec::from_iter(companions.filter_map(|task| task.node).filter(|node| Some(count(*node)) == fewest));
        problem.tasks.push(Task { pipeline: 0, preferred_zone: None, affinity: Some(key), node: None, is_better_left: false });
        let solution = solve(&problem).unwrap();
        prop_assert_eq!(moves(&problem, &solution), 0);
        prop_assert!(with_room.is_empty() || with_room.contains(solution.last().unwrap()));
    }

    #[test]
    fn a_task_misses_its_zone_only_if_others_that_prefer_it_fill_it(mut problem in any_problem(8, 100)) {
        problem.tasks.iter_mut().for_each(|task| task.node = None);
        let problem = solved(&problem);
        let zone_of = |task: &Task| Some(problem.node_zones[task.node.unwrap()]);
        for missed in problem.tasks.iter().filter(|task| task.preferred_zone.is_some_and(|zone| zone_of(task) != Some(zone))) {
            let mut there = problem.tasks.iter().filter(|task| zone_of(task) == missed.preferred_zone);
            prop_assert!(there.all(|task| task.preferred_zone == missed.preferred_zone));
        }
    }
}

#[test]
fn a_joining_node_takes_the_tasks_that_prefer_its_zone() {
    let task = |index: usize| Task {
        pipeline: 0,
        preferred_zone: Some(index % 2),
        affinity: None,
        node: Some(0),
        is_better_left: false,
    };
    let problem = Problem {
        node_zones: vec![0, 1],
        tasks: (0..6).map(task).collect(),
    };
    assert_eq!(solve(&problem).unwrap(), [0, 1, 0, 1, 0, 1]);
}

#[test]
fn a_small_pipeline_reaches_every_zone_however_unequal() {
    let problem = Problem {
        node_zones: vec![0, 0, 0, 0, 1, 2],
        ..unplaced(1, 1, &[3])
    };
    assert_eq!(zone_unevenness(&solved(&problem), 3, 0), 0);
}
