//! This module writes the manifests of a new snapshot, and commits it.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use iceberg::io::FileIO;
use iceberg::spec::{
    DataContentType, DataFile, MAIN_BRANCH, ManifestContentType, ManifestFile, ManifestListWriter, ManifestWriter,
    ManifestWriterBuilder, Operation, SchemaRef, Snapshot, SnapshotReference, SnapshotRetention, Summary,
};
use iceberg::{TableRequirement, TableUpdate};
use tailrace_change::{Error, ErrorKind, Result};

use super::manifest_cache::{LiveFile, ManifestCache, partition_type, read_manifest};
use super::tiers;
use crate::catalog::LoadedTable;
use crate::config::Mode;
use crate::error::cannot;
use crate::file_names::FileNames;
use crate::warehouse::Warehouse;

const DOING: &str = "write a manifest";
/// A full manifest holds this many entries.
const FULL_MANIFEST: u64 = 4000;

#[derive(Default)]
pub struct SnapshotEdit {
    pub added: Vec<(Arc<LiveFile>, DataFile)>,
    pub removed: Vec<Arc<LiveFile>>,
    pub properties: HashMap<String, String>,
    /// The edit changes files, and no row.
    pub is_upkeep: bool,
}

/// Each attempt at a commit works from one version of the table.
pub struct CommitAttempt<'a> {
    pub warehouse: &'a Warehouse,
    pub names: &'a FileNames,
    pub table: &'a LoadedTable,
    pub manifest_cache: &'a ManifestCache,
}

struct SnapshotDraft<'a> {
    attempt: &'a CommitAttempt<'a>,
    id: i64,
    /// The names of the snapshot's files start with this.
    name: String,
    /// The library writes only through its own storage, so it is given one in memory.
    memory: FileIO,
    manifests: Vec<ManifestFile>,
}

impl CommitAttempt<'_> {
    /// This method returns false if the table has changed meanwhile. Nothing is ever cleaned up here: a commit that
    /// seems to have failed may stand.
    pub async fn commit(&self, edit: SnapshotEdit) -> Result<bool> {
        let metadata = &self.table.metadata;
        let id = rand::random_range(1..i64::MAX);
        let name = self.names.unique(metadata.uuid());
        let mut draft = SnapshotDraft {
            attempt: self,
            id,
            name,
            memory: FileIO::new_with_memory(),
            manifests: Vec::new(),
        };
        let summary = self.summary(&edit);
        draft.add(edit.added).await?;
        draft
            .carry_over(&edit.removed.iter().map(|file| &*file.location).collect())
            .await?;

        let (list, next_row_id) = draft.write_list().await?;
        let snapshot = Snapshot::builder()
            .with_snapshot_id(id)
            .with_parent_snapshot_id(metadata.current_snapshot_id())
            .with_sequence_number(metadata.next_sequence_number())
            .with_timestamp_ms(self.table.now_millis())
            .with_manifest_list(list)
            .with_summary(summary)
            .with_schema_id(metadata.current_schema_id());
        let snapshot = match next_row_id {
            Some(next) => snapshot
                .with_row_range(metadata.next_row_id(), next - metadata.next_row_id())
                .build(),
            None => snapshot.build(),
        };
        let retention = self.table.refs.get(MAIN_BRANCH).map(|main| main.retention.clone());
        let reference = SnapshotReference::new(id, retention.unwrap_or(SnapshotRetention::branch(None, None, None)));
        let mut updates = vec![
            TableUpdate::AddSnapshot { snapshot },
            TableUpdate::SetSnapshotRef {
                ref_name: MAIN_BRANCH.into(),
                reference,
            },
        ];
        if !edit.properties.is_empty() {
            updates.push(TableUpdate::SetProperties {
                updates: edit.properties,
            });
        }
        let is_unmoved = TableRequirement::RefSnapshotIdMatch {
            r#ref: MAIN_BRANCH.into(),
            snapshot_id: metadata.current_snapshot_id(),
        };
        self.warehouse
            .catalog
            .commit(self.table, vec![self.table.is_same_table(), is_unmoved], updates)
            .await
    }

    fn summary(&self, edit: &SnapshotEdit) -> Summary {
        let mut figures = HashMap::new();
        for (content, files, rows, removal) in [
            (DataContentType::Data, "data-files", "records", "deleted"),
            (
                DataContentType::PositionDeletes,
                "delete-files",
                "position-deletes",
                "removed",
            ),
        ] {
            let count = |files: &mut dyn Iterator<Item = &Arc<LiveFile>>| {
                files
                    .filter(|file| file.content == content)
                    .fold([0, 0], |[files, rows], it| [files + 1, rows + it.rows])
            };
            let added = count(&mut edit.added.iter().map(|it| &it.0));
            let removed = count(&mut edit.removed.iter());
            let before = count(&mut self.manifest_cache.files(content));
            for (index, what) in [files, rows].into_iter().enumerate() {
                if added[index] > 0 {
                    figures.insert(format!("added-{what}"), added[index]);
                }
                if removed[index] > 0 {
                    figures.insert(format!("{removal}-{what}"), removed[index]);
                }
                figures.insert(format!("total-{what}"), before[index] + added[index] - removed[index]);
            }
        }
        let live = self.manifest_cache.manifests.iter().flat_map(|(_, files)| files.iter());
        let bytes: u64 = live
            .chain(edit.added.iter().map(|it| &it.0))
            .map(|file| file.bytes)
            .sum();
        figures.insert(
            "total-files-size".into(),
            bytes - edit.removed.iter().map(|file| file.bytes).sum::<u64>(),
        );
        let by_equality = self
            .manifest_cache
            .files(DataContentType::EqualityDeletes)
            .map(|file| file.rows);
        figures.insert("total-equality-deletes".into(), by_equality.sum());

        // Other writers look for conflicts only in the kinds of snapshot that can have them.
        let only_adds = edit.removed.is_empty() && edit.added.iter().all(|it| it.0.content == DataContentType::Data);
        let operation = match (edit.is_upkeep, only_adds) {
            (true, _) => Operation::Replace,
            (_, true) => Operation::Append,
            _ => Operation::Overwrite,
        };
        let figures = figures.into_iter().map(|(name, figure)| (name, figure.to_string()));
        Summary {
            operation,
            additional_properties: figures.chain([("engine-name".into(), "tailrace".into())]).collect(),
        }
    }
}

impl SnapshotDraft<'_> {
    fn writer(&self, spec: i32, schema: SchemaRef, content: ManifestContentType) -> Result<ManifestWriter> {
        let table = self.attempt.table;
        let unknown = || {
            Error::new(
                ErrorKind::Blocked,
                format!("the table has no partition spec {spec}"),
                "Restore its metadata.",
            )
        };
        let spec = (**table.metadata.partition_spec_by_id(spec).ok_or_else(unknown)?).clone();
        let output = self.memory.new_output("manifest").map_err(cannot(DOING))?;
        let builder = ManifestWriterBuilder::new(output, Some(self.id), schema, spec);
        match (content, table.has_row_lineage()) {
            (ManifestContentType::Data, false) => Ok(builder.build_v2_data()),
            (ManifestContentType::Data, true) => Ok(builder.build_v3_data()),
            (ManifestContentType::Deletes, _) => table
                .require_writable(Mode::Upsert)
                .map(|()| builder.build_v2_deletes()),
        }
    }

    async fn store(&self, from: &str, file: String) -> Result<String> {
        let location = format!("{}/{file}", self.attempt.table.folder("metadata"));
        let bytes = self
            .memory
            .new_input(from)
            .map_err(cannot(DOING))?
            .read()
            .await
            .map_err(cannot(DOING))?;
        self.attempt.warehouse.store.write(&location, bytes).await?;
        Ok(location)
    }

    async fn finish(&mut self, writer: ManifestWriter) -> Result<()> {
        let mut manifest = writer.write_manifest_file().await.map_err(cannot(DOING))?;
        manifest.manifest_path = self
            .store("manifest", format!("{}-m{}.avro", self.name, self.manifests.len()))
            .await?;
        self.manifests.push(manifest);
        Ok(())
    }

    async fn add(&mut self, files: Vec<(Arc<LiveFile>, DataFile)>) -> Result<()> {
        let mut groups = HashMap::<_, Vec<_>>::new();
        for (live, file) in files {
            groups
                .entry((live.part.0, live.content == DataContentType::Data))
                .or_default()
                .push(file);
        }
        for ((spec, is_data), files) in groups {
            let content = if is_data {
                ManifestContentType::Data
            } else {
                ManifestContentType::Deletes
            };
            let mut writer = self.writer(spec, self.attempt.table.metadata.current_schema().clone(), content)?;
            // The files take the snapshot's sequence number.
            for file in files {
                writer.add_file(file, -1).map_err(cannot(DOING))?;
            }
            self.finish(writer).await?;
        }
        Ok(())
    }

    /// This method keeps the manifests that need no change, and rewrites those that lose a file or are worth merging.
    async fn carry_over(&mut self, removed: &HashSet<&str>) -> Result<()> {
        let mut groups = HashMap::<_, Vec<_>>::new();
        for (manifest, files) in self
            .attempt
            .manifest_cache
            .manifests
            .iter()
            .filter(|(_, files)| !files.is_empty())
        {
            let loses = !removed.is_empty() && files.iter().any(|file| removed.contains(&*file.location));
            let group = groups.entry((
                manifest.partition_spec_id,
                manifest.content == ManifestContentType::Data,
            ));
            group.or_default().push((manifest, files.len() as u64, loses));
        }
        let merges = self.attempt.warehouse.config.upkeep.merge_manifests && !self.attempt.table.has_row_lineage();
        for group in groups.into_values() {
            let (losing, mut kept): (Vec<_>, Vec<_>) = group.into_iter().partition(|(.., loses)| *loses);
            let small = if merges {
                tiers::take_small(&mut kept, |it| it.1, FULL_MANIFEST)
            } else {
                Vec::new()
            };
            self.manifests
                .extend(kept.into_iter().map(|(manifest, ..)| manifest.clone()));
            let changing = losing.into_iter().chain(small);
            for together in tiers::pack(changing, |it| it.1, if merges { FULL_MANIFEST } else { 0 }) {
                self.rewrite(together.into_iter().map(|(manifest, ..)| manifest).collect(), removed)
                    .await?;
            }
        }
        Ok(())
    }

    async fn rewrite(&mut self, manifests: Vec<&ManifestFile>, removed: &HashSet<&str>) -> Result<()> {
        let table = self.attempt.table;
        let mut writers = Vec::<(SchemaRef, ManifestWriter)>::new();
        for listed in manifests {
            let (entries, about) = read_manifest(&self.attempt.warehouse.store, &listed.manifest_path)
                .await?
                .into_parts();
            // Bounds are read by their manifest's schema, and only the current one is wide enough for them all. But
            // entries keep the partition types that they were written with.
            let kinds = about
                .partition_spec()
                .partition_type(about.schema())
                .map_err(cannot(DOING))?;
            let fits = kinds == partition_type(table, listed.partition_spec_id)?;
            let schema = if fits {
                table.metadata.current_schema()
            } else {
                about.schema()
            };
            let index = writers
                .iter()
                .position(|(known, _)| known == schema)
                .unwrap_or(writers.len());
            if index == writers.len() {
                writers.push((
                    schema.clone(),
                    self.writer(listed.partition_spec_id, schema.clone(), listed.content)?,
                ));
            }
            for entry in entries
                .into_iter()
                .filter(|entry| entry.is_alive())
                .map(Arc::unwrap_or_clone)
            {
                let sequence = entry.sequence_number.unwrap_or(listed.sequence_number);
                let file_sequence = Some(entry.file_sequence_number.unwrap_or(sequence));
                let added_by = entry.snapshot_id.unwrap_or(listed.added_snapshot_id);
                let writer = &mut writers[index].1;
                let written = if removed.contains(entry.file_path()) {
                    writer.add_delete_file(entry.data_file, sequence, file_sequence)
                } else {
                    writer.add_existing_file(entry.data_file, added_by, sequence, file_sequence)
                };
                written.map_err(cannot(DOING))?;
            }
        }
        for (_, writer) in writers {
            self.finish(writer).await?;
        }
        Ok(())
    }

    /// This method returns the list's location and the next free row id, if rows have ids.
    async fn write_list(mut self) -> Result<(String, Option<u64>)> {
        let table = self.attempt.table;
        let metadata = &self.attempt.table.metadata;
        let parent = metadata.current_snapshot_id();
        let sequence = metadata.next_sequence_number();
        let write = async {
            let output = self.memory.new_output("list")?.writer().await?;
            let mut list = if table.has_row_lineage() {
                ManifestListWriter::v3(output, self.id, parent, sequence, Some(metadata.next_row_id()))
            } else {
                ManifestListWriter::v2(output, self.id, parent, sequence)
            };
            list.add_manifests(self.manifests.drain(..))?;
            let next_row_id = list.next_row_id();
            list.close().await.map(|_| next_row_id)
        };
        let next_row_id = write.await.map_err(cannot(DOING))?;
        Ok((
            self.store("list", format!("snap-{}-0-{}.avro", self.id, self.name))
                .await?,
            next_row_id,
        ))
    }
}
