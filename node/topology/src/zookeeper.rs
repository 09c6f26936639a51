//! A topology in ZooKeeper is read again only when a watch says that it changed.
//!
//! The watch is set before the first read, and marks the list stale at any event, so no change is missed while the
//! connection holds. ZooKeeper does not replay events across a reconnection, but that is itself an event. Each
//! reading makes one round trip even so, which tells a server that is silent from one with nothing to say.

use std::{
    collections::BTreeMap,
    sync::{
        Arc, Mutex, PoisonError,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use anyhow::{Context, Result, anyhow, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize, de};
use serde_json::Value;
use tailrace_cluster_model::Shards;
use tokio::time::{Instant, timeout, timeout_at};
use zookeeper_client::{AddWatchMode, Client, Error, PersistentWatcher};

use crate::fields;

const MAX_TIMEOUT: Duration = Duration::from_secs(20);
const READS_IN_FLIGHT: usize = 256;
/// A session that nobody has read through for this long is closed.
const IDLE: Duration = Duration::from_secs(60);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ZooKeeperConfig {
    /// These servers are asked, given as `"host:port,host:port"` or as a list.
    #[serde(deserialize_with = "servers")]
    #[schemars(extend("type" = ["string", "array"]))]
    servers: String,
    /// The shards are at this absolute path.
    #[serde(deserialize_with = "absolute_path")]
    path: String,
    /// Each child of `path` is a shard, or `path` holds one document with a member for each shard.
    #[serde(default)]
    layout: Layout,
    /// These fields hold a shard's host or list of hosts. Dots reach into nested objects.
    #[serde(default = "default::host_fields")]
    pub(crate) host_fields: Vec<String>,
    /// A host that is an object has its name under this key.
    #[serde(default = "default::host_key")]
    pub(crate) host_key: String,
    /// A host that is an object has its port under this key.
    #[serde(default = "default::port_key")]
    pub(crate) port_key: String,
    /// This field holds the shard's zone.
    #[serde(default = "default::zone_field")]
    pub(crate) zone_field: String,
    /// This field holds the list of the shards that a shard replaces, after a split or a merge.
    #[serde(default = "default::replaces_field")]
    pub(crate) replaces_field: String,
    /// This field holds the condition that a shard's own rows meet, or an object with one for each pattern of tables.
    #[serde(default = "default::where_field")]
    pub(crate) where_field: String,
    /// This field holds the name under which a shard's rows are stored, if a merge leaves a choice.
    #[serde(default = "default::key_space_field")]
    pub(crate) key_space_field: String,
    /// One read may take this long, up to `"20s"`.
    #[serde(
        default = "default::timeout",
        deserialize_with = "read_timeout",
        serialize_with = "humantime_serde::serialize"
    )]
    #[schemars(with = "String")]
    timeout: Duration,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum Layout {
    #[default]
    Children,
    Document,
}

mod default {
    pub fn host_fields() -> Vec<String> {
        vec!["hosts".into()]
    }
    pub fn host_key() -> String {
        "host".into()
    }
    pub fn port_key() -> String {
        "port".into()
    }
    pub fn replaces_field() -> String {
        "replaces".into()
    }

    pub fn where_field() -> String {
        "where".into()
    }

    pub fn key_space_field() -> String {
        "key_space".into()
    }

    pub fn zone_field() -> String {
        "zone".into()
    }
    pub fn timeout() -> std::time::Duration {
        std::time::Duration::from_secs(5)
    }
}

fn servers<'de, D: Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    #[derive(Deserialize)]
    #[serde(
        untagged,
        expecting = r#"`servers` must be "host:port,host:port" or a list of "host:port""#
    )]
    enum Servers {
        Joined(String),
        Listed(Vec<String>),
    }
    let joined = match Servers::deserialize(deserializer)? {
        Servers::Joined(joined) => joined,
        Servers::Listed(listed) => listed.join(","),
    };
    let servers: Vec<_> = joined.split(',').map(str::trim).collect();
    if servers.iter().any(|server| server.is_empty() || server.contains('/')) {
        return Err(de::Error::custom(
            "each of `servers` must be host:port; a chroot goes at the start of `path`",
        ));
    }
    Ok(servers.join(","))
}

fn absolute_path<'de, D: Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    let path = String::deserialize(deserializer)?;
    if !path.starts_with('/') {
        return Err(de::Error::custom("a ZooKeeper `path` must start with /"));
    }
    Ok(format!("/{}", path.trim_matches('/')))
}

fn read_timeout<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
    let limit: Duration = humantime_serde::deserialize(deserializer)?;
    if limit.is_zero() || limit > MAX_TIMEOUT {
        return Err(de::Error::custom("`timeout` must be more than zero and at most 20s"));
    }
    Ok(limit)
}

/// Pipelines with the same settings share a session.
static SESSIONS: Mutex<BTreeMap<ZooKeeperConfig, Arc<SessionCell>>> = Mutex::new(BTreeMap::new());

type SessionCell = tokio::sync::Mutex<Option<Session>>;

struct Session {
    client: Client,
    is_stale: Arc<AtomicBool>,
    /// This field holds the last list that was read whole, or what was wrong with it.
    listed: Result<Shards, String>,
    last_used: Instant,
}

pub(crate) async fn read(config: &ZooKeeperConfig) -> Result<Shards> {
    let cell = SESSIONS
        .lock()
        .unwrap_or_else(PoisonError::into_inner)
        .entry(config.clone())
        .or_default()
        .clone();
    let read = async {
        let mut kept = cell.lock().await;
        // The session is taken out, so that a failure or a timeout drops it and the next reading starts afresh.
        let mut session = match kept.take() {
            Some(session) => session,
            None => Session::open(config, cell.clone()).await?,
        };
        session.refresh(config).await?;
        kept.insert(session).listed.clone().map_err(|cause| anyhow!(cause))
    };
    let listed = timeout(config.timeout, read)
        .await
        .unwrap_or_else(|_| Err(anyhow!("no answer in {:?}", config.timeout)));
    listed.with_context(|| format!("cannot use {} in ZooKeeper at {}", config.path, config.servers))
}

impl Session {
    async fn open(config: &ZooKeeperConfig, cell: Arc<SessionCell>) -> Result<Self> {
        let client = Client::connector()
            .with_fail_eagerly()
            .connect(&config.servers)
            .await
            .context("cannot connect")?;
        let watcher = client.watch(&config.path, AddWatchMode::PersistentRecursive).await;
        let watcher = watcher.context("cannot set a recursive watch, which needs ZooKeeper 3.6 or later")?;
        let is_stale = Arc::new(AtomicBool::new(true));
        tokio::spawn(watch(watcher, is_stale.clone(), cell));
        Ok(Self {
            client,
            is_stale,
            listed: Ok(Shards::new()),
            last_used: Instant::now(),
        })
    }

    async fn refresh(&mut self, config: &ZooKeeperConfig) -> Result<()> {
        self.last_used = Instant::now();
        if self.client.check_stat(&config.path).await?.is_none() {
            self.listed = Err("there is no such path".to_owned());
            self.is_stale.store(true, Ordering::SeqCst);
        } else if self.is_stale.swap(false, Ordering::SeqCst) {
            let listed = match config.layout {
                Layout::Children => parse_children(config, self.children(&config.path).await?),
                Layout::Document => parse_document(config, &self.client.get_data(&config.path).await?.0),
            };
            self.listed = listed.map_err(|error| format!("{error:#}"));
        }
        Ok(())
    }

    async fn children(&self, path: &str) -> Result<Vec<(String, Vec<u8>)>> {
        let reads = stream::iter(self.client.list_children(path).await?).map(|name| async move {
            match self
                .client
                .get_data(&format!("{}/{name}", path.trim_end_matches('/')))
                .await
            {
                Ok((data, _)) => Ok(Some((name, data))),
                Err(Error::NoNode) => Ok(None),
                Err(error) => Err(anyhow!("cannot read shard {name}: {error}")),
            }
        });
        let children: Vec<_> = reads.buffered(READS_IN_FLIGHT).try_collect().await?;
        Ok(children.into_iter().flatten().collect())
    }
}

/// This function ends with the session, and ends a session that is idle.
async fn watch(mut watcher: PersistentWatcher, is_stale: Arc<AtomicBool>, cell: Arc<SessionCell>) {
    let mut check_at = Instant::now() + IDLE;
    loop {
        if let Ok(event) = timeout_at(check_at, watcher.changed()).await {
            is_stale.store(true, Ordering::SeqCst);
            if event.session_state.is_terminated() {
                return;
            }
        } else {
            check_at = Instant::now() + IDLE;
            cell.lock().await.take_if(|session| session.last_used.elapsed() > IDLE);
            if Arc::strong_count(&is_stale) == 1 {
                return;
            }
        }
    }
}

fn parse_children(config: &ZooKeeperConfig, children: Vec<(String, Vec<u8>)>) -> Result<Shards> {
    let parse = |(name, data): (String, Vec<u8>)| {
        let json = serde_json::from_slice(&data).with_context(|| format!("the data of shard {name} is not JSON"))?;
        fields::shard(config, &name, &json)
    };
    children.into_iter().map(parse).collect()
}

fn parse_document(config: &ZooKeeperConfig, data: &[u8]) -> Result<Shards> {
    let json: Value = serde_json::from_slice(data).context("its data is not JSON")?;
    ensure!(
        json.is_object(),
        "its data is not a JSON object with a member for each shard"
    );
    json.as_object()
        .into_iter()
        .flatten()
        .map(|(name, shard)| fields::shard(config, name, shard))
        .collect()
}
