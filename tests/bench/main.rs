//! The benchmarks, the long tests and the demo. `./dev` builds the product and runs these.

mod avro;
mod backlog;
mod contenders;
mod databases;
mod demo;
mod distance;
mod failover;
mod kinesis;
mod lake;
mod latency;
mod limits;
mod long;
mod postgres;
mod ratios;
mod repair;
mod scale;
mod shards;
mod sysbench;
mod warming;
mod workloads;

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
    /// Tailrace against Debezium on PostgreSQL: the cost of a backlog and of a copy
    Postgres(postgres::Options),
    /// Tailrace against Debezium's JDBC sink and MySQL's own replica: a backlog to a distant database
    Databases(databases::Options),
    /// How long delivery pauses when a node or a primary is lost, or a node is drained
    Failover(failover::Options),
    /// 10,000 real tasks on three nodes, each with a connection of its own and a change every minute
    Scale(scale::Options),
    /// A huge transaction and a frozen broker, with the node's peak memory
    Long(long::Options),
    /// What repairs and cascades cost, and whether streaming costs more than in another build
    Repair(repair::Options),
    /// A cluster goes through a truncate, a cascade, a new column and a lost node, and ends equal to its source
    Demo,
    /// Two shards land in a local Iceberg warehouse, and DuckDB queries it
    DemoLake,
    /// PostgreSQL goes through changes that it does not log and a failover, and Kafka ends equal to it
    DemoPostgres,
    /// An Iceberg mirror through 500 commits, and at 5 and 50 million rows
    Mirror(lake::growth::Options),
    /// An Iceberg mirror's metadata through 20,000 commits
    History(lake::history::Options),
    /// DMS's example on Kinesis, and throughput against round trip and key skew
    Kinesis(kinesis::Options),
}

fn main() {
    match Arguments::parse().command {
        Command::Compare(options) => contenders::compare(&options),
        Command::Failover(options) => failover::run(&options),
        Command::Scale(options) => scale::run(&options),
        Command::Repair(options) => repair::run(&options),
        Command::Long(options) => long::run(&options),
        Command::Kinesis(options) => kinesis::run(&options),
        Command::Demo => demo::run(),
        Command::Postgres(options) => postgres::run(&options),
        Command::Databases(options) => databases::run(&options),
        Command::DemoPostgres => demo::postgres::run(),
        Command::DemoLake => lake::demo::run(),
        Command::History(options) => lake::history::run(&options),
        Command::Mirror(options) => lake::growth::run(&options),
    }
}

fn megabytes(bytes: u64) -> f64 {
    bytes as f64 / 1e6
}
