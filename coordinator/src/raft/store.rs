//! A node keeps its identity, its Raft log and its snapshot in one file. They share it so that none can be lost without
//! the others: a node that kept its id but forgot its votes could elect two leaders.

use std::{
    collections::BTreeMap,
    fs::{self, OpenOptions},
    io::ErrorKind,
    os::unix::fs::OpenOptionsExt,
    path::Path,
    sync::Arc,
};

use anyhow::{Context, Result, anyhow};
use parking_lot::Mutex;
use redb::{Database, DatabaseError, ReadableDatabase, ReadableTable, Table, TableDefinition};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::Meta;
use crate::{
    NodeId, blocking,
    version::{FIRST_FORMAT, ensure_readable},
};

const FILE: &str = "cluster.redb";

pub(super) const LOG: TableDefinition<u64, &[u8]> = TableDefinition::new("log");
const VALUES: TableDefinition<&str, &[u8]> = TableDefinition::new("values");

pub(super) mod key {
    /// This key holds the newest format of anything in the tables, log entries included.
    pub const FORMAT: &str = "format";
    pub const IDENTITY: &str = "identity";
    pub const VOTE: &str = "vote";
    pub const PURGED: &str = "purged";
    pub const SNAPSHOT_META: &str = "snapshot_meta";
    pub const SNAPSHOT: &str = "snapshot";
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Identity {
    pub node: NodeId,
    /// The cluster is `None` until the node has joined.
    pub cluster: Option<String>,
    /// This node must write the cluster's first log entry, if it has not yet.
    pub founder: bool,
    /// The zone and the addresses are as last given, for a restart that gives none.
    pub zone: String,
    pub listen: String,
    pub advertise: Option<String>,
    /// The other nodes were last seen at these addresses.
    pub addresses: BTreeMap<NodeId, String>,
}

#[derive(Clone)]
pub(crate) struct Store {
    pub(super) database: Arc<Database>,
    pub(super) written: Arc<Mutex<LogWritten>>,
    /// This process reads every format up to this one.
    pub(super) readable: u32,
}

/// A node has appended this much to its Raft log since it started.
#[derive(Clone, Copy, Debug, Default)]
pub struct LogWritten {
    pub entries: u64,
    pub bytes: u64,
}

/// Both tables are open within one durable transaction.
pub(super) struct Tables<'a> {
    pub log: Table<'a, u64, &'static [u8]>,
    values: Table<'a, &'static str, &'static [u8]>,
}

impl Tables<'_> {
    pub fn put(&mut self, key: &str, value: &impl Serialize) -> Result<()> {
        self.values.insert(key, serde_json::to_vec(value)?.as_slice())?;
        Ok(())
    }

    /// This write must share a transaction with the first write that needs the format.
    pub fn raise_format(&mut self, format: u32) -> Result<()> {
        if self.format()? < Some(format) {
            self.put(key::FORMAT, &format)
        } else {
            Ok(())
        }
    }

    fn format(&self) -> Result<Option<u32>> {
        Ok(self
            .values
            .get(key::FORMAT)?
            .map(|format| serde_json::from_slice(format.value()))
            .transpose()?)
    }

    pub fn put_snapshot(&mut self, meta: &Meta, data: &[u8]) -> Result<()> {
        self.values.insert(key::SNAPSHOT, data)?;
        self.put(key::SNAPSHOT_META, meta)
    }

    pub fn snapshot_meta(&self) -> Result<Option<Meta>> {
        Ok(self
            .values
            .get(key::SNAPSHOT_META)?
            .map(|meta| serde_json::from_slice(meta.value()))
            .transpose()?)
    }
}

impl Store {
    pub fn exists_in(folder: &Path) -> bool {
        folder.join(FILE).exists()
    }

    pub fn open(folder: &Path, readable: u32) -> Result<Self> {
        let (path, shown) = (folder.join(FILE), folder.display());
        // The file is made ahead of redb to keep it private, since pipelines may spell out secrets.
        fs::create_dir_all(folder)
            .and_then(|()| OpenOptions::new().append(true).create(true).mode(0o600).open(&path))
            .and_then(|_| fs::File::open(folder)?.sync_all())
            .with_context(|| format!("cannot write to the data folder {shown}"))?;
        let database = Database::builder().set_cache_size(4 << 20).create(&path).map_err(|error| match error {
            DatabaseError::DatabaseAlreadyOpen => {
                anyhow!(
                    "the data folder {shown} is in use by another tailrace process; stop it, or use another --data-dir"
                )
            }
            DatabaseError::Storage(redb::StorageError::Io(error)) if error.kind() == ErrorKind::StorageFull => {
                anyhow!("cannot open {}: {error}; make room on its disk", path.display())
            }
            other => {
                anyhow!("cannot open {}: {other}; if it is damaged, empty the folder and join anew", path.display())
            }
        })?;
        Self::on(database, readable).with_context(|| format!("cannot use the data folder {shown}"))
    }

    pub fn on(database: Database, readable: u32) -> Result<Self> {
        let store = Self {
            database: Arc::new(database),
            written: Arc::default(),
            readable,
        };
        store.write(|tables| match tables.format()? {
            Some(format) => ensure_readable(format, readable),
            None => tables.raise_format(FIRST_FORMAT),
        })?;
        Ok(store)
    }

    pub fn log_written(&self) -> LogWritten {
        *self.written.lock()
    }

    pub fn identity(&self) -> Result<Option<Identity>> {
        self.get(key::IDENTITY)
    }

    pub async fn save_identity(&self, identity: Identity) -> Result<()> {
        self.write_off_thread(move |tables| tables.put(key::IDENTITY, &identity))
            .await
    }

    pub(super) fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let values = self.database.begin_read()?.open_table(VALUES)?;
        Ok(values
            .get(key)?
            .map(|value| serde_json::from_slice(value.value()))
            .transpose()?)
    }

    pub(super) fn snapshot(&self) -> Result<Option<(Meta, Vec<u8>)>> {
        let values = self.database.begin_read()?.open_table(VALUES)?;
        let (Some(meta), Some(data)) = (values.get(key::SNAPSHOT_META)?, values.get(key::SNAPSHOT)?) else {
            return Ok(None);
        };
        Ok(Some((serde_json::from_slice(meta.value())?, data.value().to_vec())))
    }

    pub(super) fn write(&self, edit: impl FnOnce(&mut Tables) -> Result<()>) -> Result<()> {
        let transaction = self.database.begin_write()?;
        edit(&mut Tables {
            log: transaction.open_table(LOG)?,
            values: transaction.open_table(VALUES)?,
        })?;
        Ok(transaction.commit()?)
    }

    pub(super) async fn write_off_thread(
        &self,
        edit: impl FnOnce(&mut Tables) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let store = self.clone();
        blocking::spawn(move || store.write(edit)).await?
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_folder_of_a_newer_format_is_refused() {
        let folder = tempfile::tempdir().unwrap();
        Store::open(folder.path(), 2)
            .unwrap()
            .write(|tables| tables.raise_format(2))
            .unwrap();
        assert!(format!("{:#}", Store::open(folder.path(), 1).err().unwrap()).contains("upgrade"));
    }
}
