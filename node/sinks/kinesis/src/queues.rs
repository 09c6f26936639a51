//! This module holds the records that wait, and decides which of them may go.
//!
//! Each key has a queue, found by its hash. Only the first record of that queue is ever in its shard's queue or in a
//! call, and the next takes its place once it is acknowledged. So a key's records arrive in order, and no key waits for
//! another.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use md5::{Digest, Md5};
use tailrace_connector::format::Route;

use crate::rate_limiter::{self, RateLimiter};

/// This is half of what Kinesis allows now, and all that it and its emulators once did. A larger record goes alone.
const CALL_BYTES: usize = 5 << 20;
const HOT_FOLLOWERS: usize = 8;
/// A record takes this much memory here beyond its bytes.
const BOOKKEEPING: usize = 256;

pub struct QueuedRecord {
    /// The number stands for one attempt of one task.
    pub attempt: u64,
    /// The record belongs to this part of the attempt's output.
    pub part: u64,
    pub route: Arc<Route>,
    pub key: String,
    pub data: Bytes,
    /// Kinesis chooses the shard by this hash of the key.
    hash_key: u128,
    /// This is 0, unless the record needs no order among its key's records. Then it has a number of its own.
    pub sub_key: u64,
    arrival: u64,
    /// The record has waited for its key already, and others may wait for it.
    is_urgent: bool,
    /// So many records wait for this one that its key's pace holds the task back.
    pub is_hot: bool,
}

impl QueuedRecord {
    pub fn new(attempt: u64, route: Arc<Route>, key: String, data: Bytes) -> Self {
        Self {
            attempt,
            part: 0,
            route,
            hash_key: hash(key.as_bytes()),
            sub_key: 0,
            key,
            data,
            arrival: 0,
            is_urgent: false,
            is_hot: false,
        }
    }

    pub fn size(&self) -> usize {
        self.key.len() + self.data.len()
    }

    pub fn memory(&self) -> usize {
        self.size() + BOOKKEEPING
    }

    /// Tasks have no order among them, so each has its own queues.
    fn queue(&self) -> (u64, u128, u64) {
        (self.attempt, self.hash_key, self.sub_key)
    }
}

pub fn hash(key: &[u8]) -> u128 {
    u128::from_be_bytes(Md5::digest(key).into())
}

pub struct ShardQueue {
    pub shard: String,
    start: u128,
    pub limiter: RateLimiter,
    /// The records go in order of arrival, since the oldest holds back a checkpoint.
    ready: BTreeMap<u64, QueuedRecord>,
    /// This many seconds of the shard's limits on records and bytes were used since the last review.
    pub used: [f64; 2],
}

impl ShardQueue {
    fn may_send(&self) -> bool {
        self.ready
            .first_key_value()
            .is_some_and(|(_, item)| self.limiter.allows(item.is_urgent))
    }

    pub fn waits_for_credit(&self) -> bool {
        !self.ready.is_empty() && !self.may_send()
    }
}

#[derive(Default)]
pub struct Queues {
    /// The queues are in order of their hash keys keys. There are some before any record comes.
    pub shard_queues: Vec<ShardQueue>,
    /// Each key that has a record in a shard's queue or in a call keeps its later records here.
    followers: HashMap<(u64, u128, u64), VecDeque<QueuedRecord>>,
    arrivals: u64,
    next_shard: usize,
}

impl Queues {
    /// This method takes on the stream's shards, each with its first hash key. Returns whether they have changed.
    pub fn reshard(&mut self, shards: &[(u128, String)], now: Instant) -> bool {
        if self
            .shard_queues
            .iter()
            .map(|shard_queue| &shard_queue.shard)
            .eq(shards.iter().map(|(_, shard)| shard))
        {
            return false;
        }
        let mut limiters = HashMap::new();
        let mut ready = Vec::new();
        for shard_queue in self.shard_queues.drain(..) {
            limiters.insert(shard_queue.shard, shard_queue.limiter);
            ready.extend(shard_queue.ready.into_values());
        }
        for (start, shard) in shards.iter().cloned() {
            let limiter = limiters.remove(&shard).unwrap_or_else(|| RateLimiter::new(now));
            self.shard_queues.push(ShardQueue {
                shard,
                start,
                limiter,
                ready: BTreeMap::new(),
                used: [0.0; 2],
            });
        }
        for item in ready {
            self.make_ready(item);
        }
        true
    }

    pub fn shard_index(&self, item: &QueuedRecord) -> usize {
        self.shard_queues
            .partition_point(|shard_queue| shard_queue.start <= item.hash_key)
            .saturating_sub(1)
    }

    fn make_ready(&mut self, item: QueuedRecord) {
        let index = self.shard_index(&item);
        self.shard_queues[index].ready.insert(item.arrival, item);
    }

    pub fn push(&mut self, mut item: QueuedRecord) {
        item.arrival = self.arrivals;
        self.arrivals += 1;
        match self.followers.entry(item.queue()) {
            Entry::Occupied(mut queue) => queue.get_mut().push_back(item),
            Entry::Vacant(queue) => {
                queue.insert(VecDeque::new());
                self.make_ready(item);
            }
        }
    }

    pub fn may_send(&self) -> bool {
        self.shard_queues.iter().any(ShardQueue::may_send)
    }

    /// This method takes the records for one call. The shards take turns at being first.
    pub fn take(&mut self, most: usize) -> Vec<QueuedRecord> {
        let mut items = Vec::new();
        let mut bytes = 0;
        for _ in 0..self.shard_queues.len() {
            self.next_shard = (self.next_shard + 1) % self.shard_queues.len();
            let shard_queue = &mut self.shard_queues[self.next_shard];
            while shard_queue.may_send()
                && let Some(first) = shard_queue.ready.first_entry()
            {
                let is_too_large = bytes + first.get().size() > CALL_BYTES && !items.is_empty();
                if items.len() == most || is_too_large {
                    return items;
                }
                let item = first.remove();
                bytes += item.size();
                shard_queue.limiter.spend(item.size());
                for (used, cost) in shard_queue.used.iter_mut().zip(rate_limiter::cost(item.size())) {
                    *used += cost;
                }
                items.push(item);
            }
            if items.len() == most {
                break;
            }
        }
        items
    }

    pub fn acknowledge(&mut self, item: &QueuedRecord) {
        let Entry::Occupied(mut queue) = self.followers.entry(item.queue()) else {
            return;
        };
        let is_hot = queue.get().len() >= HOT_FOLLOWERS;
        match queue.get_mut().pop_front() {
            Some(next) => self.make_ready(QueuedRecord {
                is_urgent: true,
                is_hot,
                ..next
            }),
            None => drop(queue.remove()),
        }
    }

    pub fn retry(&mut self, item: QueuedRecord) {
        if self.followers.contains_key(&item.queue()) {
            self.make_ready(QueuedRecord {
                is_urgent: false,
                ..item
            });
        }
    }

    /// This method forgets the records of attempts that are over. Their tasks read them again.
    pub fn discard(&mut self, is_over: impl Fn(u64) -> bool) {
        self.followers.retain(|(attempt, ..), _| !is_over(*attempt));
        for shard_queue in &mut self.shard_queues {
            shard_queue.ready.retain(|_, item| !is_over(item.attempt));
        }
    }

    /// This method returns the count of all records, and the length and one record of the longest key's queue.
    pub fn backlog(&self) -> (usize, Option<(usize, &QueuedRecord)>) {
        let longest = self.followers.values().max_by_key(|queue| queue.len());
        let all = self.followers.values().map(|queue| queue.len() + 1).sum();
        (all, longest.and_then(|queue| Some((queue.len() + 1, queue.front()?))))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;
    use std::time::Duration;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use tailrace_change::TableName;

    use super::*;

    fn item(key: &str, data: Vec<u8>) -> QueuedRecord {
        QueuedRecord::new(
            0,
            Arc::new(Route::to(String::new(), TableName::new("d", "t"))),
            key.into(),
            data.into(),
        )
    }

    fn shards(count: u128) -> Vec<(u128, String)> {
        (0..count)
            .map(|index| (u128::MAX / count * index, format!("{index} of {count}")))
            .collect()
    }

    fn queues(count: u128, now: Instant) -> Queues {
        let mut queues = Queues::default();
        queues.reshard(&shards(count), now);
        queues
    }

    #[test]
    fn a_key_is_hashed_as_kinesis_does() {
        assert_eq!(hash(b"a"), 0x0cc175b9c0f1b6a831c399e269772661);
    }

    #[test]
    fn calls_are_full_within_the_limits_on_count_and_bytes() {
        let mut queues = queues(100, Instant::now());
        (0..1200).for_each(|key| queues.push(item(&key.to_string(), vec![0; 10])));
        assert_eq!([(); 4].map(|()| queues.take(500).len()), [500, 500, 200, 0]);
        for (key, mebibytes) in [("a", 2), ("b", 2), ("c", 2), ("d", 9)] {
            queues.push(item(key, vec![0; mebibytes << 20]));
        }
        let calls: Vec<Vec<_>> = (0..4)
            .map(|_| queues.take(500).iter().map(|item| item.size() >> 20).collect())
            .collect();
        assert_eq!(calls.concat().len(), 4);
        assert!(
            calls
                .iter()
                .all(|sizes| sizes.len() == 1 || sizes.iter().sum::<usize>() < 5),
            "{calls:?}"
        );
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn each_key_arrives_whole_and_in_order_through_failures_and_resharding(
            keys in prop::collection::vec(0..6u8, 1..100),
            choices in prop::collection::vec(any::<u8>(), 0..600),
        ) {
            let mut now = Instant::now();
            let mut queues = queues(2, now);
            let mut to_push = keys.iter().zip(0u8..);
            let mut in_flight = Vec::<QueuedRecord>::new();
            let mut arrived = Vec::new();
            for choice in choices.into_iter().chain([0, 1, 2].repeat(200)) {
                let action = choice % 5;
                let variant = usize::from(choice / 5);
                match action {
                    0 => to_push.next().into_iter().for_each(|(key, number)| queues.push(item(&key.to_string(), vec![*key, number]))),
                    1 => in_flight.extend(queues.take(variant % 7 + 1)),
                    2 | 3 if !in_flight.is_empty() => {
                        let item = in_flight.swap_remove(variant % in_flight.len());
                        if action == 3 {
                            queues.retry(item);
                        } else {
                            arrived.push((item.data[0], item.data[1]));
                            queues.acknowledge(&item);
                        }
                    }
                    4 => drop(queues.reshard(&shards(variant as u128 % 4 + 1), now)),
                    _ => {}
                }
                now += Duration::from_millis(10);
                queues.shard_queues.iter_mut().for_each(|shard_queue| shard_queue.limiter.refill(now));
                prop_assert_eq!(in_flight.iter().map(|item| &item.key).collect::<HashSet<_>>().len(), in_flight.len());
            }
            let mut expected: Vec<_> = keys.iter().copied().zip(0u8..).collect();
            expected.sort();
            arrived.sort_by_key(|(key, _)| *key);
            prop_assert_eq!(arrived, expected);
            prop_assert_eq!(queues.backlog().0, 0);
        }
    }
}
