//! Tasks' Prometheus metrics are copied from their own counts, so a row costs nothing here.

use std::time::Duration;

use axum::routing::get;
use metrics::{Counter, Gauge, counter, describe_counter, describe_gauge, gauge};
use metrics_exporter_prometheus::PrometheusBuilder;
use metrics_util::MetricKindMask;
use tailrace_coordinator::{TaskKey, TaskState};

use crate::task::TaskStatus;

const COUNTERS: [(&str, &str); 7] = [
    ("tailrace_rows_in_total", "Changes read from the source"),
    ("tailrace_bytes_in_total", "Bytes of the changes read, as decoded"),
    ("tailrace_rows_out_total", "Changes that the sink holds durably"),
    (
        "tailrace_bytes_out_total",
        "Bytes of the records that the sink holds, before compression",
    ),
    (
        "tailrace_dead_letters_total",
        "Records too large for the sink, for which pointers were sent",
    ),
    (
        "tailrace_task_restarts_total",
        "Times that the task started again after an error",
    ),
    (
        "tailrace_rows_left_out_total",
        "Changes of parked tables, changes with no route, and unreadable records",
    ),
];
const GAUGES: [(&str, &str); 8] = [
    ("tailrace_task_up", "1 while the task makes progress or is caught up"),
    (
        "tailrace_lag_seconds",
        "The age of the oldest change that the sink may lack",
    ),
    ("tailrace_buffered_bytes", "The task's part of the memory budget"),
    (
        "tailrace_parked_tables",
        "Tables whose changes the sink leaves out until they are resumed",
    ),
    (
        "tailrace_incoming_changes",
        "Changes that have been read and are not yet checkpointed",
    ),
    (
        "tailrace_source_lag_seconds",
        "The age of the last change read, when it was read",
    ),
    ("tailrace_task_cores", "The cores that the task has lately used"),
    (
        "tailrace_log_shared_with",
        "The other tasks that read the source's log over this task's connection",
    ),
];

/// This function installs the recorder of metrics, and returns the route that serves them.
pub fn install_metrics() -> anyhow::Result<axum::Router> {
    // A task that has left this node no longer updates its series, and so they disappear. Whoever holds a counter must
    // therefore add to it regularly, if only zero.
    let handle = PrometheusBuilder::new()
        .idle_timeout(MetricKindMask::ALL, Some(Duration::from_secs(30)))
        .install_recorder()?;
    COUNTERS
        .into_iter()
        .for_each(|(name, help)| describe_counter!(name, help));
    GAUGES.into_iter().for_each(|(name, help)| describe_gauge!(name, help));
    let render = move || async move { ([("content-type", "text/plain; version=0.0.4")], handle.render()) };
    Ok(axum::Router::new().route("/metrics", get(render)))
}

pub struct Meters {
    /// Each counter comes with the count that it has been given so far.
    counters: [(Counter, u64); 7],
    gauges: [Gauge; 8],
}

impl Meters {
    pub fn new(key: &TaskKey, zone: &str) -> Self {
        let labels = [
            ("pipeline", key.pipeline.clone()),
            ("shard", key.shard.clone()),
            ("zone", zone.to_owned()),
        ];
        Self {
            counters: COUNTERS.map(|(name, _)| (counter!(name, &labels), 0)),
            gauges: GAUGES.map(|(name, _)| gauge!(name, &labels)),
        }
    }

    pub fn update(&mut self, status: &TaskStatus) {
        let TaskStatus {
            report,
            stats,
            summary,
            buffered_bytes,
            ..
        } = status;
        let counts = [
            stats.rows_in,
            stats.bytes_in,
            stats.rows_out,
            stats.bytes_out,
            stats.dead_letters,
            report.restarts,
            stats.left_out,
        ];
        for ((counter, given), count) in self.counters.iter_mut().zip(counts) {
            counter.increment(count - std::mem::replace(given, count));
        }
        let levels = [
            f64::from(report.state == TaskState::Running),
            report.lag_seconds.unwrap_or(f64::NAN),
            *buffered_bytes as f64,
            summary.parked as f64,
            stats.pending_rows as f64,
            stats.source_lag.map_or(f64::NAN, |lag| lag.as_secs_f64()),
            report.cores,
            stats.log_shared_with as f64,
        ];
        for (gauge, level) in self.gauges.iter().zip(levels) {
            gauge.set(level);
        }
    }
}

impl Drop for Meters {
    fn drop(&mut self) {
        self.gauges.iter().for_each(|gauge| gauge.set(0));
    }
}
