//! This module paces the wait for what librdkafka cannot announce.

use std::time::{Duration, Instant};

use crate::REQUEST_TIMEOUT;

/// The first steps are short, so that a quick answer is seen at once. Later ones are longer, so that hundreds of
/// clients that wait for a slow broker do not slow it further.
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_whole_wait_takes_a_few_dozen_steps() {
        let (mut waited, mut steps) = (Duration::ZERO, 0);
        while waited < REQUEST_TIMEOUT {
            waited += Polling(Instant::now() - waited).step();
            steps += 1;
        }
        assert!((20..50).contains(&steps), "{steps} steps");
        assert!(!Polling(Instant::now() - waited).has_time());
    }
}
