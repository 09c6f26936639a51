//! This catalog has no server. As in Iceberg's Hadoop catalog, whoever first creates `vN.metadata.json` wins.

use std::sync::Arc;

use async_trait::async_trait;
use futures_util::future::try_join_all;
use iceberg::{TableRequirement, TableUpdate};
use tailrace_change::{Result, TableName};

use super::metadata::{GZIP_SUFFIX, PLAIN_SUFFIX};
use super::{Catalog, LoadedTable, NewTable, NextMetadata, table_location};
use crate::store::Store;

/// Iceberg's Java library tries the suffixes in this order.
const SUFFIXES: [&str; 3] = [PLAIN_SUFFIX, GZIP_SUFFIX, ".metadata.json.gz"];

pub struct Folder {
    pub root: String,
    pub store: Arc<Store>,
}

fn version_of(location: &str) -> Option<u64> {
    let name = location.rsplit('/').next()?.strip_prefix('v')?;
    SUFFIXES
        .iter()
        .find_map(|suffix| name.strip_suffix(suffix)?.parse().ok())
}

impl Folder {
    fn file(&self, name: &TableName, file: &str) -> String {
        format!("{}/metadata/{file}", table_location(&self.root, name))
    }

    /// This method returns the version with its file, if that exists.
    async fn find(&self, name: &TableName, version: u64) -> Result<Option<(u64, String)>> {
        for suffix in SUFFIXES {
            let location = self.file(name, &format!("v{version}{suffix}"));
            if self.store.exists(&location).await? {
                return Ok(Some((version, location)));
            }
        }
        Ok(None)
    }

    /// This method creates a version's file, and returns its location unless someone else has written that version.
    ///
    /// The store excludes only a rival with the same suffix. Readers might take this file for a rival's with another,
    /// so that is looked for beforehand too. To yield is safe, since each attempt at a commit checks what the table
    /// has.
    async fn publish(&self, name: &TableName, version: u64, suffix: &str, bytes: Vec<u8>) -> Result<Option<String>> {
        let location = self.file(name, &format!("v{version}{suffix}"));
        if self.has_rival(name, version, suffix).await? || !self.store.write_new(&location, bytes).await? {
            return Ok(None);
        }
        if self.has_rival(name, version, suffix).await? {
            self.store.remove(location).await?;
            return Ok(None);
        }
        Ok(Some(location))
    }

    async fn has_rival(&self, name: &TableName, version: u64, own_suffix: &str) -> Result<bool> {
        let other_suffixes = SUFFIXES.into_iter().filter(|suffix| *suffix != own_suffix);
        let locations: Vec<_> = other_suffixes
            .map(|suffix| self.file(name, &format!("v{version}{suffix}")))
            .collect();
        let probes: Vec<_> = locations.iter().map(|location| self.store.exists(location)).collect();
        Ok(try_join_all(probes).await?.contains(&true))
    }

    async fn list(&self, name: &TableName) -> Result<Vec<(u64, String)>> {
        let files = self
            .store
            .list(&self.file(name, ""), |file| version_of(file).is_some())
            .await?;
        Ok(files
            .into_iter()
            .filter_map(|file| Some((version_of(&file)?, file)))
            .collect())
    }

    async fn point_to(&self, name: &TableName, version: u64) -> Result<()> {
        self.store
            .write(&self.file(name, "version-hint.text"), version.to_string())
            .await
    }

    async fn hint(&self, name: &TableName) -> Result<Option<u64>> {
        let hint = self.store.read_if_there(&self.file(name, "version-hint.text")).await?;
        Ok(hint.and_then(|text| str::from_utf8(&text).ok()?.trim().parse().ok()))
    }

    async fn latest(&self, name: &TableName) -> Result<Option<(u64, String)>> {
        let hint = self.hint(name).await?;
        let mut found = match hint {
            Some(hint) => self.find(name, hint).await?,
            None => None,
        };
        if found.is_none() {
            found = self.list(name).await?.into_iter().max();
        }
        let Some(mut latest) = found else { return Ok(None) };
        while let Some(next) = self.find(name, latest.0 + 1).await? {
            latest = next;
        }
        // Some readers trust the hint, and a writer may have died before it wrote one.
        if hint != Some(latest.0) {
            self.point_to(name, latest.0).await?;
        }
        Ok(Some(latest))
    }

    /// This method says whether the table has been deleted or made again since this version of it was loaded.
    async fn is_gone(&self, base: &LoadedTable) -> Result<bool> {
        let Some(bytes) = self.store.read_if_there(&base.location).await? else {
            // A listing confirms the 404.
            return Ok(self
                .list(&base.name)
                .await?
                .iter()
                .all(|(version, _)| Some(*version) != base.token.as_u64()));
        };
        Ok(!base.is_same_table_as(&bytes)?)
    }
}

#[async_trait]
impl Catalog for Folder {
    async fn load(&self, name: &TableName) -> Result<Option<LoadedTable>> {
        let Some((version, location)) = self.latest(name).await? else {
            return Ok(None);
        };
        LoadedTable::from_file(name, &self.store.read(&location).await?, location, version.into()).map(Some)
    }

    async fn create(&self, name: &TableName, table: NewTable) -> Result<()> {
        // The first version of a table that exists may have been removed, or be compressed.
        if !self.list(name).await?.is_empty() {
            return Ok(());
        }
        let (suffix, bytes) = NextMetadata::first(table.marked(), table_location(&self.root, name))?.file()?;
        self.publish(name, 1, suffix, bytes).await.map(drop)
    }

    async fn commit(&self, base: &LoadedTable, _: Vec<TableRequirement>, updates: Vec<TableUpdate>) -> Result<bool> {
        let next = base.successor(updates)?;
        let version = base.token.as_u64().unwrap_or_default() + 1;
        let (suffix, bytes) = next.file()?;
        let Some(location) = self.publish(&base.name, version, suffix, bytes).await? else {
            return Ok(false);
        };
        let is_gone = self.is_gone(base).await?;
        // Old versions are removed, so a writer that was frozen may find its number free again.
        if self.hint(&base.name).await? > Some(version) {
            return Ok(false);
        }
        // The new version would bring a deleted table back without its files, or hide the one that took its place.
        if is_gone {
            self.store.remove(location).await?;
            return Ok(false);
        }
        self.point_to(&base.name, version).await?;
        for outdated in next.outdated {
            self.store.remove(outdated).await?;
        }
        Ok(true)
    }
}

#[cfg(test)]
mod tests {
    use iceberg::spec::Schema;

    use super::*;

    fn new_table() -> NewTable {
        NewTable {
            schema: Schema::builder().build().unwrap(),
            spec: Default::default(),
            properties: [].into(),
        }
    }

    #[tokio::test]
    async fn a_commit_yields_to_a_rival_whose_file_has_another_suffix() {
        let (shared, directory) = crate::testing::shared("10s");
        let (catalog, name) = (&shared.warehouse.catalog, TableName::new("d", "t"));
        let set = |key: &str, value: &str| {
            vec![TableUpdate::SetProperties {
                updates: [(key.into(), value.into())].into(),
            }]
        };
        catalog.create(&name, new_table()).await.unwrap();
        let base = catalog.load(&name).await.unwrap().unwrap();
        assert!(
            catalog
                .commit(&base, Vec::new(), set("write.metadata.compression-codec", "gzip"))
                .await
                .unwrap()
        );
        assert!(!catalog.commit(&base, Vec::new(), set("a", "b")).await.unwrap());
        assert!(!directory.path().join("d/t/metadata/v2.metadata.json").exists());
        assert!(
            catalog
                .load(&name)
                .await
                .unwrap()
                .unwrap()
                .location
                .ends_with("v2.gz.metadata.json")
        );
    }

    #[tokio::test]
    async fn a_commit_neither_brings_a_deleted_table_back_nor_hides_its_successor() {
        let (shared, directory) = crate::testing::shared("10s");
        let (catalog, name) = (&shared.warehouse.catalog, TableName::new("d", "t"));
        let update = || {
            vec![TableUpdate::SetProperties {
                updates: [("a".into(), "b".into())].into(),
            }]
        };
        catalog.create(&name, new_table()).await.unwrap();
        let deleted = catalog.load(&name).await.unwrap().unwrap();
        std::fs::remove_dir_all(directory.path().join("d/t")).unwrap();
        assert!(!catalog.commit(&deleted, Vec::new(), update()).await.unwrap());
        assert!(catalog.load(&name).await.unwrap().is_none());

        catalog.create(&name, new_table()).await.unwrap();
        assert!(!catalog.commit(&deleted, Vec::new(), update()).await.unwrap());
        assert_ne!(
            catalog.load(&name).await.unwrap().unwrap().metadata.uuid(),
            deleted.metadata.uuid()
        );
    }
}
