//! Chooses what a round reads.

use std::collections::hash_map::Entry;
use std::sync::Arc;

use tailrace_change::{Batch, ControlEvent, Error, Result, TableName, now_micros};

use tailrace_connector::ScanExtent;

use super::agenda::Purpose;
use super::chunk::{self, Scan, Size};
use super::definition::Definition;
use super::key::Order;
use super::scout::Scout;
use super::state::{KeyRange, Replacing, TableCopy};
use super::{Copier, Known};
use crate::binlog::BinlogReader;
use crate::cascade::{Lookup, Refill};
use crate::server::binlog_end;

/// Until a chunk has shown how wide a table's rows are.
const FIRST_CHUNK_ROWS: usize = 256;
/// One round reads at most this many definitions, and looks keys up in at most this many tables.
const DEFINITIONS_AT_ONCE: usize = 16;
const LOOKUPS_AT_ONCE: usize = 4;

/// What one connection reads in a round.
pub struct Job {
    pub purpose: Purpose,
    pub definition: Arc<Definition>,
    pub range: KeyRange,
    pub size: Size,
}

/// The rows of a look-up, and whether its query ran to its end.
pub struct Found {
    pub query: Query,
    pub is_whole: bool,
}

pub enum Query {
    Keys(Lookup),
    Refill(Refill),
}

impl Query {
    pub fn table(&self) -> &TableName {
        match self {
            Self::Keys(lookup) => &lookup.table.name,
            Self::Refill(refill) => &refill.table,
        }
    }

    fn condition(&self) -> &str {
        match self {
            Self::Keys(lookup) => &lookup.condition,
            Self::Refill(refill) => &refill.condition,
        }
    }
}

/// What a table was being read for when its query failed.
#[derive(Clone, Copy)]
pub enum Doing {
    Reading(Purpose),
    Defining,
    LookingUp,
}

#[derive(Default)]
pub struct Plan {
    pub jobs: Vec<Job>,
    /// These reads have nothing left.
    pub finished: Vec<(Purpose, TableName)>,
    /// The definitions of these tables were read, for a sink that keeps a schema.
    pub defined: Vec<TableName>,
    pub lookups: Vec<(Found, Batch)>,
    pub failures: Vec<(Doing, TableName, Error)>,
    /// Rows of a table without a key have been sent, so the round must be completed.
    pub has_sent: bool,
}

impl Copier {
    /// It stops at the first failure, which may have left the first connection in the middle of an answer.
    pub(super) async fn plan(&mut self, reader: &mut BinlogReader<'_>) -> Plan {
        let mut plan = Plan::default();
        if let Err(failure) = self.fill_plan(reader, &mut plan).await {
            plan.jobs.clear();
            plan.failures.push(failure);
        }
        plan
    }

    async fn fill_plan(
        &mut self,
        reader: &mut BinlogReader<'_>,
        plan: &mut Plan,
    ) -> Result<(), (Doing, TableName, Error)> {
        if self.scout.is_none() {
            let is_awake = |name: &&TableName| !self.agenda.is_resting(name, reader.log_position());
            let undefined = reader.position.copy.undefined.iter().filter(is_awake).take(DEFINITIONS_AT_ONCE);
            for name in undefined.cloned().collect::<Vec<_>>() {
                self.define(reader, &name).await.map_err(|error| (Doing::Defining, name.clone(), error))?;
                plan.defined.push(name);
            }
            let mut pending: Vec<_> = self.pending_lookups(reader).cloned().collect();
            let first = self.rounds as usize * LOOKUPS_AT_ONCE % pending.len().max(1);
            pending.rotate_left(first);
            for name in pending.into_iter().take(LOOKUPS_AT_ONCE) {
                let found = self.look_up(reader, &name).await.map_err(|error| (Doing::LookingUp, name, error))?;
                plan.lookups.extend(found);
            }
            let reads = self.agenda.runnable(&reader.position.copy, reader.cascades, reader.log_position());
            let definitions = reads.filter(|read| read.extent == ScanExtent::Definition).take(DEFINITIONS_AT_ONCE);
            for (purpose, name) in definitions.map(|it| (it.purpose, it.progress.name.clone())).collect::<Vec<_>>() {
                self.define(reader, &name).await.map_err(|error| (Doing::Reading(purpose), name.clone(), error))?;
                plan.finished.push((purpose, name));
            }
        }
        let (reads, connections) = (self.choose_reads(reader), self.sessions.len());
        for (index, (purpose, name)) in reads.iter().enumerate() {
            let share = connections / reads.len() + usize::from(index < connections % reads.len());
            match self.plan_table(reader, *purpose, name, share, plan).await {
                Ok(jobs) if jobs.is_empty() => plan.finished.push((*purpose, name.clone())),
                Ok(jobs) => plan.jobs.extend(jobs),
                Err(error) => return Err((Doing::Reading(*purpose), name.clone(), error)),
            }
        }
        Ok(())
    }

    /// Copies and other reads take turns, and so do the other reads among themselves.
    fn choose_reads(&mut self, reader: &BinlogReader<'_>) -> Vec<(Purpose, TableName)> {
        let (state, log_position, connections) = (&reader.position.copy, reader.log_position(), self.sessions.len());
        let copies = state.tables.iter().filter(|table| !self.agenda.is_resting(&table.name, log_position));
        let copies: Vec<_> = copies.take(connections).map(|table| (Purpose::Copy, table.name.clone())).collect();
        let others =
            self.agenda.runnable(state, reader.cascades, log_position).filter(|it| it.extent != ScanExtent::Definition);
        let mut others: Vec<_> = others.map(|read| (read.purpose, read.progress.name.clone())).collect();
        if others.is_empty() || self.scout.is_some() || !copies.is_empty() && self.rounds.is_multiple_of(2) {
            return copies;
        }
        let first = (self.rounds / 2) as usize % others.len();
        others.rotate_left(first);
        others.truncate(connections);
        others
    }

    /// Returns `None` if there is no such table.
    async fn define(&mut self, reader: &BinlogReader<'_>, name: &TableName) -> Result<Option<Arc<Definition>>> {
        let known = match self.tables.entry(name.clone()) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(unknown) => {
                let Some(definition) = Definition::read(&mut self.sessions[0], &reader.charsets, name).await? else {
                    return Ok(None);
                };
                let definition = definition.into();
                unknown.insert(Known { definition, row_bytes: None, short: Vec::new(), fill: None, read_at: None })
            }
        };
        Ok(Some(known.definition.clone()))
    }

    fn largest_chunk(&self, reader: &BinlogReader<'_>) -> Size {
        let task = &reader.sender.task;
        let rows = (self.host.login.config.copy.chunk_rows.get() as usize).min(task.batch_rows());
        Size { rows, bytes: task.batch_bytes() * 4 }
    }

    async fn look_up(&mut self, reader: &mut BinlogReader<'_>, name: &TableName) -> Result<Vec<(Found, Batch)>> {
        let Some(definition) = self.define(reader, name).await? else {
            reader.cascades.give_up(name);
            return Ok(Vec::new());
        };
        let is_unicode = definition.key.iter().all(|column| match &column.order {
            Order::Collated { charset, .. } => charset.starts_with("utf8") || charset == "latin1",
            order => !matches!(order, Order::Prefix { .. }),
        });
        let (size, mut queries) = (self.largest_chunk(reader), Vec::new());
        if reader.cascades.has_pending_keys(name) {
            queries.extend(reader.cascades.begin_lookup(&definition.table, is_unicode, size.rows)?.map(Query::Keys));
        }
        if reader.cascades.awaits_refill(name) {
            queries.extend(reader.cascades.begin_refill(&definition.table).map(Query::Refill));
        }
        let mut found = Vec::new();
        for query in queries {
            let mut scan =
                Scan::start(&mut self.sessions[0], &definition, query.condition(), reader.log_position()).await?;
            let (batch, last) = scan.next(Size { rows: usize::MAX, ..size }).await?;
            scan.finish().await?;
            found.push((Found { query, is_whole: last.is_none() }, batch));
        }
        Ok(found)
    }

    pub(super) fn progress<'a>(
        agenda: &'a mut super::Agenda,
        reader: &'a mut BinlogReader<'_>,
        purpose: Purpose,
        name: &TableName,
    ) -> Option<&'a mut TableCopy> {
        match purpose {
            Purpose::Copy => reader.position.copy.tables.iter_mut().find(|table| table.name == *name),
            _ => agenda.find(purpose, name).map(|read| &mut read.progress),
        }
    }

    async fn plan_table(
        &mut self,
        reader: &mut BinlogReader<'_>,
        purpose: Purpose,
        name: &TableName,
        connections: usize,
        plan: &mut Plan,
    ) -> Result<Vec<Job>> {
        let Some(table) = Self::progress(&mut self.agenda, reader, purpose, name) else { return Ok(Vec::new()) };
        if let Some(replacing @ Replacing::Unannounced) = &mut table.replacing {
            *replacing = Replacing::Announced;
            reader.cascades.note_copy(name);
            if reader.position.copy.requests().contains_key(&name.to_string()) {
                reader.send(Batch::of_event(ControlEvent::CopyRequested(name.clone()))).await?;
            }
            reader.send(Batch::of_event(ControlEvent::CopyStarted(name.clone()))).await?;
        }
        let Some(definition) = self.define(reader, name).await? else { return Ok(Vec::new()) };
        let is_renamed = reader.renamed.contains(name);
        let Some(table) = Self::progress(&mut self.agenda, reader, purpose, name) else { return Ok(Vec::new()) };
        table.guard_cursor(self.host.login.config.hidden_keys.as_ref(), &definition.table, is_renamed)?;
        let key = table.key.clone();
        let is_start = key.as_ref() != Some(&definition.key_signature);
        if is_start && key.is_some() && purpose != Purpose::Copy {
            return Err(Error::passing("its key has changed", "It is read again."));
        }
        if is_start && !matches!(purpose, Purpose::Scan(_)) {
            let fill = reader.cascades.begin_fill(name).map(|fill| (purpose, fill));
            self.tables.entry(name.clone()).and_modify(|known| (known.fill, known.read_at) = (fill, None));
        }
        let largest = self.largest_chunk(reader);
        if definition.key.is_empty() {
            plan.has_sent = true;
            return self.read_keyless(reader, purpose, &definition, largest).await.map(|()| Vec::new());
        }

        let (Some(known), Some(table)) =
            (self.tables.get_mut(name), Self::progress(&mut self.agenda, reader, purpose, name))
        else {
            return Ok(Vec::new());
        };
        let session = &mut self.sessions[0];
        // Asking for a little less than fits keeps the server from sending rows that would be thrown away.
        let rows =
            known.row_bytes.map_or(FIRST_CHUNK_ROWS, |row| (largest.bytes * 9 / 10 / row).max(1)).min(largest.rows);
        if is_start {
            let last = chunk::last_key(session, &definition).await?;
            table.ranges = Vec::from_iter(last.map(|upto| KeyRange { after: Vec::new(), upto }));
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
        let size = Size { rows, ..largest };
        let job = |range: &KeyRange| Job { purpose, definition: definition.clone(), range: range.clone(), size };
        Ok(table.ranges.iter().take(connections).map(job).collect())
    }

    async fn read_keyless(
        &mut self,
        reader: &mut BinlogReader<'_>,
        purpose: Purpose,
        definition: &Definition,
        size: Size,
    ) -> Result<()> {
        let (log_position, held_since) = (reader.log_position().clone(), reader.log_time().unwrap_or_else(now_micros));
        let fill = self.fill_of(purpose, &definition.table.name);
        let name = &definition.table.name;
        let mut scan = Scan::start(&mut self.sessions[0], definition, "", &log_position).await?;
        // These rows do not wait for the log, which alone can say that a hidden column has got another name.
        if reader.sender.task.requirements.hides_columns {
            let ahead = Scout::start(self.host.clone(), reader.position.clone(), &reader.sender.task);
            ahead.require_unaltered(&self.host, reader.charsets.flavor, name).await?;
        }
        let mut is_first = true;
        loop {
            let (batch, last) = scan.next(size).await?;
            let state = &mut reader.position.copy;
            if let Some(table) = state.tables.iter_mut().find(|table| purpose == Purpose::Copy && table.name == *name) {
                if std::mem::take(&mut is_first) {
                    // An earlier read was cut short after it had sent rows.
                    state.repeating.extend((table.rows > 0).then(|| name.clone()));
                    (table.rows, table.snapshot_end) = (0, None);
                    // A short read ends about when its round does, so it needs no place of its own.
                    if last.is_some() {
                        let mut session = self.host.connect().await?;
                        table.snapshot_end = Some(binlog_end(&mut session, reader.charsets.flavor).await?);
                    }
                }
                table.rows += batch.changes.len() as u64;
            }
            // The log waits meanwhile, so the other tables fall behind by as much.
            reader.sender.task.progress.heard(Some(held_since));
            super::round::deliver(reader, purpose, fill, batch, String::new()).await?;
            if last.is_none() {
                return Ok(());
            }
        }
    }

    /// The fill that this read's rows go into, if any.
    pub(super) fn fill_of(&self, purpose: Purpose, name: &TableName) -> Option<u32> {
        let (filler, fill) = self.tables.get(name)?.fill?;
        (filler == purpose).then_some(fill)
    }
}
