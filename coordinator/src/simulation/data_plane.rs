//! This data plane does only what the control plane asks: it runs its assignments, takes a while to stop them, and
//! fences former writers.

use std::{collections::BTreeMap, sync::Arc};

use tokio::{runtime::Handle, task::JoinHandle};

use super::network::Millis;
use crate::{Assignments, TaskKey, TaskReport, TaskState, Worker};

#[derive(Default)]
pub struct DataPlane {
    pub assignments: Arc<Assignments>,
    /// Each task runs whenever the node holds its lease.
    pub running: BTreeMap<TaskKey, Run>,
    /// A task takes this much longer than usual to stop.
    pub stop_delay: Millis,
    fencing: Option<JoinHandle<()>>,
}

pub struct Run {
    pub epoch: u64,
    stops_at: Option<Millis>,
}

impl DataPlane {
    pub fn follow(&mut self, worker: &Worker, runtime: &Handle, now: Millis) {
        let latest = worker.assignments().borrow().clone();
        if !Arc::ptr_eq(&latest, &self.assignments) {
            self.assignments = latest;
            self.adopt(worker, now);
        }
        for (key, run) in self
            .running
            .extract_if(.., |_, run| run.stops_at.is_some_and(|at| at <= now))
        {
            worker.released(&key, run.epoch);
        }
        if self.fencing.as_ref().is_none_or(JoinHandle::is_finished)
            && let Some((name, _)) = self
                .assignments
                .pipelines
                .iter()
                .find(|(_, it)| !it.unfenced.is_empty())
        {
            let (worker, name) = (worker.clone(), name.clone());
            self.fencing = Some(runtime.spawn(async move {
                if let Ok(sessions) = worker.unfenced(&name).await {
                    let _ = worker.fenced(&name, &sessions).await;
                }
            }));
        }
    }

    fn adopt(&mut self, worker: &Worker, now: Millis) {
        let tasks = &self.assignments.tasks;
        self.running
            .retain(|key, run| tasks.get(key).is_some_and(|assignment| assignment.epoch == run.epoch));
        for (key, assignment) in tasks {
            match (self.running.get_mut(key), assignment.stop) {
                (Some(_), false) => {}
                (Some(run), true) => {
                    run.stops_at
                        .get_or_insert_with(|| now + rand::random_range(0..200) + self.stop_delay);
                }
                (None, true) => worker.released(key, assignment.epoch),
                (None, false) => {
                    self.running.insert(
                        key.clone(),
                        Run {
                            epoch: assignment.epoch,
                            stops_at: None,
                        },
                    );
                    let report = TaskReport {
                        state: TaskState::Running,
                        ..TaskReport::default()
                    };
                    worker.report(key, assignment.epoch, report);
                }
            }
        }
    }
}
