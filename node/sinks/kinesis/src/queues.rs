//! The records that wait, and which of them may go.
//!
//! Each key has a queue, found by its hash. Only a queue's first record is ever in its shard's lane or in a call, and the
//! next takes its place once it is acknowledged. So a key's records arrive in order, and no key waits for another.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use md5::{Digest, Md5};
use tailrace_connector::format::Route;

use crate::pace::{self, RateLimiter};

/// Half of what Kinesis allows now, and all that it and its emulators once did. A larger record goes alone.
const CALL_BYTES: usize = 5 << 20;
/// What a record takes here beyond its bytes.
const BOOKKEEPING: usize = 256;

pub struct Item {
    /// One run of one task.
    pub attempt: u64,
    /// The part of that task's output which it belongs to.
    pub part: u64,
    pub route: Arc<Route>,
    pub key: String,
    pub data: Bytes,
    /// What Kinesis makes of the key.
    point: u128,
    /// 0, or a number of its own if it needs no order among its key's records.
    pub strand: u64,
    arrival: u64,
    /// It has waited for its key already, and others may wait for it.
    is_urgent: bool,
}

impl Item {
    pub fn new(attempt: u64, route: Arc<Route>, key: String, data: Bytes) -> Self {
        Self {
            attempt,
            part: 0,
            route,
            point: hash(key.as_bytes()),
            strand: 0,
            key,
            data,
            arrival: 0,
            is_urgent: false,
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
        (self.attempt, self.point, self.strand)
    }
}

pub fn hash(key: &[u8]) -> u128 {
    u128::from_be_bytes(Md5::digest(key).into())
}

pub struct ShardQueue {
    pub shard: String,
    start: u128,
    pub pace: RateLimiter,
    /// By arrival: the oldest holds back a checkpoint.
    ready: BTreeMap<u64, Item>,
    /// Seconds of the shard's limits on records and bytes that were used, since someone last took this.
    pub used: [f64; 2],
}

impl ShardQueue {
    fn may_send(&self) -> bool {
        self.ready.first_key_value().is_some_and(|(_, item)| self.pace.allows(item.is_urgent))
    }

    pub fn waits_for_pace(&self) -> bool {
        !self.ready.is_empty() && !self.may_send()
    }
}

#[derive(Default)]
pub struct Queues {
    /// In order of their hash keys. There are some before any record comes.
    pub lanes: Vec<ShardQueue>,
    /// For each key with a record in a lane or a call, those that follow it.
    followers: HashMap<(u64, u128, u64), VecDeque<Item>>,
    arrivals: u64,
    next_lane: usize,
}

impl Queues {
    /// Takes on the stream's shards, each with its first hash key. True if they have changed.
    pub fn reshard(&mut self, shards: &[(u128, String)], now: Instant) -> bool {
        if self.lanes.iter().map(|lane| &lane.shard).eq(shards.iter().map(|(_, shard)| shard)) {
            return false;
        }
        let (mut paces, mut ready) = (HashMap::new(), Vec::new());
        for lane in self.lanes.drain(..) {
            paces.insert(lane.shard, lane.pace);
            ready.extend(lane.ready.into_values());
        }
        for (start, shard) in shards.iter().cloned() {
            let pace = paces.remove(&shard).unwrap_or_else(|| RateLimiter::new(now));
            self.lanes.push(ShardQueue { shard, start, pace, ready: BTreeMap::new(), used: [0.0; 2] });
        }
        ready.into_iter().for_each(|item| self.make_ready(item));
        true
    }

    pub fn lane_of(&self, item: &Item) -> usize {
        self.lanes.partition_point(|lane| lane.start <= item.point).saturating_sub(1)
    }

    fn make_ready(&mut self, item: Item) {
        let lane = self.lane_of(&item);
        self.lanes[lane].ready.insert(item.arrival, item);
    }

    pub fn push(&mut self, mut item: Item) {
        (item.arrival, self.arrivals) = (self.arrivals, self.arrivals + 1);
        match self.followers.entry(item.queue()) {
            Entry::Occupied(mut queue) => queue.get_mut().push_back(item),
            Entry::Vacant(queue) => {
                queue.insert(VecDeque::new());
                self.make_ready(item);
            }
        }
    }

    pub fn may_send(&self) -> bool {
        self.lanes.iter().any(ShardQueue::may_send)
    }

    /// The records for one call. Lanes take turns at being first.
    pub fn take(&mut self, most: usize) -> Vec<Item> {
        let (mut items, mut bytes) = (Vec::new(), 0);
        for _ in 0..self.lanes.len() {
            self.next_lane = (self.next_lane + 1) % self.lanes.len();
            let lane = &mut self.lanes[self.next_lane];
            while let (true, Some(first)) = (lane.may_send(), lane.ready.first_entry()) {
                if items.len() == most || bytes + first.get().size() > CALL_BYTES && !items.is_empty() {
                    return items;
                }
                let item = first.remove();
                bytes += item.size();
                lane.pace.spend(item.size());
                lane.used.iter_mut().zip(pace::cost(item.size())).for_each(|(used, cost)| *used += cost);
                items.push(item);
            }
            if items.len() == most {
                break;
            }
        }
        items
    }

    pub fn acknowledge(&mut self, item: &Item) {
        let Entry::Occupied(mut queue) = self.followers.entry(item.queue()) else { return };
        match queue.get_mut().pop_front() {
            Some(next) => self.make_ready(Item { is_urgent: true, ..next }),
            None => drop(queue.remove()),
        }
    }

    pub fn retry(&mut self, item: Item) {
        if self.followers.contains_key(&item.queue()) {
            self.make_ready(Item { is_urgent: false, ..item });
        }
    }

    /// Forgets the records of attempts that are over. Their tasks read them again.
    pub fn discard(&mut self, is_over: impl Fn(u64) -> bool) {
        self.followers.retain(|(attempt, ..), _| !is_over(*attempt));
        self.lanes.iter_mut().for_each(|lane| lane.ready.retain(|_, item| !is_over(item.attempt)));
    }

    /// How many records there are; and of the longest queue, its length and one record.
    pub fn census(&self) -> (usize, Option<(usize, &Item)>) {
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

    fn item(key: &str, data: Vec<u8>) -> Item {
        Item::new(0, Arc::new(Route::to(String::new(), TableName::new("d", "t"))), key.into(), data.into())
    }

    fn shards(count: u128) -> Vec<(u128, String)> {
        (0..count).map(|index| (u128::MAX / count * index, format!("{index} of {count}"))).collect()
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
        let calls: Vec<Vec<_>> =
            (0..4).map(|_| queues.take(500).iter().map(|item| item.size() >> 20).collect()).collect();
        assert_eq!(calls.concat().len(), 4);
        assert!(calls.iter().all(|sizes| sizes.len() == 1 || sizes.iter().sum::<usize>() < 5), "{calls:?}");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn each_key_arrives_whole_and_in_order_through_failures_and_resharding(
            keys in prop::collection::vec(0..6u8, 1..100),
            choices in prop::collection::vec(any::<u8>(), 0..600),
        ) {
            let mut now = Instant::now();
            let (mut queues, mut to_push) = (queues(2, now), keys.iter().zip(0u8..));
            let (mut under_way, mut arrived) = (Vec::<Item>::new(), Vec::new());
            for choice in choices.into_iter().chain([0, 1, 2].repeat(200)) {
                let (action, variant) = (choice % 5, usize::from(choice / 5));
                match action {
                    0 => to_push.next().into_iter().for_each(|(key, number)| queues.push(item(&key.to_string(), vec![*key, number]))),
                    1 => under_way.extend(queues.take(variant % 7 + 1)),
                    2 | 3 if !under_way.is_empty() => {
                        let item = under_way.swap_remove(variant % under_way.len());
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
                queues.lanes.iter_mut().for_each(|lane| lane.pace.refill(now));
                prop_assert_eq!(under_way.iter().map(|item| &item.key).collect::<HashSet<_>>().len(), under_way.len());
            }
            let mut expected: Vec<_> = keys.iter().copied().zip(0u8..).collect();
            expected.sort();
            arrived.sort_by_key(|(key, _)| *key);
            prop_assert_eq!(arrived, expected);
            prop_assert_eq!(queues.census().0, 0);
        }
    }
}
