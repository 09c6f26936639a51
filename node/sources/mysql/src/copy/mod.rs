//! Copies tables without locks, in short rounds between stretches of the log.
//!
//! In a round the log is held at a transaction's end, P. Once queries can see all up to P, chunks are read; each shows
//! its rows as of some point between P and E, where the binlog ends afterwards. The log is then sent up to E. A key that
//! it touched on the way has just been sent with a whole, newer row, so its copied row is dropped. Any other key did not
//! change between P and E, so its copied row is its value at E, which is where the stream now stands. So no key goes
//! back to an older value, and none is missed. DDL between P and E voids that argument, and the table's chunks with it.
//!
//! Each chunk is one batch, sent with the cursor after it, so a restart repeats and skips nothing. A table without a key
//! has no cursor: it is read in one query while the log is held, at least once.

mod chunk;
mod definition;
mod key;
mod state;
mod visible;
mod window;

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::sync::Arc;

use chunk::{Scan, Size};
use definition::Definition;
use futures_util::future::join_all;
pub use state::CopyState;
use state::{KeyRange, Replacing};
use tailrace_change::{Batch, CopyProgress, Error, Note, Result, Table, TableName};
pub use visible::require_process;
pub use window::Window;

use crate::binlog::Follower;
use crate::decode::Dictionary;
use crate::history::History;
use crate::server::{Flavor, Host, Server, Session, binlog_end, list_tables, require_select};

/// Until a chunk has shown how wide a table's rows are.
const FIRST_CHUNK_ROWS: usize = 256;

pub struct Copier {
    host: Host,
    sessions: Vec<Session>,
    /// The first sweep's tables that are still to be begun; `None` if they must be listed.
    queue: Option<VecDeque<TableName>>,
    /// The server's guess at each captured table's rows.
    estimates: BTreeMap<TableName, u64>,
    tables: HashMap<TableName, Known>,
    done: CopyProgress,
}

struct Known {
    definition: Arc<Definition>,
    row_bytes: Option<usize>,
    /// Ranges that were found too short to split, by their end.
    short: Vec<key::Key>,
}

/// What one connection reads in a round.
struct Job {
    definition: Arc<Definition>,
    range: KeyRange,
    size: Size,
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
        }
    }

    pub async fn round(&mut self, follower: &mut Follower<'_>) -> Result<()> {
        let flavor = follower.dictionary.flavor;
        if self.sessions.is_empty() {
            self.connect(follower).await?;
        }
        follower.flush_changes().await?;
        follower.take_requests();
        visible::wait(&mut self.sessions[0], flavor, &follower.position.history).await?;
        self.begin_tables(follower).await?;

        // A query fails if DDL has changed its table, which only the log can show; so errors wait for it too.
        let (jobs, mut failures, mut finished) = self.plan(follower).await;
        let place = follower.place().clone();
        let reads = self
            .sessions
            .iter_mut()
            .zip(&jobs)
            .map(|(session, job)| chunk::read(session, &job.definition, &job.range, job.size, &place));
        let (mut batches, mut cursors) = (Vec::new(), Vec::new());
        for (job, read) in jobs.iter().zip(join_all(reads).await) {
            match read {
                Ok(chunk) => {
                    cursors.push((job, chunk.next, chunk.batch.changes.len(), chunk.batch.size()));
                    batches.push(chunk.batch);
                }
                Err(error) => failures.push((job.definition.table.name.clone(), error)),
            }
        }
        if !failures.is_empty() {
            // A failed query may have left its connection in the middle of an answer.
            self.connect(follower).await?;
        }
        let end = binlog_end(&mut self.sessions[0], flavor).await?;
        let planned = follower.position.copy.tables.clone();
        follower.window.hold(batches.into_iter());
        while !follower.place().has_reached(&end) {
            follower.advance().await?;
        }
        follower.flush_changes().await?;
        follower.outlet.task.progress.heard(None);

        let altered = follower.window.take_altered();
        let is_void = |name: &TableName, state: &CopyState| {
            is_among(name, &altered) || !state.tables.iter().any(|table| table.name == *name && planned.contains(table))
        };
        let void: HashSet<_> =
            planned.iter().map(|table| &table.name).filter(|name| is_void(name, &follower.position.copy)).collect();
        self.tables.retain(|name, _| !void.contains(name));
        self.queue.take_if(|_| !altered.is_empty());
        if let Some((name, error)) = failures.into_iter().find(|(name, _)| !void.contains(name)) {
            return Err(error.about(format_args!("table {name}")));
        }
        for (batch, (job, next, rows, bytes)) in follower.window.release().into_iter().zip(cursors) {
            if !void.contains(&job.definition.table.name) {
                finished.extend(self.move_cursor(&mut follower.position.copy, job, next, rows, bytes));
                follower.send_copied(batch).await?;
            }
        }
        for name in finished.iter().filter(|name| !void.contains(name)) {
            self.finish(follower, name).await?;
        }
        self.report(follower).await
    }

    async fn connect(&mut self, follower: &mut Follower<'_>) -> Result<()> {
        let _turn = follower.outlet.task.turn_to_connect().await;
        self.sessions.clear();
        for _ in 0..self.host.login.config.copy.connections.get() {
            self.sessions.push(chunk::connect(&self.host, follower.dictionary.flavor).await?);
        }
        if follower.dictionary.flavor == Flavor::Mysql && matches!(follower.position.history, History::Binlog { .. }) {
            require_process(&mut self.sessions[0]).await?;
        }
        follower.window.is_open = true;
        follower.window.keeps_touched = follower.outlet.task.wants.every_row_copied;
        Ok(())
    }

    /// Takes tables from the sweeps until each connection could have one.
    async fn begin_tables(&mut self, follower: &mut Follower<'_>) -> Result<()> {
        if self.queue.is_none() {
            let selection = self.host.login.config.selection();
            let listed = list_tables(&mut self.sessions[0], &selection).await?;
            for warning in require_select(&mut self.sessions[0], &selection, &listed).await? {
                follower.warn(warning);
            }
            let sweep = follower.position.copy.sweeps.first();
            self.queue = Some(sweep.map_or(Vec::new(), |it| it.awaited(listed.iter().map(|(name, _)| name))).into());
            self.estimates = listed.into_iter().collect();
        }
        let state = &mut follower.position.copy;
        while let (Some(queue), Some(sweep), true) =
            (&mut self.queue, state.sweeps.first_mut(), state.tables.len() < self.sessions.len())
        {
            match queue.pop_front() {
                Some(name) => {
                    sweep.after = Some(name.clone());
                    let replaces = sweep.replaces;
                    state.begin(&name, replaces);
                }
                None => {
                    state.sweeps.remove(0);
                    self.queue.take_if(|_| !state.sweeps.is_empty());
                }
            }
        }
        Ok(())
    }

    /// The round's jobs, the tables that could not be looked at, and those with nothing left to read.
    async fn plan(&mut self, follower: &mut Follower<'_>) -> (Vec<Job>, Vec<(TableName, Error)>, Vec<TableName>) {
        let (mut jobs, mut finished) = (Vec::new(), Vec::new());
        let connections = self.sessions.len();
        let tables = follower.position.copy.tables.len().min(connections);
        for index in 0..tables {
            let name = follower.position.copy.tables[index].name.clone();
            let share = connections / tables + usize::from(index < connections % tables);
            match self.plan_table(follower, index, share).await {
                Ok(planned) if planned.is_empty() => finished.push(name),
                Ok(planned) => jobs.extend(planned),
                Err(error) => return (Vec::new(), vec![(name, error)], finished),
            }
        }
        (jobs, Vec::new(), finished)
    }

    async fn plan_table(&mut self, follower: &mut Follower<'_>, index: usize, connections: usize) -> Result<Vec<Job>> {
        let session = &mut self.sessions[0];
        let name = follower.position.copy.tables[index].name.clone();
        if let Some(replacing @ Replacing::Unannounced) = &mut follower.position.copy.tables[index].replacing {
            *replacing = Replacing::Announced;
            follower.send(Batch::of_note(Note::Recopying(name.clone()))).await?;
        }
        let known = match self.tables.entry(name.clone()) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(unknown) => {
                let Some(definition) = Definition::read(session, &follower.dictionary, &name).await? else {
                    return Ok(Vec::new());
                };
                unknown.insert(Known { definition: definition.into(), row_bytes: None, short: Vec::new() })
            }
        };
        let definition = known.definition.clone();
        let bytes = follower.outlet.task.batch_bytes() * 4;
        let most_rows = (self.host.login.config.copy.chunk_rows.get() as usize).min(follower.outlet.task.batch_rows());
        if definition.key.is_empty() {
            let place = follower.place().clone();
            let mut scan = Scan::start(session, &definition, "", &place).await?;
            loop {
                let (batch, last) = scan.next(Size { rows: most_rows, bytes }).await?;
                self.done.rows_done += batch.changes.len() as u64;
                follower.outlet.task.progress.heard(None);
                follower.send_copied(batch).await?;
                if last.is_none() {
                    return Ok(Vec::new());
                }
            }
        }
        // Asking for a little less than fits keeps the server from sending rows that would be thrown away.
        let rows = known.row_bytes.map_or(FIRST_CHUNK_ROWS, |row| (bytes * 9 / 10 / row).max(1)).min(most_rows);
        let table = &mut follower.position.copy.tables[index];
        if table.key.as_ref() != Some(&definition.key_signature) {
            table.ranges = Vec::from_iter(
                chunk::last_key(session, &definition).await?.map(|upto| KeyRange { after: Vec::new(), upto }),
            );
            (table.key, table.rows) = (Some(definition.key_signature.clone()), 0);
        }
        let mut at = 0;
        while at < table.ranges.len() && table.ranges.len() < connections && known.row_bytes.is_some() {
            let range = &mut table.ranges[at];
            if !known.short.contains(&range.upto) {
                match chunk::split(session, &definition, range, rows).await? {
                    Some(bound) => {
                        let first = KeyRange { after: std::mem::replace(&mut range.after, bound.clone()), upto: bound };
                        table.ranges.insert(at, first);
                    }
                    None => known.short.push(range.upto.clone()),
                }
            }
            at += 1;
        }
        known.short.retain(|upto| table.ranges.iter().any(|range| range.upto == *upto));
        let job =
            |range: &KeyRange| Job { definition: definition.clone(), range: range.clone(), size: Size { rows, bytes } };
        Ok(table.ranges.iter().take(connections).map(job).collect())
    }

    /// Returns the table's name if that was its last chunk.
    fn move_cursor(
        &mut self,
        state: &mut CopyState,
        job: &Job,
        next: Option<key::Key>,
        rows: usize,
        bytes: usize,
    ) -> Option<TableName> {
        let name = &job.definition.table.name;
        if let (Some(known), Some(row_bytes)) = (self.tables.get_mut(name), bytes.checked_div(rows)) {
            known.row_bytes = Some(row_bytes);
        }
        let table = state.tables.iter_mut().find(|table| table.name == *name)?;
        let index = table.ranges.iter().position(|range| *range == job.range)?;
        table.rows += rows as u64;
        match next {
            Some(after) => table.ranges[index].after = after,
            None => drop(table.ranges.remove(index)),
        }
        table.ranges.is_empty().then(|| name.clone())
    }

    async fn finish(&mut self, follower: &mut Follower<'_>, name: &TableName) -> Result<()> {
        // Only now has the log shown that the definition is not ahead of it.
        let wants = follower.outlet.task.wants;
        if let Some(known) = self.tables.remove(name).filter(|_| wants.definitions || wants.table_events) {
            follower.send(Batch::of_note(Note::Defined(known.definition.table.clone()))).await?;
        }
        let Some(table) = follower.position.copy.tables.extract_if(.., |table| table.name == *name).next() else {
            return Ok(());
        };
        tracing::info!("copied table {name}");
        self.done.tables_done += 1;
        self.done.rows_done += table.rows;
        if table.replacing.is_some() { follower.send(Batch::of_note(Note::Recopied(table.name))).await } else { Ok(()) }
    }

    async fn report(&mut self, follower: &mut Follower<'_>) -> Result<()> {
        let state = &follower.position.copy;
        if !state.is_active() {
            *self = Self::new(self.host.clone());
            follower.window.is_open = false;
            follower.outlet.task.progress.copying(None);
            return follower.flush().await;
        }
        let estimate = |name: &TableName| self.estimates.get(name).copied().unwrap_or(0);
        let queued = self.queue.iter().flatten();
        follower.outlet.task.progress.copying(Some(CopyProgress {
            tables_done: self.done.tables_done,
            tables: self.done.tables_done + (state.tables.len() + queued.clone().count()) as u64,
            rows_done: self.done.rows_done + state.tables.iter().map(|table| table.rows).sum::<u64>(),
            rows_estimated: self.done.rows_done
                + state.tables.iter().map(|table| estimate(&table.name).max(table.rows)).sum::<u64>()
                + queued.map(estimate).sum::<u64>(),
        }));
        Ok(())
    }
}

/// The selected tables as the server describes them now.
pub async fn describe(mut server: Server) -> Result<Vec<Arc<Table>>> {
    let (dictionary, mut tables) = (Dictionary::of(&mut server).await?, Vec::new());
    for (name, _) in list_tables(&mut server.session, &server.host.login.config.selection()).await? {
        let read = Definition::read(&mut server.session, &dictionary, &name).await;
        tables.extend(read.map_err(|error| error.about(format_args!("table {name}")))?.map(|it| it.table));
    }
    Ok(tables)
}

/// A dropped database stands in the set as a table with no name.
fn is_among(name: &TableName, altered: &HashSet<TableName>) -> bool {
    !altered.is_empty() && (altered.contains(name) || altered.contains(&TableName::new(&name.database, "")))
}
