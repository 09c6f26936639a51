//! A shard that `replaces` others goes on from their last checkpoints, under their key space.
//!
//! 1. An edit lists the successors. Each waits, and each predecessor's task is told to hand over. A predecessor that is
//!    no longer listed keeps its task until then, or gets one again.
//! 2. That task opens its sink, which shuts out every former owner, and writes nothing. So the checkpoint that it finds
//!    is final, and it finds the same one however often it is killed. It records that checkpoint here.
//! 3. The same command gives the checkpoint to the successors, and retires the predecessor. One that keeps its name
//!    gets its new filter only now, so it has sent nothing under that filter before the checkpoint.
//! 4. Each successor records that it has a checkpoint of its own, and the inherited one is dropped.
//!
//! So up to one position only the predecessor has written, and from there on only the successors do.

mod rules;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use serde::{Deserialize, Serialize};

use super::ClusterState;
use crate::{Handover, HandoverStep, Predecessor, Shard, Shards, Succession, TaskKey};

/// A pipeline remembers this of the shards that have no task any more.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PastShards {
    successions: BTreeMap<String, Succession>,
    /// These shards have been replaced, and stopped at these checkpoints. A successor may be listed late.
    replaced: BTreeMap<String, Option<String>>,
}

impl PastShards {
    pub(super) fn is_empty(&self) -> bool {
        self.successions.is_empty() && self.replaced.is_empty()
    }

    /// A purge removes the shard's rows, so no successor may go on from where it stopped.
    pub(super) fn withdraw_checkpoint(&mut self, shard: &str) {
        if let Some(checkpoint) = self.replaced.get_mut(shard) {
            *checkpoint = None;
        }
    }
}

impl ClusterState {
    /// This method returns the name under which a present or former shard's rows are stored.
    pub fn key_space_of(&self, pipeline: &str, shard: &str) -> String {
        let inherited = self.succession_of(pipeline, shard).and_then(|it| it.key_space.clone());
        inherited.unwrap_or_else(|| shard.to_owned())
    }

    /// This method returns the other shards that have a task, and that write under this shard's key space.
    pub fn heirs_of(&self, pipeline: &str, shard: &str) -> Vec<String> {
        let key_space = self.key_space_of(pipeline, shard);
        let others = self.tasks_of(pipeline).map(|(key, _)| &key.shard);
        let heirs = others.filter(|other| *other != shard && self.key_space_of(pipeline, other) == key_space);
        heirs.cloned().collect()
    }

    fn succession_of(&self, pipeline: &str, shard: &str) -> Option<&Succession> {
        match self.tasks.get(&TaskKey::new(pipeline, shard)) {
            Some(task) => Some(&task.assignment.succession),
            None => self.past_shards(pipeline)?.successions.get(shard),
        }
    }

    fn past_shards(&self, pipeline: &str) -> Option<&PastShards> {
        self.pipelines.get(pipeline).map(|it| &it.past_shards)
    }

    fn last_checkpoint_of(&self, pipeline: &str, shard: &str) -> Option<&Option<String>> {
        self.past_shards(pipeline)?.replaced.get(shard)
    }

    fn has_known(&self, pipeline: &str, shard: &str) -> bool {
        let former = self.former_tasks.get(&TaskKey::new(pipeline, shard));
        self.succession_of(pipeline, shard).is_some() || former.is_some_and(|past| past.sink.is_some())
    }

    /// A new pipeline, or a new `run`, may find shards listed whose predecessors only the sink knows of.
    fn has_had_shards(&self, pipeline: &str) -> bool {
        self.tasks_of(pipeline).next().is_some()
    }

    pub(super) fn remember_succession(&mut self, key: &TaskKey, succession: &Succession) {
        if *succession != Succession::default()
            && let Some(pipeline) = self.pipelines.get_mut(&key.pipeline)
        {
            let former = &mut pipeline.past_shards;
            former.successions.insert(key.shard.clone(), succession.clone());
        }
    }

    pub(super) fn recall_succession(&mut self, key: &TaskKey) -> Succession {
        let former = self.pipelines.get_mut(&key.pipeline).map(|it| &mut it.past_shards);
        former
            .and_then(|it| it.successions.remove(&key.shard))
            .unwrap_or_default()
    }

    /// This method returns what each task is told once these shards are listed, also each task of an unlisted shard
    /// that must hand over. It is empty for a pipeline that knows no split or merge.
    pub(super) fn plan_successions(&self, pipeline: &str, listed: &Shards) -> BTreeMap<String, Succession> {
        let is_plain = listed.values().all(Shard::is_plain)
            && self
                .tasks_of(pipeline)
                .all(|(_, task)| task.assignment.succession == Succession::default())
            && self.past_shards(pipeline).is_none_or(PastShards::is_empty);
        if is_plain {
            return BTreeMap::new();
        }
        let listed_hosts: BTreeSet<_> = listed.values().flat_map(|shard| &shard.hosts).collect();
        let mut plan = BTreeMap::new();
        for (name, shard) in listed {
            let mut next = self.with_predecessors(pipeline, listed, name, shard);
            for predecessor in next.predecessors.values_mut() {
                predecessor.hosts.retain(|host| !listed_hosts.contains(host));
            }
            next.key_space = Some(self.next_key_space(pipeline, listed, name)).filter(|it| it != name);
            plan.insert(name.clone(), next);
        }
        let awaited: BTreeSet<_> = plan.values().flat_map(Succession::awaited).cloned().collect();
        for name in awaited {
            let earlier = || self.succession_of(pipeline, &name).cloned().unwrap_or_default();
            let next = plan.entry(name.clone()).or_insert_with(earlier);
            next.hands_over = true;
            next.leaves = !listed.contains_key(&name);
            if !next.leaves {
                next.predecessors.insert(name, Predecessor::default());
            }
        }
        for (name, shard) in listed {
            if let Some(next) = plan.get_mut(name)
                && !(next.hands_over && self.has_known(pipeline, name))
            {
                next.filter.clone_from(&shard.filter);
            }
        }
        number_within_key_spaces(&mut plan, listed);
        find_siblings(&mut plan, listed);
        self.find_other_key_spaces(pipeline, &mut plan, listed);
        share_filters(&mut plan, listed);
        plan
    }

    /// The mark stays, and passes to successors, since the other rows may stay on the server whatever is listed.
    fn find_other_key_spaces(&self, pipeline: &str, plan: &mut BTreeMap<String, Succession>, listed: &Shards) {
        let mut by_host = BTreeMap::<&String, BTreeSet<String>>::new();
        for (name, next) in plan.iter() {
            for host in listed.get(name).iter().flat_map(|shard| &shard.hosts) {
                let key_space = next.key_space.as_ref().unwrap_or(name);
                by_host.entry(host).or_default().insert(key_space.clone());
            }
        }
        for (name, next) in plan {
            let Some(shard) = listed.get(name).filter(|shard| !shard.filter.is_empty()) else {
                continue;
            };
            let key_space = next.key_space.as_ref().unwrap_or(name);
            let brings_others = |other: &String| {
                let earlier = self.succession_of(pipeline, other);
                earlier.is_some_and(|it| it.has_other_key_spaces) || self.key_space_of(pipeline, other) != *key_space
            };
            let shares_host = shard.hosts.iter().any(|host| by_host[host].len() > 1);
            next.has_other_key_spaces |= shares_host || next.predecessors.keys().any(brings_others);
        }
    }

    fn with_predecessors(&self, pipeline: &str, listed: &Shards, name: &str, shard: &Shard) -> Succession {
        let mut next = self.succession_of(pipeline, name).cloned().unwrap_or_default();
        let is_established = self.has_known(pipeline, name) && !next.is_taking_over();
        (next.hands_over, next.leaves) = (false, false);
        let own = next.predecessors.remove(name).map(|it| it.handover);
        next.predecessors.retain(|other, _| shard.replaces.contains(other));
        for other in shard.replaces.iter().filter(|other| *other != name) {
            let predecessor = next.predecessors.entry(other.clone()).or_insert_with(|| {
                let task = self.tasks.get(&TaskKey::new(pipeline, other));
                let last = self.last_checkpoint_of(pipeline, other).cloned();
                Predecessor {
                    handover: last.map_or(Handover::Awaited, Handover::Given),
                    hosts: task.map(|it| it.assignment.shard.hosts.clone()).unwrap_or_default(),
                    ..Predecessor::default()
                }
            });
            if predecessor.handover == Handover::Awaited {
                predecessor.next_filter = listed.get(other).map(|it| it.filter.clone()).unwrap_or_default();
            }
        }
        // A task that has failed to take over starts again once its hosts are corrected.
        let task = self.tasks.get(&TaskKey::new(pipeline, name));
        if next.is_taking_over() && task.is_some_and(|it| it.assignment.shard.hosts != shard.hosts) {
            next.generation += 1;
        }
        // A shard that has a position of its own must stop too, before that is joined with others.
        let handover = match own {
            Some(given @ Handover::Given(_)) => Some(given),
            Some(Handover::Taken) if !next.is_taking_over() => Some(Handover::Taken),
            Some(Handover::Awaited) if next.is_taking_over() => Some(Handover::Awaited),
            _ => (is_established && next.is_taking_over()).then_some(Handover::Awaited),
        };
        let own = handover.map(|handover| Predecessor {
            handover,
            ..Predecessor::default()
        });
        next.predecessors.extend(own.map(|own| (name.to_owned(), own)));
        next
    }

    /// A shard keeps the key space under which it has written. Another takes the one that it names, or else that of
    /// the first shard that it replaces.
    fn next_key_space(&self, pipeline: &str, listed: &Shards, name: &str) -> String {
        let mut seen = BTreeSet::new();
        let mut heir = name;
        while seen.insert(heir) {
            let Some(shard) = listed.get(heir).filter(|_| !self.has_fixed_key_space(pipeline, heir)) else {
                return self.key_space_of(pipeline, heir);
            };
            match (&shard.key_space, shard.replaces.iter().find(|other| *other != heir)) {
                (Some(named), _) => return named.clone(),
                (None, Some(other)) if !shard.replaces.iter().any(|own| own == heir) => heir = other,
                (None, _) => return self.key_space_of(pipeline, heir),
            }
        }
        name.to_owned()
    }

    fn has_fixed_key_space(&self, pipeline: &str, shard: &str) -> bool {
        let is_new = |it: &Succession| it.is_taking_over() && !it.predecessors.contains_key(shard);
        self.has_known(pipeline, shard) && !self.succession_of(pipeline, shard).is_some_and(is_new)
    }

    pub(super) fn follow_plan(&mut self, pipeline: &str, plan: BTreeMap<String, Succession>) {
        let is_needless = |key: &TaskKey, it: &Succession| it.leaves && !plan.contains_key(&key.shard);
        let needless = self
            .tasks_of(pipeline)
            .filter(|(key, task)| !task.retired && is_needless(key, &task.assignment.succession));
        for key in needless.map(|(key, _)| key.clone()).collect::<Vec<_>>() {
            self.retire(&key);
        }
        for (shard, mut next) in plan {
            let key = TaskKey::new(pipeline, shard);
            self.add_task(&key);
            if self.tasks[&key].retired || self.tasks[&key].assignment.succession != next {
                next.generation += 1;
                self.edit_task(&key, |task| {
                    task.retired = false;
                    Arc::make_mut(&mut task.assignment).succession = next;
                });
            }
        }
    }

    /// The caller has checked that the step comes from the task's owner.
    pub(super) fn record_handover(&mut self, key: &TaskKey, step: HandoverStep) -> bool {
        let Some(present) = self.tasks.get(key).map(|task| &task.assignment.succession) else {
            return false;
        };
        match step {
            HandoverStep::Gave { generation, checkpoint } if generation == present.generation && present.hands_over => {
                self.hand_over(key, checkpoint);
                true
            }
            HandoverStep::Took { generation } if generation == present.generation => self.edit_task(key, |task| {
                for predecessor in Arc::make_mut(&mut task.assignment).succession.predecessors.values_mut() {
                    predecessor.handover = Handover::Taken;
                }
            }),
            HandoverStep::Gave { .. } | HandoverStep::Took { .. } => false,
        }
    }

    fn hand_over(&mut self, from: &TaskKey, checkpoint: Option<String>) {
        let awaits = |it: &Succession| it.awaited().any(|name| *name == from.shard);
        let successors = self
            .tasks_of(&from.pipeline)
            .filter(|(_, task)| awaits(&task.assignment.succession));
        for key in successors.map(|(key, _)| key.clone()).collect::<Vec<_>>() {
            self.edit_task(&key, |task| {
                let succession = &mut Arc::make_mut(&mut task.assignment).succession;
                let predecessor = succession.predecessors.entry(from.shard.clone()).or_default();
                predecessor.handover = Handover::Given(checkpoint.clone());
                succession.generation += 1;
            });
        }
        if !self.tasks[from].assignment.succession.leaves {
            self.edit_task(from, |task| {
                let assignment = Arc::make_mut(&mut task.assignment);
                assignment.succession.hands_over = false;
                assignment.succession.successor_filters.clear();
                assignment.succession.filter = assignment.shard.filter.clone();
            });
        } else if let Some(pipeline) = self.pipelines.get_mut(&from.pipeline) {
            pipeline.past_shards.replaced.insert(from.shard.clone(), checkpoint);
            self.retire(from);
            self.count_shards(&from.pipeline);
        }
    }
}

fn number_within_key_spaces(plan: &mut BTreeMap<String, Succession>, listed: &Shards) {
    let mut taken = BTreeMap::<String, BTreeSet<u32>>::new();
    let mut numbered = Vec::from_iter(plan.iter_mut());
    // The shards that have a number keep it.
    numbered.sort_by_key(|(_, next)| next.index.is_none());
    for (name, next) in numbered {
        if next.filter.is_empty() && listed.get(name).is_none_or(|shard| shard.filter.is_empty()) {
            next.index = None;
            continue;
        }
        let taken = taken
            .entry(next.key_space.as_ref().unwrap_or(name).clone())
            .or_default();
        next.index = next.index.into_iter().chain(0..).find(|index| taken.insert(*index));
    }
}

fn find_siblings(plan: &mut BTreeMap<String, Succession>, listed: &Shards) {
    let mut splits = BTreeMap::<&String, BTreeSet<&String>>::new();
    for (name, shard) in listed {
        for other in &shard.replaces {
            let parts = splits.entry(other).or_default();
            parts.insert(name);
            parts.extend(listed.contains_key(other).then_some(other));
        }
    }
    for (name, shard) in listed {
        let parts = shard.replaces.iter().chain([name]).filter_map(|it| splits.get(it));
        let others: BTreeSet<_> = parts.flatten().filter(|other| **other != name).collect();
        if let Some(next) = plan.get_mut(name) {
            next.siblings = others.into_iter().map(|other| listed[*other].hosts.clone()).collect();
        }
    }
}

fn share_filters(plan: &mut BTreeMap<String, Succession>, listed: &Shards) {
    let mut by_key_space = BTreeMap::<String, Vec<_>>::new();
    let mut by_predecessor = BTreeMap::<String, BTreeMap<_, _>>::new();
    for (name, shard) in listed.iter().filter(|(_, shard)| !shard.filter.is_empty()) {
        let Some(next) = plan.get(name) else { continue };
        let key_space = next.key_space.as_ref().unwrap_or(name).clone();
        by_key_space.entry(key_space).or_default().push((name, &shard.filter));
        for predecessor in next.awaited() {
            let successors = by_predecessor.entry(predecessor.clone()).or_default();
            successors.insert(name.clone(), shard.filter.clone());
        }
    }
    for (name, next) in plan {
        let sharing = by_key_space.get(next.key_space.as_ref().unwrap_or(name));
        let others = sharing.into_iter().flatten().filter(|(other, _)| *other != name);
        next.other_filters = others.map(|(_, filter)| (*filter).clone()).collect();
        next.successor_filters = by_predecessor.remove(name).unwrap_or_default();
    }
}
