//! This module registers the sink, and tells the rest of the pipeline what it needs.

use std::io::Write;
use std::sync::Arc;

use async_trait::async_trait;
use schemars::JsonSchema;
use serde::Deserialize;
use tailrace_change::{Result, TableName};
use tailrace_connector::format::KeyStrategy;
use tailrace_connector::{
    Finding, PipelineInfo, Requirements, RunFolder, Sink, SinkCapabilities, SinkConnector, SinkContext, SinkType,
};
use tailrace_settings::TypeKey;

use crate::output::Output;
use crate::sink::StdoutSink;

/// This struct reads `[sink]`, which has no key but `type`.
#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct StdoutConfig {
    #[serde(rename = "type")]
    _type: TypeKey,
}

impl StdoutConfig {
    /// This method creates the same sink on another writer than stdout, so that a test can read what it prints.
    pub fn build_on(&self, context: &SinkContext, writer: impl Write + Send + 'static) -> Result<Arc<dyn Sink>> {
        Ok(Arc::new(StdoutSink::new(context, Output::to(writer))?))
    }
}

impl SinkType for StdoutConfig {
    const TYPE: &'static str = "stdout";

    fn init(place: &str) -> Result<String, String> {
        if !place.is_empty() {
            return Err("a stdout sink takes no place; give stdout://".into());
        }
        let comment = r#"# One Debezium record a line. For Kafka: type = "kafka" and brokers = "HOST:PORT"."#;
        Ok(format!("{comment}\ntype = \"stdout\""))
    }
}

#[async_trait]
impl SinkConnector for StdoutConfig {
    fn capabilities(&self) -> SinkCapabilities {
        SinkCapabilities {
            default_format: Some("debezium"),
            uses_stdout: true,
            // A `run` without a data folder prints everything afresh.
            run_folder: RunFolder::Temporary,
            ..SinkCapabilities::default()
        }
    }

    fn requirements(&self) -> Requirements {
        // A reader sees each line before its checkpoint is stored.
        Requirements {
            stored_start: true,
            ..Requirements::default()
        }
    }

    async fn check(&self, pipeline: &PipelineInfo, _key_strategies: &[(TableName, KeyStrategy)]) -> Vec<Finding> {
        let mut findings = Vec::new();
        // A line holds neither the record's key nor its headers.
        if let Some(format) = &pipeline.format
            && let Some(loss) = format.loss_in_values_alone()
        {
            findings.push(Finding::warn("format", loss.cause, loss.fix));
        }
        findings.push(Finding::ok("sink", "records go to stdout"));
        findings
    }

    fn build(&self, context: &SinkContext) -> Result<Arc<dyn Sink>> {
        Ok(Arc::new(StdoutSink::new(context, Output::Stdout)?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn init_takes_no_place() {
        assert!(StdoutConfig::init("").unwrap().ends_with("\ntype = \"stdout\""));
        assert!(StdoutConfig::init("out.json").unwrap_err().contains("takes no place"));
    }
}
