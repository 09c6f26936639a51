//! These tests skip a row that a format or a sink refuses.

use std::collections::BTreeSet;

use serde_json::json;
use testbed::kinesis::Kinesis;
use testbed::lake::Lake;
use testbed::machine::unique;
use testbed::{Cluster, Kafka, MySql, Pipeline, Postgres, wait};

use super::{Incident, on_postgres};
use crate::folding::folded;
use crate::scene::small_table;

#[track_caller]
fn wait_for_rows(mut read: impl FnMut() -> Vec<Vec<String>>, expected: &[&str]) {
    wait::eventually("the sink has exactly these rows", || {
        let found = Vec::from_iter(read().iter().map(|row| row.join(" ")));
        if found == expected {
            Ok(())
        } else {
            Err(format!("{found:?}"))
        }
    });
}

/// The table `t (id, v, body)` holds the row 0.
fn skip_oversized_rows(pipeline: Pipeline, mut run: impl FnMut(&str)) {
    let (kafka, pipeline) = (
        Kafka::shared(),
        pipeline.to(Kafka::shared()).set("", "repair", "manual"),
    );
    kafka.create_topic(&pipeline.topic("t"), 1, &[("max.message.bytes", "20000")]);
    let mut incident = Incident::streaming(1, pipeline.clone());
    let table = incident.table("t");
    run("INSERT INTO t VALUES (1, 1, 'a'), (7, 1, 'a')");
    run("INSERT INTO t VALUES (2, 2, 'b'), (3, 3, REPEAT('private', 5000)), (4, 4, 'd')");
    let first = incident.blocker();
    assert_eq!(
        (&first["key"], &first["tables"], &first["stops_task"]),
        (&json!("id = 3"), &json!([table]), &json!(false))
    );
    assert!(
        first["position"].as_str().unwrap().starts_with("transaction "),
        "{first}"
    );
    incident
        .admin("copy", &[&table, "--where", "id == 2"])
        .failed()
        .said(&["is parked"]);

    // The table misses these while it is parked, and one of them is too large as well.
    run(
        "UPDATE t SET v = 9 WHERE id = 0; DELETE FROM t WHERE id = 7; INSERT INTO t VALUES (5, 5, REPEAT('private', 5000))",
    );
    incident.cluster.nodes[0].kill();
    incident.cluster.nodes[0].start_again();
    incident.wait_for_task("it runs again", |task| task["state"] == "running");
    incident.skip(&first);
    incident.wait_for_task("the other row parks it", |task| {
        task["problem"].to_string().contains(r#"id\":5"#)
    });
    let second = incident.blocker();
    assert_eq!(second["key"], "id = 5");
    incident.skip(&second);
    incident.wait_until_diverged(&[".t"]);
    run("INSERT INTO t VALUES (6, 6, 'f')");
    wait_for_rows(|| folded(&pipeline, "t", "id, v"), &["0 9", "1 1", "2 2", "4 4", "6 6"]);
    assert!(!incident.stored_and_logged().contains("privateprivate"));

    kafka.set_topic_settings(&pipeline.topic("t"), &[("max.message.bytes", "200000")]);
    incident.admin("copy", &[&table]).succeeded();
    incident.wait_until_diverged(&[]);
    wait_for_rows(|| folded(&pipeline, "t", "id"), &["0", "1", "2", "3", "4", "5", "6"]);
}

#[test]
fn rows_of_mysql_that_are_too_large_for_kafka_are_skipped_and_what_they_held_up_is_sent() {
    let (mut session, pipeline) = small_table(MySql::shared());
    session.run("ALTER TABLE t ADD body TEXT");
    skip_oversized_rows(pipeline, |sql| session.run(sql));
}

#[test]
fn rows_of_postgres_that_are_too_large_for_kafka_are_skipped_and_what_they_held_up_is_sent() {
    let (mut session, pipeline) =
        on_postgres("CREATE TABLE t (id int PRIMARY KEY, v int, body text); INSERT INTO t VALUES (0, 0)");
    skip_oversized_rows(pipeline, |sql| session.run(sql));
}

#[test]
fn only_an_admin_sees_a_blocker_and_a_hashed_key_shows_as_its_digest() {
    let (kafka, (mut session, pipeline)) = (Kafka::shared(), small_table(MySql::shared()));
    session.run(
        "CREATE TABLE h (email VARCHAR(40) PRIMARY KEY, body TEXT); INSERT INTO h VALUES ('ann@example.com', 'a')",
    );
    let pipeline = pipeline
        .to(kafka)
        .with("[[format.hash]]\ncolumns = ['*.h.email']\nsalt = '${MYSQL_PASSWORD}'");
    kafka.create_topic(&pipeline.topic("h"), 1, &[("max.message.bytes", "20000")]);
    let tls = testbed::machine::scratch("certs").join("tls").display().to_string();
    testbed::Tailrace::command(&["certs", &tls]).succeeded();
    let mut cluster = Cluster::start_with(1, &["--tls-dir", &tls]);
    cluster.apply(&pipeline);
    let digest = testbed::Reader::new(kafka, &[pipeline.topic("h")]).take(1)[0].value["after"]["email"].clone();
    let mut incident = Incident {
        cluster,
        pipeline,
        shard: "s1",
    };
    session.run("UPDATE h SET body = REPEAT('x', 30000)");
    let blocker = incident.blocker();
    assert_eq!(blocker["key"], format!("email = {digest}"));
    let (reader, table) = (format!("{tls}/reader.token"), incident.table("t"));
    let denied = [
        incident.admin("skip", &["--json", "--token-file", &reader]),
        incident.admin("copy", &[&table, "--where", "id == 0", "--token-file", &reader]),
    ];
    assert_eq!(denied.map(|outcome| outcome.status.code()), [Some(5); 2]);
    incident.skip(&blocker);
    incident.wait_until_diverged(&[".h"]);
    assert!(!incident.stored_and_logged().contains("ann@"));
}

#[test]
fn a_row_that_a_target_refuses_is_skipped_whether_it_comes_from_a_database_or_a_topic() {
    let (mut session, pipeline) = small_table(MySql::shared());
    let relay = Pipeline::new(&unique("relay"), pipeline.database())
        .from(&[MySql::shared()])
        .to(Kafka::shared())
        .set("format", "value_schemas", true);
    let mut relaying = testbed::Tailrace::run(&relay);
    relaying.wait_for_rows(1);
    let relayed = Pipeline::of_topics(&unique("p"), Kafka::shared(), &relay.topic("t"));
    let schema = pipeline.database().to_owned();
    let mut incidents = [(pipeline, "s1"), (relayed, "p0")].map(|(pipeline, shard)| {
        let mut target = Postgres::shared().create_target(&unique("target"));
        target.run(&format!("SET ROLE loader; CREATE SCHEMA {schema}; SET search_path = {schema}; CREATE TABLE t (id int PRIMARY KEY, v smallint)"));
        let incident = Incident::start(1, pipeline.to_postgres(Postgres::shared(), &target.database), shard);
        wait_for_rows(|| target.rows("SELECT id, v FROM t"), &["0 0"]);
        (incident, target)
    });
    session.run("INSERT INTO t VALUES (1, 1), (2, 987654), (3, 3); UPDATE t SET v = 4 WHERE id = 0");
    for (incident, target) in &mut incidents {
        let blocker = incident.blocker();
        assert_eq!(blocker["key"], "id = 2");
        incident.skip(&blocker);
        incident.wait_until_diverged(&[".t"]);
        wait_for_rows(
            || target.rows("SELECT id, v FROM t ORDER BY id"),
            &["0 4", "1 1", "3 3"],
        );
        assert!(!incident.stored_and_logged().contains("987654"));
    }
}

#[test]
fn a_row_that_is_too_large_for_kinesis_is_skipped_whether_it_parks_its_table_or_stops_its_task() {
    for oversized in ["park", "stop"] {
        let (stream, (mut session, pipeline)) = (Kinesis::shared().stream(1), small_table(MySql::shared()));
        session.run("ALTER TABLE t ADD body MEDIUMTEXT");
        let mut incident = Incident::streaming(1, stream.take(pipeline).set("sink", "oversized", oversized));
        session.run("INSERT INTO t VALUES (1, 1, 'a'), (2, 2, REPEAT('x', 1100000)), (3, 3, 'c')");
        let blocker = incident.blocker();
        assert_eq!(
            (&blocker["key"], &blocker["stops_task"]),
            (&json!("id = 2"), &json!(oversized == "stop"))
        );
        incident.skip(&blocker);
        incident.wait_until_diverged(&[".t"]);
        let ids = || {
            let new = stream
                .read()
                .into_iter()
                .filter(|it| it.is_new && it.value["data"].is_object());
            let mut ids = Vec::from_iter(new.map(|it| vec![it.value["data"]["id"].to_string()]));
            ids.sort();
            ids
        };
        wait_for_rows(ids, &["0", "1", "3"]);
    }
}

#[test]
fn a_row_that_an_iceberg_log_cannot_take_is_skipped_and_no_other_change_is_lost() {
    let (mut session, pipeline) =
        on_postgres("CREATE TABLE t (id int PRIMARY KEY, v numeric(9, 2)); INSERT INTO t VALUES (0, 0)");
    let lake = Lake::folder();
    let mut incident = Incident::streaming(1, lake.take(pipeline, "append"));
    session.run("INSERT INTO t VALUES (1, 1), (2, 'NaN'), (3, 3), (4, 'NaN'); UPDATE t SET v = 5 WHERE id = 1");
    // No checkpoint lies between the two rows, so the first request has to outlast the second.
    for (key, state) in [("id = 2", "requested"), ("id = 4", "skipped")] {
        let blocker = incident.blocker();
        assert_eq!((&blocker["key"], &blocker["stops_task"]), (&json!(key), &json!(true)));
        assert_eq!(
            incident.admin("skip", &["--yes", "--json"]).succeeded().json()["state"],
            state
        );
    }
    incident.wait_until_diverged(&[".t"]);
    let changes = "SELECT id, v::int FROM t ORDER BY _sequence";
    lake.table("public", "t")
        .wait_for(changes, &["0 0", "1 1", "3 3", "1 5"]);
}

#[test]
fn a_row_that_a_transform_refuses_is_skipped() {
    let (kafka, topic, (mut session, pipeline)) = (Kafka::shared(), unique("named"), small_table(MySql::shared()));
    session.run(&format!("ALTER TABLE t ADD topic VARCHAR(80) DEFAULT '{topic}'"));
    let pipeline = pipeline
        .to(kafka)
        .with("[[format.transforms]]\ntype = 'extract_field'\nfield = 'after'");
    let mut incident = Incident::streaming(
        1,
        pipeline.with("[[format.transforms]]\ntype = 'extract_topic'\nfield = 'topic'"),
    );
    session.run("INSERT INTO t VALUES (1, 1, DEFAULT), (2, 2, NULL), (3, 3, DEFAULT)");
    let blocker = incident.blocker();
    assert_eq!(
        (&blocker["key"], &blocker["stops_task"]),
        (&json!("id = 2"), &json!(false))
    );
    incident.skip(&blocker);
    // Such records cannot be read back, so the repair sends every row again.
    let ids = || {
        let ids = BTreeSet::from_iter(kafka.read(&topic).iter().map(|it| vec![it.value["id"].to_string()]));
        Vec::from_iter(ids)
    };
    wait_for_rows(ids, &["0", "1", "3"]);
    incident.wait_for_task("the table is diverged", |task| {
        task["tables"][0]["state"] == "diverged" && task["tables"][0]["cause"].to_string().contains("skipped")
    });
}

#[test]
fn an_outbox_row_that_cannot_become_an_event_is_skipped() {
    let (kafka, kind) = (Kafka::shared(), unique("order"));
    let (mut session, pipeline) = on_postgres(&format!(
        "CREATE TABLE outbox (id int PRIMARY KEY, aggregatetype text, aggregateid text, payload text);
         INSERT INTO outbox VALUES (0, '{kind}', 'k', 'first')"
    ));
    let mut incident = Incident::streaming(1, pipeline.to(kafka).with("[[format.transforms]]\ntype = 'outbox'"));
    session.run(&format!(
        "INSERT INTO outbox VALUES (1, '{kind}', 'k', 'second'), (2, 'no topic!', 'k', 'lost'), (3, '{kind}', 'k', 'third')"
    ));
    let blocker = incident.blocker();
    assert_eq!(
        (&blocker["key"], &blocker["stops_task"]),
        (&json!("id = 2"), &json!(true))
    );
    incident.skip(&blocker);
    incident.wait_until_diverged(&[".outbox"]);
    let events = || {
        Vec::from_iter(
            kafka
                .read(&format!("outbox.event.{kind}"))
                .iter()
                .map(|it| vec![it.value.to_string()]),
        )
    };
    wait_for_rows(events, &["\"first\"", "\"second\"", "\"third\""]);
}

#[test]
fn a_row_that_does_not_fit_an_iceberg_mirror_is_skipped() {
    let (lake, (mut session, pipeline)) = (Lake::folder(), small_table(MySql::shared()));
    session.run("DROP TABLE t; CREATE TABLE t (day DATE PRIMARY KEY, v INT); INSERT INTO t VALUES ('2026-01-01', 1)");
    let table = lake.table(pipeline.database(), "t");
    let mut incident = Incident::streaming(1, lake.take(pipeline, "upsert"));
    session.run("SET sql_mode = ''; INSERT INTO t VALUES ('2026-01-02', 2), ('0000-00-00', 3), ('2026-01-04', 4)");
    let blocker = incident.blocker();
    assert!(
        blocker["key"].as_str().unwrap().starts_with("day = 0000-00-00"),
        "{blocker}"
    );
    incident.skip(&blocker);
    incident.wait_until_diverged(&[".t"]);
    table.wait_for("SELECT v FROM t ORDER BY v", &["1", "2", "4"]);
}
