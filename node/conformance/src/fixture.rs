//! A connector's crate implements one of these traits to run the suite.
//!
//! Each case makes a fixture of its own, and cases run side by side. The methods are called outside any tokio runtime,
//! so they may block. They panic when their server fails them.

use tailrace_connector::{SinkType, SourceType};

use crate::{Edit, Record};

/// The suite holds a sink to what it promises here. Each `false` has an assertion of its own, and skips nothing.
#[derive(Debug, Clone, Copy)]
pub struct Promises {
    /// No kill repeats a change, and a former owner commits nothing. Otherwise it only stores no checkpoint.
    pub exactly_once: bool,
    /// The sink ends equal after rows have gone without a delete, since it has a reader or takes truncates. Otherwise
    /// the table's state must be `diverged`.
    pub removes_lost_rows: bool,
    /// An update that leaves a value out keeps the old one. Otherwise its table must be parked.
    pub merges_partial_rows: bool,
}

pub trait SinkFixture: 'static {
    type Config: SinkType;
    const PROMISES: Promises;

    /// This method prepares an empty destination. The case gives this name to its pipeline and to its source's
    /// database.
    fn create(name: &str) -> Self;

    /// This method returns `[sink]` for the pipeline file, with its heading. It should make the sink commit soon.
    fn section(&self) -> String;

    /// This method returns a section in which every secret setting is written out as this text. It is only parsed.
    fn section_with_secret(&self, _secret: &str) -> Option<String> {
        None
    }

    /// This method returns what a user would give `tailrace init --sink` after `TYPE://`.
    fn place(&self) -> String;

    /// This method returns all that a consumer sees of [the table](crate::TABLE), with each key's records in order.
    ///
    /// It must not use the connector's own reader. After an error, as for a table that is not there yet, the suite
    /// asks again.
    fn read(&self) -> Result<Vec<Record>, String>;
}

pub trait SourceFixture: 'static {
    type Config: SourceType;

    /// This function creates a database of this name, with [the table](crate::Row) and no rows.
    fn create(name: &str) -> Self;

    /// This function does the same for a case that [purges the log](Self::purge_log), which other cases may not share.
    fn create_for_purge(name: &str) -> Self
    where
        Self: Sized,
    {
        Self::create(name)
    }

    /// This method returns `[source]` for the pipeline file, with its heading and one shard. A copy must read at most
    /// 50 rows in a chunk, so that a kill can cut it short.
    fn section(&self) -> String;

    /// This method returns a section in which every secret setting is written out as this text. It is only parsed.
    fn section_with_secret(&self, _secret: &str) -> Option<String> {
        None
    }

    /// This method returns what a user would give `tailrace init`, if the type has [such a form](SourceType::URL).
    fn url(&self) -> Option<String> {
        None
    }

    /// This method commits the edits in order, and in one transaction if it can. `AddNote` and `Truncate` come alone.
    fn write(&mut self, edits: &[Edit]);

    /// This method removes all that has been logged so far. No task is running.
    fn purge_log(&mut self);
}
