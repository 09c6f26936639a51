//! Some columns decide where a row is stored, so no rule may leave them out or mask them.

use tailrace_change::{TableName, TableSchema};

use crate::IcebergConfig;
use crate::routing::{Router, TableRoute};

pub struct KeyColumns {
    config: IcebergConfig,
    router: Router,
}

impl KeyColumns {
    pub fn new(config: &IcebergConfig) -> Result<Self, String> {
        Ok(Self {
            config: config.clone(),
            router: Router::new(config)?,
        })
    }

    /// This method returns the columns of each target's key, and those that routes look at.
    pub fn of(&self, source: &TableSchema) -> Vec<usize> {
        let mut columns = Vec::new();
        for table_route in self.router.routes(&source.name) {
            let (target, is_fixed) = match &table_route {
                TableRoute::Always(target) => (target.clone(), true),
                TableRoute::ByValue {
                    field, database, table, ..
                } => {
                    columns.extend(source.column_named(field));
                    (TableName::new(database, table), table_route.fixed().is_some())
                }
            };
            let named = |names: &[String]| Vec::from_iter(names.iter().filter_map(|name| source.column_named(name)));
            columns.extend(self.config.key(&target).map_or_else(|| source.key.clone(), named));
            // A value may name any table, and so any of the keys that the file gives.
            if !is_fixed {
                columns.extend(self.config.custom_keys().flat_map(named));
            }
        }
        columns
    }
}
