//! This module reads `[source]` with `type = "postgres"`.

use std::collections::BTreeMap;
use std::time::Duration;

use schemars::JsonSchema;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use tailrace_connector::UnusedColumns;
use tailrace_copy::CopyOptions;
use tailrace_copy::TablePatterns;
use tailrace_settings::{Pattern, Secret, Template, Tls, TypeKey};

use crate::position::Position;

/// The server cuts a longer name short.
pub const LONGEST_NAME: usize = 63;

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct PostgresConfig {
    #[serde(rename = "type")]
    _type: TypeKey,
    /// The node reads the shards. They are kept here only to validate `start_at`.
    shards: Option<serde_json::Value>,
    #[serde(rename = "topology")]
    #[schemars(skip)]
    _topology: Option<IgnoredAny>,
    /// Tailrace signs in as this role, which needs the right to replicate and to read the tables.
    pub(crate) user: Template,
    /// The user has this password.
    #[serde(default)]
    pub(crate) password: Secret,
    /// This database is read on every shard.
    pub(crate) database: String,
    /// This existing publication must publish all four operations, and filter no rows of captured tables.
    #[serde(default = "usual_publication")]
    pub(crate) publication: String,
    /// This names the replication slot. By default the name is made from the pipeline, shard and database.
    pub(crate) slot: Option<String>,
    /// Tables that match these patterns are captured. A pattern is `schema.table`, where `*` is any text, or a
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
    pub(crate) ignore_case: bool,
    /// This says how a task without a checkpoint begins.
    #[serde(default)]
    pub(crate) start: Start,
    /// This overrides `start` by shard, with an LSN or Debezium's offset as JSON text. The slot must exist.
    #[serde(default)]
    pub(crate) start_at: BTreeMap<String, String>,
    /// A connection that is silent this long is replaced.
    #[serde(default = "usual_read_timeout", with = "humantime_serde")]
    #[schemars(with = "String")]
    pub(crate) read_timeout: Duration,
    /// This secures the connections to the source.
    #[serde(default)]
    pub(crate) tls: Tls,
    /// This sets how existing rows are read.
    #[serde(default)]
    pub(crate) copy: CopyOptions,
    #[serde(skip)]
    pub(crate) pipeline: String,
    /// These come from `tables` or from `[table_mappings]`.
    #[serde(skip)]
    pub(crate) patterns: TablePatterns,
    /// The sink takes no table without a key.
    #[serde(skip)]
    pub(crate) needs_keys: bool,
    /// The sink is a database, which also follows indexes, constraints and defaults.
    #[serde(skip)]
    pub(crate) replicates: bool,
    #[serde(skip)]
    pub(crate) unused_columns: UnusedColumns,
}

fn usual_publication() -> String {
    "tailrace".into()
}

fn usual_read_timeout() -> Duration {
    Duration::from_secs(30)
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

impl PostgresConfig {
    pub(crate) fn validate(&self) -> Result<(), String> {
        let is_name = |name: &str| (1..=LONGEST_NAME).contains(&name.len()) && !name.contains('\0');
        let is_slot = |name: &str| is_name(name) && name.chars().all(crate::slot::is_legal);
        let problem = if self.patterns.include.is_empty() {
            "source.tables is missing or empty; name at least one, such as \"public.*\""
        } else if !is_name(&self.database) || !is_name(&self.publication) {
            "source.database and source.publication must each have 1 to 63 bytes"
        } else if self.slot.as_deref().is_some_and(|slot| !is_slot(slot)) {
            "source.slot must be 1 to 63 lower-case letters, digits or `_`"
        } else if !(1..=3600).contains(&self.read_timeout.as_secs()) {
            "source.read_timeout must be from \"1s\" to \"1h\""
        } else {
            self.tls.validate("source")?;
            return self.validate_start_at();
        };
        Err(problem.into())
    }

    fn validate_start_at(&self) -> Result<(), String> {
        for (shard, text) in &self.start_at {
            if self.shards.as_ref().is_some_and(|shards| shards.get(shard).is_none()) {
                return Err(format!("source.start_at names {shard}, which is not in source.shards"));
            }
            Position::given(text).map_err(|cause| format!("source.start_at.{shard}: {cause}"))?;
        }
        Ok(())
    }
}
