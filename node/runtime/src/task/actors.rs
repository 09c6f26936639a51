//! The two halves of a task. Each gets one message, which is its whole job for one attempt.

use std::sync::Arc;

use ractor::{Actor, ActorProcessingErr, ActorRef};
use tailrace_change::Result;
use tailrace_connector::{BatchSender, FencingToken, PendingBatch, Scans};
use tailrace_repair::Stage;
use tailrace_supervision::contained;
use tokio::sync::{mpsc, oneshot};
use tracing::Instrument;

use super::Task;

/// Reads the source. It may be killed at any point, since positions count only once they are sent.
pub struct Capture;

impl Actor for Capture {
    /// The outlet, and where to start.
    type Msg = (BatchSender, oneshot::Receiver<Option<String>>);
    type State = Arc<Task>;
    type Arguments = Arc<Task>;

    async fn pre_start(&self, _: ActorRef<Self::Msg>, task: Arc<Task>) -> Result<Arc<Task>, ActorProcessingErr> {
        Ok(task)
    }

    async fn handle(
        &self,
        myself: ActorRef<Self::Msg>,
        (sender, start): Self::Msg,
        task: &mut Arc<Task>,
    ) -> Result<(), ActorProcessingErr> {
        if let Ok(position) = start.await {
            contained(task.source.capture(position.as_deref(), &sender)).instrument(task.span()).await?;
        }
        myself.stop(None);
        Ok(())
    }
}

/// Opens the sink, tells capture where to start, and passes what it sends through the repair stage until it is gone.
pub struct Apply;

impl Actor for Apply {
    type Msg = (mpsc::Receiver<PendingBatch>, Arc<Scans>, oneshot::Sender<Option<String>>);
    type State = Arc<Task>;
    type Arguments = Arc<Task>;

    async fn pre_start(&self, _: ActorRef<Self::Msg>, task: Arc<Task>) -> Result<Arc<Task>, ActorProcessingErr> {
        Ok(task)
    }

    async fn handle(
        &self,
        myself: ActorRef<Self::Msg>,
        (mut batches, scans, start): Self::Msg,
        task: &mut Arc<Task>,
    ) -> Result<(), ActorProcessingErr> {
        if let Err(error) = contained(apply(task, &mut batches, scans, start)).instrument(task.span()).await {
            // Noted before the channel closes, so that this is the cause given and not what capture makes of it.
            task.health.note(error);
        }
        myself.stop(None);
        Ok(())
    }
}

async fn apply(
    task: &Task,
    batches: &mut mpsc::Receiver<PendingBatch>,
    scans: Arc<Scans>,
    mut start: oneshot::Sender<Option<String>>,
) -> Result<()> {
    let opening = async {
        let claim = FencingToken { shard: task.key.shard.clone(), epoch: task.epoch };
        let (writer, stored) = task.sink.open(claim, task.context.progress.clone()).await?;
        let mut resumed = super::start::resume(task, stored, writer.key_layout().is_some()).await?;
        let position = resumed.position.clone();
        task.context.progress.resumed_from(position.as_deref().map(Into::into), resumed.checkpointer.statuses());
        Stage::start(task.repair.clone(), writer, resumed, scans).await.map(|stage| (stage, position))
    };
    let (stage, position) = tokio::select! {
        opened = opening => opened?,
        () = start.closed() => return Ok(()),
    };
    let _ = start.send(position);
    tokio::select! {
        ended = stage.run(batches) => ended,
        never = super::record::keep(task) => match never {},
    }
}
