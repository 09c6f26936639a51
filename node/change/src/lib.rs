//! All sources, formats and sinks share this change model. The crate does no I/O.
//!
//! A [`Batch`] holds row changes and the [`ControlEvent`]s between them. Each change names its [`TableSchema`] and its
//! [`SourceInfo`]. An [`Error`] has an [`ErrorKind`], which decides what follows it.

mod array;
mod batch;
mod blocker;
mod calendar;
mod definition;
mod error;
mod event;
mod source_info;
mod states;
mod table;
mod value;

pub use array::{Array, ArrayBuilder, ArrayItem};
pub use batch::{Batch, BatchMark, BeforeImage, Change, Op, Row};
pub use blocker::{Blocker, Extent};
pub use calendar::{LocalDateTime, distant_date, distant_instant, epoch_day, now_micros, rfc3339};
pub use definition::{ColumnDefinition, Constraint, ConstraintKind, Engine, TableDefinition};
pub use error::{Error, ErrorKind, Recovery, Result, causes, fill_in_task, shell_word};
pub use event::{ColumnEdit, ControlEvent, Lineage, Replay, ScanEnd, SchemaChange, Statement, StatementEffect};
pub use source_info::{SourceField, SourceFieldKind, SourceInfo, UpstreamOffset};
pub use states::{Cause, Divergence, State, TableState, TableStates, TableStatus};
pub use table::{Aliases, BOOKKEEPING_DATABASE, Column, DataType, Notation, TableColumns, TableName, TableSchema};
pub use value::{Cell, Span, UNAVAILABLE, Value};
