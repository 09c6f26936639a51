//! This crate keeps each table in a sink equal to its source, or says that it is not. It knows no source and no sink.
//!
//! A [`Stage`] stands between a task's capture and its writer. It turns the source's events into table states, which
//! are stored with the checkpoint, and runs a [`job`] for each table that needs a repair. A job reads the source by
//! scans, reads the sink with other shards in a [`shared_read`], [`compare`]s them on disk, and sends the differences
//! as far as the [`policy`] allows.
//!
//! A repair is correct beside a running stream for this reason. From one point in the stream on, the stage records
//! every key that the log touches. The sink is read only once it holds all up to that point, and the source is read
//! later too. A key that is still untouched has therefore had one value on each side all along, so a difference in it
//! is real. The stage checks that the key is untouched at the moment that it sends the correction, and a touched key
//! has been sent whole by the log. A partial change does not send its row whole, so a job that has passed over a
//! difference in such a key compares again.

mod compare;
mod digest;
mod doubts;
mod job;
mod migration;
mod policy;
mod retired;
mod shared_read;
mod sink_index;
mod stage;
mod stream_deadline;
mod tap;
mod touched;
mod triggers;

pub use compare::{Difference, KeyComparison, SourceRows};
pub use digest::Detail;
pub use policy::RepairMode;
pub use retired::{RetiredCounts, RetiredRows};
pub use shared_read::SharedReads;
pub use sink_index::SinkIndex;
pub use stage::{Stage, StageSetup};
pub use tap::{Listener, MOST_LISTENERS, Tap, TappedChange};
pub use touched::TouchedKeys;
