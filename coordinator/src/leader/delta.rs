//! The leader remembers what it has sent on each stream, so that it sends only differences.

use std::{collections::BTreeMap, sync::Arc};

use tailrace_proto::{AssignedPipeline, AssignmentDelta};

use crate::{Assignment, NodeId, SessionId, TaskKey, state::ClusterState, wire};

#[derive(Default)]
pub(super) struct SentAssignments {
    revision: Option<u64>,
    pipelines: BTreeMap<String, SentPipeline>,
    tasks: BTreeMap<TaskKey, Arc<Assignment>>,
}

#[derive(PartialEq)]
struct SentPipeline {
    version: u64,
    shard_count: usize,
    unfenced: Vec<SessionId>,
    commits: bool,
    halting: bool,
    /// Names are only ever added, so their count shows a change.
    former_name_count: usize,
}

impl SentAssignments {
    pub fn catch_up(&mut self, state: &ClusterState, node: NodeId) -> Option<AssignmentDelta> {
        let since = self.revision.replace(state.revision_for(node));
        if since == self.revision {
            return None;
        }
        let mut delta = AssignmentDelta::default();
        self.catch_up_tasks(state, node, since, &mut delta);
        self.catch_up_pipelines(state, &mut delta);
        (delta != AssignmentDelta::default()).then_some(delta)
    }

    fn catch_up_tasks(&mut self, state: &ClusterState, node: NodeId, since: Option<u64>, delta: &mut AssignmentDelta) {
        for (key, task) in state.tasks_changed_on(node, since) {
            if self.tasks.get(key) != Some(&task.assignment) {
                delta.tasks.push(wire::encode_assignment(key, &task.assignment));
                self.tasks.insert(key.clone(), task.assignment.clone());
            }
        }
        // The map holds every task that the node owns, so any further ones have gone.
        if self.tasks.len() > state.task_count_on(node) {
            let is_owned = |key: &TaskKey| state.tasks().get(key).is_some_and(|task| task.owner == Some(node));
            let gone = self.tasks.extract_if(.., |key, _| !is_owned(key));
            delta.tasks_gone = gone.map(|(key, sent)| wire::owned_task(&key, sent.epoch)).collect();
        }
    }

    fn catch_up_pipelines(&mut self, state: &ClusterState, delta: &mut AssignmentDelta) {
        let mut needed: Vec<_> = self.tasks.keys().map(|key| &key.pipeline).collect();
        needed.dedup();
        delta.pipelines_gone = self
            .pipelines
            .extract_if(.., |name, _| needed.binary_search(&name).is_err())
            .map(|it| it.0)
            .collect();
        for (name, pipeline) in needed
            .into_iter()
            .filter_map(|name| state.pipelines().get_key_value(name))
        {
            let (version, shard_count) = (pipeline.version, pipeline.shard_count);
            let commits = self.tasks.contains_key(&TaskKey::new(name, &pipeline.committer));
            let unfenced = state.unfenced(name).to_vec();
            let halting = pipeline.paused || pipeline.deleting;
            let former_name_count = pipeline.former_names.len();
            let current = SentPipeline {
                version,
                shard_count,
                unfenced,
                commits,
                halting,
                former_name_count,
            };
            let sent = self.pipelines.get(name);
            if sent != Some(&current) {
                delta.pipelines.push(AssignedPipeline {
                    name: name.clone(),
                    definition: sent
                        .is_none_or(|it| it.version != version)
                        .then(|| pipeline.spec.definition.clone()),
                    fingerprint: pipeline.spec.fingerprint.clone(),
                    shard_count: shard_count as u64,
                    unfenced: current.unfenced.iter().map(ToString::to_string).collect(),
                    commits,
                    halting,
                    former_names: pipeline.former_names.iter().cloned().collect(),
                });
                self.pipelines.insert(name.clone(), current);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::state::{
        Command,
        tests::{cluster, place},
    };

    #[test]
    fn a_node_hears_only_of_what_changed_for_it() {
        let (mut state, mut sent) = (cluster(2, 100), SentAssignments::default());
        place(&mut state);
        assert_eq!(sent.catch_up(&state, 1).unwrap().tasks.len(), 50);

        let first_on = |node| state.tasks_on(node).next().unwrap().0.clone();
        let (own, other) = (first_on(1), first_on(2));
        state.apply(Command::Restart { tasks: vec![other] }, 0).unwrap();
        assert_eq!(sent.catch_up(&state, 1), None);
        state.apply(Command::Restart { tasks: vec![own] }, 0).unwrap();
        let delta = sent.catch_up(&state, 1).unwrap();
        assert_eq!((delta.tasks.len(), delta.pipelines.len()), (1, 0));
    }
}
