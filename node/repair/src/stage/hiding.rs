//! Every batch first passes the rules that hide columns, so nothing later meets a table that they do not fit.

use tailrace_change::{Batch, Result};
use tailrace_columns::Screen;
use tailrace_connector::{Checkpointer, Progress};

use super::StageSetup;

/// This function returns `None` for a pipeline without rules. It fails if new rules do not match the source's columns.
pub(super) async fn start(setup: &StageSetup, checkpointer: &mut Checkpointer) -> Result<Option<Screen>> {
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
    let mut screen = Screen::start(setup.columns.clone(), stored, tables.as_deref())?;
    store(&mut screen, checkpointer);
    Ok(Some(screen))
}

/// This function applies the rules to a batch. What that teaches the screen is stored with the batch's checkpoint.
pub(super) fn apply(screen: &mut Screen, batch: &mut Batch, checkpointer: &mut Checkpointer, progress: &Progress) {
    let count = batch.changes.len();
    screen.apply(batch);
    if batch.changes.len() < count {
        progress.left_out(count - batch.changes.len());
    }
    for warning in screen.take_warnings() {
        progress.warn(warning);
    }
    store(screen, checkpointer);
}

fn store(screen: &mut Screen, checkpointer: &mut Checkpointer) {
    if let Some(memory) = screen.take_memory() {
        checkpointer.memory_mut().columns = Some(memory);
    }
}
