//! The one place that names every source and sink.

use std::path::PathBuf;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::Deserialize;
use serde::de::IgnoredAny;
use tailrace_change::{Finding, Result, Sink, Source, TableName, Wants};
use tailrace_coordinator::Shards;
use tailrace_formats::{Contents, Keying, TableMappings};
use tailrace_sink_iceberg::{IcebergConfig, IcebergContents, IcebergSink};
use tailrace_sink_kafka::{KafkaConfig, KafkaContents, KafkaSink};
use tailrace_sink_kinesis::{KinesisConfig, KinesisSink};
use tailrace_sink_stdout::StdoutSink;
use tailrace_source_kafka::{KafkaSource, KafkaSourceConfig};
use tailrace_source_mysql::{MysqlConfig, MysqlSource};

use super::Document;
use crate::authority::ClusterAuthority;

/// Where `type` is missing, the commonest type's reader says so, or finds it misspelt.
#[derive(Deserialize)]
pub struct Typed<T> {
    #[serde(rename = "type")]
    pub kind: Option<T>,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum SourceType {
    Mysql,
    Kafka,
}

pub enum SourceConfig {
    Mysql(Arc<MysqlConfig>),
    Kafka(Arc<KafkaSourceConfig>),
}

impl SourceConfig {
    pub fn parse(
        document: &Document,
        pipeline: &str,
        sink: &SinkConfig,
        mappings: Option<&TableMappings>,
    ) -> Result<Self, String> {
        match document.source::<Typed<_>>()?.kind {
            Some(SourceType::Mysql) | None => {
                let mut config: MysqlConfig = document.source()?;
                config.needs_keys = matches!(sink, SinkConfig::Iceberg(sink) if sink.needs_source_keys());
                if let Some(mappings) = mappings {
                    if !config.tables.is_empty() {
                        return Err("[table_mappings] chooses the tables; remove source.tables".into());
                    }
                    config.tables.extend(mappings.included().map(Into::into));
                    config.exclude_tables.extend(mappings.excluded().map(Into::into));
                }
                if let SinkConfig::Kinesis(sink) = sink {
                    sink.tables_at_once().into_iter().for_each(|most| config.copy_at_most(most));
                }
                config.validate().map(|()| Self::Mysql(config.into()))
            }
            Some(SourceType::Kafka) if mappings.is_some() => Err("[table_mappings] needs a MySQL source".into()),
            Some(SourceType::Kafka) if !matches!(sink, SinkConfig::Iceberg(_)) => {
                Err("a Kafka source can feed only a sink of type \"iceberg\"".into())
            }
            Some(SourceType::Kafka) => {
                let mut config: KafkaSourceConfig = document.source()?;
                config.pipeline = pipeline.to_owned();
                config.validate().map(|()| Self::Kafka(config.into()))
            }
        }
    }

    pub fn finds_own_shards(&self) -> bool {
        matches!(self, Self::Kafka(_))
    }

    pub async fn own_shards(&self) -> Result<Vec<String>> {
        match self {
            Self::Mysql(_) => Ok(Vec::new()),
            Self::Kafka(config) => tailrace_source_kafka::shards(config).await,
        }
    }

    pub fn validate_shards(&self, shards: &Shards) -> Result<(), String> {
        let validate = match self {
            Self::Mysql(_) => MysqlConfig::validate_host,
            Self::Kafka(_) => return Ok(()),
        };
        let mut hosts = shards.iter().flat_map(|(name, shard)| shard.hosts.iter().map(move |host| (name, host)));
        hosts.try_for_each(|(name, host)| validate(host).map_err(|cause| format!("shard {name}: {cause}")))
    }

    /// One task's source.
    pub fn build(&self, shard: &str) -> Arc<dyn Source> {
        match self {
            Self::Mysql(config) => Arc::new(MysqlSource::new(config.clone())),
            Self::Kafka(config) => Arc::new(KafkaSource::new(config.clone(), shard)),
        }
    }

    /// One that reads where changes are first logged.
    pub fn build_for_primary(&self, shard: &str) -> Arc<dyn Source> {
        match self {
            Self::Mysql(config) => Arc::new(MysqlSource::for_primary(config)),
            Self::Kafka(_) => self.build(shard),
        }
    }

    pub fn parse_reset(&self, text: &str) -> Result<String, String> {
        match self {
            Self::Mysql(_) => tailrace_source_mysql::parse_reset(text),
            Self::Kafka(_) => tailrace_source_kafka::parse_reset(text),
        }
    }

    pub fn connector(&self) -> &'static str {
        match self {
            Self::Mysql(_) => "mysql",
            Self::Kafka(_) => "kafka",
        }
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum SinkType {
    Kafka,
    Kinesis,
    Iceberg,
    Stdout,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct StdoutConfig {
    #[serde(rename = "type")]
    #[schemars(with = "String", extend("const" = "stdout"))]
    _type: IgnoredAny,
}

pub enum SinkConfig {
    Kafka(Box<KafkaConfig>),
    Kinesis(Box<KinesisConfig>),
    Iceberg(Box<IcebergConfig>),
    Stdout,
}

impl SinkConfig {
    pub fn parse(document: &Document) -> Result<Self, String> {
        match document.sink::<Typed<_>>()?.kind {
            Some(SinkType::Kafka) | None => {
                let config: KafkaConfig = document.sink()?;
                config.validate().map(|()| Self::Kafka(config.into()))
            }
            Some(SinkType::Kinesis) => {
                let config: KinesisConfig = document.sink()?;
                config.validate().map(|()| Self::Kinesis(config.into()))
            }
            Some(SinkType::Iceberg) => {
                let config: IcebergConfig = document.sink()?;
                config.validate().map(|()| Self::Iceberg(config.into()))
            }
            Some(SinkType::Stdout) => document.sink().map(|StdoutConfig { .. }| Self::Stdout),
        }
    }

    /// Whether its writers outlive their node unless they are fenced.
    pub fn fences(&self) -> bool {
        matches!(self, Self::Kafka(_))
    }

    /// Where `run` keeps its state unless it is told, if that must outlast it.
    pub fn data_dir(&self, pipeline: &str) -> Result<Option<PathBuf>, &'static str> {
        let Self::Iceberg(config) = self else { return Ok(None) };
        let needed = "this sink's checkpoints are kept in the data folder; give --data-dir, the same each time";
        Ok(Some(PathBuf::from(config.local_folder().ok_or(needed)?).join(format!(".tailrace-{pipeline}"))))
    }

    /// `keyings`: how the tables' records are keyed, as far as that is known.
    pub async fn check(&self, pipeline: &str, keyings: &[(TableName, Keying)]) -> Vec<Finding> {
        match self {
            Self::Kafka(config) => tailrace_sink_kafka::check(pipeline, *config.clone()).await,
            Self::Kinesis(config) => tailrace_sink_kinesis::check(config, keyings).await,
            Self::Iceberg(config) => tailrace_sink_iceberg::check(*config.clone()).await,
            Self::Stdout => vec![Finding::ok("sink", "records go to stdout")],
        }
    }
}

impl super::Pipeline {
    pub fn wants(&self) -> Wants {
        match &self.sink {
            SinkConfig::Iceberg(config) => config.wants(),
            SinkConfig::Kafka(_) => self.format.wants(),
            SinkConfig::Kinesis(_) | SinkConfig::Stdout => Wants { stored_start: true, ..self.format.wants() },
        }
    }

    /// `None` if the sink cannot be read back.
    pub fn contents(&self, cluster: Arc<ClusterAuthority>, spill_dir: PathBuf) -> Result<Option<Box<dyn Contents>>> {
        Ok(match &self.sink {
            SinkConfig::Kafka(config) if self.format.reads_back() => {
                Some(Box::new(KafkaContents::new(&self.name, *config.clone(), self.format.clone())))
            }
            SinkConfig::Iceberg(config) => Some(Box::new(IcebergContents::new(*config.clone(), cluster, spill_dir)?)),
            SinkConfig::Kafka(_) | SinkConfig::Kinesis(_) | SinkConfig::Stdout => None,
        })
    }

    pub fn build_sink(&self, cluster: Arc<ClusterAuthority>, spill_dir: PathBuf) -> Result<Arc<dyn Sink>> {
        let (name, format) = (&self.name, self.format.clone());
        Ok(match &self.sink {
            SinkConfig::Kafka(config) => Arc::new(KafkaSink::new(name, *config.clone(), format, cluster, spill_dir)),
            SinkConfig::Iceberg(config) => Arc::new(IcebergSink::new(name, *config.clone(), cluster, spill_dir)?),
            SinkConfig::Kinesis(config) => Arc::new(KinesisSink::new(name, config, format, cluster)),
            SinkConfig::Stdout => Arc::new(StdoutSink::new(format, cluster)),
        })
    }
}
