//! Tells a table that the catalog or the store refuses from an outage. The first is parked, where a repair or a replay
//! can make up for that, so that the others go on. In the second the tasks wait, and so lose nothing.

use std::collections::HashMap;
use std::time::Instant;

use parking_lot::Mutex;
use tailrace_change::TableName;

use super::Station;
use crate::config::{CatalogType, Mode};
use crate::error::Refusal;
use crate::schema::Layout;

/// The record outlasts the restarts of the node's tasks.
#[derive(Default)]
pub struct Refusals {
    /// Each of these tables could not be loaded or changed since the given time.
    unbound: Mutex<HashMap<TableName, Instant>>,
    /// The files of each of these tables could not be stored since the given time.
    unstored: Mutex<HashMap<TableName, Instant>>,
}

impl Refusals {
    pub fn note_unstored(&self, table: TableName) {
        self.unstored.lock().entry(table).or_insert_with(Instant::now);
    }

    pub fn note_stored(&self, table: &TableName) {
        self.unstored.lock().remove(table);
    }
}

impl Station {
    /// Turns the failure of a call to the catalog into a refusal of this table, if it is one.
    pub(super) async fn judge<T>(&self, target: &TableName, outcome: Result<T, Refusal>) -> Result<T, Refusal> {
        let Err(Refusal::Failed(error)) = outcome else {
            self.refusals.unbound.lock().remove(target);
            return outcome;
        };
        if !self.do_others_load(target).await {
            self.refusals.unbound.lock().remove(target);
            return Err(Refusal::Failed(error));
        }
        let since = *self.refusals.unbound.lock().entry(target.clone()).or_insert_with(Instant::now);
        Err(match error.is_fatal() {
            true => Refusal::Unfit(error),
            false if since.elapsed() >= self.lake.config.patience() => Refusal::Denied(error),
            false => Refusal::Failed(error),
        })
    }

    async fn do_others_load(&self, target: &TableName) -> bool {
        let others = self.bindings.others(target);
        for (name, _) in &others {
            if matches!(self.lake.catalog.load(name).await, Ok(Some(_))) {
                return true;
            }
        }
        others.is_empty() && self.lake.is_reachable().await
    }

    /// Refuses rows for a table whose files would fail the plan that all tables share.
    pub(super) async fn admit(&self, layout: &Layout) -> Result<(), Refusal> {
        let since = self.refusals.unstored.lock().get(&layout.name).copied();
        if since.is_none_or(|since| since.elapsed() < self.lake.config.patience()) {
            return Ok(());
        }
        match self.lake.try_writing(&layout.folder).await {
            Err(error) if self.can_others_be_written(&layout.name).await => Err(Refusal::Denied(error)),
            _ => {
                self.refusals.note_stored(&layout.name);
                Ok(())
            }
        }
    }

    async fn can_others_be_written(&self, target: &TableName) -> bool {
        let mut folders: Vec<_> = self.bindings.others(target).into_iter().map(|(_, folder)| folder).collect();
        // A mirror loses nothing by being parked, so it need not wait until another table is known to be held up.
        let config = &self.lake.config;
        if folders.is_empty() && config.mode == Mode::Upsert && config.catalog_type() != CatalogType::Rest {
            folders.extend(crate::catalog::root(config).ok());
        }
        for folder in folders {
            if self.lake.try_writing(&folder).await.is_ok() {
                return true;
            }
        }
        false
    }

    pub(super) async fn admits_again(&self, target: &TableName) -> bool {
        match self.lake.catalog.load(target).await {
            Ok(Some(table)) => self.lake.try_writing(&table.folder("data")).await.is_ok(),
            Ok(None) => true,
            Err(_) => false,
        }
    }
}
