//! A task runs one pipeline on one shard, as a supervisor over a capture and an apply job.
//!
//! Mailboxes are unbounded, so they carry only control. Batches go from capture to apply through a channel that is
//! bounded in bytes.

mod blockers;
mod handle;
mod health;
mod history;
mod jobs;
mod notices;
mod rate;
mod shared;
mod start;
mod succession;
mod supervisor;
#[cfg(test)]
mod tests;

use std::sync::Arc;

pub use handle::TaskHandle;
use health::Health;
pub use health::TaskStatus;
use history::TaskHistory;
pub use notices::Summary;
pub(crate) use notices::table_states;
pub use shared::SharedPipeline;
use tailrace_change::fill_in_task;
use tailrace_connector::{FencingToken, KeySpace, Sink, Source, TaskContext, WriterIdentity};
use tailrace_coordinator::{Succession, TaskKey};
use tailrace_repair::StageSetup;
use tokio::sync::watch;

use crate::load::CpuTime;
use crate::pipeline::RowSettings;

/// A task's supervisor and jobs share this, and it outlasts their restarts.
struct Task {
    key: TaskKey,
    epoch: u64,
    key_space: KeySpace,
    succession: Succession,
    history: TaskHistory,
    writer: WriterIdentity,
    row_settings: Arc<RowSettings>,
    source: Arc<dyn Source>,
    sink: Arc<dyn Sink>,
    context: Arc<TaskContext>,
    repair: Arc<StageSetup>,
    health: Health,
    cpu: CpuTime,
    jobs: WaitGroup,
    /// The pipeline's sink counts as in use until the task is dropped.
    _uses_sink: WaitGuard,
}

impl Task {
    /// This method returns the span that names the task in the log.
    fn span(&self) -> tracing::Span {
        tracing::info_span!("task", pipeline = %self.key.pipeline, shard = %self.key.shard)
    }

    fn token(&self) -> FencingToken {
        FencingToken {
            key_space: self.key_space.clone(),
            ..FencingToken::new(&self.key.shard, self.epoch)
        }
    }

    /// This method puts the task's names into the commands that a fix advises.
    fn fill_in(&self, fix: &str) -> String {
        fill_in_task(fix, &self.key.pipeline, &self.key.shard)
    }
}

/// A killed actor runs on until its next await, so whoever drains its sink must first wait until it is really gone.
#[derive(Clone, Default)]
pub(crate) struct WaitGroup(watch::Sender<()>);

type WaitGuard = watch::Receiver<()>;

impl WaitGroup {
    fn enter(&self) -> WaitGuard {
        self.0.subscribe()
    }

    /// This method returns once every guard has been dropped.
    pub async fn wait(&self) {
        self.0.closed().await;
    }
}
