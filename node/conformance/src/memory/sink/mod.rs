//! A complete sink that mirrors tables in memory, exactly once. It is the example to follow for a new sink.
//!
//! This file registers the type. [`writer`] turns each batch into one transaction, and [`reader`] serves repair and
//! `verify`. [`store`] stands in for the server, so a real sink has a client in its place.

mod reader;
mod store;
mod values;
mod writer;

use std::sync::Arc;

use async_trait::async_trait;
use reader::MemoryReader;
use schemars::JsonSchema;
use serde::Deserialize;
pub use store::Store;
use tailrace_change::{Result, TableName};
use tailrace_connector::format::KeyStrategy;
use tailrace_connector::{
    Finding, PipelineInfo, Requirements, RunFolder, Sink, SinkCapabilities, SinkConnector, SinkContext, SinkReader,
    SinkType,
};
use tailrace_settings::{Secret, TypeKey};
use writer::MemorySink;

/// This struct reads `[sink]` with `type = "memory"`.
#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct MemorySinkConfig {
    #[serde(rename = "type")]
    _type: TypeKey,
    store: String,
    /// Its type alone keeps it from those who read the pipeline.
    #[serde(default)]
    password: Secret,
}

impl MemorySinkConfig {
    fn connect(&self) -> Result<Arc<Store>> {
        Store::connect(&self.store, &self.password.reveal("sink.password")?)
    }
}

impl SinkType for MemorySinkConfig {
    const TYPE: &'static str = "memory";
    const TAKES_RELAYED: bool = true;

    fn validate(&self) -> Result<(), String> {
        if self.store.is_empty() {
            return Err("sink.store is empty; give the store's address".into());
        }
        Ok(())
    }

    fn init(place: &str) -> Result<String, String> {
        Ok(format!("type = \"memory\"\nstore = {}", toml::Value::from(place)))
    }
}

#[async_trait]
impl SinkConnector for MemorySinkConfig {
    /// It names no format, so it takes rows. The store keeps the checkpoints, so `run` needs no data folder.
    fn capabilities(&self) -> SinkCapabilities {
        SinkCapabilities {
            run_folder: RunFolder::Temporary,
            ..SinkCapabilities::default()
        }
    }

    fn requirements(&self) -> Requirements {
        Requirements {
            mirrors: true,
            needs_keys: true,
            applies_truncates: true,
            merges_partial_rows: true,
            ..Requirements::default()
        }
    }

    async fn check(&self, _: &PipelineInfo, _: &[(TableName, KeyStrategy)]) -> Vec<Finding> {
        let finding = match self.connect() {
            Ok(_) => Finding::ok("sink", format!("store {} answers", self.store)),
            Err(error) => Finding::fail("sink", error),
        };
        vec![finding]
    }

    fn build(&self, context: &SinkContext) -> Result<Arc<dyn Sink>> {
        let cluster = context.coordinator.identity().cluster;
        Ok(Arc::new(MemorySink {
            config: self.clone(),
            cluster,
        }))
    }

    fn reader(&self, _: &SinkContext) -> Result<Option<Arc<dyn SinkReader>>> {
        Ok(Some(Arc::new(MemoryReader { config: self.clone() })))
    }
}
