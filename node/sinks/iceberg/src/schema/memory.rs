//! What a table remembers, in a property, of the source tables that have fed it.

use serde::{Deserialize, Serialize};
use tailrace_change::{Error, Result, Table};
use xxhash_rust::xxh3::xxh3_64;

use super::{Lineage, types};
use crate::catalog::Loaded;

pub const PROPERTY: &str = "tailrace.columns";
const VERSION: u32 = 1;
/// How many migrations a shard may be behind.
const MOST: usize = 32;

#[derive(Default, Serialize, Deserialize)]
pub struct Memory {
    version: u32,
    /// A digest of a list of columns, and each one's field. Oldest first.
    #[serde(default)]
    shapes: Vec<(String, Vec<i32>)>,
    /// Digests of DDL that has been applied, each with the list that it led to.
    #[serde(default)]
    edits: Vec<String>,
}

fn digest(value: serde_json::Value) -> String {
    format!("{:016x}", xxh3_64(value.to_string().as_bytes()))
}

fn shape(source: &Table) -> String {
    digest(source.columns.iter().map(|column| format!("{} {}", column.name, types::natural(&column.kind))).collect())
}

fn edit(source: &Table, lineage: &Lineage) -> String {
    digest(serde_json::json!([shape(source), lineage]))
}

impl Memory {
    pub fn of(table: &Loaded) -> Result<Self> {
        match table.property(PROPERTY).map(serde_json::from_str::<Self>) {
            None => Ok(Self::default()),
            Some(Ok(memory)) if memory.version <= VERSION => Ok(memory),
            Some(_) => Err(Error::lasting(
                format!("the property {PROPERTY} of table {} is damaged, or of a newer format", table.name),
                "Upgrade Tailrace on this node, or remove the property.",
            )),
        }
    }

    pub fn fields(&self, source: &Table) -> Option<&[i32]> {
        let shape = shape(source);
        self.shapes.iter().find(|(known, ids)| *known == shape && ids.len() == source.columns.len()).map(|it| &*it.1)
    }

    pub fn knows_field(&self, id: i32) -> bool {
        self.shapes.iter().any(|(_, ids)| ids.contains(&id))
    }

    pub fn has_applied(&self, source: &Table, lineage: &Lineage) -> bool {
        self.edits.contains(&edit(source, lineage))
    }

    pub fn note(&mut self, source: &Table, lineage: &Lineage, ids: &[i32]) {
        self.version = VERSION;
        if !ids.is_empty() && self.fields(source) != Some(ids) {
            let shape = shape(source);
            self.shapes.retain(|(known, _)| *known != shape);
            self.shapes.push((shape, ids.to_vec()));
        }
        if !lineage.is_empty() && !self.has_applied(source, lineage) {
            self.edits.push(edit(source, lineage));
        }
        self.shapes.drain(..self.shapes.len().saturating_sub(MOST));
        self.edits.drain(..self.edits.len().saturating_sub(MOST));
    }

    pub fn to_json(&self) -> String {
        serde_json::json!(self).to_string()
    }
}
