//! The binlog reader follows the log and sends committed changes in commit order.
//!
//! A transaction's rows go into the batch as they are read, and the batch is cut inside a transaction only when that
//! transaction alone fills it. So an ordinary one that ends in ROLLBACK can be taken back, and a huge one needs no more
//! memory than any other. What may yet be undone in the normal course of things (XA, or what follows a savepoint) is
//! buffered until its outcome is read. So is the rest of any large one on MariaDB, which logs a whole transaction and
//! then ROLLBACK when it returns to a savepoint that was set before its first write.

mod buffer;
mod events;
mod fingerprint;
mod locate;
mod maps;
mod rows;
mod statements;
mod stream;
mod takeover;
mod tracking;
mod transaction;
mod xa;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use buffer::TransactionBuffer;
pub use events::Events;
use events::{Class, Event, FORMAT_DESCRIPTION};
pub use fingerprint::LogFingerprint;
use fingerprint::Lookout;
pub use locate::locate;
use maps::Maps;
#[cfg(test)]
pub use rows::Rows;
use tailrace_change::{Batch, Cause, ControlEvent, Error, ErrorKind, Result, TableName};
use tailrace_connector::{BatchSender, Definitions};
use tokio::sync::watch;
use transaction::Transaction;

use crate::cascade::Cascades;
use crate::copy::Window;
use crate::decode::{CharsetRegistry, Malformed};
use crate::executed_set::{BinlogPosition, ExecutedSet};
use crate::position::Position;
use crate::schema::Catalog;
use crate::server::{Host, Server};
use crate::sql::Effect;
use crate::table_filter::TableFilter;

/// A socket that has run dry may fill for this long, so that a busy log is read in few, large pieces.
const GATHER: Duration = Duration::from_millis(1);
const PATIENT_GATHER: Duration = Duration::from_millis(20);
/// A change waits at most this long for others to share its batch.
const LINGER: Duration = Duration::from_millis(5);
/// A position that moved without output is sent this often.
const QUIET_CHECKPOINT: Duration = Duration::from_secs(5);
/// Even a position that stands still is sent this often, so that it is always near the end of the sink's checkpoints.
const REFRESH: Duration = Duration::from_secs(300);

pub struct BinlogReader<'a> {
    /// The position lies just after the batch.
    pub position: Position,
    /// While the copy holds rows back, the window records what the log changes.
    pub window: Window,
    pub sender: &'a BatchSender,
    pub charsets: Arc<CharsetRegistry>,
    pub cascades: &'a mut Cascades,
    /// If the log is quiet, [`Self::advance`] returns at this time.
    pub wake_at: Option<Instant>,
    pub host: Host,
    /// DDL may have put hidden values into these tables' keys, which the rules learn only when its batch reaches them.
    pub renamed: HashSet<TableName>,
    events: Events,
    maps: Maps,
    catalog: Catalog,
    /// The next schema snapshot is taken at this time.
    snapshot_due: Option<Instant>,
    /// The awaited snapshot will bring tables into the filter, so the task has not caught up before it is applied.
    holds_goal: bool,
    /// The host has this name in its own GTIDs.
    identity: String,
    lookout: Lookout,
    fold_names: bool,
    open: Option<Transaction>,
    /// These are the rows of those XA transactions in `position.prepared` that this connection has read.
    prepared: HashMap<String, TransactionBuffer>,
    batch: Batch,
    /// The batch is full at this size in bytes, or at this count of rows.
    full: (usize, usize),
    sent_at: Instant,
    heartbeat_at: Instant,
    /// Progress was last told this commit time. A wait clears it.
    told_micros: Option<i64>,
    /// The last transaction was committed at this time. Reaching the end of the log clears it.
    log_micros: Option<i64>,
    /// The server has sent this many heartbeats.
    heartbeats: u64,
    /// The last event was a heartbeat.
    is_idle: bool,
    moved: bool,
    /// The task has caught up once it has read these transactions. The goal is cleared when that is reported.
    goal: Option<ExecutedSet>,
    /// The tasks that watch the hosts learn through this what has been sent.
    seen: watch::Sender<ExecutedSet>,
}

impl<'a> BinlogReader<'a> {
    pub async fn start(
        mut server: Server,
        position: Position,
        goal: ExecutedSet,
        sender: &'a BatchSender,
        cascades: &'a mut Cascades,
        seen: watch::Sender<ExecutedSet>,
    ) -> Result<Self> {
        let charsets = CharsetRegistry::of(&mut server).await?;
        let table_filter = position.table_filter(&server.host.login.config);
        cascades.read_family(&mut server.session, charsets.flavor, &table_filter, &sender.task).await?;
        let mut reader = Self {
            cascades,
            wake_at: None,
            renamed: HashSet::new(),
            log_micros: None,
            maps: Maps::new(server.host.clone(), charsets.clone(), table_filter),
            catalog: Catalog::default(),
            snapshot_due: None,
            holds_goal: false,
            identity: server.info.settings.identity().into(),
            lookout: Lookout::default(),
            fold_names: server.info.settings.get("lower_case_table_names") != "0",
            host: server.host,
            events: Events::open(server.session, &position.executed_set, &sender.task.spill_dir).await?,
            position,
            window: Window::default(),
            sender,
            charsets,
            open: None,
            prepared: HashMap::new(),
            batch: Batch::default(),
            full: (sender.task.batch_bytes(), sender.task.batch_rows()),
            sent_at: Instant::now(),
            heartbeat_at: Instant::now(),
            told_micros: None,
            heartbeats: 0,
            is_idle: false,
            moved: false,
            goal: Some(goal),
            seen,
        };
        // Only once the server has accepted the position is it worth storing.
        let mut event = reader.events.wait().await?;
        reader.host.login.has_worked();
        while event.code() != FORMAT_DESCRIPTION {
            event = reader.events.wait().await?;
        }
        Box::pin(reader.fingerprint(&event, true)).await?;
        reader.handle(&event).await?;
        Ok(reader)
    }

    pub fn table_filter(&self) -> &TableFilter {
        &self.maps.table_filter
    }

    /// Returns the position at which the last event ends.
    pub fn log_position(&self) -> &BinlogPosition {
        &self.events.log_position
    }

    /// Reads one transaction, or one event between transactions. It returns early if there is a table to read.
    pub async fn advance(&mut self) -> Result<()> {
        loop {
            match &self.events.ready() {
                Some(Ok(event)) => self.handle(event).await?,
                Some(Err(error)) => return Err(error.clone()),
                None => {
                    if let Some(event) = self.wait_for_event().await? {
                        self.handle(&event).await?;
                    }
                }
            }
            if self.open.is_none() {
                break;
            }
        }
        if self.sender.task.requirements.heartbeat.is_some_and(|interval| self.heartbeat_at.elapsed() >= interval) {
            self.heartbeat_at = Instant::now();
            self.batch.add_event(ControlEvent::Heartbeat);
        }
        let quiet_for = self.sent_at.elapsed();
        let is_full = self.batch.size() >= self.full.0 || self.batch.changes.len() >= self.full.1;
        let is_due = quiet_for > if self.moved { QUIET_CHECKPOINT } else { REFRESH };
        if is_full
            || is_due
            || self.has_reached_goal()
            || quiet_for > self.sender.task.requirements.linger.unwrap_or(Duration::from_millis(100)) && self.has_news()
        {
            self.flush().await?;
        }
        Ok(())
    }

    async fn wait_for_event(&mut self) -> Result<Option<Event>> {
        self.told_micros = None;
        // The socket also seems dry once this task has used up its turn on the thread.
        if !tokio::task::coop::has_budget_remaining() {
            tokio::task::yield_now().await;
            if let Some(event) = self.events.ready() {
                return event.map(Some);
            }
        }
        let between_transactions = self.open.is_none();
        let patience = self.sender.task.requirements.linger;
        if between_transactions && self.sent_at.elapsed() > patience.unwrap_or(LINGER) {
            self.flush_changes().await?;
        }
        if !self.is_idle {
            tokio::time::sleep(patience.map_or(GATHER, |patience| patience.min(PATIENT_GATHER))).await;
            if let Some(event) = self.events.ready() {
                return event.map(Some);
            }
        }
        if !between_transactions {
            return self.events.wait().await.map(Some);
        }
        self.flush_changes().await?;
        let wake_at = self.wake_at.take();
        tokio::select! {
            biased;
            event = self.events.wait() => event.map(Some),
            () = self.sender.scans.asked() => Ok(None),
            () = async { tokio::time::sleep_until(wake_at.unwrap_or_else(Instant::now).into()).await }, if wake_at.is_some() => Ok(None),
        }
    }

    async fn handle(&mut self, event: &Event) -> Result<()> {
        let class = event.class();
        self.is_idle = class == Class::Heartbeat;
        match class {
            Class::Gtid => self.begin(event)?,
            Class::TableMap | Class::Rows => self.row_event(event).await?,
            Class::Query => self.statement(event).await?,
            Class::Commit => self.commit().await?,
            Class::XaPrepare => self.xa_prepare(event).await?,
            Class::Heartbeat if self.open.is_none() => {
                // The first heartbeats only say that the server has found the position.
                self.heartbeats += 1;
                if self.heartbeats > 3 {
                    self.host.login.made_progress();
                }
                self.record_log_end();
                self.take_requests();
                Box::pin(self.look_out()).await?;
            }
            Class::Harmless if event.code() == FORMAT_DESCRIPTION => Box::pin(self.fingerprint(event, false)).await?,
            Class::Heartbeat | Class::Harmless => {}
            Class::Incident => {
                return Err(self.stop("the server reports changes that it could not log", "Nothing brings them back:"));
            }
            Class::Unknown => {
                return Err(self.stop(&format!("event type {} is unknown", event.code()), "Upgrade Tailrace, or:"));
            }
        }
        match &mut self.open {
            Some(open) => open.events = open.events.map(|done| done + u64::from(!self.is_idle)),
            None => self.moved |= self.position.executed_set.pass(&self.events.log_position),
        }
        if self.open.is_none() && self.is_catalog_behind() {
            self.keep_catalog().await?;
        }
        Ok(())
    }

    pub fn take_requests(&mut self) {
        let task_settings = self.sender.task.task_settings.borrow();
        self.moved |= self.position.copy.take_requests(&task_settings.copies);
    }

    pub fn record_log_end(&mut self) {
        self.log_micros = None;
        self.sender.task.progress.heard(None);
    }

    /// Returns the commit time that the reader has reached, unless it is at the end of the log.
    pub fn log_time(&self) -> Option<i64> {
        self.log_micros
    }

    /// Tells the copy and the cascades of a statement.
    fn follow_ddl(&mut self, effects: &[Effect], statement: &str) {
        self.window.note_ddl(effects);
        self.cascades.note_ddl(effects, statement, &self.events.log_position, &self.maps.table_filter);
        if self.sender.task.requirements.definitions != Definitions::AfterEveryChange {
            return;
        }
        for effect in effects {
            if let Effect::Created(name) | Effect::Altered(name) | Effect::Renamed { to: name, .. } = effect
                && self.maps.table_filter.contains(name)
            {
                self.position.copy.undefined.insert(name.clone());
            }
        }
    }

    /// Reads the foreign keys again if DDL may have changed them. No table map of an open transaction may be known yet.
    pub async fn refresh_foreign_keys(&mut self) -> Result<()> {
        if self.cascades.is_stale() {
            self.cascades.apply(&self.host).await?;
            let mut session = self.host.connect().await?;
            let (flavor, table_filter) = (self.charsets.flavor, &self.maps.table_filter);
            self.cascades.read_family(&mut session, flavor, table_filter, &self.sender.task).await?;
            self.maps.forget();
        }
        Ok(())
    }

    fn has_news(&self) -> bool {
        !self.batch.is_empty() || self.cascades.has_news()
    }

    pub async fn flush_changes(&mut self) -> Result<()> {
        if self.has_news() { self.flush().await } else { Ok(()) }
    }

    pub async fn flush_if_caught_up(&mut self) -> Result<()> {
        if self.has_reached_goal() { self.flush().await } else { Ok(()) }
    }

    /// Sends the batch, even if it holds nothing but the position.
    pub async fn flush(&mut self) -> Result<()> {
        if self.cascades.has_news() {
            Box::pin(self.cascades.apply(&self.host)).await?;
            for table in self.cascades.take_changed().into_iter().filter(|name| self.maps.table_filter.contains(name)) {
                self.batch.add_event(ControlEvent::Unlogged { table, cause: Cause::Cascaded, columns: Vec::new() });
            }
            for (table, why) in self.cascades.take_diverged() {
                if self.maps.table_filter.contains(&table) {
                    self.batch.add_event(ControlEvent::Diverged { table, why });
                }
            }
            if self.cascades.has_work() {
                self.wake_at.get_or_insert_with(Instant::now);
            }
        }
        let next = self.batch.empty_like();
        let batch = std::mem::replace(&mut self.batch, next);
        self.take_requests();
        self.send(batch).await
    }

    /// Sends rows that are as the log has left them by now.
    pub async fn send_copied(&mut self, mut batch: Batch) -> Result<()> {
        let rank = self.position.executed_set.rank();
        batch.origins.iter_mut().for_each(|origin| origin.rank = rank);
        self.send(batch).await
    }

    /// Sends a batch that brings the sink to the current position.
    pub async fn send(&mut self, batch: Batch) -> Result<()> {
        let caught_up = self.has_reached_goal() && !self.cascades.has_news();
        self.goal.take_if(|_| caught_up);
        if self.moved || !batch.changes.is_empty() {
            self.host.login.made_progress();
        }
        self.position.cascades = self.cascades.unsent();
        let position = self.position.to_json();
        self.cascades.note_sent(&position);
        self.sender.send(batch, position, caught_up).await?;
        self.full = (self.sender.task.batch_bytes(), self.sender.task.batch_rows());
        (self.sent_at, self.moved, self.told_micros) = (Instant::now(), false, None);
        self.seen.send_if_modified(|seen| {
            *seen != self.position.executed_set && {
                seen.clone_from(&self.position.executed_set);
                true
            }
        });
        Ok(())
    }

    fn has_reached_goal(&self) -> bool {
        self.goal.as_ref().is_some_and(|goal| {
            let copy = &self.position.copy;
            let is_reading = copy.is_active() || !copy.undefined.is_empty() || self.cascades.has_work();
            self.open.is_none() && !is_reading && !self.holds_goal && self.position.executed_set.covers(goal)
        })
    }

    /// Makes the error for a log that cannot be followed past this point. `advice` opens the fix, which ends with a new
    /// copy.
    fn stop(&self, cause: &str, advice: &str) -> Error {
        let transaction = self.open.as_ref().map_or(String::new(), |open| format!(", transaction {}", open.id));
        let cause = format!("{} at {}{transaction}: {cause}", self.host.address, self.events.log_position);
        Error::with_opening(ErrorKind::LogGap, cause, advice)
    }

    fn unreadable(&self, what: &str, Malformed(why): Malformed) -> Error {
        self.stop(
            &format!("cannot read {what}: {why}"),
            "Try another of the shard's hosts, report it if mysqlbinlog can read it, or",
        )
    }
}
