//! The coordinator shares these types with the readers of topologies, which need nothing else of it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shard {
    pub hosts: Vec<String>,
    /// The shard's tasks should run in this zone.
    pub zone: Option<String>,
}

/// A pipeline's shards are listed by name.
pub type Shards = BTreeMap<String, Shard>;
