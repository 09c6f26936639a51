//! A sink's fixture says in these terms what the sink holds.

use serde_json::Value;

use crate::row::integer;

/// A record is one row of a sink that keeps rows, or one change of a sink that keeps changes.
#[derive(Debug, Clone)]
pub struct Record {
    pub action: Action,
    /// The object has a member for each column. A number may be given as text, and a NULL may be left out.
    pub row: Value,
    /// This is all that the sink stored for the record, in which no hidden value may show.
    pub stored: String,
}

/// The variants are in the order in which they can happen to one version of a row.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Action {
    /// The row was inserted or updated.
    Write,
    /// The row exists, as a copy or a query has found.
    Read,
    /// The row was deleted. The record needs only its key.
    Delete,
    Truncate,
}

impl Record {
    /// This function makes the record for a row that a query of the sink has returned.
    pub fn of_row(row: impl Into<Value>) -> Self {
        let row = row.into();
        Self {
            action: Action::Read,
            stored: row.to_string(),
            row,
        }
    }

    /// This function reads the values of Debezium's records. Tombstones and records that are not about rows are left
    /// out.
    pub fn from_debezium(values: impl IntoIterator<Item = Value>) -> Vec<Self> {
        let read = |value: Value| {
            let envelope = value.get("payload").unwrap_or(&value);
            let (action, image) = match envelope["op"].as_str()? {
                "r" => (Action::Read, "after"),
                "c" | "u" => (Action::Write, "after"),
                "d" => (Action::Delete, "before"),
                "t" => (Action::Truncate, "before"),
                other => panic!("Debezium has no operation {other:?}, in {value}"),
            };
            Some(Self {
                action,
                row: envelope[image].clone(),
                stored: value.to_string(),
            })
        };
        values.into_iter().filter_map(read).collect()
    }

    /// This function reads DMS's records. Of its control records, only a truncate is kept.
    pub fn from_dms(values: impl IntoIterator<Item = Value>) -> Vec<Self> {
        let read = |value: Value| {
            let action = match value["metadata"]["operation"].as_str() {
                Some("load") => Action::Read,
                Some("insert" | "update") => Action::Write,
                Some("delete") => Action::Delete,
                Some("truncate-table") => Action::Truncate,
                _ if value["metadata"]["record-type"] == "control" => return None,
                _ => panic!("DMS has no such record as {value}"),
            };
            Some(Self {
                action,
                row: value["data"].clone(),
                stored: value.to_string(),
            })
        };
        values.into_iter().filter_map(read).collect()
    }

    pub(crate) fn id(&self) -> Option<i64> {
        integer(&self.row["id"])
    }

    pub(crate) fn version(&self) -> Option<i64> {
        integer(&self.row["version"])
    }
}
