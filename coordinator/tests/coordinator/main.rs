//! These tests use the control plane's public API. They check placement by property, and run whole clusters in one
//! process, over gRPC on loopback.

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
