use serde_json::Value;
use testbed::kinesis::{Kinesis, Stream};
use testbed::lake::{Lake, source_rows};
use testbed::machine::unique;
use testbed::{Cluster, Kafka, MySql, Pipeline, Tailrace, wait};

use super::{Runs, task_where};
use crate::folding::{assert_equal, folded, wait_for_state};
use crate::iceberg::fold_query;
use crate::scene::{brief, briefs, small_table};

/// This function returns the ids of DMS's rows and its truncates, in order.
fn outline<'a>(records: impl Iterator<Item = &'a Value>) -> String {
    let words = records.filter_map(|record| match record["metadata"]["operation"].as_str() {
        Some("truncate-table") => Some("truncate".to_owned()),
        _ => record["data"].get("id").map(Value::to_string),
    });
    words.collect::<Vec<_>>().join(" ")
}

fn taken_from(stream: &Stream) -> String {
    outline(
        stream
            .read()
            .iter()
            .filter(|record| record.is_new)
            .map(|record| &record.value),
    )
}

#[test]
fn each_new_sink_gets_a_copy_and_one_that_is_returned_to_is_not_taken_for_new() {
    let (mut session, pipeline) = small_table(MySql::shared());
    let (runs, streams) = (Runs::new(), [1, 1].map(|shards| Kinesis::shared().stream(shards)));
    assert_eq!(
        runs.catch_up(&pipeline, &[])
            .succeeded()
            .records()
            .iter()
            .map(brief)
            .collect::<Vec<_>>(),
        ["r0"]
    );
    for stream in &streams {
        runs.catch_up(&stream.take(pipeline.clone()), &[]).succeeded();
        assert_eq!(taken_from(stream), "0");
    }
    session.run("DELETE FROM t; INSERT INTO t VALUES (1, 1)");
    runs.catch_up(&streams[0].take(pipeline.clone()), &[]).succeeded();
    assert_eq!(taken_from(&streams[0]), "0 truncate 1");

    // Debezium's format sends no truncate unless it is asked to.
    runs.catch_up(&pipeline, &[])
        .failed()
        .said(&["diverged", "rows may be gone"]);
}

#[test]
fn a_table_that_returns_and_a_rule_that_changes_values_are_repaired() {
    let (mut session, pipeline) = small_table(MySql::shared());
    let (runs, database) = (Runs::new(), pipeline.database().to_owned());
    let pipeline = pipeline.to(Kafka::shared()).start("latest");
    runs.catch_up(&pipeline, &[]).succeeded();
    session.run("CREATE TABLE u (id INT PRIMARY KEY, name TEXT); INSERT INTO u VALUES (1, 'one'), (2, 'two')");
    runs.catch_up(&pipeline, &[]).succeeded();

    runs.catch_up(
        &pipeline
            .clone()
            .set("source", "exclude_tables", [format!("{database}.u")]),
        &[],
    )
    .succeeded();
    session.run("DELETE FROM u WHERE id = 1; UPDATE u SET name = 'second'");
    runs.catch_up(
        &pipeline.clone().set("source", "tables", [format!("{database}.t")]),
        &[],
    )
    .succeeded();
    runs.catch_up(&pipeline, &[]).succeeded();
    assert_equal(&pipeline, &mut session, "u", "id, name");

    let cut = pipeline.with(&format!(
        "[[format.truncate]]\ncolumns = ['{database}.u.name']\nlength = 3"
    ));
    runs.catch_up(&cut, &[]).succeeded();
    assert_eq!(folded(&cut, "u", "id, name"), [["2", "sec"]]);
    assert_eq!(briefs(Kafka::shared(), &cut.topic("u")).len(), 5);
}

#[test]
fn a_new_filter_replaces_the_rows_with_records_that_are_no_repeats() {
    let (mut session, pipeline) = small_table(MySql::shared());
    session.run("INSERT INTO t VALUES (1, 1), (2, 2)");
    let filtered = |operator: &str| {
        let rule = serde_json::json!({
            "rule-type": "selection", "rule-id": "1", "rule-name": "1", "rule-action": "include",
            "object-locator": {"schema-name": pipeline.database(), "table-name": "t"},
            "filters": [{
                "filter-type": "source", "column-name": "id",
                "filter-conditions": [{"filter-operator": operator, "value": "1"}],
            }],
        });
        let mappings = serde_json::json!({ "rules": [rule] }).to_string();
        let all = pipeline.clone().set("source", "tables", [""; 0]);
        all.set("format", "type", "dms").set("table_mappings", "json", mappings)
    };
    let runs = Runs::new();
    runs.catch_up(&filtered("lte"), &[]).succeeded();
    let records = runs.catch_up(&filtered("gte"), &[]).succeeded().records();
    assert_eq!(outline(records.iter()), "truncate 1 2");
    for record in &records {
        let position = record["metadata"]["source-position"].as_str().unwrap();
        assert!(
            !position.starts_with("0/") && position.contains("repair-") == record["data"].is_object(),
            "{record}"
        );
    }
}

#[test]
fn a_log_folds_into_its_source_after_its_shard_or_its_pipeline_returns() {
    let ([mysql, other], lake, mut cluster) = (MySql::shared_pair(), Lake::folder(), Cluster::start(1));
    let (mut session, pipeline) = small_table(mysql);
    session.run("INSERT INTO t VALUES (1, 1), (2, 2)");
    let (name, database) = (pipeline.name(), pipeline.database());
    let on = |shard: &str, server: &MySql| {
        lake.take(
            Pipeline::new(name, database).shard(shard, &[server.address()]),
            "append",
        )
    };
    let wait_until_equal = || {
        let rows = source_rows(&[mysql], database, "t");
        wait::eventually("the log folds into the table", || {
            lake.table(database, "t").equals(&rows, &fold_query())
        });
    };
    cluster.apply(&on("s1", mysql));
    wait_until_equal();
    cluster.admin(&["pause", name]).succeeded();
    cluster
        .admin(&["apply", &on("renamed", mysql).file()])
        .failed()
        .said(&["keep the name s1"]);

    other.create_database(database);
    cluster.apply(&on("s2", other));
    session.run("DELETE FROM t WHERE id = 0");
    cluster.apply(&on("s1", mysql));
    cluster.admin(&["resume", name]).succeeded();
    wait_until_equal();

    cluster.admin(&["delete", name]).succeeded();
    session.run("DELETE FROM t WHERE id = 1");
    cluster.apply(&on("s1", mysql));
    wait_until_equal();
    task_where(&mut cluster, &pipeline, |task| {
        task["state"] == "running" && task["tables"] == serde_json::json!([])
    });
}

#[test]
fn a_table_that_returns_after_a_reset_is_not_taken_for_new() {
    let (mut session, pipeline) = small_table(MySql::shared());
    let (runs, pipeline) = (Runs::new(), pipeline.start("latest"));
    let without = pipeline
        .clone()
        .set("source", "tables", [format!("{}.u", pipeline.database())]);
    session.run("CREATE TABLE u (id INT PRIMARY KEY)");
    runs.catch_up(&pipeline, &[]).succeeded();
    let mut tailrace = Tailrace::spawn(&["run", &without.file(), "--data-dir", &runs.0]);
    tailrace.logged("reading 127.0.0.1");
    tailrace
        .admin(&["position", pipeline.name(), "--shard", "s1", "--reset", "latest"])
        .succeeded();
    wait_for_state(&mut tailrace, "u", "diverged");
    tailrace.stop();
    runs.catch_up(&pipeline, &[])
        .failed()
        .said(&[&format!("{}.t is diverged", pipeline.database())]);
}

#[test]
fn a_new_column_rule_for_a_kafka_source_is_not_taken_for_applied_to_earlier_rows() {
    let (kafka, topic) = (Kafka::shared(), unique("relayed"));
    kafka.create_topic(&topic, 1, &[]);
    let record = serde_json::json!({
        "before": null, "after": {"id": 1, "name": "one"}, "op": "c",
        "source": {"db": "d", "table": "t", "name": "s", "ts_ms": 1},
    });
    kafka.write(&topic, &[record.to_string()]);
    let pipeline = Pipeline::of_topics(&unique("p"), kafka, &topic).set("source", "guess_types", true);
    let pipeline = Lake::folder().take(pipeline, "append");
    Tailrace::catch_up(&pipeline);
    let masked = pipeline.with("[[format.mask]]\ncolumns = ['d.t.name']\nlength = 3");
    let mut tailrace = Tailrace::spawn(&["run", &masked.file()]);
    assert!(wait_for_state(&mut tailrace, "*", "diverged").contains("keep their old values"));
    tailrace.admin(&["accept", masked.name(), "*.*"]).succeeded();
    wait_for_state(&mut tailrace, "*", "streaming");
}
