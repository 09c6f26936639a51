//! The sink keeps this state for each shard, inside the task's checkpoint.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use tailrace_change::{Error, ErrorKind, Result, TableName, now_micros};
use tailrace_connector::{KeySpace, ParkedTable};

use super::Split;
use super::target_ids::TargetIds;
use crate::IcebergConfig;
use crate::config::{CatalogType, Mode};
use crate::schema::ColumnLineage;

const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
pub struct ShardState {
    version: u32,
    /// This digest names the mode, the catalog and the warehouse. A position says nothing about what another one holds.
    place: String,
    /// A local warehouse has this id.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub folder: Option<String>,
    /// This number was the last to be given to a change.
    pub sequence: i64,
    /// Only the few source tables that need a state have one.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub tables: BTreeMap<String, TableState>,
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub splits: BTreeSet<Split>,
    #[serde(default, skip_serializing_if = "TargetIds::is_unset")]
    pub target_ids: TargetIds,
}

#[derive(Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct TableState {
    #[serde(skip_serializing_if = "ColumnLineage::is_empty")]
    pub lineage: ColumnLineage,
    /// A copy that replaces the table's rows began at this sequence.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub copying_since: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub parked: Option<ParkedTable>,
    /// The values of the table's rows have named these tables.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub targets: BTreeSet<TableName>,
}

#[derive(Deserialize)]
struct Checkpoint {
    iceberg: Option<serde_json::Value>,
}

impl ShardState {
    /// This function names the mode, the catalog and the warehouse.
    pub fn place(config: &IcebergConfig) -> Result<String> {
        let is_name = config.catalog_type() == CatalogType::Rest;
        let warehouse = if is_name {
            config.warehouse.clone()
        } else {
            crate::catalog::root(config)?
        };
        let (bucket, path) = crate::store::split(warehouse.trim_end_matches('/'));
        let catalog = config
            .catalog
            .iter()
            .flat_map(|it| it.uri.iter().chain(&it.prefix).chain(&it.catalog_id));
        let catalog: String = catalog.map(|part| part.trim_end_matches('/')).collect();
        let kinds = [
            config.mode == Mode::Upsert,
            is_name,
            config.catalog_type() == CatalogType::Glue,
        ]
        .map(u8::from);
        let place = serde_json::json!([kinds, catalog, bucket, path]).to_string();
        Ok(format!("{:08x}", xxhash_rust::xxh3::xxh3_64(place.as_bytes()) as u32))
    }

    /// This function returns the state, and the checkpoint if it counts.
    pub fn resume(config: &IcebergConfig, stored: Option<String>) -> Result<(Self, Option<String>)> {
        let place = Self::place(config)?;
        let own = stored
            .as_deref()
            .and_then(|text| serde_json::from_str::<Checkpoint>(text).ok()?.iceberg);
        let own = own.map(Self::parse).transpose()?;
        let last_sequence = match own {
            Some(own) if own.place == place => return Ok((own, stored)),
            Some(own) => own.sequence,
            None => 0,
        };
        if stored.is_some() {
            tracing::warn!("its checkpoint is for another sink, mode, catalog or warehouse, so the task starts afresh");
        }
        // The time in nanoseconds is above every number that an earlier pipeline gave to the same shard.
        let sequence = (now_micros() * 1000).max(last_sequence);
        let fresh = Self {
            version: VERSION,
            place,
            folder: None,
            sequence,
            tables: BTreeMap::new(),
            splits: BTreeSet::new(),
            target_ids: TargetIds::default(),
        };
        Ok((fresh, None))
    }

    fn parse(json: serde_json::Value) -> Result<Self> {
        match serde_json::from_value::<Self>(json) {
            Ok(state) if state.version <= VERSION => Ok(state),
            _ => Err(Error::of(
                ErrorKind::NewerFormat,
                format!("the checkpoint has a newer format than {VERSION}"),
            )),
        }
    }

    pub fn next_sequence(&mut self) -> i64 {
        self.sequence += 1;
        self.sequence
    }

    /// This method returns the first of two numbers for a change. A repair deletes a row by its key space and number,
    /// so the shards of one key space take pairs in turn.
    pub fn next_pair(&mut self, key_space: &KeySpace) -> i64 {
        let mut first = self.sequence + 1;
        if let Some(index) = key_space.index {
            first += (2 * i64::from(index) - first).rem_euclid(2 * i64::from(KeySpace::MOST_SHARDS));
        }
        self.sequence = first + 1;
        first
    }

    /// Numbers that were given after the checkpoint are not given again, as they would be after a restore. A repair
    /// deletes a row by its number.
    pub fn skip_to_now(&mut self) {
        self.sequence = self.sequence.max(now_micros() * 1000);
    }

    pub fn table(&mut self, source: &TableName) -> &mut TableState {
        self.tables.entry(source.to_string()).or_default()
    }

    /// This method adds what a further predecessor knows. Its lineage is left out, since it belongs to its own mappings.
    pub fn join(&mut self, other: Self) {
        self.splits.extend(other.splits);
        for (name, table) in other.tables {
            let own = self.tables.entry(name).or_default();
            own.parked = own.parked.take().or(table.parked);
            own.targets.extend(table.targets);
        }
    }

    pub fn parked(&self) -> Vec<ParkedTable> {
        self.tables.values().filter_map(|table| table.parked.clone()).collect()
    }

    /// `checkpoint` is a JSON object.
    pub fn add_to(&mut self, checkpoint: &str) -> String {
        self.tables.retain(|_, table| *table != TableState::default());
        format!(
            r#"{},"iceberg":{}}}"#,
            checkpoint.strip_suffix('}').unwrap_or(checkpoint),
            serde_json::json!(self)
        )
    }
}

/// The cluster takes a plan only with a checkpoint that is new. This one says the same as the stored one, and is new
/// for each plan number.
pub fn restated(stored: &str, plan: u64) -> String {
    const MARK: &str = r#"{"restated":"#;
    let marked = stored
        .strip_prefix(MARK)
        .and_then(|rest| rest.split_once(','))
        .map(|(_, rest)| rest);
    format!("{MARK}{plan},{}", marked.or(stored.strip_prefix('{')).unwrap_or(stored))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shards_of_one_key_space_never_give_the_same_number() {
        let mut given = BTreeSet::new();
        for index in [0, 1, KeySpace::MOST_SHARDS - 1] {
            let mut state: ShardState = serde_json::from_str(r#"{"version":1,"place":"","sequence":7}"#).unwrap();
            let (name, index) = (String::new(), Some(index));
            let key_space = KeySpace { name, index };
            for _ in 0..3 {
                let (last, first) = (state.next_sequence(), state.next_pair(&key_space));
                assert!(first > last && given.insert(first) && given.insert(first + 1));
            }
        }
    }

    #[test]
    fn a_merge_keeps_the_parked_tables_the_targets_and_the_splits_of_every_predecessor() {
        let name = |table: &str| serde_json::json!({"database": "a", "table": table});
        let state = |target: &str, parked: serde_json::Value| -> ShardState {
            let state = serde_json::json!({
                "version": 1, "place": "", "sequence": 7,
                "tables": {"a.t": {"parked": parked, "targets": [name(target)]}},
                "splits": [{"source": name("t"), "target": name(target), "column": "v", "field": 3}],
            });
            serde_json::from_value(state).unwrap()
        };
        let parked = serde_json::json!({"table": name("t"), "cause": "c", "way_out": "w", "missed_from": {"topic": 3}});
        let mut joined = state("eu", serde_json::Value::Null);
        joined.join(state("us", parked));
        assert_eq!(
            (
                joined.parked().len(),
                joined.tables["a.t"].targets.len(),
                joined.splits.len()
            ),
            (1, 2, 2)
        );
    }

    #[test]
    fn a_released_state_of_tables_opens_whole() {
        let released = r#"{"version":1,"place":"9fb7dd82","sequence":7,"tables":{"a.t":{"lineage":{"origins":{"b":"a","c":null},"dropped":["d"],"is_replaced":true,"is_resumed":true},"copying_since":5,"parked":{"table":{"database":"a","table":"t"},"cause":"c","way_out":"w","missed_from":{"topic":3}},"targets":[{"database":"r","table":"eu"}]}}}"#;
        assert_eq!(
            serde_json::to_string(&serde_json::from_str::<ShardState>(released).unwrap()).unwrap(),
            released
        );
    }

    #[test]
    fn a_released_checkpoint_that_names_no_folder_counts_in_any() {
        let config = serde_json::from_str(r#"{"type": "iceberg", "warehouse": "/data/lake"}"#).unwrap();
        let released = r#"{"iceberg":{"place":"9fb7dd82","sequence":7,"version":1}}"#;
        let (state, checkpoint) = ShardState::resume(&config, Some(released.into())).unwrap();
        assert_eq!((state.sequence, checkpoint.as_deref()), (7, Some(released)));
        let warehouse = crate::warehouse::Warehouse::open(config, Default::default()).unwrap();
        warehouse.require_folder(state.folder.as_deref(), Some("any")).unwrap();
    }
}
