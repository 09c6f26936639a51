//! librdkafka clients: their settings, and their failures in the operator's terms.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rdkafka::client::Client;
use rdkafka::config::{FromClientConfigAndContext, RDKafkaLogLevel};
use rdkafka::consumer::ConsumerContext;
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::producer::{DeliveryResult, ProducerContext};
use rdkafka::{ClientConfig, ClientContext, Message};
use tailrace_change::{Error, Result};

use crate::KafkaConfig;
use crate::iam::Iam;

/// How long a request may take before the task says that Kafka is away and tries again.
pub const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

/// Makes one pipeline's clients.
pub struct Clients {
    pub pipeline: String,
    pub config: KafkaConfig,
    pub checkpoint_topic: String,
    /// Credentials that have worked may work again, once a rotated secret has reached every place.
    pub has_signed_in: AtomicBool,
    iam: Option<Iam>,
}

impl Clients {
    pub fn new(pipeline: &str, config: KafkaConfig) -> Arc<Self> {
        // Otherwise OpenSSL frees its locks at exit, under client threads that are still ending, and they crash.
        openssl_sys::init();
        let checkpoint_topic = config.checkpoint_topic.clone().unwrap_or(format!("_tailrace-checkpoints-{pipeline}"));
        let iam = config.msk_iam.clone().map(Iam::new);
        Arc::new(Self {
            pipeline: pipeline.to_owned(),
            iam,
            config,
            checkpoint_topic,
            has_signed_in: AtomicBool::new(false),
        })
    }

    /// Pipelines may share a checkpoint topic. No pipeline's or shard's name holds a slash.
    pub fn checkpoint_key(&self, shard: &str) -> String {
        format!("{}/{shard}", self.pipeline)
    }

    /// The user's settings override `settings`; those that must stand were refused when the file was read.
    pub fn create<C: FromClientConfigAndContext<Listener>>(&self, settings: &[(&str, &str)]) -> Result<C> {
        let mut config = ClientConfig::new();
        config.set("bootstrap.servers", &self.config.brokers);
        config.set("client.id", format!("tailrace-{}", self.pipeline));
        // A closed connection shows for certain only in the debug log, and a commit must know of it.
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
        for (key, value) in common.iter().chain(settings) {
            config.set(*key, *value);
        }
        if self.iam.is_some() {
            config.set("security.protocol", "SASL_SSL").set("sasl.mechanism", "OAUTHBEARER");
        }
        for (key, value) in &self.config.client {
            let setting = format!("sink.client.\"{key}\"");
            // librdkafka would take whichever of two names it met last, and they come in no order.
            let key = if key == "compression.codec" { "compression.type" } else { key };
            config.set(key, value.reveal(&setting)?);
        }
        if config.get("transactional.id").is_some() {
            config.set("debug", config.get("debug").map_or("broker".into(), |others| format!("broker,{others}")));
        }
        config.create_with_context(Listener::default()).map_err(|error| {
            let cause = match error {
                // Its own message would repeat the value, which may be a secret.
                KafkaError::ClientConfig(_, description, key, _) if !KafkaConfig::is_credential(&key) => description,
                KafkaError::ClientConfig(_, _, key, _) => format!("the value of {key} is not valid"),
                other => other.to_string(),
            };
            Error::lasting(format!("sink.client: {cause}"), "Correct that setting in [sink.client].")
        })
    }

    /// To be called before a client is used, and now and then while it is idle.
    pub fn authorize(&self, client: &Client<Listener>) -> Result<()> {
        self.iam.as_ref().map_or(Ok(()), |iam| iam.authorize(client))
    }

    /// `doing` completes "cannot ...".
    pub fn explain(&self, doing: &str, error: &KafkaError, listener: &Listener) -> Error {
        let pipeline = &self.pipeline;
        let mut cause = format!("cannot {doing} at Kafka {}: {error}", self.config.brokers);
        let heard = listener.last.lock().clone();
        if let Some((_, reason)) = &heard {
            cause = format!("{cause} ({reason})");
        }
        let codes = [error.rdkafka_error_code(), heard.map(|(code, _)| code)];
        let advice = codes.into_iter().flatten().find_map(|code| match code {
            Code::Authentication | Code::SaslAuthenticationFailed if self.iam.is_some() => Some(
                "Check the node's AWS credentials and sink.msk_iam.region, and allow kafka-cluster:Connect.".to_owned(),
            ),
            Code::Authentication | Code::SaslAuthenticationFailed => {
                Some("Correct sasl.mechanism, sasl.username and sasl.password in [sink.client].".to_owned())
            }
            Code::SSL => Some("Correct security.protocol and the ssl.* settings in [sink.client].".to_owned()),
            Code::TransactionalIdAuthorizationFailed | Code::ClusterAuthorizationFailed => Some(format!(
                "Allow it: kafka-acls.sh --add --allow-principal User:NAME --operation Write --operation Describe \
                 --transactional-id tailrace-{pipeline}- --resource-pattern-type prefixed"
            )),
            Code::TopicAuthorizationFailed => Some(format!(
                "Allow Describe and Write on the topics prefixed {pipeline}., and Describe, Read and Write on {}. \
                 Allow Create too, or create them yourself.",
                self.checkpoint_topic
            )),
            Code::Fenced | Code::ProducerFenced | Code::InvalidProducerEpoch => Some(format!(
                "If this repeats, another process runs a pipeline named {pipeline}: stop it, or rename one."
            )),
            Code::InvalidRecord => {
                Some("A compacted topic takes no record without a key: add a key to the table.".into())
            }
            Code::MessageSizeTooLarge => {
                Some("Lower batch.size in [sink.client] to the topic's max.message.bytes.".into())
            }
            _ => None,
        });
        let refusals = [Code::Authentication, Code::SaslAuthenticationFailed, Code::TransactionalIdAuthorizationFailed];
        let lasting = codes.iter().flatten().any(|code| refusals.contains(code)) && !self.has_signed_in.load(Relaxed);
        let fix = advice.unwrap_or("Check that the brokers in sink.brokers are up and reachable.".into());
        Error { lasting, cause, fix }
    }
}

/// Keeps what librdkafka says on the side, since a call's own error is often only "timed out".
#[derive(Default)]
pub struct Listener {
    last: Mutex<Option<(Code, String)>>,
    disconnects: AtomicU64,
    /// The offset of the last record that was reported on, or why it has none.
    pub delivered: Mutex<Option<Result<i64, Code>>>,
    /// When the IAM token that the client holds was made.
    pub token_made: Mutex<Option<Instant>>,
}

impl Listener {
    /// From the transaction coordinator.
    pub fn disconnects(&self) -> u64 {
        self.disconnects.load(Relaxed)
    }

    pub fn forget(&self) {
        self.last.lock().take();
    }
}

impl ClientContext for Listener {
    fn log(&self, _: RDKafkaLogLevel, facility: &str, message: &str) {
        if facility == "FAIL" && message.contains("TxnCoordinator") {
            self.disconnects.fetch_add(1, Relaxed);
        }
        tracing::debug!(target: "librdkafka", "{facility}: {message}");
    }

    fn error(&self, error: KafkaError, reason: &str) {
        let code = error.rdkafka_error_code().unwrap_or(Code::Fail);
        if !matches!(code, Code::AllBrokersDown | Code::PartitionEOF) {
            *self.last.lock() = Some((code, reason.to_owned()));
        }
    }
}

impl ConsumerContext for Listener {}

impl ProducerContext for Listener {
    type DeliveryOpaque = ();

    fn delivery(&self, result: &DeliveryResult<'_>, (): ()) {
        *self.delivered.lock() = Some(match result {
            Ok(message) => Ok(message.offset()),
            Err((error, _)) => Err(error.rdkafka_error_code().unwrap_or(Code::Fail)),
        });
        if let Err((KafkaError::MessageProduction(code), message)) = result
            && !matches!(code, Code::PurgeQueue | Code::PurgeInflight)
        {
            *self.last.lock() = Some((*code, format!("topic {}: {code}", message.topic())));
        }
    }
}

/// Runs a blocking librdkafka call off the async threads.
pub async fn blocking<T: Send + 'static>(call: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(call).await.unwrap_or_else(|error| {
        Err(Error::passing(format!("a call to Kafka was cut short: {error}"), "The task restarts by itself."))
    })
}
