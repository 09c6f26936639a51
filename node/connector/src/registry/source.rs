//! A type of source registers with these.

use std::sync::Arc;

use async_trait::async_trait;
use futures_util::future::BoxFuture;
use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tailrace_change::{Result, SourceField};
use tailrace_settings::Document;
use url::Url;

use crate::{Requirements, Source};

/// A crate implements this for the struct that reads its `[source]`.
pub trait SourceType: SourceConnector + DeserializeOwned + JsonSchema {
    /// This is the value of `source.type`.
    const TYPE: &'static str;
    /// This is the value of Debezium's `source.connector`.
    const CONNECTOR: &'static str = Self::TYPE;
    /// These fields say where each change comes from.
    const FIELDS: &'static [SourceField] = &[];
    /// Otherwise the node reads them from `source.shards` or `source.topology`, which the settings must let pass.
    const FINDS_OWN_SHARDS: bool = false;
    /// It reads another tool's records, which only [some sinks](crate::SinkType::TAKES_RELAYED) take.
    const IS_RELAY: bool = false;
    /// The server keeps something for each task, such as a replication slot. The cluster calls [`Source::retire`] only
    /// for a source that sets this.
    const KEEPS_SERVER_STATE: bool = false;
    /// With this, `run`, `check` and `init` take a URL in place of a file.
    const URL: Option<UrlForm> = None;

    /// This method takes on what the rest of the pipeline asks for, and refuses settings that cannot work.
    fn prepare(self, setup: SourceSetup) -> Result<Self, String>;

    /// A source whose tables are named by schema returns the database that holds them all.
    fn database(&self) -> Option<&str> {
        None
    }

    /// This function returns a checkpointed position as entries for Kafka Connect's offsets API. `prefix` is the
    /// connector's `topic.prefix`, where each shard is one connector's.
    fn connect_offsets(_shard: &str, _position: &str, _prefix: &str) -> Result<Vec<Value>, String> {
        Err(format!(
            "a {} source has no position that Kafka Connect could take",
            Self::TYPE
        ))
    }
}

/// It stands for a pipeline's source with its settings, and makes each task's [`Source`].
#[async_trait]
pub trait SourceConnector: Send + Sync + 'static {
    /// This method creates the source that reads one shard. It does no I/O yet.
    fn source(self: Arc<Self>, shard: &str) -> Arc<dyn Source>;

    /// This method creates a source that reads where changes are first logged, and not a replica.
    fn primary(self: Arc<Self>, shard: &str) -> Arc<dyn Source> {
        self.source(shard)
    }

    /// Tasks on the same hosts are cheaper on one node if their sources return the same text here. The cluster stores
    /// it, so it must give no secret away, and be the same on every node.
    fn affinity(&self) -> Option<String> {
        None
    }

    /// This method lists the shards of a source that [finds its own](SourceType::FINDS_OWN_SHARDS).
    async fn shards(self: Arc<Self>) -> Result<Vec<String>> {
        Ok(Vec::new())
    }

    /// This method returns the position that an operator's text stands for.
    fn parse_reset(&self, text: &str) -> Result<String, String>;
}

#[derive(Clone, Copy)]
pub struct SourceSetup<'a> {
    pub pipeline: &'a str,
    pub requirements: &'a Requirements,
}

/// This type says how a URL stands for a `[source]`. No error may repeat the URL, since it holds a password.
#[derive(Clone, Copy)]
pub struct UrlForm {
    pub schemes: &'static [&'static str],
    /// Help and errors show this, as in `mysql://USER:PASSWORD@HOST:PORT/DATABASE`.
    pub usage: &'static str,
    /// It returns the keys of `[source]`.
    pub settings: fn(&Url) -> Result<toml::Table, String>,
    /// It looks at the server and writes the section for `tailrace init`. The requirements are those of the sink.
    pub init: fn(Url, Requirements) -> BoxFuture<'static, Result<SourceDraft, String>>,
}

/// `tailrace init` prints this part of a pipeline file.
pub struct SourceDraft {
    /// The pipeline gets this name unless the user gives one.
    pub name: String,
    /// Errors name this server.
    pub host: String,
    /// The text starts with `[source]`, has comments, and refers to each secret in the environment.
    pub text: String,
    /// These keys of `[source]` hold the secrets themselves, so that the file can be tried before they are set.
    pub secrets: toml::Table,
}

/// A format learns this much of the pipeline's source.
#[derive(Debug, Clone, Copy)]
pub struct SourceDescription {
    pub name: &'static str,
    pub connector: &'static str,
    pub fields: &'static [SourceField],
}

type Parse = fn(&Document, SourceSetup) -> Result<Arc<dyn SourceConnector>, String>;
type ConnectOffsets = fn(&str, &str, &str) -> Result<Vec<Value>, String>;

/// This type holds a [`SourceType`] as a value.
pub struct SourceEntry {
    pub description: SourceDescription,
    pub finds_own_shards: bool,
    pub is_relay: bool,
    pub keeps_server_state: bool,
    pub url: Option<UrlForm>,
    pub schema: fn() -> Value,
    pub parse: Parse,
    pub database: fn(&Document) -> Option<String>,
    pub connect_offsets: ConnectOffsets,
}

impl SourceEntry {
    pub const fn of<T: SourceType>() -> Self {
        Self {
            description: SourceDescription {
                name: T::TYPE,
                connector: T::CONNECTOR,
                fields: T::FIELDS,
            },
            finds_own_shards: T::FINDS_OWN_SHARDS,
            is_relay: T::IS_RELAY,
            keeps_server_state: T::KEEPS_SERVER_STATE,
            url: T::URL,
            schema: || super::schema_with_type::<T>(T::TYPE),
            parse: |document, setup| Ok(Arc::new(document.source::<T>()?.prepare(setup)?)),
            database: |document| document.source::<T>().ok()?.database().map(Into::into),
            connect_offsets: T::connect_offsets,
        }
    }
}
