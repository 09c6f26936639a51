//! This module makes seeded edits, and keeps the table as it must be after them.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use crate::{Edit, Row};

/// The table starts with this many rows.
pub const FIRST_ROWS: usize = 200;
/// Every `body` starts with this, so that a search of a sink finds any of them.
pub const BODY_PREFIX: &str = "confidential";

/// Random edits choose among these keys, so deleted keys come back and the table keeps about its size.
const KEYS: RangeInclusive<i64> = 1..=230;
const HOT_KEYS: RangeInclusive<i64> = 1..=4;

pub struct Workload {
    random: StdRng,
    /// This is the table after all edits so far, by key.
    pub rows: BTreeMap<i64, Row>,
    /// This holds every row that was ever written, by version.
    pub versions: BTreeMap<i64, Row>,
    last_new_key: i64,
    has_note: bool,
}

impl Workload {
    pub fn new(seed: u64) -> Self {
        Self {
            random: StdRng::seed_from_u64(seed),
            rows: BTreeMap::new(),
            versions: BTreeMap::new(),
            last_new_key: *KEYS.end(),
            has_note: false,
        }
    }

    pub fn last_version(&self) -> i64 {
        self.versions.len() as i64
    }

    pub fn pick(&mut self, range: RangeInclusive<u64>) -> u64 {
        self.random.random_range(range)
    }

    pub fn first_rows(&mut self) -> Vec<Edit> {
        (1..=FIRST_ROWS as i64).map(|id| self.insert(id, 0)).collect()
    }

    pub fn random_edits(&mut self, count: usize) -> Vec<Edit> {
        (0..count).map(|_| self.edit_one_of(KEYS)).collect()
    }

    /// This method edits a few keys many times each, so that their changes stand close together.
    pub fn hot_edits(&mut self, count: usize) -> Vec<Edit> {
        (0..count).map(|_| self.edit_one_of(HOT_KEYS)).collect()
    }

    /// Inserts rows of a kilobyte each.
    pub fn large_inserts(&mut self, count: usize) -> Vec<Edit> {
        let mut edits = Vec::new();
        for _ in 0..count {
            self.last_new_key += 1;
            edits.push(self.insert(self.last_new_key, 1000));
        }
        edits
    }

    /// This method updates the first rows, and leaves their `body` as it is.
    pub fn touches(&mut self, count: usize) -> Vec<Edit> {
        let chosen: Vec<Row> = self.rows.values().take(count).cloned().collect();
        chosen
            .into_iter()
            .map(|before| self.update(before.id, before.body.clone(), before))
            .collect()
    }

    /// This method gives the first rows keys that no row has had.
    pub fn key_changes(&mut self, count: usize) -> Vec<Edit> {
        let chosen: Vec<Row> = self.rows.values().take(count).cloned().collect();
        let mut edits = Vec::new();
        for before in chosen {
            self.last_new_key += 1;
            edits.push(self.update(self.last_new_key, before.body.clone(), before));
        }
        edits
    }

    pub fn add_note(&mut self) -> Vec<Edit> {
        self.has_note = true;
        vec![Edit::AddNote]
    }

    pub fn truncate(&mut self) -> Vec<Edit> {
        self.rows.clear();
        vec![Edit::Truncate]
    }

    fn edit_one_of(&mut self, keys: RangeInclusive<i64>) -> Edit {
        let id = self.random.random_range(keys);
        let Some(before) = self.rows.get(&id).cloned() else {
            return self.insert(id, 0);
        };
        if self.random.random_bool(0.15) {
            self.rows.remove(&id);
            return Edit::Delete(before);
        }
        let body = self.next_body(0);
        self.update(id, body, before)
    }

    fn insert(&mut self, id: i64, padding: usize) -> Edit {
        let body = self.next_body(padding);
        Edit::Insert(self.put(id, body))
    }

    fn update(&mut self, id: i64, body: Option<String>, before: Row) -> Edit {
        self.rows.remove(&before.id);
        Edit::Update {
            before,
            after: self.put(id, body),
        }
    }

    fn next_body(&self, padding: usize) -> Option<String> {
        Some(format!(
            "{BODY_PREFIX} {}{}",
            self.last_version() + 1,
            "x".repeat(padding)
        ))
    }

    fn put(&mut self, id: i64, body: Option<String>) -> Row {
        let version = self.last_version() + 1;
        let note = self.has_note.then(|| format!("note {version}"));
        let row = Row {
            id,
            version,
            body,
            note,
        };
        self.rows.insert(id, row.clone());
        self.versions.insert(version, row.clone());
        row
    }
}
