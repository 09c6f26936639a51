//! Nodes die and freeze under load: only their tasks move, and each change still arrives once.

use testbed::cluster::{moved, owned_by};
use testbed::process::Signal;
use testbed::{Cluster, Fleet, Load, MySql, wait};

fn survives_a_kill_of(choose: fn(&mut Cluster) -> usize) {
    let mut fleet = Fleet::start();
    let (before, victim) = (fleet.settled(), choose(&mut fleet.cluster));
    fleet.cluster.nodes[victim].kill();

    let after = fleet.settled();
    let orphans = owned_by(&before, &fleet.cluster.nodes[victim].id);
    assert_eq!(moved(&before, &after), orphans);
    assert!(orphans.iter().all(|task| after[task].epoch > before[task].epoch));
    fleet.verify();
}

fn survives_a_freeze_of(choose: fn(&mut Cluster) -> usize) {
    let mut fleet = Fleet::start();
    let (before, victim) = (fleet.settled(), choose(&mut fleet.cluster));
    fleet.cluster.nodes[victim].freeze();

    let after = fleet.settled();
    assert_eq!(
        moved(&before, &after),
        owned_by(&before, &fleet.cluster.nodes[victim].id)
    );
    // It wakes with changes in its sockets and buffers that its successors have published since.
    fleet.cluster.nodes[victim].thaw();
    fleet.settled();
    fleet.verify();
}

#[test]
fn a_killed_followers_tasks_move_and_no_others() {
    survives_a_kill_of(Cluster::follower);
}

#[test]
fn a_killed_leaders_tasks_move_and_no_others() {
    survives_a_kill_of(Cluster::leader);
}

#[test]
fn a_frozen_follower_loses_its_tasks_and_commits_nothing_stale_when_it_thaws() {
    survives_a_freeze_of(Cluster::follower);
}

#[test]
fn a_frozen_leader_loses_its_tasks_and_commits_nothing_stale_when_it_thaws() {
    survives_a_freeze_of(Cluster::leader);
}

#[test]
fn all_nodes_can_be_killed_at_once_and_start_again_in_any_order() {
    let mut fleet = Fleet::start();
    fleet.cluster.nodes.iter_mut().for_each(|node| node.kill());
    fleet.cluster.nodes.iter_mut().rev().for_each(|node| node.start_again());
    fleet.settled();
    fleet.verify();
}

#[test]
fn without_a_quorum_tasks_stop_and_with_it_they_resume() {
    let mut fleet = Fleet::start();
    let survivor = fleet.cluster.leader();
    let others = [(survivor + 1) % 3, (survivor + 2) % 3];
    let tasks_up = |fleet: &mut Fleet| fleet.cluster.nodes[survivor].tailrace.metric("tailrace_task_up", &[]);
    assert_eq!(tasks_up(&mut fleet), Some(2.0));
    others.iter().for_each(|&other| fleet.cluster.nodes[other].kill());

    wait::until("the survivor has stopped its tasks", || {
        tasks_up(&mut fleet).unwrap_or_default() == 0.0
    });
    let stopped_at = std::time::UNIX_EPOCH.elapsed().unwrap();
    fleet.cluster.admin(&["pause", fleet.pipelines[0].name()]).failed();
    for audit in &fleet.audits {
        let committed = audit.latest().unwrap().value["source"]["ts_ms"].as_u64().unwrap();
        assert!(
            u128::from(committed) <= stopped_at.as_millis(),
            "a task delivered without a lease"
        );
    }

    fleet.cluster.nodes[others[0]].start_again();
    // The refused command may yet have been recorded.
    wait::until("the cluster answers", || {
        fleet
            .cluster
            .admin(&["resume", fleet.pipelines[0].name()])
            .status
            .success()
    });
    fleet.settled();
    fleet.verify();
}

#[test]
fn a_node_that_loses_its_lease_while_it_shuts_down_gives_its_tasks_up_then() {
    let servers = MySql::shared_pair();
    let mut load = Load::create("leaving", &servers, 10);
    let mut cluster = Cluster::start(2);
    // Its checkpoints go to the leader, so with the leader frozen the task cannot finish.
    cluster.apply(&load.pipeline().from(&servers));
    load.start();
    cluster.settled(2);
    let (leader, follower) = (cluster.leader(), cluster.follower());
    cluster.nodes[leader].freeze();

    let tailrace = &mut cluster.nodes[follower].tailrace;
    let printed = tailrace.printed(1).len();
    tailrace.printed(printed + 1);
    tailrace.process.signal(Signal::SIGTERM);
    tailrace.logged("handing tasks over");
    tailrace.stop();
    tailrace.logged("leaving the task");
    tailrace.logged("no last checkpoints, since the lease ran out");
}
