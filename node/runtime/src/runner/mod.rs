//! Keeps the tasks that run on this node equal to those that are assigned to it.

mod running_pipeline;
mod slot;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use running_pipeline::RunningPipeline;
use slot::{Identity, Slot};
use tailrace_change::Error;
use tailrace_connector::{MemoryPool, Safeguard};
use tailrace_coordinator::{Assignments, TaskKey, TaskReport, TaskState, Worker};
use tokio::sync::{Semaphore, watch};
use tokio::task::JoinSet;

use crate::task::Status;

/// How long a shutdown waits for the last checkpoints. Giving up loses nothing; the rest is read again.
const LAST_CHECKPOINTS: Duration = Duration::from_secs(10);
const REPORT_EVERY: Duration = Duration::from_secs(1);
/// While a task is starting or `run` is waiting for the end, changes are worth seeing sooner.
const REPORT_SOON: Duration = Duration::from_millis(100);

/// What all tasks on the node share.
pub struct Node {
    pub worker: Worker,
    pub zone: String,
    pub budget: Arc<MemoryPool>,
    pub connecting: Arc<Semaphore>,
    pub spill_dir: PathBuf,
    /// For `run`: its one pipeline. Its data folder may still assign an older one for a moment.
    pub only: Option<String>,
}

#[derive(Default)]
pub struct Overview {
    /// How many tasks the pipelines here have in all.
    pub expected: usize,
    pub tasks: Vec<(TaskKey, Status)>,
}

pub struct Runner {
    node: Node,
    assignments: Arc<Assignments>,
    pipelines: HashMap<String, RunningPipeline>,
    slots: BTreeMap<TaskKey, Slot>,
    ended: JoinSet<TaskKey>,
    overview: watch::Sender<Overview>,
}

impl Runner {
    pub fn new(node: Node) -> Self {
        let overview = watch::Sender::default();
        Self {
            node,
            assignments: Arc::default(),
            pipelines: HashMap::new(),
            slots: BTreeMap::new(),
            ended: JoinSet::new(),
            overview,
        }
    }

    pub fn overview(&self) -> watch::Receiver<Overview> {
        self.overview.subscribe()
    }

    /// Follows the assignments until `stop` resolves, then stops every task at a checkpoint. False if one may still run.
    pub async fn run<T>(mut self, stop: impl Future<Output = T>) -> (T, bool) {
        let mut assignments = self.node.worker.assignments();
        assignments.mark_changed();
        let mut stop = std::pin::pin!(stop);
        let mut report_at = tokio::time::Instant::now();
        let outcome = loop {
            tokio::select! {
                outcome = &mut stop => break outcome,
                Ok(()) = assignments.changed() => {
                    let latest = assignments.borrow_and_update().clone();
                    if latest.session.is_some() || !Safeguard::Leases.is_off() {
                        self.assignments = latest;
                    }
                }
                Some(Ok(key)) = self.ended.join_next() => self.retire(key),
                () = tokio::time::sleep_until(report_at) => {
                    report_at = tokio::time::Instant::now() + self.report();
                    continue;
                }
            }
            self.reconcile().await;
            report_at = report_at.min(tokio::time::Instant::now() + REPORT_SOON);
        };
        (outcome, self.stop_all().await)
    }

    async fn stop_all(mut self) -> bool {
        self.slots.values_mut().for_each(Slot::stop);
        let mut assignments = self.node.worker.assignments();
        let why_not = tokio::select! {
            biased;
            _ = self.ended.join_all() => None,
            _ = assignments.wait_for(|now| now.session != self.assignments.session) => Some("the lease ran out"),
            () = tokio::time::sleep(LAST_CHECKPOINTS) => Some("the sink is not answering"),
        };
        self.slots.values_mut().for_each(Slot::leave);
        if let Some(why) = why_not {
            tracing::warn!("no last checkpoints, since {why}; the next start goes on from the ones before");
        }
        why_not.is_none()
    }

    /// Clears away this task and any others that have ended.
    fn retire(&mut self, key: TaskKey) {
        let others = std::iter::from_fn(|| self.ended.try_join_next()?.ok());
        for key in [key].into_iter().chain(others) {
            // The last report carries the last position.
            if let Some(mut slot) = self.slots.remove(&key) {
                slot.report(&self.node);
                slot.leave();
            }
        }
    }

    async fn reconcile(&mut self) {
        let assignments = self.assignments.clone();
        for (key, slot) in &mut self.slots {
            if !Identity::assigned(&assignments, key).is_some_and(|now| slot.identity.goes_on_as(&now)) {
                slot.stop();
            }
            // Without its lease a task commits nothing, however long it takes to end.
            if assignments.session.as_ref() != Some(&slot.identity.session) {
                slot.leave();
            }
        }
        // A pipeline's old and new sink would fence each other, so the new one waits for the old one's tasks to end.
        let busy: HashSet<&String> = self.slots.keys().map(|key| &key.pipeline).collect();
        self.pipelines.retain(|name, pipeline| pipeline.is_current(&assignments) || busy.contains(name));
        let mut unreadable = HashMap::new();
        for (name, assigned) in &assignments.pipelines {
            let Some(session) = assignments.session.as_ref() else { break };
            if self.node.only.as_ref().is_some_and(|only| *only != assigned.definition) {
                continue;
            }
            if !self.pipelines.contains_key(name) {
                match RunningPipeline::new(&self.node, session, assigned) {
                    Ok(pipeline) => drop(self.pipelines.insert(name.clone(), pipeline)),
                    Err(cause) => drop(unreadable.insert(name, cause)),
                }
            }
            self.pipelines.get_mut(name).into_iter().for_each(|pipeline| pipeline.follow(&assignments));
        }
        for (key, assignment) in &assignments.tasks {
            let pipeline = self.pipelines.get(&key.pipeline).filter(|pipeline| pipeline.is_current(&assignments));
            match (self.slots.get(key), pipeline, Identity::assigned(&assignments, key)) {
                (Some(slot), Some(pipeline), _) => slot.direct(assignment, pipeline),
                (None, _, None) => self.node.worker.released(key, assignment.epoch),
                (None, Some(pipeline), Some(identity)) => {
                    match Slot::start(&self.node, pipeline, key, assignment, identity).await {
                        Ok((slot, ended)) => {
                            self.slots.insert(key.clone(), slot);
                            self.ended.spawn(ended);
                        }
                        Err(error) => self.report_failure(
                            key,
                            assignment.epoch,
                            &Error::passing(error.to_string(), "Restart the node."),
                        ),
                    }
                }
                _ => unreadable
                    .get(&key.pipeline)
                    .into_iter()
                    .for_each(|cause| self.report_failure(key, assignment.epoch, cause)),
            }
        }
    }

    fn report_failure(&self, key: &TaskKey, epoch: u64, error: &Error) {
        let problem = format!("this node cannot run the pipeline: {error}");
        tracing::error!("{key}: {problem}");
        let fix = Some(error.fix.clone());
        self.node.worker.report(
            key,
            epoch,
            TaskReport { state: TaskState::Failed, problem: Some(problem), fix, ..TaskReport::default() },
        );
    }

    /// Returns how soon to report again.
    fn report(&mut self) -> Duration {
        let tasks: Vec<_> = self.slots.iter_mut().map(|(key, slot)| (key.clone(), slot.report(&self.node))).collect();
        let is_starting = tasks.iter().any(|(_, status)| status.report.state == TaskState::Starting);
        let is_watched = self.overview.receiver_count() > 0 && tasks.len() < 100;
        let expected = self.assignments.pipelines.values().map(|pipeline| pipeline.shard_count).sum();
        self.overview.send_replace(Overview { expected, tasks });
        self.pipelines.values_mut().for_each(|pipeline| pipeline.fence_if_needed(&self.assignments));
        // A report costs something for each task, so a full node makes them less often.
        let every = if is_starting || is_watched { REPORT_SOON } else { REPORT_EVERY };
        every * (1 + self.slots.len() as u32 / 500).min(3)
    }
}
