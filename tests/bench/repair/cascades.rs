//! This benchmark measures the time from the delete of a parent until a `read_committed` reader has the delete of its
//! child.

use std::time::{Duration, Instant};

use rdkafka::Message;
use testbed::wait::PATIENCE;
use testbed::{Kafka, MySql, Pipeline, Reader, Tailrace};

use super::{REPAIR_BEGINS, fill, note, report, wait_until_streaming};
use crate::latency::{RATE, percentiles, write_steadily};
use crate::sysbench::id_of;

const TARGET: Duration = Duration::from_secs(5);

pub fn measure(mysql: &MySql, kafka: &Kafka, rows: u64, seconds: u64) {
    let deletes = seconds * RATE;
    let rows = rows.max(deletes);
    eprintln!("Filling and copying {rows} parents, with a child each");
    let mut session = mysql.create_database("cascades");
    session.run(
        "CREATE TABLE parents (id INT PRIMARY KEY);
         CREATE TABLE children (id INT PRIMARY KEY, parent INT, c CHAR(56),
           FOREIGN KEY (parent) REFERENCES parents (id) ON DELETE CASCADE)",
    );
    fill(&mut session, "parents", "n", rows);
    fill(&mut session, "children", "n, n, SHA2(n, 224)", rows);
    let pipeline = Pipeline::new("cascades", "cascades").from(&[mysql]).to(kafka);
    let mut tailrace = Tailrace::run(&pipeline);
    wait_until_streaming(&mut tailrace, 2 * rows);

    let mut reader = Reader::from_now(kafka, &pipeline.topic("children"));
    let (stride, start, cpu_before) = (rows / deletes, Instant::now(), tailrace.process.usage().cpu);
    let writer = write_steadily(session, deletes, move |nth| {
        format!("DELETE FROM parents WHERE id = {}", nth * stride)
    });
    let (mut arrivals, mut count, mut last_arrival) = (vec![None; deletes as usize], 0, start);
    while count < deletes {
        assert!(
            last_arrival.elapsed() < PATIENCE,
            "only {count} of {deletes} children were deleted"
        );
        // The tombstone comes with the delete, and needs no parsing.
        let Some(tombstone) = reader.poll_raw().filter(|message| message.payload().is_none()) else {
            continue;
        };
        let id = id_of(tombstone.key().expect("a key"));
        assert!(
            id.is_multiple_of(stride) && id / stride <= deletes,
            "child {id} was deleted, but its parent was not"
        );
        last_arrival = Instant::now();
        let earlier = arrivals[(id / stride - 1) as usize].replace(last_arrival);
        assert!(earlier.is_none(), "child {id} was deleted twice");
        count += 1;
    }
    let cores = (tailrace.process.usage().cpu - cpu_before).div_duration_f64(start.elapsed());
    let sent = writer.join().expect("the writer does not panic");
    let rate = deletes as f64 / (sent[sent.len() - 1] - start).as_secs_f64();
    let delays = arrivals
        .into_iter()
        .flatten()
        .zip(sent)
        .map(|(arrival, sent)| arrival - sent);
    let [median, p99, longest] = percentiles(delays.collect());

    println!("\n{deletes} deletes, a transaction each, that cascade to one of {rows} children");
    let in_seconds = |delay: Duration| format!("{:.2}", delay.as_secs_f64());
    report(
        "deletes a second",
        format!("{rate:.0}"),
        &RATE.to_string(),
        rate >= RATE as f64 * 0.99,
    );
    note("lag s: p50", in_seconds(median));
    note("lag s: p99", in_seconds(p99));
    report("lag s: max", in_seconds(longest), "under 5", longest < TARGET);
    let passes = tailrace.process.log().matches(REPAIR_BEGINS).count();
    report("passes over a table", passes.to_string(), "none", passes == 0);
    note("cores that Tailrace used", format!("{cores:.2}"));
    tailrace.stop();
}
