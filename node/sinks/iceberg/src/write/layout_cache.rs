//! A node's tasks share their layouts, so that a thousand shards ask the catalog once.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tailrace_change::{Column, Result, TableName};

use crate::error::TableError;
use crate::schema::{Binding, Layout, Mapping, Mappings};

#[derive(Default)]
pub struct LayoutCache {
    targets: Mutex<HashMap<TableName, Arc<tokio::sync::Mutex<CachedTable>>>>,
    /// The map holds the data folder of each table that has been bound.
    folders: Mutex<HashMap<TableName, String>>,
}

#[derive(Default)]
struct CachedTable {
    known: Vec<CachedLayout>,
    /// The table had these mappings when it was asked at this time.
    recorded: Option<(Instant, Arc<Mappings>)>,
}

struct CachedLayout {
    columns: Vec<Column>,
    key: Vec<usize>,
    keeps_required: bool,
    /// A shard may use the layout if it has one of these mappings.
    follows: Vec<Option<Mapping>>,
    since: Instant,
    layout: Arc<Layout>,
}

impl CachedLayout {
    fn serves(&self, binding: &Binding) -> bool {
        let Binding {
            source,
            lineage,
            previous,
            keeps_required,
            ..
        } = *binding;
        lineage.is_empty()
            && self.columns == source.columns
            && self.key == source.key
            && self.keeps_required == keeps_required
            && self.follows.iter().any(|mapping| mapping.as_ref() == previous)
    }
}

impl LayoutCache {
    fn of(&self, target: &TableName) -> Arc<tokio::sync::Mutex<CachedTable>> {
        self.targets.lock().entry(target.clone()).or_default().clone()
    }

    /// A table that another task is just asking about counts as not fresh.
    pub fn is_fresh(&self, target: &TableName, interval: Duration) -> bool {
        let is_fresh = |known: &CachedLayout| known.since.elapsed() < interval;
        self.of(target)
            .try_lock()
            .is_ok_and(|cached| cached.known.iter().any(is_fresh))
    }

    /// A layout lasts for an interval, after which others' changes to the table are seen.
    pub async fn layout(&self, binding: &Binding<'_>) -> Result<Arc<Layout>, TableError> {
        let Binding {
            source,
            lineage,
            warehouse,
            previous,
            keeps_required,
            target,
            ..
        } = *binding;
        let of_target = self.of(target);
        let known = &mut of_target.lock().await.known;
        let is_fresh = |known: &CachedLayout| known.since.elapsed() < warehouse.config.commit_interval;
        if let Some(found) = known.iter().find(|it| is_fresh(it) && it.serves(binding)) {
            return Ok(found.layout.clone());
        }
        let layout = match (
            Box::pin(binding.establish()).await,
            known.iter_mut().find(|it| it.serves(binding)),
        ) {
            // Rows can be written while the catalog fails, and the committer then holds them for the table.
            (Err(TableError::Failed(error)), Some(outdated)) if !error.is_fatal() => {
                outdated.since = Instant::now();
                return Ok(outdated.layout.clone());
            }
            (established, _) => Arc::new(established?),
        };
        known.retain(|it| is_fresh(it) && lineage.is_empty());
        let mut follows = vec![Some((*layout.mapping).clone())];
        if lineage.is_empty() {
            follows.push(previous.cloned());
        }
        let columns = source.columns.clone();
        let key = source.key.clone();
        known.push(CachedLayout {
            columns,
            key,
            keeps_required,
            follows,
            since: Instant::now(),
            layout: layout.clone(),
        });
        self.folders.lock().insert(target.clone(), layout.folder.clone());
        Ok(layout)
    }

    /// This method returns the mappings that the table had at some time after `since`.
    pub async fn recorded(&self, binding: &Binding<'_>, since: Instant) -> Result<Arc<Mappings>, TableError> {
        let of_target = self.of(binding.target);
        let recorded = &mut of_target.lock().await.recorded;
        if let Some((_, mappings)) = recorded.as_ref().filter(|(asked, _)| *asked >= since) {
            return Ok(mappings.clone());
        }
        let asked = Instant::now();
        let table = Box::pin(binding.load_or_create()).await?;
        let mappings = Arc::new(Mappings::of(&table)?);
        *recorded = Some((asked, mappings.clone()));
        Ok(mappings)
    }

    /// This method returns a few other tables with their data folders, by which to tell one table's failure from an
    /// outage.
    pub fn others(&self, target: &TableName) -> Vec<(TableName, String)> {
        let folders = self.folders.lock();
        let others = folders.iter().filter(|(name, _)| *name != target);
        others
            .take(3)
            .map(|(name, folder)| (name.clone(), folder.clone()))
            .collect()
    }

    pub fn forget(&self, target: &TableName) {
        self.targets.lock().remove(target);
    }
}
