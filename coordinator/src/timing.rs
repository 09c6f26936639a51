//! This module holds every interval and pace of the control plane.

use std::time::Duration;

#[derive(Clone, Debug)]
pub struct Timing {
    /// A node may run its tasks for this long after it asks for a renewal. Each node has its own setting.
    pub lease: Duration,
    /// A voter stays with a leader that it no longer hears for this long. It stands for election soon
    /// afterwards.
    pub election: Duration,
    /// This many tasks move at once for balance, and as many again for each node that drains.
    pub move_batch: usize,
    pub balance_interval: Duration,
    pub drain_interval: Duration,
    /// Nodes report their load, and the leader looks at it, this often.
    pub load_interval: Duration,
    /// A voter without a session for this long is replaced.
    pub voter_grace: Duration,
    /// A node without a session for this long is no longer listed, though it may return.
    pub forget_after: Duration,
    pub topology_poll: Duration,
    /// A topology must stay the same for this long before the shards that it lacks are removed.
    pub topology_debounce: Duration,
    /// A shard that has left its pipeline may return for this long before its source frees what the server keeps for
    /// it. Each leader counts the period anew.
    pub retire_grace: Duration,
    /// A source has this long to free that. Every node needs the same value, since a new leader waits this long for the
    /// calls of the last.
    pub retire_timeout: Duration,
    /// A snapshot is taken after this many log entries.
    pub snapshot_every: u64,
    /// This many nodes follow the Raft log, the voters among them. The rest only run tasks.
    pub replicas: usize,
}

impl Default for Timing {
    fn default() -> Self {
        Self {
            lease: Duration::from_secs(3),
            election: Duration::from_millis(700),
            move_batch: 32,
            balance_interval: Duration::from_secs(1),
            drain_interval: Duration::from_millis(250),
            load_interval: Duration::from_secs(5),
            voter_grace: Duration::from_secs(30),
            forget_after: Duration::from_secs(24 * 3600),
            topology_poll: Duration::from_secs(1),
            topology_debounce: Duration::from_secs(3),
            retire_grace: Duration::from_secs(600),
            retire_timeout: Duration::from_secs(10),
            snapshot_every: 1000,
            replicas: 7,
        }
    }
}

impl Timing {
    pub(crate) const LEASES: std::ops::RangeInclusive<Duration> = Duration::from_secs(1)..=Duration::from_secs(600);

    pub(crate) fn renew_interval(&self) -> Duration {
        (self.lease / 10).min(Duration::from_millis(500))
    }

    /// This method returns how long a node goes without a grant before it asks the others who leads.
    pub(crate) fn suspicion_timeout(&self) -> Duration {
        self.renew_interval() * 3
    }

    /// This method returns how long a node goes without a grant before it gives its connection up. The next one must
    /// be made in the same time, which takes several round trips.
    pub(crate) fn silence_timeout(&self) -> Duration {
        (self.lease / 2).min(Duration::from_millis(1500))
    }
}
