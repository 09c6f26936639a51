//! This module creates a pipeline's clients, and explains their failures in the operator's terms.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rdkafka::ClientConfig;
use rdkafka::client::Client;
use rdkafka::config::{FromClientConfigAndContext, RDKafkaLogLevel};
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use tailrace_change::{Error, ErrorKind, Result};

use crate::config::is_credential;
use crate::iam::Iam;
use crate::{ConnectionConfig, KafkaContext};

pub struct Connection {
    pub pipeline: String,
    /// Credentials that have worked may work again, once a rotated secret has reached every place.
    pub has_signed_in: AtomicBool,
    config: ConnectionConfig,
    /// This is the fix for a topic that the client may not use.
    topic_rights: String,
    iam: Option<Iam>,
}

impl Connection {
    pub fn new(pipeline: &str, config: ConnectionConfig, topic_rights: String) -> Self {
        // Without this call OpenSSL frees its locks at exit, and client threads that are still ending crash.
        openssl_sys::init();
        let iam = config.msk_iam.clone().map(Iam::new);
        Self {
            pipeline: pipeline.to_owned(),
            has_signed_in: AtomicBool::new(false),
            config,
            topic_rights,
            iam,
        }
    }

    /// The user's settings override `settings`. Those that must stand were refused when the file was read.
    pub fn create<C: FromClientConfigAndContext<KafkaContext>>(&self, settings: &[(&str, &str)]) -> Result<C> {
        let section = self.config.section;
        self.client_config(settings)?
            .create_with_context(KafkaContext::default())
            .map_err(|error| {
                let cause = match error {
                    // The error's own message would repeat the value, which may be a secret.
                    KafkaError::ClientConfig(_, description, key, _) if !is_credential(&key) => description,
                    KafkaError::ClientConfig(_, _, key, _) => format!("the value of {key} is not valid"),
                    other => other.to_string(),
                };
                let fix = format!("Correct that setting in [{section}.client].");
                Error::new(ErrorKind::Config, format!("{section}.client: {cause}"), fix)
            })
    }

    fn client_config(&self, settings: &[(&str, &str)]) -> Result<ClientConfig> {
        let section = self.config.section;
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
            config
                .set("security.protocol", "SASL_SSL")
                .set("sasl.mechanism", "OAUTHBEARER");
            // MSK limits the rate of new connections under IAM, and advises a second between attempts.
            config
                .set("reconnect.backoff.ms", "1000")
                .set("reconnect.backoff.max.ms", "5000");
        }
        for (key, value) in self.config.client.iter() {
            let setting = format!("{section}.client.\"{key}\"");
            // librdkafka would take whichever of two names it met last, and they come in no order.
            let key = if key == "compression.codec" {
                "compression.type"
            } else {
                key
            };
            config.set(key, value.reveal(&setting)?);
        }
        if config.get("transactional.id").is_some() {
            config.set(
                "debug",
                config
                    .get("debug")
                    .map_or("broker".into(), |others| format!("broker,{others}")),
            );
        }
        Ok(config)
    }

    /// The owner of a client calls this before each use, and now and then while the client is idle.
    pub fn authorize(&self, client: &Client<KafkaContext>) -> Result<()> {
        match &self.iam {
            Some(iam) => iam
                .authorize(client)
                .map_err(|error| error.context(self.config.section)),
            None => Ok(()),
        }
    }

    /// The words in `doing` complete "cannot ...".
    pub fn explain(&self, doing: &str, error: &KafkaError, context: &KafkaContext) -> Error {
        let mut cause = format!("cannot {doing} at Kafka {}: {error}", self.config.brokers);
        let reported = context.last_error();
        if let Some((_, reason)) = &reported {
            cause = format!("{cause} ({reason})");
        }
        if is_msk_connection_limit(&cause) {
            let fix = "MSK limits the rate of new connections, so the task tries again.";
            return Error::new(ErrorKind::Unavailable, cause, fix);
        }
        let own_code = match error {
            KafkaError::AdminOp(code) => Some(*code),
            other => other.rdkafka_error_code(),
        };
        let reported_code = reported.map(|(code, _)| code);
        let codes: Vec<Code> = own_code.into_iter().chain(reported_code).collect();

        let is_denied = codes.iter().any(|code| {
            matches!(
                code,
                Code::Authentication | Code::SaslAuthenticationFailed | Code::TransactionalIdAuthorizationFailed
            )
        });
        let (mut kind, fix) = codes.iter().find_map(|code| self.diagnose(*code)).unwrap_or_else(|| {
            let fix = format!(
                "Check that the brokers in {}.brokers are up and reachable.",
                self.config.section
            );
            (ErrorKind::Unavailable, fix)
        });
        if is_denied && !self.has_signed_in.load(Relaxed) {
            kind = ErrorKind::PermissionDenied;
        }
        Error::new(kind, cause, fix)
    }

    /// This method returns the fix for a code that has one, with a kind that lets the task try again.
    fn diagnose(&self, code: Code) -> Option<(ErrorKind, String)> {
        let pipeline = &self.pipeline;
        let section = self.config.section;
        let fix = match code {
            Code::Authentication | Code::SaslAuthenticationFailed if self.iam.is_some() => {
                format!(
                    "Check the node's AWS credentials and {section}.msk_iam.region, and allow kafka-cluster:Connect."
                )
            }
            Code::Authentication | Code::SaslAuthenticationFailed => {
                format!("Correct sasl.mechanism, sasl.username and sasl.password in [{section}.client].")
            }
            Code::SSL => format!("Correct security.protocol and the ssl.* settings in [{section}.client]."),
            Code::TransactionalIdAuthorizationFailed | Code::ClusterAuthorizationFailed => format!(
                "Allow it: kafka-acls.sh --add --allow-principal User:NAME --operation Write --operation Describe \
                 --transactional-id tailrace-{pipeline}- --resource-pattern-type prefixed"
            ),
            Code::TopicAuthorizationFailed => self.topic_rights.clone(),
            Code::InvalidRecord => "A compacted topic takes no record without a key: add a key to the table.".into(),
            Code::MessageSizeTooLarge => {
                format!("Lower batch.size in [{section}.client] to the topic's max.message.bytes.")
            }
            Code::Fenced | Code::ProducerFenced | Code::InvalidProducerEpoch => {
                let fix =
                    format!("The task starts again, and stops if another process has taken pipeline {pipeline} over.");
                return Some((ErrorKind::Interrupted, fix));
            }
            _ => return None,
        };
        Some((ErrorKind::Blocked, fix))
    }
}

/// MSK reports its limit as a failed authentication, so only the broker's words tell the two apart.
fn is_msk_connection_limit(message: &str) -> bool {
    message.contains("Too many connects")
}

#[cfg(test)]
mod tests {
    use rdkafka::ClientContext;

    use super::*;
    use crate::ClientSettings;

    #[test]
    fn a_failed_sign_in_is_final_unless_msk_only_had_too_many_connects() {
        let client = ClientSettings::default();
        let config = ConnectionConfig {
            section: "sink",
            brokers: "b:1".into(),
            client,
            msk_iam: None,
        };
        let connection = Connection::new("p", config, String::new());
        let is_fatal = |reason| {
            let context = KafkaContext::default();
            context.error(KafkaError::Global(Code::Authentication), reason);
            connection
                .explain("start", &KafkaError::Flush(Code::OperationTimedOut), &context)
                .is_fatal()
        };
        assert!(is_fatal("SASL authentication error: [7f3e]: Access denied"));
        assert!(!is_fatal("SASL authentication error: [7f3e]: Too many connects"));
    }
}
