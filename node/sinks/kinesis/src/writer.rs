//! This module encodes one task's batches, and hands the records to the dispatcher.

use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use serde_json::json;
use tailrace_change::{Batch, Change, Error, ErrorKind, Op, Result, TableName};
use tailrace_connector::format::{Record, RecordEncoder, Records};
use tailrace_connector::{Checkpointer, PendingBatch, Progress, SinkWriter, first_failure};
use tokio::sync::{mpsc, watch};

use crate::ack_tracker::{AckReceivers, BatchPart};
use crate::cloudwatch::{Flow, Throughput};
use crate::config::Oversized;
use crate::dispatcher::Command;
use crate::queues::{QueuedRecord, hash};
use crate::read_back::marks;
use crate::stream::Stream;

/// Kinesis takes this many characters in a partition key.
const LONGEST_KEY: usize = 256;

pub struct TaskWriter {
    pub attempt: u64,
    pub shard: String,
    pub encoder: RecordEncoder,
    pub progress: Arc<Progress>,
    pub stream: Arc<Stream>,
    pub largest_record: usize,
    pub retention_micros: i64,
    /// The task has this only if its metrics go to CloudWatch.
    pub throughput: Option<Arc<Throughput>>,
    /// The dispatcher's mailbox needs no bound, since each batch holds its memory until it is acknowledged.
    pub dispatcher: mpsc::UnboundedSender<Command>,
    pub receivers: AckReceivers,
    pub displacement: watch::Receiver<()>,
    pub handed_over: u64,
    /// The last records were copied rows of a table without a key.
    pub is_unordered: bool,
}

#[async_trait]
impl SinkWriter for TaskWriter {
    async fn write(
        &mut self,
        PendingBatch { batch, mut ack }: PendingBatch,
        checkpointer: &mut Checkpointer,
    ) -> Result<()> {
        let mut records = self.encoder.encode_all(&batch, &checkpointer.tables).await?;
        self.refuse_oversized(&mut records);
        let is_too_large = |records: &Records, record: &Record| {
            let exceeds = |key_bytes: usize| {
                record
                    .value
                    .as_ref()
                    .is_some_and(|it| it.len() + key_bytes > self.largest_record)
            };
            self.stream.config.oversized != Oversized::Pointer
                && exceeds(LONGEST_KEY * 4)
                && exceeds(partition_key(records, record).len())
        };
        self.encoder.explain_refusals(&batch, &mut records, &is_too_large).await;
        records.park_refused(&batch, &mut checkpointer.tables, &mut ack, &self.progress);
        if self.stream.config.oversized == Oversized::Stop
            && let Some(record) = records.records.iter().find(|record| is_too_large(&records, record))
        {
            let item = self.item(&records, record);
            let error = self
                .too_large(&item)
                .context(format_args!("table {}", item.route.table));
            return Err(self.encoder.explain_failure(&batch, error, &is_too_large).await);
        }
        let last = batch.changes.last();
        let is_copy = last.is_some_and(|change| change.op == Op::Read);
        let committed_micros = last.and_then(|change| batch.origins[change.origin as usize].commit_micros);
        let is_keyless_read = |change: &Change| change.op == Op::Read && batch.table(change).key.is_empty();
        let is_unordered = if batch.changes.is_empty() {
            self.is_unordered
        } else {
            batch.changes.iter().all(is_keyless_read)
        };
        self.mark_truncates(&batch, &records, checkpointer);
        if let Some(throughput) = self.throughput.as_ref().filter(|_| last.is_some()) {
            let flow = if is_copy { Flow::CopyIn } else { Flow::ChangesIn };
            throughput.add(flow, batch.changes.len(), batch.size());
        }
        drop(batch);
        ack.encoded(records.buffer.len());

        let part = |items| BatchPart {
            items,
            end: None,
            is_copy,
            committed_micros,
        };
        // Such rows share a partition key with the table's changes, which they must neither pass nor be passed by.
        if self.is_unordered != is_unordered {
            self.is_unordered = is_unordered;
            self.hand_over(part(Vec::new()), 0).await?;
        }
        let mut items = Vec::with_capacity(records.records.len());
        let mut pointers = 0;
        // Kinesis has no tombstones.
        for (index, record) in records
            .records
            .iter()
            .enumerate()
            .filter(|(_, record)| record.value.is_some())
        {
            let mut item = self.item(&records, record);
            item.sub_key = if is_unordered {
                self.handed_over + items.len() as u64 + 1
            } else {
                0
            };
            if item.size() > self.largest_record {
                item.data = self.pointer(&records, record, &item)?;
                pointers += 1;
                if item.route.is_of_table() {
                    checkpointer
                        .tables
                        .diverge(&item.route.table, replaced_by_pointers(&item.route.table));
                }
            }
            let is_first = marks::note_if_first(checkpointer, &item.data);
            if !is_first && records.barriers.binary_search(&index).is_err() {
                items.push(item);
                continue;
            }
            // A barrier goes alone, after all that came before it has been acknowledged.
            self.hand_over(part(std::mem::take(&mut items)), 0).await?;
            self.hand_over(part(vec![item]), 0).await?;
        }
        drop(records);
        if pointers > 0 {
            let cause = "pointers were sent for records too large for the stream";
            ack.diverted(
                pointers,
                Error::new(ErrorKind::Blocked, cause, "Read them to see which."),
            );
        }
        let checkpoint = checkpointer.seal(&mut ack);
        let may_wait = self.stream.config.limits(is_copy).records_waiting;
        self.hand_over(
            BatchPart {
                end: Some((checkpoint, ack)),
                ..part(items)
            },
            may_wait,
        )
        .await
    }

    async fn failed(&mut self) -> Error {
        tokio::select! {
            error = first_failure(self.receivers.failure.clone()) => error,
            Ok(()) = self.displacement.changed() => {
                let cause = "its tag names another writer of the pipeline";
                self.stream.context(Error::new(ErrorKind::Interrupted, cause, "The task starts again, and finds out."))
            }
        }
    }
}

fn partition_key(records: &Records, record: &Record) -> String {
    let table = &records.routes[record.route as usize].table;
    match records.part(&record.key) {
        Some(key) => shorten_key(key),
        None => shorten_key(table.to_string().as_bytes()),
    }
}

pub fn shorten_key(key: &[u8]) -> String {
    let key = String::from_utf8_lossy(key).into_owned();
    let is_long = key.len() > LONGEST_KEY && key.chars().count() > LONGEST_KEY;
    if is_long {
        format!("{:032x}", hash(key.as_bytes()))
    } else {
        key
    }
}

fn replaced_by_pointers(table: &TableName) -> Error {
    Error::new(
        ErrorKind::Rejected,
        "pointers were sent in place of records too large for the stream",
        format!(
            "Raise the stream's maximum record size, and mend it with `tailrace copy PIPELINE {table} --shard SHARD`."
        ),
    )
}

impl Drop for TaskWriter {
    fn drop(&mut self) {
        let _ = self.send_command(Command::Close(self.attempt));
    }
}

impl TaskWriter {
    pub fn send_command(&self, command: Command) -> Result<()> {
        // The dispatcher lives as long as the sink, so a restart of the task would not bring it back.
        let ended = |_| {
            Error::new(
                ErrorKind::Rejected,
                "a defect in Tailrace: the sink has ended",
                "Please report it.",
            )
        };
        self.dispatcher.send(command).map_err(ended)
    }

    /// This method returns once no more than `may_wait` of the task's records are unacknowledged.
    async fn hand_over(&mut self, part: BatchPart, may_wait: u64) -> Result<()> {
        self.handed_over += part.items.len() as u64;
        self.send_command(Command::Add(self.attempt, Box::new(part)))?;
        let needed = self.handed_over.saturating_sub(may_wait);
        let failure = self.receivers.failure.clone();
        tokio::select! {
            biased;
            error = first_failure(failure) => Err(error),
            true = async { self.receivers.acknowledged.wait_for(|count| *count >= needed).await.is_ok() } => Ok(()),
        }
    }

    /// The record gets a buffer of its own. Otherwise one that must wait would keep its whole batch in memory.
    fn item(&self, records: &Records, record: &Record) -> QueuedRecord {
        let route = records.routes[record.route as usize].clone();
        let data = Bytes::copy_from_slice(records.part(&record.value).unwrap_or_default());
        QueuedRecord::new(self.attempt, route, partition_key(records, record), data)
    }

    /// A truncate has a record only if the format sends those, and that record is a barrier.
    fn mark_truncates(&self, batch: &Batch, records: &Records, checkpointer: &mut Checkpointer) {
        marks::forget_expired(checkpointer, self.retention_micros);
        for barrier in &records.barriers {
            let table = &records.routes[records.records[*barrier].route as usize].table;
            let truncates = |change: &Change| change.op == Op::Truncate && batch.table(change).name == *table;
            if batch.changes.iter().any(truncates) {
                marks::note_truncate(checkpointer, table);
            }
        }
    }

    fn refuse_oversized(&self, records: &mut Records) {
        if self.stream.config.oversized != Oversized::Park {
            return;
        }
        let mut refused = Vec::new();
        // Only a record near the limit is worth making an item of.
        let near = records
            .records
            .iter()
            .filter(|record| record.size() + LONGEST_KEY * 4 > self.largest_record);
        for item in near.map(|record| self.item(records, record)) {
            if item.size() > self.largest_record && item.route.is_of_table() {
                refused.push((item.route.table.clone(), self.too_large(&item)));
            }
        }
        records.refused.extend(refused);
    }

    fn too_large(&self, item: &QueuedRecord) -> Error {
        let key = &item.key;
        let bytes = item.size();
        let stream = &self.stream.config.stream;
        Error::new(
            ErrorKind::Rejected,
            format!(
                "the record with the key {key} takes {bytes} bytes, and stream {stream} allows {}",
                self.largest_record
            ),
            "Raise the stream's maximum record size, up to 10 MiB, and run `tailrace restart PIPELINE`; or set \
             sink.oversized = \"pointer\".",
        )
    }

    fn pointer(&self, records: &Records, record: &Record, item: &QueuedRecord) -> Result<Bytes> {
        let name = &item.route.table;
        let bytes = item.size();
        let limit = self.largest_record;
        if self.stream.config.oversized != Oversized::Pointer {
            return Err(self.too_large(item).context(format_args!("table {name}")));
        }
        let own = json!({"shard": self.shard, "database": name.database, "table": name.table, "bytes": bytes, "limit": limit});
        let mut pointer = self.encoder.origin_of(records, record);
        pointer.insert("oversized".into(), own);
        Ok(format!("{}\n", json!(pointer)).into())
    }
}
