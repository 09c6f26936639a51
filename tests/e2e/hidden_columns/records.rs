//! These tests cover all that a Kafka or Kinesis pipeline writes beside its rows.

use serde_json::json;
use testbed::kinesis::Kinesis;
use testbed::{Kafka, Tailrace, wait};

use super::{assert_no_secret, assert_no_secret_in_kafka, discreet, people, scene, with_format};
use crate::folding::folded;

const ACCOUNTS: &str = "CREATE TABLE t (login VARCHAR(20) PRIMARY KEY, id INT, ssn VARCHAR(20), body MEDIUMTEXT);
    INSERT INTO t (login, id, ssn) VALUES ('SECRET1', 1, 'SECRET'), ('SECRET2', 2, 'SECRET'), ('SECRET3', 3, 'SECRET')";

#[test]
fn no_key_header_dead_letter_statement_checkpoint_or_verdict_holds_a_hidden_value() {
    let format = "schema_changes = true\nvalue_schemas = true\nexclude_columns = ['@.t.ssn']
        hash = [{ columns = ['@.t.login'], salt = 'pepper' }]";
    let (kafka, (mut session, pipeline)) = (Kafka::shared(), scene(ACCOUNTS, format));
    let dead_letters = format!("{}-dead", pipeline.name());
    let pipeline =
        pipeline
            .to(kafka)
            .set("source.copy", "chunk_rows", 1)
            .set("sink", "dead_letter_topic", &*dead_letters);
    // The limit keeps the chunks in transactions of their own, so that a checkpoint holds the copy's place.
    discreet(Tailrace::catch_up(&pipeline.clone().set(
        "limits",
        "rows_per_second",
        1,
    )));
    let checkpoints = kafka.read(&pipeline.checkpoint_topic());

    session.run(
        "UPDATE t SET login = 'SECRET4' WHERE id = 1; ALTER TABLE t ALTER ssn SET DEFAULT 'SECRET' /* SECRET */;
         INSERT INTO t VALUES ('SECRET5', 5, 'SECRET', REPEAT('x', 2000000));
         SET sql_log_bin = 0; DELETE FROM t WHERE id = 2; SET sql_log_bin = 1",
    );
    let mut tailrace = Tailrace::run(&pipeline);
    tailrace.wait_for_metric("tailrace_dead_letters_total", &[], |count| count == 1.0);
    wait::eventually("verify finds the missing row and the extra one", || {
        let verdict = discreet(tailrace.admin(&["verify", pipeline.name(), "--json"])).stdout;
        (verdict.contains("(a hidden key)") && verdict.contains("login"))
            .then_some(())
            .ok_or(verdict)
    });
    discreet(tailrace.admin(&["tasks", "--json"]));
    assert_no_secret(&tailrace.logged("dead-letter"));
    tailrace.stop();
    assert!(
        checkpoints
            .iter()
            .any(|record| record.value.to_string().contains("\"sealed\"")),
        "{checkpoints:?}"
    );
    assert_eq!(kafka.read(&dead_letters).len(), 1);
    assert_eq!(
        kafka.read(pipeline.name())[0].value["payload"]["ddl"],
        "ALTER TABLE t ALTER ssn SET DEFAULT '?'"
    );
    assert_no_secret_in_kafka(&pipeline);
}

#[test]
fn a_copys_place_in_a_hidden_key_stays_out_of_checkpoints_after_a_rename() {
    let format = "exclude_columns = ['@.t.login', '@.t.ssn']\nkeys = [{ tables = ['@.t'], columns = ['id'] }]";
    let (mut session, pipeline) = scene(ACCOUNTS, format);
    let pipeline =
        pipeline
            .to(Kafka::shared())
            .set("source.copy", "chunk_rows", 1)
            .set("limits", "rows_per_second", 10);
    Tailrace::catch_up(&pipeline);
    session.run("ALTER TABLE t RENAME COLUMN login TO account");
    Tailrace::catch_up(&pipeline);
    discreet(Tailrace::command(&[
        "run",
        &pipeline.file(),
        "--until-caught-up",
        "--copy-again",
    ]))
    .succeeded();
    assert_eq!(Kafka::shared().read(&pipeline.topic("t")).len(), 6);
    assert_no_secret_in_kafka(&pipeline);
}

#[test]
fn a_repairs_delete_leaves_out_a_column_that_has_been_hidden_since() {
    let (kafka, (mut session, plain)) = (Kafka::shared(), scene(&people(&["t"]), ""));
    let plain = plain.to(kafka);
    Tailrace::catch_up(&plain);
    session.run("TRUNCATE t");
    let pipeline = with_format(&plain, "mask = [{ columns = ['@.t.ssn'], length = 1 }]");
    Tailrace::catch_up(&pipeline);
    assert_eq!(folded(&pipeline, "t", "id"), Vec::<Vec<String>>::new());
    assert_eq!(
        kafka.read(&pipeline.topic("t"))[1].value["before"],
        json!({"id": 1, "name": "ann"})
    );
}

#[test]
fn the_rules_apply_to_the_records_and_partition_keys_of_dms_on_kinesis() {
    let format = "include_partition_value = true\nmask = [{ columns = ['@.t.ssn'], length = 2 }]
        exclude_columns = ['@.t.body']\nhash = [{ columns = ['@.t.login'], salt = '' }]";
    let (mut session, pipeline) = scene(ACCOUNTS, format);
    session.run("UPDATE t SET body = 'SECRET'");
    let stream = Kinesis::shared().stream(1);
    let mut tailrace = Tailrace::run(&stream.take(pipeline));
    tailrace.wait_for_metric("tailrace_rows_out_total", &[], |sent| sent == 3.0);
    let digest = &session.rows("SELECT SHA2('SECRET1', 256)")[0][0];
    let records = Vec::from_iter(stream.read().into_iter().map(|record| record.value));
    let first = records.iter().find(|record| record["data"]["id"] == 1).unwrap();
    assert_eq!(first["data"], json!({"login": digest, "id": 1, "ssn": "**"}));
    assert_eq!(first["metadata"]["partition-key-value"], json!(digest));
    assert_no_secret(&json!(records).to_string());
}
