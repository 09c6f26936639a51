//! This module has the set-ups that many tests begin with.

use serde_json::Value;
use testbed::machine::unique;
use testbed::mysql::Session;
use testbed::tailrace::Outcome;
use testbed::{Audit, Kafka, Load, MySql, Pipeline, Reader, Tailrace, wait};

pub const TYPES_TABLES: &str = include_str!("sql/types_tables.sql");
pub const TYPES_CHANGES: &str = include_str!("sql/types_changes.sql");

pub fn types_rows(base: u32) -> String {
    format!("SET @base = {base}; {}", include_str!("sql/types_rows.sql"))
}

/// This function makes a new database with a table `t (id, v)` that holds the row 0, and a pipeline of it to stdout.
pub fn small_table(mysql: &MySql) -> (Session, Pipeline) {
    let database = unique("small");
    let mut session = mysql.create_database(&database);
    session.run("CREATE TABLE t (id INT PRIMARY KEY, v INT); INSERT INTO t VALUES (0, 0)");
    (session, Pipeline::new(&unique("p"), &database).from(&[mysql]))
}

/// A change's operation and id, as in "u7".
pub fn brief(value: &Value) -> String {
    let row = if value["after"].is_null() {
        &value["before"]
    } else {
        &value["after"]
    };
    format!("{}{}", value["op"].as_str().expect("an operation"), row["id"])
}

/// The briefs of a topic's changes, without its tombstones.
#[track_caller]
pub fn briefs(kafka: &Kafka, topic: &str) -> Vec<String> {
    kafka
        .read(topic)
        .iter()
        .filter(|record| !record.value.is_null())
        .map(|record| brief(&record.value))
        .collect()
}

/// This function waits for a task of `run` to have the state `failed`, and gives all that `tasks --json` says of it.
#[track_caller]
pub fn failed_task(tailrace: &mut Tailrace, shard: &str) -> String {
    wait::eventually("the task has failed", || {
        let tasks = tailrace.admin(&["tasks", "--json"]).succeeded().json();
        let task = tasks
            .as_array()
            .unwrap()
            .iter()
            .find(|task| task["shard"] == shard && task["state"] == "failed");
        task.map(Value::to_string).ok_or(tasks.to_string())
    })
}

/// This function runs the pipeline for as long as `verify` takes.
pub fn verify(pipeline: &Pipeline) -> Outcome {
    let mut tailrace = Tailrace::run(pipeline);
    wait::until("the pipeline runs", || {
        tailrace.admin(&["tasks"]).stdout.contains("running")
    });
    tailrace.admin(&["verify", pipeline.name()])
}

/// This is a [`small_table`] that has been copied, and is followed into Kafka.
pub struct Followed {
    pub session: Session,
    pub tailrace: Tailrace,
    reader: Reader,
    sentinel: i64,
}

impl Followed {
    pub fn start(mysql: &MySql) -> Self {
        let (session, pipeline) = small_table(mysql);
        let pipeline = pipeline.to(Kafka::shared());
        let tailrace = Tailrace::run(&pipeline);
        let mut reader = Reader::new(Kafka::shared(), &[pipeline.topic("t")]);
        assert_eq!(brief(&reader.take(1)[0].value), "r0");
        Self {
            session,
            tailrace,
            reader,
            sentinel: 0,
        }
    }

    /// This function returns the changes published since the last call. A row with a negative id is inserted to mark
    /// their end.
    #[track_caller]
    pub fn changes(&mut self) -> Vec<Value> {
        self.sentinel -= 1;
        self.session
            .run(&format!("INSERT INTO t (id) VALUES ({})", self.sentinel));
        let mut changes = Vec::new();
        loop {
            match self.reader.take(1).remove(0).value {
                value if value["after"]["id"] == self.sentinel => return changes,
                Value::Null => {}
                value => changes.push(value),
            }
        }
    }

    #[track_caller]
    pub fn briefs(&mut self) -> Vec<String> {
        self.changes().iter().map(brief).collect()
    }
}

/// This function starts `tailrace run` under load, with each of `shards` delivering.
pub fn streaming(load: &mut Load, pipeline: &Pipeline, kafka: &Kafka, shards: &[&str]) -> (Tailrace, Audit) {
    load.start();
    let (tailrace, audit) = (Tailrace::run(pipeline), Audit::start(kafka, pipeline));
    audit.wait_for_fresh_changes(shards);
    load.mark();
    (tailrace, audit)
}

/// `verify` compares a table only once its copy or repair is over.
#[track_caller]
pub fn wait_until_verified(mut verify: impl FnMut() -> Outcome) {
    wait::eventually("`verify` passes", || {
        let outcome = verify();
        outcome.status.success().then_some(()).ok_or(outcome.to_string())
    });
}
