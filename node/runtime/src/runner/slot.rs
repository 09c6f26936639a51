use std::sync::Arc;
use std::time::Instant;

use ractor::{Actor, ActorRef, SpawnErr};
use tailrace_connector::{TaskContext, TaskSettings};
use tailrace_coordinator::{Assignment, Assignments, SessionId, TaskKey};
use tailrace_repair::{RepairMode, Setup};
use tokio::sync::watch;

use super::{Node, RunningPipeline};
use crate::meters::Meters;
use crate::task::{Control, Health, Record, Reporter, Status, Supervisor, Task};

/// What a task was started with; a change to any of it means a new task.
pub struct Identity {
    pub session: SessionId,
    epoch: u64,
    fingerprint: String,
    restarts: u64,
    reset: Option<String>,
}

impl Identity {
    /// `None` if the task should not run here.
    pub fn assigned(assignments: &Assignments, key: &TaskKey) -> Option<Self> {
        let assignment = assignments.tasks.get(key).filter(|assignment| !assignment.stop)?;
        Some(Self {
            session: assignments.session.clone()?,
            epoch: assignment.epoch,
            fingerprint: assignments.pipelines.get(&key.pipeline)?.fingerprint.clone(),
            restarts: assignment.restarts,
            reset: assignment.reset.as_ref().map(|reset| reset.id.clone()),
        })
    }

    /// A reset leaves the assignment once it is used, which changes nothing.
    pub fn goes_on_as(&self, now: &Self) -> bool {
        (&self.session, self.epoch, &self.fingerprint, self.restarts)
            == (&now.session, now.epoch, &now.fingerprint, now.restarts)
            && (now.reset.is_none() || now.reset == self.reset)
    }
}

/// The runner's hold on one task.
pub struct Slot {
    pub identity: Identity,
    task: Arc<Task>,
    /// Until it has been told to stop.
    supervisor: Option<ActorRef<Control>>,
    stopping_since: Option<Instant>,
    has_left: bool,
    task_settings: watch::Sender<TaskSettings>,
    reporter: Reporter,
    meters: Meters,
}

impl Slot {
    /// Returns also a future that yields the key once the task has ended.
    pub async fn start(
        node: &Node,
        pipeline: &RunningPipeline,
        key: &TaskKey,
        assignment: &Assignment,
        identity: Identity,
    ) -> Result<(Self, impl Future<Output = TaskKey> + use<>), SpawnErr> {
        let task_settings = watch::Sender::new(task_settings(assignment, node.worker.format()));
        let context = TaskContext {
            task_settings: task_settings.subscribe(),
            requirements: pipeline.config.requirements(),
            follows_cascades: pipeline.config.repair == RepairMode::Auto,
            schema_provider: pipeline.sink.schema_provider(),
            progress: Arc::default(),
            memory: node.budget.share(),
            throttles: [Arc::default(), pipeline.throttle.clone()],
            connecting: node.connecting.clone(),
            spill_dir: node.spill_dir.clone(),
        };
        context.throttles[0].set(pipeline.config.limits.for_shard(&key.shard));
        context.progress.set_settings(&identity.fingerprint);
        let (context, source) = (Arc::new(context), pipeline.config.source.build(&key.shard));
        let repair = Setup {
            shard: key.shard.clone(),
            mode: pipeline.config.repair,
            columns: pipeline.config.columns.clone(),
            source: source.clone(),
            task: context.clone(),
            passes: pipeline.passes.clone(),
        };
        let task = Arc::new(Task {
            repair: Arc::new(repair),
            key: key.clone(),
            epoch: assignment.epoch,
            record: Record::new(node.worker.clone(), assignment),
            writer: pipeline.writer.clone(),
            row_settings: pipeline.row_settings.clone(),
            source,
            sink: pipeline.sink.clone(),
            context,
            health: Health::default(),
        });
        let (supervisor, ended) = Actor::spawn(None, Supervisor, task.clone()).await?;
        task.span().in_scope(|| tracing::info!(epoch = task.epoch, "taking the task"));
        let (reporter, meters) = (Reporter::new(task.clone()), Meters::new(key, &node.zone));
        let slot = Self {
            identity,
            task: task.clone(),
            supervisor: Some(supervisor),
            stopping_since: None,
            has_left: false,
            task_settings,
            reporter,
            meters,
        };
        Ok((slot, async move {
            let _ = ended.await;
            task.key.clone()
        }))
    }

    pub fn direct(&self, assignment: &Assignment, pipeline: &RunningPipeline) {
        // This runs for every task whenever any assignment changes, so it must not wake them all.
        self.task_settings.send_if_modified(|known| {
            let mut latest = task_settings(assignment, known.format);
            // A request leaves the assignment once it is used, and a source would take that for a change.
            latest.copies = known.copies.clone().into_iter().chain(latest.copies).collect();
            std::mem::replace(known, latest) != *known
        });
        self.task.context.throttles[0].set(pipeline.config.limits.for_shard(&self.task.key.shard));
    }

    pub fn stop(&mut self) {
        if let Some(supervisor) = self.supervisor.take() {
            // If it cannot be told, it has ended.
            let _ = supervisor.cast(Control::Stop);
            self.stopping_since = Some(Instant::now());
            self.task.span().in_scope(|| tracing::info!(epoch = self.task.epoch, "stopping the task"));
        }
    }

    /// Logs the end of this node's ownership, once. The chaos suite reads this line, and the two before it.
    pub fn leave(&mut self) {
        if !std::mem::replace(&mut self.has_left, true) {
            let stop_ms = self.stopping_since.map_or(0, |since| since.elapsed().as_millis());
            self.task.span().in_scope(|| tracing::info!(epoch = self.task.epoch, stop_ms, "leaving the task"));
        }
    }

    pub fn report(&mut self, node: &Node) -> Status {
        let format = node.worker.format();
        self.task_settings.send_if_modified(|known| std::mem::replace(&mut known.format, format) != format);
        let status = self.reporter.status();
        node.worker.report(&self.task.key, self.task.epoch, status.report.clone());
        self.meters.update(&status, self.task.context.memory.held());
        status
    }
}

fn task_settings(assignment: &Assignment, format: u32) -> TaskSettings {
    TaskSettings {
        hosts: assignment.shard.hosts.clone(),
        copies: assignment.copies.clone(),
        accepts: assignment.accepts.clone(),
        format,
    }
}
