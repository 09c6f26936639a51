//! This module holds the node's own view of its lease. [`crate::decide::leases`] says why it is safe.

use std::{
    sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    time::Duration,
};

use tokio::time::Instant;

pub(crate) struct Lease {
    origin: Instant,
    /// The deadline is zero without a session.
    deadline_micros: AtomicU64,
    granted_micros: AtomicU64,
    alone: AtomicBool,
    /// The node's stream has ended since the last grant.
    is_disconnected: AtomicBool,
}

impl Lease {
    pub fn new() -> Self {
        Self {
            origin: Instant::now(),
            deadline_micros: AtomicU64::new(0),
            granted_micros: AtomicU64::new(0),
            alone: AtomicBool::new(false),
            is_disconnected: AtomicBool::new(false),
        }
    }

    pub fn now(&self) -> Duration {
        self.origin.elapsed()
    }

    pub fn is_held(&self) -> bool {
        let deadline = self.deadline();
        !deadline.is_zero() && (self.alone.load(SeqCst) || self.now() < deadline)
    }

    /// The only member of a cluster keeps its lease however late its renewals are, since no other node can lead or
    /// take a task. Its own leader sets this, and clears it before admitting a second member.
    pub fn set_alone(&self, alone: bool) {
        self.alone.store(alone, SeqCst);
    }

    pub(super) fn deadline(&self) -> Duration {
        Duration::from_micros(self.deadline_micros.load(SeqCst))
    }

    pub(super) fn granted_at(&self) -> Duration {
        Duration::from_micros(self.granted_micros.load(SeqCst))
    }

    /// This method returns whether grants are coming as they should.
    pub(super) fn is_being_renewed(&self, time_limit: Duration) -> bool {
        self.is_held() && !self.is_disconnected.load(SeqCst) && self.now() < self.granted_at() + time_limit
    }

    pub(super) fn record_disconnect(&self) {
        self.is_disconnected.store(true, SeqCst);
    }

    pub(super) fn extend(&self, deadline: Duration) {
        self.is_disconnected.store(false, SeqCst);
        self.deadline_micros.fetch_max(deadline.as_micros() as u64, SeqCst);
        self.granted_micros.store(self.now().as_micros() as u64, SeqCst);
    }

    pub(super) fn give_up(&self) {
        self.deadline_micros.store(0, SeqCst);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_node_that_is_alone_outlasts_its_deadline() {
        let lease = Lease::new();
        lease.set_alone(true);
        assert!(!lease.is_held(), "it has no session yet");
        lease.extend(Duration::from_micros(1));
        std::thread::sleep(Duration::from_millis(1));
        assert!(lease.is_held());
        lease.set_alone(false);
        assert!(!lease.is_held());
    }
}
