//! Shards come and go with a file or with ZooKeeper, and a list that cannot be trusted removes nothing.

use std::fs;

use serde_json::json;
use testbed::cluster::{Tasks, moved};
use testbed::{Audit, Cluster, Kafka, Load, MySql, Record, ZooKeeper, machine, wait};

/// This function waits until the one pipeline has a warning or has none, and gives its tasks.
#[track_caller]
fn tasks_once_warned(cluster: &mut Cluster, warned: bool) -> Tasks {
    wait::eventually(&format!("the pipeline's having a warning is {warned}"), || {
        let pipeline = cluster.list("pipelines")?.remove(0);
        let has_warning = pipeline["warnings"]
            .as_array()
            .is_some_and(|warnings| !warnings.is_empty());
        if has_warning == warned {
            Ok(())
        } else {
            Err(pipeline.to_string())
        }
    });
    cluster.wait_for_tasks("the cluster answers", |_| true)
}

#[test]
fn tasks_follow_a_file_and_a_shard_that_returns_carries_on() {
    let (servers, kafka) = (MySql::shared_pair(), Kafka::shared());
    let mut load = Load::create("listed", &servers, 100);
    let path = machine::scratch("topology").join("shards.toml");
    let [s1, s2] = [0, 1].map(|index| format!("s{} = [\"{}\"]\n", index + 1, servers[index].address()));
    machine::write(&path, &s1);
    let pipeline = load.pipeline().to(kafka).set("source.topology", "type", "file");
    let pipeline = pipeline.set("source.topology", "path", path.to_str().unwrap());
    let (mut cluster, audit) = (Cluster::start(1), Audit::start(kafka, &pipeline));
    cluster.apply(&pipeline);
    load.start();
    let one = cluster.settled(1);

    machine::write(&path, format!("{s1}{s2}"));
    let two = cluster.settled(2);
    assert_eq!(moved(&one, &two), [format!("{}/s2", pipeline.name())]);
    audit.wait_for_fresh_changes(&["s1", "s2"]);
    load.mark();

    for spoil in [|path| machine::write(path, ""), |path| fs::remove_file(path).unwrap()] {
        spoil(&path);
        assert_eq!(tasks_once_warned(&mut cluster, true), two);
        audit.wait_for_fresh_changes(&["s1", "s2"]);
        machine::write(&path, format!("{s1}{s2}"));
        assert_eq!(tasks_once_warned(&mut cluster, false), two);
    }

    machine::write(&path, &s1);
    assert_eq!(cluster.settled(1), one);
    machine::write(&path, format!("{s1}{s2}"));
    audit.wait_for_fresh_changes(&["s1", "s2"]);
    audit.verify(&mut load);
    let is_named = |record: &Record| record.key.as_ref().unwrap().contains("__shard");
    assert!(
        kafka.read(&pipeline.topic("accounts")).iter().all(is_named),
        "a topology's first shard is in keys too"
    );
}

#[test]
fn tasks_follow_zookeeper_and_outlast_its_absence() {
    let (servers, kafka, mut zookeeper) = (MySql::shared_pair(), Kafka::shared(), ZooKeeper::start());
    let mut load = Load::create("kept", &servers, 100);
    let shard = |index: usize| json!({"mysql": {"primary": servers[index].address()}}).to_string();
    zookeeper.put("/fleet/shards/s1", &shard(0));
    let pipeline = load
        .pipeline()
        .to(kafka)
        .set("source.topology", "type", "zookeeper")
        .set("source.topology", "servers", zookeeper.address())
        .set("source.topology", "path", "/fleet/shards")
        .set("source.topology", "host_fields", ["mysql.primary"])
        .set("source.topology", "timeout", "2s");
    let (mut cluster, audit) = (Cluster::start(1), Audit::start(kafka, &pipeline));
    cluster.apply(&pipeline);
    load.start();
    let one = cluster.settled(1);
    zookeeper.put("/fleet/shards/s2", &shard(1));
    let two = cluster.settled(2);
    audit.wait_for_fresh_changes(&["s1", "s2"]);
    load.mark();

    zookeeper.kill();
    assert_eq!(tasks_once_warned(&mut cluster, true), two);
    audit.wait_for_fresh_changes(&["s1", "s2"]);
    audit.verify(&mut load);

    zookeeper.start_again();
    assert_eq!(tasks_once_warned(&mut cluster, false), two);
    zookeeper.delete("/fleet/shards/s2");
    assert_eq!(cluster.settled(1), one);
}
