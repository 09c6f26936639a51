//! The JSON Schema of pipeline files is derived from the types that read them.

use serde_json::{Value, json};
use tailrace_connector::{Registry, SourceEntry};
use tailrace_filter::FilterRule;
use tailrace_repair::RepairMode;
use tailrace_settings::schema_of;
use tailrace_topology::{InlineShards, TopologyConfig};

use super::format::MappingsSection;
use super::{LONGEST_NAME, Limits};

pub fn json_schema(registry: &Registry) -> Value {
    let sources: Vec<_> = registry.sources.iter().map(of_source).collect();
    let sinks: Vec<_> = registry.sinks.iter().map(|entry| (entry.schema)()).collect();
    let formats: Vec<_> = registry.formats.iter().map(|entry| (entry.schema)()).collect();
    let mut repair = schema_of::<RepairMode>();
    repair["default"] = json!(RepairMode::default());
    json!({
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "Tailrace pipeline",
        "type": "object",
        "required": ["name", "source", "sink"],
        "additionalProperties": false,
        "properties": {
            "name": described(
                json!({"type": "string", "pattern": format!("^[A-Za-z0-9._-]{{1,{LONGEST_NAME}}}$")}),
                &format!(
                    "The name has up to {LONGEST_NAME} letters, digits, `-`, `_` and `.`. It identifies the \
                     checkpoints, so a renamed pipeline starts afresh."
                ),
            ),
            "repair": described(repair, "This says what happens when rows change unlogged, as in a truncate."),
            "source": described(json!({"anyOf": sources}), "Changes are read from here."),
            "sink": described(json!({"anyOf": sinks}), "Changes are written here."),
            "format": described(
                json!({"anyOf": formats}),
                "This shapes records and hides columns. Its type is `dms` by default on Kinesis, and otherwise \
                 `debezium`.",
            ),
            "table_mappings": described(
                schema_of::<MappingsSection>(),
                "DMS's table mappings choose and reshape tables, in place of `source.tables`.",
            ),
            "filters": described(
                schema_of::<Vec<FilterRule>>(),
                "Each entry chooses rows. A row must pass all the filters of its table.",
            ),
            "connector": described(
                json!({"type": "object", "additionalProperties": {"type": "string"}}),
                "Kafka Connect's API keeps a connector's original settings here. You need not write it.",
            ),
            "limits": described(
                schema_of::<Limits>(),
                "Limits protect the source, and apply to the whole pipeline. Changing them restarts no task.",
            ),
        },
    })
}

/// This function returns the schema of `[source]`, with the keys that the node reads itself.
pub fn of_source(entry: &SourceEntry) -> Value {
    let mut source = (entry.schema)();
    if !entry.finds_own_shards {
        source["properties"]["shards"] = described(
            schema_of::<InlineShards>(),
            "Each key names a shard, and holds a list of its hosts or a table.",
        );
        source["properties"]["topology"] = described(
            schema_of::<TopologyConfig>(),
            "The pipeline follows a list of shards that is kept elsewhere, in place of `shards`.",
        );
    }
    source
}

fn described(mut schema: Value, description: &str) -> Value {
    schema["description"] = description.into();
    schema
}
