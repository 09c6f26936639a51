//! A mapping says which field holds each column of a shard. Tasks report it in their plans, so it always agrees with
//! their checkpoints, and the committer keeps it in a property of the table.

use std::collections::{BTreeMap, BTreeSet};

use iceberg::spec::PrimitiveType;
use serde::{Deserialize, Serialize};
use tailrace_change::{Error, ErrorKind, Result};
use uuid::Uuid;

use crate::catalog::LoadedTable;

pub const PROPERTY: &str = "tailrace.mappings";
const VERSION: u32 = 1;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct MappedColumn {
    /// The column's field should have this name.
    pub name: String,
    pub field: i32,
    /// A new field for the column would get this type.
    pub natural: PrimitiveType,
}

/// A mapping says how one shard's source table is stored in one Iceberg table.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mapping {
    pub table: Uuid,
    pub columns: Vec<MappedColumn>,
    /// The shard has stopped using these fields, and the table still has them.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub released: BTreeSet<i32>,
}

/// These shards of each source table share a mapping.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct MappingGroup {
    pub mapping: Mapping,
    pub shards: BTreeMap<String, BTreeSet<String>>,
}

impl MappingGroup {
    pub fn has(&self, shard: &str, source: &str) -> bool {
        self.shards.get(source).is_some_and(|shards| shards.contains(shard))
    }
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Mappings {
    version: u32,
    pub groups: Vec<MappingGroup>,
    /// Each of these fields is dropped once no shard uses it.
    pub released: BTreeSet<i32>,
    /// The reports are recorded up to the plan with this series and number.
    pub plan: Option<(String, u64)>,
}

impl Default for Mappings {
    fn default() -> Self {
        Self {
            version: VERSION,
            groups: Vec::new(),
            released: BTreeSet::new(),
            plan: None,
        }
    }
}

pub fn unreadable(table: &LoadedTable, property: &str) -> Error {
    Error::new(
        ErrorKind::NewerFormat,
        format!(
            "the property {property} of table {} is damaged, or of a newer format",
            table.name
        ),
        "Upgrade Tailrace on this node, or remove the property.",
    )
}

impl Mappings {
    pub fn of(table: &LoadedTable) -> Result<Self> {
        match table.property(PROPERTY).map(serde_json::from_str::<Self>) {
            None => Ok(Self::default()),
            Some(Ok(mappings)) if mappings.version <= VERSION => Ok(mappings),
            Some(_) => Err(unreadable(table, PROPERTY)),
        }
    }

    pub fn get(&self, shard: &str, source: &str) -> Option<&Mapping> {
        self.groups
            .iter()
            .find(|group| group.has(shard, source))
            .map(|group| &group.mapping)
    }

    /// This method moves the report's shards into its group.
    pub fn record(&mut self, report: &MappingGroup) {
        self.released.extend(&report.mapping.released);
        let mapping = Mapping {
            released: BTreeSet::new(),
            ..report.mapping.clone()
        };
        if self.groups.iter().all(|group| group.mapping != mapping) {
            self.groups.push(MappingGroup {
                mapping: mapping.clone(),
                shards: BTreeMap::new(),
            });
        }
        for group in &mut self.groups {
            for (source, moved) in &report.shards {
                let shards = group.shards.entry(source.clone()).or_default();
                if group.mapping == mapping {
                    shards.extend(moved.iter().cloned())
                } else {
                    shards.retain(|shard| !moved.contains(shard))
                }
            }
            group.shards.retain(|_, shards| !shards.is_empty());
        }
        self.groups.retain(|group| !group.shards.is_empty());
    }

    pub fn to_json(&self) -> String {
        serde_json::json!(self).to_string()
    }
}
