//! A predecessor gives its checkpoint away before it writes anything. While no successor could go on from there, it
//! runs as before.

use tailrace_change::{Batch, Error, ErrorKind, Result};
use tailrace_connector::{Checkpointer, PendingBatch, SinkWriter, SuccessionSource};
use tailrace_coordinator::HandoverStep;
use tokio::sync::oneshot;

use super::{LOOK_AGAIN, Task, record, source_of};

pub(super) const POSTPONED: &str = "the shard cannot hand over to those that replace it yet, and goes on as before";

/// This function returns whether the task has handed over. Its sink must be open, so that `stored` is final.
pub async fn give_if_due(task: &Task, writer: &mut dyn SinkWriter, stored: Option<&str>) -> Result<bool> {
    if !task.succession.hands_over {
        return Ok(false);
    }
    let sink = task.sink.identity(&task.key.shard).await?;
    let known = task.history.known(task.context.progress.read().completed_acks);
    // The usual start explains a checkpoint that is damaged or lost, and takes the reset that mends it.
    let Ok(read) = Checkpointer::resume(stored, None) else {
        return Ok(false);
    };
    let metadata = read.checkpointer.metadata();
    let position = read.position.as_deref();
    let position = position.filter(|_| metadata.sink.as_ref().is_none_or(|it| *it == sink));
    let obstacle = match position {
        None if known.reset.is_some() || known.past.sink.as_ref() == Some(&sink) => return Ok(false),
        None => None,
        Some(position) => require_transferable(task, source_of(task)?, position).err(),
    };
    if let Some(Error { cause, fix, .. }) = obstacle {
        if task.context.task_settings.borrow().hosts.is_empty() || metadata.filter != task.succession.filter {
            return Err(Error::new(
                ErrorKind::Config,
                format!("the shard cannot hand over, since {cause}"),
                format!("List it again as it was, without the shards that replace it. {fix}"),
            ));
        }
        let fix = format!("The reason is that {cause}. {fix} Do not cut writes over before it has handed over.");
        task.context
            .progress
            .warn(Error::new(ErrorKind::Blocked, POSTPONED, fix));
        return Ok(false);
    }
    let step = HandoverStep::Gave {
        generation: task.succession.generation,
        checkpoint: position.and(stored).map(String::from),
    };
    if let Some(position) = position
        && task.succession.leaves
        && task.sink.checkpoint_store().is_some()
        && !metadata.is_replaced
    {
        mark_replaced(task, writer, read.checkpointer, position).await?;
    }
    record(task, sink, step).await?;
    tracing::info!("the shard has handed its checkpoint over");
    Ok(true)
}

/// A checkpoint in the sink outlasts the cluster's state, and an earlier list of shards may come back with a backup.
async fn mark_replaced(
    task: &Task,
    writer: &mut dyn SinkWriter,
    mut checkpointer: Checkpointer,
    position: &str,
) -> Result<()> {
    let context = &task.context;
    writer.attach(task.source.clone(), context.clone());
    checkpointer.restore_warnings(&context.progress);
    checkpointer.metadata_mut().is_replaced = true;
    let memory = context.memory.reserve_nothing();
    let mut ack = context.progress.issue(0, 0, position.into(), false, memory);
    let (durable, is_durable) = oneshot::channel();
    ack.skip_source();
    ack.notify_when_durable(durable);
    let batch = Batch::default();
    writer.write(PendingBatch { batch, ack }, &mut checkpointer).await?;
    writer.flush(&mut checkpointer).await?;
    tokio::select! {
        error = writer.failed() => Err(error),
        outcome = is_durable => outcome.map_err(|_| Error::of(ErrorKind::Interrupted, "the sink has stopped")),
    }
}

fn require_transferable(task: &Task, source: &dyn SuccessionSource, position: &str) -> Result<()> {
    let known = task.history.known(task.context.progress.read().completed_acks);
    let taken = task.source.copies_taken(position);
    let copies = task.context.task_settings.borrow().copies.clone();
    let awaits_copy = copies.iter().any(|(table, id)| taken.get(table) != Some(id));
    let may_be_rewound = known.past.is_restored && task.sink.checkpoint_store().is_none();
    if awaits_copy || known.reset.is_some() || known.leaves_log || may_be_rewound {
        let cause = "it has yet to take up a copy, a reset or a restore";
        return Err(Error::new(ErrorKind::Blocked, cause, "Let it run."));
    }
    source.require_transferable(position)
}

/// This function ends an attempt that could not hand over, once the next one can.
pub(super) async fn once_possible(task: &Task, source: &dyn SuccessionSource) -> Error {
    let at_start = task.context.progress.read().completed_acks;
    loop {
        tokio::time::sleep(LOOK_AGAIN).await;
        let stats = task.context.progress.read();
        let position = stats.position.filter(|_| stats.completed_acks > at_start);
        if position.is_some_and(|position| require_transferable(task, source, &position).is_ok()) {
            return Error::new(
                ErrorKind::Interrupted,
                "the shard can now hand over",
                "It does so by itself.",
            );
        }
    }
}
