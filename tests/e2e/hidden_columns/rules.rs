//! Rules that match nothing, or do not fit.

use serde_json::json;
use testbed::machine::unique;
use testbed::{Cluster, MySql, Pipeline, Tailrace};

use super::{discreet, people, printed_row, scene, with_format};

#[test]
fn a_rule_that_matches_no_column_is_refused_before_the_first_row() {
    let (mut session, plain) = scene(&people(&["t"]), "");
    let mut cluster = Cluster::start(1);
    for (format, pattern) in [
        ("mask = [{ columns = ['@.t.snn'], length = 1 }]", ".t.snn"),
        ("exclude_columns = ['@.tt.ssn']", ".tt.ssn"),
        ("type = 'dms'\nhash = [{ columns = ['*.*.snn'], salt = '' }]", "*.*.snn"),
    ] {
        let (pipeline, phrases) = (
            with_format(&plain, format),
            [pattern, "matches no column", "optional_columns"],
        );
        Tailrace::check(&pipeline).failed().said(&phrases);
        cluster.admin(&["apply", &pipeline.file()]).failed().said(&phrases);
        assert_eq!(
            discreet(Tailrace::try_catch_up(&pipeline))
                .failed()
                .said(&phrases)
                .stdout,
            ""
        );
    }

    assert!(cluster.list("pipelines").unwrap().is_empty());

    let ahead = with_format(
        &plain,
        "exclude_columns = ['@.t.ssn', '@.t.card']\noptional_columns = ['@.t.card']",
    );
    Tailrace::check(&ahead).succeeded();
    let mut tailrace = Tailrace::run(&ahead);
    tailrace.printed(1);
    session.run("ALTER TABLE t ADD card TEXT; INSERT INTO t VALUES (2, 'SECRET2', 'bob', 'SECRET2')");
    assert_eq!(tailrace.printed(2)[1]["after"], json!({"id": 2, "name": "bob"}));
}

#[test]
fn a_shard_that_spells_a_column_otherwise_is_refused_and_one_without_the_table_is_not() {
    let (shards, database) = (MySql::shared_pair(), unique("hidden"));
    let [mut first, mut second] = shards.map(|shard| shard.create_database(&database));
    first.run(&people(&["t"]));
    second.run("CREATE TABLE other (id INT PRIMARY KEY); INSERT INTO other VALUES (1)");
    let plain = Pipeline::new(&unique("p"), &database).from(&shards);
    Tailrace::check(&with_format(&plain, "exclude_columns = ['@.t.ssn', '@.none.x']"))
        .failed()
        .said(&[".none.x"]);
    let pipeline = with_format(&plain, "exclude_columns = ['@.t.ssn']");
    Tailrace::check(&pipeline).succeeded();
    assert_eq!(discreet(Tailrace::catch_up(&pipeline)).records().len(), 2);

    second.run(&people(&["t"]).replace("ssn", "tax_id"));
    Tailrace::check(&pipeline)
        .failed()
        .said(&["shard s2", ".t.ssn, which matches no column"]);
    discreet(Tailrace::try_catch_up(&pipeline))
        .failed()
        .said(&["matches no column"]);
}

#[test]
fn a_hidden_key_stops_its_table_alone_in_either_format() {
    let keyed = "CREATE TABLE k (code VARCHAR(20) PRIMARY KEY, id INT); INSERT INTO k VALUES ('SECRET1', 1)";
    let (_session, plain) = scene(&format!("{}; {keyed}", people(&["t"])), "");
    for kind in ["debezium", "dms"] {
        let format = format!("type = '{kind}'\nexclude_columns = ['@.t.ssn', '@.k.code']");
        let (pipeline, phrase) = (
            with_format(&plain, &format),
            "lists column code, which is part of the key",
        );
        Tailrace::check(&pipeline).failed().said(&[phrase, "unmasked_keys"]);
        let ended = discreet(Tailrace::try_catch_up(&pipeline)).said(&[phrase, "ann"]);
        assert_eq!(ended.status.code(), Some(4), "{ended}");
    }
}

#[test]
fn patterns_of_tables_ignore_case_when_asked_to() {
    let (_session, pipeline) = scene(&people(&["Salaries", "Staff"]), "exclude_columns = ['@.staff.ssn']");
    let database = pipeline.database().to_uppercase();
    let pipeline = pipeline
        .set("source", "tables", [format!("{database}.s*")])
        .set("source", "ignore_case", true);
    let pipeline = pipeline.set("source", "exclude_tables", [format!("{database}.salaries")]);
    Tailrace::check(&pipeline).succeeded();
    let ended = discreet(Tailrace::catch_up(&pipeline));
    assert_eq!(
        (ended.records().len(), printed_row(&ended, "Staff", 1)),
        (1, json!({"id": 1, "name": "ann"}))
    );
}
