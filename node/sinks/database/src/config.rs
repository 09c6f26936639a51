//! This module reads `[sink]` with `type = "mysql"` or `type = "postgres"`, and registers both types.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use percent_encoding::percent_decode_str;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;
use tailrace_change::{BOOKKEEPING_DATABASE, Error, ErrorKind, Result, TableName};
use tailrace_connector::format::KeyStrategy;
use tailrace_connector::{
    Definitions, DeletedPipeline, Finding, PipelineInfo, PurgeReport, Requirements, RetiredShard, RowSetting,
    RunFolder, SettingEffect, ShardRowSearch, Sink, SinkCapabilities, SinkConnector, SinkContext, SinkReader, SinkType,
};
use tailrace_settings::{Secret, Template, Tls, TypeKey};
use tailrace_sql::{mysql, postgres, split_address};
use url::Url;

use crate::reader::DatabaseReader;
use crate::sink::DatabaseSink;

pub type MysqlSinkConfig = DatabaseConfig<false>;
pub type PostgresSinkConfig = DatabaseConfig<true>;

#[derive(Deserialize, JsonSchema)]
#[serde(transparent)]
pub struct DatabaseConfig<const IS_POSTGRES: bool>(Settings);

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(inline)]
pub struct Settings {
    #[serde(rename = "type")]
    _type: TypeKey,
    /// Tailrace signs in to the target as this user.
    pub user: Template,
    /// The target's user has this password.
    #[serde(default)]
    pub password: Secret,
    /// This database takes the tables. PostgreSQL requires the key, and MySQL refuses it.
    pub database: Option<String>,
    /// These are the primary and replicas of one target for all shards.
    #[serde(default)]
    hosts: Vec<String>,
    /// This gives each shard its own target in place of `hosts`, as in `s1 = ["dr1:3306"]`.
    #[serde(default)]
    shards: BTreeMap<String, Vec<String>>,
    /// This renames the source's databases or schemas, as in `shop = "shop_copy"`.
    #[serde(default)]
    schemas: BTreeMap<String, String>,
    /// This says whether rows name their shard in the column `_shard`. The default is `"key"` where shards share a
    /// target, and otherwise `"none"`.
    shard_column: Option<ShardColumn>,
    /// Tailrace waits this long for an answer, from `"1s"` to `"24h"`. DDL has no limit.
    #[serde(default = "usual_timeout", with = "humantime_serde")]
    #[schemars(with = "String")]
    pub timeout: Duration,
    /// This secures the connections to the target.
    #[serde(default)]
    pub tls: Tls,
}

fn usual_timeout() -> Duration {
    Duration::from_secs(30)
}

/// This type says whether each row names its shard in the column `_shard`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ShardColumn {
    /// The column is part of each key, so shards may reuse ids.
    Key,
    /// Keys stay as they are, and one that two shards use parks its table.
    Plain,
    /// There is no such column.
    None,
}

impl Settings {
    pub fn hosts_of(&self, shard: &str) -> Result<&[String]> {
        let hosts = if self.shards.is_empty() {
            Some(&self.hosts)
        } else {
            self.shards.get(shard)
        };
        hosts.map(Vec::as_slice).ok_or_else(|| {
            let fix = "Add it there. A Kafka source has a task for each partition, and so needs sink.hosts.";
            Error::new(
                ErrorKind::Config,
                format!("[sink.shards] has no target for shard {shard}"),
                fix,
            )
        })
    }

    /// This method lists each target once.
    pub fn targets(&self) -> Vec<&[String]> {
        let mut targets = Vec::from_iter(self.shards.values().chain([&self.hosts]).map(Vec::as_slice));
        targets.retain(|hosts| !hosts.is_empty());
        targets.sort();
        targets.dedup();
        targets
    }

    pub fn shares_target(&self, pipeline: &PipelineInfo, shard: &str) -> bool {
        match self.shards.get(shard) {
            Some(own) => {
                let overlaps = |hosts: &&Vec<String>| hosts.iter().any(|host| own.contains(host));
                self.shards.values().filter(overlaps).count() > 1
            }
            None => pipeline.only_shard.is_none(),
        }
    }

    pub fn shard_column(&self, pipeline: &PipelineInfo, shard: &str) -> ShardColumn {
        let usual = if self.shares_target(pipeline, shard) {
            ShardColumn::Key
        } else {
            ShardColumn::None
        };
        self.shard_column.unwrap_or(usual)
    }

    pub fn target_name(&self, table: &TableName) -> TableName {
        TableName::new(
            self.schemas.get(&table.database).unwrap_or(&table.database),
            &table.table,
        )
    }
}

impl<const IS_POSTGRES: bool> SinkType for DatabaseConfig<IS_POSTGRES> {
    const TYPE: &'static str = if IS_POSTGRES { "postgres" } else { "mysql" };
    const TAKES_RELAYED: bool = true;

    fn validate(&self) -> Result<(), String> {
        let settings = &self.0;
        let is_name = |name: &String| !name.is_empty() && !name.contains('\0') && name != BOOKKEEPING_DATABASE;
        let problem = if settings.hosts.is_empty() == settings.shards.is_empty() {
            "give either sink.hosts, such as [\"dr1:3306\"], or [sink.shards] with the hosts for each shard"
        } else if settings.shards.values().any(Vec::is_empty) {
            "a shard of [sink.shards] has no host"
        } else if IS_POSTGRES && !settings.database.as_ref().is_some_and(is_name) {
            "sink.database is missing or empty; name the database that takes the tables"
        } else if !IS_POSTGRES && settings.database.is_some() {
            "a MySQL sink has no sink.database, since each database keeps its name; rename one in [sink.schemas]"
        } else if !settings.schemas.values().all(is_name) {
            "a name in [sink.schemas] is empty or reserved"
        } else if !(1..=86_400).contains(&settings.timeout.as_secs()) {
            "sink.timeout must be from \"1s\" to \"24h\""
        } else {
            for host in settings.targets().concat() {
                split_address(&host, 1).map_err(|error| format!("[sink]: {error}"))?;
            }
            return settings.tls.validate("sink");
        };
        Err(problem.into())
    }

    fn init(place: &str) -> Result<String, String> {
        let (port, path) = if IS_POSTGRES {
            (postgres::PORT, "/DATABASE")
        } else {
            (mysql::PORT, "")
        };
        let usage = || format!("give --sink {}://USER@HOST:PORT{path}", Self::TYPE);
        let url = Url::parse(&format!("sink://{place}")).map_err(|_| usage())?;
        let decode = |part: &str| percent_decode_str(part).decode_utf8_lossy().into_owned();
        let (user, database) = (decode(url.username()), decode(url.path().trim_matches('/')));
        let is_whole = !user.is_empty() && database.is_empty() != IS_POSTGRES;
        let host = url.host_str().filter(|_| is_whole).ok_or_else(usage)?;
        let mut lines = vec![
            format!("type = \"{}\"", Self::TYPE),
            format!("user = {}", toml::Value::from(Template::escape(&user))),
            "password = \"${TARGET_PASSWORD}\"".into(),
            "# List its replicas too, so that a failover is followed.".into(),
            format!(
                "hosts = [{}]",
                toml::Value::from(format!("{host}:{}", url.port().unwrap_or(port)))
            ),
        ];
        lines.extend(IS_POSTGRES.then(|| format!("database = {}", toml::Value::from(database))));
        Ok(lines.join("\n"))
    }

    fn row_settings(section: &Value) -> Vec<RowSetting> {
        let setting = |name: &str| RowSetting {
            name: format!("sink.{name}"),
            value: section[name].clone(),
            effect: SettingEffect::Rows,
        };
        vec![setting("schemas"), setting("shard_column")]
    }
}

#[async_trait]
impl<const IS_POSTGRES: bool> SinkConnector for DatabaseConfig<IS_POSTGRES> {
    fn capabilities(&self) -> SinkCapabilities {
        SinkCapabilities {
            run_folder: RunFolder::Temporary,
            ..SinkCapabilities::default()
        }
    }

    fn requirements(&self) -> Requirements {
        Requirements {
            transactions: true,
            statements: true,
            definitions: Definitions::AfterEveryChange,
            mirrors: true,
            replicates: true,
            applies_truncates: true,
            merges_partial_rows: true,
            ..Requirements::default()
        }
    }

    async fn check(&self, _: &PipelineInfo, _: &[(TableName, KeyStrategy)]) -> Vec<Finding> {
        crate::check::check(&Arc::new(self.0.clone())).await
    }

    fn build(&self, context: &SinkContext) -> Result<Arc<dyn Sink>> {
        Ok(Arc::new(DatabaseSink::new(Arc::new(self.0.clone()), context)))
    }

    async fn purge_pipeline(&self, context: &SinkContext, _: &DeletedPipeline, report: &mut PurgeReport) -> Result<()> {
        crate::purge::purge_pipeline(&Arc::new(self.0.clone()), context, report).await;
        Ok(())
    }

    async fn purge_shard(
        &self,
        context: &SinkContext,
        retired: &RetiredShard,
        _: &mut dyn ShardRowSearch,
        report: &mut PurgeReport,
    ) -> Result<()> {
        crate::purge::purge_shard(&Arc::new(self.0.clone()), context, retired, report).await
    }

    fn reader(&self, context: &SinkContext) -> Result<Option<Arc<dyn SinkReader>>> {
        Ok(Some(Arc::new(DatabaseReader::new(Arc::new(self.0.clone()), context))))
    }

    fn check_shards(&self, shards: &[&str]) -> Result<(), String> {
        if let Some(unknown) = self.0.shards.keys().find(|name| !shards.contains(&name.as_str())) {
            return Err(format!(
                "[sink.shards] names {unknown}, which is not in [source.shards]"
            ));
        }
        let missing = shards.iter().find(|shard| self.0.hosts_of(shard).is_err());
        missing.map_or(Ok(()), |shard| {
            Err(format!("[sink.shards] has no target for shard {shard}"))
        })
    }

    fn check_more_shards(&self, _: &PipelineInfo) -> Result<()> {
        if self.0.hosts.is_empty() || self.0.shard_column.is_some() {
            return Ok(());
        }
        Err(Error::new(
            ErrorKind::Config,
            "its shards would now share one target, whose rows name no shard",
            "Give each shard a target in [sink.shards], or set sink.shard_column.",
        ))
    }
}
