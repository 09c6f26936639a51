//! This benchmark runs one `ADD COLUMN` with a default, rolled over many shards that share a topic.
//!
//! The shards are proxies of one server. They hold its binlog back, and let the statement through one after another.

use std::collections::HashSet;
use std::thread::sleep;
use std::time::{Duration, Instant};

use rdkafka::Message;
use testbed::pipeline::shard_name;
use testbed::wait::{self, PATIENCE};
use testbed::{Kafka, MySql, Pipeline, Proxy, Reader, Tailrace};

use super::{REPAIR_BEGINS, REPAIR_ENDS, fill, note, report, wait_until_streaming};
use crate::{contenders, megabytes};

const ROWS_PER_SHARD: u64 = 100;
const BETWEEN_SHARDS: Duration = Duration::from_millis(30);
/// A node logs these words each time that it reads a sink.
const SINK_IS_READ: &str = " for the repair of ";

pub fn measure(mysql: &MySql, kafka: &Kafka, count: u32) {
    eprintln!("Copying {count} shards");
    let mut session = mysql.create_database("shards");
    session.run("CREATE TABLE t (id INT PRIMARY KEY, c CHAR(56))");
    fill(&mut session, "t", "n, SHA2(n, 224)", ROWS_PER_SHARD);
    // The server reads the current file from its start for each task, so earlier parts must not be in it.
    session.run("FLUSH BINARY LOGS");
    let proxies: Vec<_> = (0..count).map(|_| Proxy::to(&mysql.address())).collect();
    // A task must not take a binlog that is held back for a lost connection.
    let mut pipeline = Pipeline::new("shards", "shards")
        .to(kafka)
        .set("source", "read_timeout", "10m");
    for (index, proxy) in proxies.iter().enumerate() {
        pipeline = pipeline.shard(&shard_name(index), &[proxy.address()]);
    }
    let (topic, rows) = (pipeline.topic("t"), u64::from(count) * ROWS_PER_SHARD);
    let mut tailrace = Tailrace::run(&pipeline);
    wait_until_streaming(&mut tailrace, rows);

    eprintln!("Rolling the DDL over them");
    let reader = Reader::from_now(kafka, &topic);
    let (topic_bytes, read_before) = (kafka.topic_bytes(&topic), kafka.bytes_read());
    proxies.iter().for_each(|proxy| proxy.allow(0));
    session.run("ALTER TABLE t ADD tier INT NOT NULL DEFAULT 3");
    let start = Instant::now();
    for proxy in &proxies {
        proxy.allow_all();
        sleep(BETWEEN_SHARDS);
    }
    let rolled = start.elapsed();
    wait::eventually_within(contenders::PATIENCE, "each shard is repaired", || {
        tailrace.process.assert_running();
        let repaired = tailrace.process.log().matches(REPAIR_ENDS).count();
        if repaired >= proxies.len() {
            Ok(())
        } else {
            Err(format!("{repaired} are"))
        }
    });
    wait_until_streaming(&mut tailrace, 2 * rows);
    let (repaired, read) = (start.elapsed(), kafka.bytes_read() - read_before);
    let (log, peak_bytes) = (tailrace.process.log(), tailrace.process.usage().peak_bytes);
    tailrace.stop();
    assert_each_row_came_once(reader, rows);

    println!(
        "\nOne ADD COLUMN, rolled over {count} shards of {ROWS_PER_SHARD} rows in {:.0} s",
        rolled.as_secs_f64()
    );
    let (reads, at_once, target) = (
        log.matches(SINK_IS_READ).count(),
        most_at_once(&log),
        format!("under {count}"),
    );
    assert!(
        reads > 0 && at_once > 0,
        "the node's log no longer tells of its reads and repairs"
    );
    report(
        "reads of the topic, as logged",
        reads.to_string(),
        &target,
        reads < proxies.len(),
    );
    // The topic only grows, and the broker reads requests too, so this is an upper bound.
    let bound = read as f64 / topic_bytes as f64;
    report(
        "at most, by the broker's I/O",
        format!("{bound:.1}"),
        &target,
        bound < f64::from(count),
    );
    report(
        "most repairs at once",
        at_once.to_string(),
        &target,
        at_once < proxies.len(),
    );
    note("s until all were repaired", format!("{:.0}", repaired.as_secs_f64()));
    note("peak RSS MB", format!("{:.0}", megabytes(peak_bytes)));
}

/// A repair that is cut short logs no end, so this can only count too many.
fn most_at_once(log: &str) -> usize {
    let (mut running, mut most) = (0usize, 0);
    for line in log.lines() {
        running += usize::from(line.contains(REPAIR_BEGINS));
        running = running.saturating_sub(usize::from(line.contains(REPAIR_ENDS)));
        most = most.max(running);
    }
    most
}

fn assert_each_row_came_once(mut reader: Reader, rows: u64) {
    let (mut keys, start) = (HashSet::new(), Instant::now());
    while !reader.is_at_end() {
        assert!(start.elapsed() < PATIENCE, "the topic's end was not reached");
        let Some(message) = reader.poll_raw() else { continue };
        let value = String::from_utf8_lossy(message.payload().unwrap_or_default());
        assert!(value.contains(r#""tier":3"#), "a record lacks the new column: {value}");
        assert!(
            keys.insert(message.key().expect("a key").to_vec()),
            "a row came twice: {value}"
        );
    }
    assert_eq!(keys.len() as u64, rows, "the number of rows that were sent again");
}
