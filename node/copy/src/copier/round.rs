//! A round reads what was planned, brings the log up to it, and sends what still holds.

use std::collections::{HashMap, HashSet, VecDeque};
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use tailrace_change::{Batch, Cause, ControlEvent, Result, ScanEnd, SchemaChange, TableName};
use tailrace_connector::Definitions;

use super::conditions::read_chunk;
use super::planning::{Activity, Failure, Job, KeyedRead, Plan};
use super::{Copier, deliver, end_scan, is_among, partial, progress_of, send_rows};
use crate::schedule::{NamedRange, Purpose};
use crate::state::TableCopy;
use crate::{ChangeLog, Chunk, Key, KeyRange, LogOffset, TableReader};

/// A copy waits this long for the log to reach its end, and then goes on without that.
const LONGEST_CATCH_UP: Duration = Duration::from_secs(2);
/// After this many failed look-ups in a row, the table is left to a repair.
const MOST_FAILED_LOOKUPS: u32 = 6;

/// A chunk's query has found this, apart from its rows.
struct Cursor<D> {
    job: Job<D>,
    next: Option<Key>,
    rows: usize,
    bytes: usize,
}

/// The log has been compared with a round's batches.
struct Checked {
    /// The batches are in the order given, and hold the rows that are still to be sent.
    batches: Vec<Batch>,
    /// DDL has named these tables, so what was read of them is void.
    altered: HashSet<TableName>,
}

impl<L: ChangeLog, R: TableReader<L>> Copier<L, R> {
    pub(super) async fn round(&mut self, log: &mut L) -> Result<()> {
        let began = Instant::now();
        self.rounds += 1;
        if !log.state().is_active() {
            self.read_ahead = None;
        }
        log.round_started();
        self.reader.wait_until_visible(&mut self.connections[0], log).await?;
        self.begin_tables(log).await?;

        // A query fails if DDL has changed its table, which only the log can show; so errors wait for it too.
        let mut plan = self.plan(log).await;
        let (cursors, mut batches) = self.read_chunks(log, &mut plan).await;
        if !plan.failures.is_empty() {
            // A failed query may have left its connection in the middle of an answer.
            self.connect(log).await?;
        }
        let end = self.reader.log_end(&mut self.connections[0]).await?;
        let planned = log.state().tables.clone();

        batches.append(&mut plan.keyed_rows);
        let checked = match &mut self.read_ahead {
            Some(read_ahead) => {
                let reply = read_ahead.filter(batches, log.rank(), end).await?;
                log.state_mut().repeating.extend(reply.repeating);
                let altered = self.pause_for_ddl(log, reply.altered);
                Some(Checked {
                    batches: reply.chunks,
                    altered,
                })
            }
            None => self.catch_up(log, batches, end, plan.has_sent).await?,
        };
        let Some(checked) = checked else { return Ok(()) };

        let restarted = restarted_tables(planned, &log.state().tables);
        self.send_results(log, plan, cursors, checked, &restarted, end).await?;
        if self.read_ahead.is_some() {
            self.follow_log_for(log, began.elapsed(), end).await?;
        }
        Ok(())
    }

    async fn read_chunks(&mut self, log: &L, plan: &mut Plan<L, R::Details>) -> (Vec<Cursor<R::Details>>, Vec<Batch>) {
        let jobs = std::mem::take(&mut plan.jobs);
        let conditions = Vec::from_iter(
            jobs.iter()
                .map(|job| self.condition(log, job.purpose, &job.table.schema)),
        );
        let (reader, count) = (&self.reader, self.connections.len());
        let mut reads = Vec::new();
        for (first, connection) in self.connections.iter_mut().enumerate() {
            let jobs = jobs.iter().zip(&conditions);
            reads.push(async move {
                let mut chunks = VecDeque::new();
                for (job, condition) in jobs.skip(first).step_by(count) {
                    chunks.push_back(read_chunk(reader, connection, job, condition.as_deref(), log).await);
                    // The connection may be in the middle of an answer, so its other jobs wait for the next round.
                    if chunks.back().is_some_and(Result::is_err) {
                        break;
                    }
                }
                chunks
            });
        }
        let mut chunks = join_all(reads).await;
        let mut cursors = Vec::new();
        let mut batches = Vec::new();
        for (index, job) in jobs.into_iter().enumerate() {
            let choose = |mut chunk: Chunk| {
                // The sizes of later chunks follow from what was read, and not from what is left of it.
                let read = (chunk.batch.changes.len(), chunk.batch.size());
                partial::choose(log, job.purpose, &job.table.schema, &mut chunk.batch).map(|()| (chunk, read))
            };
            match chunks[index % count].pop_front().map(|chunk| chunk.and_then(choose)) {
                None => {}
                Some(Ok((chunk, (rows, bytes)))) => {
                    cursors.push(Cursor {
                        job,
                        next: chunk.next,
                        rows,
                        bytes,
                    });
                    batches.push(chunk.batch);
                }
                Some(Err(error)) => plan
                    .failures
                    .push(Activity::Reading(job.purpose).failed(&job.table.schema.name, error)),
            }
        }
        (cursors, batches)
    }

    /// This method sends the log up to `end`. Returns `None` if the log is so far behind that the round is given up,
    /// and later ones read ahead.
    async fn catch_up(
        &mut self,
        log: &mut L,
        batches: Vec<Batch>,
        end: LogOffset,
        must_complete: bool,
    ) -> Result<Option<Checked>> {
        let is_copying = log
            .state()
            .tables
            .iter()
            .any(|table| !self.schedule.is_paused(&table.name, log.offset()));
        // A sink that leaves changes out needs even the rows that the log touches, which reading ahead does not keep.
        let may_read_ahead = is_copying && !must_complete && !log.sender().task.requirements.every_row_copied;
        let deadline = Instant::now() + LONGEST_CATCH_UP;
        log.window().hold(batches);
        while log.offset() < end {
            if may_read_ahead
                && log.is_between_transactions()
                && Instant::now() > deadline
                && let Some(read_ahead) = log.read_ahead()
            {
                log.window().release();
                self.read_ahead = Some(read_ahead);
                return Ok(None);
            }
            log.advance(None).await?;
        }
        log.flush().await?;
        log.reached_end();
        let altered = self.forget_altered(log).await?;
        Ok(Some(Checked {
            batches: log.window().release(),
            altered,
        }))
    }

    /// A table that DDL has named ahead of the task's position is paused until the log has passed that statement.
    fn pause_for_ddl(&mut self, log: &L, altered: HashMap<TableName, LogOffset>) -> HashSet<TableName> {
        let mut ahead = HashSet::new();
        for (name, offset) in altered {
            if log.offset() >= offset {
                continue;
            }
            for table in log.state().tables.iter().filter(|table| name.covers(&table.name)) {
                self.schedule.pause_until(&table.name, offset);
                self.tables.remove(&table.name);
            }
            ahead.insert(name);
        }
        ahead
    }

    /// This method gives a lagging log as much time as the round took. Reading ahead ends once the log has caught up.
    async fn follow_log_for(&mut self, log: &mut L, duration: Duration, end: LogOffset) -> Result<()> {
        let deadline = Instant::now() + duration;
        while log.offset() < end {
            log.advance(None).await?;
            if Instant::now() > deadline {
                return Ok(());
            }
        }
        self.read_ahead = None;
        Ok(())
    }

    async fn send_results(
        &mut self,
        log: &mut L,
        mut plan: Plan<L, R::Details>,
        cursors: Vec<Cursor<R::Details>>,
        Checked { mut batches, altered }: Checked,
        restarted: &HashSet<TableName>,
        end: LogOffset,
    ) -> Result<()> {
        let is_void = |purpose: Purpose, name: &TableName| {
            is_among(name, &altered) || purpose == Purpose::Copy && restarted.contains(name)
        };
        let keyed_rows = batches.split_off(cursors.len());
        let chunks = cursors.into_iter().zip(batches);
        let (small, others): (Vec<_>, Vec<_>) = chunks
            .filter(|(cursor, _)| !is_void(cursor.job.purpose, &cursor.job.table.schema.name))
            .partition(|(Cursor { job, .. }, batch)| {
                job.purpose == Purpose::Copy && job.range.upto.is_empty() && batch.events.is_empty()
            });
        self.send_small_tables(log, small, &mut plan.finished).await?;
        for (cursor, batch) in others {
            let (purpose, table) = (cursor.job.purpose, cursor.job.table.clone());
            if let Some(range) = self.move_cursor(log, cursor, &mut plan.finished) {
                deliver(log, purpose, self.fill_of(purpose, &table.schema.name), batch, range).await?;
            }
        }
        // A look-up comes after the chunks, since it may show a later state of their rows.
        for ((name, read), rows) in plan.keyed_reads.into_iter().zip(keyed_rows) {
            match read {
                KeyedRead::Lookup(lookup) if !is_among(&name, &altered) => {
                    self.schedule.resume(&name, &log.sender().task.progress);
                    if let Some(changes) = lookup.finish(rows, log).await? {
                        send_rows(log, changes).await?;
                    }
                }
                KeyedRead::MovedRows(count) if !is_void(Purpose::Copy, &name) => {
                    self.send_moved_rows(log, &name, count, rows).await?;
                }
                KeyedRead::Lookup(_) | KeyedRead::MovedRows(_) => {}
            }
        }
        for name in plan.defined {
            if !is_among(&name, &altered) {
                self.send_definition(log, &name).await?;
            }
        }
        for (purpose, name) in plan.finished {
            if is_void(purpose, &name) {
                continue;
            }
            match purpose {
                Purpose::Copy => self.finish_copy(log, &name, end).await?,
                Purpose::Scan(_) | Purpose::Fill => self.finish_read(log, purpose, &name).await?,
            }
        }
        for failure in plan.failures {
            // A copy that has been begun again may have another condition, or none.
            let is_void = match failure.activity {
                Activity::Reading(purpose) => is_void(purpose, &failure.table),
                Activity::Describing | Activity::LookingUp => is_among(&failure.table, &altered),
            };
            if !is_void {
                self.fail(log, failure).await?;
            }
        }
        Ok(())
    }

    /// Small tables share their batches, so that the sink prepares their topics or tables together.
    async fn send_small_tables(
        &mut self,
        log: &mut L,
        chunks: Vec<(Cursor<R::Details>, Batch)>,
        finished: &mut Vec<(Purpose, TableName)>,
    ) -> Result<()> {
        let mut shared = Batch::default();
        for (cursor, batch) in chunks {
            let fill = self.fill_of(Purpose::Copy, &cursor.job.table.schema.name);
            if self.move_cursor(log, cursor, finished).is_none() || batch.changes.is_empty() {
                continue;
            }
            if let Some(fill) = fill {
                log.fill(fill, &batch).await?;
            }
            shared.append(&batch);
            if shared.size() >= self.largest_chunk(log).bytes {
                send_rows(log, std::mem::take(&mut shared)).await?;
            }
        }
        if shared.is_empty() {
            return Ok(());
        }
        send_rows(log, shared).await
    }

    /// This method returns the range that the chunk has covered, unless its read no longer awaits it. The chunk's rows
    /// must be in the next batch that is sent.
    fn move_cursor(
        &mut self,
        log: &mut L,
        Cursor { job, next, rows, bytes }: Cursor<R::Details>,
        finished: &mut Vec<(Purpose, TableName)>,
    ) -> Option<String> {
        let purpose = job.purpose;
        let name = &job.table.schema.name;
        self.schedule.resume(name, &log.sender().task.progress);
        if let (Some(open), Some(row_bytes)) = (self.tables.get_mut(name), bytes.checked_div(rows)) {
            open.row_bytes = Some(row_bytes);
        }
        let progress = progress_of(&mut self.schedule, log, purpose, name)?;
        let index = progress.ranges.iter().position(|range| *range == job.range)?;
        let range = KeyRange {
            upto: next.clone().unwrap_or(job.range.upto),
            after: job.range.after,
        };
        let range = serde_json::json!(NamedRange {
            key: progress.key.clone(),
            range
        })
        .to_string();
        progress.rows += rows as u64;
        match next {
            Some(after) => progress.ranges[index].after = after,
            None => drop(progress.ranges.remove(index)),
        }
        if progress.ranges.is_empty() {
            finished.push((purpose, name.clone()));
        }
        Some(range)
    }

    /// This method sends the rows of the table's oldest moved keys. Keys that have moved during this round stay listed.
    async fn send_moved_rows(&mut self, log: &mut L, name: &TableName, count: usize, rows: Batch) -> Result<()> {
        let Some(progress) = log.state_mut().table_mut(name) else {
            return Ok(());
        };
        if let Some(keys) = progress.moved.as_mut().and_then(|moved| moved.keys.as_mut()) {
            keys.drain(..count.min(keys.len()));
            if keys.is_empty() {
                progress.moved = None;
            }
        }
        let fill = self.fill_of(Purpose::Copy, name);
        deliver(log, Purpose::Copy, fill, rows, String::new()).await
    }

    async fn send_definition(&mut self, log: &mut L, name: &TableName) -> Result<()> {
        log.state_mut().undefined.remove(name);
        self.schedule.resume(name, &log.sender().task.progress);
        let batch = match self.tables.get(name) {
            Some(open) => Batch::of_event(SchemaChange::Defined(open.table.schema.clone())),
            None => Batch::default(),
        };
        log.send(batch).await
    }

    /// This method ends a scan or a fill.
    async fn finish_read(&mut self, log: &mut L, purpose: Purpose, name: &TableName) -> Result<()> {
        // A scan that was ended during this round has had its answer.
        if self.schedule.remove(purpose, name).is_none() {
            return Ok(());
        }
        match self.fill_of(purpose, name) {
            Some(fill) => {
                tracing::info!("indexed table {name} for its cascades");
                log.end_fill(name, fill);
            }
            None if purpose == Purpose::Fill => log.give_up(name),
            None => {}
        }
        // Only now has the log shown that the definition is not ahead of it.
        let schema = self.tables.get(name).map(|open| open.table.schema.clone());
        end_scan(log, purpose, schema.map_or(ScanEnd::NoSuchTable, ScanEnd::Done)).await
    }

    /// This method ends a copy whose ranges are all read, unless the sink may still lack one of its rows.
    async fn finish_copy(&mut self, log: &mut L, name: &TableName, end: LogOffset) -> Result<()> {
        let fill = self.fill_of(Purpose::Copy, name);
        // Only now has the log shown that the definition is not ahead of it.
        let schema = self.tables.get(name).map(|open| open.table.schema.clone());
        let is_keyless = schema.as_ref().is_some_and(|schema| schema.key.is_empty());
        let Some(index) = log.state().tables.iter().position(|table| table.name == *name) else {
            return Ok(());
        };
        let progress = &mut log.state_mut().tables[index];
        let replaces = progress.replacing.is_some();
        let is_partial = progress.condition.is_some();
        if schema.is_some()
            && let Some(moved) = &progress.moved
        {
            if moved.keys.is_none() {
                // Without a key's signature, the next round reads the table from its start.
                progress.key = None;
            }
            self.schedule.pause_until(name, end);
            return Ok(());
        }
        // Rows that reading ahead has left to the log must have come before the copy counts as whole.
        if (replaces || fill.is_some())
            && !is_keyless
            && let Some(open) = self.tables.get_mut(name)
        {
            let read_at = *open.read_at.get_or_insert(end);
            if log.offset() < read_at {
                self.schedule.pause_until(name, read_at);
                return Ok(());
            }
        }
        self.tables.remove(name);
        self.schedule.resume(name, &log.sender().task.progress);
        if let Some(fill) = fill {
            log.end_fill(name, fill);
        }
        let requirements = log.sender().task.requirements.clone();
        let may_have_repeated = log.state_mut().repeating.remove(name);
        // A sink that gets every record at least once may have any row twice anyway.
        if may_have_repeated && is_keyless && !requirements.stored_start {
            let event = ControlEvent::Unlogged {
                table: name.clone(),
                cause: Cause::Repeated,
                columns: Vec::new(),
            };
            log.send(Batch::of_event(event)).await?;
        }
        if requirements.definitions != Definitions::Never
            && !is_partial
            && let Some(schema) = schema
        {
            log.send(Batch::of_event(SchemaChange::Defined(schema))).await?;
        }
        tracing::info!(
            "copied {}table {name}",
            if is_partial { "the chosen rows of " } else { "" }
        );
        self.done.tables_done += 1;
        self.done.rows_done += log.state_mut().tables.remove(index).rows;
        let last = if replaces {
            Batch::of_event(ControlEvent::CopyFinished(name.clone()))
        } else {
            Batch::default()
        };
        log.send(last).await
    }

    /// The server answers, so the trouble is this table's own, and the others go on.
    async fn fail(
        &mut self,
        log: &mut L,
        Failure {
            activity,
            table: name,
            error,
        }: Failure,
    ) -> Result<()> {
        match activity {
            Activity::Reading(purpose @ Purpose::Scan(_)) => {
                self.schedule.remove(purpose, &name);
                return end_scan(log, purpose, ScanEnd::Failed(error)).await;
            }
            Activity::Reading(Purpose::Copy) if error.is_fatal() => {
                if partial::condition_of(log, Purpose::Copy, &name).is_some() {
                    self.tables.remove(&name);
                    return partial::give_up(log, &name, error).await;
                }
                log.state_mut().tables.retain(|table| table.name != name);
                return log
                    .send(Batch::of_event(ControlEvent::Refused {
                        table: name,
                        why: error,
                    }))
                    .await;
            }
            Activity::Describing if error.is_fatal() => {
                // The table's next rows will show its columns.
                log.state_mut().undefined.remove(&name);
            }
            Activity::Reading(Purpose::Fill) | Activity::LookingUp if error.is_fatal() => log.give_up(&name),
            _ => {}
        }
        let failures = self
            .schedule
            .pause_after_failure(&name, error, &log.sender().task.progress);
        if matches!(activity, Activity::LookingUp) && failures >= MOST_FAILED_LOOKUPS {
            log.give_up(&name);
        }
        Ok(())
    }
}

/// This function returns the tables whose copy a request has begun again since the round was planned.
fn restarted_tables(planned: Vec<TableCopy>, present: &[TableCopy]) -> HashSet<TableName> {
    let restarted = planned
        .into_iter()
        .filter(|planned| !present.iter().any(|table| table.has_cursor_of(planned)));
    restarted.map(|table| table.name).collect()
}
