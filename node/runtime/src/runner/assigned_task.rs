//! The node's ownership of a task shows in the log, in reports and in metrics. The chaos suite reads the three lines
//! that are logged here.

use std::time::Instant;

use ractor::ActorCell;
use tailrace_change::Result;
use tailrace_coordinator::{Assignment, TaskKey};

use super::Node;
use super::assignment::TaskIdentity;
use crate::inspection::Registration;
use crate::meters::Meters;
use crate::task::{SharedPipeline, TaskHandle, TaskStatus};

pub struct AssignedTask {
    pub identity: TaskIdentity,
    pub handle: TaskHandle,
    stopping_since: Option<Instant>,
    has_left: bool,
    _registration: Registration,
    meters: Meters,
}

impl AssignedTask {
    pub async fn start(
        parent: ActorCell,
        node: &Node,
        pipeline: &SharedPipeline,
        (key, assignment): (&TaskKey, &Assignment),
        identity: TaskIdentity,
    ) -> Result<Self> {
        let handle =
            TaskHandle::start_under(Some(parent), pipeline, &key.shard, assignment, node.worker.format()).await?;
        handle
            .span()
            .in_scope(|| tracing::info!(epoch = identity.epoch, "taking the task"));
        Ok(Self {
            _registration: node.tasks.register(key, handle.stage_setup()),
            identity,
            handle,
            stopping_since: None,
            has_left: false,
            meters: Meters::new(key, &node.zone),
        })
    }

    pub fn stop(&mut self) {
        if self.stopping_since.is_none() {
            self.handle.request_stop();
            self.stopping_since = Some(Instant::now());
            self.handle
                .span()
                .in_scope(|| tracing::info!(epoch = self.identity.epoch, "stopping the task"));
        }
    }

    /// This method logs the end of this node's ownership, once.
    pub fn leave(&mut self) {
        if !self.has_left {
            self.has_left = true;
            let stop_ms = self.stopping_since.map_or(0, |since| since.elapsed().as_millis());
            self.handle
                .span()
                .in_scope(|| tracing::info!(epoch = self.identity.epoch, stop_ms, "leaving the task"));
        }
    }

    pub async fn recover_from_panic(&mut self, parent: ActorCell) -> Result<()> {
        self.handle.replace_panicked_supervisor(parent).await?;
        if self.stopping_since.is_some() {
            self.handle.request_stop();
        }
        Ok(())
    }

    pub fn report(&mut self, node: &Node, key: &TaskKey) -> TaskStatus {
        self.handle.set_stored_format(node.worker.format());
        let mut status = self.handle.status();
        status.report.cores = (node.meter.cores_of(status.load) * 1e6).round() / 1e6;
        node.worker.report(key, self.identity.epoch, status.report.clone());
        self.meters.update(&status);
        status
    }
}

/// A task also leaves when its pipeline's supervisor panics.
impl Drop for AssignedTask {
    fn drop(&mut self) {
        self.leave();
    }
}
