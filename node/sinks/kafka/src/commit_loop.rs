//! This module gathers deliveries into transactions, and commits them.
//!
//! Deliveries fill a [chunk](crate::chunk). Once that is full or a commit is due, it is sealed and encoded on any core.
//! A transaction takes the chunks that are sealed, while the next one fills.

use std::sync::Arc;

use futures_util::future::OptionFuture;
use tailrace_change::{Error, ErrorKind, Result};
use tailrace_connector::{Ack, CoordinatorClient};
use tailrace_kafka::ProducerClient;
use tailrace_producer::{Batches, Error as ProducerError, TransactionalProducer};
use tailrace_supervision::contained;
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};
use tokio::sync::{oneshot, watch};
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep_until};

use crate::chunk::{Chunk, Delivery};
use crate::commit_pacing::CommitPacing;
use crate::topic::Topic;
use crate::topics::Topics;

pub enum Command {
    Deliver(Box<Delivery>),
    Drain(oneshot::Sender<()>),
}

pub struct CommitLoop {
    client: Arc<ProducerClient>,
    checkpoint_topic: Arc<Topic>,
    coordinator: Arc<dyn CoordinatorClient>,
    topics: Arc<Topics>,
    pacing: watch::Sender<CommitPacing>,
}

enum Step {
    Commit(SealedChunk),
    Drained(oneshot::Sender<()>),
}

struct SealedChunk {
    encoding: JoinHandle<Result<Batches, ProducerError>>,
    bytes: usize,
    acks: Vec<Ack>,
}

impl CommitLoop {
    pub fn new(
        client: Arc<ProducerClient>,
        checkpoint_topic: Arc<Topic>,
        coordinator: Arc<dyn CoordinatorClient>,
        topics: Arc<Topics>,
    ) -> Self {
        let pacing = CommitPacing::new(topics.clients.config.commit_interval, client.transaction_timeout);
        Self {
            client,
            checkpoint_topic,
            coordinator,
            topics,
            pacing: watch::Sender::new(pacing),
        }
    }

    /// This method returns once the queue is closed and all of it is committed.
    pub async fn run(
        &self,
        queue: &mut UnboundedReceiver<Command>,
        producer: &mut TransactionalProducer,
    ) -> Result<()> {
        let (steps, waiting) = mpsc::unbounded_channel();
        tokio::try_join!(self.gather(queue, steps), self.commit_all(waiting, producer)).map(drop)
    }

    async fn gather(&self, queue: &mut UnboundedReceiver<Command>, steps: UnboundedSender<Step>) -> Result<()> {
        let mut pacing = self.pacing.subscribe();
        let mut open = Chunk::default();
        loop {
            let due = pacing.borrow_and_update().due(open.bytes).filter(|_| !open.is_empty());
            tokio::select! {
                // What is already queued joins the chunk that is due.
                biased;
                command = queue.recv() => match command {
                    Some(Command::Deliver(delivery)) => {
                        open.add(*delivery);
                        if pacing.borrow().is_full(open.bytes) {
                            self.seal(&mut open, &steps).await?;
                        }
                    }
                    Some(Command::Drain(done)) => {
                        self.seal(&mut open, &steps).await?;
                        let _ = steps.send(Step::Drained(done));
                    }
                    None => return self.seal(&mut open, &steps).await,
                },
                _ = pacing.changed() => {}
                Some(()) = OptionFuture::from(due.map(sleep_until)) => self.seal(&mut open, &steps).await?,
            }
        }
    }

    async fn seal(&self, open: &mut Chunk, steps: &UnboundedSender<Step>) -> Result<()> {
        if open.is_empty() {
            return Ok(());
        }
        let mut chunk = std::mem::take(open);
        // The partitions are counted here, in the chunks' order, so that a key changes its partition only once.
        let names = Vec::from_iter(chunk.topic_names().chain([self.checkpoint_topic.name.as_str()]));
        let counts = self.client.client.partition_counts(&names).await;
        let counts = counts.map_err(|error| self.explain("look up topics", &error))?;
        let (bytes, acks) = (chunk.bytes, std::mem::take(&mut chunk.acks));
        let (client, checkpoint_topic) = (self.client.clone(), self.checkpoint_topic.clone());
        let encoding = tokio::spawn(contained(
            async move { chunk.encode(&counts, &checkpoint_topic, &client) },
        ));
        self.pacing.send_modify(CommitPacing::sealed);
        let _ = steps.send(Step::Commit(SealedChunk { encoding, bytes, acks }));
        Ok(())
    }

    async fn commit_all(
        &self,
        mut waiting: UnboundedReceiver<Step>,
        producer: &mut TransactionalProducer,
    ) -> Result<()> {
        let mut left_over = None;
        loop {
            let step = match left_over.take() {
                Some(step) => Some(step),
                None => waiting.recv().await,
            };
            match step {
                Some(Step::Commit(first)) => {
                    let mut room = self.pacing.borrow().most_bytes.saturating_sub(first.bytes);
                    let mut chunks = vec![first];
                    left_over = loop {
                        match waiting.try_recv() {
                            Ok(Step::Commit(chunk)) if chunk.bytes <= room => {
                                room -= chunk.bytes;
                                chunks.push(chunk);
                            }
                            other => break other.ok(),
                        }
                    };
                    self.commit(&mut chunks, producer).await?;
                    chunks.into_iter().flat_map(|chunk| chunk.acks).for_each(Ack::complete);
                }
                Some(Step::Drained(done)) => drop(done.send(())),
                None => return Ok(()),
            }
        }
    }

    async fn commit(&self, chunks: &mut [SealedChunk], producer: &mut TransactionalProducer) -> Result<()> {
        let started = Instant::now();
        let mut batches = Batches::default();
        for chunk in &mut *chunks {
            let encoded = (&mut chunk.encoding).await.map_err(|error| {
                let cause = format!("the encoding of records was cut short: {error}");
                Error::new(ErrorKind::Interrupted, cause, "The task restarts by itself.")
            })?;
            batches.append(encoded.map_err(|error| self.explain("encode records", &error))?);
        }
        let sent = producer.send(batches).await;
        sent.map_err(|error| self.explain("deliver records", &error))?;
        self.coordinator.require_lease()?;
        let committed = producer.commit().await;
        committed.map_err(|error| self.explain("commit", &error))?;
        let bytes = chunks.iter().map(|chunk| chunk.bytes).sum();
        self.pacing
            .send_modify(|pacing| pacing.committed(chunks.len(), bytes, started));
        Ok(())
    }

    fn explain(&self, doing: &str, error: &ProducerError) -> Error {
        if let ProducerError::Topics(failures) = error {
            self.topics.record_write_refusals(failures);
        }
        self.topics.clients.explain_producer(doing, error)
    }
}
