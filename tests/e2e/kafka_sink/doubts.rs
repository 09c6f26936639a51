//! Topics and checkpoints whose loss is hard to tell.

use serde_json::json;
use testbed::machine::unique;
use testbed::{Certificates, Kafka, MySql, Pipeline, Tailrace, wait};

use super::over_scram;
use crate::folding::{states, wait_for_state};
use crate::scene::{briefs, small_table};

#[test]
fn a_run_knows_its_own_records_from_others_in_topics_that_lack_its_name() {
    let (kafka, (mut session, plain)) = (Kafka::shared(), small_table(MySql::shared()));
    let named = |name: &str| Pipeline::new(name, plain.database()).from(&[MySql::shared()]).to(kafka);
    let (prefix, shared) = (unique("prefix"), unique("shared"));
    let routes = format!("[[format.routes]]\nregex = '.*'\ntopic = '{shared}'");
    let of_debezium = json!({"source": {"name": prefix, "db": plain.database(), "table": "t"}, "op": "c"});
    for topic in [&format!("{prefix}.{}.t", plain.database()), &shared] {
        kafka.create_topic(topic, 1, &[]);
        kafka.write(topic, &[of_debezium.to_string()]);
    }
    let pipelines = [
        named(&unique("p")).set("format", "topic_prefix", &*prefix),
        named(&unique("p")).with(&routes),
        named(&unique("p"))
            .set("format", "type", "dms")
            .set("format", "topic", &*shared),
    ];
    for pipeline in &pipelines {
        Tailrace::catch_up(pipeline);
    }
    session.run("INSERT INTO t VALUES (1, 1)");
    for pipeline in pipelines {
        let checkpoints = pipeline.checkpoint_topic();
        kafka.delete_topic(&checkpoints);
        Tailrace::try_catch_up(&pipeline.start("latest"))
            .failed()
            .said(&["has run before", &checkpoints]);
    }
}

#[test]
fn without_create_and_read_nothing_is_taken_for_gone_or_for_new() {
    let certificates = Certificates::for_host("127.0.0.1");
    let kafka = Kafka::start_secured(&certificates);
    let (mut session, pipeline) = small_table(MySql::shared());
    session.run("CREATE TABLE other LIKE t");
    let pipeline = over_scram(pipeline, &kafka, &certificates);
    let (topic, other, checkpoints) = (
        pipeline.topic("t"),
        pipeline.topic("other"),
        pipeline.checkpoint_topic(),
    );
    let create_checkpoints = || kafka.create_topic(&checkpoints, 1, &[("cleanup.policy", "compact")]);
    [&topic, &other]
        .iter()
        .for_each(|name| kafka.create_topic(name, 1, &[]));
    create_checkpoints();
    let (stem, ids) = (
        format!("{}.", pipeline.name()),
        format!("tailrace-{}-", pipeline.name()),
    );
    let prefixed = [
        "--topic",
        &stem,
        "--transactional-id",
        &ids,
        "--resource-pattern-type",
        "prefixed",
    ];
    kafka.allow(&["Describe", "Write"], &prefixed);
    kafka.allow(&["Describe", "Read", "Write"], &["--topic", &checkpoints]);
    Tailrace::catch_up(&pipeline);

    kafka.delete_topic(&topic);
    let mut tailrace = Tailrace::run(&pipeline);
    session.run("INSERT INTO other VALUES (1, 1)");
    assert!(wait_for_state(&mut tailrace, "t", "diverged").contains("do not show topic"));
    wait::until("the other table goes on", || briefs(&kafka, &other) == ["c1"]);
    assert!(
        !tailrace
            .admin(&["tasks", "--json"])
            .stdout
            .contains("was deleted, with")
    );
    kafka.create_topic(&topic, 1, &[]);
    wait::until("the new topic gets the rows", || briefs(&kafka, &topic) == ["r0"]);
    tailrace.stop();

    kafka.delete_topic(&checkpoints);
    create_checkpoints();
    Tailrace::try_catch_up(&pipeline.start("latest"))
        .failed()
        .said(&["may not be read", "Allow Read"]);
}

#[test]
fn a_checkpoint_of_release_0_2_0_adopts_the_topics_of_the_source_s_tables_and_no_others() {
    let (kafka, (mut session, pipeline)) = (Kafka::shared(), small_table(MySql::shared()));
    session.run("CREATE TABLE `a$b` LIKE t; INSERT INTO `a$b` VALUES (1, 1)");
    let pipeline = pipeline.to(kafka);
    let (odd, foreign) = (pipeline.topic("a_b"), pipeline.topic("of_another_shard"));
    [&odd, &foreign]
        .iter()
        .for_each(|name| kafka.create_topic(name, 1, &[]));
    Tailrace::catch_up(&pipeline);
    let checkpoints = kafka.read(&pipeline.checkpoint_topic());
    let last = checkpoints
        .into_iter()
        .rfind(|record| record.value["version"].is_u64())
        .unwrap();
    let released = json!({"version": 1, "reset": null, "position": last.value["position"]});
    kafka.write_keyed(&pipeline.checkpoint_topic(), &last.key.unwrap(), &released.to_string());
    Tailrace::catch_up(&pipeline);

    [&odd, &foreign].iter().for_each(|name| kafka.delete_topic(name));
    let mut tailrace = Tailrace::run(&pipeline);
    tailrace.logged("a$b");
    wait::until("the table has a topic again", || {
        kafka.topics().iter().any(|name| name.starts_with(&odd))
    });
    wait::until("all tables stream", || states(&mut tailrace).is_empty());
}
