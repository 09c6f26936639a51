//! This module names releases, and the formats of what they store.
//!
//! One number covers all that a node writes and another may read: log entries, snapshots, checkpoints and plans. The
//! cluster has a format in use, which is part of the replicated state and never falls. A release reads every format up
//! to its own, and writes the one in use. The leader raises that only when every node has said that it reads the new
//! one, and from then on refuses a node that does not.

use anyhow::{Result, ensure};

/// A cluster starts with this format, and a node that names no format reads it.
pub(crate) const FIRST_FORMAT: u32 = 1;
/// This release reads every format up to this one. docs/internals/stored-formats.md says how to raise it.
pub(crate) const FORMAT: u32 = 2;
/// This format brought the commands `Accept` and `RecordNotices`.
pub(crate) const TABLE_STATES_FORMAT: u32 = 2;
/// This format brought numbered resets and the command `RecordProgress`.
pub(crate) const PROGRESS_FORMAT: u32 = 2;
/// This format brought tombstones and their commands.
pub(crate) const TOMBSTONES_FORMAT: u32 = 2;
/// This format brought the command `StopPipeline`.
pub(crate) const STOPS_FORMAT: u32 = 2;
/// This format brought the commands `Skip` and `CopyWhere`.
pub(crate) const INCIDENTS_FORMAT: u32 = 2;
/// This format brought moves for load.
pub(crate) const LOAD_FORMAT: u32 = 2;
/// This format brought shards that replace others.
pub(crate) const SUCCESSION_FORMAT: u32 = 2;
/// This format brought the record of deleted pipelines, and the commands of a purge.
pub(crate) const PURGES_FORMAT: u32 = 2;

/// A version says which release a node runs.
#[derive(Clone, Debug)]
pub struct Version {
    pub name: String,
    /// The release reads every stored format up to this one.
    pub format: u32,
}

impl Version {
    pub fn current() -> Self {
        Self {
            name: env!("CARGO_PKG_VERSION").to_owned(),
            format: FORMAT,
        }
    }
}

pub(crate) fn ensure_readable(format: u32, readable: u32) -> Result<()> {
    ensure!(
        format <= readable,
        "it has format {format}, and this tailrace reads up to {readable}; upgrade it"
    );
    Ok(())
}
