use testbed::kinesis::Kinesis;
use testbed::lake::{Lake, source_rows};
use testbed::machine::unique;
use testbed::{Cluster, Kafka, MySql, Pipeline, Tailrace, wait};

use super::{Runs, back_up, reset, restore, task_where, wait_for_position};
use crate::folding::assert_equal;
use crate::iceberg::fold_query;
use crate::scene::{briefs, small_table};

#[test]
fn a_mirror_and_a_log_end_equal_after_a_restore_with_or_without_the_binlog() {
    let (mysql, mut cluster) = (MySql::start(), Cluster::start(1));
    let (mut session, printed) = small_table(&mysql);
    let database = printed.database();
    session.run("INSERT INTO t VALUES (1, 1), (2, 2), (3, 3), (4, 4)");
    let sinks = [("upsert", "SELECT * FROM t".to_owned()), ("append", fold_query())].map(|(mode, query)| {
        let lake = Lake::folder();
        let pipeline = lake.take(Pipeline::new(&unique("p"), database).from(&[&mysql]), mode);
        cluster.apply(&pipeline);
        (pipeline, lake.table(database, "t"), query)
    });
    let wait_until_equal = || {
        let rows = source_rows(&[&mysql], database, "t");
        for (_, table, query) in &sinks {
            wait::eventually("the table equals its source", || table.equals(&rows, query));
        }
    };
    wait_until_equal();
    let backup = back_up(&mut cluster);
    session.run("UPDATE t SET v = v + 10; UPDATE t SET v = v + 10; INSERT INTO t VALUES (5, 5)");
    wait_until_equal();
    cluster.nodes[0].kill();

    // Only a repair can find this, so it shows that a restore starts one.
    session.run("SET sql_log_bin = 0; DELETE FROM t WHERE id = 1; SET sql_log_bin = 1");
    let mut cluster = restore(&backup);
    wait_until_equal();
    cluster.nodes[0].kill();

    session.run("DELETE FROM t WHERE id IN (2, 5); UPDATE t SET v = 0 WHERE id = 3");
    mysql.purge_binlog();
    let mut cluster = restore(&backup);
    for (pipeline, ..) in &sinks {
        let task = task_where(&mut cluster, pipeline, |task| task["state"] == "failed");
        assert!(task["fix"].as_str().unwrap().contains("tailrace copy"), "{task}");
        cluster.admin(&["copy", pipeline.name(), "--shard", "s1"]).succeeded();
    }
    wait_until_equal();
    sinks[1]
        .1
        .wait_for("SELECT count(*) - count(DISTINCT _sequence) FROM t", &["0"]);
}

#[test]
fn a_reset_in_a_backup_is_not_used_again_after_a_later_one() {
    let (kafka, mut cluster) = (Kafka::shared(), Cluster::start(1));
    let (mut session, pipeline) = small_table(MySql::shared());
    let pipeline = pipeline.to(kafka);
    let wait_for = |change: &str| {
        wait::until("the change arrives", || {
            briefs(kafka, &pipeline.topic("t"))
                .last()
                .is_some_and(|it| it == change)
        });
    };
    cluster.apply(&pipeline);
    wait_for("r0");
    cluster.admin(&["pause", pipeline.name()]).succeeded();
    reset(&mut cluster, &pipeline, &["latest"]).succeeded();
    let backup = back_up(&mut cluster);
    reset(&mut cluster, &pipeline, &[&MySql::shared().executed()]).succeeded();
    cluster.admin(&["resume", pipeline.name()]).succeeded();
    session.run("INSERT INTO t VALUES (1, 1)");
    wait_for("c1");
    cluster.nodes[0].tailrace.stop();

    session.run("INSERT INTO t VALUES (2, 2); DELETE FROM t WHERE id = 2");
    let mut cluster = restore(&backup);
    cluster.admin(&["resume", pipeline.name()]).succeeded();
    wait_for("d2");
    assert_eq!(briefs(kafka, &pipeline.topic("t")), ["r0", "c1", "c2", "d2"]);
}

#[test]
fn a_shard_whose_checkpoint_is_lost_stops_and_names_the_topic() {
    let (kafka, runs) = (Kafka::shared(), Runs::new());
    let (mut session, pipeline) = small_table(MySql::shared());
    let pipeline = pipeline.to(kafka).start("latest");
    runs.catch_up(&pipeline, &[]).succeeded();
    session.run("INSERT INTO t VALUES (1, 1)");
    kafka.delete_topic(&pipeline.checkpoint_topic());

    runs.catch_up(&pipeline, &[])
        .failed()
        .said(&["has run before", &pipeline.checkpoint_topic(), "--copy-again"]);
    runs.catch_up(&pipeline, &["--copy-again"]).succeeded();
    assert_equal(&pipeline, &mut session, "t", "id, v");
}

#[test]
fn readers_of_a_stream_drop_nothing_new_after_the_source_numbers_its_transactions_anew() {
    let (mysql, stream, mut cluster) = (MySql::start(), Kinesis::shared().stream(1), Cluster::start(1));
    let (mut session, pipeline) = small_table(&mysql);
    let pipeline = stream.take(pipeline);
    let wait_for = |value: u32| {
        wait::eventually("a reader takes the value for new", || {
            let last = stream
                .read()
                .into_iter()
                .rfind(|record| record.is_new && record.value["data"].is_object());
            let last = last.map(|record| record.value["data"]["v"].clone());
            if last == Some(value.into()) {
                Ok(())
            } else {
                Err(format!("{last:?}"))
            }
        });
    };
    cluster.apply(&pipeline);
    wait_for(0);
    (1..=20).for_each(|value| session.run(&format!("UPDATE t SET v = {value}")));
    wait_for_position(&mut cluster, &pipeline, &mysql.executed());
    cluster.admin(&["pause", pipeline.name()]).succeeded();

    session.run(if testbed::mysql::version() == "8.0" {
        "RESET MASTER"
    } else {
        "RESET BINARY LOGS AND GTIDS"
    });
    session.run("UPDATE t SET v = 21");
    cluster.admin(&["copy", pipeline.name()]).succeeded();
    cluster.admin(&["resume", pipeline.name()]).succeeded();
    wait_for(21);
    // The last of these has a GTID under which the row has changed before.
    (22..=35).for_each(|value| session.run(&format!("UPDATE t SET v = {value}")));
    wait_for(35);
}

#[test]
fn a_run_that_would_skip_changes_needs_a_data_folder() {
    let (mut session, pipeline) = small_table(MySql::shared());
    let (latest, runs) = (pipeline.clone().start("latest"), Runs::new());
    Tailrace::command(&["run", &Kinesis::shared().stream(1).take(pipeline).file()])
        .failed()
        .said(&["--data-dir"]);
    Tailrace::command(&["run", &latest.file()])
        .failed()
        .said(&["--data-dir"]);
    runs.catch_up(&latest, &[]).succeeded();
    session.run("INSERT INTO t VALUES (1, 1)");
    assert_eq!(runs.catch_up(&latest, &[]).succeeded().records()[0]["after"]["id"], 1);
}
