use tailrace_change::TableName;

/// A record as a sink holds it.
#[derive(Debug, Clone, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Stored {
    pub key: Option<Vec<u8>>,
    pub value: Option<Vec<u8>>,
    pub headers: Vec<(String, Option<Vec<u8>>)>,
}

/// What a record says about a row.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Meaning {
    pub shard: String,
    pub table: TableName,
    /// When the source committed it, or the copy read it.
    pub micros: i64,
    pub fact: Fact,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Fact {
    /// The row exists, with these columns: each name with its value as JSON text.
    Row(Vec<(String, String)>),
    Deleted,
    Truncated,
}
