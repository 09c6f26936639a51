use std::borrow::Cow;

use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::Deserialize;
use tailrace_change::Result;

use crate::{SettingValue, Template};

/// A setting of this type is a [`Template`] that readers of the pipeline never see, wherever in the file it stands.
#[derive(Debug, Clone, Default, PartialEq, Eq, Deserialize)]
#[serde(transparent)]
pub struct Secret(Template);

impl Secret {
    pub fn new(template: impl Into<String>) -> Self {
        Self(Template::new(template))
    }

    /// This method replaces the references by their values. Errors name the `setting`.
    pub fn reveal(&self, setting: &str) -> Result<String> {
        self.0.reveal(setting)
    }
}

impl JsonSchema for Secret {
    fn schema_name() -> Cow<'static, str> {
        "Secret".into()
    }

    /// `writeOnly` is JSON Schema's mark for a value that is never given back, and redaction follows it.
    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        let mut schema = SettingValue::json_schema(generator);
        schema.insert("writeOnly".into(), true.into());
        schema
    }
}
