//! Nodes join, drain, leave and restart under load.

use std::collections::BTreeSet;

use testbed::cluster::{moved, owned_by};
use testbed::fleet::TASKS;
use testbed::{Cluster, Fleet, Tailrace, machine};

#[test]
fn a_joining_node_takes_only_its_share_and_a_drained_one_gives_all_up_and_can_be_removed() {
    let mut fleet = Fleet::start();
    let three = fleet.settled();
    for pipeline in &fleet.pipelines {
        let owners: BTreeSet<_> = ["s1", "s2"]
            .iter()
            .map(|s| &three[&format!("{}/{s}", pipeline.name())].node)
            .collect();
        assert_eq!(owners.len(), 2, "a pipeline is spread over the zones: {three:#?}");
    }

    let leaver = fleet.cluster.leader();
    let zone = fleet.cluster.nodes[leaver].zone.clone();
    let joiner = fleet.cluster.add(&zone);
    let four = fleet.settled();
    assert_eq!(moved(&three, &four), owned_by(&four, &fleet.cluster.nodes[joiner].id));
    assert_eq!(moved(&three, &four).len(), TASKS / 4);

    let id = fleet.cluster.nodes[leaver].id.clone();
    fleet.cluster.admin(&["drain", &id]).succeeded();
    fleet.cluster.wait_for_node(leaver, "drained");
    fleet.wait_for_fresh_changes();
    let drained = fleet
        .cluster
        .wait_for_tasks("all run", |tasks| tasks.values().all(|task| task.state == "running"));
    assert_eq!(moved(&four, &drained), owned_by(&four, &id));

    fleet.cluster.admin(&["remove", &id]).succeeded();
    drop(fleet.cluster.nodes.remove(leaver));
    testbed::wait::until("the other three are all the nodes, and all vote", || {
        let nodes = fleet.cluster.list("nodes");
        nodes.is_ok_and(|nodes| nodes.len() == 3 && nodes.iter().all(|node| node["voter"] == true && node["id"] != id))
    });
    assert_eq!(fleet.settled(), drained);
    fleet.verify();
}

#[test]
fn in_a_rolling_restart_each_node_hands_its_tasks_over_before_it_exits() {
    let mut fleet = Fleet::start();
    for index in 0..3 {
        fleet.cluster.nodes[index].tailrace.stop();
        let tasks = fleet.cluster.wait_for_tasks("the cluster answers", |_| true);
        assert_eq!(owned_by(&tasks, &fleet.cluster.nodes[index].id), [""; 0]);
        fleet.cluster.nodes[index].start_again();
        fleet.settled();
    }
    fleet.verify();
}

#[test]
fn a_node_keeps_its_identity_on_a_new_address_and_a_wiped_one_comes_back_as_new() {
    let mut cluster = Cluster::start(3);
    let node = &mut cluster.nodes[1];
    node.kill();
    node.address = machine::free_address();
    node.tailrace = Tailrace::spawn(&["node", "--data-dir", &node.data_dir, "--listen", &node.address]);
    let entry = cluster.wait_for_node(1, "up");
    assert_eq!(
        (&entry["id"], &entry["zone"]),
        (&cluster.nodes[1].id.as_str().into(), &"b".into())
    );

    let node = &mut cluster.nodes[2];
    node.kill();
    std::fs::remove_dir_all(&node.data_dir).unwrap();
    node.start_again();
    testbed::wait::until("a new node is up at the old address", || {
        let nodes = cluster.list("nodes").unwrap_or_default();
        let wiped = &cluster.nodes[2];
        nodes
            .iter()
            .any(|node| node["address"] == wiped.address && node["id"] != wiped.id && node["state"] == "up")
    });
}
