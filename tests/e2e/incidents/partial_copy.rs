//! These tests copy the rows of a table that meet a condition.

use std::collections::BTreeMap;

use serde_json::json;
use testbed::kinesis::Kinesis;
use testbed::lake::Lake;
use testbed::machine::unique;
use testbed::mysql::numbers;
use testbed::{Kafka, MySql, Pipeline, Postgres, Reader, wait};

use super::{Incident, on_postgres};
use crate::scene::{briefs, small_table};

impl Incident {
    /// This method returns once the tasks have ended so many partial copies in all.
    #[track_caller]
    fn copy_where(&mut self, condition: &str, count: usize) {
        let table = self.table("t");
        let asked = self
            .admin("copy", &[&table, "--where", condition, "--json"])
            .succeeded()
            .json();
        assert_eq!((&asked["where"], &asked["shards"]), (&json!(condition), &json!(["s1"])));
        wait::until("the copy has ended", || {
            self.cluster.nodes[0]
                .tailrace
                .process
                .log()
                .matches("copied the chosen rows")
                .count()
                == count
        });
    }
}

/// The table `t (id, v, note, secret)` holds the row 0.
fn copies_only_what_is_chosen(pipeline: Pipeline, mut run: impl FnMut(&str)) {
    run(
        r"INSERT INTO t VALUES (1, 1, 'x'' OR ''1''=''1', 's'), (2, 2, 'Ab', 's'), (3, 3, 'ab', 's'), (4, NULL, 'é', 's')",
    );
    run("CREATE TABLE keyless (v int)");
    let pipeline = pipeline
        .to(Kafka::shared())
        .set("format", "exclude_columns", ["*.t.secret"]);
    let mut incident = Incident::streaming(1, pipeline.clone());
    let nest = |depth: usize, test: &str| format!("{}{test}{}", "(".repeat(depth), ")".repeat(depth));
    let (nested, chained) = (nest(1900, "id == 1"), format!("{}0 == 1", "id+".repeat(1300)));
    for (table, condition, phrase) in [
        ("t", "id = 1; DROP TABLE t", "no CEL expression"),
        ("t", "id = 2", "not SQL"),
        ("t", "id > 1 AND v > 1", "not SQL"),
        ("t", "id in (1, 2)", "not SQL"),
        ("t", "note LIKE 'a%'", "not SQL"),
        ("t", "v IS NULL", "not SQL"),
        ("t", "v <> 1", "not SQL"),
        ("t", "note == 'a = b and c' &&", "such as"),
        ("t", &nested, "levels deep"),
        ("t", &chained, "levels deep"),
        ("t", "w == 1", "no such column"),
        ("t", "id == 'one'", "a number"),
        ("t", "id + 1", "neither true nor false"),
        ("t", "id == 1 || SECRET.startsWith('s')", "hides column secret"),
        ("keyless", "v == 1", "no key"),
        ("absent", "v == 1", "no such table"),
    ] {
        let table = incident.table(table);
        incident
            .admin("copy", &[&table, "--where", condition])
            .failed()
            .said(&[phrase]);
    }
    let absent = incident.table("absent");
    incident.admin("copy", &[&absent]).failed().said(&["no such table"]);
    run("ALTER TABLE t RENAME COLUMN secret TO plain");
    run("INSERT INTO t VALUES (5, 5, 'z', 's')");
    let table = incident.table("t");
    wait::until("the rename is known", || {
        incident.stored_and_logged().contains(r#"was\":\"secret"#)
    });
    incident
        .admin("copy", &[&table, "--where", "plain == 's'"])
        .failed()
        .said(&["hides column plain"]);

    let conditions = [
        r#"note == "x' OR '1'='1""#,
        r#"note == "\\' OR 1=1 -- ""#,
        &nest(15, "note == 'ab'"),
        &format!("v == null || id % 5{} == 2", " + 0".repeat(13)),
    ];
    for (done, condition) in conditions.into_iter().enumerate() {
        incident.copy_where(condition, done + 1);
    }
    incident
        .admin("copy", &[&table, "--where", "1 / (id - 3) == 1"])
        .succeeded();
    incident.wait_for_task("the copy is given up", |task| {
        task["warnings"].to_string().contains("divides by zero")
    });
    run("INSERT INTO t VALUES (6, 6, 'z', 's')");
    wait::eventually("the chosen rows have come", || {
        let found = briefs(Kafka::shared(), &pipeline.topic("t"));
        let expected = ["r0", "r1", "r2", "r3", "r4", "c5", "r1", "r3", "r0", "r2", "r4", "c6"];
        if found == expected {
            Ok(())
        } else {
            Err(format!("{found:?}"))
        }
    });
    incident.cluster.admin(&["pause", pipeline.name()]).succeeded();
    incident.admin("copy", &[&absent]).succeeded();
}

#[test]
fn a_condition_on_mysql_is_checked_at_once_and_its_text_stays_text() {
    let (mut session, pipeline) = small_table(MySql::shared());
    session.run("SET NAMES utf8mb4; UPDATE t SET v = NULL; ALTER TABLE t ADD note VARCHAR(20), ADD secret TEXT");
    copies_only_what_is_chosen(pipeline, |sql| session.run(sql));
}

#[test]
fn a_condition_on_postgres_is_checked_at_once_and_its_text_stays_text() {
    let (mut session, pipeline) =
        on_postgres("CREATE TABLE t (id int PRIMARY KEY, v int, note text, secret text); INSERT INTO t VALUES (0)");
    copies_only_what_is_chosen(pipeline, |sql| session.run(sql));
}

#[test]
fn a_partial_copy_outlasts_a_crash_keeps_each_key_in_order_and_leaves_the_state_alone() {
    const ROWS: u64 = 3000;
    let (kafka, (mut session, pipeline)) = (Kafka::shared(), small_table(MySql::shared()));
    let pipeline = pipeline.to(kafka).set("", "repair", "manual");
    let mut incident = Incident::streaming(1, pipeline.clone());
    let (mut reader, table) = (Reader::new(kafka, &[pipeline.topic("t")]), incident.table("t"));
    reader.take(1);
    session.run(&format!(
        "TRUNCATE t; SET sql_log_bin = 0; INSERT INTO t SELECT n + 1, 0 FROM {}; SET sql_log_bin = 1",
        numbers(ROWS)
    ));
    let before = incident.wait_for_task("it diverges", |task| task["tables"][0]["state"] == "diverged");
    incident
        .cluster
        .apply(&pipeline.clone().set("limits", "rows_per_second", 1000));
    incident
        .admin("copy", &[&table, "--where", "id > 100 && id % 2 == 0"])
        .succeeded();

    // Each key has the values that it was sent with, and how often it was read.
    let mut sent = BTreeMap::<u64, (Vec<u64>, u32)>::new();
    let (mut round, mut has_crashed) = (0, false);
    let chosen = Vec::from_iter(session.rows("SELECT id FROM t WHERE id > 100 AND id % 2 = 0").concat());
    wait::until("every chosen row has come", || {
        round += 1;
        session.run(&format!("UPDATE t SET v = {round} WHERE id % 400 = 0"));
        while let Some(record) = reader.poll() {
            let number = |name: &str| record.value["after"][name].as_u64().expect("nothing is deleted");
            let (values, reads) = sent.entry(number("id")).or_default();
            values.push(number("v"));
            *reads += u32::from(record.value["op"] == "r");
            if sent.len() > 100 && !std::mem::replace(&mut has_crashed, true) {
                incident.cluster.nodes[0].kill();
                assert!(
                    !incident.cluster.nodes[0]
                        .tailrace
                        .process
                        .log()
                        .contains("copied the chosen rows")
                );
                incident.cluster.nodes[0].start_again();
            }
        }
        sent.len() >= chosen.len()
    });
    assert_eq!(Vec::from_iter(sent.keys().map(u64::to_string)), chosen);
    for (id, (values, reads)) in &sent {
        assert!(
            values.is_sorted() && *reads <= 1,
            "row {id} was read {reads} times, and had {values:?}"
        );
    }
    wait::until("the request is used up", || {
        !incident.stored_and_logged().contains("partial_copies")
    });
    let after = incident.wait_for_task("the copy has ended", |task| {
        task["state"] == "running" && task["copy"].is_null()
    });
    assert_eq!(after["tables"], before["tables"]);
}

#[test]
fn a_partial_copy_corrects_the_chosen_rows_of_every_other_sink_and_deletes_none() {
    let (mut session, pipeline) = small_table(MySql::shared());
    session.run("INSERT INTO t VALUES (1, 1), (2, 2), (3, 3)");
    let (lake, stream) = (Lake::folder(), Kinesis::shared().stream(1));
    let mut target = Postgres::shared().create_target(&unique("target"));
    let named = || Pipeline::new(&unique("p"), pipeline.database()).from(&[MySql::shared()]);
    let mut incidents = [
        lake.take(named(), "upsert"),
        named().to_postgres(Postgres::shared(), &target.database),
        stream.take(named()),
    ]
    .map(|pipeline| Incident::streaming(1, pipeline));
    session
        .run("SET sql_log_bin = 0; UPDATE t SET v = v + 10; DELETE FROM t WHERE id = 3; INSERT INTO t VALUES (4, 14)");
    for incident in &mut incidents {
        incident.copy_where("id >= 2", 1);
    }

    let expected = ["0 0", "1 1", "2 12", "3 3", "4 14"];
    lake.table(pipeline.database(), "t")
        .wait_for("SELECT id, v FROM t ORDER BY id", &expected);
    wait::until("the target and the stream have them", || {
        let rows = target.rows(&format!(
            "SELECT id || ' ' || v FROM {}.t ORDER BY id",
            pipeline.database()
        ));
        let new = stream
            .read()
            .into_iter()
            .filter(|it| it.is_new && it.value["data"].is_object());
        let last =
            BTreeMap::from_iter(new.map(|it| (it.value["data"]["id"].to_string(), it.value["data"]["v"].clone())));
        rows.concat() == expected && Vec::from_iter(last.iter().map(|(id, v)| format!("{id} {v}"))) == expected
    });
    for incident in &mut incidents {
        incident.wait_until_diverged(&[]);
    }
}
