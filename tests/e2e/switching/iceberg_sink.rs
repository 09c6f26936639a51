//! The Connect sink writes one Iceberg table, and then Tailrace does.

use testbed::lake::Lake;
use testbed::machine::{Jvm, unique};
use testbed::{Connect, Kafka, MySql, Tailrace, wait};

use super::{catch_up, saved};
use crate::scene::small_table;

const IDS: &str = "SELECT string_agg(id, ' ' ORDER BY id) FROM t";
/// Only a commit reads this property.
const COMMIT_SETTING: &str = "commit.manifest.target-size-bytes";

#[test]
fn a_log_goes_on_in_the_sink_s_table_once_that_has_every_row_before_the_offsets_and_its_offsets_go_back() {
    let (kafka, lake, name) = (Kafka::shared(), Lake::folder(), unique("lake"));
    let (mut session, upstream) = small_table(MySql::shared());
    // The sink puts this name in lower case.
    session.run("RENAME TABLE t TO Orders");
    let upstream = upstream.to(kafka).set("sink.topics", "partitions", 2);
    let upstream = upstream
        .set("format", "key_schemas", true)
        .set("format", "value_schemas", true);
    session.run("INSERT INTO Orders VALUES (1, 1), (2, 2), (3, 3), (4, 4)");
    Tailrace::catch_up(&upstream);

    let (connect, topic) = (
        Connect::start_with(kafka, Jvm::QuickStart, &["iceberg-java"]),
        upstream.topic("Orders"),
    );
    let settings = [
        ("topics", &*topic),
        ("key.converter", "org.apache.kafka.connect.json.JsonConverter"),
        ("value.converter", "org.apache.kafka.connect.json.JsonConverter"),
        ("transforms.cdc.cdc.target.pattern", "lake.{table}"),
        ("iceberg.tables.evolve-schema-enabled", "true"),
        ("iceberg.control.commit.interval-ms", "1000"),
        ("iceberg.control.commit.timeout-ms", "1000"),
        ("iceberg.kafka.auto.offset.reset", "earliest"),
    ];
    connect.add_iceberg_sink(&name, kafka, &lake.warehouse, &settings);
    let table = lake.table("lake", "orders");
    table.wait_for(IDS, &["0 1 2 3 4"]);

    // The sink stores the offset of row 5 and then fails to commit its file.
    table.edit_metadata(|metadata| metadata["properties"][COMMIT_SETTING] = "spoiled".into());
    let offsets = || connect.get(&format!("/connectors/{name}/offsets"));
    let before = offsets();
    session.run("INSERT INTO Orders VALUES (5, 5)");
    Tailrace::catch_up(&upstream);
    wait::until("the sink has stored later offsets", || offsets() != before);
    connect.stop(&name);
    let import = || Tailrace::command(&["import", connect.url(), connect.worker_file()]);
    assert_eq!(
        import()
            .failed()
            .said(&["announced and not committed", "Resume the sink"])
            .stdout,
        ""
    );
    table.wait_for(IDS, &["0 1 2 3 4"]);

    table.edit_metadata(|metadata| metadata["properties"][COMMIT_SETTING] = "8388608".into());
    let file = wait::eventually("the sink stops with all its files committed", || {
        connect.resume(&name);
        table.wait_for(IDS, &["0 1 2 3 4 5"]);
        connect.stop(&name);
        let imported = import();
        if imported.status.success() {
            Ok(saved("lake.toml", &imported.stdout))
        } else {
            Err(imported.stderr)
        }
    });
    session.run("INSERT INTO Orders VALUES (6, 6), (7, 7), (8, 8)");
    Tailrace::catch_up(&upstream);
    catch_up(&file);
    table.wait_for(IDS, &["0 1 2 3 4 5 6 7 8"]);
    assert!(
        !lake.table("lake", "Orders").folder().exists(),
        "a second table was started"
    );

    let mut tailrace = Tailrace::spawn(&["run", &file]);
    tailrace.wait_for_metric("tailrace_lag_seconds", &[("shard", "p0")], |_| true);
    tailrace.wait_for_metric("tailrace_lag_seconds", &[("shard", "p1")], |_| true);
    tailrace.admin(&["pause", &name]).succeeded();
    let offsets = tailrace.admin(&["export", &name]).succeeded().json();
    tailrace.stop();
    connect.change("PATCH", &format!("/connectors/{name}/offsets"), &offsets);
    session.run("INSERT INTO Orders VALUES (9, 9)");
    Tailrace::catch_up(&upstream);
    connect.resume(&name);
    table.wait_for(IDS, &["0 1 2 3 4 5 6 7 8 9"]);
}
