//! Lets a copy go on while the log is far behind, as under limits that the source's writes exceed.
//!
//! A round cannot then wait for the log to reach its end. So a second reader runs ahead, sends nothing, and notes which
//! keys change. A copied row whose key does not change between the task's position and that end had the same value all
//! along, so it can be sent at once. Any other will be sent whole by the log.

use std::collections::{BTreeSet, HashMap};
use std::convert::Infallible;
use std::sync::Arc;

use tailrace_change::{Batch, Error, Result, TableName};

use tailrace_connector::{BatchSender, MemoryPool, PendingBatch, Requirements, TaskContext, TaskSettings};

use tailrace_spill::SpillMap;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::JoinSet;
use xxhash_rust::xxh3::xxh3_64;

use super::window::{digest, has_ambiguous_key};
use crate::binlog::BinlogReader;
use crate::cascade::Cascades;
use crate::executed_set::BinlogPosition;
use crate::position::Position;
use crate::server::{Flavor, Host, Server, binlog_end};

const MEMORY: usize = 2 << 20;

struct Question {
    chunks: Vec<Batch>,
    /// The rank of the last transaction that the task has sent.
    rank: u64,
    end: BinlogPosition,
    answer: oneshot::Sender<Answer>,
}

pub struct Answer {
    /// The chunks, less the rows that the log will send.
    pub chunks: Vec<Batch>,
    /// The tables that DDL has named, each with a place after the last such statement.
    pub altered: HashMap<TableName, BinlogPosition>,
    /// The tables without a key that the log changes before their copy.
    pub repeating: BTreeSet<TableName>,
}

pub struct Scout {
    questions: mpsc::Sender<Question>,
    task: JoinSet<Result<Infallible>>,
}

impl Scout {
    pub fn start(host: Host, position: Position, context: &TaskContext) -> Self {
        let context = TaskContext {
            task_settings: watch::channel(TaskSettings::default()).1,
            requirements: Requirements { events_only: true, ..Requirements::default() },
            follows_cascades: false,
            schema_provider: None,
            progress: Arc::default(),
            memory: MemoryPool::new(MEMORY).share(),
            throttles: Default::default(),
            connecting: context.connecting.clone(),
            spill_dir: context.spill_dir.clone(),
        };
        let (mut task, (questions, asked)) = (JoinSet::new(), mpsc::channel(1));
        task.spawn(tailrace_supervision::contained(read_ahead(host, position, context, asked)));
        Self { questions, task }
    }

    pub async fn filter(&mut self, chunks: Vec<Batch>, rank: u64, end: BinlogPosition) -> Result<Answer> {
        let (answer, answered) = oneshot::channel();
        if self.questions.send(Question { chunks, rank, end, answer }).await.is_ok()
            && let Ok(answer) = answered.await
        {
            return Ok(answer);
        }
        match self.task.join_next().await {
            Some(Ok(Err(error))) => Err(error),
            _ => Err(stopped()),
        }
    }
}

impl Scout {
    /// Fails if DDL names the table between the task's position and where the binlog ends now.
    pub async fn require_unaltered(mut self, host: &Host, flavor: Flavor, table: &TableName) -> Result<()> {
        let end = binlog_end(&mut host.connect().await?, flavor).await?;
        let altered = self.filter(Vec::new(), 0, end).await?.altered.into_keys().collect();
        if super::is_among(table, &altered) {
            return Err(Error::passing(
                "DDL has changed it ahead of the log",
                "It is read once the log has come as far.",
            ));
        }
        Ok(())
    }
}

fn stopped() -> Error {
    Error::passing("the reader that runs ahead of the copy has stopped", "The task restarts from its checkpoint.")
}

async fn read_ahead(
    host: Host,
    position: Position,
    context: TaskContext,
    mut questions: mpsc::Receiver<Question>,
) -> Result<Infallible> {
    let mut ranks = SpillMap::new(&context.spill_dir)?;
    let (sender, mut batches) = BatchSender::new(Arc::new(context));
    let (goal, mut cascades) = (position.executed_set.clone(), Cascades::default());
    let position = Position { cascades: BTreeSet::new(), ..position };
    let seen = watch::Sender::new(goal.clone());
    let mut reader =
        BinlogReader::start(Server::probe(host).await?, position, goal, &sender, &mut cascades, seen).await?;
    reader.window.is_open = true;
    let mut altered = HashMap::new();
    loop {
        let Question { mut chunks, rank, end, answer } = questions.recv().await.ok_or_else(stopped)?;
        let reading = async {
            while !reader.log_position().has_reached(&end) {
                reader.advance().await?;
                altered
                    .extend(reader.window.take_altered().into_iter().map(|name| (name, reader.log_position().clone())));
            }
            reader.flush_changes().await
        };
        let mut reading = Box::pin(reading);
        loop {
            tokio::select! {
                read = &mut reading => break read?,
                Some(pending) = batches.recv() => note(&mut ranks, pending)?,
            }
        }
        drop(reading);
        while let Ok(pending) = batches.try_recv() {
            note(&mut ranks, pending)?;
        }
        for chunk in &mut chunks {
            let keys: Vec<_> = keys(chunk).map(|(key, _)| key).collect();
            let last: Vec<_> = ranks.edit(|map| keys.iter().map(|key| map.get(key)).collect())?;
            let mut is_sent = last.into_iter().map(|last| last.is_none_or(|last| *last <= rank.to_be_bytes()[..]));
            chunk.changes.retain(|_| is_sent.next() == Some(true));
        }
        let repeating = std::mem::take(&mut reader.position.copy.repeating);
        // The task has ended if nobody listens.
        let _ = answer.send(Answer { chunks, altered: altered.clone(), repeating });
    }
}

/// Notes for each key the rank of the last transaction that changed it.
fn note(ranks: &mut SpillMap, PendingBatch { batch, ack }: PendingBatch) -> Result<()> {
    ranks.write(keys(&batch).map(|(key, rank)| (key, Some(rank.to_be_bytes().to_vec()))))?;
    ack.complete();
    Ok(())
}

/// The table and key of each image, with its transaction's rank.
fn keys(batch: &Batch) -> impl Iterator<Item = (Vec<u8>, u64)> {
    let describe = |table: &Arc<_>| (has_ambiguous_key(table), xxh3_64(table.name.to_string().as_bytes()));
    let (tables, mut scratch): (Vec<_>, _) = (batch.tables.iter().map(describe).collect(), Vec::new());
    let images = batch.changes.iter().flat_map(|it| [batch.before(it), batch.after(it)].map(|row| Some(it).zip(row)));
    images.flatten().map(move |(change, row)| {
        let (is_ambiguous, table) = tables[change.table as usize];
        let key = digest(row, batch.table(change), is_ambiguous, &mut scratch);
        ([&table.to_be_bytes()[..], &key.to_be_bytes()].concat(), batch.origins[change.origin as usize].rank)
    })
}
