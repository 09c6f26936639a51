//! The server ends the stream at a row that it cannot send, such as one with text that is not valid. The only way past is
//! to start a new stream after that transaction's commit. Its rows before that one are still sent.

use tailrace_change::{Blocker, ControlEvent, Error, ErrorKind};
use tailrace_copy::RowIndex;

use super::Log;
use crate::lsn::Lsn;

impl Log<'_> {
    /// This method returns the error with which the attempt ends. That is `why` unless the operator has asked to skip the
    /// open transaction.
    pub(super) async fn skip_or_stop(&mut self, why: Error) -> Error {
        let Some(open) = self.open.as_ref().filter(|_| why.kind == ErrorKind::Unsupported) else {
            return why;
        };
        // The rest of the transaction may have changed any table.
        let blocker = Blocker::of_transaction(format!("{}:{}", open.xid, open.commit.0), Vec::new());
        if !self.sender.task.skips(&blocker.id) {
            return why.stopped_by(blocker);
        }
        // The server passes each transaction whose commit record starts before the stream does.
        let after = Lsn(open.commit.0 + 1);
        self.batch.add_event(ControlEvent::Skipped(Box::new(blocker)));
        self.commit(after);
        // These would make the next stream start before the transaction.
        for table in self.lookups.tables() {
            self.give_up(&table);
        }
        self.unseen.clear();
        if let Err(error) = self.send_batch().await {
            return error;
        }
        self.sender.task.progress.all_durable().await;
        Error::of(ErrorKind::Interrupted, "it has skipped a transaction")
    }
}
