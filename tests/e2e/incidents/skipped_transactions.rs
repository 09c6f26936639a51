//! These tests skip what a source cannot read.

use std::io::Write;
use std::process::{Command, Stdio};

use serde_json::json;
use testbed::lake::Lake;
use testbed::machine::unique;
use testbed::tailrace::binary;
use testbed::{Kafka, MySql, Pipeline, Postgres, Tailrace, wait};

use super::Incident;
use crate::folding::wait_until_equal;
use crate::scene::{briefs, small_table};

#[track_caller]
fn wait_for_briefs(pipeline: &Pipeline, table: &str, expected: &[&str]) {
    wait::eventually("the topic has exactly these changes", || {
        let found = briefs(Kafka::shared(), &pipeline.topic(table));
        if found == expected {
            Ok(())
        } else {
            Err(format!("{found:?}"))
        }
    });
}

/// This function answers the command's question, and returns whether the command has succeeded.
fn answer(incident: &mut Incident, reply: &str) -> bool {
    let address = incident
        .cluster
        .nodes
        .iter_mut()
        .find_map(|node| node.is_awake().then_some(&node.address));
    let mut command = Command::new(binary());
    command.args([
        "skip",
        incident.pipeline.name(),
        "--shard",
        "s1",
        "--cluster",
        address.unwrap(),
    ]);
    let mut child = command
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    writeln!(child.stdin.take().unwrap(), "{reply}").unwrap();
    child.wait().unwrap().success()
}

#[test]
fn a_logged_statement_is_skipped_once_through_crashes_and_all_else_arrives() {
    let mysql = MySql::start();
    let (mut session, pipeline) = small_table(&mysql);
    session.run("CREATE TABLE u (id INT PRIMARY KEY); INSERT INTO u VALUES (0)");
    let pipeline = pipeline.to(Kafka::shared());
    let mut incident = Incident::streaming(3, pipeline.clone());
    let table = incident.table("t");
    incident
        .admin("skip", &["--yes"])
        .failed()
        .said(&["is running", "no row, record or transaction"]);

    // The insert is not safe as a statement, so it is logged as a row in the same transaction.
    session.run(
        "INSERT INTO t VALUES (1, 1); SET binlog_format = MIXED;
         BEGIN; UPDATE t SET v = 987654 WHERE id = 1; INSERT INTO u VALUES (LENGTH(UUID())); COMMIT;
         SET binlog_format = ROW; INSERT INTO t VALUES (2, 2);
         SET binlog_row_image = MINIMAL; UPDATE t SET v = 5 WHERE id = 2; SET binlog_row_image = FULL;
         INSERT INTO t VALUES (3, 3)",
    );
    let first = incident.blocker();
    assert_eq!(
        (&first["extent"], &first["tables"]),
        (&json!("transaction"), &json!([table]))
    );
    let id = first["id"].as_str().unwrap();
    assert!(id.starts_with(&mysql.value("SELECT @@server_uuid")), "{first}");
    incident
        .admin("skip", &[])
        .failed()
        .said(&[&table, id, "logged as a statement", "nothing was skipped"]);
    assert!(!answer(&mut incident, "y"));

    // The owner is gone just after the request, whether or not it has heard of it.
    let owner = incident.owner();
    incident.admin("skip", &["--yes", "--no-wait"]).succeeded();
    incident.cluster.nodes[owner].kill();
    incident.wait_for_task("the next blocker stops it", |task| {
        task["state"] == "failed" && task["problem"].to_string().contains("only some columns")
    });
    incident
        .admin("skip", &["--yes", "--id", id])
        .failed()
        .said(&["no blocker of task", "has the id"]);
    assert!(answer(&mut incident, "s1"));
    incident.wait_until_diverged(&[".t"]);
    wait_for_briefs(&pipeline, "t", &["r0", "c1", "c2", "c3"]);
    wait_for_briefs(&pipeline, "u", &["r0", "c36"]);

    incident.cluster.nodes[owner].start_again();
    incident.cluster.wait_for_node(owner, "up");
    let owner = incident.owner();
    incident.cluster.nodes[owner].kill();
    session.run("INSERT INTO t VALUES (4, 4)");
    wait_for_briefs(&pipeline, "t", &["r0", "c1", "c2", "c3", "c4"]);
    incident.wait_until_diverged(&[".t"]);
    wait::until("the requests are used up", || {
        !incident.stored_and_logged().contains("\"skips\"")
    });
    assert!(!incident.stored_and_logged().contains("987654"));

    incident.admin("copy", &[&table]).succeeded();
    wait_until_equal(&pipeline, &mut session, "t", "id, v");
    incident.wait_until_diverged(&[]);
}

#[test]
fn a_run_that_has_ended_says_how_its_next_start_skips_a_call_or_an_incident() {
    let mysql = MySql::start();
    let (mut session, pipeline) = small_table(&mysql);
    session.run(
        "CREATE TABLE m (id INT PRIMARY KEY, b TEXT) ENGINE = MyISAM;
         CREATE FUNCTION bump() RETURNS INT DETERMINISTIC BEGIN UPDATE t SET v = v + 1; RETURN 1; END",
    );
    let pipeline = pipeline.to(Kafka::shared());
    Tailrace::catch_up(&pipeline);
    session.run("SET binlog_format = STATEMENT; SELECT bump(); SET binlog_format = ROW; INSERT INTO t VALUES (1, 1)");
    mysql.run("SET GLOBAL binlog_stmt_cache_size = 4096, GLOBAL max_binlog_stmt_cache_size = 4096");
    let unlogged = format!("INSERT INTO {}.m VALUES (1, REPEAT('x', 60000))", pipeline.database());
    mysql.session().try_run(&unlogged).unwrap_err();
    session.run("INSERT INTO t VALUES (2, 2)");

    let mut outcome = Tailrace::try_catch_up(&pipeline);
    for cause in ["stored function", "could not log"] {
        let log = outcome.failed().said(&[cause]).stderr;
        let id = log.rsplit_once("--skip s1 ").expect(&log).1.trim();
        outcome = Tailrace::command(&["run", &pipeline.file(), "--until-caught-up", "--skip", "s1", id]);
    }
    let outcome = outcome.said(&[".m is diverged", ".t is diverged", "and 1 more before that"]);
    assert_eq!(outcome.status.code(), Some(4));
    assert_eq!(briefs(Kafka::shared(), &pipeline.topic("t")), ["r0", "c1", "c2"]);
}

#[test]
fn a_transaction_that_postgres_cannot_send_is_skipped() {
    let (postgres, database) = (Postgres::shared(), unique("db"));
    let creation = format!("CREATE DATABASE {database} ENCODING 'SQL_ASCII' LOCALE 'C' TEMPLATE template0");
    postgres.session("postgres").run(&creation);
    let mut session = postgres.session(&database);
    session.run(
        "CREATE TABLE t (id int PRIMARY KEY, v text); GRANT SELECT ON t TO PUBLIC; INSERT INTO t VALUES (0, 'a');
         CREATE PUBLICATION tailrace FOR ALL TABLES",
    );
    let pipeline = postgres.pipeline(&unique("p"), &database).to(Kafka::shared());
    let mut incident = Incident::streaming(1, pipeline.clone());
    session.run("INSERT INTO t VALUES (1, 'a')");
    session.run(r"INSERT INTO t VALUES (2, 'b'), (3, E'\xff'), (4, 'd')");
    session.run("INSERT INTO t VALUES (5, 'e')");
    let blocker = incident.blocker();
    assert_eq!(
        (&blocker["extent"], &blocker["tables"]),
        (&json!("transaction"), &json!([]))
    );
    incident.skip(&blocker);
    incident.wait_until_diverged(&[".t"]);
    incident.cluster.nodes[0].kill();
    incident.cluster.nodes[0].start_again();
    session.run("INSERT INTO t VALUES (6, 'f')");
    wait_for_briefs(&pipeline, "t", &["r0", "c1", "c2", "c5", "c6"]);
    incident.wait_until_diverged(&[".t"]);
}

#[test]
fn each_unreadable_record_of_a_topic_is_skipped_by_itself() {
    let (kafka, lake, topic) = (Kafka::shared(), Lake::folder(), unique("mixed"));
    let record = |id: u32, value: &str| {
        format!(r#"{{"after":{{"id":{id},"v":{value}}},"source":{{"name":"s1","db":"d","table":"t"}},"op":"c"}}"#)
    };
    kafka.create_topic(&topic, 1, &[]);
    let unparsed = r#"{"secret-value": 1"#.to_owned();
    kafka.write(
        &topic,
        &[record(1, "1"), record(2, r#""secret-value""#), unparsed, record(3, "3")],
    );
    let pipeline = Pipeline::of_topics(&unique("p"), kafka, &topic).set("source", "guess_types", true);
    let mut incident = Incident::start(1, lake.take(pipeline, "append"), "p0");
    for (offset, tables) in [(1, json!(["d.t"])), (2, json!([]))] {
        let place = format!("offset {offset}");
        incident.wait_for_task("the record stops it", |task| {
            task["problem"].to_string().contains(&place)
        });
        let blocker = incident.blocker();
        assert_eq!(
            (&blocker["id"], &blocker["tables"]),
            (&json!(format!("{topic}@{offset}")), &tables)
        );
        incident.admin("skip", &["--yes"]).succeeded();
    }
    incident.wait_until_diverged(&["*.*", "d.t"]);
    lake.table("d", "t")
        .wait_for("SELECT id, _cdc.offset FROM t ORDER BY id", &["1 0", "3 3"]);
    assert!(!incident.stored_and_logged().contains("secret-value"));
    incident
        .admin("copy", &["d.t", "--where", "id == 2"])
        .failed()
        .said(&["no tables to read"]);
    for table in ["*.*", "d.t"] {
        incident.admin("accept", &[table]).succeeded();
    }
    incident.wait_until_diverged(&[]);
}
