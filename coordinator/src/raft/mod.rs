//! This module runs openraft, on redb and gRPC. A few nodes vote, and a few more follow the log as learners. On the
//! rest of a large cluster Raft is idle, and its copy of the state is empty or old.

mod log;
mod messages;
mod network;
mod state_machine;
mod store;

use std::{fmt, sync::Arc};

pub(crate) use messages::{AppendAnswer, Chunk, Incoming, encode_answer};
use openraft::{Config, EmptyNode, SnapshotPolicy, async_runtime::WatchReceiver, type_config::alias};
use serde::{Deserialize, Serialize};
pub(crate) use state_machine::{Replica, StateMachine, decode_state, encode_state};
pub use store::LogWritten;
pub(crate) use store::{Identity, Store};

use crate::{
    NodeId, Timing,
    peers::Peers,
    state::{Command, Outcome},
};

// Addresses are kept out of Raft's membership, so that nodes can find each other anew without a quorum.
openraft::declare_raft_types!(pub(crate) Types: D = Proposal, R = Outcome, NodeId = NodeId, Node = EmptyNode);

pub(crate) type Raft = openraft::Raft<Types, StateMachine>;
pub(crate) type Metrics = openraft::RaftMetrics<Types>;
pub(crate) type Vote = alias::VoteOf<Types>;
type Entry = alias::EntryOf<Types>;
type LogId = alias::LogIdOf<Types>;
type Meta = alias::SnapshotMetaOf<Types>;
type Snapshot = alias::SnapshotOf<Types, Vec<u8>>;
type StoredMembership = alias::StoredMembershipOf<Types>;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Proposal {
    /// The command was decided in this term. It is void in any other: a node can lose the leadership and regain it
    /// while a proposal waits, and another leader may have renewed leases in between.
    pub term: u64,
    pub unix_seconds: u64,
    pub command: Command,
    /// An operator's call has made the command. A release that does not know this field applies the command all the same.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub audit: Option<Box<tailrace_proto::AuditEntry>>,
}

/// The command is left out, since it may hold a secret.
impl fmt::Display for Proposal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a command of term {}", self.term)
    }
}

/// This function returns Raft's current metrics.
pub(crate) fn metrics(raft: &Raft) -> Metrics {
    raft.metrics().borrow_watched().clone()
}

pub(crate) async fn start(store: &Store, peers: Arc<Peers>, timing: &Timing) -> anyhow::Result<(Raft, Arc<Replica>)> {
    let election = timing.election.as_millis() as u64;
    let config = Config {
        heartbeat_interval: election * 3 / 14,
        election_timeout_min: election * 5 / 7,
        election_timeout_max: election,
        // The worker decides when to stand.
        enable_elect: false,
        enable_pre_vote: Some(true),
        // A former leader would stand with no pre-vote, and could unseat its successor.
        enable_leader_restore: Some(false),
        // A restarted voter hears from the leader well before it would stand.
        backoff: Some("200ms 200ms 200ms".to_owned()),
        snapshot_policy: SnapshotPolicy::LogsSinceLast(timing.snapshot_every),
        max_in_snapshot_log_to_keep: timing.snapshot_every / 4,
        ..Config::default()
    };
    let state_machine = StateMachine::open(store.clone())?;
    let replica = state_machine.replica();
    let id = peers.node();
    let raft = Raft::new(
        id,
        Arc::new(config.validate()?),
        network::Network(peers),
        store.clone(),
        state_machine,
    )
    .await?;
    Ok((raft, replica))
}

#[cfg(test)]
mod tests {
    use openraft::{
        StorageError,
        testing::log::{StoreBuilder, Suite},
    };
    use tempfile::TempDir;

    use super::*;

    struct OnDisk;

    impl StoreBuilder<Types, Store, StateMachine, TempDir> for OnDisk {
        async fn build(&self) -> Result<(TempDir, Store, StateMachine), StorageError<Types>> {
            let folder = TempDir::new().unwrap();
            let store = Store::open(folder.path(), crate::version::FORMAT).unwrap();
            Ok((folder, store.clone(), StateMachine::open(store).unwrap()))
        }
    }

    #[tokio::test]
    async fn the_storage_passes_the_suite_of_openraft() {
        Suite::test_all(OnDisk).await.unwrap();
    }
}
