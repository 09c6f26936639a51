//! This module creates a pipeline's clients.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use parking_lot::Mutex;
use rdkafka::ClientConfig;
use rdkafka::client::Client;
use rdkafka::config::{FromClientConfigAndContext, RDKafkaLogLevel};
use rdkafka::error::KafkaError;
use tailrace_change::{Error, ErrorKind, Result};
use tailrace_producer::{ByTopic, TopicDescription};
use tokio::runtime::Handle;
use tokio::sync::OnceCell;

use crate::config::is_credential;
use crate::revealed::RevealedSettings;
use crate::tokens::Tokens;
use crate::{ConnectionConfig, KafkaContext, ProducerClient, blocking, oauth};

pub struct Connection {
    pub pipeline: String,
    /// Credentials that have worked may work again, once a rotated secret has reached every place.
    pub has_signed_in: AtomicBool,
    pub runtime: Handle,
    pub(crate) config: ConnectionConfig,
    /// This is the fix for a topic that the client may not use.
    pub(crate) topic_rights: String,
    pub(crate) tokens: Option<Arc<Tokens>>,
    producer_client: Mutex<Arc<OnceCell<Arc<ProducerClient>>>>,
}

impl Connection {
    pub fn new(pipeline: &str, config: ConnectionConfig, topic_rights: String) -> Self {
        // Without this call OpenSSL frees its locks at exit, and client threads that are still ending crash.
        openssl::init();
        Self {
            pipeline: pipeline.to_owned(),
            has_signed_in: AtomicBool::new(false),
            runtime: Handle::current(),
            tokens: Tokens::of(&config).map(Arc::new),
            config,
            topic_rights,
            producer_client: Mutex::default(),
        }
    }

    /// This method makes a client of librdkafka's. The user's settings override `settings`. Those that must stand were
    /// refused when the file was read.
    pub fn create<C: FromClientConfigAndContext<KafkaContext>>(&self, settings: &[(&str, &str)]) -> Result<C> {
        let config = self.client_config(settings, &self.config.reveal()?);
        let client = config.create_with_context(KafkaContext::default());
        client.map_err(|error| self.invalid_setting(error))
    }

    /// All that the pipeline writes from this node shares this client's connections.
    pub async fn producer_client(&self) -> Result<Arc<ProducerClient>> {
        let cell = self.producer_client.lock().clone();
        let create = async || {
            let settings = self.config.reveal()?;
            // librdkafka checks each value, so that both kinds of client refuse the same ones.
            if let Err(error) = self.client_config(&[], &settings).create_native_config() {
                return Err(self.invalid_setting(error));
            }
            let (pipeline, brokers, tokens) = (self.pipeline.clone(), self.config.brokers.clone(), self.tokens.clone());
            blocking(move || ProducerClient::new(&pipeline, &brokers, &settings, tokens).map(Arc::new)).await
        };
        cell.get_or_try_init(create).await.cloned()
    }

    pub async fn describe_topics(&self, names: &[&str]) -> Result<ByTopic<TopicDescription>> {
        let described = self.producer_client().await?.client.describe(names).await;
        described.map_err(|error| match names {
            [name] => self.explain_producer(&format!("look up topic {name}"), &error),
            _ => self.explain_producer("look up topics", &error),
        })
    }

    /// The next use makes a new client, which knows nothing of the brokers and reads its secrets afresh.
    pub fn discard_producer_client(&self) {
        *self.producer_client.lock() = Arc::default();
    }

    /// The owner of a client of librdkafka's calls this before each use, and now and then while the client is idle.
    pub fn authorize(&self, client: &Client<KafkaContext>) -> Result<()> {
        self.tokens
            .as_ref()
            .map_or(Ok(()), |tokens| tokens.authorize(client, &self.runtime))
    }

    fn client_config(&self, settings: &[(&str, &str)], chosen: &RevealedSettings) -> ClientConfig {
        let mut config = ClientConfig::new();
        config.set("bootstrap.servers", &self.config.brokers);
        config.set("client.id", format!("tailrace-{}", self.pipeline));
        // The client's lines are passed on at the debug level, whatever their own.
        config.set_log_level(RDKafkaLogLevel::Debug);
        let common = [
            ("allow.auto.create.topics", "false"),
            ("enable.metrics.push", "false"),
            ("reconnect.backoff.ms", "20"),
            ("reconnect.backoff.max.ms", "1000"),
            ("retry.backoff.ms", "10"),
            ("socket.keepalive.enable", "true"),
            ("socket.nagle.disable", "true"),
        ];
        let chosen = chosen.iter().filter(|(key, _)| !oauth::is_own_setting(key));
        for (key, value) in common.iter().chain(settings).copied().chain(chosen) {
            config.set(key, value);
        }
        config
    }

    fn invalid_setting(&self, error: KafkaError) -> Error {
        let section = self.config.section;
        let cause = match error {
            // The error's own message would repeat the value, which may be a secret.
            KafkaError::ClientConfig(_, description, key, _) if !is_credential(&key) => description,
            KafkaError::ClientConfig(_, _, key, _) => format!("the value of {key} is not valid"),
            other => other.to_string(),
        };
        let fix = format!("Correct that setting in [{section}.client].");
        Error::new(ErrorKind::Config, format!("{section}.client: {cause}"), fix)
    }
}
