//! A view reads the rows that the tables hold for some shards' source tables.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use async_trait::async_trait;
use futures_util::TryStreamExt;
use iceberg::spec::DataContentType;
use parking_lot::Mutex;
use tailrace_change::{Batch, Change, Error, ErrorKind, Result, TableName};
use tailrace_connector::{CommitQueue, DuplicateRule, Image, Locator, Projection, ShardTable, SinkView, StoredRow};
use uuid::Uuid;

use super::row_hasher::RowHasher;
use super::scan::{Scan, Visit};
use super::target::{LoadedTarget, StoredSchema};
use crate::catalog::LoadedTable;
use crate::commit::deletes::DeleteFileCache;
use crate::commit::deletes::equality::EqualityDeletes;
use crate::commit::manifest_cache::{LiveFile, ManifestCache};
use crate::config::Mode;
use crate::deletion::{Deletion, LogColumns, TableVersion};
use crate::error::{absent, cannot};
use crate::queue::PlanQueue;
use crate::routing::TableRoute;
use crate::schema::names::{field_name, is_secondary};
use crate::warehouse::Warehouse;
use crate::write::arrays::{OutputRow, RowLabels, array};
use crate::write::rows::route;
use crate::write::{ShardState, Split};

pub struct View {
    warehouse: Arc<Warehouse>,
    plans: Arc<dyn CommitQueue>,
    parts: Vec<ShardTable>,
    projections: Vec<Result<Projection>>,
    /// Each table is kept as it was when it was first needed.
    loaded_targets: tokio::sync::Mutex<BTreeMap<TableName, LoadedTarget>>,
    places: Mutex<BTreeMap<TableName, u32>>,
    /// A locator's segment is an index into these files, which have been read.
    segments: Mutex<Vec<(Arc<LoadedTable>, Arc<LiveFile>)>>,
}

impl View {
    pub async fn new(warehouse: Arc<Warehouse>, plans: Arc<dyn CommitQueue>, parts: Vec<ShardTable>) -> Self {
        let mut view = Self {
            warehouse,
            plans,
            parts,
            projections: Vec::new(),
            loaded_targets: Default::default(),
            places: Mutex::default(),
            segments: Mutex::default(),
        };
        for index in 0..view.parts.len() {
            let projection = view.find_projection(&view.parts[index]).await;
            view.projections.push(projection);
        }
        view
    }

    async fn find_projection(&self, part: &ShardTable) -> Result<Projection> {
        let mut key = None;
        let mut caveat = None;
        for target in self.fixed_targets(part) {
            let stored_schema = self.stored_schema(part, &target).await?;
            key.get_or_insert(stored_schema.key.clone());
            caveat = caveat.or(self.split_column(&stored_schema, &target));
        }
        let names: Vec<_> = part.table.columns.iter().map(|column| column.name.clone()).collect();
        let key = key
            .as_ref()
            .unwrap_or(&part.table.key)
            .iter()
            .map(|index| names[*index].clone())
            .collect();
        Ok(Projection {
            fields: names,
            key,
            gap: None,
            caveat,
        })
    }

    fn split_column(&self, stored_schema: &StoredSchema, target: &TableName) -> Option<String> {
        let mut fields = stored_schema
            .source
            .columns
            .iter()
            .zip(&stored_schema.columns)
            .map(|(column, (bound, _))| (column, &bound.field));
        let (column, field) =
            fields.find(|(column, field)| is_secondary(field, &field_name(&self.warehouse, &column.name)))?;
        (self.warehouse.config.mode == Mode::Upsert).then(|| Split::cause(&column.name, field.id, target))
    }

    fn fixed_targets(&self, part: &ShardTable) -> BTreeSet<TableName> {
        self.warehouse
            .router
            .routes(&part.table.name)
            .iter()
            .filter_map(TableRoute::fixed)
            .collect()
    }

    /// The tables that the rows' values have named are listed in the shard's checkpoint.
    async fn targets(&self, part: &ShardTable) -> Result<BTreeSet<TableName>> {
        let mut targets = self.fixed_targets(part);
        if self
            .warehouse
            .router
            .routes(&part.table.name)
            .iter()
            .any(|table_route| table_route.fixed().is_none())
        {
            let (mut state, _) = ShardState::resume(&self.warehouse.config, self.plans.checkpoint(&part.shard).await?)?;
            targets.append(&mut state.table(&part.table.name).targets);
        }
        Ok(targets)
    }

    /// A table that has had rows of these parts is not taken for empty because the catalog does not show it.
    async fn loaded_target(&self, target: &TableName, parts: &[&ShardTable]) -> Result<LoadedTarget> {
        let loaded_target = LoadedTarget::of(&self.warehouse, target).await?;
        if loaded_target.table.is_some() {
            return Ok(loaded_target);
        }
        for part in parts {
            let (state, _) = ShardState::resume(&self.warehouse.config, self.plans.checkpoint(&part.shard).await?)?;
            if state.target_ids.get(&part.table.name, target).is_some() {
                return Err(absent(target));
            }
        }
        Ok(loaded_target)
    }

    async fn stored_schema(&self, part: &ShardTable, target: &TableName) -> Result<Arc<StoredSchema>> {
        let mut loaded_targets = self.loaded_targets.lock().await;
        let mut loaded_target = match loaded_targets.remove(target) {
            Some(loaded_target) => loaded_target,
            None => self.loaded_target(target, &[part]).await?,
        };
        let stored_schema = loaded_target.stored_schema(&self.warehouse, part);
        loaded_targets.insert(target.clone(), loaded_target);
        stored_schema
    }

    fn place(&self, target: &TableName) -> u32 {
        let mut places = self.places.lock();
        let next = places.len() as u32;
        *places.entry(target.clone()).or_insert(next)
    }

    async fn read_table(
        &self,
        target: &TableName,
        parts: &[usize],
        held: &BTreeSet<Uuid>,
        visit: &mut Visit<'_>,
    ) -> Result<()> {
        let feeding: Vec<_> = parts.iter().map(|index| &self.parts[*index]).collect();
        let warehouse = &*self.warehouse;
        let mut loaded_target = self.loaded_target(target, &feeding).await?;
        let Some(table) = loaded_target.table.clone() else {
            return Ok(());
        };
        if held.contains(&table.metadata.uuid()) {
            return Err(Error::new(
                ErrorKind::Blocked,
                "its commits are held back",
                "See `tailrace status`.",
            ));
        }
        let member = |index: &usize| {
            Ok((
                *index,
                &self.parts[*index],
                loaded_target.stored_schema(warehouse, &self.parts[*index])?,
            ))
        };
        let members = parts.iter().map(member).collect::<Result<_>>()?;
        let Some(scan) = Scan::new(warehouse, &table, self.place(target), members)? else {
            return Ok(());
        };
        let mut manifest_cache = ManifestCache::default();
        manifest_cache.update(&warehouse.store, &table).await?;
        let by_equality = Vec::from_iter(manifest_cache.files(DataContentType::EqualityDeletes).cloned());
        let by_equality = EqualityDeletes::read(&warehouse.store, &table, &by_equality).await?;
        let by_position = DeleteFileCache::default()
            .update(&warehouse.store, &manifest_cache)
            .await?;
        let files: Vec<_> = manifest_cache.files(DataContentType::Data).cloned().collect();
        for file in files {
            let mut first = Locator {
                segment: self.add_segment(&table, &file),
                ..Locator::default()
            };
            let mut dead = by_equality.dead_rows(&warehouse.store, &file).await?;
            if let Some(rows) = by_position.get(&file.location) {
                dead |= rows;
            }
            let mut batches = file.open(&warehouse.store)?.read(scan.wanted.clone()).await?;
            while let Some(batch) = batches.try_next().await? {
                scan.visit(&batch, first, &dead, visit)?;
                first.offset += batch.num_rows() as u64;
                // A row group comes from memory with no wait, and other tasks share this thread.
                tokio::task::yield_now().await;
            }
        }
        Ok(())
    }

    fn add_segment(&self, table: &Arc<LoadedTable>, file: &Arc<LiveFile>) -> u32 {
        let mut segments = self.segments.lock();
        segments.push((table.clone(), file.clone()));
        segments.len() as u32 - 1
    }

    /// A log's `D` row repeats the old row, so these rows of one file are read again.
    async fn log_deletions(&self, table: &LoadedTable, file: &LiveFile, rows: &[Locator]) -> Result<Vec<Vec<u8>>> {
        let place = TableVersion::of(table);
        let values = LogColumns::of(table, place.schema_id)?;
        let positions: Vec<_> = rows.iter().map(|row| row.offset as usize).collect();
        let mut batches = file
            .open(&self.warehouse.store)?
            .read_rows(values.arrow.clone(), &positions)
            .await?;
        let mut deletions = Vec::with_capacity(rows.len());
        while let Some(batch) = batches.try_next().await? {
            let encoded = values
                .converter
                .convert_columns(batch.columns())
                .map_err(cannot("delete rows from a log"))?;
            for (row, locator) in encoded.iter().zip(&rows[deletions.len()..]) {
                deletions.push(
                    Deletion {
                        place,
                        sequence: locator.version,
                        row: row.data(),
                    }
                    .to_bytes(),
                );
            }
        }
        Ok(deletions)
    }
}

#[async_trait]
impl SinkView for View {
    fn keeps(&self) -> DuplicateRule {
        match self.warehouse.config.mode {
            Mode::Upsert => DuplicateRule::Every,
            Mode::Append => DuplicateRule::HighestVersion,
        }
    }

    fn projection(&self, part: usize) -> Result<&Projection> {
        self.projections[part].as_ref().map_err(Error::clone)
    }

    async fn project(
        &self,
        part: usize,
        batch: &Batch,
        changes: &[Change],
        visit: &mut (dyn for<'a> FnMut(usize, Image<'a>) + Send),
    ) -> Result<()> {
        let part = &self.parts[part];
        let numbered = Vec::from_iter(changes.iter().zip(0..));
        let source = part.table.name.to_string();
        let routes = self.warehouse.router.routes(&part.table.name);
        let positions: Vec<_> = (0..part.table.columns.len()).map(Some).collect();
        for (target, routed) in route(batch, &part.table, &routes, &numbered).0 {
            let stored_schema = self.stored_schema(part, &target).await?;
            let place = self.place(&target);
            let mut entries = Vec::with_capacity(routed.len());
            for change in &routed {
                let entry = |row| OutputRow {
                    row,
                    op: "",
                    sequence: change.numbered.1,
                    micros: 0,
                    offset: None,
                };
                entries.extend(
                    [change.before, change.after]
                        .into_iter()
                        .filter(Option::is_some)
                        .map(entry),
                );
            }
            let labels = RowLabels {
                shard: &part.key_space,
                source: &source,
                target: "",
            };
            let arrays = stored_schema
                .columns
                .iter()
                .map(|(bound, kind)| array(bound, kind, &entries, labels));
            let arrays = arrays
                .collect::<Result<Vec<_>, _>>()
                .map_err(cannot("compare values"))?;
            let mut images = RowHasher::of(&arrays)?;
            for (row, entry) in entries.iter().enumerate() {
                images.load(
                    row,
                    &stored_schema,
                    &positions,
                    &part.key_space,
                    self.warehouse.router.merges().then_some(&source),
                );
                visit(
                    entry.sequence as usize,
                    Image {
                        place,
                        key: images.key.as_bytes(),
                        values: &images.values,
                    },
                );
            }
        }
        Ok(())
    }

    async fn read(&self, visit: &mut (dyn for<'a> FnMut(StoredRow<'a>) -> Result<()> + Send)) -> Result<()> {
        let mut by_target = BTreeMap::<_, Vec<_>>::new();
        for index in 0..self.parts.len() {
            if self.projections[index].is_ok() {
                let targets = self.targets(&self.parts[index]).await?;
                for target in targets {
                    by_target.entry(target).or_default().push(index);
                }
            }
        }
        let held = PlanQueue::of(&self.plans.pending(true).await?)?.held;
        for (target, parts) in by_target {
            let outcome = self.read_table(&target, &parts, &held, visit).await;
            outcome.map_err(|error| error.context(format_args!("Iceberg table {target}")))?;
        }
        Ok(())
    }

    async fn deletions(&self, _: usize, rows: &[Locator]) -> Result<Vec<Option<Vec<u8>>>> {
        let mut deletions = Vec::with_capacity(rows.len());
        for run in Vec::from_iter(rows.chunk_by(|a, b| a.segment == b.segment)) {
            let segment = self.segments.lock().get(run[0].segment as usize).cloned();
            let end = deletions.len() + run.len();
            match (segment, self.warehouse.config.mode) {
                (Some((table, _)), Mode::Upsert) => {
                    let deletion = |row: &Locator| {
                        Deletion {
                            place: TableVersion::of(&table),
                            sequence: row.version,
                            row: &[],
                        }
                        .to_bytes()
                    };
                    deletions.extend(run.iter().map(deletion).map(Some));
                }
                (Some((table, file)), Mode::Append) => {
                    deletions.extend(self.log_deletions(&table, &file, run).await?.into_iter().map(Some));
                }
                (None, _) => {}
            }
            deletions.resize(end, None);
        }
        Ok(deletions)
    }
}
