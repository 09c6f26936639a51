//! This module runs the conformance suite on the sink with a file in place of standard output, which the cases could
//! not share.

use std::fs::{self, File};
use std::path::PathBuf;
use std::sync::{Arc, LazyLock};

use async_trait::async_trait;
use schemars::JsonSchema;
use serde::Deserialize;
use tailrace_change::TableName;
use tailrace_conformance::{Promises, Record, SinkFixture};
use tailrace_connector::format::KeyStrategy;
use tailrace_connector::{
    Finding, PipelineInfo, Requirements, Sink, SinkCapabilities, SinkConnector, SinkContext, SinkType,
};
use tailrace_sink_stdout::StdoutConfig;

tailrace_conformance::sink_suite!(Fixture);

fn output_of(pipeline: &str) -> PathBuf {
    static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| testbed::machine::scratch("stdout"));
    FOLDER.join(pipeline)
}

struct Fixture(PathBuf);

impl SinkFixture for Fixture {
    type Config = Redirected;
    /// Debezium's format sends no truncates by default, and the lines cannot be read back.
    const PROMISES: Promises = Promises {
        exactly_once: false,
        removes_lost_rows: false,
        merges_partial_rows: false,
    };

    fn create(name: &str) -> Self {
        Self(output_of(name))
    }

    fn section(&self) -> String {
        "[sink]\ntype = \"stdout\"".into()
    }

    fn place(&self) -> String {
        String::new()
    }

    fn read(&self) -> Result<Vec<Record>, String> {
        let text = fs::read_to_string(&self.0).map_err(|error| error.to_string())?;
        let values: Result<Vec<_>, _> = text.lines().map(serde_json::from_str).collect();
        Ok(Record::from_debezium(
            values.map_err(|error| format!("a line is no JSON: {error}"))?,
        ))
    }
}

/// It differs from the real type only in where it prints.
#[derive(Deserialize, JsonSchema)]
#[serde(transparent)]
struct Redirected(StdoutConfig);

impl SinkType for Redirected {
    const TYPE: &'static str = StdoutConfig::TYPE;

    fn init(place: &str) -> Result<String, String> {
        StdoutConfig::init(place)
    }
}

#[async_trait]
impl SinkConnector for Redirected {
    fn capabilities(&self) -> SinkCapabilities {
        self.0.capabilities()
    }

    fn requirements(&self) -> Requirements {
        self.0.requirements()
    }

    async fn check(&self, pipeline: &PipelineInfo, key_strategies: &[(TableName, KeyStrategy)]) -> Vec<Finding> {
        self.0.check(pipeline, key_strategies).await
    }

    fn build(&self, context: &SinkContext) -> tailrace_change::Result<Arc<dyn Sink>> {
        let output = File::options()
            .create(true)
            .append(true)
            .open(output_of(&context.pipeline.name));
        self.0.build_on(context, output.expect("a scratch file opens"))
    }
}
