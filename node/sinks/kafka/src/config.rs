use std::collections::BTreeMap;
use std::time::Duration;

use serde::Deserialize;
use tailrace_change::Secret;

use crate::iam::IamConfig;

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

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct KafkaConfig {
    #[serde(rename = "type")]
    _type: serde::de::IgnoredAny,
    pub brokers: String,
    pub checkpoint_topic: Option<String>,
    pub dead_letter_topic: Option<String>,
    #[serde(default = "default_commit_interval", with = "humantime_serde")]
    pub commit_interval: Duration,
    #[serde(default)]
    pub topics: NewTopics,
    pub msk_iam: Option<IamConfig>,
    #[serde(default)]
    pub client: BTreeMap<String, Secret>,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NewTopics {
    pub partitions: Option<std::num::NonZeroU16>,
    pub replication: Option<std::num::NonZeroU8>,
    #[serde(default)]
    pub settings: BTreeMap<String, SettingValue>,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(untagged, expecting = "expected text, a number or a boolean; a key with dots needs quotes")]
pub enum SettingValue {
    Text(String),
    Number(serde_json::Number),
    Flag(bool),
}

impl std::fmt::Display for SettingValue {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Text(text) => text.fmt(f),
            Self::Number(number) => number.fmt(f),
            Self::Flag(flag) => flag.fmt(f),
        }
    }
}

fn default_commit_interval() -> Duration {
    Duration::from_millis(50)
}

impl KafkaConfig {
    pub fn validate(&self) -> Result<(), String> {
        if self.brokers.trim().is_empty() {
            return Err("sink.brokers is empty; give \"host:port,host:port\"".into());
        }
        if self.commit_interval > Duration::from_secs(10) {
            return Err("sink.commit_interval may be at most \"10s\", or transactions would time out".into());
        }
        for (key, topic) in
            [("checkpoint_topic", &self.checkpoint_topic), ("dead_letter_topic", &self.dead_letter_topic)]
        {
            if let Some(topic) = topic.as_ref().filter(|topic| !is_topic_name(topic)) {
                return Err(format!("sink.{key} {topic:?} must be 1 to 249 letters, digits, `.`, `_` or `-`"));
            }
        }
        self.msk_iam.iter().try_for_each(IamConfig::validate)?;
        for key in self.client.keys() {
            if RESERVED.contains(&key.strip_prefix("topic.").unwrap_or(key)) {
                return Err(format!("sink.client.\"{key}\" cannot be set in a pipeline; remove it"));
            }
            let known = rdkafka::ClientConfig::new()
                .set(key, "0")
                .create_native_config()
                .map_or_else(|error| !error.to_string().contains("No such configuration property"), |_| true);
            if !known {
                return Err(format!("sink.client.\"{key}\" is not a librdkafka setting; Java's names often differ"));
            }
        }
        Ok(())
    }

    /// Whether a `[sink.client]` setting holds a credential.
    pub fn is_credential(key: &str) -> bool {
        ["password", "secret", "passphrase", "key.pem", "oauthbearer.config"].iter().any(|word| key.contains(word))
    }
}

pub fn is_topic_name(name: &str) -> bool {
    (1..=249).contains(&name.len())
        && name.chars().all(|letter| letter.is_ascii_alphanumeric() || "._-".contains(letter))
}
