//! The copier decides when a round is due, and keeps what lasts from one round to the next.

mod choice;
mod conditions;
mod keyless;
mod partial;
mod planning;
mod round;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::num::{NonZeroU8, NonZeroU32};
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::BoxFuture;
use tailrace_change::{Batch, ControlEvent, Result, ScanEnd, TableName};
use tailrace_connector::{CopyProgress, ScanExtent};

pub use self::conditions::and_where;
use crate::schedule::{Purpose, Read, Schedule};
use crate::state::TableCopy;
use crate::{ChangeLog, Filter, Key, LogOffset, ReadAhead, Table, TableReader};

/// Look-ups wait this long for each other, so that a busy log costs few queries.
const LOOKUP_GAP: Duration = Duration::from_millis(20);
/// While nothing can be read, the copier checks this often whether something can.
const IDLE_GAP: Duration = Duration::from_millis(100);
/// Connections are kept for this long after a scan or a look-up, since another often follows.
const LINGER: Duration = Duration::from_secs(3);
/// The position lists every table that has been begun, so only this many may wait for a lock at once.
const MOST_PAUSED: usize = 64;

/// The copier lowers both where the task's requirements or limits ask for less.
#[derive(Debug, Clone, Copy, serde::Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct CopyOptions {
    /// A task reads this many chunks at once.
    pub connections: NonZeroU8,
    /// One query reads at most this many rows.
    pub chunk_rows: NonZeroU32,
}

impl Default for CopyOptions {
    fn default() -> Self {
        Self {
            chunk_rows: const { NonZeroU32::new(20_000).unwrap() },
            connections: const { NonZeroU8::new(2).unwrap() },
        }
    }
}

/// A copier serves one attempt of a task. All that must outlast it is in the log's [`CopyState`](crate::CopyState).
pub struct Copier<L: ChangeLog, R: TableReader<L>> {
    reader: R,
    options: CopyOptions,
    connections: Vec<R::Connection>,
    /// These tables of the first queue are still to be begun. It is `None` until they have been listed.
    queued: Option<VecDeque<TableName>>,
    /// The source has estimated each captured table's rows.
    estimates: BTreeMap<TableName, u64>,
    tables: HashMap<TableName, OpenTable<R::Details>>,
    done: CopyProgress,
    /// The names of the tables under copy were last reported at these counts.
    reported: Option<(u64, u64)>,
    schedule: Schedule,
    /// The schedule shows this revision of the repairs' scans.
    scans_seen: u64,
    /// There is one while the log is too far behind for a round to wait for it.
    read_ahead: Option<ReadAhead>,
    rounds: u64,
    idle_until: Option<Instant>,
    connected_until: Option<Instant>,
}

/// The copier knows this of a table until DDL names it.
struct OpenTable<D> {
    table: Arc<Table<D>>,
    row_bytes: Option<usize>,
    /// The ranges that end at these keys were found too short to split.
    short_ranges: Vec<Key>,
    /// This read's rows fill the source's index, under this id.
    fill: Option<(Purpose, u32)>,
    /// The copy has read all rows ahead of the log, and ends once the log has reached this offset.
    read_at: Option<LogOffset>,
}

impl<L: ChangeLog, R: TableReader<L>> Copier<L, R> {
    pub fn new(reader: R, options: CopyOptions) -> Self {
        Self {
            reader,
            options,
            connections: Vec::new(),
            queued: None,
            estimates: BTreeMap::new(),
            tables: HashMap::new(),
            done: CopyProgress::default(),
            reported: None,
            schedule: Schedule::default(),
            scans_seen: 0,
            read_ahead: None,
            rounds: 0,
            idle_until: None,
            connected_until: None,
        }
    }

    /// This method runs a round if one is due, and otherwise reads on in the log.
    pub async fn step(&mut self, log: &mut L) -> Result<()> {
        let has_new_scans = log.sender().scans.revision() != self.scans_seen;
        let has_work = log.state().has_work()
            || !self.schedule.reads.is_empty()
            || !self.connections.is_empty()
            || log.has_index_work();
        let is_due = has_new_scans || has_work && self.idle_until.is_none_or(|until| Instant::now() >= until);
        // A round starts from a point between transactions, so one that was cut short is finished first.
        if is_due && log.is_between_transactions() {
            // The box keeps a round's large future out of the one that runs for each transaction.
            let work: BoxFuture<'_, Result<()>> = Box::pin(self.work(log));
            return work.await;
        }
        let wake_at = self.idle_until.filter(|until| has_work && Instant::now() < *until);
        log.advance(wake_at).await
    }

    async fn work(&mut self, log: &mut L) -> Result<()> {
        log.refresh_index().await?;
        log.flush().await?;
        log.take_requests();
        log.state_mut().begin_partial_copies();
        self.scans_seen = log.sender().scans.revision();
        self.schedule.update(log.sender().scans.wanted(), log);
        self.end_unselected_scans(log).await?;
        self.forget_altered(log).await?;

        let has_tables = self.has_tables_to_read(log);
        let has_lookups = !self.pending_lookups(log).is_empty();
        if has_tables || has_lookups {
            if self.connections.is_empty() {
                self.connect(log).await?;
            }
            let is_copy = log.state().is_active();
            self.round(log).await?;
            self.connected_until = (!is_copy).then(|| Instant::now() + LINGER);
        }
        let gap = if has_lookups { LOOKUP_GAP } else { IDLE_GAP };
        self.idle_until = (!has_tables).then(|| Instant::now() + gap);
        self.report(log);
        if !log.state().is_active() {
            log.state_mut().repeating.clear();
        }
        let is_done = !log.state().is_active() && self.schedule.reads.is_empty();
        if is_done && self.connected_until.is_none_or(|until| Instant::now() >= until) {
            self.disconnect(log);
        }
        log.flush_if_caught_up().await
    }

    /// A repair may ask for a table that is left out only because this server folds names.
    async fn end_unselected_scans(&mut self, log: &mut L) -> Result<()> {
        let filter = log.state().filter();
        let is_selected = |name: &TableName| filter.is_some_and(|filter| filter.matches(name));
        let unselected = self.take_reads(|read| read.purpose != Purpose::Fill && !is_selected(&read.progress.name));
        for read in unselected {
            end_scan(log, read.purpose, ScanEnd::NoSuchTable).await?;
        }
        Ok(())
    }

    fn take_reads(&mut self, is_taken: impl Fn(&Read) -> bool) -> Vec<Read> {
        self.schedule.reads.extract_if(.., |read| is_taken(read)).collect()
    }

    fn has_tables_to_read(&self, log: &L) -> bool {
        let state = log.state();
        let may_begin = !state.queues.is_empty() && state.tables.len() < MOST_PAUSED;
        let mut awaited = state.tables.iter().map(|table| &table.name).chain(&state.undefined);
        may_begin
            || awaited.any(|name| !self.schedule.is_paused(name, log.offset()))
            || !self.schedule.runnable(log).is_empty()
    }

    fn pending_lookups(&self, log: &L) -> Vec<TableName> {
        let mut pending = log.awaiting_lookup();
        pending.retain(|name| !self.schedule.is_paused(name, log.offset()));
        pending
    }

    async fn connect(&mut self, log: &mut L) -> Result<()> {
        let task = log.sender().task.clone();
        let _turn = task.turn_to_connect().await;
        let count = self
            .options
            .connections
            .min(task.requirements.tables_at_once.unwrap_or(NonZeroU8::MAX));
        self.connections.clear();
        for _ in 0..count.get() {
            let connection = self.reader.connect(log).await?;
            self.connections.push(connection);
        }
        self.reader.check_access(&mut self.connections[0], log).await?;
        log.window().open(task.requirements.every_row_copied);
        Ok(())
    }

    fn disconnect(&mut self, log: &mut L) {
        self.connections.clear();
        self.tables.clear();
        self.read_ahead = None;
        self.idle_until = None;
        log.window().close();
    }

    /// This method forgets the definitions of the tables that DDL has named, and ends their scans. Returns those
    /// tables.
    async fn forget_altered(&mut self, log: &mut L) -> Result<HashSet<TableName>> {
        let altered = log.window().take_altered();
        // A scan may have missed a row that a partial update has moved, so it begins again too.
        let moved = log.window().take_moved();
        if !altered.is_empty() {
            self.tables.retain(|name, _| !is_among(name, &altered));
            self.queued = None;
        }
        let void = self.take_reads(|read| {
            let name = &read.progress.name;
            read.extent != ScanExtent::Definition && (is_among(name, &altered) || moved.contains(name))
        });
        for read in void {
            end_scan(log, read.purpose, ScanEnd::Void).await?;
        }
        Ok(altered)
    }

    async fn list_queued_tables(&mut self, log: &mut L) -> Result<()> {
        let listed = self.reader.list_tables(&mut self.connections[0], log).await?;
        if log.state().queues.first().is_some_and(|queue| queue.after.is_none()) {
            log.queue_started();
        }
        let queued = match log.state().queues.first() {
            Some(queue) => queue.awaited(listed.iter().map(|(name, _)| name)),
            None => Vec::new(),
        };
        self.queued = Some(queued.into());
        self.estimates = listed.into_iter().collect();
        Ok(())
    }

    /// This method takes tables from the queues until each connection could have one, or many that are small.
    async fn begin_tables(&mut self, log: &mut L) -> Result<()> {
        if self.queued.is_none() && log.state().is_active() {
            self.list_queued_tables(log).await?;
        }
        let offset = log.offset();
        let most_small = self.small_tables_at_once(log);
        let state = log.state_mut();
        loop {
            let running = state.tables.iter().map(|table| &table.name);
            let running = Vec::from_iter(running.filter(|name| !self.schedule.is_paused(name, offset)));
            let next = self.queued.as_ref().and_then(VecDeque::front);
            let are_small = running.iter().copied().chain(next).all(|name| self.is_small(name));
            let most = if are_small { most_small } else { self.connections.len() };
            let has_room = running.len() < most && state.tables.len() - running.len() < MOST_PAUSED;
            let (Some(queued), Some(queue), true) = (&mut self.queued, state.queues.first_mut(), has_room) else {
                return Ok(());
            };
            match queued.pop_front() {
                Some(name) => {
                    queue.after = Some(name.clone());
                    let replaces = queue.replaces;
                    state.begin(&name, replaces);
                }
                None => {
                    state.queues.remove(0);
                    if !state.queues.is_empty() {
                        self.queued = None;
                    }
                }
            }
        }
    }

    fn report(&mut self, log: &L) {
        let state = log.state();
        let progress = &log.sender().task.progress;
        if !state.is_active() {
            if self.reported.take().is_some() {
                progress.copying(None);
                progress.copying_tables(Arc::default());
            }
            self.queued = None;
            self.done = CopyProgress::default();
            self.estimates.clear();
            return;
        }
        let estimate = |name: &TableName| self.estimates.get(name).copied().unwrap_or(0);
        let queued = self.queued.iter().flatten();
        let copy = CopyProgress {
            tables_done: self.done.tables_done,
            tables: self.done.tables_done + (state.tables.len() + queued.clone().count()) as u64,
            rows_done: self.done.rows_done + state.tables.iter().map(|table| table.rows).sum::<u64>(),
            rows_estimated: self.done.rows_done
                + state
                    .tables
                    .iter()
                    .map(|table| estimate(&table.name).max(table.rows))
                    .sum::<u64>()
                + queued.clone().map(estimate).sum::<u64>(),
        };
        progress.copying(Some(copy));
        for table in &state.tables {
            progress.copied_of_table(&table.name, table.rows, estimate(&table.name));
        }
        let counts = (copy.tables_done, copy.tables);
        if self.reported.replace(counts) != Some(counts) {
            for name in queued.clone() {
                progress.copied_of_table(name, 0, estimate(name));
            }
            progress.copying_tables(
                state
                    .tables
                    .iter()
                    .map(|table| &table.name)
                    .chain(queued)
                    .cloned()
                    .collect(),
            );
        }
    }

    /// This method returns the id of the fill that this read's rows go into, if there is one.
    fn fill_of(&self, purpose: Purpose, name: &TableName) -> Option<u32> {
        let (filler, fill) = self.tables.get(name)?.fill?;
        (filler == purpose).then_some(fill)
    }
}

/// This function returns how far a read has come. A copy keeps that in the position, and any other read in the
/// schedule.
fn progress_of<'a>(
    schedule: &'a mut Schedule,
    log: &'a mut impl ChangeLog,
    purpose: Purpose,
    name: &TableName,
) -> Option<&'a mut TableCopy> {
    match purpose {
        Purpose::Copy => log.state_mut().table_mut(name),
        _ => schedule.find(purpose, name).map(|read| &mut read.progress),
    }
}

/// This function hands a chunk's rows to whoever they were read for.
async fn deliver(
    log: &mut impl ChangeLog,
    purpose: Purpose,
    fill: Option<u32>,
    mut batch: Batch,
    range: String,
) -> Result<()> {
    if let Some(fill) = fill {
        log.fill(fill, &batch).await?;
    }
    match purpose {
        Purpose::Copy => {}
        Purpose::Scan(scan) => batch.events.push((0, ControlEvent::Scanned { scan, range })),
        Purpose::Fill => {
            // The limits bound what is read from the source, whoever it is for.
            log.sender().task.admit(batch.changes.len(), batch.size()).await;
            return Ok(());
        }
    }
    send_rows(log, batch).await
}

/// This function sends rows that are as the log has left them, so they take the rank of its last transaction.
async fn send_rows(log: &mut impl ChangeLog, mut batch: Batch) -> Result<()> {
    let rank = log.rank();
    for origin in &mut batch.origins {
        origin.rank = rank;
    }
    log.send(batch).await
}

async fn end_scan(log: &mut impl ChangeLog, purpose: Purpose, end: ScanEnd) -> Result<()> {
    match purpose {
        Purpose::Scan(scan) => log.send(Batch::of_event(ControlEvent::ScanEnded { scan, end })).await,
        Purpose::Copy | Purpose::Fill => Ok(()),
    }
}

fn is_among(name: &TableName, altered: &HashSet<TableName>) -> bool {
    !altered.is_empty() && (altered.contains(name) || altered.contains(&TableName::whole_database(&name.database)))
}
