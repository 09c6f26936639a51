//! A batch's tables are converted one after another, and each may first have to ask the catalog. This module asks for
//! all of them at once beforehand, so that the conversion finds the answers in the caches.

use std::collections::HashMap;

use futures_util::{FutureExt, StreamExt, stream};
use tailrace_change::{Batch, ControlEvent, TableName, TableSchema};

use super::TaskWriter;
use crate::error::TableError;
use crate::routing::TableRoute;
use crate::schema::ColumnLineage;

const TABLES_AT_ONCE: usize = 16;

impl TaskWriter {
    /// Only what the conversion is sure to ask is asked, since that may create a table or add a field. So an error can be
    /// ignored here: the conversion meets it again.
    pub(super) async fn prefetch_layouts(&self, batch: &Batch) {
        let warehouse = &self.shared.warehouse;
        // Where tables are merged, the order of the fields would depend on which answer came first.
        if batch.tables.len() < 2 || warehouse.router.merges() || !batch.events.iter().all(|(_, it)| keeps_layouts(it))
        {
            return;
        }
        let mut stale = Vec::new();
        for (index, source) in batch.tables.iter().enumerate() {
            let routes = warehouse.router.routes(&source.name);
            let is_stale = |target: &TableName| {
                !self
                    .shared
                    .layout_cache
                    .is_fresh(target, warehouse.config.commit_interval)
            };
            stale.extend(
                routes
                    .iter()
                    .filter_map(TableRoute::fixed)
                    .filter(is_stale)
                    .map(|target| (index, target)),
            );
        }
        if stale.is_empty() {
            return;
        }
        let is_plain = self.plain_tables(batch);
        let mut fetches = Vec::new();
        for (index, target) in stale.into_iter().filter(|(index, _)| is_plain[*index]) {
            fetches.push(self.fetch(&batch.tables[index], target).map(drop).boxed());
        }
        stream::iter(fetches)
            .buffer_unordered(TABLES_AT_ONCE)
            .boxed()
            .collect::<()>()
            .await;
    }

    /// This method says of each table whether it has changes in one version only, and no DDL that is still to be followed.
    fn plain_tables(&self, batch: &Batch) -> Vec<bool> {
        let mut has_changes = vec![false; batch.tables.len()];
        for change in &batch.changes {
            has_changes[change.table as usize] = true;
        }
        let mut versions = HashMap::<_, usize>::new();
        for table in &batch.tables {
            *versions.entry(&table.name).or_default() += 1;
        }
        let is_plain = |table: &TableSchema| {
            let state = self.state.tables.get(&table.name.to_string());
            versions[&table.name] == 1
                && !table.columns.is_empty()
                && table.refusal.is_none()
                && state.is_none_or(|state| state.parked.is_none() && state.lineage.is_empty())
        };
        let tables = batch.tables.iter().zip(has_changes);
        tables
            .map(|(table, has_changes)| has_changes && is_plain(table))
            .collect()
    }

    async fn fetch(&self, source: &TableSchema, target: TableName) -> Result<(), TableError> {
        let (layout, _) = self
            .layout_of(source, &target, &ColumnLineage::default(), false)
            .await?;
        if self.state.target_ids.get(&source.name, &target).is_none() && self.shared.watch.last(&target).seen.is_none()
        {
            self.shared.observe_table(&layout.name).await?;
        }
        Ok(())
    }
}

fn keeps_layouts(event: &ControlEvent) -> bool {
    matches!(
        event,
        ControlEvent::Begin { .. } | ControlEvent::Commit { .. } | ControlEvent::Heartbeat
    )
}
