//! The copy drives a source's log through these traits.

use std::collections::BTreeSet;
use std::time::Instant;

use tailrace_change::{Batch, Result, TableName};
use tailrace_connector::BatchSender;

use crate::{CopyState, Filter, ReadAhead, Window};

/// An offset orders the points of the log that one connection reads. It is never stored, so hosts may differ in it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct LogOffset(pub u128);

impl From<u64> for LogOffset {
    fn from(offset: u64) -> Self {
        Self(offset.into())
    }
}

/// A source implements this for its open log, which owns the position that it has reached.
///
/// Implement the futures as plain `async fn`s. They are not boxed, since one runs for each transaction.
pub trait ChangeLog: RowIndex + Send + Sync {
    /// Most sources use [`TablePatterns`](crate::TablePatterns).
    type Filter: Filter;

    fn sender(&self) -> &BatchSender;

    /// This method returns the state that is part of the source's position.
    fn state(&self) -> &CopyState<Self::Filter>;

    fn state_mut(&mut self) -> &mut CopyState<Self::Filter>;

    /// This method returns the log's window, which starts as the default.
    fn window(&mut self) -> &mut Window;

    /// This method returns how far the log has been read. It must reach any [`log_end`](crate::TableReader::log_end)
    /// without a further write to the source.
    fn offset(&self) -> LogOffset;

    /// This method returns the [rank](tailrace_change::SourceInfo::rank) of the last transaction that was read.
    fn rank(&self) -> u64;

    /// This method reads one transaction, and sends it now or keeps it for [`flush`](Self::flush).
    ///
    /// Before a change is sent it goes to [`Window::record_changes`], and DDL goes to [`Window::record_ddl`]. A quiet
    /// log returns at `wake_at`, when [a scan is asked for](tailrace_connector::Scans::asked), and otherwise about once
    /// a second, after [`take_requests`](Self::take_requests).
    fn advance(&mut self, wake_at: Option<Instant>) -> impl Future<Output = Result<()>> + Send;

    /// This method sends a batch, which may be empty, with the present position. The task has not caught up while
    /// [`CopyState::has_work`] is true.
    fn send(&mut self, batch: Batch) -> impl Future<Output = Result<()>> + Send;

    /// This method sends the changes that [`advance`](Self::advance) has kept, if there are any.
    fn flush(&mut self) -> impl Future<Output = Result<()>> + Send {
        async { Ok(()) }
    }

    /// This method tells the sink that the task has caught up, if the last round has brought that about. A source may
    /// leave this to its next [`advance`](Self::advance).
    fn flush_if_caught_up(&mut self) -> impl Future<Output = Result<()>> + Send {
        async { Ok(()) }
    }

    /// This method takes on the operator's new requests to copy a table.
    fn take_requests(&mut self) {
        let settings = self.sender().task.task_settings.borrow().clone();
        self.state_mut().take_all_requests(&settings);
    }

    /// This method returns false while the position lies inside a transaction that was sent in part. No round starts
    /// there.
    fn is_between_transactions(&self) -> bool {
        true
    }

    /// A round has read the log to its end, so the task does not lag.
    fn reached_end(&mut self) {
        self.sender().task.progress.read_up_to(None);
    }

    /// This method returns the commit time of the last transaction, unless the log has since been read to its end.
    fn commit_micros(&self) -> Option<i64> {
        None
    }

    /// This method says whether DDL may have put hidden values into the table's key, which the rules learn only later.
    fn may_hide_key(&self, _table: &TableName) -> bool {
        false
    }

    /// This method starts a second reader at the present position. Without one, each round waits for a log that lags.
    fn read_ahead(&self) -> Option<ReadAhead> {
        None
    }
}

/// A source whose log leaves some changes out may keep an index of rows, by which it finds those that it must
/// [look up](crate::TableReader::look_up). Reads of whole tables fill the index.
///
/// Any other source writes `impl RowIndex for MyLog {}`.
pub trait RowIndex {
    /// This method says whether a table awaits a fill or a look-up. It is asked after each transaction, so it must be
    /// cheap.
    fn has_index_work(&self) -> bool {
        false
    }

    fn awaiting_lookup(&self) -> Vec<TableName> {
        Vec::new()
    }

    /// This method returns the tables that must be read whole for the index.
    fn awaiting_fill(&self) -> &BTreeSet<TableName> {
        static NONE: BTreeSet<TableName> = BTreeSet::new();
        &NONE
    }

    /// This method says whether a repair's scan of the table must wait for a fill.
    fn holds_back_scan(&self, _table: &TableName) -> bool {
        false
    }

    /// This method brings the index up to date with DDL, before the copy chooses its work.
    fn refresh_index(&mut self) -> impl Future<Output = Result<()>> + Send {
        async { Ok(()) }
    }

    /// The rows that this round reads will show all that the log has sent.
    fn round_started(&mut self) {}

    /// The copy is about to begin the first table of a queue.
    fn queue_started(&mut self) {}

    /// A copy that replaces the sink's rows of this table has begun.
    fn copy_started(&mut self, _table: &TableName) {}

    /// A read of the whole table begins. Returns an id if the index wants its rows.
    fn begin_fill(&mut self, _table: &TableName) -> Option<u32> {
        None
    }

    /// This method adds rows that are as the log has left them.
    fn fill(&mut self, _fill: u32, _rows: &Batch) -> impl Future<Output = Result<()>> + Send {
        async { Ok(()) }
    }

    fn end_fill(&mut self, _table: &TableName, _fill: u32) {}

    /// The table cannot be read, so the index must stop waiting for it.
    fn give_up(&mut self, _table: &TableName) {}
}
