//! This module removes the files that a deleted pipeline left outside its tables, and a retired shard's rows from a mirror.
//!
//! Both are ordinary commits that assert the snapshot from which they were worked out, so they may run beside the
//! pipeline's committer. The tables' properties stay, since they tell a later pipeline whose rows it finds.

use std::collections::{BTreeSet, HashSet};
use std::time::{Duration, Instant};

use arrow_array::Array;
use arrow_array::cast::AsArray;
use futures_util::TryStreamExt;
use iceberg::spec::DataContentType;
use roaring::RoaringBitmap;
use tailrace_change::{Error, ErrorKind, Result, TableName};
use tailrace_connector::{CommitQueue, DeletedPipeline, PurgeReport, RetiredShard, SinkContext, tables_with_states};

use super::deletes::{DeadRows, DeleteFileCache};
use super::manifest_cache::ManifestCache;
use super::mirror::altered;
use super::reachability::{is_collected, location_hash, needed};
use super::snapshot::{CommitAttempt, SnapshotEdit};
use crate::IcebergConfig;
use crate::catalog::LoadedTable;
use crate::config::Mode;
use crate::error::absent;
use crate::fence::WRITERS;
use crate::file_names::FileNames;
use crate::files::projection;
use crate::queue::PlanQueue;
use crate::routing::TableRoute;
use crate::schema::SHARD;
use crate::warehouse::Warehouse;
use crate::write::ShardState;

const ATTEMPTS: usize = 10;
/// So many present shards' checkpoints are read for the names of tables.
const PRESENT_SHARDS_READ: usize = 4;
/// Plans get this long beyond two commit intervals to reach their tables.
const PLANS_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Purge<'a> {
    warehouse: Warehouse,
    context: &'a SinkContext,
}

impl<'a> Purge<'a> {
    pub fn new(config: &IcebergConfig, context: &'a SinkContext) -> Result<Self> {
        let warehouse = Warehouse::open(config.clone(), context.spill_dir.clone())?;
        Ok(Self { warehouse, context })
    }

    pub async fn of_pipeline(&self, deleted: &DeletedPipeline, report: &mut PurgeReport) -> Result<()> {
        let checkpoints = Vec::from_iter(deleted.checkpoints.iter().map(|(_, text)| text.clone()));
        let names = Vec::from_iter(deleted.series.iter().map(|it| FileNames { series: it.clone() }));
        for name in self.tables(&checkpoints).await? {
            let what = format!("scratch files of table {name}");
            let outcome = match self.warehouse.catalog.load(&name).await {
                Ok(Some(table)) if self.foreign_writer(&table).is_some() => {
                    let shards = deleted.checkpoints.iter().map(|(shard, _)| shard.clone());
                    report.taken_over.extend(shards);
                    report.kept(what, "another cluster or `tailrace run` has taken the pipeline over");
                    continue;
                }
                Ok(Some(table)) if !is_collected(&table) => {
                    report.kept(what, "the table has gc.enabled = false");
                    continue;
                }
                Ok(Some(table)) => self.remove_orphans(table, &names, report.is_dry_run).await,
                other => other.map(|_| 0),
            };
            match outcome {
                Ok(count) => report.removed(what, count),
                Err(error) => report.failed(what, error),
            }
        }
        Ok(())
    }

    pub async fn of_shard(&self, retired: &RetiredShard, report: &mut PurgeReport) -> Result<()> {
        if self.warehouse.config.mode == Mode::Append {
            let fix = format!("Leave them out of queries by {SHARD}, or delete them with a query engine.");
            let why = Error::new(
                ErrorKind::Unsupported,
                "a log keeps every change, and is only added to",
                fix,
            );
            report.impossible("the shard's rows", why);
            return Ok(());
        }
        let plans = &*self.context.commit_queue;
        let pending = plans.pending(true).await?;
        let mut checkpoints = retired.checkpoints.clone();
        for shard in pending.shards.iter().take(PRESENT_SHARDS_READ) {
            checkpoints.extend(plans.checkpoint(shard).await?);
        }
        let mut tables = Vec::new();
        for name in self.tables(&checkpoints).await? {
            let Some(table) = self.warehouse.catalog.load(&name).await? else {
                report.kept(format!("table {name}"), "the catalog does not show it");
                continue;
            };
            if let Some(writer) = self.foreign_writer(&table) {
                let cause = format!("another cluster or `tailrace run` ({writer}) writes the pipeline's table {name}");
                return Err(Error::new(ErrorKind::Displaced, cause, "Purge the shard there."));
            }
            tables.push((name, self.rival(&table, retired).map(str::to_owned)));
        }
        let waiting = match report.is_dry_run {
            true => HashSet::new(),
            false => self.wait_for_plans(plans, PlanQueue::of(&pending)?).await?,
        };
        let names = FileNames { series: pending.series };
        for (name, rival) in tables {
            let what = format!("rows of table {name}");
            if let Some(pipeline) = rival {
                let cause = format!("pipeline {pipeline} writes there too, and may have a shard of the same name");
                report.impossible(
                    what,
                    Error::new(ErrorKind::Blocked, cause, "Delete them with a query engine."),
                );
            } else if waiting.contains(&name) {
                let fix = "Resume the pipeline, or mend what `tailrace status` shows. Then run the purge again.";
                report.failed(
                    what,
                    Error::new(ErrorKind::Blocked, "earlier rows still wait to be committed", fix),
                );
            } else {
                match self
                    .delete_rows(&name, &names, &retired.key_space, report.is_dry_run)
                    .await
                {
                    Ok(count) => report.removed(what, count),
                    Err(error) => report.failed(what, error),
                }
            }
        }
        Ok(())
    }

    /// This method returns the tables that the checkpoints name. It fails on a node that lacks their warehouse's mount.
    async fn tables(&self, checkpoints: &[String]) -> Result<BTreeSet<TableName>> {
        let (mut sources, mut targets, mut folders) = (BTreeSet::new(), BTreeSet::new(), BTreeSet::new());
        for checkpoint in checkpoints {
            if let (state, Some(_)) = ShardState::resume(&self.warehouse.config, Some(checkpoint.clone()))? {
                sources.extend(state.target_ids.sources());
                sources.extend(tables_with_states(checkpoint));
                targets.extend(state.tables.into_values().flat_map(|table| table.targets));
                folders.extend(state.folder);
            }
        }
        let has_id = !folders.is_empty() && self.warehouse.has_folder_id().await?;
        let found = if has_id {
            self.warehouse.folder_id().await?
        } else {
            None
        };
        if !folders.is_empty() && found.is_none_or(|id| !folders.contains(&id)) {
            let cause = format!(
                "{} is not the folder that the pipeline has written",
                self.warehouse.config.warehouse
            );
            return Err(Error::new(
                ErrorKind::Config,
                cause,
                "Mount that folder on this node, or ask another node.",
            ));
        }
        for source in sources {
            targets.extend(
                self.warehouse
                    .router
                    .routes(&source)
                    .iter()
                    .filter_map(TableRoute::fixed),
            );
        }
        Ok(targets)
    }

    fn is_of_this_cluster(&self, series: &str) -> bool {
        let cluster = self.context.coordinator.identity().cluster;
        series.rsplit_once('-').is_some_and(|(of, _)| of == cluster)
    }

    /// This method returns the series that writes the table for this pipeline, unless it is this cluster's.
    fn foreign_writer<'t>(&self, table: &'t LoadedTable) -> Option<&'t str> {
        let writers = table.property(&format!("{WRITERS}{}", self.context.pipeline.name))?;
        writers.rsplit(',').next().filter(|it| !self.is_of_this_cluster(it))
    }

    /// This method returns another pipeline whose rows in the table may bear the retired shard's name.
    fn rival<'t>(&self, table: &'t LoadedTable, retired: &RetiredShard) -> Option<&'t str> {
        table.metadata.properties().iter().find_map(|(key, writers)| {
            let pipeline = key
                .strip_prefix(WRITERS)
                .filter(|it| *it != self.context.pipeline.name)?;
            let is_known = self.is_of_this_cluster(writers.rsplit(',').next()?);
            (!is_known || retired.namesakes.iter().any(|it| it == pipeline)).then_some(pipeline)
        })
    }

    /// The shard's last rows may be in these plans. This method returns the tables that have not taken them in time.
    async fn wait_for_plans(&self, plans: &dyn CommitQueue, mut queue: PlanQueue) -> Result<HashSet<TableName>> {
        let awaited: HashSet<_> = queue.work.iter().map(|it| (it.series.clone(), it.number)).collect();
        let deadline = Instant::now() + self.warehouse.config.commit_interval * 2 + PLANS_TIMEOUT;
        loop {
            let is_held = !queue.held.is_empty();
            let work = queue
                .work
                .into_iter()
                .filter(|it| awaited.contains(&(it.series.clone(), it.number)));
            let mut waiting: HashSet<_> = work.map(|it| it.table.name).collect();
            waiting.extend(queue.lists.into_iter().map(|list| list.table));
            if waiting.is_empty() || is_held || Instant::now() > deadline {
                return Ok(waiting);
            }
            tokio::time::sleep(Duration::from_millis(250)).await;
            queue = PlanQueue::of(&plans.pending(true).await?)?;
        }
    }

    async fn load(&self, name: &TableName, manifests: &mut ManifestCache) -> Result<LoadedTable> {
        let table = self.warehouse.catalog.load(name).await?.ok_or_else(|| absent(name))?;
        if self.foreign_writer(&table).is_some() {
            return Err(Error::of(
                ErrorKind::Interrupted,
                "another writer has just taken the pipeline over",
            ));
        }
        table.require_writable()?;
        manifests.update(&self.warehouse.store, &table).await?;
        Ok(table)
    }

    async fn delete_rows(&self, name: &TableName, names: &FileNames, key_space: &str, is_dry_run: bool) -> Result<u64> {
        let (mut manifest_cache, mut deletes) = (ManifestCache::default(), DeleteFileCache::default());
        // A data file never changes, so each is read only in the first attempt that finds it.
        let mut of_shard = DeadRows::new();
        for _ in 0..ATTEMPTS {
            let table = self.load(name, &mut manifest_cache).await?;
            let attempt = CommitAttempt {
                warehouse: &self.warehouse,
                names,
                table: &table,
                manifest_cache: &manifest_cache,
            };
            let already = deletes.update(&self.warehouse.store, &manifest_cache).await?;
            let newly = live_rows(&attempt, key_space, &already, &mut of_shard).await?;
            let count = newly.values().map(RoaringBitmap::len).sum();
            if count == 0 || is_dry_run {
                return Ok(count);
            }
            let mut edit = SnapshotEdit::default();
            deletes.record(&attempt, &mut edit, newly).await?;
            self.context.coordinator.require_lease()?;
            if attempt.commit(edit).await? {
                return Ok(count);
            }
        }
        Err(contended())
    }

    /// A former committer's request may still be on its way, and would add the files that are about to go. So an empty
    /// snapshot first voids every commit that was worked out before it.
    async fn remove_orphans(&self, table: LoadedTable, names: &[FileNames], is_dry_run: bool) -> Result<usize> {
        let mut files = self.files_of(&table, names).await?;
        self.keep_unneeded(&mut files, &table).await?;
        let Some(names) = names.last().filter(|_| !files.is_empty() && !is_dry_run) else {
            return Ok(files.len());
        };
        let mut manifest_cache = ManifestCache::default();
        for _ in 0..ATTEMPTS {
            let present = self.load(&table.name, &mut manifest_cache).await?;
            let attempt = CommitAttempt {
                warehouse: &self.warehouse,
                names,
                table: &present,
                manifest_cache: &manifest_cache,
            };
            if attempt.commit(SnapshotEdit::default()).await? {
                self.keep_unneeded(&mut files, &present).await?;
                let count = files.len();
                return self.warehouse.store.remove_all(files).await.map(|()| count);
            }
        }
        Err(contended())
    }

    /// This method lists the files that these series have written for the table.
    async fn files_of(&self, table: &LoadedTable, names: &[FileNames]) -> Result<Vec<String>> {
        let tests = Vec::from_iter(names.iter().map(|names| names.is_ours(table.metadata.uuid())));
        let holding = self.warehouse.holding_folder();
        let folders = [table.folder("data"), table.folder("metadata")].into_iter();
        let mut files = Vec::new();
        for folder in folders.chain(holding.clone()).collect::<BTreeSet<_>>() {
            let is_ours = |name: &str| tests.iter().any(|is_ours| is_ours(name));
            let listed = match self.warehouse.store.list(&folder, is_ours).await {
                // A node may have access only to the tables' own folders.
                Err(_) if holding.as_ref() == Some(&folder) => continue,
                listed => listed?.into_iter(),
            };
            files.extend(listed.filter(|file| file.rsplit_once('/').is_some_and(|(parent, _)| parent == folder)));
        }
        Ok(files)
    }

    async fn keep_unneeded(&self, files: &mut Vec<String>, table: &LoadedTable) -> Result<()> {
        let needed = needed(&self.warehouse.store, table).await?;
        files.retain(|file| !needed.contains(&location_hash(file)));
        Ok(())
    }
}

/// This function returns the rows of the key space that are not `dead` yet. `known` has all its rows in the files read so far.
async fn live_rows(
    attempt: &CommitAttempt<'_>,
    key_space: &str,
    dead: &DeadRows,
    known: &mut DeadRows,
) -> Result<DeadRows> {
    let shard_field = attempt.table.metadata.current_schema().field_id_by_name(SHARD);
    let fields = projection(attempt.table, &[shard_field.ok_or_else(altered)?])?;
    let mut live = DeadRows::new();
    for file in Vec::from_iter(attempt.manifest_cache.files(DataContentType::Data)) {
        let bounds = file.shards.as_ref();
        if bounds.is_some_and(|(least, most)| !(least.as_str()..=most.as_str()).contains(&key_space)) {
            continue;
        }
        if !known.contains_key(&file.location) {
            let mut batches = file.open(&attempt.warehouse.store)?.read(fields.clone()).await?;
            let (mut rows, mut first) = (RoaringBitmap::new(), 0);
            while let Some(batch) = batches.try_next().await? {
                let shards = batch.column(0).as_string_opt::<i32>().ok_or_else(altered)?;
                let own = (0..shards.len()).filter(|row| shards.is_valid(*row) && shards.value(*row) == key_space);
                rows.extend(own.map(|row| (first + row) as u32));
                first += shards.len();
            }
            known.insert(file.location.clone(), rows);
        }
        let mut rows = known[&file.location].clone();
        if let Some(dead) = dead.get(&file.location) {
            rows -= dead;
        }
        if !rows.is_empty() {
            live.insert(file.location.clone(), rows);
        }
    }
    Ok(live)
}

fn contended() -> Error {
    Error::of(
        ErrorKind::Unavailable,
        format!("the table changed under each of {ATTEMPTS} commits"),
    )
}
