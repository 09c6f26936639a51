//! A transaction cannot begin until the broker has finished the one before, and librdkafka asks again every few
//! milliseconds. With hundreds of producers, those requests keep the broker from finishing. So on a node with many
//! producers, one whose small commits are slow pauses between them.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// A transaction above this size is slow for its size, and is never held back.
pub const SMALL_BYTES: usize = 256 << 10;
const MANY_PRODUCERS: usize = 8;
const SLOW: Duration = Duration::from_millis(200);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

static PRODUCERS: AtomicUsize = AtomicUsize::new(0);

pub struct CommitBackoff {
    pause: Duration,
    until: Instant,
}

impl CommitBackoff {
    pub fn new() -> Self {
        PRODUCERS.fetch_add(1, Relaxed);
        Self {
            pause: Duration::ZERO,
            until: Instant::now(),
        }
    }

    pub fn committed(&mut self, bytes: usize, took: Duration) {
        self.pause = next_pause(self.pause, bytes, took, PRODUCERS.load(Relaxed));
        self.until = Instant::now() + self.pause;
    }

    pub fn pause_left(&self) -> Duration {
        self.until.saturating_duration_since(Instant::now())
    }
}

impl Drop for CommitBackoff {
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
}
