//! One round: reads what was planned, brings the log up to it, and sends what still holds.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use tailrace_change::{Batch, Cause, ControlEvent, Error, Result, ScanEnd, TableName};

use super::agenda::{NamedRange, Purpose};
use super::key::Key;
use super::planning::{Doing, Found, Job, Plan, Query};
use super::scout::Scout;
use super::state::KeyRange;
use super::{Copier, chunk, end_scan, is_among, visible};
use crate::binlog::BinlogReader;
use crate::executed_set::BinlogPosition;
use crate::server::binlog_end;

/// A copy waits this long for the log to reach its end, and then goes on without that.
const LONGEST_CATCH_UP: Duration = Duration::from_secs(2);
/// After this many failed look-ups in a row, the table is left to a repair.
const MOST_FAILED_LOOKUPS: u32 = 6;

/// What a chunk's query found, apart from its rows.
struct Cursor {
    job: Job,
    next: Option<Key>,
    rows: usize,
    bytes: usize,
}

impl Copier {
    pub(super) async fn round(&mut self, reader: &mut BinlogReader<'_>) -> Result<()> {
        let (flavor, began) = (reader.charsets.flavor, Instant::now());
        self.rounds += 1;
        self.scout.take_if(|_| !reader.position.copy.is_active());
        reader.cascades.begin_round();
        visible::wait(&mut self.sessions[0], flavor, &reader.position.executed_set).await?;
        self.begin_tables(reader).await?;

        // A query fails if DDL has changed its table, which only the log can show; so errors wait for it too.
        let mut plan = self.plan(reader).await;
        let (cursors, mut batches) = self.read_chunks(reader.log_position(), &mut plan).await;
        if !plan.failures.is_empty() {
            // A failed query may have left its connection in the middle of an answer.
            self.connect(reader).await?;
        }
        let end = binlog_end(&mut self.sessions[0], flavor).await?;
        let planned = reader.position.copy.tables.clone();

        let (lookups, found): (Vec<_>, Vec<_>) = std::mem::take(&mut plan.lookups).into_iter().unzip();
        batches.extend(found);
        let checked = match &mut self.scout {
            Some(scout) => {
                let answer = scout.filter(batches, reader.position.executed_set.rank(), end.clone()).await?;
                reader.position.copy.repeating.extend(answer.repeating);
                Some((answer.chunks, self.wait_for_ddl(reader, answer.altered.into_iter())))
            }
            None => self.catch_up(reader, batches, &end, plan.has_sent).await?,
        };
        let Some((mut batches, altered)) = checked else { return Ok(()) };

        // A copy that was asked for meanwhile has begun its table again.
        let restarted = planned.iter().filter(|table| !reader.position.copy.tables.contains(table));
        let restarted: HashSet<_> = restarted.map(|table| &table.name).collect();
        let is_void = |purpose, name: &TableName| {
            is_among(name, &altered) || purpose == Purpose::Copy && restarted.contains(name)
        };
        let found = batches.split_off(cursors.len());
        for (cursor, batch) in cursors.into_iter().zip(batches) {
            if !is_void(cursor.job.purpose, &cursor.job.definition.table.name) {
                plan.finished.extend(self.take_chunk(reader, cursor, batch).await?);
            }
        }
        // A look-up comes after the chunks, since it may show a later state of their rows.
        for (found, batch) in lookups.into_iter().zip(found) {
            if !is_among(found.query.table(), &altered) {
                self.take_lookup(reader, found, batch).await?;
            }
        }
        for name in plan.defined.iter().filter(|name| !is_among(name, &altered)) {
            reader.position.copy.undefined.remove(name);
            self.agenda.end_rest(name, &reader.sender.task.progress);
            let table = self.tables.get(name).map(|known| ControlEvent::Defined(known.definition.table.clone()));
            reader.send(table.map_or_else(Batch::default, Batch::of_event)).await?;
        }
        for (purpose, name) in plan.finished.iter().filter(|(purpose, name)| !is_void(*purpose, name)) {
            self.finish(reader, *purpose, name, &end).await?;
        }
        for (doing, name, error) in plan.failures.into_iter().filter(|(_, name, _)| !is_among(name, &altered)) {
            self.fail(reader, doing, name, error).await?;
        }
        if self.scout.is_some() {
            self.give_the_log_its_share(reader, &end, began.elapsed()).await?;
        }
        Ok(())
    }

    async fn read_chunks(&mut self, log_position: &BinlogPosition, plan: &mut Plan) -> (Vec<Cursor>, Vec<Batch>) {
        let jobs = std::mem::take(&mut plan.jobs);
        let reads = self.sessions.iter_mut().zip(&jobs);
        let reads =
            reads.map(|(session, job)| chunk::read(session, &job.definition, &job.range, job.size, log_position));
        let chunks = join_all(reads).await;
        let (mut cursors, mut batches) = (Vec::new(), Vec::new());
        for (job, chunk) in jobs.into_iter().zip(chunks) {
            match chunk {
                Ok(chunk) => {
                    let (rows, bytes) = (chunk.batch.changes.len(), chunk.batch.size());
                    cursors.push(Cursor { job, next: chunk.next, rows, bytes });
                    batches.push(chunk.batch);
                }
                Err(error) => {
                    plan.failures.push((Doing::Reading(job.purpose), job.definition.table.name.clone(), error))
                }
            }
        }
        (cursors, batches)
    }

    /// Sends the log up to `end`. Returns the batches less the rows that it touched, and the tables that DDL named; or
    /// `None` if the log is so far behind that the round is given up for a scout.
    async fn catch_up(
        &mut self,
        reader: &mut BinlogReader<'_>,
        batches: Vec<Batch>,
        end: &BinlogPosition,
        must_complete: bool,
    ) -> Result<Option<(Vec<Batch>, HashSet<TableName>)>> {
        let state = &reader.position.copy;
        let is_copying = state.tables.iter().any(|table| !self.agenda.is_resting(&table.name, reader.log_position()));
        // A sink that leaves changes out needs even the rows that the log touches, which a scout does not keep.
        let may_scout = is_copying && !must_complete && !reader.sender.task.requirements.every_row_copied;
        let deadline = Instant::now() + LONGEST_CATCH_UP;
        reader.window.hold(batches.into_iter());
        while !reader.log_position().has_reached(end) {
            if may_scout && reader.position.partial.is_empty() && Instant::now() > deadline {
                reader.window.release();
                self.scout = Some(Scout::start(self.host.clone(), reader.position.clone(), &reader.sender.task));
                return Ok(None);
            }
            reader.advance().await?;
        }
        reader.flush_changes().await?;
        reader.record_log_end();
        let altered = self.forget_altered(reader).await?;
        Ok(Some((reader.window.release(), altered)))
    }

    /// A table that DDL has named ahead of the task's position rests until the log has passed that statement.
    fn wait_for_ddl(
        &mut self,
        reader: &BinlogReader<'_>,
        altered: impl Iterator<Item = (TableName, BinlogPosition)>,
    ) -> HashSet<TableName> {
        let mut ahead = HashSet::new();
        for (altered, log_position) in
            altered.filter(|(_, log_position)| !reader.log_position().has_reached(log_position))
        {
            let altered = HashSet::from([altered]);
            for table in reader.position.copy.tables.iter().filter(|table| is_among(&table.name, &altered)) {
                self.agenda.rest_until(&table.name, log_position.clone());
                self.tables.remove(&table.name);
            }
            ahead.extend(altered);
        }
        ahead
    }

    async fn give_the_log_its_share(
        &mut self,
        reader: &mut BinlogReader<'_>,
        end: &BinlogPosition,
        share: Duration,
    ) -> Result<()> {
        let deadline = Instant::now() + share;
        while !reader.log_position().has_reached(end) {
            reader.advance().await?;
            if Instant::now() > deadline {
                return Ok(());
            }
        }
        self.scout = None;
        Ok(())
    }

    async fn take_lookup(&mut self, reader: &mut BinlogReader<'_>, found: Found, batch: Batch) -> Result<()> {
        self.agenda.end_rest(found.query.table(), &reader.sender.task.progress);
        match found.query {
            Query::Keys(lookup) => {
                let changes = reader.cascades.end_lookup(&self.host, lookup, batch, found.is_whole).await?;
                reader.send_copied(changes).await
            }
            Query::Refill(refill) => {
                reader.sender.task.admit(batch.changes.len(), batch.size()).await;
                reader.cascades.end_refill(&self.host, refill, &batch, found.is_whole).await
            }
        }
    }

    /// Returns the read if that was its last chunk.
    async fn take_chunk(
        &mut self,
        reader: &mut BinlogReader<'_>,
        Cursor { job, next, rows, bytes }: Cursor,
        batch: Batch,
    ) -> Result<Option<(Purpose, TableName)>> {
        let (purpose, name) = (job.purpose, &job.definition.table.name);
        self.agenda.end_rest(name, &reader.sender.task.progress);
        if let (Some(known), Some(row_bytes)) = (self.tables.get_mut(name), bytes.checked_div(rows)) {
            known.row_bytes = Some(row_bytes);
        }
        let Some(table) = Self::progress(&mut self.agenda, reader, purpose, name) else { return Ok(None) };
        let Some(index) = table.ranges.iter().position(|range| *range == job.range) else { return Ok(None) };
        let range = KeyRange { upto: next.clone().unwrap_or(job.range.upto), after: job.range.after };
        let range = serde_json::json!(NamedRange { key: table.key.clone(), range }).to_string();
        table.rows += rows as u64;
        match next {
            Some(after) => table.ranges[index].after = after,
            None => drop(table.ranges.remove(index)),
        }
        let is_last = table.ranges.is_empty();
        deliver(reader, purpose, self.fill_of(purpose, name), batch, range).await?;
        Ok(is_last.then(|| (purpose, name.clone())))
    }

    async fn finish(
        &mut self,
        reader: &mut BinlogReader<'_>,
        purpose: Purpose,
        name: &TableName,
        end: &BinlogPosition,
    ) -> Result<()> {
        let fill = self.fill_of(purpose, name);
        // Only now has the log shown that the definition is not ahead of it.
        let table = self.tables.get(name).map(|known| known.definition.table.clone());
        if purpose != Purpose::Copy {
            self.agenda.remove(purpose, name);
            match fill {
                Some(fill) => {
                    tracing::info!("indexed table {name} for its cascades");
                    reader.cascades.end_fill(name, fill);
                }
                None if purpose == Purpose::Fill => reader.cascades.give_up(name),
                None => {}
            }
            return end_scan(reader, purpose, table.map_or(ScanEnd::NoSuchTable, ScanEnd::Done)).await;
        }
        let Some(index) = reader.position.copy.tables.iter().position(|table| table.name == *name) else {
            return Ok(());
        };
        let replaces = reader.position.copy.tables[index].replacing.is_some();
        // Rows that a scout has left to the log must have come before the copy counts as whole.
        if let Some(known) =
            self.tables.get_mut(name).filter(|it| (replaces || fill.is_some()) && !it.definition.key.is_empty())
        {
            let read_at = known.read_at.get_or_insert_with(|| end.clone());
            if !reader.log_position().has_reached(read_at) {
                self.agenda.rest_until(name, read_at.clone());
                return Ok(());
            }
        }
        self.tables.remove(name);
        self.agenda.end_rest(name, &reader.sender.task.progress);
        fill.into_iter().for_each(|fill| reader.cascades.end_fill(name, fill));
        let requirements = reader.sender.task.requirements;
        // A sink that gets every record at least once may have any row twice anyway.
        let is_keyless = table.as_ref().is_some_and(|table| table.key.is_empty());
        if reader.position.copy.repeating.remove(name) && is_keyless && !requirements.stored_start {
            let doubt = ControlEvent::Unlogged { table: name.clone(), cause: Cause::Repeated, columns: Vec::new() };
            reader.send(Batch::of_event(doubt)).await?;
        }
        if let Some(table) = table.filter(|_| requirements.definitions || requirements.table_events) {
            reader.send(Batch::of_event(ControlEvent::Defined(table))).await?;
        }
        tracing::info!("copied table {name}");
        self.done.tables_done += 1;
        self.done.rows_done += reader.position.copy.tables.remove(index).rows;
        reader
            .send(if replaces { Batch::of_event(ControlEvent::CopyFinished(name.clone())) } else { Batch::default() })
            .await
    }

    /// The server answers, so the trouble is this table's own, and the others go on.
    async fn fail(&mut self, reader: &mut BinlogReader<'_>, doing: Doing, name: TableName, error: Error) -> Result<()> {
        match doing {
            Doing::Reading(purpose @ Purpose::Scan(_)) => {
                self.agenda.remove(purpose, &name);
                return end_scan(reader, purpose, ScanEnd::Failed(error)).await;
            }
            Doing::Reading(Purpose::Copy) if error.is_fatal() => {
                reader.position.copy.tables.retain(|table| table.name != name);
                return reader.send(Batch::of_event(ControlEvent::Refused { table: name, why: error })).await;
            }
            // The table's next rows will show its columns.
            Doing::Defining if error.is_fatal() => drop(reader.position.copy.undefined.remove(&name)),
            Doing::Reading(Purpose::Fill) | Doing::LookingUp if error.is_fatal() => reader.cascades.give_up(&name),
            _ => {}
        }
        let failures = self.agenda.rest_after_failure(&name, error, &reader.sender.task.progress);
        if matches!(doing, Doing::LookingUp) && failures >= MOST_FAILED_LOOKUPS {
            reader.cascades.give_up(&name);
        }
        Ok(())
    }
}

/// Hands a chunk's rows to whoever they were read for.
pub async fn deliver(
    reader: &mut BinlogReader<'_>,
    purpose: Purpose,
    fill: Option<u32>,
    mut batch: Batch,
    range: String,
) -> Result<()> {
    if let Some(fill) = fill {
        reader.cascades.fill(&reader.host, fill, &batch).await?;
    }
    match purpose {
        Purpose::Copy => {}
        Purpose::Scan(scan) => batch.events.push((0, ControlEvent::Scanned { scan, range })),
        Purpose::Fill => {
            // The limits bound what is read from the source, whoever it is for.
            reader.sender.task.admit(batch.changes.len(), batch.size()).await;
            return Ok(());
        }
    }
    reader.send_copied(batch).await
}
