//! A task hands its checkpoint over to the shards that replace it, or takes over from those that it replaces. The
//! coordinator's state says which, and argues why each change is then sent once.
//!
//! A checkpoint names its key space and its filter. So after a crash a task can tell from its own checkpoint whether it
//! has taken over, whatever the cluster has heard.

mod giving;
mod stray_writes;
mod taking;

use std::time::Duration;

pub(super) use giving::give_if_due;
use tailrace_change::Error;
use tailrace_connector::SuccessionSource;
use tailrace_coordinator::{CheckpointRecord, HandoverStep};
pub(super) use taking::{check_rows, inherit, require_predecessors_stopped};

use super::Task;

const LOOK_AGAIN: Duration = Duration::from_millis(250);

/// This function runs beside an attempt, and returns the reason for which that must end.
pub(super) async fn watch(task: &Task) -> Error {
    let Some(source) = task.source.succession() else {
        return std::future::pending().await;
    };
    if task.succession.hands_over {
        return giving::once_possible(task, source).await;
    }
    task.context.progress.end_warning(giving::POSTPONED);
    if task.succession.is_taking_over() {
        taking::record_once_stored(task).await;
    }
    stray_writes::watch(task, source).await
}

fn source_of(task: &Task) -> tailrace_change::Result<&dyn SuccessionSource> {
    let unsupported = || {
        Error::of(
            tailrace_change::ErrorKind::Unsupported,
            "its source has no splits or merges",
        )
    };
    task.source.succession().ok_or_else(unsupported)
}

async fn record(task: &Task, sink: String, step: HandoverStep) -> tailrace_change::Result<()> {
    let record = CheckpointRecord {
        sink,
        handover: Some(step),
        ..CheckpointRecord::default()
    };
    task.history.recorder.record_progress(&task.token(), record).await
}
