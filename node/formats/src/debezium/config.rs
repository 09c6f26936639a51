use serde::Deserialize;

/// `[format]`
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct DebeziumConfig {}

impl DebeziumConfig {
    pub fn validate(&self) -> Result<(), String> {
        Ok(())
    }
}
