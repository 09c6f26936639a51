//! This module finds a shard's hosts and its other settings in JSON that another system laid out.

use anyhow::{Context, Result, bail};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tailrace_cluster_model::Shard;

use crate::{
    ZooKeeperConfig,
    inline::{Conditions, checked},
};

pub(crate) fn shard(config: &ZooKeeperConfig, name: &str, json: &Value) -> Result<(String, Shard)> {
    let mut hosts = Vec::new();
    for path in &config.host_fields {
        let listed = match field(json, path) {
            None => &[],
            Some(Value::Array(listed)) => listed.as_slice(),
            Some(one) => std::slice::from_ref(one),
        };
        for value in listed {
            let host = host(config, value).with_context(|| format!("in the field {path:?} of shard {name}"))?;
            if !hosts.contains(&host) {
                hosts.push(host);
            }
        }
    }
    if hosts.is_empty() {
        bail!(
            "shard {name} has no hosts in the fields {:?}; check `host_fields`",
            config.host_fields
        );
    }
    let zone = match field(json, &config.zone_field) {
        None => None,
        Some(Value::String(zone)) => Some(zone.clone()).filter(|zone| !zone.is_empty()),
        Some(_) => bail!(
            "the field {:?} of shard {name} is not a string; check `zone_field`",
            config.zone_field
        ),
    };
    let filter: Option<Conditions> = setting(json, &config.where_field, name, "where_field")?;
    let shard = Shard {
        replaces: setting(json, &config.replaces_field, name, "replaces_field")?.unwrap_or_default(),
        filter: filter.map(Into::into).unwrap_or_default(),
        key_space: setting(json, &config.key_space_field, name, "key_space_field")?,
        ..Shard::on(hosts, zone)
    };
    checked(name, shard)
}

fn setting<T: DeserializeOwned>(json: &Value, path: &str, shard: &str, key: &str) -> Result<Option<T>> {
    let read = field(json, path).map(T::deserialize).transpose();
    read.with_context(|| format!("the field {path:?} of shard {shard} cannot be read; check `{key}`"))
}

fn field<'a>(json: &'a Value, path: &str) -> Option<&'a Value> {
    path.split('.')
        .try_fold(json, |value, key| value.get(key))
        .filter(|value| !value.is_null())
}

fn host(config: &ZooKeeperConfig, value: &Value) -> Result<String> {
    if let Value::String(host) = value {
        return Ok(host.clone());
    }
    let Some(Value::String(host)) = field(value, &config.host_key) else {
        bail!(
            "a host is neither a string nor an object with the string {:?}; check `host_key`",
            config.host_key
        );
    };
    let host = if host.parse::<std::net::Ipv6Addr>().is_ok() {
        format!("[{host}]")
    } else {
        host.clone()
    };
    Ok(match field(value, &config.port_key) {
        None => host,
        Some(Value::String(port)) => format!("{host}:{port}"),
        Some(port) => format!("{host}:{port}"),
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn config(settings: &str) -> ZooKeeperConfig {
        toml::from_str(&format!("servers = 'zk:2181'\npath = '/a'\n{settings}")).unwrap()
    }

    #[test]
    fn hosts_are_gathered_from_the_named_fields_in_order() {
        let config =
            config("host_fields = ['db.primary', 'db.standby', 'replicas']\nhost_key = 'ip'\nzone_field = 'az'");
        let json = json!({
            "db": {"primary": {"ip": "a", "port": 1}, "standby": null},
            "replicas": ["b:2", {"ip": "::1", "port": "3"}, "a:1"],
            "az": "z",
        });
        let (_, shard) = shard(&config, "s1", &json).unwrap();
        assert_eq!(
            (shard.hosts, shard.zone),
            (["a:1", "b:2", "[::1]:3"].map(String::from).into(), Some("z".into()))
        );
    }

    #[test]
    fn a_mismatch_names_the_setting_to_check() {
        for (json, setting) in [
            (json!({"servers": ["a"]}), "host_fields"),
            (json!({"hosts": [{"ip": "a"}]}), "host_key"),
            (json!({"hosts": "a", "zone": 1}), "zone_field"),
            (json!({"hosts": "a", "replaces": 1}), "replaces_field"),
        ] {
            assert!(format!("{:#}", shard(&config(""), "s1", &json).unwrap_err()).contains(setting));
        }
    }
}
