//! Prints one record's value a line, at least once. Its checkpoints are kept by the cluster.

use std::collections::BTreeMap;
use std::io::Write;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use tailrace_change::{Authority, Claim, Error, Parcel, Progress, Receipt, Result, Sink, Writer};
use tailrace_formats::{Encoder, Format, Records};
use tokio::sync::{Mutex, watch};

/// Each checkpoint is a write to the Raft log, so they are gathered for this long.
const CHECKPOINT_INTERVAL: Duration = Duration::from_millis(200);

pub struct StdoutSink {
    format: Arc<dyn Format>,
    ledger: Arc<Ledger>,
}

/// What has been printed and not yet checkpointed.
struct Ledger {
    authority: Arc<dyn Authority>,
    printed: Mutex<BTreeMap<String, Printed>>,
    /// Held while storing, so that checkpoints are stored in order.
    storing: Mutex<()>,
}

struct Printed {
    claim: Claim,
    checkpoint: String,
    receipts: Vec<Receipt>,
    failure: watch::Sender<Option<Error>>,
}

impl StdoutSink {
    pub fn new(format: Arc<dyn Format>, authority: Arc<dyn Authority>) -> Self {
        Self { format, ledger: Arc::new(Ledger { authority, printed: Mutex::default(), storing: Mutex::default() }) }
    }
}

#[async_trait]
impl Sink for StdoutSink {
    async fn open(&self, claim: Claim, _: Arc<Progress>) -> Result<(Box<dyn Writer>, Option<String>)> {
        let checkpoint = self.ledger.authority.load_checkpoint(&claim.shard).await?;
        let encoder = self.format.encoder(&claim.shard);
        let writer = Printer { claim, encoder, ledger: self.ledger.clone(), failure: watch::Sender::new(None) };
        Ok((Box::new(writer), checkpoint))
    }

    async fn settle(&self) {
        self.ledger.store().await;
    }
}

impl Ledger {
    async fn store(&self) {
        let _in_order = self.storing.lock().await;
        let printed = std::mem::take(&mut *self.printed.lock().await);
        for task in printed.into_values() {
            match self.authority.store_checkpoint(&task.claim, task.checkpoint).await {
                Ok(()) => task.receipts.into_iter().for_each(Receipt::sign),
                Err(error) => drop(task.failure.send_replace(Some(error))),
            }
        }
    }
}

struct Printer {
    claim: Claim,
    encoder: Box<dyn Encoder>,
    ledger: Arc<Ledger>,
    failure: watch::Sender<Option<Error>>,
}

#[async_trait]
impl Writer for Printer {
    async fn write(&mut self, Parcel { batch, mut receipt }: Parcel, checkpoint: String) -> Result<()> {
        let records = self.encoder.encode(&batch)?;
        drop(batch);
        receipt.encoded(records.buffer.len());
        let printed = tokio::task::spawn_blocking(move || print(&records)).await.map_err(std::io::Error::other);
        printed.flatten().map_err(|error| {
            Error::lasting(format!("cannot write to stdout: {error}"), "Keep the reader of the output running.")
        })?;
        receipt.free_memory();

        let mut printed = self.ledger.printed.lock().await;
        if printed.is_empty() {
            let ledger = self.ledger.clone();
            tokio::spawn(async move {
                tokio::time::sleep(CHECKPOINT_INTERVAL).await;
                ledger.store().await;
            });
        }
        let mut receipts = printed.remove(&self.claim.shard).map_or(Vec::new(), |earlier| earlier.receipts);
        receipts.push(receipt);
        let entry = Printed { claim: self.claim.clone(), checkpoint, receipts, failure: self.failure.clone() };
        printed.insert(self.claim.shard.clone(), entry);
        Ok(())
    }

    async fn broken(&mut self) -> Error {
        tailrace_change::first_failure(self.failure.subscribe()).await
    }
}

fn print(records: &Records) -> std::io::Result<()> {
    let mut lines = Vec::with_capacity(records.buffer.len());
    for value in records.records.iter().filter_map(|record| records.part(&record.value)) {
        lines.extend_from_slice(value);
        lines.push(b'\n');
    }
    let mut stdout = std::io::stdout().lock();
    stdout.write_all(&lines)?;
    stdout.flush()
}
