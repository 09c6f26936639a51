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

use crate::error::surviving_panics;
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

    /// Applies every plan that waits. If a table fails the others are still committed, but the plans stay.
    pub async fn commit(&mut self) -> Result<()> {
        let pending = self.station.plans.pending(true).await?;
        let mut by_table = BTreeMap::<_, Vec<_>>::new();
        let folder = if pending.plans.is_empty() { None } else { self.station.lake.folder_id().await? };
        for plan in &pending.plans {
            let parsed = Plan::parse(&plan.body)?;
            if parsed.folder.zip(folder.as_ref()).is_some_and(|(theirs, ours)| theirs != *ours) {
                let fix =
                    "Mount one shared folder on every node. If it was emptied, delete the pipeline and apply it again.";
                return Err(Error::passing("a node wrote to another warehouse than this node finds at that path", fix));
            }
            for table in parsed.tables {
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

        let Some(last) = pending.plans.last() else {
            self.station.note_applied(pending.applied);
            return Ok(());
        };
        self.station.plans.applied(&pending.series, last.number).await?;
        let files = by_table.values().flatten().flat_map(|(_, plan)| &plan.files);
        let keys = files.filter(|file| file.partition.is_none()).map(|file| file.location.clone());
        // What is left is removed as an orphan.
        let _ = self.station.lake.store.remove_all(keys.collect()).await;
        self.station.note_applied(last.number);
        Ok(())
    }

    pub async fn keep_up(&mut self) {
        let (mut jobs, plans) = (Vec::new(), &self.station.plans);
        for (name, keeper) in &mut self.keepers {
            // A former committer that wakes finds files gone that its successor expired; that is no fault of the table's.
            let warn = move |error: Error| match plans.duty().commits {
                true => tracing::warn!("upkeep of table {name} will be tried again: {error}. {}", error.fix),
                false => tracing::info!("upkeep of table {name} is left to the next committer: {error}"),
            };
            jobs.push(surviving_panics(keeper.keep_up()).map(move |outcome| outcome.unwrap_or_else(warn)).boxed());
        }
        stream::iter(jobs).buffer_unordered(TABLES_AT_ONCE).boxed().collect::<()>().await;
    }
}
