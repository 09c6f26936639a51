//! The MySQL source registers here: its settings, its fields, its URL form and its part of `tailrace init`.

mod fields;
mod from_url;
mod init;

use std::hash::Hash;
use std::sync::Arc;

pub(crate) use fields::add_source_values;
use serde_json::{Value, json};
use tailrace_change::SourceField;
use tailrace_connector::{Source, SourceConnector, SourceSetup, SourceType, UrlForm};
use xxhash_rust::xxh3::Xxh3Default;

use crate::config::{MysqlConfig, Role};
use crate::{MysqlSource, position, start};

impl SourceType for MysqlConfig {
    const TYPE: &'static str = "mysql";
    const FIELDS: &'static [SourceField] = fields::FIELDS;
    const URL: Option<UrlForm> = Some(UrlForm {
        schemes: &["mysql"],
        usage: from_url::USAGE,
        settings: from_url::settings,
        init: |url, requirements| Box::pin(init::draft(url, requirements)),
    });

    fn prepare(mut self, setup: SourceSetup) -> Result<Self, String> {
        let requirements = setup.requirements;
        self.needs_keys = requirements.needs_keys;
        self.replicates = requirements.replicates;
        self.wants_defaults = requirements.defaults;
        self.unused_columns = requirements.unused_columns.clone();
        if let Some(mapped) = &requirements.tables {
            if !self.tables.is_empty() {
                return Err("[table_mappings] chooses the tables; remove source.tables".into());
            }
            self.tables.extend_from_slice(&mapped.included);
            self.exclude_tables.extend_from_slice(&mapped.excluded);
        }
        if let Some(limit) = requirements.tables_at_once {
            self.copy.connections = self.copy.connections.min(limit);
        }
        self.validate()?;
        Ok(self)
    }

    fn connect_offsets(_: &str, position: &str, prefix: &str) -> Result<Vec<Value>, String> {
        Ok(vec![
            json!({ "partition": { "server": prefix }, "offset": start::connect_offset(position)? }),
        ])
    }
}

impl SourceConnector for MysqlConfig {
    fn source(self: Arc<Self>, _: &str) -> Arc<dyn Source> {
        Arc::new(MysqlSource::new(self))
    }

    fn primary(self: Arc<Self>, shard: &str) -> Arc<dyn Source> {
        let mut config = Arc::unwrap_or_clone(self);
        config.prefer = Role::Primary;
        Arc::new(config).source(shard)
    }

    /// The password is left out, since one account has the same in every pipeline that works.
    fn affinity(&self) -> Option<String> {
        let (mut hasher, tls) = (Xxh3Default::new(), format!("{:?}", self.tls));
        (&self.user, tls, self.heartbeat_interval, self.read_timeout).hash(&mut hasher);
        Some(format!("{:016x}", hasher.digest()))
    }

    fn parse_reset(&self, text: &str) -> Result<String, String> {
        position::parse_reset(text)
    }
}
