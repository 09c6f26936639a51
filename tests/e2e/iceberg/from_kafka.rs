use testbed::lake::{Lake, LakeAudit};
use testbed::machine::{Jvm, unique};
use testbed::{Connect, Kafka, Load, MySql, Pipeline, Reader, Tailrace, connect, wait};

use super::task_says;

const TYPED: &str = "CREATE TABLE t (id INT PRIMARY KEY, d DECIMAL(18,9), day DATE, at DATETIME, fine DATETIME(6),
        ts TIMESTAMP(3) NULL, span TIME(4), raw VARBINARY(4), note TEXT, bits BIT(12), f DOUBLE, pt POINT) CHARSET utf8mb4;
    INSERT INTO t VALUES (1, -0.000000004, '1969-01-02', '2024-02-29 01:02:03', '1970-01-02 00:00:00.000001',
        '2024-10-27 00:30:00.5', '-100:00:00.0007', x'00FF', 'é \"😀\"', x'0A01', 1e21, ST_GeomFromText('POINT(10 20)', 4326));
    INSERT INTO t (id) VALUES (2), (3)";

fn record(table: &str, id: u32, value: &str) -> String {
    format!(
        r#"{{"after":{{"id":{id},"v":{value}}},"source":{{"name":"s1","db":"d","table":"{table}"}},"op":"c","ts_ms":5}}"#
    )
}

fn guessing(kafka: &Kafka, topic: &str) -> Pipeline {
    Pipeline::of_topics(&unique("p"), kafka, topic).set("source", "guess_types", true)
}

#[test]
fn real_debezium_s_records_with_schemas_give_the_source_s_values() {
    let (mysql, kafka, lake, name) = (
        MySql::start_with(&[connect::MYSQL_OPTION]),
        Kafka::shared(),
        Lake::folder(),
        unique("real"),
    );
    let mut session = mysql.create_database(&name);
    session.run(&format!("SET NAMES utf8mb4; {TYPED}"));
    let connect = Connect::start(kafka, Jvm::QuickStart);
    let converter = "org.apache.kafka.connect.json.JsonConverter";
    connect.add_debezium(
        "s1",
        &mysql,
        &name,
        &[
            ("key.converter", converter),
            ("value.converter", converter),
            ("topic.creation.default.partitions", "2"),
        ],
    );
    session.run(
        "UPDATE t SET id = 9 WHERE id = 1; DELETE FROM t WHERE id = 2; ALTER TABLE t ADD n INT; UPDATE t SET n = id",
    );
    let topic = format!("s1.{name}.t");
    Reader::new(kafka, &[&topic]).take(1);
    let pipeline = lake.take(Pipeline::of_topics(&name, kafka, &topic), "upsert");
    assert!(!Tailrace::check(&pipeline).succeeded().stdout.contains("warn"));
    let _tailrace = Tailrace::run(&pipeline);
    lake.table(&name, "t").wait_until_mirrors(&[&mysql]);
}

#[test]
fn without_schemas_a_table_waits_until_the_file_or_the_table_gives_its_types() {
    let (mysql, kafka, lake, name) = (MySql::shared(), Kafka::shared(), Lake::folder(), unique("plain"));
    let mut session = mysql.create_database(&name);
    session.run(&format!("SET NAMES utf8mb4; {TYPED}; ALTER TABLE t DROP pt, DROP bits"));
    let upstream = Pipeline::new(&name, &name).from(&[mysql]).to(kafka);
    Tailrace::catch_up(&upstream);
    let pipeline = lake.take(Pipeline::of_topics(&unique("p"), kafka, &upstream.topic("*")), "upsert");
    Tailrace::check(&pipeline)
        .succeeded()
        .said(&["no schemas", "value_schemas = true"]);
    Tailrace::try_catch_up(&pipeline)
        .failed()
        .said(&["types of id, d, day", "value_schemas = true", "[source.types]"]);
    assert!(!lake.table(&name, "t").folder().exists(), "no guess has landed");

    let pipeline = pipeline.set("source", "guess_types", true);
    let pipeline = pipeline.with("[source.types.'*.t']\nat = 'timestamp_ms'\nfine = 'timestamp_us'");
    Tailrace::check(&pipeline)
        .succeeded()
        .said(&["no schemas", "[source.types]"]);
    let declared = pipeline
        .clone()
        .with("d = 'decimal(18, 9)'\nday = 'date'\nts = 'timestamptz'\nraw = 'binary'");
    Tailrace::catch_up(&declared);
    lake.table(&name, "t").wait_until_mirrors(&[mysql]);

    session.run("UPDATE t SET d = 1.28, ts = '1970-01-02', day = '2000-01-01', raw = 'ab' WHERE id < 3");
    Tailrace::catch_up(&upstream);
    Tailrace::catch_up(&pipeline);
    lake.table(&name, "t").wait_until_mirrors(&[mysql]);
}

#[test]
fn shards_that_reuse_ids_keep_their_rows_and_values_through_kafka() {
    let (shards, kafka, lake, name) = (MySql::shared_pair(), Kafka::shared(), Lake::folder(), unique("relay"));
    let mut sessions = shards.map(|shard| shard.create_database(&name));
    for (session, price) in sessions.iter_mut().zip(["1.50", "-0.04"]) {
        session.run(&format!(
            "CREATE TABLE t (id INT PRIMARY KEY, d DECIMAL(12,2), day DATE);
             INSERT INTO t VALUES (1, {price}, '2024-02-29'), (2, 0, NULL)"
        ));
    }
    let upstream = Pipeline::new(&name, &name)
        .from(&shards)
        .to(kafka)
        .set("format", "value_schemas", true);
    Tailrace::catch_up(&upstream);
    sessions[0].run("DELETE FROM t WHERE id = 2; UPDATE t SET d = 7.25");
    Tailrace::catch_up(&upstream);
    Tailrace::catch_up(&lake.take(Pipeline::of_topics(&unique("p"), kafka, &upstream.topic("t")), "upsert"));
    lake.table(&name, "t").wait_until_mirrors(&shards);
}

#[test]
fn partitions_are_shards_and_each_change_lands_once_through_crashes() {
    let (shards, kafka, lake) = (MySql::shared_pair(), Kafka::shared(), Lake::folder());
    let mut load = Load::create("relay", &shards, 50);
    let upstream = load
        .pipeline()
        .from(&shards)
        .to(kafka)
        .set("sink.topics", "partitions", 3);
    let (_upstream, _) = crate::scene::streaming(&mut load, &upstream, kafka, &["s1", "s2"]);
    let pipeline = lake.take(
        Pipeline::of_topics(&unique("p"), kafka, &upstream.topic("accounts")),
        "append",
    );
    let mut tailrace = Tailrace::run(&pipeline.set("source", "guess_types", true));
    let audit = LakeAudit::new(lake.table(load.database(), "accounts"), "append");
    for _ in 0..3 {
        let before = audit.progress().0;
        wait::until("a commit follows", || audit.progress().0 > before);
        tailrace.process.kill();
        tailrace.start_again();
    }
    task_says(&mut tailrace, "\"p2\"");
    load.stop();
    assert_eq!(audit.faults_once_settled(&load.truth(), wait::PATIENCE), []);
}

#[test]
fn an_unreadable_record_stops_the_task_or_becomes_a_dead_letter() {
    let (kafka, lake, topic, dead) = (Kafka::shared(), Lake::folder(), unique("mixed"), unique("dead"));
    [&topic, &dead].iter().for_each(|name| kafka.create_topic(name, 1, &[]));
    kafka.write(
        &topic,
        &[
            record("t", 1, "1"),
            r#"{"secret-value": 1"#.into(),
            record("t", 2, r#""secret-value""#),
            record("t", 3, "3"),
        ],
    );
    let pipeline = lake.take(guessing(kafka, &topic), "append");
    let stopped = Tailrace::try_catch_up(&pipeline).failed();
    assert!(
        !stopped
            .said(&[&format!("topic {topic}, partition 0, offset 1"), "dead_letter_topic"])
            .stderr
            .contains("secret-value")
    );

    let outcome = Tailrace::try_catch_up(&pipeline.set("source", "dead_letter_topic", &*dead));
    assert_eq!(
        outcome.said(&["d.t", "diverged", "tailrace accept"]).status.code(),
        Some(4)
    );
    lake.table("d", "t")
        .wait_for("SELECT id, _cdc.offset FROM t ORDER BY id", &["1 0", "3 3"]);
    assert_eq!(Reader::offsets_written(kafka, &[dead])(), 2);
}

#[test]
fn a_parked_table_is_sent_what_it_missed_and_no_other_is() {
    let (kafka, lake, topic) = (Kafka::shared(), Lake::folder(), unique("shared"));
    kafka.create_topic(&topic, 1, &[]);
    kafka.write(
        &topic,
        &[
            record("t", 1, "1"),
            record("odd", 1, "1"),
            record("t", 2, "2"),
            record("odd", 2, "2"),
        ],
    );
    // Nothing gives the types of table `odd`.
    let pipeline = lake.take(Pipeline::of_topics(&unique("p"), kafka, &topic), "append");
    let types = |table| format!("[source.types.'d.{table}']\nid = 'int'\nv = 'int'");
    let pipeline = pipeline.with(&types("t")).with(&types("fine"));
    let wrong = pipeline
        .clone()
        .with("[[sink.tables]]\nname = 'd.t'\npartition_by = ['missing']");
    Tailrace::try_catch_up(&wrong).failed().said(&["is parked"]);
    kafka.write(&topic, &[record("fine", 1, "1"), record("t", 3, "3")]);
    Tailrace::try_catch_up(&wrong).failed();
    Tailrace::try_catch_up(&pipeline).failed().said(&["d.odd is parked"]);
    lake.table("d", "t")
        .wait_for("SELECT id FROM t ORDER BY _sequence", &["1", "2", "3"]);
    lake.table("d", "fine").wait_for("SELECT id FROM t", &["1"]);
}

#[test]
fn a_truncate_among_partitions_parks_its_table_until_an_operator_goes_past_it() {
    let (kafka, lake, topic) = (Kafka::shared(), Lake::folder(), unique("scattered"));
    kafka.create_topic(&topic, 2, &[]);
    let pipeline = lake.take(guessing(kafka, &topic), "append");
    kafka.write(
        &topic,
        &[
            record("t", 1, "1"),
            record("t", 0, "0").replace(r#""c""#, r#""t""#),
            record("t", 2, "2"),
        ],
    );
    for _ in 0..2 {
        Tailrace::try_catch_up(&pipeline).failed().said(&["it was truncated"]);
    }
    let mut tailrace = Tailrace::spawn(&["run", &pipeline.file()]);
    task_says(&mut tailrace, "it was truncated");
    tailrace.admin(&["copy", pipeline.name(), "d.t"]).succeeded();
    lake.table("d", "t")
        .wait_for("SELECT id FROM t ORDER BY id", &["1", "2"]);
}

/// Tables are made with the `narrow` type, and then get a value beyond it: as a task's first record, later on, or never.
fn widens(narrow: &str, wide: &str, small: &str, large: &str) {
    let (kafka, lake, topic) = (Kafka::shared(), Lake::folder(), unique("widened"));
    kafka.create_topic(&topic, 1, &[]);
    let pipeline = lake.take(guessing(kafka, &topic), "append");
    kafka.write(
        &topic,
        &["first", "later", "never"].map(|table| record(table, 1, small)),
    );
    Tailrace::catch_up(&pipeline.clone().with(&format!("[source.types.'d.*']\nv = '{narrow}'")));

    let records = [
        ("first", 2, large),
        ("first", 3, small),
        ("later", 2, small),
        ("later", 3, large),
        ("never", 2, small),
    ];
    kafka.write(&topic, &records.map(|(table, id, value)| record(table, id, value)));
    Tailrace::catch_up(&pipeline);
    for (name, kind, values) in [
        ("first", wide, &[small, large, small][..]),
        ("later", wide, &[small, small, large]),
        ("never", narrow, &[small, small]),
    ] {
        let table = lake.table("d", name);
        assert_eq!(table.fields()[1], format!("2 v: {kind}"), "table {name}");
        table.wait_for("SELECT v FROM t ORDER BY id", values);
    }
}

#[test]
fn without_schemas_a_table_s_int_widens_for_a_value_beyond_it() {
    widens("int", "long", "2147483647", "2147483648");
}

#[test]
fn without_schemas_a_table_s_float_widens_for_a_value_that_it_would_round() {
    widens("float", "double", "0.5", "0.123456789012");
}

#[test]
fn a_topic_that_is_made_again_stops_its_task_and_new_partitions_make_its_tables_diverged() {
    let (kafka, lake, topic) = (Kafka::shared(), Lake::folder(), unique("remade"));
    let (pipeline, mut cluster) = (lake.take(guessing(kafka, &topic), "append"), testbed::Cluster::start(1));
    let (name, table) = (pipeline.name(), lake.table("d", "t"));
    kafka.create_topic(&topic, 1, &[]);
    kafka.write(&topic, &[record("t", 1, "1")]);
    cluster.apply(&pipeline);
    table.wait_for("SELECT id FROM t", &["1"]);

    // The new topic has a record at the old offset, so only its id tells that row 2 would be skipped.
    cluster.admin(&["pause", name]).succeeded();
    kafka.delete_topic(&topic);
    kafka.create_topic(&topic, 1, &[]);
    kafka.write(&topic, &[record("t", 2, "2"), record("t", 3, "3")]);
    cluster.admin(&["resume", name]);
    task_says(&mut cluster.nodes[0].tailrace, "was deleted and made again");
    cluster
        .admin(&["position", name, "--shard", "p0", "--reset", "earliest"])
        .succeeded();
    table.wait_for("SELECT id FROM t ORDER BY id", &["1", "2", "3"]);

    kafka.add_partitions(&topic, 2);
    task_says(&mut cluster.nodes[0].tailrace, "gained partitions");
    cluster
        .admin(&["status"])
        .failed()
        .said(&["diverged", "tailrace accept"]);
}
