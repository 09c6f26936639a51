//! The key layout consists of the settings that decide the bytes of keys and the names of topics.

use schemars::JsonSchema;
use serde::de::{Error, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::Value;
use sha2::{Digest, Sha256};

pub const DEFAULT_SHARD_FIELD: &str = "__shard";

/// The user chooses this with `format.shard_key_field`.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub enum ShardKey {
    /// The sink decides, by what the pipeline has written before.
    #[default]
    Unchosen,
    Field(String),
    Off,
}

impl ShardKey {
    pub fn field(&self) -> Option<&str> {
        if let Self::Field(name) = self { Some(name) } else { None }
    }
}

impl<'de> Deserialize<'de> for ShardKey {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self::Unchosen)
    }
}

impl Visitor<'_> for ShardKey {
    type Value = Self;

    fn expecting(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str("a field's name, true or false")
    }

    fn visit_bool<E: Error>(self, is_on: bool) -> Result<Self, E> {
        Ok(if is_on {
            Self::Field(DEFAULT_SHARD_FIELD.into())
        } else {
            Self::Off
        })
    }

    fn visit_str<E: Error>(self, name: &str) -> Result<Self, E> {
        Ok(Self::Field(name.into()))
    }
}

impl JsonSchema for ShardKey {
    fn schema_name() -> std::borrow::Cow<'static, str> {
        "ShardKey".into()
    }

    fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
        schemars::json_schema!({ "type": ["string", "boolean"] })
    }
}

/// This function returns the name of a layout, as checkpoints store it. A new name repairs every table, so the same
/// settings must get the same name in every release: a setting that is added may enter only where it differs from its
/// default.
pub fn key_layout_name(settings: &Value) -> String {
    Sha256::digest(settings.to_string())[..8]
        .iter()
        .map(|byte| format!("{byte:02x}"))
        .collect()
}
