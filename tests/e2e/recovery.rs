//! A cluster that is lost for good is made anew, from a survivor or from a backup, and carries on exactly.

use testbed::{Cluster, Fleet, Tailrace, machine};

fn carry_on_from(mut fleet: Fleet, data_dir: String) {
    fleet.cluster = Cluster::default();
    fleet.cluster.add_on("a", data_dir);
    fleet.cluster.add("b");
    fleet.settled();
    fleet.verify();
}

#[test]
fn a_survivor_of_a_lost_quorum_becomes_a_new_cluster() {
    let mut fleet = Fleet::start();
    let survivor = fleet.cluster.follower();
    let data_dir = fleet.cluster.nodes[survivor].data_dir.clone();
    Tailrace::command(&["recover", "--data-dir", &data_dir]).failed();

    fleet.cluster.nodes.iter_mut().for_each(|node| node.kill());
    Tailrace::command(&["recover", "--data-dir", &data_dir])
        .succeeded()
        .said(&["3 pipelines"]);
    carry_on_from(fleet, data_dir);
}

#[test]
fn a_backup_becomes_a_new_cluster_that_resumes_from_later_checkpoints() {
    let mut fleet = Fleet::start();
    let [backup, data_dir] =
        ["backup", "data"].map(|name| machine::scratch("restore").join(name).display().to_string());
    fleet.cluster.admin(&["backup", &backup]).succeeded();
    fleet.wait_for_fresh_changes();

    fleet.cluster.nodes.iter_mut().for_each(|node| node.kill());
    Tailrace::command(&["restore", &backup, "--data-dir", &data_dir]).succeeded();
    carry_on_from(fleet, data_dir);
}
