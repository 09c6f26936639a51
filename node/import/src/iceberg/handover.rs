//! This module gathers what is needed to ask Kafka whether the sink has committed all the rows before its offsets.

use tailrace_settings::Template;
use toml::Value;

use crate::translation::Translation;

pub struct SinkHandover {
    /// This table is the pipeline's `[source]`, with the secrets that the connector spelled out in place of their
    /// references.
    pub source: Value,
    pub control_topic: String,
    pub group: String,
}

impl SinkHandover {
    pub(crate) fn of(translation: &Translation) -> Self {
        let mut source = translation
            .value("source")
            .cloned()
            .unwrap_or(toml::Table::new().into());
        let client = source.get_mut("client").and_then(Value::as_table_mut);
        for (_, setting) in client.into_iter().flat_map(|client| client.iter_mut()) {
            if let Some(secret) = setting
                .as_str()
                .and_then(|reference| literal_secret(translation, reference))
            {
                *setting = Template::escape(secret).into();
            }
        }
        let usual_group = || format!("connect-{}", translation.name);
        Self {
            source,
            control_topic: translation
                .get("iceberg.control.topic")
                .unwrap_or("control-iceberg")
                .to_owned(),
            group: translation
                .get("iceberg.connect.group-id")
                .map_or_else(usual_group, String::from),
        }
    }
}

/// What only the Connect worker can look up is left to the environment.
fn literal_secret<'a>(translation: &'a Translation, reference: &str) -> Option<&'a str> {
    let (_, secret) = translation
        .secrets
        .get(reference.strip_prefix("${")?.strip_suffix('}')?)?;
    Some(secret.as_str()).filter(|secret| !secret.is_empty() && !secret.contains("${"))
}
