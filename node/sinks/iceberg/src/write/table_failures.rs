//! This module tells a table that the catalog or the store refuses from an outage. The first is parked, where a repair
//! or a replay can make up for that, so that the others go on. In the second the tasks wait, and so lose nothing.

use std::collections::HashMap;
use std::time::Instant;

use parking_lot::Mutex;
use tailrace_change::TableName;

use super::SharedWriter;
use crate::config::{CatalogType, Mode};
use crate::error::TableError;
use crate::schema::Layout;

/// The record outlasts the restarts of the node's tasks.
#[derive(Default)]
pub struct TableFailures {
    /// Each of these tables could not be loaded or changed since the given time.
    unbound: Mutex<HashMap<TableName, Instant>>,
    /// The files of each of these tables could not be stored since the given time.
    unstored: Mutex<HashMap<TableName, Instant>>,
}

impl TableFailures {
    pub fn record_unstored(&self, table: TableName) {
        self.unstored.lock().entry(table).or_insert_with(Instant::now);
    }

    pub fn record_stored(&self, table: &TableName) {
        self.unstored.lock().remove(table);
    }
}

impl SharedWriter {
    /// This method turns the failure of a call to the catalog into a refusal of this table, if it is one.
    pub(super) async fn classify_failure<T>(
        &self,
        target: &TableName,
        outcome: Result<T, TableError>,
    ) -> Result<T, TableError> {
        let Err(TableError::Failed(error)) = outcome else {
            self.table_failures.unbound.lock().remove(target);
            return outcome;
        };
        if !self.do_others_load(target).await {
            self.table_failures.unbound.lock().remove(target);
            return Err(TableError::Failed(error));
        }
        let since = *self
            .table_failures
            .unbound
            .lock()
            .entry(target.clone())
            .or_insert_with(Instant::now);
        if error.is_fatal() {
            return Err(TableError::Unfit(error));
        }
        let has_lasted = since.elapsed() >= self.warehouse.config.failure_timeout();
        Err(if has_lasted {
            TableError::Denied(error)
        } else {
            TableError::Failed(error)
        })
    }

    async fn do_others_load(&self, target: &TableName) -> bool {
        let others = self.layout_cache.others(target);
        for (name, _) in &others {
            if matches!(self.warehouse.catalog.load(name).await, Ok(Some(_))) {
                return true;
            }
        }
        others.is_empty() && self.warehouse.is_reachable().await
    }

    /// This method refuses rows for a table whose files would fail the plan that all tables share.
    pub(super) async fn require_storable(&self, layout: &Layout) -> Result<(), TableError> {
        let since = self.table_failures.unstored.lock().get(&layout.name).copied();
        if since.is_none_or(|since| since.elapsed() < self.warehouse.config.failure_timeout()) {
            return Ok(());
        }
        match self.warehouse.try_writing(&layout.folder).await {
            Err(error) if self.can_others_be_written(&layout.name).await => Err(TableError::Denied(error)),
            _ => {
                self.table_failures.record_stored(&layout.name);
                Ok(())
            }
        }
    }

    async fn can_others_be_written(&self, target: &TableName) -> bool {
        let mut folders: Vec<_> = self
            .layout_cache
            .others(target)
            .into_iter()
            .map(|(_, folder)| folder)
            .collect();
        // A mirror loses nothing by being parked, so it need not wait until another table is known to be held up.
        let config = &self.warehouse.config;
        if folders.is_empty() && config.mode == Mode::Upsert && config.catalog_type() != CatalogType::Rest {
            folders.extend(crate::catalog::root(config).ok());
        }
        for folder in folders {
            if self.warehouse.try_writing(&folder).await.is_ok() {
                return true;
            }
        }
        false
    }

    pub(super) async fn accepts_writes_again(&self, target: &TableName) -> bool {
        match self.warehouse.catalog.load(target).await {
            Ok(Some(table)) => self.warehouse.try_writing(&table.folder("data")).await.is_ok(),
            Ok(None) => true,
            Err(_) => false,
        }
    }
}
