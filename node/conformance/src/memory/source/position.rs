//! A position says how far the log and the copy have come. It is stored in each checkpoint.

use serde::{Deserialize, Serialize};
use tailrace_change::{Error, ErrorKind, Result};
use tailrace_copy::CopyState;

#[derive(Default, Serialize, Deserialize)]
pub struct Position {
    /// This many of the log's entries lie behind the task. Without it, the task starts at the log's end.
    pub offset: Option<u64>,
    pub copy: CopyState,
}

impl Position {
    pub fn parse(json: &str) -> Result<Self> {
        let damaged = |error| {
            Error::of(
                ErrorKind::Corrupt,
                format!("the stored position cannot be read: {error}"),
            )
        };
        serde_json::from_str(json).map_err(damaged)
    }

    pub fn to_json(&self) -> String {
        serde_json::json!(self).to_string()
    }
}
