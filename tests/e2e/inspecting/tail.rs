use std::collections::BTreeSet;

use serde_json::{Value, json};
use testbed::lake::Lake;
use testbed::machine::unique;
use testbed::mysql::numbers;
use testbed::process::Signal;
use testbed::{Cluster, Kafka, MySql, Pipeline, Postgres, Registry, Tailrace, wait};

use super::two_shards;
use crate::scene::small_table;

const RULES: &str = r#"
    [[format.mask]]
    columns = ["*.people.card"]
    length = 3
    [[format.hash]]
    columns = ["*.people.email"]
    salt = "pepper"
    length = 6
    [[format.truncate]]
    columns = ["*.people.note"]
    length = 2
    [[filters]]
    tables = ["*.people"]
    where = "id != 2"
"#;

/// This function returns once the command is listening.
fn tail(address: &str, arguments: &[&str]) -> Tailrace {
    let mut tail = Tailrace::spawn(&[&["tail", "--json", "--cluster", address], arguments].concat());
    tail.logged("Waiting for records");
    tail
}

/// This function returns the `v` of each row that was shown, with its shard.
fn shown(tail: &mut Tailrace) -> BTreeSet<(String, i64)> {
    let row = |line: &Value| {
        Some((
            line["shard"].as_str()?.to_owned(),
            line["value"]["after"]["v"].as_i64()?,
        ))
    };
    tail.printed(0).iter().filter_map(row).collect()
}

#[test]
fn records_are_shown_after_every_rule_and_filter_whatever_the_sink() {
    let database = unique("hidden");
    let mut session = MySql::shared().create_database(&database);
    session.run(
        "CREATE TABLE people (id INT PRIMARY KEY, name TEXT, ssn TEXT, card TEXT, email TEXT, note TEXT);
         CREATE TABLE other (id INT PRIMARY KEY)",
    );
    let new = || {
        let pipeline = Pipeline::new(&unique("p"), &database).from(&[MySql::shared()]);
        pipeline.set("format", "exclude_columns", ["*.people.ssn"]).with(RULES)
    };
    let target = unique("target");
    Postgres::shared().create_target(&target);
    let lake = Lake::folder();
    let unnamed =
        "[[format.transforms]]\ntype = 'unwrap'\n[[format.transforms]]\ntype = 'replace_field'\nexclude = ['name']";
    // Each pipeline comes with the place of the row in its records, and the name that it shows.
    let cases = [
        (new().to(Kafka::shared()), "/value/after", json!("ann")),
        (
            Registry::shared().take(new().to(Kafka::shared())),
            "/value/after",
            json!("ann"),
        ),
        (new().with(unnamed), "/value", Value::Null),
        (new().set("format", "type", "dms"), "/value/data", json!("ann")),
        (lake.take(new(), "upsert"), "/value/after", json!("ann")),
        (
            new().to_postgres(Postgres::shared(), &target),
            "/value/after",
            json!("ann"),
        ),
    ];
    let mut cluster = Cluster::start(1);
    for (pipeline, ..) in &cases {
        cluster.apply(pipeline);
    }
    cluster.settled(cases.len());
    for (pipeline, ..) in &cases {
        wait::until("the copy has ended", || {
            let tables = cluster.admin(&["tables", pipeline.name()]).stdout;
            tables.contains("streaming") && !tables.contains("copying")
        });
    }
    let (address, people) = (&cluster.nodes[0].address, format!("{database}.people"));
    let listen = |(pipeline, ..): &(Pipeline, _, _)| tail(address, &[pipeline.name(), &people, "--limit", "2"]);
    let tails = Vec::from_iter(cases.iter().map(listen));
    session.run("INSERT INTO other VALUES (1)");
    for (id, name) in [(1, "ann"), (2, "SECRET"), (3, "cy"), (4, "di")] {
        session.run(&format!(
            "INSERT INTO people VALUES ({id}, '{name}', 'SECRET', 'SECRET', 'SECRET', 'okSECRET')"
        ));
    }

    let mut hashes = BTreeSet::new();
    for ((pipeline, place, name), mut tail) in cases.iter().zip(tails) {
        let outcome = tail.finish().succeeded();
        let context = format!("{}\n{outcome}", pipeline.text());
        assert!(
            !outcome.stdout.contains("SECRET") && !outcome.stdout.contains("ssn"),
            "{context}"
        );
        let lines = outcome.records();
        let rows = Vec::from_iter(lines.iter().filter_map(|line| line.pointer(place)));
        assert_eq!(Vec::from_iter(rows.iter().map(|row| &row["id"])), [1, 3], "{context}");
        let row = json!([rows[0]["name"], rows[0]["card"], rows[0]["note"]]);
        assert_eq!(row, json!([name, "***", "ok"]), "{context}");
        assert_eq!(json!([lines[0]["shard"], lines[0]["table"]]), json!(["s1", people]));
        hashes.insert(rows[0]["email"].as_str().unwrap().to_owned());
    }
    assert_eq!(Vec::from_iter(hashes.iter().map(String::len)), [6]);
}

#[test]
fn a_tail_follows_tasks_that_move_and_outlasts_the_node_that_it_asked() {
    let (mut sessions, pipeline) = two_shards("CREATE TABLE t (id INT AUTO_INCREMENT PRIMARY KEY, v INT)");
    let pipeline = pipeline.to(Kafka::shared());
    let mut cluster = Cluster::start(3);
    cluster.apply(&pipeline);
    let owner = cluster.settled(2)[&format!("{}/s1", pipeline.name())].node.clone();
    let asked = cluster.nodes.iter().position(|node| node.id == owner).unwrap();
    let address = cluster.nodes[asked].address.clone();
    for (wrong, advice) in [
        (&["tail", "none"][..], "no pipeline"),
        (&["tail", pipeline.name(), "--shard", "s3"], "no shard"),
        (&["tail", pipeline.name(), "t"], "database.table"),
    ] {
        cluster.admin(wrong).failed().said(&[advice]);
    }
    let mut all = tail(&address, &[pipeline.name()]);
    let mut second = tail(&address, &[pipeline.name(), "--shard", "s2"]);
    let mut insert = |value: i64| {
        for session in &mut sessions {
            session.run(&format!("INSERT INTO t (v) VALUES ({value})"));
        }
    };

    let mut drain = Tailrace::spawn(&["drain", &owner, "--cluster", &address]);
    let mut last = 0;
    wait::until("the task has moved, amid changes", || {
        let has_moved = drain.process.exit_status().is_some();
        last += 1;
        insert(last);
        has_moved
    });
    drain.finish().succeeded();
    let rows_of = |shards: &[&str]| {
        let rows = shards
            .iter()
            .flat_map(|shard| (1..=last).map(|value| (shard.to_string(), value)));
        BTreeSet::from_iter(rows)
    };
    wait::until("every change is shown", || shown(&mut all) == rows_of(&["s1", "s2"]));
    wait::until("one shard's are shown", || shown(&mut second) == rows_of(&["s2"]));

    cluster.nodes[asked].kill();
    wait::until("the lost node is named", || {
        all.stdout()
            .contains(&format!("node {owner}, if it has any, are missing"))
    });
    assert!(all.stdout().contains("until another node answers"));
    insert(-1);
    wait::until("records come through another node", || {
        let rows = shown(&mut all);
        ["s1", "s2"].iter().all(|shard| rows.contains(&(shard.to_string(), -1)))
    });
}

#[test]
fn a_listener_that_does_not_read_holds_no_task_up_and_learns_how_much_it_missed() {
    const ROWS: u64 = 20_000;
    let (mut session, pipeline) = small_table(MySql::shared());
    session.run("ALTER TABLE t ADD body MEDIUMTEXT");
    let mut tailrace = Tailrace::run(&pipeline);
    tailrace.wait_for_rows(1);
    let mut tail = tail(&tailrace.address(), &[pipeline.name()]);
    tail.process.signal(Signal::SIGSTOP);
    session.run("UPDATE t SET body = REPEAT('x', 2000000)");
    session.run(&format!(
        "INSERT INTO t SELECT n, n, REPEAT('x', 200) FROM {}",
        numbers(ROWS)
    ));
    tailrace.wait_for_rows(ROWS as u32 + 2);

    tail.process.signal(Signal::SIGCONT);
    let records = wait::eventually("each change is shown or counted", || {
        let lines = tail.printed(0);
        let records = lines.iter().filter(|line| line["operation"] == "insert").count() as u64;
        let left_out: u64 = lines.iter().filter_map(|line| line["left_out"].as_u64()).sum();
        let is_all = records + left_out == ROWS + 1;
        is_all.then_some(records).ok_or(format!("{records} + {left_out}"))
    });
    assert!(records > 0);
}

#[test]
fn a_change_of_key_is_shown_as_the_delete_and_the_insert_that_the_sink_gets() {
    let (mut session, pipeline) = small_table(MySql::shared());
    let pipeline = pipeline.set("format", "skip", json!([]));
    let mut tailrace = Tailrace::run(&pipeline);
    tailrace.wait_for_rows(1);
    let mut tail = tail(&tailrace.address(), &[pipeline.name(), "--limit", "4"]);
    session.run("UPDATE t SET id = 1; DELETE FROM t; TRUNCATE t");
    let lines = tail.finish().succeeded().records();
    let operations = Vec::from_iter(lines.iter().map(|line| &line["operation"]));
    assert_eq!(operations, ["delete", "insert", "delete", "truncate"]);
    let values = Vec::from_iter(lines.into_iter().map(|mut line| line["value"].take()));
    let printed = tailrace.printed(5);
    for (value, printed) in values.iter().zip(&printed[1..]) {
        for field in ["op", "before", "after"] {
            assert_eq!(value[field], printed[field]);
        }
        assert_eq!(value["source"]["gtid"], printed["source"]["gtid"]);
    }
}

#[test]
fn a_tail_shows_the_shard_in_a_key_registers_no_schema_and_warns_of_an_unknown_table() {
    let (mut sessions, pipeline) =
        two_shards("CREATE TABLE t (id INT PRIMARY KEY, v INT); INSERT INTO t VALUES (1, 1)");
    let (registry, kafka) = (Registry::shared(), Kafka::shared());
    let pipeline = registry.take(pipeline.to(kafka)).with("[format.flatten]");
    let mut tailrace = Tailrace::run(&pipeline);
    tailrace.wait_for_rows(2);
    let subject = format!("/subjects/{}-key/versions", pipeline.topic("t"));
    let versions = || registry.call("GET", &subject, &Value::Null);
    assert_eq!(versions(), json!([1]));

    let table = format!("{}.t", pipeline.database());
    let mut mistyped = tail(&tailrace.address(), &[pipeline.name(), &format!("{table}z")]);
    let notice = mistyped.printed(1)[0]["notice"].to_string();
    assert!(
        notice.contains("knows no table") && notice.contains(&format!("it knows {table}")),
        "{notice}"
    );
    let mut tail = tail(&tailrace.address(), &[pipeline.name(), &table, "--limit", "1"]);
    sessions[1].run("DELETE FROM t");
    let lines = tail.finish().succeeded().records();
    let stored = registry.read(kafka, &pipeline.topic("t"));
    let of_second = stored.iter().find(|it| it["key"].to_string().contains("\"s2\""));
    assert_eq!(lines[0]["key"], of_second.unwrap()["key"]);
    assert_eq!(versions(), json!([1]));
}
