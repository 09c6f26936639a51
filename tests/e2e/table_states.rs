//! Table states and warnings as an operator meets them: they are shown everywhere, outlast failures, and can be ended.

use serde_json::{Value, json};
use testbed::lake::Lake;
use testbed::machine::{self, unique};
use testbed::mysql::Session;
use testbed::{Cluster, Kafka, MySql, Pipeline, Tailrace, wait};

use crate::scene::{briefs, small_table};

/// This function makes a pipeline to Kafka in which a truncate makes a table diverge.
fn manual() -> (Session, Pipeline) {
    let (session, pipeline) = small_table(MySql::shared());
    (session, pipeline.to(Kafka::shared()).set("", "repair", "manual"))
}

/// This function waits until the cluster's only task is as wanted, and gives it.
#[track_caller]
fn task(cluster: &mut Cluster, what: &str, is_wanted: impl Fn(&Value) -> bool) -> Value {
    wait::eventually(what, || {
        let task = cluster.list("tasks")?.pop().unwrap_or_default();
        if is_wanted(&task) {
            Ok(task)
        } else {
            Err(task.to_string())
        }
    })
}

fn is_streaming(task: &Value) -> bool {
    task["state"] == "running" && task["tables"] == json!([]) && task["rows"] != 0
}

fn owner(cluster: &Cluster, task: &Value) -> usize {
    cluster
        .nodes
        .iter()
        .position(|node| task["node"] == node.id)
        .expect("the task has an owner")
}

/// This function waits until the cluster's state holds the text. The leader records a report just after it gets it.
fn wait_until_recorded(cluster: &mut Cluster, text: &str) {
    wait::until("the cluster has recorded it", || {
        let path = machine::scratch("backup").join("backup.json");
        cluster.admin(&["backup", path.to_str().unwrap()]).succeeded();
        std::fs::read_to_string(path).unwrap().contains(text)
    });
}

/// This function asks for the status until the task runs on a node that is awake. Every answer meanwhile must show the
/// table.
#[track_caller]
fn assert_diverged_until_running(cluster: &mut Cluster, table: &Value) {
    wait::until("the task runs again", || {
        let outcome = cluster.admin(&["status", "--json"]);
        if outcome.status.code() == Some(3) {
            return false;
        }
        let status = outcome.json();
        assert_eq!(outcome.status.code(), Some(4), "{outcome}");
        assert_eq!(status["table_counts"], json!({"diverged": 1}), "{outcome}");
        assert_eq!(status["tables"][0]["since"], table["since"], "{outcome}");
        status["tasks"]["running"] == 1
    });
}

#[test]
fn a_diverged_table_is_shown_everywhere_and_through_every_failure_until_it_is_accepted() {
    let (mut session, pipeline) = manual();
    let (name, table) = (pipeline.name(), format!("{}.t", pipeline.database()));
    let mut cluster = Cluster::start(3);
    cluster.apply(&pipeline);
    task(&mut cluster, "the copy is done", is_streaming);
    cluster.admin(&["status"]).succeeded();
    cluster
        .admin(&["accept", name, &table])
        .failed()
        .said(&[&table, "not diverged or dropped"]);
    cluster.admin(&["accept", name, "t"]).failed().said(&["database.table"]);

    session.run("TRUNCATE t");
    let found = task(&mut cluster, "the table diverges", |task| {
        task["tables"][0]["state"] == "diverged"
    });
    let (state, copy) = (&found["tables"][0], format!("tailrace copy {name} {table} --shard s1"));
    assert_eq!((&found["state"], &state["table"]), (&json!("running"), &json!(table)));
    for (field, phrase) in [
        (&state["cause"], "truncated"),
        (&state["fix"], &copy),
        (&found["problem"], &table),
    ] {
        assert!(field.as_str().unwrap().contains(phrase), "{found}");
    }
    cluster
        .admin(&["status"])
        .failed()
        .said(&["NOT HEALTHY", "1 diverged", "truncated", &copy]);
    cluster
        .admin(&["tasks"])
        .succeeded()
        .said(&[&format!("table {table} is diverged since 20"), &copy]);
    let leader = cluster.leader();
    let labels = [("pipeline", name), ("state", "diverged")];
    cluster.nodes[leader]
        .tailrace
        .wait_for_metric("tailrace_tables", &labels, |tables| tables == 1.0);
    wait::until("the dashboard shows it", || {
        cluster.nodes[0].tailrace.get("/").1.contains(&copy)
    });

    wait_until_recorded(&mut cluster, "truncated");
    let first_owner = owner(&cluster, &found);
    cluster.nodes[first_owner].kill();
    cluster.nodes[first_owner].start_again();
    assert_diverged_until_running(&mut cluster, state);
    cluster.admin(&["restart", name, "--all"]).succeeded();
    assert_diverged_until_running(&mut cluster, state);

    cluster.admin(&["pause", name]).succeeded();
    let leader = cluster.leader();
    cluster.nodes[leader].tailrace.stop();
    let paused = task(&mut cluster, "another leader answers", |task| task["state"] == "paused");
    assert_eq!(paused["tables"], found["tables"]);
    assert_eq!(cluster.admin(&["status"]).status.code(), Some(4));
    let leader = cluster.leader();
    cluster.nodes[leader]
        .tailrace
        .wait_for_metric("tailrace_tables", &labels, |tables| tables == 1.0);

    let accepted = cluster.admin(&["accept", name, &table, "--json"]).succeeded().json();
    assert_eq!(accepted, json!({"pipeline": name, "table": table, "shards": ["s1"]}));
    cluster.admin(&["resume", name]).succeeded();
    task(&mut cluster, "the state is cleared", |task| {
        task["state"] == "running" && task["tables"] == json!([])
    });
    cluster.admin(&["status"]).succeeded();
    assert_eq!(
        briefs(Kafka::shared(), &pipeline.topic("t")),
        ["r0"],
        "accepting sends nothing"
    );
}

#[test]
fn an_accept_never_clears_a_later_divergence() {
    let (mut session, pipeline) = manual();
    let (name, table) = (pipeline.name(), format!("{}.t", pipeline.database()));
    let mut cluster = Cluster::start(1);
    cluster.apply(&pipeline);
    task(&mut cluster, "the copy is done", is_streaming);
    session.run("TRUNCATE t");
    let first = task(&mut cluster, "the table diverges", |task| {
        task["tables"][0]["state"] == "diverged"
    });

    // The request still waits when the second truncate is logged.
    cluster.admin(&["pause", name]).succeeded();
    cluster
        .admin(&["accept", name, &table])
        .succeeded()
        .said(&["as soon as it runs"]);
    session.run("INSERT INTO t VALUES (1, 1); TRUNCATE t");
    cluster.admin(&["resume", name]).succeeded();
    let is_later = |it: &Value| it["state"] == "diverged" && it["since"] != first["tables"][0]["since"];
    let second = task(&mut cluster, "the table diverges again", |task| {
        is_later(&task["tables"][0])
    });

    cluster.nodes[0].kill();
    cluster.nodes[0].start_again();
    session.run("INSERT INTO t VALUES (2, 1)");
    let restarted = task(&mut cluster, "a later row is sent", |task| {
        task["state"] == "running" && task["rows"] == 1
    });
    assert_eq!(restarted["tables"], second["tables"]);
}

#[test]
fn run_exits_with_4_until_each_diverged_table_is_copied_or_accepted() {
    const DROPPED: usize = 40;
    let (mut session, pipeline) = manual();
    let (name, database) = (pipeline.name(), pipeline.database());
    session.run("CREATE TABLE `<b>` (id INT PRIMARY KEY); INSERT INTO `<b>` VALUES (1)");
    for n in 0..DROPPED {
        session.run(&format!("CREATE TABLE gone{n} (id INT PRIMARY KEY)"));
    }
    Tailrace::catch_up(&pipeline);
    for n in 0..DROPPED {
        session.run(&format!("DROP TABLE gone{n}"));
    }
    session.run("TRUNCATE t; TRUNCATE `<b>`");
    let (plain, odd) = (format!("{database}.t"), format!("{database}.<b>"));
    let outcome = Tailrace::try_catch_up(&pipeline).said(&[&plain, &odd, "truncated", "tailrace copy"]);
    assert_eq!(outcome.status.code(), Some(4), "{outcome}");

    // This run has a new data folder, so all that it knows is from its checkpoint in Kafka.
    let mut tailrace = Tailrace::run(&pipeline);
    tailrace.logged(&format!("table {plain} is diverged"));
    let listed = wait::eventually("every table is listed", || {
        let tasks = tailrace.admin(&["tasks", "--json"]).succeeded().json();
        tasks[0]["tables"]
            .as_array()
            .filter(|tables| tables.len() == DROPPED + 2)
            .cloned()
            .ok_or(tasks.to_string())
    });
    assert!(
        listed[..2].iter().all(|it| it["state"] == "diverged") && listed[2]["state"] == "dropped",
        "{listed:?}"
    );
    let page = tailrace.get("/").1;
    assert!(
        page.contains(&format!("{database}.&lt;b&gt;")) && !page.contains(&odd),
        "{page}"
    );

    tailrace.admin(&["copy", name, &plain]).succeeded();
    for table in [odd, format!("{database}.gone7")] {
        tailrace.admin(&["accept", name, &table, "--shard", "s1"]).succeeded();
    }
    wait::eventually("only dropped tables are left, which are no fault", || {
        let outcome = tailrace.admin(&["status", "--json"]);
        let is_well = outcome.status.success() && outcome.json()["table_counts"] == json!({"dropped": DROPPED - 1});
        if is_well { Ok(()) } else { Err(outcome.to_string()) }
    });
    tailrace.stop();
    Tailrace::catch_up(&pipeline);
    assert_eq!(briefs(Kafka::shared(), &pipeline.topic("t")), ["r0", "d0"]);
}

#[test]
fn two_warnings_of_events_both_stay_through_a_pause_a_move_and_an_edit() {
    let (kafka, lake, stem, dead) = (Kafka::shared(), Lake::folder(), unique("junk"), unique("dead"));
    let topics = ["a", "b"].map(|end| format!("{stem}.{end}"));
    kafka.create_topic(&dead, 1, &[]);
    for topic in &topics {
        kafka.create_topic(topic, 1, &[]);
        kafka.write(topic, &["not a record".into()]);
    }
    let pipeline = Pipeline::of_topics(&unique("p"), kafka, &format!("{stem}.*"));
    let pipeline = lake.take(pipeline, "append").set("source", "dead_letter_topic", &*dead);
    let mut cluster = Cluster::start(2);
    cluster.apply(&pipeline);
    let has_both = |task: &Value| topics.iter().all(|topic| task["warnings"].to_string().contains(topic));
    let warned = task(&mut cluster, "both are warned of", |task| {
        has_both(task) && task["state"] == "running"
    });
    assert_eq!(warned["problem"], warned["warnings"][1]["cause"]);
    let phrases = [&*topics[0], &*topics[1], "Their headers say why"];
    cluster.admin(&["status"]).succeeded().said(&phrases);
    cluster.admin(&["tasks"]).succeeded().said(&phrases);
    wait::until("the dashboard shows both", || {
        let page = cluster.nodes[0].tailrace.get("/").1;
        phrases.iter().all(|phrase| page.contains(phrase))
    });

    cluster.admin(&["pause", pipeline.name()]).succeeded();
    assert_eq!(cluster.list("tasks").unwrap()[0]["warnings"], warned["warnings"]);
    cluster.admin(&["drain", warned["node"].as_str().unwrap()]).succeeded();
    cluster.admin(&["resume", pipeline.name()]).succeeded();
    let moved = task(&mut cluster, "it runs elsewhere", |task| task["state"] == "running");
    assert_ne!(moved["node"], warned["node"]);
    assert_eq!(moved["warnings"], warned["warnings"]);

    let other = unique("other");
    kafka.create_topic(&other, 1, &[]);
    cluster.admin(&["pause", pipeline.name()]).succeeded();
    cluster.apply(&pipeline.clone().set("source", "dead_letter_topic", &*other));
    kafka.write(&topics[0], &["nor is this".into()]);
    cluster.admin(&["resume", pipeline.name()]).succeeded();
    let edited = task(&mut cluster, "the edit is in use", |task| {
        task["warnings"].to_string().contains(&other)
    });
    assert_eq!(
        edited["warnings"].as_array().unwrap()[..2],
        warned["warnings"].as_array().unwrap()[..]
    );
}
