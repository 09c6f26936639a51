//! The control plane: which node runs which task, agreed through Raft. It knows no source and no sink.
//!
//! [`state`] is what should be, changed only by commands in the Raft log. [`decide`] holds every decision, as
//! functions with no I/O and no clock of their own. The rest carries them out: `leader` on the node that leads,
//! `worker` on every node, joined by one gRPC stream a node. [`Member`] starts it all.

mod blocking;
pub mod certs;
mod control_plane;
mod dashboard;
pub mod decide;
mod flow;
mod gauges;
mod leader;
mod local_user;
mod member;
mod model;
pub mod notices;
mod peers;
mod raft;
pub mod recovery;
mod security;
mod server;
#[cfg(test)]
mod simulation;
pub mod state;
mod supervisor;
mod timing;
mod version;
mod wire;
mod worker;

pub use local_user::{channel_to_trusted_user, is_loopback};
pub use member::{DEFAULT_ADDRESS, Member, MemberConfig};
pub use model::{
    AssignedPipeline, Assignment, Assignments, CheckpointRecord, CopyProgress, MAX_DEFINITION_BYTES, NodeId,
    ParsedPipeline, PipelineParser, Reset, SessionId, Shard, Shards, SinkHistory, TaskKey, TaskReport, TaskState,
    node_name,
};
pub use raft::LogWritten;
pub use security::{ClientTls, Security, TlsFiles, Token, endpoint};
pub use timing::Timing;
pub use version::Version;
pub use wire::describe as describe_status;
pub use worker::Worker;
