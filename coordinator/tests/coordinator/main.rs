//! The control plane through its public API: placement by property, and whole clusters in one process, over gRPC
//! on loopback.

mod failures;
mod harness;
mod long_errors;
mod membership;
mod metrics;
mod pipelines;
mod placement;
mod recovery;
mod retirement;
mod security;
mod upgrades;
