//! The registry learns here what an Iceberg sink can do, and what it asks of its pipeline.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use serde_json::Value;
use tailrace_change::{Result, TableName};
use tailrace_columns::SinkKeys;
use tailrace_connector::format::KeyStrategy;
use tailrace_connector::{
    Definitions, DeletedPipeline, Finding, InitFlag, PipelineInfo, PurgeReport, Requirements, RetiredShard, RowSetting,
    RunFolder, SettingEffect, ShardRowSearch, Sink, SinkCapabilities, SinkConnector, SinkContext, SinkReader, SinkType,
};

use crate::IcebergConfig;
use crate::check::check;
use crate::commit::Purge;
use crate::config::Mode;
use crate::key_columns::KeyColumns;
use crate::reader::IcebergReader;
use crate::routing::Route;
use crate::sink::IcebergSink;

const LONGEST_LINGER: Duration = Duration::from_millis(500);

impl SinkType for IcebergConfig {
    const TYPE: &'static str = "iceberg";
    const TAKES_RELAYED: bool = true;
    const INIT_FLAG: Option<InitFlag> = Some(InitFlag {
        name: "warehouse",
        value_name: "PLACE",
        help: "Keep a mirror in Iceberg tables in this folder or at this s3://, gs:// or abfss:// address, in place of stdout",
        name_suffix: "-lake",
    });

    fn validate(&self) -> Result<(), String> {
        self.check_values()
    }

    fn init(place: &str) -> Result<String, String> {
        let warehouse = toml::Value::from(place);
        Ok(format!(
            "type = \"iceberg\"\nwarehouse = {warehouse}\n\
             # \"upsert\" keeps a mirror of each table; \"append\" a log of its changes.\nmode = \"upsert\""
        ))
    }

    /// Checkpoints hold checksums of these names and values, so another spelling would repair every table.
    fn row_settings(section: &Value) -> Vec<RowSetting> {
        let mut settings = Vec::new();
        for key in ["table", "routes"] {
            if let Some(value) = section.get(key) {
                let name = format!("sink.{key}");
                settings.push(RowSetting {
                    name,
                    value: value.clone(),
                    effect: SettingEffect::Rows,
                });
            }
        }
        for table in section["tables"].as_array().into_iter().flatten() {
            if let Some(key) = table.get("key") {
                let name = format!("sink.tables.{}", table["name"]);
                settings.push(RowSetting {
                    name,
                    value: key.clone(),
                    effect: SettingEffect::Keys,
                });
            }
        }
        settings
    }
}

#[async_trait]
impl SinkConnector for IcebergConfig {
    fn capabilities(&self) -> SinkCapabilities {
        let run_folder = match self.local_folder() {
            Some(folder) => RunFolder::Within(folder.into()),
            None => RunFolder::Required,
        };
        SinkCapabilities {
            run_folder,
            ..SinkCapabilities::default()
        }
    }

    fn requirements(&self) -> Requirements {
        Requirements {
            linger: Some((self.commit_interval / 20).min(LONGEST_LINGER)),
            definitions: Definitions::AfterEveryChange,
            applies_truncates: true,
            fills_new_columns: self.format_versions().any(|version| version == 3),
            mirrors: self.mode == Mode::Upsert,
            // A route by value may take a row to a table that does not have its previous version.
            merges_partial_rows: self.mode == Mode::Upsert && !self.routes.iter().any(Route::is_by_value),
            needs_keys: self.needs_source_keys(),
            ..Requirements::default()
        }
    }

    async fn check(&self, _: &PipelineInfo, _: &[(TableName, KeyStrategy)]) -> Vec<Finding> {
        check(self.clone()).await
    }

    fn build(&self, context: &SinkContext) -> Result<Arc<dyn Sink>> {
        let plans = context.commit_queue.clone();
        let sink = IcebergSink::new(&context.pipeline.name, self.clone(), plans, context.spill_dir.clone())?;
        Ok(Arc::new(sink))
    }

    async fn purge_pipeline(
        &self,
        context: &SinkContext,
        deleted: &DeletedPipeline,
        report: &mut PurgeReport,
    ) -> Result<()> {
        Purge::new(self, context)?.of_pipeline(deleted, report).await
    }

    async fn purge_shard(
        &self,
        context: &SinkContext,
        retired: &RetiredShard,
        _: &mut dyn ShardRowSearch,
        report: &mut PurgeReport,
    ) -> Result<()> {
        Purge::new(self, context)?.of_shard(retired, report).await
    }

    fn reader(&self, context: &SinkContext) -> Result<Option<Arc<dyn SinkReader>>> {
        let reader = IcebergReader::new(self.clone(), context.commit_queue.clone(), context.spill_dir.clone())?;
        Ok(Some(Arc::new(reader)))
    }

    fn keys(&self) -> Result<SinkKeys, String> {
        let key_columns = KeyColumns::new(self)?;
        Ok(SinkKeys {
            columns: Box::new(move |table| key_columns.of(table)),
            other_way: "take it out of the Iceberg table's key and routes with [[sink.tables]] and [[sink.routes]]",
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use tailrace_settings::Document;

    use super::*;

    #[test]
    fn init_writes_a_mirror_whose_run_keeps_its_state_in_the_warehouse() {
        let place = r#"/data/a "quoted" folder"#;
        let file = format!("[sink]\n{}", IcebergConfig::init(place).unwrap());
        let config: IcebergConfig = Document(&file).sink().unwrap();
        assert_eq!(config.capabilities().run_folder, RunFolder::Within(place.into()));
        assert!(config.requirements().needs_keys);
    }

    #[test]
    fn row_settings_keep_the_names_that_checkpoints_have_summed() {
        let section =
            json!({"table": "a.b", "mode": "append", "tables": [{"name": "a.b", "key": ["id"]}, {"name": "c"}]});
        let settings = IcebergConfig::row_settings(&section);
        let found: Vec<_> = settings
            .iter()
            .map(|setting| (&*setting.name, setting.effect))
            .collect();
        assert_eq!(
            found,
            [
                ("sink.table", SettingEffect::Rows),
                (r#"sink.tables."a.b""#, SettingEffect::Keys)
            ]
        );
    }
}
