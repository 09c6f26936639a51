//! The upper two levels of the supervision tree keep the tasks on this node equal to those that are assigned to it.
//!
//! The [node](node)'s supervisor has one child for each [pipeline](pipeline), and gives it that pipeline's part of the
//! assignments. A change wakes only the pipelines that it concerns, and of their tasks only those that it concerns.

mod assigned_task;
mod assignment;
mod node;
mod pipeline;

use std::sync::Arc;

use node::{NodeMessage, NodeSupervisor};
use ractor::{Actor, ActorRef};
use tailrace_change::Error;
use tailrace_connector::Registry;
use tailrace_coordinator::{TaskKey, TaskReport, TaskState, Worker};
use tokio::sync::{oneshot, watch};

use crate::inspection::LocalTasks;
use crate::load::NodeMeter;
use crate::policy::NodeExit;
use crate::services::NodeResources;
use crate::task::TaskStatus;

/// All supervisors on a node share this.
pub struct Node {
    pub registry: &'static Registry,
    pub worker: Worker,
    pub zone: String,
    pub resources: NodeResources,
    /// `run` gives the definition of its one pipeline, since its data folder may assign an older one for a moment.
    pub only: Option<String>,
    pub meter: NodeMeter,
    pub tasks: Arc<LocalTasks>,
}

impl Node {
    fn may_run(&self, definition: &str) -> bool {
        self.only.as_ref().is_none_or(|only| only == definition)
    }

    fn report_failure(&self, key: &TaskKey, epoch: u64, error: &Error) {
        let problem = format!("this node cannot run the pipeline: {error}");
        tracing::error!("{key}: {problem}");
        let report = TaskReport {
            state: TaskState::Failed,
            problem: Some(problem),
            fix: Some(error.fix.clone()),
            error_kind: Some(error.kind.name()),
            ..TaskReport::default()
        };
        self.worker.report(key, epoch, report);
    }
}

#[derive(Default)]
pub struct Overview {
    /// The pipelines here have this many tasks in all.
    pub expected: usize,
    pub tasks: Vec<(TaskKey, TaskStatus)>,
}

pub struct Runner {
    node: Arc<Node>,
    overview: watch::Sender<Overview>,
}

impl Runner {
    pub fn new(node: Node) -> Self {
        Self {
            node: Arc::new(node),
            overview: watch::Sender::default(),
        }
    }

    pub fn overview(&self) -> watch::Receiver<Overview> {
        self.overview.subscribe()
    }

    /// This method follows the assignments until `stop` resolves, and then stops every task at a checkpoint. After any
    /// exit but [`NodeExit::Drained`], a task may still be running.
    pub async fn run<T>(self, stop: impl Future<Output = T>) -> anyhow::Result<(T, NodeExit)> {
        let (supervisor, _) = Actor::spawn(None, NodeSupervisor, (self.node, self.overview)).await?;
        let outcome = stop.await;
        let exit = shut_down(&supervisor).await;
        let why = match exit {
            NodeExit::Drained => return Ok((outcome, exit)),
            NodeExit::LeaseLost => "the lease ran out",
            NodeExit::SinkSilent => "the sink is not answering",
            NodeExit::Panicked => "the node's supervisor has panicked",
        };
        tracing::warn!("no last checkpoints, since {why}; the next start goes on from the ones before");
        Ok((outcome, exit))
    }
}

async fn shut_down(supervisor: &ActorRef<NodeMessage>) -> NodeExit {
    let (reply, exit) = oneshot::channel();
    // A supervisor that is gone drops the reply.
    let _ = supervisor.cast(NodeMessage::ShutDown(reply));
    exit.await.unwrap_or(NodeExit::Panicked)
}
