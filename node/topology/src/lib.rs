//! A pipeline's shards are listed inline, in a file or in ZooKeeper. A reading is all or nothing, since a list that
//! left out one malformed shard would remove that shard's task.

mod fields;
mod file;
mod inline;
mod zookeeper;

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, anyhow};
pub use inline::InlineShards;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tailrace_cluster_model::Shards;
pub use zookeeper::ZooKeeperConfig;

const FILE_TIMEOUT: Duration = Duration::from_secs(5);

/// `[source.topology]`
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "type", rename_all = "lowercase", deny_unknown_fields)]
pub enum TopologyConfig {
    /// A file lists the shards as `[source.shards]` does, in TOML or JSON.
    File {
        /// The file is at this path on every node.
        path: PathBuf,
    },
    /// ZooKeeper 3.6 or later lists the shards as JSON.
    ZooKeeper(Box<ZooKeeperConfig>),
}

impl TopologyConfig {
    /// A reading has a time limit, and is cheap enough to make every second, since the process keeps a ZooKeeper
    /// session and its watch for as long as the calls keep coming. An empty list is returned as it is.
    pub async fn read(&self) -> Result<Shards> {
        match self {
            Self::File { path } => read_file(path)
                .await
                .with_context(|| format!("cannot use {}", path.display())),
            Self::ZooKeeper(config) => zookeeper::read(config).await,
        }
    }
}

async fn read_file(path: &Path) -> Result<Shards> {
    let path = path.to_owned();
    let read = tokio::time::timeout(FILE_TIMEOUT, tokio::task::spawn_blocking(move || file::read(&path)));
    read.await
        .map_err(|_| anyhow!("reading it took more than {FILE_TIMEOUT:?}"))??
}

#[cfg(test)]
mod tests {
    use super::*;

    fn refusal(text: &str) -> String {
        toml::from_str::<TopologyConfig>(text).unwrap_err().to_string()
    }

    #[test]
    fn wrong_settings_are_named() {
        let zookeeper = "type = 'zookeeper'\nservers = 'zk:2181'\n";
        assert!(refusal("type = 'file'\npath = 'a'\npoll = 1").contains("poll"));
        assert!(refusal("type = 'consul'").contains("zookeeper"));
        assert!(refusal(&format!("{zookeeper}path = '/a'\nhost_field = 'x'")).contains("host_fields"));
        assert!(refusal(&format!("{zookeeper}path = 'a'")).contains("start with /"));
        assert!(refusal(&format!("{zookeeper}path = '/a'\ntimeout = '1h'")).contains("timeout"));
        assert!(refusal("type = 'zookeeper'\nservers = []\npath = '/a'").contains("servers"));
    }

    #[test]
    fn settings_survive_being_shown() {
        let text = "type = 'zookeeper'\nservers = 'a:1, b:2'\npath = '/a'\nlayout = 'document'";
        let config: TopologyConfig = toml::from_str(text).unwrap();
        assert_eq!(
            toml::from_str::<TopologyConfig>(&toml::to_string(&config).unwrap()).unwrap(),
            config
        );
    }
}
