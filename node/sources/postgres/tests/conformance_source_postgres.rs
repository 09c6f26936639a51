//! This module runs the conformance suite against a real server, which plain SQL writes.

use tailrace_conformance::{Edit, Row, SourceFixture, TABLE};
use tailrace_source_postgres::PostgresConfig;
use testbed::Postgres;
use testbed::postgres::{PASSWORD, Session, USER};

tailrace_conformance::source_suite!(Fixture);

/// The database and its schema have one name.
struct Fixture(Session);

impl Fixture {
    fn section_with(&self, password: &str) -> String {
        let (name, address) = (&self.0.database, Postgres::shared().address());
        format!(
            "[source]
             type = \"postgres\"
             user = \"{USER}\"
             password = \"{password}\"
             database = \"{name}\"
             tables = [\"{name}.*\"]
             copy.chunk_rows = 20
             shards.main = [\"{address}\"]"
        )
    }
}

impl SourceFixture for Fixture {
    type Config = PostgresConfig;

    fn create(name: &str) -> Self {
        let mut session = Postgres::shared().create_database(name);
        session.run(&format!(
            "CREATE SCHEMA {name}; SET search_path = {name};
             CREATE TABLE {TABLE} (id bigint PRIMARY KEY, version bigint, body text);
             CREATE PUBLICATION tailrace FOR TABLE {TABLE}"
        ));
        Self(session)
    }

    fn section(&self) -> String {
        self.section_with(PASSWORD)
    }

    fn section_with_secret(&self, secret: &str) -> Option<String> {
        Some(self.section_with(secret))
    }

    fn url(&self) -> Option<String> {
        Some(Postgres::shared().url(&self.0.database))
    }

    fn write(&mut self, edits: &[Edit]) {
        self.0.run(&Vec::from_iter(edits.iter().map(statement)).join("; "));
    }

    fn purge_log(&mut self) {
        let sql = "SELECT pg_replication_slot_advance(slot_name, pg_current_wal_lsn()) FROM pg_replication_slots
                   WHERE database = current_database()";
        testbed::wait::eventually("the slot is free", || self.0.try_rows(sql));
    }
}

fn statement(edit: &Edit) -> String {
    match edit {
        Edit::Insert(row) => format!("INSERT INTO {TABLE} {}", columns(row).join(" VALUES ")),
        Edit::Update { before, after } => format!(
            "UPDATE {TABLE} SET {} WHERE id = {}",
            columns(after).join(" = "),
            before.id
        ),
        Edit::Delete(row) => format!("DELETE FROM {TABLE} WHERE id = {}", row.id),
        Edit::AddNote => format!("ALTER TABLE {TABLE} ADD note text"),
        Edit::Truncate => format!("TRUNCATE {TABLE}"),
    }
}

/// This function returns the lists of a row's names and of its values.
fn columns(row: &Row) -> [String; 2] {
    let (mut names, mut values) = ("id, version".to_owned(), format!("{}, {}", row.id, row.version));
    for (column, text) in [("body", &row.body), ("note", &row.note)] {
        if let Some(text) = text {
            names += &format!(", {column}");
            values += &format!(", '{text}'");
        }
    }
    [names, values].map(|list| format!("({list})"))
}
