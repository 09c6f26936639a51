//! This module starts a writer's transactional producer.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use tailrace_change::Result;
use tailrace_kafka::ProducerClient;
use tailrace_producer::TransactionalProducer;

use crate::client::Clients;

pub struct Producer {
    pub transactional: TransactionalProducer,
    pub client: Arc<ProducerClient>,
}

impl Producer {
    /// This function fences every earlier producer of this writer, and waits until its open transaction has ended.
    pub async fn start(clients: &Clients, writer: &str) -> Result<Self> {
        let client = clients.producer_client().await?;
        let id = format!("tailrace-{}-{writer}", clients.pipeline);
        let started = TransactionalProducer::start(client.client.clone(), &id, client.transaction_timeout).await;
        let transactional =
            started.map_err(|error| clients.explain_producer("start a transactional producer", &error))?;
        clients.has_signed_in.store(true, Relaxed);
        Ok(Self { transactional, client })
    }
}
