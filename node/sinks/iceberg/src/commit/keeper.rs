//! One table's commits and upkeep. All that it holds between them is a cache.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::{FutureExt, StreamExt, TryStreamExt, stream};
use iceberg::TableUpdate;
use iceberg::spec::{DataFile, Literal, Struct, Type};
use tailrace_change::{Error, ErrorKind, Result, TableName};
use tailrace_supervision::contained;
use tokio_util::task::AbortOnDropHandle;
use uuid::Uuid;

use super::columns::{self, Shards};
use super::compaction::{self, Compacted};
use super::deletes::Deletes;
use super::held::{self, Copies};
use super::index::Shelf;
use super::listing::{Listing, LiveFile, partition_type};
use super::mirror::Mirror;
use super::snapshot::{Attempt, Edit};
use super::sweep::{self, Suspects};
use crate::catalog::Loaded;
use crate::error::{absent, cannot};
use crate::files::{ParquetFile, describe};
use crate::lake::Lake;
use crate::plan::{PlannedFile, TablePlan, Work, WorkList};
use crate::schema::is_schema_unchanged;
use crate::write::Station;

const ATTEMPTS: usize = 10;
/// A compaction this small is waited for, so that a process that runs only briefly does it too.
const QUICK_BYTES: u64 = 4 << 20;

#[derive(PartialEq)]
enum Outcome {
    Settled,
    /// From several plans.
    NoChange,
}

type Job<T> = AbortOnDropHandle<Result<T>>;

pub struct Keeper {
    station: Arc<Station>,
    name: TableName,
    listing: Listing,
    deletes: Deletes,
    mirror: Mirror,
    compaction: Option<Job<Compacted>>,
    /// Something has been committed since compaction last found nothing to do.
    may_compact: bool,
    /// Of expired snapshots' files, and of orphans.
    sweeping: Option<Job<Option<Suspects>>>,
    suspects: Option<Suspects>,
    swept: Option<Instant>,
    /// The pipeline's shards when it last looked for fields to drop.
    shards: Option<Arc<Shards>>,
    /// Some fields stay only for shards that still use them.
    awaits_shards: bool,
    copies: Copies,
    /// Since when the catalog has not shown the table.
    absent_since: Option<Instant>,
    /// Since when its work has waited.
    failing_since: Option<Instant>,
    /// The table that the last work was offered to. Work for another of that name has been passed over.
    pub offered_to: Option<Uuid>,
}

/// With a series after it, this property holds the number of the last plan that the table has. Unlike a snapshot's
/// summary, it outlasts expiry.
pub const APPLIED: &str = "tailrace.applied.";

fn applied(table: &Loaded, series: &str) -> u64 {
    table.property(&format!("{APPLIED}{series}")).and_then(|number| number.parse().ok()).unwrap_or(0)
}

fn contended() -> Error {
    Error::new(
        ErrorKind::Unavailable,
        format!("it changed under each of {ATTEMPTS} commits"),
        "Have its other writers commit less often.",
    )
}

fn joined<T>(outcome: Result<Result<T>, tokio::task::JoinError>) -> Result<T> {
    outcome.map_err(cannot("finish its upkeep"))?
}

impl Keeper {
    pub fn new(station: Arc<Station>, name: TableName, shelf: Arc<Shelf>) -> Self {
        let (listing, deletes, compaction, sweeping, suspects, swept, shards) = Default::default();
        let mirror = Mirror::new(shelf);
        Self {
            station,
            name,
            listing,
            deletes,
            mirror,
            compaction,
            may_compact: true,
            sweeping,
            suspects,
            swept,
            shards,
            awaits_shards: true,
            copies: Copies::default(),
            absent_since: None,
            failing_since: None,
            offered_to: None,
        }
    }

    async fn load(&mut self) -> Result<Option<Loaded>> {
        let Some(table) = self.station.lake.catalog.load(&self.name).await? else {
            self.absent_since.get_or_insert_with(Instant::now);
            return Ok(None);
        };
        self.absent_since = None;
        self.station.require_standing(&table).await?;
        table.require_writable(self.station.lake.config.mode)?;
        self.listing.update(&self.station.lake.store, &table).await.map(|()| Some(table))
    }

    /// Work waits for a table that the catalog does not show, since it may still be there.
    async fn load_for_work(&mut self) -> Result<Loaded> {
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

    /// Whether a field may have lost its last shard, though the table has had no changes.
    pub fn is_due(&self, shards: &Arc<Shards>) -> bool {
        self.awaits_shards && self.shards.as_ref() != Some(shards)
    }

    pub async fn apply(&mut self, lists: &[&WorkList], work: &[&Work], shards: &Arc<Shards>) -> Result<()> {
        self.offered_to = None;
        let agreed = self.station.watch.take_agreement(&self.name);
        let is_agreed = |since: Option<Instant>| since.is_some() && agreed > since;
        let mut outcome = self.apply_in_order(lists, work, shards, is_agreed(self.failing_since)).await;
        if is_agreed(self.absent_since) {
            tracing::warn!("table {} is gone, as the operator has agreed, and so are the rows for it", self.name);
            (self.absent_since, outcome) = (None, Ok(()));
        }
        self.failing_since = outcome.is_err().then(|| self.failing_since.unwrap_or_else(Instant::now));
        outcome
    }

    async fn apply_in_order(
        &mut self,
        lists: &[&WorkList],
        work: &[&Work],
        shards: &Arc<Shards>,
        skips_missing: bool,
    ) -> Result<()> {
        let lake = self.station.lake.clone();
        if self.is_due(shards) || work.iter().any(|it| !it.table.mappings.is_empty()) {
            self.follow_columns(work, shards).await?;
        }
        for list in lists {
            let table = self.load_for_work().await?;
            let is_due = list.through.iter().any(|(series, number)| *number > applied(&table, series));
            let is_skipped = skips_missing && held::is_given_up(&lake, &list.location).await?;
            if table.metadata.uuid() == list.uuid && is_due && !is_skipped {
                let listed = held::read_list(&lake, list).await?;
                self.apply_rows(&Vec::from_iter(&listed), skips_missing).await?;
            }
        }
        self.apply_rows(work, skips_missing).await
    }

    async fn apply_rows(&mut self, work: &[&Work], skips_missing: bool) -> Result<()> {
        let remaining = match skips_missing {
            true => Some(held::without_missing_files(&self.station.lake, work).await?),
            false => None,
        };
        let plans = &mut remaining.as_ref().map_or_else(|| work.to_vec(), Vec::from_iter);
        plans.retain(|work| work.has_rows());
        if plans.is_empty() {
            return Ok(());
        }
        // Plans that cancel out would leave the branch where it is, and a late commit of the first could still land.
        if self.apply_together(plans).await? == Outcome::NoChange {
            for plan in plans.chunks(1) {
                self.apply_together(plan).await?;
            }
        }
        Ok(())
    }

    async fn follow_columns(&mut self, work: &[&Work], shards: &Arc<Shards>) -> Result<()> {
        let station = self.station.clone();
        for _ in 0..ATTEMPTS {
            let table = self.load_for_work().await?;
            let (mut updates, awaits_shards) =
                columns::follow(&station.lake, &table, &self.listing, work, shards).await?;
            // A table that has had no rows yet must name its writer too.
            if !updates.is_empty() {
                let claim = station.fence.claim(&table, &station.names().await?.series);
                updates.extend(claim.map(|claim| TableUpdate::SetProperties { updates: [claim].into() }));
            }
            require_duty(&station)?;
            if updates.is_empty() || station.lake.catalog.commit(&table, is_schema_unchanged(&table), updates).await? {
                (self.shards, self.awaits_shards) = (Some(shards.clone()), awaits_shards);
                return Ok(());
            }
        }
        Err(contended())
    }

    /// Each attempt checks what the table has, finds the dead rows and commits, all from one load of it.
    async fn apply_together(&mut self, plans: &[&Work]) -> Result<Outcome> {
        let (station, started) = (self.station.clone(), Instant::now());
        let (lake, names) = (&*station.lake, station.names().await?);
        for _ in 0..ATTEMPTS {
            let table = self.load_for_work().await?;
            let is_for_it = |plan: &TablePlan| table.metadata.uuid() == plan.uuid;
            let due: Vec<_> =
                plans.iter().filter(|it| is_for_it(&it.table) && it.number > applied(&table, &it.series)).collect();
            let mut properties: HashMap<_, _> =
                due.iter().map(|it| (format!("{APPLIED}{}", it.series), it.number.to_string())).collect();
            properties.extend(station.fence.claim(&table, &names.series));
            let due: Vec<_> = due.iter().map(|it| &it.table).collect();

            let planned: Vec<_> = due.iter().flat_map(|plan| &plan.files).collect();
            let mut placed = Vec::with_capacity(planned.len());
            for file in &planned {
                placed.push(self.copies.of(lake, names, &table, file).await?);
            }
            let files: Vec<_> = placed.iter().map(|file| entry(lake, &table, file).boxed()).collect();
            let added: Vec<_> = stream::iter(files).buffered(8).boxed().try_collect().await?;
            let mut edit = Edit { added: added.into_iter().flatten().collect(), properties, ..Edit::default() };
            let attempt = Attempt { lake, names, table: &table, listing: &self.listing };
            if due.iter().any(|plan| !plan.clears.is_empty() || plan.files.iter().any(|it| !it.identity.is_empty())) {
                let added: Vec<_> = edit.added.iter().map(|(file, _)| file.clone()).collect();
                let already = self.deletes.update(&lake.store, &self.listing).await?;
                let mut newly = self.mirror.resolve(&attempt, &due, &added).await?;
                newly.retain(|file, rows| {
                    already.get(file).into_iter().for_each(|dead| *rows -= dead);
                    !rows.is_empty()
                });
                self.deletes.record(&attempt, &mut edit, &already, newly).await?;
            }
            if edit.added.is_empty() && edit.removed.is_empty() {
                return Ok(if due.len() > 1 { Outcome::NoChange } else { Outcome::Settled });
            }
            if commit(&station, &attempt, edit).await? {
                let (files, ms) =
                    (self.listing.manifests.iter().map(|it| it.1.len()).sum::<usize>(), started.elapsed().as_millis());
                tracing::debug!(table = %self.name, files, ms, "committed");
                self.may_compact = true;
                self.copies.release(lake, planned).await;
                return Ok(Outcome::Settled);
            }
        }
        Err(contended())
    }

    pub async fn keep_up(&mut self) -> Result<()> {
        let upkeep = self.station.lake.config.upkeep.clone();
        self.finish_compaction(false).await?;
        if upkeep.compact && self.compaction.is_none() && std::mem::take(&mut self.may_compact) {
            self.start_compaction().await?;
        }
        if let Some(job) = self.sweeping.take_if(|job| job.is_finished()) {
            self.suspects = joined(job.await)?;
        }
        let period = (upkeep.keep_snapshots / 4).clamp(Duration::from_secs(1), upkeep.orphan_age);
        if self.sweeping.is_none() && self.swept.is_none_or(|swept| swept.elapsed() > period) {
            self.swept = Some(Instant::now());
            self.start_sweep().await?;
        }
        Ok(())
    }

    async fn start_compaction(&mut self) -> Result<()> {
        let Some(table) = self.load().await?.filter(|table| !table.has_row_lineage()) else { return Ok(()) };
        let lake = self.station.lake.clone();
        let dead = self.deletes.update(&lake.store, &self.listing).await?;
        let merges = compaction::choose(&self.listing, &dead, lake.config.upkeep.file_size.0);
        if merges.is_empty() {
            return Ok(());
        }
        let is_quick = merges.iter().map(compaction::Merge::bytes).sum::<u64>() < QUICK_BYTES;
        let job = compaction::run(lake, self.station.names().await?.clone(), table.into(), merges);
        self.compaction = Some(AbortOnDropHandle::new(tokio::spawn(contained(job))));
        self.finish_compaction(is_quick).await
    }

    async fn finish_compaction(&mut self, waits: bool) -> Result<()> {
        let Some(job) = &mut self.compaction else { return Ok(()) };
        let patience = if waits { Duration::from_secs(1) } else { Duration::ZERO };
        let Ok(outcome) = tokio::time::timeout(patience, job).await else { return Ok(()) };
        self.compaction = None;
        let (compacted, station) = (joined(outcome)?, self.station.clone());
        for _ in 0..ATTEMPTS {
            let Some(table) = self.load().await?.filter(|table| !table.has_row_lineage()) else { return Ok(()) };
            let dead = self.deletes.update(&station.lake.store, &self.listing).await?;
            let (mut edit, died) = compacted.edit(&table, &self.listing, &dead)?;
            self.may_compact = true;
            if edit.removed.is_empty() {
                return Ok(());
            }
            let attempt =
                Attempt { lake: &station.lake, names: station.names().await?, table: &table, listing: &self.listing };
            self.deletes.record(&attempt, &mut edit, &dead, died).await?;
            if compacted.started.elapsed() > station.lake.config.upkeep.time_to_hand_in() {
                let cause = "a compaction took so long that its files could be taken for orphans";
                return Err(Error::new(ErrorKind::Unavailable, cause, "Raise sink.upkeep.orphan_age."));
            }
            if commit(&station, &attempt, edit).await? {
                return Ok(());
            }
        }
        Err(contended())
    }

    async fn start_sweep(&mut self) -> Result<()> {
        let (station, name) = (self.station.clone(), self.name.clone());
        let upkeep = &station.lake.config.upkeep;
        let Some(table) = station.lake.catalog.load(&name).await? else { return Ok(()) };
        if table.require_writable(station.lake.config.mode).is_err() || station.require_standing(&table).await.is_err()
        {
            return Ok(());
        }
        let uuid = table.metadata.uuid();
        let gone = match station.plans.duty().commits {
            true => sweep::expire(&station.lake, &table).await?,
            false => Vec::new(),
        };
        let suspects = self.suspects.take();
        let seeks_orphans =
            upkeep.remove_orphans && suspects.as_ref().is_none_or(|it| it.since.elapsed() > upkeep.orphan_age);
        self.sweeping = Some(AbortOnDropHandle::new(tokio::spawn(contained(async move {
            let _turn = sweep::RUNNING.acquire().await;
            if !gone.is_empty() {
                sweep::delete_expired(&station.lake, &name, uuid, gone).await?;
            }
            match seeks_orphans {
                true => {
                    sweep::remove_orphans(&station.lake, &*station.plans, station.names().await?, &name, suspects).await
                }
                false => Ok(suspects),
            }
        }))));
        Ok(())
    }
}

/// A former committer could commit only what the present one would; it is stopped here all the same.
fn require_duty(station: &Station) -> Result<()> {
    let resigned =
        || Error::new(ErrorKind::LeaseLost, "this node no longer commits for the pipeline", "Another goes on.");
    station.plans.duty().commits.then_some(()).ok_or_else(resigned)
}

async fn commit(station: &Station, attempt: &Attempt<'_>, edit: Edit) -> Result<bool> {
    require_duty(station)?;
    attempt.commit(edit).await
}

/// `None` for a file of keys.
async fn entry(lake: &Lake, table: &Loaded, file: &PlannedFile) -> Result<Option<(Arc<LiveFile>, DataFile)>> {
    let Some(partition) = &file.partition else { return Ok(None) };
    let kinds = Type::Struct(partition_type(table, partition.spec)?);
    let values = match Literal::try_from_json(partition.values.clone(), &kinds).map_err(cannot("read a plan"))? {
        Some(Literal::Struct(values)) => values,
        _ => Struct::empty(),
    };
    let footer = ParquetFile::new(&lake.store, &file.location, file.bytes).footer().await.map_err(held::unreadable)?;
    let mut entry = describe(&file.location, file.bytes, &footer, table.metadata.current_schema());
    let entry = entry.partition_spec_id(partition.spec).partition(values).build().map_err(cannot("read a plan"))?;
    Ok(Some((LiveFile::new(table, partition.spec, &entry)?, entry)))
}
