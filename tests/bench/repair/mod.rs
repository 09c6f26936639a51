//! This benchmark measures what it costs to keep a sink equal to its source, against the targets for it.

mod cascades;
mod differences;
mod shards;
mod streaming;

use std::path::PathBuf;

use clap::{Args, ValueEnum};
use testbed::mysql::{Session, numbers};
use testbed::{Kafka, MySql, Tailrace, wait};

use crate::contenders::PATIENCE;

/// A node logs these words as a shard's repair of a table begins, and as it ends.
const REPAIR_BEGINS: &str = "repairing table ";
const REPAIR_ENDS: &str = "repaired table ";

#[derive(Args)]
pub struct Options {
    /// The parts to run [default: all, but `streaming` only with --against]
    #[arg(value_enum, requires_if("streaming", "against"))]
    parts: Vec<Part>,
    /// The size of the table in `differences`; those of `cascades` have a twentieth of it
    #[arg(long, default_value_t = 10_000_000, value_parser = clap::value_parser!(u64).range(100..))]
    rows: u64,
    /// For how long the deletes of `cascades` go on
    #[arg(long, default_value_t = 30, value_parser = clap::value_parser!(u64).range(1..))]
    seconds: u64,
    /// How many shards the DDL of `shards` is rolled over
    #[arg(long, default_value_t = 1000, value_parser = clap::value_parser!(u32).range(2..))]
    shards: u32,
    /// Another build of tailrace, with which `streaming` compares this one
    #[arg(long, value_name = "BINARY")]
    against: Option<PathBuf>,
    /// The size of the backlog in `streaming`
    #[arg(long, default_value_t = 400_000)]
    changes: u64,
    /// How often each build streams that backlog
    #[arg(long, default_value_t = 7, value_parser = clap::value_parser!(u32).range(1..))]
    runs: u32,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    /// The CPU time of two builds for one backlog
    Streaming,
    /// A repair that finds 10 differences in a large table
    Differences,
    /// The lag at 1,000 cascading deletes a second
    Cascades,
    /// One DDL statement, rolled over many shards that share a topic
    Shards,
}

pub fn run(options: &Options) {
    let against = options
        .against
        .as_ref()
        .map(|path| path.canonicalize().expect("--against names a file"));
    eprintln!("Starting the servers");
    let mysql = MySql::start_with(&[
        "--innodb-buffer-pool-size=2G",
        "--innodb-redo-log-capacity=1G",
        "--innodb-log-writer-threads=OFF",
        "--max-connections=10000",
    ]);
    // The tables fill faster, and the server never has to recover.
    mysql.run("SET sql_log_bin = 0; ALTER INSTANCE DISABLE INNODB REDO_LOG");
    let kafka = Kafka::start_at_full_speed();
    let wants = |part| options.parts.is_empty() || options.parts.contains(&part);
    if let Some(other) = against.filter(|_| wants(Part::Streaming)) {
        streaming::compare(&mysql, &kafka, other, options.changes, options.runs);
    }
    if wants(Part::Differences) {
        differences::measure(&mysql, &kafka, options.rows);
    }
    if wants(Part::Cascades) {
        cascades::measure(&mysql, &kafka, options.rows / 20, options.seconds);
    }
    if wants(Part::Shards) {
        shards::measure(&mysql, &kafka, options.shards);
    }
}

/// Inserts rows, unlogged, whose `values` are expressions of `n`, for each `n` from 1 to `rows`.
fn fill(session: &mut Session, table: &str, values: &str, rows: u64) {
    let step = rows.min(100_000);
    session.run("SET sql_log_bin = 0; CREATE TEMPORARY TABLE steps (i INT PRIMARY KEY)");
    session.run(&format!("INSERT INTO steps SELECT n FROM {}", numbers(step)));
    for base in (0..rows).step_by(step as usize) {
        let ids = format!("SELECT i + {base} AS n FROM steps WHERE i <= {}", rows - base);
        session.run(&format!("INSERT INTO {table} SELECT {values} FROM ({ids}) ids"));
    }
    session.run("DROP TEMPORARY TABLE steps; SET sql_log_bin = 1");
}

/// This function waits until the process has sent so many rows, and every task runs with no table in a copy or a
/// repair.
fn wait_until_streaming(tailrace: &mut Tailrace, rows: u64) {
    wait::eventually_within(PATIENCE, "the tables are copied", || {
        let sent = tailrace.metric("tailrace_rows_out_total", &[]).unwrap_or(0.0);
        if sent >= rows as f64 {
            Ok(())
        } else {
            Err(format!("{sent} of {rows} rows are"))
        }
    });
    wait::eventually("every table streams", || {
        let tasks = tailrace.admin(&["tasks", "--json", "--all"]).succeeded().json();
        let has_tables = |task: &serde_json::Value| task["tables"].as_array().is_some_and(|tables| !tables.is_empty());
        let busy = tasks
            .as_array()
            .expect("an array")
            .iter()
            .find(|it| it["state"] != "running" || has_tables(it));
        busy.map_or(Ok(()), |task| Err(task.to_string()))
    });
}

fn report(what: &str, measured: String, target: &str, is_met: bool) {
    println!(
        "  {what:34}{measured:>14}   {}: {target}",
        if is_met { "met" } else { "MISSED" }
    );
}

/// This function prints a figure that has no target.
fn note(what: &str, measured: String) {
    println!("  {what:34}{measured:>14}");
}
