//! Sources, sinks and formats register alike. A crate implements [`SourceType`], [`SinkType`] or [`FormatType`] for the
//! struct that reads its section of the pipeline file, and the binary lists one entry for it in the [`Registry`].
//!
//! That struct denies unknown keys, holds a [`TypeKey`](tailrace_settings::TypeKey) under `type`, and keeps each
//! password in a [`Secret`](tailrace_settings::Secret). Its JSON Schema and its redaction follow from that, and its
//! fields' comments become the schema's descriptions and the manual's reference.

mod format;
mod sink;
mod source;

pub use format::{FormatContext, FormatEntry, FormatType};
use schemars::JsonSchema;
use serde_json::Value;
pub use sink::{
    InitFlag, PipelineInfo, RowSetting, RunFolder, SettingEffect, SinkCapabilities, SinkConnector, SinkContext,
    SinkEntry, SinkType,
};
pub use source::{SourceConnector, SourceDescription, SourceDraft, SourceEntry, SourceSetup, SourceType, UrlForm};
use tailrace_settings::{Document, schema_of};

/// This type lists every type that a binary knows. Where a section lacks `type`, the first type's reader says so.
pub struct Registry {
    pub sources: &'static [SourceEntry],
    pub sinks: &'static [SinkEntry],
    pub formats: &'static [FormatEntry],
}

impl Registry {
    pub fn source_of(&self, document: &Document) -> Result<&'static SourceEntry, String> {
        let names: Vec<_> = self.sources.iter().map(|entry| entry.description.name).collect();
        let index = document.source_type(&names)?.unwrap_or_default();
        self.sources.get(index).ok_or_else(|| "this build has no source".into())
    }

    pub fn sink_of(&self, document: &Document) -> Result<&'static SinkEntry, String> {
        let names: Vec<_> = self.sinks.iter().map(|entry| entry.name).collect();
        let index = document.sink_type(&names)?.unwrap_or_default();
        self.sinks.get(index).ok_or_else(|| "this build has no sink".into())
    }

    /// `default` names the format for a file that names none.
    pub fn format_of(&self, document: &Document, default: &str) -> Result<&'static FormatEntry, String> {
        let names: Vec<_> = self.formats.iter().map(|entry| entry.name).collect();
        let named = document.format_type(&names)?;
        let index = named.or_else(|| names.iter().position(|name| *name == default));
        index
            .map(|index| &self.formats[index])
            .ok_or_else(|| format!("this build lacks the format {default}"))
    }
}

fn schema_with_type<T: JsonSchema>(name: &str) -> Value {
    let mut schema = schema_of::<T>();
    schema["properties"]["type"] = serde_json::json!({
        "description": "The type decides which other keys the section takes.",
        "type": "string",
        "const": name,
    });
    schema
}
