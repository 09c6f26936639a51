//! The JSON Schema of pipeline files, derived from the types that read them.

use schemars::generate::SchemaSettings;
use schemars::transform::RecursiveTransform;
use schemars::{JsonSchema, Schema};
use serde_json::{Value, json};
use tailrace_format_debezium::DebeziumConfig;
use tailrace_format_dms::DmsConfig;
use tailrace_sink_iceberg::IcebergConfig;
use tailrace_sink_kafka::KafkaConfig;
use tailrace_sink_kinesis::KinesisConfig;
use tailrace_topology::{InlineShards, TopologyConfig};

use super::format::MappingsSection;
use super::wiring::{SOURCES, StdoutConfig};
use super::{LONGEST_NAME, Limits};

pub fn of<T: JsonSchema>() -> Value {
    let settings = SchemaSettings::draft07().with(|settings| {
        settings.inline_subschemas = true;
        settings.meta_schema = None;
    });
    // The types' names and comments are for developers, and their defaults are not all in the form that is typed.
    let for_users = RecursiveTransform(|schema: &mut Schema| {
        for key in ["title", "description", "default"] {
            schema.remove(key);
        }
    });
    settings.with_transform(for_users).into_generator().into_root_schema_for::<T>().to_value()
}

pub fn json_schema() -> Value {
    let sources = SOURCES.iter().map(|entry| {
        let mut source = (entry.schema)();
        if !entry.finds_own_shards {
            source["properties"]["shards"] = of::<InlineShards>();
            source["properties"]["topology"] = of::<TopologyConfig>();
        }
        source
    });
    let sinks = [of::<KafkaConfig>(), of::<KinesisConfig>(), of::<IcebergConfig>(), of::<StdoutConfig>()];
    json!({
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "Tailrace pipeline",
        "type": "object",
        "required": ["name", "source", "sink"],
        "additionalProperties": false,
        "properties": {
            "name": {"type": "string", "pattern": format!("^[A-Za-z0-9._-]{{1,{LONGEST_NAME}}}$")},
            "repair": of::<tailrace_repair::RepairMode>(),
            "source": {"anyOf": Vec::from_iter(sources)},
            "sink": {"anyOf": sinks},
            "format": {"anyOf": [of::<DebeziumConfig>(), of::<DmsConfig>()]},
            "table_mappings": of::<MappingsSection>(),
            "limits": of::<Limits>(),
        },
    })
}
