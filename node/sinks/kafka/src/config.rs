use std::collections::BTreeMap;
use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;
use tailrace_kafka::{ConnectionConfig, IamConfig};
use tailrace_settings::{Secret, SettingValue};

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct KafkaConfig {
    #[serde(rename = "type")]
    #[schemars(with = "String", extend("const" = "kafka"))]
    _type: serde::de::IgnoredAny,
    pub brokers: String,
    pub checkpoint_topic: Option<String>,
    pub dead_letter_topic: Option<String>,
    #[serde(default = "default_commit_interval", with = "humantime_serde")]
    #[schemars(with = "String")]
    pub commit_interval: Duration,
    #[serde(default)]
    pub topics: NewTopics,
    pub msk_iam: Option<IamConfig>,
    #[serde(default)]
    pub client: BTreeMap<String, Secret>,
}

#[derive(Debug, Clone, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NewTopics {
    pub partitions: Option<std::num::NonZeroU16>,
    pub replication: Option<std::num::NonZeroU8>,
    #[serde(default)]
    pub settings: BTreeMap<String, SettingValue>,
}

fn default_commit_interval() -> Duration {
    Duration::from_millis(50)
}

impl KafkaConfig {
    pub fn validate(&self) -> Result<(), String> {
        if self.commit_interval > Duration::from_secs(10) {
            return Err("sink.commit_interval may be at most \"10s\", or transactions would time out".into());
        }
        for (key, topic) in
            [("checkpoint_topic", &self.checkpoint_topic), ("dead_letter_topic", &self.dead_letter_topic)]
        {
            topic
                .iter()
                .try_for_each(|topic| tailrace_connector::format::require_topic_name(&format!("sink.{key}"), topic))?;
        }
        self.access().validate()
    }

    pub(crate) fn access(&self) -> ConnectionConfig {
        let Self { brokers, client, msk_iam, .. } = self.clone();
        ConnectionConfig { section: "sink", brokers, client, msk_iam }
    }
}
