//! `[format]` and `[table_mappings]` decide how a pipeline's records are encoded, and which columns they hide.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::Deserialize;
use tailrace_columns::{Rules, RulesConfig};
use tailrace_connector::{FormatEntry, Registry, SinkConnector, SinkEntry};
use tailrace_mappings::TableMappings;
use tailrace_settings::Document;

use super::sections::capitalised;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct MappingsSection {
    /// This file holds the rules as JSON.
    file: Option<String>,
    /// This text holds the rules, in place of `file`.
    json: Option<String>,
}

impl MappingsSection {
    pub fn parse(self) -> Result<TableMappings, String> {
        match self {
            Self {
                file: None,
                json: Some(json),
            } => json.parse().map_err(|cause| format!("table_mappings: {cause}")),
            Self {
                file: Some(_),
                json: None,
            } => Err("the nodes cannot read table_mappings.file; send its text as table_mappings.json".into()),
            _ => Err("[table_mappings] takes either `file` or `json`".into()),
        }
    }
}

/// This function returns `None` for a sink that takes rows, and so has no format.
pub fn entry_of(
    registry: &Registry,
    document: &Document,
    sink: &dyn SinkConnector,
) -> Result<Option<&'static FormatEntry>, String> {
    let default = sink.capabilities().default_format;
    default.map(|default| registry.format_of(document, default)).transpose()
}

/// This function reads the rules that hide columns for a sink without a format, whose `[format]` may hold nothing else.
pub fn rules_alone(
    document: &Document,
    sink: &SinkEntry,
    mappings: Option<&TableMappings>,
) -> Result<Arc<Rules>, String> {
    let explain = |cause| {
        let name = capitalised(sink.name);
        let article = if name.starts_with(['A', 'E', 'I', 'O', 'U']) {
            "an"
        } else {
            "a"
        };
        format!("{article} {name} sink takes only the keys of [format] that hide columns; {cause}")
    };
    let config: RulesConfig = document.format().map_err(explain)?.unwrap_or_default();
    if let Some(mappings) = mappings {
        mappings.require_only_choices()?;
    }
    config.validate()?;
    let of_mappings = mappings.map(TableMappings::column_rules).unwrap_or_default();
    Ok(Arc::new(Rules::new(config, of_mappings)))
}
