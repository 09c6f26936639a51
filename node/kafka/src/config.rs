//! A pipeline's source or sink reaches Kafka with these settings.

use std::borrow::Cow;
use std::collections::BTreeMap;

use rdkafka::ClientConfig;
use rdkafka::error::KafkaError;
use rdkafka::types::RDKafkaConfRes;
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::Deserialize;
use tailrace_settings::{Secret, Template};

use crate::IamConfig;
use crate::producer_client::addresses;

/// A setting holds a credential if its name contains one of these words.
const CREDENTIAL_WORDS: [&str; 5] = ["password", "secret", "passphrase", "key.pem", "oauthbearer.config"];

/// A pipeline may not change these settings, since the guarantees rest on them or they have a key of their own.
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

/// The librdkafka settings in `[sink.client]` or `[source.client]`. Its schema marks those that hold credentials as
/// secrets.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(transparent)]
pub struct ClientSettings(BTreeMap<String, Template>);

impl ClientSettings {
    pub fn get(&self, key: &str) -> Option<&Template> {
        self.0.get(key)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &Template)> {
        self.0.iter().map(|(key, value)| (key.as_str(), value))
    }
}

impl JsonSchema for ClientSettings {
    fn schema_name() -> Cow<'static, str> {
        "ClientSettings".into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        let words = CREDENTIAL_WORDS.join("|").replace('.', r"\.");
        let secret_keys = format!("{words}|^token$");
        let secret = generator.subschema_for::<Secret>();
        let plain = generator.subschema_for::<Template>();
        schemars::json_schema!({
            "type": "object",
            "patternProperties": { secret_keys: secret },
            "additionalProperties": plain,
        })
    }
}

pub fn is_credential(key: &str) -> bool {
    CREDENTIAL_WORDS.iter().any(|word| key.contains(word))
}

#[derive(Clone)]
pub struct ConnectionConfig {
    /// Messages name this section of the pipeline file, which is `source` or `sink`.
    pub section: &'static str,
    pub brokers: String,
    pub client: ClientSettings,
    pub msk_iam: Option<IamConfig>,
}

impl ConnectionConfig {
    pub fn validate(&self) -> Result<(), String> {
        let section = self.section;
        addresses(&self.brokers).map_err(|cause| format!("{section}.brokers {cause}; give \"host:port,host:port\""))?;
        if let Some(iam) = &self.msk_iam {
            iam.validate().map_err(|cause| format!("{section}.{cause}"))?;
        }
        for (key, _) in self.client.iter() {
            if RESERVED.contains(&key.strip_prefix("topic.").unwrap_or(key)) {
                return Err(format!(
                    "{section}.client.\"{key}\" cannot be set in a pipeline; remove it"
                ));
            }
            if !is_known_to_librdkafka(key) {
                return Err(format!(
                    "{section}.client.\"{key}\" is not a librdkafka setting; Java's names often differ"
                ));
            }
        }
        Ok(())
    }
}

fn is_known_to_librdkafka(key: &str) -> bool {
    let trial = ClientConfig::new().set(key, "0").create_native_config();
    !matches!(
        trial,
        Err(KafkaError::ClientConfig(RDKafkaConfRes::RD_KAFKA_CONF_UNKNOWN, ..))
    )
}

#[cfg(test)]
mod tests {
    use tailrace_settings::{replace_secrets, schema_of};

    use super::*;

    #[test]
    fn exactly_the_settings_that_hold_credentials_are_secrets() {
        let secret = [
            "sasl.oauthbearer.client.secret",
            "sasl.oauthbearer.config",
            "sasl.oauthbearer.assertion.private.key.passphrase",
            "sasl.password",
            "ssl.key.pem",
            "token",
        ];
        let shown = [
            "sasl.oauthbearer.token.endpoint.url",
            "sasl.username",
            "ssl.ca.pem",
            "ssl.key_pem",
        ];
        let table: toml::Table = secret
            .iter()
            .chain(&shown)
            .map(|key| (key.to_string(), "x".into()))
            .collect();
        let mut client = toml::Value::Table(table);
        replace_secrets(
            "sink.client",
            &mut client,
            &schema_of::<ClientSettings>(),
            &mut |_, _| "(hidden)".into(),
        );
        for key in secret {
            assert_eq!(client[key].as_str(), Some("(hidden)"), "{key}");
        }
        for key in shown {
            assert_eq!(client[key].as_str(), Some("x"), "{key}");
        }
    }

    #[test]
    fn only_a_name_that_librdkafka_lacks_is_unknown() {
        for key in ["linger.ms", "security.protocol", "topic.compression.codec"] {
            assert!(is_known_to_librdkafka(key), "{key}");
        }
        assert!(!is_known_to_librdkafka("sasl.jaas.conf"));
    }
}
