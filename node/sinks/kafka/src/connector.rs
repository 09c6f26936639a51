//! This module registers the sink.

use std::sync::Arc;

use async_trait::async_trait;
use tailrace_change::{Result, TableName};
use tailrace_connector::format::{KeyStrategy, ShardKey};
use tailrace_connector::{
    DeletedPipeline, Finding, InitFlag, PipelineInfo, PurgeReport, RetiredShard, RunFolder, ShardRowSearch, Sink,
    SinkCapabilities, SinkConnector, SinkContext, SinkReader, SinkType,
};

use crate::KafkaConfig;
use crate::check::check;
use crate::layout::second_shard_refusal;
use crate::read_back::KafkaReader;
use crate::sink::KafkaSink;

impl SinkType for KafkaConfig {
    const TYPE: &'static str = "kafka";
    const INIT_FLAG: Option<InitFlag> = Some(InitFlag {
        name: "brokers",
        value_name: "HOST:PORT,...",
        help: "Write to Kafka at these brokers, in place of stdout",
        name_suffix: "",
    });

    fn validate(&self) -> Result<(), String> {
        self.validate_settings()
    }

    fn init(brokers: &str) -> Result<String, String> {
        let brokers = toml::Value::from(brokers);
        Ok(format!(
            "# Topics are named NAME.DATABASE.TABLE.\ntype = \"kafka\"\nbrokers = {brokers}"
        ))
    }
}

#[async_trait]
impl SinkConnector for KafkaConfig {
    fn capabilities(&self) -> SinkCapabilities {
        SinkCapabilities {
            default_format: Some("debezium"),
            fences: true,
            run_folder: RunFolder::Temporary,
            ..SinkCapabilities::default()
        }
    }

    async fn check(&self, pipeline: &PipelineInfo, key_strategies: &[(TableName, KeyStrategy)]) -> Vec<Finding> {
        match pipeline.format() {
            Ok(format) => check(&pipeline.name, self.clone(), format, key_strategies).await,
            Err(error) => vec![Finding::fail("sink", error)],
        }
    }

    fn build(&self, context: &SinkContext) -> Result<Arc<dyn Sink>> {
        Ok(Arc::new(KafkaSink::new(self.clone(), context)?))
    }

    async fn purge_pipeline(&self, context: &SinkContext, _: &DeletedPipeline, report: &mut PurgeReport) -> Result<()> {
        crate::purge::purge_pipeline(self, context, report).await
    }

    async fn purge_shard(
        &self,
        context: &SinkContext,
        retired: &RetiredShard,
        search: &mut dyn ShardRowSearch,
        report: &mut PurgeReport,
    ) -> Result<()> {
        crate::purge::purge_shard(self, context, retired, search, report).await
    }

    fn reader(&self, context: &SinkContext) -> Result<Option<Arc<dyn SinkReader>>> {
        let pipeline = &context.pipeline;
        match KafkaReader::new(
            &pipeline.name,
            self.clone(),
            pipeline.format()?,
            pipeline.only_shard.as_deref(),
        ) {
            Some(reader) => Ok(Some(Arc::new(reader))),
            None => Ok(None),
        }
    }

    fn check_more_shards(&self, pipeline: &PipelineInfo) -> Result<()> {
        if *pipeline.format()?.shard_key() == ShardKey::Unchosen {
            return Err(second_shard_refusal());
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use tailrace_settings::{replace_secrets, schema_of};

    use super::*;

    #[test]
    fn init_writes_settings_that_name_the_brokers() {
        let config: KafkaConfig = toml::from_str(&KafkaConfig::init("a:1,b:2").unwrap()).unwrap();
        assert_eq!(config.brokers, "a:1,b:2");
        assert_eq!(config.validate(), Ok(()));
    }

    #[test]
    fn a_password_among_the_client_settings_is_found_as_a_secret() {
        let mut sink = toml::Value::Table(toml::toml! {
            brokers = "a:1"
            client = { "sasl.username" = "u", "sasl.password" = "p" }
        });
        let mut found = Vec::new();
        replace_secrets("sink", &mut sink, &schema_of::<KafkaConfig>(), &mut |setting, _| {
            found.push(setting.to_owned());
            String::new()
        });
        assert_eq!(found, ["sink.client.\"sasl.password\""]);
    }
}
