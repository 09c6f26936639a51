//! This module reads the replication stream into batches. The copy calls [`ChangeLog::advance`] between its rounds and
//! within them.
//!
//! The server sends only committed transactions, whole and in commit order, so their rows are passed on as they come.

mod changes;
mod ddl;
mod feedback;
mod lookups;
mod pgoutput;
mod plan;
mod skips;

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use changes::Transaction;
use ddl::Polling;
pub use ddl::Staged;
use feedback::{Feedback, Received};
use foldhash::HashMap;
pub use lookups::KeyText;
use lookups::Lookups;
use parking_lot::Mutex;
use pgoutput::Message;
use plan::Plan;
use tailrace_change::{Batch, Cause, ControlEvent, Error, ErrorKind, Result, TableName};
use tailrace_connector::BatchSender;
use tailrace_copy::{ChangeLog, CopyState, LogOffset, RowIndex, TablePatterns, Window};
use tailrace_sql::replicated_from;

use crate::catalog::{Catalog, Tracker};
use crate::inspector::Inspector;
use crate::lsn::Lsn;
use crate::position::{Partial, Position};
use crate::start::Started;
use crate::wire::{Frame, Frames, Host};

const DOING: &str = "read its replication stream";
/// The server sends each row by itself. Waiting this long lets many gather for one read.
const FILL_DELAY: Duration = Duration::from_millis(2);
/// A change waits at most this long for others to fill its batch.
const LINGER: Duration = Duration::from_millis(5);
const BUSY_LINGER: Duration = Duration::from_millis(50);
/// A position that has passed only other tables' changes is stored this often, which lets the slot move on.
const QUIET_CHECKPOINT: Duration = Duration::from_secs(3);
/// A quiet stream returns this often, so that the copy learns of an operator's requests.
const QUIET_TICK: Duration = Duration::from_secs(1);

struct Relation {
    streamed: pgoutput::Relation,
    is_captured: bool,
    /// The tracker has compared the stream's description with what it knows.
    is_followed: bool,
    /// The stream has described it before, so something has changed it since.
    is_redescribed: bool,
    plan: Option<Plan>,
}

pub struct Log<'a> {
    pub host: Host,
    pub inspector: Inspector,
    /// The copy reads tables by the catalog that the stream has reached.
    pub shared_catalog: Arc<Mutex<Arc<Catalog>>>,
    /// No snapshot has yet shown these transactions. Each comes with an LSN from which the stream sends it.
    pub unseen: Vec<(u32, Lsn)>,
    pub lookups: Lookups,
    given_up: Vec<TableName>,
    sender: &'a BatchSender,
    frames: Frames,
    received: Arc<Received>,
    position: Position,
    /// The stream has come this far. While it replays, that is behind the position.
    offset: Lsn,
    last_commit_end: Option<Lsn>,
    commit_micros: Option<i64>,
    open: Option<Transaction>,
    relations: HashMap<u32, Relation>,
    tracker: Tracker,
    catalog: Arc<Catalog>,
    staged: Option<Staged>,
    polling: Polling,
    /// DDL has put values under new names in these tables.
    renamed: HashSet<TableName>,
    window: Window,
    batch: Batch,
    /// A batch is sent at this many bytes or rows.
    batch_limit: (usize, usize),
    /// The log ended here when it was opened. The goal goes once the sink has been told that it is reached.
    goal: Option<Lsn>,
    has_moved: bool,
    /// The last batch ended inside a transaction.
    is_cut: bool,
    is_idle: bool,
    sent_at: Instant,
    /// The stream has been waited for this long since its last bytes.
    silence: Duration,
    heartbeat_at: Instant,
}

impl<'a> Log<'a> {
    pub fn open(started: Started, sender: &'a BatchSender) -> (Self, Feedback) {
        let Started {
            host,
            replication,
            inspector,
            position,
            tracker,
            staged,
            ..
        } = started;
        let (received, now) = (Arc::<Received>::default(), Instant::now());
        let feedback = Feedback {
            writer: replication.writer,
            received: received.clone(),
            interval: host.config().read_timeout / 6,
        };
        let log = Self {
            host,
            inspector,
            shared_catalog: Arc::new(Mutex::new(staged.catalog.clone())),
            unseen: Vec::new(),
            lookups: Lookups::default(),
            given_up: Vec::new(),
            sender,
            frames: replication.frames,
            received,
            offset: position.replay_from.unwrap_or(position.lsn),
            position,
            last_commit_end: None,
            commit_micros: None,
            open: None,
            relations: HashMap::default(),
            tracker,
            catalog: staged.catalog.clone(),
            goal: Some(staged.lsn),
            polling: Polling::new(staged.lsn),
            staged: Some(staged),
            renamed: HashSet::new(),
            window: Window::default(),
            batch: Batch::default(),
            batch_limit: (0, 0),
            has_moved: true,
            is_cut: false,
            is_idle: false,
            sent_at: now,
            silence: Duration::ZERO,
            heartbeat_at: now,
        };
        (log, feedback)
    }

    /// The first checkpoint names the slot's place, even if nothing changes.
    pub async fn send_start(&mut self) -> Result<()> {
        self.apply_staged(self.offset);
        self.send_batch().await
    }

    pub fn lsn(&self) -> Lsn {
        self.offset
    }

    fn reach(&mut self, lsn: Lsn) {
        // A connector's last transaction may have been whole, and then never comes.
        let is_past = self.staged.as_ref().is_some_and(|staged| staged.lsn <= lsn);
        self.position
            .partial
            .take_if(|partial| is_past && matches!(partial, Partial::Debezium { .. }));
        self.offset = self.offset.max(lsn);
        self.received.lsn.store(self.offset.0, Relaxed);
        self.has_moved |= lsn > self.position.lsn;
        self.position.lsn = self.position.lsn.max(lsn);
        self.apply_staged(self.offset);
    }

    fn damaged(&self) -> Error {
        let cause = format!(
            "{}: the replication stream has a message after {} that cannot be read",
            self.host.address, self.offset
        );
        Error::new(
            ErrorKind::Unavailable,
            cause,
            "The task reads it again. Please report it if that does not help.",
        )
    }

    async fn handle(&mut self, frame: Frame) -> Result<()> {
        match frame.tag {
            b'd' => {}
            b'E' => return Err(Box::pin(self.skip_or_stop(self.stream_error(&frame.body))).await),
            b'c' | b'C' => return Err(self.host.unavailable(DOING, "the server is shutting down")),
            _ => return Ok(()),
        }
        let message = pgoutput::parse(&frame.body).ok_or_else(|| self.damaged())?;
        self.is_idle = false;
        match message {
            Message::Row(row) => self.row(&row).await?,
            Message::Begin { commit, micros, xid } => {
                self.flush_and_apply_staged(commit).await?;
                self.begin(commit, micros, xid);
            }
            Message::Commit { end } => self.commit(end),
            Message::Keepalive { lsn, wants_reply } => {
                if self.open.is_none() {
                    self.reach(lsn);
                    self.is_idle = true;
                }
                if wants_reply {
                    self.received.reply_due.notify_one();
                }
            }
            Message::Relation(streamed) => {
                let relation = Relation {
                    is_captured: self.position.copy.captures(&streamed.name),
                    is_followed: false,
                    is_redescribed: self.relations.contains_key(&streamed.oid),
                    streamed: *streamed,
                    plan: None,
                };
                self.relations.insert(relation.streamed.oid, relation);
            }
            Message::Truncate { lsn, relations } => {
                for oid in relations {
                    self.truncate(oid, lsn).await?;
                }
            }
            Message::Origin { name, lsn } => self
                .open
                .iter_mut()
                .for_each(|open| open.origin = Some((name.into(), lsn))),
            Message::Logical { prefix } => {
                if let (Some(open), Some(server)) = (&mut self.open, replicated_from(prefix)) {
                    open.replicated_from = Some(server);
                }
            }
            Message::Type => {}
        }
        Ok(())
    }

    /// Some versions fail for good at a change that was logged while the publication did not exist.
    fn stream_error(&self, response: &[u8]) -> Error {
        let failure = self.host.refused(DOING, response);
        match &*failure.code {
            "42704" => Error::with_opening(
                ErrorKind::LogGap,
                failure.error.cause,
                "Make sure that the publication exists, and",
            ),
            _ => failure.error,
        }
    }

    /// This method returns false if the wait has ended for another reason than new bytes.
    async fn wait_for_bytes(&mut self, wake_at: Option<Instant>) -> Result<bool> {
        let (is_between, linger) = (self.open.is_none(), self.sender.task.requirements.linger);
        let now = Instant::now();
        self.sender.task.progress.read_up_to(self.commit_micros);
        let held_until = self.sent_at + linger.unwrap_or(LINGER);
        let mut alarm = wake_at.unwrap_or(now + QUIET_TICK).min(now + QUIET_TICK);
        if !self.batch.is_empty() && held_until <= now && self.is_idle {
            self.send_batch().await?;
        } else if !self.batch.is_empty() {
            alarm = alarm.min(held_until.max(now + FILL_DELAY));
        }
        let began = Instant::now();
        let filled = tokio::select! {
            biased;
            filled = self.frames.fill_after(if self.is_idle { Duration::ZERO } else { FILL_DELAY }) => filled,
            () = self.sender.scans.asked(), if is_between => return Ok(false),
            () = tokio::time::sleep_until(alarm.into()) => {
                self.silence += began.elapsed();
                if self.silence > self.host.config().read_timeout {
                    return Err(self.host.silent(DOING));
                }
                if self.is_idle && self.staged.is_none() {
                    self.reached_end();
                }
                if Instant::now() >= held_until {
                    self.flush().await?;
                }
                return Ok(false);
            }
        };
        self.silence = Duration::ZERO;
        filled
            .map(|()| true)
            .map_err(|error| self.host.unavailable(DOING, error))
    }

    #[inline]
    fn is_batch_full(&self) -> bool {
        // A database commits only where a batch ends between transactions.
        let replicates = self.host.config().replicates;
        let slack = if replicates && self.open.is_some() { 2 } else { 1 };
        self.batch.size() / slack >= self.batch_limit.0
            || self.batch.changes.len() / slack >= self.batch_limit.1
            || replicates && self.is_cut && self.open.is_none()
    }

    fn has_reached_goal(&self) -> bool {
        self.goal.is_some_and(|goal| {
            let has_work = self.position.copy.has_work() || self.lookups.since().is_some_and(|since| since < goal);
            let owes_catalog = self.polling.is_owed || self.is_staged_due(self.offset);
            self.offset >= goal && self.is_between_transactions() && !has_work && !owes_catalog
        })
    }

    async fn send_batch(&mut self) -> Result<()> {
        self.take_requests();
        let next = self.batch.empty_like();
        let batch = std::mem::replace(&mut self.batch, next);
        self.open.iter_mut().for_each(|open| open.id = None);
        self.send(batch).await
    }

    /// This method does what is due between transactions.
    async fn keep_up(&mut self) -> Result<()> {
        let now = Instant::now();
        if self.is_poll_due(now) {
            Box::pin(self.poll()).await?;
        }
        self.flush_and_apply_staged(self.offset).await?;
        let requirements = &self.sender.task.requirements;
        if requirements
            .heartbeat
            .is_some_and(|interval| now - self.heartbeat_at >= interval)
        {
            self.heartbeat_at = now;
            self.batch.add_event(ControlEvent::Heartbeat);
        }
        let waited = now - self.sent_at;
        let is_due = !self.batch.is_empty() && waited > requirements.linger.unwrap_or(BUSY_LINGER)
            || self.has_moved && waited > QUIET_CHECKPOINT;
        if is_due || self.has_reached_goal() {
            self.send_batch().await?;
        }
        Ok(())
    }
}

impl RowIndex for Log<'_> {
    fn has_index_work(&self) -> bool {
        !self.lookups.is_empty()
    }

    fn awaiting_lookup(&self) -> Vec<TableName> {
        self.lookups.tables()
    }

    fn give_up(&mut self, table: &TableName) {
        if self.lookups.remove(table) && self.tracker.knows(table) {
            self.given_up.push(table.clone());
        }
        self.has_moved = true;
    }
}

impl ChangeLog for Log<'_> {
    type Filter = TablePatterns;

    fn sender(&self) -> &BatchSender {
        self.sender
    }

    fn state(&self) -> &CopyState {
        &self.position.copy
    }

    fn state_mut(&mut self) -> &mut CopyState {
        &mut self.position.copy
    }

    fn window(&mut self) -> &mut Window {
        &mut self.window
    }

    fn offset(&self) -> LogOffset {
        self.offset.into()
    }

    fn rank(&self) -> u64 {
        self.position.commit.0
    }

    async fn advance(&mut self, wake_at: Option<Instant>) -> Result<()> {
        loop {
            match self.frames.ready() {
                Some(frame) => self.handle(frame).await?,
                None if self.wait_for_bytes(wake_at).await? => continue,
                None => self.take_requests(),
            }
            if self.is_batch_full() {
                self.send_batch().await?;
            }
            if self.open.is_none() {
                return self.keep_up().await;
            }
        }
    }

    async fn send(&mut self, mut batch: Batch) -> Result<()> {
        // The position no longer shows the look-ups that were given up, so their repairs must go with it.
        for table in self.given_up.drain(..) {
            batch.add_event(ControlEvent::Unlogged {
                table,
                cause: Cause::NewValues,
                columns: Vec::new(),
            });
        }
        let is_caught_up = self.has_reached_goal();
        self.goal.take_if(|_| is_caught_up);
        let needed = [
            self.lookups.since(),
            self.unseen.first().map(|(_, since)| *since),
            Some(self.offset),
        ];
        self.position.replay_from = needed
            .into_iter()
            .flatten()
            .min()
            .filter(|from| *from < self.position.lsn);
        if let Some(stored) = self.tracker.take_stored() {
            self.position.catalog = Some(stored);
        }
        self.sender.send(batch, self.position.to_json(), is_caught_up).await?;
        self.batch_limit = (self.sender.task.batch_bytes(), self.sender.task.batch_rows());
        (self.sent_at, self.has_moved, self.is_cut) = (Instant::now(), false, self.open.is_some());
        Ok(())
    }

    async fn flush(&mut self) -> Result<()> {
        if self.batch.is_empty() {
            Ok(())
        } else {
            self.send_batch().await
        }
    }

    async fn flush_if_caught_up(&mut self) -> Result<()> {
        if self.has_reached_goal() {
            self.send_batch().await
        } else {
            Ok(())
        }
    }

    fn take_requests(&mut self) {
        let settings = self.sender.task.task_settings.borrow();
        self.has_moved |= self.position.copy.take_all_requests(&settings);
    }

    fn is_between_transactions(&self) -> bool {
        self.open.is_none() && self.position.partial.is_none() && self.offset >= self.position.lsn
    }

    fn reached_end(&mut self) {
        self.commit_micros = None;
        self.sender.task.progress.read_up_to(None);
    }

    fn commit_micros(&self) -> Option<i64> {
        self.commit_micros
    }

    fn may_hide_key(&self, table: &TableName) -> bool {
        self.renamed.contains(table)
    }
}
