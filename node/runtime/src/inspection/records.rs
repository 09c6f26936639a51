//! This module turns the changes that a listener gets into what `tailrace tail` shows.
//!
//! A format masks, transforms and filters as it encodes, so each change goes through an encoder of the writer's own format.
//! No second implementation of those rules exists that could show more than the sink gets. A sink that takes rows has no
//! format, and its batches come with the rules applied. The format is used offline, so that a look never registers a schema.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream};
use serde::de::IgnoredAny;
use tailrace_change::{Batch, Op, rfc3339};
use tailrace_connector::Format;
use tailrace_connector::format::{Encoder, Records};
use tailrace_proto::{TailRecord, TailResponse};
use tailrace_repair::{Listener, TappedChange};
use tailrace_supervision::{contained, contained_blocking};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{MissedTickBehavior, interval_at};

use super::rows;

/// A node shows each listener at most this many changes in a second.
const CHANGES_A_SECOND: u64 = 1000;
const RESPONSE_BYTES: usize = 128 << 10;
/// The encoders are dropped at this count, since each holds its tables' plans.
const MOST_ENCODERS: usize = 32;

pub(super) fn stream(listener: Listener) -> BoxStream<'static, TailResponse> {
    listener.allow(CHANGES_A_SECOND);
    let (responses, queue) = mpsc::channel(1);
    // The set ends its task when the stream is dropped.
    let mut work = JoinSet::new();
    work.spawn(contained(respond(listener, responses)));
    let next = |(mut queue, work): (mpsc::Receiver<TailResponse>, JoinSet<()>)| async move {
        Some((queue.recv().await?, (queue, work)))
    };
    stream::unfold((queue, work), next).boxed()
}

async fn respond(mut listener: Listener, responses: mpsc::Sender<TailResponse>) {
    const SECOND: Duration = Duration::from_secs(1);
    let mut seconds = interval_at(tokio::time::Instant::now() + SECOND, SECOND);
    seconds.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut encoders = Encoders::default();
    loop {
        let mut next = tokio::select! {
            change = listener.next() => change,
            _ = seconds.tick() => {
                listener.allow(CHANGES_A_SECOND);
                None
            }
        };
        let (mut response, mut bytes) = (TailResponse::default(), 0);
        while let Some(change) = next {
            match encoders.show(&change).await {
                Some(records) => {
                    bytes += records.iter().map(|record| record.value.len()).sum::<usize>();
                    response.records.extend(records);
                }
                None => response.left_out += 1,
            }
            // The tasks share these threads.
            tokio::task::yield_now().await;
            next = (bytes < RESPONSE_BYTES).then(|| listener.next_waiting()).flatten();
        }
        response.left_out += listener.take_left_out();
        if response != TailResponse::default() && responses.send(response).await.is_err() {
            return;
        }
    }
}

struct OfflineEncoder {
    /// An edit of the pipeline, or a new writer, replaces this format.
    original: Arc<dyn Format>,
    offline: Arc<dyn Format>,
    encoder: Box<dyn Encoder>,
}

/// Each key space has its own encoder.
#[derive(Default)]
struct Encoders(HashMap<String, OfflineEncoder>);

/// These are a record's value and its key, as JSON.
type Shown = (String, Option<String>);

impl Encoders {
    /// This method returns no record for a change that the format passes over, and `None` for one that it refuses.
    async fn show(&mut self, tapped: &TappedChange) -> Option<Vec<TailRecord>> {
        let TappedChange {
            shard,
            key_space,
            batch,
            format,
            ..
        } = tapped;
        let change = batch.changes.first()?;
        if batch.table(change).refusal.is_some() {
            return None;
        }
        let shown = match format {
            Some(format) => {
                let OfflineEncoder { offline, encoder, .. } = self.of(key_space, format)?;
                decode(offline, encode(encoder.as_mut(), batch).await?, change.op).await?
            }
            None => vec![(rows::to_json(batch, change), None)],
        };
        // The formats write an update of a key as a delete and an insert.
        let operations = match (change.op, shown.len()) {
            (Op::Update, 2) => [Op::Delete, Op::Insert],
            (op, _) => [op; 2],
        };
        let record = |((value, key), op)| TailRecord {
            shard: shard.clone(),
            table: batch.table(change).name.to_string(),
            operation: operation(op).to_owned(),
            time: batch.origins.first().and_then(|it| it.commit_micros).map(rfc3339),
            value,
            key,
        };
        Some(
            shown
                .into_iter()
                .zip(operations.into_iter().cycle())
                .map(record)
                .collect(),
        )
    }

    fn of(&mut self, key_space: &str, format: &Arc<dyn Format>) -> Option<&mut OfflineEncoder> {
        let is_current = |known: &OfflineEncoder| Arc::ptr_eq(&known.original, format);
        if !self.0.get(key_space).is_some_and(is_current) {
            if self.0.len() >= MOST_ENCODERS {
                self.0.clear();
            }
            let offline = format.offline().unwrap_or_else(|| format.clone());
            let made = OfflineEncoder {
                original: format.clone(),
                encoder: offline.encoder(key_space),
                offline,
            };
            self.0.insert(key_space.to_owned(), made);
        }
        self.0.get_mut(key_space)
    }
}

async fn encode(encoder: &mut dyn Encoder, batch: &Batch) -> Option<Records> {
    let table = batch.tables.first()?;
    if !encoder.is_prepared(table) {
        encoder.prepare(table).await.ok()?;
    }
    let mut records = encoder.encode(batch).ok()?;
    encoder.convert(&mut records).await.ok()?;
    records.refused.is_empty().then_some(records)
}

/// A tombstone is shown only where it is all that a delete leaves.
async fn decode(format: &Arc<dyn Format>, records: Records, op: Op) -> Option<Vec<Shown>> {
    // A new encoder may announce a table that the task's own announced long ago.
    let is_of_change = |index: &usize| op == Op::Truncate || !records.barriers.contains(index);
    let of_change = Vec::from_iter((0..records.records.len()).filter(is_of_change));
    let mut shown = Vec::new();
    for index in &of_change {
        if let Some(value) = records.part(&records.records[*index].value) {
            shown.push((as_json(format, value).await?, None));
        }
    }
    if let (true, Some(index)) = (shown.is_empty(), of_change.first()) {
        // A key may show a hidden column to the sink's readers, but not here.
        let key = match records.part(&records.records[*index].key) {
            Some(key) if !format.unmasks_keys() => as_json(format, key).await,
            _ => None,
        };
        shown.push(("null".to_owned(), key));
    }
    Some(shown)
}

/// Text that is not JSON becomes a string.
async fn as_json(format: &Arc<dyn Format>, part: &[u8]) -> Option<String> {
    if serde_json::from_slice::<IgnoredAny>(part).is_ok() {
        return Some(String::from_utf8_lossy(part).into_owned());
    }
    let (format, part) = (format.clone(), part.to_vec());
    let decode = move || match format.value_as_json(&part) {
        Some(json) => String::from_utf8_lossy(&json).into_owned(),
        None => serde_json::Value::from(String::from_utf8_lossy(&part)).to_string(),
    };
    tokio::task::spawn_blocking(move || contained_blocking(decode))
        .await
        .ok()
}

fn operation(op: Op) -> &'static str {
    match op {
        Op::Read => "read",
        Op::Insert => "insert",
        Op::Update => "update",
        Op::Delete => "delete",
        Op::Truncate => "truncate",
    }
}
