//! A stream carries control events between its rows.

use std::sync::Arc;

use crate::{Blocker, Cause, Engine, Error, TableName, TableSchema};

/// An `origin` is an index into [`Batch::origins`](crate::Batch::origins).
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum ControlEvent {
    /// The event stands before the first change of a transaction that has any.
    Begin {
        origin: u32,
        is_repeat: bool,
    },
    /// The event stands after the last change of such a transaction.
    Commit {
        origin: u32,
    },
    /// A database sink has written the transaction that has just begun, or the batch's statement, with changes from the
    /// server of this id.
    ReplicatedFrom(String),
    /// The task is alive, and has sent all that it has read.
    Heartbeat,
    /// Every source reports these, however it learns of them, since table states and mirrors depend on them.
    SchemaChange(SchemaChange),
    /// A source that logs DDL passes it on for formats that show it to consumers. No table's state depends on it.
    Statement(Box<Statement>),
    /// A source sends lineage for tables that are not captured too, since rows may pass through them.
    Lineage(Lineage),
    /// The operator has asked for the copy that follows, so the sink may hold rows that are gone.
    CopyRequested(TableName),
    /// From here on every row of the table will be sent, copied or changed. The event has a batch of its own.
    CopyStarted(TableName),
    /// A key of the table that has not been sent since the copy started is gone. The event has a batch of its own.
    CopyFinished(TableName),
    /// The batch holds nothing but copied rows that meet a condition on these columns. The sink may have them already.
    PartlyCopied {
        table: TableName,
        columns: Vec<String>,
    },
    /// The source has passed this, as an operator has asked.
    Skipped(Box<Blocker>),
    /// What the sink left out of a parked table comes again.
    Resuming(TableName),
    /// A captured table's rows or keys may have changed with no row event. For [`Cause::NewValues`], `columns` are
    /// those concerned, by their new names. A truncate needs no such event.
    Unlogged {
        table: TableName,
        cause: Cause,
        columns: Vec<String>,
    },
    /// The rows that are older than this column probably all have the value with this text. The event follows the edit
    /// that added the column. It is only a hint, so `Unlogged` still comes, and the value must not be stored unless
    /// the column is.
    Filled {
        table: TableName,
        column: String,
        value: String,
    },
    /// The source cannot deliver this table's changes, and has left some out.
    Refused {
        table: TableName,
        why: Error,
    },
    /// The sink may differ in a way that this source cannot repair. The table's later changes still come.
    Diverged {
        table: TableName,
        why: Error,
    },
    /// The batch holds nothing but the rows of this range, for the scan with this id.
    Scanned {
        scan: u64,
        range: String,
    },
    ScanEnded {
        scan: u64,
        end: ScanEnd,
    },
    /// The sink is to delete these rows, which the source no longer has. The sink's own view has described each. The
    /// event has a batch of its own.
    Stale {
        table: Arc<TableSchema>,
        rows: Vec<Vec<u8>>,
    },
    /// The changes that follow in the batch were found by reading the children of a cascade. A delete's image holds
    /// only its key, and its table's other columns are nullable.
    Cascaded,
}

/// A schema change gives the net effect of DDL on one captured table. A tool's online migration shows as the change
/// that it makes.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum SchemaChange {
    /// The table was made, with no rows.
    Created(TableName),
    /// The table was dropped or renamed away. The name may stand for a [whole database](TableName::whole_database).
    Dropped(TableName),
    Columns {
        table: TableName,
        edits: Vec<ColumnEdit>,
    },
    /// The table is now like this, though it may have no rows.
    Defined(Arc<TableSchema>),
}

impl From<SchemaChange> for ControlEvent {
    fn from(change: SchemaChange) -> Self {
        Self::SchemaChange(change)
    }
}

/// A statement is DDL that concerns a captured table or database, as the log has it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Statement {
    /// Its [`SourceInfo::first_number`](crate::SourceInfo::first_number) is that of the first effect's first step.
    pub origin: u32,
    pub text: String,
    /// This is the text without its comments, and with a `?` for each value in it.
    pub without_values: String,
    /// The effects are in the statement's order, and there is at least one.
    pub effects: Vec<(TableName, StatementEffect)>,
    /// A like server may run the text only if this is given.
    pub replay: Option<Replay>,
}

/// A statement ran in a session that was set up like this. It names only captured tables.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Replay {
    pub engine: Engine,
    pub database: String,
    pub sql_mode: u64,
    pub micros: i64,
    pub time_zone: Option<String>,
    pub has_plain_timestamps: bool,
}

/// An effect says what a statement does to a captured table.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum StatementEffect {
    Created,
    /// The columns in `redeclared` have kept their names, and perhaps not their types.
    Altered {
        edits: Vec<ColumnEdit>,
        redeclared: Vec<String>,
    },
    /// The name may stand for a [whole database](TableName::whole_database).
    Dropped,
    Truncated,
    RenamedTo {
        name: TableName,
        is_captured: bool,
    },
    /// A table that was not captured has been renamed to this one.
    RenamedIn,
    /// The table has made way for a migration tool's working table.
    SwappedOut,
    /// A migration tool's working table has taken the name.
    SwappedIn,
}

impl StatementEffect {
    /// Each step takes one number in its transaction, since a format may write a record for it. A truncate is a change.
    pub fn steps(&self) -> u32 {
        match self {
            Self::Altered { edits, redeclared } => (edits.len() + redeclared.len()) as u32,
            Self::Truncated | Self::SwappedOut => 0,
            Self::Created | Self::Dropped | Self::RenamedTo { .. } | Self::RenamedIn | Self::SwappedIn => 1,
        }
    }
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

/// Lineage says how DDL has put values under other names, so that the rules that hide columns can follow them.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Lineage {
    /// The table `to` holds, or is made to hold, the rows of `from`.
    Rows {
        from: TableName,
        to: TableName,
    },
    Columns {
        table: TableName,
        edits: Vec<ColumnEdit>,
    },
    /// The source computes the column from these others.
    Computed {
        table: TableName,
        column: String,
        inputs: Vec<String>,
    },
    /// No table has this name any more. The name may stand for a [whole database](TableName::whole_database).
    Vacated(TableName),
}

impl Lineage {
    /// This method returns the table in which values now stand under a new name, if any do.
    pub fn receiver(&self) -> Option<&TableName> {
        match self {
            Self::Rows { to: table, .. } | Self::Computed { table, .. } => Some(table),
            Self::Columns { table, edits } => {
                let renames = edits.iter().any(|edit| matches!(edit, ColumnEdit::Renamed { .. }));
                renames.then_some(table)
            }
            Self::Vacated(_) => None,
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum ScanEnd {
    /// All was read, from a table of this schema.
    Done(Arc<TableSchema>),
    NoSuchTable,
    /// DDL came between, so what was read proves nothing.
    Void,
    Failed(Error),
}
