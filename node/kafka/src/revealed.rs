//! This module holds a pipeline's client settings with their references resolved.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::str::FromStr;

use tailrace_change::{Error, ErrorKind, Result};

use crate::ConnectionConfig;

/// librdkafka takes the first name of each pair for the second.
const ALIASES: [(&str, &str); 4] = [
    ("compression.codec", "compression.type"),
    ("sasl.mechanisms", "sasl.mechanism"),
    (
        "sasl.oauthbearer.client.credentials.client.id",
        "sasl.oauthbearer.client.id",
    ),
    (
        "sasl.oauthbearer.client.credentials.client.secret",
        "sasl.oauthbearer.client.secret",
    ),
];

pub struct RevealedSettings {
    pub section: &'static str,
    values: BTreeMap<String, String>,
}

impl ConnectionConfig {
    /// Files and variables are read at each call, so a new client gets a secret that has been rotated.
    pub(crate) fn reveal(&self) -> Result<RevealedSettings> {
        let section = self.section;
        let mut values = BTreeMap::new();
        if self.msk_iam.is_some() {
            // MSK limits the rate of new connections under IAM, and advises a second between attempts.
            let implied = [
                ("security.protocol", "SASL_SSL"),
                ("sasl.mechanism", "OAUTHBEARER"),
                ("reconnect.backoff.ms", "1000"),
                ("reconnect.backoff.max.ms", "5000"),
            ];
            values.extend(implied.map(|(key, value)| (key.to_owned(), value.to_owned())));
        }
        for (key, value) in self.client.iter() {
            let value = value.reveal(&format!("{section}.client.\"{key}\""))?;
            values.insert(usual_name(key).to_owned(), value);
        }
        Ok(RevealedSettings { section, values })
    }
}

/// librdkafka lets a topic's setting start with `topic.`, though some of its other names do so too.
pub fn usual_name(key: &str) -> &str {
    let is_global = key.starts_with("topic.metadata.") || key == "topic.blacklist";
    let key = key.strip_prefix("topic.").filter(|_| !is_global).unwrap_or(key);
    ALIASES
        .iter()
        .find(|(alias, _)| *alias == key)
        .map_or(key, |(_, usual)| usual)
}

impl RevealedSettings {
    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.values.iter().map(|(key, value)| (key.as_str(), value.as_str()))
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        self.values.get(key).map(String::as_str)
    }

    pub fn required(&self, key: &str) -> Result<&str> {
        self.get(key).ok_or_else(|| self.invalid(key, "is missing"))
    }

    /// This method returns a value that is one of several words, in lower case.
    pub fn word(&self, key: &str) -> Option<String> {
        self.get(key).map(|word| word.trim().to_ascii_lowercase())
    }

    pub fn flag(&self, key: &str) -> Option<bool> {
        self.word(key).map(|word| matches!(&*word, "true" | "t" | "1"))
    }

    pub fn number<T: FromStr>(&self, key: &str) -> Result<Option<T>> {
        let parsed = self.get(key).map(|text| text.trim().parse()).transpose();
        parsed.map_err(|_| self.invalid(key, "is not a whole number"))
    }

    /// The words in `problem` follow the setting's name.
    pub fn invalid(&self, key: &str, problem: impl Display) -> Error {
        let section = self.section;
        Error::new(
            ErrorKind::Config,
            format!("{section}.client: {key} {problem}"),
            format!("Correct that setting in [{section}.client]."),
        )
    }
}
