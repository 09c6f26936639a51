//! A node's changes in flight draw on one pool of memory.
//!
//! Half is divided evenly among the tasks, so a backlog or a stalled sink elsewhere cannot starve one. The other half
//! goes to whoever asks, so a hot shard among idle ones is not held to its sliver; but no task takes more than a
//! quarter, which keeps a sink busy and leaves something to borrow. A task that holds nothing may always reserve, or a
//! row larger than its share could never pass. It follows that a waiting task holds something, and only needs waking
//! when that is returned.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use tokio::sync::Notify;

pub struct MemoryPool {
    limit: usize,
    held: AtomicUsize,
    tasks: AtomicUsize,
}

impl MemoryPool {
    pub fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self {
            limit,
            held: AtomicUsize::new(0),
            tasks: AtomicUsize::new(0),
        })
    }

    pub fn share(self: &Arc<Self>) -> Arc<MemoryQuota> {
        self.tasks.fetch_add(1, Relaxed);
        Arc::new(MemoryQuota {
            pool: self.clone(),
            held: AtomicUsize::new(0),
            returned: Notify::new(),
        })
    }
}

/// Each task has a quota, which is its part of the pool.
pub struct MemoryQuota {
    pool: Arc<MemoryPool>,
    held: AtomicUsize,
    returned: Notify,
}

impl MemoryQuota {
    /// This method returns what this task can hold whatever the others do.
    pub fn guaranteed(&self) -> usize {
        self.pool.limit / 2 / self.pool.tasks.load(Relaxed).max(2)
    }

    /// This method returns a new quota of the same pool, for a buffer that belongs to no one task.
    pub fn sibling(&self) -> Arc<Self> {
        self.pool.share()
    }

    pub fn held(&self) -> usize {
        self.held.load(Relaxed)
    }

    pub async fn reserve(self: &Arc<Self>, bytes: usize) -> Reservation {
        loop {
            // Capture and a repair may both be waiting, so each must be woken.
            let returned = self.returned.notified();
            if self.admits(bytes) {
                break;
            }
            returned.await;
        }
        let mut reservation = self.reserve_nothing();
        reservation.resize(bytes);
        reservation
    }

    pub fn reserve_nothing(self: &Arc<Self>) -> Reservation {
        Reservation {
            quota: self.clone(),
            bytes: 0,
        }
    }

    /// This method says whether so many more bytes could be reserved without waiting.
    pub fn admits(&self, bytes: usize) -> bool {
        let held = self.held();
        let limit = self.pool.limit;
        let may_borrow = held + bytes <= limit / 4 && self.pool.held.load(Relaxed) + bytes <= limit / 2;
        held == 0 || held + bytes <= self.guaranteed() || may_borrow
    }
}

impl Drop for MemoryQuota {
    fn drop(&mut self) {
        self.pool.tasks.fetch_sub(1, Relaxed);
    }
}

pub struct Reservation {
    quota: Arc<MemoryQuota>,
    bytes: usize,
}

impl Reservation {
    pub(crate) fn leaves_no_room(&self) -> bool {
        !self.quota.admits(self.bytes)
    }

    /// Resizing never waits, since the memory is in use already. Later reservations pay for it.
    pub fn resize(&mut self, bytes: usize) {
        let growth = bytes.wrapping_sub(self.bytes);
        self.quota.held.fetch_add(growth, Relaxed);
        self.quota.pool.held.fetch_add(growth, Relaxed);
        if bytes < self.bytes {
            self.quota.returned.notify_waiters();
        }
        self.bytes = bytes;
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.resize(0);
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    async fn fill(share: &Arc<MemoryQuota>) -> Vec<Reservation> {
        let mut held = Vec::new();
        while let Ok(reservation) = tokio::time::timeout(Duration::from_secs(1), share.reserve(10)).await {
            held.push(reservation);
        }
        held
    }

    #[tokio::test(start_paused = true)]
    async fn backlogs_borrow_half_and_leave_the_others_their_shares() {
        let pool = MemoryPool::new(1000);
        let shares: Vec<_> = (0..5).map(|_| pool.share()).collect();
        let mut held = Vec::new();
        for share in &shares {
            held.push(fill(share).await);
        }
        assert_eq!(
            shares.iter().map(|share| share.held()).collect::<Vec<_>>(),
            [250, 250, 100, 100, 100]
        );
        held.clear();
        assert_eq!(fill(&shares[4]).await.len(), 25);
    }

    #[tokio::test(start_paused = true)]
    async fn a_row_larger_than_the_budget_passes_alone() {
        let share = MemoryPool::new(1000).share();
        let huge = share.reserve(5000).await;
        assert!(fill(&share).await.is_empty());
        drop(huge);
        assert_eq!(share.held(), 0);
    }
}
