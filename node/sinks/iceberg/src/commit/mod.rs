//! The committer's side: one node for each pipeline turns the cluster's plans into snapshots.
//!
//! Plans are numbered, and a table's property holds the last that it has. A commit asserts the snapshot that it was
//! worked out from, so replaying a plan, or a former committer that wakes, changes nothing twice.

mod compaction;
pub mod deletes;
mod index;
mod keeper;
pub mod listing;
mod mirror;
mod snapshot;
mod sweep;
mod tiers;

use std::collections::BTreeMap;
use std::sync::Arc;

use futures_util::{FutureExt, StreamExt, stream};
use index::Shelf;
use keeper::Keeper;
use tailrace_change::{Error, Result, TableName};

use crate::plan::Plan;
use crate::write::Station;

const TABLES_AT_ONCE: usize = 4;

pub struct Committer {
    station: Arc<Station>,
    shelf: Option<Arc<Shelf>>,
    keepers: BTreeMap<TableName, Keeper>,
}

impl Committer {
    pub fn new(station: Arc<Station>) -> Self {
        Self { station, shelf: None, keepers: BTreeMap::new() }
    }

    /// Frees the caches, once another node commits.
    pub fn resign(&mut self) {
        *self = Self::new(self.station.clone());
    }

    /// Applies every plan that waits. A table that fails holds up no other, but its plans stay.
    pub async fn commit(&mut self) -> Result<()> {
        let pending = self.station.plans.pending(true).await?;
        let mut by_table = BTreeMap::<_, Vec<_>>::new();
        for plan in &pending.plans {
            for table in Plan::parse(&plan.body)?.tables {
                by_table.entry(table.name.clone()).or_default().push((plan, table));
            }
        }
        for name in by_table.keys().filter(|name| !self.keepers.contains_key(name)).cloned().collect::<Vec<_>>() {
            let shelf = self.shelf.take().map_or_else(|| Shelf::new(&self.station.lake.scratch), Ok)?;
            let keeper = Keeper::new(self.station.clone(), name.clone(), self.shelf.insert(shelf).clone());
            self.keepers.insert(name, keeper);
        }
        let mut commits = Vec::new();
        for (name, keeper) in &mut self.keepers {
            let about = move |error: Error| error.about(format_args!("table {name}"));
            commits
                .extend(by_table.get(name).map(|plans| keeper.apply(plans).map(move |it| it.map_err(about)).boxed()));
        }
        let outcomes: Vec<_> = stream::iter(commits).buffer_unordered(TABLES_AT_ONCE).boxed().collect().await;
        outcomes.into_iter().collect::<Result<()>>()?;

        let Some(last) = pending.plans.last() else { return Ok(self.station.note_applied(pending.applied)) };
        self.station.plans.applied(&pending.series, last.number).await?;
        let files = by_table.values().flatten().flat_map(|(_, plan)| &plan.files);
        let keys = files.filter(|file| file.partition.is_none()).map(|file| file.location.clone());
        // What is left is removed as an orphan.
        let _ = self.station.lake.store.remove_all(keys.collect()).await;
        self.station.note_applied(last.number);
        Ok(())
    }

    pub async fn keep_up(&mut self) {
        let mut jobs = Vec::new();
        for (name, keeper) in &mut self.keepers {
            let warn = move |error: Error| {
                tracing::warn!("upkeep of table {name} will be tried again: {error}. {}", error.fix)
            };
            jobs.push(keeper.keep_up().map(move |outcome| outcome.unwrap_or_else(warn)).boxed());
        }
        stream::iter(jobs).buffer_unordered(TABLES_AT_ONCE).boxed().collect::<()>().await;
    }
}
