//! This crate chooses rows by conditions in the Common Expression Language.
//!
//! A [`RowFilter`] decides for every change, on the node. The copy also gives the server a [condition](RowFilters::pushed)
//! that lets through at least those rows, so that the others need not travel.

mod changes;
mod condition;
mod config;
mod expression;
mod selection;
mod shard;
mod sql;
#[cfg(test)]
mod tests;
mod values;

pub use changes::RowFilter;
pub use config::{FilterRule, RowFilters};
pub use expression::{Evaluator, Expression};
pub use selection::Selection;
pub use shard::{OtherShards, OwnedRows, ShardChanges, ShardFilter};
pub use sql::Dialect;
