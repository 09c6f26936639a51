//! This module reads `[source]`.

use std::collections::BTreeMap;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tailrace_avro::{Registry, RegistryConfig};
use tailrace_change::TableName;
use tailrace_connector::UnusedColumns;
use tailrace_kafka::{ClientSettings, Connection, ConnectionConfig, IamConfig};
use tailrace_settings::{NamePattern, TypeKey};
use wildmatch::WildMatch;

use crate::flattened::Flattened;
use crate::placeholder::Placeholder;
use crate::position::Position;
use crate::types::ColumnType;

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct KafkaSourceConfig {
    #[serde(rename = "type")]
    _type: TypeKey,
    #[serde(skip)]
    pub(crate) pipeline: String,
    #[serde(skip)]
    pub(crate) unused_columns: UnusedColumns,
    #[serde(skip)]
    pub(crate) is_mirrored: bool,
    /// Tailrace connects to these brokers, given as `"host:port,host:port"`.
    pub(crate) brokers: String,
    /// Topics that match these patterns are read. `*` is any text, and slashes enclose a regular expression.
    pub(crate) topics: Vec<NamePattern>,
    /// A task without a checkpoint starts at these offsets, as in `{ "orders" = { 0 = 7, 1 = 9 } }`.
    #[serde(default)]
    start_at: BTreeMap<String, BTreeMap<String, i64>>,
    /// Unreadable records go to this existing topic, and their tables become `diverged`. Without this, they stop the
    /// task.
    pub(crate) dead_letter_topic: Option<String>,
    /// This declares column types for records without schemas, as in `{ "shop.order*" = { total = "decimal(12,2)" } }`.
    #[serde(default)]
    types: BTreeMap<String, BTreeMap<String, ColumnType>>,
    /// A column of unknown type is typed by its first value. Otherwise its table is parked.
    #[serde(default)]
    pub(crate) guess_types: bool,
    /// Debezium writes this in place of an unchanged large value.
    #[serde(default, rename = "unavailable_value")]
    #[schemars(with = "String")]
    #[schemars(extend("default" = "__debezium_unavailable_value"))]
    pub(crate) placeholder: Placeholder,
    /// Records without schemas were written with this `decimal.handling.mode`.
    #[serde(default)]
    pub(crate) decimals: Decimals,
    /// This registry keeps the Avro schemas.
    pub(crate) registry: Option<RegistryConfig>,
    #[serde(skip)]
    pub(crate) opened_registry: Option<Arc<Registry>>,
    /// With this table, records are plain rows, without Debezium's envelope.
    pub(crate) flattened: Option<Flattened>,
    /// A field is left out, with a warning, if its existing table has no column for it.
    #[serde(default)]
    pub(crate) only_known_columns: bool,
    /// Tailrace signs in to Amazon MSK with the node's AWS credentials.
    msk_iam: Option<IamConfig>,
    /// These are librdkafka's settings for TLS, SASL and the like, such as `"security.protocol" = "SSL"`.
    #[serde(default)]
    client: ClientSettings,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Decimals {
    #[default]
    Precise,
    String,
}

impl KafkaSourceConfig {
    pub(crate) fn validate(&self) -> Result<(), String> {
        if self.topics.is_empty() {
            return Err("source.topics is empty; name at least one, such as \"shop.shop.*\"".into());
        }
        for (topic, offsets) in &self.start_at {
            if !self.reads(topic) {
                return Err(format!("source.start_at: topic {topic:?} is not one of source.topics"));
            }
            let is_number = |text: &str| text.parse().is_ok_and(|number: u32| number.to_string() == text);
            if !offsets
                .iter()
                .all(|(partition, offset)| is_number(partition) && *offset >= 0)
            {
                return Err(format!(
                    "source.start_at: give topic {topic:?} as {{ PARTITION = OFFSET }}, each from 0"
                ));
            }
        }
        self.connection_config().validate()
    }

    pub(crate) fn start(&self, partition: i32) -> Position {
        let partition = partition.to_string();
        let offsets = self
            .start_at
            .iter()
            .filter_map(|(topic, offsets)| Some((topic.clone(), *offsets.get(&partition)?)));
        Position {
            offsets: offsets.collect(),
            ..Position::default()
        }
    }

    fn connection_config(&self) -> ConnectionConfig {
        let Self {
            brokers,
            client,
            msk_iam,
            ..
        } = self.clone();
        ConnectionConfig {
            section: "source",
            brokers,
            client,
            msk_iam,
        }
    }

    pub(crate) fn connection(&self) -> Connection {
        let rights = "Allow Describe and Read on the source's topics, and Write on its dead-letter topic.";
        Connection::new(&self.pipeline, self.connection_config(), rights.into())
    }

    /// Topics that start with `_` belong to Kafka and its tools, unless a pattern starts so too.
    pub(crate) fn reads(&self, topic: &str) -> bool {
        let matches = |pattern: &NamePattern| {
            pattern.matches(topic) && (!topic.starts_with('_') || pattern.text.trim_start_matches('/').starts_with('_'))
        };
        self.topics.iter().any(matches) && self.dead_letter_topic.as_deref() != Some(topic)
    }

    pub(crate) fn declared(&self, table: &TableName, column: &str) -> Option<&ColumnType> {
        let table = table.to_string();
        self.types
            .iter()
            .filter(|(pattern, _)| WildMatch::new(pattern).matches(&table))
            .find_map(|(_, it)| it.get(column))
    }
}
