//! The pacer changes each shard's only row once in a period, one shard after another.

use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use testbed::Load;

/// Its thread also ends when it is dropped.
pub struct Pacer {
    running: mpsc::Sender<()>,
    thread: JoinHandle<()>,
}

impl Pacer {
    pub fn start(load: Arc<Load>, shards: usize, period: Duration) -> Self {
        let (running, stopped) = mpsc::channel();
        let thread = thread::spawn(move || {
            let mut due = Instant::now();
            for shard in (0..shards).cycle() {
                load.update_all(shard);
                due += period / shards as u32;
                let pause = due.saturating_duration_since(Instant::now());
                if stopped.recv_timeout(pause) != Err(RecvTimeoutError::Timeout) {
                    break;
                }
            }
        });
        Self { running, thread }
    }

    pub fn stop(self) {
        drop(self.running);
        self.thread.join().expect("the pacer does not panic");
    }
}
