//! What keeps a pipeline from going faster, judged from what its dispatcher has just seen.

use std::time::Duration;

use tailrace_connector::Bottleneck;

use crate::queues::Queues;

/// The part of the shards' pace from which a stream counts as evenly full.
const FULL: f64 = 0.75;
const SPARE: f64 = 1.2;

/// What held records back at each tick since the last judgement.
#[derive(Default)]
pub struct Watch {
    ticks: u32,
    without_free_call: u32,
    /// By lane.
    without_credit: Vec<u32>,
}

pub enum Cause {
    Settings,
    HotKey { table: String, key: String, waiting: usize },
    HotShard(String),
    TooFewShards(usize),
    RoundTrip,
}

impl Watch {
    /// Just before the lanes get new credit.
    pub fn tick(&mut self, queues: &Queues, has_free_call: bool) {
        self.ticks += 1;
        self.without_free_call += u32::from(!has_free_call && queues.may_send());
        self.without_credit.resize(queues.lanes.len(), 0);
        let lanes = self.without_credit.iter_mut().zip(&queues.lanes);
        lanes.for_each(|(ticks, lane)| *ticks += u32::from(lane.waits_for_pace()));
    }

    /// Why records wait, if they do. `has_caps`: the pipeline file limits the calls.
    pub fn conclude(self, queues: &mut Queues, span: Duration, round_trip: Duration, has_caps: bool) -> Cause {
        let fullness = queues.lanes.iter_mut().map(|lane| {
            let [records, bytes] = std::mem::take(&mut lane.used);
            (records.max(bytes) / span.as_secs_f64() / lane.pace.share()).min(1.0)
        });
        let is_full = fullness.sum::<f64>() >= FULL * queues.lanes.len() as f64;
        let is_usual = |ticks: u32| ticks * 2 > self.ticks;
        let busiest = self.without_credit.iter().zip(&queues.lanes).max_by_key(|(ticks, _)| **ticks);
        let paced = busiest.filter(|(ticks, _)| is_usual(**ticks)).map(|(_, lane)| lane);
        let (all, longest) = queues.census();
        let is_hot = |length: usize| length * 2 > all || paced.is_none() && round_trip * length as u32 > span;
        match (longest.filter(|(length, _)| is_hot(*length)), paced) {
            _ if is_usual(self.without_free_call) && has_caps => Cause::Settings,
            _ if is_usual(self.without_free_call) => Cause::RoundTrip,
            (Some((waiting, item)), _) => {
                Cause::HotKey { table: item.route.table.to_string(), key: item.key.clone(), waiting }
            }
            (None, Some(_)) if is_full => Cause::TooFewShards(queues.lanes.len()),
            (None, Some(lane)) => Cause::HotShard(lane.shard.clone()),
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
    /// `shortfall`: how many times faster the task's changes were committed than they are being delivered.
    pub fn explain(&self, round_trip: Duration, shortfall: Option<f64>) -> Bottleneck {
        let (milliseconds, a_second) = (round_trip.as_millis(), 1.0 / round_trip.as_secs_f64());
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
