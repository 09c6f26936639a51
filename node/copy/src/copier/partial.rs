//! A partial copy sends again the rows of a table that meet an operator's condition.
//!
//! It runs in the same rounds as any copy, so no key goes back to an older value, and its cursor is stored alike. It
//! announces no start and no end, since those tell a sink to remove the rows that were not sent, and clear the table's
//! state. The node judges every row. The server only gets a condition that spares it sending most of the others.

use tailrace_change::{Batch, ControlEvent, Error, ErrorKind, Result, TableName, TableSchema};
use tailrace_filter::Selection;

use crate::ChangeLog;
use crate::schedule::Purpose;

/// This function returns the condition of a read that is a partial copy.
pub fn condition_of<'a>(log: &'a impl ChangeLog, purpose: Purpose, name: &TableName) -> Option<&'a str> {
    let mut tables = log.state().tables.iter();
    let table = tables.find(|table| purpose == Purpose::Copy && table.name == *name)?;
    table.condition.as_deref()
}

/// This function fails if the read is a partial copy whose condition does not fit the table.
pub fn selection<'a>(log: &impl ChangeLog, purpose: Purpose, table: &'a TableSchema) -> Result<Option<Selection<'a>>> {
    let fit = |condition| Selection::new(condition, table).map_err(unfit);
    condition_of(log, purpose, &table.name).map(fit).transpose()
}

/// This function leaves only the chosen rows in a batch that a partial copy has read.
pub fn choose(log: &impl ChangeLog, purpose: Purpose, table: &TableSchema, rows: &mut Batch) -> Result<()> {
    let Some(selection) = selection(log, purpose, table)? else {
        return Ok(());
    };
    selection.apply(rows).map_err(unfit)?;
    let (table, columns) = (table.name.clone(), selection.columns());
    rows.events.push((0, ControlEvent::PartlyCopied { table, columns }));
    Ok(())
}

/// The sink lacks nothing that it had before, so a partial copy that fails gives a warning and parks no table.
pub async fn give_up(log: &mut impl ChangeLog, name: &TableName, why: Error) -> Result<()> {
    log.state_mut().tables.retain(|table| table.name != *name);
    let warning = why.context(format_args!("the partial copy of table {name} was given up"));
    log.sender().task.progress.warn_of_event(warning);
    log.send(Batch::default()).await
}

fn unfit(cause: String) -> Error {
    Error::new(
        ErrorKind::Config,
        cause,
        "Ask for the copy again, with a condition that fits.",
    )
}
