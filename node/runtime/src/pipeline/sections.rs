//! The registry's entries read `[source]` and `[sink]` into these.

use std::sync::Arc;

use tailrace_connector::{Registry, SinkConnector, SinkEntry, Source, SourceConnector, SourceEntry};

pub struct SourceConfig {
    pub entry: &'static SourceEntry,
    pub connector: Arc<dyn SourceConnector>,
}

impl SourceConfig {
    /// This method creates the source that reads one shard.
    pub fn build(&self, shard: &str) -> Arc<dyn Source> {
        self.connector.clone().source(shard)
    }
}

pub struct SinkConfig {
    pub entry: &'static SinkEntry,
    pub connector: Arc<dyn SinkConnector>,
}

/// This function refuses a relay to a sink that does not take its changes.
pub fn require_fit(registry: &Registry, source: &SourceEntry, sink: &SinkEntry) -> Result<(), String> {
    if !source.is_relay || sink.takes_relayed {
        return Ok(());
    }
    let fitting = registry.sinks.iter().filter(|sink| sink.takes_relayed);
    let names: Vec<_> = fitting.map(|sink| format!("{:?}", sink.name)).collect();
    let source = capitalised(source.description.name);
    if names.is_empty() {
        return Err(format!("this build has no sink that a {source} source can feed"));
    }
    Err(format!(
        "a {source} source can feed only a sink of type {}",
        names.join(" or ")
    ))
}

/// This function returns a type's name as a sentence gives it.
pub fn capitalised(name: &str) -> String {
    let mut letters = name.chars();
    letters.next().map_or_else(String::new, |first| {
        format!("{}{}", first.to_uppercase(), letters.as_str())
    })
}
