//! This module says what the node's assignments mean for one pipeline and for one task. It does no I/O.

use std::collections::BTreeMap;
use std::sync::Arc;

use tailrace_coordinator::{AssignedPipeline, Assignment, Assignments, SessionId, TaskKey};

/// One pipeline has this part of the node's assignments.
#[derive(Default)]
pub struct PipelineAssignment {
    pub session: Option<SessionId>,
    pub pipeline: Option<Arc<AssignedPipeline>>,
    pub tasks: BTreeMap<TaskKey, Arc<Assignment>>,
}

impl PipelineAssignment {
    pub fn of(all: &Assignments, name: &str) -> Self {
        Self {
            session: all.session.clone(),
            pipeline: all.pipelines.get(name).cloned(),
            tasks: tasks_of(all, name)
                .map(|(key, task)| (key.clone(), task.clone()))
                .collect(),
        }
    }

    /// This method says whether [`Self::of`] would give the same. It runs for every pipeline at each change, so it
    /// copies nothing.
    pub fn is_part_of(&self, all: &Assignments, name: &str) -> bool {
        let has_same_pipeline = match (&self.pipeline, all.pipelines.get(name)) {
            (Some(known), Some(latest)) => is_same(known, latest),
            (known, latest) => known.is_none() && latest.is_none(),
        };
        let mut latest_tasks = tasks_of(all, name);
        let keeps_tasks = self.tasks.iter().all(|(key, known)| {
            latest_tasks
                .next()
                .is_some_and(|(latest_key, latest)| key == latest_key && is_same(known, latest))
        });
        self.session == all.session && has_same_pipeline && keeps_tasks && latest_tasks.next().is_none()
    }

    /// This method returns `None` if the task should not run here.
    pub fn identity_of(&self, key: &TaskKey) -> Option<TaskIdentity> {
        let assignment = self.tasks.get(key).filter(|assignment| !assignment.stop)?;
        Some(TaskIdentity {
            session: self.session.clone()?,
            epoch: assignment.epoch,
            fingerprint: self.pipeline.as_ref()?.fingerprint.clone(),
            restarts: assignment.restarts,
            generation: assignment.succession.generation,
            reset: assignment.reset.as_ref().map(|reset| reset.id.clone()),
        })
    }
}

fn tasks_of<'a>(all: &'a Assignments, name: &'a str) -> impl Iterator<Item = (&'a TaskKey, &'a Arc<Assignment>)> {
    let from_first = all.tasks.range(TaskKey::new(name, "")..);
    from_first.take_while(move |(key, _)| key.pipeline == name)
}

fn is_same<T: PartialEq>(known: &Arc<T>, latest: &Arc<T>) -> bool {
    Arc::ptr_eq(known, latest) || known == latest
}

/// A task was started with these, and a change to any of them means a new task.
pub struct TaskIdentity {
    pub session: SessionId,
    pub epoch: u64,
    fingerprint: String,
    restarts: u64,
    generation: u64,
    reset: Option<String>,
}

impl TaskIdentity {
    pub fn goes_on_as(&self, latest: &Self) -> bool {
        // A reset leaves the assignment once it is used, which changes nothing.
        let has_new_reset = latest.reset.is_some() && latest.reset != self.reset;
        self.session == latest.session
            && self.epoch == latest.epoch
            && self.fingerprint == latest.fingerprint
            && self.restarts == latest.restarts
            && self.generation == latest.generation
            && !has_new_reset
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn assignments(tasks: &[(&str, &str, u64)]) -> Assignments {
        let assigned = |&(pipeline, shard, epoch): &(&str, &str, u64)| {
            (
                TaskKey::new(pipeline, shard),
                Arc::new(Assignment {
                    epoch,
                    ..Assignment::default()
                }),
            )
        };
        Assignments {
            tasks: tasks.iter().map(assigned).collect(),
            ..Assignments::default()
        }
    }

    #[test]
    fn a_change_concerns_only_the_pipeline_whose_tasks_it_adds_alters_or_removes() {
        let part = PipelineAssignment::of(&assignments(&[("a", "1", 1), ("b", "1", 1), ("bb", "1", 1)]), "b");
        assert!(part.is_part_of(&assignments(&[("a", "1", 2), ("b", "1", 1)]), "b"));
        assert!(!part.is_part_of(&assignments(&[("b", "1", 2)]), "b"));
        assert!(!part.is_part_of(&assignments(&[("b", "1", 1), ("b", "2", 1)]), "b"));
        assert!(!part.is_part_of(&assignments(&[("bb", "1", 1)]), "b"));
    }
}
