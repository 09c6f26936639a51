//! This module rebuilds DMS's example for Kinesis, and varies its round trip and its keys.
//!
//! Each run drains a backlog into a new stream of eight shards. The rate is the gate's count of what the stream took,
//! after the first second, in which the shards spend what they had saved up. Each stream is then read back.

mod chart;

use std::collections::HashMap;
use std::path::PathBuf;
use std::time::Duration;

use testbed::kinesis::{Kinesis, LIMITS, Stream};
use testbed::machine::unique;
use testbed::mysql::numbers;
use testbed::{Cluster, MySql, Pipeline, Tailrace, wait};

const SHARDS: usize = 8;
const LIMIT: f64 = SHARDS as f64 * LIMITS.shard[0];
/// With its other columns, its metadata and its key, a record then has about 1,000 bytes.
const PADDING: usize = 665;
/// DMS's tuned example has 8 threads with 4 queues each.
const DMS_RECORDS_UNDER_WAY: f64 = 32.0;
const PATIENCE: Duration = Duration::from_secs(300);

#[derive(clap::Args)]
pub struct Options {
    /// About how long each run takes
    #[arg(long, default_value_t = 15, value_parser = clap::value_parser!(u64).range(3..=60))]
    seconds: u64,
    /// Where to draw the chart
    #[arg(long, default_value = "docs/images/kinesis.svg")]
    chart: PathBuf,
}

pub struct Point {
    pub round_trip_ms: u64,
    /// One row gets this part of all changes.
    pub hot: f64,
    pub measured: f64,
}

impl Point {
    /// This function returns what order allows at best.
    pub fn ceiling(&self) -> f64 {
        LIMIT.min(1000.0 / self.round_trip_ms as f64 / self.hot)
    }

    pub fn formula(&self) -> f64 {
        self.ceiling()
            .min(DMS_RECORDS_UNDER_WAY * 1000.0 / self.round_trip_ms as f64)
    }
}

pub fn run(options: &Options) {
    let servers = [(); 3].map(|()| MySql::start());
    let seconds = options.seconds as f64;
    println!(
        "{:34}{:>10}{:>10}{:>11}{:>10}{:>10}{:>15}{:>12}",
        "", "records/s", "of limit", "throttled", "bytes", "in a call", "DMS's formula", "hot key/s"
    );
    let even = Backlog::write(&[&servers[0]], LIMIT * seconds, 0.0);
    let by_round_trip =
        [10, 20, 50, 100, 200].map(|round_trip_ms| even.drain(&format!("{round_trip_ms} ms"), round_trip_ms, |it| it));
    let by_skew = [0.001, 0.003, 0.01, 0.03, 0.1].map(|hot| {
        let backlog = Backlog::write(
            &[&servers[0]],
            Point {
                round_trip_ms: 20,
                hot,
                measured: 0.0,
            }
            .ceiling()
                * seconds,
            hot,
        );
        backlog.drain(&format!("20 ms, {}% to one key", hot * 100.0), 20, |it| it)
    });
    let capped = |it: Pipeline| {
        it.set("sink", "ParallelApplyThreads", 8)
            .set("sink", "ParallelApplyQueuesPerThread", 4)
    };
    Backlog::write(&[&servers[0]], 1600.0 * seconds, 0.0).drain("20 ms, capped at 8 by 4", 20, capped);
    Backlog::write(&servers.each_ref(), LIMIT * seconds * 2.0, 0.0).drain("20 ms, three nodes", 20, |it| it);
    chart::draw(&options.chart, &by_round_trip, &by_skew, LIMIT);
    println!(
        "Each change arrived, in its key's order. The chart is {}.",
        options.chart.display()
    );
}

struct Backlog {
    pipeline: Pipeline,
    servers: usize,
    changes: usize,
    hot: f64,
}

impl Backlog {
    /// Each row is inserted and soon updated. Row 0 gets the `hot` part of the changes, evenly among the others.
    fn write(servers: &[&MySql], changes: f64, hot: f64) -> Self {
        let (database, round) = (unique("d"), if hot > 0.0 { (1.0 / hot).round() as u64 } else { 1000 });
        let (others, rounds) = (
            round - u64::from(hot > 0.0),
            changes as u64 / round / servers.len() as u64,
        );
        let (inserts, updates) = (others.div_ceil(2), others / 2);
        for (shard, server) in (0..).zip(servers) {
            let mut session = server.create_database(&database);
            session.run("CREATE TABLE t (id INT PRIMARY KEY, v INT, pad VARCHAR(1000))");
            let pad = format!("REPEAT('x', {PADDING})");
            for first in (0..rounds).map(|nth| 10_000_000 * shard + nth * inserts) {
                let hot_change = format!("INSERT INTO t VALUES (0, 1, {pad}) ON DUPLICATE KEY UPDATE v = v + 1;");
                session.run(&format!(
                    "BEGIN; INSERT INTO t SELECT {first} + n, 1, {pad} FROM {};
                     UPDATE t SET v = 2 WHERE id BETWEEN {first} + 1 AND {first} + {updates}; {} COMMIT",
                    numbers(inserts),
                    if hot > 0.0 { &hot_change } else { "" }
                ));
            }
        }
        let pipeline = Pipeline::new("p", &database).from(servers).start("earliest");
        Self {
            pipeline,
            servers: servers.len(),
            changes: (rounds * round) as usize * servers.len(),
            hot,
        }
    }

    fn drain(&self, title: &str, round_trip_ms: u64, adjust: impl Fn(Pipeline) -> Pipeline) -> Point {
        let kinesis = Kinesis::start();
        let stream = kinesis.stream(SHARDS);
        stream
            .gate
            .set(|conditions| conditions.round_trip = Duration::from_millis(round_trip_ms));
        let pipeline = adjust(stream.take(self.pipeline.clone()));
        if self.servers == 1 {
            let mut tailrace = Tailrace::spawn(&[
                "run",
                &pipeline.file(),
                "--data-dir",
                &testbed::tailrace::data_dir(),
                "--until-caught-up",
            ]);
            assert!(tailrace.process.wait_within(PATIENCE).success());
        } else {
            let mut cluster = Cluster::start(self.servers);
            cluster.apply(&pipeline);
            wait::eventually_within(PATIENCE, "the backlog is drained", || {
                // Each task also announces its table.
                let missing = (self.changes + self.servers).saturating_sub(stream.gate.tally().taken());
                if missing == 0 {
                    Ok(())
                } else {
                    Err(format!("{missing} are missing"))
                }
            });
        }
        self.check(&stream);

        let tally = stream.gate.tally();
        // Where a hot key sets the pace, the other keys run ahead of it, so all of the run must count.
        let is_key_bound = Point {
            round_trip_ms,
            hot: self.hot,
            measured: 0.0,
        }
        .ceiling()
            < LIMIT;
        let start = tally.calls[self.servers].0 + Duration::from_secs(u64::from(!is_key_bound));
        let counted: Vec<_> = tally.calls.iter().filter(|(at, ..)| *at > start).collect();
        let taken: usize = counted[1..].iter().map(|(_, taken, _)| taken).sum();
        let measured = taken as f64 / (counted[counted.len() - 1].0 - counted[0].0).as_secs_f64();
        let (point, sent) = (
            Point {
                round_trip_ms,
                hot: self.hot,
                measured,
            },
            tally.taken() + tally.throttled(),
        );
        let whole_run = tally.calls[tally.calls.len() - 1].0 - tally.calls[self.servers].0;
        println!(
            "{title:34}{measured:>10.0}{:>9.1}%{:>10.1}%{:>10}{:>10}{:>15.0}{:>12.1}",
            measured / LIMIT * 100.0,
            tally.throttled() as f64 / sent as f64 * 100.0,
            tally.taken_bytes / tally.taken(),
            sent / tally.calls.len(),
            point.formula(),
            self.changes as f64 * self.hot / whole_run.as_secs_f64()
        );
        point
    }

    fn check(&self, stream: &Stream) {
        let mut versions = HashMap::new();
        for record in stream
            .read()
            .into_iter()
            .filter(|record| record.value["data"].is_object())
        {
            let version = versions.entry(record.key).or_insert(0);
            *version += 1;
            assert_eq!(
                record.value["data"]["v"], *version,
                "a change is lost, repeated or out of order"
            );
        }
        assert_eq!(versions.values().sum::<usize>(), self.changes);
    }
}
