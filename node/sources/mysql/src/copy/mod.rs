//! Reads tables without locks, in short rounds between stretches of the log: for copies, for repairs and for cascades.
//!
//! In a round the log is held at a transaction's end, P. Once queries can see all up to P, chunks are read; each shows
//! its rows as of some point between P and E, where the binlog ends afterwards. The log is then sent up to E. A key that
//! it touched on the way has just been sent with a whole, newer row, so its copied row is dropped. Any other key did not
//! change between P and E, so its copied row is its value at E, which is where the stream now stands. So no key goes
//! back to an older value, and none is missed. DDL between P and E voids that argument, and the table's chunks with it.
//!
//! Each chunk is one batch, sent with the cursor after it, so a restart repeats and skips nothing. A table without a key
//! has no cursor: it is read in one query while the log is held. If that query is begun again, or the log has changed
//! the table before it, rows may be sent twice, so a repair is asked to compare the table.

mod agenda;
mod chunk;
mod definition;
mod key;
mod planning;
mod round;
mod scout;
mod sealing;
mod state;
mod visible;
mod window;

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use agenda::{Agenda, Purpose};
pub use definition::Definition;
use scout::Scout;
pub use state::CopyState;
use tailrace_change::{Batch, ControlEvent, Result, ScanEnd, TableName, TableSchema};
use tailrace_connector::{CopyProgress, ScanExtent};
pub use visible::require_process;
pub use window::Window;

use crate::binlog::BinlogReader;
use crate::decode::CharsetRegistry;
use crate::executed_set::{BinlogPosition, ExecutedSet};
use crate::schema::current_table_filter;
use crate::server::{Flavor, Host, Server, Session, list_tables, require_select};

/// Look-ups wait this long for each other, so that a busy parent costs few queries.
const LOOKUP_GAP: Duration = Duration::from_millis(20);
/// While nothing can be read, it is checked this often whether something can.
const IDLE_GAP: Duration = Duration::from_millis(100);
/// Connections are kept for this long after a scan or a look-up, since another often follows.
const LINGER: Duration = Duration::from_secs(3);
/// The position lists every table that has been begun, so only this many may wait for a lock at once.
const MOST_RESTING: usize = 64;

pub struct Copier {
    host: Host,
    sessions: Vec<Session>,
    /// The first sweep's tables that are still to be begun; `None` if they must be listed.
    queue: Option<VecDeque<TableName>>,
    /// The server's guess at each captured table's rows.
    estimates: BTreeMap<TableName, u64>,
    tables: HashMap<TableName, Known>,
    done: CopyProgress,
    /// The counts for which the names of the tables under copy were last reported.
    reported: Option<(u64, u64)>,
    agenda: Agenda,
    /// The revision of the repairs' scans that the agenda shows.
    scans_seen: u64,
    /// There is one while the log is too far behind for a round to wait for it.
    scout: Option<Scout>,
    rounds: u64,
    paused_until: Option<Instant>,
    connected_until: Option<Instant>,
}

struct Known {
    definition: Arc<Definition>,
    row_bytes: Option<usize>,
    /// Ranges that were found too short to split, by their end.
    short: Vec<key::Key>,
    /// The read whose rows fill the index of cascades, and the fill's id.
    fill: Option<(Purpose, u32)>,
    /// The copy has read all rows ahead of the log, and ends once the log has reached this place.
    read_at: Option<BinlogPosition>,
}

impl Copier {
    pub fn new(host: Host) -> Self {
        Self {
            host,
            sessions: Vec::new(),
            queue: None,
            estimates: BTreeMap::new(),
            tables: HashMap::new(),
            done: CopyProgress::default(),
            reported: None,
            agenda: Agenda::default(),
            scans_seen: 0,
            scout: None,
            rounds: 0,
            paused_until: None,
            connected_until: None,
        }
    }

    /// Runs a round if one is due, and otherwise reads on in the log.
    pub async fn step(&mut self, reader: &mut BinlogReader<'_>) -> Result<()> {
        let copy = &reader.position.copy;
        let has_new_scans = reader.sender.scans.revision() != self.scans_seen;
        let has_work = copy.is_active()
            || !copy.undefined.is_empty()
            || !self.agenda.reads.is_empty()
            || !self.sessions.is_empty()
            || reader.cascades.has_work();
        // A round starts from a point between transactions, so one that was cut short is finished first.
        let is_due = has_new_scans || has_work && self.paused_until.is_none_or(|until| Instant::now() >= until);
        if is_due && reader.position.partial.is_empty() {
            return Box::pin(self.work(reader)).await;
        }
        reader.wake_at = self.paused_until.filter(|until| has_work && Instant::now() < *until);
        reader.advance().await
    }

    async fn work(&mut self, reader: &mut BinlogReader<'_>) -> Result<()> {
        reader.refresh_foreign_keys().await?;
        reader.flush_changes().await?;
        reader.take_requests();
        self.scans_seen = reader.sender.scans.revision();
        self.agenda.update(reader.sender.scans.wanted(), &reader.position.copy, reader.cascades);
        self.end_unselected_scans(reader).await?;
        self.forget_altered(reader).await?;

        let (has_tables, has_lookups) =
            (self.has_tables_to_read(reader), self.pending_lookups(reader).next().is_some());
        if has_tables || has_lookups {
            if self.sessions.is_empty() {
                self.connect(reader).await?;
            }
            let is_copy = reader.position.copy.is_active();
            self.round(reader).await?;
            self.connected_until = (!is_copy).then(|| Instant::now() + LINGER);
        }
        let gap = if has_lookups { LOOKUP_GAP } else { IDLE_GAP };
        self.paused_until = (!has_tables).then(|| Instant::now() + gap);
        self.report(reader);
        if !reader.position.copy.is_active() {
            reader.position.copy.repeating.clear();
        }
        let is_done = !reader.position.copy.is_active() && self.agenda.reads.is_empty();
        if is_done && self.connected_until.is_none_or(|until| Instant::now() >= until) {
            self.sessions.clear();
            self.tables.clear();
            (self.scout, self.paused_until) = (None, None);
            reader.window.is_open = false;
        }
        reader.flush_if_caught_up().await
    }

    /// A repair may ask for a table that is left out only because this server folds names.
    async fn end_unselected_scans(&mut self, reader: &mut BinlogReader<'_>) -> Result<()> {
        let table_filter = reader.table_filter();
        let is_unselected =
            |read: &mut agenda::Read| read.purpose != Purpose::Fill && !table_filter.matches(&read.progress.name);
        let unselected: Vec<_> = self.agenda.reads.extract_if(.., is_unselected).collect();
        for read in unselected {
            end_scan(reader, read.purpose, ScanEnd::NoSuchTable).await?;
        }
        Ok(())
    }

    fn has_tables_to_read(&self, reader: &BinlogReader<'_>) -> bool {
        let (copy, log_position) = (&reader.position.copy, reader.log_position());
        let may_begin = !copy.queues.is_empty() && copy.tables.len() < MOST_RESTING;
        may_begin
            || copy
                .tables
                .iter()
                .map(|it| &it.name)
                .chain(&copy.undefined)
                .any(|it| !self.agenda.is_resting(it, log_position))
            || self.agenda.runnable(copy, reader.cascades, log_position).next().is_some()
    }

    fn pending_lookups<'a>(&'a self, reader: &'a BinlogReader<'_>) -> impl Iterator<Item = &'a TableName> {
        reader.cascades.awaiting_lookup().filter(|name| !self.agenda.is_resting(name, reader.log_position()))
    }

    async fn connect(&mut self, reader: &mut BinlogReader<'_>) -> Result<()> {
        let _turn = reader.sender.task.turn_to_connect().await;
        self.sessions.clear();
        for _ in 0..self.host.login.config.copy.connections.get() {
            self.sessions.push(chunk::connect(&self.host, reader.charsets.flavor).await?);
        }
        if reader.charsets.flavor == Flavor::Mysql && matches!(reader.position.executed_set, ExecutedSet::Binlog { .. })
        {
            require_process(&mut self.sessions[0]).await?;
        }
        reader.window.is_open = true;
        reader.window.keeps_touched = reader.sender.task.requirements.every_row_copied;
        Ok(())
    }

    /// Forgets the definitions of the tables that DDL has named, and ends their scans. Returns those tables.
    async fn forget_altered(&mut self, reader: &mut BinlogReader<'_>) -> Result<HashSet<TableName>> {
        let altered = reader.window.take_altered();
        if altered.is_empty() {
            return Ok(altered);
        }
        self.tables.retain(|name, _| !is_among(name, &altered));
        self.queue = None;
        let is_void =
            |read: &mut agenda::Read| read.extent != ScanExtent::Definition && is_among(&read.progress.name, &altered);
        for read in self.agenda.reads.extract_if(.., is_void).collect::<Vec<_>>() {
            end_scan(reader, read.purpose, ScanEnd::Void).await?;
        }
        Ok(altered)
    }

    /// Takes tables from the sweeps until each connection could have one.
    async fn begin_tables(&mut self, reader: &mut BinlogReader<'_>) -> Result<()> {
        if self.queue.is_none() && reader.position.copy.is_active() {
            let table_filter = reader.table_filter().clone();
            let listed = list_tables(&mut self.sessions[0], &table_filter).await?;
            require_select(&mut self.sessions[0], &table_filter, &listed).await?;
            let stored = reader.position.copy.queues.first();
            if stored.is_some_and(|stored| stored.after.is_none()) {
                reader.cascades.fill_uncaptured();
            }
            self.queue = Some(stored.map_or(Vec::new(), |it| it.awaited(listed.iter().map(|(name, _)| name))).into());
            self.estimates = listed.into_iter().collect();
        }
        let log_position = reader.log_position().clone();
        let state = &mut reader.position.copy;
        loop {
            let awake = state.tables.iter().filter(|table| !self.agenda.is_resting(&table.name, &log_position)).count();
            let has_room = awake < self.sessions.len() && state.tables.len() - awake < MOST_RESTING;
            let (Some(queue), Some(stored), true) = (&mut self.queue, state.queues.first_mut(), has_room) else {
                return Ok(());
            };
            match queue.pop_front() {
                Some(name) => {
                    stored.after = Some(name.clone());
                    let replaces = stored.replaces;
                    state.begin(&name, replaces);
                }
                None => {
                    state.queues.remove(0);
                    self.queue.take_if(|_| !state.queues.is_empty());
                }
            }
        }
    }

    fn report(&mut self, reader: &mut BinlogReader<'_>) {
        let (state, progress) = (&reader.position.copy, &reader.sender.task.progress);
        if !state.is_active() {
            if self.reported.take().is_some() {
                progress.copying(None);
                progress.copying_tables(Arc::default());
            }
            (self.queue, self.done) = (None, CopyProgress::default());
            self.estimates.clear();
            return;
        }
        let estimate = |name: &TableName| self.estimates.get(name).copied().unwrap_or(0);
        let queued = self.queue.iter().flatten();
        let copy = CopyProgress {
            tables_done: self.done.tables_done,
            tables: self.done.tables_done + (state.tables.len() + queued.clone().count()) as u64,
            rows_done: self.done.rows_done + state.tables.iter().map(|table| table.rows).sum::<u64>(),
            rows_estimated: self.done.rows_done
                + state.tables.iter().map(|table| estimate(&table.name).max(table.rows)).sum::<u64>()
                + queued.clone().map(estimate).sum::<u64>(),
        };
        progress.copying(Some(copy));
        if self.reported.replace((copy.tables_done, copy.tables)) != Some((copy.tables_done, copy.tables)) {
            progress.copying_tables(state.tables.iter().map(|table| &table.name).chain(queued).cloned().collect());
        }
    }
}

async fn end_scan(reader: &mut BinlogReader<'_>, purpose: Purpose, end: ScanEnd) -> Result<()> {
    match purpose {
        Purpose::Scan(scan) => reader.send(Batch::of_event(ControlEvent::ScanEnded { scan, end })).await,
        Purpose::Copy | Purpose::Fill => Ok(()),
    }
}

/// The selected tables as the server describes them now. One that cannot be copied has a refusal, and no columns. One that cannot be described is left out, and its copy says why.
pub async fn describe(mut server: Server) -> Result<Vec<Arc<TableSchema>>> {
    let (charsets, mut tables) = (CharsetRegistry::of(&mut server).await?, Vec::new());
    let table_filter = current_table_filter(&mut server.session, &server.info.settings).await?;
    for (name, _) in list_tables(&mut server.session, &table_filter).await? {
        match Definition::read(&mut server.session, &charsets, &name).await {
            Ok(definition) => tables.extend(definition.map(|it| it.table)),
            Err(error) if error.is_fatal() => {
                tables.push(Arc::new(TableSchema {
                    refusal: Some(error),
                    ..TableSchema::unshared(name, Vec::new(), Vec::new())
                }));
            }
            Err(error) => return Err(error.context(format_args!("table {name}"))),
        }
    }
    Ok(tables)
}

/// A dropped database stands in the set as a table with no name.
fn is_among(name: &TableName, altered: &HashSet<TableName>) -> bool {
    !altered.is_empty() && (altered.contains(name) || altered.contains(&TableName::new(&name.database, "")))
}
