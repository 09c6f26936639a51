//! `tailrace verify` finds what differs, and `tailrace copy` mends it.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use testbed::mysql::{Session, numbers};
use testbed::{Audit, Kafka, Load, MySql, Pipeline, Tailrace, wait};

use crate::scene::{briefs, failed_task, small_table};

/// Each id's `v`, as a consumer of one shard's records would hold it.
fn replayed(pipeline: &Pipeline, table: &str, shard: &str) -> BTreeMap<i64, i64> {
    let mut rows = BTreeMap::new();
    for record in Kafka::shared()
        .read(&pipeline.topic(table))
        .iter()
        .filter(|it| it.value["source"]["shard"] == shard)
    {
        let number = |image: &str, column: &str| record.value[image][column].as_i64();
        match number("after", "id") {
            Some(id) => rows.insert(id, number("after", "v").unwrap()),
            None => rows.remove(&number("before", "id").unwrap()),
        };
    }
    rows
}

fn wait_until_mirrored(pipeline: &Pipeline, table: &str, session: &mut Session) {
    let rows = session.rows(&format!("SELECT id, v FROM {table}"));
    let source: BTreeMap<i64, i64> = rows
        .iter()
        .map(|row| (row[0].parse().unwrap(), row[1].parse().unwrap()))
        .collect();
    wait::eventually("the topic equals the table", || {
        let sink = replayed(pipeline, table, "s1");
        if sink == source {
            Ok(())
        } else {
            Err(format!("{sink:?} is not {source:?}"))
        }
    });
}

fn verdicts(tailrace: &mut Tailrace, pipeline: &Pipeline, exit_code: i32) -> Value {
    // It refuses until the end of a copy is checkpointed.
    let outcome = wait::eventually("verify has a result", || {
        let outcome = tailrace.admin(&["verify", pipeline.name(), "--json"]);
        if outcome.stderr.contains("is not finished") {
            Err(outcome.stderr)
        } else {
            Ok(outcome)
        }
    });
    assert_eq!(outcome.status.code(), Some(exit_code), "{outcome}");
    outcome.json()
}

#[test]
fn verify_names_the_keys_that_differ_and_a_copy_mends_them() {
    let (mut session, pipeline) = small_table(MySql::shared());
    let pipeline = pipeline.to(Kafka::shared()).set("sink.topics", "partitions", 3);
    session.run(&format!(
        "INSERT INTO t SELECT n, 1 FROM {}; CREATE TABLE log (n INT)",
        numbers(9)
    ));
    session.run("INSERT INTO log VALUES (1); DELETE FROM t WHERE id > 8");
    Tailrace::catch_up(&pipeline);
    session.run("ALTER TABLE t ADD later INT; DELETE FROM t WHERE id = 8");
    let unlogged =
        "DELETE FROM t WHERE id = 2; UPDATE t SET later = 9 WHERE id = 3; INSERT INTO t (id, v) VALUES (77, 7)";
    session.run(&format!("SET sql_log_bin = 0; {unlogged}; SET sql_log_bin = 1"));
    Tailrace::catch_up(&pipeline);

    let mut tailrace = Tailrace::run(&pipeline);
    let found = verdicts(&mut tailrace, &pipeline, 4);
    let difference = |id: u32, kind, columns: &[&str]| json!({ "shard": "s1", "key": format!("{{\"id\":{id}}}"), "kind": kind, "columns": columns });
    assert_eq!((&found[0]["equal"], &found[0]["skipped"]), (&json!(1), &json!([])));
    let expected = [
        difference(2, "extra", &[]),
        difference(3, "different", &["later"]),
        difference(77, "missing", &[]),
    ];
    assert_eq!(found[1]["differences"], json!(expected));

    tailrace
        .admin(&["copy", pipeline.name(), &format!("{}.t", session.database())])
        .succeeded();
    wait_until_mirrored(&pipeline, "t", &mut session);
    tailrace
        .admin(&["verify", pipeline.name(), "nothing.*"])
        .failed()
        .said(&["no captured table matches nothing.*"]);
    let found = verdicts(&mut tailrace, &pipeline, 0);
    assert_eq!(
        found[1]["equal"].to_string(),
        session.rows("SELECT COUNT(*) FROM t")[0][0]
    );
    let deletes: Vec<_> = briefs(Kafka::shared(), &pipeline.topic("t"))
        .into_iter()
        .filter(|it| it.starts_with('d'))
        .collect();
    assert_eq!(deletes.len(), 2, "only 8 and 2 were deleted, once each: {deletes:?}");
}

#[test]
fn verify_raises_no_false_alarm_while_shards_are_written() {
    let (servers, kafka) = (MySql::shared_pair(), Kafka::shared());
    let mut load = Load::create("verify", &servers, 3000);
    let pipeline = load
        .pipeline()
        .from(&servers)
        .to(kafka)
        .set("source.copy", "chunk_rows", 200);
    Tailrace::catch_up(&pipeline);
    load.start();
    let (mut tailrace, audit) = (Tailrace::run(&pipeline), Audit::start(kafka, &pipeline));
    audit.wait_for_fresh_changes(&["s1", "s2"]);
    for _ in 0..2 {
        let found = verdicts(&mut tailrace, &pipeline, 0);
        let total = |count: &str| {
            found
                .as_array()
                .unwrap()
                .iter()
                .map(|it| it[count].as_u64().unwrap())
                .sum::<u64>()
        };
        assert!(total("equal") > 0 && total("in_flight") > 0, "{found}");
    }
}

#[test]
fn a_copy_is_the_way_out_of_a_purged_binlog_and_leaves_other_shards_rows_alone() {
    let mysql = MySql::start();
    let (mut session, pipeline) = small_table(&mysql);
    let name = session.database();
    let tables = "CREATE TABLE u (id INT PRIMARY KEY, v INT); INSERT INTO u VALUES (1, 1), (2, 2)";
    session.run(&format!("{tables}; INSERT INTO t VALUES (1, 1)"));
    MySql::shared().create_database(&name).run(tables);
    let pipeline =
        pipeline
            .from(&[&mysql, MySql::shared()])
            .to(Kafka::shared())
            .set("format", "shard_key_field", "shard");
    Tailrace::catch_up(&pipeline);
    session.run("DELETE FROM t WHERE id = 1; DELETE FROM u WHERE id = 2; UPDATE u SET v = 5");
    mysql.purge_binlog();

    let mut tailrace = Tailrace::run(&pipeline);
    assert!(failed_task(&mut tailrace, "s1").contains(&format!("tailrace copy {} --shard s1", pipeline.name())));
    let asked = tailrace.admin(&["copy", pipeline.name(), &format!("{name}.t"), "--shard", "s1", "--json"]);
    assert_eq!(asked.succeeded().json()["shards_copied_whole"], json!(["s1"]));
    wait_until_mirrored(&pipeline, "t", &mut session);
    wait_until_mirrored(&pipeline, "u", &mut session);
    assert_eq!(replayed(&pipeline, "u", "s2"), [(1, 1), (2, 2)].into());
}

#[test]
fn run_copies_again_when_told_to_and_a_copy_cut_short_still_deletes() {
    let (mut session, pipeline) = small_table(MySql::shared());
    let pipeline = pipeline.to(Kafka::shared());
    session.run(&format!("INSERT INTO t SELECT n, 1 FROM {}", numbers(400)));
    Tailrace::catch_up(&pipeline);
    let copied = briefs(Kafka::shared(), &pipeline.topic("t")).len();
    session.run("SET sql_log_bin = 0; DELETE FROM t WHERE id % 100 = 7; SET sql_log_bin = 1");

    let slow = pipeline.set("limits", "rows_per_second", 20);
    let mut tailrace = Tailrace::spawn(&["run", &slow.file(), "--copy-again"]);
    wait::until("the second copy has begun", || {
        briefs(Kafka::shared(), &slow.topic("t")).len() > copied + 10
    });
    tailrace.process.kill();
    let pipeline = slow.set("limits", "rows_per_second", 100_000);
    Tailrace::catch_up(&pipeline);
    wait_until_mirrored(&pipeline, "t", &mut session);
    // Each row comes once more, as a read or as a delete.
    assert_eq!(briefs(Kafka::shared(), &pipeline.topic("t")).len(), copied * 2);
}

#[test]
fn a_row_too_large_can_go_to_a_dead_letter_topic_as_a_pointer() {
    let kafka = Kafka::shared();
    let (mut session, pipeline) = small_table(MySql::shared());
    let dead_letters = format!("{}-dead", pipeline.name());
    let pipeline = pipeline
        .to(kafka)
        .set("sink", "dead_letter_topic", dead_letters.as_str());
    session.run("ALTER TABLE t ADD body MEDIUMBLOB");
    Tailrace::catch_up(&pipeline);
    // The row is under the limit by itself, and over it as two images in base64.
    session.run("INSERT INTO t VALUES (4, 1, REPEAT('x', 450 << 10)); UPDATE t SET v = 2 WHERE id = 4");
    session.run("INSERT INTO t VALUES (5, 1, '')");

    let mut tailrace = Tailrace::run(&pipeline);
    tailrace.wait_for_rows(3);
    assert_eq!(tailrace.metric("tailrace_dead_letters_total", &[]), Some(1.0));
    assert_eq!(briefs(kafka, &pipeline.topic("t")), ["r0", "c4", "c5"]);
    let [pointer] = &kafka.read(&dead_letters)[..] else {
        panic!("there is not exactly one pointer")
    };
    assert_eq!(
        (pointer.key.as_deref(), &pointer.value["op"]),
        (Some("{\"id\":4}"), &json!("u"))
    );
    assert_eq!(
        (&pointer.value["topic"], &pointer.value["table"]),
        (&json!(pipeline.topic("t")), &json!("t"))
    );
    assert!(pointer.value["source"]["gtid"].is_string());
}

#[test]
fn a_copy_does_not_delete_a_row_that_has_moved_to_another_shard() {
    let [first, second] = MySql::shared_pair();
    let (mut session, pipeline) = small_table(first);
    let mut other = second.create_database(&session.database());
    other.run("CREATE TABLE t (id INT PRIMARY KEY, v INT)");
    session.run("INSERT INTO t VALUES (1, 1), (2, 1)");
    let pipeline = pipeline
        .from(&[first, second])
        .to(Kafka::shared())
        .set("format", "shard_key_field", false);
    Tailrace::catch_up(&pipeline);
    session.run("SET sql_log_bin = 0; DELETE FROM t WHERE id > 0");
    other.run("INSERT INTO t VALUES (1, 2)");
    Tailrace::catch_up(&pipeline);

    Tailrace::command(&["run", &pipeline.file(), "--copy-again", "--until-caught-up"]).succeeded();
    let mut briefs = briefs(Kafka::shared(), &pipeline.topic("t"));
    briefs.retain(|brief| brief.starts_with('d'));
    assert_eq!(briefs, ["d2"]);
}

#[test]
fn verify_names_shards_that_overwrite_each_other_and_the_rows_of_one_that_has_left() {
    let [first, second] = MySql::shared_pair();
    let (mut session, alone) = small_table(first);
    let tables = "CREATE TABLE t (id INT PRIMARY KEY, v INT); INSERT INTO t VALUES (0, 0), (5, 5)";
    second.create_database(&session.database()).run(tables);
    let both = Pipeline::new(alone.name(), &session.database()).from(&[first, second]);
    let [both, alone] = [both, alone].map(|it| it.to(Kafka::shared()).set("format", "shard_key_field", false));
    let kinds = |pipeline: &Pipeline| {
        Tailrace::catch_up(pipeline);
        let found = verdicts(&mut Tailrace::run(pipeline), pipeline, 4);
        let differences = found[0]["differences"].as_array().unwrap().iter();
        Vec::from_iter(
            differences.map(|it| format!("{} {}", it["kind"].as_str().unwrap(), it["key"].as_str().unwrap())),
        )
    };
    assert_eq!(kinds(&both), [r#"overwritten {"id":0}"#]);
    session.run("UPDATE t SET v = 1");
    assert_eq!(kinds(&alone), [r#"departed {"id":5}"#]);
}
