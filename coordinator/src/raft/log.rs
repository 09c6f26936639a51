//! The Raft log and vote. Any error here stops the node: openraft treats it as fatal.

use std::{
    fmt::Debug,
    ops::{Bound, RangeBounds},
};

use anyhow::Result;
use openraft::{
    AnyError, EntryPayload, LogId, LogState, RaftLogReader, StorageError, StorageIOError, Vote,
    storage::{LogFlushed, RaftLogStorage},
};
use redb::{ReadableDatabase, ReadableTable};

use super::{
    Entry, Proposal, StorageResult, Types,
    store::{LOG, Store, key},
};
use crate::{NodeId, state::Command};

/// One replication message stops growing at this size.
const BATCH_BYTES: usize = 512 << 10;

pub(super) fn read_failed(error: anyhow::Error) -> StorageError<NodeId> {
    StorageIOError::read(AnyError::error(format!("{error:#}"))).into()
}

pub(super) fn write_failed(error: anyhow::Error) -> StorageError<NodeId> {
    StorageIOError::write(AnyError::error(format!("{error:#}"))).into()
}

impl Store {
    pub(super) fn entries(&self, range: impl RangeBounds<u64>, byte_limit: usize) -> Result<Vec<Entry>> {
        let bounds: (Bound<u64>, Bound<u64>) = (range.start_bound().cloned(), range.end_bound().cloned());
        let log = self.database.begin_read()?.open_table(LOG)?;
        let (mut entries, mut bytes) = (Vec::new(), 0);
        for row in log.range(bounds)? {
            let (_, entry) = row?;
            entries.push(serde_json::from_slice(entry.value())?);
            bytes += entry.value().len();
            if bytes >= byte_limit {
                break;
            }
        }
        Ok(entries)
    }

    fn log_state(&self) -> Result<LogState<Types>> {
        let log = self.database.begin_read()?.open_table(LOG)?;
        let last: Option<Entry> = log.last()?.map(|(_, entry)| serde_json::from_slice(entry.value())).transpose()?;
        let last_purged_log_id = self.get(key::PURGED)?;
        Ok(LogState { last_log_id: last.map(|entry| entry.log_id).or(last_purged_log_id), last_purged_log_id })
    }
}

impl RaftLogReader<Types> for Store {
    async fn try_get_log_entries<R>(&mut self, range: R) -> StorageResult<Vec<Entry>>
    where
        R: RangeBounds<u64> + Clone + Debug + Send,
    {
        self.entries(range, usize::MAX).map_err(read_failed)
    }

    async fn limited_get_log_entries(&mut self, start: u64, end: u64) -> StorageResult<Vec<Entry>> {
        self.entries(start..end, BATCH_BYTES).map_err(read_failed)
    }
}

impl RaftLogStorage<Types> for Store {
    type LogReader = Self;

    async fn get_log_state(&mut self) -> StorageResult<LogState<Types>> {
        self.log_state().map_err(read_failed)
    }

    async fn get_log_reader(&mut self) -> Self {
        self.clone()
    }

    async fn save_vote(&mut self, vote: &Vote<NodeId>) -> StorageResult<()> {
        let vote = *vote;
        self.write_off_thread(move |tables| tables.put(key::VOTE, &vote)).await.map_err(write_failed)
    }

    async fn read_vote(&mut self) -> StorageResult<Option<Vote<NodeId>>> {
        self.get(key::VOTE).map_err(read_failed)
    }

    async fn append<I>(&mut self, entries: I, callback: LogFlushed<Types>) -> StorageResult<()>
    where
        I: IntoIterator<Item = Entry> + Send,
    {
        let entries: Vec<_> = entries.into_iter().collect();
        let total = self.written.clone();
        let written = self.write_off_thread(move |tables| {
            for entry in entries {
                if let EntryPayload::Normal(Proposal { command: Command::RaiseFormat { format }, .. }) = entry.payload {
                    tables.raise_format(format)?;
                }
                let encoded = serde_json::to_vec(&entry)?;
                tables.log.insert(entry.log_id.index, encoded.as_slice())?;
                let mut total = total.lock();
                total.entries += 1;
                total.bytes += encoded.len() as u64;
            }
            Ok(())
        });
        written.await.map_err(write_failed)?;
        callback.log_io_completed(Ok(()));
        Ok(())
    }

    async fn truncate(&mut self, from: LogId<NodeId>) -> StorageResult<()> {
        let truncated = self.write_off_thread(move |tables| Ok(tables.log.retain_in(from.index.., |_, _| false)?));
        truncated.await.map_err(write_failed)
    }

    async fn purge(&mut self, through: LogId<NodeId>) -> StorageResult<()> {
        let purged = self.write_off_thread(move |tables| {
            tables.log.retain_in(..=through.index, |_, _| false)?;
            tables.put(key::PURGED, &through)
        });
        purged.await.map_err(write_failed)
    }
}
