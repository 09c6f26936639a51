//! This module plans the queries of a round.

use std::sync::Arc;

use tailrace_change::{Batch, ControlEvent, Error, ErrorKind, Result, TableName};

use super::{Copier, OpenTable, partial, progress_of};
use crate::schedule::Purpose;
use crate::state::Replacing;
use crate::{ChangeLog, ChunkSize, KeyRange, Lookup, Table, TableReader};

/// A table's first chunk is small, since nothing has yet shown how wide its rows are.
pub const FIRST_CHUNK_ROWS: usize = 256;

/// One connection reads this in a round.
pub struct Job<D> {
    pub purpose: Purpose,
    pub table: Arc<Table<D>>,
    pub range: KeyRange,
    pub size: ChunkSize,
}

/// Rows that were read by key wait for the log as a chunk does. This says what they were read for.
pub enum KeyedRead<L> {
    Lookup(Box<dyn Lookup<L>>),
    /// The copy has read this many of the table's moved keys.
    MovedRows(usize),
}

/// This says what a table was being read for when its query failed.
#[derive(Clone, Copy)]
pub enum Activity {
    Reading(Purpose),
    Describing,
    LookingUp,
}

pub struct Failure {
    pub activity: Activity,
    pub table: TableName,
    pub error: Error,
}

impl Activity {
    pub fn failed(self, table: &TableName, error: Error) -> Failure {
        Failure {
            activity: self,
            table: table.clone(),
            error,
        }
    }
}

pub struct Plan<L, D> {
    pub jobs: Vec<Job<D>>,
    /// These reads have nothing left.
    pub finished: Vec<(Purpose, TableName)>,
    /// The definitions of these tables were read, for a sink that keeps a schema.
    pub defined: Vec<TableName>,
    /// Each of these has its rows at the same index of `keyed_rows`.
    pub keyed_reads: Vec<(TableName, KeyedRead<L>)>,
    pub keyed_rows: Vec<Batch>,
    pub failures: Vec<Failure>,
    /// Rows of a table without a key have been sent, so the round must be completed.
    pub has_sent: bool,
}

impl<L, D> Plan<L, D> {
    fn new() -> Self {
        Self {
            jobs: Vec::new(),
            finished: Vec::new(),
            defined: Vec::new(),
            keyed_reads: Vec::new(),
            keyed_rows: Vec::new(),
            failures: Vec::new(),
            has_sent: false,
        }
    }

    fn add_keyed_read(&mut self, name: &TableName, read: KeyedRead<L>, rows: Batch) {
        self.keyed_reads.push((name.clone(), read));
        self.keyed_rows.push(rows);
    }
}

impl<L: ChangeLog, R: TableReader<L>> Copier<L, R> {
    /// Planning stops at the first failure, which may have left the first connection in the middle of an answer.
    pub(super) async fn plan(&mut self, log: &mut L) -> Plan<L, R::Details> {
        let mut plan = Plan::new();
        if let Err(failure) = self.fill_plan(log, &mut plan).await {
            plan.jobs.clear();
            plan.failures.push(failure);
        }
        plan
    }

    async fn fill_plan(&mut self, log: &mut L, plan: &mut Plan<L, R::Details>) -> Result<(), Failure> {
        if self.read_ahead.is_none() {
            for name in self.choose_undefined(log) {
                self.describe(&name)
                    .await
                    .map_err(|error| Activity::Describing.failed(&name, error))?;
                plan.defined.push(name);
            }
            for name in self.choose_lookups(log) {
                self.look_up(log, &name, plan)
                    .await
                    .map_err(|error| Activity::LookingUp.failed(&name, error))?;
            }
            for (purpose, name) in self.choose_definition_scans(log) {
                self.describe(&name)
                    .await
                    .map_err(|error| Activity::Reading(purpose).failed(&name, error))?;
                plan.finished.push((purpose, name));
            }
        }
        let mut reads = self.choose_reads(log);
        let connections = self.connections.len();
        self.open_tables(log, &mut reads, plan).await?;
        for (index, (purpose, name)) in reads.iter().enumerate() {
            // A table without a key may have been far larger than its estimate, and the log has waited for it.
            if index >= connections && plan.has_sent {
                break;
            }
            let share = connections / reads.len() + usize::from(index < connections % reads.len());
            match self.plan_table(log, *purpose, name, share.max(1), plan).await {
                Ok(jobs) if jobs.is_empty() => plan.finished.push((*purpose, name.clone())),
                Ok(jobs) => plan.jobs.extend(jobs),
                Err(error) => return Err(Activity::Reading(*purpose).failed(name, error)),
            }
        }
        // However many jobs there are, together they hold no more than a chunk for each connection.
        let count = plan.jobs.len().max(connections);
        for job in &mut plan.jobs {
            job.size.bytes = job.size.bytes * connections / count;
        }
        Ok(())
    }

    /// This method returns `None` if there is no such table.
    async fn describe(&mut self, name: &TableName) -> Result<Option<Arc<Table<R::Details>>>> {
        if let Some(open) = self.tables.get(name) {
            return Ok(Some(open.table.clone()));
        }
        let Some(table) = self.reader.describe(&mut self.connections[0], name).await? else {
            return Ok(None);
        };
        Ok(Some(self.keep_open(name, table)))
    }

    /// This method describes the new tables together. It drops the reads from the first one that fails.
    async fn open_tables(
        &mut self,
        log: &mut L,
        reads: &mut Vec<(Purpose, TableName)>,
        plan: &mut Plan<L, R::Details>,
    ) -> Result<(), Failure> {
        let mut new = Vec::new();
        for (purpose, name) in reads.iter() {
            let Some(progress) = progress_of(&mut self.schedule, log, *purpose, name) else {
                continue;
            };
            if !self.tables.contains_key(name) {
                new.push(name.clone());
            }
            if progress.replacing == Some(Replacing::Unannounced) {
                progress.replacing = Some(Replacing::Announced);
                let announced = announce_copy(log, name).await;
                announced.map_err(|error| Activity::Reading(*purpose).failed(name, error))?;
            }
        }
        let described = self.reader.describe_all(&mut self.connections[0], &new).await;
        for (name, table) in new.iter().zip(described) {
            match (table, reads.iter().position(|(_, read)| read == name)) {
                (Ok(Some(table)), _) => drop(self.keep_open(name, table)),
                (Err(error), Some(index)) => {
                    plan.failures
                        .push(Activity::Reading(reads[index].0).failed(name, error));
                    reads.truncate(index);
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn keep_open(&mut self, name: &TableName, table: Table<R::Details>) -> Arc<Table<R::Details>> {
        let table = Arc::new(table);
        let open = OpenTable {
            table: table.clone(),
            row_bytes: None,
            short_ranges: Vec::new(),
            fill: None,
            read_at: None,
        };
        self.tables.insert(name.clone(), open);
        table
    }

    pub(super) fn largest_chunk(&self, log: &L) -> ChunkSize {
        let task = &log.sender().task;
        let rows = (self.options.chunk_rows.get() as usize).min(task.batch_rows());
        ChunkSize {
            rows,
            bytes: task.batch_bytes() * 4,
        }
    }

    async fn look_up(&mut self, log: &mut L, name: &TableName, plan: &mut Plan<L, R::Details>) -> Result<()> {
        let Some(table) = self.describe(name).await? else {
            log.give_up(name);
            return Ok(());
        };
        let size = self.largest_chunk(log);
        for (lookup, rows) in self.reader.look_up(&mut self.connections[0], &table, size, log).await? {
            plan.add_keyed_read(name, KeyedRead::Lookup(lookup), rows);
        }
        Ok(())
    }

    /// This method returns at most one job for each of `connections`, and none if nothing is left to read.
    async fn plan_table(
        &mut self,
        log: &mut L,
        purpose: Purpose,
        name: &TableName,
        connections: usize,
        plan: &mut Plan<L, R::Details>,
    ) -> Result<Vec<Job<R::Details>>> {
        let Some(table) = self.describe(name).await? else {
            return Ok(Vec::new());
        };
        let task = log.sender().task.clone();
        let may_hide_key = log.may_hide_key(name);
        let is_partial = partial::selection(log, purpose, &table.schema)?.is_some();
        let Some(progress) = progress_of(&mut self.schedule, log, purpose, name) else {
            return Ok(Vec::new());
        };
        progress.protect_cursor(task.requirements.hidden_keys.as_ref(), &table.schema, may_hide_key)?;
        let is_start = progress.key.as_ref() != Some(&table.key_signature);
        if is_start && progress.key.is_some() && purpose != Purpose::Copy {
            return Err(Error::new(
                ErrorKind::Interrupted,
                "its key has changed",
                "It is read again.",
            ));
        }
        if is_start {
            // A read from the table's start finds every row that has moved so far.
            progress.moved = None;
        }
        if is_start && !matches!(purpose, Purpose::Scan(_)) {
            let fill = if is_partial { None } else { log.begin_fill(name) };
            if let Some(open) = self.tables.get_mut(name) {
                open.fill = fill.map(|fill| (purpose, fill));
                open.read_at = None;
            }
        }
        if table.schema.key.is_empty() {
            plan.has_sent = true;
            self.read_keyless(log, purpose, &table).await?;
            return Ok(Vec::new());
        }
        if purpose == Purpose::Copy && self.read_ahead.is_none() {
            self.read_moved_rows(log, &table, plan).await?;
        }
        self.plan_ranges(log, purpose, &table, is_start, connections).await
    }

    /// This method bounds the table, unless one chunk is likely to hold it, and splits its ranges until each connection
    /// has one.
    async fn plan_ranges(
        &mut self,
        log: &mut L,
        purpose: Purpose,
        table: &Arc<Table<R::Details>>,
        is_start: bool,
        connections: usize,
    ) -> Result<Vec<Job<R::Details>>> {
        let name = &table.schema.name;
        let largest = self.largest_chunk(log);
        let may_end_at_once = is_start && purpose == Purpose::Copy && self.is_small(name);
        let Some(open) = self.tables.get_mut(name) else {
            return Ok(Vec::new());
        };
        let Some(progress) = progress_of(&mut self.schedule, log, purpose, name) else {
            return Ok(Vec::new());
        };
        let connection = &mut self.connections[0];
        // Asking for a little less than fits keeps the server from sending rows that would be thrown away.
        let fitting_rows = open
            .row_bytes
            .map_or(FIRST_CHUNK_ROWS, |row| (largest.bytes * 9 / 10 / row).max(1));
        let size = ChunkSize {
            rows: fitting_rows.min(largest.rows),
            ..largest
        };
        if is_start {
            progress.ranges = vec![KeyRange::default()];
            progress.key = Some(table.key_signature.clone());
            progress.rows = 0;
        }
        let ranges = &mut progress.ranges;
        if let [range] = &mut ranges[..]
            && range.upto.is_empty()
            && !may_end_at_once
        {
            match self.reader.last_key(connection, table).await? {
                Some(last) => range.upto = last,
                None => ranges.clear(),
            }
        }
        let mut at = 0;
        while at < ranges.len() && ranges.len() < connections && open.row_bytes.is_some() && !may_end_at_once {
            let range = &mut ranges[at];
            if !open.short_ranges.contains(&range.upto) {
                match self.reader.split(connection, table, range, size.rows).await? {
                    Some(bound) => {
                        let after = std::mem::replace(&mut range.after, bound.clone());
                        ranges.insert(at, KeyRange { after, upto: bound });
                    }
                    None => open.short_ranges.push(range.upto.clone()),
                }
            }
            at += 1;
        }
        open.short_ranges
            .retain(|upto| ranges.iter().any(|range| range.upto == *upto));
        let job = |range: &KeyRange| Job {
            purpose,
            table: table.clone(),
            range: range.clone(),
            size,
        };
        Ok(ranges.iter().take(connections).map(job).collect())
    }

    /// This method reads the oldest of the keys that partial updates have moved rows to. They stay listed until their
    /// rows are sent.
    async fn read_moved_rows(
        &mut self,
        log: &mut L,
        table: &Table<R::Details>,
        plan: &mut Plan<L, R::Details>,
    ) -> Result<()> {
        let name = &table.schema.name;
        let most = self.largest_chunk(log).rows.min(FIRST_CHUNK_ROWS);
        let moved = log
            .state_mut()
            .table_mut(name)
            .and_then(|progress| progress.moved.as_ref());
        let Some(keys) = moved.and_then(|moved| moved.keys.as_ref()) else {
            return Ok(());
        };
        let keys = keys[..keys.len().min(most)].to_vec();
        if let Some(mut rows) = self
            .reader
            .read_keys(&mut self.connections[0], table, &keys, log)
            .await?
        {
            partial::choose(log, Purpose::Copy, &table.schema, &mut rows)?;
            plan.add_keyed_read(name, KeyedRead::MovedRows(keys.len()), rows);
        } else if let Some(moved) = log
            .state_mut()
            .table_mut(name)
            .and_then(|progress| progress.moved.as_mut())
        {
            moved.keys = None;
        }
        Ok(())
    }
}

/// This function tells the sink that every row of the table will be sent again.
async fn announce_copy(log: &mut impl ChangeLog, name: &TableName) -> Result<()> {
    log.copy_started(name);
    if log.state().requests().contains_key(&name.to_string()) {
        log.send(Batch::of_event(ControlEvent::CopyRequested(name.clone())))
            .await?;
    }
    log.send(Batch::of_event(ControlEvent::CopyStarted(name.clone()))).await
}
