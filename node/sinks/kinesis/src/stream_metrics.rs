//! This module holds the sink's metrics.

use metrics::{Counter, Gauge, counter, describe_counter, describe_gauge, gauge};

use crate::queues::ShardQueue;

const RECORDS: &str = "tailrace_kinesis_records_total";
const THROTTLED: &str = "tailrace_kinesis_throttled_records_total";
const CALLS: &str = "tailrace_kinesis_calls_total";
const FAILED_CALLS: &str = "tailrace_kinesis_failed_calls_total";
const ROUND_TRIP: &str = "tailrace_kinesis_round_trip_seconds";
const UNDER_WAY: &str = "tailrace_kinesis_calls_under_way";

pub struct StreamMetrics {
    pipeline: String,
    /// Each shard has a counter of the records that it took, and one of those that it throttled.
    pub shards: Vec<[Counter; 2]>,
    pub calls: Counter,
    pub failed_calls: Counter,
}

impl StreamMetrics {
    pub fn new(pipeline: &str) -> Self {
        describe_counter!(RECORDS, "Records that a shard of the stream took");
        describe_counter!(
            THROTTLED,
            "Records that a shard of the stream throttled, and that were sent again"
        );
        describe_counter!(CALLS, "PutRecords calls");
        describe_counter!(FAILED_CALLS, "PutRecords calls that failed whole");
        describe_gauge!(ROUND_TRIP, "How long PutRecords calls have lately taken");
        describe_gauge!(UNDER_WAY, "PutRecords calls that await their answer");
        let [calls, failed_calls] = [CALLS, FAILED_CALLS].map(|name| counter!(name, "pipeline" => pipeline.to_owned()));
        Self {
            pipeline: pipeline.to_owned(),
            shards: Vec::new(),
            calls,
            failed_calls,
        }
    }

    pub fn reshard(&mut self, shard_queues: &[ShardQueue]) {
        let of_shard = |shard_queue: &ShardQueue| {
            let labels = [
                ("pipeline", self.pipeline.clone()),
                ("stream_shard", shard_queue.shard.clone()),
            ];
            [RECORDS, THROTTLED].map(|name| counter!(name, &labels))
        };
        self.shards = shard_queues.iter().map(of_shard).collect();
    }

    /// The gauges are looked up each time, since a gauge that was not set for a while is removed.
    pub fn set(&self, round_trip: f64, in_flight: usize) {
        let named = |name: &'static str| -> Gauge { gauge!(name, "pipeline" => self.pipeline.clone()) };
        named(ROUND_TRIP).set(round_trip);
        named(UNDER_WAY).set(in_flight as f64);
        // The counters of an idle stream would be removed too.
        for counter in self.shards.iter().flatten().chain([&self.calls, &self.failed_calls]) {
            counter.increment(0);
        }
    }
}
