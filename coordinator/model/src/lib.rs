//! The coordinator shares these types with the readers of topologies, which need nothing else of it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shard {
    pub hosts: Vec<String>,
    /// The shard's tasks should run in this zone.
    pub zone: Option<String>,
    /// The shard goes on where these shards stop.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub replaces: Vec<String>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub filter: RowConditions,
    /// The shard's rows are stored under this name. Without it, the name is inherited, or is the shard's own.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub key_space: Option<String>,
}

impl Shard {
    pub fn on(hosts: Vec<String>, zone: Option<String>) -> Self {
        Self {
            hosts,
            zone,
            ..Self::default()
        }
    }

    /// This method says whether both own the same rows and replace the same shards, whatever their hosts.
    pub fn has_rows_of(&self, other: &Self) -> bool {
        (&self.replaces, &self.filter, &self.key_space) == (&other.replaces, &other.filter, &other.key_space)
    }

    /// This method says whether the shard has no setting of a split or a merge.
    pub fn is_plain(&self) -> bool {
        self.has_rows_of(&Self::default())
    }
}

/// Each pattern of tables maps to the condition that a shard's own rows meet. A shard with none owns all its rows.
pub type RowConditions = BTreeMap<String, String>;

/// A pipeline's shards are listed by name.
pub type Shards = BTreeMap<String, Shard>;
