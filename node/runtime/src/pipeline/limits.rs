use std::collections::BTreeMap;
use std::num::NonZeroU64;

use bytesize::ByteSize;
use schemars::JsonSchema;
use serde::Deserialize;
use tailrace_connector::Rates;
use tailrace_coordinator::Shards;

#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Limits {
    /// At most this many rows are read each second.
    rows_per_second: Option<NonZeroU64>,
    /// At most this many decoded bytes are read each second, such as `"50 MiB"`.
    bytes_per_second: Option<ByteRate>,
    /// These limits apply to each shard.
    each_shard: Limit,
    /// These limits replace `each_shard` for the named shard.
    shards: BTreeMap<String, Limit>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Limit {
    /// At most this many rows are read each second.
    rows_per_second: Option<NonZeroU64>,
    /// At most this many decoded bytes are read each second, such as `"50 MiB"`.
    bytes_per_second: Option<ByteRate>,
}

#[derive(Clone, Copy, Deserialize, JsonSchema)]
#[schemars(with = "tailrace_settings::SettingValue")]
#[serde(try_from = "ByteSize")]
struct ByteRate(u64);

impl TryFrom<ByteSize> for ByteRate {
    type Error = &'static str;

    fn try_from(size: ByteSize) -> Result<Self, Self::Error> {
        if size.0 > 0 {
            Ok(Self(size.0))
        } else {
            Err("a limit of 0 would stop the pipeline; leave it out, or pause")
        }
    }
}

impl Limit {
    fn rates(&self, part: f64) -> Rates {
        Rates {
            rows_per_second: self.rows_per_second.map(|rows| rows.get() as f64 * part),
            bytes_per_second: self.bytes_per_second.map(|bytes| bytes.0 as f64 * part),
        }
    }
}

impl Limits {
    pub fn for_shard(&self, shard: &str) -> Rates {
        self.shards.get(shard).unwrap_or(&self.each_shard).rates(1.0)
    }

    /// This method returns a node's part of the pipeline's limit, which its tasks there draw on together.
    pub fn for_node(&self, tasks_here: usize, tasks: usize) -> Rates {
        let whole = Limit {
            rows_per_second: self.rows_per_second,
            bytes_per_second: self.bytes_per_second,
        };
        whole.rates(tasks_here.max(1) as f64 / tasks.max(tasks_here).max(1) as f64)
    }

    pub fn validate_shards(&self, shards: &Shards) -> Result<(), String> {
        let stray = self.shards.keys().find(|name| !shards.contains_key(*name));
        stray.map_or(Ok(()), |name| {
            Err(format!("[limits.shards.{name}] names no shard of [source.shards]"))
        })
    }
}
