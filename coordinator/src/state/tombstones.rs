//! A tombstone records that a source's server still keeps something for a task that has been removed for good.
//!
//! The leader asks the source to free it only while the tombstone is claimed. Two invariants keep that from harming a
//! task that returns:
//!
//! - A task and its unclaimed tombstone never exist together.
//! - A task has no owner while its tombstone is claimed.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use serde::{Deserialize, Serialize};

use super::{ClusterState, Outcome, Pipeline, Task};
use crate::{Shard, TaskKey};

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Tombstones {
    last_id: u64,
    tasks: BTreeMap<TaskKey, Tombstone>,
    /// Tasks and tombstones refer to these by pipeline and version, so a snapshot holds each only once. A definition
    /// may spell out secrets.
    definitions: BTreeMap<String, BTreeMap<u64, Arc<str>>>,
}

impl Tombstones {
    pub fn is_unused(&self) -> bool {
        self.last_id == 0 && self.definitions.is_empty()
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Tombstone {
    /// The id tells this tombstone from an earlier one of the same task, so that a stale command cannot touch it.
    pub id: u64,
    pub shard: Shard,
    /// The task last ran under this version of its pipeline.
    version: u64,
    /// No grace period applies, since the pipeline has been deleted or the period has passed.
    pub is_due: bool,
    /// A leader may be calling the source.
    pub is_claimed: bool,
    /// A purge has dealt with it, so it goes when its claim ends.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    is_settled: bool,
}

impl Pipeline {
    /// This method returns the version that a task records when it runs, if the source needs tombstones.
    pub(super) fn version_to_retire(&self) -> Option<u64> {
        self.spec.keeps_server_state.then_some(self.version)
    }
}

impl ClusterState {
    pub(crate) fn tombstones(&self) -> &BTreeMap<TaskKey, Tombstone> {
        &self.tombstones.tasks
    }

    pub(crate) fn has_claimed_tombstone(&self, key: &TaskKey) -> bool {
        self.tombstones.tasks.get(key).is_some_and(|it| it.is_claimed)
    }

    /// This method returns the definition and the shard of a tombstone, provided that it is claimed.
    pub(crate) fn claimed_tombstone(&self, key: &TaskKey, id: u64) -> Option<(Arc<str>, Shard)> {
        let tombstone = self
            .tombstones
            .tasks
            .get(key)
            .filter(|it| it.id == id && it.is_claimed)?;
        let definition = self
            .tombstones
            .definitions
            .get(&key.pipeline)?
            .get(&tombstone.version)?;
        Some((definition.clone(), tombstone.shard.clone()))
    }

    /// This method returns the definition, the name and the shard of each of the pipeline's tombstones.
    pub(crate) fn tombstones_of<'a>(
        &'a self,
        pipeline: &'a str,
    ) -> impl Iterator<Item = (&'a str, &'a str, &'a Shard)> {
        let from_first = self.tombstones.tasks.range(TaskKey::new(pipeline, "")..);
        let tombstones = from_first.take_while(move |(key, _)| key.pipeline == pipeline);
        tombstones.filter_map(move |(key, tombstone)| {
            let definition = self.tombstones.definitions.get(pipeline)?.get(&tombstone.version)?;
            Some((&**definition, key.shard.as_str(), &tombstone.shard))
        })
    }

    /// A purge has freed these, or given them up. One that is claimed holds its task back until the leader's call has ended.
    pub(super) fn settle_tombstones(&mut self, pipeline: &str, shards: &[String]) {
        for key in shards.iter().map(|shard| TaskKey::new(pipeline, shard)) {
            match self.tombstones.tasks.get_mut(&key) {
                Some(tombstone) if tombstone.is_claimed => tombstone.is_settled = true,
                _ => drop(self.tombstones.tasks.remove(&key)),
            }
        }
        self.drop_unused_definitions(pipeline);
    }

    /// This method returns whether deleting the pipeline could leave a tombstone, or make one due.
    pub(crate) fn keeps_server_state(&self, pipeline: &str) -> bool {
        self.tombstones.definitions.contains_key(pipeline)
    }

    pub(super) fn claim_tombstones(&mut self, tombstones: &[(TaskKey, u64)]) -> bool {
        let mut changed = false;
        for (key, id) in tombstones {
            if let Some(tombstone) = self.tombstones.tasks.get_mut(key).filter(|it| it.id == *id) {
                changed |= !tombstone.is_claimed;
                tombstone.is_claimed = true;
                tombstone.is_due = true;
            }
        }
        changed
    }

    /// This method ends claims. A tombstone stays only if its source has failed and its task has not returned.
    pub(super) fn end_claims(&mut self, tombstones: &[(TaskKey, u64)], is_freed: bool) -> bool {
        let mut pipelines = BTreeSet::new();
        for (key, id) in tombstones {
            let Some(tombstone) = self
                .tombstones
                .tasks
                .get_mut(key)
                .filter(|it| it.id == *id && it.is_claimed)
            else {
                continue;
            };
            tombstone.is_claimed = false;
            if is_freed || tombstone.is_settled || self.tasks.contains_key(key) {
                self.tombstones.tasks.remove(key);
            }
            pipelines.insert(&key.pipeline);
        }
        for pipeline in &pipelines {
            self.drop_unused_definitions(pipeline);
        }
        !pipelines.is_empty()
    }

    /// This method deletes a pipeline and leaves no tombstones, unless an operator has already deleted it.
    pub(super) fn abandon_pipeline(&mut self, name: &str) -> Outcome {
        if self.pipelines.get(name).is_some_and(|pipeline| !pipeline.deleting) {
            for key in self.keys_of(name) {
                self.edit_task(&key, |task| task.version_to_retire = None);
            }
        }
        self.remove_pipeline(name)
    }

    /// The shards that left a pipeline before its deletion lose the rest of their grace period.
    pub(super) fn make_tombstones_due(&mut self, pipeline: &str) {
        let from_first = self.tombstones.tasks.range_mut(TaskKey::new(pipeline, "")..);
        for (_, tombstone) in from_first.take_while(|(key, _)| key.pipeline == pipeline) {
            tombstone.is_due = true;
        }
    }

    pub(super) fn add_tombstone(&mut self, key: &TaskKey, task: &Task) {
        let Some(version) = task.version_to_retire else { return };
        // The task has not run since its tombstone was claimed, and the claim must hold until its call has ended.
        if self.has_claimed_tombstone(key) {
            return;
        }
        self.tombstones.last_id += 1;
        let tombstone = Tombstone {
            id: self.tombstones.last_id,
            shard: task.assignment.shard.clone(),
            version,
            is_due: self.pipelines.get(&key.pipeline).is_some_and(|it| it.deleting),
            is_claimed: false,
            is_settled: false,
        };
        self.tombstones.tasks.insert(key.clone(), tombstone);
    }

    /// This method removes the unclaimed tombstone of a task that is being added, and returns the version that the
    /// task keeps until it runs.
    pub(super) fn cancel_tombstone(&mut self, key: &TaskKey) -> Option<u64> {
        let Some(tombstone) = self.tombstones.tasks.get(key) else {
            return self.pipelines.get(&key.pipeline)?.version_to_retire();
        };
        let version = tombstone.version;
        if !tombstone.is_claimed {
            self.tombstones.tasks.remove(key);
        }
        Some(version)
    }

    /// This method follows an edit. Only the tasks that go on running take on the new definition.
    pub(super) fn record_definition(&mut self, name: &str) {
        let Some(pipeline) = self.pipelines.get(name) else {
            return;
        };
        let current = pipeline.version_to_retire();
        if let Some(version) = current {
            let definitions = self.tombstones.definitions.entry(name.to_owned()).or_default();
            definitions.insert(version, pipeline.spec.definition.as_str().into());
        }
        let is_outdated =
            |task: &Task| task.owner.is_some() && !task.assignment.stop && task.version_to_retire != current;
        let outdated = self.tasks_of(name).filter(|(_, task)| is_outdated(task));
        let outdated: Vec<_> = outdated.map(|(key, _)| key.clone()).collect();
        for key in outdated {
            self.edit_task(&key, |task| task.version_to_retire = current);
        }
        self.drop_unused_definitions(name);
    }

    pub(super) fn drop_unused_definitions(&mut self, name: &str) {
        let Some(mut definitions) = self.tombstones.definitions.remove(name) else {
            return;
        };
        let from_first = self.tombstones.tasks.range(TaskKey::new(name, "")..);
        let tombstones = from_first.take_while(|(key, _)| key.pipeline == name);
        let mut used: BTreeSet<_> = tombstones.map(|(_, tombstone)| tombstone.version).collect();
        used.extend(self.tasks_of(name).filter_map(|(_, task)| task.version_to_retire));
        used.extend(self.pipelines.get(name).and_then(Pipeline::version_to_retire));
        definitions.retain(|version, _| used.contains(version));
        if !definitions.is_empty() {
            self.tombstones.definitions.insert(name.to_owned(), definitions);
        }
    }

    /// A recovered state may be old, so the task of any tombstone may have returned since.
    pub(super) fn drop_tombstones(&mut self) {
        self.tombstones.tasks.clear();
        let pipelines: Vec<_> = self.tombstones.definitions.keys().cloned().collect();
        for pipeline in pipelines {
            self.drop_unused_definitions(&pipeline);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        raft::{decode_state, encode_state},
        state::{
            Command, Spec,
            tests::{cluster, open, place, release_stopping, session},
        },
    };

    fn put(state: &mut ClusterState, definition: &str, shards: usize) {
        let spec = Arc::new(Spec {
            definition: definition.into(),
            shown: String::new(),
            fingerprint: String::new(),
            fences: false,
            follows_topology: false,
            keeps_server_state: true,
            affinity: None,
            warnings: Vec::new(),
        });
        let shards = Some((0..shards).map(|it| (format!("s{it}"), Shard::default())).collect());
        apply(
            state,
            Command::PutPipeline {
                name: "p".into(),
                spec,
                shards,
            },
        );
    }

    /// This function applies a command, and lets the tasks stop and start.
    fn apply(state: &mut ClusterState, command: Command) {
        state.apply(command, 0).unwrap();
        release_stopping(state);
        place(state);
    }

    fn running(shards: usize) -> ClusterState {
        let mut state = ClusterState::default();
        open(&mut state, 1, session(1));
        put(&mut state, "first-text", shards);
        state
    }

    fn delete(state: &mut ClusterState) {
        apply(state, Command::DeletePipeline { pipeline: "p".into() });
    }

    fn ids(state: &ClusterState) -> Vec<(TaskKey, u64)> {
        state
            .tombstones()
            .iter()
            .map(|(key, it)| (key.clone(), it.id))
            .collect()
    }

    fn claim_all(state: &mut ClusterState) -> Vec<(TaskKey, u64)> {
        let tombstones = ids(state);
        apply(
            state,
            Command::ClaimTombstones {
                tombstones: tombstones.clone(),
            },
        );
        tombstones
    }

    fn stored(state: &ClusterState) -> String {
        String::from_utf8(encode_state(state).unwrap()).unwrap()
    }

    #[test]
    fn a_source_that_keeps_nothing_adds_nothing_to_the_stored_state() {
        let mut state = cluster(1, 2);
        place(&mut state);
        let while_running = stored(&state);
        delete(&mut state);
        for text in [while_running, stored(&state)] {
            for field in ["tombstones", "keeps_server_state", "version_to_retire"] {
                assert!(!text.contains(field), "{text}");
            }
        }
    }

    #[test]
    fn tombstones_share_the_definition_under_which_their_tasks_last_ran() {
        let mut state = running(3);
        put(&mut state, "second-text", 2);
        apply(
            &mut state,
            Command::SetPaused {
                pipeline: "p".into(),
                paused: true,
            },
        );
        put(&mut state, "third-text", 2);
        assert!(state.tombstones().values().all(|it| !it.is_due));
        delete(&mut state);
        assert!(state.tombstones().values().all(|it| it.is_due));

        let text = stored(&state);
        assert_eq!(text.matches("-text").count(), 2, "{text}");
        let mut state = decode_state(text.as_bytes(), state.format()).unwrap();
        let tombstones = claim_all(&mut state);
        let definition = |(key, id): &(TaskKey, u64)| state.claimed_tombstone(key, *id).unwrap().0.to_string();
        let definitions: Vec<_> = tombstones.iter().map(definition).collect();
        assert_eq!(definitions, ["second-text", "second-text", "first-text"]);
        apply(&mut state, Command::ClearTombstones { tombstones });
        assert!(!stored(&state).contains("-text"));
    }

    #[test]
    fn a_task_that_returns_removes_its_tombstone_and_a_stale_claim_misses_the_next() {
        let mut state = running(2);
        put(&mut state, "first-text", 1);
        let tombstones = ids(&state);
        assert_eq!(tombstones.len(), 1);
        put(&mut state, "first-text", 2);
        assert!(state.tombstones().is_empty());
        put(&mut state, "first-text", 1);
        assert_eq!(state.apply(Command::ClaimTombstones { tombstones }, 0), Ok(false));
    }

    #[test]
    fn a_task_that_returns_has_no_owner_until_the_claim_ends() {
        let mut state = running(1);
        delete(&mut state);
        let tombstones = claim_all(&mut state);
        for shards in [1, 0, 1] {
            put(&mut state, "first-text", shards);
        }
        let tasks = vec![(TaskKey::new("p", "s0"), 1)];
        assert_eq!(state.apply(Command::Assign { tasks }, 0), Ok(false));
        apply(&mut state, Command::ReleaseTombstones { tombstones });
        assert!(state.tombstones().is_empty());
        assert_eq!(state.task_count_on(1), 1);
    }

    #[test]
    fn a_replaced_pipeline_and_a_recovery_leave_no_tombstones() {
        let mut replaced = running(2);
        apply(&mut replaced, Command::AbandonPipeline { pipeline: "p".into() });
        let mut recovered = running(2);
        put(&mut recovered, "first-text", 1);
        recovered
            .apply(Command::DeletePipeline { pipeline: "p".into() }, 0)
            .unwrap();
        recovered.reset_for_recovery();
        for state in [replaced, recovered] {
            assert!(state.tasks().is_empty() && state.tombstones().is_empty());
            assert!(!stored(&state).contains("-text"));
        }
    }
}
