//! The benchmarks, the long tests and the demo. `./dev` builds the product and runs these.

mod backlog;
mod contenders;
mod demo;
mod failover;
mod latency;
mod long;
mod scale;
mod sysbench;

use clap::{Parser, Subcommand};

#[derive(Parser)]
#[command(about = "Benchmarks, long tests and the demo, on real services")]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Tailrace against Debezium: the cost of a copy and of a backlog, then latency
    Compare(contenders::Options),
    /// How long delivery pauses when a node or a primary is lost, or a node is drained
    Failover,
    /// 3,000 real tasks on three nodes, through a lost leader, a freeze and a rolling restart
    Scale(scale::Options),
    /// A huge transaction and a frozen broker, with the node's peak memory
    Long(long::Options),
    /// Three nodes in three zones lose one under load, and each change still arrives once
    Demo,
}

fn main() {
    match Arguments::parse().command {
        Command::Compare(options) => contenders::compare(&options),
        Command::Failover => failover::run(),
        Command::Scale(options) => scale::run(&options),
        Command::Long(options) => long::run(&options),
        Command::Demo => demo::run(),
    }
}

fn megabytes(bytes: u64) -> f64 {
    bytes as f64 / 1e6
}
