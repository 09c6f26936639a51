//! A type of format registers with these.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tailrace_mappings::TableMappings;
use tailrace_settings::Document;

use crate::{Format, SourceDescription};

/// A crate implements this for the struct that reads its `[format]`. The default stands for a file without one.
pub trait FormatType: DeserializeOwned + JsonSchema + Default {
    /// This is the value of `format.type`, and of `tailrace init --format`.
    const TYPE: &'static str;
    /// An edit of these keys changes records' keys or topics. The names are in lower case and have no `_`.
    const KEY_SETTINGS: &'static [&'static str] = &[];
    /// An edit of these leaves the rows as they are. Any other key counts as changing values, and so starts a repair.
    const HARMLESS_SETTINGS: &'static [&'static str] = &[];

    /// This method refuses settings that cannot work. It does no I/O.
    fn build(self, context: FormatContext) -> Result<Arc<dyn Format>, String>;

    /// This function writes the lines under `[format]` for `tailrace init`.
    fn init() -> String {
        format!("type = \"{}\"", Self::TYPE)
    }
}

#[derive(Clone, Copy)]
pub struct FormatContext<'a> {
    pub pipeline: &'a str,
    pub source: SourceDescription,
    /// The source has one if its tables are [named by schema](crate::SourceType::database).
    pub database: Option<&'a str>,
    pub mappings: Option<&'a TableMappings>,
    /// The sink [may repeat records](crate::SinkCapabilities::needs_sequences), and carries only their values.
    pub needs_sequences: bool,
}

type Parse = fn(&Document, FormatContext) -> Result<Arc<dyn Format>, String>;

/// This type holds a [`FormatType`] as a value.
pub struct FormatEntry {
    pub name: &'static str,
    pub key_settings: &'static [&'static str],
    pub harmless_settings: &'static [&'static str],
    pub schema: fn() -> Value,
    pub parse: Parse,
    pub init: fn() -> String,
}

impl FormatEntry {
    pub const fn of<T: FormatType>() -> Self {
        Self {
            name: T::TYPE,
            key_settings: T::KEY_SETTINGS,
            harmless_settings: T::HARMLESS_SETTINGS,
            schema: || super::schema_with_type::<T>(T::TYPE),
            parse: |document, context| document.format::<T>()?.unwrap_or_default().build(context),
            init: T::init,
        }
    }
}
