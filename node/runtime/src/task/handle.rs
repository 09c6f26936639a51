//! Whoever runs a task starts, steers and stops it through a handle.

use std::sync::Arc;

use ractor::{Actor, ActorCell, ActorId, ActorRef};
use tailrace_change::{Error, ErrorKind, Result};
use tailrace_connector::{KeySpace, Rates, Requirements, TaskContext, TaskSettings};
use tailrace_coordinator::{Assignment, PartialCopy, TaskKey};
use tailrace_filter::{OtherShards, ShardFilter};
use tailrace_repair::{RepairMode, StageSetup};
use tokio::sync::watch;

use super::health::{Health, Reporter, TaskStatus};
use super::supervisor::{Entry, TaskMessage, TaskSupervisor};
use super::{SharedPipeline, Task, TaskHistory, WaitGroup};

/// Dropping the handle kills the task.
pub struct TaskHandle {
    task: Arc<Task>,
    supervisor: ActorRef<TaskMessage>,
    settings: watch::Sender<TaskSettings>,
    reporter: Reporter,
}

impl TaskHandle {
    /// This function starts a task that has no pipeline's supervisor above it. `stored_format` is the one that the
    /// cluster has in use.
    pub async fn start(
        pipeline: &SharedPipeline,
        shard: &str,
        assignment: &Assignment,
        stored_format: u32,
    ) -> Result<Self> {
        Self::start_under(None, pipeline, shard, assignment, stored_format).await
    }

    pub(crate) async fn start_under(
        parent: Option<ActorCell>,
        pipeline: &SharedPipeline,
        shard: &str,
        assignment: &Assignment,
        stored_format: u32,
    ) -> Result<Self> {
        let settings = watch::Sender::new(settings_of(assignment, stored_format));
        let task = Arc::new(Task::new(pipeline, shard, assignment, settings.subscribe())?);
        let supervisor = spawn_supervisor(parent, &task, Entry::Fresh).await?;
        Ok(Self {
            reporter: Reporter::new(task.clone()),
            task,
            supervisor,
            settings,
        })
    }

    pub fn settings(&self) -> TaskSettings {
        self.settings.borrow().clone()
    }

    pub fn update_settings(&self, settings: TaskSettings) {
        self.settings
            .send_if_modified(|known| std::mem::replace(known, settings) != *known);
    }

    pub fn status(&mut self) -> TaskStatus {
        self.reporter.status()
    }

    /// This method returns how many bytes of the node's memory pool the task holds.
    pub fn memory_held(&self) -> usize {
        self.task.context.memory.held()
    }

    /// This method returns once the task has checkpointed what it had read, and the sink has drained.
    pub async fn stop(&mut self) {
        self.request_stop();
        // Only a timeout makes the wait fail.
        let _ = self.supervisor.wait(None).await;
    }

    /// This method returns once capture and apply are gone. The sink may still commit what it has accepted.
    pub async fn kill(&mut self) {
        self.supervisor.kill();
        let _ = self.supervisor.wait(None).await;
        self.task.jobs.wait().await;
    }

    pub(crate) fn request_stop(&self) {
        // A supervisor that cannot be told has ended, and its own supervisor hears of that.
        let _ = self.supervisor.cast(TaskMessage::Stop);
    }

    /// This method takes on the parts of an assignment that change while the task runs. It wakes the task only if one
    /// differs.
    pub(crate) fn follow(&self, assignment: &Assignment, rates: Rates) {
        self.settings.send_if_modified(|known| {
            let mut latest = settings_of(assignment, known.format);
            // A request leaves the assignment once it is used, and a source would take that for a change.
            latest.copies = known.copies.clone().into_iter().chain(latest.copies).collect();
            std::mem::replace(known, latest) != *known
        });
        self.task.context.throttles[0].set(rates);
    }

    pub(crate) fn set_stored_format(&self, format: u32) {
        self.settings
            .send_if_modified(|known| std::mem::replace(&mut known.format, format) != format);
    }

    pub(crate) async fn replace_panicked_supervisor(&mut self, parent: ActorCell) -> Result<()> {
        self.supervisor = spawn_supervisor(Some(parent), &self.task, Entry::AfterPanic).await?;
        Ok(())
    }

    pub(crate) fn stage_setup(&self) -> Arc<StageSetup> {
        self.task.repair.clone()
    }

    pub(crate) fn supervisor_id(&self) -> ActorId {
        self.supervisor.get_id()
    }

    pub(crate) fn span(&self) -> tracing::Span {
        self.task.span()
    }
}

impl Drop for TaskHandle {
    fn drop(&mut self) {
        self.supervisor.kill();
    }
}

fn settings_of(assignment: &Assignment, format: u32) -> TaskSettings {
    let partial_copy =
        |(id, PartialCopy { table, condition })| (id, tailrace_connector::PartialCopy { table, condition });
    TaskSettings {
        hosts: assignment.shard.hosts.clone(),
        copies: assignment.copies.clone(),
        accepts: assignment.accepts.clone(),
        partial_copies: assignment
            .partial_copies
            .clone()
            .into_iter()
            .map(partial_copy)
            .collect(),
        skips: assignment.skips.clone(),
        format,
    }
}

async fn spawn_supervisor(parent: Option<ActorCell>, task: &Arc<Task>, entry: Entry) -> Result<ActorRef<TaskMessage>> {
    let arguments = (task.clone(), entry);
    let spawned = match parent {
        Some(parent) => Actor::spawn_linked(None, TaskSupervisor, arguments, parent).await,
        None => Actor::spawn(None, TaskSupervisor, arguments).await,
    };
    match spawned {
        Ok((supervisor, _)) => Ok(supervisor),
        Err(error) => Err(Error::new(ErrorKind::Internal, error.to_string(), "Restart the node.")),
    }
}

impl Task {
    fn new(
        pipeline: &SharedPipeline,
        shard: &str,
        assignment: &Assignment,
        task_settings: watch::Receiver<TaskSettings>,
    ) -> Result<Self> {
        let config = &pipeline.config;
        let succession = assignment.succession.clone();
        let parse = |filter| ShardFilter::new(filter).map_err(|cause| Error::of(ErrorKind::Config, cause));
        let shard_filter = parse(&succession.filter)?;
        let other_filters = succession.other_filters.iter().filter_map(|it| parse(it).transpose());
        let other_shards = OtherShards {
            filters: other_filters.collect::<Result<_>>()?,
            has_other_key_spaces: succession.has_other_key_spaces,
        };
        let key_space = KeySpace {
            name: succession.key_space.clone().unwrap_or_else(|| shard.to_owned()),
            index: shard_filter.as_ref().map(|_| succession.index.unwrap_or_default()),
        };
        let requirements = match key_space.is_shared() {
            // A truncate would remove the other shards' rows too.
            true => Arc::new(Requirements {
                applies_truncates: false,
                announces_truncates: false,
                ..(*config.requirements).clone()
            }),
            false => config.requirements.clone(),
        };
        let context = Arc::new(TaskContext {
            task_settings,
            requirements,
            cluster: pipeline.cluster.coordinator.identity().cluster,
            is_owner: true,
            is_transient: pipeline.node.has_temporary_data && pipeline.sink.checkpoint_store().is_none(),
            follows_cascades: config.repair == RepairMode::Auto,
            schema_provider: pipeline.sink.schema_provider(),
            progress: Arc::default(),
            memory: pipeline.node.memory.share(),
            throttles: [Arc::default(), pipeline.throttle.clone()],
            connecting: pipeline.node.connecting.clone(),
            spill_dir: pipeline.node.spill_dir.clone(),
        });
        let source = config.source.build(shard);
        context.throttles[0].set(config.limits.for_shard(shard));
        context.progress.set_settings(&pipeline.fingerprint);
        context.progress.acknowledge_to(&source);
        let repair = StageSetup {
            shard: shard.to_owned(),
            key_space: key_space.name.clone(),
            shard_filter: shard_filter.map(Arc::new),
            other_shards: (!succession.hands_over).then(|| Arc::new(other_shards)),
            foreign_write: Default::default(),
            mode: config.repair,
            columns: config.columns.clone(),
            source: source.clone(),
            task: context.clone(),
            format: config.format.clone(),
            shared_reads: pipeline.shared_reads.clone(),
            tap: pipeline.tap.clone(),
        };
        Ok(Self {
            key_space,
            succession,
            key: TaskKey::new(&config.name, shard),
            epoch: assignment.epoch,
            history: TaskHistory::new(pipeline.cluster.recorder.clone(), assignment),
            writer: pipeline.cluster.coordinator.identity(),
            row_settings: pipeline.row_settings.clone(),
            source,
            sink: pipeline.sink.clone(),
            context,
            repair: Arc::new(repair),
            health: Health::default(),
            cpu: Default::default(),
            jobs: WaitGroup::default(),
            _uses_sink: pipeline.tasks.enter(),
        })
    }
}
