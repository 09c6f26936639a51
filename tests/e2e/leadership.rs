//! Changes of leader, and the moves that go with them.

use std::process::Command;

use testbed::cluster::{moved, owned_by};
use testbed::owners::{History, Subject};
use testbed::process::Process;
use testbed::{Cluster, MySql, machine, wait};

use crate::scene::small_table;

/// The cluster has one node for each letter, which is its zone, and so many tasks on each.
fn cluster(zones: &str, tasks_each: usize) -> Cluster {
    let mut cluster = Cluster::start(3);
    for zone in zones.chars().skip(3) {
        cluster.add(&zone.to_string());
    }
    for _ in 0..zones.len() * tasks_each {
        cluster.apply(&small_table(MySql::shared()).1);
    }
    cluster
}

fn keep_every_core_busy() -> Vec<Process> {
    let spin = |_| {
        let mut command = Command::new("sha256sum");
        command.arg("/dev/zero");
        Process::spawn("sha256sum", command, &machine::scratch("spinner").join("log"))
    };
    (0..std::thread::available_parallelism().unwrap().get())
        .map(spin)
        .collect()
}

#[test]
fn draining_the_leader_again_and_again_lapses_no_lease() {
    let is_long = std::env::var_os("TAILRACE_LONG").is_some();
    // The other tests keep the machine busy in a short run.
    let (drains, _spinners) = if is_long {
        (200, keep_every_core_busy())
    } else {
        (4, Vec::new())
    };
    // The fourth node takes the drained leader's vote, so that this leader cannot help its heir to win.
    let mut cluster = cluster("abca", 1);
    for drain in 1..=drains {
        let before = cluster.settled(4);
        let leader = cluster.leader();
        let id = cluster.nodes[leader].id.clone();
        cluster.admin(&["drain", &id]).succeeded();
        wait::until("another node leads", || cluster.leader() != leader);
        let after = cluster.wait_for_tasks("all run", |tasks| tasks.values().all(|task| task.state == "running"));

        assert_eq!(moved(&before, &after), owned_by(&before, &id), "in drain {drain}");
        for node in &cluster.nodes {
            let sessions = node.tailrace.process.log().matches("holding a lease").count();
            assert_eq!(sessions, 1, "node {} lost its lease in drain {drain}", node.id);
        }
        cluster.admin(&["undrain", &id]).succeeded();
    }
}

#[test]
fn the_checker_reports_a_planted_needless_move_and_not_the_move_that_restores_balance() {
    let mut history = History::start(&["a", "b", "c"]);
    let mut cluster = cluster("abc", 1);
    let even = cluster.settled(3);
    let needless = |cluster: &Cluster, history: &History| {
        let logs: Vec<_> = cluster.nodes.iter().map(|node| node.tailrace.process.log()).collect();
        history.needless_moves(&history.tenures(&logs))
    };

    // To a checker that is not told of this drain, a task leaves a sound node of an even cluster.
    let (node, since) = (cluster.follower(), history.now());
    let id = cluster.nodes[node].id.clone();
    cluster.admin(&["drain", &id]).succeeded();
    cluster.wait_for_tasks("all run", |tasks| tasks.values().all(|task| task.state == "running"));
    let drained = since..history.now();
    cluster.admin(&["undrain", &id]).succeeded();
    cluster.settled(3);

    let reported = needless(&cluster, &history);
    let planted = format!("{} went from node {node}", owned_by(&even, &id)[0]);
    assert!(
        matches!(&reported[..], [only] if only.starts_with(&planted)),
        "{reported:?}"
    );
    history.excuse(Subject::Node(node), drained);
    assert_eq!(needless(&cluster, &history), [""; 0]);
}
