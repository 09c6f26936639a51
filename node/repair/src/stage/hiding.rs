//! Every batch first passes the rules that hide columns, so nothing later meets a table that they do not fit.

use tailrace_change::{Batch, ControlEvent, Error, ErrorKind, Result};
use tailrace_columns::ColumnMasker;
use tailrace_connector::{Checkpointer, Progress};

use super::StageSetup;

/// This function returns `None` for a pipeline without rules. It fails if new rules do not match the source's columns.
pub(super) async fn start(setup: &StageSetup, checkpointer: &mut Checkpointer) -> Result<Option<ColumnMasker>> {
    // The checkpoint keeps what it knows of columns, since the rules may come back.
    if setup.columns.rules.is_empty() {
        return Ok(None);
    }
    // A salt that this node cannot read is no fault of a table, so it fails the whole task.
    for salt in setup.columns.rules.salts() {
        salt.reveal("format.hash.salt")?;
    }
    let hosts = setup.hosts();
    let turn = setup.task.turn_to_connect().await;
    let tables = setup.source.columns(&hosts).await?;
    drop(turn);
    let stored = checkpointer.memory().columns.as_ref();
    let mut masker = ColumnMasker::start(setup.columns.clone(), stored, tables.as_deref())?;
    store(&mut masker, checkpointer);
    Ok(Some(masker))
}

/// This function applies the rules to a batch. What that teaches the masker is stored with the batch's checkpoint.
pub(super) fn apply(
    masker: &mut ColumnMasker,
    batch: &mut Batch,
    checkpointer: &mut Checkpointer,
    progress: &Progress,
) {
    refuse_hidden_condition(masker, batch, progress);
    let count = batch.changes.len();
    masker.apply(batch);
    if batch.changes.len() < count {
        progress.left_out(count - batch.changes.len());
    }
    for warning in masker.take_warnings() {
        progress.warn(warning);
    }
    store(masker, checkpointer);
}

/// The rows that a partial copy chooses would give away a hidden column that its condition reads. The command has
/// refused such a condition, but the rules or the table may have changed since.
fn refuse_hidden_condition(masker: &ColumnMasker, batch: &mut Batch, progress: &Progress) {
    if let Some((_, ControlEvent::PartlyCopied { table, columns })) = batch.events.first()
        && let Some(column) = columns.iter().find(|column| masker.hides(table, column))
    {
        let cause = format!("the partial copy of table {table} sends nothing, since a rule hides column {column}");
        progress.warn_of_event(Error::new(
            ErrorKind::Config,
            cause,
            "Choose the rows by other columns.",
        ));
        batch.retain_changes(|_| false);
    }
}

fn store(masker: &mut ColumnMasker, checkpointer: &mut Checkpointer) {
    if let Some(memory) = masker.take_memory() {
        checkpointer.memory_mut().columns = Some(memory);
    }
}
