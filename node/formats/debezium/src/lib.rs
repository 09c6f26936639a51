//! This crate writes Debezium's records, as its JSON converter and its common transforms give them.
//!
//! The settings are compiled into a [`plan`] for each version of a table. The [`encoder`] turns changes into events,
//! and a [`layout`] writes each as records. The [`source_block`] shows the fields that the pipeline's source declares.
//! [`read_back`] compares stored records with rows.

mod column_mask;
mod config;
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

pub use config::DebeziumConfig;
use config::Operation;
use encoder::TaskEncoder;
use metadata::AddedFields;
use plan::Plan;
use read_back::DebeziumReadBack;
use routing::Destination;
use serde_json::json;
use tailrace_change::{Aliases, Error, ErrorKind, Result, SourceField, TableName, TableSchema};
use tailrace_columns::{Matcher, Rules};
use tailrace_connector::format::{Encoder, KeyStrategy, ReadBack, Route, ShardKey, StoredRecord, key_layout_name};
use tailrace_connector::{Format, FormatContext, FormatType, Requirements};

impl FormatType for DebeziumConfig {
    const TYPE: &'static str = "debezium";
    const KEY_SETTINGS: &'static [&'static str] =
        &["shardkeyfield", "keyschemas", "unmaskedkeys", "topicprefix", "routes"];
    const HARMLESS_SETTINGS: &'static [&'static str] = &[
        "heartbeatinterval",
        "transactions",
        "schemachanges",
        "tombstones",
        "connector",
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
}

impl Debezium {
    fn new(config: DebeziumConfig, context: FormatContext) -> Result<Self, String> {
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
        Ok(Self(Arc::new(Settings {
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
        routing::destination(&self.prefix, &self.config.routes, table, shard)
    }

    fn route(&self, table: &TableName) -> Route {
        // The shard can show only in keys.
        self.destination(table, "").route(table)
    }

    fn plan(&self, shard: &str, table: &TableSchema) -> Result<Plan> {
        Plan::new(self, shard, table, self.destination(&table.name, shard))
    }

    #[inline]
    fn skips(&self, operation: Operation) -> bool {
        self.config.skip.0.contains(&operation)
    }
}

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
        Requirements {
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
        tailrace_format_json::table_of(record)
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
        Ok(key_layout_name(&json!({
            "prefix": prefix,
            "shard_field": config.shard_key_field.field(),
            "schemas": config.key_schemas,
            "modes": [config.decimals, config.unsigned_bigints, config.times, config.binary],
            "keys": Vec::from_iter(keys),
            "hashes": hashes.collect::<Result<Vec<_>>>()?,
            "routes": Vec::from_iter(config.routes.iter().map(|rule| rule.layout())),
        })))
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
        let route = Some(self.0.plan("", table)?.route);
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
        Some(Arc::new(DebeziumReadBack(self.0.clone())))
    }
}
