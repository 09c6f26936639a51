//! This module reads shards that are written out by name, and holds the rules that every listing of shards must meet.

use std::{collections::BTreeMap, fmt, net::Ipv6Addr};

use anyhow::{Result, ensure};
use schemars::JsonSchema;
use serde::{
    Deserialize, Deserializer, Serialize,
    de::{
        MapAccess, SeqAccess, Visitor,
        value::{MapAccessDeserializer, SeqAccessDeserializer},
    },
};
use tailrace_cluster_model::{RowConditions, Shard, Shards};

/// `[source.shards]`, or the content of a topology file.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, JsonSchema)]
pub struct InlineShards(BTreeMap<String, Entry>);

// JSON allows a name twice, and a map would silently leave the first of those shards unread.
impl<'de> Deserialize<'de> for InlineShards {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(ShardsVisitor)
    }
}

struct ShardsVisitor;

impl<'de> Visitor<'de> for ShardsVisitor {
    type Value = InlineShards;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a map")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<InlineShards, A::Error> {
        let mut shards = BTreeMap::new();
        while let Some((name, entry)) = entries.next_entry()? {
            if shards.insert(name, entry).is_some() {
                return Err(serde::de::Error::custom("a shard is named twice"));
            }
        }
        Ok(InlineShards(shards))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, JsonSchema)]
#[serde(untagged)]
enum Entry {
    Hosts(Vec<String>),
    Table(Table),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Table {
    /// These are the shard's primary and replicas, each as `host` or `host:port`.
    hosts: Vec<String>,
    /// The shard's task should run in this zone.
    #[serde(skip_serializing_if = "Option::is_none")]
    zone: Option<String>,
    /// The shard goes on where these shards stop, with no new copy, as after a split or a merge.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    replaces: Vec<String>,
    /// The shard owns only the rows that meet this condition, and leaves out the changes of all others. Give one
    /// condition for all tables, or a table with a condition for each pattern; the longest pattern that matches counts.
    #[serde(rename = "where", skip_serializing_if = "Option::is_none")]
    filter: Option<Conditions>,
    /// The shard's rows are stored under this name. It defaults to the name that the replaced shards use, so only a
    /// merge of shards that use different names needs it.
    #[serde(skip_serializing_if = "Option::is_none")]
    key_space: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(
    untagged,
    expecting = "`where` must be a condition, or a table with a condition for each pattern of tables"
)]
pub(crate) enum Conditions {
    ForAll(String),
    ByTable(RowConditions),
}

impl From<Conditions> for RowConditions {
    fn from(conditions: Conditions) -> Self {
        match conditions {
            Conditions::ForAll(condition) => [("*.*".to_owned(), condition)].into(),
            Conditions::ByTable(conditions) => conditions,
        }
    }
}

// This is written by hand, since an untagged enum would say only that nothing matched.
impl<'de> Deserialize<'de> for Entry {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(EntryVisitor)
    }
}

struct EntryVisitor;

impl<'de> Visitor<'de> for EntryVisitor {
    type Value = Entry;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(r#"a list of hosts, as in ["db1:3306"], or a table, as in { hosts = ["db1:3306"], zone = "a" }"#)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, hosts: A) -> Result<Entry, A::Error> {
        Vec::deserialize(SeqAccessDeserializer::new(hosts)).map(Entry::Hosts)
    }

    fn visit_map<A: MapAccess<'de>>(self, table: A) -> Result<Entry, A::Error> {
        Table::deserialize(MapAccessDeserializer::new(table)).map(Entry::Table)
    }
}

impl InlineShards {
    /// Hosts are kept as written; one without a port is on the source's default.
    pub fn resolve(&self) -> Result<Shards> {
        let resolve = |(name, entry): (&String, &Entry)| match entry.clone() {
            Entry::Hosts(hosts) => checked(name, Shard::on(hosts, None)),
            Entry::Table(table) => {
                let shard = Shard {
                    replaces: table.replaces,
                    filter: table.filter.map(Into::into).unwrap_or_default(),
                    key_space: table.key_space,
                    ..Shard::on(table.hosts, table.zone)
                };
                checked(name, shard)
            }
        };
        self.0.iter().map(resolve).collect()
    }
}

pub(crate) fn checked(name: &str, shard: Shard) -> Result<(String, Shard)> {
    for name in shard
        .replaces
        .iter()
        .chain(&shard.key_space)
        .map(String::as_str)
        .chain([name])
    {
        ensure!(
            (1..=100).contains(&name.len()) && name.bytes().all(is_name_byte),
            "the shard name {name:?} must be from 1 to 100 letters, digits, `-`, `_` and `.`"
        );
    }
    ensure!(!shard.hosts.is_empty(), "shard {name} has no hosts; list at least one");
    for (index, host) in shard.hosts.iter().enumerate() {
        // The host is not quoted, since a URL put here by mistake may hold a password.
        ensure!(
            is_host(host),
            "host {} of shard {name} is not of the form HOST, HOST:PORT or [IPV6]:PORT",
            index + 1
        );
    }
    ensure!(
        shard.zone.as_deref() != Some(""),
        "shard {name} has an empty zone; name one or leave it out"
    );
    Ok((name.to_owned(), shard))
}

fn is_name_byte(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || b"-_.".contains(&byte)
}

fn is_host(text: &str) -> bool {
    let (host, port) = match text.rsplit_once(':') {
        Some((host, port)) if !text.ends_with(']') => (host, Some(port)),
        _ => (text, None),
    };
    let is_valid = match host.strip_prefix('[').and_then(|host| host.strip_suffix(']')) {
        Some(address) => address.parse::<Ipv6Addr>().is_ok(),
        None => (1..=253).contains(&host.len()) && host.bytes().all(is_name_byte),
    };
    is_valid && port.is_none_or(|port| port.parse::<u16>().is_ok_and(|port| port > 0))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn resolve(text: &str) -> Result<Shards> {
        toml::from_str::<InlineShards>(text)?.resolve()
    }

    #[test]
    fn both_forms_are_read() {
        let shards = resolve("s1 = ['a:3307', '[::1]:3306', '[::1]']\ns2 = { hosts = ['b'], zone = 'z' }").unwrap();
        assert_eq!(shards["s1"].hosts.len(), 3);
        assert_eq!(shards["s2"], Shard::on(vec!["b".into()], Some("z".into())));
    }

    #[test]
    fn each_mistake_is_explained() {
        for (text, explanation) in [
            ("s1 = 'a:3306'", "a list of hosts"),
            ("s1 = { host = ['a'] }", "unknown field `host`"),
            ("s1 = []", "s1 has no hosts"),
            ("s1 = ['a', 'b:70000']", "host 2 of shard s1"),
            ("s1 = ['']", "host 1 of shard s1"),
            ("s1 = { hosts = ['a'], where = 1 }", "`where` must be a condition"),
            ("s1 = { hosts = ['a'], replaces = ['a/b'] }", "shard name"),
            ("'a/b' = ['a']", "shard name"),
        ] {
            let error = resolve(text).unwrap_err().to_string();
            assert!(error.contains(explanation), "{text}: {error}");
        }
        assert!(
            !resolve("s1 = ['mysql://u:hunter2@a']")
                .unwrap_err()
                .to_string()
                .contains("hunter2")
        );
    }
}
