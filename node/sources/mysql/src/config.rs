use std::time::Duration;

use schemars::JsonSchema;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use tailrace_change::TableName;
use tailrace_connector::UnusedColumns;
use tailrace_copy::CopyOptions;
use tailrace_settings::{Pattern, Secret, Template, Tls, TypeKey};

use crate::table_filter::TableFilter;

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct MysqlConfig {
    #[serde(rename = "type")]
    _type: TypeKey,
    /// The node reads the shards. They are kept here only to validate `start_at`.
    shards: Option<serde_json::Value>,
    #[serde(rename = "topology")]
    #[schemars(skip)]
    _topology: Option<IgnoredAny>,
    /// Tailrace signs in as this user, who needs `SELECT`, `REPLICATION SLAVE` and `REPLICATION CLIENT`, and on MariaDB
    /// `REPLICA MONITOR`.
    pub(crate) user: Template,
    /// The user has this password.
    #[serde(default)]
    pub(crate) password: Secret,
    /// Tables that match these patterns are captured. A pattern is `database.table`, where `*` is any text, or a
    /// `/regular expression/`.
    #[serde(default)]
    #[schemars(with = "Vec<String>")]
    pub(crate) tables: Vec<Pattern>,
    /// Tables that match these patterns are left out.
    #[serde(default)]
    #[schemars(with = "Vec<String>")]
    pub(crate) exclude_tables: Vec<Pattern>,
    /// `tables` and `exclude_tables` ignore case.
    #[serde(default)]
    ignore_case: bool,
    /// This says how a task without a checkpoint begins.
    #[serde(default)]
    pub(crate) start: Start,
    /// This overrides `start` by host, with a GTID set, `FILE:OFFSET`, a time, or a position from DMS or Debezium.
    #[serde(default)]
    #[schemars(with = "serde_json::Map<String, serde_json::Value>")]
    pub(crate) start_at: crate::start::StartAt,
    /// A task reads this kind of host, and the other kind while none is fit.
    #[serde(default)]
    pub(crate) prefer: Role,
    /// A quiet server must show this often that it is alive.
    #[serde(default = "seconds::<1>", with = "humantime_serde")]
    #[schemars(with = "String")]
    pub(crate) heartbeat_interval: Duration,
    /// A connection that is silent this long is replaced. The time doubles while that brings no progress.
    #[serde(default = "seconds::<5>", with = "humantime_serde")]
    #[schemars(with = "String")]
    pub(crate) read_timeout: Duration,
    /// This secures the connections to the source.
    #[serde(default)]
    pub(crate) tls: Tls,
    /// This sets how existing rows are read.
    #[serde(default)]
    pub(crate) copy: CopyOptions,
    /// The sink takes no table without a key.
    #[serde(skip)]
    pub(crate) needs_keys: bool,
    #[serde(skip)]
    pub(crate) replicates: bool,
    #[serde(skip)]
    pub(crate) unused_columns: UnusedColumns,
    #[serde(skip)]
    pub(crate) wants_defaults: bool,
}

fn seconds<const N: u64>() -> Duration {
    Duration::from_secs(N)
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Start {
    /// It copies the tables and then follows the log.
    #[default]
    Copy,
    /// It sends only new changes.
    Latest,
    /// It starts at the oldest change in the log.
    Earliest,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    #[default]
    Primary,
    Replica,
}

impl MysqlConfig {
    pub(crate) fn validate(&self) -> Result<(), String> {
        let problem = if self.tables.is_empty() {
            "source.tables is missing or empty; name at least one, such as \"shop.*\""
        } else if self.heartbeat_interval < Duration::from_millis(10) {
            "source.heartbeat_interval must be at least \"10ms\""
        } else if self.read_timeout > Duration::from_secs(3600) {
            "source.read_timeout may be at most \"1h\""
        } else if self.read_timeout / 2 < self.heartbeat_interval {
            "source.read_timeout must be at least twice source.heartbeat_interval, or a quiet server would seem dead"
        } else {
            self.tls.validate("source")?;
            return self.start_at.validate(self.shards.as_ref());
        };
        Err(problem.into())
    }

    /// This method says whether the sink has no use for a column.
    pub(crate) fn omits(&self, table: &TableName, column: &str) -> bool {
        self.unused_columns.covers(table, column)
    }

    /// This method says whether a rule may leave out any column of a table.
    pub(crate) fn omits_any(&self, table: &TableName) -> bool {
        self.omits(table, "")
    }

    /// `folds_names` says that the server keeps all names in lower case.
    pub(crate) fn table_filter(&self, folds_names: bool) -> TableFilter {
        let cased = |patterns: &[Pattern]| match (self.ignore_case, folds_names) {
            (true, _) => patterns.iter().cloned().map(Pattern::ignoring_case).collect(),
            (false, true) => patterns.iter().cloned().map(Pattern::in_lower_case).collect(),
            (false, false) => patterns.to_vec(),
        };
        TableFilter::new(cased(&self.tables), cased(&self.exclude_tables))
    }
}
