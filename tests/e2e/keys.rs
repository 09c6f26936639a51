//! Keys across shards, and edits that change keys.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use testbed::machine::unique;
use testbed::mysql::Session;
use testbed::{Cluster, Kafka, MySql, Pipeline, Tailrace, wait};

use crate::scene::briefs;

/// This function makes two shards that each have the id 1, with their number as `v`; and a pipeline of neither.
fn shards_with_the_same_id() -> ([Session; 2], Pipeline) {
    let database = unique("ids");
    let mut sessions = MySql::shared_pair().map(|server| server.create_database(&database));
    for (v, session) in (1..).zip(&mut sessions) {
        session.run(&format!(
            "CREATE TABLE t (id INT PRIMARY KEY, v INT NOT NULL); INSERT INTO t VALUES (1, {v})"
        ));
    }
    (
        sessions,
        Pipeline::new(&unique("p"), &database)
            .to(Kafka::shared())
            .set("sink.topics", "partitions", 3),
    )
}

fn of_first_shard(pipeline: &Pipeline) -> Pipeline {
    pipeline.clone().from(&MySql::shared_pair()[..1])
}

fn of_both_shards(pipeline: &Pipeline) -> Pipeline {
    pipeline.clone().from(&MySql::shared_pair())
}

/// Each key's text and `v`, as compaction would leave them.
fn compacted(topic: &str) -> Value {
    let records = Kafka::shared().read(topic).into_iter();
    let newest: BTreeMap<_, _> = records
        .map(|record| (record.key.expect("a key"), record.value))
        .collect();
    newest
        .into_iter()
        .filter(|(_, value)| !value.is_null())
        .map(|(key, it)| (key, it["after"]["v"].clone()))
        .collect()
}

fn key(id: u32, shard: &str) -> String {
    format!(r#"{{"id":{id},"__shard":"{shard}"}}"#)
}

#[test]
fn shards_that_reuse_ids_keep_all_their_rows_and_a_row_that_moves_stays() {
    let ([mut first, mut second], unsharded) = shards_with_the_same_id();
    let (pipeline, topic) = (of_both_shards(&unsharded), unsharded.topic("t"));
    first.run("INSERT INTO t VALUES (2, 1)");
    Tailrace::catch_up(&pipeline);
    second.run("INSERT INTO t VALUES (2, 2)");
    Tailrace::catch_up(&pipeline);
    first.run("DELETE FROM t WHERE id = 2");
    Tailrace::catch_up(&pipeline);
    assert_eq!(
        compacted(&topic),
        json!({ key(1, "s1"): 1, key(1, "s2"): 2, key(2, "s2"): 2 })
    );

    let mut tailrace = Tailrace::run(&pipeline);
    tailrace.admin(&["verify", pipeline.name()]).succeeded();
    assert!(
        !tailrace
            .admin(&["status"])
            .succeeded()
            .stdout
            .contains("shard_key_field")
    );
    tailrace.stop();

    // The layout outlasts an edit down to one shard, and a shard that has no checkpoint finds it.
    Tailrace::catch_up(&unsharded.shard("s3", &[MySql::shared_pair()[0].address()]));
    assert_eq!(compacted(&topic)[key(1, "s3")], 1);
}

#[test]
fn an_edit_that_brings_the_second_shard_must_choose_and_new_keys_replace_the_old() {
    let (_sessions, unsharded) = shards_with_the_same_id();
    let (one, two, topic) = (
        of_first_shard(&unsharded),
        of_both_shards(&unsharded),
        unsharded.topic("t"),
    );
    Tailrace::catch_up(&one);
    Tailrace::try_catch_up(&two)
        .failed()
        .said(&["has had one shard", "format.shard_key_field"]);
    assert_eq!(compacted(&topic), json!({ r#"{"id":1}"#: 1 }));

    let mut cluster = Cluster::start(1);
    cluster.apply(&one);
    cluster
        .admin(&["apply", &two.file()])
        .failed()
        .said(&["has had one shard", "format.shard_key_field"]);
    cluster.apply(&two.set("format", "shard_key_field", true));
    let expected = json!({ key(1, "s1"): 1, key(1, "s2"): 2 });
    wait::eventually("every row has its new key alone", || {
        let found = compacted(&topic);
        if found == expected {
            Ok(())
        } else {
            Err(found.to_string())
        }
    });
}

#[test]
fn a_pipeline_of_an_earlier_release_keeps_its_keys_and_is_asked_to_choose() {
    let (kafka, ([_, mut second], unsharded)) = (Kafka::shared(), shards_with_the_same_id());
    let (pipeline, topic) = (of_both_shards(&unsharded), unsharded.topic("t"));
    let declared = pipeline.clone().set("format", "shard_key_field", false);
    second.run("UPDATE t SET id = 2");
    Tailrace::catch_up(&declared);
    // Release 0.2.0 wrote no header, and only these fields.
    let checkpoints = kafka
        .read(&pipeline.checkpoint_topic())
        .into_iter()
        .filter(|record| record.value["version"].is_u64());
    for (key, value) in BTreeMap::from_iter(checkpoints.map(|record| (record.key.unwrap(), record.value))) {
        let earlier = json!({ "version": 1, "reset": null, "position": value["position"] });
        kafka.write_keyed(&pipeline.checkpoint_topic(), &key, &earlier.to_string());
    }

    second.run("INSERT INTO t VALUES (3, 2)");
    Tailrace::catch_up(&pipeline);
    let mut tailrace = Tailrace::run(&pipeline);
    wait::until("status asks", || {
        tailrace.admin(&["status"]).stdout.contains("format.shard_key_field")
    });
    tailrace.stop();
    assert!(!Tailrace::catch_up(&declared).stderr.contains("shard_key_field"));
    assert_eq!(
        compacted(&topic),
        json!({ r#"{"id":1}"#: 1, r#"{"id":2}"#: 2, r#"{"id":3}"#: 2 })
    );
    assert_eq!(
        kafka.read(&topic).len(),
        3,
        "neither the upgrade nor the choice sends a row again"
    );
}

#[test]
fn an_edit_of_key_rules_key_schemas_or_routes_moves_every_row_and_another_edit_none() {
    let (kafka, (_sessions, unsharded)) = (Kafka::shared(), shards_with_the_same_id());
    let (pipeline, topic) = (of_first_shard(&unsharded), unsharded.topic("t"));
    Tailrace::catch_up(&pipeline);
    Tailrace::catch_up(&pipeline.clone().set("format", "transactions", true));
    assert_eq!(briefs(kafka, &topic), ["r1"]);

    let pipeline = pipeline.with("[[format.keys]]\ntables = ['*.t']\ncolumns = ['v', 'id']");
    Tailrace::catch_up(&pipeline);
    assert_eq!(compacted(&topic), json!({ r#"{"v":1,"id":1}"#: 1 }));

    Tailrace::catch_up(&pipeline.clone().set("format", "key_schemas", true));
    let keys: Vec<_> = compacted(&topic).as_object().unwrap().keys().cloned().collect();
    assert!(
        keys.len() == 1 && keys[0].ends_with(r#""payload":{"v":1,"id":1}}"#),
        "{keys:?}"
    );

    let routed = unique("routed");
    Tailrace::catch_up(&pipeline.with(&format!("[[format.routes]]\nregex = '.*'\ntopic = '{routed}'")));
    assert_eq!(briefs(kafka, &routed), ["r1"]);
}
