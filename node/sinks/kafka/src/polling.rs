//! Waiting for what librdkafka cannot announce.

use std::time::{Duration, Instant};

use crate::client::REQUEST_TIMEOUT;

/// Short steps at first, so that a quick answer is seen at once; then longer ones, so that hundreds of clients that
/// wait for a slow broker do not slow it further.
pub struct Polling(Instant);

impl Polling {
    pub fn start() -> Self {
        Self(Instant::now())
    }

    pub fn step(&self) -> Duration {
        (self.0.elapsed() / 3).clamp(Duration::from_millis(2), Duration::from_millis(500))
    }

    pub fn has_time(&self) -> bool {
        self.0.elapsed() < REQUEST_TIMEOUT
    }
}
