//! The one place that names every source and sink.

use std::path::PathBuf;
use std::sync::Arc;

use serde::Deserialize;
use serde::de::IgnoredAny;
use tailrace_change::{Authority, Finding, Sink, Source};
use tailrace_coordinator::Shards;
use tailrace_sink_kafka::{KafkaConfig, KafkaContents, KafkaSink};
use tailrace_sink_stdout::StdoutSink;
use tailrace_source_mysql::{MysqlConfig, MysqlSource};

use super::Document;

/// Where `type` is missing, the commonest type's reader says so, or finds it misspelt.
#[derive(Deserialize)]
struct Typed<T> {
    #[serde(rename = "type")]
    kind: Option<T>,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum SourceType {
    Mysql,
}

pub enum SourceConfig {
    Mysql(Arc<MysqlConfig>),
}

impl SourceConfig {
    pub fn parse(document: &Document) -> Result<Self, String> {
        match document.source::<Typed<_>>()?.kind {
            Some(SourceType::Mysql) | None => {
                let config: MysqlConfig = document.source()?;
                config.validate().map(|()| Self::Mysql(config.into()))
            }
        }
    }

    pub fn validate_shards(&self, shards: &Shards) -> Result<(), String> {
        let validate = match self {
            Self::Mysql(_) => MysqlConfig::validate_host,
        };
        let mut hosts = shards.iter().flat_map(|(name, shard)| shard.hosts.iter().map(move |host| (name, host)));
        hosts.try_for_each(|(name, host)| validate(host).map_err(|cause| format!("shard {name}: {cause}")))
    }

    /// One task's source.
    pub fn build(&self) -> Arc<dyn Source> {
        match self {
            Self::Mysql(config) => Arc::new(MysqlSource::new(config.clone())),
        }
    }

    /// One that reads where changes are first logged.
    pub fn build_for_primary(&self) -> Arc<dyn Source> {
        match self {
            Self::Mysql(config) => Arc::new(MysqlSource::for_primary(config)),
        }
    }

    pub fn parse_reset(&self, text: &str) -> Result<String, String> {
        match self {
            Self::Mysql(_) => tailrace_source_mysql::parse_reset(text),
        }
    }

    pub fn connector(&self) -> &'static str {
        match self {
            Self::Mysql(_) => "mysql",
        }
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum SinkType {
    Kafka,
    Stdout,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct OnlyType {
    #[serde(rename = "type")]
    _type: IgnoredAny,
}

pub enum SinkConfig {
    Kafka(Box<KafkaConfig>),
    Stdout,
}

impl SinkConfig {
    pub fn parse(document: &Document) -> Result<Self, String> {
        match document.sink::<Typed<_>>()?.kind {
            Some(SinkType::Kafka) | None => {
                let config: KafkaConfig = document.sink()?;
                config.validate().map(|()| Self::Kafka(config.into()))
            }
            Some(SinkType::Stdout) => document.sink().map(|OnlyType { .. }| Self::Stdout),
        }
    }

    /// Whether its writers outlive their node unless they are fenced.
    pub fn fences(&self) -> bool {
        matches!(self, Self::Kafka(_))
    }

    pub async fn check(&self, pipeline: &str) -> Vec<Finding> {
        match self {
            Self::Kafka(config) => tailrace_sink_kafka::check(pipeline, *config.clone()).await,
            Self::Stdout => vec![Finding::ok("sink", "records go to stdout")],
        }
    }
}

impl super::Pipeline {
    /// `None` if the sink cannot be read back.
    pub fn contents(&self) -> Option<KafkaContents> {
        match &self.sink {
            SinkConfig::Kafka(config) => Some(KafkaContents::new(&self.name, *config.clone())),
            SinkConfig::Stdout => None,
        }
    }

    pub fn build_sink(&self, authority: Arc<dyn Authority>, spill_dir: PathBuf) -> Arc<dyn Sink> {
        let format = self.format.clone();
        match &self.sink {
            SinkConfig::Kafka(config) => {
                Arc::new(KafkaSink::new(&self.name, *config.clone(), format, authority, spill_dir))
            }
            SinkConfig::Stdout => Arc::new(StdoutSink::new(format, authority)),
        }
    }
}
