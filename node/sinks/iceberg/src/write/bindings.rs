//! A node's layouts. Its tasks share them, so that a thousand shards ask the catalog once.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;
use tailrace_change::{Column, TableName};

use crate::error::Refusal;
use crate::schema::{Binding, Layout};

#[derive(Default)]
pub struct Bindings(Mutex<HashMap<TableName, Arc<tokio::sync::Mutex<Vec<Known>>>>>);

struct Known {
    columns: Vec<Column>,
    key: Vec<usize>,
    since: Instant,
    layout: Arc<Layout>,
}

impl Bindings {
    /// A layout lasts for an interval, after which others' changes to the table are seen.
    pub async fn layout(&self, binding: &Binding<'_>) -> Result<Arc<Layout>, Refusal> {
        let of_target = self.0.lock().entry(binding.target.clone()).or_default().clone();
        let mut known = of_target.lock().await;
        let Binding { source, lineage, lake, .. } = *binding;
        known.retain(|it| it.since.elapsed() < lake.config.commit_interval && lineage.is_empty());
        if let Some(found) = known.iter().find(|it| it.columns == source.columns && it.key == source.key) {
            return Ok(found.layout.clone());
        }
        let layout = Arc::new(Box::pin(binding.establish()).await?);
        let (columns, key) = (source.columns.clone(), source.key.clone());
        known.push(Known { columns, key, since: Instant::now(), layout: layout.clone() });
        Ok(layout)
    }

    pub fn forget(&self, target: &TableName) {
        self.0.lock().remove(target);
    }
}
