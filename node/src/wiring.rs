//! Every type of source and sink.

use std::path::PathBuf;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::Deserialize;
use serde::de::IgnoredAny;
use tailrace_change::{Demands, Result, TableName};
use tailrace_columns::SharedAliases;
use tailrace_connector::Format;
use tailrace_connector::format::{Keying, ShardKey};
use tailrace_connector::{Finding, Requirements, Sink, SinkReader, UnusedColumns};
use tailrace_mappings::TableMappings;
use tailrace_sink_iceberg::{IcebergConfig, IcebergContents, IcebergSink};
use tailrace_sink_kafka::{KafkaConfig, KafkaReader, KafkaSink};
use tailrace_sink_kinesis::{KinesisConfig, KinesisSink};
use tailrace_sink_stdout::StdoutSink;
use tailrace_source_kafka::KafkaSourceConfig;
use tailrace_source_mysql::MysqlConfig;

use super::Document;
use super::document::Typed;
use super::source::Entry;
use crate::coordinator::ClusterClient;

pub const SOURCES: &[Entry] = &[Entry::of::<MysqlConfig>(), Entry::of::<KafkaSourceConfig>()];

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

    pub fn demands<'a>(
        &self,
        pipeline: &'a str,
        mappings: Option<&TableMappings>,
        format: Arc<dyn Format>,
        aliases: Arc<SharedAliases>,
    ) -> Demands<'a> {
        Demands {
            pipeline,
            hidden_keys: super::columns::hidden_keys(&*format, aliases),
            omitted: UnusedColumns::new(move |table, column| format.omits(table, column)),
            needs_keys: matches!(self, Self::Iceberg(config) if config.needs_source_keys()),
            takes_relayed: matches!(self, Self::Iceberg(_)),
            tables_at_once: if let Self::Kinesis(config) = self { config.tables_at_once() } else { None },
            mapped: mappings.map(|mappings| [mappings.included().collect(), mappings.excluded().collect()]),
        }
    }

    /// Whether its writers outlive their node unless they are fenced.
    pub fn fences(&self) -> bool {
        matches!(self, Self::Kafka(_))
    }

    /// Where `run` keeps its state unless it is told, if that must outlast it.
    pub fn data_dir(&self, pipeline: &str) -> Result<Option<PathBuf>, &'static str> {
        let needed = "this sink's checkpoints are kept in the data folder; give --data-dir, the same each time";
        let config = match self {
            Self::Iceberg(config) => config,
            Self::Kinesis(_) => return Err(needed),
            Self::Kafka(_) | Self::Stdout => return Ok(None),
        };
        Ok(Some(PathBuf::from(config.local_folder().ok_or(needed)?).join(format!(".tailrace-{pipeline}"))))
    }

    /// `keyings`: how the tables' records are keyed, as far as that is known.
    pub async fn check(&self, pipeline: &str, keyings: &[(TableName, Keying)]) -> Vec<Finding> {
        match self {
            Self::Kafka(config) => tailrace_sink_kafka::check(pipeline, *config.clone(), keyings).await,
            Self::Kinesis(config) => tailrace_sink_kinesis::check(pipeline, config, keyings).await,
            Self::Iceberg(config) => tailrace_sink_iceberg::check(*config.clone()).await,
            Self::Stdout => vec![Finding::ok("sink", "records go to stdout")],
        }
    }
}

impl super::Pipeline {
    pub fn requirements(&self) -> Requirements {
        let of_sink = match &self.sink {
            SinkConfig::Iceberg(config) => config.requirements(),
            SinkConfig::Kafka(_) => self.format.requirements(),
            SinkConfig::Kinesis(_) | SinkConfig::Stdout => {
                Requirements { stored_start: true, ..self.format.requirements() }
            }
        };
        Requirements { hides: !self.columns.rules.is_empty(), ..of_sink }
    }

    /// Refuses an edit that cannot be carried out as it stands.
    pub fn check_edit(&self, earlier: &Self) -> Result<(), String> {
        let stays_in_kafka = [self, earlier].iter().all(|pipeline| matches!(pipeline.sink, SinkConfig::Kafka(_)));
        let gains_shards = earlier.shards.only_one().is_some() && self.shards.only_one().is_none();
        if stays_in_kafka && gains_shards && *self.format.shard_key() == ShardKey::Unchosen {
            let refusal = tailrace_sink_kafka::second_shard_refusal();
            return Err(format!("{refusal}. {}", refusal.fix));
        }
        Ok(())
    }

    /// `None` if the sink cannot be read back.
    pub fn reader(&self, cluster: Arc<ClusterClient>, spill_dir: PathBuf) -> Result<Option<Arc<dyn SinkReader>>> {
        Ok(match &self.sink {
            SinkConfig::Kafka(config) => {
                let reader = KafkaReader::new(&self.name, *config.clone(), self.format.clone(), self.shards.only_one());
                reader.map(|reader| Arc::new(reader) as Arc<dyn SinkReader>)
            }
            SinkConfig::Iceberg(config) => Some(Arc::new(IcebergContents::new(*config.clone(), cluster, spill_dir)?)),
            SinkConfig::Kinesis(_) | SinkConfig::Stdout => None,
        })
    }

    pub fn build_sink(&self, cluster: Arc<ClusterClient>, spill_dir: PathBuf) -> Result<Arc<dyn Sink>> {
        let (name, format) = (&self.name, self.format.clone());
        Ok(match &self.sink {
            SinkConfig::Kafka(config) => {
                Arc::new(KafkaSink::new(name, *config.clone(), format, cluster, self.shards.only_one().is_some()))
            }
            SinkConfig::Iceberg(config) => Arc::new(IcebergSink::new(name, *config.clone(), cluster, spill_dir)?),
            SinkConfig::Kinesis(config) => Arc::new(KinesisSink::new(name, config, format, cluster)),
            SinkConfig::Stdout => Arc::new(StdoutSink::new(format, cluster)),
        })
    }
}
