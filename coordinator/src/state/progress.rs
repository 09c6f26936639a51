//! The cluster remembers in which sink each task has a checkpoint, and which requests the task has used up.
//!
//! A checkpoint cannot say that it is lost, and a new sink has none to say that a request was carried out.

use std::{collections::BTreeSet, sync::Arc};

use super::{ClusterState, Task};
use crate::{Assignment, CheckpointRecord, HandoverStep, Reset, SinkHistory, TaskKey, version::PROGRESS_FORMAT};

const MAX_EARLIER_SINKS: usize = 16;
const MAX_FORMER_TASKS: usize = 200_000;

impl SinkHistory {
    pub(super) fn leave_sink(&mut self) {
        self.earlier_sinks.extend(self.sink.take());
        if self.earlier_sinks.len() > MAX_EARLIER_SINKS {
            self.earlier_sinks.remove(0);
        }
    }
}

impl Assignment {
    fn follow(
        &mut self,
        CheckpointRecord {
            sink,
            reset,
            copies,
            requests,
            ..
        }: CheckpointRecord,
    ) {
        self.reset.take_if(|pending| Some(&pending.id) == reset.as_ref());
        self.copies.retain(|table, id| copies.get(table) != Some(id));
        self.skips.retain(|id| !requests.contains(id));
        self.partial_copies.retain(|id, _| !requests.contains(id));
        self.past.leave_sink();
        self.past.earlier_sinks.retain(|earlier| *earlier != sink);
        self.past.sink = Some(sink);
        self.past.is_restored = false;
    }
}

impl ClusterState {
    fn records_progress(&self) -> bool {
        self.format() >= PROGRESS_FORMAT
    }

    pub(super) fn reset(&mut self, task: TaskKey, mut reset: Reset) -> bool {
        let records_progress = self.records_progress();
        if records_progress {
            self.last_epoch += 1;
            reset.number = self.last_epoch;
        }
        self.edit_assignments(&[task], |assignment| {
            if !records_progress {
                // The new position would not know that the copies had been carried out.
                assignment.copies.clear();
            }
            // The gap that a reset leaves is not the difference that was accepted.
            assignment.accepts.clear();
            assignment.skips.clear();
            assignment.reset = Some(reset.clone());
        })
    }

    pub(super) fn record_progress(&mut self, tasks: Vec<(TaskKey, u64, CheckpointRecord)>) -> bool {
        let mut changed = false;
        for (key, epoch, mut record) in tasks {
            // A name is as true from a former owner, and only ever hides more.
            changed |= self.add_former_names(&key.pipeline, std::mem::take(&mut record.former_names));
            if self.owner_at(&key, epoch).is_none() {
                continue;
            }
            let step = record.handover.take();
            if !matches!(step, Some(HandoverStep::Gave { .. })) {
                changed |= self.edit_task(&key, |task| Arc::make_mut(&mut task.assignment).follow(record));
            }
            changed |= step.is_some_and(|step| self.record_handover(&key, step));
        }
        changed
    }

    fn add_former_names(&mut self, pipeline: &str, names: BTreeSet<String>) -> bool {
        let Some(pipeline) = self.pipelines.get_mut(pipeline) else {
            return false;
        };
        let is_new = !names.is_subset(&pipeline.former_names);
        if is_new {
            pipeline.former_names.extend(names);
            self.notify_all_nodes();
        }
        is_new
    }

    /// Format 1 did not record that a reset was used, so an edit drops those that a task has had the chance to use.
    pub(super) fn drop_unrecorded_resets(&mut self, pipeline: &str, is_paused: bool) {
        let records_progress = self.records_progress();
        let is_taken_for_used = |task: &Task| match &task.assignment.reset {
            Some(reset) if records_progress => reset.number == 0 && task.rests_at_last_position,
            Some(_) => !is_paused,
            None => false,
        };
        let used = self.tasks_of(pipeline).filter(|(_, task)| is_taken_for_used(task));
        for key in used.map(|(key, _)| key.clone()).collect::<Vec<_>>() {
            self.edit_task(&key, |task| Arc::make_mut(&mut task.assignment).reset = None);
        }
    }

    /// This method adds the task, unless it exists.
    pub(super) fn add_task(&mut self, key: &TaskKey) {
        if !self.tasks.contains_key(key) {
            let past = self.former_tasks.remove(key).unwrap_or_default();
            let assignment = Arc::new(Assignment {
                past,
                succession: self.recall_succession(key),
                ..Assignment::default()
            });
            let version_to_retire = self.cancel_tombstone(key);
            self.tasks.insert(
                key.clone(),
                Task {
                    assignment,
                    version_to_retire,
                    ..Task::default()
                },
            );
        }
    }

    pub(super) fn remove_task(&mut self, key: &TaskKey) {
        let Some(task) = self.tasks.remove(key) else { return };
        self.add_tombstone(key, &task);
        self.remember_succession(key, &task.assignment.succession);
        let past = task.assignment.past.clone();
        if past == SinkHistory::default() {
            return;
        }
        if self.former_tasks.len() >= MAX_FORMER_TASKS {
            self.former_tasks.pop_first();
        }
        self.former_tasks.insert(key.clone(), past);
    }

    /// A pipeline that is deleted and made again expects no checkpoints, but its sink still has the rows.
    pub(super) fn forget_checkpoints(&mut self, pipeline: &str) {
        let from_first = self.former_tasks.range_mut(TaskKey::new(pipeline, "")..);
        for (_, history) in from_first.take_while(|(key, _)| key.pipeline == pipeline) {
            history.leave_sink();
        }
    }

    pub(super) fn mark_restored(&mut self) {
        for history in self.former_tasks.values_mut() {
            history.is_restored = true;
        }
        for task in self.tasks.values_mut() {
            let assignment = Arc::make_mut(&mut task.assignment);
            assignment.past.is_restored = true;
            if let Some(reset) = &mut assignment.reset {
                reset.is_restored = true;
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

    fn running() -> (ClusterState, TaskKey) {
        let mut state = cluster(1, 1);
        state.raise_format(PROGRESS_FORMAT);
        place(&mut state);
        (state, TaskKey::new("p", "s0"))
    }

    fn record(state: &mut ClusterState, key: &TaskKey, sink: &str, id: &str) {
        let copies = [("d.t".to_owned(), id.to_owned())].into();
        let record = CheckpointRecord {
            sink: sink.into(),
            reset: Some(id.into()),
            copies,
            ..Default::default()
        };
        let epoch = state.tasks()[key].assignment.epoch;
        state
            .apply(
                Command::RecordProgress {
                    tasks: vec![(key.clone(), epoch, record)],
                },
                0,
            )
            .unwrap();
    }

    #[test]
    fn a_request_outlasts_edits_and_other_requests_until_it_is_recorded_as_used() {
        let (mut state, key) = running();
        let pending = |state: &ClusterState| {
            let assignment = &state.tasks()[&key].assignment;
            (assignment.reset.is_some(), assignment.copies.len())
        };
        state
            .apply(
                Command::Copy {
                    tasks: vec![key.clone()],
                    table: "d.t".into(),
                    id: "new".into(),
                },
                0,
            )
            .unwrap();
        let reset = Reset {
            id: "new".into(),
            ..Reset::default()
        };
        state
            .apply(
                Command::Reset {
                    task: key.clone(),
                    reset,
                },
                0,
            )
            .unwrap();
        let mut spec = state.pipelines()["p"].spec.clone();
        Arc::make_mut(&mut spec).fingerprint = "edited".into();
        state
            .apply(
                Command::PutPipeline {
                    name: "p".into(),
                    spec,
                    shards: None,
                },
                0,
            )
            .unwrap();
        record(&mut state, &key, "a", "old");
        assert_eq!(pending(&state), (true, 1));
        record(&mut state, &key, "a", "new");
        assert_eq!(pending(&state), (false, 0));
    }

    #[test]
    fn a_shard_that_returns_knows_each_sink_that_it_has_written() {
        let (mut state, key) = running();
        ["a", "b", "a", "a"]
            .into_iter()
            .for_each(|sink| record(&mut state, &key, sink, ""));
        state.remove_task(&key);
        state.add_task(&key);
        let past = SinkHistory {
            sink: Some("a".into()),
            earlier_sinks: vec!["b".into()],
            is_restored: false,
        };
        assert_eq!(state.tasks()[&key].assignment.past, past);

        state.remove_task(&key);
        state.forget_checkpoints("p");
        state.add_task(&key);
        let past = SinkHistory {
            sink: None,
            earlier_sinks: vec!["b".into(), "a".into()],
            is_restored: false,
        };
        assert_eq!(state.tasks()[&key].assignment.past, past);
    }
}
