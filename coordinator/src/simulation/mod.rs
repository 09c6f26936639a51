//! This module runs whole clusters of the real control plane on a simulated network, disk and clock: see
//! docs/internals/simulation.md.
//!
//! Each node has a tokio runtime of its own, with a paused clock. One thread moves the [`world`]'s time forward, and
//! runs a node when a message reaches it or its timers are due. So a crash is a dropped runtime, a freeze is one that
//! is not run, and drift is a clock that is moved at another rate.

mod cases;
mod checker;
mod data_plane;
mod entropy;
mod failover;
mod faults;
mod host;
mod network;
mod operator;
mod recovery;
mod runner;
mod seeds;
mod transport;
mod world;

pub(crate) use host::blocking_delay;
