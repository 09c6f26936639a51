//! The nodes of a cluster share a pipeline's commits by table.

use std::collections::BTreeSet;

use testbed::Cluster;

use super::Fleet;
use crate::scene::wait_until_verified;

const TABLES: usize = 16;

/// `{t}` stands for each table's name in turn.
fn for_each_table(sql: &str) -> String {
    Vec::from_iter((0..TABLES).map(|index| sql.replace("{t}", &format!("t{index}")))).join("; ")
}

#[track_caller]
fn mirrors_all(fleet: &Fleet) {
    for index in 0..TABLES {
        fleet.table(&format!("t{index}")).wait_until_mirrors(&fleet.shards);
    }
}

fn committed_tables(log: &str) -> BTreeSet<String> {
    let commits = log.lines().filter_map(|line| line.split_once(" committed table="));
    commits
        .map(|(_, rest)| rest.split(' ').next().unwrap().into())
        .collect()
}

/// Each of the two nodes runs one shard.
fn start(interval: &str) -> (Fleet, Cluster) {
    let tables = for_each_table("CREATE TABLE {t} (id INT PRIMARY KEY, v INT); INSERT INTO {t} VALUES (1, 1), (2, 2)");
    let fleet = Fleet::new("upsert", &tables);
    let mut cluster = Cluster::start_in(2, &[("TAILRACE_LOG", "info,tailrace_sink_iceberg=debug")]);
    cluster.apply(&fleet.pipeline.clone().set("sink", "commit_interval", interval));
    cluster.settled(2);
    mirrors_all(&fleet);
    (fleet, cluster)
}

#[test]
fn each_table_is_committed_by_one_node_and_each_node_has_some() {
    // The committer waits for three intervals, which a busy machine must not use up.
    let (mut fleet, mut cluster) = start("4s");
    fleet.sessions[0].run(&for_each_table(
        "ALTER TABLE {t} ADD w INT; UPDATE {t} SET w = v WHERE id = 1",
    ));
    fleet.sessions[1].run(&for_each_table(
        "ALTER TABLE {t} ADD w INT; DELETE FROM {t} WHERE id = 2",
    ));
    mirrors_all(&fleet);
    // These changes cancel out, so their plan makes no snapshot.
    fleet.sessions[0].run(&for_each_table(
        "BEGIN; INSERT INTO {t} (id) VALUES (9); DELETE FROM {t} WHERE id = 9; COMMIT",
    ));
    cluster.admin(&["verify", fleet.pipeline.name()]).succeeded();

    let logs = [0, 1].map(|index| cluster.nodes[index].tailrace.process.log());
    let [first, second] = logs.each_ref().map(|log| committed_tables(log));
    assert!(!first.is_empty() && !second.is_empty(), "{first:?} and {second:?}");
    assert_eq!(
        (first.union(&second).count(), first.intersection(&second).count()),
        (TABLES, 0)
    );
    assert!(!logs.concat().contains("its own node is late"));
}

#[test]
fn a_frozen_node_s_tables_go_on_and_it_spoils_nothing_when_it_wakes() {
    let (mut fleet, mut cluster) = start("500ms");
    // The second node has no vote, so the cluster goes on without it.
    cluster.nodes[1].freeze();
    for session in &mut fleet.sessions {
        session.run(&for_each_table("UPDATE {t} SET v = v + 10"));
    }
    mirrors_all(&fleet);
    cluster.nodes[1].thaw();
    for session in &mut fleet.sessions {
        session.run(&for_each_table("DELETE FROM {t} WHERE id = 1"));
    }
    mirrors_all(&fleet);
    wait_until_verified(|| cluster.admin(&["verify", fleet.pipeline.name()]));
}
