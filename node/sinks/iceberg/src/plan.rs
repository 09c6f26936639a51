//! What a node's tasks hand in for one interval. The cluster stores it until every table has it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use tailrace_change::{Error, ErrorKind, Result, TableName};
use uuid::Uuid;

use crate::schema::Group;

/// Only a plan that carries held work needs it; every other has format 1.
const VERSION: u32 = 2;

#[derive(Default, Serialize, Deserialize)]
pub struct Plan {
    version: u32,
    /// It was handed in before its interval was over, for its size.
    #[serde(default)]
    pub is_full: bool,
    /// For a local warehouse, the one that its writer saw.
    pub folder: Option<String>,
    #[serde(default)]
    pub tables: Vec<TablePlan>,
    /// A repair waits for it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_awaited: bool,
    /// What earlier plans had for tables that take no commits, so that those plans could be dropped.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub held: Vec<Work>,
    /// Held work that is older than all of `held`, oldest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub lists: Vec<WorkList>,
}

/// A file in the warehouse that holds one table's [`Work`], as a JSON array.
#[derive(Clone, Serialize, Deserialize)]
pub struct WorkList {
    pub table: TableName,
    pub uuid: Uuid,
    pub location: String,
    /// The number of its last plan in each series.
    pub through: BTreeMap<String, u64>,
}

/// One table's part of a plan, with that plan's place in the queue.
#[derive(Clone, Serialize, Deserialize)]
pub struct Work {
    pub series: String,
    pub number: u64,
    pub table: TablePlan,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct TablePlan {
    pub name: TableName,
    pub uuid: Uuid,
    pub files: Vec<PlannedFile>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub clears: Vec<Clear>,
    /// The shards whose columns have other fields from here on.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub mappings: Vec<Group>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct PlannedFile {
    pub location: String,
    pub bytes: u64,
    pub rows: u64,
    /// `None` for a file that holds only the keys of deleted rows, and never joins the table.
    pub partition: Option<Partition>,
    /// In a mirror, the fields that identify a row.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub identity: Vec<i32>,
    /// How often its rows' source had changed its key since the plan began.
    #[serde(default)]
    pub phase: u32,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Partition {
    pub spec: i32,
    /// In Iceberg's JSON form of a single value.
    pub values: serde_json::Value,
}

/// Removes a source table's rows from a mirror, up to a point in its shard's sequence.
#[derive(Clone, Serialize, Deserialize)]
pub struct Clear {
    pub shard: String,
    pub source: String,
    pub before: i64,
}

/// One of the tables that have had a name.
pub type Target<'a> = (&'a TableName, Uuid);

impl WorkList {
    pub fn target(&self) -> Target<'_> {
        (&self.table, self.uuid)
    }
}

impl Work {
    pub fn target(&self) -> Target<'_> {
        (&self.table.name, self.table.uuid)
    }

    pub fn has_rows(&self) -> bool {
        !self.table.files.is_empty() || !self.table.clears.is_empty()
    }

    /// Leaves only the mappings.
    pub fn take_rows(&mut self) -> Self {
        let (files, clears) = (std::mem::take(&mut self.table.files), std::mem::take(&mut self.table.clears));
        let table =
            TablePlan { name: self.table.name.clone(), uuid: self.table.uuid, files, clears, mappings: Vec::new() };
        Self { series: self.series.clone(), number: self.number, table }
    }
}

impl Plan {
    pub fn new(folder: Option<String>) -> Self {
        Self { folder, ..Self::default() }
    }

    pub fn into_json(mut self) -> String {
        self.version = if self.held.is_empty() && self.lists.is_empty() { 1 } else { VERSION };
        serde_json::json!(self).to_string()
    }

    pub fn parse(json: &str) -> Result<Self> {
        serde_json::from_str(json).ok().filter(|plan: &Self| plan.version <= VERSION).ok_or_else(|| {
            Error::new(
                ErrorKind::Blocked,
                format!("a plan has a newer format than {VERSION}"),
                "Upgrade Tailrace on this node.",
            )
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_released_plan_of_a_mirror_opens_whole() {
        let released = r#"{"version":1,"is_full":true,"folder":"f","tables":[{"name":{"database":"a","table":"t"},"uuid":"3e11fa47-71ca-11e1-9e33-c80aa9429562","files":[{"location":"x","bytes":9,"rows":2,"partition":{"spec":0,"values":[7]},"identity":[1,4],"phase":1},{"location":"y","bytes":5,"rows":1,"partition":null,"identity":[1,4],"phase":0}],"clears":[{"shard":"s1","source":"a.t","before":8}]}]}"#;
        assert_eq!(Plan::parse(released).unwrap().into_json(), released);
    }
}
