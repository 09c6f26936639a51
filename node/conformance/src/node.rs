//! A node runs the task on a tokio runtime of its own, so that a kill also ends all that its source and sink spawned.

use std::sync::Arc;
use std::time::Duration;

use tailrace_connector::MemoryPool;
use tailrace_coordinator::{Assignment, Shard};
use tailrace_runtime::{NodeResources, Pipeline, SharedPipeline, TaskHandle, TaskStatus};
use tempfile::TempDir;
use tokio::runtime::{Builder, Runtime};
use tokio::sync::Semaphore;

use crate::cluster::Session;
use crate::harness::DEADLINE;

const STORED_FORMAT: u32 = 2;
/// A kill waits at most this long for threads that are in a blocking call.
const SHUTDOWN: Duration = Duration::from_secs(10);

/// Dropping a node kills it.
pub struct Node {
    session: Arc<Session>,
    /// Only the drop takes it.
    running: Option<Running>,
    /// The task has been seen to hold this many bytes of its quota.
    pub peak_memory: usize,
    _spill_dir: TempDir,
}

struct Running {
    runtime: Runtime,
    pipeline: SharedPipeline,
    task: TaskHandle,
}

/// Repair blocks in place, which needs a runtime with workers.
pub fn new_runtime() -> Runtime {
    Builder::new_multi_thread()
        .worker_threads(2)
        .enable_all()
        .build()
        .expect("a runtime starts")
}

impl Node {
    pub fn start(pipeline: Pipeline, session: Arc<Session>, shard: Shard, memory: usize) -> Self {
        let spill_dir = TempDir::new().expect("a temporary folder is made");
        let resources = NodeResources {
            memory: MemoryPool::new(memory),
            connecting: Arc::new(Semaphore::new(1)),
            spill_dir: spill_dir.path().to_owned(),
            has_temporary_data: false,
        };
        let token = &session.token;
        let assignment = Assignment {
            epoch: token.epoch,
            shard,
            past: session.history(),
            ..Assignment::default()
        };
        let runtime = new_runtime();
        let (pipeline, task) = runtime.block_on(async {
            let pipeline = SharedPipeline::new(pipeline, session.services(), resources).expect("the sink is built");
            let task = TaskHandle::start(&pipeline, &token.shard, &assignment, STORED_FORMAT).await;
            (pipeline, task.expect("the task starts"))
        });
        Self {
            session,
            running: Some(Running {
                runtime,
                pipeline,
                task,
            }),
            peak_memory: 0,
            _spill_dir: spill_dir,
        }
    }

    pub fn status(&mut self) -> TaskStatus {
        let Running { runtime, task, .. } = self.running.as_mut().expect("the node runs");
        let _context = runtime.enter();
        self.peak_memory = self.peak_memory.max(task.memory_held());
        task.status()
    }

    /// This method lets the task checkpoint what it has read, and returns its last status.
    pub fn stop(mut self) -> TaskStatus {
        let Running { runtime, task, .. } = self.running.as_mut().expect("the node runs");
        let stopped = runtime.block_on(async { tokio::time::timeout(DEADLINE, task.stop()).await });
        stopped.expect("the task stops, once its sink has drained");
        self.status()
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        // A sink's own threads outlive the runtime, and must find that they may commit no more.
        self.session.lose_lease();
        let Some(Running {
            runtime,
            pipeline,
            task,
        }) = self.running.take()
        else {
            return;
        };
        let handle = runtime.handle().clone();
        runtime.shutdown_timeout(SHUTDOWN);
        // Whatever these spawn as they go finds the runtime closed, and never runs.
        let _context = handle.enter();
        drop((task, pipeline));
    }
}
