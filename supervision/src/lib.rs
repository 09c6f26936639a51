//! The parts of a node's supervision tree, and what follows a panic.
//!
//! A supervisor is a ractor actor. It starts long-lived work as a child with [`spawn_job`], learns each child's typed
//! [`Exit`], and answers it by its own restart policy. A panic outside supervised work ends the node.

mod backoff;
mod job;
mod panics;

pub use backoff::Backoff;
pub use job::{Exit, spawn_job};
pub use panics::{Panics, catching, contained, contained_blocking, fatal_panic, recent_panics, start, uncontained};
