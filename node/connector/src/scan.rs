//! Repair asks a task's source to read a table through a scan. The answers travel in the task's own stream, as events
//! and rows, so they keep their order among its changes.

use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;
use tailrace_change::TableName;
use tokio::sync::Notify;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum ScanExtent {
    /// No rows are read.
    Definition,
    Whole,
    /// These are ranges that an earlier scan of the same definition named.
    Ranges(Vec<String>),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Scan {
    pub id: u64,
    pub table: TableName,
    pub extent: ScanExtent,
}

/// One attempt of a task waits for these scans. A source puts one off while the table awaits its copy.
#[derive(Default)]
pub struct Scans {
    wanted: Mutex<Vec<Scan>>,
    /// The revision rises whenever the list changes, so that the source need not lock it for each transaction.
    revision: AtomicU64,
    changed: Notify,
}

impl Scans {
    pub fn ask(&self, table: TableName, extent: ScanExtent) -> u64 {
        let mut wanted = self.wanted.lock();
        let id = self.revision.fetch_add(1, Ordering::Relaxed);
        wanted.push(Scan { id, table, extent });
        self.changed.notify_one();
        id
    }

    /// The scan has ended, or nobody waits for it any more.
    pub fn withdraw(&self, id: u64) {
        let mut wanted = self.wanted.lock();
        wanted.retain(|scan| scan.id != id);
        self.revision.fetch_add(1, Ordering::Relaxed);
    }

    pub fn revision(&self) -> u64 {
        self.revision.load(Ordering::Relaxed)
    }

    /// This method returns the scans in the order of their ids.
    pub fn wanted(&self) -> Vec<Scan> {
        self.wanted.lock().clone()
    }

    /// This method resolves when a scan has been asked for.
    pub async fn asked(&self) {
        self.changed.notified().await;
    }
}
