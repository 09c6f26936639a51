//! Changes that a new writer, a reset or an edit passes over.

use serde_json::{Value, json};
use testbed::kinesis::{Kinesis, Stream};
use testbed::lake::Lake;
use testbed::machine::unique;
use testbed::{Cluster, Kafka, MySql, Pipeline, Tailrace, wait};

use super::{Runs, reset, task_where};
use crate::folding::{states, wait_for_state};
use crate::iceberg::fold_query;
use crate::scene::small_table;

/// This function returns the records that a reader takes, each as its id or as "truncate", with its position.
fn taken_from(stream: &Stream) -> Vec<(String, String)> {
    let brief = |record: Value| {
        let position = record["metadata"]["source-position"].as_str()?.to_owned();
        match record["metadata"]["operation"].as_str()? {
            "truncate-table" => Some(("truncate".to_owned(), position)),
            _ => Some((record["data"].get("id")?.to_string(), position)),
        }
    };
    stream
        .read()
        .into_iter()
        .filter(|record| record.is_new)
        .filter_map(|record| brief(record.value))
        .collect()
}

fn has_state(task: &Value, table: &str, state: &str) -> bool {
    let mut tables = task["tables"].as_array().into_iter().flatten();
    tables.any(|it| it["table"].as_str().unwrap().ends_with(table) && it["state"] == state)
}

#[test]
fn a_stream_s_new_writer_replaces_the_rows_or_says_that_it_has_skipped_changes() {
    let (stream, (mut session, pipeline)) = (Kinesis::shared().stream(1), small_table(MySql::shared()));
    let (pipeline, first) = (stream.take(pipeline), Runs::new());
    let ids = || Vec::from_iter(taken_from(&stream).into_iter().map(|(id, _)| id));
    first.catch_up(&pipeline, &[]).succeeded();
    session.run("DELETE FROM t; INSERT INTO t VALUES (1, 1)");
    Runs::new().catch_up(&pipeline, &[]).succeeded();
    assert_eq!(ids(), ["0", "truncate", "1"]);

    session.run("INSERT INTO t VALUES (2, 2)");
    Runs::new()
        .catch_up(&pipeline.clone().start("latest"), &[])
        .failed()
        .said(&["diverged", "passed over"]);

    // The first writer returns with its checkpoint, and its ranks must not lie below its successors'.
    first.catch_up(&pipeline, &[]).succeeded();
    let rank = |position: &str| position.split('/').next().unwrap().parse::<u64>().unwrap();
    let taken = taken_from(&stream);
    // A stream keeps no order between keys.
    let (_, newest) = taken
        .iter()
        .find(|(id, _)| id == "2")
        .unwrap_or_else(|| panic!("{taken:?}"));
    assert!(rank(newest) > rank(&taken[2].1) + 1000, "{taken:?}");
}

#[test]
fn a_log_s_new_writer_deletes_the_rows_of_a_table_that_is_now_empty() {
    let (lake, (mut session, pipeline)) = (Lake::folder(), small_table(MySql::shared()));
    let pipeline = lake.take(pipeline, "append");
    let (log, count) = (
        lake.table(pipeline.database(), "t"),
        format!("SELECT count(*) FROM ({})", fold_query()),
    );
    Runs::new().catch_up(&pipeline, &[]).succeeded();
    log.wait_for(&count, &["1"]);
    session.run("DELETE FROM t");
    Runs::new().catch_up(&pipeline, &[]).succeeded();
    log.wait_for(&count, &["0"]);
}

#[test]
fn after_an_edit_of_the_tables_no_change_has_the_position_of_an_earlier_one() {
    let (stream, (mut session, pipeline)) = (Kinesis::shared().stream(1), small_table(MySql::shared()));
    let (pipeline, runs) = (stream.take(pipeline), Runs::new());
    let edited = pipeline
        .clone()
        .set("source", "exclude_tables", [format!("{}.other", pipeline.database())]);
    runs.catch_up(&pipeline, &[]).succeeded();
    for (id, pipeline) in [(1, &pipeline), (2, &edited), (3, &edited)] {
        session.run(&format!("INSERT INTO t VALUES ({id}, 0)"));
        runs.catch_up(pipeline, &[]).succeeded();
    }
    let taken = taken_from(&stream);
    let marks = Vec::from_iter(
        taken
            .iter()
            .map(|(_, position)| position.split_once('@').map(|(_, time)| time)),
    );
    assert!(
        matches!(marks[..], [None, None, Some(first), Some(second)] if first == second),
        "{taken:?}"
    );
}

#[test]
fn a_reset_finds_dropped_tables_and_a_table_that_it_finds_equal_is_watched_again() {
    let (kafka, lake, mut cluster) = (Kafka::shared(), Lake::folder(), Cluster::start(1));
    let (mut session, source) = small_table(MySql::shared());
    session.run("CREATE TABLE gone LIKE t; INSERT INTO gone VALUES (1, 1)");
    let to_lake = Pipeline::new(&unique("p"), source.database()).from(&[MySql::shared()]);
    let pipelines = [source.to(kafka), lake.take(to_lake, "upsert")];
    let (database, topic) = (pipelines[0].database(), pipelines[0].topic("t"));
    for pipeline in &pipelines {
        cluster.apply(pipeline);
    }
    wait::until("Kafka has the rows", || {
        kafka.partitions(&topic).is_some() && !kafka.read(&topic).is_empty()
    });
    ["t", "gone"]
        .iter()
        .for_each(|table| lake.table(database, table).wait_for("SELECT count(*) FROM t", &["1"]));
    // Table `t` leaves the pipelines, so that they forget where its rows are.
    for pipeline in &pipelines {
        cluster.apply(
            &pipeline
                .clone()
                .set("source", "exclude_tables", [format!("{database}.t")]),
        );
    }
    session.run("INSERT INTO gone VALUES (2, 2)");
    lake.table(database, "gone").wait_for("SELECT count(*) FROM t", &["2"]);
    wait::until("Kafka has the change", || {
        kafka.read(&pipelines[0].topic("gone")).len() == 2
    });
    for pipeline in &pipelines {
        cluster.admin(&["pause", pipeline.name()]).succeeded();
    }

    session.run("DROP TABLE gone");
    for pipeline in &pipelines {
        cluster.apply(pipeline);
        reset(&mut cluster, pipeline, &["latest"]).succeeded();
        cluster.admin(&["resume", pipeline.name()]).succeeded();
    }
    for pipeline in &pipelines {
        let is_only_state = |task: &Value| task["tables"].as_array().is_some_and(|tables| tables.len() == 1);
        task_where(&mut cluster, pipeline, |task| {
            has_state(task, ".gone", "dropped") && is_only_state(task)
        });
    }

    kafka.delete_topic(&topic);
    std::fs::remove_dir_all(lake.table(database, "t").folder()).unwrap();
    task_where(&mut cluster, &pipelines[0], |task| {
        task["warnings"].to_string().contains("was deleted")
    });
    task_where(&mut cluster, &pipelines[1], |task| has_state(task, ".t", "diverged"));
}

#[test]
fn a_kafka_source_is_diverged_by_a_reset_that_skips_records_or_by_new_keys_and_not_by_reading_again() {
    let (kafka, lake, topic) = (Kafka::shared(), Lake::folder(), unique("relayed"));
    kafka.create_topic(&topic, 1, &[]);
    let write = |id: u32| {
        let source = json!({"db": "d", "table": "t", "name": "s"});
        let record = json!({"after": {"id": id, "v": id}, "op": "c", "source": source, "ts_ms": 1});
        kafka.write_keyed(&topic, &json!({"id": id}).to_string(), &record.to_string());
    };
    let pipeline = lake.take(Pipeline::of_topics(&unique("p"), kafka, &topic), "upsert");
    let (pipeline, table) = (pipeline.set("source", "guess_types", true), lake.table("d", "t"));
    let name = pipeline.name();
    let start = |pipeline: &Pipeline| Tailrace::spawn(&["run", &pipeline.file()]);
    write(1);
    let mut tailrace = start(&pipeline);
    table.wait_for("SELECT id FROM t", &["1"]);
    let reset_to = |tailrace: &mut Tailrace, position: &str| {
        tailrace
            .admin(&["position", name, "--shard", "p0", "--reset", position])
            .succeeded();
    };

    tailrace.admin(&["pause", name]).succeeded();
    write(2);
    reset_to(&mut tailrace, "latest");
    tailrace.admin(&["resume", name]).succeeded();
    assert!(wait_for_state(&mut tailrace, "*", "diverged").contains("never have read"));
    tailrace.admin(&["accept", name, "*.*"]).succeeded();
    wait_for_state(&mut tailrace, "*", "streaming");

    reset_to(&mut tailrace, "earliest");
    table.wait_for("SELECT id FROM t ORDER BY id", &["1", "2"]);
    assert!(states(&mut tailrace).is_empty());
    tailrace.stop();

    let mut tailrace = start(&pipeline.clone().with("[[sink.tables]]\nname = 'd.t'\nkey = ['v']"));
    assert!(wait_for_state(&mut tailrace, "*", "diverged").contains("changed keys"));
}
