//! Topics as a compacting reader folds them, and table states as an operator sees them.

use std::collections::BTreeMap;

use serde_json::Value;
use testbed::mysql::Session;
use testbed::{Kafka, Pipeline, Tailrace, wait};

/// This function returns the last row of each key, as the text of these columns.
pub fn folded(pipeline: &Pipeline, table: &str, columns: &str) -> Vec<Vec<String>> {
    let mut rows = BTreeMap::new();
    for record in Kafka::shared().read(&pipeline.topic(table)) {
        match &record.value["after"] {
            Value::Null => rows.remove(&record.key),
            row => rows.insert(record.key, row.clone()),
        };
    }
    let text = |value: &Value| match value {
        Value::Null => "NULL".to_owned(),
        Value::String(text) => text.clone(),
        other => other.to_string(),
    };
    let mut rows: Vec<Vec<_>> = rows
        .values()
        .map(|row| columns.split(", ").map(|it| text(&row[it])).collect())
        .collect();
    rows.sort();
    rows
}

fn difference(pipeline: &Pipeline, session: &mut Session, table: &str, columns: &str) -> Result<(), String> {
    let selected: Vec<_> = columns
        .split(", ")
        .map(|column| format!("IFNULL({column}, 'NULL')"))
        .collect();
    let mut source = session.rows(&format!("SELECT {} FROM {table}", selected.join(", ")));
    source.sort();
    let sink = folded(pipeline, table, columns);
    let some = |rows: &[Vec<String>]| format!("{} rows, {:?}", rows.len(), &rows[..rows.len().min(20)]);
    if sink == source {
        Ok(())
    } else {
        Err(format!("{table}: {} are not {}", some(&sink), some(&source)))
    }
}

#[track_caller]
pub fn assert_equal(pipeline: &Pipeline, session: &mut Session, table: &str, columns: &str) {
    difference(pipeline, session, table, columns).unwrap();
}

#[track_caller]
pub fn wait_until_equal(pipeline: &Pipeline, session: &mut Session, table: &str, columns: &str) {
    wait::eventually("the topic equals the table", || {
        difference(pipeline, session, table, columns)
    });
}

/// This function returns the tables of the first task that are not streaming, by their name without the database.
pub fn states(tailrace: &mut Tailrace) -> BTreeMap<String, Value> {
    let tasks = tailrace.admin(&["tasks", "--json"]).succeeded().json();
    let tables = tasks[0]["tables"].as_array().cloned().unwrap_or_default();
    let name = |table: &Value| table["table"].as_str().unwrap().split_once('.').unwrap().1.to_owned();
    tables.into_iter().map(|table| (name(&table), table)).collect()
}

/// This function waits until the table has this state, and gives its cause.
#[track_caller]
pub fn wait_for_state(tailrace: &mut Tailrace, table: &str, state: &str) -> String {
    wait::eventually(&format!("table {table} is {state}"), || {
        let states = states(tailrace);
        match states.get(table) {
            None if state == "streaming" => Ok(String::new()),
            Some(found) if found["state"] == state => Ok(found["cause"].as_str().unwrap_or_default().to_owned()),
            _ => Err(format!("{states:?}")),
        }
    })
}
