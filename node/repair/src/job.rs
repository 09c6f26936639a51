//! A job repairs one table of one task. It asks the stage for whatever must keep its place in the stream.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use bytes::{Buf, BufMut};
use tailrace_change::{Cause, Divergence, Error, Result, ScanEnd, TableName, TableSchema};
use tailrace_connector::{Locator, Reservation, ScanExtent, SinkReader};
use tailrace_spill::disk_failed;
use tailrace_spill::sorter::{OrderedFile, OrderedWriter, Sorted, Sorter};
use tailrace_supervision::{Backoff, catching};
use tokio::sync::{mpsc, oneshot, watch};

use crate::compare::{Difference, SourceRows};
use crate::digest::{Detail, get_locator, put_locator};
use crate::doubts::{Doubts, Verdict};
use crate::policy::{Corrections, Counts, Outcome, RepairCase, SecondCopy};
use crate::shared_read::{PartView, Participant, SCANS, interrupted};
use crate::sink_index::SinkIndex;
use crate::stage::StageSetup;
use crate::stream_deadline::StreamDeadline;

const RETRY: Backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(30));
/// A repair that was held back for now, as during a reload, is tried again after these pauses.
const RECHECK: Backoff = Backoff::new(Duration::from_secs(5), Duration::from_secs(600));
/// After this many failures in a row the table is diverged, and the repair is still tried again.
const MOST_FAILURES: u32 = 10;
/// One scan reads again at most this many ranges, or about as many as hold this many keys to send.
const RANGES_AT_ONCE: usize = 64;
const KEYS_AT_ONCE: usize = 50_000;
const DELETES_AT_ONCE: usize = 5000;

/// A job tells the stage with this what to do with the rows of a scan.
pub enum ScanConsumer {
    Ignore,
    Digest(Box<Digests>),
    /// The stage sends and counts so many rows with each of these keys, or with `None` all. It counts each key down.
    Send {
        keys: Option<HashMap<u128, u64>>,
        sent: u64,
    },
}

pub struct Digests {
    pub rows: SourceRows,
    /// This file holds the range of each chunk under its number.
    pub ranges: OrderedWriter,
    pub chunks: u32,
}

pub enum Request {
    /// The stage records touched keys from now on, and answers once the sink holds all that came before.
    Track {
        table: Arc<TableSchema>,
        part: PartView,
        durable: oneshot::Sender<()>,
    },
    StopTracking,
    /// The stage answers only if it has recorded every touched key so far.
    Check(oneshot::Sender<()>),
    Scan {
        extent: ScanExtent,
        rows: ScanConsumer,
        ended: oneshot::Sender<(ScanEnd, ScanConsumer)>,
    },
    /// The answer is how many of the rows were still untouched.
    Delete {
        rows: Vec<(u128, Vec<u8>)>,
        memory: Reservation,
        sent: oneshot::Sender<u64>,
    },
    Truncate,
    Conclude(Outcome),
}

pub struct Job {
    pub id: u64,
    pub case: RepairCase,
    /// DDL may have changed these columns. The names are in lower case.
    pub columns: BTreeSet<String>,
    pub setup: Arc<StageSetup>,
    /// It needs no bound, since a job waits for the answer to each request that holds anything.
    pub requests: mpsc::UnboundedSender<(u64, Request)>,
}

/// An attempt ends early for one of these reasons.
enum Interruption {
    /// DDL or a partial change came between, which is no failure.
    Void,
    NoSuchTable,
    Failed(Error),
}

impl From<Error> for Interruption {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

type Step<T> = Result<T, Interruption>;

/// A comparison leaves its differences on disk.
struct Differences {
    counts: Counts,
    /// The rows to send are sorted by chunk and hash. The value says whether the row is missing, and how often.
    reads: Sorted,
    /// The rows to delete are sorted by locator.
    deletes: Sorted,
}

async fn built(index: &mut watch::Receiver<Option<Result<Arc<SinkIndex>>>>) -> Result<Arc<SinkIndex>> {
    let announced = index.wait_for(Option::is_some).await;
    announced.ok().and_then(|built| built.clone()).ok_or_else(interrupted)?
}

fn same_names_as(other: TableName) -> String {
    format!("its records have the same names as those of table {other}")
}

impl Job {
    pub async fn run(self) {
        let mut retry = RETRY;
        let mut recheck = RECHECK;
        let mut failures = 0;
        let mut doubts = Doubts::default();
        let mut deadline = StreamDeadline::default();
        loop {
            let attempt = catching(self.attempt(&mut doubts, &mut deadline)).await;
            let attempt = attempt.unwrap_or_else(|| Err(Interruption::Failed(interrupted())));
            self.request(Request::StopTracking);
            let outcome = match attempt {
                Ok(outcome) => Some(outcome),
                Err(Interruption::Void) => None,
                Err(Interruption::NoSuchTable) => Some(Outcome::Dropped),
                Err(Interruption::Failed(error)) => {
                    failures += 1;
                    self.outcome_of_failure(error, failures)
                }
            };
            let pause = match outcome {
                None => retry.next_pause(),
                Some(outcome @ Outcome::HeldBackForNow(_)) => {
                    self.request(Request::Conclude(outcome));
                    recheck.next_pause()
                }
                Some(outcome) => return self.request(Request::Conclude(outcome)),
            };
            tokio::time::sleep(pause).await;
        }
    }

    fn outcome_of_failure(&self, error: Error, failures: u32) -> Option<Outcome> {
        let table = &self.case.table;
        if failures == 1 {
            tracing::warn!("cannot repair table {table}: {error}. {}", error.fix);
        }
        let fix = format!(
            "{} The repair is tried again, and at once by `tailrace copy PIPELINE {table}`.",
            error.fix
        );
        let obstacle = Divergence {
            cause: format!("its repair fails: {error}"),
            fix,
        };
        (error.is_fatal() || failures >= MOST_FAILURES).then_some(Outcome::HeldBackForNow(obstacle))
    }

    fn request(&self, request: Request) {
        // Without the stage this job is about to be aborted.
        let _ = self.requests.send((self.id, request));
    }

    async fn ask<T>(&self, request: impl FnOnce(oneshot::Sender<T>) -> Request) -> Step<T> {
        let (reply, answer) = oneshot::channel();
        self.request(request(reply));
        answer.await.map_err(|_| Interruption::Void)
    }

    async fn scan(&self, extent: ScanExtent, rows: ScanConsumer) -> Step<(Arc<TableSchema>, ScanConsumer)> {
        match self.ask(|ended| Request::Scan { extent, rows, ended }).await? {
            (ScanEnd::Done(table), rows) => Ok((table, rows)),
            (ScanEnd::NoSuchTable, _) => Err(Interruption::NoSuchTable),
            (ScanEnd::Void, _) => Err(Interruption::Void),
            (ScanEnd::Failed(error), _) => Err(error.into()),
        }
    }

    /// This method runs a scan that must find the table defined as it was.
    async fn scan_same(&self, table: &TableSchema, extent: ScanExtent, rows: ScanConsumer) -> Step<ScanConsumer> {
        let (found, rows) = self.scan(extent, rows).await?;
        if (&found.columns, &found.key) == (&table.columns, &table.key) {
            Ok(rows)
        } else {
            Err(Interruption::Void)
        }
    }

    async fn attempt(&self, doubts: &mut Doubts, deadline: &mut StreamDeadline) -> Step<Outcome> {
        let table = match self.scan(ScanExtent::Definition, ScanConsumer::Ignore).await {
            // A copy of a dropped table is how the operator has its rows deleted.
            Err(Interruption::NoSuchTable) if self.case.is_asked_for() => {
                TableSchema::new(self.case.table.clone(), Vec::new(), Vec::new())
            }
            scanned => scanned?.0,
        };
        let key = Vec::from_iter(table.key.iter().map(|column| table.columns[*column].name.clone()));
        let Some(shared_reads) = &self.setup.shared_reads else {
            return self.copy_again(&key, "it cannot be read back or be told of them").await;
        };
        if let Some(why) = self.reason_not_to_read(&*shared_reads.reader, &key).await? {
            return self.copy_again(&key, &why).await;
        }
        let is_stream = shared_reads.reader.is_stream();
        let may_copy = is_stream && self.case_for(&key).second_copy(!key.is_empty(), "").outcome == Outcome::Equal;
        let own_part = self.setup.part(&table)?;
        let owned = own_part.owned.clone();
        let joining = shared_reads.join(own_part);
        let Participant { part, ready, mut index } = match deadline.wait_for(may_copy, joining).await? {
            Ok(participant) => participant,
            Err(why) => return self.copy_again(&key, &why).await,
        };
        let projection = part.view.projection(part.number)?.clone();
        if let Some(gap) = projection.gap.clone().or_else(|| part.view.incomplete(part.number)) {
            drop((ready, index));
            return self.copy_again(&projection.key, &gap.cause).await;
        }
        self.ask(|durable| Request::Track {
            table: table.clone(),
            part: part.clone(),
            durable,
        })
        .await?;
        ready.send(()).map_err(|_| interrupted())?;
        drop(ready);

        // A stream may take hours to read, in which other repairs must get their turns to scan.
        if is_stream {
            let given_up = deadline.wait_for(may_copy, built(&mut index)).await?.err();
            if let Some(why) = given_up.or_else(|| Some(part.view.incomplete(part.number)?.cause)) {
                drop(index);
                self.request(Request::StopTracking);
                return self.copy_again(&projection.key, &why).await;
            }
            *deadline = StreamDeadline::Lifted;
        }

        let _turn = SCANS.acquire().await;
        let name = &table.name;
        tracing::info!("repairing table {name}");
        let digests = self.digest_source(&table).await?;
        let sink_index = built(&mut index).await?;
        drop(index);
        owned.map_or(Ok(()), |owned| owned.require_no_doubts())?;
        let is_counted = projection.key.is_empty() && self.case.requirements.replicates;
        doubts.begin(&table, part.number);
        let differences = self.compare(digests.rows, &sink_index, &part, is_counted.then_some(&mut *doubts))?;
        drop(sink_index);
        self.ask(Request::Check).await?;

        let corrections = self
            .case_for(&projection.key)
            .corrections(!projection.key.is_empty(), differences.counts);
        let ranges = digests.ranges.finish()?;
        let reads = self
            .send_reads(&table, &part, differences.reads, ranges, &corrections)
            .await?;
        let deletes = if corrections.deletes {
            self.send_deletes(differences.deletes, &part).await?
        } else {
            0
        };
        if part.touched.may_hide_difference(part.number) {
            tracing::info!("comparing table {name} again, since a row that differed was changed only in part");
            return Err(Interruption::Void);
        }
        tracing::info!("repaired table {name}: sent {reads} rows and {deletes} deletes");
        if is_counted && corrections.outcome == Outcome::Equal {
            self.ask(Request::Check).await?;
            match doubts.end(&table, &part)? {
                Verdict::NoDoubt => {}
                Verdict::Shrinking => return Err(Interruption::Void),
                Verdict::Stuck => return Ok(self.case.was_written_meanwhile()),
            }
        }
        Ok(corrections.outcome)
    }

    /// A stream is read back only where that is safe and saves something.
    async fn reason_not_to_read(&self, reader: &dyn SinkReader, key: &[String]) -> Result<Option<String>> {
        if !reader.is_stream() {
            return Ok(None);
        }
        if self.case_for(key).prefers_second_copy(!key.is_empty()) {
            return Ok(Some("its rows are replaced as a whole".into()));
        }
        // The other table's rows would pass for extra ones of this table, and be deleted.
        Ok(self.setup.namesake(&self.case.table).await?.map(same_names_as))
    }

    async fn digest_source(&self, table: &TableSchema) -> Step<Box<Digests>> {
        let folder = &self.setup.task.spill_dir;
        let rows = SourceRows::new(folder, Detail::None);
        let digests = Box::new(Digests {
            rows,
            ranges: OrderedWriter::new(folder)?,
            chunks: 0,
        });
        let is_dropped = table.columns.is_empty();
        if is_dropped {
            return Ok(digests);
        }
        match self
            .scan_same(table, ScanExtent::Whole, ScanConsumer::Digest(digests))
            .await?
        {
            ScanConsumer::Digest(digests) => Ok(digests),
            ScanConsumer::Ignore | ScanConsumer::Send { .. } => Err(Interruption::Void),
        }
    }

    /// New values in a key's columns are new keys.
    fn case_for(&self, key: &[String]) -> RepairCase {
        let mut case = self.case.clone();
        if key.iter().any(|column| self.columns.contains(&column.to_lowercase())) {
            case.causes.insert(Cause::NewKeys);
        }
        case
    }

    async fn copy_again(&self, key: &[String], why: &str) -> Step<Outcome> {
        let (case, is_keyed) = (self.case_for(key), !key.is_empty());
        let mut second_copy = case.second_copy(is_keyed, why);
        if second_copy.truncates
            && let Some(other) = self.setup.namesake(&case.table).await?
        {
            second_copy = case.without_truncates().second_copy(is_keyed, &same_names_as(other));
        }
        let SecondCopy {
            truncates,
            copies,
            outcome,
        } = second_copy;
        if copies {
            let _turn = SCANS.acquire().await;
            tracing::info!("copying table {} again, since {why}", self.case.table);
            if truncates {
                self.request(Request::Truncate);
            }
            self.scan(ScanExtent::Whole, ScanConsumer::Send { keys: None, sent: 0 })
                .await?;
        }
        Ok(outcome)
    }

    fn compare(
        &self,
        rows: SourceRows,
        index: &SinkIndex,
        part: &PartView,
        mut doubts: Option<&mut Doubts>,
    ) -> Result<Differences> {
        let folder = &self.setup.task.spill_dir;
        let mut reads = Sorter::new(folder);
        let mut deletes = Sorter::new(folder);
        let mut counts = Counts::default();
        let (mut key, mut value) = (Vec::new(), Vec::new());
        rows.compare(index, [part.number].into_iter(), &mut |_, comparison| {
            let difference = comparison.difference;
            if let Some(doubts) = &mut doubts
                && (difference != Difference::None || part.touched.contains(part.number, comparison.hash)?)
            {
                doubts.suspect(comparison.hash);
            }
            if difference != Difference::None && part.touched.excuses(part.number, comparison.hash)? {
                counts.touched += if difference == Difference::Missing {
                    0
                } else {
                    comparison.rows
                };
                return Ok(());
            }
            counts.add(difference, comparison.rows);
            key.clear();
            match difference {
                Difference::Missing | Difference::Different => {
                    key.put_u32(comparison.chunk);
                    key.put_u128(comparison.hash);
                    value.clear();
                    value.put_u8((difference == Difference::Missing).into());
                    value.put_u64(comparison.rows);
                    reads.insert(&key, &value)
                }
                Difference::Extra | Difference::Surplus => {
                    put_locator(&mut key, comparison.stored.0);
                    key.put_u128(comparison.hash);
                    value.clear();
                    value.put_u32(comparison.stored.1);
                    value.put_u64(comparison.rows);
                    deletes.insert(&key, &value)
                }
                Difference::None | Difference::NotUnique | Difference::Overwritten => Ok(()),
            }
        })?;
        Ok(Differences {
            counts,
            reads: reads.finish()?,
            deletes: deletes.finish()?,
        })
    }

    /// This method reads again only the ranges that hold a row to send, so that each is sent as it is by then.
    async fn send_reads(
        &self,
        table: &TableSchema,
        part: &PartView,
        mut reads: Sorted,
        mut ranges: OrderedFile,
        corrections: &Corrections,
    ) -> Step<u64> {
        let mut total = 0;
        loop {
            let mut keys = HashMap::new();
            let mut chosen = Vec::new();
            let mut last_chunk = None;
            while let Some((mut key, mut value)) = reads.current() {
                let (chunk, hash) = (key.get_u32(), key.get_u128());
                let (is_missing, rows) = (value.get_u8() == 1, value.get_u64());
                let is_wanted = if is_missing {
                    corrections.sends_missing
                } else {
                    corrections.sends_different
                };
                if is_wanted && last_chunk != Some(chunk) {
                    if chosen.len() >= RANGES_AT_ONCE || keys.len() >= KEYS_AT_ONCE {
                        break;
                    }
                    let found = ranges.move_on_key_equal_to(chunk.to_be_bytes()).map_err(disk_failed)?;
                    chosen.extend(found.map(|(_, range)| String::from_utf8_lossy(range).into_owned()));
                    last_chunk = Some(chunk);
                }
                if is_wanted {
                    keys.insert(hash, rows);
                }
                reads.advance()?;
            }
            if chosen.is_empty() {
                return Ok(total);
            }
            let rows = ScanConsumer::Send {
                keys: Some(keys),
                sent: 0,
            };
            // A table without a key has no ranges.
            let extent = if table.key.is_empty() {
                ScanExtent::Whole
            } else {
                ScanExtent::Ranges(chosen)
            };
            if let ScanConsumer::Send { keys, sent } = self.scan_same(table, extent, rows).await? {
                total += sent;
                // A scan leaves out the rows that the log changes meanwhile, and such a change may have been partial.
                for (unsent, _) in keys.into_iter().flatten().filter(|(_, rows)| *rows > 0) {
                    part.touched.excuses(part.number, unsent)?;
                }
            }
        }
    }

    async fn send_deletes(&self, mut deletes: Sorted, part: &PartView) -> Step<u64> {
        let task = &self.setup.task;
        let mut total = 0;
        while deletes.current().is_some() {
            let most_rows = DELETES_AT_ONCE.min(task.batch_rows());
            let mut locators = Vec::<Locator>::new();
            let mut found = Vec::new();
            let mut bytes = 0;
            while let Some((mut key, mut value)) = deletes.current()
                && locators.len() < most_rows
                && bytes < task.batch_bytes() * 4
            {
                locators.push(get_locator(&mut key));
                bytes += value.get_u32() as usize;
                found.push((key.get_u128(), value.get_u64()));
                deletes.advance()?;
            }
            let deletions = part.view.deletions(part.number, &locators).await?;
            let each = found
                .into_iter()
                .zip(deletions)
                .filter_map(|((hash, copies), row)| Some((hash, row?, copies)));
            let mut each = each.flat_map(|(hash, row, copies)| std::iter::repeat_n((hash, row), copies as usize));
            loop {
                let rows: Vec<_> = each.by_ref().take(most_rows).collect();
                if rows.is_empty() {
                    break;
                }
                let memory = task
                    .admit(rows.len(), rows.iter().map(|(_, row)| row.len()).sum())
                    .await;
                total += self.ask(|sent| Request::Delete { rows, memory, sent }).await?;
            }
        }
        Ok(total)
    }
}
