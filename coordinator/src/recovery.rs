//! This module makes a new cluster of one from what is left of an old one. The cluster has a new id, so no node of the
//! old cluster can join it or vote in it with its old log; and every old session is listed as unfenced.

use std::{collections::BTreeMap, path::Path};

use anyhow::{Context, Result, ensure};
use serde::Serialize;

use crate::{
    model::{new_node_id, unique_id},
    node_name,
    raft::{Identity, StateMachine, Store, decode_state},
    state::ClusterState,
    version::FORMAT,
};

/// The new cluster starts with this much.
#[derive(Debug, Serialize)]
pub struct Recovered {
    /// The node is `None` after a dry run.
    pub node: Option<String>,
    pub pipelines: usize,
    pub tasks: usize,
    /// Of several survivors, the one with the greatest epoch knows the most.
    pub last_epoch: u64,
}

/// This function turns a stopped node's data folder into a new cluster.
pub fn recover(data_dir: &Path, dry_run: bool) -> Result<Recovered> {
    let folder = data_dir.display();
    ensure!(
        Store::exists_in(data_dir),
        "{folder} is not the data folder of a node; give the --data-dir of a survivor"
    );
    let store = Store::open(data_dir, FORMAT)?;
    let state = StateMachine::latest_state(&store)?;
    ensure!(
        !state.nodes().is_empty() || !state.pipelines().is_empty(),
        "the node of {folder} never received the cluster's state; recover another, or restore a backup"
    );
    if dry_run {
        Ok(describe(&state))
    } else {
        found(&store, state)
    }
}

/// This function makes a new cluster from a backup, in a folder that no node has used.
pub fn restore(data_dir: &Path, backup: &[u8]) -> Result<Recovered> {
    let state = decode_state(backup, FORMAT).context("cannot read the backup")?;
    let store = Store::open(data_dir, FORMAT)?;
    ensure!(
        store.identity()?.is_none(),
        "{} belongs to a node already; restore into a new folder",
        data_dir.display()
    );
    found(&store, state)
}

fn describe(state: &ClusterState) -> Recovered {
    let (pipelines, tasks) = (state.pipelines().len(), state.tasks().len());
    Recovered {
        node: None,
        pipelines,
        tasks,
        last_epoch: state.last_epoch(),
    }
}

fn found(store: &Store, mut state: ClusterState) -> Result<Recovered> {
    let node = new_node_id();
    let recovered = Recovered {
        node: Some(node_name(node)),
        ..describe(&state)
    };
    state.reset_for_recovery();
    let identity = Identity {
        node,
        cluster: Some(unique_id()),
        ..store.identity()?.unwrap_or_default()
    };
    let identity = Identity {
        founder: false,
        addresses: BTreeMap::new(),
        ..identity
    };
    StateMachine::seed(store, &identity, &state)?;
    Ok(recovered)
}
