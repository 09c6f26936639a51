//! A cluster with a managed service's defaults and policy.

use testbed::{Kafka, MySql, Tailrace};

use crate::scene::{briefs, small_table};

#[test]
fn on_weak_defaults_and_a_strict_policy_topics_are_made_durable_and_another_clusters_checkpoint_does_not_count() {
    let brokers = Kafka::start_managed();
    let (kafka, (mut session, pipeline)) = (&brokers[0], small_table(MySql::shared()));
    let (checkpoints, key) = (pipeline.checkpoint_topic(), format!("{}/s1", pipeline.name()));
    let (here, elsewhere) = (pipeline.clone().to(kafka), pipeline.to(Kafka::shared()));
    Tailrace::check(&here).succeeded().said(&["will be created"]);
    Tailrace::catch_up(&here);
    for topic in [&here.topic("t"), &checkpoints] {
        let durability = ["min.insync.replicas", "unclean.leader.election.enable"];
        assert_eq!(
            durability.map(|setting| kafka.topic_setting(topic, setting)),
            ["2", "false"]
        );
    }
    assert_eq!(kafka.topic_setting(&checkpoints, "cleanup.policy"), "compact");

    kafka.create_topic_on(&here.topic("own"), &[0, 1]);
    session.run("CREATE TABLE own LIKE t; INSERT INTO own VALUES (1, 1)");
    let weakness = [
        "lack min.insync.replicas=2,unclean.leader.election.enable=false",
        &here.topic("own"),
    ];
    Tailrace::check(&here).succeeded().said(&weakness);
    Tailrace::catch_up(&here).said(&weakness);

    // The checkpoint is copied to another cluster, as MirrorMaker would, and the records are not.
    let last = kafka
        .read(&checkpoints)
        .into_iter()
        .rfind(|record| record.key.as_ref() == Some(&key))
        .unwrap();
    Kafka::shared().create_topic(&checkpoints, 1, &[("cleanup.policy", "compact")]);
    Kafka::shared().write_keyed(&checkpoints, &key, &last.value.to_string());
    Tailrace::catch_up(&elsewhere);
    assert_eq!(briefs(Kafka::shared(), &elsewhere.topic("t")), ["r0"]);
}
