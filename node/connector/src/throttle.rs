use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Rates {
    pub rows_per_second: Option<f64>,
    pub bytes_per_second: Option<f64>,
}

/// This type paces batches to rates that may change at any time. A batch passes once those before it are paid for.
pub struct Throttle {
    state: Mutex<(Rates, Instant)>,
    changed: Notify,
}

impl Default for Throttle {
    fn default() -> Self {
        Self {
            state: Mutex::new((Rates::default(), Instant::now())),
            changed: Notify::new(),
        }
    }
}

impl Throttle {
    pub fn rates(&self) -> Rates {
        self.state.lock().0
    }

    pub fn set(&self, rates: Rates) {
        let mut state = self.state.lock();
        if state.0 != rates {
            *state = (rates, Instant::now());
            self.changed.notify_waiters();
        }
    }

    pub async fn pass(&self, rows: usize, bytes: usize) {
        // Timers round up, so a little credit is needed to reach the rate with small batches.
        const CREDIT: Duration = Duration::from_millis(20);
        let changed = self.changed.notified();
        let turn = {
            let (rates, paid_until) = &mut *self.state.lock();
            if *rates == Rates::default() {
                return;
            }
            let seconds = |amount: usize, rate: Option<f64>| rate.map_or(0.0, |rate| amount as f64 / rate);
            let cost = seconds(rows, rates.rows_per_second).max(seconds(bytes, rates.bytes_per_second));
            let turn = (*paid_until).max(Instant::now() - CREDIT);
            *paid_until = turn + Duration::from_secs_f64(cost);
            turn
        };
        tokio::select! {
            () = tokio::time::sleep_until(turn) => {}
            () = changed => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn the_tighter_rate_sets_the_pace() {
        let throttle = Throttle::default();
        throttle.set(Rates {
            rows_per_second: Some(100.0),
            bytes_per_second: Some(1000.0),
        });
        let start = Instant::now();
        for _ in 0..11 {
            throttle.pass(10, 1000).await;
        }
        assert_eq!(start.elapsed().as_secs(), 10);
    }

    #[tokio::test(start_paused = true)]
    async fn lifting_a_limit_frees_a_waiting_batch() {
        let throttle = Throttle::default();
        throttle.set(Rates {
            rows_per_second: Some(1.0),
            bytes_per_second: None,
        });
        let start = Instant::now();
        throttle.pass(1000, 0).await;
        tokio::join!(throttle.pass(1, 0), async { throttle.set(Rates::default()) });
        assert_eq!(start.elapsed().as_secs(), 0);
    }
}
