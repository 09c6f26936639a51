//! A copy and the log share a task, and neither keeps the other from going on.

use std::collections::BTreeMap;

use testbed::mysql::numbers;
use testbed::{Kafka, MySql, Tailrace, wait};

use crate::folding::{assert_equal, states, wait_for_state, wait_until_equal};
use crate::scene::small_table;

#[test]
fn a_locked_table_waits_for_its_copy_while_the_others_stream() {
    let (mut session, pipeline) = small_table(MySql::shared());
    let tables = ["a", "b", "c"].map(|name| format!("CREATE TABLE {name} LIKE t; INSERT INTO {name} VALUES (1, 1);"));
    session.run(&tables.concat());
    let mut locker = MySql::shared().session();
    locker.run(&format!(
        "USE {}; LOCK TABLES a WRITE, b WRITE, c WRITE",
        session.database()
    ));
    let pipeline = pipeline.to(Kafka::shared());
    let mut tailrace = Tailrace::run(&pipeline);
    wait_until_equal(&pipeline, &mut session, "t", "id, v");
    session.run("INSERT INTO t VALUES (1, 1)");
    wait_until_equal(&pipeline, &mut session, "t", "id, v");
    wait_for_state(&mut tailrace, "a", "copying");
    tailrace.logged("cannot be read for now");

    locker.run("UNLOCK TABLES");
    ["a", "b", "c"]
        .iter()
        .for_each(|table| wait_until_equal(&pipeline, &mut session, table, "id, v"));
    wait::eventually("the warnings have gone with the lock", || {
        let said = tailrace.admin(&["tasks", "--json"]).succeeded().stdout;
        if said.contains("cannot be read") {
            Err(said)
        } else {
            Ok(())
        }
    });
}

#[test]
fn small_tables_share_rounds_with_empty_keyless_and_underestimated_ones() {
    let (mut session, pipeline) = small_table(MySql::shared());
    let rows_of = |nth: u64| [0, 3, 255, 256, 700][nth as usize % 5];
    for nth in 0..40 {
        // The server's estimate stays at no rows.
        let key = if nth == 7 { "" } else { "PRIMARY KEY" };
        session.run(&format!(
            "CREATE TABLE s{nth} (id INT {key}, v TEXT) STATS_AUTO_RECALC = 0"
        ));
        session.run(&format!("ANALYZE TABLE s{nth}; SHOW TABLE STATUS LIKE 's{nth}'"));
        if rows_of(nth) > 0 {
            session.run(&format!(
                "INSERT INTO s{nth} SELECT n, CONCAT('s{nth}-', n) FROM {}",
                numbers(rows_of(nth))
            ));
        }
    }
    let mut copied = BTreeMap::<String, Vec<u64>>::new();
    for line in Tailrace::catch_up(&pipeline).stdout.lines() {
        let record: serde_json::Value = serde_json::from_str(line).unwrap();
        let (table, id) = (record["source"]["table"].as_str().unwrap(), &record["after"]["id"]);
        if table != "t" {
            assert_eq!(record["after"]["v"], format!("{table}-{id}"));
            copied.entry(table.into()).or_default().push(id.as_u64().unwrap());
        }
    }
    for nth in 0..40 {
        let mut ids = copied.remove(&format!("s{nth}")).unwrap_or_default();
        ids.sort_unstable();
        assert_eq!(ids, Vec::from_iter(1..=rows_of(nth)), "table s{nth}");
    }
}

#[test]
fn the_lag_is_true_while_a_table_without_a_key_holds_the_log() {
    let (mut session, pipeline) = small_table(MySql::shared());
    session.run(&format!(
        "CREATE TABLE loose (n INT); INSERT INTO loose SELECT n FROM {}",
        numbers(5000)
    ));
    let mut tailrace = Tailrace::run(&pipeline.set("limits", "rows_per_second", 20));
    tailrace.printed(5);
    session.run("INSERT INTO t VALUES (1, 1)");
    tailrace.wait_for_metric("tailrace_lag_seconds", &[], |lag| lag > 4.0);
    assert!(!tailrace.stdout().contains(r#""op":"c""#));
}

#[test]
fn a_copy_gets_its_share_while_the_source_writes_faster_than_the_limits() {
    let (mut session, pipeline) = small_table(MySql::shared());
    session.run(&format!("INSERT INTO t SELECT n, 0 FROM {}", numbers(1000)));
    let slow = pipeline.to(Kafka::shared()).set("limits", "rows_per_second", 300);
    let mut tailrace = Tailrace::run(&slow);
    tailrace.logged("reading 127.0.0.1");
    // The log of these takes two minutes at that limit, which is longer than a test waits.
    session.run(&"UPDATE t SET v = v + 1 WHERE id % 25 = 0;".repeat(900));
    tailrace.logged("copied table");
    wait::until("the copy is committed", || states(&mut tailrace).is_empty());
    let updates = Kafka::shared()
        .read(&slow.topic("t"))
        .iter()
        .filter(|record| record.value["op"] == "u")
        .count();
    assert!((1..41 * 900).contains(&updates), "{updates} updates were sent");
    tailrace.stop();

    let pipeline = slow.set("limits", "rows_per_second", 1_000_000);
    Tailrace::catch_up(&pipeline);
    assert_equal(&pipeline, &mut session, "t", "id, v");
    let mut last = BTreeMap::new();
    for record in Kafka::shared().read(&pipeline.topic("t")) {
        let value = record.value["after"]["v"].as_i64();
        assert!(
            last.insert(record.key.clone(), value)
                .is_none_or(|earlier| earlier < value),
            "{record:?} went back"
        );
    }
}
