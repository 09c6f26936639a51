//! A repair sends only the differences, and holds back where it could make things worse.

use testbed::mysql::{Session, numbers};
use testbed::{Kafka, MySql, Pipeline, Tailrace, wait};

use crate::folding::{assert_equal, folded, states, wait_for_state, wait_until_equal};
use crate::scene::{brief, briefs, small_table};

const T: &str = "(id INT PRIMARY KEY, v INT)";
const PARTITIONED: &str =
    "PARTITION BY RANGE (id) (PARTITION low VALUES LESS THAN (2), PARTITION high VALUES LESS THAN MAXVALUE)";

fn to_kafka(sql: &str) -> (Session, Pipeline) {
    let (mut session, pipeline) = small_table(MySql::shared());
    session.run(sql);
    (session, pipeline.to(Kafka::shared()))
}

fn three_rows(table: &str, options: &str) -> String {
    format!("CREATE TABLE {table} {T} {options}; INSERT INTO {table} VALUES (1, 1), (2, 2), (3, 3);")
}

fn swap(table: &str, rows: &str) -> String {
    format!(
        "CREATE TABLE _{table}_new LIKE {table}; INSERT INTO _{table}_new {rows}; \
         RENAME TABLE {table} TO _{table}_old, _{table}_new TO {table}; DROP TABLE _{table}_old;"
    )
}

/// A topic's changes after its first few, sorted.
fn later(pipeline: &Pipeline, table: &str, first: usize) -> Vec<String> {
    let mut later = briefs(Kafka::shared(), &pipeline.topic(table)).split_off(first);
    later.sort();
    later
}

#[test]
fn only_the_rows_that_differ_are_sent() {
    let tables =
        ["truncated", "defaulted", "swapped", "nullable", "reused", "rekeyed"].map(|name| three_rows(name, ""));
    let (mut session, pipeline) = to_kafka(&(tables.concat() + &three_rows("parted", PARTITIONED)));
    Tailrace::catch_up(&pipeline);
    session.run(&swap("swapped", "VALUES (1, 1), (2, 7), (4, 4)"));
    session.run(&format!(
        "TRUNCATE truncated; INSERT INTO truncated VALUES (2, 9);
         ALTER TABLE defaulted ADD tier INT NOT NULL DEFAULT 3; UPDATE defaulted SET v = 5 WHERE id = 1;
         ALTER TABLE nullable ADD note INT; ALTER TABLE nullable DROP v;
         UPDATE reused SET v = NULL WHERE id < 3; ALTER TABLE reused DROP v; ALTER TABLE reused ADD v INT;
         ALTER TABLE rekeyed DROP PRIMARY KEY, ADD PRIMARY KEY (id, v);
         ALTER TABLE parted DROP PARTITION low;
         DROP TABLE IF EXISTS dumped; CREATE TABLE dumped {T}; INSERT INTO dumped VALUES (1, 1)"
    ));
    Tailrace::catch_up(&pipeline);

    assert_eq!(later(&pipeline, "truncated", 3), ["c2", "d1", "d3"]);
    assert_eq!(later(&pipeline, "defaulted", 3), ["r2", "r3", "u1"]);
    assert_eq!(later(&pipeline, "swapped", 3), ["d3", "r2", "r4"]);
    assert_eq!(later(&pipeline, "nullable", 3), [""; 0]);
    assert_eq!(later(&pipeline, "reused", 3), ["r3", "u1", "u2"]);
    assert_eq!(later(&pipeline, "rekeyed", 3), ["d1", "d2", "d3", "r1", "r2", "r3"]);
    assert_eq!(later(&pipeline, "parted", 3), ["d1"]);
    assert_eq!(later(&pipeline, "dumped", 0), ["c1"]);
    assert_equal(&pipeline, &mut session, "defaulted", "id, v, tier");
    for table in ["truncated", "swapped", "reused", "rekeyed", "parted"] {
        assert_equal(&pipeline, &mut session, table, "id, v");
    }
}

#[test]
fn forty_dropped_tables_keep_their_rows_until_they_are_copied_or_made_again() {
    let each = |sql: &dyn Fn(u32) -> String| (0..40).map(sql).collect::<String>();
    let (mut session, pipeline) = to_kafka(&each(&|n| {
        format!("CREATE TABLE t{n} {T}; INSERT INTO t{n} VALUES (1, 1);")
    }));
    Tailrace::catch_up(&pipeline);
    session.run(&each(&|n| format!("DROP TABLE t{n};")));
    let mut tailrace = Tailrace::run(&pipeline);
    wait_for_state(&mut tailrace, "t39", "dropped");
    assert_eq!(folded(&pipeline, "t0", "id"), [["1"]]);
    tailrace
        .admin(&["copy", pipeline.name(), &format!("{}.t1", session.database())])
        .succeeded();
    wait_for_state(&mut tailrace, "t1", "streaming");
    assert_eq!(later(&pipeline, "t1", 1), ["d1"]);
    tailrace.stop();

    session.run(&each(&|n| {
        format!("CREATE TABLE t{n} {T}; INSERT INTO t{n} VALUES (2, {n});")
    }));
    Tailrace::catch_up(&pipeline);
    for n in [0, 7, 39] {
        assert_equal(&pipeline, &mut session, &format!("t{n}"), "id, v");
    }
}

#[test]
fn a_repair_that_is_killed_under_writes_ends_right_and_no_key_goes_back() {
    let (mut session, pipeline) = to_kafka(&format!("INSERT INTO t SELECT n, 0 FROM {}", numbers(1500)));
    Tailrace::catch_up(&pipeline);
    session.run("ALTER TABLE t ADD tier INT NOT NULL DEFAULT 3");
    let slow = pipeline.set("limits", "rows_per_second", 500);
    let (mut tailrace, mut round) = (Tailrace::run(&slow), 0);
    let mut write_until_sent = |count: usize| {
        wait::until("the repair has sent rows", || {
            round += 1;
            session.run(&format!(
                "UPDATE t SET v = v + 1 WHERE id % 500 = {round}; DELETE FROM t WHERE id = 1500 - {round}"
            ));
            later(&slow, "t", 1501).iter().filter(|it| it.starts_with('r')).count() > count
        })
    };
    write_until_sent(100);
    tailrace.process.kill();
    tailrace.start_again();
    write_until_sent(600);
    tailrace.process.kill();
    let pipeline = slow.set("limits", "rows_per_second", 100_000);
    Tailrace::catch_up(&pipeline);

    assert_equal(&pipeline, &mut session, "t", "id, v, tier");
    let records = Kafka::shared().read(&pipeline.topic("t"));
    let mut seen = std::collections::BTreeMap::new();
    for record in records[1501..]
        .iter()
        .filter(|record| record.value["op"] == "r" || record.value["op"] == "u")
    {
        let earlier = seen.insert(record.key.clone(), record.value["after"]["v"].as_i64());
        assert!(
            record.value["op"] == "u" || earlier.is_none(),
            "{} was right already",
            brief(&record.value)
        );
    }
}

#[test]
fn a_mass_delete_without_a_logged_reason_waits_for_the_reload_or_the_operator() {
    let fill = format!("INSERT INTO t SELECT n, 1 FROM {}", numbers(10_010));
    let (mut session, pipeline) = to_kafka(&fill);
    Tailrace::catch_up(&pipeline);
    session.run(&swap("t", "VALUES (0, 5)"));
    let outcome = Tailrace::try_catch_up(&pipeline).said(&["would delete 10010 of its 10011 rows", "tailrace copy"]);
    assert_eq!(outcome.status.code(), Some(4));
    assert_eq!(later(&pipeline, "t", 10_011), [""; 0]);

    let mut tailrace = Tailrace::run(&pipeline);
    wait_for_state(&mut tailrace, "t", "diverged");
    session.run(&fill.replace("t SELECT n, 1", "t SELECT n + 20, 1"));
    wait_for_state(&mut tailrace, "t", "streaming");
    assert_equal(&pipeline, &mut session, "t", "id, v");

    session.run(&swap("t", "VALUES (0, 6)"));
    wait_for_state(&mut tailrace, "t", "diverged");
    tailrace
        .admin(&["copy", pipeline.name(), &format!("{}.t", session.database())])
        .succeeded();
    wait_for_state(&mut tailrace, "t", "streaming");
    wait_until_equal(&pipeline, &mut session, "t", "id, v");
}

#[test]
fn a_pipeline_without_a_copy_has_rows_corrected_and_deleted_but_none_added() {
    let tables = ["defaulted", "swapped", "rekeyed", "truncated"];
    let (mut session, pipeline) = to_kafka(&tables.map(|name| three_rows(name, "")).concat());
    let pipeline = pipeline.start("latest");
    Tailrace::catch_up(&pipeline);
    session.run(
        &tables
            .map(|name| format!("UPDATE {name} SET v = 7 WHERE id < 3;"))
            .concat(),
    );
    session.run("ALTER TABLE defaulted ADD tier INT DEFAULT 3; TRUNCATE truncated");
    session.run("ALTER TABLE rekeyed DROP PRIMARY KEY, ADD PRIMARY KEY (id, v)");
    session.run(&swap("swapped", "VALUES (1, 8), (4, 4)"));
    assert_eq!(Tailrace::try_catch_up(&pipeline).status.code(), Some(4));

    assert_eq!(later(&pipeline, "defaulted", 2), ["r1", "r2"]);
    assert_eq!(later(&pipeline, "truncated", 2), ["d1", "d2"]);
    assert_eq!(later(&pipeline, "swapped", 2), ["d2", "r1"]);
    assert_eq!(later(&pipeline, "rekeyed", 2), [""; 0]);
    let mut tailrace = Tailrace::run(&pipeline);
    assert!(wait_for_state(&mut tailrace, "rekeyed", "diverged").contains("adds none unasked"));
    assert_eq!(
        Vec::from_iter(states(&mut tailrace).into_keys()),
        ["rekeyed", "swapped"]
    );
    tailrace
        .admin(&["copy", pipeline.name(), &format!("{}.rekeyed", session.database())])
        .succeeded();
    wait_for_state(&mut tailrace, "rekeyed", "streaming");
    wait_until_equal(&pipeline, &mut session, "rekeyed", "id, v");
}

#[test]
fn a_table_without_a_unique_key_is_diverged_until_it_is_copied() {
    let keyless = "CREATE TABLE loose (id INT, v INT); INSERT INTO loose VALUES (1, 1), (1, 1), (2, 2);";
    let (mut session, pipeline) = to_kafka(&format!(
        "{keyless} {} UPDATE shared SET v = 1",
        three_rows("shared", "")
    ));
    let database = session.database();
    let pipeline = pipeline.with(&format!(
        "[[format.keys]]\ntables = [\"{database}.shared\"]\ncolumns = [\"v\"]"
    ));
    Tailrace::catch_up(&pipeline);
    session.run("TRUNCATE loose; INSERT INTO loose VALUES (1, 1); ALTER TABLE shared ADD tier INT DEFAULT 3");

    let mut tailrace = Tailrace::run(&pipeline);
    assert!(wait_for_state(&mut tailrace, "loose", "diverged").contains("no key"));
    assert!(wait_for_state(&mut tailrace, "shared", "diverged").contains("not unique"));
    assert_eq!(later(&pipeline, "loose", 3), ["c1"]);
    assert_eq!(later(&pipeline, "shared", 3), [""; 0]);
    let loose = format!("{database}.loose");
    assert_eq!(
        tailrace
            .admin(&["verify", pipeline.name(), &loose, "--json"])
            .failed()
            .json()[0]["extra"],
        3
    );

    tailrace.admin(&["copy", pipeline.name(), &loose]).succeeded();
    wait_for_state(&mut tailrace, "loose", "streaming");
    assert_eq!(later(&pipeline, "loose", 4), ["d1", "d1", "d1", "d2", "r1"]);
    assert_eq!(
        tailrace
            .admin(&["verify", pipeline.name(), &loose, "--json"])
            .succeeded()
            .json()[0]["equal"],
        1
    );
}

#[test]
fn a_sink_that_cannot_be_read_back_gets_a_second_copy_and_is_told_what_it_can_be() {
    for tells_truncates in [false, true] {
        let (mut session, pipeline) = small_table(MySql::shared());
        let skipped: &[&str] = if tells_truncates { &[] } else { &["truncate"] };
        let mut tailrace = Tailrace::run(&pipeline.set("format", "skip", skipped));
        tailrace.printed(1);
        wait_for_state(&mut tailrace, "t", "streaming");
        session.run("ALTER TABLE t ADD tier INT DEFAULT 3");
        assert_eq!(tailrace.printed(2)[1]["after"]["tier"], 3);
        wait_for_state(&mut tailrace, "t", "streaming");

        session.run(&swap("t", "VALUES (5, 5, 5)"));
        let (expected, state) = if tells_truncates {
            (&["tnull", "r5"][..], "streaming")
        } else {
            (&["r5"][..], "diverged")
        };
        assert_eq!(
            Vec::from_iter(tailrace.printed(2 + expected.len())[2..].iter().map(brief)),
            expected
        );
        let cause = wait_for_state(&mut tailrace, "t", state);
        assert_eq!(cause.contains("cannot be read back"), !tells_truncates);
    }
}

#[test]
fn a_pipeline_that_skips_changes_is_never_repaired_unasked() {
    let (mut session, pipeline) = to_kafka("INSERT INTO t VALUES (1, 1)");
    let pipeline = pipeline.set("format", "skip", ["delete", "truncate"]);
    Tailrace::catch_up(&pipeline);
    session.run("ALTER TABLE t ADD tier INT DEFAULT 3; TRUNCATE t");
    Tailrace::catch_up(&pipeline);
    assert_eq!(later(&pipeline, "t", 2), [""; 0]);
}

#[test]
fn what_a_reset_passes_over_is_repaired() {
    let (mut session, pipeline) = to_kafka("INSERT INTO t VALUES (1, 1), (2, 2)");
    Tailrace::catch_up(&pipeline);
    let mut tailrace = Tailrace::run(&pipeline);
    tailrace.logged("reading 127.0.0.1");
    tailrace.admin(&["pause", pipeline.name()]).succeeded();
    tailrace.logged("leaving the task");
    session.run("DELETE FROM t WHERE id = 1; UPDATE t SET v = 9 WHERE id = 2; INSERT INTO t VALUES (3, 3)");
    tailrace
        .admin(&["position", pipeline.name(), "--shard", "s1", "--reset", "latest"])
        .succeeded();
    tailrace.admin(&["resume", pipeline.name()]).succeeded();
    wait_until_equal(&pipeline, &mut session, "t", "id, v");
    assert_eq!(later(&pipeline, "t", 3), ["d1", "r2", "r3"]);
}

#[test]
fn a_table_that_an_edit_leaves_out_loses_its_state_and_is_not_read() {
    let (mut session, pipeline) = to_kafka(&three_rows("secret", ""));
    let pipeline = pipeline.set("", "repair", "manual");
    Tailrace::catch_up(&pipeline);
    session.run("ALTER TABLE secret ADD tier INT DEFAULT 3");
    assert_eq!(Tailrace::try_catch_up(&pipeline).status.code(), Some(4));
    let pipeline =
        pipeline
            .set("", "repair", "auto")
            .set("source", "exclude_tables", [format!("{}.secret", session.database())]);
    Tailrace::catch_up(&pipeline);
    assert_eq!(later(&pipeline, "secret", 3), [""; 0]);
}
