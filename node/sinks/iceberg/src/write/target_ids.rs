//! A shard's checkpoint lists the ids of the Iceberg tables that hold its rows.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use tailrace_change::TableName;
use uuid::Uuid;

/// The id is only a part of a table's UUID, since each checkpoint holds one for each table.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct TableId(u32);

impl TableId {
    /// All rows are about to be sent, so whichever table takes them is the right one.
    pub const ANY: Self = Self(0);

    pub fn of(uuid: Uuid) -> Self {
        Self((uuid.as_u128() as u32).max(1))
    }
}

#[derive(Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct TargetIds {
    /// The task has listed its tables from its first start on, as one that began under release 0.2.0 has not.
    pub is_complete: bool,
    /// The task has also listed the tables that had rows before it began its list.
    pub is_adopted: bool,
    /// The rows come from a topic, which a repair cannot read.
    pub is_relayed: bool,
    /// Ids are found by the source's database and table, and then by target. A target with the source's own name is "".
    ids: BTreeMap<String, BTreeMap<String, BTreeMap<String, TableId>>>,
}

fn key(source: &TableName, target: &TableName) -> String {
    if source == target {
        String::new()
    } else {
        target.to_string()
    }
}

impl TargetIds {
    pub fn is_unset(&self) -> bool {
        *self == Self::default()
    }

    pub fn sources(&self) -> Vec<TableName> {
        let tables = self
            .ids
            .iter()
            .flat_map(|(database, tables)| tables.keys().map(move |table| (database, table)));
        tables
            .map(|(database, table)| TableName::new(database, table))
            .collect()
    }

    pub fn get(&self, source: &TableName, target: &TableName) -> Option<TableId> {
        self.ids
            .get(&*source.database)?
            .get(&*source.table)?
            .get(&key(source, target))
            .copied()
    }

    pub fn has(&self, uuid: Uuid) -> bool {
        let mut ids = self.ids.values().flat_map(BTreeMap::values).flat_map(BTreeMap::values);
        ids.any(|id| *id == TableId::of(uuid))
    }

    fn of_source(&mut self, source: &TableName) -> Option<&mut BTreeMap<String, TableId>> {
        self.ids.get_mut(&*source.database)?.get_mut(&*source.table)
    }

    pub fn set(&mut self, source: &TableName, target: &TableName, id: TableId) {
        let of_database = self.ids.entry(source.database.to_string()).or_default();
        of_database
            .entry(source.table.to_string())
            .or_default()
            .insert(key(source, target), id);
    }

    pub fn allow_any(&mut self, source: &TableName) {
        let Some(ids) = self.of_source(source) else { return };
        for id in ids.values_mut() {
            *id = TableId::ANY;
        }
    }

    /// This method forgets all other targets of the source, and the source too if it has none of these.
    pub fn keep_targets(&mut self, source: &TableName, targets: &[TableName]) {
        let kept: Vec<_> = targets.iter().map(|target| key(source, target)).collect();
        let Some(ids) = self.of_source(source) else { return };
        ids.retain(|target, _| kept.contains(target));
        if ids.is_empty() {
            self.keep_sources(&|other| other != source);
        }
    }

    pub fn keep_sources(&mut self, is_kept: &dyn Fn(&TableName) -> bool) {
        self.ids.retain(|database, tables| {
            tables.retain(|table, _| is_kept(&TableName::new(database, table)));
            !tables.is_empty()
        });
    }
}
