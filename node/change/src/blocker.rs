//! A blocker is the one row, record or transaction that has stopped a task or parked a table. `tailrace skip` passes it.
//!
//! Its id follows from its place in the source, so it is the same after a restart and on another node. A request to skip
//! holds nothing but that id, and so can pass nothing else.

use serde::{Deserialize, Serialize};

use crate::TableName;

/// The extent says how much is passed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Extent {
    Row,
    /// This is a record of a topic.
    Record,
    /// The transaction's changes that can be read are still delivered.
    Transaction,
}

impl Extent {
    pub fn name(self) -> &'static str {
        match self {
            Self::Row => "row",
            Self::Record => "record",
            Self::Transaction => "transaction",
        }
    }

    /// This method returns the sentence that ends the fix of an error with such a blocker.
    pub fn advice(self) -> String {
        let name = self.name();
        format!("To go on without that {name}, run `tailrace skip PIPELINE --shard SHARD`.")
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Blocker {
    pub id: String,
    pub extent: Extent,
    /// A name may stand for a [whole database](TableName::whole_database). With no name, any table may be concerned.
    pub tables: Vec<TableName>,
    /// The position is worded for people, as in `transaction 0-1-7`.
    pub position: String,
    /// The rules that hide columns have been applied to the key. It stays out of errors, and so out of logs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub key: Option<String>,
}

impl Blocker {
    pub fn of_transaction(id: String, tables: Vec<TableName>) -> Self {
        Self {
            position: format!("transaction {id}"),
            id,
            extent: Extent::Transaction,
            tables,
            key: None,
        }
    }

    /// A task reads one partition of each topic, so the partition need not be named.
    pub fn of_record(topic: &str, offset: i64, table: Option<TableName>) -> Self {
        Self {
            id: format!("{topic}@{offset}"),
            extent: Extent::Record,
            tables: Vec::from_iter(table),
            position: format!("offset {offset} of topic {topic}"),
            key: None,
        }
    }

    /// This method says in a few words what a sink lacks once the blocker is skipped.
    pub fn describe(&self) -> String {
        match self.extent {
            Extent::Row => format!("a row of {}", self.position),
            Extent::Record => format!("the record at {}", self.position),
            Extent::Transaction => format!("changes of {}", self.position),
        }
    }
}
