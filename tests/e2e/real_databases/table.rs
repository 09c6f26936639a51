//! This module has a random table on a server, and random changes to its rows and its definition.

use rand::RngExt;
use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use serde_json::Value;
use testbed::machine::unique;
use testbed::mysql::Session;

use super::columns::{Type, Types, pick};
use super::stream::replay;

struct Column {
    name: String,
    kind: Type,
    nullable: bool,
    is_in_key: bool,
}

/// Besides its random columns it has `id`, by which rows are told apart whatever the key, and a counter `touched`.
pub struct Table {
    pub name: String,
    columns: Vec<Column>,
    rows_made: u32,
}

impl Column {
    fn new(types: &Types, rng: &mut StdRng, is_in_key: bool) -> Self {
        let kind = std::iter::repeat_with(|| types.any(rng))
            .find(|kind| !is_in_key || kind.in_key.is_some())
            .unwrap();
        let name = format!("{}{}", pick(rng, &["c", "c", "ü ", "a.b"]), unique(""));
        Self {
            name,
            kind,
            nullable: !is_in_key && rng.random_bool(0.7),
            is_in_key,
        }
    }

    fn definition(&self, rng: &mut StdRng) -> String {
        let (null, hidden) = if self.nullable {
            ("NULL", pick(rng, &["", "", "", "INVISIBLE"]))
        } else {
            ("NOT NULL", "")
        };
        format!("`{}` {} {null} {hidden}", self.name, self.kind.definition)
    }

    fn value(&self, rng: &mut StdRng) -> String {
        if self.nullable && rng.random_bool(0.15) {
            "NULL".into()
        } else {
            (self.kind.value)(rng)
        }
    }
}

impl Table {
    pub fn create(session: &mut Session, types: &Types, rng: &mut StdRng) -> Self {
        let (key_length, others) = (pick(rng, &[0, 1, 1, 1, 1, 2, 2, 3]), rng.random_range(1..10));
        let mut columns: Vec<_> = (0..key_length + others)
            .map(|index| Column::new(types, rng, index < key_length))
            .collect();
        if key_length > 1 && rng.random_bool(0.3) {
            columns[0].kind = Types::constant_prefix();
        }
        let mut part = |column: &Column| {
            format!(
                "`{}`{} {}",
                column.name,
                column.kind.in_key.unwrap(),
                pick(rng, &["", "", "DESC"])
            )
        };
        let mut key: Vec<String> = columns[..key_length].iter().map(&mut part).collect();
        if rng.random_bool(0.4) {
            key.push(pick(rng, &["id", "id", "id DESC"]).into());
        }
        columns.shuffle(rng);
        let mut parts = vec![
            "id INT NOT NULL".to_owned(),
            "touched INT NOT NULL DEFAULT 0".to_owned(),
        ];
        parts.extend(columns.iter().map(|column| column.definition(rng)));
        if !key.is_empty() {
            parts.push(format!(
                "{} ({})",
                pick(rng, &["PRIMARY KEY", "PRIMARY KEY", "UNIQUE"]),
                key.join(", ")
            ));
        }
        let mut table = Self {
            name: unique("t"),
            columns,
            rows_made: 0,
        };
        session.run(&format!("CREATE TABLE {} ({})", table.name, parts.join(", ")));
        table.insert(session, rng, 60);
        table
    }

    fn insert(&mut self, session: &mut Session, rng: &mut StdRng, count: u32) {
        let names: String = self
            .columns
            .iter()
            .map(|column| format!(", `{}`", column.name))
            .collect();
        let rows = (self.rows_made..self.rows_made + count).map(|id| {
            format!(
                "({id}{})",
                self.columns
                    .iter()
                    .map(|column| format!(", {}", column.value(rng)))
                    .collect::<String>()
            )
        });
        let rows = rows.collect::<Vec<_>>().join(", ");
        session.run(&format!("INSERT IGNORE INTO {} (id{names}) VALUES {rows}", self.name));
        self.rows_made += count;
    }

    pub fn change_rows(&mut self, session: &mut Session, rng: &mut StdRng) {
        let (name, id) = (&self.name, rng.random_range(0..self.rows_made));
        let column = &self.columns[rng.random_range(0..self.columns.len())];
        match rng.random_range(0..5) {
            0 => self.insert(session, rng, 3),
            1 => session.run(&format!("DELETE FROM {name} WHERE id = {id}")),
            2 => session.run(&format!(
                "UPDATE {name} SET touched = touched + 1 WHERE id % 9 = {id} % 9"
            )),
            _ => session.run(&format!(
                "UPDATE IGNORE {name} SET `{}` = {} WHERE id = {id}",
                column.name,
                column.value(rng)
            )),
        }
    }

    /// The result is false if the server refused. DDL logs no rows, so each is then written, which a reader needs to
    /// see the change.
    pub fn change_definition(&mut self, session: &mut Session, types: &Types, rng: &mut StdRng) -> bool {
        let (index, mut new) = (rng.random_range(0..self.columns.len()), Column::new(types, rng, false));
        let (old, place) = (&self.columns[index], pick(rng, &["", "FIRST", "AFTER touched"]));
        let (old_name, is_free, table) = (old.name.clone(), !old.is_in_key, self.name.clone());
        let mut alter = |change: String| session.try_run(&format!("ALTER TABLE {table} {change}")).is_ok();
        let mut written = String::new();
        match rng.random_range(0..8) {
            0 if is_free && self.columns.len() > 1 && alter(format!("DROP `{old_name}`")) => {
                drop(self.columns.remove(index))
            }
            1 if alter(format!("RENAME COLUMN `{old_name}` TO `{}`", new.name)) => self.columns[index].name = new.name,
            2 if alter(format!("MODIFY {} {place}", old.definition(rng))) => {}
            3 | 4 if is_free && alter(format!("CHANGE `{old_name}` {} {place}", new.definition(rng))) => {
                written = format!(", `{}` = {}", new.name, new.value(rng));
                std::mem::swap(&mut self.columns[index], &mut new);
            }
            5 if alter("DROP PRIMARY KEY, ADD PRIMARY KEY (id)".into())
                || alter("ADD PRIMARY KEY (id DESC)".into()) => {}
            6 if rng.random_bool(0.3) => {
                session.run(&format!("TRUNCATE {table}"));
                self.insert(session, rng, 20);
            }
            6 | 7 if alter(format!("ADD {} {place}", new.definition(rng))) => {
                written = format!(", `{}` = {}", new.name, new.value(rng));
                self.columns.push(new);
            }
            _ => return false,
        }
        session.run(&format!("UPDATE {table} SET touched = touched + 1{written}"));
        true
    }

    /// This method requires each path's records to replay to what the server holds, and gives the count of rows.
    #[track_caller]
    pub fn assert_equals(&self, session: &mut Session, paths: &[(&str, &[Value])]) -> usize {
        let expressions = self.columns.iter().map(|column| {
            let name = format!("`{}`", column.name);
            format!(
                ", IF({name} IS NULL, NULL, CONCAT('=', {}))",
                column.kind.expected.replace('@', &name)
            )
        });
        let rows = session.rows(&format!(
            "SELECT id, touched{} FROM {} ORDER BY id",
            expressions.collect::<String>(),
            self.name
        ));
        let definition = session
            .rows(&format!("SHOW CREATE TABLE {}", self.name))
            .remove(0)
            .remove(1);
        let definition: String = definition.lines().map(|line| format!("{line:.150}\n")).collect();
        let replays: Vec<_> = paths
            .iter()
            .map(|(path, records)| (path, replay(records, &self.name)))
            .collect();
        for (path, replayed) in &replays {
            let ids: Vec<i64> = rows.iter().map(|row| row[0].parse().unwrap()).collect();
            assert_eq!(
                replayed.keys().copied().collect::<Vec<_>>(),
                ids,
                "the rows by {path} of {definition}"
            );
            for (actual, expected) in replayed.values().zip(&rows) {
                assert_eq!(
                    actual["touched"].to_string(),
                    expected[1],
                    "by {path}: {actual} is stale in {definition}"
                );
                assert_eq!(
                    actual.as_object().unwrap().len(),
                    expected.len(),
                    "by {path}: {actual} in {definition}"
                );
                for (column, expected) in self.columns.iter().zip(&expected[2..]) {
                    let actual = &actual[&column.name];
                    let agrees = expected
                        .strip_prefix('=')
                        .map_or(actual.is_null(), |text| column.kind.shape.agrees(actual, text));
                    assert!(
                        agrees,
                        "by {path}, {} is {actual}, not {expected:?}, in {definition}",
                        column.name
                    );
                }
            }
            for (actual, first) in replayed.values().zip(replays[0].1.values()) {
                assert_eq!(actual, first, "by {path} and by {} in {definition}", replays[0].0);
            }
        }
        rows.len()
    }
}
