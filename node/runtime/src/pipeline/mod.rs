//! Pipeline files, and the sources and sinks that they name.

mod catalog;
mod columns;
mod document;
mod format;
mod from_url;
mod limits;
mod row_settings;
mod schema;
mod source;
mod start_at;
mod wiring;

use std::sync::Arc;

pub use catalog::PipelineCatalog;
pub use document::Document;
pub use from_url::from_url;
pub use limits::Limits;
pub use row_settings::{Checksums, Edits, RowSettings};
pub use schema::json_schema;
use serde::Deserialize;
use serde::de::IgnoredAny;
pub use source::{Entry, SourceConfig};
pub use start_at::StartAt;
use tailrace_columns::{Policy, SharedAliases};
use tailrace_connector::Format;
use tailrace_coordinator::Shards;
use tailrace_repair::RepairMode;
use tailrace_topology::{InlineShards, TopologyConfig};
pub use wiring::SinkConfig;

const LONGEST_NAME: usize = 100;

pub struct Pipeline {
    pub name: String,
    pub repair: RepairMode,
    pub source: SourceConfig,
    pub shards: ShardList,
    pub limits: Limits,
    pub format: Arc<dyn Format>,
    pub columns: Arc<Policy>,
    pub sink: SinkConfig,
}

pub enum ShardList {
    Inline(Shards),
    Topology(TopologyConfig),
    /// The source finds them.
    Own,
}

impl ShardList {
    /// The shard's name, if the file lists exactly one. A topology may gain more at any time.
    pub fn only_one(&self) -> Option<&str> {
        let Self::Inline(shards) = self else { return None };
        shards.keys().next().filter(|_| shards.len() == 1).map(String::as_str)
    }
}

/// The file's top level. Each part is read in a pass of its own, which keeps the lines in its errors.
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
}

#[derive(Deserialize)]
struct ShardKeys {
    shards: Option<InlineShards>,
    topology: Option<TopologyConfig>,
}

impl Pipeline {
    pub fn parse(document: &Document) -> Result<Self, String> {
        let Outline { name, repair, limits, table_mappings, .. } = document.whole()?;
        let is_legal = |letter: char| letter.is_ascii_alphanumeric() || "-_.".contains(letter);
        if !(1..=LONGEST_NAME).contains(&name.len()) || !name.chars().all(is_legal) {
            return Err(format!("name {name:?} must be 1 to {LONGEST_NAME} letters, digits, `-`, `_` or `.`"));
        }
        let sink = SinkConfig::parse(document)?;
        let mappings = table_mappings.map(format::MappingsSection::parse).transpose()?;
        let format = format::parse(document, &name, Entry::named_in(document)?, &sink, mappings.clone())?;
        let aliases = Arc::<SharedAliases>::default();
        let demands = sink.demands(&name, mappings.as_ref(), format.clone(), aliases.clone());
        let source = SourceConfig::parse(document, demands)?;
        let shards = match document.source()? {
            _ if source.kind.finds_own_shards => ShardList::Own,
            ShardKeys { shards: Some(inline), topology: None } => {
                let shards = inline.resolve().map_err(|error| format!("{error:#}"))?;
                limits.validate_shards(&shards)?;
                ShardList::Inline(shards)
            }
            ShardKeys { shards: None, topology: Some(topology) } => ShardList::Topology(topology),
            _ => return Err("give either [source.shards], such as s1 = [\"db:3306\"], or [source.topology]".into()),
        };
        let columns = Arc::new(columns::policy(&*format, &sink, &shards, aliases)?);
        Ok(Self { name, repair, source, shards, limits, format, columns, sink })
    }

    pub async fn read_shards(&self) -> Result<Shards, String> {
        match &self.shards {
            ShardList::Inline(shards) => Ok(shards.clone()),
            ShardList::Topology(topology) => topology.read().await.map_err(|error| format!("{error:#}")),
            ShardList::Own => match self.source.connector.clone().shards().await {
                Ok(names) => Ok(names.into_iter().map(|name| (name, Default::default())).collect()),
                Err(error) => Err(format!("{error}. {}", error.fix)),
            },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FILE: &str = "name = 'shop'\n[source]\ntype = 'mysql'\nuser = 'cdc'\npassword = 'hunter2'\ntables = ['shop.*']\n\
        [source.shards]\ns1 = ['db']\n[sink]\ntype = 'kafka'\nbrokers = 'k:9092'\n";

    fn refusal(from: &str, to: &str) -> String {
        let text = FILE.replace(from, to);
        let refusal = Pipeline::parse(&Document(&text)).err().unwrap();
        assert!(!refusal.contains("hunter2"), "{refusal}");
        refusal
    }

    #[test]
    fn a_file_saved_on_windows_is_the_same_pipeline() {
        let saved = format!("\u{feff}{}", FILE.replace('\n', "\r\n"));
        assert_eq!(Document(&saved).fingerprint(), Document(FILE).fingerprint());
        assert_eq!(Pipeline::parse(&Document(&saved)).unwrap().name, "shop");
    }

    #[test]
    fn a_wrong_word_gets_its_line_and_the_nearest_right_one() {
        assert_eq!(refusal("password", "pasword"), "line 5: unknown key `pasword`; did you mean `password`?");
        assert_eq!(refusal("brokers", "broker"), "line 11: unknown key `broker`; did you mean `brokers`?");
        assert_eq!(refusal("[sink]", "[snk]"), "line 9: unknown key `snk`; did you mean `sink`?");
        assert_eq!(refusal("'kafka'", "'Kafka'"), "line 10: unknown value `Kafka`; did you mean `kafka`?");
        assert_eq!(refusal("'mysql'", "'MySQL'"), "line 3: unknown value `MySQL`; did you mean `mysql`?");
        assert_eq!(refusal("type = 'kafka'", "typ = 'kafka'"), "line 10: unknown key `typ`; did you mean `type`?");
    }

    #[test]
    fn other_faults_name_their_setting() {
        assert!(refusal("'hunter2'", "hunter2").starts_with("line 5: "));
        assert!(refusal("['db']", "['db:x']").contains("shard s1"));
        assert!(refusal("'k:9092'", "'k'\nclient = { 'transactional.id' = 'x' }").contains("transactional.id"));
        assert!(refusal("'k:9092'", "'k'\n[limits.shards.s2]\nrows_per_second = 1").contains("s2"));
        assert!(refusal("'k:9092'", "'k'\n[limits]\nrows_per_second = 0").starts_with("line 13: "));
    }

    #[test]
    fn only_settings_that_tasks_are_built_from_restart_them() {
        let same = FILE.replace("s1 = ['db']", "s2 = ['other'] # moved") + "[limits]\nrows_per_second = 5";
        assert_eq!(Document(&same).fingerprint(), Document(FILE).fingerprint());
        assert_ne!(Document(&FILE.replace("shop.*", "shop.t")).fingerprint(), Document(FILE).fingerprint());
    }

    #[test]
    fn a_written_out_secret_is_neither_shown_nor_kept_by_run() {
        let (shown, exposed) = Document(FILE).shown().unwrap();
        assert_eq!(exposed, ["source.password"]);
        assert!(!shown.contains("hunter2") && !Document(FILE).without_secrets().unwrap().contains("hunter2"));
    }
}
