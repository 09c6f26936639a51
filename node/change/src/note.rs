//! What a stream says besides rows.

use std::sync::Arc;
use std::time::Duration;

use crate::{Table, TableName};

/// Which notes a sink has a use for. The others are not made, and so cost nothing.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Wants {
    /// [`Note::Begin`] and [`Note::Commit`]. So that a transaction's changes can be counted, one that was cut short
    /// comes again from its start, with what was sent before marked as a repeat.
    pub transactions: bool,
    pub schema_changes: bool,
    pub heartbeat: Option<Duration>,
    /// The sink leaves some changes out, so a copy may not count on a change to stand for its row.
    pub every_row_copied: bool,
    /// [`Note::Columns`] and [`Note::Defined`].
    pub definitions: bool,
    /// [`Note::Table`] and [`Note::Defined`].
    pub table_events: bool,
    /// The sink keeps rows, so a table is copied again when DDL may have changed them, and every copy replaces them.
    pub mirrors: bool,
    /// Records can be read before their checkpoint is stored, so the place where a task starts must be stored first.
    pub stored_start: bool,
    /// How long a change may wait so that batches are few and large, for a sink that commits only now and then.
    pub patience: Option<Duration>,
}

/// An `origin` is an index into [`Batch::origins`](crate::Batch::origins).
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Note {
    /// Before the first change of a transaction that has any.
    Begin { origin: u32, is_repeat: bool },
    /// After its last.
    Commit { origin: u32 },
    /// DDL that concerns a captured table or database.
    Schema { origin: u32, database: String, statement: String, tables: Vec<(SchemaChange, TableName)> },
    /// The task is alive, and has sent all that it has read.
    Heartbeat,
    /// From here on every row of the table will be sent, copied or changed. Always in a batch of its own.
    Recopying(TableName),
    /// A key of the table that has not been sent since then no longer exists. Always in a batch of its own.
    Recopied(TableName),
    /// What the sink left out of a [`Parked`](crate::Parked) table comes again.
    Resuming(TableName),
    /// What one statement did to a table's columns.
    Columns { table: TableName, edits: Vec<ColumnEdit> },
    /// A table as it now is, though it may have no rows.
    Defined(Arc<Table>),
    /// What one statement did to a table. A dropped database stands here as a table with no name.
    Table { origin: u32, table: TableName, events: Vec<TableEvent> },
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum TableEvent {
    Created,
    Dropped,
    RenamedTo(TableName),
    Column(ColumnEdit),
    /// A column was declared anew, perhaps with another type.
    Redeclared(String),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum ColumnEdit {
    Added(String),
    Dropped(String),
    Renamed {
        from: String,
        to: String,
    },
    /// Another table has taken the name.
    Replaced,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SchemaChange {
    Create,
    Alter,
    Drop,
}
