//! This module makes every decision of the control plane. Nothing here does I/O, draws a random number or reads a
//! clock: time comes in as a `Duration` since an origin of the caller's choice, so a simulation can replay any history.

mod affinity;
pub mod leases;
pub mod load;
#[cfg(test)]
mod load_tests;
pub mod placement;
pub mod reconcile;
pub mod replicas;
pub mod topology;
pub mod voters;
