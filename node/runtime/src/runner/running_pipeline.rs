use std::sync::Arc;

use tailrace_connector::{CoordinatorClient, Sink, Throttle, WriterIdentity};

use tailrace_change::{Error, Result};
use tailrace_coordinator::{AssignedPipeline, Assignments, SessionId, TaskKey};
use tailrace_repair::Passes;
use tokio::task::JoinHandle;

use super::Node;
use crate::coordinator::{ClusterClient, RUN_WRITER};
use crate::pipeline::{Document, Pipeline, RowSettings};

/// What one pipeline's tasks on this node share.
pub struct RunningPipeline {
    pub config: Pipeline,
    pub row_settings: Arc<RowSettings>,
    pub writer: WriterIdentity,
    pub sink: Arc<dyn Sink>,
    /// A sink that cannot be read back has none.
    pub passes: Option<Arc<Passes>>,
    pub throttle: Arc<Throttle>,
    session: SessionId,
    assigned: Arc<AssignedPipeline>,
    fencing: Option<JoinHandle<()>>,
}

impl RunningPipeline {
    pub fn new(node: &Node, session: &SessionId, assigned: &Arc<AssignedPipeline>) -> Result<Self> {
        let unreadable = |cause| Error::lasting(cause, "Run the same release of Tailrace on every node.");
        let config = Pipeline::parse(&Document(&assigned.definition)).map_err(unreadable)?;
        config.columns.aliases.note_recorded(&assigned.former_names);
        let writer = if node.only.is_some() { RUN_WRITER.to_owned() } else { session.to_string() };
        let coordinator = ClusterClient {
            worker: node.worker.clone(),
            pipeline: config.name.clone(),
            session: session.clone(),
            writer,
        };
        let row_settings = RowSettings::of(&Document(&assigned.definition)).map_err(unreadable)?.into();
        let (writer, coordinator) = (coordinator.identity(), Arc::new(coordinator));
        let sink = config.build_sink(coordinator.clone(), node.spill_dir.clone())?;
        let reader = config.reader(coordinator, node.spill_dir.clone())?;
        Ok(Self {
            passes: reader.map(|reader| Passes::new(&config.name, reader, node.spill_dir.clone())),
            config,
            row_settings,
            writer,
            sink,
            throttle: Arc::default(),
            session: session.clone(),
            assigned: assigned.clone(),
            fencing: None,
        })
    }

    pub fn is_current(&self, assignments: &Assignments) -> bool {
        let assigned = assignments.pipelines.get(&self.config.name);
        assignments.session.as_ref() == Some(&self.session)
            && assigned.is_some_and(|assigned| assigned.fingerprint == self.assigned.fingerprint)
    }

    /// Takes on what can change without a restart.
    pub fn follow(&mut self, assignments: &Assignments) {
        let name = self.config.name.clone();
        let Some(assigned) = assignments.pipelines.get(&name).filter(|_| self.is_current(assignments)) else { return };
        let is_edited = assigned.definition != self.assigned.definition;
        if is_edited {
            match Pipeline::parse(&Document(&assigned.definition)) {
                Ok(config) => self.config = config,
                Err(cause) => tracing::error!("pipeline {name}: this node keeps the earlier limits, since {cause}"),
            }
        }
        if is_edited || assigned.former_names.len() != self.assigned.former_names.len() {
            self.config.columns.aliases.note_recorded(&assigned.former_names);
        }
        self.assigned = assigned.clone();
        let from_first = assignments.tasks.range(TaskKey { pipeline: name.clone(), shard: String::new() }..);
        let tasks_here = from_first.take_while(|(key, _)| key.pipeline == name).count();
        self.throttle.set(self.config.limits.for_node(tasks_here, assigned.shard_count));
        self.fence_if_needed(assignments);
    }

    /// A lost node's open transaction holds readers back, even if none of its tasks comes here.
    pub fn fence_if_needed(&mut self, assignments: &Assignments) {
        if self.is_current(assignments)
            && !self.assigned.unfenced.is_empty()
            && self.fencing.as_ref().is_none_or(JoinHandle::is_finished)
        {
            let (sink, name) = (self.sink.clone(), self.config.name.clone());
            self.fencing = Some(tokio::spawn(async move {
                if let Err(error) = sink.fence().await {
                    tracing::warn!("pipeline {name}: a former writer is not yet fenced: {error}. {}", error.fix);
                    tokio::time::sleep(std::time::Duration::from_secs(10)).await;
                }
            }));
        }
    }
}
