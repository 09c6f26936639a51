//! The change model, and the contracts by which sources and sinks meet without knowing each other.
//!
//! A [`Source`] fills [`Batch`]es and sends each, with the position just after it, through an [`Outlet`]. A [`Sink`]
//! stores the batch and that position together, and then signs the [`Receipt`].

mod batch;
mod budget;
mod calendar;
mod error;
mod note;
mod progress;
mod safeguard;
mod scratch;
mod secret;
mod sink;
mod source;
mod table;
mod throttle;

pub use batch::{Batch, Cell, Change, Mark, Op, Origin, Row, Span, Value};
pub use budget::{Budget, Reservation, Share};
pub use calendar::{Civil, now_micros};
pub use error::{COPY_AGAIN, Error, Finding, Result, Verdict};
pub use note::{Note, SchemaChange, Wants};
pub use progress::{CopyProgress, Progress, Reading, Receipt};
pub use safeguard::Safeguard;
pub use scratch::Scratch;
pub use secret::Secret;
pub use sink::{Authority, Claim, Parcel, Sink, Writer, first_failure};
pub use source::{Directions, Outlet, Source, TaskContext};
pub use table::{Column, Kind, Table, TableName};
pub use throttle::{Rates, Throttle};
