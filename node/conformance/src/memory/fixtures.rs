//! These fixtures reach their servers directly, and not through the connectors.

use std::sync::Arc;

use tailrace_change::TableName;

use super::{Database, MemorySinkConfig, MemorySourceConfig, Store};
use crate::{Edit, Promises, Record, SinkFixture, SourceFixture, TABLE};

const PASSWORD: &str = "hush-memory";

pub struct MemorySinkFixture {
    name: String,
    store: Arc<Store>,
}

impl MemorySinkFixture {
    pub fn store(&self) -> Arc<Store> {
        self.store.clone()
    }

    fn section_with(&self, password: &str) -> String {
        format!(
            "[sink]\ntype = \"memory\"\nstore = \"{}\"\npassword = \"{password}\"",
            self.name
        )
    }
}

impl SinkFixture for MemorySinkFixture {
    type Config = MemorySinkConfig;
    const PROMISES: Promises = Promises {
        exactly_once: true,
        removes_lost_rows: true,
        merges_partial_rows: true,
    };

    fn create(name: &str) -> Self {
        Self {
            name: name.to_owned(),
            store: Store::start(name, PASSWORD),
        }
    }

    fn section(&self) -> String {
        self.section_with(PASSWORD)
    }

    fn section_with_secret(&self, secret: &str) -> Option<String> {
        Some(self.section_with(secret))
    }

    fn place(&self) -> String {
        self.name.clone()
    }

    fn read(&self) -> Result<Vec<Record>, String> {
        Ok(self.store.journal(&TableName::new(&self.name, TABLE)))
    }
}

pub struct MemorySourceFixture {
    address: String,
    host: Arc<Database>,
    /// `[source]` has these lines too.
    pub more_settings: &'static str,
}

impl MemorySourceFixture {
    pub fn host(&self) -> Arc<Database> {
        self.host.clone()
    }

    /// This method goes on with a replica that has all that was written so far. Returns the former host, which is still
    /// up.
    pub fn fail_over(&mut self) -> Arc<Database> {
        self.address.insert_str(0, "replica.");
        let replica = self.host.replica(&self.address);
        std::mem::replace(&mut self.host, replica)
    }

    fn section_with(&self, password: &str) -> String {
        let Self {
            address, more_settings, ..
        } = self;
        format!(
            "[source]
             type = \"memory\"
             password = \"{password}\"
             tables = [\"*.*\"]
             chunk_rows = 20
             {more_settings}
             [source.shards]
             main = [\"{address}\"]"
        )
    }
}

impl SourceFixture for MemorySourceFixture {
    type Config = MemorySourceConfig;

    fn create(name: &str) -> Self {
        let address = format!("{}.test:1", name.replace('_', "-"));
        let host = Database::start(&address, PASSWORD, TableName::new(name, TABLE));
        Self {
            address,
            host,
            more_settings: "",
        }
    }

    fn section(&self) -> String {
        self.section_with(PASSWORD)
    }

    fn section_with_secret(&self, secret: &str) -> Option<String> {
        Some(self.section_with(secret))
    }

    fn write(&mut self, edits: &[Edit]) {
        self.host.write(edits);
    }

    fn purge_log(&mut self) {
        self.host.purge_log();
    }
}
