//! This benchmark runs a transaction far larger than the node's memory, read while Kafka is frozen for a time.

use std::time::{Duration, Instant};

use clap::Args;
use rdkafka::Message;
use testbed::mysql::numbers;
use testbed::wait::PATIENCE;
use testbed::{Kafka, MySql, Pipeline, Postgres, Reader, Tailrace};

use crate::megabytes;
use crate::sysbench::{id_of, images};

const MEMORY_LIMIT: u64 = 256_000_000;
/// A row's body is its id in ten digits, so many times over.
const REPEATS: usize = 200;
const ROWS_PER_MEGABYTE: u64 = 100_000 / REPEATS as u64;

#[derive(Args)]
pub struct Options {
    /// The size of the transaction's rows; the default takes the binlog's 32-bit offsets past their end
    #[arg(long, default_value_t = 5000)]
    megabytes: u64,
    /// For how long Kafka is frozen; the default outlasts the source's write timeout and Kafka's transaction timeout
    #[arg(long, default_value_t = 90)]
    frozen_seconds: u64,
    /// Read PostgreSQL in place of MySQL
    #[arg(long)]
    postgres: bool,
}

pub fn run(options: &Options) {
    let rows = options.megabytes * ROWS_PER_MEGABYTE;
    let mut kafka = Kafka::start_at_full_speed();
    let start = |pipeline: Pipeline| {
        let pipeline = pipeline.to(&kafka).start("latest");
        Tailrace::catch_up(&pipeline);
        eprintln!("Writing one transaction of {rows} rows, {} MB", options.megabytes);
        pipeline
    };
    if options.postgres {
        let postgres = Postgres::start(&["max_wal_size=4GB"]);
        let mut session = postgres.create_database("big");
        // The server stores the bodies compressed, and sends them whole.
        session.run("CREATE TABLE t (id bigint PRIMARY KEY, body text); CREATE PUBLICATION tailrace FOR ALL TABLES");
        let pipeline = start(postgres.pipeline("long", "big"));
        session.run(&format!(
            "INSERT INTO t SELECT id, repeat(lpad(id::text, 10, '0'), {REPEATS}) FROM generate_series(1, {rows}) id"
        ));
        return deliver(options, &pipeline, &mut kafka, |sql| session.run(sql));
    }
    let mysql = MySql::start_with(&["--innodb-buffer-pool-size=1G", "--innodb-redo-log-capacity=1G"]);
    let mut session = mysql.create_database("big");
    // The binlog is all that is read, so the rows need not be stored.
    session.run("CREATE TABLE t (id BIGINT PRIMARY KEY, body TEXT) ENGINE = BLACKHOLE");
    let pipeline = start(Pipeline::new("long", "big").from(&[&mysql]));
    session.run(&format!(
        "SET @id = 0; INSERT INTO t SELECT @id := @id + 1, REPEAT(LPAD(@id, 10, '0'), {REPEATS}) FROM {}",
        numbers(rows)
    ));
    let largest_file = session
        .rows("SHOW BINARY LOGS")
        .iter()
        .map(|file| file[1].parse::<u64>().unwrap())
        .max();
    assert!(
        largest_file.unwrap() >= options.megabytes * 1_000_000,
        "the transaction is not in one binlog file"
    );
    deliver(options, &pipeline, &mut kafka, |sql| session.run(sql));
}

/// This function streams the transaction that has been written, through a freeze and a kill.
fn deliver(options: &Options, pipeline: &Pipeline, kafka: &mut Kafka, run_sql: impl FnOnce(&str)) {
    let rows = options.megabytes * ROWS_PER_MEGABYTE;
    let mut tailrace = Tailrace::run(pipeline);
    let mut rows_read = Rows {
        reader: Reader::new(kafka, &[pipeline.topic("t")]),
        count: 0,
    };
    tailrace.wait_for_metric("tailrace_rows_out_total", &[], |rows| rows > 0.0);
    kafka.freeze();
    eprintln!("Kafka is frozen for {} s", options.frozen_seconds);
    std::thread::sleep(Duration::from_secs(options.frozen_seconds));
    let (peak_while_frozen, taken) = (
        tailrace.process.usage().peak_bytes,
        tailrace.metric("tailrace_rows_out_total", &[]),
    );
    assert!(
        taken.unwrap() < rows as f64,
        "the transaction was through before Kafka froze"
    );
    kafka.thaw();

    // Beyond 4 GiB at the default size, a restart has to find its place without the binlog's offsets.
    tailrace.wait_for_metric("tailrace_task_up", &[], |up| up == 1.0);
    testbed::wait::eventually_within(Duration::from_secs(1800), "nine tenths are through", || {
        let taken = tailrace.metric("tailrace_rows_out_total", &[]).unwrap_or_default();
        if taken >= rows as f64 * 0.9 {
            Ok(())
        } else {
            Err(format!("{taken} rows are"))
        }
    });
    let peak_before_kill = tailrace.process.usage().peak_bytes;
    tailrace.process.kill();
    eprintln!("The node is killed and restarted; every row is checked");
    tailrace.start_again();
    rows_read.check_up_to(rows);
    // One more row shows that nothing was repeated after the last.
    run_sql(&format!(
        "INSERT INTO t VALUES ({0}, REPEAT('{0:010}', {REPEATS}))",
        rows + 1
    ));
    rows_read.check_up_to(rows + 1);
    let peak = peak_before_kill.max(tailrace.process.usage().peak_bytes);
    tailrace.stop();

    println!(
        "One transaction of {} MB: all {rows} rows arrived once and in order.",
        options.megabytes
    );
    println!(
        "Peak RSS: {:.0} MB by the end of Kafka's freeze, {:.0} MB in all.",
        megabytes(peak_while_frozen),
        megabytes(peak)
    );
    assert!(
        peak < MEMORY_LIMIT,
        "the node must stay under {:.0} MB",
        megabytes(MEMORY_LIMIT)
    );
}

struct Rows {
    reader: Reader,
    count: u64,
}

impl Rows {
    fn check_up_to(&mut self, last: u64) {
        let mut last_progress = Instant::now();
        while self.count < last {
            let Some(message) = self.reader.poll_raw() else {
                // After a restart the whole transaction is read again before anything new comes.
                assert!(
                    last_progress.elapsed() < PATIENCE * 10,
                    "delivery stopped after row {}",
                    self.count
                );
                continue;
            };
            (self.count, last_progress) = (self.count + 1, Instant::now());
            let id = self.count;
            assert_eq!(id_of(message.key().expect("a key")), id, "a row was lost or repeated");
            let row = format!(r#"{{"id":{id},"body":"{}"}}"#, format!("{id:010}").repeat(REPEATS));
            assert!(
                images(message.payload_view().unwrap().unwrap()) == ("null", &row),
                "row {id} is damaged"
            );
        }
    }
}
