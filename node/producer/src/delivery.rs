//! This module sends batches to their partitions' leaders, in rounds, until each is acknowledged.
//!
//! A round sends the next few batches of every partition, and waits for all answers. A request holds one batch of each
//! of its partitions, since brokers take no more. After a failure the same bytes are sent again from the first batch that
//! was not acknowledged, and the broker drops by their sequence numbers those that it already has.

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::join_all;
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::{ProduceRequest, ProduceResponse, TransactionalId};

use crate::api::TransactionVersion;
use crate::batch::TopicPartition;
use crate::error::{is_retriable, require_no_failure};
use crate::retry::Retries;
use crate::{Address, BatchEncoder, Client, Compression, Record, ResponseError, Result, TopicFailure};

/// A broker remembers this many batches of a producer for each partition.
const MOST_IN_FLIGHT: usize = 5;
const FULL_REQUEST: usize = 4 << 20;
const ALL_REPLICAS: i16 = -1;

pub struct Queue {
    pub partition: TopicPartition,
    pub batches: VecDeque<Bytes>,
    /// A partition takes any sequence number from a producer that is new to it. Until it knows the producer, a batch
    /// could thus overtake one that failed, and only one is sent at a time.
    pub knows_producer: bool,
}

pub struct Delivery<'a> {
    client: &'a Client,
    transaction: Option<(&'a TransactionalId, TransactionVersion)>,
    /// The queues are sorted by their partitions.
    queues: Vec<Queue>,
    last_offset: i64,
}

impl Client {
    /// This method stores one record outside any transaction, at least once, and returns its offset.
    pub async fn send_one(&self, topic: &str, partition: usize, record: impl Record) -> Result<i64> {
        self.partition_counts(&[topic]).await?;
        let mut encoder = BatchEncoder::new(Compression::default());
        encoder.add(topic, partition, usize::MAX, [record])?;
        let queues = encoder.finish().0.into_iter().map(|(partition, batches)| Queue {
            partition,
            batches: batches.into_iter().map(|batch| batch.finish(None)).collect(),
            knows_producer: false,
        });
        Delivery::new(self, None, queues.collect())
            .run(self.config.request_timeout)
            .await
    }
}

impl<'a> Delivery<'a> {
    pub fn new(
        client: &'a Client,
        transaction: Option<(&'a TransactionalId, TransactionVersion)>,
        queues: Vec<Queue>,
    ) -> Self {
        Self {
            client,
            transaction,
            queues,
            last_offset: -1,
        }
    }

    /// This method returns the offset of the batch that was acknowledged last.
    pub async fn run(mut self, limit: Duration) -> Result<i64> {
        let retries = Retries::within(limit, self.client);
        while !self.queues.is_empty() {
            let outcome = self.round().await;
            self.queues.retain(|queue| !queue.batches.is_empty());
            let Err(error) = outcome else { continue };
            let may_have_moved = error.code() != Some(ResponseError::ConcurrentTransactions);
            retries.pause_after(error).await?;
            if may_have_moved {
                self.find_leaders().await?;
            }
        }
        Ok(self.last_offset)
    }

    /// If the brokers cannot say, the next round tries the leaders that are known.
    async fn find_leaders(&self) -> Result<()> {
        let mut topics = Vec::from_iter(self.queues.iter().map(|queue| queue.partition.topic.as_str()));
        topics.dedup();
        self.client.forget_preferred_broker();
        match self.client.refresh(&topics).await {
            Err(error) if !error.is_retriable(true) => Err(error),
            _ => Ok(()),
        }
    }

    async fn round(&mut self) -> Result<()> {
        let mut failures = vec![None; self.queues.len()];
        let mut by_leader = HashMap::<Address, Vec<&Queue>>::new();
        {
            let metadata = self.client.metadata.lock();
            for (queue, failure) in self.queues.iter().zip(&mut failures) {
                match metadata.leader(&queue.partition) {
                    Some(leader) => by_leader.entry(leader.clone()).or_default().push(queue),
                    None => *failure = Some(ResponseError::LeaderNotAvailable),
                }
            }
        }
        let exchanges = by_leader.iter().map(|(leader, queues)| self.exchange(leader, queues));
        let mut connections = Ok(());
        for exchange in join_all(exchanges).await {
            match exchange {
                Ok(pairs) => pairs
                    .iter()
                    .for_each(|(request, answer)| self.settle(request, answer, &mut failures)),
                Err(error) => connections = Err(error),
            }
        }
        let is_refused = failures.iter().flatten().any(|code| !is_retriable(*code));
        let failures = self.queues.iter().zip(failures).filter_map(|(queue, code)| {
            let (code, topic) = (code?, queue.partition.topic.to_string());
            Some(TopicFailure { topic, code })
        });
        let partitions = require_no_failure(failures.collect());
        if is_refused {
            partitions
        } else {
            connections.and(partitions)
        }
    }

    async fn exchange(&self, leader: &Address, queues: &[&Queue]) -> Result<Vec<(ProduceRequest, ProduceResponse)>> {
        let requests = self.requests(queues);
        let version = self.transaction.map_or(TransactionVersion::One, |(_, version)| version);
        let answers = self.client.exchange(leader, &requests, version).await?;
        Ok(requests.into_iter().zip(answers).collect())
    }

    fn requests(&self, queues: &[&Queue]) -> Vec<ProduceRequest> {
        // The broker's wait for its replicas ends before the client's, so that the cause is told.
        let replication_timeout = self.client.config.request_timeout.mul_f64(0.8);
        let empty = ProduceRequest::default()
            .with_transactional_id(self.transaction.map(|(id, _)| id.clone()))
            .with_acks(ALL_REPLICAS)
            .with_timeout_ms(replication_timeout.as_millis() as i32);
        let mut requests: Vec<ProduceRequest> = Vec::new();
        for position in 0..MOST_IN_FLIGHT {
            let mut bytes = FULL_REQUEST;
            for queue in queues.iter().filter(|queue| position == 0 || queue.knows_producer) {
                let Some(batch) = queue.batches.get(position) else {
                    continue;
                };
                if bytes + batch.len() > FULL_REQUEST {
                    requests.push(empty.clone());
                    bytes = 0;
                }
                bytes += batch.len();
                let last = requests.len() - 1;
                add_batch(&mut requests[last], &queue.partition, batch);
            }
        }
        requests
    }

    /// Once a partition has failed, the answers for its later batches are ignored, since those are sent again.
    fn settle(&mut self, request: &ProduceRequest, answer: &ProduceResponse, failures: &mut [Option<ResponseError>]) {
        let mut outcomes = HashMap::new();
        for topic in &answer.responses {
            outcomes.extend(topic.partition_responses.iter().map(|it| ((&topic.name, it.index), it)));
        }
        for topic in &request.topic_data {
            for key in topic.partition_data.iter().map(|it| (&topic.name, it.index)) {
                let found = self
                    .queues
                    .binary_search_by_key(&key, |it| (&it.partition.topic, it.partition.index));
                let Some(index) = found.ok().filter(|index| failures[*index].is_none()) else {
                    continue;
                };
                let Some(outcome) = outcomes.get(&key) else {
                    failures[index] = Some(ResponseError::UnknownServerError);
                    continue;
                };
                match ResponseError::try_from_code(outcome.error_code) {
                    None | Some(ResponseError::DuplicateSequenceNumber) => {
                        self.queues[index].batches.pop_front();
                        self.queues[index].knows_producer = true;
                        self.last_offset = outcome.base_offset;
                    }
                    code => failures[index] = code,
                }
            }
        }
    }
}

fn add_batch(request: &mut ProduceRequest, partition: &TopicPartition, batch: &Bytes) {
    let data = PartitionProduceData::default()
        .with_index(partition.index)
        .with_records(Some(batch.clone()));
    match request.topic_data.last_mut() {
        Some(topic) if topic.name == partition.topic => topic.partition_data.push(data),
        _ => request.topic_data.push(
            TopicProduceData::default()
                .with_name(partition.topic.clone())
                .with_partition_data(vec![data]),
        ),
    }
}
