//! This benchmark runs a repair that finds ten differences in a large table, beside a copy of that table.

use std::collections::BTreeSet;

use testbed::{Kafka, MySql, Pipeline, Reader, Record, tailrace};

use super::{fill, note, report};
use crate::contenders::Cost;
use crate::megabytes;

/// This is the default of `--memory`.
const BUDGET: u64 = 64 << 20;

pub fn measure(mysql: &MySql, kafka: &Kafka, rows: u64) {
    eprintln!("Filling a table with {rows} rows");
    let mut session = mysql.create_database("differences");
    session.run(
        "CREATE TABLE t (id INT PRIMARY KEY, k INT, c CHAR(56))
         PARTITION BY RANGE (id) (PARTITION vacant VALUES LESS THAN (0), PARTITION rest VALUES LESS THAN MAXVALUE)",
    );
    // The ids are even, so that rows can be added between them.
    fill(&mut session, "t", "2 * n, n % 1000, SHA2(n, 224)", rows);
    let pipeline = Pipeline::new("differences", "differences").from(&[mysql]).to(kafka);
    eprintln!("Copying it");
    let copy = Cost::of_catching_up(tailrace::binary(), &pipeline);

    session.run("SET sql_log_bin = 0");
    let mut expected = BTreeSet::new();
    for tenth in 1..=10 {
        let id = 2 * (rows * tenth / 10);
        let (sql, op, id) = match tenth % 3 {
            0 => (format!("DELETE FROM t WHERE id = {id}"), "d", id),
            1 => (format!("UPDATE t SET k = -1 WHERE id = {id}"), "r", id),
            _ => (format!("INSERT INTO t VALUES ({}, 0, '')", id + 1), "r", id + 1),
        };
        session.run(&sql);
        expected.insert(format!(r#""{op}" {{"id":{id}}}"#));
    }
    session.run("SET sql_log_bin = 1; ALTER TABLE t DROP PARTITION vacant");
    let mut reader = Reader::from_now(kafka, &pipeline.topic("t"));
    eprintln!("Repairing it");
    let repair = Cost::of_catching_up(tailrace::binary(), &pipeline);

    let (tombstones, records): (Vec<_>, Vec<_>) = reader.read_to_end().into_iter().partition(|it| it.value.is_null());
    let describe = |record: &Record| format!("{} {}", record.value["op"], record.key.as_deref().expect("a key"));
    let sent: BTreeSet<_> = records.iter().map(describe).collect();
    let missed: Vec<_> = expected.difference(&sent).collect();
    assert!(missed.is_empty(), "the repair missed {missed:?}");

    println!("\nA repair of 10 differences in {rows} rows, to Kafka");
    report("records sent", records.len().to_string(), "10", records.len() == 10);
    note("tombstones after its 3 deletes", tombstones.len().to_string());
    for (name, cost) in [("copy", &copy), ("repair", &repair)] {
        note(&format!("{name}: wall s"), format!("{:.1}", cost.wall.as_secs_f64()));
        note(
            &format!("{name}: CPU s"),
            format!("{:.1}", cost.usage.cpu.as_secs_f64()),
        );
        note(
            &format!("{name}: peak RSS MB"),
            format!("{:.0}", megabytes(cost.usage.peak_bytes)),
        );
    }
    let ratio = repair.wall.div_duration_f64(copy.wall);
    report(
        "the repair's time over the copy's",
        format!("{ratio:.2}"),
        "at most 2",
        ratio <= 2.0,
    );

    // The budget is for data, so what a process needs with nothing to do is taken off.
    let idle = Cost::of_catching_up(tailrace::binary(), &pipeline);
    let added = repair.usage.peak_bytes.saturating_sub(idle.usage.peak_bytes);
    let target = format!("within the budget of {:.0}", megabytes(BUDGET));
    report(
        "peak MB above an idle run's",
        format!("{:.0}", megabytes(added)),
        &target,
        added <= BUDGET,
    );
    session.run("DROP DATABASE differences");
}
