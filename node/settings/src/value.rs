use schemars::JsonSchema;
use serde::{Deserialize, Deserializer};

/// Such a setting is passed on as text, however it was typed.
#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(
    untagged,
    expecting = "expected text, a number or a boolean; a key with dots needs quotes"
)]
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

/// The registry has read a section's `type` already. Settings hold this under that key, so that it is not unknown.
#[derive(Debug, Clone, Copy, Default, JsonSchema)]
#[schemars(with = "String")]
pub struct TypeKey;

impl<'de> Deserialize<'de> for TypeKey {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer).map(|_| Self)
    }
}
