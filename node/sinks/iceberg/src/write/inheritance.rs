//! A shard that replaces others takes on their states and their mappings, so that its rows follow theirs and land in
//! the same fields.

use std::sync::Arc;
use std::time::Instant;

use tailrace_change::Result;
use tailrace_connector::Inherited;

use super::mappings::ShardMappings;
use super::pending_files::PlanItem;
use super::{ShardState, TaskWriter};
use crate::schema::Mappings;

impl TaskWriter {
    pub(super) async fn inherit_state(&mut self, predecessors: &[Inherited]) -> Result<()> {
        let shared = self.shared.clone();
        for (number, predecessor) in predecessors.iter().enumerate() {
            let (state, _) = ShardState::resume(&shared.warehouse.config, Some(predecessor.checkpoint.clone()))?;
            // A mirror keeps the highest sequence of each key, and the nodes' clocks may differ.
            let sequence = self.state.sequence.max(state.sequence);
            let splits = state.splits.clone();
            self.splits.edit(|own| own.extend(splits));
            if number == 0 && predecessor.shard != self.token.shard {
                let folder = self.state.folder.take();
                self.state = state;
                self.state.folder = folder;
                self.inherit_mappings(&predecessor.shard).await?;
            } else {
                self.state.join(state);
            }
            self.state.sequence = sequence;
        }
        shared.tasks.park(&self.token.shard, self.state.parked());
        Ok(())
    }

    /// The mappings are reported with the first checkpoint, so a table that stays quiet has them too.
    async fn inherit_mappings(&mut self, predecessor: &str) -> Result<()> {
        let shared = self.shared.clone();
        let read = Instant::now();
        let queued = ShardMappings::resume(predecessor, &*shared.queue(|asked| asked >= read).await?);
        for source in self.state.target_ids.sources() {
            let name = source.to_string();
            for target in self.targets(&source, &shared.warehouse.router.routes(&source)) {
                let mut mapping = queued.known(&source, &target);
                if mapping.is_none()
                    && let Some(table) = shared.warehouse.catalog.load(&target).await?
                {
                    mapping = Mappings::of(&table)?.get(predecessor, &name).cloned().map(Arc::new);
                }
                let Some(mapping) = mapping else { continue };
                self.mappings.keep(&source, &target, mapping.clone());
                self.reports.push(PlanItem::Mapped {
                    name: target,
                    shard: self.token.shard.clone(),
                    source: name.clone(),
                    mapping,
                });
            }
        }
        Ok(())
    }
}
