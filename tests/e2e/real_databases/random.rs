//! On random tables, values and DDL, the copy, the binlog and a `SELECT` agree.

use rand::RngExt;
use rand::rngs::StdRng;
use serde_json::Value;
use testbed::process::Signal;
use testbed::{MySql, machine};

use super::amount;
use super::columns::{Types, pick};
use super::stream::{Stream, database, is_of};
use super::table::Table;

const TABLES: usize = 16;
const CHANGES: usize = 200;

/// DDL that changes rows leaves a table diverged, though the test then writes each of its rows.
fn catch_up_though_diverged(stream: &Stream) -> Vec<Value> {
    let outcome = stream.run();
    assert!(
        matches!(outcome.status.code(), Some(0 | 4)) && !outcome.stderr.contains("is parked"),
        "{}",
        outcome.stderr
    );
    outcome.records()
}

fn one_database(server: &MySql, types: &Types, rng: &mut StdRng) -> (usize, usize) {
    let (mut session, pipeline) = database(server, "SET sql_mode = '', time_zone = '+00:00', NAMES utf8mb4");
    // A repair would hide a row that was decoded wrongly.
    let pipeline = pipeline
        .set("", "repair", "manual")
        .set("format", "decimals", "string")
        .set("source.copy", "chunk_rows", pick(rng, &[2, 3, 5]))
        .set("source.copy", "connections", pick(rng, &[2, 5, 24]));
    let streamed = Stream::new(pipeline.clone().start("latest"));
    streamed.catch_up();
    if !server.is_mariadb() {
        session.run(&format!(
            "SET binlog_transaction_compression = {}",
            rng.random_bool(0.3)
        ));
    }
    let mut tables: Vec<Table> = (0..TABLES).map(|_| Table::create(&mut session, types, rng)).collect();

    let woven = Stream::new(pipeline.clone());
    let mut following = woven.follow();
    following.printed(1);
    let mut altered = 0;
    for _ in 0..CHANGES {
        let table = &mut tables[rng.random_range(0..TABLES)];
        if rng.random_bool(0.12) {
            altered += usize::from(table.change_definition(&mut session, types, rng));
        } else {
            table.change_rows(&mut session, rng);
        }
    }

    following.process.signal(Signal::SIGTERM);
    let woven = [
        following.finish().succeeded().records(),
        catch_up_though_diverged(&woven),
    ]
    .concat();
    let (streamed, copied) = (catch_up_though_diverged(&streamed), Stream::new(pipeline).catch_up());
    let paths = [
        ("the copy", &copied[..]),
        ("the binlog", &streamed),
        ("a copy among writes", &woven),
    ];
    let mut rows = 0;
    for table in &tables {
        let count = table.assert_equals(&mut session, &paths);
        let sent = copied.iter().filter(|record| is_of(record, &table.name)).count();
        assert_eq!(sent, count, "the copy of {} repeats rows", table.name);
        rows += count;
    }
    eprintln!("{TABLES} tables, {altered} changes of definition and {rows} rows agree");
    (rows, altered)
}

fn copy_binlog_and_select_agree(server: &MySql) {
    let (types, mut rng, databases) = (Types::of(server), machine::seeded(), amount(1, 10));
    let counts = (0..databases).map(|_| one_database(server, &types, &mut rng));
    let (rows, altered) = counts.fold((0, 0), |sum, one| (sum.0 + one.0, sum.1 + one.1));
    assert!(rows > 0 && altered > 0);
}

#[test]
fn copy_binlog_and_select_agree_on_mysql() {
    copy_binlog_and_select_agree(MySql::shared());
}

#[test]
fn copy_binlog_and_select_agree_on_mariadb() {
    copy_binlog_and_select_agree(MySql::shared_mariadb());
}
