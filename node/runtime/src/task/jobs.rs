//! Each attempt of a task runs these two jobs.

use std::sync::Arc;

use tailrace_change::Result;
use tailrace_connector::{BatchSender, PendingBatch, Scans};
use tailrace_repair::Stage;
use tokio::sync::{mpsc, oneshot};

use super::{Task, history, start, succession};

/// This function reads the source from where apply says. It may be killed at any point, since a position counts only
/// once it is sent.
pub async fn capture(task: Arc<Task>, sender: BatchSender, start: oneshot::Receiver<Option<String>>) -> Result<()> {
    if let Ok(position) = start.await {
        task.source.capture(position.as_deref(), &sender).await?;
    }
    Ok(())
}

/// This function opens the sink, tells capture where to start, and passes its batches through the repair stage until it
/// is gone.
pub async fn apply(
    task: Arc<Task>,
    mut batches: mpsc::Receiver<PendingBatch>,
    scans: Arc<Scans>,
    start: oneshot::Sender<Option<String>>,
) -> Result<()> {
    let outcome = write_batches(&task, &mut batches, scans, start).await;
    if let Err(error) = &outcome {
        // The channel is still open, so this becomes the attempt's cause, and not what capture makes of its closing.
        task.health.record_error(error.clone());
    }
    outcome
}

async fn write_batches(
    task: &Task,
    batches: &mut mpsc::Receiver<PendingBatch>,
    scans: Arc<Scans>,
    mut start: oneshot::Sender<Option<String>>,
) -> Result<()> {
    let (stage, position) = tokio::select! {
        opened = open(task, scans) => opened?,
        () = start.closed() => return Ok(()),
    };
    // Without capture the channel is closed, and the stage ends at once.
    let _ = start.send(position);
    tokio::select! {
        ended = stage.run(batches) => ended,
        never = history::keep_recorded(task) => match never {},
        reason = succession::watch(task) => Err(reason),
    }
}

/// This function returns the stage over the opened sink, and the position from which capture goes on.
async fn open(task: &Task, scans: Arc<Scans>) -> Result<(Stage, Option<String>)> {
    let progress = &task.context.progress;
    succession::require_predecessors_stopped(task)?;
    let (mut writer, stored) = task.sink.open(task.token(), progress.clone()).await?;
    if Box::pin(succession::give_if_due(task, &mut *writer, stored.as_deref())).await? {
        drop(writer);
        // The cluster stops the task, or starts it anew.
        return std::future::pending().await;
    }
    let inherited = Box::pin(succession::inherit(task, &mut *writer, stored.as_deref())).await?;
    let is_own = inherited.is_none();
    let mut resumed = start::resume(task, inherited.or(stored), is_own, writer.key_layout().is_some()).await?;
    let position = resumed.position.clone();
    progress.resumed_from(position.as_deref().map(Into::into), resumed.checkpointer.statuses());
    let stage = Stage::start(task.repair.clone(), writer, resumed, scans).await?;
    Ok((stage, position))
}
