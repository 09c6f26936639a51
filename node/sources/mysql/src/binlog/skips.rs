//! An operator may pass the events of one transaction that cannot be turned into rows. Its other rows are still sent.
//!
//! The sink hears of that only at the transaction's end. A task that stops within it reads it again from its start, and
//! must then still have the request.

use tailrace_change::{Blocker, ControlEvent, Error, Result, TableName};

use super::BinlogReader;
use super::transaction::Transaction;

impl BinlogReader<'_> {
    /// This method passes an event that may have changed these tables, or any if none is given. It fails with `why` unless
    /// the operator has asked to skip the open transaction.
    #[cold]
    pub(super) fn skip_or_stop(&mut self, tables: Vec<TableName>, why: Error) -> Result<()> {
        let Some(open) = &mut self.open else { return Err(why) };
        let blocker = Blocker::of_transaction(open.id.to_string(), tables);
        if !self.sender.task.skips(&blocker.id) {
            return Err(why.stopped_by(blocker));
        }
        for table in &blocker.tables {
            self.cascades.record_unreadable(table);
        }
        if !open.skipped.contains(&blocker) {
            open.skipped.push(blocker);
        }
        Ok(())
    }

    pub(super) fn report_skips(&mut self, ended: &mut Transaction) {
        for blocker in ended.skipped.drain(..) {
            self.batch.add_event(ControlEvent::Skipped(Box::new(blocker)));
            self.ends_batch = true;
        }
    }
}
