//! This module paces the attempts at one piece of work.

use std::time::Duration;

use tokio::time::Instant;

use crate::{Client, Error, Result};

const SHORTEST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

pub struct Retries<'a> {
    client: &'a Client,
    started: Instant,
    limit: Duration,
}

impl<'a> Retries<'a> {
    pub fn within(limit: Duration, client: &'a Client) -> Self {
        Self {
            client,
            started: Instant::now(),
            limit,
        }
    }

    /// This method gives the error back if it is final. The pauses grow with the wait, so that hundreds of producers do
    /// not slow a busy broker further.
    pub async fn pause_after(&self, error: Error) -> Result<()> {
        let waited = self.started.elapsed();
        if waited >= self.limit || !error.is_retriable(self.client.has_signed_in()) {
            return Err(error);
        }
        tokio::time::sleep((waited / 3).clamp(SHORTEST_PAUSE, LONGEST_PAUSE)).await;
        Ok(())
    }
}
