//! This module decides when this node asks for a pre-vote, in place of openraft's timer.
//!
//! That timer gives an election less time than its writes take on a busy machine, so the next would undo it. It also
//! knows nothing of grants, each of which proves that a leader has a quorum, or of a node that is shutting down.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use openraft::{Instant as _, ServerState, TokioInstant};
use tokio::time::sleep;

use super::Lease;
use crate::{NodeId, Timing, peers::Peers, raft::Raft};

const TICK: Duration = Duration::from_millis(100);
/// This time is longer than that between renewals, and no longer than the wait to stand. It is counted in ticks, so
/// that time spent frozen does not count.
const SILENT_TICKS: u32 = 7;
/// A node that is shutting down would only have to transfer the leadership again, so it stands as a last resort.
const SILENT_TICKS_WHEN_LEAVING: u32 = 16;

pub(crate) async fn stand_for_elections(
    raft: Raft,
    peers: Arc<Peers>,
    lease: Arc<Lease>,
    leaving: Arc<AtomicBool>,
    timing: Timing,
) {
    let mut last_grant = lease.granted_at();
    let mut silent_ticks = SILENT_TICKS;
    loop {
        sleep(TICK).await;
        let granted_at = lease.granted_at();
        let is_renewed = granted_at != last_grant;
        last_grant = granted_at;
        silent_ticks = if is_renewed { 0 } else { silent_ticks.saturating_add(1) };
        let enough = if leaving.load(Ordering::Relaxed) {
            SILENT_TICKS_WHEN_LEAVING
        } else {
            SILENT_TICKS
        };
        if silent_ticks < enough {
            continue;
        }
        let Some(timer) = ElectionTimer::of(&raft, peers.node()).await else {
            continue;
        };
        let left = timer.wait(timing.election).saturating_sub(timer.since.elapsed());
        if left > timing.election {
            continue;
        }
        sleep(left).await;
        let voting = peers.voting.lock().await;
        if ElectionTimer::of(&raft, peers.node()).await == Some(timer) && lease.granted_at() == last_grant {
            let _ = raft.trigger().elect(true).await;
            drop(voting);
            // The next round would discard the answers to this one.
            sleep(timing.election / 2).await;
        }
    }
}

/// The timer has run since a voter that does not lead last heard its leader, or cast a vote.
#[derive(Clone, Copy, PartialEq)]
struct ElectionTimer {
    since: TokioInstant,
    is_unopposed: bool,
    has_leader: bool,
}

impl ElectionTimer {
    async fn of(raft: &Raft, node: NodeId) -> Option<Self> {
        let timer = raft.with_raft_state(move |state| {
            // A node whose vote is being taken away may be the only one that can finish that change.
            let (before, after) = (state.membership_state.committed(), state.membership_state.effective());
            let may_stand = before.voter_ids().chain(after.voter_ids()).any(|voter| voter == node);
            if !may_stand || state.server_state == ServerState::Leader {
                return None;
            }
            let is_unopposed = state.server_state == ServerState::Follower && after.voter_ids().eq([node]);
            Some(Self {
                since: state.vote_last_modified()?,
                is_unopposed,
                has_leader: state.vote_ref().is_committed(),
            })
        });
        timer.await.ok()?
    }

    /// This method returns how long the timer must run before the voter stands. After a heartbeat the others refuse
    /// their votes for `election`. After a vote the wait is longer: an election takes several writes to disk in a row,
    /// and on a busy machine a voter that stood sooner would undo it just as it was won.
    fn wait(&self, election: Duration) -> Duration {
        if self.is_unopposed {
            Duration::ZERO
        } else if self.has_leader {
            election + rand::random_range(Duration::ZERO..=election * 2 / 7)
        } else {
            election + rand::random_range(election * 5 / 7..=election)
        }
    }
}
