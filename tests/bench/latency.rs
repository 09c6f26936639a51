//! This benchmark measures the time from a commit to a `read_committed` reader, at a steady rate.

use std::collections::{BTreeMap, HashMap};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use rdkafka::Message;
use testbed::machine::unique;
use testbed::mysql::Session;
use testbed::wait::PATIENCE;
use testbed::{Pipeline, Reader, Tailrace};

use crate::contenders::{Arena, PARTITIONS_SETTING};
use crate::sysbench::id_of;

pub const RATE: u64 = 1000;
/// The figures leave these seconds out.
const WARM_UP_SECONDS: u64 = 5;
const TABLES: u64 = 25;
const PARTITIONS: u32 = 12;

pub fn compare(arena: &Arena, seconds: u64) {
    println!(
        "\nFrom commit to a read_committed reader, at {RATE} one-row transactions a second for {seconds} s, \
         over {TABLES} tables of {PARTITIONS} partitions"
    );
    println!(
        "{:22}{:>10}{:>10}{:>10}{:>14}",
        "", "p50 ms", "p99 ms", "max ms", "rate reached"
    );
    if arena.has_tailrace {
        let (database, session) = create_tables(arena);
        let pipeline = Pipeline::new("latency", &database)
            .from(&[&arena.mysql])
            .to(&arena.kafka)
            .set("sink.topics", "partitions", PARTITIONS);
        let mut tailrace = Tailrace::run(&pipeline);
        measure("Tailrace", session, read_tables(arena, "latency", &database), seconds);
        tailrace.stop();
    }
    if let Some(connect) = &arena.connect {
        // The settings that make it cheap make it wait longer, so here it has its defaults.
        let (database, session) = create_tables(arena);
        let partitions = PARTITIONS.to_string();
        connect.add_debezium("prompt", &arena.mysql, &database, &[(PARTITIONS_SETTING, &partitions)]);
        measure(
            "Debezium (defaults)",
            session,
            read_tables(arena, "prompt", &database),
            seconds,
        );
        connect.stop("prompt");
    }
}

fn create_tables(arena: &Arena) -> (String, Session) {
    let database = unique("latency");
    let mut session = arena.mysql.create_database(&database);
    for table in 0..TABLES {
        session.run(&format!(
            "CREATE TABLE t{table} (id INT PRIMARY KEY, body CHAR(180)); INSERT INTO t{table} VALUES (0, '')"
        ));
    }
    (database, session)
}

/// This function returns once each table's first row has been copied.
fn read_tables(arena: &Arena, prefix: &str, database: &str) -> Reader {
    let topics = Vec::from_iter((0..TABLES).map(|table| format!("{prefix}.{database}.t{table}")));
    let mut reader = Reader::new(&arena.kafka, &topics);
    reader.take(topics.len());
    reader
}

fn measure(name: &str, session: Session, mut reader: Reader, seconds: u64) {
    let total = (WARM_UP_SECONDS + seconds) * RATE;
    let start = Instant::now();
    let writer = write_steadily(session, total, |id| {
        format!("INSERT INTO t{} VALUES ({id}, HEX(RANDOM_BYTES(90)))", id % TABLES)
    });
    let mut arrivals = BTreeMap::new();
    let mut last_ids = HashMap::new();
    let mut last_arrival = start;
    while (arrivals.len() as u64) < total {
        assert!(last_arrival.elapsed() < PATIENCE, "{name} stopped delivering");
        let Some(message) = reader.poll_raw() else {
            continue;
        };
        last_arrival = Instant::now();
        let id = id_of(message.key().unwrap());
        let last_id = last_ids.insert((id % TABLES, message.partition()), id);
        assert!(last_id < Some(id), "{name} reordered or repeated a change");
        arrivals.insert(id, last_arrival);
    }
    assert!(arrivals.keys().copied().eq(1..=total), "{name} lost a change");

    let sent = writer.join().unwrap();
    let rate = total as f64 / (sent[sent.len() - 1] - start).as_secs_f64();
    let measured = arrivals.values().zip(sent).skip((WARM_UP_SECONDS * RATE) as usize);
    let delays = measured.map(|(arrival, sent)| *arrival - sent).collect();
    let [median, p99, longest] = percentiles(delays).map(|delay| delay.as_secs_f64() * 1000.0);
    println!("{name:22}{median:>10.0}{p99:>10.0}{longest:>10.0}{rate:>14.0}");
}

/// This function runs statements 1 to `count` at [`RATE`], and gives the time at which each was sent. So its commit
/// counts as lag.
pub fn write_steadily(
    mut session: Session,
    count: u64,
    statement: impl Fn(u64) -> String + Send + 'static,
) -> JoinHandle<Vec<Instant>> {
    let start = Instant::now();
    let write = move |number: u64| {
        let due = start + Duration::from_micros(number * 1_000_000 / RATE);
        thread::sleep(due.saturating_duration_since(Instant::now()));
        let sent = Instant::now();
        session.run(&statement(number));
        sent
    };
    thread::spawn(move || (1..=count).map(write).collect())
}

/// This function returns the 50th, the 99th and the 100th.
pub fn percentiles(mut delays: Vec<Duration>) -> [Duration; 3] {
    delays.sort();
    [50, 99, 100].map(|percent| delays[(delays.len() * percent).div_ceil(100) - 1])
}
