//! Tasks with the same affinity key are cheaper on one node, as when they can share a connection to their source. The
//! coordinator does not know why: a key is made of the pipeline's opaque text and the shard's hosts.

use std::collections::{HashMap, HashSet};

use crate::{
    NodeId, TaskKey,
    state::{ClusterState, Pipeline, Task},
};

pub type Key<'a> = (&'a str, &'a str);

/// The least of the hosts stands for the shard, since pipelines may list them in any order and name it as they like.
pub fn key_of<'a>(pipeline: &'a Pipeline, task: &'a Task) -> Option<Key<'a>> {
    let affinity = pipeline.spec.affinity.as_deref()?;
    Some((affinity, task.assignment.shard.hosts.iter().min()?))
}

/// This type numbers keys from zero, in the order in which it meets them.
#[derive(Default)]
pub struct Numbering<'a>(HashMap<Key<'a>, usize>);

impl<'a> Numbering<'a> {
    pub fn of(&mut self, key: Key<'a>) -> usize {
        let unused = self.0.len();
        *self.0.entry(key).or_insert(unused)
    }
}

/// This type says which keys the nodes have now.
pub struct OwnedKeys<'a> {
    state: &'a ClusterState,
    owned: HashSet<(Key<'a>, NodeId)>,
}

impl<'a> OwnedKeys<'a> {
    pub fn new(state: &'a ClusterState) -> Self {
        let mut owned = HashSet::new();
        for (name, pipeline) in state.pipelines() {
            let tasks = state.tasks_of(name);
            owned.extend(tasks.filter_map(|(_, task)| key_of(pipeline, task).zip(task.owner)));
        }
        Self { state, owned }
    }

    pub fn has_key_of(&self, node: NodeId, task: &TaskKey) -> bool {
        let pipeline = self.state.pipelines().get(&task.pipeline);
        let found = pipeline.zip(self.state.tasks().get(task));
        let key = found.and_then(|(pipeline, task)| key_of(pipeline, task));
        key.is_some_and(|key| self.owned.contains(&(key, node)))
    }
}
