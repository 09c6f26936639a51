//! These tests follow a newcomer from a URL to a pipeline.

use testbed::machine::unique;
use testbed::postgres::{PASSWORD, USER};
use testbed::{Certificates, Kafka, Postgres, Tailrace, wait};

use super::{SMALL_TABLE, published, slot};
use crate::scene::brief;

#[test]
fn a_url_prints_rows_and_then_changes_and_leaves_no_slot() {
    let (mut session, _) = published(Postgres::shared(), SMALL_TABLE);
    let mut tailrace = Tailrace::spawn(&[
        "run",
        &Postgres::shared().url(&session.database),
        "--listen",
        "127.0.0.1:0",
    ]);
    tailrace.printed(1);
    session.run("INSERT INTO t VALUES (1, 1); UPDATE t SET v = 2 WHERE id = 1; DELETE FROM t WHERE id = 0");
    let records = tailrace.printed(4);
    assert_eq!(Vec::from_iter(records.iter().map(brief)), ["r0", "c1", "u1", "d0"]);
    let source = &records[1]["source"];
    assert_eq!(
        [&source["connector"], &source["db"], &source["schema"]],
        ["postgresql", &session.database, "public"]
    );
    assert_eq!(slot(&mut session, "slot_name"), None);
    tailrace.stop();
    let slots = "SELECT count(*) FROM pg_replication_slots WHERE database = current_database()";
    wait::until("the temporary slot is gone", || session.value(slots) == "0");
}

#[test]
fn the_statements_that_check_prints_make_it_pass_and_leave_each_table_writable() {
    let server = Postgres::shared();
    let mut session = server.create_database(&unique("db"));
    session.run(&format!(
        r#"{SMALL_TABLE}; CREATE TABLE "lo'ose ""one""" (n int); CREATE TABLE parts (n int) PARTITION BY LIST (n);
           CREATE TABLE part PARTITION OF parts DEFAULT; CREATE SCHEMA other; CREATE TABLE other.heir () INHERITS (t);
           INSERT INTO "lo'ose ""one""" VALUES (1); INSERT INTO parts VALUES (1); REVOKE SELECT ON t FROM {USER}"#
    ));
    let pipeline = server.pipeline(&unique("p"), &session.database);
    let mut run_the_fixes = || {
        let findings = Tailrace::command(&["check", &pipeline.file(), "--json"])
            .failed()
            .json();
        for finding in findings
            .as_array()
            .unwrap()
            .iter()
            .filter(|finding| finding["verdict"] == "fail")
        {
            let fix = finding["fix"].as_str().unwrap();
            session.run(&fix[..=fix.rfind(';').expect("a statement")]);
        }
        Tailrace::check(&pipeline).succeeded();
        session.run(r#"UPDATE "lo'ose ""one""" SET n = 2; UPDATE parts SET n = 2; UPDATE other.heir SET v = 2; CREATE TABLE IF NOT EXISTS later (n int)"#);
    };
    run_the_fixes();
    run_the_fixes();
    session.run("UPDATE later SET n = 1");
    assert_eq!(Tailrace::catch_up(&pipeline).records().len(), 3);
}

#[test]
fn row_security_is_named_and_never_empties_a_copy() {
    let (_session, pipeline) = published(
        Postgres::shared(),
        &format!("{SMALL_TABLE}; ALTER TABLE t ENABLE ROW LEVEL SECURITY"),
    );
    Tailrace::check(&pipeline).failed().said(&["BYPASSRLS"]);
    Tailrace::try_catch_up(&pipeline).failed().said(&["BYPASSRLS"]);
}

#[test]
fn a_root_whose_partitions_are_published_by_themselves_is_refused() {
    let tables = "CREATE TABLE root (id int PRIMARY KEY) PARTITION BY HASH (id);
                  CREATE TABLE leaf PARTITION OF root FOR VALUES WITH (MODULUS 1, REMAINDER 0); INSERT INTO root VALUES (1)";
    let (mut session, pipeline) = published(Postgres::shared(), tables);
    session.run("ALTER PUBLICATION tailrace SET (publish_via_partition_root = false)");
    assert_eq!(Tailrace::catch_up(&pipeline).records()[0]["source"]["table"], "leaf");
    Tailrace::check(&pipeline.set("source", "tables", ["public.root"]))
        .failed()
        .said(&["publish_via_partition_root = true"]);
}

#[test]
fn init_writes_a_file_that_runs() {
    let (session, _) = published(
        Postgres::shared(),
        &format!("{SMALL_TABLE}; CREATE UNLOGGED TABLE scratch (n int)"),
    );
    let written = Tailrace::command(&["init", &Postgres::shared().url(&session.database)])
        .succeeded()
        .stdout;
    assert!(!written.contains(PASSWORD), "{written}");
    let file = testbed::machine::scratch("init").join("pipeline.toml");
    testbed::machine::write(&file, written);
    let arguments = ["run", file.to_str().unwrap(), "--until-caught-up"];
    assert_eq!(
        Tailrace::spawn_with(&arguments, &[("PGPASSWORD", PASSWORD)])
            .finish()
            .succeeded()
            .records()
            .len(),
        1
    );
}

#[test]
fn tls_is_verified_as_far_as_the_mode_says() {
    let certificates = Certificates::for_host("db.example");
    let server = Postgres::start_with_tls(&certificates);
    let (mut session, pipeline) = published(&server, SMALL_TABLE);
    let with = |mode: &str, authority: &Certificates| {
        pipeline
            .clone()
            .set("source.tls", "mode", mode)
            .set("source.tls", "ca_file", authority.path("ca.pem"))
    };
    let mut tailrace = Tailrace::run(&with("verify_ca", &certificates).to(Kafka::shared()));
    tailrace.wait_for_rows(1);
    let plain = format!(
        "SELECT count(*) FILTER (WHERE NOT ssl), count(*) > 1 FROM pg_stat_ssl JOIN pg_stat_activity USING (pid) WHERE usename = '{USER}' AND state IS NOT NULL AND state <> 'starting'"
    );
    assert_eq!(session.rows(&plain), [["0", "t"]]);
    Tailrace::check(&with("verify_identity", &certificates))
        .failed()
        .said(&["certificate is refused"]);
    Tailrace::check(&with("verify_ca", &Certificates::for_host("db.example")))
        .failed()
        .said(&["certificate is refused"]);
    Tailrace::check(&pipeline.clone().set("source", "password", "wrong"))
        .failed()
        .said(&["source.password"]);
    let (_session, without_tls) = published(Postgres::shared(), SMALL_TABLE);
    Tailrace::check(&without_tls.set("source.tls", "mode", "required"))
        .failed()
        .said(&["does not offer TLS"]);
}
