//! `[source]`, read by whichever of [`SOURCES`] it names.

use std::sync::{Arc, LazyLock};

use serde::de::Error as _;
use serde::{Deserialize, Deserializer};
use serde_json::Value;
use tailrace_change::Demands;
use tailrace_connector::{Source, SourceConnector, SourceType};

use super::Document;
use super::document::Typed;
use super::wiring::SOURCES;

type Parsed<T> = Result<T, String>;

/// A [`SourceType`] as a value.
pub struct Entry {
    pub name: &'static str,
    pub finds_own_shards: bool,
    pub schema: fn() -> Value,
    pub connect_offsets: fn(&str, &str, &str) -> Parsed<Vec<Value>>,
    parse: fn(&Document, Demands) -> Parsed<Arc<dyn SourceConnector>>,
}

impl Entry {
    pub const fn of<T: SourceType>() -> Self {
        Self {
            name: T::TYPE,
            finds_own_shards: T::FINDS_OWN_SHARDS,
            schema: super::schema::of::<T>,
            connect_offsets: T::connect_offsets,
            parse: |document, demands| Ok(Arc::new(document.source::<T>()?.prepare(demands)?)),
        }
    }

    pub fn named_in(document: &Document) -> Parsed<&'static Self> {
        Ok(document.source::<Typed<_>>()?.kind.map_or(&SOURCES[0], |Named(entry)| entry))
    }
}

struct Named(&'static Entry);

impl<'de> Deserialize<'de> for Named {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        static NAMES: LazyLock<Vec<&str>> = LazyLock::new(|| SOURCES.iter().map(|entry| entry.name).collect());
        let name = String::deserialize(deserializer)?;
        let found = SOURCES.iter().find(|entry| entry.name == name);
        found.map(Self).ok_or_else(|| D::Error::unknown_variant(&name, &NAMES))
    }
}

pub struct SourceConfig {
    pub kind: &'static Entry,
    pub connector: Arc<dyn SourceConnector>,
}

impl SourceConfig {
    pub fn parse(document: &Document, demands: Demands) -> Parsed<Self> {
        let kind = Entry::named_in(document)?;
        Ok(Self { kind, connector: (kind.parse)(document, demands)? })
    }

    /// One task's source.
    pub fn build(&self, shard: &str) -> Arc<dyn Source> {
        self.connector.clone().source(shard)
    }
}
