//! A catalog with no server, laid out as Iceberg's Hadoop catalog is: whoever first creates `vN.metadata.json` wins.

use std::sync::Arc;

use async_trait::async_trait;
use iceberg::{TableRequirement, TableUpdate};
use tailrace_change::{Result, TableName};

use super::{Catalog, Loaded, NewTable, Successor, table_location};
use crate::store::Store;

pub struct Folder {
    pub root: String,
    pub store: Arc<Store>,
}

impl Folder {
    fn file(&self, name: &TableName, file: &str) -> String {
        format!("{}/metadata/{file}", table_location(&self.root, name))
    }

    fn version(&self, name: &TableName, version: u64) -> String {
        self.file(name, &format!("v{version}.metadata.json"))
    }

    async fn point_to(&self, name: &TableName, version: u64) -> Result<()> {
        self.store.write(&self.file(name, "version-hint.text"), version.to_string()).await
    }

    async fn hint(&self, name: &TableName) -> Result<Option<u64>> {
        let hint = self.store.read_if_there(&self.file(name, "version-hint.text")).await?;
        Ok(hint.and_then(|text| str::from_utf8(&text).ok()?.trim().parse().ok()))
    }

    async fn latest(&self, name: &TableName) -> Result<Option<u64>> {
        let hint = self.hint(name).await?;
        let mut version = match hint {
            Some(hint) if self.store.exists(&self.version(name, hint)).await? => hint,
            _ => {
                let number = |file: &str| file.rsplit_once('v')?.1.strip_suffix(".metadata.json")?.parse::<u64>().ok();
                let files = self.store.list(&self.file(name, ""), |file| number(file).is_some()).await?;
                let Some(highest) = files.iter().filter_map(|file| number(file)).max() else { return Ok(None) };
                highest
            }
        };
        while self.store.exists(&self.version(name, version + 1)).await? {
            version += 1;
        }
        // Some readers trust the hint, and a writer may have died before it wrote one.
        if hint != Some(version) {
            self.point_to(name, version).await?;
        }
        Ok(Some(version))
    }
}

#[async_trait]
impl Catalog for Folder {
    async fn load(&self, name: &TableName) -> Result<Option<Loaded>> {
        let Some(version) = self.latest(name).await? else { return Ok(None) };
        let location = self.version(name, version);
        Loaded::from_file(name, &self.store.read(&location).await?, location, version.into()).map(Some)
    }

    async fn create(&self, name: &TableName, table: NewTable) -> Result<()> {
        let first = Successor::first(table, table_location(&self.root, name))?;
        self.store.write_new(&self.version(name, 1), first.json).await.map(drop)
    }

    async fn commit(&self, base: &Loaded, _: Vec<TableRequirement>, updates: Vec<TableUpdate>) -> Result<bool> {
        let (next, version) = (base.successor(updates)?, base.token.as_u64().unwrap_or_default() + 1);
        let location = self.version(&base.name, version);
        if !self.store.write_new(&location, next.json).await? {
            return Ok(false);
        }
        // Old versions are removed, so a writer that was frozen may find its number free again.
        if self.hint(&base.name).await? > Some(version) {
            return Ok(false);
        }
        self.point_to(&base.name, version).await?;
        for outdated in next.outdated.into_iter() {
            self.store.remove(outdated).await?;
        }
        Ok(true)
    }
}
