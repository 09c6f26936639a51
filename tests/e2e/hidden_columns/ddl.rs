//! A rule follows its column, or the table stops. All DDL here runs while Tailrace is stopped.

use std::path::Path;

use serde_json::json;
use testbed::tailrace::Outcome;
use testbed::{Cluster, Kafka, MySql, Pipeline, Tailrace, machine, wait};

use super::{assert_no_secret_in_kafka, discreet, people, printed_row, scene, with_format};

fn resume(pipeline: &Pipeline, folder: &Path) -> Outcome {
    discreet(Tailrace::command(&[
        "run",
        &pipeline.file(),
        "--data-dir",
        folder.to_str().unwrap(),
        "--until-caught-up",
    ]))
}

fn excluding(tables: &[&str]) -> String {
    format!(
        "exclude_columns = {:?}",
        Vec::from_iter(tables.iter().map(|table| format!("@.{table}.ssn")))
    )
}

#[test]
fn a_rule_follows_its_column_through_renames_swaps_and_tools() {
    const TABLES: [&str; 8] = [
        "renamed", "changed", "swapped", "moved", "ghosted", "percona", "computed", "dropped",
    ];
    let (mut session, pipeline) = scene(&people(&TABLES), &excluding(&TABLES));
    let (pipeline, folder) = (pipeline.set("", "repair", "manual"), machine::scratch("data"));
    let outside = machine::unique("outside");
    session.run("ALTER TABLE computed ADD early VARCHAR(30) AS (CONCAT('it''s ', ssn))");
    assert_eq!(
        printed_row(&resume(&pipeline, &folder).succeeded(), "computed", 1),
        json!({"id": 1, "name": "ann"})
    );

    session.run(&format!(
        "ALTER TABLE renamed RENAME COLUMN ssn TO tax_id;
         ALTER TABLE changed CHANGE SSN tax_id VARCHAR(30);
         ALTER TABLE swapped CHANGE ssn name VARCHAR(20), CHANGE name ssn VARCHAR(20);
         CREATE DATABASE {outside}; RENAME TABLE moved TO {outside}.x;
         ALTER TABLE {outside}.x RENAME COLUMN ssn TO tax_id; RENAME TABLE {outside}.x TO arrived;
         ALTER TABLE computed ADD late VARCHAR(30) AS (UPPER(ssn)) STORED, ADD twice INT AS (id * 2);
         ALTER TABLE dropped DROP ssn, ADD city VARCHAR(20);

         CREATE /* gh-ost */ TABLE _ghosted_ghc (id INT PRIMARY KEY); CREATE /* gh-ost */ TABLE _ghosted_gho LIKE ghosted;
         ALTER /* gh-ost */ TABLE _ghosted_gho CHANGE ssn tax_id VARCHAR(20); INSERT INTO _ghosted_gho SELECT * FROM ghosted;
         RENAME /* gh-ost */ TABLE ghosted TO _ghosted_del, _ghosted_gho TO ghosted; DROP TABLE _ghosted_ghc, _ghosted_del;

         CREATE TABLE shadow (id INT PRIMARY KEY, ssn VARCHAR(20), name VARCHAR(20));
         ALTER TABLE shadow CHANGE ssn tax_id VARCHAR(20);
         CREATE TRIGGER pt_osc_d_percona_ins AFTER INSERT ON percona FOR EACH ROW
             REPLACE INTO `shadow` (`id`, `tax_id`, `name`) VALUES (NEW.`id`, NEW.`ssn`, NEW.`name`);
         INSERT INTO shadow SELECT * FROM percona;
         RENAME TABLE percona TO _percona_old, shadow TO percona; DROP TABLE _percona_old"
    ));
    // The rows come in a later run than the DDL, so that only the checkpoint knows of it.
    assert_eq!(
        printed_row(&resume(&pipeline, &folder), "shadow", 1),
        json!({"id": 1, "name": "ann"})
    );
    for table in ["renamed", "changed", "swapped", "arrived", "ghosted", "percona"] {
        session.run(&format!("INSERT INTO {table} VALUES (2, 'SECRET2', 'bob')"));
    }
    session.run("INSERT INTO computed (id, ssn, name) VALUES (2, 'SECRET2', 'bob'); INSERT INTO dropped VALUES (2, 'bob', 'Oslo')");
    let ended = resume(&pipeline, &folder).said(&["also applies to", ".renamed.tax_id"]);
    for table in ["renamed", "changed", "arrived", "ghosted", "percona"] {
        assert_eq!(
            printed_row(&ended, table, 2),
            json!({"id": 2, "name": "bob"}),
            "{table}"
        );
    }
    assert_eq!(printed_row(&ended, "swapped", 2), json!({"id": 2}));
    assert_eq!(
        printed_row(&ended, "computed", 2),
        json!({"id": 2, "name": "bob", "twice": 4})
    );
    assert_eq!(
        printed_row(&ended, "dropped", 2),
        json!({"id": 2, "name": "bob", "city": "Oslo"})
    );
}

#[test]
fn a_table_that_is_rebuilt_by_hand_with_another_name_for_the_column_stops() {
    let (mut session, plain) = scene(&people(&["t", "same"]), "");
    let plain = plain.clone().set(
        "source",
        "tables",
        ["t", "same"].map(|it| format!("{}.{it}", plain.database())),
    );
    let (pipeline, folder) = (
        with_format(&plain, "exclude_columns = ['*.*.ssn']"),
        machine::scratch("data"),
    );
    resume(&pipeline, &folder).succeeded();
    session.run(
        "CREATE TABLE t2 (id INT PRIMARY KEY, tax_id VARCHAR(20), name VARCHAR(20)); INSERT INTO t2 SELECT * FROM t;
         RENAME TABLE t TO old, t2 TO t; INSERT INTO t VALUES (2, 'SECRET2', 'bob');
         INSERT INTO same VALUES (2, 'SECRET2', 'bob')",
    );
    let ended = resume(&pipeline, &folder)
        .failed()
        .said(&["hides column ssn, which these rows lack", "optional_columns"]);
    assert_eq!(printed_row(&ended, "same", 2), json!({"id": 2, "name": "bob"}));
}

#[test]
fn a_default_or_a_number_that_is_computed_from_a_masked_column_is_hidden_and_stops_nothing() {
    for (server, default) in [
        (MySql::shared(), "(CONCAT(ssn, ''))"),
        (MySql::shared_mariadb(), "CONCAT(ssn, '')"),
    ] {
        let (database, folder) = (machine::unique("hidden"), machine::scratch("data"));
        let mut session = server.create_database(&database);
        session.run(&people(&["t"]));
        let plain = Pipeline::new(&machine::unique("p"), &database)
            .from(&[server])
            .set("", "repair", "manual");
        let pipeline = with_format(&plain, "mask = [{ columns = ['@.t.ssn'], length = 1 }]");
        resume(&pipeline, &folder).succeeded();
        // The table is then dropped, so that only the log tells of these columns.
        session.run(&format!(
            "ALTER TABLE t ALTER COLUMN name SET DEFAULT (ssn);
             ALTER TABLE t ADD size INT AS (LENGTH(ssn)) STORED, ADD copy VARCHAR(20) DEFAULT {default};
             INSERT INTO t (id, ssn) VALUES (2, 'SECRET2'); DROP TABLE t"
        ));
        assert_eq!(
            printed_row(&resume(&pipeline, &folder), "t", 2),
            json!({"id": 2, "ssn": "*", "name": "*", "copy": "*"})
        );
    }
}

#[test]
fn a_copy_sends_no_row_ahead_of_the_ddl_that_renames_its_columns() {
    let tables = format!(
        "{}; ALTER TABLE keyless DROP PRIMARY KEY",
        people(&["t", "keyed", "keyless"])
    );
    let format = "exclude_columns = ['@.t.ssn', '@.key*.ssn']\noptional_columns = ['@.key*.ssn']";
    let ((mut session, pipeline), folder) = (scene(&tables, format), machine::scratch("data"));
    resume(
        &pipeline
            .clone()
            .set("source", "tables", [format!("{}.t", pipeline.database())]),
        &folder,
    )
    .succeeded();
    for table in ["keyed", "keyless"] {
        session.run(&format!(
            "ALTER TABLE {table} CHANGE ssn name VARCHAR(20), CHANGE name ssn VARCHAR(20)"
        ));
    }
    let ended = resume(&pipeline, &folder);
    assert_eq!(
        ["keyed", "keyless"].map(|table| printed_row(&ended, table, 1)),
        [json!({"id": 1}), json!({"id": 1})]
    );
}

#[test]
fn a_shard_that_is_added_after_a_rename_keeps_the_column_hidden() {
    // The second table keeps the rule matched, so nothing else would stop the first.
    let (mut session, pipeline) = scene(
        &people(&["t", "u"]),
        "exclude_columns = ['*.*.ssn']\nshard_key_field = 'shard'",
    );
    let (kafka, mut cluster, rename) = (
        Kafka::shared(),
        Cluster::start(1),
        "ALTER TABLE t RENAME COLUMN ssn TO tax_id",
    );
    let (pipeline, backup) = (pipeline.to(kafka), machine::scratch("backup").join("cluster.json"));
    cluster.apply(&pipeline);
    wait::until("the copy has ended", || {
        kafka.partitions(&pipeline.topic("u")).is_some()
    });
    session.run(rename);
    wait::until("the cluster has the former name", || {
        cluster.admin(&["backup", backup.to_str().unwrap()]).succeeded();
        let is_stored = std::fs::read_to_string(&backup).unwrap().contains("former_names");
        std::fs::remove_file(&backup).unwrap();
        is_stored
    });

    let added = MySql::shared_pair()[1];
    added
        .create_database(pipeline.database())
        .run(&format!("{}; {rename}", people(&["t", "u"])));
    cluster.apply(&pipeline.clone().shard("s2", &[added.address()]));
    wait::until("the new shard's row has come", || {
        kafka
            .read(&pipeline.topic("t"))
            .iter()
            .any(|record| record.key.as_ref().is_some_and(|key| key.contains("s2")))
    });
    assert_no_secret_in_kafka(&pipeline);
}
