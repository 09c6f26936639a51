//! A transaction cannot begin until the broker has finished the one before, and librdkafka asks again every few
//! milliseconds. With hundreds of producers those requests are what keeps the broker from finishing. So where a node has
//! many, one whose small commits are slow rests between them.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// A transaction above this size is slow for its size, and is never held back.
pub const SMALL_BYTES: usize = 256 << 10;
const CROWD: usize = 8;
const SLOW: Duration = Duration::from_millis(200);
const LONGEST_REST: Duration = Duration::from_secs(2);

static PRODUCERS: AtomicUsize = AtomicUsize::new(0);

pub struct CommitBackoff {
    rest: Duration,
    until: Instant,
}

impl CommitBackoff {
    pub fn new() -> Self {
        PRODUCERS.fetch_add(1, Relaxed);
        Self { rest: Duration::ZERO, until: Instant::now() }
    }

    pub fn committed(&mut self, bytes: usize, took: Duration) {
        self.rest = next_rest(self.rest, bytes, took, PRODUCERS.load(Relaxed));
        self.until = Instant::now() + self.rest;
    }

    pub fn rest_left(&self) -> Duration {
        self.until.saturating_duration_since(Instant::now())
    }
}

impl Drop for CommitBackoff {
    fn drop(&mut self) {
        PRODUCERS.fetch_sub(1, Relaxed);
    }
}

fn next_rest(rest: Duration, bytes: usize, took: Duration, producers: usize) -> Duration {
    match took > SLOW {
        _ if producers <= CROWD || bytes > SMALL_BYTES => Duration::ZERO,
        true => (rest * 2).max(took).min(LONGEST_REST),
        false => rest.mul_f64(0.85),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_crowded_producer_of_small_slow_commits_rests_and_it_recovers() {
        let (quick, slow) = (Duration::from_millis(5), Duration::from_millis(600));
        assert_eq!(next_rest(slow, 100, slow, CROWD), Duration::ZERO);
        assert_eq!(next_rest(slow, 8 << 20, slow, 100), Duration::ZERO);
        let congested = (0..5).fold(Duration::ZERO, |rest, _| next_rest(rest, 100, slow, 100));
        assert_eq!(congested, LONGEST_REST);
        assert!((0..40).fold(congested, |rest, _| next_rest(rest, 100, quick, 100)) < quick);
    }
}
