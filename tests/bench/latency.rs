//! This benchmark measures the time from a commit to a `read_committed` reader, at a steady rate.

use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use rdkafka::Message;
use testbed::machine::unique;
use testbed::mysql::Session;
use testbed::wait::PATIENCE;
use testbed::{Pipeline, Reader, Tailrace};

use crate::contenders::Arena;
use crate::sysbench::id_of;

pub const RATE: u64 = 1000;
/// The figures leave these seconds out.
const WARM_UP_SECONDS: u64 = 5;

pub fn compare(arena: &Arena, seconds: u64) {
    println!("\nFrom commit to a read_committed reader, at {RATE} one-row transactions a second for {seconds} s");
    println!(
        "{:22}{:>10}{:>10}{:>10}{:>14}",
        "", "p50 ms", "p99 ms", "max ms", "rate reached"
    );
    if arena.has_tailrace {
        let (database, session) = create_table(arena);
        let pipeline = Pipeline::new("latency", &database)
            .from(&[&arena.mysql])
            .to(&arena.kafka);
        let mut tailrace = Tailrace::run(&pipeline);
        measure(
            "Tailrace",
            session,
            Reader::new(&arena.kafka, &[pipeline.topic("t")]),
            seconds,
        );
        tailrace.stop();
    }
    if let Some(connect) = &arena.connect {
        // The settings that make it cheap make it wait longer, so here it has its defaults.
        let (database, session) = create_table(arena);
        connect.add_debezium("prompt", &arena.mysql, &database, &[]);
        measure(
            "Debezium (defaults)",
            session,
            Reader::new(&arena.kafka, &[format!("prompt.{database}.t")]),
            seconds,
        );
        connect.stop("prompt");
    }
}

fn create_table(arena: &Arena) -> (String, Session) {
    let database = unique("latency");
    let mut session = arena.mysql.create_database(&database);
    session.run("CREATE TABLE t (id INT PRIMARY KEY, body CHAR(180)); INSERT INTO t VALUES (0, '')");
    (database, session)
}

fn measure(name: &str, session: Session, mut reader: Reader, seconds: u64) {
    reader.take(1);
    let total = (WARM_UP_SECONDS + seconds) * RATE;
    let start = Instant::now();
    let writer = write_steadily(session, total, |id| {
        format!("INSERT INTO t VALUES ({id}, HEX(RANDOM_BYTES(90)))")
    });
    let mut arrivals: Vec<Instant> = Vec::new();
    while (arrivals.len() as u64) < total {
        assert!(
            arrivals.last().unwrap_or(&start).elapsed() < PATIENCE,
            "{name} stopped delivering"
        );
        if let Some(message) = reader.poll_raw() {
            arrivals.push(Instant::now());
            assert_eq!(
                id_of(message.key().unwrap()),
                arrivals.len() as u64,
                "{name} lost or repeated a change"
            );
        }
    }

    let sent = writer.join().unwrap();
    let rate = total as f64 / (sent[sent.len() - 1] - start).as_secs_f64();
    let measured = arrivals.iter().zip(sent).skip((WARM_UP_SECONDS * RATE) as usize);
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
