//! This crate keeps a MySQL or PostgreSQL database equal to the source, and gives it each change exactly once.
//!
//! # Why it is correct
//!
//! Each transaction on the target first locks the shard's row in [`bookkeeping`], which names its one writer, and last
//! stores the checkpoint. So the rows and the checkpoint always agree, on the target's replicas too, and a former owner
//! commits nothing. The [`writer`] commits only where a batch ends between the source's transactions. It may send a large
//! one in parts, but a reader sees none of it before its end.
//!
//! Since a reader sees only the outcome of a target's transaction, [`apply`] sends each key's net change, in a few
//! statements for each table. Foreign keys and triggers are switched off meanwhile. [`schema`] makes and alters the
//! tables, and [`reader`] serves repair and `verify`.

mod apply;
mod bookkeeping;
mod check;
mod config;
mod dialect;
mod json;
mod layout;
mod purge;
mod reader;
mod schema;
mod server;
mod session;
mod sink;
mod switch;
mod text;
mod types;
mod writer;

pub use config::{MysqlSinkConfig, PostgresSinkConfig};
