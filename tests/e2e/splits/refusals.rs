//! A successor says why it cannot prove that it would send each change once, and goes on once that is mended.

use serde_json::Value;
use testbed::{Cluster, Kafka, MySql, Pipeline, Tailrace, wait};

use super::traffic::{ROWS, Traffic};
use super::{EVEN, ODD, assert_each_change_once, entry, wait_until_running, wait_until_verified, with_shards};

#[track_caller]
fn wait_until_task_says(cluster: &mut Cluster, shard: &str, state: &str, phrase: &str) {
    wait::eventually(&format!("{shard} is {state}, and says {phrase:?}"), || {
        let tasks = cluster.list("tasks")?;
        let says = |it: &Value| it["shard"] == shard && it["state"] == state && it.to_string().contains(phrase);
        tasks.iter().any(says).then_some(()).ok_or(format!("{tasks:?}"))
    });
}

#[test]
fn a_handover_waits_for_a_copy_and_a_missing_column_and_stops_at_another_history_and_a_write_to_the_old_shard() {
    let old = MySql::start();
    let (even, odd) = (old.replica(), old.replica());
    let traffic = Traffic::start("refused", [&old, &old]);
    let database = &traffic.database;
    let pipeline = traffic
        .pipeline()
        .to(Kafka::shared())
        .set("format", "shard_key_field", true);
    let slow = pipeline.clone().set("limits", "rows_per_second", 1);
    let mut cluster = Cluster::start(1);
    cluster.apply(&with_shards(&slow, &[entry("s1", &old, &[], "")]));
    testbed::Reader::new(Kafka::shared(), &[pipeline.topic("notes")]).take(1);

    let unrelated = MySql::shared();
    let wrong = [
        entry("a", &even, &["s1"], "owner % 2 == 0"),
        entry("b", unrelated, &["s1"], ODD),
    ];
    cluster.apply(&with_shards(&slow, &wrong));
    wait_until_task_says(&mut cluster, "s1", "running", "a copy is under way");
    wait_until_task_says(&mut cluster, "a", "retrying", "waits for shard s1 to hand over");
    cluster.apply(&with_shards(&pipeline, &wrong));
    wait_until_task_says(
        &mut cluster,
        "s1",
        "running",
        "reads owner, and there is no such column",
    );
    let fitting = [entry("a", &even, &["s1"], EVEN), wrong[1].clone()];
    cluster.apply(&with_shards(&pipeline, &fitting));
    wait_until_task_says(
        &mut cluster,
        "b",
        "failed",
        "lacks transactions that were already published",
    );

    traffic.run_once_copied(&[&pipeline]);
    let halves = [entry("a", &even, &["s1"], EVEN), entry("b", &odd, &["s1"], ODD)];
    cluster.apply(&with_shards(&pipeline, &halves));
    wait_until_running(&mut cluster, &["a", "b"]);
    let back = with_shards(&pipeline, &[entry("s1", &old, &[], "")]);
    let refusal = cluster.admin(&["apply", &back.file(), "--no-check"]).failed();
    refusal.said(&["s1 has been replaced"]);
    traffic.cut_over([&even, &odd], &[&old]);

    even.run(&format!("UPDATE {database}.t SET v = -1 WHERE tenant = 1"));
    wait_until_task_says(&mut cluster, "a", "running", "reach no other shard");
    old.run(&format!("UPDATE {database}.t SET v = -1 WHERE id = 1"));
    wait_until_task_says(
        &mut cluster,
        "a",
        "failed",
        "has taken writes that this shard does not get",
    );
    cluster.apply(&with_shards(
        &pipeline,
        &[entry("a", &even, &[], EVEN), entry("b", &odd, &[], ODD)],
    ));
    wait_until_running(&mut cluster, &["a", "b"]);
    let counts = traffic.stop();
    wait_until_verified(&mut cluster, &pipeline, ROWS);
    assert_each_change_once(&pipeline, &counts, |_| "s1");
}

#[test]
fn a_postgres_shard_may_not_replace_another() {
    let pipeline = Pipeline::new("p", "public").set("source", "type", "postgres");
    let pipeline = pipeline.set("source", "database", "shop");
    let host = testbed::machine::dead_address();
    let pipeline = pipeline.with(&format!(
        "[source.shards]\na = {{ hosts = [{host:?}], replaces = ['s1'] }}"
    ));
    let refusal = Tailrace::check(&pipeline).failed();
    refusal.said(&["shard a", "cannot go on from another shard's position"]);
}
