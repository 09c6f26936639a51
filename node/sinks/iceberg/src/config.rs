use std::collections::BTreeMap;
use std::time::Duration;

use bytesize::ByteSize;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tailrace_change::TableName;
use tailrace_settings::{SettingValue, TypeKey};
use wildmatch::WildMatch;

pub use crate::catalog::config::{AccessDelegation, CatalogConfig, CatalogType};
use crate::routing::{Route, Router};
use crate::schema::PartitionTerm;
pub use crate::store::config::{AwsConfig, AzureConfig, GcsConfig};
use crate::store::{Cloud, CloudLocation, ContainerName};

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct IcebergConfig {
    #[serde(rename = "type")]
    _type: TypeKey,
    /// This is a folder that all nodes share, an `s3://`, `gs://` or `abfss://` address, or a REST catalog's name for
    /// its warehouse.
    #[serde(default)]
    pub(crate) warehouse: String,
    /// This says what each table holds.
    #[serde(default)]
    pub(crate) mode: Mode,
    /// A table with changes is committed this often, from `"100ms"` to `"1h"`.
    #[serde(default = "default_commit_interval", with = "humantime_serde")]
    #[schemars(with = "String")]
    pub(crate) commit_interval: Duration,
    /// New tables get this Iceberg format, 2 or 3. With 3, existing tables are upgraded for good.
    #[schemars(range(min = 2, max = 3))]
    #[schemars(extend("default" = 2))]
    format_version: Option<u8>,
    /// This renames all tables, as in `"lake.{table}"`. A fixed name merges them.
    pub(crate) table: Option<String>,
    /// Each row goes to the table of every route that matches it.
    #[serde(default)]
    pub(crate) routes: Vec<Route>,
    /// New tables are partitioned by these terms: a column, `year(c)`, `month(c)`, `day(c)`, `hour(c)`, `bucket(c, N)`
    /// or `truncate(c, N)`.
    #[serde(default)]
    partition_by: Vec<PartitionTerm>,
    /// Tables get these Iceberg properties, such as `write.parquet.compression-codec`.
    #[serde(default)]
    properties: BTreeMap<String, SettingValue>,
    /// Each entry overrides settings for some Iceberg tables.
    #[serde(default)]
    tables: Vec<TableOptions>,
    /// This catalog tracks the tables. Without one, the warehouse's folder does.
    pub(crate) catalog: Option<CatalogConfig>,
    /// These settings apply to S3, Glue and signed requests. Credentials come from AWS's usual chain.
    #[serde(default)]
    pub(crate) aws: AwsConfig,
    /// These settings apply to Google Cloud Storage.
    #[serde(default)]
    pub(crate) gcs: GcsConfig,
    /// These settings apply to Azure. Without a key or token, credentials come from the environment or the managed
    /// identity.
    #[serde(default)]
    pub(crate) azure: AzureConfig,
    /// Tailrace maintains the tables that it writes.
    #[serde(default)]
    pub(crate) upkeep: Upkeep,
}

fn default_commit_interval() -> Duration {
    Duration::from_secs(10)
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    /// The table is a mirror of its source.
    #[default]
    Upsert,
    /// The table is a log of all changes.
    Append,
}

/// This is one entry of `[[sink.tables]]`.
#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct TableOptions {
    /// The entry applies to tables that match this `namespace.table`, where `*` is any text.
    name: String,
    /// This replaces the sink's `partition_by`.
    partition_by: Option<Vec<PartitionTerm>>,
    /// These columns replace the source's key.
    key: Option<Vec<String>>,
    /// This replaces the sink's `format_version`.
    #[schemars(range(min = 2, max = 3))]
    format_version: Option<u8>,
    /// These are added to the sink's `properties`.
    #[serde(default)]
    properties: BTreeMap<String, SettingValue>,
}

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Upkeep {
    /// Small files are merged, and a file is rewritten when a quarter of its rows are deleted.
    pub compact: bool,
    /// Small manifests are merged.
    pub merge_manifests: bool,
    /// Old snapshots and their files are removed. By default this happens only in tables that Tailrace created.
    pub expire_snapshots: Option<bool>,
    /// This pipeline's unreferenced files are removed.
    pub remove_orphans: bool,
    /// Snapshots are kept this long. The default is an hour, but at most about 1,000 snapshots.
    #[serde(with = "humantime_serde")]
    #[schemars(with = "Option<String>")]
    pub keep_snapshots: Option<Duration>,
    /// A file must be unreferenced this long before it is removed.
    #[serde(with = "humantime_serde")]
    #[schemars(with = "String")]
    pub orphan_age: Duration,
    /// Data files aim for this size.
    #[schemars(with = "SettingValue")]
    pub file_size: ByteSize,
}

impl Default for Upkeep {
    fn default() -> Self {
        Self {
            compact: true,
            merge_manifests: true,
            expire_snapshots: None,
            remove_orphans: true,
            keep_snapshots: None,
            orphan_age: Duration::from_secs(3600),
            file_size: ByteSize::mib(128),
        }
    }
}

fn require(holds: bool, problem: &str) -> Result<(), String> {
    if holds { Ok(()) } else { Err(problem.into()) }
}

impl Upkeep {
    fn validate(&self) -> Result<(), String> {
        const YEAR: Duration = Duration::from_secs(365 * 86_400);
        let orphan_ages = Duration::from_secs(10)..=YEAR;
        require(
            orphan_ages.contains(&self.orphan_age),
            "sink.upkeep.orphan_age must be from \"10s\" to \"365d\"",
        )?;
        require(
            self.snapshot_age() <= YEAR * 100,
            "sink.upkeep.keep_snapshots may be at most 100 years",
        )?;
        let file_sizes = ByteSize::kib(64)..=ByteSize::gib(2);
        require(
            file_sizes.contains(&self.file_size),
            "sink.upkeep.file_size must be from \"64KiB\" to \"2GiB\"",
        )
    }

    pub fn snapshot_age(&self) -> Duration {
        self.keep_snapshots.unwrap_or(Duration::from_secs(3600))
    }

    /// A file that has not been submitted within this time must never be, since it may be taken for an orphan.
    pub fn submit_deadline(&self) -> Duration {
        self.orphan_age / 2
    }
}

impl IcebergConfig {
    pub(crate) fn check_values(&self) -> Result<(), String> {
        let commit_millis = self.commit_interval.as_millis();
        require(
            (100..=3_600_000).contains(&commit_millis),
            "sink.commit_interval must be from \"100ms\" to \"1h\"",
        )?;
        require(
            self.format_versions().all(|version| (2..=3).contains(&version)),
            "format_version in [sink] and [[sink.tables]] must be 2 or 3",
        )?;
        self.upkeep.validate()?;
        if self.catalog_type() != CatalogType::Rest {
            self.validate_warehouse()?;
        }
        self.gcs.validate()?;
        self.azure.validate()?;
        if let Some(catalog) = &self.catalog {
            catalog.validate()?;
        }
        Router::new(self)?;
        Ok(())
    }

    fn validate_warehouse(&self) -> Result<(), String> {
        let is_given = !self.warehouse.trim().is_empty();
        require(
            is_given,
            "sink.warehouse is missing; give a folder, or \"s3://BUCKET/PATH\"",
        )?;
        let scheme = self.warehouse.split_once("://").map(|(scheme, _)| scheme);
        let in_cloud = CloudLocation::parse(&self.warehouse);
        require(
            matches!(scheme, None | Some("file")) || in_cloud.is_some(),
            "sink.warehouse must be a folder, or start with file://, s3://, gs:// or abfss://",
        )?;
        require(
            in_cloud.is_none_or(|it| it.cloud != Cloud::Azure || ContainerName::parse(it.bucket).is_some()),
            "sink.warehouse in Azure must have the form abfss://CONTAINER@ACCOUNT.dfs.core.windows.net/PATH",
        )?;
        let needs_shell = self.warehouse.starts_with('~');
        require(
            !needs_shell,
            "sink.warehouse starts with `~`, which only a shell expands; give the whole path",
        )
    }

    /// One table may fail for this long before the others go on without it.
    pub(crate) fn failure_timeout(&self) -> Duration {
        (self.commit_interval * 3).clamp(Duration::from_secs(3), Duration::from_secs(30))
    }

    /// This method returns the warehouse, if it is a folder on this machine that needs no catalog.
    pub(crate) fn local_folder(&self) -> Option<&str> {
        let path = self.warehouse.strip_prefix("file://").unwrap_or(&self.warehouse);
        (self.catalog_type() == CatalogType::Folder && !path.contains("://")).then_some(path)
    }

    /// This method says whether a table with no key of its own can be refused without knowing where it goes.
    pub(crate) fn needs_source_keys(&self) -> bool {
        self.mode == Mode::Upsert && self.tables.iter().all(|table| table.key.is_none())
    }

    pub(crate) fn catalog_type(&self) -> CatalogType {
        self.catalog
            .as_ref()
            .map_or(CatalogType::Folder, |catalog| catalog.kind)
    }

    /// Unless the pipeline says otherwise, its own credentials for a store count before a catalog's.
    pub(crate) fn takes_delegation(&self) -> bool {
        let has_own = self.aws.role_arn.is_some()
            || self.gcs.service_account_key.is_some()
            || self.azure.account_key.is_some()
            || self.azure.sas_token.is_some();
        let chosen = self.catalog.as_ref().and_then(|catalog| catalog.access_delegation);
        chosen.map_or(!has_own, |chosen| chosen != AccessDelegation::None)
    }

    /// This method returns where a REST catalog's tables lie, as far as the pipeline says. It may be only a warehouse's
    /// name.
    pub(crate) fn rest_location(&self) -> Option<&str> {
        let catalog = self.catalog.as_ref()?;
        let location = catalog.location.as_ref().unwrap_or(&self.warehouse);
        Some(location.trim_end_matches('/'))
    }

    fn options(&self, table: &TableName) -> impl DoubleEndedIterator<Item = &TableOptions> {
        let table = table.to_string();
        self.tables
            .iter()
            .filter(move |options| WildMatch::new(&options.name).matches(&table))
    }

    pub(crate) fn partition_by(&self, table: &TableName) -> &[PartitionTerm] {
        self.options(table)
            .find_map(|options| options.partition_by.as_deref())
            .unwrap_or(&self.partition_by)
    }

    /// This method returns every format that the pipeline names.
    pub(crate) fn format_versions(&self) -> impl Iterator<Item = u8> {
        let of_tables = self.tables.iter().filter_map(|options| options.format_version);
        of_tables.chain(self.format_version)
    }

    pub(crate) fn format_version(&self, table: &TableName) -> u8 {
        let own = self.options(table).find_map(|options| options.format_version);
        own.or(self.format_version).unwrap_or(2)
    }

    pub(crate) fn key(&self, table: &TableName) -> Option<&[String]> {
        self.options(table).find_map(|options| options.key.as_deref())
    }

    pub(crate) fn custom_keys(&self) -> impl Iterator<Item = &[String]> {
        self.tables.iter().filter_map(|options| options.key.as_deref())
    }

    pub(crate) fn properties(&self, table: &TableName) -> BTreeMap<String, String> {
        let own = self.options(table).rev().flat_map(|options| &options.properties);
        self.properties
            .iter()
            .chain(own)
            .map(|(key, value)| (key.clone(), value.to_string()))
            .collect()
    }
}
