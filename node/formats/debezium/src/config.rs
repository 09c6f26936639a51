//! This module reads `[format]` with `type = "debezium"`.

use std::sync::Arc;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tailrace_avro::{Registry, RegistryConfig};
use tailrace_change::{Op, TableName};
use tailrace_columns::{TablePattern, config_with_rules};
pub use tailrace_connect::Deletes;
use tailrace_connect::{ChainSettings, Encoding, Transform};
use tailrace_connector::format::{ShardKey, is_legal_in_topic};
use tailrace_settings::TypeKey;

use crate::metadata::{AddedField, AddedFields, Meta};
use crate::routing::RouteRule;

const MAX_PREFIX_LENGTH: usize = 100;

config_with_rules! {
    #[derive(Debug, Clone, Default, Deserialize, JsonSchema)]
    #[serde(deny_unknown_fields, default)]
    pub struct DebeziumConfig {
        #[serde(rename = "type")]
        _type: TypeKey,
        /// The names of topics and schemas start with this. By default it is the pipeline's name.
        pub(crate) topic_prefix: Option<String>,
        /// Records and their schemas name this Debezium connector. By default it is the source's type.
        pub(crate) connector: Option<ConnectorName>,
        /// This separates the parts of a topic's name.
        #[schemars(extend("default" = "."))]
        pub(crate) topic_delimiter: Option<String>,
        /// Values have this encoding. Avro needs `registry`.
        pub(crate) encoding: Encoding,
        /// Keys have this encoding, by default that of values.
        pub(crate) key_encoding: Option<Encoding>,
        /// This registry keeps the Avro schemas.
        pub(crate) registry: Option<RegistryConfig>,
        /// The names of JSON schemas are made legal in Avro.
        pub(crate) avro_names: bool,
        /// Each JSON key includes its schema.
        pub(crate) key_schemas: bool,
        /// Each JSON value includes its schema.
        pub(crate) value_schemas: bool,
        /// Decimals are exact bytes, doubles or strings, as in Debezium's `decimal.handling.mode`.
        pub(crate) decimals: Decimals,
        /// `BIGINT UNSIGNED` is a plain number or an exact decimal, as in `bigint.unsigned.handling.mode`.
        pub(crate) unsigned_bigints: UnsignedBigints,
        /// This sets the unit or form of times, as in `time.precision.mode`. `"adaptive"` goes by each column's
        /// precision.
        pub(crate) times: Times,
        /// PostgreSQL's intervals are microseconds or text, as in `interval.handling.mode`.
        pub(crate) intervals: Intervals,
        /// Binary values are bytes, which JSON shows as Base64, or text in this encoding, as in `binary.handling.mode`.
        pub(crate) binary: Binary,
    } + RulesConfig + {
        /// Records' keys show hidden columns as they are.
        pub(crate) unmasked_keys: bool,
        /// Each entry replaces the primary key in some tables' records. A table's first entry applies.
        pub(crate) keys: Vec<KeyRule>,
        /// This field of each key holds the shard: `true` means `__shard`, and `false` declares that shards share no
        /// keys. A new pipeline gets `__shard` unless it lists exactly one shard.
        pub(crate) shard_key_field: ShardKey,
        /// These operations are not sent.
        pub(crate) skip: SkippedOperations,
        /// A tombstone follows each delete.
        pub(crate) tombstones: OnByDefault,
        /// Each entry renames or merges topics. A table's first matching route applies.
        pub(crate) routes: Vec<RouteRule>,
        /// With this table, a value is the row itself, without Debezium's envelope.
        pub(crate) flatten: Option<Flatten>,
        /// Copied rows have the `op` `c` in place of `r`.
        pub(crate) reads_as_inserts: bool,
        /// These reshape records in order, after routes and flattening. They rule out `verify` and repair by
        /// differences.
        pub(crate) transforms: Vec<Transform>,
        /// The heartbeat topic's name starts with this.
        #[schemars(extend("default" = "__debezium-heartbeat"))]
        pub(crate) heartbeat_prefix: Option<String>,
        /// Each shard sends a heartbeat record this often.
        #[serde(with = "humantime_serde")]
        #[schemars(with = "String")]
        pub(crate) heartbeat_interval: Option<Duration>,
        /// Each transaction's start and end go to the topic `<prefix>.transaction`.
        pub(crate) transactions: bool,
        /// DDL statements go to the topic `<prefix>`.
        pub(crate) schema_changes: bool,
    }
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(transparent)]
pub struct SkippedOperations(pub Vec<Operation>);

impl Default for SkippedOperations {
    fn default() -> Self {
        Self(vec![Operation::Truncate])
    }
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize, JsonSchema)]
#[serde(transparent)]
pub struct OnByDefault(pub bool);

impl Default for OnByDefault {
    fn default() -> Self {
        Self(true)
    }
}

#[derive(Debug, Clone, Copy, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ConnectorName {
    Mysql,
    Mariadb,
}

impl ConnectorName {
    pub(crate) fn as_str(self) -> &'static str {
        match self {
            Self::Mysql => "mysql",
            Self::Mariadb => "mariadb",
        }
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Decimals {
    #[default]
    Precise,
    Double,
    String,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum UnsignedBigints {
    #[default]
    Long,
    Precise,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Times {
    #[default]
    Adaptive,
    AdaptiveTimeMicroseconds,
    Connect,
    Microseconds,
    Nanoseconds,
    Isostring,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Binary {
    #[default]
    Bytes,
    Base64,
    Base64UrlSafe,
    Hex,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Intervals {
    #[default]
    Numeric,
    String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Operation {
    Insert,
    Update,
    Delete,
    Truncate,
}

impl Operation {
    /// A copied row has no operation, since no setting skips it.
    #[inline]
    pub fn of(op: Op) -> Option<Self> {
        match op {
            Op::Read => None,
            Op::Insert => Some(Self::Insert),
            Op::Update => Some(Self::Update),
            Op::Delete => Some(Self::Delete),
            Op::Truncate => Some(Self::Truncate),
        }
    }
}

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct KeyRule {
    /// The entry applies to tables that match these patterns.
    pub tables: Vec<TablePattern>,
    /// These columns form the key. Repair and `verify` need it to be unique.
    pub columns: Vec<String>,
}

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Flatten {
    /// A delete becomes a tombstone, is dropped, or is rewritten as the old row with the field `__deleted`.
    pub deletes: Deletes,
    /// These fields of the envelope are added, such as `"op"`, `"source.ts_ms"` or `"table:new_name"`.
    pub fields: Vec<AddedField>,
    /// Added fields start with this.
    pub field_prefix: String,
    /// These fields of the envelope become headers.
    pub headers: Vec<AddedField>,
    /// Added headers start with this.
    pub header_prefix: String,
}

impl Default for Flatten {
    fn default() -> Self {
        Self {
            deletes: Deletes::default(),
            fields: Vec::new(),
            field_prefix: "__".into(),
            headers: Vec::new(),
            header_prefix: "__".into(),
        }
    }
}

impl DebeziumConfig {
    pub(crate) fn validate(&self) -> Result<(), String> {
        let parts_of_topics = [
            ("topic_prefix", &self.topic_prefix),
            ("topic_delimiter", &self.topic_delimiter),
            ("heartbeat_prefix", &self.heartbeat_prefix),
        ];
        let is_legal =
            |part: &String| (1..=MAX_PREFIX_LENGTH).contains(&part.len()) && part.chars().all(is_legal_in_topic);
        if let Some((key, _)) = parts_of_topics.iter().find(|(_, part)| !part.iter().all(is_legal)) {
            return Err(format!(
                "format.{key} must be 1 to {MAX_PREFIX_LENGTH} letters, digits, `-`, `_` or `.`"
            ));
        }
        if self.heartbeat_interval == Some(Duration::ZERO) {
            return Err("format.heartbeat_interval must be more than zero; for no heartbeats, leave it out".into());
        }
        if self.shard_key_field.field() == Some("") {
            return Err("format.shard_key_field is empty; give the field a name, or set it to false".into());
        }
        self.rules().validate()?;
        self.validate_lists()?;
        self.routes.iter().try_for_each(RouteRule::validate)?;
        let Some(flatten) = &self.flatten else { return Ok(()) };
        if !self.skip.0.contains(&Operation::Truncate) {
            return Err("a flattened record cannot tell of a truncate; add \"truncate\" to format.skip".into());
        }
        if flatten.deletes == Deletes::RewriteWithTombstone && !self.tombstones.0 {
            return Err(
                "format.flatten.deletes asks for tombstones, and format.tombstones is false; change one".into(),
            );
        }
        match first_repeated(flatten.added_names()) {
            Some(name) => Err(format!(
                "format.flatten.fields adds {name} twice; rename one, as in \"ts_ms:read_at\""
            )),
            None => Ok(()),
        }
    }

    pub(crate) fn delimiter(&self) -> &str {
        self.topic_delimiter.as_deref().unwrap_or(".")
    }

    pub(crate) fn encodings(&self) -> [Encoding; 2] {
        [self.key_encoding.unwrap_or(self.encoding), self.encoding]
    }

    /// This method returns `None` if records stay the JSON that the encoder writes.
    pub(crate) fn chain(&self) -> Result<Option<ChainSettings>, String> {
        let [keys, values] = self.encodings();
        if self.encodings().contains(&Encoding::Avro) != self.registry.is_some() {
            return Err("format.encoding = \"avro\" and [format.registry] go together; give both".into());
        } else if self.transforms.is_empty() && [keys, values] == [Encoding::Json; 2] {
            return Ok(None);
        }
        let registry = self
            .registry
            .clone()
            .map(|config| Registry::new(config, "format.registry"));
        Ok(Some(ChainSettings {
            transforms: self.transforms.clone(),
            encodings: [(keys, self.key_schemas), (values, self.value_schemas)],
            registry: registry.transpose()?.map(Arc::new),
        }))
    }

    pub(crate) fn key_rule(&self, table: &TableName) -> Option<&KeyRule> {
        self.keys
            .iter()
            .find(|rule| rule.tables.iter().any(|pattern| pattern.matches(table)))
    }

    fn validate_lists(&self) -> Result<(), String> {
        let lists = [
            ("keys.tables", self.keys.iter().any(|rule| rule.tables.is_empty())),
            ("keys.columns", self.keys.iter().any(|rule| rule.columns.is_empty())),
        ];
        if let Some((setting, _)) = lists.iter().find(|(_, is_empty)| *is_empty) {
            return Err(format!("format.{setting} is empty; list at least one"));
        }
        match self
            .keys
            .iter()
            .find_map(|rule| first_repeated(rule.columns.iter().map(|name| name.to_lowercase())))
        {
            Some(column) => Err(format!("format.keys.columns lists {column} twice")),
            None => Ok(()),
        }
    }
}

pub fn first_repeated<T: PartialEq>(items: impl IntoIterator<Item = T>) -> Option<T> {
    let mut seen = Vec::new();
    for item in items {
        if seen.contains(&item) {
            return Some(item);
        }
        seen.push(item);
    }
    None
}

/// A rewritten record says by this field whether its row was deleted.
pub const DELETED_FIELD: &str = "__deleted";

impl Flatten {
    pub(crate) fn validate_for_values_alone(&self, added: &AddedFields) -> Result<(), String> {
        let has = |is_wanted: fn(&Meta) -> bool| added.fields.iter().any(|(_, meta)| is_wanted(meta));
        let problem = if !self.headers.is_empty() {
            "this sink's records have no headers; move format.flatten.headers to format.flatten.fields"
        } else if !self.rewrites() && self.deletes != Deletes::Drop {
            "this sink has no tombstones, so deletes would be lost; set format.flatten.deletes = \"rewrite\""
        } else if !has(|meta| *meta == Meta::Shard) || !has(|meta| matches!(meta, Meta::Sequence(_))) {
            "readers could not drop repeats; add \"source.shard\" and \"source.sequence\" to format.flatten.fields"
        } else {
            return Ok(());
        };
        Err(problem.into())
    }

    pub fn rewrites(&self) -> bool {
        self.deletes.rewrites()
    }

    /// This method returns the fields of a flattened value that are not columns.
    pub fn added_names(&self) -> Vec<String> {
        let deleted = self.rewrites().then(|| DELETED_FIELD.to_owned());
        deleted
            .into_iter()
            .chain(self.fields.iter().map(|field| field.name(&self.field_prefix)))
            .collect()
    }
}
