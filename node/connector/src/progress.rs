//! What a task has done, written by its source and sink and read for reports and metrics.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use tokio::sync::oneshot;

use crate::warnings::{self, Warnings};
use crate::{ParkedTable, Reservation, WarningList};
use tailrace_change::{Error, TableName, TableStatus, now_micros};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct CopyProgress {
    pub tables_done: u64,
    pub tables: u64,
    pub rows_done: u64,
    pub rows_estimated: u64,
}

/// What keeps a task from going faster, for a sink that can tell.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Bottleneck {
    /// A word for scripts, such as `hot_key`.
    pub kind: &'static str,
    pub cause: String,
    pub fix: String,
}

#[derive(Debug, Clone, Default)]
pub struct TaskStats {
    /// The host being read; `None` between connections.
    pub host: Option<String>,
    pub rows_in: u64,
    pub bytes_in: u64,
    pub rows_out: u64,
    pub bytes_out: u64,
    /// Records that went to the dead-letter topic instead.
    pub dead_letters: u64,
    /// Changes that a parked table, or the lack of a route, kept from the sink; and records that could not be read.
    pub left_out: u64,
    pub parked: Vec<ParkedTable>,
    /// The tables that the sink knows to differ for now, though it takes their changes.
    pub diverged_in_sink: Arc<[TableStatus]>,
    /// The checkpoint has been read, so the table states and the warnings are known.
    pub has_resumed: bool,
    /// The table states of the last checkpoint that the sink holds.
    pub tables: Arc<[TableStatus]>,
    /// The tables that are being copied, or that wait for their copy.
    pub copying: Arc<[TableName]>,
    /// Why the sink is not signing, if it knows.
    pub held_up: Option<Error>,
    pub bottleneck: Option<Bottleneck>,
    /// Changes that have been read, and not yet signed for.
    pub pending_rows: u64,
    /// How many receipts have been signed.
    pub signed: u64,
    /// The last position that the sink holds.
    pub position: Option<Arc<str>>,
    pub copy: Option<CopyProgress>,
    /// The copies are done and all that the source held at the start is checkpointed.
    pub caught_up: bool,
    /// What the operator should know of, though the task goes on.
    pub warnings: Arc<WarningList>,
    /// Why the host being read is itself getting no changes.
    pub cut_off: Option<Error>,
    /// The age of the oldest change that the sink may lack.
    pub lag: Option<Duration>,
    /// The age of the last change read, when it was read.
    pub source_lag: Option<Duration>,
    /// How long the oldest unsigned receipt has waited since the sink last signed one, beyond what is usual for it.
    pub sink_silence: Duration,
    /// How long since the source was heard from.
    pub source_silence: Duration,
}

#[derive(Default)]
struct State {
    reading: TaskStats,
    warnings: Warnings,
    /// When the source was last heard from, and how old its news was then.
    heard: Option<(Instant, Duration)>,
    /// For each unsigned receipt: when it was issued, and how old its changes were then.
    unsigned: VecDeque<(Instant, Duration)>,
    /// Receipts of an earlier attempt no longer count.
    attempt: u64,
    signed_at: Option<Instant>,
    usual_silence: Duration,
    cut_off_since: Option<Instant>,
    /// A batch is waiting for a limit, and the source with it.
    is_throttled: bool,
}

#[derive(Default)]
pub struct Progress(Mutex<State>);

impl Progress {
    pub fn connected(&self, host: &str) {
        self.0.lock().reading.host = Some(host.to_owned());
    }

    /// The source has read up to changes committed at this time, or, with `None`, to the end of its log.
    pub fn heard(&self, committed_micros: Option<i64>) {
        let age = committed_micros.map_or(0, |micros| now_micros().saturating_sub(micros).max(0));
        self.0.lock().heard = Some((Instant::now(), Duration::from_micros(age as u64)));
    }

    /// Warns of a condition, which should be raised again after each start for as long as it holds. Warnings with the
    /// same cause are one.
    pub fn warn(&self, warning: Error) {
        self.raise(&warning, warnings::Kind::Condition);
    }

    /// Warns of something that has happened.
    pub fn warn_of_event(&self, warning: Error) {
        self.raise(&warning, warnings::Kind::Event);
    }

    /// The condition that was raised with this cause no longer holds.
    pub fn end_warning(&self, cause: &str) {
        self.0.lock().warnings.end(cause);
    }

    fn raise(&self, warning: &Error, kind: warnings::Kind) {
        let is_new = self.0.lock().warnings.raise(warning, kind, now_micros());
        if is_new {
            tracing::warn!("{warning}. {}", warning.fix);
        }
    }

    /// Names the pipeline's settings. Warnings that were stored under other settings are not taken over.
    pub fn set_settings(&self, fingerprint: &str) {
        self.0.lock().warnings.set_settings(fingerprint);
    }

    pub(crate) fn restore_warnings(&self, stored: &WarningList) {
        self.0.lock().warnings.restore(stored, now_micros());
    }

    pub fn cut_off(&self, cause: Option<Error>) {
        let mut state = self.0.lock();
        state.cut_off_since = cause.as_ref().map(|_| state.cut_off_since.unwrap_or_else(Instant::now));
        state.reading.cut_off = cause;
    }

    pub fn park(&self, parked: Vec<ParkedTable>) {
        self.0.lock().reading.parked = parked;
    }

    pub fn diverge_in_sink(&self, tables: Arc<[TableStatus]>) {
        self.0.lock().reading.diverged_in_sink = tables;
    }

    pub fn left_out(&self, changes: usize) {
        self.0.lock().reading.left_out += changes as u64;
    }

    pub fn held_up(&self, cause: Option<Error>) {
        self.0.lock().reading.held_up = cause;
    }

    pub fn limited_by(&self, bottleneck: Bottleneck) {
        self.0.lock().reading.bottleneck = Some(bottleneck);
    }

    /// The sink has delivered something, though it may not yet sign.
    pub fn sink_advanced(&self) {
        self.0.lock().signed_at = Some(Instant::now());
    }

    /// For a sink that signs only now and then.
    pub fn allow_silence(&self, usual: Duration) {
        self.0.lock().usual_silence = usual;
    }

    pub fn copying(&self, copy: Option<CopyProgress>) {
        self.0.lock().reading.copy = copy;
    }

    pub fn copying_tables(&self, tables: Arc<[TableName]>) {
        self.0.lock().reading.copying = tables;
    }

    pub fn resumed_from(&self, position: Option<Arc<str>>, tables: Arc<[TableStatus]>) {
        let reading = &mut self.0.lock().reading;
        reading.position = position;
        reading.tables = tables;
        reading.has_resumed = true;
    }

    /// The attempt is over; what the sink had not signed for will be read again.
    pub fn disconnected(&self) {
        let mut state = self.0.lock();
        (state.reading.host, state.reading.cut_off, state.cut_off_since) = (None, None, None);
        state.heard = state.unsigned.front().copied().or(state.heard);
        state.unsigned.clear();
        (state.reading.pending_rows, state.reading.bottleneck) = (0, None);
        state.attempt += 1;
        state.is_throttled = false;
    }

    /// Returns once the sink has signed for all that it was sent.
    pub async fn all_durable(&self) {
        while !self.0.lock().unsigned.is_empty() {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    }

    pub fn read(&self) -> TaskStats {
        let mut state = self.0.lock();
        let warnings = state.warnings.current(now_micros);
        let oldest = state.unsigned.front();
        let lag = match (oldest, state.heard) {
            (Some((issued, age)), _) => Some(issued.elapsed() + *age),
            (None, Some((_, age))) if state.reading.host.is_some() && !state.is_throttled => Some(age),
            (None, heard) => heard.map(|(at, age)| at.elapsed() + age),
        };
        let waiting_since = oldest.map(|(issued, _)| state.signed_at.map_or(*issued, |signed| signed.max(*issued)));
        TaskStats {
            lag: lag.max(state.cut_off_since.map(|since| since.elapsed())),
            source_lag: state.heard.map(|(_, age)| age),
            sink_silence: waiting_since.map_or(Duration::ZERO, |it| it.elapsed().saturating_sub(state.usual_silence)),
            source_silence: state.heard.filter(|_| !state.is_throttled).map_or(Duration::ZERO, |(at, _)| at.elapsed()),
            warnings,
            ..state.reading.clone()
        }
    }

    /// Until the next receipt is issued.
    pub(crate) fn throttled(&self) {
        self.0.lock().is_throttled = true;
    }

    pub fn issue(
        self: &Arc<Self>,
        rows: usize,
        bytes: usize,
        position: Arc<str>,
        caught_up: bool,
        memory: Reservation,
    ) -> Ack {
        let mut state = self.0.lock();
        state.is_throttled = false;
        state.reading.rows_in += rows as u64;
        state.reading.pending_rows += rows as u64;
        state.reading.bytes_in += bytes as u64;
        let heard = state.heard.unwrap_or((Instant::now(), Duration::ZERO));
        state.unsigned.push_back((Instant::now(), heard.1 + heard.0.elapsed()));
        Ack {
            progress: self.clone(),
            attempt: state.attempt,
            position,
            caught_up,
            rows,
            bytes: 0,
            dead_letters: 0,
            memory,
            tables: None,
            waiters: Vec::new(),
        }
    }
}

/// Travels with a batch and holds its memory. The sink signs it, in order, once the batch is durable.
pub struct Ack {
    progress: Arc<Progress>,
    attempt: u64,
    position: Arc<str>,
    caught_up: bool,
    rows: usize,
    bytes: usize,
    dead_letters: usize,
    memory: Reservation,
    tables: Option<Arc<[TableStatus]>>,
    waiters: Vec<oneshot::Sender<()>>,
}

impl Ack {
    pub(crate) fn carry(&mut self, tables: Arc<[TableStatus]>) {
        self.tables = Some(tables);
    }

    pub(crate) fn warnings(&self) -> Arc<WarningList> {
        self.progress.0.lock().warnings.current(now_micros)
    }

    pub fn notify_when_durable(&mut self, waiter: oneshot::Sender<()>) {
        self.waiters.push(waiter);
    }

    /// The batch changes a table's state, which an operator is waiting to see.
    pub fn expedite(&mut self) {
        self.notify_when_durable(oneshot::channel().0);
    }

    /// A repair waits for this batch, so a sink that commits only now and then should do so soon.
    pub fn is_awaited(&self) -> bool {
        !self.waiters.is_empty()
    }

    /// Returns whether the batch caught up. It no longer counts as doing so.
    pub fn take_caught_up(&mut self) -> bool {
        std::mem::take(&mut self.caught_up)
    }

    pub fn set_caught_up(&mut self) {
        self.caught_up = true;
    }

    /// This many of the batch's rows do not go to the sink, and so are not counted as delivered.
    pub fn withhold(&mut self, rows: usize) {
        let rows = rows.min(self.rows);
        self.rows -= rows;
        let mut state = self.progress.0.lock();
        if state.attempt == self.attempt {
            state.reading.pending_rows -= rows as u64;
        }
    }

    /// The source's position just after the batch.
    pub fn position(&self) -> &str {
        &self.position
    }

    /// With this batch the task has sent all that its source held when it started.
    pub fn catches_up(&self) -> bool {
        self.caught_up
    }

    /// The batch has been replaced by records of this size.
    pub fn encoded(&mut self, bytes: usize) {
        self.bytes = bytes;
        self.memory.resize(bytes);
    }

    /// Some of the records have left the process, and this much remains.
    pub fn holds(&mut self, bytes: usize) {
        self.memory.resize(bytes);
    }

    /// Whether the source would have to wait with another batch like this one.
    pub fn leaves_no_room(&self) -> bool {
        self.memory.leaves_no_room()
    }

    /// The records have left the process, though their checkpoint is still to come.
    pub fn free_memory(&mut self) {
        self.memory.resize(0);
    }

    /// Pointers stand for this many records, which were too large.
    pub fn diverted(&mut self, dead_letters: usize, warning: Error) {
        self.dead_letters = dead_letters;
        self.progress.warn_of_event(warning);
    }

    pub fn warn(&self, warning: Error) {
        self.progress.warn(warning);
    }

    pub fn complete(self) {
        let mut state = self.progress.0.lock();
        state.reading.signed += 1;
        state.reading.dead_letters += self.dead_letters as u64;
        state.reading.rows_out += self.rows as u64;
        state.reading.bytes_out += self.bytes as u64;
        state.reading.position = Some(self.position);
        state.reading.caught_up |= self.caught_up;
        state.signed_at = Some(Instant::now());
        if let Some(tables) = self.tables {
            state.reading.tables = tables;
        }
        for waiter in self.waiters {
            // A repair that has been given up no longer listens.
            let _ = waiter.send(());
        }
        if state.attempt == self.attempt {
            state.unsigned.pop_front();
            state.reading.pending_rows -= self.rows as u64;
        }
    }
}
