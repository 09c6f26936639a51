//! This module keeps one connection to each broker, and opens it when a request needs it.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use parking_lot::Mutex;
use rand::seq::SliceRandom;
use tokio::time::{Instant, timeout};

use crate::api::{Api, TransactionVersion};
use crate::connection::Connection;
use crate::metadata::Metadata;
use crate::{Address, Config, Error, ResponseError, Result};

/// Where any broker will do, the next one is asked too if no answer has come within this time.
const PATIENCE: Duration = Duration::from_secs(1);

pub struct Client {
    pub(crate) config: Config,
    pub(crate) metadata: Mutex<Metadata>,
    slots: Mutex<HashMap<Address, Arc<tokio::sync::Mutex<Slot>>>>,
    /// This broker gave the last answer that any broker could have given.
    preferred: Mutex<Option<Address>>,
    has_signed_in: AtomicBool,
}

#[derive(Default)]
struct Slot {
    /// The connection is taken out while it is used, so one whose exchange fails or is cut short is never used again.
    connection: Option<Connection>,
    next_attempt: Option<Instant>,
}

impl Client {
    pub fn new(config: Config) -> Arc<Self> {
        Arc::new(Self {
            config,
            metadata: Mutex::default(),
            slots: Mutex::default(),
            preferred: Mutex::default(),
            has_signed_in: AtomicBool::new(false),
        })
    }

    pub(crate) fn has_signed_in(&self) -> bool {
        self.has_signed_in.load(Relaxed)
    }

    /// A broker that is cut off from its controller keeps giving old answers, so after a failure another is asked.
    pub(crate) fn forget_preferred_broker(&self) {
        self.preferred.lock().take();
    }

    pub(crate) async fn ask_any<R: Api>(&self, request: &R) -> Result<R::Response> {
        let requests = std::slice::from_ref(request);
        let mut candidates = self.candidates().into_iter();
        let mut attempts = FuturesUnordered::new();
        let mut failure = Error::Broker(ResponseError::BrokerNotAvailable);
        loop {
            attempts.extend(candidates.next().map(|broker| async move {
                let answers = self.exchange(&broker, requests, TransactionVersion::One).await;
                (broker, answers)
            }));
            match timeout(PATIENCE, attempts.next()).await {
                Ok(Some((broker, Ok(mut answers)))) => {
                    *self.preferred.lock() = Some(broker);
                    return Ok(answers.remove(0));
                }
                Ok(Some((_, Err(error)))) if !error.is_retriable(self.has_signed_in()) => return Err(error),
                Ok(Some((_, Err(error)))) => failure = error,
                Ok(None) => return Err(failure),
                Err(_) => {}
            }
        }
    }

    pub(crate) async fn exchange<R: Api>(
        &self,
        broker: &Address,
        requests: &[R],
        transactions: TransactionVersion,
    ) -> Result<Vec<R::Response>> {
        let slot = self.slot(broker);
        let mut slot = slot.lock().await;
        let mut connection = self.take_connection(broker, &mut slot).await?;
        let answers = connection.exchange(requests, transactions).await?;
        slot.connection = Some(connection);
        Ok(answers)
    }

    pub(crate) async fn transaction_version(&self, broker: &Address) -> Result<TransactionVersion> {
        let slot = self.slot(broker);
        let mut slot = slot.lock().await;
        let connection = self.take_connection(broker, &mut slot).await?;
        Ok(slot.connection.insert(connection).transaction_version())
    }

    fn slot(&self, broker: &Address) -> Arc<tokio::sync::Mutex<Slot>> {
        self.slots.lock().entry(broker.clone()).or_default().clone()
    }

    async fn take_connection(&self, broker: &Address, slot: &mut Slot) -> Result<Connection> {
        if let Some(connection) = &slot.connection {
            connection.wait_out_throttle().await;
        }
        if let Some(mut connection) = slot.connection.take()
            && connection.is_usable()
            && connection.sign_in_if_due(&self.config).await.is_ok()
        {
            return Ok(connection);
        }
        if let Some(time) = slot.next_attempt {
            tokio::time::sleep_until(time).await;
        }
        slot.next_attempt = Some(Instant::now() + self.config.reconnect_backoff);
        let connection = Box::pin(Connection::open(broker, &self.config)).await?;
        self.has_signed_in.store(true, Relaxed);
        Ok(connection)
    }

    /// The bootstrap addresses stay among them, since all brokers may have moved.
    fn candidates(&self) -> Vec<Address> {
        let mut brokers = self.metadata.lock().brokers();
        let mut bootstrap = self.config.bootstrap.clone();
        bootstrap.retain(|address| !brokers.contains(address));
        brokers.shuffle(&mut rand::rng());
        bootstrap.shuffle(&mut rand::rng());
        brokers.append(&mut bootstrap);
        let preferred = self.preferred.lock();
        brokers.sort_by_key(|broker| Some(broker) != preferred.as_ref());
        brokers
    }
}
