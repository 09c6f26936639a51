//! An XA transaction's rows are logged when it is prepared, and count from when it is committed.

use tailrace_change::Result;

use super::event::{Event, EventKind};
use super::events::Events;
use super::{BinlogReader, TransactionBuffer};
use crate::server::Server;
use crate::sql::Statement;

impl BinlogReader<'_> {
    pub(super) async fn xa_prepare(&mut self, event: &Event) -> Result<()> {
        let is_one_phase_commit = event.data().first() == Some(&1);
        if is_one_phase_commit {
            return self.commit().await;
        }
        let open = self.transaction()?;
        if let (Some(xid), Some(buffer)) = (open.xid.take(), open.buffer.take()) {
            self.position
                .prepared
                .insert(xid.clone(), self.position.executed_set.clone());
            self.prepared.insert(xid, buffer);
        } else if !open.is_repeat {
            return Err(self.stop(
                "XA PREPARE came without XA START and XA END",
                "The binlog is damaged: read another host, or",
            ));
        }
        self.end()
    }

    pub(super) async fn xa_commit(&mut self, xid: &str, offset: u64) -> Result<()> {
        let buffer = match self.prepared.remove(xid) {
            Some(buffer) => buffer,
            None => self.read_prepared_again(xid).await?,
        };
        self.replay(buffer, Some(offset)).await?;
        self.xa_forget(xid);
        Ok(())
    }

    pub(super) fn xa_forget(&mut self, xid: &str) {
        self.prepared.remove(xid);
        self.position.prepared.remove(xid);
    }

    /// This method reads the rows of a transaction that was prepared before this connection. The search starts where
    /// the position says, or in the oldest binlog if it was prepared before the task's start. An id may be used again,
    /// so the last use before the commit counts.
    async fn read_prepared_again(&mut self, xid: &str) -> Result<TransactionBuffer> {
        let commit = self.transaction()?.id.clone();
        let mut server = Server::probe(self.host.clone()).await?;
        let earliest = server.earliest_like(&self.position.executed_set).await?;
        let recorded = self
            .position
            .prepared
            .get(xid)
            .filter(|before| before.covers(&earliest));
        let mut events = Events::open(
            server.session,
            recorded.unwrap_or(&earliest),
            &self.sender.task.spill_dir,
        )
        .await?;
        let mut reading = None::<TransactionBuffer>;
        let mut found = None;
        loop {
            let event = events.wait().await?;
            match event.kind() {
                EventKind::Gtid => {
                    let header = event
                        .gtid_header(&events.log_position.file)
                        .map_err(|why| self.unreadable("a GTID event", why))?;
                    if header.id == commit {
                        break;
                    }
                    reading = header.is_xa.then(|| TransactionBuffer::new(self.sender));
                }
                EventKind::TableMap | EventKind::Rows => {
                    if let Some(buffer) = &mut reading {
                        buffer.push(event.code(), event.offset, event.data())?;
                    }
                }
                EventKind::Query => match self.read_statement(&event).await?.statement {
                    Statement::XaStart => reading = Some(TransactionBuffer::new(self.sender)),
                    Statement::XaEnd(ended) if ended == xid => found = reading.take(),
                    Statement::Savepoint(name) => {
                        if let Some(buffer) = &mut reading {
                            buffer.set_savepoint(&name);
                        }
                    }
                    Statement::RollbackTo(name) => {
                        let is_lost = reading.as_mut().is_some_and(|buffer| !buffer.roll_back_to(&name));
                        if is_lost {
                            reading = None;
                        }
                    }
                    _ => {}
                },
                _ => {}
            }
            if found.is_some() && recorded.is_some() {
                break;
            }
        }
        found.ok_or_else(|| {
            self.stop(
                "it commits an XA transaction whose rows are in a purged binlog",
                "Keep binlogs for longer, and",
            )
        })
    }
}
