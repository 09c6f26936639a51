//! These tests cover what bounds a pipeline, and whether `status` and `check` say so.

use std::collections::HashSet;
use std::time::Duration;

use serde_json::json;
use testbed::kinesis::LIMITS;
use testbed::mysql::numbers;
use testbed::{Tailrace, wait};

use super::{Scene, comes_to_say};

#[test]
fn status_names_the_source_a_hot_key_and_too_few_shards() {
    let mut scene = Scene::new(1, 1);
    scene
        .stream
        .gate
        .set(|conditions| conditions.round_trip = Duration::from_millis(100));
    let mut tailrace = scene.run(1);
    comes_to_say(&mut tailrace, "status", &["limited by source"]);

    scene.session.run(&"UPDATE t SET v = v + 1;".repeat(300));
    comes_to_say(
        &mut tailrace,
        "status",
        &["limited by hot key", ".t wait behind the partition key \"1\""],
    );
    scene
        .stream
        .gate
        .set(|conditions| conditions.round_trip = Duration::ZERO);
    tailrace.wait_for_rows(301);

    // By their commit times, 4 MB come in each second, for a minute. One shard takes 1 MB.
    scene.session.run("ALTER TABLE t ADD pad TEXT");
    for step in 0..120 {
        scene.session.run(&format!(
            "SET original_commit_timestamp = 1700000000000000 + {step} * 125000, timestamp = 1700000000 + {step} / 8;
             INSERT INTO t SELECT 2 + {step} * 10 + n, 0, REPEAT('x', 50000) FROM {}",
            numbers(10)
        ));
    }
    let said = comes_to_say(
        &mut tailrace,
        "status",
        &["limited by too few shards", "this load needs about"],
    );
    let needed: u32 = said
        .split("needs about ")
        .nth(1)
        .unwrap()
        .split(' ')
        .next()
        .unwrap()
        .parse()
        .unwrap();
    assert!(needed >= 4, "{said}");
    let status = tailrace.admin(&["status", "--json"]).json();
    assert!(
        status["bottlenecks"][scene.pipeline.name()]["kind"].is_string(),
        "{status}"
    );
}

#[test]
fn status_names_a_round_trip_that_the_memory_cannot_cover() {
    let mut scene = Scene::new(8, 1);
    scene.session.run(&format!(
        "ALTER TABLE t ADD pad TEXT; INSERT INTO t SELECT 1 + n, 0, REPEAT('x', 2000) FROM {}",
        numbers(9000)
    ));
    scene
        .stream
        .gate
        .set(|conditions| conditions.round_trip = Duration::from_millis(900));
    let mut tailrace = Tailrace::spawn(&[
        "run",
        &scene.pipeline.file(),
        "--data-dir",
        &testbed::tailrace::data_dir(),
        "--memory",
        "1MB",
    ]);
    comes_to_say(&mut tailrace, "pipelines", &["limited by round trip", "--memory"]);
    assert!(tailrace.metric("tailrace_buffered_bytes", &[]) < Some(1e6));
}

#[test]
fn dms_settings_are_caps_and_without_them_calls_are_full() {
    let scene = Scene::new(8, 4000);
    scene
        .stream
        .gate
        .set(|conditions| conditions.round_trip = Duration::from_millis(20));
    let capped =
        scene
            .pipeline
            .clone()
            .set("sink", "ParallelLoadThreads", 2)
            .set("sink", "parallel_load_queues_per_thread", 4);
    let capped = capped
        .set("sink", "ParallelLoadBufferSize", 50)
        .set("sink", "MaxFullLoadSubTasks", 1);
    Tailrace::check(&capped)
        .succeeded()
        .said(&["DMS's settings cap the copy at"]);
    let mut tailrace = Tailrace::run(&capped);
    comes_to_say(&mut tailrace, "status", &["limited by settings"]);
    wait::until("calls have been made", || scene.stream.gate.tally().taken() > 100);
    tailrace.process.kill();
    let tally = scene.stream.gate.tally();
    assert_eq!((tally.most_calls_at_once, tally.largest_call), (2, 4));

    Tailrace::catch_up(&scene.pipeline);
    assert_eq!(scene.stream.gate.tally().largest_call, LIMITS.records_in_call);
    assert_eq!(HashSet::<String>::from_iter(scene.briefs()).len(), 4000);
}

#[test]
fn check_flags_a_nullable_key_and_gives_the_ceiling_of_a_coarse_one() {
    let mut scene = Scene::new(3, 1);
    scene
        .session
        .run("CREATE TABLE bare (a INT); CREATE TABLE fine (id INT PRIMARY KEY)");
    scene
        .stream
        .gate
        .set(|conditions| conditions.round_trip = Duration::from_millis(100));
    let rule = json!({
        "rule-type": "object-mapping", "rule-action": "map-record-to-record",
        "object-locator": {"schema-name": "%", "table-name": "t"},
        "mapping-parameters": {"partition-key-type": "attribute-name", "partition-key-name": "v"},
    });
    let file = super::mappings::with_rules(&scene.pipeline, &[rule]);
    let checked = Tailrace::command(&["check", &file]).succeeded().said(&[
        "with 3 shards it takes 3000 records",
        ".t: its partition key is nullable in v",
        ".t: the partition key is v; to keep its order",
        ".bare: the partition key is the table's name",
    ]);
    let ceiling: u32 = checked
        .stdout
        .split("carries at most ")
        .nth(1)
        .unwrap()
        .split(' ')
        .next()
        .unwrap()
        .parse()
        .unwrap();
    assert!(ceiling <= 10 && !checked.stdout.contains(".fine"), "{checked}");
    assert_eq!(scene.stream.gate.tally().taken(), 0);
}
