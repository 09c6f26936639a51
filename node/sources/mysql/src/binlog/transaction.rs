//! The reader opens a transaction at its GTID event, and then commits it or rolls it back.

use tailrace_change::{BatchMark, Blocker, ControlEvent, Result, Span};

use super::event::{Event, TABLE_MAP};
use super::maps::{Columns, Loaded};
use super::{BinlogReader, TransactionBuffer};
use crate::executed_set::{BinlogPosition, TransactionId};
use crate::position::{Partial, Skip};
use crate::server::Flavor;

const LARGE_EVENT: usize = 4096;
/// Progress hears of a commit time only when it has moved this far, so that small transactions need not each read two
/// clocks.
const LAG_PRECISION_MICROS: u64 = 10_000;

pub struct Transaction {
    pub id: TransactionId,
    pub rank: u64,
    /// So many of its changes have been read.
    pub changes: u32,
    pub micros: i64,
    pub server_id: u32,
    pub thread: Option<u32>,
    /// A transaction without BEGIN ends with its one statement.
    pub has_begun: bool,
    /// The position holds the transaction already.
    pub is_repeat: bool,
    /// Its statement has yet to take effect, or has failed.
    pub is_tentative: bool,
    /// Its changes start here in the batch.
    pub start: BatchMark,
    pub is_partly_sent: bool,
    /// A batch holds its `Begin`, so a `Commit` must follow.
    pub is_announced: bool,
    /// A database sink has written it, with changes from the server of this id.
    pub replicated_from: Option<String>,
    /// These spans hold its id and the binlog file's name, once the batch has them.
    pub labels: Option<(Span, Span)>,
    /// So many events are done, counting BEGIN. They are counted only while rows are sent as they are read.
    pub events: Option<u64>,
    pub bytes: u64,
    pub crc: crc32fast::Hasher,
    /// An earlier connection sent this much. It is cleared once this connection has read as far.
    pub resume: Option<Partial>,
    /// The last rows stood at this offset, and the next row at the same offset gets this number.
    pub numbering: (u64, u32),
    /// The transaction may yet end in ROLLBACK, so none of it may be sent. What does not fit the batch is buffered.
    pub may_roll_back: bool,
    pub buffer: Option<TransactionBuffer>,
    pub xid: Option<String>,
    /// Events have been passed for these.
    pub skipped: Vec<Blocker>,
}

impl Transaction {
    /// This method returns how much of the transaction is sent once the present batch is. An earlier connection may
    /// have sent more.
    fn partial(&self) -> Partial {
        let skip = self.events.map(|done| Skip {
            event: done + 1,
            row: 0,
        });
        self.resume.unwrap_or(Partial {
            bytes: self.bytes,
            crc32: self.crc.clone().finalize(),
            skip,
        })
    }
}

impl BinlogReader<'_> {
    pub(super) fn begin(&mut self, event: &Event) -> Result<()> {
        if self.open.is_some() {
            return Err(self.stop(
                "the transaction has no end",
                "The binlog is damaged: read another host, or",
            ));
        }
        let file = &self.events.log_position.file;
        let header = event
            .gtid_header(file)
            .map_err(|why| self.unreadable("a GTID event", why))?;
        if !self.position.executed_set.can_hold(&header.id) {
            return Err(self.stop("a transaction has no GTID", "Keep gtid_mode ON, and"));
        }
        let start = BinlogPosition {
            file: file.clone(),
            offset: event.offset,
        };
        let partial = &self.position.partial;
        // Nearly always nothing was sent in part, and then the id need not be printed.
        let resume = if partial.is_empty() {
            None
        } else {
            partial.get(&header.id.to_string()).copied()
        };
        self.open = Some(Transaction {
            is_repeat: self.position.executed_set.holds(&header.id, &start),
            resume,
            is_tentative: header.is_tentative,
            id: header.id,
            rank: self.position.executed_set.rank().saturating_add(1),
            changes: 0,
            micros: header.micros,
            server_id: event.server_id(),
            thread: None,
            has_begun: header.begins,
            start: self.batch.mark(),
            is_partly_sent: false,
            is_announced: false,
            replicated_from: None,
            labels: None,
            events: None,
            bytes: 0,
            crc: crc32fast::Hasher::new(),
            numbering: (0, 0),
            may_roll_back: self.charsets.flavor == Flavor::Mariadb,
            buffer: header.is_xa.then(|| TransactionBuffer::new(self.sender)),
            xid: None,
            skipped: Vec::new(),
        });
        self.maps.trim();
        Ok(())
    }

    pub(super) fn transaction(&mut self) -> Result<&mut Transaction> {
        match self.open {
            Some(ref mut open) => Ok(open),
            None => Err(self.stop(
                "an event stands outside any transaction",
                "Start at a transaction's beginning, or",
            )),
        }
    }

    pub(super) async fn row_event(&mut self, event: &Event) -> Result<()> {
        let sender = self.sender;
        let open = self.transaction()?;
        if event.data().len() > LARGE_EVENT {
            // Otherwise a long transaction with no output would look like silence.
            sender.task.progress.read_up_to(Some(open.micros));
        }
        match &mut open.buffer {
            _ if open.is_repeat => Ok(()),
            Some(buffer) => buffer.push(event.code(), event.offset, event.data()),
            None => self.apply(event.code(), event.offset, event.data()).await,
        }
    }

    async fn apply(&mut self, code: u8, offset: u64, data: &[u8]) -> Result<()> {
        if code == TABLE_MAP {
            return self.table_map(data).await;
        }
        self.rows(code, offset, data)?;
        if self.cascades.is_queue_full() {
            Box::pin(self.cascades.apply(&self.host)).await?;
        }
        let mark = self.batch.mark();
        let limit = self.batch_limit;
        let sender = self.sender;
        let open = self.transaction()?;
        let fills_batch = limit.is_reached_by(mark.size - open.start.size, mark.changes - open.start.changes);
        if fills_batch && open.may_roll_back {
            open.buffer = Some(TransactionBuffer::new(sender));
        } else if fills_batch {
            let id = open.id.to_string();
            let micros = open.micros;
            let partial = open.partial();
            let first = std::mem::take(&mut open.start).changes;
            open.is_partly_sent = true;
            open.labels = None;
            self.window.record_changes(&mut self.position.copy, &self.batch, first);
            self.position.partial.insert(id, partial);
            self.sender.task.progress.read_up_to(Some(micros));
            self.flush().await?;
        }
        Ok(())
    }

    async fn table_map(&mut self, data: &[u8]) -> Result<()> {
        // DDL ends its transaction, or in CREATE TABLE ... SELECT precedes its maps. So this is a first map.
        if self.cascades.is_stale() {
            Box::pin(self.refresh_foreign_keys()).await?;
        }
        let cascades = &*self.cascades;
        let mut loaded = self
            .maps
            .load_watching(data, &|name| cascades.watches(name), Columns::Own)
            .await?;
        if let Loaded::Nameless(name) = loaded {
            loaded = Box::pin(self.load_nameless(data, name)).await?;
        }
        let event = match loaded {
            Loaded::Ready => None,
            Loaded::Refused(table, why) => Some(ControlEvent::Refused { table, why }),
            Loaded::Nameless(table) | Loaded::Unproven(table) => self.pass_over(table),
        };
        if let Some(event) = event.filter(|event| self.batch.events.last().is_none_or(|(_, last)| last != event)) {
            self.batch.add_event(event);
        }
        Ok(())
    }

    /// This method applies the buffered events. With an `offset`, their rows are reported there and not where they were
    /// logged.
    pub(super) async fn replay(&mut self, mut buffer: TransactionBuffer, offset: Option<u64>) -> Result<()> {
        let open = self.transaction()?;
        open.may_roll_back = false;
        open.events = None;
        while let Some(event) = buffer.pop()? {
            self.apply(event.code, offset.unwrap_or(event.offset), &event.data)
                .await?;
        }
        Ok(())
    }

    pub(super) async fn commit(&mut self) -> Result<()> {
        if let Some(buffer) = self.transaction()?.buffer.take() {
            self.replay(buffer, None).await?;
        }
        self.end()
    }

    /// Rows before a ROLLBACK were undone; what a non-transactional table kept is logged apart.
    pub(super) fn roll_back(&mut self) -> Result<()> {
        let open = self.transaction()?;
        if open.is_partly_sent || open.resume.is_some() {
            return Err(self.stop(
                "a large transaction ended in ROLLBACK after some of its rows were sent",
                "To correct them,",
            ));
        }
        let start = open.start;
        open.is_announced = false;
        self.cascades.record_rollback();
        self.batch.events.truncate(start.events);
        self.batch.changes.truncate(start.changes);
        self.end()
    }

    pub(super) fn end(&mut self) -> Result<()> {
        if self.transaction()?.resume.is_some() {
            return Err(self.differs_from_sent());
        }
        let Some(mut ended) = self.open.take() else {
            return Ok(());
        };
        self.report_skips(&mut ended);
        if ended.is_announced {
            let origin = ended.add_origin(
                &self.events.log_position.file,
                self.events.log_position.offset,
                &mut self.batch,
            );
            self.batch.add_event(ControlEvent::Commit { origin });
        }
        self.window
            .record_changes(&mut self.position.copy, &self.batch, ended.start.changes);
        if !self.position.partial.is_empty() {
            self.position.partial.remove(&ended.id.to_string());
        }
        self.position.executed_set.add(&ended.id, &self.events.log_position);
        if let Some(fingerprint) = &mut self.position.fingerprint {
            fingerprint.record_commit(&ended.id, ended.micros);
        }
        self.moved = true;
        self.ends_batch |= ended.is_partly_sent && self.sender.task.requirements.replicates;
        self.log_micros = Some(ended.micros);
        if self
            .reported_micros
            .is_none_or(|reported| reported.abs_diff(ended.micros) > LAG_PRECISION_MICROS)
        {
            self.reported_micros = Some(ended.micros);
            self.sender.task.progress.read_up_to(self.reported_micros);
        }
        Ok(())
    }

    pub(super) fn differs_from_sent(&self) -> tailrace_change::Error {
        self.stop(
            "this host's rows differ from those that were already sent of the transaction",
            "Read the earlier host again, or",
        )
    }
}
