//! This module reads a pipeline's topics back, for repair and `verify`.

mod page;
mod view;

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, OnceLock};

use async_trait::async_trait;
use tailrace_change::{Result, TableName, TableSchema};
use tailrace_connector::Format;
use tailrace_connector::format::{ReadBack, ShardKey};
use tailrace_connector::{ShardTable, SinkReader, SinkView};
use view::View;

use crate::KafkaConfig;
use crate::checkpoints::Checkpoints;
use crate::client::Clients;
use crate::layout::KeyLayout;

pub struct KafkaReader {
    clients: Arc<Clients>,
    checkpoints: Checkpoints,
    format: Arc<dyn Format>,
    read_back: Arc<dyn ReadBack>,
    only_shard: Option<String>,
    /// Once a layout is stored, only an edit changes what it means, and an edit makes a new reader.
    stored_layout: OnceLock<KeyLayout>,
}

impl KafkaReader {
    /// This function returns `None` if the format's records give no rows back. `only_shard` is set if the pipeline's
    /// file lists just one.
    pub fn new(pipeline: &str, config: KafkaConfig, format: Arc<dyn Format>, only_shard: Option<&str>) -> Option<Self> {
        let clients = Clients::new(pipeline, config);
        Some(Self {
            checkpoints: Checkpoints::new(clients.clone()),
            clients,
            read_back: format.read_back()?,
            format,
            only_shard: only_shard.map(String::from),
            stored_layout: OnceLock::new(),
        })
    }

    async fn read_checkpoints(&self, shards: HashSet<String>) -> Result<HashMap<String, String>> {
        let found = self.checkpoints.read(shards.clone(), None).await?;
        if let Some(layout) = found.layout()? {
            self.stored_layout.get_or_init(|| layout);
        }
        Ok(shards
            .iter()
            .filter_map(|shard| Some((shard.clone(), found.checkpoint(shard)?.to_owned())))
            .collect())
    }
}

#[async_trait]
impl SinkReader for KafkaReader {
    async fn checkpoints(&self, shards: Vec<String>) -> Result<HashMap<String, String>> {
        self.read_checkpoints(shards.into_iter().collect()).await
    }

    fn place(&self, table: &TableName) -> String {
        format!("topic {}", self.format.route(table).topic)
    }

    fn deletes_by_source_key(&self, table: &TableSchema) -> bool {
        self.read_back.deletes_by_source_key(table)
    }

    async fn view(&self, parts: Vec<ShardTable>) -> Result<Arc<dyn SinkView>> {
        let choice = self.format.shard_key();
        if *choice == ShardKey::Unchosen && self.stored_layout.get().is_none() {
            self.read_checkpoints(HashSet::new()).await?;
        }
        let layout = KeyLayout::decide(choice, self.only_shard.is_some(), self.stored_layout.get().cloned())?;
        let read_back = layout
            .apply_to(&self.format)
            .read_back()
            .unwrap_or_else(|| self.read_back.clone());
        Ok(Arc::new(
            View::open(
                self.clients.clone(),
                self.format.clone(),
                read_back,
                parts,
                self.only_shard.clone(),
            )
            .await?,
        ))
    }
}
