//! openraft, on redb and gRPC. A few nodes vote, and a few more follow the log as learners. On the rest of a large
//! cluster Raft is idle, and its copy of the state is empty or old.

mod log;
mod machine;
mod network;
mod pre_vote;
mod runtime;
mod store;
mod votes;

use std::{io::Cursor, sync::Arc};

pub(crate) use machine::{Machine, Replica, decode_state, encode_state};
use openraft::{Config, EmptyNode, SnapshotPolicy};
pub(crate) use pre_vote::could_win;
use runtime::Runtime;
use serde::{Deserialize, Serialize};
pub use store::LogWritten;
pub(crate) use store::{Identity, Store};
pub(crate) use votes::vote;

use crate::{
    NodeId, Timing,
    peers::Peers,
    state::{Command, Outcome},
};

// Addresses are kept out of Raft's membership, so that nodes can find each other anew without a quorum.
openraft::declare_raft_types!(
    pub(crate) Types: D = Proposal, R = Outcome, NodeId = NodeId, Node = EmptyNode, AsyncRuntime = Runtime
);

pub(crate) type Raft = openraft::Raft<Types>;
pub(crate) type Entry = openraft::Entry<Types>;
type StorageResult<T> = Result<T, openraft::StorageError<NodeId>>;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Proposal {
    /// The term in which it was decided. It is void in any other: a node can lose office and regain it while a
    /// proposal waits, and another leader may have renewed leases in between.
    pub term: u64,
    pub unix_seconds: u64,
    pub command: Command,
}

pub(crate) async fn start(store: &Store, peers: Arc<Peers>, timing: &Timing) -> anyhow::Result<(Raft, Arc<Replica>)> {
    let election = timing.election.as_millis() as u64;
    let config = Config {
        heartbeat_interval: election * 3 / 14,
        election_timeout_min: election * 5 / 7,
        election_timeout_max: election,
        // The worker decides when to stand.
        enable_elect: false,
        install_snapshot_timeout: 30_000,
        snapshot_max_chunk_size: 1 << 20,
        snapshot_policy: SnapshotPolicy::LogsSinceLast(timing.snapshot_every),
        max_in_snapshot_log_to_keep: timing.snapshot_every / 4,
        ..Config::default()
    };
    let machine = Machine::open(store.clone())?;
    let replica = machine.replica();
    let id = peers.node();
    let raft = Raft::new(id, Arc::new(config.validate()?), network::Network(peers), store.clone(), machine).await?;
    Ok((raft, replica))
}

#[cfg(test)]
mod tests {
    use openraft::testing::{StoreBuilder, Suite};
    use tempfile::TempDir;

    use super::*;

    struct OnDisk;

    impl StoreBuilder<Types, Store, Machine, TempDir> for OnDisk {
        async fn build(&self) -> StorageResult<(TempDir, Store, Machine)> {
            let folder = TempDir::new().unwrap();
            let store = Store::open(folder.path(), crate::version::FORMAT).unwrap();
            Ok((folder, store.clone(), Machine::open(store).unwrap()))
        }
    }

    #[test]
    fn the_storage_passes_the_suite_of_openraft() {
        Suite::test_all(OnDisk).unwrap();
    }
}
