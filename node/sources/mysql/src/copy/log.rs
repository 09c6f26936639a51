//! The copy drives the binlog reader, and fills the index of cascades, through this adapter.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::time::Instant;

use tailrace_change::{Batch, Result, TableName};
use tailrace_connector::BatchSender;
use tailrace_copy::{ChangeLog, CopyState, LogOffset, ReadAhead, ReadAheadWorker, RowIndex, Window};
use tokio::sync::watch;

use crate::binlog::BinlogReader;
use crate::cascade::Cascades;
use crate::position::Position;
use crate::server::{Host, Server};
use crate::table_filter::TableFilter;

pub struct CopyLog<'a>(pub BinlogReader<'a>);

impl ChangeLog for CopyLog<'_> {
    type Filter = TableFilter;

    fn sender(&self) -> &BatchSender {
        self.0.sender
    }

    fn state(&self) -> &CopyState<TableFilter> {
        &self.0.position.copy
    }

    fn state_mut(&mut self) -> &mut CopyState<TableFilter> {
        &mut self.0.position.copy
    }

    fn window(&mut self) -> &mut Window {
        &mut self.0.window
    }

    fn offset(&self) -> LogOffset {
        self.0.log_position().into()
    }

    fn rank(&self) -> u64 {
        self.0.position.executed_set.rank()
    }

    fn advance(&mut self, wake_at: Option<Instant>) -> impl Future<Output = Result<()>> + Send {
        self.0.wake_at = wake_at;
        self.0.advance()
    }

    async fn send(&mut self, batch: Batch) -> Result<()> {
        self.0.send(batch).await
    }

    async fn flush(&mut self) -> Result<()> {
        self.0.flush_changes().await
    }

    async fn flush_if_caught_up(&mut self) -> Result<()> {
        self.0.flush_if_caught_up().await
    }

    fn take_requests(&mut self) {
        self.0.take_requests();
    }

    fn is_between_transactions(&self) -> bool {
        self.0.position.partial.is_empty()
    }

    fn reached_end(&mut self) {
        self.0.record_log_end();
    }

    fn commit_micros(&self) -> Option<i64> {
        self.0.log_time()
    }

    fn may_hide_key(&self, table: &TableName) -> bool {
        self.0.renamed.contains(table)
    }

    fn read_ahead(&self) -> Option<ReadAhead> {
        let host = self.0.host.clone();
        let position = Position {
            cascades: BTreeSet::new(),
            ..self.0.position.clone()
        };
        Some(ReadAhead::spawn(&self.0.sender.task, |sender, worker| {
            read_ahead(host, position, sender, worker)
        }))
    }
}

async fn read_ahead(
    host: Host,
    position: Position,
    sender: BatchSender,
    worker: ReadAheadWorker,
) -> Result<Infallible> {
    let goal = position.executed_set.clone();
    let seen = watch::Sender::new(goal.clone());
    let mut cascades = Cascades::default();
    let server = Server::probe(host).await?;
    let reader = BinlogReader::start(server, position, goal, &sender, &mut cascades, seen).await?;
    worker.serve(&mut CopyLog(reader)).await
}

impl RowIndex for CopyLog<'_> {
    fn has_index_work(&self) -> bool {
        self.0.cascades.has_work()
    }

    fn awaiting_lookup(&self) -> Vec<TableName> {
        self.0.cascades.awaiting_lookup().cloned().collect()
    }

    fn awaiting_fill(&self) -> &BTreeSet<TableName> {
        self.0.cascades.unfilled()
    }

    fn holds_back_scan(&self, table: &TableName) -> bool {
        self.0.cascades.holds_back_scan(table)
    }

    async fn refresh_index(&mut self) -> Result<()> {
        self.0.refresh_foreign_keys().await
    }

    fn round_started(&mut self) {
        self.0.cascades.begin_round();
    }

    fn queue_started(&mut self) {
        self.0.cascades.fill_uncaptured();
    }

    fn copy_started(&mut self, table: &TableName) {
        self.0.cascades.record_copy(table);
    }

    fn begin_fill(&mut self, table: &TableName) -> Option<u32> {
        self.0.cascades.begin_fill(table)
    }

    async fn fill(&mut self, fill: u32, rows: &Batch) -> Result<()> {
        self.0.cascades.fill(&self.0.host, fill, rows).await
    }

    fn end_fill(&mut self, table: &TableName, fill: u32) {
        self.0.cascades.end_fill(table, fill);
    }

    fn give_up(&mut self, table: &TableName) {
        self.0.cascades.give_up(table);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::executed_set::BinlogPosition;

    #[test]
    fn offsets_order_positions_as_the_binlog_does() {
        let positions =
            [("", 0), ("log.999999", 4), ("log.999999", u64::MAX), ("log.1000000", 4)].map(|(file, offset)| {
                BinlogPosition {
                    file: file.into(),
                    offset,
                }
            });
        for ours in &positions {
            for theirs in &positions {
                assert_eq!(
                    LogOffset::from(ours) >= LogOffset::from(theirs),
                    ours.has_reached(theirs)
                );
            }
        }
    }
}
