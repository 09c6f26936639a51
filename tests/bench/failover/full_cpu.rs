//! This phase keeps every core busy while nothing fails, and counts what the cluster does needlessly.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;
use std::{fs, hint, thread};

use testbed::cluster::moved;

use super::{PAUSE, Run};

const THREADS_PER_CORE: usize = 8;
/// The nodes' own work grows too, by this pause between each shard's transactions.
const BUSY_PAUSE: Duration = Duration::from_millis(100);

impl Run {
    pub(super) fn keep_cores_busy(&mut self, span: Duration) {
        let before = self.settled();
        let (lapses, elections) = (self.lapses(), self.elections());
        let threads = THREADS_PER_CORE * thread::available_parallelism().map_or(1, usize::from);
        self.pace(BUSY_PAUSE);
        let is_over = AtomicBool::new(false);
        thread::scope(|scope| {
            for _ in 0..threads {
                scope.spawn(|| {
                    while !is_over.load(Relaxed) {
                        hint::black_box((0..1000).map(hint::black_box).sum::<u64>());
                    }
                });
            }
            thread::sleep(span);
            is_over.store(true, Relaxed);
        });
        self.pace(PAUSE);
        let after = self.settled();
        println!(
            "{span:?} beside {threads} busy threads, the control plane {}: {} tasks moved or restarted, {} leases \
             lost, {} elections",
            if self.has_raised_priority() {
                "ahead of them"
            } else {
                "level with them"
            },
            moved(&before, &after).len(),
            self.lapses() - lapses,
            self.elections() - elections
        );
    }

    fn pace(&mut self, pause: Duration) {
        self.load.stop();
        self.load.start_paced(|_| pause);
    }

    fn lapses(&self) -> usize {
        self.times_logged("stopping this node's tasks")
    }

    fn elections(&self) -> usize {
        self.times_logged("leading the cluster")
    }

    fn times_logged(&self, text: &str) -> usize {
        let logs = self.cluster.nodes.iter().map(|node| node.tailrace.process.log());
        logs.map(|log| log.matches(text).count()).sum()
    }

    /// A node raises the priority of some threads where the system lets it.
    fn has_raised_priority(&self) -> bool {
        /// In proc_pid_stat(5), `nice` is this many fields after the thread's name.
        const NICE: usize = 16;
        let threads = fs::read_dir(format!("/proc/{}/task", self.cluster.nodes[0].tailrace.process.pid()));
        let levels = Vec::from_iter(threads.expect("the node runs").filter_map(|thread| {
            let stat = fs::read_to_string(thread.ok()?.path().join("stat")).ok()?;
            stat.rsplit_once(')')?
                .1
                .split_whitespace()
                .nth(NICE)?
                .parse::<i32>()
                .ok()
        }));
        levels.iter().min() < levels.iter().max()
    }
}
