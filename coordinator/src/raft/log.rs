//! This module stores the Raft log and vote. Any error here stops the node: openraft treats it as fatal.

use std::{
    fmt::Debug,
    io,
    ops::{Bound, RangeBounds},
};

use anyhow::Result;
use openraft::{
    EntryPayload, LogIdOptionExt, LogState, RaftLogReader,
    storage::{IOFlushed, RaftLogStorage},
};
use redb::{ReadableDatabase, ReadableTable};

use super::{
    Entry, LogId, Proposal, Types, Vote,
    store::{LOG, Store, key},
};
use crate::state::Command;

/// One replication message stops growing at this size.
const BATCH_BYTES: usize = 512 << 10;

pub(super) fn failed(error: anyhow::Error) -> io::Error {
    io::Error::other(format!("{error:#}"))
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
        let last: Option<Entry> = log
            .last()?
            .map(|(_, entry)| serde_json::from_slice(entry.value()))
            .transpose()?;
        let last_purged_log_id = self.get(key::PURGED)?;
        Ok(LogState {
            last_log_id: last.map(|entry| entry.log_id).or(last_purged_log_id),
            last_purged_log_id,
        })
    }
}

impl RaftLogReader<Types> for Store {
    async fn try_get_log_entries<R>(&mut self, range: R) -> io::Result<Vec<Entry>>
    where
        R: RangeBounds<u64> + Clone + Debug + Send,
    {
        self.entries(range, usize::MAX).map_err(failed)
    }

    async fn read_vote(&mut self) -> io::Result<Option<Vote>> {
        self.get(key::VOTE).map_err(failed)
    }

    async fn limited_get_log_entries(&mut self, start: u64, end: u64) -> io::Result<Vec<Entry>> {
        self.entries(start..end, BATCH_BYTES).map_err(failed)
    }
}

impl RaftLogStorage<Types> for Store {
    type LogReader = Self;

    async fn get_log_state(&mut self) -> io::Result<LogState<Types>> {
        self.log_state().map_err(failed)
    }

    async fn get_log_reader(&mut self) -> Self {
        self.clone()
    }

    async fn save_vote(&mut self, vote: &Vote) -> io::Result<()> {
        let vote = *vote;
        self.write_off_thread(move |tables| tables.put(key::VOTE, &vote))
            .await
            .map_err(failed)
    }

    async fn append<I>(&mut self, entries: I, callback: IOFlushed<Types>) -> io::Result<()>
    where
        I: IntoIterator<Item = Entry> + Send,
        I::IntoIter: Send,
    {
        let entries: Vec<_> = entries.into_iter().collect();
        let total = self.written.clone();
        let written = self.write_off_thread(move |tables| {
            for entry in entries {
                if let EntryPayload::Normal(Proposal {
                    command: Command::RaiseFormat { format },
                    ..
                }) = entry.payload
                {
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
        written.await.map_err(failed)?;
        callback.io_completed(Ok(()));
        Ok(())
    }

    async fn truncate_after(&mut self, last_kept: Option<LogId>) -> io::Result<()> {
        let from = last_kept.next_index();
        let truncated = self.write_off_thread(move |tables| Ok(tables.log.retain_in(from.., |_, _| false)?));
        truncated.await.map_err(failed)
    }

    async fn purge(&mut self, through: LogId) -> io::Result<()> {
        let purged = self.write_off_thread(move |tables| {
            tables.log.retain_in(..=through.index, |_, _| false)?;
            tables.put(key::PURGED, &through)
        });
        purged.await.map_err(failed)
    }
}
