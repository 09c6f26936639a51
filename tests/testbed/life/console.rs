//! This module runs statements on a shard, and keeps them for the report of a failure.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::mysql::{MySql, Session};
use crate::pipeline::shard_name;

/// The errors with which strict mode refuses to lose part of a value.
const LOSSY: [u16; 6] = [1138, 1264, 1265, 1292, 1366, 1406];

#[derive(Clone, Default)]
pub struct History(Arc<Mutex<Vec<Entry>>>);

struct Entry {
    /// This field holds the table or tables that it concerns. A check concerns all.
    subject: Option<String>,
    text: String,
    is_write: bool,
}

impl History {
    pub fn of(&self, subjects: &[&str]) -> String {
        let entries = self.0.lock();
        let chosen = entries
            .iter()
            .filter(|entry| entry.subject.as_deref().is_none_or(|it| subjects.contains(&it)));
        chosen.map(|entry| format!("  {}\n", entry.text)).collect()
    }

    pub fn note_check(&self) {
        let mut entries = self.0.lock();
        entries.retain(|entry| !entry.is_write && entry.subject.is_some());
        let text = "-- The last check passed here. The writes before it are left out.".into();
        entries.push(Entry {
            subject: None,
            text,
            is_write: false,
        });
    }
}

pub struct Console {
    session: Session,
    shard: usize,
    pub database: String,
    subject: String,
    history: History,
}

impl Console {
    pub fn open(server: &MySql, shard: usize, database: &str, subject: &str, history: &History) -> Self {
        let mut session = server.session();
        session.run(&format!("SET NAMES utf8mb4; USE {database}"));
        Self {
            session,
            shard,
            database: database.into(),
            subject: subject.into(),
            history: history.clone(),
        }
    }

    /// What strict mode refuses is run again without it, as an impatient operator would.
    #[track_caller]
    pub fn run(&mut self, sql: &str) {
        match self.session.try_run(sql) {
            Ok(()) => self.record(sql, ""),
            Err(mysql_async::Error::Server(error)) if LOSSY.contains(&error.code) => {
                self.session
                    .run(&format!("SET sql_mode = ''; {sql}; SET sql_mode = DEFAULT"));
                self.record(sql, " -- with sql_mode = ''");
            }
            Err(error) => panic!("{error}, in: {sql}\nafter:\n{}", self.history.of(&[&self.subject])),
        }
    }

    /// This function returns the statement that makes a table like `table`, as a dump holds it.
    pub fn definition(&mut self, table: &str, new_name: &str) -> String {
        let definition = self
            .session
            .rows(&format!("SHOW CREATE TABLE {table}"))
            .remove(0)
            .remove(1);
        definition.replacen(&format!("`{table}`"), &format!("`{new_name}`"), 1)
    }

    fn record(&self, sql: &str, remark: &str) {
        let words: Vec<_> = sql.split_whitespace().collect();
        let is_write = ["INSERT", "REPLACE", "UPDATE", "DELETE", "BEGIN;"].contains(&&*words[0].to_uppercase());
        let text = format!("{}> {};{remark}", shard_name(self.shard), words.join(" "));
        self.history.0.lock().push(Entry {
            subject: Some(self.subject.clone()),
            text,
            is_write,
        });
    }
}
