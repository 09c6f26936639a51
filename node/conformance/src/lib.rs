//! The cases that every source and sink must pass. They run the real runtime's tasks in the test's own process.
//!
//! A connector's crate implements [`SinkFixture`] or [`SourceFixture`] in a file under `tests/`, and adds one line:
//!
//! ```ignore
//! tailrace_conformance::sink_suite!(MyFixture);
//! ```
//!
//! A sink is fed by the [`memory`] source, and a source is drained by the memory sink. Those two are also the examples
//! to follow. A [`Harness`] writes seeded edits, starts and kills nodes of an in-memory cluster, and judges what the
//! fixture reads. `TAILRACE_SEED` repeats the edits and the kill points of a failure, though not its timing.

mod audit;
pub mod cases;
mod cluster;
mod fixture;
mod harness;
pub mod memory;
mod node;
mod record;
mod row;
mod suites;
mod workload;

pub use fixture::{Promises, SinkFixture, SourceFixture};
pub use harness::Harness;
pub use record::{Action, Record};
pub use row::{Edit, Row, TABLE};
pub use workload::Workload;
