//! Topics, client settings and access rights.

mod doubts;
mod losses;
mod managed;
mod sign_in;
mod takeover;

use testbed::machine::unique;
use testbed::tap::{DESCRIBE_CONFIGS, Tap};
use testbed::{Certificates, Kafka, MySql, Pipeline, Reader, Tailrace, kafka};

use crate::folding::wait_for_state;
use crate::scene::{briefs, small_table};

fn over_tls(pipeline: Pipeline, kafka: &Kafka, certificates: &Certificates) -> Pipeline {
    let pipeline = pipeline.to(kafka).set("sink", "brokers", kafka.secure_address());
    pipeline.set("sink.client", "ssl.ca.location", certificates.path("ca.pem"))
}

pub fn over_scram(pipeline: Pipeline, kafka: &Kafka, certificates: &Certificates) -> Pipeline {
    over_tls(pipeline, kafka, certificates)
        .set("sink.client", "security.protocol", "SASL_SSL")
        .set("sink.client", "sasl.mechanism", "SCRAM-SHA-512")
        .set("sink.client", "sasl.username", kafka::USER)
        .set("sink.client", "sasl.password", "${KAFKA_PASSWORD}")
}

#[test]
fn topics_are_created_as_the_pipeline_says_and_one_that_exists_is_left_as_it_is() {
    let kafka = Kafka::shared();
    let (mut session, pipeline) = small_table(MySql::shared());
    session.run("CREATE TABLE old LIKE t; INSERT INTO old VALUES (1, 1)");
    let pipeline = pipeline
        .to(kafka)
        .set("sink.topics", "partitions", 5)
        .set("sink.topics", "replication", 1);
    let pipeline = pipeline.set("sink.topics.settings", "retention.ms", "123456789");
    kafka.create_topic(&pipeline.topic("old"), 2, &[("retention.ms", "987654321")]);
    Tailrace::catch_up(&pipeline);

    for (table, partitions, retention, row) in [("t", 5, "123456789", "r0"), ("old", 2, "987654321", "r1")] {
        let topic = pipeline.topic(table);
        assert_eq!(kafka.partitions(&topic), Some(partitions));
        assert_eq!(kafka.topic_setting(&topic, "retention.ms"), retention);
        assert_eq!(briefs(kafka, &topic), [row]);
    }
    assert_eq!(
        kafka.topic_setting(&pipeline.checkpoint_topic(), "cleanup.policy"),
        "compact"
    );
}

#[test]
fn a_topic_that_one_task_has_looked_up_is_not_asked_about_for_the_next() {
    let (kafka, shards, database) = (Kafka::shared(), MySql::shared_pair(), unique("known"));
    let mut sessions = shards.map(|shard| shard.create_database(&database));
    sessions
        .iter_mut()
        .for_each(|it| it.run("CREATE TABLE t (id INT PRIMARY KEY)"));
    let tap = Tap::before(kafka);
    let pipeline = Pipeline::new(&unique("p"), &database)
        .from(&shards)
        .to(kafka)
        .set("sink", "brokers", &*tap.address);
    let (_tailrace, mut reader) = (Tailrace::run(&pipeline), Reader::new(kafka, &[pipeline.topic("t")]));
    let [after_first, after_second] = [0, 1].map(|shard| {
        sessions[shard].run(&format!("INSERT INTO t VALUES ({shard})"));
        assert_eq!(reader.take(1)[0].value["after"]["id"], shard);
        tap.count(DESCRIBE_CONFIGS)
    });
    assert!(after_first > 0);
    assert_eq!(after_second, after_first);
}

#[test]
fn topics_made_beforehand_need_only_the_documented_rights_over_tls_and_scram() {
    let certificates = Certificates::for_host("127.0.0.1");
    let kafka = Kafka::start_secured(&certificates);
    let (mut session, pipeline) = small_table(MySql::shared());
    let pipeline = over_scram(pipeline, &kafka, &certificates);
    let (topic, checkpoints) = (pipeline.topic("t"), pipeline.checkpoint_topic());
    kafka.create_topic(&topic, 1, &[]);
    kafka.create_topic(&checkpoints, 1, &[("cleanup.policy", "compact")]);
    let ids = format!("tailrace-{}-", pipeline.name());
    Tailrace::check(&pipeline)
        .failed()
        .said(&["FAIL", "fix:", "--transactional-id", &ids]);

    kafka.allow(&["Describe", "Write"], &["--topic", &topic]);
    kafka.allow(&["Describe", "Read", "Write"], &["--topic", &checkpoints]);
    kafka.allow(
        &["Describe", "Write"],
        &["--transactional-id", &ids, "--resource-pattern-type", "prefixed"],
    );
    Tailrace::check(&pipeline).succeeded();
    Tailrace::catch_up(&pipeline);
    session.run("INSERT INTO t VALUES (1, 1)");
    let second_run = Tailrace::catch_up(&pipeline);
    assert_eq!(briefs(&kafka, &topic), ["r0", "c1"]);
    assert!(!second_run.stderr.contains(kafka::PASSWORD));
}

#[test]
fn a_client_setting_that_the_guarantees_rest_on_is_refused() {
    let pipeline = small_table(MySql::shared())
        .1
        .to(Kafka::shared())
        .set("sink.client", "transactional.id", "mine");
    Tailrace::command(&["run", &pipeline.file()])
        .failed()
        .said(&["transactional.id"]);
}

#[test]
fn a_row_too_large_for_kafka_parks_its_table_alone_until_the_topic_takes_it() {
    let kafka = Kafka::shared();
    let (mut session, pipeline) = small_table(MySql::shared());
    let pipeline = pipeline.to(kafka);
    session.run("CREATE TABLE other LIKE t; ALTER TABLE t ADD body MEDIUMBLOB");
    Tailrace::catch_up(&pipeline);
    session.run("INSERT INTO t VALUES (4711, 1, REPEAT('x', 3000000)); INSERT INTO other VALUES (2, 1)");

    let ended = Tailrace::try_catch_up(&pipeline).said(&[".t is parked", "4711", "max.message.bytes"]);
    assert_eq!(ended.status.code(), Some(4), "{ended}");
    assert_eq!(
        ["t", "other"].map(|table| briefs(kafka, &pipeline.topic(table))),
        [["r0"], ["c2"]]
    );

    kafka.set_topic_settings(&pipeline.topic("t"), &[("max.message.bytes", "9000000")]);
    let mut tailrace = Tailrace::run(&pipeline);
    wait_for_state(&mut tailrace, "t", "diverged");
    tailrace
        .admin(&["copy", pipeline.name(), &format!("{}.t", pipeline.database())])
        .succeeded();
    wait_for_state(&mut tailrace, "t", "streaming");
    assert_eq!(briefs(kafka, &pipeline.topic("t")), ["r0", "r0", "r4711"]);
}

#[test]
fn pipelines_that_share_a_checkpoint_topic_keep_their_own_positions() {
    let (kafka, topic) = (Kafka::shared(), unique("checkpoints"));
    let [(mut session, behind), (_, ahead)] = [(); 2].map(|()| {
        let (session, pipeline) = small_table(MySql::shared());
        (
            session,
            pipeline.to(kafka).set("sink", "checkpoint_topic", topic.as_str()),
        )
    });
    Tailrace::catch_up(&behind);
    session.run("INSERT INTO t VALUES (1, 1)");
    Tailrace::catch_up(&ahead);
    Tailrace::catch_up(&behind);
    assert_eq!(briefs(kafka, &behind.topic("t")), ["r0", "c1"]);
}

#[test]
fn iam_tokens_sign_in_and_are_renewed_while_records_flow() {
    let certificates = Certificates::for_host("127.0.0.1");
    let kafka = Kafka::start_secured(&certificates);
    let (mut session, pipeline) = small_table(MySql::shared());
    let pipeline = over_tls(pipeline, &kafka, &certificates)
        .set("sink.msk_iam", "region", "eu-west-1")
        .set("sink.msk_iam", "token_refresh", "1s");
    let (mut tailrace, mut reader) = (Tailrace::run(&pipeline), Reader::new(&kafka, &[pipeline.topic("t")]));
    reader.take(1);
    let restarts = tailrace.wait_for_metric("tailrace_task_restarts_total", &[], |_| true);

    // The broker asks again every 5 s, and takes no token that is older than 10 s.
    let first_token_is_dead = std::time::Instant::now() + std::time::Duration::from_secs(18);
    for id in (1..).take_while(|_| std::time::Instant::now() < first_token_is_dead) {
        session.run(&format!("INSERT INTO t VALUES ({id}, 1)"));
        assert_eq!(reader.take(1)[0].value["after"]["id"], id);
    }
    assert_eq!(tailrace.metric("tailrace_task_restarts_total", &[]), Some(restarts));
    assert!(!tailrace.process.log().contains(kafka::AWS_SECRET));
}
