//! The control plane decides through Raft which node runs which task. It knows no source and no sink.
//!
//! [`state`] says what should be, and only commands in the Raft log change it. [`decide`] holds every decision, as
//! functions with no I/O and no clock of their own. `leader` carries them out on the node that leads, and `worker` on
//! every node, with one gRPC stream between each node and the leader. `supervisor` runs their long-lived jobs, and
//! [`Member`] starts it all.

mod blocking;
pub mod certs;
mod control_plane;
mod dashboard;
pub mod decide;
mod flow;
mod gauges;
pub mod inspection;
mod leader;
mod local_user;
mod member;
mod model;
pub mod notices;
mod peers;
mod priority;
mod raft;
pub mod recovery;
mod security;
mod server;
#[cfg(test)]
mod simulation;
pub mod state;
mod succession;
mod supervisor;
mod timing;
mod version;
mod wire;
mod worker;

pub use local_user::{channel_to_trusted_user, is_loopback};
pub use member::{DEFAULT_ADDRESS, Member, MemberConfig};
pub use model::{
    AssignedPipeline, Assignment, Assignments, CheckpointRecord, CopyProgress, MAX_DEFINITION_BYTES, NodeId,
    ParsedPipeline, PartialCopy, PipelineParser, Purged, Reset, SessionId, Shard, Shards, SinkHistory, TaskKey,
    TaskReport, TaskState, node_name,
};
pub use raft::LogWritten;
pub use security::{ClientTls, Security, TlsFiles, Token, endpoint};
pub use server::access::{CHALLENGE, HttpCaller, SIGN_IN};
pub use succession::{Handover, HandoverStep, Predecessor, Succession};
pub use timing::Timing;
pub use version::Version;
pub use wire::describe as describe_status;
pub use worker::Worker;
