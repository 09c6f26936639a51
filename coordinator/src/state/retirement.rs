//! The leader tells sources of the tasks that are removed for good, and learns here which those are.

use std::sync::Arc;

use super::{ClusterState, Command, Spec, Task};
use crate::{Assignment, TaskKey};

/// A source needs this much of a task that the state has removed, or is about to remove.
#[derive(Clone)]
pub(crate) struct RetiredTask {
    pub key: TaskKey,
    pub assignment: Arc<Assignment>,
    pub spec: Arc<Spec>,
}

impl ClusterState {
    /// This method returns the tasks that a release, an edit or a deletion would remove at once. All of them have
    /// stopped.
    pub(crate) fn tasks_removed_by(&self, command: &Command) -> Vec<RetiredTask> {
        match command {
            Command::Release { releases } => {
                let last = releases
                    .iter()
                    .filter(|release| self.is_retired_at(&release.task, release.epoch));
                last.filter_map(|release| self.retired_task(&release.task, self.tasks.get(&release.task)?))
                    .collect()
            }
            Command::DeletePipeline { pipeline } => self.without_owner(self.tasks_of(pipeline)),
            Command::PutPipeline {
                name,
                shards: Some(shards),
                ..
            } => self.without_owner(self.tasks_of(name).filter(|(key, _)| !shards.contains_key(&key.shard))),
            Command::EditShards {
                pipeline,
                version,
                remove,
                ..
            } if self
                .pipelines
                .get(pipeline)
                .is_some_and(|current| current.version == *version) =>
            {
                let tasks = remove
                    .iter()
                    .filter_map(|shard| self.tasks.get_key_value(&TaskKey::new(pipeline, shard)));
                self.without_owner(tasks)
            }
            _ => Vec::new(),
        }
    }

    /// This method returns whether a release at this epoch would remove the task.
    pub(crate) fn is_retired_at(&self, key: &TaskKey, epoch: u64) -> bool {
        self.owner_at(key, epoch).is_some() && self.tasks.get(key).is_some_and(|task| task.retired)
    }

    /// This method takes the tasks that the last command has removed.
    pub(crate) fn take_removed_tasks(&mut self) -> Vec<RetiredTask> {
        std::mem::take(&mut self.index.removed_tasks)
    }

    pub(super) fn retired_task(&self, key: &TaskKey, task: &Task) -> Option<RetiredTask> {
        let spec = self.pipelines.get(&key.pipeline)?.spec.clone();
        Some(RetiredTask {
            key: key.clone(),
            assignment: task.assignment.clone(),
            spec,
        })
    }

    fn without_owner<'a>(&self, tasks: impl Iterator<Item = (&'a TaskKey, &'a Task)>) -> Vec<RetiredTask> {
        let stopped = tasks.filter(|(_, task)| task.owner.is_none());
        stopped.filter_map(|(key, task)| self.retired_task(key, task)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::state::{
        Release,
        tests::{cluster, place, session},
    };

    /// This function applies the command, and returns the shards that were foreseen to go and those that went.
    fn apply(state: &mut ClusterState, command: Command) -> [String; 2] {
        let foreseen = state.tasks_removed_by(&command);
        let _ = state.apply(command, 0);
        [foreseen, state.take_removed_tasks()].map(|tasks| tasks.into_iter().map(|task| task.key.shard).collect())
    }

    fn remove(shard: &str, version: u64) -> Command {
        Command::EditShards {
            pipeline: "p".into(),
            version,
            put: Vec::new(),
            remove: vec![shard.into()],
        }
    }

    #[test]
    fn a_task_without_an_owner_goes_with_the_edit_unless_the_edit_is_refused() {
        let mut state = cluster(1, 3);
        let version = state.pipelines()["p"].version;
        assert_eq!(apply(&mut state, remove("s1", version + 1)), ["", ""]);
        assert_eq!(apply(&mut state, remove("s1", version)), ["s1", "s1"]);
        assert_eq!(
            apply(&mut state, Command::DeletePipeline { pipeline: "p".into() }),
            ["s0s2", "s0s2"]
        );
    }

    #[test]
    fn a_task_with_an_owner_goes_with_its_release_or_with_the_session() {
        let mut state = cluster(1, 2);
        place(&mut state);
        let key = TaskKey::new("p", "s0");
        let epoch = state.tasks()[&key].assignment.epoch;
        let release = |epoch| Command::Release {
            releases: vec![Release {
                task: key.clone(),
                epoch,
                position: None,
                notices: None,
            }],
        };
        assert!(
            state.tasks_removed_by(&release(epoch)).is_empty(),
            "a task that only stops is not retired"
        );

        assert_eq!(
            apply(&mut state, Command::DeletePipeline { pipeline: "p".into() }),
            ["", ""]
        );
        assert_eq!(apply(&mut state, release(epoch + 1)), ["", ""]);
        assert_eq!(apply(&mut state, release(epoch)), ["s0", "s0"]);
        assert_eq!(
            apply(
                &mut state,
                Command::EndSession {
                    node: 1,
                    session: session(1),
                    lost: true
                }
            ),
            ["", "s1"]
        );
    }
}
