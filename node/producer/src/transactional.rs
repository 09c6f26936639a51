//! This module speaks to a transaction's coordinator, and numbers its batches.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use kafka_protocol::messages::add_partitions_to_txn_request::AddPartitionsToTxnTopic;
use kafka_protocol::messages::{
    AddPartitionsToTxnRequest, AddPartitionsToTxnResponse, EndTxnRequest, FindCoordinatorRequest,
    InitProducerIdRequest, TransactionalId,
};

use crate::api::{Api, TransactionVersion};
use crate::batch::{ProducerIdentity, TopicPartition};
use crate::delivery::{Delivery, Queue};
use crate::error::{require_no_failure, require_success};
use crate::metadata::address;
use crate::retry::Retries;
use crate::{Address, Batches, Client, Error, ResponseError, Result, TopicFailure};

const TRANSACTION_KEY: i8 = 1;

pub struct TransactionalProducer {
    client: Arc<Client>,
    id: TransactionalId,
    transaction_timeout: Duration,
    coordinator: Option<Address>,
    version: TransactionVersion,
    identity: ProducerIdentity,
    /// This map holds the next sequence number of each partition that was written in this epoch.
    sequences: HashMap<TopicPartition, i32>,
    /// These partitions have acknowledged a batch with this producer's id.
    written: HashSet<TopicPartition>,
    /// These partitions are in the open transaction.
    added: BTreeSet<TopicPartition>,
    /// A batch or a commit may still be on its way to a broker.
    has_unanswered: bool,
}

impl TransactionalProducer {
    /// This function fences every earlier producer of this id, and waits until its open transaction has ended. Kafka
    /// aborts a transaction that is open for longer than the timeout.
    pub async fn start(client: Arc<Client>, id: &str, transaction_timeout: Duration) -> Result<Self> {
        let mut producer = Self {
            client,
            id: TransactionalId(id.to_owned().into()),
            transaction_timeout,
            coordinator: None,
            version: TransactionVersion::One,
            identity: ProducerIdentity { id: -1, epoch: -1 },
            sequences: HashMap::new(),
            written: HashSet::new(),
            added: BTreeSet::new(),
            has_unanswered: false,
        };
        let request = InitProducerIdRequest::default()
            .with_transactional_id(Some(producer.id.clone()))
            .with_transaction_timeout_ms(transaction_timeout.as_millis() as i32);
        let answer = producer
            .ask(request, |answer| require_success(answer.error_code), Resend::Always)
            .await?;
        producer.identity = ProducerIdentity {
            id: answer.producer_id.0,
            epoch: answer.producer_epoch,
        };
        let coordinator = producer.coordinator().await?;
        producer.version = producer.client.transaction_version(&coordinator).await?;
        Ok(producer)
    }

    /// This method adds the batches to the open transaction, or begins one. It returns once all are acknowledged. The
    /// client must know their topics, as it does after [`Client::partition_counts`].
    pub async fn send(&mut self, batches: Batches) -> Result<()> {
        let new = batches.0.keys().filter(|partition| !self.added.contains(partition));
        let new = Vec::from_iter(new.cloned());
        self.added.extend(new.iter().cloned());
        if self.version == TransactionVersion::One && !new.is_empty() {
            self.add_partitions(&new).await?;
        }
        let mut queues = Vec::with_capacity(batches.0.len());
        for (partition, batches) in batches.0 {
            let next = self.sequences.entry(partition.clone()).or_default();
            let batches = batches.into_iter().map(|batch| {
                let first = std::mem::replace(next, sequence_after(*next, batch.records));
                batch.finish(Some((self.identity, first)))
            });
            queues.push(Queue {
                batches: batches.collect(),
                knows_producer: !self.written.insert(partition.clone()),
                partition,
            });
        }
        self.has_unanswered = true;
        let delivery = Delivery::new(&self.client, Some((&self.id, self.version)), queues);
        let outcome = delivery.run(self.transaction_timeout).await;
        self.has_unanswered = outcome.as_ref().is_err_and(|error| error.is_retriable(true));
        outcome.map(drop)
    }

    pub async fn commit(&mut self) -> Result<()> {
        if self.added.is_empty() {
            return Ok(());
        }
        // Within one epoch, a commit that is sent twice could arrive late, and end the next transaction halfway.
        let resend = match self.version {
            TransactionVersion::One => Resend::IfAnswered,
            TransactionVersion::Two => Resend::Always,
        };
        self.has_unanswered = true;
        let request = self.ending(true);
        let answer = match self
            .ask(request, |answer| require_success(answer.error_code), resend)
            .await
        {
            Err(error @ Error::NoAnswer { .. }) => return Err(Error::CommitUnknown(error.into())),
            answer => answer?,
        };
        self.has_unanswered = false;
        self.added.clear();
        if self.version == TransactionVersion::Two {
            // A producer whose epochs have run out gets a new id.
            if answer.producer_id != self.identity.id {
                self.written.clear();
            }
            self.identity = ProducerIdentity {
                id: answer.producer_id.0,
                epoch: answer.producer_epoch,
            };
            self.sequences.clear();
        }
        Ok(())
    }

    /// This method frees readers sooner than the next producer or the timeout would, where that is safe. Within one
    /// epoch, a batch that arrived after the abort would begin a transaction that nothing ends.
    pub async fn abort(mut self) -> Result<()> {
        if self.added.is_empty() || (self.has_unanswered && self.version == TransactionVersion::One) {
            return Ok(());
        }
        let request = self.ending(false);
        self.ask(request, |answer| require_success(answer.error_code), Resend::Always)
            .await
            .map(drop)
    }

    fn ending(&self, is_commit: bool) -> EndTxnRequest {
        EndTxnRequest::default()
            .with_transactional_id(self.id.clone())
            .with_producer_id(self.identity.id.into())
            .with_producer_epoch(self.identity.epoch)
            .with_committed(is_commit)
    }

    async fn add_partitions(&mut self, sorted: &[TopicPartition]) -> Result<()> {
        let topics = sorted.chunk_by(|a, b| a.topic == b.topic).map(|partitions| {
            AddPartitionsToTxnTopic::default()
                .with_name(partitions[0].topic.clone())
                .with_partitions(partitions.iter().map(|partition| partition.index).collect())
        });
        let request = AddPartitionsToTxnRequest::default()
            .with_v3_and_below_transactional_id(self.id.clone())
            .with_v3_and_below_producer_id(self.identity.id.into())
            .with_v3_and_below_producer_epoch(self.identity.epoch)
            .with_v3_and_below_topics(topics.collect());
        self.ask(request, require_added, Resend::Always).await.map(drop)
    }

    /// This method asks the coordinator, wherever that moves, until `check` accepts its answer.
    async fn ask<R: Api>(
        &mut self,
        request: R,
        check: impl Fn(&R::Response) -> Result<()>,
        resend: Resend,
    ) -> Result<R::Response> {
        let client = self.client.clone();
        // An open transaction waits out a coordinator's failover. At the start nothing is lost by failing soon.
        let limit = if self.added.is_empty() {
            client.config.request_timeout
        } else {
            self.transaction_timeout
        };
        let retries = Retries::within(limit, &client);
        let requests = [request];
        loop {
            let error = match self.coordinator().await {
                Ok(coordinator) => match client.exchange(&coordinator, &requests, self.version).await {
                    Ok(mut answers) => match check(&answers[0]) {
                        Ok(()) => return Ok(answers.remove(0)),
                        Err(error) => error,
                    },
                    Err(error @ Error::NoAnswer { .. }) if resend == Resend::IfAnswered => return Err(error),
                    Err(error) => error,
                },
                Err(error) => error,
            };
            if error.code() != Some(ResponseError::ConcurrentTransactions) {
                self.coordinator = None;
                client.forget_preferred_broker();
            }
            retries.pause_after(error).await?;
        }
    }

    async fn coordinator(&mut self) -> Result<Address> {
        if let Some(known) = &self.coordinator {
            return Ok(known.clone());
        }
        let request = FindCoordinatorRequest::default()
            .with_key(self.id.0.clone())
            .with_key_type(TRANSACTION_KEY);
        let answer = self.client.ask_any(&request).await?;
        require_success(answer.error_code)?;
        Ok(self.coordinator.insert(address(&answer.host, answer.port)).clone())
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Resend {
    Always,
    IfAnswered,
}

/// If one partition is refused, the broker tries none of the others, and says so for each.
fn require_added(answer: &AddPartitionsToTxnResponse) -> Result<()> {
    let mut failures = Vec::new();
    for topic in &answer.results_by_topic_v3_and_below {
        let codes = topic.results_by_partition.iter().map(|it| it.partition_error_code);
        failures.extend(codes.filter_map(ResponseError::try_from_code).map(|code| TopicFailure {
            topic: topic.name.to_string(),
            code,
        }));
    }
    let was_tried = |failure: &TopicFailure| failure.code != ResponseError::OperationNotAttempted;
    if failures.iter().any(was_tried) {
        failures.retain(was_tried);
    }
    require_no_failure(failures)
}

/// Sequence numbers go on at 0 after the largest.
fn sequence_after(first: i32, records: i32) -> i32 {
    first.wrapping_add(records) & i32::MAX
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sequence_numbers_wrap_as_the_brokers_do() {
        let after = |records| sequence_after(i32::MAX - 1, records);
        assert_eq!([1, 2, 5].map(after), [i32::MAX, 0, 3]);
    }
}
