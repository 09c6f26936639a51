//! This module reads a pipeline file through the registry's entries, and fits its source, format and sink to each
//! other.

mod columns;
mod document;
mod filters;
mod format;
mod limits;
mod row_settings;
mod schema;
mod sections;
mod splits;
pub mod start_at;
mod url;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

pub use document::{fingerprint, shown, without_secrets};
pub use limits::Limits;
pub use row_settings::{Checksums, Edits, RowSettings};
pub use schema::json_schema;
pub use sections::{SinkConfig, SourceConfig};
use serde::Deserialize;
use serde::de::IgnoredAny;
pub use start_at::StartAt;
use tailrace_change::Result;
use tailrace_columns::{Policy, SharedAliases};
use tailrace_connector::{
    Format, FormatContext, FormatEntry, PipelineInfo, Registry, Requirements, SinkContext, SinkReader, SourceEntry,
    SourceSetup, TableSelection,
};
use tailrace_coordinator::Shards;
use tailrace_filter::FilterRule;
use tailrace_mappings::TableMappings;
use tailrace_repair::RepairMode;
use tailrace_settings::Document;
use tailrace_topology::{InlineShards, TopologyConfig};

pub use self::url::{DEFAULT_SINK, form_of, from_url, parse_url, url_usages};
use crate::services::ClusterServices;

const LONGEST_NAME: usize = 100;

pub struct Pipeline {
    pub name: String,
    pub source: SourceConfig,
    pub sink: SinkConfig,
    /// A sink that takes rows has none.
    pub format: Option<Arc<dyn Format>>,
    /// The sink, the format, the rules that hide columns and `[table_mappings]` ask for this together.
    pub requirements: Arc<Requirements>,
    pub(crate) format_entry: Option<&'static FormatEntry>,
    pub(crate) repair: RepairMode,
    pub(crate) shards: ShardList,
    pub(crate) limits: Limits,
    pub(crate) columns: Arc<Policy>,
    /// The file's text may hold secrets.
    pub(crate) definition: String,
}

pub enum ShardList {
    Inline(Shards),
    Topology(TopologyConfig),
    /// The source finds them.
    Own,
}

impl ShardList {
    /// This method returns the shard's name, if the file lists exactly one. A topology may gain more at any time, and
    /// the sink of a shard that replaces others may hold the rows of several.
    pub fn only_one(&self) -> Option<&str> {
        let Self::Inline(shards) = self else { return None };
        if shards.len() == 1 && shards.values().all(|shard| shard.is_plain()) {
            shards.keys().next().map(String::as_str)
        } else {
            None
        }
    }

    fn parse(document: &Document, source: &SourceEntry, limits: &Limits) -> Result<Self, String> {
        match document.source()? {
            _ if source.finds_own_shards => Ok(Self::Own),
            ShardKeys {
                shards: Some(inline),
                topology: None,
            } => {
                let shards = inline.resolve().map_err(|error| format!("{error:#}"))?;
                limits.validate_shards(&shards)?;
                Ok(Self::Inline(shards))
            }
            ShardKeys {
                shards: None,
                topology: Some(topology),
            } => Ok(Self::Topology(topology)),
            _ => Err("give either [source.shards], such as s1 = [\"db:3306\"], or [source.topology]".into()),
        }
    }
}

/// This is the file's top level. Each section is read in a pass of its own, which keeps the lines in its errors.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Outline {
    name: String,
    #[serde(default)]
    repair: RepairMode,
    #[serde(rename = "source")]
    _source: IgnoredAny,
    #[serde(rename = "sink")]
    _sink: IgnoredAny,
    #[serde(default)]
    limits: Limits,
    #[serde(rename = "format")]
    _format: Option<IgnoredAny>,
    table_mappings: Option<format::MappingsSection>,
    #[serde(default)]
    filters: Vec<FilterRule>,
    /// Kafka Connect's API keeps here what a pipeline was made from.
    #[serde(rename = "connector")]
    _connector: Option<BTreeMap<String, String>>,
}

#[derive(Deserialize)]
struct ShardKeys {
    shards: Option<InlineShards>,
    topology: Option<TopologyConfig>,
}

impl Pipeline {
    pub fn parse(registry: &'static Registry, document: &Document) -> Result<Self, String> {
        let Outline {
            name,
            repair,
            limits,
            table_mappings,
            filters,
            ..
        } = document.whole()?;
        require_legal_name(&name)?;
        let sink_entry = registry.sink_of(document)?;
        let sink = SinkConfig {
            entry: sink_entry,
            connector: (sink_entry.parse)(document)?,
        };
        let mappings = table_mappings.map(format::MappingsSection::parse).transpose()?;
        let source_entry = registry.source_of(document)?;
        sections::require_fit(registry, source_entry, sink_entry)?;

        let database = (source_entry.database)(document);
        let context = FormatContext {
            pipeline: &name,
            source: source_entry.description,
            database: database.as_deref(),
            mappings: mappings.as_ref(),
            needs_sequences: sink.connector.capabilities().needs_sequences,
        };
        let format_entry = format::entry_of(registry, document, &*sink.connector)?;
        let format = format_entry.map(|entry| (entry.parse)(document, context)).transpose()?;
        let rules = match &format {
            Some(format) => format.rules().clone(),
            None => format::rules_alone(document, sink_entry, mappings.as_ref())?,
        };

        let aliases = Arc::<SharedAliases>::default();
        let of_format = format.as_ref().map(|format| format.requirements()).unwrap_or_default();
        let of_rules = columns::requirements(&rules, format.as_ref(), &aliases);
        let of_mappings = Requirements {
            tables: mappings.as_ref().map(table_selection),
            ..Requirements::default()
        };
        let requirements = sink
            .connector
            .requirements()
            .and(of_format)
            .and(of_rules)
            .and(of_mappings);
        let requirements = Arc::new(filters::add_to(requirements, filters)?);

        let setup = SourceSetup {
            pipeline: &name,
            requirements: &requirements,
        };
        let source = SourceConfig {
            entry: source_entry,
            connector: (source_entry.parse)(document, setup)?,
        };
        let shards = ShardList::parse(document, source_entry, &limits)?;
        if let ShardList::Inline(shards) = &shards {
            splits::validate(&source, shards)?;
            // A replaced shard needs its sink to hand over.
            let names = shards.keys().chain(shards.values().flat_map(|shard| &shard.replaces));
            sink.connector
                .check_shards(&Vec::from_iter(names.map(String::as_str)))?;
        }
        let output = columns::output(format.as_deref(), &*sink.connector)?;
        let columns = Arc::new(Policy {
            rules,
            output,
            is_only_shard: shards.only_one().is_some(),
            aliases,
        });
        let definition = document.0.to_owned();
        Ok(Self {
            name,
            source,
            sink,
            format,
            requirements,
            format_entry,
            repair,
            shards,
            limits,
            columns,
            definition,
        })
    }

    pub fn info(&self) -> PipelineInfo {
        let only_shard = self.shards.only_one().map(str::to_owned);
        PipelineInfo {
            name: self.name.clone(),
            only_shard,
            format: self.format.clone(),
        }
    }

    pub fn sink_context(&self, cluster: &ClusterServices, spill_dir: PathBuf) -> SinkContext {
        SinkContext {
            pipeline: self.info(),
            coordinator: cluster.coordinator.clone(),
            commit_queue: cluster.commit_queue.clone(),
            spill_dir,
        }
    }

    /// This method returns `None` if the sink cannot be read back.
    pub fn reader(&self, cluster: &ClusterServices, spill_dir: PathBuf) -> Result<Option<Arc<dyn SinkReader>>> {
        self.sink.connector.reader(&self.sink_context(cluster, spill_dir))
    }

    /// This method refuses an edit that cannot be carried out as it stands.
    pub fn check_edit(&self, earlier: &Self) -> Result<(), String> {
        let keeps_sink_type = self.sink.entry.name == earlier.sink.entry.name;
        let gains_shards = earlier.shards.only_one().is_some() && self.shards.only_one().is_none();
        if keeps_sink_type && gains_shards {
            self.sink
                .connector
                .check_more_shards(&self.info())
                .map_err(|refusal| refusal.explain())?;
        }
        Ok(())
    }

    pub async fn read_shards(&self) -> Result<Shards, String> {
        match &self.shards {
            ShardList::Inline(shards) => Ok(shards.clone()),
            ShardList::Topology(topology) => {
                let shards = topology.read().await.map_err(|error| format!("{error:#}"))?;
                splits::validate(&self.source, &shards).map(|()| shards)
            }
            ShardList::Own => match self.source.connector.clone().shards().await {
                Ok(names) => Ok(names.into_iter().map(|name| (name, Default::default())).collect()),
                Err(error) => Err(error.explain()),
            },
        }
    }
}

fn require_legal_name(name: &str) -> Result<(), String> {
    let is_legal = |letter: char| letter.is_ascii_alphanumeric() || "-_.".contains(letter);
    if !(1..=LONGEST_NAME).contains(&name.len()) || !name.chars().all(is_legal) {
        return Err(format!(
            "name {name:?} must be 1 to {LONGEST_NAME} letters, digits, `-`, `_` or `.`"
        ));
    }
    Ok(())
}

fn table_selection(mappings: &TableMappings) -> TableSelection {
    TableSelection {
        included: mappings.included().map(Into::into).collect(),
        excluded: mappings.excluded().map(Into::into).collect(),
    }
}
