//! This module has the sysbench `oltp_write_only` workload, and the check of a pipeline's output for it.

use std::process::Command;
use std::time::Instant;

use rdkafka::Message;
use testbed::process::Process;
use testbed::wait::PATIENCE;
use testbed::{Kafka, MySql, Postgres, Reader, machine};

pub const DATABASE: &str = "sbtest";
/// Two updates, a delete and an insert.
pub const CHANGES_PER_TRANSACTION: u64 = 4;
const TABLES: u64 = 25;

#[derive(Clone, Copy)]
pub enum Server<'a> {
    MySql(&'a MySql),
    /// The tables are in a schema of the database's name, and their changes hold no whole old rows.
    Postgres(&'a Postgres),
}

pub struct Sysbench<'a> {
    server: Server<'a>,
    rows_per_table: u64,
}

/// This type holds each row as the JSON that a record holds for it, by table and id, both counted from 0; `null` if
/// there is none.
#[derive(Clone, PartialEq)]
pub struct Tables(Vec<Vec<String>>);

impl<'a> Sysbench<'a> {
    pub fn prepare(server: Server<'a>, rows: u64) -> Self {
        let sysbench = Self {
            server,
            rows_per_table: (rows / TABLES).max(10),
        };
        eprintln!("Filling {TABLES} tables with {} rows", sysbench.rows());
        match server {
            Server::MySql(mysql) => {
                mysql.create_database(DATABASE);
                sysbench.run(&["prepare"]);
                mysql.purge_binlog();
            }
            Server::Postgres(postgres) => {
                let mut session = postgres.create_database(DATABASE);
                session.run(&format!(
                    "CREATE SCHEMA {DATABASE}; ALTER DATABASE {DATABASE} SET search_path = {DATABASE}"
                ));
                sysbench.run(&["prepare"]);
                session.run("CREATE PUBLICATION tailrace FOR ALL TABLES");
                session.run("VACUUM ANALYZE");
            }
        }
        sysbench
    }

    pub fn rows(&self) -> u64 {
        self.rows_per_table * TABLES
    }

    /// One thread writes, so that every statement changes exactly one row.
    pub fn write(&self, transactions: u64) {
        self.run(&[
            "--threads=1",
            "--time=0",
            &format!("--events={transactions}"),
            "--rand-seed=1",
            "run",
        ]);
    }

    pub fn names() -> impl Iterator<Item = String> {
        (1..=TABLES).map(|table| format!("sbtest{table}"))
    }

    pub fn topics(pipeline: &str) -> Vec<String> {
        Self::names()
            .map(|table| format!("{pipeline}.{DATABASE}.{table}"))
            .collect()
    }

    pub fn tables(&self) -> Tables {
        let row = r#"'{"id":', id, ',"k":', k, ',"c":"', c, '","pad":"', pad, '"}'"#;
        let table = |number| {
            let rows = match self.server {
                Server::MySql(mysql) => {
                    let mut session = mysql.session();
                    session.run("SET group_concat_max_len = 1 << 30");
                    session.rows(&format!(
                        "SELECT GROUP_CONCAT({row} ORDER BY id SEPARATOR '|') FROM {DATABASE}.sbtest{number}"
                    ))
                }
                Server::Postgres(postgres) => postgres.session(DATABASE).rows(&format!(
                    "SELECT string_agg(concat({row}), '|' ORDER BY id) FROM sbtest{number}"
                )),
            };
            rows[0][0].split('|').map(String::from).collect()
        };
        Tables((1..=TABLES).map(table).collect())
    }

    fn run(&self, arguments: &[&str]) {
        let mut command = Command::new("sysbench");
        command.arg("oltp_write_only").current_dir(machine::scratch("sysbench"));
        match self.server {
            Server::MySql(mysql) => command
                .args(["--db-driver=mysql", "--mysql-user=root"])
                .arg(format!("--mysql-socket={}", mysql.socket().display()))
                .arg(format!("--mysql-db={DATABASE}")),
            Server::Postgres(postgres) => command
                .args(["--db-driver=pgsql", "--pgsql-user=postgres"])
                .arg(format!("--pgsql-host={}", postgres.socket().0.display()))
                .arg(format!("--pgsql-port={}", postgres.socket().1))
                .arg(format!("--pgsql-db={DATABASE}")),
        };
        command
            .arg(format!("--tables={TABLES}"))
            .arg(format!("--table-size={}", self.rows_per_table))
            .args(arguments);
        Process::complete("sysbench", command);
    }
}

impl Tables {
    pub fn empty_like(other: &Self) -> Self {
        Self(other.0.iter().map(|rows| vec!["null".into(); rows.len()]).collect())
    }

    /// This method puts in each table's rows, given with `|` between them.
    pub fn overlay(&mut self, tables: impl Iterator<Item = String>) {
        for (rows, given) in self.0.iter_mut().zip(tables) {
            for row in given.split('|') {
                let id: usize = row[r#"{"id":"#.len()..].split(',').next().unwrap().parse().unwrap();
                assert!(rows[id - 1] != row, "row {id} came twice, or did not change");
                row.clone_into(&mut rows[id - 1]);
            }
        }
    }

    /// This does what [`Self::assert_replay_gives`] does, for one value a line.
    pub fn assert_lines_give(&self, expected: &Self, lines: &str, changes: u64) {
        let number = |text: &str| text[..text.find([',', '"']).unwrap()].parse::<usize>().unwrap();
        let (mut tables, mut count) = (self.clone(), 0);
        for line in lines.lines() {
            let (before, after) = images(line);
            let table = number(
                line[before.len() + after.len()..]
                    .split_once(r#""table":"sbtest"#)
                    .unwrap()
                    .1,
            );
            let id = number(&if after == "null" { before } else { after }[r#"{"id":"#.len()..]);
            let row = &mut tables.0[table - 1][id - 1];
            assert!(before == row, "line {count}: before is {before}, not {row}");
            after.clone_into(row);
            count += 1;
        }
        assert!(
            count == changes && tables == *expected,
            "replaying {count} lines does not give the tables"
        );
    }

    /// This method replays a pipeline's records over these tables. Each `before` must be the row as it then stands, so
    /// that a lost, repeated or reordered change shows; there must be exactly `records`; and the result must be
    /// `expected`.
    pub fn assert_replay_gives(&self, expected: &Self, kafka: &Kafka, pipeline: &str, records: u64) {
        self.replay(expected, kafka, pipeline, records, |value, row| images(value).0 == row);
    }

    /// This method does the same for records without old rows, where a row must be new exactly if it is not there.
    pub fn assert_new_rows_give(&self, expected: &Self, kafka: &Kafka, pipeline: &str, records: u64) {
        self.replay(expected, kafka, pipeline, records, |value, row| {
            let operation = value.rsplit_once(r#""op":""#).expect("an operation").1;
            operation.starts_with(['c', 'r']) == (row == "null")
        });
    }

    fn replay(&self, expected: &Self, kafka: &Kafka, pipeline: &str, records: u64, follows: fn(&str, &str) -> bool) {
        let mut tables = self.clone();
        let mut count = 0;
        for (topic, rows) in Sysbench::topics(pipeline).iter().zip(&mut tables.0) {
            let mut reader = Reader::new(kafka, &[topic]);
            let mut last_progress = Instant::now();
            while !reader.is_at_end() {
                let Some(message) = reader.poll_raw() else {
                    assert!(last_progress.elapsed() < PATIENCE, "{topic} is missing or stuck");
                    continue;
                };
                (count, last_progress) = (count + 1, Instant::now());
                let Some(value) = message.payload_view::<str>() else {
                    continue;
                };
                let row = &mut rows[id_of(message.key().expect("a key")) as usize - 1];
                let value = value.expect("UTF-8");
                assert!(
                    follows(value, row),
                    "{topic} at offset {}: {value} does not follow {row}",
                    message.offset()
                );
                images(value).1.clone_into(row);
            }
        }
        assert_eq!(count, records, "the number of records of {pipeline}");
        assert!(tables.0 == expected.0, "replaying {pipeline} does not give the tables");
    }
}

/// This function returns the number in a key of the form `{"id":7}`.
pub fn id_of(key: &[u8]) -> u64 {
    let digits = key
        .strip_prefix(br#"{"id":"#)
        .and_then(|rest| rest.strip_suffix(b"}"))
        .expect("a key of one id");
    str::from_utf8(digits).unwrap().parse().unwrap()
}

/// This function returns the text of `before` and `after`, which must hold no nested object and no brace.
///
/// This driver is built without optimisation, where parsing a million records as JSON would take minutes.
pub fn images(value: &str) -> (&str, &str) {
    fn image<'a>(text: &'a str, prefix: &str) -> (&'a str, &'a str) {
        let text = text.strip_prefix(prefix).expect("Debezium's envelope");
        text.split_at(if text.starts_with("null") {
            4
        } else {
            text.find('}').expect("an object") + 1
        })
    }
    let (before, rest) = image(value, r#"{"before":"#);
    (before, image(rest, r#","after":"#).0)
}
