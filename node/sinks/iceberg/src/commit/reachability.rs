//! This module finds the files that a table's snapshots need. Only other files may ever be deleted.

use std::collections::HashSet;

use futures_util::{StreamExt, TryStreamExt, stream};
use iceberg::spec::SnapshotRef;
use tailrace_change::Result;
use xxhash_rust::xxh3::xxh3_128;

use super::manifest_cache::{manifests_of, read_manifest};
use crate::catalog::LoadedTable;
use crate::store::{Store, split};

/// A location has the same hash however its scheme is spelt.
pub type LocationHash = u128;

pub fn location_hash(location: &str) -> LocationHash {
    xxh3_128(split(location).1.as_bytes())
}

pub fn is_collected(table: &LoadedTable) -> bool {
    table.flag("gc.enabled", true)
}

/// This function visits each file that these snapshots need, but for the manifests in `skip` and what only they hold.
pub async fn walk(
    store: &Store,
    snapshots: Vec<SnapshotRef>,
    skip: &HashSet<LocationHash>,
    mut visit: impl FnMut(&str),
) -> Result<()> {
    let mut manifests = HashSet::new();
    for snapshot in snapshots {
        visit(snapshot.manifest_list());
        manifests.extend(
            manifests_of(store, &snapshot)
                .await?
                .into_iter()
                .map(|manifest| manifest.manifest_path),
        );
    }
    manifests.retain(|location| !skip.contains(&location_hash(location)));
    let read = |location: String| async move { read_manifest(store, &location).await.map(|it| (location, it)) };
    let mut manifests = stream::iter(manifests).map(read).buffer_unordered(4).boxed();
    while let Some((location, manifest)) = manifests.try_next().await? {
        visit(&location);
        for entry in manifest.entries().iter().filter(|entry| entry.is_alive()) {
            visit(entry.file_path());
        }
    }
    Ok(())
}

pub async fn needed(store: &Store, table: &LoadedTable) -> Result<HashSet<LocationHash>> {
    let mut needed = HashSet::new();
    let snapshots = table.metadata.snapshots().cloned().collect();
    walk(store, snapshots, &HashSet::new(), |location| {
        _ = needed.insert(location_hash(location))
    })
    .await?;
    Ok(needed)
}
