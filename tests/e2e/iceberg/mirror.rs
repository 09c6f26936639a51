use serde_json::json;
use testbed::lake::Lake;
use testbed::machine::unique;
use testbed::{MySql, Pipeline, Tailrace};

use super::{Scene, task_says};
use crate::scene::{TYPES_CHANGES, TYPES_TABLES, types_rows};

#[test]
fn every_type_arrives_exactly_both_copied_and_streamed() {
    let mut scene = Scene::new(
        "upsert",
        &format!(
            "{TYPES_TABLES} DROP TABLE no_key, nullable_unique_key; {}",
            keyed(&types_rows(0))
        ),
    );
    let tables = [
        "all_types",
        "zero_dates",
        "composite_key",
        "typed_key",
        "unique_key",
        "many_keys",
    ];
    let mut tailrace = Tailrace::run(&scene.pipeline);
    tables.iter().for_each(|table| scene.mirrors(table));
    scene
        .session
        .run(&keyed(&format!("{}{TYPES_CHANGES}", types_rows(100))));
    tables.iter().for_each(|table| scene.mirrors(table));
    tailrace.admin(&["verify", scene.pipeline.name()]).succeeded();

    let fields = scene.table("all_types").fields().join("\n");
    for expected in [
        "u32: long",
        "u64: decimal(20, 0)",
        "dec30_4: decimal(30, 4)",
        "dec65_5: string",
        "t6: long",
        "ts6: timestamptz",
        "dt6: timestamp\n",
    ] {
        assert!(fields.contains(expected), "{expected} in {fields}");
    }
    assert_eq!(
        scene.table("composite_key").schema()["identifier-field-ids"]
            .as_array()
            .unwrap()
            .len(),
        3
    );
    // Wrong bounds would hide rows from a filter.
    for filter in [
        "i8 < 0",
        "u64 > 5",
        "dec18_9 < 0",
        "dec30_4 > 1",
        "f32 > 1",
        "vc >= 'a'",
        "day > '2000-01-01'",
    ] {
        let sql = format!("SELECT id FROM t WHERE {filter}");
        let (table, everything) = (
            scene.table("all_types"),
            "WITH whole AS MATERIALIZED (SELECT * FROM t OFFSET 0) ",
        );
        let expected = table
            .query(&format!("{everything}{}", sql.replace(" t ", " whole ")))
            .unwrap()
            .len();
        assert!(expected > 0 && table.query(&sql).unwrap().len() == expected, "{filter}");
    }
}

/// This function removes the statements on tables that have no key.
fn keyed(script: &str) -> String {
    let is_keyed = |it: &&str| !it.contains("no_key") && !it.contains("nullable_unique_key") && !it.trim().is_empty();
    script
        .split(";\n")
        .filter(is_keyed)
        .map(|it| it.trim_start_matches([';', ' ']))
        .collect::<Vec<_>>()
        .join(";\n")
}

#[test]
fn a_changed_key_or_partition_leaves_no_old_row() {
    let mut scene = Scene::new(
        "upsert",
        "CREATE TABLE t (k VARCHAR(8) PRIMARY KEY, n INT, day DATE, d DECIMAL(6,2), at DATETIME) COLLATE utf8mb4_general_ci;
         INSERT INTO t VALUES ('k', 5, '2024-01-01', -1.5, '1969-12-31 23:00'), ('z', NULL, NULL, NULL, NULL)",
    );
    scene.pipeline = scene
        .pipeline
        .set("sink", "partition_by", ["n", "day", "d", "months(at)", "bucket(k, 2)"]);
    let _tailrace = Tailrace::run(&scene.pipeline);
    scene.mirrors("t");
    scene.step("UPDATE t SET k = 'K' WHERE k = 'k'");
    scene.step("UPDATE t SET n = 6, day = '2025-05-05'");
    scene.step("ALTER TABLE t MODIFY n BIGINT; UPDATE t SET n = 1 << 40 WHERE k = 'z'; DELETE FROM t WHERE k = 'K'");
    assert_eq!(
        scene
            .table("t")
            .scan("n = 1099511627776 AND day = '2025-05-05'")
            .unwrap()
            .len(),
        1
    );
    assert_eq!(
        scene.table("t").metadata()["partition-specs"][0]["fields"]
            .as_array()
            .unwrap()
            .len(),
        5
    );
}

#[test]
fn shards_share_a_table_and_a_commit_but_no_key_and_no_truncate() {
    let (shards, database, lake) = (MySql::shared_pair(), unique("lake"), Lake::folder());
    let mut sessions = shards.map(|shard| shard.create_database(&database));
    for (session, v) in sessions.iter_mut().zip([1, 2]) {
        session.run(&format!(
            "CREATE TABLE t (id INT PRIMARY KEY, v INT); INSERT INTO t VALUES (10, {v})"
        ));
    }
    let pipeline = lake
        .take(Pipeline::new(&unique("p"), &database).from(&shards), "upsert")
        .set("sink", "commit_interval", "1h");
    let (table, catch_up) = (lake.table(&database, "t"), || Tailrace::try_catch_up(&pipeline));
    catch_up().succeeded();
    table.wait_for("SELECT _shard, v FROM t ORDER BY 1", &["s1 1", "s2 2"]);
    catch_up().succeeded();
    assert_eq!(
        table.summaries().len(),
        1,
        "one commit for both, and none that is empty"
    );

    sessions[0].run("INSERT INTO t VALUES (11, 0); TRUNCATE t; INSERT INTO t VALUES (20, 0)");
    catch_up().succeeded();
    catch_up().succeeded();
    table.wait_for("SELECT _shard, id FROM t ORDER BY 1", &["s1 20", "s2 10"]);
}

#[test]
fn a_truncate_is_not_repeated_after_a_crash_and_rows_leave_with_their_partition() {
    let mut scene = Scene::new(
        "upsert",
        "CREATE TABLE t (id INT PRIMARY KEY) PARTITION BY RANGE (id)
           (PARTITION low VALUES LESS THAN (25), PARTITION high VALUES LESS THAN MAXVALUE);
         CREATE TABLE spare (id INT PRIMARY KEY); INSERT INTO spare VALUES (40)",
    );
    let mut tailrace = Tailrace::run(&scene.pipeline);
    for sql in ["INSERT INTO t VALUES (10)", "TRUNCATE t", "INSERT INTO t VALUES (20)"] {
        scene.step(sql);
        tailrace.process.kill();
        tailrace.start_again();
    }
    scene.step("INSERT INTO t VALUES (30)");
    scene.step("ALTER TABLE t EXCHANGE PARTITION high WITH TABLE spare");
    scene.mirrors("spare");
    scene.step("ALTER TABLE t DROP PARTITION low");
}

#[test]
fn verify_finds_what_the_log_did_not_say_and_a_second_copy_mends_it() {
    let mut scene = Scene::new(
        "upsert",
        "CREATE TABLE t (id INT PRIMARY KEY, v INT); INSERT INTO t VALUES (1, 1), (2, 2), (3, 3)",
    );
    let mut tailrace = Tailrace::run(&scene.pipeline);
    scene.mirrors("t");
    scene.session.run(
        "SET sql_log_bin = 0; DELETE FROM t WHERE id = 1; UPDATE t SET v = 0 WHERE id = 2; INSERT INTO t VALUES (4, 4)",
    );
    let verdict = tailrace
        .admin(&["verify", scene.pipeline.name(), "--json"])
        .failed()
        .stdout;
    for count in ["\"equal\": 1", "\"missing\": 1", "\"extra\": 1", "\"different\": 1"] {
        assert!(verdict.contains(count), "{verdict}");
    }
    tailrace
        .admin(&["copy", scene.pipeline.name(), &format!("{}.t", scene.database)])
        .succeeded();
    scene.mirrors("t");
    tailrace.admin(&["verify", scene.pipeline.name()]).succeeded();
}

#[test]
fn a_table_without_a_key_is_refused_until_one_is_named() {
    let mut scene = Scene::new(
        "upsert",
        "CREATE TABLE t (a INT, v INT); CREATE TABLE u (id INT PRIMARY KEY); INSERT INTO t VALUES (1, 1)",
    );
    Tailrace::check(&scene.pipeline)
        .failed()
        .said(&[".t: no key", "mode = \"append\""]);
    let refusal = Tailrace::try_catch_up(&scene.pipeline);
    refusal
        .failed()
        .said(&[".t is parked: it has no key", "[[sink.tables]]"]);
    assert_eq!(
        scene.table("u").scan("true").unwrap().len(),
        0,
        "the other goes on, though it is empty"
    );

    scene.pipeline = scene.pipeline.with("[[sink.tables]]\nname = \"*.t\"\nkey = [\"a\"]");
    Tailrace::command(&["run", &scene.pipeline.file(), "--until-caught-up", "--copy-again"]).succeeded();
    let _tailrace = Tailrace::spawn(&["run", &scene.pipeline.file()]);
    scene.step("UPDATE t SET v = 2");
}

#[test]
fn dates_that_are_none_do_not_become_one_key() {
    let scene = Scene::new(
        "upsert",
        "SET sql_mode = ''; CREATE TABLE t (day DATE PRIMARY KEY); INSERT INTO t VALUES (0), ('2019-07-00')",
    );
    task_says(
        &mut Tailrace::run(&scene.pipeline),
        "key column day holds a date that is none",
    );
}

#[test]
fn odd_names_stay_text_and_properties_are_set() {
    let mut scene = Scene::new(
        "upsert",
        "CREATE TABLE `../a b` (`i.d` INT PRIMARY KEY, `ü \"'` INT); INSERT INTO `../a b` VALUES (1, 2)",
    );
    scene.pipeline = scene
        .pipeline
        .set("sink.properties", "write.parquet.compression-codec", "snappy")
        .set("sink.properties", "n", 1);
    Tailrace::catch_up(&scene.pipeline);
    let table = scene.table("_x2E_x2E_x2Fa_x20b");
    assert_eq!(table.scan("true").unwrap()[0]["ü \"'"], "2");
    table.wait_for("SELECT \"i.d\" FROM t", &["1"]);
    assert_eq!(table.metadata()["properties"]["n"], json!("1"));
}
