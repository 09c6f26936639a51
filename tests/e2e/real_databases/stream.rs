//! This module has a pipeline to stdout that goes on from its checkpoint each time it is run.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde_json::Value;
use testbed::machine::{self, unique};
use testbed::mysql::Session;
use testbed::tailrace::Outcome;
use testbed::{MySql, Pipeline, Tailrace, wait};

use crate::scene::brief;

pub struct Stream {
    pub pipeline: Pipeline,
    folder: PathBuf,
}

/// This function makes a new database that `sql` fills, and a pipeline of it.
#[track_caller]
pub fn database(server: &MySql, sql: &str) -> (Session, Pipeline) {
    let name = unique("real");
    let mut session = server.create_database(&name);
    session.run(sql);
    let pipeline = Pipeline::new(&unique("p"), &name).from(&[server]);
    (
        session,
        pipeline
            .set("source", "heartbeat_interval", "50ms")
            .set("format", "skip", [""; 0]),
    )
}

/// This function makes a table `t (id, v)` with the row 0, which has been copied.
#[track_caller]
pub fn copied(server: &MySql) -> (Session, Stream) {
    let (session, pipeline) = database(
        server,
        "CREATE TABLE t (id INT PRIMARY KEY, v INT); INSERT INTO t VALUES (0, 0)",
    );
    let stream = Stream::new(pipeline);
    assert_eq!(stream.briefs(), ["r0"]);
    (session, stream)
}

/// This function returns a derived table whose column `n` counts from 0, in SQL that both kinds of server take.
pub fn counting(count: u32) -> String {
    if count <= 256 {
        return format!(
            "({})",
            (0..count)
                .map(|n| format!("SELECT {n} n"))
                .collect::<Vec<_>>()
                .join(" UNION ALL ")
        );
    }
    let (high, low) = (counting(count.div_ceil(256)), counting(256));
    format!("(SELECT h.n * 256 + l.n n FROM {high} h, {low} l WHERE h.n * 256 + l.n < {count})")
}

impl Stream {
    pub fn new(pipeline: Pipeline) -> Self {
        Self {
            pipeline,
            folder: machine::scratch("data"),
        }
    }

    /// This function goes on from the same checkpoint under other settings.
    pub fn with(&self, edit: impl FnOnce(Pipeline) -> Pipeline) -> Self {
        Self {
            pipeline: edit(self.pipeline.clone()),
            folder: self.folder.clone(),
        }
    }

    pub fn follow(&self) -> Tailrace {
        Tailrace::spawn(&[
            "run",
            &self.pipeline.file(),
            "--data-dir",
            self.folder.to_str().unwrap(),
        ])
    }

    #[track_caller]
    pub fn run(&self) -> Outcome {
        let folder = self.folder.to_str().unwrap();
        Tailrace::command(&["run", &self.pipeline.file(), "--data-dir", folder, "--until-caught-up"])
    }

    #[track_caller]
    pub fn catch_up(&self) -> Vec<Value> {
        self.run().succeeded().records()
    }

    #[track_caller]
    pub fn briefs(&self) -> Vec<String> {
        self.catch_up().iter().map(brief).collect()
    }

    /// This method stops a process that follows, and gives its records with those that were still to come.
    #[track_caller]
    pub fn finish(&self, mut following: Tailrace) -> Vec<Value> {
        following.process.signal(testbed::process::Signal::SIGTERM);
        [following.finish().succeeded().records(), self.catch_up()].concat()
    }
}

/// This function waits for a record for which `wanted` holds, and gives all that have been printed.
#[track_caller]
pub fn printed_until(tailrace: &mut Tailrace, wanted: impl Fn(&Value) -> bool) -> Vec<Value> {
    wait::eventually("a certain record is printed", || {
        let records = tailrace.printed(0);
        if records.iter().any(&wanted) {
            Ok(records)
        } else {
            Err(format!("{} others are", records.len()))
        }
    })
}

pub fn is_of(record: &Value, table: &str) -> bool {
    record["source"]["table"] == table
}

/// This function returns what a reader holds of a table once it has applied the records in order, by the column `id`.
pub fn replay(records: &[Value], table: &str) -> BTreeMap<i64, Value> {
    let mut rows = BTreeMap::new();
    for record in records.iter().filter(|record| is_of(record, table)) {
        if record["op"] == "t" {
            rows.clear();
        }
        if let Some(id) = record["before"]["id"].as_i64() {
            rows.remove(&id);
        }
        if let Some(id) = record["after"]["id"].as_i64() {
            rows.insert(id, record["after"].clone());
        }
    }
    rows
}

/// This function returns one column of [`replay`], as text, in the form of [`Session::rows`] for `SELECT id, column ...
/// ORDER BY id`.
pub fn replayed_column(records: &[Value], table: &str, column: &str) -> Vec<Vec<String>> {
    let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), String::from);
    replay(records, table)
        .iter()
        .map(|(id, row)| vec![id.to_string(), text(&row[column])])
        .collect()
}

/// Unlike `assert_eq`, this shows only the first difference.
#[track_caller]
pub fn assert_same_rows(actual: &[Vec<String>], expected: &[Vec<String>], what: &str) {
    for (actual, expected) in actual.iter().zip(expected) {
        let (ours, theirs) = (actual.join(" "), expected.join(" "));
        let same = ours.chars().zip(theirs.chars()).take_while(|(a, b)| a == b).count();
        let near = |text: &str| text.chars().skip(same.saturating_sub(40)).take(120).collect::<String>();
        assert!(
            ours == theirs,
            "{what}, row {}: {:?}, not {:?}",
            expected[0],
            near(&ours),
            near(&theirs)
        );
    }
    assert_eq!(actual.len(), expected.len(), "{what}: the count of rows");
}
