//! This module decides what to do with a reading of a pipeline's topology. Adding a shard is harmless and is done at
//! once. Removing one stops its changes, so it waits until the list has stayed the same: a list caught half-written
//! will not. A split or a merge waits likewise.

use std::time::Duration;

use crate::{Shard, Shards};

#[derive(Debug, Default, PartialEq)]
pub struct ShardEdit {
    pub put: Vec<(String, Shard)>,
    pub remove: Vec<String>,
}

impl ShardEdit {
    /// This method leaves out whatever takes rows from a shard or gives it others.
    pub fn keep_harmless(&mut self, current: &Shards) {
        self.remove.clear();
        self.put.retain(|(name, shard)| match current.get(name) {
            Some(present) => shard.has_rows_of(present),
            None => shard.is_plain(),
        });
    }
}

/// A tracker remembers the readings of one pipeline's topology.
#[derive(Default)]
pub struct TopologyTracker {
    /// This field holds the last reading, if it was good, and since when it has been the same.
    last: Option<(Shards, Duration)>,
}

impl TopologyTracker {
    /// This method returns the edit that is due, or the warning to show.
    pub fn observe(
        &mut self,
        current: &Shards,
        reading: Result<Shards, String>,
        debounce: Duration,
        now: Duration,
    ) -> Result<ShardEdit, String> {
        let last = self.last.take();
        let listed = usable(reading)?;
        let since = last
            .filter(|(shards, _)| *shards == listed)
            .map_or(now, |(_, since)| since);

        let differing = listed.iter().filter(|(name, shard)| current.get(*name) != Some(shard));
        let mut edit = ShardEdit {
            put: differing.map(|(k, v)| (k.clone(), v.clone())).collect(),
            remove: Vec::new(),
        };
        if now >= since + debounce {
            edit.remove = current
                .keys()
                .filter(|name| !listed.contains_key(*name))
                .cloned()
                .collect();
        } else if !current.is_empty() {
            edit.keep_harmless(current);
        }
        self.last = Some((listed, since));
        Ok(edit)
    }
}

/// This function returns the shards, or the warning that says why they are not to be believed.
pub fn usable(reading: Result<Shards, String>) -> Result<Shards, String> {
    match reading {
        Ok(shards) if shards.is_empty() => Err("the topology lists no shards, so none is removed".to_owned()),
        Ok(shards) => Ok(shards),
        Err(cause) => Err(format!(
            "the topology cannot be read, so no shard is added or removed: {cause}"
        )),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shards(names: &str) -> Shards {
        names.chars().map(|name| (name.to_string(), Shard::default())).collect()
    }

    fn observe(
        tracker: &mut TopologyTracker,
        reading: Result<Shards, String>,
        second: u64,
    ) -> Result<ShardEdit, String> {
        tracker.observe(
            &shards("ab"),
            reading,
            Duration::from_secs(3),
            Duration::from_secs(second),
        )
    }

    #[test]
    fn shards_are_added_at_once_and_removed_once_the_list_has_settled() {
        let mut tracker = TopologyTracker::default();
        let edit = observe(&mut tracker, Ok(shards("ac")), 10).unwrap();
        assert_eq!(
            edit,
            ShardEdit {
                put: shards("c").into_iter().collect(),
                remove: vec![]
            }
        );
        assert!(observe(&mut tracker, Ok(shards("a")), 12).unwrap().remove.is_empty());
        assert!(observe(&mut tracker, Ok(shards("a")), 14).unwrap().remove.is_empty());
        assert_eq!(observe(&mut tracker, Ok(shards("a")), 15).unwrap().remove, ["b"]);
    }

    #[test]
    fn a_bad_reading_warns_and_starts_the_wait_again() {
        let mut tracker = TopologyTracker::default();
        observe(&mut tracker, Ok(shards("a")), 0).unwrap();
        assert!(
            observe(&mut tracker, Ok(shards("")), 5)
                .unwrap_err()
                .contains("no shards")
        );
        assert!(
            observe(&mut tracker, Err("refused".into()), 10)
                .unwrap_err()
                .contains("refused")
        );
        assert!(observe(&mut tracker, Ok(shards("a")), 11).unwrap().remove.is_empty());
    }
}
