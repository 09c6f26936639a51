//! This module lets a copy go on while the log is far behind, as under limits that the source's writes exceed.
//!
//! A round cannot then wait for the log to reach its end. So a second reader runs ahead, sends nothing, and records which
//! keys change. A copied row whose key does not change between the task's position and that end had the same value all
//! along, so it can be sent at once. Any other will be sent whole by the log. A partial update does not send its row
//! whole, so its table waits for the log, as after DDL.

use std::collections::{BTreeSet, HashMap};
use std::convert::Infallible;
use std::sync::Arc;

use tailrace_change::{Batch, Error, ErrorKind, Result, TableName, TableSchema};
use tailrace_connector::{BatchSender, MemoryPool, PendingBatch, Requirements, TaskContext, TaskSettings};
use tailrace_spill::SpillMap;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::JoinSet;
use xxhash_rust::xxh3::xxh3_64;

use crate::key::{digest, has_ambiguous_key};
use crate::{ChangeLog, LogOffset};

const MEMORY: usize = 2 << 20;

struct Request {
    chunks: Vec<Batch>,
    /// The last transaction that the task has sent has this rank.
    rank: u64,
    end: LogOffset,
    reply: oneshot::Sender<Reply>,
}

pub(crate) struct Reply {
    /// The chunks lack the rows that the log will send.
    pub chunks: Vec<Batch>,
    /// DDL has named these tables. Each comes with an offset after the last such statement.
    pub altered: HashMap<TableName, LogOffset>,
    /// These tables have no key, and the log changes them before their copy.
    pub repeating: BTreeSet<TableName>,
}

/// This is the handle of a second reader of the log, which stops when the handle is dropped.
pub struct ReadAhead {
    requests: mpsc::Sender<Request>,
    task: JoinSet<Result<Infallible>>,
}

impl ReadAhead {
    /// This function runs `read` in a task of its own. It must open a log at the present position that sends to the
    /// given sender, and pass that log to [`ReadAheadWorker::serve`].
    pub fn spawn<F>(task: &TaskContext, read: impl FnOnce(BatchSender, ReadAheadWorker) -> F + Send + 'static) -> Self
    where
        F: Future<Output = Result<Infallible>> + Send + 'static,
    {
        let settings = TaskSettings {
            skips: task.task_settings.borrow().skips.clone(),
            ..TaskSettings::default()
        };
        let context = TaskContext {
            task_settings: watch::channel(settings).1,
            requirements: Arc::new(Requirements {
                events_only: true,
                ..Requirements::default()
            }),
            cluster: String::new(),
            is_owner: false,
            is_transient: false,
            follows_cascades: false,
            schema_provider: None,
            progress: Arc::default(),
            memory: MemoryPool::new(MEMORY).share(),
            throttles: Default::default(),
            connecting: task.connecting.clone(),
            spill_dir: task.spill_dir.clone(),
        };
        let (requests, received) = mpsc::channel(1);
        let mut task = JoinSet::new();
        task.spawn(tailrace_supervision::contained(async move {
            let ranks = SpillMap::new(&context.spill_dir)?;
            let (sender, batches) = BatchSender::new(Arc::new(context));
            read(
                sender,
                ReadAheadWorker {
                    requests: received,
                    batches,
                    ranks,
                },
            )
            .await
        }));
        Self { requests, task }
    }

    /// This method reads the log up to `end`, and takes from the chunks the rows that it changes after the transaction
    /// of `rank`.
    pub(crate) async fn filter(&mut self, chunks: Vec<Batch>, rank: u64, end: LogOffset) -> Result<Reply> {
        let (reply, replied) = oneshot::channel();
        if self
            .requests
            .send(Request {
                chunks,
                rank,
                end,
                reply,
            })
            .await
            .is_ok()
            && let Ok(reply) = replied.await
        {
            return Ok(reply);
        }
        match self.task.join_next().await {
            Some(Ok(Err(error))) => Err(error),
            _ => Err(stopped()),
        }
    }

    /// This method fails if DDL names the table between the task's position and `end`.
    pub(crate) async fn require_unaltered(mut self, table: &TableName, end: LogOffset) -> Result<()> {
        let reply = self.filter(Vec::new(), 0, end).await?;
        if reply.altered.keys().any(|altered| altered.covers(table)) {
            let fix = "It is read once the log has come as far.";
            return Err(Error::new(
                ErrorKind::Interrupted,
                "DDL has changed it ahead of the log",
                fix,
            ));
        }
        Ok(())
    }
}

fn stopped() -> Error {
    Error::of(
        ErrorKind::Interrupted,
        "the reader that runs ahead of the copy has stopped",
    )
}

pub struct ReadAheadWorker {
    requests: mpsc::Receiver<Request>,
    batches: mpsc::Receiver<PendingBatch>,
    /// Each key has the rank of the last transaction that changed it.
    ranks: SpillMap,
}

impl ReadAheadWorker {
    /// This method answers the copy's requests from this log, until either fails.
    pub async fn serve(mut self, log: &mut impl ChangeLog) -> Result<Infallible> {
        log.window().open_ahead();
        let mut altered = HashMap::new();
        loop {
            let Request {
                mut chunks,
                rank,
                end,
                reply,
            } = self.requests.recv().await.ok_or_else(stopped)?;
            let mut reading = Box::pin(read_up_to(log, end, &mut altered));
            loop {
                tokio::select! {
                    read = &mut reading => break read?,
                    Some(pending) = self.batches.recv() => self.record(pending)?,
                }
            }
            drop(reading);
            while let Ok(pending) = self.batches.try_recv() {
                self.record(pending)?;
            }
            for chunk in &mut chunks {
                self.drop_rows_changed_after(rank, chunk)?;
            }
            let repeating = std::mem::take(&mut log.state_mut().repeating);
            // The task has ended if nobody listens.
            let _ = reply.send(Reply {
                chunks,
                altered: altered.clone(),
                repeating,
            });
        }
    }

    fn record(&mut self, PendingBatch { batch, ack }: PendingBatch) -> Result<()> {
        self.ranks
            .write(keys(&batch).map(|(key, rank)| (key, Some(rank.to_be_bytes().to_vec()))))?;
        ack.complete();
        Ok(())
    }

    fn drop_rows_changed_after(&mut self, rank: u64, chunk: &mut Batch) -> Result<()> {
        let keys: Vec<_> = keys(chunk).map(|(key, _)| key).collect();
        let last_ranks: Vec<_> = self.ranks.edit(|map| keys.iter().map(|key| map.get(key)).collect())?;
        let mut is_current = last_ranks
            .into_iter()
            .map(|last| last.is_none_or(|last| *last <= rank.to_be_bytes()[..]));
        chunk.changes.retain(|_| is_current.next() == Some(true));
        Ok(())
    }
}

async fn read_up_to(
    log: &mut impl ChangeLog,
    end: LogOffset,
    altered: &mut HashMap<TableName, LogOffset>,
) -> Result<()> {
    while log.offset() < end {
        log.advance(None).await?;
        for name in log.window().take_altered() {
            altered.insert(name, log.offset());
        }
    }
    log.flush().await
}

/// This function returns the table and key of each image, with its transaction's rank.
fn keys(batch: &Batch) -> impl Iterator<Item = (Vec<u8>, u64)> {
    let describe = |table: &Arc<TableSchema>| (has_ambiguous_key(table), xxh3_64(table.name.to_string().as_bytes()));
    let tables: Vec<_> = batch.tables.iter().map(describe).collect();
    let mut buffer = Vec::new();
    let images = batch
        .changes
        .iter()
        .flat_map(|it| [batch.before(it), batch.after(it)].map(|row| Some(it).zip(row)));
    images.flatten().map(move |(change, row)| {
        let (is_ambiguous, table) = tables[change.table as usize];
        let key = digest(row, batch.table(change), is_ambiguous, &mut buffer);
        let entry = [&table.to_be_bytes()[..], &key.to_be_bytes()].concat();
        (entry, batch.origins[change.origin as usize].rank)
    })
}
