//! A route says where a table's records go.

use tailrace_change::TableName;
use xxhash_rust::xxh3::xxh3_64;

use super::topic::is_legal_in_topic;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Route {
    pub topic: String,
    /// Heartbeats and the like have no table, and put their topic's name here, with no database.
    pub table: TableName,
    /// The table's records have no keys.
    pub is_keyless: bool,
    /// A topic that is named after its table is not meant to be shared, and has these details.
    pub own: Option<OwnTopic>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct OwnTopic {
    /// The records name the table so.
    pub table: TableName,
    /// This name is the topic's, with a suffix that no other table has.
    pub distinct: String,
    /// Other tables' names may give the same topic.
    pub is_ambiguous: bool,
}

impl Route {
    pub fn to(topic: String, table: TableName) -> Self {
        Self {
            topic,
            table,
            is_keyless: false,
            own: None,
        }
    }

    /// Routes with the same id go to the same topic.
    pub fn id(&self) -> &str {
        self.own.as_ref().map_or(&self.topic, |own| &own.distinct)
    }

    pub fn is_of_table(&self) -> bool {
        !self.table.database.is_empty()
    }
}

impl OwnTopic {
    pub fn new(topic: &str, table: TableName) -> Self {
        let is_plain = |name: &str| name.chars().all(|letter| letter != '.' && is_legal_in_topic(letter));
        let hash = xxh3_64(format!("{}\0{}", table.database, table.table).as_bytes());
        Self {
            distinct: format!("{topic}-{:012x}", hash >> 16),
            is_ambiguous: !is_plain(&table.database) || !is_plain(&table.table),
            table,
        }
    }
}
