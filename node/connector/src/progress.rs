//! A task's source and sink record their progress here, and the node reads it for reports and metrics.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tailrace_change::{Batch, Error, TableName, TableStatus, now_micros};
use tokio::sync::oneshot;

use crate::table_counts::{BatchRows, TableCount, TableCounts, rows_by_index};
use crate::warnings::{self, Warnings};
use crate::{ParkedTable, Reservation, Source, WarningList};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct CopyProgress {
    pub tables_done: u64,
    pub tables: u64,
    pub rows_done: u64,
    pub rows_estimated: u64,
}

/// A sink may name what keeps a task from going faster.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Bottleneck {
    /// Scripts read this word, such as `hot_key`.
    pub kind: &'static str,
    pub cause: String,
    pub fix: String,
}

/// A database sink says with this how far its target has come in the source's time.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Moment {
    /// The last transaction that the target holds was committed at this time, in microseconds since 1970.
    pub micros: Option<i64>,
    /// Every table of the target is as the source had it then.
    pub is_consistent: bool,
}

#[derive(Debug, Clone, Default)]
pub struct TaskStats {
    /// The source reads this host. It has none between connections.
    pub host: Option<String>,
    /// So many other tasks read the log over the same connection.
    pub log_shared_with: usize,
    pub rows_in: u64,
    pub bytes_in: u64,
    pub rows_out: u64,
    pub bytes_out: u64,
    /// This many records went to the dead-letter topic instead.
    pub dead_letters: u64,
    /// This counts the changes of parked tables, the changes with no route, and the records that could not be read.
    pub left_out: u64,
    pub parked: Vec<ParkedTable>,
    /// The sink knows these tables to differ for now, though it takes their changes.
    pub diverged_in_sink: Arc<[TableStatus]>,
    /// The checkpoint has been read, so the table states and the warnings are known.
    pub has_resumed: bool,
    /// The last durable checkpoint holds these table states.
    pub tables: Arc<[TableStatus]>,
    /// These tables are being copied, or wait for their copy.
    pub copying: Arc<[TableName]>,
    /// The sink completes no `Ack` for this reason, if it knows one.
    pub stalled_by: Option<Error>,
    pub bottleneck: Option<Bottleneck>,
    /// This many changes have been read, and are not yet durable.
    pub pending_rows: u64,
    pub completed_acks: u64,
    /// The sink holds all changes up to this position.
    pub position: Option<Arc<str>>,
    pub moment: Option<Moment>,
    pub copy: Option<CopyProgress>,
    /// The copies are done and all that the source held at the start is checkpointed.
    pub caught_up: bool,
    /// The operator should know of these, though the task goes on.
    pub warnings: Arc<WarningList>,
    /// The host that is being read gets no changes itself, for this reason.
    pub cut_off: Option<Error>,
    /// The oldest change that the sink may lack has this age.
    pub lag: Option<Duration>,
    /// The last change had this age when it was read.
    pub source_lag: Option<Duration>,
    /// The oldest open `Ack` has waited this much longer than usual since the sink last made progress.
    pub sink_silence: Duration,
    /// The source has been silent for this long.
    pub source_silence: Duration,
}

impl TaskStats {
    /// This method says whether the table's changes do not reach the sink.
    pub fn is_parked(&self, table: &TableName) -> bool {
        let mut stored = self.tables.iter().filter(|status| status.parked_because.is_some());
        stored.any(|status| status.table == *table) || self.parked.iter().any(|parked| parked.table == *table)
    }
}

#[derive(Default)]
struct State {
    stats: TaskStats,
    warnings: Warnings,
    /// The source last reported at this time, and its changes had this age then.
    heard: Option<(Instant, Duration)>,
    /// Each open `Ack` was issued at such a time, and its changes had such an age then.
    open_acks: VecDeque<(Instant, Duration)>,
    issued_acks: u64,
    table_counts: TableCounts,
    /// An `Ack` of an earlier attempt does not count as open.
    attempt: u64,
    sink_advanced_at: Option<Instant>,
    usual_silence: Duration,
    cut_off_since: Option<Instant>,
    /// A batch is waiting for a limit, and the source with it.
    is_throttled: bool,
    /// This source hears of each durable position. The link is weak, since a source may hold the progress.
    source: Option<Weak<dyn Source>>,
}

#[derive(Default)]
pub struct Progress(Mutex<State>);

impl Progress {
    /// This method has each completed [`Ack`] [acknowledge](Source::acknowledge) its position. Only a task's owner may
    /// ask for this.
    pub fn acknowledge_to(&self, source: &Arc<dyn Source>) {
        self.0.lock().source = Some(Arc::downgrade(source));
    }

    pub fn connected(&self, host: &str) {
        self.0.lock().stats.host = Some(host.to_owned());
    }

    pub fn share_log_with(&self, other_tasks: usize) {
        self.0.lock().stats.log_shared_with = other_tasks;
    }

    /// The source has read up to changes committed at this time, or, with `None`, to the end of its log.
    pub fn read_up_to(&self, committed_micros: Option<i64>) {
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

    /// This method names the pipeline's settings. Warnings that were stored under other settings are not taken over.
    pub fn set_settings(&self, fingerprint: &str) {
        self.0.lock().warnings.set_settings(fingerprint);
    }

    pub(crate) fn restore_warnings(&self, stored: &WarningList) {
        self.0.lock().warnings.restore(stored, now_micros());
    }

    pub fn cut_off(&self, cause: Option<Error>) {
        let mut state = self.0.lock();
        state.cut_off_since = cause.as_ref().map(|_| state.cut_off_since.unwrap_or_else(Instant::now));
        state.stats.cut_off = cause;
    }

    pub fn park(&self, parked: Vec<ParkedTable>) {
        self.0.lock().stats.parked = parked;
    }

    pub fn diverge_in_sink(&self, tables: Arc<[TableStatus]>) {
        self.0.lock().stats.diverged_in_sink = tables;
    }

    /// So many changes have not reached the sink, as when their table is parked.
    pub fn left_out(&self, changes: usize) {
        self.0.lock().stats.left_out += changes as u64;
    }

    pub fn stalled_by(&self, cause: Option<Error>) {
        self.0.lock().stats.stalled_by = cause;
    }

    pub fn limited_by(&self, bottleneck: Bottleneck) {
        self.0.lock().stats.bottleneck = Some(bottleneck);
    }

    pub fn reached(&self, moment: Moment) {
        self.0.lock().stats.moment = Some(moment);
    }

    /// The sink has delivered something, though it may not yet complete an `Ack`.
    pub fn sink_advanced(&self) {
        self.0.lock().sink_advanced_at = Some(Instant::now());
    }

    /// A sink that commits only now and then says how long it is usually silent.
    pub fn allow_silence(&self, usual: Duration) {
        self.0.lock().usual_silence = usual;
    }

    pub fn copying(&self, copy: Option<CopyProgress>) {
        self.0.lock().stats.copy = copy;
    }

    pub fn copying_tables(&self, tables: Arc<[TableName]>) {
        self.0.lock().stats.copying = tables;
    }

    /// The copy has read this many of a table's rows, of about so many.
    pub fn copied_of_table(&self, table: &TableName, rows: u64, estimate: u64) {
        self.0.lock().table_counts.set_copied(table, rows, estimate);
    }

    /// The source has these tables, which are to be listed even if they have no rows.
    pub fn list_tables<'a>(&self, tables: impl Iterator<Item = &'a TableName>) {
        self.0.lock().table_counts.list(tables);
    }

    /// This method returns each table's counts, and the age of the place that the source has reached in its log. Any
    /// table may have a change just after that place.
    pub fn table_counts(&self) -> (Vec<TableCount>, Option<Duration>) {
        let state = self.0.lock();
        let is_reading = state.stats.host.is_some() && !state.is_throttled && state.open_acks.is_empty();
        let unread = state
            .heard
            .map(|(at, age)| if is_reading { age } else { at.elapsed() + age });
        let cut_off = state.cut_off_since.map(|since| since.elapsed());
        (state.table_counts.read(), unread.max(cut_off))
    }

    pub fn resumed_from(&self, position: Option<Arc<str>>, tables: Arc<[TableStatus]>) {
        let stats = &mut self.0.lock().stats;
        stats.position = position;
        stats.tables = tables;
        stats.has_resumed = true;
    }

    /// The attempt is over; what is not durable will be read again.
    pub fn disconnected(&self) {
        let mut state = self.0.lock();
        state.stats.host = None;
        state.stats.cut_off = None;
        state.cut_off_since = None;
        state.heard = state.open_acks.front().copied().or(state.heard);
        state.open_acks.clear();
        state.table_counts.forget_pending();
        state.stats.pending_rows = 0;
        state.stats.bottleneck = None;
        state.attempt += 1;
        state.is_throttled = false;
    }

    /// This method returns once the sink has completed every `Ack` of this attempt.
    pub async fn all_durable(&self) {
        while !self.0.lock().open_acks.is_empty() {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    }

    pub fn read(&self) -> TaskStats {
        let mut state = self.0.lock();
        let warnings = state.warnings.current(now_micros);
        let oldest = state.open_acks.front();
        let lag = match (oldest, state.heard) {
            (Some((issued, age)), _) => Some(issued.elapsed() + *age),
            (None, Some((_, age))) if state.stats.host.is_some() && !state.is_throttled => Some(age),
            (None, heard) => heard.map(|(at, age)| at.elapsed() + age),
        };
        let waiting_since = oldest.map(|(issued, _)| state.sink_advanced_at.map_or(*issued, |at| at.max(*issued)));
        let source_silence = match state.heard {
            Some((at, _)) if !state.is_throttled => at.elapsed(),
            _ => Duration::ZERO,
        };
        TaskStats {
            lag: lag.max(state.cut_off_since.map(|since| since.elapsed())),
            source_lag: state.heard.map(|(_, age)| age),
            sink_silence: waiting_since.map_or(Duration::ZERO, |it| it.elapsed().saturating_sub(state.usual_silence)),
            source_silence,
            warnings,
            ..state.stats.clone()
        }
    }

    /// The source counts as throttled until the next `Ack` is issued.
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
        state.stats.rows_in += rows as u64;
        state.stats.pending_rows += rows as u64;
        state.stats.bytes_in += bytes as u64;
        let (heard_at, age) = state.heard.unwrap_or((Instant::now(), Duration::ZERO));
        state.open_acks.push_back((Instant::now(), age + heard_at.elapsed()));
        state.issued_acks += 1;
        Ack {
            progress: self.clone(),
            number: state.issued_acks,
            table_rows: None,
            attempt: state.attempt,
            position,
            caught_up,
            rows,
            bytes: 0,
            dead_letters: 0,
            memory,
            tables: None,
            waiters: Vec::new(),
            tells_source: true,
        }
    }
}

/// An `Ack` travels with a batch and holds its memory. The sink completes it, in order, once the batch is durable.
pub struct Ack {
    progress: Arc<Progress>,
    number: u64,
    table_rows: Option<BatchRows>,
    attempt: u64,
    position: Arc<str>,
    caught_up: bool,
    rows: usize,
    bytes: usize,
    dead_letters: usize,
    memory: Reservation,
    tables: Option<Arc<[TableStatus]>>,
    waiters: Vec<oneshot::Sender<()>>,
    tells_source: bool,
}

impl Ack {
    pub(crate) fn carry(&mut self, tables: Arc<[TableStatus]>) {
        self.tables = Some(tables);
    }

    /// This method counts the batch's rows for each table. Whoever removes rows before the sink calls it again.
    pub fn count_tables(&mut self, batch: &Batch) {
        let by_index = rows_by_index(batch);
        let mut state = self.progress.0.lock();
        if state.attempt == self.attempt {
            let age = state.heard.map_or(Duration::ZERO, |(at, age)| at.elapsed() + age);
            self.table_rows = state.table_counts.open(self.number, batch, by_index, age);
        }
    }

    pub(crate) fn warnings(&self) -> Arc<WarningList> {
        self.progress.0.lock().warnings.current(now_micros)
    }

    pub fn notify_when_durable(&mut self, waiter: oneshot::Sender<()>) {
        self.waiters.push(waiter);
    }

    /// The source has not sent this batch, so it is not told when the batch is durable.
    pub fn skip_source(&mut self) {
        self.tells_source = false;
    }

    pub fn is_from_source(&self) -> bool {
        self.tells_source
    }

    /// The batch changes a table's state, which an operator is waiting to see.
    pub fn expedite(&mut self) {
        self.notify_when_durable(oneshot::channel().0);
    }

    /// A repair waits for this batch, so a sink that commits only now and then should do so soon.
    pub fn is_awaited(&self) -> bool {
        !self.waiters.is_empty()
    }

    /// This method returns whether the batch caught up. It no longer counts as doing so.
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
            state.stats.pending_rows -= rows as u64;
        }
    }

    /// This many of the batch's rows are withheld, and are counted as left out.
    pub fn leave_out(&mut self, rows: usize) {
        self.withhold(rows);
        self.progress.left_out(rows);
    }

    /// This method returns the source's position just after the batch.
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

    /// This method says whether the source would have to wait with another batch like this one.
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
        state.stats.completed_acks += 1;
        state.stats.dead_letters += self.dead_letters as u64;
        state.stats.rows_out += self.rows as u64;
        state.stats.bytes_out += self.bytes as u64;
        state.stats.position = Some(self.position.clone());
        state.stats.caught_up |= self.caught_up;
        state.sink_advanced_at = Some(Instant::now());
        let State {
            stats, table_counts, ..
        } = &mut *state;
        let changed = self.tables.filter(|tables| !Arc::ptr_eq(tables, &stats.tables));
        let earlier = changed.map(|tables| std::mem::replace(&mut stats.tables, tables));
        if let Some(rows) = &self.table_rows {
            table_counts.complete(self.number, rows, self.rows as u64, |table| stats.is_parked(table));
        }
        if let Some(earlier) = earlier {
            table_counts.forget_dropped(&earlier, &stats.tables);
        }
        for waiter in self.waiters {
            // A repair that has been given up no longer listens.
            let _ = waiter.send(());
        }
        if state.attempt != self.attempt {
            return;
        }
        state.open_acks.pop_front();
        state.stats.pending_rows -= self.rows as u64;
        let source = state.source.as_ref().and_then(Weak::upgrade);
        // The source may use the progress itself, so it is told without the lock.
        drop(state);
        if self.tells_source
            && let Some(source) = source
        {
            source.acknowledge(&self.position);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;

    use super::*;
    use crate::{BatchSender, Finding, MemoryPool};

    #[derive(Default)]
    struct Acknowledged(Mutex<Vec<String>>);

    #[async_trait::async_trait]
    impl Source for Acknowledged {
        async fn capture(&self, _: Option<&str>, _: &BatchSender) -> tailrace_change::Result<Infallible> {
            std::future::pending().await
        }

        fn acknowledge(&self, position: &str) {
            self.0.lock().push(position.to_owned());
        }

        async fn check(&self, _: &[String]) -> Vec<Finding> {
            Vec::new()
        }
    }

    #[test]
    fn a_source_hears_only_of_its_own_batches_that_became_durable_in_this_attempt() {
        let source = Arc::<Acknowledged>::default();
        let progress = Arc::<Progress>::default();
        progress.acknowledge_to(&(source.clone() as Arc<dyn Source>));
        let memory = MemoryPool::new(1000).share();
        let issue = |position: &str| progress.issue(1, 0, position.into(), false, memory.reserve_nothing());

        let [mut of_stage, durable, lost, late] = ["reset", "1", "2", "3"].map(issue);
        of_stage.skip_source();
        of_stage.complete();
        assert!(source.0.lock().is_empty());
        durable.complete();
        drop(lost);
        progress.disconnected();
        late.complete();
        assert_eq!(*source.0.lock(), ["1"]);
    }
}
