//! This crate writes Debezium's records, as Connect's converters and transforms give them.
//!
//! The settings are compiled into a [`plan`] for each version of a table. The [`encoder`] turns changes into events,
//! and a [`layout`] writes each as records. The [`source_block`] shows the fields that the pipeline's source declares.
//! [`avro`] writes rows in that encoding instead. Other encodings and transforms are left to a [chain](tailrace_connect).
//! [`read_back`] compares stored records with rows.

mod avro;
mod avro_read_back;
mod column_mask;
mod config;
mod defaults;
mod deletion;
mod encoder;
mod layout;
mod metadata;
mod metadata_topics;
mod parser;
mod plan;
mod read_back;
mod record_parts;
mod routing;
mod schema;
mod source_block;
#[cfg(test)]
mod tests;
mod text_values;
mod value;

use std::sync::Arc;

use async_trait::async_trait;
pub use config::DebeziumConfig;
use config::Operation;
use encoder::TaskEncoder;
use metadata::AddedFields;
use plan::Plan;
use read_back::DebeziumReadBack;
use routing::Destination;
use serde_json::json;
use tailrace_avro::Registry;
use tailrace_avro::connect::legal_name;
use tailrace_change::{Aliases, Error, ErrorKind, Result, SourceField, TableName, TableSchema};
use tailrace_columns::{Matcher, Rules};
use tailrace_connect::{ChainSettings, Encoding, Transform};
use tailrace_connector::format::{Encoder, KeyStrategy, ReadBack, Route, ShardKey, StoredRecord, key_layout_name};
use tailrace_connector::{Finding, Format, FormatContext, FormatType, Requirements};

impl FormatType for DebeziumConfig {
    const TYPE: &'static str = "debezium";
    const KEY_SETTINGS: &'static [&'static str] = &[
        "shardkeyfield",
        "keyschemas",
        "unmaskedkeys",
        "topicprefix",
        "topicdelimiter",
        "routes",
        "encoding",
        "keyencoding",
        "avronames",
    ];
    const HARMLESS_SETTINGS: &'static [&'static str] = &[
        "heartbeatinterval",
        "transactions",
        "schemachanges",
        "tombstones",
        "connector",
        "heartbeatprefix",
        "readsasinserts",
        "registry",
    ];

    fn build(self, context: FormatContext) -> Result<Arc<dyn Format>, String> {
        Ok(Arc::new(Debezium::new(self, context)?))
    }
}

struct Debezium(Arc<Settings>);

#[derive(Clone)]
struct Settings {
    /// Debezium calls this `topic.prefix`.
    prefix: String,
    connector: &'static str,
    source_fields: &'static [SourceField],
    /// With this, `source.db` is the same for all tables, and the first part of a table's name is `source.schema`.
    database: Option<String>,
    config: DebeziumConfig,
    added: AddedFields,
    rules: Arc<Rules>,
    /// Each record has a `source.sequence`, by which readers drop the repeats that the sink may send.
    has_sequences: bool,
    /// With a chain, `config` asks for schemas in any case, since the chain needs them.
    chain: Option<Arc<ChainSettings>>,
}

impl Debezium {
    fn new(mut config: DebeziumConfig, context: FormatContext) -> Result<Self, String> {
        let mut mapping_rules = Vec::new();
        if let Some(mappings) = context.mappings {
            mappings.require_only_choices()?;
            mapping_rules = mappings.column_rules();
        }
        let added = match &config.flatten {
            Some(flatten) => AddedFields::new(flatten, context.source.fields, context.database.is_some())?,
            None => AddedFields::default(),
        };
        config.validate()?;
        if context.needs_sequences
            && let Some(flatten) = &config.flatten
        {
            flatten.validate_for_values_alone(&added)?;
        }
        let chain = config.chain()?.map(Arc::new);
        if chain.is_some() && context.needs_sequences {
            return Err(
                "this sink takes plain JSON; remove format.encoding, format.key_encoding and format.transforms".into(),
            );
        }
        config.key_schemas |= chain.is_some();
        config.value_schemas |= chain.is_some();
        Ok(Self(Arc::new(Settings {
            chain,
            prefix: config.topic_prefix.as_deref().unwrap_or(context.pipeline).to_owned(),
            connector: config
                .connector
                .map_or(context.source.connector, |named| named.as_str()),
            source_fields: context.source.fields,
            database: context.database.map(Into::into),
            rules: Arc::new(Rules::new(config.rules(), mapping_rules)),
            has_sequences: context.needs_sequences,
            config,
            added,
        })))
    }
}

impl Settings {
    fn destination(&self, table: &TableName, shard: &str) -> Destination {
        routing::destination(&self.prefix, &self.config, table, shard)
    }

    fn route(&self, table: &TableName) -> Route {
        // The shard can show only in keys.
        self.destination(table, "").route(table)
    }

    fn plan(&self, shard: &str, table: &TableSchema) -> Result<Plan> {
        Plan::new(self, shard, table, self.destination(&table.name, shard))
    }

    fn plain_avro(&self) -> Option<&Arc<Registry>> {
        self.chain.as_ref()?.plain_avro()
    }

    fn schema_name(&self, topic: &str, suffix: &str) -> String {
        let name = format!("{topic}.{suffix}");
        if self.config.avro_names {
            legal_name(&name, true)
        } else {
            name
        }
    }

    #[inline]
    fn skips(&self, operation: Operation) -> bool {
        self.config.skip.0.contains(&operation)
    }
}

#[async_trait]
impl Format for Debezium {
    fn encoder(&self, shard: &str) -> Box<dyn Encoder> {
        Box::new(TaskEncoder::new(self.0.clone(), shard))
    }

    fn requirements(&self) -> Requirements {
        let DebeziumConfig {
            transactions,
            schema_changes,
            heartbeat_interval,
            ..
        } = self.0.config;
        let every_row_copied = self.0.skips(Operation::Update) || self.0.skips(Operation::Insert);
        let drops_deletes = self
            .0
            .config
            .flatten
            .as_ref()
            .is_some_and(|it| it.deletes == config::Deletes::Drop);
        let may_drop = self.0.config.transforms.iter().any(Transform::may_drop_changes);
        let every_row_copied = every_row_copied || may_drop;
        Requirements {
            defaults: self.0.config.encoding == Encoding::Avro,
            transactions,
            statements: schema_changes,
            heartbeat: heartbeat_interval,
            every_row_copied,
            exact_unsigned_bigints: self.0.config.unsigned_bigints == config::UnsignedBigints::Precise,
            announces_truncates: !self.0.skips(Operation::Truncate),
            events_only: every_row_copied || self.0.skips(Operation::Delete) || drops_deletes,
            ..Requirements::default()
        }
    }

    async fn check(&self) -> Vec<Finding> {
        let Some(registry) = self.0.chain.as_ref().and_then(|chain| chain.registry.as_ref()) else {
            return Vec::new();
        };
        vec![match registry.check().await {
            Ok(()) => Finding::ok("format", "the schema registry answers"),
            Err(error) => Finding::fail("format", error),
        }]
    }

    fn route(&self, table: &TableName) -> Route {
        self.0.route(table)
    }

    fn has_routes(&self) -> bool {
        !self.0.config.routes.is_empty()
    }

    fn source_name(&self) -> Option<&str> {
        Some(&self.0.prefix)
    }

    fn table_of(&self, record: StoredRecord) -> Option<TableName> {
        let json = record.value.and_then(|value| self.value_as_json(value));
        let value = json.as_deref().or(record.value);
        tailrace_format_json::table_of(StoredRecord { value, ..record })
    }

    fn value_as_json(&self, value: &[u8]) -> Option<Vec<u8>> {
        let (registry, mut json) = (self.0.chain.as_ref()?.registry.as_ref()?, Vec::new());
        let is_avro = avro_read_back::transcode(registry, value, false, &mut json).ok()?;
        is_avro.then_some(json)
    }

    fn shard_key(&self) -> &ShardKey {
        &self.0.config.shard_key_field
    }

    fn with_shard_field(&self, field: &str) -> Option<Arc<dyn Format>> {
        if *self.shard_key() != ShardKey::Unchosen {
            return None;
        }
        let mut settings = Settings::clone(&self.0);
        settings.config.shard_key_field = ShardKey::Field(field.into());
        Some(Arc::new(Self(settings.into())))
    }

    fn offline(&self) -> Option<Arc<dyn Format>> {
        let mut chain = ChainSettings::clone(self.0.chain.as_ref()?);
        chain.registry = Some(Arc::new(chain.registry?.offline()));
        let mut settings = Settings::clone(&self.0);
        settings.chain = Some(chain.into());
        Some(Arc::new(Self(settings.into())))
    }

    fn key_layout(&self) -> Result<String> {
        let Settings { prefix, config, .. } = &*self.0;
        let keys = config.keys.iter().map(|rule| {
            let tables = Vec::from_iter(rule.tables.iter().map(|pattern| pattern.text()));
            json!([tables, rule.columns])
        });
        let hashes = config.hash.iter().filter(|_| !config.unmasked_keys).map(|rule| {
            let columns = Vec::from_iter(rule.columns.iter().map(|pattern| pattern.text()));
            Ok(json!([
                columns,
                rule.algorithm,
                rule.input,
                rule.salt.reveal("format.hash.salt")?
            ]))
        });
        let mut layout = json!({
            "prefix": prefix,
            "shard_field": config.shard_key_field.field(),
            "schemas": self.0.chain.as_ref().map_or(config.key_schemas, |chain| chain.encodings[0].1),
            "modes": [config.decimals, config.unsigned_bigints, config.times, config.binary],
            "keys": Vec::from_iter(keys),
            "hashes": hashes.collect::<Result<Vec<_>>>()?,
            "routes": Vec::from_iter(config.routes.iter().map(|rule| rule.layout())),
        });
        // Settings at their defaults are left out, so that a layout keeps the name that it is stored under.
        if config.encodings()[0] != Encoding::Json || config.avro_names || config.delimiter() != "." {
            layout["more"] = json!([config.encodings()[0], config.avro_names, config.delimiter()]);
        }
        Ok(key_layout_name(&layout))
    }

    fn rules(&self) -> &Arc<Rules> {
        &self.0.rules
    }

    fn applies_masks(&self) -> bool {
        true
    }

    fn unmasks_keys(&self) -> bool {
        self.0.config.unmasked_keys
    }

    fn key_strategy(&self, table: &TableSchema) -> Result<KeyStrategy> {
        // Transforms may choose other topics, so the table's own need not exist.
        let route = Some(self.0.plan("", table)?.route).filter(|_| self.0.config.transforms.is_empty());
        let key = plan::key_columns(&self.0.config, table)?;
        let key_strategy = if key.is_empty() {
            KeyStrategy::shared("the table's name, as it has no key")
        } else {
            KeyStrategy::of_columns(table, &key)
        };
        // A change of key is a delete and an insert, which need no order where a sink keeps rows by their keys.
        Ok(KeyStrategy {
            route,
            is_unsteady: key_strategy.is_unsteady && self.0.has_sequences,
            ..key_strategy
        })
    }

    fn omits(&self, table: &TableName, column: &str) -> bool {
        let Settings { config, rules, .. } = &*self.0;
        if column.is_empty() {
            return rules.may_leave_out_columns(table);
        }
        let mut custom_key = config.key_rule(table).into_iter().flat_map(|rule| &rule.columns);
        rules.excludes(table, &Aliases::default(), column)
            && !custom_key.any(|name| name.to_lowercase() == column.to_lowercase())
    }

    fn loss_in_values_alone(&self) -> Option<Error> {
        let flatten = self.0.config.flatten.as_ref()?;
        if flatten.deletes != config::Deletes::Tombstone {
            return None;
        }
        let cause = "a flattened delete is only a tombstone, which has no value, so deletes will not show";
        Some(Error::new(
            ErrorKind::Config,
            cause,
            "Set format.flatten.deletes = \"rewrite\".",
        ))
    }

    fn read_back(&self) -> Option<Arc<dyn ReadBack>> {
        let is_readable = self.0.chain.is_none() || self.0.plain_avro().is_some();
        is_readable.then(|| Arc::new(DebeziumReadBack(self.0.clone())) as _)
    }
}
