//! This module refuses a shard's settings for a split or a merge that no task could follow.

use std::collections::{BTreeMap, BTreeSet};

use parking_lot::Mutex;
use tailrace_coordinator::Shards;
use tailrace_filter::ShardFilter;

use super::SourceConfig;

/// The cache is cleared at this size.
const MOST_KNOWN: usize = 100_000;

/// A topology is read every second, and compiling its filters each time would take longer than that.
static VALID_FILTERS: Mutex<BTreeSet<BTreeMap<String, String>>> = Mutex::new(BTreeSet::new());

pub fn validate(source: &SourceConfig, shards: &Shards) -> Result<(), String> {
    let mut involved = shards.iter().filter(|(_, shard)| !shard.is_plain()).peekable();
    if let Some((name, _)) = involved.peek()
        && source.build(name).succession().is_none()
    {
        return Err(format!(
            "shard {name} has `replaces`, `where` or `key_space`, but a source of type {:?} cannot go on from another \
             shard's position; list it as a new shard, which is copied, and then `tailrace purge` the old one",
            source.entry.description.name
        ));
    }
    let mut valid = VALID_FILTERS.lock();
    if valid.len() > MOST_KNOWN {
        valid.clear();
    }
    for (name, shard) in involved {
        if !valid.contains(&shard.filter) {
            ShardFilter::new(&shard.filter).map_err(|cause| format!("the `where` of shard {name}: {cause}"))?;
            valid.insert(shard.filter.clone());
        }
    }
    Ok(())
}
