//! Backlogs of other shapes than sysbench's. Debezium's records are the check of Tailrace's.

use std::collections::HashMap;
use std::time::Instant;

use clap::ValueEnum;
use rdkafka::Message;
use testbed::machine::unique;
use testbed::mysql::numbers;
use testbed::wait::PATIENCE;
use testbed::{Connect, MySql, Pipeline, Reader, connect, wait};

use crate::contenders::{Arena, Cost, TUNED, warm_and_measured};
use crate::megabytes;

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Workload {
    /// Transactions of one row
    OneRow,
    /// 100 columns of mixed types
    Wide,
    /// 6 kB each of JSON and of text, with characters beyond ASCII
    Large,
    /// 2,000 tables
    Tables,
    /// 30 shards at once
    Shards,
    /// 99% of the changes are of a database that is not captured
    Filtered,
}

const PLAIN: [(&str, &str); 3] = [
    ("INT", "n * 7919"),
    ("CHAR(120)", "SHA2(RAND(), 384)"),
    ("CHAR(60)", "MD5(RAND())"),
];
const MIXED: [(&str, &str); 11] = [
    ("INT", "RAND() * 2e9"),
    ("BIGINT", "RAND() * 1e18"),
    ("SMALLINT", "NULLIF(n MOD 3, 0)"),
    ("DECIMAL(12,2)", "RAND() * 1e6"),
    ("DOUBLE", "ROUND(RAND() * 1e4, 3)"),
    ("VARCHAR(40)", "MD5(RAND())"),
    ("VARBINARY(16)", "RANDOM_BYTES(16)"),
    ("DATE", "CURDATE() - INTERVAL RAND() * 999 DAY"),
    ("DATETIME(6)", "NOW(6) - INTERVAL RAND() * 1e13 MICROSECOND"),
    ("TIMESTAMP NULL", "NOW() - INTERVAL RAND() * 1e7 SECOND"),
    ("ENUM('new','paid','sent')", "1 + n MOD 3"),
];
const LARGE: [(&str, &str); 3] = [
    ("INT", "n"),
    (
        "JSON",
        r#"CONCAT('[', REPEAT(CONCAT('{"id":', n, ',"name":"Zoë 東京 ', MD5(RAND()), '","tags":["a",1,null]},'), 70), '0]')"#,
    ),
    (
        "TEXT",
        r#"REPEAT(CONCAT('Grüße aus "Köln", здравствуй 🙂\n', HEX(RANDOM_BYTES(30))), 55)"#,
    ),
];

/// This type holds what a workload is made of.
struct Shape {
    /// Besides `id`, each with its type and a value for row `n`. The first is a number.
    columns: Vec<(&'static str, &'static str)>,
    tables: u64,
    shards: usize,
    /// A transaction inserts so many rows, or updates those of the one before.
    rows: u64,
    /// One in so many of those pairs is captured.
    captured: u64,
    /// Its part of the backlog's size, so that each takes about as long.
    part: f64,
}

impl Workload {
    fn name(self) -> &'static str {
        match self {
            Self::OneRow => "One-row transactions",
            Self::Wide => "100 columns",
            Self::Large => "Large JSON and text",
            Self::Tables => "2,000 tables",
            Self::Shards => "30 shards",
            Self::Filtered => "A log 99% filtered",
        }
    }

    fn shape(self) -> Shape {
        let plain = Shape {
            columns: PLAIN.to_vec(),
            tables: 1,
            shards: 1,
            rows: 10,
            captured: 1,
            part: 0.5,
        };
        match self {
            Self::OneRow => Shape {
                rows: 1,
                part: 0.3,
                ..plain
            },
            Self::Wide => Shape {
                columns: MIXED.into_iter().cycle().take(99).collect(),
                part: 0.1,
                ..plain
            },
            Self::Large => Shape {
                columns: LARGE.to_vec(),
                part: 0.02,
                ..plain
            },
            Self::Tables => Shape { tables: 2000, ..plain },
            Self::Shards => Shape { shards: 30, ..plain },
            Self::Filtered => Shape {
                captured: 100,
                part: 2.0,
                ..plain
            },
        }
    }
}

impl Shape {
    fn create(&self, server: &MySql, database: &str) {
        let columns: String = (0..)
            .zip(&self.columns)
            .map(|(nth, (kind, _))| format!(", c{nth} {kind}"))
            .collect();
        for (database, tables) in [(database.to_owned(), self.tables), (format!("other_{database}"), 1)] {
            let mut session = server.create_database(&database);
            (0..tables).for_each(|nth| session.run(&format!("CREATE TABLE t{nth} (id INT PRIMARY KEY{columns})")));
        }
    }

    fn insert(&self, table: &str, after: u64, rows: u64) -> String {
        let values: String = self.columns.iter().map(|(_, value)| format!(", {value}")).collect();
        let source = if rows == 1 {
            "(SELECT 1 AS n) AS one".into()
        } else {
            numbers(rows)
        };
        format!("INSERT INTO {table} SELECT {after} + n{values} FROM {source};")
    }

    /// Each shard has ids of its own.
    fn write(&self, server: &MySql, database: &str, first_id: u64, pairs: u64) {
        let pair = |nth: u64| {
            let table = match nth % self.captured {
                0 => format!("{database}.t{}", nth % self.tables),
                _ => format!("other_{database}.t0"),
            };
            let (after, rows) = (first_id + nth * self.rows, self.rows);
            let update = format!("UPDATE {table} SET c0 = -1 WHERE id BETWEEN {after} + 1 AND {after} + {rows};");
            self.insert(&table, after, rows) + &update
        };
        let mut session = server.session();
        for start in (0..pairs).step_by(100) {
            session.run(&(start..pairs.min(start + 100)).map(pair).collect::<String>());
        }
    }
}

pub fn compare(arena: &Arena, workloads: &[Workload], backlog: u64) {
    let connect = arena
        .connect
        .as_ref()
        .expect("Debezium is the check of these workloads");
    println!(
        "\n{:26}   changes  per CPU second: ours, theirs   ratio  peak MB: ours, theirs  our cores",
        ""
    );
    for workload in workloads {
        let (changes, costs) = measure(arena, connect, &workload.shape(), backlog);
        let [ours, theirs] = costs
            .each_ref()
            .map(|cost| changes as f64 / cost.usage.cpu.as_secs_f64());
        let [our_peak, their_peak] = costs.each_ref().map(|cost| megabytes(cost.usage.peak_bytes));
        let (name, ratio, cores) = (workload.name(), ours / theirs, costs[0].cores());
        println!(
            "{name:26}{changes:>10}{ours:>20.0}{theirs:>10.0}{ratio:>8.1}{our_peak:>15.0}{their_peak:>8.0}{cores:>11.2}"
        );
        arena.ratios.add(&format!("{name} to Kafka"), ratio, 6.0);
    }
}

/// This function returns the count of changes in the binlogs, and what Tailrace and Debezium spent on them.
fn measure(arena: &Arena, connect: &Connect, shape: &Shape, backlog: u64) -> (u64, [Cost; 2]) {
    let start =
        |_| MySql::start_with(&["--innodb-buffer-pool-size=32M", connect::MYSQL_OPTION]).at_distance(arena.mysql_delay);
    let (others, database): (Vec<_>, _) = ((1..shape.shards).map(start).collect(), unique("w"));
    let servers: Vec<_> = [&arena.mysql].into_iter().chain(&others).collect();
    servers.iter().for_each(|server| shape.create(server, &database));
    let topics = |prefixes: &[String]| -> Vec<String> {
        let of = |prefix| (0..shape.tables).map(move |nth| (prefix, nth));
        prefixes
            .iter()
            .flat_map(of)
            .map(|(prefix, nth)| format!("{prefix}.{database}.t{nth}"))
            .collect()
    };

    // A first row of each table makes its topics, and gives each contender a position.
    let pipeline = Pipeline::new(&unique("ours"), &database)
        .from(&servers)
        .to(&arena.kafka)
        .start("latest");
    // Debezium's keys name no shard, and these shards share no id.
    let pipeline = pipeline.set("format", "shard_key_field", false);
    arena.run_tailrace(&pipeline);
    let fleets = warm_and_measured().map(|name| Vec::from_iter((0..shape.shards).map(|nth| format!("{name}s{nth}"))));
    let own_tables = ("schema.history.internal.store.only.captured.tables.ddl", "true");
    let settings = [TUNED.as_slice(), &[("snapshot.mode", "no_data"), own_tables]].concat();
    for (name, server) in fleets.iter().flat_map(|fleet| fleet.iter().zip(&servers)) {
        connect.add_debezium(name, server, &database, &settings);
    }
    let first_id = |shard: usize| 10_000_000 * shard as u64;
    for (shard, server) in servers.iter().enumerate() {
        let first_row = |nth| shape.insert(&format!("{database}.t{nth}"), first_id(shard), 1);
        server.run(&(0..shape.tables).map(first_row).collect::<String>());
    }
    let primed = shape.tables * shape.shards as u64;
    for fleet in &fleets {
        let mut written = Reader::offsets_written(&arena.kafka, &topics(fleet));
        wait::eventually_within(PATIENCE * 10, "Debezium has sent the first rows", || {
            Some(written()).filter(|count| *count == primed).ok_or("not yet".into())
        });
        fleet.iter().for_each(|name| connect.stop(name));
    }
    arena.run_tailrace(&pipeline);

    let pairs = ((backlog as f64 * shape.part) as u64 / 2 / shape.rows / shape.shards as u64).max(1);
    for (shard, server) in servers.iter().enumerate() {
        shape.write(server, &database, first_id(shard) + 1, pairs);
    }
    let changes_of = |pairs: u64| pairs * 2 * shape.rows * shape.shards as u64;
    let records = primed + changes_of(pairs.div_ceil(shape.captured));
    let ours = arena.run_tailrace(&pipeline);
    let [warm, measured] = &fleets;
    arena.warm_debezium(connect, warm, &topics(warm), primed, records - primed);
    let theirs = arena.resume_debezium(connect, measured, &topics(measured), records);
    let histories = |prefixes| histories(arena, &topics(prefixes), records);
    assert!(
        histories(&[pipeline.name().to_owned()]) == histories(measured),
        "the records differ from Debezium's"
    );
    (changes_of(pairs), [ours, theirs])
}

/// By table and key, the text of each record's rows in turn.
fn histories(arena: &Arena, topics: &[String], records: u64) -> HashMap<String, String> {
    let (mut reader, mut histories) = (Reader::new(&arena.kafka, topics), HashMap::<_, String>::new());
    let (mut left, mut heard) = (records, Instant::now());
    while left > 0 {
        let Some(message) = reader.poll_raw() else {
            assert!(heard.elapsed() < PATIENCE, "{left} records are missing");
            continue;
        };
        let [key, value] = [message.key(), message.payload()].map(|part| str::from_utf8(part.unwrap()).unwrap());
        let rows = value.rfind('{').expect("the start of `source`");
        let table = message.topic().rsplit('.').next().unwrap();
        histories
            .entry(format!("{table}{key}"))
            .or_default()
            .push_str(&value[..rows]);
        (left, heard) = (left - 1, Instant::now());
    }
    assert!(reader.poll_raw().is_none(), "there are more records than changes");
    histories
}
