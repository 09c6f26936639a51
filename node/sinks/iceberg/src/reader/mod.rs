//! This module reads the tables back, for repair and `tailrace verify`. Nothing is changed.

mod row_hasher;
mod scan;
mod target;
mod view;

use std::collections::{BTreeSet, HashMap};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use tailrace_change::{Error, ErrorKind, Result, TableName, TableSchema};
use tailrace_connector::{CommitQueue, ShardTable, SinkReader, SinkView};
use view::View;

use crate::IcebergConfig;
use crate::routing::TableRoute;
use crate::warehouse::Warehouse;

pub struct IcebergReader {
    warehouse: Arc<Warehouse>,
    plans: Arc<dyn CommitQueue>,
}

impl IcebergReader {
    pub fn new(config: IcebergConfig, plans: Arc<dyn CommitQueue>, spill_dir: PathBuf) -> Result<Self> {
        Ok(Self {
            warehouse: Arc::new(Warehouse::open(config, spill_dir)?),
            plans,
        })
    }
}

#[async_trait]
impl SinkReader for IcebergReader {
    async fn checkpoints(&self, shards: Vec<String>) -> Result<HashMap<String, String>> {
        let mut checkpoints = HashMap::new();
        for shard in shards {
            if let Some(checkpoint) = self.plans.checkpoint(&shard).await? {
                checkpoints.insert(shard, checkpoint);
            }
        }
        let last = self.plans.pending(false).await?.last;
        let interval = self.warehouse.config.commit_interval;
        for _ in 0..100 {
            if self.plans.pending(false).await?.applied >= last {
                return Ok(checkpoints);
            }
            tokio::time::sleep((interval / 20).max(Duration::from_millis(200))).await;
        }
        Err(Error::new(
            ErrorKind::Unavailable,
            "its commits are behind",
            "See `tailrace status`, and verify once they are not.",
        ))
    }

    fn place(&self, table: &TableName) -> String {
        let name = |table_route: TableRoute| match table_route {
            TableRoute::Always(target) => target.to_string(),
            TableRoute::ByValue { database, table, .. } => format!("{database}.{table}"),
        };
        let names: BTreeSet<_> = self.warehouse.router.routes(table).into_iter().map(name).collect();
        if names.is_empty() {
            table.to_string()
        } else {
            Vec::from_iter(names).join(", ")
        }
    }

    fn deletes_by_source_key(&self, table: &TableSchema) -> bool {
        let is_within_key = |name: &String| table.column_named(name).is_some_and(|index| table.key.contains(&index));
        self.warehouse
            .router
            .routes(&table.name)
            .iter()
            .all(|table_route| match table_route {
                TableRoute::Always(target) => self
                    .warehouse
                    .config
                    .key(target)
                    .is_none_or(|key| key.iter().all(is_within_key)),
                TableRoute::ByValue { .. } => false,
            })
    }

    async fn view(&self, parts: Vec<ShardTable>) -> Result<Arc<dyn SinkView>> {
        Ok(Arc::new(
            View::new(self.warehouse.clone(), self.plans.clone(), parts).await,
        ))
    }
}
