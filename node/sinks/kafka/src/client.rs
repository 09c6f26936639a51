//! This module creates a pipeline's clients, and names its checkpoint topic.

use std::sync::Arc;

use tailrace_kafka::Connection;
pub use tailrace_kafka::{KafkaContext, REQUEST_TIMEOUT, blocking};

use crate::KafkaConfig;

pub struct Clients {
    connection: Connection,
    pub config: KafkaConfig,
    pub checkpoint_topic: String,
}

impl Clients {
    pub fn new(pipeline: &str, config: KafkaConfig) -> Arc<Self> {
        let checkpoint_topic = config
            .checkpoint_topic
            .clone()
            .unwrap_or(format!("_tailrace-checkpoints-{pipeline}"));
        let rights = format!(
            "Allow Describe and Write on the topics prefixed {pipeline}., and Describe, Read and Write on \
             {checkpoint_topic}. Allow Create too, or create them yourself."
        );
        Arc::new(Self {
            connection: Connection::new(pipeline, config.connection_config(), rights),
            config,
            checkpoint_topic,
        })
    }

    /// Pipelines may share a checkpoint topic. No pipeline's or shard's name holds a slash.
    pub fn checkpoint_key(&self, shard: &str) -> String {
        format!("{}/{shard}", self.pipeline)
    }
}

impl std::ops::Deref for Clients {
    type Target = Connection;

    fn deref(&self) -> &Connection {
        &self.connection
    }
}
