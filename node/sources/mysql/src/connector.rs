use std::sync::Arc;

use serde_json::{Value, json};
use tailrace_change::Demands;
use tailrace_connector::{Source, SourceConnector, SourceType};

use crate::config::{MysqlConfig, Role};
use crate::{MysqlSource, position, start};

impl SourceType for MysqlConfig {
    const TYPE: &'static str = "mysql";

    fn prepare(mut self, demands: Demands) -> Result<Self, String> {
        self.needs_keys = demands.needs_keys;
        self.omitted = demands.omitted;
        self.hidden_keys = Some(demands.hidden_keys);
        if let Some([included, excluded]) = demands.mapped {
            if !self.tables.is_empty() {
                return Err("[table_mappings] chooses the tables; remove source.tables".into());
            }
            self.tables.extend(included.into_iter().map(Into::into));
            self.exclude_tables.extend(excluded.into_iter().map(Into::into));
        }
        if let Some(most) = demands.tables_at_once {
            self.copy.connections = self.copy.connections.min(most);
        }
        self.validate().map(|()| self)
    }

    fn connect_offsets(_: &str, position: &str, prefix: &str) -> Result<Vec<Value>, String> {
        Ok(vec![json!({ "partition": { "server": prefix }, "offset": start::connect_offset(position)? })])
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

    fn parse_reset(&self, text: &str) -> Result<String, String> {
        position::parse_reset(text)
    }
}
