//! One Iceberg table, written by the Connect sink and then by Tailrace.

use testbed::lake::Lake;
use testbed::machine::{Jvm, unique};
use testbed::{Connect, Kafka, MySql, Tailrace};

use super::{catch_up, pipeline_from};
use crate::scene::small_table;

const IDS: &str = "SELECT string_agg(id, ' ' ORDER BY id) FROM t";

#[test]
fn a_log_goes_on_where_the_connect_sink_stopped_and_its_offsets_go_back() {
    let (kafka, lake, name) = (Kafka::shared(), Lake::folder(), unique("lake"));
    let (mut session, upstream) = small_table(MySql::shared());
    let upstream = upstream.to(kafka).set("sink.topics", "partitions", 2);
    let upstream = upstream.set("format", "key_schemas", true).set("format", "value_schemas", true);
    session.run("INSERT INTO t VALUES (1, 1), (2, 2), (3, 3), (4, 4)");
    Tailrace::catch_up(&upstream);

    let (connect, topic) = (Connect::start_with(kafka, Jvm::QuickStart, &["iceberg-java"]), upstream.topic("t"));
    let settings = [
        ("topics", &*topic),
        ("key.converter", "org.apache.kafka.connect.json.JsonConverter"),
        ("value.converter", "org.apache.kafka.connect.json.JsonConverter"),
        ("transforms.cdc.cdc.target.pattern", "lake.{table}"),
        ("iceberg.control.commit.interval-ms", "1000"),
        ("iceberg.control.commit.timeout-ms", "1000"),
        ("iceberg.kafka.auto.offset.reset", "earliest"),
    ];
    connect.add_iceberg_sink(&name, kafka, &lake.warehouse, &settings);
    let table = lake.table("lake", "t");
    table.wait_for(IDS, &["0 1 2 3 4"]);
    connect.stop(&name);

    session.run("INSERT INTO t VALUES (5, 5), (6, 6), (7, 7), (8, 8)");
    Tailrace::catch_up(&upstream);
    let file = pipeline_from(&["import", connect.url(), connect.worker_file()]);
    catch_up(&file);
    table.wait_for(IDS, &["0 1 2 3 4 5 6 7 8"]);

    let mut tailrace = Tailrace::spawn(&["run", &file]);
    tailrace.wait_for_metric("tailrace_lag_seconds", &[("shard", "p0")], |_| true);
    tailrace.wait_for_metric("tailrace_lag_seconds", &[("shard", "p1")], |_| true);
    tailrace.admin(&["pause", &name]).succeeded();
    let offsets = tailrace.admin(&["export", &name]).succeeded().json();
    tailrace.stop();
    connect.change("PATCH", &format!("/connectors/{name}/offsets"), &offsets);
    session.run("INSERT INTO t VALUES (9, 9)");
    Tailrace::catch_up(&upstream);
    connect.resume(&name);
    table.wait_for(IDS, &["0 1 2 3 4 5 6 7 8 9"]);
}
