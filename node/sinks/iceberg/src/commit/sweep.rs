//! Expires snapshots, and deletes the files that nothing needs any more.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use futures_util::{StreamExt, TryStreamExt, stream};
use iceberg::spec::{MAIN_BRANCH, SnapshotRef, SnapshotRetention};
use iceberg::{TableRequirement, TableUpdate};
use tailrace_change::{Result, TableName};
use tailrace_connector::CommitQueue;
use uuid::Uuid;
use xxhash_rust::xxh3::xxh3_128;

use super::listing::{manifests_of, read_manifest};
use crate::catalog::Loaded;
use crate::lake::{Lake, Names};
use crate::queue::Queue;
use crate::store::{Store, split};

/// For all of a node's tables.
pub static RUNNING: tokio::sync::Semaphore = tokio::sync::Semaphore::const_new(2);

const MOST_AGE: &str = "history.expire.max-snapshot-age-ms";
const FEWEST_KEPT: &str = "history.expire.min-snapshots-to-keep";

/// A location's digest, the same however its scheme is spelt.
type Mark = u128;

fn mark(location: &str) -> Mark {
    xxh3_128(split(location).1.as_bytes())
}

fn is_collected(table: &Loaded) -> bool {
    table.flag("gc.enabled", true)
}

/// Whoever made a table decides how long its history is kept, unless the pipeline says otherwise.
fn is_expired_by_us(lake: &Lake, table: &Loaded) -> bool {
    let is_legible = |key: &&str| table.property(key).is_none_or(|text| text.parse::<i64>().is_ok());
    lake.config.upkeep.expire_snapshots.unwrap_or_else(|| table.was_created_by_tailrace())
        && is_collected(table)
        && [MOST_AGE, FEWEST_KEPT].iter().all(is_legible)
}

/// The snapshots that are old, and that no branch or tag keeps.
fn expired(table: &Loaded, keep: Duration, interval: Duration) -> Vec<SnapshotRef> {
    let metadata = &table.metadata;
    let setting = |key| table.property(key).and_then(|text| text.parse::<i64>().ok());
    let age = setting(MOST_AGE).unwrap_or(keep.as_millis() as i64);
    let fewest = setting(FEWEST_KEPT).unwrap_or(1);
    let now = tailrace_change::now_micros() / 1000;
    let is_young = |snapshot: &SnapshotRef, age: i64| {
        // After a commit by a fast clock the table's time stands still, so the commits since are counted instead.
        let commits = metadata.last_sequence_number() - snapshot.sequence_number();
        let counted = commits.saturating_mul(interval.as_millis() as i64 / 2);
        if snapshot.timestamp_ms() > now + 60_000 {
            counted <= age
        } else {
            snapshot.timestamp_ms() >= now.saturating_sub(age)
        }
    };
    let mut kept: HashSet<_> = metadata.current_snapshot_id().into_iter().collect();
    for reference in table.refs.values() {
        let (fewest, age) = match reference.retention {
            SnapshotRetention::Branch { min_snapshots_to_keep: own_fewest, max_snapshot_age_ms: own_age, .. } => {
                (own_fewest.map_or(fewest, Into::into).max(1), own_age.unwrap_or(age))
            }
            SnapshotRetention::Tag { .. } => (1, -1),
        };
        let parent = |snapshot: &&SnapshotRef| metadata.snapshot_by_id(snapshot.parent_snapshot_id()?);
        let line = std::iter::successors(metadata.snapshot_by_id(reference.snapshot_id), parent)
            .take(metadata.snapshots().len());
        // A reader may have begun on a snapshot until its successor came, so one more than the young ones stays.
        let mut follows_young = false;
        for (snapshot, count) in line.zip(0..) {
            if count >= fewest && !follows_young {
                break;
            }
            kept.insert(snapshot.snapshot_id());
            follows_young = age >= 0 && is_young(snapshot, age);
        }
    }
    metadata.snapshots().filter(|it| !kept.contains(&it.snapshot_id()) && !is_young(it, age)).cloned().collect()
}

/// Returns the snapshots that are gone, whose files are still to be deleted.
pub async fn expire(lake: &Lake, table: &Loaded) -> Result<Vec<SnapshotRef>> {
    let gone = expired(table, lake.config.upkeep.keep_snapshots, lake.config.commit_interval);
    if gone.is_empty() || !is_expired_by_us(lake, table) {
        return Ok(Vec::new());
    }
    let mut tips: HashMap<_, _> = table.refs.iter().map(|(name, it)| (name.clone(), Some(it.snapshot_id))).collect();
    tips.insert(MAIN_BRANCH.into(), table.metadata.current_snapshot_id());
    let unmoved =
        tips.into_iter().map(|(r#ref, snapshot_id)| TableRequirement::RefSnapshotIdMatch { r#ref, snapshot_id });
    let removal = TableUpdate::RemoveSnapshots { snapshot_ids: gone.iter().map(|it| it.snapshot_id()).collect() };
    let is_done = lake.catalog.commit(table, unmoved.chain([table.is_same_table()]).collect(), vec![removal]).await?;
    Ok(if is_done { gone } else { Vec::new() })
}

/// Visits each file that these snapshots need, but for the manifests in `skip` and what only they hold.
async fn walk(
    store: &Store,
    snapshots: Vec<SnapshotRef>,
    skip: &HashSet<Mark>,
    mut visit: impl FnMut(&str),
) -> Result<()> {
    let mut manifests = HashSet::new();
    for snapshot in snapshots {
        visit(snapshot.manifest_list());
        manifests.extend(manifests_of(store, &snapshot).await?.into_iter().map(|manifest| manifest.manifest_path));
    }
    manifests.retain(|location| !skip.contains(&mark(location)));
    let read = |location: String| async move { read_manifest(store, &location).await.map(|it| (location, it)) };
    let mut manifests = stream::iter(manifests).map(read).buffer_unordered(4).boxed();
    while let Some((location, manifest)) = manifests.try_next().await? {
        visit(&location);
        manifest.entries().iter().filter(|entry| entry.is_alive()).for_each(|entry| visit(entry.file_path()));
    }
    Ok(())
}

async fn needed(store: &Store, table: &Loaded) -> Result<HashSet<Mark>> {
    let mut needed = HashSet::new();
    let snapshots = table.metadata.snapshots().cloned().collect();
    walk(store, snapshots, &HashSet::new(), |location| _ = needed.insert(mark(location))).await?;
    Ok(needed)
}

pub async fn delete_expired(lake: &Lake, name: &TableName, uuid: Uuid, gone: Vec<SnapshotRef>) -> Result<()> {
    // Loaded afresh, so that nothing rests on what the catalog was believed to have done.
    let table = lake.catalog.load(name).await?;
    // A table that has been renamed meanwhile may still need what its successor does not.
    let Some(table) = table.filter(|table| table.metadata.uuid() == uuid) else { return Ok(()) };
    let (needed, mut unneeded) = (needed(&lake.store, &table).await?, HashSet::new());
    let homes = [table.metadata.location().to_owned(), table.folder("data"), table.folder("metadata")];
    let is_home =
        |location: &str| homes.iter().any(|home| split(location).1.starts_with(&format!("{}/", split(home).1)));
    walk(&lake.store, gone, &needed, |location| {
        unneeded.extend((!needed.contains(&mark(location)) && is_home(location)).then(|| location.to_owned()));
    })
    .await?;
    lake.store.remove_all(unneeded.into_iter().collect()).await
}

/// This pipeline's files that neither the table nor a plan needed when it last looked.
///
/// A file is an orphan only if it is still so a whole `orphan_age` later, by which time its writer has handed it in or
/// given up. That time is the process's own, so no clock of a node or a store can make a file seem old.
pub struct Suspects {
    pub since: Instant,
    marks: HashSet<Mark>,
}

pub async fn remove_orphans(
    lake: &Lake,
    plans: &dyn CommitQueue,
    names: &Names,
    name: &TableName,
    earlier: Option<Suspects>,
) -> Result<Option<Suspects>> {
    // In this order, since a file passes from a plan to the table.
    let pending = plans.pending(true).await?;
    let Some(table) = lake.catalog.load(name).await?.filter(is_collected) else { return Ok(None) };
    let mut needed = needed(&lake.store, &table).await?;
    let queue = Queue::of(&pending)?;
    if queue.lists.iter().any(|list| list.table == *name) {
        return Ok(None);
    }
    needed.extend(queue.work.iter().flat_map(|work| &work.table.files).map(|file| mark(&file.location)));
    let (mut marks, mut orphans) = (HashSet::new(), Vec::new());
    let holding = lake.holding_folder();
    let folders: HashSet<_> =
        [table.folder("data"), table.folder("metadata")].into_iter().chain(holding.clone()).collect();
    for folder in folders {
        let ours = match lake.store.list(&folder, names.is_ours(table.metadata.uuid())).await {
            // A node may have access only to the tables' own folders.
            Err(_) if holding.as_ref() == Some(&folder) => continue,
            listed => listed?.into_iter(),
        };
        // Another table's folder may lie within this one.
        let is_directly_in = |location: &String| location.rsplit_once('/').is_some_and(|(parent, _)| parent == folder);
        for location in ours.filter(|location| is_directly_in(location) && !needed.contains(&mark(location))) {
            match earlier.as_ref().is_some_and(|earlier| earlier.marks.contains(&mark(&location))) {
                true => orphans.push(location),
                false => _ = marks.insert(mark(&location)),
            }
        }
    }
    lake.store.remove_all(orphans).await?;
    Ok(Some(Suspects { since: Instant::now(), marks }))
}

#[cfg(test)]
mod tests {
    use iceberg::spec::{DataContentType, DataFileBuilder, DataFileFormat, Schema};

    use super::*;
    use crate::catalog::NewTable;
    use crate::commit::listing::{Listing, LiveFile};
    use crate::commit::snapshot::{Attempt, Edit};

    #[tokio::test]
    async fn every_value_of_gc_enabled_but_true_keeps_the_files() {
        let (station, _warehouse) = crate::testing::station("10s");
        for (value, is_on) in [("TRUE", true), ("FALSE", false), ("no", false), ("", false)] {
            let (name, properties) = (TableName::new("d", format!("t{value}")), [("gc.enabled".into(), value.into())]);
            let schema = Schema::builder().build().unwrap();
            let table = NewTable { schema, spec: Default::default(), properties: properties.into() };
            station.lake.catalog.create(&name, table).await.unwrap();
            let table = station.lake.catalog.load(&name).await.unwrap().unwrap();
            assert_eq!((is_collected(&table), is_expired_by_us(&station.lake, &table)), (is_on, is_on), "{value}");
        }
    }

    /// As a former committer does, when it wakes amid a sweep and its successor has expired what it was reading.
    #[tokio::test]
    async fn a_sweep_that_finds_a_manifest_gone_removes_nothing() {
        let (station, _warehouse) = crate::testing::station("10s");
        let (lake, names, name) = (&*station.lake, station.names().await.unwrap(), TableName::new("d", "t"));
        let (schema, spec, properties) = (Schema::builder().build().unwrap(), Default::default(), HashMap::new());
        lake.catalog.create(&name, NewTable { schema, spec, properties }).await.unwrap();
        let table = &lake.catalog.load(&name).await.unwrap().unwrap();
        let rows = names.parquet(table.metadata.uuid(), &table.folder("data"), "");
        lake.store.write(&rows, "").await.unwrap();
        let suspects = remove_orphans(lake, &*station.plans, names, &name, None).await.unwrap();

        let mut entry = DataFileBuilder::default();
        entry.content(DataContentType::Data).file_format(DataFileFormat::Parquet).file_path(rows.clone());
        let entry = entry.record_count(1).file_size_in_bytes(0).build().unwrap();
        let edit = Edit { added: vec![(LiveFile::new(table, 0, &entry).unwrap(), entry)], ..Edit::default() };
        assert!(Attempt { lake, names, table, listing: &Listing::default() }.commit(edit).await.unwrap());
        let table = lake.catalog.load(&name).await.unwrap().unwrap();
        let manifests = manifests_of(&lake.store, table.metadata.current_snapshot().unwrap()).await.unwrap();
        lake.store.remove_all(vec![manifests[0].manifest_path.clone()]).await.unwrap();

        let outcome = remove_orphans(lake, &*station.plans, names, &name, suspects).await;
        assert_eq!(lake.store.list(&table.folder("data"), |_| true).await.unwrap(), [rows]);
        assert!(outcome.is_err_and(|error| error.to_string().ends_with(".avro is gone")));
    }

    #[tokio::test]
    async fn in_a_shared_folder_only_this_pipeline_s_orphans_of_this_table_go() {
        let (station, warehouse) = crate::testing::station("10s");
        let (lake, shared) = (&station.lake, format!("{}/shared", warehouse.path().display()));
        let create = async |name: &TableName| {
            let properties = ["write.data.path", "write.metadata.path"].map(|key| (key.into(), shared.clone())).into();
            let table = NewTable { schema: Schema::builder().build().unwrap(), spec: Default::default(), properties };
            lake.catalog.create(name, table).await.unwrap();
            lake.catalog.load(name).await.unwrap().unwrap().metadata.uuid()
        };
        let name = TableName::new("d", "t");
        let (table, neighbour) = (create(&name).await, create(&TableName::new("d", "neighbour")).await);
        let (ours, theirs) = (station.names().await.unwrap(), &Names { series: "theirs".into() });
        let files = |names: &Names, table| {
            [names.parquet(table, &shared, "-deletes"), format!("{shared}/snap-1-0-{}.avro", names.unique(table))]
        };
        let mut others = [files(ours, neighbour), files(theirs, table), files(theirs, neighbour)].concat();
        others.push(format!("{shared}/{}.parquet", uuid::Uuid::new_v4()));
        others.sort();
        for file in others.iter().chain(&files(ours, table)) {
            lake.store.write(file, "").await.unwrap();
        }
        let left = async || lake.store.list(&shared, |_| true).await.unwrap();

        let suspects = remove_orphans(lake, &*station.plans, ours, &name, None).await.unwrap();
        assert_eq!(left().await.len(), others.len() + 2, "none goes at first sight");
        remove_orphans(lake, &*station.plans, ours, &name, suspects).await.unwrap();
        let mut left = left().await;
        left.sort();
        assert_eq!(left, others);
    }
}
