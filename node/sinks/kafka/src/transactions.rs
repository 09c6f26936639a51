//! One thread owns a producer and gathers tasks' deliveries into transactions. It ends at the first failure.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use tailrace_change::{Error, ErrorKind, Result};
use tailrace_connector::format::{Record, Records};
use tailrace_connector::{Ack, CoordinatorClient, first_failure};
use tokio::sync::{oneshot, watch};

use crate::commit_backoff::{CommitBackoff, SMALL_BYTES};
use crate::layout::LAYOUT_HEADER;
use crate::producer::Producer;
use crate::takeover::WRITER_HEADER;
use crate::topic_monitor::WatchedTopics;
use crate::topics::{Topic, Topics};
use crate::used_topics::PAGES_HEADER;

/// A transaction of this size is committed at once, so that its memory returns to the tasks.
const FULL_TRANSACTION: usize = 8 << 20;

pub struct Delivery {
    pub records: Records,
    /// Each route that has records has its topic here.
    pub topics: Vec<Option<Arc<Topic>>>,
    /// The checkpoint is stored under this key.
    pub key: String,
    pub checkpoint: Checkpoint,
    /// These are the keys and texts of those pages of the task's [topics](crate::used_topics) that are due.
    pub pages: Vec<(String, String)>,
    pub ack: Ack,
}

pub struct Checkpoint {
    pub text: String,
    /// This header holds the pipeline's [layout](crate::layout).
    pub layout: Arc<str>,
    /// This header names the [writer](crate::takeover).
    pub writer: Arc<str>,
    pub page_count: usize,
}

enum Command {
    Deliver(Box<Delivery>),
    Drain(oneshot::Sender<()>),
}

type Received = Result<Command, RecvTimeoutError>;

/// This is a handle to the thread. Its queue needs no bound of its own, since each delivery holds a part of the memory
/// budget.
#[derive(Clone)]
pub struct Transactions {
    pub cluster_id: Arc<str>,
    pub watched: Arc<WatchedTopics>,
    commands: mpsc::Sender<Command>,
    failure: watch::Receiver<Option<Error>>,
}

impl Transactions {
    pub fn start(
        producer: Producer,
        cluster_id: String,
        interval: Duration,
        coordinator: Arc<dyn CoordinatorClient>,
        topics: Arc<Topics>,
    ) -> Result<Self> {
        let watched = producer.watched();
        let (commands, queue) = mpsc::channel();
        let (announce, failure) = watch::channel(None);
        let thread = std::thread::Builder::new().name("kafka-commits".into()).spawn(move || {
            let due = Instant::now();
            let backoff = CommitBackoff::new();
            let mut commit_loop = CommitLoop {
                producer,
                interval,
                coordinator,
                open: None,
                due,
                draining: None,
                backoff,
            };
            if let Err(error) = commit_loop.run(&queue) {
                topics.record_write_refusals(commit_loop.producer.refusals());
                announce.send_replace(Some(error));
                commit_loop.producer.try_abort();
            }
            // Those who wait for a drain may go on only once the producer is gone.
            drop(commit_loop.producer);
        });
        thread.map_err(|error| {
            Error::new(
                ErrorKind::Unavailable,
                format!("cannot start a thread: {error}"),
                "Raise the limit on threads.",
            )
        })?;
        Ok(Self {
            cluster_id: cluster_id.into(),
            watched,
            commands,
            failure,
        })
    }

    /// If the thread has ended, the delivery is dropped without an ack and [`Self::failure`] says why.
    pub fn deliver(&self, delivery: Delivery) {
        let _ = self.commands.send(Command::Deliver(delivery.into()));
    }

    /// This method returns once all earlier deliveries are committed, or the producer is gone.
    pub async fn drain(&self) {
        let (done, drained) = oneshot::channel();
        let _ = self.commands.send(Command::Drain(done));
        let _ = drained.await;
    }

    pub fn has_failed(&self) -> bool {
        self.failure.borrow().is_some() || self.failure.has_changed().is_err()
    }

    pub async fn failure(&self) -> Error {
        first_failure(self.failure.clone()).await
    }
}

#[derive(Default)]
struct OpenTransaction {
    acks: Vec<Ack>,
    checkpoints: HashMap<String, Checkpoint>,
    pages: HashMap<String, String>,
    bytes: usize,
}

struct CommitLoop {
    producer: Producer,
    interval: Duration,
    coordinator: Arc<dyn CoordinatorClient>,
    open: Option<OpenTransaction>,
    /// The next commit is due at this time. It counts from the last commit, so that a change after a quiet spell does
    /// not wait.
    due: Instant,
    draining: Option<oneshot::Sender<()>>,
    backoff: CommitBackoff,
}

impl CommitLoop {
    fn run(&mut self, queue: &mpsc::Receiver<Command>) -> Result<()> {
        loop {
            self.producer.watch_topics()?;
            let wait = match self.open {
                Some(_) => self.due.saturating_duration_since(Instant::now()),
                None => self.producer.idle_poll(),
            };
            let (held, next) = self.pause(queue, queue.recv_timeout(wait));
            for delivery in held {
                self.add(delivery)?;
            }
            match next {
                Ok(Command::Deliver(delivery)) => self.add(*delivery)?,
                Ok(Command::Drain(done)) => {
                    self.draining = Some(done);
                    self.commit()?;
                    self.draining = None;
                }
                Err(RecvTimeoutError::Timeout) => self.commit()?,
                Err(RecvTimeoutError::Disconnected) => return self.commit(),
            }
        }
    }

    /// This method holds back small deliveries that would begin a transaction too soon. Returns them, and what came
    /// next.
    fn pause(&self, queue: &mpsc::Receiver<Command>, mut next: Received) -> (Vec<Delivery>, Received) {
        let mut held = Vec::new();
        let mut bytes = 0;
        loop {
            let left = self.backoff.pause_left();
            match next {
                Ok(Command::Deliver(delivery)) if self.open.is_none() && !left.is_zero() && bytes <= SMALL_BYTES => {
                    bytes += delivery.records.buffer.len();
                    held.push(*delivery);
                    next = queue.recv_timeout(if bytes <= SMALL_BYTES { left } else { Duration::ZERO });
                }
                other => return (held, other),
            }
        }
    }

    fn add(
        &mut self,
        Delivery {
            records,
            topics,
            key,
            checkpoint,
            pages,
            ack,
        }: Delivery,
    ) -> Result<()> {
        if self.open.is_none() {
            self.producer.begin()?;
        }
        let records = Arc::new(records);
        let topic_of = |record: &Record| topics[record.route as usize].as_deref();
        let address_of_topic = |record: &Record| topic_of(record).map(std::ptr::from_ref);
        // Two routes may share a topic, whose records must stay in order. So the records are grouped by topic.
        let mut by_topic: Vec<&Record> = records.records.iter().collect();
        by_topic.sort_by_key(|record| address_of_topic(record));
        for run in by_topic.chunk_by(|a, b| address_of_topic(a) == address_of_topic(b)) {
            let topic = topic_of(run[0]).expect("each route with records has its topic");
            self.producer.send(topic, &records, run)?;
        }
        let open = self.open.get_or_insert_default();
        open.bytes += records.buffer.len();
        open.acks.push(ack);
        open.checkpoints.insert(key, checkpoint);
        open.pages.extend(pages);
        // What queued up during a slow commit joins this one, but a steady flow must not put it off for ever.
        let is_overdue = Instant::now() > self.due + self.interval && open.acks.len() > 1000;
        if open.bytes >= FULL_TRANSACTION || is_overdue {
            self.commit()?;
        }
        Ok(())
    }

    fn commit(&mut self) -> Result<()> {
        let Some(open) = self.open.take() else {
            self.producer.serve_events();
            return self.producer.authorize();
        };
        let started = Instant::now();
        self.due = started + self.interval;
        for (key, page) in &open.pages {
            self.producer.send_checkpoint(key, page, &[])?;
        }
        for (
            key,
            Checkpoint {
                text,
                layout,
                writer,
                page_count,
            },
        ) in &open.checkpoints
        {
            let page_count = page_count.to_string();
            let headers = [
                (LAYOUT_HEADER, &**layout),
                (WRITER_HEADER, &**writer),
                (PAGES_HEADER, &*page_count),
            ];
            self.producer.send_checkpoint(key, text, &headers)?;
        }
        self.producer.flush()?;
        self.coordinator.require_lease()?;
        self.producer.commit()?;
        self.backoff.committed(open.bytes, started.elapsed());
        open.acks.into_iter().for_each(Ack::complete);
        Ok(())
    }
}
