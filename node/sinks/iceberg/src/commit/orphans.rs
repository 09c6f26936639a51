//! This module removes the files that this pipeline wrote and that never joined their table.

use std::collections::HashSet;
use std::time::Instant;

use tailrace_change::{Result, TableName};
use tailrace_connector::CommitQueue;

use super::reachability::{LocationHash, is_collected, location_hash, needed};
use crate::file_names::FileNames;
use crate::queue::PlanQueue;
use crate::warehouse::Warehouse;

/// At the last search, neither the table nor a plan needed these files of the pipeline.
///
/// A file is an orphan only if it is still unneeded a whole `orphan_age` later, by which time its writer has submitted
/// it or given up. That time is the process's own, so no clock of a node or a store can make a file seem old.
pub struct OrphanCandidates {
    pub since: Instant,
    hashes: HashSet<LocationHash>,
}

pub async fn remove_orphans(
    warehouse: &Warehouse,
    plans: &dyn CommitQueue,
    names: &FileNames,
    name: &TableName,
    earlier: Option<OrphanCandidates>,
) -> Result<Option<OrphanCandidates>> {
    // The plans are read first, since a file passes from a plan to the table.
    let pending = plans.pending(true).await?;
    let Some(table) = warehouse.catalog.load(name).await?.filter(is_collected) else {
        return Ok(None);
    };
    let mut needed = needed(&warehouse.store, &table).await?;
    let queue = PlanQueue::of(&pending)?;
    if queue.lists.iter().any(|list| list.table == *name) {
        return Ok(None);
    }
    needed.extend(
        queue
            .work
            .iter()
            .flat_map(|work| &work.table.files)
            .map(|file| location_hash(&file.location)),
    );
    let mut hashes = HashSet::new();
    let mut orphans = Vec::new();
    let holding = warehouse.holding_folder();
    let folders: HashSet<_> = [table.folder("data"), table.folder("metadata")]
        .into_iter()
        .chain(holding.clone())
        .collect();
    for folder in folders {
        let ours = match warehouse
            .store
            .list(&folder, names.is_ours(table.metadata.uuid()))
            .await
        {
            // A node may have access only to the tables' own folders.
            Err(_) if holding.as_ref() == Some(&folder) => continue,
            listed => listed?.into_iter(),
        };
        // Another table's folder may lie within this one.
        let is_directly_in = |location: &String| location.rsplit_once('/').is_some_and(|(parent, _)| parent == folder);
        for location in ours.filter(|location| is_directly_in(location) && !needed.contains(&location_hash(location))) {
            if earlier
                .as_ref()
                .is_some_and(|earlier| earlier.hashes.contains(&location_hash(&location)))
            {
                orphans.push(location);
            } else {
                hashes.insert(location_hash(&location));
            }
        }
    }
    warehouse.store.remove_all(orphans).await?;
    Ok(Some(OrphanCandidates {
        since: Instant::now(),
        hashes,
    }))
}

#[cfg(test)]
mod tests {
    use iceberg::spec::{DataContentType, DataFileBuilder, DataFileFormat, Schema};

    use super::*;
    use crate::catalog::NewTable;
    use crate::commit::manifest_cache::{LiveFile, ManifestCache, manifests_of};
    use crate::commit::snapshot::{CommitAttempt, SnapshotEdit};

    /// This happens to a former committer when it wakes amid a sweep and its successor has expired what it was reading.
    #[tokio::test]
    async fn a_sweep_that_finds_a_manifest_gone_removes_nothing() {
        let (shared, _directory) = crate::testing::shared("10s");
        let (warehouse, names, name) = (
            &*shared.warehouse,
            shared.names().await.unwrap(),
            TableName::new("d", "t"),
        );
        let (schema, spec, properties) = (
            Schema::builder().build().unwrap(),
            Default::default(),
            Default::default(),
        );
        warehouse
            .catalog
            .create(
                &name,
                NewTable {
                    schema,
                    spec,
                    properties,
                },
            )
            .await
            .unwrap();
        let table = &warehouse.catalog.load(&name).await.unwrap().unwrap();
        let rows = names.parquet(table.metadata.uuid(), &table.folder("data"), "");
        warehouse.store.write(&rows, "").await.unwrap();
        let orphan_candidates = remove_orphans(warehouse, &*shared.plans, names, &name, None)
            .await
            .unwrap();

        let mut entry = DataFileBuilder::default();
        entry
            .content(DataContentType::Data)
            .file_format(DataFileFormat::Parquet)
            .file_path(rows.clone());
        let entry = entry.record_count(1).file_size_in_bytes(0).build().unwrap();
        let edit = SnapshotEdit {
            added: vec![(LiveFile::new(table, 0, &entry).unwrap(), entry)],
            ..SnapshotEdit::default()
        };
        assert!(
            CommitAttempt {
                warehouse,
                names,
                table,
                manifest_cache: &ManifestCache::default()
            }
            .commit(edit)
            .await
            .unwrap()
        );
        let table = warehouse.catalog.load(&name).await.unwrap().unwrap();
        let manifests = manifests_of(&warehouse.store, table.metadata.current_snapshot().unwrap())
            .await
            .unwrap();
        warehouse
            .store
            .remove_all(vec![manifests[0].manifest_path.clone()])
            .await
            .unwrap();

        let outcome = remove_orphans(warehouse, &*shared.plans, names, &name, orphan_candidates).await;
        assert_eq!(
            warehouse.store.list(&table.folder("data"), |_| true).await.unwrap(),
            [rows]
        );
        assert!(outcome.is_err_and(|error| error.to_string().ends_with(".avro is gone")));
    }

    #[tokio::test]
    async fn in_a_shared_folder_only_this_pipeline_s_orphans_of_this_table_go() {
        let (shared, directory) = crate::testing::shared("10s");
        let (warehouse, folder) = (&shared.warehouse, format!("{}/shared", directory.path().display()));
        let create = async |name: &TableName| {
            let properties = ["write.data.path", "write.metadata.path"]
                .map(|key| (key.into(), folder.clone()))
                .into();
            let table = NewTable {
                schema: Schema::builder().build().unwrap(),
                spec: Default::default(),
                properties,
            };
            warehouse.catalog.create(name, table).await.unwrap();
            warehouse.catalog.load(name).await.unwrap().unwrap().metadata.uuid()
        };
        let name = TableName::new("d", "t");
        let (table, neighbour) = (create(&name).await, create(&TableName::new("d", "neighbour")).await);
        let (ours, theirs) = (
            shared.names().await.unwrap(),
            &FileNames {
                series: "theirs".into(),
            },
        );
        let files = |names: &FileNames, table| {
            [
                names.parquet(table, &folder, "-deletes"),
                format!("{folder}/snap-1-0-{}.avro", names.unique(table)),
            ]
        };
        let mut others = [files(ours, neighbour), files(theirs, table), files(theirs, neighbour)].concat();
        others.push(format!("{folder}/{}.parquet", uuid::Uuid::new_v4()));
        others.sort();
        for file in others.iter().chain(&files(ours, table)) {
            warehouse.store.write(file, "").await.unwrap();
        }
        let left = async || warehouse.store.list(&folder, |_| true).await.unwrap();

        let orphan_candidates = remove_orphans(warehouse, &*shared.plans, ours, &name, None)
            .await
            .unwrap();
        assert_eq!(left().await.len(), others.len() + 2, "none goes at first sight");
        remove_orphans(warehouse, &*shared.plans, ours, &name, orphan_candidates)
            .await
            .unwrap();
        let mut left = left().await;
        left.sort();
        assert_eq!(left, others);
    }
}
