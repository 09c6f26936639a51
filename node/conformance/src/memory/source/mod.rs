//! A complete source that copies a table in memory and follows its log. It is the example to follow for a new source.
//!
//! This file registers the type. [`shard`] is what a task calls, and it hands the shared copy crate a [`log`] and a
//! [`reader`]. [`database`] stands in for the server, so a real source has a client in its place.

mod database;
mod log;
mod position;
mod reader;
mod shard;

use std::num::NonZeroU32;
use std::sync::Arc;

use async_trait::async_trait;
pub use database::Database;
use position::Position;
use schemars::JsonSchema;
use serde::Deserialize;
use serde::de::IgnoredAny;
use shard::MemorySource;
use tailrace_connector::{Source, SourceConnector, SourceSetup, SourceType};
use tailrace_copy::TablePatterns;
use tailrace_settings::{Pattern, Secret, TypeKey};

/// This struct reads `[source]` with `type = "memory"`.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct MemorySourceConfig {
    #[serde(rename = "type")]
    _type: TypeKey,
    /// The node reads this key and the next, and gives each task its hosts.
    #[serde(rename = "shards")]
    #[schemars(skip)]
    _shards: Option<IgnoredAny>,
    #[serde(rename = "topology")]
    #[schemars(skip)]
    _topology: Option<IgnoredAny>,
    /// Its type alone keeps it from those who read the pipeline.
    #[serde(default)]
    password: Secret,
    #[serde(default)]
    #[schemars(with = "Vec<String>")]
    tables: Vec<Pattern>,
    chunk_rows: NonZeroU32,
    #[serde(default)]
    before_image: OldRows,
    /// An update leaves out the values that it does not change, as PostgreSQL does with large ones.
    #[serde(default)]
    partial_rows: bool,
    /// These come from `tables` or from `[table_mappings]`.
    #[serde(skip)]
    patterns: TablePatterns,
}

/// It says how much of the old row the log gives for an update or a delete.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum OldRows {
    #[default]
    Full,
    Key,
    /// A delete and a change of key still give the old key.
    None,
}

impl SourceType for MemorySourceConfig {
    const TYPE: &'static str = "memory";

    fn prepare(mut self, setup: SourceSetup) -> Result<Self, String> {
        self.patterns = match (&setup.requirements.tables, self.tables.is_empty()) {
            (None, false) => TablePatterns {
                include: self.tables.clone(),
                exclude: Vec::new(),
            },
            (Some(mapped), true) => TablePatterns {
                include: mapped.included.clone(),
                exclude: mapped.excluded.clone(),
            },
            _ => return Err("give either source.tables, such as [\"shop.*\"], or [table_mappings]".into()),
        };
        Ok(self)
    }
}

#[async_trait]
impl SourceConnector for MemorySourceConfig {
    fn source(self: Arc<Self>, _shard: &str) -> Arc<dyn Source> {
        Arc::new(MemorySource::new(self))
    }

    fn parse_reset(&self, text: &str) -> Result<String, String> {
        if text != "copy" {
            return Err("a memory source can only be reset to \"copy\"".into());
        }
        let mut position = Position::default();
        position.copy.begin_copying_again(self.patterns.clone());
        Ok(position.to_json())
    }
}
