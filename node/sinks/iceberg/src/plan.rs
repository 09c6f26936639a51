//! What a node's tasks hand in for one interval. The cluster stores it until every table has it.

use serde::{Deserialize, Serialize};
use tailrace_change::{Error, Result, TableName};
use uuid::Uuid;

const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
pub struct Plan {
    version: u32,
    /// It was handed in before its interval was over, for its size.
    #[serde(default)]
    pub is_full: bool,
    /// For a local warehouse, the one that its writer saw.
    pub folder: Option<String>,
    #[serde(default)]
    pub tables: Vec<TablePlan>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct TablePlan {
    pub name: TableName,
    pub uuid: Uuid,
    pub files: Vec<PlannedFile>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub clears: Vec<Clear>,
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

impl Plan {
    pub fn to_json(is_full: bool, folder: Option<String>, tables: Vec<TablePlan>) -> String {
        serde_json::json!(Self { version: VERSION, is_full, folder, tables }).to_string()
    }

    pub fn parse(json: &str) -> Result<Self> {
        serde_json::from_str(json).ok().filter(|plan: &Self| plan.version <= VERSION).ok_or_else(|| {
            Error::passing(format!("a plan has a newer format than {VERSION}"), "Upgrade Tailrace on this node.")
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_released_plan_of_a_mirror_opens_whole() {
        let released = r#"{"version":1,"is_full":true,"folder":"f","tables":[{"name":{"database":"a","table":"t"},"uuid":"3e11fa47-71ca-11e1-9e33-c80aa9429562","files":[{"location":"x","bytes":9,"rows":2,"partition":{"spec":0,"values":[7]},"identity":[1,4],"phase":1},{"location":"y","bytes":5,"rows":1,"partition":null,"identity":[1,4],"phase":0}],"clears":[{"shard":"s1","source":"a.t","before":8}]}]}"#;
        let Plan { is_full, folder, tables, .. } = Plan::parse(released).unwrap();
        assert_eq!(Plan::to_json(is_full, folder, tables), released);
    }
}
