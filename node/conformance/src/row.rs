//! Every case works on one table, and these types describe its rows and the edits of it.

use serde_json::Value;

/// Each case has a database of its own, which holds a table of this name.
pub const TABLE: &str = "items";

/// The table has the key `id`, and starts with `version` and `body`. [`Edit::AddNote`] adds the last column.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Row {
    pub id: i64,
    /// No two writes of a case have the same version, and a later write has a higher one.
    pub version: i64,
    /// The text has only letters, digits and spaces, and at most 2,000 of them. So has `note`.
    pub body: Option<String>,
    pub note: Option<String>,
}

/// A [`SourceFixture`](crate::SourceFixture) carries these out on its server.
#[derive(Debug, Clone)]
pub enum Edit {
    Insert(Row),
    /// The two rows may have different keys.
    Update {
        before: Row,
        after: Row,
    },
    Delete(Row),
    /// The table gains the text column `note`, which is NULL in the rows that it has.
    AddNote,
    Truncate,
}

impl Row {
    /// This function returns `None` for an object without a key or a version. A column that is missing counts as NULL.
    pub(crate) fn from_json(object: &Value) -> Option<Self> {
        Some(Self {
            id: integer(&object["id"])?,
            version: integer(&object["version"])?,
            body: object["body"].as_str().map(str::to_owned),
            note: object["note"].as_str().map(str::to_owned),
        })
    }
}

/// Some readers give every value as text.
pub(crate) fn integer(value: &Value) -> Option<i64> {
    value.as_i64().or_else(|| value.as_str()?.parse().ok())
}
