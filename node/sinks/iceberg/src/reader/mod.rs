//! Reads the tables back, for repair and `tailrace verify`. Nothing is changed.

mod images;
mod scan;
mod survey;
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
use crate::lake::Lake;
use crate::routing::Way;

pub struct IcebergContents {
    lake: Arc<Lake>,
    plans: Arc<dyn CommitQueue>,
}

impl IcebergContents {
    pub fn new(config: IcebergConfig, plans: Arc<dyn CommitQueue>, scratch: PathBuf) -> Result<Self> {
        Ok(Self { lake: Arc::new(Lake::open(config, scratch)?), plans })
    }
}

#[async_trait]
impl SinkReader for IcebergContents {
    async fn checkpoints(&self, shards: Vec<String>) -> Result<HashMap<String, String>> {
        let mut checkpoints = HashMap::new();
        for shard in shards {
            if let Some(checkpoint) = self.plans.checkpoint(&shard).await? {
checkpoints.insert(shard, checkpoint);
}
        }
        let last = self.plans.pending(false).await?.last;
let interval = self.lake.config.commit_interval;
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
        let name = |way: Way| match way {
            Way::Always(target) => target.to_string(),
            Way::ByValue { database, table, .. } => format!("{database}.{table}"),
        };
        let names: BTreeSet<_> = self.lake.router.ways(table).into_iter().map(name).collect();
        if names.is_empty() { table.to_string() } else { Vec::from_iter(names).join(", ") }
    }

    fn deletes_by_source_key(&self, table: &TableSchema) -> bool {
        let is_within_key = |name: &String| table.column_named(name).is_some_and(|index| table.key.contains(&index));
        self.lake.router.ways(&table.name).iter().all(|way| match way {
            Way::Always(target) => self.lake.config.key(target).is_none_or(|key| key.iter().all(is_within_key)),
            Way::ByValue { .. } => false,
        })
    }

    async fn view(&self, parts: Vec<ShardTable>) -> Result<Arc<dyn SinkView>> {
        Ok(Arc::new(View::new(self.lake.clone(), self.plans.clone(), parts).await))
    }
}
