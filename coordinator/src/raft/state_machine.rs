//! The state machine lives in memory. A restart loads the last snapshot and applies the log again.

use std::{collections::BTreeSet, io, sync::Arc};

use anyhow::{Context, Result};
use futures_util::{Stream, TryStreamExt};
use openraft::{
    EntryPayload, LogIdOptionExt, Membership, RaftSnapshotBuilder,
    storage::{EntryResponder, RaftStateMachine},
};
use parking_lot::{RwLock, RwLockReadGuard};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use super::{Entry, Identity, LogId, Meta, Snapshot, Store, StoredMembership, Types, Vote, log::failed, store::key};
use crate::{
    blocking,
    state::{ClusterState, CommandError, Outcome},
    version::ensure_readable,
};

/// A snapshot and a backup both have this form.
#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    format: u32,
    state: T,
}

pub(crate) fn encode_state(state: &ClusterState) -> Result<Vec<u8>> {
    Ok(serde_json::to_vec(&Versioned {
        format: state.format(),
        state,
    })?)
}

pub(crate) fn decode_state(bytes: &[u8], readable: u32) -> Result<ClusterState> {
    const DAMAGED: &str = "it is damaged, or is not the state of a tailrace cluster";
    let Versioned::<serde::de::IgnoredAny> { format, .. } = serde_json::from_slice(bytes).context(DAMAGED)?;
    ensure_readable(format, readable)?;
    let Versioned::<ClusterState> { mut state, .. } = serde_json::from_slice(bytes).context(DAMAGED)?;
    state.raise_format(format);
    state.rebuild_index();
    Ok(state)
}

/// The replica is this node's copy of the state. It may lag, except on a leader that a quorum has just confirmed.
pub(crate) struct Replica {
    state: RwLock<ClusterState>,
    revision: watch::Sender<u64>,
    /// This is the last entry in `state`. Raft's metrics may lag behind it.
    #[cfg(test)]
    pub applied: parking_lot::Mutex<Option<LogId>>,
}

impl Replica {
    pub fn read(&self) -> RwLockReadGuard<'_, ClusterState> {
        self.state.read()
    }

    pub fn changes(&self) -> watch::Receiver<u64> {
        self.revision.subscribe()
    }

    fn edit<T>(&self, edit: impl FnOnce(&mut ClusterState) -> T) -> T {
        let mut state = self.state.write();
        let result = edit(&mut state);
        self.revision.send_if_modified(|revision| {
            let has_changed = *revision != state.revision();
            *revision = state.revision();
            has_changed
        });
        result
    }
}

pub(crate) struct StateMachine {
    store: Store,
    replica: Arc<Replica>,
    applied: Option<LogId>,
    membership: StoredMembership,
}

impl StateMachine {
    pub fn open(store: Store) -> Result<Self> {
        let (meta, state) = match store.snapshot()? {
            Some((meta, data)) => (
                meta,
                decode_state(&data, store.readable).context("cannot read the data folder's snapshot")?,
            ),
            None => Default::default(),
        };
        let replica = Arc::new(Replica {
            state: RwLock::new(state),
            revision: watch::Sender::new(0),
            #[cfg(test)]
            applied: meta.last_log_id.into(),
        });
        Ok(Self {
            store,
            replica,
            applied: meta.last_log_id,
            membership: meta.last_membership,
        })
    }

    pub fn replica(&self) -> Arc<Replica> {
        self.replica.clone()
    }

    /// This function returns the state after every entry in the store. The last may not be known to be committed, but
    /// may have been.
    pub fn latest_state(store: &Store) -> Result<ClusterState> {
        let mut state_machine = Self::open(store.clone())?;
        for entry in store.entries(state_machine.applied.next_index().., usize::MAX)? {
            // A command that is refused here was refused when it was first applied too.
            let _ = state_machine.apply_entry(entry);
        }
        Ok(state_machine.replica.read().clone())
    }

    /// This function replaces all that the store holds, in one step, by a cluster of one that starts from `state`.
    pub fn seed(store: &Store, identity: &Identity, state: &ClusterState) -> Result<()> {
        let vote = Vote::new(1, identity.node);
        let first = LogId::new(vote.leader_id, 1);
        let membership = Membership::new_with_defaults(vec![BTreeSet::from([identity.node])], []);
        let last_membership = StoredMembership::new(Some(first), membership);
        let meta = Meta {
            last_log_id: Some(first),
            last_membership,
        };
        store.write(|tables| {
            tables.log.retain(|_, _| false)?;
            tables.put(key::IDENTITY, identity)?;
            tables.put(key::VOTE, &vote)?;
            tables.put(key::PURGED, &first)?;
            tables.raise_format(state.format())?;
            tables.put_snapshot(&meta, &encode_state(state)?)
        })
    }

    fn set_applied(&mut self, applied: Option<LogId>) {
        self.applied = applied;
        #[cfg(test)]
        self.replica.applied.lock().clone_from(&applied);
    }

    fn apply_entry(&mut self, entry: Entry) -> Outcome {
        self.set_applied(Some(entry.log_id));
        match entry.payload {
            EntryPayload::Blank => Ok(false),
            EntryPayload::Membership(membership) => {
                self.membership = StoredMembership::new(Some(entry.log_id), membership);
                Ok(true)
            }
            EntryPayload::Normal(proposal) if proposal.term != entry.log_id.leader_id.term => {
                Err(CommandError::Deposed)
            }
            EntryPayload::Normal(proposal) => self
                .replica
                .edit(|state| state.apply_audited(proposal.command, proposal.audit, proposal.unix_seconds)),
        }
    }
}

impl RaftStateMachine<Types> for StateMachine {
    type SnapshotData = Vec<u8>;
    type SnapshotBuilder = SnapshotBuilder;

    async fn applied_state(&mut self) -> io::Result<(Option<LogId>, StoredMembership)> {
        Ok((self.applied, self.membership.clone()))
    }

    async fn apply<S>(&mut self, mut entries: S) -> io::Result<()>
    where
        S: Stream<Item = io::Result<EntryResponder<Types>>> + Unpin + Send,
    {
        while let Some((entry, responder)) = entries.try_next().await? {
            let outcome = self.apply_entry(entry);
            if let Some(responder) = responder {
                responder.send(outcome);
            }
        }
        Ok(())
    }

    async fn get_snapshot_builder(&mut self) -> SnapshotBuilder {
        let meta = Meta {
            last_log_id: self.applied,
            last_membership: self.membership.clone(),
        };
        SnapshotBuilder {
            store: self.store.clone(),
            meta,
            state: Arc::new(self.replica.read().clone()),
        }
    }

    async fn install_snapshot(&mut self, meta: &Meta, snapshot: Vec<u8>) -> io::Result<()> {
        let (store, stored_meta) = (self.store.clone(), meta.clone());
        let state = off_thread(move || {
            let state = decode_state(&snapshot, store.readable).context("cannot read the leader's snapshot")?;
            store.write(|tables| {
                tables.raise_format(state.format())?;
                tables.put_snapshot(&stored_meta, &snapshot)
            })?;
            Ok(state)
        });
        let state = state.await.map_err(failed)?;
        self.replica.edit(|current| *current = state);
        self.set_applied(meta.last_log_id);
        self.membership = meta.last_membership.clone();
        Ok(())
    }

    async fn get_current_snapshot(&mut self) -> io::Result<Option<Snapshot>> {
        let store = self.store.clone();
        let stored = off_thread(move || store.snapshot()).await.map_err(failed)?;
        Ok(stored.map(|(meta, data)| Snapshot { meta, snapshot: data }))
    }
}

pub(crate) struct SnapshotBuilder {
    store: Store,
    meta: Meta,
    state: Arc<ClusterState>,
}

impl RaftSnapshotBuilder<Types> for SnapshotBuilder {
    type SnapshotData = Vec<u8>;

    async fn build_snapshot(&mut self) -> io::Result<Snapshot> {
        let (store, meta, state) = (self.store.clone(), self.meta.clone(), self.state.clone());
        let built = off_thread(move || {
            let data = encode_state(&state)?;
            store.write(|tables| {
                // A later snapshot may have come from the leader meanwhile, and the log been purged up to it.
                let is_overtaken = tables
                    .snapshot_meta()?
                    .is_some_and(|stored| stored.last_log_id > meta.last_log_id);
                if is_overtaken {
                    Ok(())
                } else {
                    tables.put_snapshot(&meta, &data)
                }
            })?;
            Ok(Snapshot { meta, snapshot: data })
        });
        built.await.map_err(failed)
    }
}

async fn off_thread<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    blocking::spawn(work).await?
}
