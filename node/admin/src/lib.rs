//! Most admin commands are gRPC clients of any node, and a few work on files.

mod audit;
mod confirmation;
mod connection;
mod files;
mod node_security;
mod nodes;
mod output;
mod paused;
mod pipeline_file;
mod pipelines;
mod purge;
mod skip;
mod states;
mod status;
mod switch;
mod table_list;
mod tables;
mod tail;
mod tasks;
mod verify;

use std::{process::ExitCode, time::Duration};

use anyhow::Result;
use clap::{Args, Subcommand};
pub use connection::ClusterArgs;
use connection::Failure;
pub use node_security::NodeSecurityArgs;
pub use paused::{Paused, paused};
pub use pipeline_file::read_pipeline_file;

/// The commands use these exit codes beyond 0, 1 (refused or failed) and 2 (wrong usage).
pub mod exit {
    pub const UNREACHABLE: u8 = 3;
    pub const UNHEALTHY: u8 = 4;
    pub const DENIED: u8 = 5;
    pub const STILL_WAITING: u8 = 6;
}

#[derive(Debug, Subcommand)]
pub enum AdminCommand {
    /// Create or update a pipeline in a cluster, showing what changes and what its checks find
    Apply(pipelines::ApplyArgs),
    /// Sum up the cluster's health, and exit with 4 if it is not healthy
    Status(ClusterArgs),
    /// List the pipelines, or show one with its definition
    Pipelines(pipelines::ListArgs),
    /// List tasks, with their nodes, states and lag, and the tables that are not streaming
    Tasks(tasks::ListArgs),
    /// List a pipeline's tables with their states, rows, lag and copy progress. Exit with 4 if a node does not answer
    Tables(table_list::ListArgs),
    /// Show a pipeline's records as they go to its sink, after its filters and the rules that hide columns
    Tail(tail::TailArgs),
    /// List who changed what in the cluster, and who looked at rows
    Audit(audit::AuditArgs),
    /// List the nodes
    Nodes(ClusterArgs),
    /// Stop a pipeline's tasks at a checkpoint
    Pause(PipelineChange),
    /// Start a paused pipeline from its checkpoints
    Resume(pipelines::ResumeArgs),
    /// Stop a pipeline and take it out of the cluster; its rows stay, and `purge` removes the rest
    Delete(PipelineChange),
    /// Remove a deleted pipeline's checkpoints, slots and scratch files, or a retired shard's rows. Exit with 4 if something is left
    Purge(purge::PurgeArgs),
    /// Restart a pipeline's failed tasks
    Restart(tasks::RestartArgs),
    /// Show each task's position in its source's log, or reset one
    Position(tasks::PositionArgs),
    /// Copy a table again, and delete from the sink the keys that are gone from it
    Copy(tables::CopyArgs),
    /// Show the row, record or transaction that blocks a task, and pass it when confirmed; its table becomes diverged
    Skip(skip::SkipArgs),
    /// Accept a diverged or dropped table as it is in the sink, and clear its state
    Accept(tables::AcceptArgs),
    /// Compare the source with the sink while writes go on, and exit with 4 unless every table is equal
    Verify(verify::VerifyArgs),
    /// Wait until a pipeline's target databases have caught up and are verified, make them ready for writes, and pause
    /// the pipeline
    Switch(switch::SwitchArgs),
    /// Move a node's tasks away and give it no more
    Drain(NodeChange),
    /// Let a drained node take tasks again
    Undrain(nodes::UndrainArgs),
    /// Take a drained, stopped or lost node out of the cluster for good
    Remove(NodeChange),
    /// Save the cluster's state to a file
    Backup(files::BackupArgs),
    /// Make a new cluster of one from a backup
    Restore(files::RestoreArgs),
    /// Make a new cluster of one from a stopped node, after most voters are lost for good
    Recover(files::RecoverArgs),
    /// Make the certificates and tokens for a cluster
    Certs(files::CertsArgs),
}

#[derive(Debug, Args)]
pub struct PipelineChange {
    /// Name the pipeline
    pipeline: String,
    #[command(flatten)]
    wait: WaitArgs,
    #[command(flatten)]
    cluster: ClusterArgs,
}

#[derive(Debug, Args)]
pub struct NodeChange {
    /// Name the node by its id, the start of its id, or its address
    node: String,
    #[command(flatten)]
    wait: WaitArgs,
    #[command(flatten)]
    cluster: ClusterArgs,
}

#[derive(Debug, Args)]
struct WaitArgs {
    /// Return once the change is recorded, without waiting for it to take effect
    #[arg(long)]
    no_wait: bool,
    /// Wait at most this long. The change goes on regardless
    #[arg(long, default_value = "5m", value_parser = humantime::parse_duration, value_name = "DURATION")]
    timeout: Duration,
}

/// An error is for the caller to print, and means exit code 1. Failures with a code of their own are printed here.
pub async fn run(command: AdminCommand) -> Result<ExitCode> {
    let done = match command {
        AdminCommand::Status(args) => status::show(args).await,
        AdminCommand::Apply(args) => pipelines::apply(args).await,
        AdminCommand::Pipelines(args) => pipelines::list(args).await,
        AdminCommand::Pause(args) => pipelines::pause(args).await,
        AdminCommand::Resume(args) => pipelines::resume(args).await,
        AdminCommand::Delete(args) => pipelines::delete(args).await,
        AdminCommand::Purge(args) => purge::purge(args).await,
        AdminCommand::Tasks(args) => tasks::list(args).await,
        AdminCommand::Tables(args) => table_list::list(args).await,
        AdminCommand::Tail(args) => tail::tail(args).await,
        AdminCommand::Audit(args) => audit::list(args).await,
        AdminCommand::Restart(args) => tasks::restart(args).await,
        AdminCommand::Position(args) => tasks::position(args).await,
        AdminCommand::Copy(args) => tables::copy(args).await,
        AdminCommand::Skip(args) => skip::skip(args).await,
        AdminCommand::Accept(args) => tables::accept(args).await,
        AdminCommand::Verify(args) => verify::verify(args).await,
        AdminCommand::Switch(args) => switch::switch(args).await,
        AdminCommand::Nodes(args) => nodes::list(args).await,
        AdminCommand::Drain(args) => nodes::drain(args).await,
        AdminCommand::Undrain(args) => nodes::undrain(args).await,
        AdminCommand::Remove(args) => nodes::remove(args).await,
        AdminCommand::Backup(args) => files::backup(args).await,
        AdminCommand::Restore(args) => files::restore(args),
        AdminCommand::Recover(args) => files::recover(args),
        AdminCommand::Certs(args) => files::certs(args),
    };
    conclude(done)
}

/// This function returns the exit code of a command that has talked to a cluster, as [`run`] gives it.
pub fn conclude(done: Result<()>) -> Result<ExitCode> {
    let Err(error) = done else { return Ok(ExitCode::SUCCESS) };
    let Failure { code, message } = error.downcast()?;
    if code != exit::UNHEALTHY {
        output::print_to_stderr(&format!("error: {message}"));
    }
    Ok(ExitCode::from(code))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_flags_are_consistent() {
        let node = NodeSecurityArgs::augment_args(clap::Command::new("node"));
        AdminCommand::augment_subcommands(clap::Command::new("tailrace").subcommand(node)).debug_assert();
    }
}
