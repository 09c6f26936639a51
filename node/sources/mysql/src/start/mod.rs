//! An operator or another tool can name the point at which a task starts.

mod offset;
mod preview;
mod start_point;

use std::collections::BTreeMap;
use std::path::Path;

pub use offset::{ConnectOffset, connect_offset};
pub use preview::preview_reset;
use serde::Deserialize;
use serde_json::Value;
pub use start_point::StartPoint;
use tailrace_change::{Error, ErrorKind, Result};

use crate::binlog::locate;
use crate::config::MysqlConfig;
use crate::executed_set::ExecutedSet;
use crate::position::{Position, Stored, parse_reset};
use crate::server::{HostFinder, split_address};

/// `[source.start_at]` goes by host, since files and offsets mean nothing on another.
#[derive(Debug, Clone, Default, Deserialize)]
pub struct StartAt(BTreeMap<String, StartEntry>);

#[derive(Debug, Clone, Deserialize)]
#[serde(try_from = "Value")]
struct StartEntry {
    text: String,
    /// This is the position as it is stored.
    json: String,
}

impl TryFrom<Value> for StartEntry {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        // This is how a time arrives that was written without quotes.
        let text = value.get("$__toml_private_datetime").unwrap_or(&value);
        let text = text
            .as_str()
            .map_or_else(|| text.to_string(), |text| text.trim().to_owned());
        Ok(Self {
            json: parse_reset(&text)?,
            text,
        })
    }
}

fn is_same_host(one: &str, other: &str) -> bool {
    split_address(one.trim()).is_ok_and(|one| split_address(other.trim()).is_ok_and(|other| one == other))
}

fn listed<'a>(hosts: &'a [String], host: &str) -> Result<&'a String> {
    hosts.iter().find(|listed| is_same_host(listed, host)).ok_or_else(|| {
        Error::new(
            ErrorKind::Config,
            format!("{host} is no host of the shard"),
            format!("Name one of {}.", hosts.join(", ")),
        )
    })
}

fn lists(shard: &Value, host: &str) -> bool {
    match shard {
        Value::String(listed) => is_same_host(listed, host),
        Value::Array(hosts) => hosts.iter().any(|listed| lists(listed, host)),
        _ => shard.get("hosts").is_some_and(|hosts| lists(hosts, host)),
    }
}

impl StartAt {
    /// `shards` is `[source.shards]`, if there is one. A misspelt host would leave its shard to start elsewhere.
    pub fn validate(&self, shards: Option<&Value>) -> Result<(), String> {
        let mut taken = BTreeMap::new();
        for host in self.0.keys() {
            split_address(host).map_err(|error| format!("source.start_at: {error}"))?;
            let Some(shards) = shards.and_then(Value::as_object) else {
                continue;
            };
            let Some((shard, _)) = shards.iter().find(|(_, shard)| lists(shard, host)) else {
                return Err(format!(
                    "source.start_at: {host:?} is no host of [source.shards]; give \"HOST:PORT\" = ..."
                ));
            };
            if let Some(other) = taken.insert(shard, host) {
                return Err(format!(
                    "source.start_at has both {other} and {host} of shard {shard}; keep one"
                ));
            }
        }
        Ok(())
    }

    pub fn of<'a>(&self, hosts: &'a [String]) -> Option<(&'a String, &str)> {
        self.entry(hosts).map(|(host, given)| (host, given.json.as_str()))
    }

    /// This method refuses what a reset refuses. This is no part of validation, since a shard that has a checkpoint
    /// ignores its entry.
    pub fn require_usable(&self, hosts: &[String]) -> Result<()> {
        let Some((host, given)) = self.entry(hosts) else {
            return Ok(());
        };
        preview::refuse_single_gtid(&given.text, None)
            .map_err(|refusal| refusal.context(format_args!("source.start_at of {host}")))
    }

    fn entry<'a>(&self, hosts: &'a [String]) -> Option<(&'a String, &StartEntry)> {
        let given = |host| self.0.iter().find(|(named, _)| is_same_host(named, host));
        hosts
            .iter()
            .find_map(|host| given(host).map(|(_, given)| (host, given)))
    }
}

/// This function returns the position, if it is one that a task has reached, and not an order to start somewhere.
pub fn checkpointed(json: &str) -> Option<Position> {
    if StartPoint::from_json(json).is_some() {
        return None;
    }
    serde_json::from_str(json).ok()
}

/// This function returns the checkpoint, or else what the pipeline says, with any start point looked up in the binlog.
pub async fn beginning(
    config: &MysqlConfig,
    finder: &HostFinder,
    hosts: &[String],
    checkpoint: Option<&str>,
    spill_dir: &Path,
) -> Result<Stored> {
    let (hosts, json) = match checkpoint {
        Some(json) => (hosts, json),
        None => match config.start_at.of(hosts) {
            Some((host, json)) => {
                config.start_at.require_usable(hosts)?;
                (std::slice::from_ref(host), json)
            }
            None => return Ok(Stored::Start(config.start)),
        },
    };
    let Some(start_point) = StartPoint::from_json(json) else {
        return Stored::parse(json);
    };
    let hosts = match &start_point {
        StartPoint::OnHost { host, .. } => std::slice::from_ref(listed(hosts, host)?),
        _ => hosts,
    };
    if let (Some(ExecutedSet::Binlog { log_position, .. }), [first, _, ..]) = (start_point.needs(), hosts) {
        return Err(Error::new(
            ErrorKind::Config,
            format!("the position {log_position} does not say which of the shard's hosts it is of"),
            format!("Put the host before it, as in {first}/{log_position}."),
        ));
    }
    let server = finder.find(hosts, start_point.needs().as_ref()).await?;
    Ok(Stored::At(Box::new(
        Box::pin(locate(server, &start_point, spill_dir)).await?,
    )))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn each_entry_must_name_a_host_of_its_own_shard() {
        let shards = json!({"s1": ["a", "b:3307"], "s2": {"hosts": ["c:3306"]}});
        let validate = |entries| {
            serde_json::from_value::<StartAt>(entries)
                .unwrap()
                .validate(Some(&shards))
        };
        assert_eq!(validate(json!({"a:3306": "latest", "c": "b.000001:4"})), Ok(()));
        assert!(
            validate(json!({"s1": "latest"}))
                .unwrap_err()
                .contains("\"s1\" is no host")
        );
        assert!(
            validate(json!({"a": "latest", "b:3307": "latest"}))
                .unwrap_err()
                .contains("keep one")
        );
    }
}
