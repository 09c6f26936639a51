//! This crate parses pipelines, and runs and supervises a node's tasks. It knows sources, sinks and formats only
//! through a [`Registry`](tailrace_connector::Registry).
//!
//! A [`Runner`] starts the supervision tree, which [`policy`] describes. A task itself needs no cluster: a
//! [`SharedPipeline`] takes its [`ClusterServices`] as traits, and a [`TaskHandle`] runs one task of it.

mod check;
mod cluster_client;
mod init;
mod inspection;
mod load;
mod meters;
mod parser;
mod partial_copy;
mod pipeline;
pub mod policy;
mod purge;
mod runner;
mod services;
mod task;
mod verify;

pub use check::{Scope, check, check_destination, check_source};
pub use init::{Draft, DraftOptions, draft};
pub use inspection::LocalTasks;
pub use meters::install_metrics;
pub use parser::RegistryParser;
pub use pipeline::{
    DEFAULT_SINK, Edits, Pipeline, RowSettings, SinkConfig, SourceConfig, fingerprint, from_url, json_schema, shown,
    url_usages, without_secrets,
};
pub use policy::NodeExit;
pub use runner::{Node, Overview, Runner};
pub use services::{ClusterServices, NodeResources, ProgressRecorder};
pub use task::{SharedPipeline, Summary, TaskHandle, TaskStatus};
pub use verify::Verification;
