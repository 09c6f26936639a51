//! The sink keeps a record of each shard's table in `_tailrace.tables`, and stores it with the checkpoint.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::ops::Not;

use serde::{Deserialize, Serialize};
use tailrace_change::{Result, TableName};
use tailrace_connector::{Inherited, KeySpace};

use crate::bookkeeping::{from_json, to_json};
use crate::layout::Place;
use crate::session::Session;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Record {
    pub source: TableName,
    /// The sink has made the table, so it also keeps its constraints and defaults like the source's.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub is_managed: bool,
    /// Each column that the source fills maps to the type that the mapping gives it.
    #[serde(default)]
    pub columns: BTreeMap<String, String>,
    #[serde(default)]
    pub key: Vec<String>,
    /// The source has dropped these columns, and other shards still fill them.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub former: BTreeSet<String>,
    /// Each constraint that stands for one of the source's maps to that one's signature.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub constraints: BTreeMap<String, String>,
    /// The source has no such table any more.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub is_dropped: bool,
    #[serde(default, skip_serializing_if = "Not::not")]
    pub has_been_copied: bool,
    /// The table may hold rows that a copy will not replace.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub may_hold_stale: bool,
    /// The table has every row of the source, so one that is missing is a fault.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub is_whole: bool,
    /// The target has refused some of the source's definition, which is tried again later.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub is_unaligned: bool,
    /// MySQL has committed DDL that calls for a repair, and the checkpoint does not say so yet.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub needs_repair: bool,
    /// These columns have been loosened for a row, and each is loosened only once.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub loosened: BTreeSet<String>,
    /// The target has refused DDL for this reason, in an attempt that had to begin again.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub refused: Option<String>,
}

impl Record {
    pub fn new(source: TableName) -> Self {
        Self {
            source,
            is_managed: false,
            columns: BTreeMap::new(),
            key: Vec::new(),
            former: BTreeSet::new(),
            constraints: BTreeMap::new(),
            is_dropped: false,
            has_been_copied: false,
            may_hold_stale: false,
            is_whole: false,
            is_unaligned: false,
            needs_repair: false,
            loosened: BTreeSet::new(),
            refused: None,
        }
    }

    /// The shard has written to the table before.
    pub fn is_known(&self) -> bool {
        !self.columns.is_empty()
    }

    /// Shards with the same columns share a digest, so that one of thousands need not read all of their records.
    fn digest(&self) -> i64 {
        let text = to_json(&(
            &self.source,
            Vec::from_iter(self.columns.keys()),
            self.is_managed,
            self.is_dropped,
        ));
        (xxhash_rust::xxh3::xxh3_64(text.as_bytes()) >> 1) as i64
    }
}

/// These are the records of one writer.
pub struct Records {
    all: HashMap<Place, Record>,
    changed: HashSet<Place>,
    /// These statements remove the records of replaced shards, with the next checkpoint.
    removals: Vec<String>,
}

impl Records {
    pub async fn load(session: &Session) -> Result<Self> {
        let query = format!(
            "SELECT schema_name, table_name, row_shard, record FROM _tailrace.tables WHERE {}",
            session.ledger.own_row()
        );
        let mut all = HashMap::new();
        for row in session.server.rows(&query).await? {
            let place = Place {
                table: TableName::new(&row[0], &row[1]),
                shard: row[2].clone(),
            };
            all.insert(place, from_json(&row[3])?);
        }
        Ok(Self {
            all,
            changed: HashSet::new(),
            removals: Vec::new(),
        })
    }

    /// This method takes on the predecessors' records. Another successor may have taken them already, and then its own
    /// stand in.
    pub async fn inherit(&mut self, session: &Session, key_space: &str, predecessors: &[Inherited]) -> Result<()> {
        let text = |text: &str| session.dialect.text(text);
        let of_key_space = format!(
            "FROM _tailrace.tables WHERE pipeline = {} AND row_shard = {}",
            text(&session.ledger.pipeline),
            text(key_space)
        );
        let query = format!("SELECT schema_name, table_name, shard, record {of_key_space}");
        let mut rows = session.server.rows(&query).await?;
        rows.sort_by_key(|row| predecessors.iter().all(|it| it.shard != row[2]));
        for row in rows {
            let place = Place {
                table: TableName::new(&row[0], &row[1]),
                shard: key_space.to_owned(),
            };
            if self.get(&place).is_none() {
                self.put(&place, from_json(&row[3])?);
            }
        }
        let replaced = predecessors.iter().filter(|it| !it.stays);
        self.removals =
            Vec::from_iter(replaced.map(|it| format!("DELETE {of_key_space} AND shard = {}", text(&it.shard))));
        Ok(())
    }

    pub fn get(&self, place: &Place) -> Option<&Record> {
        self.all.get(place)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Place, &Record)> {
        self.all.iter()
    }

    pub fn put(&mut self, place: &Place, record: Record) {
        if self.all.get(place) != Some(&record) {
            self.changed.insert(place.clone());
            self.all.insert(place.clone(), record);
        }
    }

    pub fn remove(&mut self, place: &Place) -> Option<Record> {
        self.changed.insert(place.clone());
        self.all.remove(place)
    }

    /// This method edits the records that `is_chosen` accepts.
    pub fn edit(&mut self, is_chosen: impl Fn(&Record) -> bool, edit: impl Fn(&mut Record)) {
        for (place, record) in self.all.iter_mut().filter(|(_, record)| is_chosen(record)) {
            edit(record);
            self.changed.insert(place.clone());
        }
    }

    /// MySQL commits DDL by itself, so what must be known after a crash is stored before it. The next checkpoint
    /// replaces this.
    pub async fn store_now(&mut self, session: &Session, place: &Place, record: &Record) -> Result<()> {
        if !session.dialect.is_postgres() {
            session.server.run(&statement(session, place, Some(record))).await?;
            self.changed.insert(place.clone());
        }
        Ok(())
    }

    pub fn take_statements(&mut self, session: &Session) -> Vec<String> {
        self.changed
            .drain()
            .map(|place| statement(session, &place, self.all.get(&place)))
            .chain(self.removals.drain(..))
            .collect()
    }

    /// This method returns what other shards have in the same table, with one shard's name for each distinct digest.
    pub async fn of_other_shards(
        &self,
        session: &Session,
        place: &Place,
        key_space: &KeySpace,
    ) -> Result<Vec<(String, Record)>> {
        let text = |text: &str| session.dialect.text(text);
        let others = match key_space.is_shared() {
            true => format!("shard <> {}", text(&session.ledger.shard)),
            false => format!("row_shard <> {}", text(&place.shard)),
        };
        let query = format!(
            "SELECT MIN(row_shard), MIN(record) FROM _tailrace.tables
             WHERE pipeline = {} AND schema_name = {} AND table_name = {} AND {others} GROUP BY digest",
            text(&session.ledger.pipeline),
            text(&place.table.database),
            text(&place.table.table)
        );
        let is_other = |(other, _): &(&Place, &Record)| other.table == place.table && other.shard != place.shard;
        let mut others = Vec::from_iter(
            self.iter()
                .filter(is_other)
                .map(|(at, record)| (at.shard.clone(), record.clone())),
        );
        for row in session.server.rows(&query).await? {
            others.push((row[0].clone(), from_json(&row[1])?));
        }
        Ok(others)
    }
}

fn statement(session: &Session, place: &Place, record: Option<&Record>) -> String {
    let Session { dialect, ledger, .. } = session;
    let [shard, schema, table] =
        [&place.shard, &place.table.database, &place.table.table].map(|text| dialect.text(text));
    match record {
        Some(record) => format!(
            "INSERT INTO _tailrace.tables VALUES ({}, {shard}, {schema}, {table}, {}, {}){}",
            ledger.own_key(),
            record.digest(),
            dialect.text(&to_json(record)),
            dialect.on_conflict(
                &["pipeline", "schema_name", "table_name", "shard", "row_shard"],
                &["digest", "record"]
            )
        ),
        None => format!(
            "DELETE FROM _tailrace.tables WHERE {} AND row_shard = {shard} AND schema_name = {schema} AND table_name = {table}",
            ledger.own_row()
        ),
    }
}
