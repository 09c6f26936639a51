//! Topics that are deleted, and brokers that only say so.

use testbed::{Kafka, MySql, Pipeline, Tailrace, wait};

use crate::folding::{states, wait_for_state};
use crate::scene::{briefs, small_table};
use testbed::tap::{CREATE_TOPICS, Tap};

#[track_caller]
fn comes_to_hold(pipeline: &Pipeline, table: &str, expected: &[&str]) {
    let (kafka, topic) = (Kafka::shared(), pipeline.topic(table));
    wait::eventually(&format!("{topic} holds {expected:?}"), || {
        let mut found = kafka
            .partitions(&topic)
            .map(|_| briefs(kafka, &topic))
            .unwrap_or_default();
        found.sort();
        if found == expected {
            Ok(())
        } else {
            Err(format!("{found:?}"))
        }
    });
}

#[test]
fn a_topic_that_is_deleted_or_made_again_gets_its_tables_rows_and_no_other_table_is_touched() {
    let (kafka, (mut session, pipeline)) = (Kafka::shared(), small_table(MySql::shared()));
    let pipeline = pipeline.to(kafka);
    for table in ["deleted", "remade"] {
        session.run(&format!(
            "CREATE TABLE {table} LIKE t; INSERT INTO {table} VALUES (1, 1), (2, 2)"
        ));
    }
    let lose_both = || {
        ["deleted", "remade"]
            .iter()
            .for_each(|table| kafka.delete_topic(&pipeline.topic(table)));
        kafka.create_topic(&pipeline.topic("remade"), 2, &[]);
    };
    Tailrace::catch_up(&pipeline);
    lose_both();
    Tailrace::catch_up(&pipeline).said(&[&format!("topic {} was deleted", pipeline.topic("remade"))]);
    ["deleted", "remade"]
        .iter()
        .for_each(|table| comes_to_hold(&pipeline, table, &["r1", "r2"]));

    // Neither table changes, so only a look at the topics can show it.
    let mut tailrace = Tailrace::run(&pipeline);
    session.run("INSERT INTO t VALUES (1, 1)");
    comes_to_hold(&pipeline, "t", &["c1", "r0"]);
    lose_both();
    ["deleted", "remade"]
        .iter()
        .for_each(|table| comes_to_hold(&pipeline, table, &["r1", "r2"]));

    kafka.delete_topic(&pipeline.topic("deleted"));
    session.run("INSERT INTO deleted VALUES (3, 3); INSERT INTO t VALUES (2, 1)");
    comes_to_hold(&pipeline, "deleted", &["c3", "r1", "r2"]);
    comes_to_hold(&pipeline, "t", &["c1", "c2", "r0"]);
    wait::until("all tables stream", || states(&mut tailrace).is_empty());
}

#[test]
fn a_topic_that_a_broker_does_not_know_is_not_lost_and_one_that_is_diverges_where_no_rows_may_be_added() {
    let (kafka, (mut session, pipeline)) = (Kafka::shared(), small_table(MySql::shared()));
    let tap = Tap::before(kafka);
    let pipeline = pipeline
        .to(kafka)
        .set("sink", "brokers", &*tap.address)
        .start("latest")
        .set("", "repair", "manual");
    Tailrace::catch_up(&pipeline);
    let mut tailrace = Tailrace::run(&pipeline);
    session.run("INSERT INTO t VALUES (1, 1)");
    tailrace.wait_for_rows(1);

    let asked = tap.count(CREATE_TOPICS);
    tap.deny(Some(&pipeline.topic("t")));
    tailrace.logged("seems to have been deleted");
    wait::until("the controller is asked", || tap.count(CREATE_TOPICS) > asked);
    tap.deny(None);
    session.run("INSERT INTO t VALUES (2, 1)");
    tailrace.wait_for_rows(2);
    assert!(states(&mut tailrace).is_empty());

    kafka.delete_topic(&pipeline.topic("t"));
    wait_for_state(&mut tailrace, "t", "diverged");
}

#[test]
fn a_checkpoint_topic_that_is_deleted_or_would_expire_stops_the_task_and_is_named() {
    let (kafka, (mut session, pipeline)) = (Kafka::shared(), small_table(MySql::shared()));
    let pipeline = pipeline.to(kafka).start("latest");
    let checkpoints = pipeline.checkpoint_topic();
    kafka.create_topic(&checkpoints, 1, &[("cleanup.policy", "compact,delete")]);
    Tailrace::check(&pipeline)
        .failed()
        .said(&[&checkpoints, "would expire"]);
    Tailrace::try_catch_up(&pipeline)
        .failed()
        .said(&[&checkpoints, "cleanup.policy=compact"]);
    kafka.delete_topic(&checkpoints);

    Tailrace::catch_up(&pipeline);
    let mut tailrace = Tailrace::run(&pipeline);
    session.run("INSERT INTO t VALUES (1, 1)");
    tailrace.wait_for_rows(1);
    kafka.delete_topic(&checkpoints);
    tailrace.finish().failed().said(&[&checkpoints, "--copy-again"]);

    // This run has a temporary folder, so only the table's topic shows that there was one before.
    session.run("INSERT INTO t VALUES (2, 1)");
    Tailrace::try_catch_up(&pipeline)
        .failed()
        .said(&[&checkpoints, "--copy-again"]);
    Tailrace::command(&["run", &pipeline.file(), "--copy-again", "--until-caught-up"]).succeeded();
    assert_eq!(briefs(kafka, &pipeline.topic("t")), ["c1", "r0", "r1", "r2"]);
}
