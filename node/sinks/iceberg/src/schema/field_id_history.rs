//! Release 0.2.0 kept in a property the fields of each list of columns that it had met. The property is only read, for
//! shards that have no mapping yet.

use serde::Deserialize;
use tailrace_change::{Result, TableSchema};
use xxhash_rust::xxh3::xxh3_64;

use super::mappings::unreadable;
use super::types;
use crate::catalog::LoadedTable;

const PROPERTY: &str = "tailrace.columns";

#[derive(Deserialize)]
pub struct FieldIdHistory {
    /// Each entry is a digest of a list of columns, and each one's field.
    #[serde(default)]
    shapes: Vec<(String, Vec<i32>)>,
}

impl FieldIdHistory {
    pub fn of(table: &LoadedTable) -> Result<Option<Self>> {
        table
            .property(PROPERTY)
            .map(serde_json::from_str)
            .transpose()
            .map_err(|_| unreadable(table, PROPERTY))
    }

    pub fn fields(&self, source: &TableSchema) -> Option<&[i32]> {
        let columns = source
            .columns
            .iter()
            .map(|column| format!("{} {}", column.name, types::natural(&column.kind)));
        let digest = format!(
            "{:016x}",
            xxh3_64(serde_json::Value::from_iter(columns).to_string().as_bytes())
        );
        self.shapes
            .iter()
            .find(|(known, ids)| *known == digest && ids.len() == source.columns.len())
            .map(|it| &*it.1)
    }

    pub fn knows_field(&self, id: i32) -> bool {
        self.shapes.iter().any(|(_, ids)| ids.contains(&id))
    }
}
