//! A task finds its shard's new primary by itself, and never follows a history that lacks what it has published.

use testbed::{Audit, Cluster, Kafka, Load, MySql, Tailrace, wait};

use crate::scene::{briefs, failed_task, small_table, streaming};

fn host_of_the_task(tailrace: &mut Tailrace) -> String {
    tailrace.admin(&["tasks", "--json"]).succeeded().json()[0]["host"]
        .as_str()
        .unwrap_or_default()
        .into()
}

#[test]
fn a_promoted_replica_takes_over_under_load_with_nothing_lost_repeated_or_reassigned() {
    let (mut primary, kafka) = (MySql::start(), Kafka::shared());
    let replica = primary.replica();
    let mut load = Load::create("promotion", &[&primary], 200);
    let pipeline = load
        .pipeline()
        .shard("s1", &[replica.address(), primary.address()])
        .to(kafka);
    let (mut cluster, audit) = (Cluster::start(3), Audit::start(kafka, &pipeline));
    cluster.apply(&pipeline);
    load.start();
    audit.wait_for_fresh_changes(&["s1"]);
    load.mark();
    let before = cluster.settled(1);
    assert_eq!(host_of_the_task(&mut cluster.nodes[0].tailrace), primary.address());

    primary.kill_once_replicated_to(&replica);
    replica.promote();
    load.redirect(0, &replica);
    audit.wait_for_fresh_changes(&["s1"]);
    assert_eq!(cluster.settled(1), before);
    audit.verify(&mut load);
}

#[test]
fn a_promoted_replica_that_lacks_published_transactions_stops_the_task_which_names_them() {
    let (mut primary, kafka) = (MySql::start(), Kafka::shared());
    let replica = primary.replica();
    let (mut session, pipeline) = small_table(&primary);
    let database = session.database();
    // The second shard keeps the process alive to be asked.
    let pipeline = pipeline.shard("s1", &[primary.address(), replica.address()]).to(kafka);
    let pipeline = pipeline.shard("s2", &[MySql::shared().address()]);
    let mut tailrace = Tailrace::run(&pipeline);
    let mut reader = testbed::Reader::new(kafka, &[pipeline.topic("t")]);
    reader.take(1);
    replica.catch_up_with(&primary);
    replica.run("STOP REPLICA");
    session.run("INSERT INTO t VALUES (1, 1); INSERT INTO t VALUES (2, 1)");
    reader.take(2);
    let missing = replica.value(&format!(
        "SELECT GTID_SUBTRACT('{}', @@gtid_executed)",
        primary.executed()
    ));

    primary.kill();
    replica.promote();
    replica.run(&format!("INSERT INTO {database}.t VALUES (3, 1)"));
    let task = failed_task(&mut tailrace, "s1");
    assert!(
        task.contains(&missing) && task.contains(&replica.address()),
        "{missing} is not named in {task}"
    );
    assert_eq!(briefs(kafka, &pipeline.topic("t")), ["r0", "c1", "c2"]);
}

#[test]
fn a_pipeline_that_prefers_a_replica_reads_one_and_falls_back_to_the_primary() {
    let (primary, kafka) = (MySql::start(), Kafka::shared());
    let mut replica = primary.replica();
    let mut load = Load::create("prefer", &[&primary], 200);
    replica.catch_up_with(&primary);
    let pipeline = load
        .pipeline()
        .shard("s1", &[primary.address(), replica.address()])
        .to(kafka);
    let (mut tailrace, audit) = streaming(&mut load, &pipeline.set("source", "prefer", "replica"), kafka, &["s1"]);
    wait::until("the task reads the replica", || {
        host_of_the_task(&mut tailrace) == replica.address()
    });

    replica.kill();
    audit.wait_for_fresh_changes(&["s1"]);
    audit.verify(&mut load);
}

#[test]
fn a_lone_replica_that_has_stopped_replicating_is_named() {
    let primary = MySql::start();
    let (replica, (_, pipeline)) = (primary.replica(), crate::scene::small_table(&primary));
    replica.catch_up_with(&primary);
    let mut tailrace = testbed::Tailrace::run(&pipeline.shard("s1", &[replica.address()]));
    tailrace.wait_for_metric("tailrace_task_up", &[], |up| up == 1.0);
    replica.run("STOP REPLICA");
    tailrace.wait_for_metric("tailrace_lag_seconds", &[], |lag| lag > 1.0);
    testbed::wait::until("the task says why it is stalled", || {
        tailrace
            .admin(&["tasks"])
            .stdout
            .contains(&format!("{} is a replica that is not replicating", replica.address()))
    });
}
