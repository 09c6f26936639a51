//! librdkafka clients: their settings, and their failures in the operator's terms.

mod iam;
mod inquiry;
mod polling;

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
pub use polling::Polling;
use rdkafka::client::Client;
use rdkafka::config::{FromClientConfigAndContext, RDKafkaLogLevel};
use rdkafka::consumer::ConsumerContext;
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::message::ToBytes;
use rdkafka::producer::{BaseProducer, BaseRecord, DeliveryResult, Producer, ProducerContext};
use rdkafka::{ClientConfig, ClientContext, Message};
use tailrace_change::{Error, Result};
use tailrace_settings::Secret;

use crate::iam::Iam;
pub use crate::iam::IamConfig;
pub use crate::inquiry::{Descriptions, Inquiry, TopicDescription, describe_topics};

/// How long a request may take before the task says that Kafka is away and tries again.
pub const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

/// MSK reports this as a failed authentication.
const TOO_MANY_CONNECTS: &str = "Too many connects";

/// Settings that the guarantees rest on, or that have a key of their own.
const RESERVED: &[&str] = &[
    "acks",
    "allow.auto.create.topics",
    "auto.offset.reset",
    "bootstrap.servers",
    "client.rack",
    "delivery.report.only.error",
    "enable.auto.commit",
    "enable.idempotence",
    "enable.partition.eof",
    "isolation.level",
    "log.connection.close",
    "metadata.broker.list",
    "plugin.library.paths",
    "request.required.acks",
    "sasl.kerberos.kinit.cmd",
    "transactional.id",
];

/// How a pipeline's source or sink reaches Kafka.
#[derive(Clone)]
pub struct Access {
    /// `source` or `sink`.
    pub section: &'static str,
    pub brokers: String,
    pub client: BTreeMap<String, Secret>,
    pub msk_iam: Option<IamConfig>,
}

impl Access {
    pub fn validate(&self) -> Result<(), String> {
        let section = self.section;
        if self.brokers.trim().is_empty() {
            return Err(format!("{section}.brokers is empty; give \"host:port,host:port\""));
        }
        self.msk_iam.iter().try_for_each(|iam| iam.validate().map_err(|cause| format!("{section}.{cause}")))?;
        for key in self.client.keys() {
            if RESERVED.contains(&key.strip_prefix("topic.").unwrap_or(key)) {
                return Err(format!("{section}.client.\"{key}\" cannot be set in a pipeline; remove it"));
            }
            let known = rdkafka::ClientConfig::new()
                .set(key, "0")
                .create_native_config()
                .map_or_else(|error| !error.to_string().contains("No such configuration property"), |_| true);
            if !known {
                return Err(format!(
                    "{section}.client.\"{key}\" is not a librdkafka setting; Java's names often differ"
                ));
            }
        }
        Ok(())
    }
}

/// Whether a client setting holds a credential.
pub fn is_credential(key: &str) -> bool {
    ["password", "secret", "passphrase", "key.pem", "oauthbearer.config"].iter().any(|word| key.contains(word))
}

/// Makes one pipeline's clients.
pub struct Connection {
    pub pipeline: String,
    /// Credentials that have worked may work again, once a rotated secret has reached every place.
    pub has_signed_in: AtomicBool,
    access: Access,
    /// What to allow when a topic is refused.
    topic_rights: String,
    iam: Option<Iam>,
}

impl Connection {
    pub fn new(pipeline: &str, access: Access, topic_rights: String) -> Self {
        // Otherwise OpenSSL frees its locks at exit, under client threads that are still ending, and they crash.
        openssl_sys::init();
        let iam = access.msk_iam.clone().map(Iam::new);
        Self { pipeline: pipeline.to_owned(), has_signed_in: AtomicBool::new(false), access, topic_rights, iam }
    }

    /// The user's settings override `settings`; those that must stand were refused when the file was read.
    pub fn create<C: FromClientConfigAndContext<Listener>>(&self, settings: &[(&str, &str)]) -> Result<C> {
        let (mut config, section) = (ClientConfig::new(), self.access.section);
        config.set("bootstrap.servers", &self.access.brokers);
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
            // MSK limits the rate of new connections under IAM, and advises a second between attempts.
            config.set("reconnect.backoff.ms", "1000").set("reconnect.backoff.max.ms", "5000");
        }
        for (key, value) in &self.access.client {
            let setting = format!("{section}.client.\"{key}\"");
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
                KafkaError::ClientConfig(_, description, key, _) if !is_credential(&key) => description,
                KafkaError::ClientConfig(_, _, key, _) => format!("the value of {key} is not valid"),
                other => other.to_string(),
            };
            Error::lasting(format!("{section}.client: {cause}"), format!("Correct that setting in [{section}.client]."))
        })
    }

    /// To be called before a client is used, and now and then while it is idle.
    pub fn authorize(&self, client: &Client<Listener>) -> Result<()> {
        self.iam.as_ref().map_or(Ok(()), |iam| iam.authorize(client).map_err(|it| it.context(self.access.section)))
    }

    /// `doing` completes "cannot ...".
    pub fn explain(&self, doing: &str, error: &KafkaError, listener: &Listener) -> Error {
        let (pipeline, section) = (&self.pipeline, self.access.section);
        let mut cause = format!("cannot {doing} at Kafka {}: {error}", self.access.brokers);
        let heard = listener.last.lock().clone();
        if let Some((_, reason)) = &heard {
            cause = format!("{cause} ({reason})");
        }
        if cause.contains(TOO_MANY_CONNECTS) {
            return Error::passing(cause, "MSK limits the rate of new connections, so the task tries again.");
        }
        let own_code = if let KafkaError::AdminOp(code) = error { Some(*code) } else { error.rdkafka_error_code() };
        let codes = [own_code, heard.map(|(code, _)| code)];
        let advice = codes.into_iter().flatten().find_map(|code| match code {
            Code::Authentication | Code::SaslAuthenticationFailed if self.iam.is_some() => Some(format!(
                "Check the node's AWS credentials and {section}.msk_iam.region, and allow kafka-cluster:Connect."
            )),
            Code::Authentication | Code::SaslAuthenticationFailed => {
                Some(format!("Correct sasl.mechanism, sasl.username and sasl.password in [{section}.client]."))
            }
            Code::SSL => Some(format!("Correct security.protocol and the ssl.* settings in [{section}.client].")),
            Code::TransactionalIdAuthorizationFailed | Code::ClusterAuthorizationFailed => Some(format!(
                "Allow it: kafka-acls.sh --add --allow-principal User:NAME --operation Write --operation Describe \
                 --transactional-id tailrace-{pipeline}- --resource-pattern-type prefixed"
            )),
            Code::TopicAuthorizationFailed => Some(self.topic_rights.clone()),
            Code::Fenced | Code::ProducerFenced | Code::InvalidProducerEpoch => {
                Some(format!("The task starts again, and stops if another process has taken pipeline {pipeline} over."))
            }
            Code::InvalidRecord => {
                Some("A compacted topic takes no record without a key: add a key to the table.".into())
            }
            Code::MessageSizeTooLarge => {
                Some(format!("Lower batch.size in [{section}.client] to the topic's max.message.bytes."))
            }
            _ => None,
        });
        let refusals = [Code::Authentication, Code::SaslAuthenticationFailed, Code::TransactionalIdAuthorizationFailed];
        let lasting = codes.iter().flatten().any(|code| refusals.contains(code)) && !self.has_signed_in.load(Relaxed);
        let fix = advice.unwrap_or(format!("Check that the brokers in {section}.brokers are up and reachable."));
        Error { lasting, cause, fix }
    }
}

/// Keeps what librdkafka says on the side, since a call's own error is often only "timed out".
#[derive(Default)]
pub struct Listener {
    last: Mutex<Option<(Code, String)>>,
    disconnects: AtomicU64,
    /// The offset of the last record that was reported on, or why it has none.
    delivered: Mutex<Option<Result<i64, Code>>>,
    /// The topics that a write was refused to, for a reason of their own.
    refusals: Mutex<BTreeMap<String, Code>>,
    /// When the IAM token that the client holds was made.
    token_made: Mutex<Option<Instant>>,
}

impl Listener {
    /// From the transaction coordinator.
    pub fn disconnects(&self) -> u64 {
        self.disconnects.load(Relaxed)
    }

    pub fn refusals(&self) -> BTreeMap<String, Code> {
        self.refusals.lock().clone()
    }

    pub fn note_failed_write(&self, topic: &str, code: Code) {
        if matches!(
            code,
            Code::TopicAuthorizationFailed | Code::InvalidTopic | Code::InvalidRecord | Code::MessageSizeTooLarge
        ) {
            self.refusals.lock().insert(topic.to_owned(), code);
        }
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
            self.note_failed_write(message.topic(), *code);
            *self.last.lock() = Some((*code, format!("topic {}: {code}", message.topic())));
        }
    }
}

/// Sends the only record that the producer has under way, and gives its offset once it is stored.
pub fn send_and_wait<K, P>(producer: &BaseProducer<Listener>, record: BaseRecord<K, P>) -> Result<i64, KafkaError>
where
    K: ToBytes + ?Sized,
    P: ToBytes + ?Sized,
{
    producer.send(record).map_err(|(error, _)| error)?;
    let polling = Polling::start();
    loop {
        // The wrapper's own wait spins through its last millisecond.
        std::thread::sleep(polling.step());
        producer.poll(Duration::ZERO);
        let outcome = producer.context().delivered.lock().take();
        if outcome.is_some() || !polling.has_time() {
            return outcome.unwrap_or(Err(Code::MessageTimedOut)).map_err(KafkaError::MessageProduction);
        }
    }
}

/// Runs a blocking librdkafka call off the async threads.
pub async fn blocking<T: Send + 'static>(call: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    let call = || tailrace_supervision::contained_blocking(call);
    tokio::task::spawn_blocking(call).await.unwrap_or_else(|error| {
        Err(Error::passing(format!("a call to Kafka was cut short: {error}"), "The task restarts by itself."))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failed_sign_in_is_final_unless_msk_only_had_too_many_connects() {
        let access = Access { section: "sink", brokers: "b:1".into(), client: BTreeMap::new(), msk_iam: None };
        let connection = Connection::new("p", access, String::new());
        let is_lasting = |reason| {
            let listener = Listener::default();
            listener.error(KafkaError::Global(Code::Authentication), reason);
            connection.explain("start", &KafkaError::Flush(Code::OperationTimedOut), &listener).lasting
        };
        assert!(is_lasting("SASL authentication error: [7f3e]: Access denied"));
        assert!(!is_lasting("SASL authentication error: [7f3e]: Too many connects"));
    }
}
