//! This module judges what keeps a pipeline from going faster, by what its dispatcher has just seen.

use std::time::Duration;

use tailrace_connector::Bottleneck;

use crate::queues::Queues;

/// A stream counts as evenly full once it uses this part of its shards' rates.
const FULL: f64 = 0.75;
const SPARE: f64 = 1.2;

/// The samples count what held records back at each tick since the last judgement.
#[derive(Default)]
pub struct BottleneckSamples {
    ticks: u32,
    without_free_call: u32,
    /// Each shard has its own count.
    without_credit: Vec<u32>,
}

pub enum Cause {
    Settings,
    HotKey { table: String, key: String, waiting: usize },
    HotShard(String),
    TooFewShards(usize),
    RoundTrip,
}

impl BottleneckSamples {
    /// The dispatcher calls this just before the shards get new credit.
    pub fn tick(&mut self, queues: &Queues, has_free_call: bool) {
        self.ticks += 1;
        self.without_free_call += u32::from(!has_free_call && queues.may_send());
        self.without_credit.resize(queues.shard_queues.len(), 0);
        for (ticks, shard_queue) in self.without_credit.iter_mut().zip(&queues.shard_queues) {
            *ticks += u32::from(shard_queue.waits_for_credit());
        }
    }

    /// This method returns why records wait, if they do. With `has_limits`, the pipeline file limits the calls.
    pub fn diagnose(self, queues: &mut Queues, span: Duration, round_trip: Duration, has_limits: bool) -> Cause {
        let fullness = queues.shard_queues.iter_mut().map(|shard_queue| {
            let [records, bytes] = std::mem::take(&mut shard_queue.used);
            (records.max(bytes) / span.as_secs_f64() / shard_queue.limiter.share()).min(1.0)
        });
        let is_full = fullness.sum::<f64>() >= FULL * queues.shard_queues.len() as f64;
        let is_usual = |ticks: u32| ticks * 2 > self.ticks;
        if is_usual(self.without_free_call) {
            return if has_limits { Cause::Settings } else { Cause::RoundTrip };
        }
        let busiest = self
            .without_credit
            .iter()
            .zip(&queues.shard_queues)
            .max_by_key(|(ticks, _)| **ticks);
        let rate_limited = busiest
            .filter(|(ticks, _)| is_usual(**ticks))
            .map(|(_, shard_queue)| shard_queue);
        let (all, longest) = queues.backlog();
        let is_hot = |length: usize| length * 2 > all || (rate_limited.is_none() && round_trip * length as u32 > span);
        match (longest.filter(|(length, _)| is_hot(*length)), rate_limited) {
            (Some((waiting, item)), _) => Cause::HotKey {
                table: item.route.table.to_string(),
                key: item.key.clone(),
                waiting,
            },
            (None, Some(_)) if is_full => Cause::TooFewShards(queues.shard_queues.len()),
            (None, Some(shard_queue)) => Cause::HotShard(shard_queue.shard.clone()),
            (None, None) => Cause::RoundTrip,
        }
    }
}

pub fn source() -> Bottleneck {
    Bottleneck {
        kind: "source",
        cause: "the stream takes all that is read".into(),
        fix: "None is needed, unless the lag grows: then look at the database's load, and at [limits].".into(),
    }
}

impl Cause {
    /// The `shortfall` says how many times faster the task's changes were committed than they are being delivered.
    pub fn explain(&self, round_trip: Duration, shortfall: Option<f64>) -> Bottleneck {
        let milliseconds = round_trip.as_millis();
        let a_second = 1.0 / round_trip.as_secs_f64();
        let (kind, cause, fix) = match self {
            Self::Settings => (
                "settings",
                "DMS's settings cap the calls under way, or the records in each".into(),
                "Remove the parallel_* settings from [sink].".into(),
            ),
            Self::HotKey { table, key, waiting } => (
                "hot_key",
                format!(
                    "{waiting} records of {table} wait behind the partition key {key:?}, which carries at most {a_second:.0} a \
                     second over a round trip of {milliseconds} ms"
                ),
                "Use a finer partition key, change that row less often, or run the nodes nearer the stream.".into(),
            ),
            Self::HotShard(shard) => (
                "hot_shard",
                format!("{shard} is full or throttled, while other shards have room"),
                "Split that shard, use a finer partition key, or find who else writes to it.".into(),
            ),
            Self::TooFewShards(shards) => (
                "too_few_shards",
                format!("all shards of the stream ({shards}) are full"),
                match shortfall.map(|times| (*shards as f64 * times * SPARE).ceil() as usize) {
                    Some(needed) if needed > *shards => {
                        format!("Raise the count: this load needs about {needed} shards.")
                    }
                    Some(_) => "None is needed: the backlog is shrinking. More shards would clear it sooner.".into(),
                    None => "Add shards: a copy or a burst goes as fast as they allow.".into(),
                },
            ),
            Self::RoundTrip => (
                "round_trip",
                format!("calls take {milliseconds} ms, and no more records can be under way at once"),
                "Run the nodes in the stream's region, raise their --memory, or use a finer partition key.".into(),
            ),
        };
        Bottleneck { kind, cause, fix }
    }
}
