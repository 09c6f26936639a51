//! A task keeps its mappings as of the last batch that it wrote.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use tailrace_change::{Result, TableName};

use super::SharedWriter;
use crate::error::TableError;
use crate::queue::PlanQueue;
use crate::schema::{Binding, Layout, Mapping};

#[derive(Default)]
pub struct ShardMappings {
    /// Mappings are found by source table and target.
    known: HashMap<(String, TableName), Arc<Mapping>>,
    /// The tables that are loaded after this time show all of the task's other mappings. A task that starts afresh
    /// has none.
    resumed: Option<Instant>,
}

impl ShardMappings {
    /// What waits in the queue is newer than what the tables show.
    pub fn resume(shard: &str, queue: &PlanQueue) -> Self {
        let mut known = HashMap::new();
        for table in queue.work.iter().map(|work| &work.table) {
            for group in &table.mappings {
                for (source, _) in group.shards.iter().filter(|(_, shards)| shards.contains(shard)) {
                    known.insert((source.clone(), table.name.clone()), Arc::new(group.mapping.clone()));
                }
            }
        }
        Self {
            known,
            resumed: Some(Instant::now()),
        }
    }

    /// This method returns the mapping by which the shard last wrote the binding's source to its target.
    pub async fn previous(
        &self,
        shared: &SharedWriter,
        shard: &str,
        binding: &Binding<'_>,
    ) -> Result<Option<Arc<Mapping>>, TableError> {
        let key = (binding.source.name.to_string(), binding.target.clone());
        match (self.known.get(&key), self.resumed) {
            (None, Some(resumed)) => {
                let recorded = shared.layout_cache.recorded(binding, resumed).await?;
                Ok(recorded.get(shard, &key.0).cloned().map(Arc::new))
            }
            (known, _) => Ok(known.cloned()),
        }
    }

    pub fn known(&self, source: &TableName, target: &TableName) -> Option<Arc<Mapping>> {
        self.known.get(&(source.to_string(), target.clone())).cloned()
    }

    /// The committer already has the previous mapping, so [`Self::set`] does not count it as new.
    pub fn keep(&mut self, source: &TableName, target: &TableName, previous: Arc<Mapping>) {
        self.known
            .entry((source.to_string(), target.clone()))
            .or_insert(previous);
    }

    /// This method returns whether the committer must be told.
    pub fn set(&mut self, source: &TableName, layout: &Layout) -> bool {
        let new = &layout.mapping;
        let old = self
            .known
            .insert((source.to_string(), layout.name.clone()), new.clone());
        old.is_none_or(|old| old.table != new.table || old.columns != new.columns)
    }
}
