//! This module runs the conformance suite against a real server, which plain SQL writes.

use tailrace_conformance::{Edit, Row, SourceFixture, TABLE};
use tailrace_source_mysql::MysqlConfig;
use testbed::MySql;
use testbed::mysql::{PASSWORD, Session, USER};

tailrace_conformance::source_suite!(Fixture);

struct Fixture {
    session: Session,
    database: String,
    /// The other cases share a server.
    own_server: Option<MySql>,
}

impl Fixture {
    fn on(own_server: Option<MySql>, database: &str) -> Self {
        let mut session = own_server
            .as_ref()
            .unwrap_or_else(|| MySql::shared())
            .create_database(database);
        session.run(&format!(
            "CREATE TABLE {TABLE} (id BIGINT PRIMARY KEY, version BIGINT, body VARCHAR(2000))"
        ));
        Self {
            session,
            database: database.to_owned(),
            own_server,
        }
    }

    fn server(&self) -> &MySql {
        self.own_server.as_ref().unwrap_or_else(|| MySql::shared())
    }

    fn section_with(&self, password: &str) -> String {
        format!(
            "[source]
             type = \"mysql\"
             user = \"{USER}\"
             password = \"{password}\"
             tables = [\"{}.*\"]
             copy.chunk_rows = 20
             shards.main = [\"{}\"]",
            self.database,
            self.server().address()
        )
    }
}

impl SourceFixture for Fixture {
    type Config = MysqlConfig;

    fn create(name: &str) -> Self {
        Self::on(None, name)
    }

    fn create_for_purge(name: &str) -> Self {
        Self::on(Some(MySql::start()), name)
    }

    fn section(&self) -> String {
        self.section_with(PASSWORD)
    }

    fn section_with_secret(&self, secret: &str) -> Option<String> {
        Some(self.section_with(secret))
    }

    fn url(&self) -> Option<String> {
        Some(self.server().url(&self.database))
    }

    fn write(&mut self, edits: &[Edit]) {
        let statements: Vec<String> = edits.iter().map(statement).collect();
        self.session.run(&format!("BEGIN; {}; COMMIT", statements.join("; ")));
    }

    fn purge_log(&mut self) {
        self.server().purge_binlog();
    }
}

fn statement(edit: &Edit) -> String {
    match edit {
        Edit::Insert(row) => format!("INSERT INTO {TABLE} SET {}", assignments(row)),
        Edit::Update { before, after } => format!("UPDATE {TABLE} SET {} WHERE id = {}", assignments(after), before.id),
        Edit::Delete(row) => format!("DELETE FROM {TABLE} WHERE id = {}", row.id),
        Edit::AddNote => format!("ALTER TABLE {TABLE} ADD note VARCHAR(2000)"),
        Edit::Truncate => format!("TRUNCATE {TABLE}"),
    }
}

fn assignments(row: &Row) -> String {
    let mut assignments = format!("id = {}, version = {}", row.id, row.version);
    for (column, text) in [("body", &row.body), ("note", &row.note)] {
        if let Some(text) = text {
            assignments += &format!(", {column} = '{text}'");
        }
    }
    assignments
}
