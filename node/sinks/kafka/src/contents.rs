use std::collections::HashMap;
use std::sync::Arc;

use futures_util::{Stream, stream};
use tailrace_change::Result;
use tailrace_formats::Stored;

use crate::KafkaConfig;
use crate::checkpoints::Checkpoints;
use crate::client::Clients;

/// What a pipeline has committed, read without disturbing its writers.
pub struct KafkaContents(Arc<Clients>);

impl KafkaContents {
    pub fn new(pipeline: &str, config: KafkaConfig) -> Self {
        Self(Clients::new(pipeline, config))
    }

    pub async fn checkpoints(&self, shards: impl Iterator<Item = String>) -> Result<HashMap<String, String>> {
        Checkpoints::new(self.0.clone()).read(shards.collect()).await
    }

    /// A topic's records up to its present end, each key's in order.
    pub fn records(&self, topic: &str) -> impl Stream<Item = Result<Vec<Stored>>> + use<> {
        let mut pages = crate::reader::scan(&self.0, topic);
        let records = |page: crate::reader::Page| page.into_iter().map(|(_, _, record)| record).collect();
        stream::poll_fn(move |context| pages.poll_recv(context).map(|page| page.map(|page| page.map(records))))
    }
}
