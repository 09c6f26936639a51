//! A pipeline's supervisor owns the sink that its tasks on this node share, those tasks, and the job that fences former
//! writers. It serves one session and one fingerprint. When either changes, it stops its tasks and then itself.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Instant;

use ractor::{Actor, ActorCell, ActorId, ActorProcessingErr, ActorRef, SpawnErr, SupervisionEvent};
use tailrace_change::Error;
use tailrace_coordinator::{AssignedPipeline, SessionId, TaskKey};
use tailrace_settings::Document;
use tailrace_supervision::{Exit, contained, spawn_job};
use tokio::sync::{oneshot, watch};

use super::Node;
use super::assigned_task::AssignedTask;
use super::assignment::PipelineAssignment;
use super::node::NodeMessage;
use crate::pipeline::Pipeline;
use crate::policy::{FENCING_PAUSE, TaskExit};
use crate::task::{SharedPipeline, TaskStatus};

pub struct PipelineSupervisor;

pub enum PipelineMessage {
    /// The node has put a new assignment into the channel.
    Reconcile,
    /// Each task reports to the cluster, and the node gets their statuses.
    Report(oneshot::Sender<Vec<(TaskKey, TaskStatus)>>),
    /// The process is ending, so every task stops and none is released.
    ShutDown,
    /// The process ends without waiting any longer, so every task logs that it leaves.
    Leave(oneshot::Sender<()>),
}

pub struct PipelineArguments {
    pub node: Arc<Node>,
    pub parent: ActorRef<NodeMessage>,
    pub shared: SharedPipeline,
    pub session: SessionId,
    pub assigned: Arc<AssignedPipeline>,
    /// The channel holds only the latest, so a busy supervisor passes over the ones before.
    pub assignments: watch::Receiver<Arc<PipelineAssignment>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Running,
    /// The session or the fingerprint has changed, so no task starts here any more.
    Outdated,
    ShuttingDown,
}

pub struct PipelineState {
    myself: ActorRef<PipelineMessage>,
    node: Arc<Node>,
    parent: ActorRef<NodeMessage>,
    shared: SharedPipeline,
    session: SessionId,
    /// `shared` was last made to follow this.
    assigned: Arc<AssignedPipeline>,
    assignments: watch::Receiver<Arc<PipelineAssignment>>,
    /// The tasks were last made to match this.
    assignment: Arc<PipelineAssignment>,
    phase: Phase,
    tasks: BTreeMap<TaskKey, AssignedTask>,
    keys_by_supervisor: HashMap<ActorId, TaskKey>,
    fencing: Option<ActorCell>,
    fencing_failed_at: Option<Instant>,
}

impl Actor for PipelineSupervisor {
    type Msg = PipelineMessage;
    type State = PipelineState;
    type Arguments = PipelineArguments;

    async fn pre_start(
        &self,
        myself: ActorRef<PipelineMessage>,
        arguments: PipelineArguments,
    ) -> Result<PipelineState, ActorProcessingErr> {
        let PipelineArguments {
            node,
            parent,
            shared,
            session,
            assigned,
            assignments,
        } = arguments;
        myself.cast(PipelineMessage::Reconcile)?;
        Ok(PipelineState {
            myself,
            node,
            parent,
            shared,
            session,
            assigned,
            assignments,
            assignment: Arc::default(),
            phase: Phase::Running,
            tasks: BTreeMap::new(),
            keys_by_supervisor: HashMap::new(),
            fencing: None,
            fencing_failed_at: None,
        })
    }

    async fn handle(
        &self,
        _: ActorRef<PipelineMessage>,
        message: PipelineMessage,
        state: &mut PipelineState,
    ) -> Result<(), ActorProcessingErr> {
        contained(state.handle(message)).await
    }

    async fn handle_supervisor_evt(
        &self,
        _: ActorRef<PipelineMessage>,
        event: SupervisionEvent,
        state: &mut PipelineState,
    ) -> Result<(), ActorProcessingErr> {
        let Some((child, exit)) = Exit::of(event) else {
            return Ok(());
        };
        contained(state.child_ended(child, exit)).await
    }
}

impl PipelineState {
    async fn handle(&mut self, message: PipelineMessage) -> Result<(), ActorProcessingErr> {
        match message {
            PipelineMessage::Reconcile => self.reconcile().await?,
            PipelineMessage::Report(reply) => {
                let statuses = self
                    .tasks
                    .iter_mut()
                    .map(|(key, task)| (key.clone(), task.report(&self.node, key)));
                let _ = reply.send(statuses.collect());
                self.fence_if_needed().await?;
            }
            PipelineMessage::ShutDown => {
                self.phase = Phase::ShuttingDown;
                self.tasks.values_mut().for_each(AssignedTask::stop);
            }
            PipelineMessage::Leave(reply) => {
                self.tasks.values_mut().for_each(AssignedTask::leave);
                let _ = reply.send(());
            }
        }
        self.stop_if_done();
        Ok(())
    }

    async fn child_ended(&mut self, child: ActorCell, exit: Exit<Error>) -> Result<(), ActorProcessingErr> {
        if self.fencing.take_if(|fencing| *fencing == child).is_some() {
            self.fencing_ended(exit);
        } else if let Some(key) = self.keys_by_supervisor.remove(&child.get_id()) {
            match TaskExit::from(exit) {
                TaskExit::Drained => self.remove_task(key).await?,
                TaskExit::Panicked => self.recover_task(key).await?,
            }
        }
        self.stop_if_done();
        Ok(())
    }

    fn stop_if_done(&self) {
        if self.phase != Phase::Running && self.tasks.is_empty() {
            self.myself.stop(None);
        }
    }

    async fn reconcile(&mut self) -> Result<(), SpawnErr> {
        let latest = self.assignments.borrow().clone();
        if self.phase == Phase::ShuttingDown || Arc::ptr_eq(&latest, &self.assignment) {
            return Ok(());
        }
        self.assignment = latest.clone();
        let has_session = latest.session.as_ref() == Some(&self.session);
        match &latest.pipeline {
            Some(assigned) if has_session && assigned.fingerprint == self.assigned.fingerprint => self.follow(assigned),
            _ => self.phase = Phase::Outdated,
        }
        for (key, task) in &mut self.tasks {
            if !latest
                .identity_of(key)
                .is_some_and(|identity| task.identity.goes_on_as(&identity))
            {
                task.stop();
            }
            // Without its lease a task commits nothing, however long it takes to end.
            if !has_session {
                task.leave();
            }
        }
        self.fence_if_needed().await?;
        for key in latest.tasks.keys() {
            self.reconcile_task(key).await;
        }
        Ok(())
    }

    /// This method takes on what can change without a restart.
    fn follow(&mut self, assigned: &Arc<AssignedPipeline>) {
        if !self.node.may_run(&assigned.definition) {
            return;
        }
        let config = &mut self.shared.config;
        let is_edited = assigned.definition != self.assigned.definition;
        if is_edited {
            match Pipeline::parse(self.node.registry, &Document(&assigned.definition)) {
                Ok(edited) => *config = edited,
                Err(cause) => {
                    tracing::error!(
                        "pipeline {}: this node keeps the earlier limits, since {cause}",
                        config.name
                    );
                }
            }
        }
        if is_edited || assigned.former_names.len() != self.assigned.former_names.len() {
            config.columns.aliases.mark_recorded(&assigned.former_names);
        }
        self.assigned = assigned.clone();
        self.shared.throttle.set(
            config
                .limits
                .for_node(self.assignment.tasks.len(), assigned.shard_count),
        );
    }

    /// This method steers the task if it runs. Otherwise it starts or releases the task, as its assignment says.
    async fn reconcile_task(&mut self, key: &TaskKey) {
        let Some(assignment) = self.assignment.tasks.get(key) else {
            return;
        };
        if let Some(task) = self.tasks.get(key) {
            if self.phase == Phase::Running {
                task.handle
                    .follow(assignment, self.shared.config.limits.for_shard(&key.shard));
            }
            return;
        }
        let Some(identity) = self.assignment.identity_of(key) else {
            return self.node.worker.released(key, assignment.epoch);
        };
        if self.phase != Phase::Running {
            return;
        }
        match AssignedTask::start(
            self.myself.get_cell(),
            &self.node,
            &self.shared,
            (key, assignment),
            identity,
        )
        .await
        {
            Ok(task) => {
                self.keys_by_supervisor.insert(task.handle.supervisor_id(), key.clone());
                self.tasks.insert(key.clone(), task);
            }
            Err(error) => self.node.report_failure(key, assignment.epoch, &error),
        }
    }

    async fn remove_task(&mut self, key: TaskKey) -> Result<(), SpawnErr> {
        let Some(mut task) = self.tasks.remove(&key) else {
            return Ok(());
        };
        if self.phase == Phase::ShuttingDown {
            task.leave();
            return Ok(());
        }
        // The last report carries the last position.
        task.report(&self.node, &key);
        task.leave();
        drop(task);
        // A child's exit overtakes the messages, so a newer assignment may be waiting.
        self.reconcile().await?;
        self.reconcile_task(&key).await;
        let _ = self.parent.cast(NodeMessage::ReportSoon);
        Ok(())
    }

    async fn recover_task(&mut self, key: TaskKey) -> Result<(), Error> {
        let Some(task) = self.tasks.get_mut(&key) else {
            return Ok(());
        };
        task.recover_from_panic(self.myself.get_cell()).await?;
        self.keys_by_supervisor.insert(task.handle.supervisor_id(), key);
        Ok(())
    }

    /// A lost node's open transaction holds readers back, even if none of its tasks comes here.
    async fn fence_if_needed(&mut self) -> Result<(), SpawnErr> {
        let is_needed = self.phase == Phase::Running && !self.assigned.unfenced.is_empty();
        let is_pausing = self.fencing_failed_at.is_some_and(|at| at.elapsed() < FENCING_PAUSE);
        if is_needed && !is_pausing && self.fencing.is_none() {
            let sink = self.shared.sink.clone();
            self.fencing = Some(spawn_job(self.myself.get_cell(), async move { sink.fence().await }).await?);
        }
        Ok(())
    }

    fn fencing_ended(&mut self, exit: Exit<Error>) {
        if let Exit::Failed(error) = &exit {
            let name = &self.shared.config.name;
            tracing::warn!(
                "pipeline {name}: a former writer is not yet fenced: {error}. {}",
                error.fix
            );
        }
        if exit != Exit::Finished {
            self.fencing_failed_at = Some(Instant::now());
        }
    }
}
