use std::time::Duration;

/// This type gives the pauses of a restart policy, which double up to a limit.
#[derive(Debug, Clone)]
pub struct Backoff {
    first: Duration,
    longest: Duration,
    next: Duration,
}

impl Backoff {
    pub const fn new(first: Duration, longest: Duration) -> Self {
        Self {
            first,
            longest,
            next: first,
        }
    }

    pub fn next_pause(&mut self) -> Duration {
        let pause = self.next;
        self.next = (pause * 2).min(self.longest);
        pause
    }

    /// The work has run well for a while, so its next failure gets the first pause again.
    pub fn reset(&mut self) {
        self.next = self.first;
    }
}
