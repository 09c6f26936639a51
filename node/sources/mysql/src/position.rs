//! A position says where a task is in its shard. Every checkpoint stores it as JSON, and the checkpoint's version covers it.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use tailrace_change::{Error, ErrorKind, Result, TableName};
use tailrace_copy::{CopyState, TablePatterns};

use crate::binlog::LogFingerprint;
use crate::config::{MysqlConfig, Start};
use crate::executed_set::ExecutedSet;
use crate::schema::SchemaState;
use crate::start::StartPoint;
use crate::table_filter::TableFilter;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Position {
    /// These transactions have been sent whole.
    #[serde(flatten)]
    pub executed_set: ExecutedSet,
    /// These have been sent in part, and are listed by id. There can be several, since another host may log them in another order.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub partial: BTreeMap<String, Partial>,
    /// These XA transactions await their outcome. Each has the executed set from which to read it again.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub prepared: BTreeMap<String, ExecutedSet>,
    #[serde(default)]
    pub copy: CopyState<TableFilter>,
    /// Cascades have changed rows of these tables that have yet to be read again.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub cascades: BTreeSet<TableName>,
    #[serde(default, skip_serializing_if = "SchemaState::is_empty")]
    pub schema: SchemaState,
    /// The fingerprint tells the log that was read from one that has been reset since.
    #[serde(default, skip_serializing_if = "Option::is_none", rename = "anchor")]
    pub fingerprint: Option<LogFingerprint>,
    /// The server keeps its names in lower case, so the patterns are read in lower case too.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub folds_names: bool,
}

/// This says how much of a transaction's row data has been sent. A count of bytes does not depend on how a host cuts rows
/// into events, or on which tables are captured. The checksum shows whether a host logged the same rows in that order.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Partial {
    pub bytes: u64,
    pub crc32: u32,
    /// Debezium would name the same point like this, if it can.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub skip: Option<Skip>,
}

/// This counts a transaction's events that are done, its BEGIN included, and the rows that are done of the next.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Skip {
    pub event: u64,
    pub row: u32,
}

impl Position {
    pub fn new(executed_set: ExecutedSet) -> Self {
        Self {
            executed_set,
            partial: BTreeMap::new(),
            prepared: BTreeMap::new(),
            copy: CopyState::default(),
            cascades: BTreeSet::new(),
            schema: SchemaState::default(),
            fingerprint: None,
            folds_names: false,
        }
    }

    /// This method returns the filter of the tables that are captured at this point.
    pub fn table_filter(&self, config: &MysqlConfig) -> TableFilter {
        TableFilter {
            lookalikes: self.schema.lookalikes.clone(),
            ..config.table_filter(self.folds_names)
        }
    }

    /// This method returns the pipeline's present patterns, in the case in which this position's server keeps names.
    pub fn present_patterns(&self, config: &MysqlConfig) -> TablePatterns {
        config.table_filter(self.folds_names).patterns
    }

    pub fn to_json(&self) -> String {
        serde_json::json!(self).to_string()
    }
}

/// A checkpoint holds a position, or an operator's order to start afresh.
pub enum Stored {
    Start(Start),
    At(Box<Position>),
}

impl Stored {
    pub fn parse(json: &str) -> Result<Self> {
        if let Ok(start) = serde_json::from_str(json) {
            return Ok(Self::Start(start));
        }
        match serde_json::from_str(json) {
            Ok(position) => Ok(Self::At(position)),
            Err(error) => Err(Error::of(
                ErrorKind::Corrupt,
                format!("the checkpoint holds no MySQL position: {error}"),
            )),
        }
    }

    /// This method returns the transactions that a host must have: those of which anything was sent.
    pub fn published(&self) -> Option<ExecutedSet> {
        let Self::At(position) = self else { return None };
        let mut published = position.executed_set.clone();
        for id in position.partial.keys() {
            published.add_named(id);
        }
        Some(published)
    }
}

/// This function turns what an operator typed into a position.
pub fn parse_reset(text: &str) -> Result<String, String> {
    let text = text.trim();
    if let Some(start_point) = StartPoint::parse(text)? {
        return Ok(start_point.to_json());
    }
    let json = match text {
        "copy" | "latest" | "earliest" => format!("\"{text}\""),
        _ if text.starts_with('{') => text.to_owned(),
        _ => match ExecutedSet::parse(text) {
            Some(executed_set) => Position::new(executed_set).to_json(),
            None => {
                return Err(format!(
                    "{text:?} is no position; give copy, latest, earliest, a GTID set, FILE:OFFSET, a time, a DMS \
                     checkpoint or Debezium's offset"
                ));
            }
        },
    };
    Stored::parse(&json).map(|_| json).map_err(|error| error.cause)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn released_positions_open_whole() {
        let released = [
            r#"{"gtids":"3e11fa47-71ca-11e1-9e33-c80aa9429562:1-5:ops:2","partial":{"x:7":{"bytes":9,"crc32":4}},"prepared":{"X'61',X'',1":{"gtids":""}},"copy":{"selection":{"include":["a.*"]},"sweeps":[{"tables":{"include":["a.*"]},"after":{"database":"a","table":"t"}}],"tables":[{"name":{"database":"a","table":"t"},"key":"id int","ranges":[{"after":[{"number":"4"}],"upto":[{"hex":"6162"}]}],"rows":4}]}}"#,
            r#"{"mariadb_gtids":"0-1-7,2-1-3","copy":{}}"#,
            r#"{"binlog":{"server":"u","file":"binlog.000002","offset":157},"copy":{}}"#,
        ];
        for json in released {
            let Ok(Stored::At(position)) = Stored::parse(json) else {
                panic!("{json}")
            };
            assert_eq!(position.to_json(), json);
        }
    }

    #[test]
    fn a_reset_takes_what_operators_type_and_nothing_else() {
        assert!(matches!(
            Stored::parse(&parse_reset(" latest\n").unwrap()),
            Ok(Stored::Start(Start::Latest))
        ));
        assert_eq!(parse_reset("0-1-7").unwrap(), r#"{"mariadb_gtids":"0-1-7","copy":{}}"#);
        for wrong in ["", "newest", "{}", "abc:1-5"] {
            assert!(parse_reset(wrong).is_err(), "{wrong}");
        }
    }
}
