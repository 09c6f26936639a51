//! These tests cover one pipeline in the hands of a `run` and of clusters.

use std::time::Duration;

use testbed::{Audit, Cluster, Kafka, Load, MySql, Tailrace};

#[track_caller]
fn comes_to_be_refused(cluster: &mut Cluster) {
    cluster.wait_for_tasks("its tasks have failed", |tasks| {
        tasks.values().all(|task| task.state == "failed")
    });
    cluster
        .admin(&["tasks"])
        .said(&["has taken the pipeline over", "tailrace restart"]);
}

#[test]
fn whoever_starts_a_pipeline_last_writes_it_alone_and_each_change_arrives_once() {
    let (servers, kafka) = (MySql::shared_pair(), Kafka::shared());
    let mut load = Load::create("takeover", &servers, 20);
    let pipeline = load.pipeline().from(&servers).to(kafka);
    let (mut first, mut second) = (Cluster::start(1), Cluster::start(1));
    // The copy is done first, so that every change must arrive as one.
    Tailrace::catch_up(&pipeline);
    load.start_paced(|_| Duration::from_millis(20));
    let (mut run, audit) = (Tailrace::run(&pipeline), Audit::start(kafka, &pipeline));
    let goes_on = || audit.wait_for_fresh_changes(&["s1", "s2"]);
    goes_on();

    first.apply(&pipeline);
    run.finish().failed().said(&["has taken the pipeline over"]);
    goes_on();

    second.apply(&pipeline);
    comes_to_be_refused(&mut first);
    goes_on();

    // A node that comes back does not take the pipeline back.
    first.nodes[0].tailrace.stop();
    first.nodes[0].start_again();
    first.nodes[0].tailrace.logged("has taken the pipeline over");
    comes_to_be_refused(&mut first);
    second.settled(2);

    first.admin(&["restart", pipeline.name()]).succeeded();
    comes_to_be_refused(&mut second);
    first.settled(2);
    goes_on();
    audit.verify(&mut load);
}
