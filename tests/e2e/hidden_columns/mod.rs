//! A column that a rule hides never leaves the node. Each hidden value here holds the word in [`SECRET`].

mod ddl;
mod lake;
mod records;
mod rules;

use serde_json::Value;
use testbed::machine::unique;
use testbed::mysql::Session;
use testbed::tailrace::Outcome;
use testbed::{Kafka, MySql, Pipeline};

const SECRET: &str = "SECRET";
/// A copy's cursor would spell the secret like this.
const SECRET_IN_HEX: &str = "534543524554";

/// This function makes a new database, and a pipeline of it to stdout. In `format`, `@` stands for the database.
fn scene(sql: &str, format: &str) -> (Session, Pipeline) {
    let database = unique("hidden");
    let mut session = MySql::shared().create_database(&database);
    session.run(sql);
    (
        session,
        with_format(&Pipeline::new(&unique("p"), &database).from(&[MySql::shared()]), format),
    )
}

/// An empty `format` leaves the pipeline as it is.
fn with_format(pipeline: &Pipeline, format: &str) -> Pipeline {
    match format {
        "" => pipeline.clone(),
        _ => pipeline
            .clone()
            .with(&format!("[format]\n{}", format.replace('@', pipeline.database()))),
    }
}

/// This function makes each of these tables with the row `(1, 'SECRET1', 'ann')`.
fn people(tables: &[&str]) -> String {
    let create = |table: &&str| {
        format!(
            "CREATE TABLE {table} (id INT PRIMARY KEY, ssn VARCHAR(20), name VARCHAR(20));
             INSERT INTO {table} VALUES (1, 'SECRET1', 'ann')"
        )
    };
    Vec::from_iter(tables.iter().map(create)).join("; ")
}

#[track_caller]
fn assert_no_secret(text: &str) {
    assert!(
        !text.contains(SECRET) && !text.contains(SECRET_IN_HEX),
        "a hidden value has left the node: {text:.6000}"
    );
}

#[track_caller]
fn discreet(outcome: Outcome) -> Outcome {
    assert_no_secret(&outcome.stdout);
    assert_no_secret(&outcome.stderr);
    outcome
}

/// This function looks at the keys, values and headers of every topic that has the pipeline's name in its own.
#[track_caller]
fn assert_no_secret_in_kafka(pipeline: &Pipeline) {
    let kafka = Kafka::shared();
    let topics = Vec::from_iter(
        kafka
            .topics()
            .into_iter()
            .filter(|topic| topic.contains(pipeline.name())),
    );
    assert!(topics.contains(&pipeline.checkpoint_topic()), "{topics:?}");
    for topic in topics {
        kafka
            .read(&topic)
            .iter()
            .for_each(|record| assert_no_secret(&format!("{topic}: {record:?}")));
    }
}

/// This function returns the last row with this id that was printed for a table.
#[track_caller]
fn printed_row(outcome: &Outcome, table: &str, id: i64) -> Value {
    let is_it = |record: &Value| record["source"]["table"] == table && record["after"]["id"] == id;
    let record = outcome.records().into_iter().rfind(is_it);
    record.unwrap_or_else(|| panic!("row {id} of {table} is missing: {outcome}"))["after"].take()
}
