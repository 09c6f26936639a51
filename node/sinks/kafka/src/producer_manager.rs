//! This module lets tasks join the pipeline's producer. The order of the steps is what keeps two owners from both
//! committing:
//!
//! 1. Fence the writers of ended sessions. Their end is in the Raft log before this node hears of their tasks.
//! 2. Start this node's producer, if there is none.
//! 3. Confirm ownership by a linearizable read. Kafka lets the last producer to start win, so a former owner that was
//!    frozen before step 2 gets a working producer; here it learns that it must not use it. One that had passed this
//!    step did so before its session ended, so its successor's step 1 came after its step 2, and fenced it.
//! 4. Read the checkpoints, once every transaction that may hold one has ended, and fence the writers of any other
//!    cluster that they show; see [`crate::takeover`].
//!
//! Tasks that arrive together share one pass. Only a few passes run at once against one Kafka cluster: after a failover
//! hundreds would otherwise time out together, and begin again for ever.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::try_join_all;
use parking_lot::Mutex;
use tailrace_change::{Error, ErrorKind, Result};
use tailrace_connector::{CoordinatorClient, FencingToken, Safeguard};
use tokio::sync::{Semaphore, SemaphorePermit, oneshot};

use crate::checkpoints::{Checkpoints, StoredCheckpoints};
use crate::client::Clients;
use crate::layout::KeyLayout;
use crate::producer::Producer;
use crate::takeover::{Announcement, Takeover, WriterHeader};
use crate::topics::Topics;
use crate::transactions::Transactions;
use crate::used_topics::TopicList;

pub struct Admitted {
    pub transactions: Transactions,
    pub checkpoint: Option<String>,
    /// The layout is `None` if no shard of the pipeline has a checkpoint.
    pub stored_layout: Option<KeyLayout>,
    pub used_topics: TopicList,
    pub writer_header: WriterHeader,
    /// These warnings concern the checkpoint topic and the client's settings.
    pub warnings: Vec<Error>,
}

const PASSES_AT_ONCE: usize = 12;
/// A takeover needs two or three reads, and more only while the other side starts producers.
const MOST_READS: usize = 8;
const MOST_JITTER: Duration = Duration::from_millis(500);
/// Each value of `sink.brokers` has its own permits, so that a cluster that is down holds up no other.
static PASS_PERMITS: Mutex<BTreeMap<String, Arc<Semaphore>>> = Mutex::new(BTreeMap::new());

type Decisions = HashMap<(String, u64), Result<Announcement>>;

enum OwnProducer {
    Running(Transactions),
    New(Box<Producer>),
}

pub struct ProducerManager {
    permits: Arc<Semaphore>,
    clients: Arc<Clients>,
    topics: Arc<Topics>,
    pub checkpoints: Checkpoints,
    takeover: Takeover,
    coordinator: Arc<dyn CoordinatorClient>,
    waiting: Mutex<Vec<(FencingToken, oneshot::Sender<Result<Admitted>>)>>,
    current: Mutex<Option<Transactions>>,
    pass_lock: tokio::sync::Mutex<()>,
    fence_lock: tokio::sync::Mutex<()>,
}

impl ProducerManager {
    pub fn new(clients: Arc<Clients>, topics: Arc<Topics>, coordinator: Arc<dyn CoordinatorClient>) -> Arc<Self> {
        let mut permits = PASS_PERMITS.lock();
        let permits = permits
            .entry(clients.config.brokers.clone())
            .or_insert_with(|| Semaphore::new(PASSES_AT_ONCE).into());
        Arc::new(Self {
            permits: permits.clone(),
            checkpoints: Checkpoints::new(clients.clone()),
            takeover: Takeover::new(coordinator.identity(), coordinator.writer()),
            clients,
            topics,
            coordinator,
            waiting: Mutex::default(),
            current: Mutex::default(),
            pass_lock: Default::default(),
            fence_lock: Default::default(),
        })
    }

    pub async fn admit(self: &Arc<Self>, token: FencingToken) -> Result<Admitted> {
        let (reply, admitted) = oneshot::channel();
        self.waiting.lock().push((token, reply));
        // The pass is spawned, so that a task that is stopped does not cut it short for the others.
        tokio::spawn(self.clone().serve_waiting());
        admitted.await.unwrap_or_else(|_| Err(not_owner()))
    }

    pub async fn drain(&self) {
        let current = self.current.lock().clone();
        if let Some(transactions) = current {
            transactions.drain().await;
        }
    }

    /// This method returns the id that the last producer found.
    pub fn cluster_id(&self) -> Option<Arc<str>> {
        self.current.lock().as_ref().map(|current| current.cluster_id.clone())
    }

    pub async fn fence_with_permit(&self) -> Result<()> {
        let _permit = self.acquire_permit().await;
        self.fence().await
    }

    /// Nodes that queued their pipelines in the same order would each fence every writer, at the same moment.
    async fn acquire_permit(&self) -> Option<SemaphorePermit<'_>> {
        if self.permits.available_permits() == 0 {
            tokio::time::sleep(MOST_JITTER.mul_f64(rand::random())).await;
        }
        self.permits.acquire().await.ok()
    }

    async fn fence(&self) -> Result<()> {
        let _one_at_a_time = self.fence_lock.lock().await;
        let mut writers = self.coordinator.unfenced().await?;
        writers.retain(|writer| writer != self.coordinator.writer());
        if writers.is_empty() || Safeguard::Fencing.is_off() {
            return Ok(());
        }
        self.fence_writers(&writers).await?;
        self.coordinator.fenced(&writers).await
    }

    async fn fence_writers(&self, writers: &[String]) -> Result<()> {
        let fencing = writers.iter().map(|writer| Producer::start(&self.clients, writer));
        try_join_all(fencing).await.map(drop)
    }

    async fn serve_waiting(self: Arc<Self>) {
        let _one_at_a_time = self.pass_lock.lock().await;
        if self.waiting.lock().is_empty() {
            return;
        }
        let _permit = self.acquire_permit().await;
        let mut waiting = std::mem::take(&mut *self.waiting.lock());
        waiting.retain(|(_, reply)| !reply.is_closed());
        if waiting.is_empty() {
            return;
        }
        let (tokens, replies): (Vec<_>, Vec<_>) = waiting.into_iter().unzip();
        let outcomes = self.pass(&tokens).await.unwrap_or_else(|error| {
            self.topics.forget();
            tokens.iter().map(|_| Err(error.clone())).collect()
        });
        for (reply, outcome) in replies.into_iter().zip(outcomes) {
            let _ = reply.send(outcome);
        }
    }

    /// This method returns an outcome for each token.
    async fn pass(&self, tokens: &[FencingToken]) -> Result<Vec<Result<Admitted>>> {
        // Steps 1 and 2 touch different ids, so they may overlap; both are over before step 3.
        let (fenced, producer, topic) = tokio::join!(self.fence(), self.producer(), self.topics.for_checkpoints());
        let producer = producer?;
        fenced?;
        let topic = topic?;
        let mut warnings = topic.checkpoint_warnings()?;
        warnings.extend(self.clients.config.client.unused_warning("sink"));
        let transactions = match producer {
            OwnProducer::Running(transactions) => transactions,
            OwnProducer::New(producer) => {
                let started =
                    Transactions::start(*producer, topic.clone(), self.coordinator.clone(), self.topics.clone());
                let started = started.await?;
                self.current.lock().insert(started).clone()
            }
        };
        transactions.watched.add(&topic.name, &topic.id);

        let is_owned = self.coordinator.confirm(tokens).await?;
        let mut owned = Vec::new();
        for (token, is_owned) in tokens.iter().zip(is_owned) {
            if is_owned {
                owned.push(token);
            }
        }
        let (found, mut decisions) = self.read_as_only_writer(&owned).await?;
        let stored_layout = found.layout()?;
        let admit = |token: &FencingToken| {
            let decision = decisions
                .remove(&(token.shard.clone(), token.epoch))
                .ok_or_else(not_owner)?;
            self.takeover.ownership.note(token, decision.is_ok());
            Ok(Admitted {
                writer_header: decision?.writer_header,
                transactions: transactions.clone(),
                checkpoint: found.checkpoint(&token.shard).map(String::from),
                stored_layout: stored_layout.clone(),
                used_topics: found.used_topics(&token.shard),
                warnings: warnings.clone(),
            })
        };
        Ok(tokens.iter().map(admit).collect())
    }

    /// This method carries out step 4, and decides for each token by its shard and epoch.
    async fn read_as_only_writer(&self, tokens: &[&FencingToken]) -> Result<(StoredCheckpoints, Decisions)> {
        let shards: HashSet<_> = tokens.iter().map(|token| token.shard.clone()).collect();
        let mut announcement = self.takeover.first_announcement();
        let mut fenced = HashMap::new();
        for _ in 0..MOST_READS {
            let found = self.checkpoints.read(shards.clone(), Some(&announcement)).await?;
            let mut decisions = Decisions::new();
            let mut foreign_writers = HashSet::new();
            let mut must_announce = false;
            for token in tokens {
                let history = found.history(&token.shard);
                let decision = self.takeover.decide(token, history);
                if let Ok(decision) = &decision {
                    foreign_writers.extend(self.takeover.foreign_writers(history, &fenced));
                    if decision.takes_over && !announcement.takes_over {
                        announcement = decision.clone();
                        must_announce = true;
                    }
                }
                decisions.insert((token.shard.clone(), token.epoch), decision);
            }
            let is_only_writer = foreign_writers.is_empty() && !must_announce;
            if is_only_writer || Safeguard::Fencing.is_off() {
                return Ok((found, decisions));
            }
            let foreign_writers = Vec::from_iter(foreign_writers);
            self.fence_writers(&foreign_writers).await?;
            fenced.extend(
                foreign_writers
                    .into_iter()
                    .map(|foreign_writer| (foreign_writer, found.end)),
            );
        }
        let cause = "another cluster or `tailrace run` keeps starting to write the pipeline";
        Err(Error::new(
            ErrorKind::Blocked,
            cause,
            "Stop one of the two, or rename its pipeline.",
        ))
    }

    async fn producer(&self) -> Result<OwnProducer> {
        // A task that restarts may have batches in the open transaction.
        self.drain().await;
        if let Some(current) = self.current.lock().clone().filter(|current| !current.has_failed()) {
            return Ok(OwnProducer::Running(current));
        }
        let producer = Producer::start(&self.clients, self.coordinator.writer()).await?;
        Ok(OwnProducer::New(producer.into()))
    }
}

fn not_owner() -> Error {
    Error::new(
        ErrorKind::LeaseLost,
        "the task is no longer assigned to this node",
        "Its new owner goes on with it.",
    )
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
    use std::time::Duration;

    use serde_json::json;
    use tokio::task::JoinSet;

    use super::*;

    /// This type keeps each pass at its first question, until the gate is closed.
    struct SlowCluster {
        passes: AtomicUsize,
        gate: Semaphore,
    }

    #[async_trait::async_trait]
    impl CoordinatorClient for SlowCluster {
        fn writer(&self) -> &str {
            "writer"
        }

        fn identity(&self) -> tailrace_connector::WriterIdentity {
            Default::default()
        }

        fn has_run(&self, _: &str) -> bool {
            false
        }

        fn lease_held(&self) -> bool {
            true
        }

        async fn unfenced(&self) -> Result<Vec<String>> {
            self.passes.fetch_add(1, Relaxed);
            let _ = self.gate.acquire().await;
            Ok(Vec::new())
        }

        async fn fenced(&self, _: &[String]) -> Result<()> {
            unreachable!()
        }

        async fn confirm(&self, _: &[FencingToken]) -> Result<Vec<bool>> {
            unreachable!()
        }

        async fn load_checkpoint(&self, _: &str) -> Result<Option<String>> {
            unreachable!()
        }

        async fn store_checkpoint(&self, _: &FencingToken, _: String) -> Result<()> {
            unreachable!()
        }
    }

    /// No client can be made with its settings, so a pass ends as soon as the cluster answers.
    fn pipeline(brokers: &TcpListener, cluster: &Arc<SlowCluster>) -> Arc<ProducerManager> {
        let config = json!({"type": "kafka", "brokers": brokers.local_addr().unwrap(), "client": {"linger.ms": "no"}});
        let clients = Clients::new("p", serde_json::from_value(config).unwrap());
        ProducerManager::new(clients.clone(), Topics::new(clients), cluster.clone())
    }

    #[tokio::test(start_paused = true)]
    async fn of_thousands_of_tasks_only_a_few_pipelines_are_admitted_at_once_for_each_kafka() {
        let cluster = Arc::new(SlowCluster {
            passes: AtomicUsize::new(0),
            gate: Semaphore::new(0),
        });
        let [crowded, other] = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let mut calls = JoinSet::new();
        let mut start_tasks = |producers: Arc<ProducerManager>| {
            for shard in 0..30 {
                let producers = producers.clone();
                let token = FencingToken::new(&shard.to_string(), 1);
                calls.spawn(async move { producers.admit(token).await.map(drop) });
            }
        };
        let passes_once_all_wait = async || {
            // The paused clock moves only when nothing else can.
            tokio::time::sleep(Duration::from_secs(1)).await;
            cluster.passes.load(Relaxed)
        };

        (0..100).for_each(|_| start_tasks(pipeline(&crowded, &cluster)));
        assert_eq!(passes_once_all_wait().await, PASSES_AT_ONCE);
        let idle = pipeline(&crowded, &cluster);
        let fencing = tokio::spawn(async move { idle.fence_with_permit().await });
        assert_eq!(
            passes_once_all_wait().await,
            PASSES_AT_ONCE,
            "fencing waits for a turn too"
        );
        start_tasks(pipeline(&other, &cluster));
        assert_eq!(
            passes_once_all_wait().await,
            PASSES_AT_ONCE + 1,
            "another Kafka has turns of its own"
        );

        // All get their answer only if a pass that fails gives up its turn.
        cluster.gate.close();
        fencing.await.unwrap().unwrap();
        for answer in calls.join_all().await {
            let cause = answer.unwrap_err().cause;
            assert!(cause.starts_with("sink.client:"), "{cause}");
        }
    }
}
