//! This module has what the generator knows of a table, and the statements that write its rows.
//!
//! Besides its changing columns a table has an id, a `region` that follows from the id, and `hits`. So every key that
//! holds the id is unique.

use rand::RngExt;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;

use super::column::{Class, Column, Type};

pub const LAST_ID: u32 = 80;

#[derive(Clone)]
pub struct Table {
    /// Its first name.
    pub stem: String,
    pub name: String,
    pub id: &'static str,
    pub id_type: &'static str,
    /// The key's columns, with `{}` for the id.
    pub key: &'static str,
    /// Otherwise a unique index stands in for one.
    pub has_primary_key: bool,
    pub columns: Vec<Column>,
    pub last_dropped: Option<Column>,
    pub is_latin1: bool,
    /// The upper bounds of the partitions before the last, if it is partitioned.
    pub bounds: Option<Vec<u32>>,
}

impl Table {
    pub fn random(name: &str, is_partitioned: bool, random: &mut StdRng) -> Self {
        let columns = vec![
            Column::new("price", Type::random(&[Class::Number], random)),
            Column::new("note", Type::random(&[Class::Text], random)),
            Column::new("due", Type::random(&[Class::Time], random)),
            Column::new("state", Type::random(&[Class::Choice], random)),
        ];
        Self {
            stem: name.into(),
            name: name.into(),
            id: "id",
            id_type: "INT",
            key: "{}",
            has_primary_key: true,
            columns,
            last_dropped: None,
            is_latin1: false,
            bounds: is_partitioned.then(|| vec![10, 20, 40, 60]),
        }
    }

    /// The table must not have been altered.
    pub fn definition(&self) -> String {
        let columns: Vec<_> = self.columns.iter().map(Column::definition).collect();
        format!(
            "CREATE TABLE {} (id INT NOT NULL PRIMARY KEY, region INT NOT NULL, hits INT NOT NULL, {}) {}",
            self.name,
            columns.join(", "),
            self.partitioning()
        )
    }

    pub fn partitioning(&self) -> String {
        let Some(bounds) = &self.bounds else {
            return String::new();
        };
        format!("PARTITION BY RANGE ({}) ({})", self.id, partitions(bounds))
    }

    pub fn has_bounded_partition(&self) -> bool {
        self.bounds.as_ref().is_some_and(|bounds| !bounds.is_empty())
    }

    pub fn plain_columns(&self) -> impl Iterator<Item = &Column> {
        self.columns.iter().filter(|column| column.generated.is_none())
    }

    /// This function returns the columns that an insert can name.
    pub fn writable(&self) -> Vec<&'static str> {
        [self.id, "region", "hits"]
            .into_iter()
            .chain(self.plain_columns().map(|column| column.name))
            .collect()
    }

    /// This method puts new rows with most of the ids into an empty table of this shape.
    pub fn fill(&self, target: &str, random: &mut StdRng) -> String {
        let (step, last) = (random.random_range(3..9), random.random_range(50..LAST_ID));
        format!(
            "INSERT {}",
            self.rows_into(target, &format!("n % {step} > 0 AND n < {last}"), random)
        )
    }

    /// This function returns what follows `INSERT` or `REPLACE`. `condition` chooses the ids, as `n`.
    pub fn rows_into(&self, target: &str, condition: &str, random: &mut StdRng) -> String {
        let values: Vec<_> = self.plain_columns().map(|column| column.value("n", random)).collect();
        let (columns, values) = (self.writable().join(", "), values.join(", "));
        format!("INTO {target} ({columns}) SELECT n, n % 3, 0, {values} FROM numbers WHERE {condition}")
    }

    /// Each write touches few rows, so that it does not hide what the sink has missed.
    pub fn write(&self, random: &mut StdRng) -> String {
        let Self { name, id, .. } = self;
        let [first, other] = [(); 2].map(|()| random.random_range(1..=LAST_ID));
        let range = format!("BETWEEN {first} AND {}", first + 2);
        match random.random_range(0..10) {
            0..3 => format!("REPLACE {}", self.rows_into(name, &format!("n {range}"), random)),
            3..6 => self.update(&range, random),
            6 => format!("DELETE FROM {name} WHERE {id} {range}"),
            7 => format!("BEGIN; DELETE FROM {name} WHERE {id} {range}; ROLLBACK"),
            _ => format!("UPDATE IGNORE {name} SET {id} = {other}, region = {other} % 3 WHERE {id} = {first}"),
        }
    }

    pub fn update(&self, range: &str, random: &mut StdRng) -> String {
        let Self { name, id, .. } = self;
        let columns: Vec<_> = self.plain_columns().collect();
        let column = columns.choose(random).expect("a table keeps a plain column");
        format!(
            "UPDATE {name} SET hits = hits + 1, {} = {} WHERE {id} {range}",
            column.name,
            column.value(id, random)
        )
    }
}

pub fn partitions(bounds: &[u32]) -> String {
    let bounded = bounds
        .iter()
        .map(|bound| format!("PARTITION p{bound} VALUES LESS THAN ({bound}), "));
    bounded.collect::<String>() + "PARTITION rest VALUES LESS THAN MAXVALUE"
}
