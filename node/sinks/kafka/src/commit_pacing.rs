//! This module decides when a transaction is due, and how large it may be.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use tokio::time::Instant;

/// A chunk of this size is encoded at once, whether or not a commit is due.
const FULL_CHUNK: usize = 8 << 20;
const FIRST_TRANSACTION: usize = 1 << 20;
const LARGEST_TRANSACTION: usize = 32 << 20;
/// A transaction above this size is slow for its size, and is never held back.
const SMALL_BYTES: usize = 256 << 10;
const MANY_PRODUCERS: usize = 8;
const SLOW: Duration = Duration::from_millis(200);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

static PRODUCERS: AtomicUsize = AtomicUsize::new(0);

pub struct CommitPacing {
    interval: Duration,
    transaction_timeout: Duration,
    /// This many chunks are sealed and not yet committed.
    unfinished: usize,
    /// The time counts from the last commit's start, so that a change after a quiet spell does not wait.
    due: Instant,
    /// Hundreds of producers that commit small transactions without pause keep a broker from finishing them. So on a
    /// node with many producers, one whose small commits are slow pauses between them.
    pause: Duration,
    pause_ends: Instant,
    /// Transactions start small and grow while they are quick, so that under a quota or on a slow link they still end
    /// before Kafka aborts them.
    pub most_bytes: usize,
}

impl CommitPacing {
    pub fn new(interval: Duration, transaction_timeout: Duration) -> Self {
        PRODUCERS.fetch_add(1, Relaxed);
        Self {
            interval,
            transaction_timeout,
            unfinished: 0,
            due: Instant::now(),
            pause: Duration::ZERO,
            pause_ends: Instant::now(),
            most_bytes: FIRST_TRANSACTION,
        }
    }

    pub fn is_full(&self, chunk_bytes: usize) -> bool {
        chunk_bytes >= FULL_CHUNK.min(self.most_bytes)
    }

    /// This method returns when a chunk of this size should be sealed. It goes on filling while others are before it.
    pub fn due(&self, chunk_bytes: usize) -> Option<Instant> {
        let is_held_back = chunk_bytes <= SMALL_BYTES && !self.pause.is_zero();
        let due = if is_held_back {
            self.due.max(self.pause_ends)
        } else {
            self.due
        };
        (self.unfinished == 0).then_some(due)
    }

    pub fn sealed(&mut self) {
        self.unfinished += 1;
    }

    pub fn committed(&mut self, chunks: usize, bytes: usize, started: Instant) {
        let took = started.elapsed();
        self.unfinished -= chunks;
        self.due = started + self.interval;
        self.pause = next_pause(self.pause, bytes, took, PRODUCERS.load(Relaxed));
        self.pause_ends = Instant::now() + self.pause;
        if took > self.transaction_timeout / 5 {
            self.most_bytes = (self.most_bytes / 2).max(SMALL_BYTES);
        } else if took < self.transaction_timeout / 15 {
            self.most_bytes = self.most_bytes.max(2 * bytes).min(LARGEST_TRANSACTION);
        }
    }
}

impl Drop for CommitPacing {
    fn drop(&mut self) {
        PRODUCERS.fetch_sub(1, Relaxed);
    }
}

fn next_pause(pause: Duration, bytes: usize, took: Duration, producers: usize) -> Duration {
    if producers <= MANY_PRODUCERS || bytes > SMALL_BYTES {
        Duration::ZERO
    } else if took > SLOW {
        (pause * 2).max(took).min(LONGEST_PAUSE)
    } else {
        pause.mul_f64(0.85)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_producer_backs_off_only_among_many_and_while_its_small_commits_are_slow() {
        let quick = Duration::from_millis(5);
        let slow = Duration::from_millis(600);
        assert_eq!(next_pause(slow, 100, slow, MANY_PRODUCERS), Duration::ZERO);
        assert_eq!(next_pause(slow, 8 << 20, slow, 100), Duration::ZERO);
        let congested = (0..5).fold(Duration::ZERO, |pause, _| next_pause(pause, 100, slow, 100));
        assert_eq!(congested, LONGEST_PAUSE);
        assert!((0..40).fold(congested, |pause, _| next_pause(pause, 100, quick, 100)) < quick);
    }

    #[tokio::test(start_paused = true)]
    async fn transactions_grow_to_what_the_link_carries_well_within_the_timeout() {
        let timeout = Duration::from_secs(30);
        let mut pacing = CommitPacing::new(Duration::ZERO, timeout);
        let mut settle_at = async |bytes_per_second: f64| {
            for _ in 0..10 {
                let (bytes, started) = (pacing.most_bytes, Instant::now());
                pacing.sealed();
                assert_eq!(pacing.due(1), None);
                tokio::time::advance(Duration::from_secs_f64(bytes as f64 / bytes_per_second)).await;
                pacing.committed(1, bytes, started);
            }
            pacing.most_bytes
        };
        assert_eq!(settle_at(1e6).await, 2 << 20);
        assert_eq!(settle_at(1e9).await, LARGEST_TRANSACTION);
        assert_eq!(settle_at(1e5).await, 512 << 10);
    }
}
