//! A predecessor gives its checkpoint away before it writes anything. While no successor could go on from there, it
//! runs as before.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tailrace_change::{Batch, Error, ErrorKind, Result};
use tailrace_connector::{Checkpointer, PendingBatch, SinkWriter, SuccessionSource, TaskSettings};
use tailrace_coordinator::HandoverStep;
use tailrace_filter::ShardFilter;
use tokio::sync::oneshot;

use super::taking::require_fit;
use super::{LOOK_AGAIN, Task, record, source_of};

pub(super) const POSTPONED: &str = "the shard cannot hand over to those that replace it yet, and goes on as before";
const LIST_TABLES_AGAIN: Duration = Duration::from_secs(10);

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
        Some(position) => match require_transferable(task, source_of(task)?, position) {
            // A shard whose server is gone must still hand over. Each successor checks its own filter too.
            Ok(()) => unfit_successor(task).await.unwrap_or_default(),
            Err(obstacle) => Some(obstacle),
        },
    };
    if let Some(Error { cause, fix, .. }) = obstacle {
        if task.context.task_settings.borrow().hosts.is_empty() || metadata.filter != task.succession.filter {
            return Err(Error::new(
                ErrorKind::Config,
                format!("the shard cannot hand over, since {cause}"),
                format!("List it again as it was, without the shards that replace it. {fix}"),
            ));
        }
        warn_of_postponement(task, &cause, &fix);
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

fn warn_of_postponement(task: &Task, cause: &str, fix: &str) {
    let fix = format!("The reason is that {cause}. {fix} Do not cut writes over before it has handed over.");
    let warning = Error::new(ErrorKind::Blocked, POSTPONED, fix);
    task.context.progress.warn(warning);
}

/// This function returns why a successor would fail on this shard's tables. It fails if those cannot be listed.
async fn unfit_successor(task: &Task) -> Result<Option<Error>> {
    let filters = &task.succession.successor_filters;
    if filters.is_empty() || task.context.task_settings.borrow().hosts.is_empty() {
        return Ok(None);
    }
    let tables = task.repair.tables().await?;
    Ok(filters.iter().find_map(|(name, conditions)| {
        let filter = ShardFilter::new(conditions).ok()??;
        let Error { cause, fix, .. } = require_fit(task, &filter, &tables).err()?;
        let cause = format!("shard {name} could not run: {cause}");
        Some(Error::new(ErrorKind::Config, cause, fix))
    }))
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
    let (whole, partial) = (
        task.source.copies_taken(position),
        task.source.partial_copies_taken(position),
    );
    let awaits_copy = awaits_copy(&task.context.task_settings.borrow(), &whole, &partial);
    let may_be_rewound = known.past.is_restored && task.sink.checkpoint_store().is_none();
    if awaits_copy || known.reset.is_some() || known.leaves_log || may_be_rewound {
        let cause = "it has yet to take up a copy, a reset or a restore";
        return Err(Error::new(ErrorKind::Blocked, cause, "Let it run."));
    }
    source.require_transferable(position)
}

/// A request stays with the shard that it was made for, so the position must have taken each.
fn awaits_copy(settings: &TaskSettings, whole: &BTreeMap<String, String>, partial: &BTreeSet<String>) -> bool {
    settings.copies.iter().any(|(table, id)| whole.get(table) != Some(id))
        || settings.partial_copies.keys().any(|id| !partial.contains(id))
}

/// This function ends an attempt that could not hand over, once the next one can.
pub(super) async fn once_possible(task: &Task, source: &dyn SuccessionSource) -> Error {
    let at_start = task.context.progress.read().completed_acks;
    let mut shown = None;
    loop {
        tokio::time::sleep(LOOK_AGAIN).await;
        let stats = task.context.progress.read();
        let position = stats.position.filter(|_| stats.completed_acks > at_start);
        if position.is_none_or(|position| require_transferable(task, source, &position).is_err()) {
            continue;
        }
        match unfit_successor(task).await {
            Ok(None) => {
                let cause = "the shard can now hand over";
                return Error::new(ErrorKind::Interrupted, cause, "It does so by itself.");
            }
            Ok(Some(Error { cause, fix, .. })) if shown.as_ref() != Some(&cause) => {
                task.context.progress.end_warning(POSTPONED);
                warn_of_postponement(task, &cause, &fix);
                shown = Some(cause);
            }
            Ok(Some(_)) => {}
            Err(error) => tracing::debug!("{error}"),
        }
        tokio::time::sleep(LIST_TABLES_AGAIN).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_handover_waits_until_the_position_has_taken_a_partial_copy() {
        let mut settings = TaskSettings::default();
        let request = tailrace_connector::PartialCopy {
            table: "shop.t".into(),
            condition: "id < 5".into(),
        };
        settings.partial_copies.insert("2".into(), request);
        let awaits = |taken: &str| awaits_copy(&settings, &BTreeMap::new(), &[taken.to_owned()].into());
        assert_eq!([awaits("1"), awaits("2")], [true, false]);
    }
}
