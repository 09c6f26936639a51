//! A task keeps one connection beside its stream, to ask where the log ends and what the catalog holds.

use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::Deserialize;
use tailrace_change::Result;
use tokio::sync::{MappedMutexGuard, Mutex, MutexGuard};

use crate::lsn::Lsn;
use crate::snapshot::Snapshot;
use crate::wire::Connection;

const DOING: &str = "find the end of its log";
const END: &str = "SELECT json_build_object('snapshot', pg_current_snapshot(), 'inserted', pg_current_wal_insert_lsn(),
    'flushed', pg_current_wal_flush_lsn(), 'page', current_setting('wal_block_size')::int,
    'segment', pg_size_bytes(current_setting('wal_segment_size')),
    'writer_millis', (extract(epoch FROM current_setting('wal_writer_delay')::interval) * 1000)::int)";
const PAGE_HEADER: u64 = 24;
const SEGMENT_HEADER: u64 = 40;

#[derive(Clone)]
pub struct Inspector(Arc<Mutex<State>>);

struct State {
    connection: Connection,
    /// All that this snapshot sees was logged before this LSN.
    known_end: Option<(Snapshot, Lsn)>,
}

#[derive(Deserialize)]
struct End {
    snapshot: Snapshot,
    inserted: Lsn,
    flushed: Lsn,
    page: u64,
    segment: u64,
    writer_millis: u64,
}

impl End {
    /// The next record's place lies past its page's header, where no record ends and so the stream never stands.
    fn last_record_end(&self) -> Lsn {
        let at = self.inserted.0;
        match (at.checked_rem(self.segment), at.checked_rem(self.page)) {
            (Some(SEGMENT_HEADER), _) => Lsn(at - SEGMENT_HEADER),
            (_, Some(PAGE_HEADER)) => Lsn(at - PAGE_HEADER),
            _ => self.inserted,
        }
    }
}

impl Inspector {
    pub fn new(connection: Connection) -> Self {
        Self(Arc::new(Mutex::new(State {
            connection,
            known_end: None,
        })))
    }

    pub async fn connection(&self) -> MappedMutexGuard<'_, Connection> {
        MutexGuard::map(self.0.lock().await, |state| &mut state.connection)
    }

    /// This method returns an LSN that the stream will reach, and before which lies every commit that a query has seen.
    ///
    /// An asynchronous commit is visible before it is flushed, but an idle server leaves other records unflushed for
    /// long. Three of the WAL writer's delays bound the first, so the method waits no longer than that.
    pub async fn log_end(&self) -> Result<Lsn> {
        let State { connection, known_end } = &mut *self.0.lock().await;
        let first: End = connection.json(DOING, END).await?;
        if let Some((_, end)) = known_end.as_ref().filter(|(snapshot, _)| *snapshot == first.snapshot) {
            return Ok(*end);
        }
        let (asked, inserted, mut flushed) = (Instant::now(), first.last_record_end(), first.flushed);
        let mut is_overdue = false;
        while flushed < inserted && !is_overdue {
            tokio::time::sleep((asked.elapsed() / 4).max(Duration::from_millis(1))).await;
            is_overdue = asked.elapsed() > Duration::from_millis(3 * first.writer_millis);
            flushed = connection.json::<End>(DOING, END).await?.flushed;
        }
        Ok(known_end.insert((first.snapshot, inserted.min(flushed))).1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_log_ends_before_the_header_of_an_empty_page() {
        let end_of = |inserted| {
            let end = End {
                snapshot: Snapshot::default(),
                inserted: Lsn(inserted),
                flushed: Lsn(0),
                page: 8192,
                segment: 1 << 24,
                writer_millis: 0,
            };
            end.last_record_end().0
        };
        assert_eq!(
            [8192 + 24, 8192 + 40, (1 << 24) + 40].map(end_of),
            [8192, 8192 + 40, 1 << 24]
        );
    }
}
