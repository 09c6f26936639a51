//! The binlog reader follows the log and sends committed changes in commit order.
//!
//! A transaction's rows go into the batch as they are read, and the batch is cut inside a transaction only when that
//! transaction alone fills it. So an ordinary one that ends in ROLLBACK can be taken back, and a huge one needs no more
//! memory than any other. What may yet be undone in the normal course of things (XA, or what follows a savepoint) is
//! buffered until its outcome is read. So is the rest of any large one on MariaDB, which logs a whole transaction and
//! then ROLLBACK when it returns to a savepoint that was set before its first write.

mod buffer;
mod columns;
mod connection;
mod cursor;
mod event;
mod events;
mod fingerprint;
mod locate;
mod maps;
mod rows;
mod shared;
mod skips;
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
use columns::DdlAhead;
use event::{Event, EventKind, FORMAT_DESCRIPTION};
pub use events::Events;
use fingerprint::IdleProbe;
pub use fingerprint::LogFingerprint;
pub use locate::locate;
use maps::TableMapCache;
#[cfg(test)]
pub use rows::Rows;
use shared::Sharing;
use tailrace_change::{Batch, Cause, ControlEvent, Error, ErrorKind, Result, TableName};
use tailrace_connector::{BatchSender, Definitions};
use tailrace_copy::Window;
use tokio::sync::watch;
use transaction::Transaction;

use crate::cascade::Cascades;
use crate::decode::{CharsetRegistry, Malformed};
use crate::executed_set::{BinlogPosition, ExecutedSet};
use crate::position::Position;
use crate::schema::Catalog;
use crate::server::{Host, Server};
use crate::sql::Effect;
use crate::table_filter::TableFilter;

/// A socket that has run dry may fill for this long, so that a busy log is read in few, large pieces.
const FILL_DELAY: Duration = Duration::from_millis(1);
const MAX_FILL_DELAY: Duration = Duration::from_millis(20);
/// Once the socket runs dry, a change waits at most this long for others to share its batch.
const LINGER: Duration = Duration::from_millis(5);
/// While events keep coming, it waits this long.
const BUSY_LINGER: Duration = Duration::from_millis(100);
/// A position that moved without output is sent this often.
const QUIET_CHECKPOINT: Duration = Duration::from_secs(5);
/// Even a position that stands still is sent this often, so that it is always near the end of the sink's checkpoints.
const REFRESH: Duration = Duration::from_secs(300);

/// A batch is full when it reaches either number.
#[derive(Clone, Copy)]
struct BatchLimit {
    bytes: usize,
    rows: usize,
}

impl BatchLimit {
    fn of(sender: &BatchSender) -> Self {
        Self {
            bytes: sender.task.batch_bytes(),
            rows: sender.task.batch_rows(),
        }
    }

    #[inline]
    fn is_reached_by(self, bytes: usize, rows: usize) -> bool {
        bytes >= self.bytes || rows >= self.rows
    }
}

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
    maps: TableMapCache,
    catalog: Catalog,
    ddl_ahead: DdlAhead,
    /// The next schema snapshot is taken at this time.
    snapshot_due: Option<Instant>,
    /// The awaited snapshot will bring tables into the filter, so the task has not caught up before it is applied.
    holds_goal: bool,
    /// The host has this name in its own GTIDs.
    identity: String,
    idle_probe: IdleProbe,
    fold_names: bool,
    open: Option<Transaction>,
    /// These are the rows of those XA transactions in `position.prepared` that this connection has read.
    prepared: HashMap<String, TransactionBuffer>,
    batch: Batch,
    batch_limit: BatchLimit,
    sent_at: Instant,
    heartbeat_at: Instant,
    /// Progress was last told this commit time. A wait clears it.
    reported_micros: Option<i64>,
    /// The last transaction was committed at this time. Reaching the end of the log clears it.
    log_micros: Option<i64>,
    /// The server has sent this many heartbeats.
    heartbeats: u64,
    /// The last event was a heartbeat.
    is_idle: bool,
    moved: bool,
    /// A database sink needs the batch to end after this transaction, which has held DDL or has filled a batch.
    ends_batch: bool,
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
        cascades
            .read_foreign_keys(&mut server.session, charsets.flavor, &table_filter, &sender.task)
            .await?;
        let sharing = Sharing::of(&mut server, &sender.task).await?;
        let mut reader = Self {
            cascades,
            wake_at: None,
            renamed: HashSet::new(),
            log_micros: None,
            catalog: Catalog::restored(&position.schema, &table_filter, !server.info.settings.logs_names()),
            ddl_ahead: DdlAhead::default(),
            maps: TableMapCache::new(server.host.clone(), charsets.clone(), table_filter),
            snapshot_due: None,
            holds_goal: false,
            identity: server.info.settings.identity().into(),
            idle_probe: IdleProbe::default(),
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
            batch_limit: BatchLimit::of(sender),
            sent_at: Instant::now(),
            heartbeat_at: Instant::now(),
            reported_micros: None,
            heartbeats: 0,
            is_idle: false,
            moved: false,
            ends_batch: false,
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
        reader.events.allow_sharing(sharing);
        Ok(reader)
    }

    pub fn table_filter(&self) -> &TableFilter {
        &self.maps.table_filter
    }

    /// This method returns the position at which the last event ends.
    pub fn log_position(&self) -> &BinlogPosition {
        &self.events.log_position
    }

    /// This method reads one transaction, or one event between transactions. It returns early if there is a table to
    /// read.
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
        self.events.share(&self.position.executed_set);
        if self
            .sender
            .task
            .requirements
            .heartbeat
            .is_some_and(|interval| self.heartbeat_at.elapsed() >= interval)
        {
            self.heartbeat_at = Instant::now();
            self.batch.add_event(ControlEvent::Heartbeat);
        }
        if self.is_flush_due() {
            self.flush().await?;
        }
        Ok(())
    }

    #[inline]
    fn is_flush_due(&self) -> bool {
        let waited = self.sent_at.elapsed();
        let is_full = self
            .batch_limit
            .is_reached_by(self.batch.size(), self.batch.changes.len());
        let checkpoint_interval = if self.moved { QUIET_CHECKPOINT } else { REFRESH };
        let linger = self.sender.task.requirements.linger.unwrap_or(BUSY_LINGER);
        is_full
            || self.ends_batch
            || waited > checkpoint_interval
            || self.has_reached_goal()
            || (waited > linger && self.has_unsent())
    }

    async fn wait_for_event(&mut self) -> Result<Option<Event>> {
        self.reported_micros = None;
        // The socket also seems dry once this task has used up its turn on the thread.
        if !tokio::task::coop::has_budget_remaining() {
            tokio::task::yield_now().await;
            if let Some(event) = self.events.ready() {
                return event.map(Some);
            }
        }
        let between_transactions = self.open.is_none();
        let linger = self.sender.task.requirements.linger;
        if between_transactions && self.sent_at.elapsed() > linger.unwrap_or(LINGER) {
            self.flush_changes().await?;
        }
        if !self.is_idle {
            tokio::time::sleep(linger.map_or(FILL_DELAY, |linger| linger.min(MAX_FILL_DELAY))).await;
            if let Some(event) = self.events.ready() {
                return event.map(Some);
            }
        }
        if !between_transactions {
            return self.events.wait().await.map(Some);
        }
        self.flush_changes().await?;
        let wake_at = self.wake_at.take();
        let alarm = async {
            match wake_at {
                Some(time) => tokio::time::sleep_until(time.into()).await,
                None => std::future::pending().await,
            }
        };
        tokio::select! {
            biased;
            event = self.events.wait() => event.map(Some),
            () = self.sender.scans.asked() => Ok(None),
            () = alarm => Ok(None),
        }
    }

    async fn handle(&mut self, event: &Event) -> Result<()> {
        let kind = event.kind();
        self.is_idle = kind == EventKind::Heartbeat;
        match kind {
            EventKind::Gtid => self.begin(event)?,
            EventKind::TableMap | EventKind::Rows => self.row_event(event).await?,
            EventKind::Query => self.statement(event).await?,
            EventKind::Commit => self.commit().await?,
            EventKind::XaPrepare => self.xa_prepare(event).await?,
            EventKind::Heartbeat if self.open.is_none() => {
                // The first heartbeats only say that the server has found the position.
                self.heartbeats += 1;
                if self.heartbeats > 3 {
                    self.host.login.made_progress();
                }
                self.record_log_end();
                self.take_requests();
                Box::pin(self.probe_if_due()).await?;
            }
            EventKind::Harmless if event.code() == FORMAT_DESCRIPTION => {
                Box::pin(self.fingerprint(event, false)).await?
            }
            EventKind::Heartbeat | EventKind::Harmless => {}
            EventKind::Incident => {
                let why = self.stop(
                    "the server reports changes that it could not log",
                    "Nothing brings them back:",
                );
                self.skip_or_stop(Vec::new(), why)?;
                if !self.transaction()?.has_begun {
                    self.end()?;
                }
            }
            EventKind::Unknown => {
                let why = self.stop(
                    &format!("event type {} is unknown", event.code()),
                    "Upgrade Tailrace, or:",
                );
                self.skip_or_stop(Vec::new(), why)?;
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
        self.moved |= self.position.copy.take_all_requests(&task_settings);
    }

    pub fn record_log_end(&mut self) {
        self.log_micros = None;
        self.sender.task.progress.read_up_to(None);
    }

    /// This method returns the commit time that the reader has reached, unless it is at the end of the log.
    pub fn log_time(&self) -> Option<i64> {
        self.log_micros
    }

    /// This method tells the copy and the cascades of a statement.
    fn follow_ddl(&mut self, effects: &[Effect], statement: &str) {
        self.maps.forget_nameless();
        for effect in effects {
            if let Effect::DroppedDatabase(database) = effect {
                self.window.record_ddl(&TableName::whole_database(database));
                continue;
            }
            for name in effect.tables() {
                self.window.record_ddl(name);
            }
        }
        self.cascades
            .record_ddl(effects, statement, &self.events.log_position, &self.maps.table_filter);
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

    /// This method reads the foreign keys again if DDL may have changed them. No table map of an open transaction may
    /// be known yet.
    pub async fn refresh_foreign_keys(&mut self) -> Result<()> {
        if self.cascades.is_stale() {
            self.cascades.apply(&self.host).await?;
            let mut session = self.host.connect().await?;
            let (flavor, table_filter) = (self.charsets.flavor, &self.maps.table_filter);
            self.cascades
                .read_foreign_keys(&mut session, flavor, table_filter, &self.sender.task)
                .await?;
            self.maps.forget();
        }
        Ok(())
    }

    fn has_unsent(&self) -> bool {
        !self.batch.is_empty() || self.cascades.has_unsent()
    }

    pub async fn flush_changes(&mut self) -> Result<()> {
        if self.has_unsent() { self.flush().await } else { Ok(()) }
    }

    pub async fn flush_if_caught_up(&mut self) -> Result<()> {
        if self.has_reached_goal() {
            self.flush().await
        } else {
            Ok(())
        }
    }

    /// This method sends the batch, even if it holds nothing but the position.
    pub async fn flush(&mut self) -> Result<()> {
        if self.cascades.has_unsent() {
            Box::pin(self.cascades.apply(&self.host)).await?;
            for table in self
                .cascades
                .take_changed()
                .into_iter()
                .filter(|name| self.maps.table_filter.contains(name))
            {
                self.batch.add_event(ControlEvent::Unlogged {
                    table,
                    cause: Cause::Cascaded,
                    columns: Vec::new(),
                });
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

    /// This method sends a batch that brings the sink to the current position.
    pub async fn send(&mut self, mut batch: Batch) -> Result<()> {
        let caught_up = self.has_reached_goal() && !self.cascades.has_unsent();
        if caught_up {
            self.goal = None;
        }
        if self.moved || !batch.changes.is_empty() {
            self.host.login.made_progress();
        }
        self.position.cascades = self.cascades.unsent();
        batch.awaited_cascades.extend(self.position.cascades.iter().cloned());
        self.catalog.save(&mut self.position.schema);
        let position = self.position.to_json();
        self.cascades.record_sent(&position);
        self.sender.send(batch, position, caught_up).await?;
        self.batch_limit = BatchLimit::of(self.sender);
        self.sent_at = Instant::now();
        self.moved = false;
        self.ends_batch = false;
        self.reported_micros = None;
        self.seen.send_if_modified(|seen| {
            let has_moved = *seen != self.position.executed_set;
            if has_moved {
                seen.clone_from(&self.position.executed_set);
            }
            has_moved
        });
        Ok(())
    }

    fn has_reached_goal(&self) -> bool {
        self.goal.as_ref().is_some_and(|goal| {
            let copy = &self.position.copy;
            let is_reading = copy.has_work() || self.cascades.has_work();
            self.open.is_none() && !is_reading && !self.holds_goal && self.position.executed_set.covers(goal)
        })
    }

    /// This method makes the error for a log that cannot be followed past this point. `advice` opens the fix, which
    /// ends with a new copy.
    fn stop(&self, cause: &str, advice: &str) -> Error {
        let transaction = self
            .open
            .as_ref()
            .map_or(String::new(), |open| format!(", transaction {}", open.id));
        let cause = format!(
            "{} at {}{transaction}: {cause}",
            self.host.address, self.events.log_position
        );
        Error::with_opening(ErrorKind::LogGap, cause, advice)
    }

    fn unreadable(&self, what: &str, Malformed(why): Malformed) -> Error {
        self.stop(
            &format!("cannot read {what}: {why}"),
            "Try another of the shard's hosts, report it if mysqlbinlog can read it, or",
        )
    }
}
