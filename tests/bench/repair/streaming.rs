//! This benchmark measures the CPU time that two builds take for one backlog, with no repair under way.

use std::path::PathBuf;

use testbed::machine::unique;
use testbed::{Kafka, MySql, Pipeline, Reader, tailrace};

use super::report;
use crate::contenders::Cost;
use crate::sysbench::{CHANGES_PER_TRANSACTION, DATABASE, Server, Sysbench};

pub fn compare(mysql: &MySql, kafka: &Kafka, other: PathBuf, changes: u64, runs: u32) {
    let transactions = changes / CHANGES_PER_TRANSACTION;
    let changes = transactions * CHANGES_PER_TRANSACTION;
    let sysbench = Sysbench::prepare(Server::MySql(mysql), changes / 8);
    eprintln!("Writing a backlog of {changes} changes");
    sysbench.write(transactions);

    let stream = |binary: &PathBuf| {
        let pipeline = Pipeline::new(&unique("streaming"), DATABASE)
            .from(&[mysql])
            .to(kafka)
            .start("earliest");
        let cost = Cost::of_catching_up(binary.clone(), &pipeline);
        // Each transaction has one delete, and so one tombstone.
        let written = Reader::offsets_written(kafka, &Sysbench::topics(pipeline.name()))();
        assert!(
            written >= changes + transactions,
            "{} wrote only {written} records",
            binary.display()
        );
        cost.usage.cpu.as_secs_f64()
    };
    let binaries = [tailrace::binary(), other];
    // The first run only warms the broker.
    stream(&binaries[0]);
    let mut seconds = [Vec::new(), Vec::new()];
    for run in 0..runs {
        for index in if run % 2 == 0 { [0, 1] } else { [1, 0] } {
            seconds[index].push(stream(&binaries[index]));
        }
    }

    println!("\nCPU seconds for a backlog of {changes} changes to Kafka, in {runs} alternating runs each");
    let [ours, theirs] = seconds.map(Spread::of);
    for (name, Spread { least, median, most }) in [("this build", &ours), ("the other", &theirs)] {
        println!(
            "  {:34}{median:>14.2}   from {least:.2} to {most:.2}",
            format!("{name}: median")
        );
    }
    let ratio = format!("{:.3}", ours.median / theirs.median);
    report(
        "this median over the other",
        ratio,
        "no more than the other's slowest run",
        ours.median <= theirs.most,
    );
}

struct Spread {
    least: f64,
    median: f64,
    most: f64,
}

impl Spread {
    fn of(mut values: Vec<f64>) -> Self {
        values.sort_by(f64::total_cmp);
        let last = values.len() - 1;
        Self {
            least: values[0],
            median: values[last / 2].midpoint(values[last.div_ceil(2)]),
            most: values[last],
        }
    }
}
