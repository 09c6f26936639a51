//! `[format]` and `[table_mappings]`: which encoding a pipeline's records get.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tailrace_columns::RulesConfig;
use tailrace_connector::Format;
use tailrace_format_debezium::{Debezium, DebeziumConfig};
use tailrace_format_dms::{Dms, DmsConfig};
use tailrace_mappings::TableMappings;

use super::document::Typed;
use super::{Document, Entry, SinkConfig};

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct MappingsSection {
    /// The commands put the file's text in its place.
    file: Option<String>,
    json: Option<String>,
}

impl MappingsSection {
    pub fn parse(self) -> Result<TableMappings, String> {
        match self {
            Self { file: None, json: Some(json) } => json.parse().map_err(|cause| format!("table_mappings: {cause}")),
            Self { file: Some(_), json: None } => {
                Err("the nodes cannot read table_mappings.file; send its text as table_mappings.json".into())
            }
            _ => Err("[table_mappings] takes either `file` or `json`".into()),
        }
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum FormatType {
    Debezium,
    Dms,
}

#[derive(Deserialize)]
struct FormatPart<T> {
    format: Option<T>,
}

fn section<T: DeserializeOwned>(document: &Document) -> Result<Option<T>, String> {
    document.whole().map(|FormatPart { format }| format)
}

pub fn parse(
    document: &Document,
    name: &str,
    source: &Entry,
    sink: &SinkConfig,
    mappings: Option<TableMappings>,
) -> Result<Arc<dyn Format>, String> {
    let typed = section::<Typed<FormatType>>(document)?;
    if matches!(sink, SinkConfig::Iceberg(_)) {
        let about = |cause| format!("{cause} (an Iceberg sink takes only the keys of [format] that hide columns)");
        section::<RulesConfig>(document).map_err(about)?;
    }
    let is_kinesis = matches!(sink, SinkConfig::Kinesis(_));
    match typed.and_then(|typed| typed.kind).unwrap_or(if is_kinesis { FormatType::Dms } else { FormatType::Debezium })
    {
        FormatType::Dms => {
            let config: DmsConfig = section(document)?.unwrap_or_default();
            Ok(Arc::new(Dms::new(name, config, mappings.unwrap_or_default())?))
        }
        FormatType::Debezium => {
            if let Some(rule) = mappings.as_ref().and_then(TableMappings::first_that_shapes_records) {
                return Err(format!(
                    "table_mappings: {rule} does more than choose tables and columns, which needs format.type = \"dms\""
                ));
            }
            let config: DebeziumConfig = section(document)?.unwrap_or_default();
            config.validate()?;
            let format = match is_kinesis {
                true => Debezium::with_positions(name, source.name, config)?,
                false => Debezium::new(name, source.name, config),
            };
            Ok(Arc::new(format.with_mappings(&mappings.unwrap_or_default())))
        }
    }
}
