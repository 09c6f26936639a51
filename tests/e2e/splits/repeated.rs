//! A half is split again, and a shard that cannot take over is copied instead.

use std::time::Duration;

use rand::RngExt;
use testbed::lake::Lake;
use testbed::{Cluster, Kafka, MySql, Pipeline, machine};

use super::traffic::{ROWS, Traffic};
use super::{EVEN, ODD, assert_each_change_once, entry, wait_until_running, wait_until_verified, with_shards};

#[test]
#[ignore = "it starts servers of its own, so `./dev long` runs it"]
fn a_half_is_split_again_while_its_node_is_killed_at_random_moments() {
    let old = MySql::start();
    let odd = old.replica();
    let traffic = Traffic::start("again", [&old, &old]);
    let lake = Lake::folder();
    let records = traffic
        .pipeline()
        .to(Kafka::shared())
        .set("format", "shard_key_field", true);
    let pipelines = [records.clone(), lake.take(traffic.pipeline(), "upsert")];
    let mut cluster = Cluster::start(1);
    let mut random = machine::seeded();
    let mut list = |cluster: &mut Cluster, entries: &[String], shards: &[&str]| {
        for pipeline in &pipelines {
            cluster.apply(&with_shards(pipeline, entries));
        }
        for _ in 0..3 {
            std::thread::sleep(Duration::from_millis(random.random_range(0..500)));
            cluster.nodes[0].kill();
            cluster.nodes[0].start_again();
            cluster.nodes[0].tailrace.logged("taking the task");
        }
        wait_until_running(cluster, shards);
        for pipeline in &pipelines {
            traffic.paused(|| wait_until_verified(cluster, pipeline, ROWS));
        }
    };
    list(&mut cluster, &[entry("s1", &old, &[], "")], &["s1"]);
    traffic.run_once_copied(&[&records]);
    let second = entry("b", &odd, &["s1"], ODD);
    list(
        &mut cluster,
        &[entry("a", &old, &["s1"], EVEN), second.clone()],
        &["a", "b"],
    );
    traffic.cut_over([&old, &odd], &[&old]);
    traffic.clean_up([&old, &odd]);
    let quarters = [
        entry("a", &old, &[], "tenant % 4 == 0"),
        entry("c", &old, &["a"], "tenant % 4 == 2"),
        second,
    ];
    list(&mut cluster, &quarters, &["a", "b", "c"]);
    traffic.wait_for_more();
    let counts = traffic.stop();
    let rows = Vec::from_iter(counts.iter().map(|(id, v)| format!("s1 {id} {v}")));
    lake.table(&traffic.database, "t").wait_for(
        "SELECT _shard, id, v FROM t ORDER BY id",
        &Vec::from_iter(rows.iter().map(String::as_str)),
    );
    assert_each_change_once(&records, &counts, |_| "s1");
}

#[test]
#[ignore = "it starts servers of its own, so `./dev long` runs it"]
fn a_shard_with_another_history_is_copied_into_its_part_of_the_key_space() {
    let (old, other) = (MySql::start(), MySql::start());
    let table = "CREATE TABLE t (id INT PRIMARY KEY, tenant INT NOT NULL, v INT); INSERT INTO t VALUES";
    old.create_database("moved")
        .run(&format!("{table} (1, 1, 0), (2, 2, 0), (3, 3, 0)"));
    other
        .create_database("moved")
        .run(&format!("{table} (1, 1, 5), (5, 5, 0)"));
    let lake = Lake::folder();
    let pipeline = lake.take(Pipeline::new(&machine::unique("p"), "moved"), "upsert");
    let mut cluster = Cluster::start(1);
    cluster.apply(&with_shards(&pipeline, &[entry("s1", &old, &[], "")]));
    wait_until_verified(&mut cluster, &pipeline, 3);

    let halves = [entry("a", &old, &["s1"], EVEN), entry("b", &other, &["s1"], ODD)];
    cluster.apply(&with_shards(&pipeline, &halves));
    cluster.wait_for_tasks("b has failed", |tasks| {
        tasks.values().any(|task| task.state == "failed")
    });
    cluster.admin(&["copy", pipeline.name(), "--shard", "b"]).succeeded();
    let query = "SELECT _shard, id, v FROM t ORDER BY id";
    lake.table("moved", "t")
        .wait_for(query, &["s1 1 5", "s1 2 0", "s1 5 0"]);
}
