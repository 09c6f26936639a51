//! A successor starts from its predecessors' checkpoints, as if it had written them.

use std::sync::Arc;

use tailrace_change::{Cause, Error, ErrorKind, Result, TableSchema};
use tailrace_connector::{CheckpointMetadata, Checkpointer, Inherited, SinkWriter};
use tailrace_coordinator::{Handover, HandoverStep};
use tailrace_filter::ShardFilter;

use super::{LOOK_AGAIN, Task, record, source_of};

pub fn require_predecessors_stopped(task: &Task) -> Result<()> {
    match task.succession.awaited().next() {
        Some(name) if !task.succession.hands_over => Err(Error::new(
            ErrorKind::Blocked,
            format!("it waits for shard {name} to hand over"),
            "It starts by itself. If that takes long, `tailrace tasks PIPELINE` shows why.",
        )),
        _ => Ok(()),
    }
}

fn key_space_of<'a>(metadata: &'a CheckpointMetadata, shard: &'a str) -> &'a str {
    metadata.key_space.as_deref().unwrap_or(shard)
}

fn unprovable(cause: String) -> Error {
    let fix = "Start the shard with `tailrace copy PIPELINE --shard SHARD`, which copies its rows again.";
    Error::new(ErrorKind::Config, cause, fix)
}

/// This function returns the checkpoint from which the task goes on in place of `stored`, if it has yet to take over.
pub async fn inherit(task: &Task, writer: &mut dyn SinkWriter, stored: Option<&str>) -> Result<Option<String>> {
    if task.succession.hands_over || !task.succession.is_taking_over() {
        return Ok(None);
    }
    let sink = task.sink.identity(&task.key.shard).await?;
    let known = task.history.known(task.context.progress.read().completed_acks);
    let has_written = known
        .past
        .sink
        .iter()
        .chain(&known.past.earlier_sinks)
        .any(|it| *it == sink);
    let mut given = given_checkpoints(task)?;
    let is_own = |(it, _): &(Inherited, Checkpointer)| it.shard == task.key.shard;
    if stored.is_some() || has_written {
        // Only a shard that keeps its name has a checkpoint from before, and that one has its earlier filter.
        let own = Checkpointer::resume(stored, None)
            .ok()
            .filter(|it| it.position.is_some());
        let filter = own.as_ref().map(|own| &own.checkpointer.metadata().filter);
        let before = given.iter().find(|it| is_own(it)).map(|(_, it)| &it.metadata().filter);
        if before.is_none() || filter != before || filter == Some(&task.succession.filter) {
            return Ok(None);
        }
    } else {
        given.retain(|it| !is_own(it));
    }
    if given.is_empty() {
        return Ok(None);
    }
    let key_space = &task.key_space.name;
    given.sort_by_key(|it| (!is_own(it), key_space_of(it.1.metadata(), &it.0.shard) != key_space));
    for (Inherited { shard, .. }, checkpointer) in &given {
        if checkpointer.metadata().sink.as_ref().is_some_and(|it| *it != sink) {
            return Err(Error::new(
                ErrorKind::Config,
                format!("shard {shard}, which it replaces, has written to another sink or target"),
                "Give both the same one.",
            ));
        }
    }
    let position = match joined_position(task, &given) {
        // A reset takes the position's place.
        Err(_) if known.reset.is_some() => task.source.table_source().and_then(|it| it.copying_again(None)),
        joined => Some(joined?),
    };
    let (predecessors, mut checkpointers): (Vec<_>, Vec<_>) = given.into_iter().unzip();
    let mut first = checkpointers.remove(0);
    require_key_space(task, key_space_of(first.metadata(), &predecessors[0].shard))?;
    fitting_tables(task).await?;
    writer.inherit(&predecessors).await?;

    let metadata = first.metadata_mut();
    metadata.is_replaced = false;
    metadata.key_space = Some(key_space.clone());
    metadata.filter.clone_from(&task.succession.filter);
    let names = Vec::from_iter(predecessors.iter().map(|it| it.shard.as_str()));
    tracing::info!("taking over from shard {}", names.join(" and "));
    Ok(position.map(|position| first.joined_with(&checkpointers, &position)))
}

fn given_checkpoints(task: &Task) -> Result<Vec<(Inherited, Checkpointer)>> {
    let mut given = Vec::new();
    for (shard, predecessor) in &task.succession.predecessors {
        if let Handover::Given(Some(checkpoint)) = &predecessor.handover {
            let inherited = Inherited {
                shard: shard.clone(),
                checkpoint: checkpoint.clone(),
                stays: *shard == task.key.shard || !predecessor.next_filter.is_empty(),
            };
            given.push((inherited, Checkpointer::resume(Some(checkpoint), None)?.checkpointer));
        }
    }
    Ok(given)
}

fn joined_position(task: &Task, given: &[(Inherited, Checkpointer)]) -> Result<String> {
    let predecessors = &task.succession.predecessors;
    let has_none = |name: &&String| **name != task.key.shard && predecessors[*name].handover == Handover::Given(None);
    if let Some(name) = predecessors.keys().find(has_none) {
        return Err(unprovable(format!("shard {name}, which it replaces, has never run")));
    }
    let mut positions = Vec::new();
    for (Inherited { shard, checkpoint, .. }, checkpointer) in given {
        let (metadata, next_filter) = (checkpointer.metadata(), &predecessors[shard].next_filter);
        if !next_filter.is_empty() && metadata.filter == *next_filter {
            return Err(unprovable(format!(
                "shard {shard} has left this shard's rows out already"
            )));
        }
        if metadata.settings != given[0].1.metadata().settings {
            return Err(unprovable(
                "the shards that it replaces last ran with different settings".into(),
            ));
        }
        positions.extend(Checkpointer::resume(Some(checkpoint), None)?.position);
    }
    source_of(task)?.join(&Vec::from_iter(positions.iter().map(String::as_str)))
}

/// A new cluster or `run` knows a key space only from the list of shards, which may no longer show it.
fn require_key_space(task: &Task, stored: &str) -> Result<()> {
    if stored == task.key_space.name {
        return Ok(());
    }
    Err(Error::new(
        ErrorKind::Config,
        format!(
            "its rows are stored under the key space {stored}, and not {}",
            task.key_space.name
        ),
        format!("Give the shard key_space = \"{stored}\"."),
    ))
}

/// This function returns the captured tables, provided that the shard's filter can judge the rows of each.
async fn fitting_tables(task: &Task) -> Result<Vec<tailrace_change::TableName>> {
    let Some(source) = task.source.table_source() else {
        return Ok(Vec::new());
    };
    let hosts = task.context.task_settings.borrow().hosts.clone();
    let tables = source.tables(&hosts).await?;
    if let Some(filter) = &task.repair.shard_filter {
        require_fit(task, filter, &tables)?;
    }
    Ok(tables.iter().map(|table| table.name.clone()).collect())
}

pub(super) fn require_fit(task: &Task, filter: &ShardFilter, tables: &[Arc<TableSchema>]) -> Result<()> {
    for table in tables {
        let is_unread = |column: &&str| task.context.requirements.unused_columns.covers(&table.name, column);
        if let Some(column) = filter.owned_rows(table)?.columns().find(is_unread) {
            return Err(Error::new(
                ErrorKind::Config,
                format!(
                    "the shard's `where` reads column {column} of table {}, which a rule leaves out",
                    table.name
                ),
                "Use another column, or keep this one.",
            ));
        }
    }
    Ok(())
}

/// This function holds the task to its checkpoint's key space, and repairs the tables whose condition has changed.
pub async fn check_rows(task: &Task, has_checkpoint: bool, checkpointer: &mut Checkpointer) -> Result<()> {
    let (shard, filter) = (&task.key.shard, &task.succession.filter);
    if has_checkpoint {
        require_key_space(task, key_space_of(checkpointer.metadata(), shard))?;
        require_same_rows(task, checkpointer.metadata())?;
    }
    if checkpointer.metadata().filter != *filter {
        let earlier = ShardFilter::new(&checkpointer.metadata().filter).unwrap_or_default();
        for table in fitting_tables(task).await? {
            let text = |filter: Option<&ShardFilter>| Some(filter?.condition(&table)?.text.clone());
            let is_changed = text(earlier.as_ref()) != text(task.repair.shard_filter.as_deref());
            if has_checkpoint && is_changed && !task.context.requirements.events_only {
                checkpointer.tables.repair(&table, Cause::Replaced);
            }
        }
    }
    let metadata = checkpointer.metadata_mut();
    metadata.is_replaced = false;
    metadata.key_space = Some(task.key_space.name.clone()).filter(|name| name != shard);
    metadata.filter.clone_from(filter);
    Ok(())
}

/// The cluster refuses such a list of shards, but a new or restored one may not know of the split.
fn require_same_rows(task: &Task, stored: &CheckpointMetadata) -> Result<()> {
    let filter = &task.succession.filter;
    let keeps = |(tables, condition)| filter.get(tables) == Some(condition);
    let adds_tables = !stored.filter.is_empty() && stored.filter.iter().all(keeps);
    let is_correction = task.succession.is_taking_over() && !filter.is_empty();
    let known = task.history.known(task.context.progress.read().completed_acks);
    let cause = if known.reset.is_some() || known.leaves_log {
        return Ok(());
    } else if stored.is_replaced {
        "its checkpoint says that other shards have replaced it"
    } else if stored.filter != *filter && !adds_tables && !is_correction {
        "its checkpoint is of another `where`, and no shard has taken over or given the other rows"
    } else {
        return Ok(());
    };
    let fix = "List the shards as they are since the split or merge. To make this shard's rows replace theirs, run \
               `tailrace copy PIPELINE --shard SHARD`.";
    Err(Error::new(ErrorKind::Config, cause, fix))
}

/// This function tells the cluster once the task has a checkpoint of its own.
pub(super) async fn record_once_stored(task: &Task) {
    loop {
        let known = task.history.known(task.context.progress.read().completed_acks);
        if let Some(sink) = known.past.sink.filter(|_| known.has_checkpoint) {
            let generation = task.succession.generation;
            match record(task, sink, HandoverStep::Took { generation }).await {
                Ok(()) => return,
                Err(error) => tracing::debug!("{error}"),
            }
        }
        tokio::time::sleep(LOOK_AGAIN).await;
    }
}
