//! This module writes pipeline files.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde_json::Value;

use crate::kafka::Kafka;
use crate::machine;
use crate::mysql::{self, MySql};

#[derive(Clone)]
pub struct Pipeline {
    name: String,
    database: String,
    sections: BTreeMap<String, BTreeMap<String, Value>>,
    /// This TOML follows the keys.
    rest: String,
    path: PathBuf,
}

impl Pipeline {
    /// The pipeline sends all the tables of `database` to stdout, and has no shard yet.
    pub fn new(name: &str, database: &str) -> Self {
        let path = machine::scratch("pipeline").join(format!("{name}.toml"));
        Self {
            name: name.into(),
            database: database.into(),
            sections: BTreeMap::new(),
            rest: String::new(),
            path,
        }
        .set("source", "type", "mysql")
        .set("source", "user", mysql::USER)
        .set("source", "password", "${MYSQL_PASSWORD}")
        .set("source", "tables", [format!("{database}.*")])
        .set("sink", "type", "stdout")
    }

    /// The pipeline has a Kafka source.
    pub fn of_topics(name: &str, kafka: &Kafka, pattern: &str) -> Self {
        let empty = Self {
            sections: BTreeMap::new(),
            ..Self::new(name, "")
        };
        empty
            .set("source", "type", "kafka")
            .set("source", "brokers", kafka.brokers())
            .set("source", "topics", [pattern])
    }

    /// This method reads each server as a shard: `s1`, `s2` and so on.
    pub fn from(self, servers: &[&MySql]) -> Self {
        let shards = servers.iter().enumerate();
        shards.fold(self, |pipeline, (index, server)| {
            pipeline.shard(&shard_name(index), &[server.address()])
        })
    }

    pub fn shard(self, name: &str, hosts: &[String]) -> Self {
        self.set("source.shards", name, hosts)
    }

    pub fn to(self, kafka: &Kafka) -> Self {
        self.set("sink", "type", "kafka")
            .set("sink", "brokers", kafka.brokers())
    }

    pub fn start(self, start: &str) -> Self {
        self.set("source", "start", start)
    }

    /// `value` is a string, a number, a boolean or an array of them, which TOML and JSON spell alike. The section
    /// `""` is the top level.
    pub fn set(mut self, section: &str, key: &str, value: impl Into<Value>) -> Self {
        self.sections
            .entry(section.into())
            .or_default()
            .insert(key.into(), value.into());
        self
    }

    pub fn with(mut self, toml: &str) -> Self {
        self.rest += &format!("\n{toml}\n");
        self
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn database(&self) -> &str {
        &self.database
    }

    pub fn topic(&self, table: &str) -> String {
        format!("{}.{}.{table}", self.name, self.database)
    }

    pub fn checkpoint_topic(&self) -> String {
        format!("_tailrace-checkpoints-{}", self.name)
    }

    pub fn text(&self) -> String {
        let mut text = format!("name = \"{}\"\n", self.name);
        for (section, entries) in &self.sections {
            if !section.is_empty() {
                text += &format!("\n[{section}]\n");
            }
            for (key, value) in entries {
                let quote = if key.contains('.') { "\"" } else { "" };
                text += &format!("{quote}{key}{quote} = {value}\n");
            }
        }
        text + &self.rest
    }

    /// This method writes the file, and gives its path.
    pub fn file(&self) -> String {
        machine::write(&self.path, self.text());
        self.path.display().to_string()
    }
}

pub fn shard_name(index: usize) -> String {
    format!("s{}", index + 1)
}
