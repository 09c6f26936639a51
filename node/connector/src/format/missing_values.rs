//! Some sources send only part of a row. A format refuses a table whose records would be wrong without the rest.

use tailrace_change::{BeforeImage, Change, Error, ErrorKind, Op, TableSchema};

/// This function says whether the change replaces or deletes a row of which only the key is known.
#[inline]
pub fn has_only_old_key(change: &Change) -> bool {
    change.before != BeforeImage::Full && matches!(change.op, Op::Update | Op::Delete)
}

/// This function returns the error for a change that [has only its old key](has_only_old_key), if any of `columns` is
/// outside that key. `user` names what needs them, as in "its partition key".
pub fn old_value_refusal(table: &TableSchema, columns: impl IntoIterator<Item = usize>, user: &str) -> Option<Error> {
    let lacking = columns.into_iter().find(|column| !table.key.contains(column))?;
    let name = &table.columns[lacking].name;
    Some(Error::new(
        ErrorKind::Unsupported,
        format!("{user} needs the old value of column {name}, which the source did not send"),
        format!("Have the source log whole rows, or use only columns of the table's key for {user}."),
    ))
}

/// This function returns the error for an update whose after image is partial. A record would pass the missing values
/// off as NULL.
pub fn partial_row_refusal() -> Error {
    Error::new(
        ErrorKind::Unsupported,
        "the source left unchanged values out of an update, and a record must hold the whole row",
        "Have the source log whole rows, or leave the table out of the pipeline.",
    )
}
