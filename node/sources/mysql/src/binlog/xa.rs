//! An XA transaction's rows are logged when it is prepared, and count from when it is committed.

use tailrace_change::Result;

use super::events::{Class, Event, Events};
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
        if let (Some(xid), Some(held)) = (open.xid.take(), open.held.take()) {
            self.position.prepared.insert(xid.clone(), self.position.executed_set.clone());
            self.prepared.insert(xid, held);
        } else if !open.is_repeat {
            return Err(self
                .stop("XA PREPARE came without XA START and XA END", "The binlog is damaged: read another host, or"));
        }
        self.end()
    }

    pub(super) async fn xa_commit(&mut self, xid: &str, offset: u64) -> Result<()> {
        let held = match self.prepared.remove(xid) {
            Some(held) => held,
            None => self.read_prepared_again(xid).await?,
        };
        self.replay(held, Some(offset)).await?;
        self.xa_forget(xid);
        Ok(())
    }

    pub(super) fn xa_forget(&mut self, xid: &str) {
        self.prepared.remove(xid);
        self.position.prepared.remove(xid);
    }

    /// Reads the rows of a transaction that was prepared before this connection. The search starts where the position
    /// says, or in the oldest binlog if it was prepared before the task's start. An id may be used again, so the last
    /// use before the commit counts.
    async fn read_prepared_again(&mut self, xid: &str) -> Result<TransactionBuffer> {
        let commit = self.transaction()?.id.clone();
        let mut server = Server::probe(self.host.clone()).await?;
        let earliest = server.earliest_like(&self.position.executed_set).await?;
        let noted = self.position.prepared.get(xid).filter(|before| before.covers(&earliest));
        let mut events = Events::open(server.session, noted.unwrap_or(&earliest), &self.sender.task.spill_dir).await?;
        let (mut reading, mut found) = (None::<TransactionBuffer>, None);
        loop {
            let event = events.wait().await?;
            match event.class() {
                Class::Gtid => {
                    let opening =
                        event.opening(&events.log_position.file).map_err(|why| self.unreadable("a GTID event", why))?;
                    if opening.id == commit {
                        break;
                    }
                    reading = opening.is_xa.then(|| TransactionBuffer::new(self.sender));
                }
                Class::TableMap | Class::Rows => {
                    if let Some(held) = &mut reading {
                        held.push(event.code(), event.offset, event.data())?;
                    }
                }
                Class::Query => match self.read_statement(&event).await?.statement {
                    Statement::XaStart => reading = Some(TransactionBuffer::new(self.sender)),
                    Statement::XaEnd(ended) if ended == xid => found = reading.take(),
                    Statement::Savepoint(name) => reading.iter_mut().for_each(|held| held.set_savepoint(&name)),
                    Statement::RollbackTo(name) => drop(reading.take_if(|held| !held.roll_back_to(&name))),
                    _ => {}
                },
                _ => {}
            }
            if found.is_some() && noted.is_some() {
                break;
            }
        }
        found.ok_or_else(|| {
            self.stop("it commits an XA transaction whose rows are in a purged binlog", "Keep binlogs for longer, and")
        })
    }
}
