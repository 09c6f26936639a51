//! Keeps a voter from unseating a leader that is well. openraft 0.9 has no pre-vote, so a voter that thaws, or that
//! the leader cannot call, would stand at once. A grant proves that a leader has a quorum; while they keep coming,
//! this node does not stand. Nor does it unless it could win: one that is heard but hears nobody, or whose log is short,
//! would stand again and again, and so keep the others from electing a leader.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use tokio::time::{sleep, timeout};

use super::Lease;
use crate::{
    Timing,
    peers::Peers,
    raft::{Raft, could_win},
};

const TICK: Duration = Duration::from_millis(100);
/// Longer than the time between renewals, and shorter than an election timeout. Counted in ticks, so that time
/// spent frozen is not.
const SILENT_TICKS: u32 = 8;
/// A node that is shutting down would only have to pass the office on again, so it stands as a last resort.
const SILENT_TICKS_WHEN_LEAVING: u32 = 25;

pub(crate) async fn restrain_elections(
    raft: Raft,
    peers: Arc<Peers>,
    lease: Arc<Lease>,
    leaving: Arc<AtomicBool>,
    timing: Timing,
) {
    let (mut last_grant, mut silent_ticks) = (lease.granted_at(), SILENT_TICKS);
    loop {
        sleep(TICK).await;
        let is_renewed = std::mem::replace(&mut last_grant, lease.granted_at()) != last_grant;
        silent_ticks = if is_renewed { 0 } else { silent_ticks.saturating_add(1) };
        let enough = if leaving.load(Ordering::Relaxed) { SILENT_TICKS_WHEN_LEAVING } else { SILENT_TICKS };
        let may_stand = silent_ticks >= enough && timeout(timing.election, could_win(&raft, &peers)).await == Ok(true);
        raft.runtime_config().elect(may_stand);
    }
}
