//! This crate applies the rules that leave out, mask, hash or truncate columns. The crate knows no source and no sink.
//!
//! [`Rules`] says what becomes of a column. A rule names columns, and names change, so every batch of a task first
//! passes its [`ColumnMasker`]. The masker follows DDL in a [`history`] that is stored with the checkpoint, gives each table
//! the names that it and its columns have had, and stops a table of which it cannot tell what to hide. Debezium's
//! format then applies the rules as it encodes. For every other output the masker [rewrites](rewrite) the rows.

mod config;
mod coverage;
mod hash;
mod history;
mod masker;
mod pattern;
mod rewrite;
mod rules;
mod shared;
#[cfg(test)]
mod tests;
mod working_tables;

pub use config::{HashRule, LengthRule, RulesConfig};
pub use coverage::Coverage;
pub use hash::Hasher;
pub use masker::{ColumnMasker, Policy};
pub use pattern::{ColumnPattern, Matcher, TablePattern};
pub use rewrite::{Output, SinkKeys, first_units};
pub use rules::{Action, Rule, Rules, Treatment};
pub use shared::SharedAliases;
