//! Each table has its own committer. All that it holds between commits is a cache.

mod delegated;
mod upkeep;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use futures_util::{FutureExt, StreamExt, TryStreamExt, stream};
use iceberg::TableUpdate;
use iceberg::spec::{DataFile, Literal, Struct, Type};
use tailrace_change::{Error, ErrorKind, Result, TableName};
use upkeep::Job;
use uuid::Uuid;

use super::columns::{self, Shards};
use super::compaction::Compacted;
use super::deletes::DeleteFileCache;
use super::held;
use super::held_copies::HeldCopies;
use super::index::IndexStore;
use super::manifest_cache::{LiveFile, ManifestCache};
use super::mirror::MirrorResolver;
use super::orphans::OrphanCandidates;
use super::snapshot::{CommitAttempt, SnapshotEdit};
use super::specs::partition_type;
use crate::catalog::LoadedTable;
use crate::error::{absent, cannot};
use crate::file_names::FileNames;
use crate::files::{ParquetFile, describe};
use crate::plan::{PlannedFile, TablePlan, TableWork, WorkList};
use crate::schema::is_schema_unchanged;
use crate::warehouse::Warehouse;
use crate::write::SharedWriter;

const ATTEMPTS: usize = 10;
const FOOTERS_AT_ONCE: usize = 32;

#[derive(PartialEq)]
enum Outcome {
    Applied,
    /// Several plans together would change no file.
    NoChange,
}

pub struct TableCommitter {
    shared: Arc<SharedWriter>,
    name: TableName,
    manifest_cache: ManifestCache,
    deletes: DeleteFileCache,
    mirror: MirrorResolver,
    compaction: Option<Job<Compacted>>,
    /// Something has been committed since compaction last found nothing to do.
    may_compact: bool,
    /// This job deletes the files of expired snapshots, and orphans.
    sweeping: Option<Job<Option<OrphanCandidates>>>,
    orphan_candidates: Option<OrphanCandidates>,
    swept: Option<Instant>,
    commits_since_sweep: i64,
    /// Another node did the last work, and so looks after the table.
    is_delegated: bool,
    /// The pipeline had these shards at the last search for fields to drop.
    shards: Option<Arc<Shards>>,
    /// Some fields stay only for shards that still use them.
    awaits_shards: bool,
    copies: HeldCopies,
    /// The catalog has not shown the table since this time.
    absent_since: Option<Instant>,
    /// The table's work has waited since this time.
    failing_since: Option<Instant>,
    /// The last work was offered to this table. Work for another of that name has been passed over.
    pub offered_to: Option<Uuid>,
}

/// With a series after it, this property holds the number of the last plan that the table has. Unlike a snapshot's
/// summary, it outlasts expiry.
pub const APPLIED: &str = "tailrace.applied.";

fn applied(table: &LoadedTable, series: &str) -> u64 {
    table
        .property(&format!("{APPLIED}{series}"))
        .and_then(|number| number.parse().ok())
        .unwrap_or(0)
}

fn may_delete_rows(plan: &TablePlan) -> bool {
    !plan.clears.is_empty() || plan.files.iter().any(|file| !file.identity.is_empty())
}

fn contended() -> Error {
    Error::new(
        ErrorKind::Unavailable,
        format!("it changed under each of {ATTEMPTS} commits"),
        "Have its other writers commit less often.",
    )
}

impl TableCommitter {
    pub fn new(shared: Arc<SharedWriter>, name: TableName, index_store: Arc<IndexStore>) -> Self {
        Self {
            shared,
            name,
            manifest_cache: ManifestCache::default(),
            deletes: DeleteFileCache::default(),
            mirror: MirrorResolver::new(index_store),
            compaction: None,
            may_compact: true,
            sweeping: None,
            orphan_candidates: None,
            swept: None,
            commits_since_sweep: 0,
            is_delegated: false,
            shards: None,
            awaits_shards: true,
            copies: HeldCopies::default(),
            absent_since: None,
            failing_since: None,
            offered_to: None,
        }
    }

    async fn load(&mut self) -> Result<Option<LoadedTable>> {
        let Some(table) = self.shared.warehouse.catalog.load(&self.name).await? else {
            self.absent_since.get_or_insert_with(Instant::now);
            return Ok(None);
        };
        self.absent_since = None;
        self.shared.require_ownership(&table).await?;
        table.require_writable()?;
        self.manifest_cache.update(&self.shared.warehouse.store, &table).await?;
        Ok(Some(table))
    }

    /// Work waits for a table that the catalog does not show, since it may still be there.
    async fn load_for_work(&mut self) -> Result<LoadedTable> {
        let table = self.load().await?.ok_or_else(|| absent(&self.name))?;
        if *self.offered_to.get_or_insert(table.metadata.uuid()) != table.metadata.uuid() {
            return Err(Error::new(
                ErrorKind::Interrupted,
                "it was replaced during a commit",
                "The commit is tried again.",
            ));
        }
        Ok(table)
    }

    /// This method says whether a field may have lost its last shard, though the table has had no changes.
    pub fn is_due(&self, shards: &Arc<Shards>) -> bool {
        self.awaits_shards && self.shards.as_ref() != Some(shards)
    }

    pub async fn apply(&mut self, lists: &[&WorkList], work: &[&TableWork], shards: &Arc<Shards>) -> Result<()> {
        self.offered_to = None;
        if !lists.is_empty() || !work.is_empty() {
            // Whoever does the work looks after the table.
            self.is_delegated = false;
        }
        let agreed = self.shared.watch.take_agreement(&self.name);
        let is_agreed = |since: Option<Instant>| since.is_some() && agreed > since;
        let mut outcome = self
            .apply_in_order(lists, work, shards, is_agreed(self.failing_since))
            .await;
        if is_agreed(self.absent_since) {
            tracing::warn!(
                "table {} is gone, as the operator has agreed, and so are the rows for it",
                self.name
            );
            self.absent_since = None;
            outcome = Ok(());
        }
        if outcome.is_ok() {
            self.failing_since = None;
        } else {
            self.failing_since.get_or_insert_with(Instant::now);
        }
        outcome
    }

    async fn apply_in_order(
        &mut self,
        lists: &[&WorkList],
        work: &[&TableWork],
        shards: &Arc<Shards>,
        skips_missing: bool,
    ) -> Result<()> {
        let warehouse = self.shared.warehouse.clone();
        self.follow_columns(work, shards).await?;
        for list in lists {
            let table = self.load_for_work().await?;
            let is_due = list
                .through
                .iter()
                .any(|(series, number)| *number > applied(&table, series));
            let is_skipped = skips_missing && held::is_given_up(&warehouse, &list.location).await?;
            if table.metadata.uuid() == list.uuid && is_due && !is_skipped {
                let listed = held::read_list(&warehouse, list).await?;
                self.apply_rows(&Vec::from_iter(&listed), skips_missing).await?;
            }
        }
        self.apply_rows(work, skips_missing).await
    }

    async fn apply_rows(&mut self, work: &[&TableWork], skips_missing: bool) -> Result<()> {
        let remaining;
        let mut plans = work.to_vec();
        if skips_missing {
            remaining = held::without_missing_files(&self.shared.warehouse, work).await?;
            plans = remaining.iter().collect();
        }
        plans.retain(|work| work.has_rows());
        if plans.is_empty() {
            return Ok(());
        }
        // Plans that cancel out would leave the branch where it is, and a late commit of the first could still land.
        if self.apply_together(&plans).await? == Outcome::NoChange {
            for plan in plans.chunks(1) {
                self.apply_together(plan).await?;
            }
        }
        Ok(())
    }

    /// No requirement guards a table's properties, so only the pipeline's committer records mappings in them.
    async fn follow_columns(&mut self, work: &[&TableWork], shards: &Arc<Shards>) -> Result<()> {
        if !self.is_due(shards) && work.iter().all(|it| it.table.mappings.is_empty()) {
            return Ok(());
        }
        let shared = self.shared.clone();
        for _ in 0..ATTEMPTS {
            let table = self.load_for_work().await?;
            let (mut updates, awaits_shards) =
                columns::follow(&shared.warehouse, &table, &self.manifest_cache, work, shards).await?;
            // A table that has had no rows yet must name its writer too.
            if !updates.is_empty() {
                let claim = shared.fence.claim(&table, &shared.names().await?.series);
                updates.extend(claim.map(|claim| TableUpdate::SetProperties {
                    updates: [claim].into(),
                }));
            }
            require_role(shared.plans.committer_role().commits)?;
            if updates.is_empty()
                || shared
                    .warehouse
                    .catalog
                    .commit(&table, is_schema_unchanged(&table), updates)
                    .await?
            {
                self.shards = Some(shards.clone());
                self.awaits_shards = awaits_shards;
                return Ok(());
            }
        }
        Err(contended())
    }

    /// Each attempt checks what the table has, finds the dead rows and commits, all from one load of it.
    async fn apply_together(&mut self, plans: &[&TableWork]) -> Result<Outcome> {
        let shared = self.shared.clone();
        let started = Instant::now();
        let warehouse = &*shared.warehouse;
        let names = shared.names().await?;
        for _ in 0..ATTEMPTS {
            let table = self.load_for_work().await?;
            let is_for_it = |plan: &TablePlan| table.metadata.uuid() == plan.uuid;
            let due: Vec<_> = plans
                .iter()
                .filter(|it| is_for_it(&it.table) && it.number > applied(&table, &it.series))
                .collect();
            let mut properties: HashMap<_, _> = due
                .iter()
                .map(|it| (format!("{APPLIED}{}", it.series), it.number.to_string()))
                .collect();
            properties.extend(shared.fence.claim(&table, &names.series));
            let due: Vec<_> = due.iter().map(|it| &it.table).collect();

            let planned: Vec<_> = due.iter().flat_map(|plan| &plan.files).collect();
            let added = self.manifest_entries(names, &table, &planned).await?;
            let mut edit = SnapshotEdit {
                added,
                properties,
                ..SnapshotEdit::default()
            };
            let attempt = CommitAttempt {
                warehouse,
                names,
                table: &table,
                manifest_cache: &self.manifest_cache,
            };
            if due.iter().copied().any(may_delete_rows) {
                let _turn = shared.resolving.acquire().await;
                let already = self.deletes.update(&warehouse.store, &self.manifest_cache).await?;
                let mut newly = self.mirror.resolve(&attempt, &due, &mut edit, &already).await?;
                newly.retain(|file, rows| {
                    if let Some(dead) = already.get(file) {
                        *rows -= dead;
                    }
                    !rows.is_empty()
                });
                self.deletes.record(&attempt, &mut edit, newly).await?;
            }
            if edit.added.is_empty() && edit.removed.is_empty() {
                if due.len() > 1 {
                    return Ok(Outcome::NoChange);
                }
                let is_awaited = !due.is_empty() && !shared.plans.committer_role().commits;
                if !is_awaited || delegated::record_applied(&attempt, edit).await? {
                    return Ok(Outcome::Applied);
                }
                continue;
            }
            if commit(&shared, &attempt, edit).await? {
                let files = self.manifest_cache.all_files().count();
                let ms = started.elapsed().as_millis();
                tracing::debug!(table = %self.name, files, ms, "committed");
                self.may_compact = true;
                self.commits_since_sweep += 1;
                self.copies.release(warehouse, planned).await;
                return Ok(Outcome::Applied);
            }
        }
        Err(contended())
    }

    /// This method returns the entries of the planned data files. A file in the holding folder is copied to the table's
    /// own first.
    async fn manifest_entries(
        &mut self,
        names: &FileNames,
        table: &LoadedTable,
        planned: &[&PlannedFile],
    ) -> Result<Vec<(Arc<LiveFile>, DataFile)>> {
        let warehouse = &*self.shared.warehouse;
        let mut placed = Vec::with_capacity(planned.len());
        for file in planned {
            placed.push(self.copies.of(warehouse, names, table, file).await?);
        }
        let reads: Vec<_> = placed
            .iter()
            .map(|file| manifest_entry(warehouse, table, file).boxed())
            .collect();
        let entries: Vec<_> = stream::iter(reads)
            .buffered(FOOTERS_AT_ONCE)
            .boxed()
            .try_collect()
            .await?;
        Ok(entries.into_iter().flatten().collect())
    }
}

/// A former committer could commit only what the present one would; it is stopped here all the same.
fn require_role(may_commit: bool) -> Result<()> {
    let resigned = || {
        Error::new(
            ErrorKind::LeaseLost,
            "this node no longer commits for the pipeline",
            "Another goes on.",
        )
    };
    if may_commit { Ok(()) } else { Err(resigned()) }
}

async fn commit(shared: &SharedWriter, attempt: &CommitAttempt<'_>, edit: SnapshotEdit) -> Result<bool> {
    require_role(shared.plans.committer_role().node.is_some())?;
    attempt.commit(edit).await
}

/// This function returns `None` for a file that never joins the table.
pub async fn manifest_entry(
    warehouse: &Warehouse,
    table: &LoadedTable,
    file: &PlannedFile,
) -> Result<Option<(Arc<LiveFile>, DataFile)>> {
    let Some(partition) = file.partition.as_ref().filter(|_| file.joins_table()) else {
        return Ok(None);
    };
    let kinds = Type::Struct(partition_type(table, partition.spec)?);
    let values = match Literal::try_from_json(partition.values.clone(), &kinds).map_err(cannot("read a plan"))? {
        Some(Literal::Struct(values)) => values,
        _ => Struct::empty(),
    };
    let footer = ParquetFile::new(&warehouse.store, &file.location, file.bytes)
        .footer()
        .await
        .map_err(held::unreadable)?;
    let mut entry = describe(&file.location, file.bytes, &footer, table.metadata.current_schema());
    if let Some(order) = file.sort_order {
        entry.sort_order_id(order);
    }
    let entry = entry
        .partition_spec_id(partition.spec)
        .partition(values)
        .build()
        .map_err(cannot("read a plan"))?;
    Ok(Some((LiveFile::new(table, partition.spec, &entry)?, entry)))
}
