//! These tests read the topics with librdkafka, and Avro with Confluent's client.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;
use std::process::{Command, Stdio};

use testbed::machine::unique;
use testbed::{Cluster, Kafka, MySql, Pipeline, Registry, Tailrace};

use super::{Fleet, assert_nothing_is_left, items, purge, stored_state, wait_until_streaming};
use crate::folding::{folded, wait_until_equal};
use crate::scene::{briefs, small_table};

const SECOND: [&str; 3] = ["--shard", "s2", "--yes"];

fn rows(pipeline: &Pipeline, table: &str) -> Vec<String> {
    Vec::from_iter(folded(pipeline, table, "id, v").iter().map(|row| row.join(" ")))
}

/// This function returns the keys that a compaction of the topic would keep.
fn live_keys(topic: &str) -> BTreeSet<String> {
    let mut keys = BTreeSet::new();
    for record in Kafka::shared().read(topic) {
        match record.value.is_null() {
            true => keys.remove(&record.key.unwrap()),
            false => keys.insert(record.key.unwrap()),
        };
    }
    keys
}

fn answering(cluster: &Cluster, node: usize, pipeline: &Pipeline, answer: &str) -> Option<i32> {
    let mut command = Command::new(testbed::tailrace::binary());
    command.args(["purge", pipeline.name(), "--cluster", &cluster.nodes[node].address]);
    let streams = command
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::null());
    let mut child = streams.spawn().unwrap();
    writeln!(child.stdin.take().unwrap(), "{answer}").unwrap();
    child.wait().unwrap().code()
}

#[test]
fn a_deleted_pipeline_is_purged_once_confirmed_and_then_starts_afresh_and_ends_equal() {
    let (kafka, (mut session, pipeline)) = (Kafka::shared(), small_table(MySql::shared()));
    let (pipeline, mut cluster) = (pipeline.to(kafka), Cluster::start(3));
    session.run("INSERT INTO t VALUES (1, 1), (2, 2)");
    cluster.apply(&pipeline);
    wait_until_streaming(&mut cluster, &pipeline, 1);
    purge(&mut cluster, &pipeline, &["--yes"])
        .failed()
        .said(&["exists", "tailrace delete"]);
    cluster.admin(&["delete", pipeline.name()]).succeeded();

    let (topic, follower) = (pipeline.checkpoint_topic(), cluster.follower());
    let before = kafka.read(&topic);
    let unconfirmed = cluster.admin(&["purge", pipeline.name()]).failed();
    unconfirmed.said(&[
        "Would remove",
        &format!("checkpoints in topic {topic}: 1"),
        "nothing was removed",
    ]);
    assert_eq!(answering(&cluster, follower, &pipeline, "yes"), Some(1));
    assert_eq!(kafka.read(&topic), before);
    assert!(stored_state(&mut cluster).contains(pipeline.database()));

    assert_eq!(answering(&cluster, follower, &pipeline, pipeline.name()), Some(0));
    assert!(!kafka.topics().contains(&topic));
    assert!(!stored_state(&mut cluster).contains(pipeline.database()));
    assert_eq!(briefs(kafka, &pipeline.topic("t")), ["r0", "r1", "r2"]);
    cluster.admin(&["audit"]).succeeded().said(&["purge"]);
    assert_nothing_is_left(&mut cluster, &pipeline, &[]);

    session.run("DELETE FROM t WHERE id = 1; INSERT INTO t VALUES (3, 3)");
    cluster.apply(&pipeline);
    wait_until_equal(&pipeline, &mut session, "t", "id, v");
    assert_eq!(briefs(kafka, &pipeline.topic("t"))[3..], ["r0", "r2", "r3", "d1"]);
    wait_until_streaming(&mut cluster, &pipeline, 1);
}

#[test]
fn in_a_shared_topic_a_purge_spares_a_pipeline_of_a_longer_name_and_one_that_was_taken_over() {
    let (kafka, (mut session, first)) = (Kafka::shared(), small_table(MySql::shared()));
    let topic = unique("checkpoints");
    let sharing = |name: &str| {
        let pipeline = Pipeline::new(name, first.database()).from(&[MySql::shared()]);
        pipeline.to(kafka).set("sink", "checkpoint_topic", &*topic)
    };
    let [short, long] = [first.name().to_owned(), format!("{}2", first.name())].map(|name| sharing(&name));
    let (mut cluster, mut successor) = (Cluster::start(1), Cluster::start(1));
    for pipeline in [&short, &long] {
        cluster.apply(pipeline);
        wait_until_streaming(&mut cluster, pipeline, 1);
        cluster.admin(&["delete", pipeline.name()]).succeeded();
    }
    successor.apply(&long);
    session.run("INSERT INTO t VALUES (1, 1)");
    wait_until_equal(&long, &mut session, "t", "id, v");

    let mut expected = live_keys(&topic);
    let count = expected.len();
    expected.retain(|key| !key.starts_with(&format!("{}/", short.name())));
    assert_eq!(count - expected.len(), 3, "a checkpoint, a page and a writer");
    purge(&mut cluster, &short, &["--yes"]).succeeded();
    assert_eq!(live_keys(&topic), expected);

    let purged = purge(&mut cluster, &long, &["--yes"]).succeeded();
    assert!(items(&purged, "kept", "checkpoints of cluster")[0].contains("taken the pipeline over"));
    successor.admin(&["pause", long.name()]).succeeded();
    session.run("INSERT INTO t VALUES (2, 2)");
    successor.admin(&["resume", long.name()]).succeeded();
    wait_until_equal(&long, &mut session, "t", "id, v");
    assert_eq!(briefs(kafka, &long.topic("t")), ["r0", "c1", "c2"]);
}

#[test]
fn a_retired_shard_s_rows_go_without_its_server_though_the_first_purge_fails_halfway() {
    let (kafka, mut fleet, mut cluster) = (Kafka::shared(), Fleet::new([&[1, 2], &[1, 3]]), Cluster::start(1));
    for session in &mut fleet.sessions {
        session.run("CREATE TABLE keyless (v INT); INSERT INTO keyless VALUES (7), (7)");
    }
    fleet.sessions[1].run("CREATE TABLE unlike (id INT PRIMARY KEY, v INT); INSERT INTO unlike VALUES (9, 2)");
    let pipeline = fleet.first_alone.clone().to(kafka);
    let pipeline = &pipeline.set("format", "shard_key_field", true);
    fleet.run_and_retire(&mut cluster, pipeline);
    let advice = format!("`tailrace purge {} --shard s2`", pipeline.name());
    cluster.admin(&["verify", pipeline.name()]).said(&[&advice]);
    let present = purge(&mut cluster, pipeline, &["--shard", "s1", "--yes"]);
    present.failed().said(&["still in pipeline"]);
    let preview = purge(&mut cluster, pipeline, &["--shard", "s2", "--dry-run"]).succeeded();
    assert_eq!(items(&preview, "would_remove", "rows of table"), ["2", "2", "1"]);
    assert_eq!(rows(pipeline, "t"), ["1 1", "1 2", "2 1", "3 2"]);

    kafka.set_topic_settings(&pipeline.topic("unlike"), &[("max.message.bytes", "200")]);
    let halfway = purge(&mut cluster, pipeline, &SECOND);
    assert_eq!(halfway.status.code(), Some(4), "{halfway}");
    assert_eq!(items(&halfway, "left", ".unlike").len(), 1, "{halfway}");
    kafka.set_topic_settings(&pipeline.topic("unlike"), &[("max.message.bytes", "1000000")]);
    let rest = purge(&mut cluster, pipeline, &SECOND).succeeded();
    assert_eq!(items(&rest, "removed", ""), ["1"], "{rest}");
    assert_nothing_is_left(&mut cluster, pipeline, &SECOND[..2]);

    assert_eq!(rows(pipeline, "t"), ["1 1", "2 1"]);
    assert!(rows(pipeline, "unlike").is_empty());
    let records = kafka.read(&pipeline.topic("t"));
    assert_eq!(
        records.iter().filter(|it| it.value.is_null()).count(),
        2,
        "each delete has a tombstone"
    );
    let keyless = kafka.read(&pipeline.topic("keyless"));
    let deletes = keyless.iter().map(|it| &it.value).filter(|it| it["op"] == "d");
    let deletes = Vec::from_iter(deletes.map(|it| format!("{} {}", it["source"]["shard"], it["before"]["v"])));
    assert_eq!(deletes, ["\"s2\" 7"; 2]);
    assert!(
        live_keys(&pipeline.checkpoint_topic())
            .iter()
            .all(|key| !key.contains("/s2"))
    );
    cluster.admin(&["verify", pipeline.name()]).succeeded();

    fleet.second.set_refusing(false);
    cluster.apply(&fleet.with_second(pipeline));
    wait_until_streaming(&mut cluster, pipeline, 2);
    assert_eq!(rows(pipeline, "t"), ["1 1", "1 2", "2 1", "3 2"]);
}

#[test]
fn where_keys_name_no_shard_a_purge_needs_a_pause_and_spares_each_key_that_a_present_shard_has() {
    let (mut fleet, mut cluster) = (Fleet::new([&[1], &[2, 3, 4]]), Cluster::start(1));
    let pipeline = &fleet.first_alone.clone().to(Kafka::shared());
    let pipeline = &pipeline.clone().set("format", "shard_key_field", false);
    fleet.run_and_retire(&mut cluster, pipeline);
    // Row 2 moves to the first shard. Row 3 is there too, and the topic shows no record of that, as after a compaction.
    fleet.sessions[0].run("INSERT INTO t VALUES (2, 1); SET sql_log_bin = 0; INSERT INTO t VALUES (3, 1)");
    testbed::wait::until("the row has moved", || {
        rows(pipeline, "t") == ["1 1", "2 1", "3 2", "4 2"]
    });

    purge(&mut cluster, pipeline, &SECOND)
        .failed()
        .said(&["tailrace pause"]);
    assert!(!cluster.admin(&["audit"]).succeeded().stdout.contains(" purge "));
    cluster.admin(&["pause", pipeline.name()]).succeeded();
    let purged = purge(&mut cluster, pipeline, &SECOND).succeeded();
    assert_eq!(rows(pipeline, "t"), ["1 1", "2 1", "3 2"]);
    assert!(items(&purged, "kept", "1 rows of table")[0].contains("tailrace copy"));
    cluster.admin(&["resume", pipeline.name()]).succeeded();
    cluster
        .admin(&["copy", pipeline.name(), &format!("{}.t", pipeline.database())])
        .succeeded();
    wait_until_equal(pipeline, &mut fleet.sessions[0], "t", "id, v");
}

#[test]
fn the_deletes_of_a_retired_shard_are_avro_where_its_rows_are() {
    let (fleet, mut cluster) = (Fleet::new([&[1], &[1]]), Cluster::start(1));
    let pipeline = &Registry::shared().take(fleet.first_alone.clone().to(Kafka::shared()));
    fleet.run_and_retire(&mut cluster, pipeline);
    purge(&mut cluster, pipeline, &SECOND).succeeded();
    let records = Registry::shared().read(Kafka::shared(), &pipeline.topic("t"));
    let row = records.iter().find(|it| it["value"]["after"]["v"] == 2).unwrap();
    let of_key = Vec::from_iter(
        records
            .iter()
            .filter(|it| it["key"] == row["key"])
            .map(|it| &it["value"]),
    );
    assert_eq!((records.len(), of_key.len()), (4, 3), "{records:?}");
    assert!(
        of_key[1]["op"] == "d" && of_key[1]["before"]["v"] == 2 && of_key[2].is_null(),
        "{of_key:?}"
    );
}

#[test]
fn the_rows_that_a_successor_has_inherited_are_not_purged() {
    let (fleet, mut cluster) = (Fleet::new([&[1], &[1]]), Cluster::start(1));
    let first_alone = fleet.first_alone.clone().to(Kafka::shared());
    cluster.apply(&fleet.with_second(&first_alone));
    wait_until_streaming(&mut cluster, &first_alone, 2);
    let address = MySql::shared_pair()[1].address();
    let successor = format!("[source.shards.s3]\nhosts = [\"{address}\"]\nreplaces = [\"s2\"]");
    let pipeline = &first_alone.clone().with(&successor);
    cluster.apply(pipeline);
    cluster.wait_for_tasks("s3 has taken over", |tasks| {
        tasks.keys().all(|key| !key.ends_with("/s2"))
    });
    wait_until_streaming(&mut cluster, pipeline, 2);
    purge(&mut cluster, pipeline, &SECOND)
        .failed()
        .said(&["shard s3", "inherited"]);
    assert_eq!(rows(pipeline, "t"), ["1 1", "1 2"]);

    cluster.apply(&first_alone);
    wait_until_streaming(&mut cluster, pipeline, 1);
    purge(&mut cluster, pipeline, &["--shard", "s3", "--yes"]).succeeded();
    assert_eq!(rows(pipeline, "t"), ["1 1"]);
    let keys = live_keys(&pipeline.checkpoint_topic());
    assert!(
        keys.iter().all(|key| !key.contains("/s2") && !key.contains("/s3")),
        "{keys:?}"
    );
}

#[test]
fn a_shard_that_another_writer_has_taken_over_is_not_purged() {
    let (fleet, mut cluster) = (Fleet::new([&[1], &[1]]), Cluster::start(1));
    let pipeline = &fleet.first_alone.clone().to(Kafka::shared());
    fleet.run_and_retire(&mut cluster, pipeline);
    fleet.second.set_refusing(false);
    Tailrace::catch_up(&fleet.with_second(pipeline));
    purge(&mut cluster, pipeline, &SECOND)
        .failed()
        .said(&["`tailrace run`", "writes shard s2"]);
    assert_eq!(rows(pipeline, "t"), ["1 1", "1 2"]);
    assert!(live_keys(&pipeline.checkpoint_topic()).contains(&format!("{}/s2", pipeline.name())));
}

#[test]
fn flattened_rows_of_several_transactions_and_partitions_each_get_one_tombstone() {
    let (kafka, ids) = (Kafka::shared(), Vec::from_iter(1..=11_000));
    let (fleet, mut cluster) = (Fleet::new([&[1], &ids]), Cluster::start(1));
    let pipeline = &fleet.first_alone.clone().to(kafka).with("[format.flatten]");
    kafka.create_topic(&pipeline.topic("t"), 3, &[("cleanup.policy", "compact")]);
    fleet.run_and_retire(&mut cluster, pipeline);
    let purged = purge(&mut cluster, pipeline, &SECOND).succeeded();
    assert_eq!(items(&purged, "removed", "rows"), ["11000"]);
    let mut of_keys = BTreeMap::<_, Vec<_>>::new();
    for record in kafka.read(&pipeline.topic("t")) {
        let of_key = of_keys.entry((record.partition, record.key)).or_default();
        of_key.push(record.value["v"].as_u64());
    }
    let count = |values: &[Option<u64>]| of_keys.values().filter(|it| *it == values).count();
    assert_eq!(
        (count(&[Some(1)]), count(&[Some(2), None]), of_keys.len()),
        (1, 11_000, 11_001)
    );
}
