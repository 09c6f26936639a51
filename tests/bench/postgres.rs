//! This benchmark runs Tailrace and Debezium side by side on the same PostgreSQL and Kafka.

use clap::Args;
use testbed::machine::{Jvm, unique};
use testbed::{Connect, Kafka, Postgres, tailrace};

use crate::contenders::{Cost, TUNED, report};
use crate::sysbench::{CHANGES_PER_TRANSACTION, DATABASE, Server, Sysbench, Tables};
use crate::warming::warm_up;

#[derive(Args)]
pub struct Options {
    /// The size of the backlog; the tables hold as many rows
    #[arg(long, default_value_t = 1_000_000)]
    changes: u64,
    /// Leave Debezium out
    #[arg(long)]
    alone: bool,
}

struct Arena {
    postgres: Postgres,
    kafka: Kafka,
    connect: Option<Connect>,
}

pub fn run(options: &Options) {
    eprintln!("Starting the servers");
    let kafka = Kafka::start_at_full_speed();
    let arena = Arena {
        postgres: Postgres::start(&["shared_buffers=1GB", "max_wal_size=4GB"]),
        connect: (!options.alone).then(|| Connect::start_with(&kafka, Jvm::FullSpeed, &["debezium-postgres"])),
        kafka,
    };
    let sysbench = Sysbench::prepare(Server::Postgres(&arena.postgres), options.changes);
    // The backlog goes first, so that Debezium's peak memory in it owes nothing to a snapshot.
    backlog(&arena, &sysbench, options.changes / CHANGES_PER_TRANSACTION);
    copy(&arena, &sysbench);
}

fn backlog(arena: &Arena, sysbench: &Sysbench, transactions: u64) {
    let changes = transactions * CHANGES_PER_TRANSACTION;
    // Each transaction has one delete, and so one tombstone.
    let records = changes + transactions;
    let mut session = arena.postgres.session(DATABASE);
    session.run("SELECT pg_create_logical_replication_slot('backlog', 'pgoutput')");
    arena.run_tailrace("backlog", "latest");

    let before = sysbench.tables();
    eprintln!("Writing a backlog of {changes} changes");
    sysbench.write(transactions);
    let after = sysbench.tables();
    let check = |name: &str| before.assert_new_rows_give(&after, &arena.kafka, name, records);

    eprintln!("Tailrace streams the backlog");
    let ours = arena.run_tailrace("backlog", "latest");
    check("backlog");
    // A slot cannot go back, so each pass has a copy of one that stays before the backlog.
    let copy_slot = |name: &str| session.run(&format!("SELECT pg_copy_logical_replication_slot('backlog', '{name}')"));
    let theirs = arena.run_debezium("no_data", records, copy_slot, check);
    report("Backlog", "changes", changes, Some(&ours), theirs.as_ref());
}

fn copy(arena: &Arena, sysbench: &Sysbench) {
    let (rows, tables) = (sysbench.rows(), sysbench.tables());
    let check = |name: &str| Tables::empty_like(&tables).assert_replay_gives(&tables, &arena.kafka, name, rows);
    eprintln!("Tailrace copies the tables");
    let ours = arena.run_tailrace("copy", "copy");
    check("copy");
    let theirs = arena.run_debezium("initial", rows, |_| {}, check);
    report("Copy", "rows", rows, Some(&ours), theirs.as_ref());
}

impl Arena {
    fn run_tailrace(&self, name: &str, start: &str) -> Cost {
        let pipeline = self.postgres.pipeline(name, DATABASE).to(&self.kafka).start(start);
        let pipeline = pipeline
            .set("source", "tables", [format!("{DATABASE}.*")])
            .set("sink.topics", "partitions", 1);
        Cost::of_catching_up(tailrace::binary(), &pipeline)
    }

    /// This method runs new connectors until the worker is warm, and returns the cost of one more.
    fn run_debezium(
        &self,
        mode: &str,
        records: u64,
        mut prepare: impl FnMut(&str),
        check: impl Fn(&str),
    ) -> Option<Cost> {
        let connect = self.connect.as_ref()?;
        let settings = [TUNED.as_slice(), &[("snapshot.mode", mode)]].concat();
        let add = |name: &str| connect.add_postgres(name, &self.postgres, DATABASE, &settings);
        let mut pass = |name: &str| {
            prepare(name);
            Cost::of_debezium(
                &self.kafka,
                connect,
                &[name.into()],
                &Sysbench::topics(name),
                records,
                add,
            )
        };
        warm_up("Debezium", |_| pass(&unique("warm")));
        let measured = unique("debezium");
        let cost = pass(&measured);
        check(&measured);
        Some(cost)
    }
}
