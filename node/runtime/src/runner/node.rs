//! The node's supervisor has one child for each assigned pipeline. It also paces the reports and the shutdown.
//!
//! A pipeline's old and new sink would fence each other, so a name has only one child at a time, and a child ends only
//! after its tasks. A panic here is not contained, so it ends the process.

use std::collections::{BTreeMap, HashMap};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use ractor::{Actor, ActorId, ActorProcessingErr, ActorRef, SpawnErr, SupervisionEvent};
use tailrace_change::{Error, ErrorKind};
use tailrace_connector::{Safeguard, Sink};
use tailrace_coordinator::{AssignedPipeline, Assignments, SessionId, TaskState};
use tailrace_settings::Document;
use tailrace_supervision::{Exit, spawn_job};
use tokio::sync::{oneshot, watch};
use tokio::task::AbortHandle;
use tokio::time::Instant;

use super::assignment::PipelineAssignment;
use super::pipeline::{PipelineArguments, PipelineMessage, PipelineSupervisor};
use super::{Node, Overview};
use crate::cluster_client::{ClusterClient, RUN_WRITER};
use crate::pipeline::Pipeline;
use crate::policy::{NodeExit, PAUSE_AFTER_PANIC, PipelineExit, SHUTDOWN_GRACE};
use crate::task::{SharedPipeline, WaitGroup};

const REPORT_EVERY: Duration = Duration::from_secs(1);
/// While a task is starting or `run` is waiting for the end, changes are worth seeing sooner.
const REPORT_SOON: Duration = Duration::from_millis(100);
/// A report visits every task, so on a full node frequent ones would take the time that starting tasks need.
const PAUSE_PER_TASK: Duration = Duration::from_micros(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(3);

pub struct NodeSupervisor;

pub enum NodeMessage {
    AssignmentsChanged,
    Report,
    /// A task has ended or been replaced.
    ReportSoon,
    ShutDown(oneshot::Sender<NodeExit>),
    ShutdownTimedOut,
}

struct PipelineChild {
    /// This is the id of the supervisor, or of the job that drains the sink after its panic.
    id: ActorId,
    supervisor: ActorRef<PipelineMessage>,
    assignment: watch::Sender<Arc<PipelineAssignment>>,
    /// The node needs these two only for that drain.
    sink: Arc<dyn Sink>,
    tasks: WaitGroup,
}

enum Phase {
    Running,
    ShuttingDown(oneshot::Sender<NodeExit>),
    /// The exit has been given, and the process is about to end.
    Ended,
}

pub struct NodeState {
    myself: ActorRef<NodeMessage>,
    node: Arc<Node>,
    overview: watch::Sender<Overview>,
    assignments: Arc<Assignments>,
    pipelines: BTreeMap<String, PipelineChild>,
    phase: Phase,
    next_report: Option<(Instant, AbortHandle)>,
}

impl Actor for NodeSupervisor {
    type Msg = NodeMessage;
    type State = NodeState;
    type Arguments = (Arc<Node>, watch::Sender<Overview>);

    async fn pre_start(
        &self,
        myself: ActorRef<NodeMessage>,
        (node, overview): Self::Arguments,
    ) -> Result<NodeState, ActorProcessingErr> {
        spawn_job(
            myself.get_cell(),
            forward_changes(node.worker.assignments(), myself.clone()),
        )
        .await?;
        myself.cast(NodeMessage::Report)?;
        Ok(NodeState {
            myself,
            node,
            overview,
            assignments: Arc::default(),
            pipelines: BTreeMap::new(),
            phase: Phase::Running,
            next_report: None,
        })
    }

    async fn handle(
        &self,
        _: ActorRef<NodeMessage>,
        message: NodeMessage,
        state: &mut NodeState,
    ) -> Result<(), ActorProcessingErr> {
        let is_running = matches!(state.phase, Phase::Running);
        match message {
            NodeMessage::AssignmentsChanged if is_running => state.take_assignments().await,
            NodeMessage::Report if is_running => state.report().await,
            NodeMessage::ReportSoon => state.report_within(REPORT_SOON),
            NodeMessage::ShutDown(reply) => state.begin_shutdown(reply),
            NodeMessage::ShutdownTimedOut => state.end(NodeExit::SinkSilent).await,
            NodeMessage::AssignmentsChanged | NodeMessage::Report => {}
        }
        state.end_if_shut_down().await;
        Ok(())
    }

    async fn handle_supervisor_evt(
        &self,
        _: ActorRef<NodeMessage>,
        event: SupervisionEvent,
        state: &mut NodeState,
    ) -> Result<(), ActorProcessingErr> {
        if let Some((child, exit)) = Exit::<Infallible>::of(event) {
            state.child_ended(child.get_id(), exit.into()).await?;
            state.end_if_shut_down().await;
        }
        Ok(())
    }
}

/// It ends only with the worker or with the supervisor.
async fn forward_changes(
    mut assignments: watch::Receiver<Arc<Assignments>>,
    supervisor: ActorRef<NodeMessage>,
) -> Result<(), Infallible> {
    assignments.mark_changed();
    while assignments.changed().await.is_ok() && supervisor.cast(NodeMessage::AssignmentsChanged).is_ok() {}
    Ok(())
}

impl NodeState {
    fn latest_assignments(&self) -> Arc<Assignments> {
        self.node.worker.assignments().borrow().clone()
    }

    async fn take_assignments(&mut self) {
        let latest = self.latest_assignments();
        let ignores_lost_lease = latest.session.is_none() && Safeguard::Leases.is_off();
        if !ignores_lost_lease && !Arc::ptr_eq(&latest, &self.assignments) {
            self.assignments = latest;
            self.update_pipelines();
            self.start_pipelines().await;
        }
    }

    fn update_pipelines(&self) {
        for (name, child) in &self.pipelines {
            let known = child.assignment.borrow().clone();
            // The worker forgets a release whenever the task leaves its assignments, however briefly.
            let may_release = known.tasks.values().any(|task| task.stop);
            if may_release || !known.is_part_of(&self.assignments, name) {
                child
                    .assignment
                    .send_replace(Arc::new(PipelineAssignment::of(&self.assignments, name)));
                // A supervisor that cannot be told has ended, and its successor begins with the latest assignment.
                let _ = child.supervisor.cast(PipelineMessage::Reconcile);
            }
        }
    }

    /// This method starts the pipelines that have no child, and answers for the tasks of those that get none.
    async fn start_pipelines(&mut self) {
        let assignments = self.assignments.clone();
        let mut failures = HashMap::new();
        for (name, assigned) in &assignments.pipelines {
            if let Some(session) = &assignments.session
                && !self.pipelines.contains_key(name)
                && self.node.may_run(&assigned.definition)
                && let Err(error) = self.start_pipeline(name, session, assigned).await
            {
                failures.insert(name, error);
            }
        }
        for (key, assignment) in assignments
            .tasks
            .iter()
            .filter(|(key, _)| !self.pipelines.contains_key(&key.pipeline))
        {
            let is_assigned = assignments.session.is_some() && assignments.pipelines.contains_key(&key.pipeline);
            if assignment.stop || !is_assigned {
                self.node.worker.released(key, assignment.epoch);
            } else if let Some(error) = failures.get(&key.pipeline) {
                self.node.report_failure(key, assignment.epoch, error);
            }
        }
        self.report_within(REPORT_SOON);
    }

    async fn start_pipeline(
        &mut self,
        name: &str,
        session: &SessionId,
        assigned: &Arc<AssignedPipeline>,
    ) -> Result<(), Error> {
        let mut shared = build_pipeline(&self.node, session, assigned)?;
        shared.tap = self.node.tasks.tap(name);
        let sink = shared.sink.clone();
        let tasks = shared.tasks.clone();
        let assignment = watch::Sender::new(Arc::new(PipelineAssignment::of(&self.assignments, name)));
        let arguments = PipelineArguments {
            node: self.node.clone(),
            parent: self.myself.clone(),
            shared,
            session: session.clone(),
            assigned: assigned.clone(),
            assignments: assignment.subscribe(),
        };
        let spawned = Actor::spawn_linked(None, PipelineSupervisor, arguments, self.myself.get_cell()).await;
        let (supervisor, _) =
            spawned.map_err(|error| Error::new(ErrorKind::Internal, error.to_string(), "Restart the node."))?;
        let child = PipelineChild {
            id: supervisor.get_id(),
            supervisor,
            assignment,
            sink,
            tasks,
        };
        self.pipelines.insert(name.to_owned(), child);
        Ok(())
    }

    async fn child_ended(&mut self, id: ActorId, exit: PipelineExit) -> Result<(), SpawnErr> {
        let Some((name, child)) = self.pipelines.iter_mut().find(|(_, child)| child.id == id) else {
            return Ok(());
        };
        match exit {
            PipelineExit::Drained => {
                let name = name.clone();
                self.pipelines.remove(&name);
                if matches!(self.phase, Phase::Running) {
                    // A child's exit overtakes the messages, so newer assignments may be waiting.
                    self.take_assignments().await;
                    self.start_pipelines().await;
                }
            }
            PipelineExit::Panicked => {
                tracing::error!("pipeline {name}: a defect in Tailrace has ended its tasks here, and they start again");
                let drain = drain_after_panic(child.sink.clone(), child.tasks.clone());
                child.id = spawn_job(self.myself.get_cell(), drain).await?.get_id();
            }
        }
        Ok(())
    }

    /// This method sends each pipeline a message, and returns the answers of those that have not ended.
    async fn ask_pipelines<T>(&self, message: fn(oneshot::Sender<T>) -> PipelineMessage) -> Vec<T> {
        let mut answers = Vec::new();
        for child in self.pipelines.values() {
            let (reply, answer) = oneshot::channel();
            let _ = child.supervisor.cast(message(reply));
            // A message that is sent just as its actor ends may stay in the mailbox, and its reply with it.
            answers.push(async move {
                tokio::select! {
                    biased;
                    answer = answer => answer.ok(),
                    _ = child.supervisor.wait(None) => None,
                }
            });
        }
        join_all(answers).await.into_iter().flatten().collect()
    }

    async fn report(&mut self) {
        if let Some((_, timer)) = self.next_report.take() {
            timer.abort();
        }
        let tasks: Vec<_> = self
            .ask_pipelines(PipelineMessage::Report)
            .await
            .into_iter()
            .flatten()
            .collect();
        self.node.meter.update(tasks.iter().map(|(_, status)| status.load));
        let is_starting = tasks
            .iter()
            .any(|(_, status)| status.report.state == TaskState::Starting);
        let is_watched = self.overview.receiver_count() > 0 && tasks.len() < 100;
        let every = if is_starting || is_watched {
            REPORT_SOON
        } else {
            REPORT_EVERY
        };
        // A report costs something for each task, so a full node makes them less often.
        let slowdown = (1 + tasks.len() as u32 / 500).min(3);
        let expected = self
            .assignments
            .pipelines
            .values()
            .map(|pipeline| pipeline.shard_count)
            .sum();
        self.overview.send_replace(Overview { expected, tasks });
        self.report_within(every * slowdown);
    }

    fn report_within(&mut self, delay: Duration) {
        let delay = delay.max((PAUSE_PER_TASK * self.assignments.tasks.len() as u32).min(LONGEST_PAUSE));
        let due = Instant::now() + delay;
        if let Some((_, later)) = self.next_report.take_if(|(planned, _)| *planned > due) {
            later.abort();
        }
        if self.next_report.is_none() {
            let timer = self.myself.send_after(delay, || NodeMessage::Report);
            self.next_report = Some((due, timer.abort_handle()));
        }
    }

    fn begin_shutdown(&mut self, reply: oneshot::Sender<NodeExit>) {
        self.phase = Phase::ShuttingDown(reply);
        for child in self.pipelines.values() {
            let _ = child.supervisor.cast(PipelineMessage::ShutDown);
        }
        self.myself.send_after(SHUTDOWN_GRACE, || NodeMessage::ShutdownTimedOut);
    }

    async fn end_if_shut_down(&mut self) {
        if !matches!(self.phase, Phase::ShuttingDown(_)) {
            return;
        }
        if self.pipelines.is_empty() {
            self.end(NodeExit::Drained).await;
        } else if self.latest_assignments().session != self.assignments.session {
            self.end(NodeExit::LeaseLost).await;
        }
    }

    /// The tasks that remain are left to end with the process, since dropping a sink that does not answer may block.
    async fn end(&mut self, exit: NodeExit) {
        if let Phase::ShuttingDown(reply) = std::mem::replace(&mut self.phase, Phase::Ended) {
            self.ask_pipelines(PipelineMessage::Leave).await;
            let _ = reply.send(exit);
        }
    }
}

fn build_pipeline(node: &Node, session: &SessionId, assigned: &AssignedPipeline) -> Result<SharedPipeline, Error> {
    let unreadable = |cause| {
        Error::new(
            ErrorKind::NewerFormat,
            cause,
            "Run the same release of Tailrace on every node.",
        )
    };
    let config = Pipeline::parse(node.registry, &Document(&assigned.definition)).map_err(unreadable)?;
    config.columns.aliases.mark_recorded(&assigned.former_names);
    let cluster = ClusterClient {
        worker: node.worker.clone(),
        pipeline: config.name.clone(),
        session: session.clone(),
        writer: if node.only.is_some() {
            RUN_WRITER.to_owned()
        } else {
            session.to_string()
        },
    };
    SharedPipeline::new(config, cluster.into_services(), node.resources.clone())
}

async fn drain_after_panic(sink: Arc<dyn Sink>, tasks: WaitGroup) -> Result<(), Infallible> {
    tokio::time::sleep(PAUSE_AFTER_PANIC).await;
    tasks.wait().await;
    sink.drain().await;
    Ok(())
}
