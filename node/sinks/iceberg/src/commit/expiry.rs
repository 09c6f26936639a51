//! This module expires old snapshots, and deletes the files that only they needed.

use std::collections::{HashMap, HashSet};

use iceberg::spec::{MAIN_BRANCH, SnapshotRef, SnapshotRetention};
use iceberg::{TableRequirement, TableUpdate};
use tailrace_change::{Result, TableName};
use uuid::Uuid;

use super::reachability::{is_collected, location_hash, needed, walk};
use crate::IcebergConfig;
use crate::catalog::LoadedTable;
use crate::store::split;
use crate::warehouse::Warehouse;

const MOST_AGE: &str = "history.expire.max-snapshot-age-ms";
const FEWEST_KEPT: &str = "history.expire.min-snapshots-to-keep";
/// Each commit rewrites the list of all snapshots, so no more than these are kept unless someone has named an age.
pub const MOST_SNAPSHOTS: i64 = 1000;

/// Whoever made a table decides how long its history is kept, unless the pipeline says otherwise.
fn is_expired_by_us(warehouse: &Warehouse, table: &LoadedTable) -> bool {
    let is_legible = |key: &&str| table.property(key).is_none_or(|text| text.parse::<i64>().is_ok());
    warehouse
        .config
        .upkeep
        .expire_snapshots
        .unwrap_or_else(|| table.was_created_by_tailrace())
        && is_collected(table)
        && [MOST_AGE, FEWEST_KEPT].iter().all(is_legible)
}

fn number(table: &LoadedTable, property: &str) -> Option<i64> {
    table.property(property)?.parse().ok()
}

/// This function returns for how many milliseconds the table's owner, or else the pipeline, wants snapshots kept.
fn named_age(table: &LoadedTable, config: &IcebergConfig) -> Option<i64> {
    number(table, MOST_AGE).or(config.upkeep.keep_snapshots.map(|keep| keep.as_millis() as i64))
}

/// This function returns the snapshots that are old, and that no branch or tag keeps.
fn expired(table: &LoadedTable, config: &IcebergConfig) -> Vec<SnapshotRef> {
    let metadata = &table.metadata;
    let age = named_age(table, config);
    let fewest = number(table, FEWEST_KEPT).unwrap_or(1);
    let now = tailrace_change::now_micros() / 1000;
    let is_young = |snapshot: &SnapshotRef, age: Option<i64>| {
        let commits = metadata.last_sequence_number() - snapshot.sequence_number();
        if age.is_none() && commits + 1 >= MOST_SNAPSHOTS {
            return false;
        }
        let age = age.unwrap_or(config.upkeep.snapshot_age().as_millis() as i64);
        // After a commit by a fast clock the table's time stands still, so the commits since are counted instead.
        let counted = commits.saturating_mul(config.commit_interval.as_millis() as i64 / 2);
        if snapshot.timestamp_ms() > now + 60_000 {
            counted <= age
        } else {
            snapshot.timestamp_ms() >= now.saturating_sub(age)
        }
    };
    let mut kept: HashSet<_> = metadata.current_snapshot_id().into_iter().collect();
    for reference in table.refs.values() {
        let (fewest, age) = match reference.retention {
            SnapshotRetention::Branch {
                min_snapshots_to_keep: own_fewest,
                max_snapshot_age_ms: own_age,
                ..
            } => (own_fewest.map_or(fewest, Into::into).max(1), own_age.or(age)),
            SnapshotRetention::Tag { .. } => (1, Some(-1)),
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
            follows_young = age.is_none_or(|age| age >= 0) && is_young(snapshot, age);
        }
    }
    metadata
        .snapshots()
        .filter(|it| !kept.contains(&it.snapshot_id()) && !is_young(it, age))
        .cloned()
        .collect()
}

/// This function returns the snapshots that are gone, whose files are still to be deleted.
pub async fn expire(warehouse: &Warehouse, table: &LoadedTable) -> Result<Vec<SnapshotRef>> {
    let mut gone = expired(table, &warehouse.config);
    if gone.is_empty() || !is_expired_by_us(warehouse, table) {
        return Ok(Vec::new());
    }
    let mut tips: HashMap<_, _> = table
        .refs
        .iter()
        .map(|(name, it)| (name.clone(), Some(it.snapshot_id)))
        .collect();
    tips.insert(MAIN_BRANCH.into(), table.metadata.current_snapshot_id());
    let unmoved = tips
        .into_iter()
        .map(|(r#ref, snapshot_id)| TableRequirement::RefSnapshotIdMatch { r#ref, snapshot_id });
    let removal = TableUpdate::RemoveSnapshots {
        snapshot_ids: gone.iter().map(|it| it.snapshot_id()).collect(),
    };
    let is_done = warehouse
        .catalog
        .commit(table, unmoved.chain([table.is_same_table()]).collect(), vec![removal])
        .await?;
    // A query may still be reading a snapshot that went only for its number. Its files go later, as orphans.
    let upkeep = &warehouse.config.upkeep;
    if upkeep.remove_orphans && named_age(table, &warehouse.config).is_none() {
        let oldest = tailrace_change::now_micros() / 1000 - upkeep.snapshot_age().as_millis() as i64;
        gone.retain(|snapshot| snapshot.timestamp_ms() < oldest);
    }
    Ok(if is_done { gone } else { Vec::new() })
}

pub async fn delete_expired(warehouse: &Warehouse, name: &TableName, uuid: Uuid, gone: Vec<SnapshotRef>) -> Result<()> {
    // The table is loaded afresh, so that nothing rests on what the catalog was believed to have done.
    let table = warehouse.catalog.load(name).await?;
    // A table that has been renamed meanwhile may still need what its successor does not.
    let Some(table) = table.filter(|table| table.metadata.uuid() == uuid) else {
        return Ok(());
    };
    let needed = needed(&warehouse.store, &table).await?;
    let mut unneeded = HashSet::new();
    let homes = [
        table.metadata.location().to_owned(),
        table.folder("data"),
        table.folder("metadata"),
    ];
    let is_home = |location: &str| {
        homes
            .iter()
            .any(|home| split(location).1.starts_with(&format!("{}/", split(home).1)))
    };
    walk(&warehouse.store, gone, &needed, |location| {
        if !needed.contains(&location_hash(location)) && is_home(location) {
            unneeded.insert(location.to_owned());
        }
    })
    .await?;
    warehouse.store.remove_all(unneeded.into_iter().collect()).await
}

#[cfg(test)]
mod tests {
    use iceberg::spec::{Schema, Snapshot, SnapshotReference};

    use super::*;
    use crate::catalog::NewTable;
    use crate::commit::summary;

    #[tokio::test]
    async fn only_a_named_age_keeps_over_a_thousand_snapshots() {
        let (shared, _directory) = crate::testing::shared("100ms");
        let (warehouse, name) = (&shared.warehouse, TableName::new("d", "t"));
        let table = NewTable {
            schema: Schema::builder().build().unwrap(),
            spec: Default::default(),
            properties: Default::default(),
        };
        warehouse.catalog.create(&name, table).await.unwrap();
        let load = async || warehouse.catalog.load(&name).await.unwrap().unwrap();
        let table = load().await;
        let add = |id: i64| TableUpdate::AddSnapshot {
            snapshot: Snapshot::builder()
                .with_snapshot_id(id)
                .with_parent_snapshot_id((id > 1).then_some(id - 1))
                .with_sequence_number(id)
                .with_timestamp_ms(table.now_millis())
                .with_manifest_list("list")
                .with_summary(summary::of(&Default::default(), &Default::default()))
                .build(),
        };
        let main = TableUpdate::SetSnapshotRef {
            ref_name: MAIN_BRANCH.into(),
            reference: SnapshotReference::new(1200, SnapshotRetention::branch(None, None, None)),
        };
        let updates = (1..=1200).map(add).chain([main]).collect();
        assert!(warehouse.catalog.commit(&table, Vec::new(), updates).await.unwrap());

        let mut with_age = warehouse.config.clone();
        with_age.upkeep.keep_snapshots = Some(with_age.upkeep.snapshot_age());
        assert_eq!(expired(&load().await, &with_age).len(), 0);
        let to_delete = expire(warehouse, &load().await).await.unwrap();
        let table = load().await;
        let oldest = table.metadata.snapshots().map(|it| it.snapshot_id()).min();
        assert_eq!((table.metadata.snapshots().len(), oldest), (1000, Some(201)));
        assert_eq!(to_delete.len(), 0, "a query may still read their files");
    }

    #[tokio::test]
    async fn every_value_of_gc_enabled_but_true_keeps_the_files() {
        let (shared, _directory) = crate::testing::shared("10s");
        for (value, is_on) in [("TRUE", true), ("FALSE", false), ("no", false), ("", false)] {
            let (name, properties) = (
                TableName::new("d", format!("t{value}")),
                [("gc.enabled".into(), value.into())],
            );
            let schema = Schema::builder().build().unwrap();
            let table = NewTable {
                schema,
                spec: Default::default(),
                properties: properties.into(),
            };
            shared.warehouse.catalog.create(&name, table).await.unwrap();
            let table = shared.warehouse.catalog.load(&name).await.unwrap().unwrap();
            assert_eq!(
                (is_collected(&table), is_expired_by_us(&shared.warehouse, &table)),
                (is_on, is_on),
                "{value}"
            );
        }
    }
}
