//! This example times the placement of 100,000 tasks on 100 nodes: `cargo run --release -p tailrace-coordinator
//! --example place`

use std::time::Instant;

use tailrace_coordinator::decide::placement::{Problem, Task, solve};

const TASKS: usize = 100_000;
const NODES: usize = 100;
const PIPELINES: usize = 100;

fn main() {
    let task = |index| Task {
        pipeline: index * PIPELINES / TASKS,
        preferred_zone: None,
        // Every pipeline reads the same shards.
        affinity: Some(index % (TASKS / PIPELINES)),
        node: None,
        is_better_left: false,
    };
    let mut problem = Problem {
        node_zones: Vec::new(),
        tasks: (0..TASKS).map(task).collect(),
    };
    for (what, nodes) in [
        ("from nothing", NODES),
        ("again", NODES),
        ("one node lost", NODES - 1),
        ("one node joined", NODES),
    ] {
        problem.node_zones = (0..nodes).map(|node| node % 3).collect();
        for task in &mut problem.tasks {
            task.node = task.node.filter(|node| *node < nodes);
        }

        let started = Instant::now();
        let solution = solve(&problem).unwrap_or_default();
        let millis = started.elapsed().as_secs_f64() * 1000.0;

        let mut placed = 0;
        for (task, node) in problem.tasks.iter_mut().zip(solution) {
            placed += usize::from(task.node.replace(node) != Some(node));
        }
        println!("{TASKS} tasks on {nodes} nodes, {what}: {millis:.1} ms, {placed} placed or moved");
    }
}
