//! Shards are split and merged as an operator would do it: by replication, a cut of the writes, and a clean-up.

mod merges;
mod refusals;
mod repeated;
mod sinks;
mod traffic;

use std::collections::BTreeMap;
use std::time::Duration;

use rand::RngExt;
use serde_json::Value;
use testbed::machine;
use testbed::{Cluster, Kafka, MySql, Pipeline, Tailrace, wait};
use traffic::{ROWS, Traffic};

const EVEN: &str = "tenant % 2 == 0";
const ODD: &str = "tenant % 2 == 1";

/// This function returns a shard's line in a list of shards.
fn entry(name: &str, server: &MySql, replaces: &[&str], condition: &str) -> String {
    let condition = match condition {
        "" => String::new(),
        _ => format!(", where = {condition:?}"),
    };
    let host = server.address();
    format!("{name} = {{ hosts = [{host:?}], replaces = {replaces:?}{condition} }}\n")
}

fn with_shards(pipeline: &Pipeline, entries: &[String]) -> Pipeline {
    pipeline.clone().with(&format!("[source.shards]\n{}", entries.concat()))
}

#[track_caller]
fn wait_until_running(cluster: &mut Cluster, shards: &[&str]) {
    cluster.wait_for_tasks(&format!("only {shards:?} run"), |tasks| {
        let is_wanted = |key: &String| shards.iter().any(|shard| key.ends_with(&format!("/{shard}")));
        let has_all = |shard: &&str| tasks.keys().any(|key| key.ends_with(&format!("/{shard}")));
        shards.iter().all(has_all)
            && tasks
                .iter()
                .all(|(key, task)| is_wanted(key) && task.state == "running")
    });
}

/// This function waits until `verify` finds so many rows of table `t` equal, and nothing else in any table.
#[track_caller]
fn wait_until_verified(cluster: &mut Cluster, pipeline: &Pipeline, rows: u64) {
    wait::eventually(&format!("{} is verified", pipeline.name()), || {
        let outcome = cluster.admin(&["verify", pipeline.name(), "--json"]);
        if !outcome.status.success() {
            return Err(outcome.stdout + &outcome.stderr);
        }
        let tables = outcome.json();
        let has_rows = |it: &Value| it["table"].as_str().unwrap().ends_with(".t") && it["equal"] == rows;
        let is_equal = tables.as_array().unwrap().iter().any(has_rows);
        is_equal.then_some(()).ok_or(tables.to_string())
    });
}

/// Each row must have been copied once, under one key, and then have had each of its updates once and in order.
#[track_caller]
fn assert_each_change_once(pipeline: &Pipeline, counts: &BTreeMap<u64, u64>, key_space: impl Fn(u64) -> &'static str) {
    let expected: u64 = counts.values().map(|count| count + 1).sum();
    let records = wait::eventually("every change has arrived", || {
        let records = Kafka::shared().read(&pipeline.topic("t"));
        let count = records.len() as u64;
        (count >= expected)
            .then_some(records)
            .ok_or(format!("{count} of {expected}"))
    });
    let mut histories = BTreeMap::<String, Vec<String>>::new();
    for record in records {
        let brief = format!(
            "{} {}",
            record.value["op"].as_str().unwrap_or("tombstone"),
            record.value["after"]["v"]
        );
        histories.entry(record.key.unwrap()).or_default().push(brief);
    }
    for (id, count) in counts {
        let key = format!(r#"{{"id":{id},"__shard":"{}"}}"#, key_space(*id));
        let history = Vec::from_iter((0..=*count).map(|v| format!("{} {v}", if v == 0 { "r" } else { "u" })));
        assert_eq!(
            histories.remove(&key),
            Some(history),
            "{key} of {:?}",
            histories.keys().next()
        );
    }
    assert_eq!(histories, BTreeMap::new());
}

#[test]
fn a_split_under_load_and_a_merge_back_send_each_change_once_and_in_order_through_kills() {
    let old = MySql::start();
    let (even, odd) = (old.replica(), old.replica());
    let traffic = Traffic::start("split", [&old, &old]);
    let path = machine::scratch("topology").join("shards.toml");
    machine::write(&path, entry("s1", &old, &[], ""));
    let pipeline = traffic
        .pipeline()
        .to(Kafka::shared())
        .set("source.topology", "type", "file");
    let pipeline = pipeline.set("source.topology", "path", path.to_str().unwrap());
    let mut cluster = Cluster::start(3);
    cluster.apply(&pipeline);
    traffic.run_once_copied(&[&pipeline]);

    let owner = cluster.settled(1).into_values().next().unwrap().node;
    let owner = cluster.nodes.iter().position(|node| node.id == owner).unwrap();
    // The predecessor's node stops with a transaction that may be open, and is gone before it can hand over.
    cluster.nodes[owner].freeze();
    machine::write(
        &path,
        entry("a", &even, &["s1"], EVEN) + &entry("b", &odd, &["s1"], ODD),
    );
    wait_until_running(&mut cluster, &["a", "b"]);
    cluster.nodes[owner].thaw();
    traffic.wait_for_more();

    traffic.cut_over([&even, &odd], &[&old]);
    traffic.clean_up([&even, &odd]);
    let victim = (owner + 1) % 3;
    cluster.nodes[victim].kill();
    traffic.wait_for_more();
    cluster.nodes[victim].start_again();
    wait_until_running(&mut cluster, &["a", "b"]);
    traffic.paused(|| wait_until_verified(&mut cluster, &pipeline, ROWS));
    let purge = cluster.admin(&["purge", pipeline.name(), "--shard", "s1", "--yes"]);
    purge.failed();

    let merged = traffic.replica_of_both([&even, &odd]);
    machine::write(&path, entry("m", &merged, &["a", "b"], ""));
    wait_until_running(&mut cluster, &["m"]);
    traffic.wait_for_more();
    traffic.cut_over([&merged, &merged], &[&even, &odd]);
    traffic.wait_for_more();
    let counts = traffic.stop();
    wait_until_verified(&mut cluster, &pipeline, ROWS);
    assert_each_change_once(&pipeline, &counts, |_| "s1");
}

#[test]
#[ignore = "it starts servers of its own, so `./dev long` runs it"]
fn a_shard_stays_as_one_half_though_each_run_is_killed_and_forgets_all_but_the_sink() {
    let old = MySql::start();
    let odd = old.replica();
    let traffic = Traffic::start("stays", [&old, &old]);
    let pipeline = traffic
        .pipeline()
        .to(Kafka::shared())
        .set("format", "shard_key_field", true);
    let whole = Tailrace::run(&with_shards(&pipeline, &[entry("s1", &old, &[], "")]));
    traffic.run_once_copied(&[&pipeline]);
    drop(whole);

    let halves = with_shards(
        &pipeline,
        &[entry("s1", &old, &[], EVEN), entry("s2", &odd, &["s1"], ODD)],
    );
    let mut random = machine::seeded();
    let mut kill_after = |tailrace: &mut Tailrace, line: &str| {
        tailrace.logged(line);
        std::thread::sleep(Duration::from_millis(random.random_range(0..300)));
        tailrace.process.kill();
    };
    // Until both halves have a checkpoint, the place of the handover is only in the data folder.
    let mut tailrace = Tailrace::run(&halves);
    for line in ["taking the task", "handed its checkpoint over", "taking the task"] {
        kill_after(&mut tailrace, line);
        tailrace.start_again();
    }
    wait::until("both halves have a checkpoint", || {
        tailrace.admin(&["verify", pipeline.name()]).status.success()
    });
    tailrace.process.kill();
    kill_after(&mut Tailrace::run(&halves), "handed its checkpoint over");

    traffic.cut_over([&old, &odd], &[&old]);
    traffic.clean_up([&old, &odd]);
    traffic.wait_for_more();
    let counts = traffic.stop();
    Tailrace::catch_up(&halves);
    let as_before = with_shards(&pipeline, &[entry("s1", &old, &[], "")]);
    let refusal = Tailrace::try_catch_up(&as_before).failed();
    refusal.said(&["its checkpoint is of another `where`"]);
    assert_each_change_once(&pipeline, &counts, |_| "s1");
}

#[test]
#[ignore = "it starts servers of its own, so `./dev long` runs it"]
fn a_mariadb_shard_is_split_too() {
    let old = MySql::start_mariadb(&[]);
    let odd = old.replica();
    let traffic = Traffic::start("maria", [&old, &old]);
    let pipeline = traffic
        .pipeline()
        .to(Kafka::shared())
        .set("format", "shard_key_field", true);
    let mut cluster = Cluster::start(1);
    cluster.apply(&with_shards(&pipeline, &[entry("s1", &old, &[], "")]));
    traffic.run_once_copied(&[&pipeline]);
    let halves = [entry("a", &old, &["s1"], EVEN), entry("b", &odd, &["s1"], ODD)];
    cluster.apply(&with_shards(&pipeline, &halves));
    wait_until_running(&mut cluster, &["a", "b"]);
    traffic.cut_over([&old, &odd], &[&old]);
    traffic.clean_up([&old, &odd]);
    traffic.wait_for_more();
    let counts = traffic.stop();
    wait_until_verified(&mut cluster, &pipeline, ROWS);
    assert_each_change_once(&pipeline, &counts, |_| "s1");
}
