//! This crate prints the value of each record on a line of its own, at least once.
//!
//! This is the smallest sink, and a model for others. [`config`] registers it, [`sink`] takes each batch from its
//! records to its checkpoint, and [`output`] does the writing.

mod config;
mod output;
mod sink;

pub use config::StdoutConfig;
