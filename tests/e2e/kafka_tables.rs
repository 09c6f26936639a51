//! Each table gets a topic that fits it, and one table's trouble holds back no other.

use std::collections::BTreeMap;

use testbed::machine::unique;
use testbed::mysql::Session;
use testbed::{Certificates, Kafka, MySql, Pipeline, Tailrace, kafka, wait};

use crate::kafka_sink::over_scram;
use crate::scene::{brief, briefs, small_table};

/// This function makes tables like `t`, each with the row 0.
fn add_tables(session: &mut Session, names: &[&str]) {
    for name in names {
        session.run(&format!(
            "CREATE TABLE `{name}` LIKE t; INSERT INTO `{name}` VALUES (0, 0)"
        ));
    }
}

/// The briefs of each of the pipeline's topics, by the one table that it holds.
fn topics_by_table(pipeline: &Pipeline) -> BTreeMap<String, (String, Vec<String>)> {
    let (kafka, mut found) = (Kafka::shared(), BTreeMap::new());
    for topic in kafka
        .topics()
        .into_iter()
        .filter(|topic| topic.starts_with(&format!("{}.", pipeline.name())))
    {
        let records = kafka.read(&topic);
        let table = &records[0].value["source"]["table"];
        assert!(
            records.iter().all(|record| record.value["source"]["table"] == *table),
            "{topic} mixes tables"
        );
        let briefs = records.iter().map(|record| brief(&record.value)).collect();
        let earlier = found.insert(table.as_str().unwrap().to_owned(), (topic, briefs));
        assert_eq!(earlier, None, "table {table} has two topics");
    }
    found
}

/// This function waits until exactly these tables are diverged, and gives the cause and the fix of each.
#[track_caller]
fn diverged(tailrace: &mut Tailrace, tables: &[&str]) -> Vec<String> {
    wait::eventually(&format!("only {tables:?} are diverged"), || {
        let tasks = tailrace.admin(&["tasks", "--json"]).succeeded().json();
        let states = tasks[0]["tables"].as_array().cloned().unwrap_or_default();
        let is_expected = |(state, table): (&serde_json::Value, &&str)| {
            state["state"] == "diverged" && state["table"].as_str().unwrap().ends_with(&format!(".{table}"))
        };
        let are_as_expected = states.len() == tables.len() && states.iter().zip(tables).all(is_expected);
        are_as_expected
            .then(|| states.iter().map(ToString::to_string).collect())
            .ok_or(tasks.to_string())
    })
}

#[track_caller]
fn wait_for_briefs(kafka: &Kafka, topic: &str, expected: &[&str]) {
    wait::eventually(&format!("{topic} holds {expected:?}"), || {
        let found = briefs(kafka, topic);
        if found == expected {
            Ok(())
        } else {
            Err(format!("{found:?}"))
        }
    });
}

#[test]
fn tables_whose_names_give_one_topic_get_a_topic_each_and_keep_it() {
    let (mut session, pipeline) = small_table(MySql::shared());
    let database = session.database();
    let names = ["顧客", "注文", "a$b", "a#b", "a_b", "a.b", "x_y"];
    add_tables(&mut session, &names);
    // Its topic differs from that of `x_y` only in `.` and `_`.
    let mut other = MySql::shared().create_database(&format!("{database}_x"));
    other.run("CREATE TABLE y (id INT PRIMARY KEY, v INT); INSERT INTO y VALUES (0, 0)");
    let pipeline =
        pipeline
            .to(Kafka::shared())
            .set("source", "tables", [format!("{database}.*"), format!("{database}_x.*")]);
    Tailrace::catch_up(&pipeline);
    other.run("INSERT INTO y VALUES (1, 1)");
    for name in names.iter().rev().chain(&["t"]) {
        session.run(&format!("INSERT INTO `{name}` VALUES (1, 1)"));
    }
    Tailrace::catch_up(&pipeline);

    let found = topics_by_table(&pipeline);
    assert!(
        found.len() == names.len() + 2 && found.values().all(|(_, briefs)| *briefs == ["r0", "c1"]),
        "{found:?}"
    );
    assert_eq!(found["a_b"].0, pipeline.topic("a_b"));
    Tailrace::check(&pipeline)
        .succeeded()
        .said(&[&format!("顧客: its topic is {}", found["顧客"].0)]);
    Tailrace::run(&pipeline).admin(&["verify", pipeline.name()]).succeeded();
}

#[test]
fn a_table_keeps_the_topic_that_it_had_under_debeziums_name() {
    let (mut session, pipeline) = small_table(MySql::shared());
    let pipeline = pipeline.to(Kafka::shared());
    add_tables(&mut session, &["顧客"]);
    Kafka::shared().create_topic(&pipeline.topic("__"), 2, &[]);
    Tailrace::catch_up(&pipeline);
    add_tables(&mut session, &["注文"]);
    session.run("UPDATE `顧客` SET v = 1");
    Tailrace::catch_up(&pipeline);

    let found = topics_by_table(&pipeline);
    assert_eq!(
        found["顧客"],
        (pipeline.topic("__"), vec!["r0".to_owned(), "u0".to_owned()])
    );
    assert_eq!(found["注文"].1, ["c0"]);
}

#[test]
fn a_table_without_a_key_gets_a_topic_that_is_not_compacted_or_is_parked_alone() {
    let (kafka, (mut session, pipeline)) = (Kafka::shared(), small_table(MySql::shared()));
    let pipeline = pipeline
        .to(kafka)
        .set("sink.topics.settings", "cleanup.policy", "compact");
    session.run("CREATE TABLE log (id INT); INSERT INTO log VALUES (1)");
    Tailrace::check(&pipeline)
        .succeeded()
        .said(&[".log: it has no key", "will not be compacted"]);
    Tailrace::catch_up(&pipeline);
    assert_eq!(briefs(kafka, &pipeline.topic("log")), ["r1"]);
    let setting = |table, name| kafka.topic_setting(&pipeline.topic(table), name);
    let settings = [
        setting("t", "cleanup.policy"),
        setting("log", "cleanup.policy"),
        setting("log", "retention.ms"),
    ];
    assert_eq!(settings, ["compact", "delete", "-1"]);

    kafka.create_topic(&pipeline.topic("late"), 1, &[("cleanup.policy", "compact")]);
    session.run("CREATE TABLE late (id INT); INSERT INTO late VALUES (1); INSERT INTO t VALUES (1, 1)");
    Tailrace::check(&pipeline)
        .failed()
        .said(&[".late: it has no key", "is compacted"]);
    let ended = Tailrace::try_catch_up(&pipeline).said(&[".late is parked", "cleanup.policy"]);
    assert_eq!(ended.status.code(), Some(4), "{ended}");
    assert_eq!(briefs(kafka, &pipeline.topic("t")), ["r0", "c1"]);
}

#[test]
fn a_truncate_that_a_compacted_topic_cannot_take_still_empties_it() {
    let (kafka, (mut session, pipeline)) = (Kafka::shared(), small_table(MySql::shared()));
    let pipeline = pipeline
        .to(kafka)
        .set("sink.topics.settings", "cleanup.policy", "compact");
    let pipeline = pipeline.set("format", "skip", Vec::<&str>::new());
    Tailrace::catch_up(&pipeline);
    session.run("TRUNCATE t");
    Tailrace::catch_up(&pipeline).said(&["no record of a truncate"]);
    assert_eq!(briefs(kafka, &pipeline.topic("t")), ["r0", "d0"]);
}

#[test]
fn a_refused_topic_parks_its_table_alone_until_it_is_allowed_and_copied() {
    let certificates = Certificates::for_host("127.0.0.1");
    let kafka = Kafka::start_secured(&certificates);
    let (mut session, pipeline) = small_table(MySql::shared());
    let pipeline = over_scram(pipeline, &kafka, &certificates);
    add_tables(&mut session, &["hidden", "missing", "read_only"]);
    let [open, hidden, missing, read_only] = ["t", "hidden", "missing", "read_only"].map(|table| pipeline.topic(table));
    let (checkpoints, ids) = (pipeline.checkpoint_topic(), format!("tailrace-{}-", pipeline.name()));
    [&open, &hidden, &read_only]
        .iter()
        .for_each(|topic| kafka.create_topic(topic, 1, &[]));
    kafka.create_topic(&checkpoints, 1, &[("cleanup.policy", "compact")]);
    kafka.allow(
        &["Write"],
        &["--transactional-id", &ids, "--resource-pattern-type", "prefixed"],
    );
    kafka.allow(&["Write"], &["--topic", &open, "--topic", &checkpoints]);
    kafka.allow(
        &["Read"],
        &["--topic", &missing, "--topic", &read_only, "--topic", &checkpoints],
    );

    let mut tailrace = Tailrace::run(&pipeline);
    let states = diverged(&mut tailrace, &["hidden", "missing", "read_only"]);
    for (state, doing) in states.iter().zip(["look up", "create", "write to"]) {
        assert!(
            state.contains(&format!("cannot {doing} topic")) && state.contains("Allow"),
            "{state}"
        );
    }
    session.run("INSERT INTO read_only VALUES (1, 1); INSERT INTO t VALUES (1, 1)");
    wait_for_briefs(&kafka, &open, &["r0", "c1"]);
    assert_eq!(tailrace.metric("tailrace_task_restarts_total", &[]), Some(0.0));

    // A copy that comes too soon parks the table again, and does not keep the task restarting.
    let copy = ["copy", pipeline.name(), &format!("{}.read_only", pipeline.database())];
    let before = states[2].clone();
    tailrace.admin(&copy).succeeded();
    wait::until("it is parked anew", || {
        diverged(&mut tailrace, &["hidden", "missing", "read_only"])[2] != before
    });

    kafka.allow(&["Write"], &["--topic", &read_only]);
    tailrace.admin(&copy).succeeded();
    wait_for_briefs(&kafka, &read_only, &["r0", "r1"]);
    diverged(&mut tailrace, &["hidden", "missing"]);

    session.run("TRUNCATE t");
    let unreadable = diverged(&mut tailrace, &["hidden", "missing", "t"]).remove(2);
    assert!(unreadable.contains("cannot read topic"), "{unreadable}");
    assert!(!tailrace.process.log().contains(kafka::PASSWORD));

    // This topic's limit may not be read, so only the broker's refusals show it.
    kafka.create_topic(&pipeline.topic("wide"), 1, &[("max.message.bytes", "50000")]);
    kafka.allow(&["Write"], &["--topic", &pipeline.topic("wide")]);
    let noise = vec!["RANDOM_BYTES(1024)"; 200].join(", ");
    session.run("CREATE TABLE wide (id INT PRIMARY KEY, body MEDIUMBLOB)");
    session.run(&format!(
        "INSERT INTO wide VALUES (1, CONCAT({noise})); INSERT INTO read_only VALUES (2, 1)"
    ));
    let too_large = diverged(&mut tailrace, &["hidden", "missing", "t", "wide"]).remove(3);
    assert!(
        too_large.contains("max.message.bytes") && too_large.contains("DescribeConfigs"),
        "{too_large}"
    );
    wait_for_briefs(&kafka, &read_only, &["r0", "r1", "c2"]);
}

#[test]
fn settings_that_do_not_fit_a_table_park_it_alone() {
    let (mut session, printing) = small_table(MySql::shared());
    add_tables(&mut session, &["odd"]);
    let printing = printing.with("[[format.keys]]\ntables = ['*.odd']\ncolumns = ['code']");
    let publishing = printing.clone().to(Kafka::shared());
    Tailrace::check(&publishing)
        .failed()
        .said(&[".odd: format.keys names the column code"]);
    let [printed, _] = [&printing, &publishing].map(|pipeline| {
        let ended = Tailrace::try_catch_up(pipeline).said(&[".odd is parked", "the column code"]);
        assert_eq!(ended.status.code(), Some(4), "{ended}");
        ended.records()
    });
    assert_eq!(
        Vec::from_iter(printed.iter().map(|record| &record["source"]["table"])),
        ["t"]
    );
    assert_eq!(Vec::from_iter(topics_by_table(&publishing).into_keys()), ["t"]);
}

#[test]
fn a_fault_of_the_whole_pipeline_parks_nothing_and_loses_nothing() {
    let (kafka, (_session, pipeline)) = (Kafka::shared(), small_table(MySql::shared()));
    let pipeline = pipeline.to(kafka);
    let unsalted = pipeline
        .clone()
        .with("[[format.hash]]\ncolumns = ['*.*.email']\nsalt = '${UNSET_SALT}'");
    assert_eq!(
        Tailrace::try_catch_up(&unsalted).said(&["UNSET_SALT"]).status.code(),
        Some(1)
    );
    let unfit = pipeline.clone().set("sink.topics.settings", "retention.ms", "soon");
    assert_eq!(
        Tailrace::try_catch_up(&unfit).said(&["[sink.topics]"]).status.code(),
        Some(1)
    );
    Tailrace::catch_up(&pipeline);
    assert_eq!(briefs(kafka, &pipeline.topic("t")), ["r0"]);
}

#[test]
fn a_dead_letter_or_a_topic_that_has_lost_records_leaves_its_table_diverged() {
    let (kafka, (mut session, pipeline)) = (Kafka::shared(), small_table(MySql::shared()));
    let pipeline = pipeline.to(kafka).set("sink", "dead_letter_topic", unique("dead"));
    add_tables(&mut session, &["expired"]);
    session.run("ALTER TABLE t ADD body MEDIUMBLOB");
    Tailrace::catch_up(&pipeline);
    kafka.delete_records(&pipeline.topic("expired"), 1);
    session.run("TRUNCATE expired; INSERT INTO t VALUES (1, 1, REPEAT('x', 2000000)); INSERT INTO t VALUES (2, 1, '')");

    let states = diverged(&mut Tailrace::run(&pipeline), &["expired", "t"]);
    assert!(
        states[0].contains("retention") && states[1].contains("dead-letter"),
        "{states:?}"
    );
    assert_eq!(briefs(kafka, &pipeline.topic("t")), ["r0", "c2"]);
}
