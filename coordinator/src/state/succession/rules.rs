//! A list of shards is refused if following it could lose or repeat changes, as one that is half written may.

use std::collections::{BTreeMap, BTreeSet};

use crate::{Handover, Shard, Shards, Succession, state::ClusterState, version::SUCCESSION_FORMAT};

/// A sink may reserve something for each [index](Succession::index).
const MOST_IN_KEY_SPACE: usize = 1024;

struct Edit<'a> {
    state: &'a ClusterState,
    pipeline: &'a str,
    listed: &'a Shards,
    plan: BTreeMap<String, Succession>,
}

impl ClusterState {
    /// The error says why the pipeline cannot go from its present shards to these.
    pub fn check_successions(&self, pipeline: &str, listed: &Shards) -> Result<(), String> {
        let plan = self.plan_successions(pipeline, listed);
        if plan.is_empty() {
            return Ok(());
        }
        if self.format() < SUCCESSION_FORMAT {
            return Err(format!(
                "a shard's `replaces` and `where` need stored format {SUCCESSION_FORMAT}; upgrade the node that \
                 `tailrace status` names"
            ));
        }
        let edit = Edit {
            state: self,
            pipeline,
            listed,
            plan,
        };
        if self.has_had_shards(pipeline) {
            for (name, shard) in listed {
                edit.check_own_settings(name, shard)?;
                for other in edit.newly_replaced(name, shard) {
                    edit.check_predecessor(name, other)?;
                }
                edit.check_inherited_key_space(name, shard)?;
            }
        }
        edit.check_shared_key_spaces()?;
        let mut successors = listed.iter().filter(|_| self.has_had_shards(pipeline));
        successors.try_for_each(|(name, shard)| edit.check_lone_successor(name, shard))
    }
}

impl Edit<'_> {
    fn earlier(&self, shard: &str) -> Option<&Succession> {
        self.state.succession_of(self.pipeline, shard)
    }

    fn key_space<'a>(&'a self, listed: &'a str) -> &'a str {
        self.plan[listed].key_space.as_deref().unwrap_or(listed)
    }

    fn newly_replaced<'a>(&self, name: &'a str, shard: &'a Shard) -> impl Iterator<Item = &'a String> {
        let earlier = self.earlier(name);
        let is_new = move |other: &&String| earlier.is_none_or(|it| !it.predecessors.contains_key(*other));
        shard.replaces.iter().filter(move |other| *other != name).filter(is_new)
    }

    fn check_own_settings(&self, name: &str, shard: &Shard) -> Result<(), String> {
        if self.state.last_checkpoint_of(self.pipeline, name).is_some() {
            return Err(format!(
                "shard {name} has been replaced, and would send again what its successors have sent; list its hosts \
                 under a new name that `replaces` them"
            ));
        }
        let key_space = self.key_space(name);
        if shard.key_space.as_ref().is_some_and(|named| named != key_space) {
            return Err(format!(
                "the rows of shard {name} are stored under the key space {key_space}; remove its `key_space`"
            ));
        }
        if !self.state.has_known(self.pipeline, name) {
            return Ok(());
        }
        let earlier = self.earlier(name).cloned().unwrap_or_default();
        if self.plan[name].hands_over {
            // A pipeline that was new to a finished split hands over with the filter that it has.
            return match shard.filter != earlier.filter || earlier.hands_over {
                true => Ok(()),
                false => Err(format!(
                    "shard {name} takes part in a split or a merge, but is still listed with the same rows; remove it \
                     from the list, or change its `where` to the rows that it owns from now on"
                )),
            };
        }
        let is_correction = earlier.is_taking_over() && !earlier.hands_over && !shard.filter.is_empty();
        let keeps = |(tables, condition)| shard.filter.get(tables) == Some(condition);
        let adds_tables = !earlier.filter.is_empty() && earlier.filter.iter().all(keeps);
        if shard.filter == earlier.filter || is_correction || adds_tables {
            return Ok(());
        }
        Err(format!(
            "the `where` of shard {name} changes, but it replaces no other shard and none replaces it; list the shard \
             that takes its other rows, or only add conditions for more tables"
        ))
    }

    fn check_predecessor(&self, name: &str, other: &str) -> Result<(), String> {
        if !self.state.has_known(self.pipeline, other) {
            return Err(format!(
                "shard {name} replaces {other}, which the pipeline has never had; correct the name"
            ));
        }
        if self.state.last_checkpoint_of(self.pipeline, other).is_some() {
            return self.check_late_successor(name, other);
        }
        if self
            .earlier(other)
            .is_some_and(|it| it.is_taking_over() && !it.hands_over)
        {
            return Err(format!(
                "shard {name} replaces {other}, which has not yet taken over itself; wait until it runs"
            ));
        }
        let key_space = self.state.key_space_of(self.pipeline, other);
        let inherits = |(heir, shard): (&String, &Shard)| {
            (heir == other || shard.replaces.iter().any(|it| it == other)) && self.key_space(heir) == key_space
        };
        if self.listed.iter().any(inherits) {
            return Ok(());
        }
        Err(format!(
            "the rows of shard {other} are stored under the key space {key_space}, which no shard that replaces it \
             inherits; list the hosts of {name} once for each key space, each time with the same `replaces`, with \
             `key_space`, and with a `where` for the rows of that key space"
        ))
    }

    fn check_late_successor(&self, name: &str, other: &str) -> Result<(), String> {
        let present = self.state.tasks_of(self.pipeline).map(|(key, _)| &key.shard);
        let former = self.state.past_shards(self.pipeline).into_iter();
        let has_left = |heir: &&String| {
            let predecessor = self.earlier(heir).and_then(|it| it.predecessors.get(other));
            predecessor.is_some_and(|it| it.handover == Handover::Taken)
                && !self.plan.contains_key(*heir)
                && self.state.last_checkpoint_of(self.pipeline, heir).is_none()
        };
        match present
            .chain(former.flat_map(|it| it.successions.keys()))
            .find(has_left)
        {
            None => Ok(()),
            Some(heir) => Err(format!(
                "shard {name} replaces {other}, but {heir} has gone on from there already; have it replace {heir}"
            )),
        }
    }

    fn check_inherited_key_space(&self, name: &str, shard: &Shard) -> Result<(), String> {
        if self.newly_replaced(name, shard).next().is_none() {
            return Ok(());
        }
        let predecessors = self.plan[name].predecessors.keys();
        let inherited: BTreeSet<_> = predecessors
            .map(|other| self.state.key_space_of(self.pipeline, other))
            .collect();
        let names = Vec::from_iter(inherited.iter().map(String::as_str)).join(" and ");
        if !inherited.contains(self.key_space(name)) {
            Err(format!(
                "the shards that {name} replaces have their rows under {names}; correct its `key_space`"
            ))
        } else if inherited.len() > 1 && shard.filter.is_empty() {
            Err(format!(
                "the shards that {name} replaces have their rows under {names}; give it a `where` for the rows of {}",
                self.key_space(name)
            ))
        } else {
            Ok(())
        }
    }

    /// After a merge of key spaces, a `where` only leaves out the rows of the others.
    fn check_lone_successor(&self, name: &str, shard: &Shard) -> Result<(), String> {
        let next = &self.plan[name];
        let is_foreign = |other: &String| self.state.key_space_of(self.pipeline, other) != self.key_space(name);
        if shard.filter.is_empty() || !next.other_filters.is_empty() || next.predecessors.keys().any(is_foreign) {
            return Ok(());
        }
        let had_other_rows = |other: &&String| self.earlier(other).is_none_or(|it| it.filter != shard.filter);
        match next.awaited().find(had_other_rows) {
            None => Ok(()),
            Some(other) => Err(format!(
                "shard {name} takes only the rows of {other} that meet its `where`, and no shard takes the rest; list \
                 the shard that takes them too, or remove the `where`"
            )),
        }
    }

    fn check_shared_key_spaces(&self) -> Result<(), String> {
        let mut owners = BTreeMap::<&str, BTreeMap<_, &String>>::new();
        for (name, shard) in self.listed {
            let key_space = self.key_space(name);
            let by_filter = owners.entry(key_space).or_default();
            // An empty filter sorts first, and overlaps with every other.
            let overlapping = match by_filter.first_key_value() {
                Some((&filter, first)) if shard.filter.is_empty() || filter == &BTreeMap::new() => Some(first),
                _ => by_filter.get(&shard.filter),
            };
            if let Some(other) = overlapping {
                return Err(format!(
                    "shards {other} and {name} would both send the same rows of key space {key_space}; give each a \
                     `where` for its own rows"
                ));
            }
            by_filter.insert(&shard.filter, name);
            if by_filter.len() > MOST_IN_KEY_SPACE {
                return Err(format!(
                    "more than {MOST_IN_KEY_SPACE} shards would share the key space {key_space}; split into fewer"
                ));
            }
        }
        Ok(())
    }
}
