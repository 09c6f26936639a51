use std::borrow::Cow;
use std::collections::BTreeMap;
use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;
use tailrace_connector::format::require_topic_name;
use tailrace_kafka::{ClientSettings, ConnectionConfig, IamConfig};
use tailrace_settings::{SettingValue, TypeKey, WholeRegex};

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct KafkaConfig {
    #[serde(rename = "type")]
    _type: TypeKey,
    /// Tailrace connects to these brokers, given as `"host:port,host:port"`.
    pub brokers: String,
    /// This compacted topic holds the checkpoints. By default it is `_tailrace-checkpoints-<name>`.
    pub checkpoint_topic: Option<String>,
    /// A pointer to each oversized record goes here, and its table goes on as `diverged`. Without this, the table is
    /// parked.
    pub dead_letter_topic: Option<String>,
    /// Commits are at least this far apart. A change after a quiet spell does not wait.
    #[serde(default = "default_commit_interval", with = "humantime_serde")]
    #[schemars(with = "String")]
    pub commit_interval: Duration,
    /// These settings apply to the topics that Tailrace creates.
    #[serde(default)]
    pub topics: NewTopics,
    /// Tailrace signs in to Amazon MSK with the node's AWS credentials.
    pub msk_iam: Option<IamConfig>,
    /// These are librdkafka's settings for TLS, SASL and the like, such as `"security.protocol" = "SSL"`.
    #[serde(default)]
    pub client: ClientSettings,
}

#[derive(Debug, Clone, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NewTopics {
    /// A topic has this many partitions. By default the broker decides.
    pub partitions: Option<std::num::NonZeroU16>,
    /// A topic has this many replicas. By default the broker decides.
    pub replication: Option<std::num::NonZeroU8>,
    /// A topic gets these settings, such as `"cleanup.policy" = "compact"`. A table without a key is never compacted.
    #[serde(default)]
    pub settings: BTreeMap<String, SettingValue>,
    /// Each entry overrides these settings for some topics. A topic's first group applies.
    #[serde(default)]
    groups: Vec<TopicGroup>,
}

/// As in Connect, a group inherits the partitions and the replication, and none of the settings.
#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct TopicGroup {
    /// The group holds topics that match these regular expressions.
    include: Vec<WholeRegex>,
    /// Topics that match these are left out.
    #[serde(default)]
    exclude: Vec<WholeRegex>,
    /// This replaces `topics.partitions`.
    partitions: Option<std::num::NonZeroU16>,
    /// This replaces `topics.replication`.
    replication: Option<std::num::NonZeroU8>,
    /// These replace all of `topics.settings`, even when empty.
    #[serde(default)]
    settings: BTreeMap<String, SettingValue>,
}

impl NewTopics {
    /// This method returns the settings of the first group that has the topic, or else those of all topics.
    pub fn of(&self, topic: &str) -> Cow<'_, Self> {
        let lists = |regexes: &[WholeRegex]| regexes.iter().any(|regex| regex.matches(topic));
        match self.groups.iter().find(|it| lists(&it.include) && !lists(&it.exclude)) {
            None => Cow::Borrowed(self),
            Some(group) => Cow::Owned(Self {
                partitions: group.partitions.or(self.partitions),
                replication: group.replication.or(self.replication),
                settings: group.settings.clone(),
                groups: Vec::new(),
            }),
        }
    }

    pub fn setting(&self, name: &str) -> Option<String> {
        self.settings.get(name).map(ToString::to_string)
    }
}

fn default_commit_interval() -> Duration {
    Duration::from_millis(25)
}

impl KafkaConfig {
    pub(crate) fn validate_settings(&self) -> Result<(), String> {
        if self.commit_interval > Duration::from_secs(10) {
            return Err("sink.commit_interval may be at most \"10s\"; lower it".into());
        }
        if let Some(topic) = &self.checkpoint_topic {
            require_topic_name("sink.checkpoint_topic", topic)?;
        }
        if let Some(topic) = &self.dead_letter_topic {
            require_topic_name("sink.dead_letter_topic", topic)?;
        }
        self.connection_config().validate()
    }

    pub(crate) fn connection_config(&self) -> ConnectionConfig {
        let Self {
            brokers,
            client,
            msk_iam,
            ..
        } = self.clone();
        ConnectionConfig {
            section: "sink",
            brokers,
            client,
            msk_iam,
        }
    }
}
