//! Random writes and DDL on two shards, with the node killed now and then.

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use testbed::lake::Lake;
use testbed::machine::{seeded, unique};
use testbed::{MySql, Pipeline, Tailrace};

fn write(random: &mut StdRng, columns: &[String]) -> String {
    let (id, value, column) = (
        random.random_range(0..60),
        random.random_range(-999..999),
        columns.choose(random).unwrap(),
    );
    match random.random_range(0..100) {
        0 => "TRUNCATE t".into(),
        1..15 => format!("DELETE FROM t WHERE id BETWEEN {id} AND {id} + 2"),
        15..25 => format!(
            "UPDATE IGNORE t SET id = {} WHERE id = {id}",
            random.random_range(0..60)
        ),
        25..50 => format!("UPDATE t SET {column} = {value} + id, part = (part + 1) % 3 WHERE id % 7 = {id} % 7"),
        _ => format!("REPLACE INTO t (id, part, {column}) VALUES ({id}, {id} % 3, {value})"),
    }
}

/// Names are few, so that they come back.
fn alter(random: &mut StdRng, columns: &mut Vec<String>) -> String {
    let free = ["a", "b", "c", "d", "e"]
        .into_iter()
        .filter(|name| !columns.iter().any(|it| it == name));
    let (free, index) = (
        free.collect::<Vec<_>>().choose(random).copied(),
        random.random_range(0..columns.len()),
    );
    let clause = match (random.random_range(0..5), free) {
        (0, Some(name)) => format!(
            "RENAME COLUMN {} TO {name}",
            std::mem::replace(&mut columns[index], name.into())
        ),
        (1 | 2, Some(name)) => {
            columns.push(name.into());
            format!(
                "ADD {name} {}",
                ["INT", "INT NOT NULL DEFAULT 3", "INT DEFAULT 4 FIRST"]
                    .choose(random)
                    .unwrap()
            )
        }
        (3, _) if columns.len() > 1 => format!("DROP {}", columns.remove(index)),
        _ => format!("MODIFY {} BIGINT", columns[index]),
    };
    format!("ALTER TABLE t {clause}")
}

#[test]
fn a_mirror_equals_its_shards_after_random_writes_ddl_and_crashes() {
    let is_long = std::env::var_os("TAILRACE_LONG").is_some();
    let (shards, database, lake) = (MySql::shared_pair(), unique("lake"), Lake::folder());
    let mut random = if is_long { seeded() } else { StdRng::seed_from_u64(1) };
    let mut sessions = shards.map(|shard| shard.create_database(&database));
    sessions
        .iter_mut()
        .for_each(|it| it.run("CREATE TABLE t (id INT PRIMARY KEY, part INT, a INT)"));
    let pipeline = lake.take(Pipeline::new(&unique("p"), &database).from(&shards), "upsert");
    let pipeline = pipeline
        .set("sink", "commit_interval", "200ms")
        .set("sink", "partition_by", ["part"]);
    let (mut tailrace, table, mut columns) = (
        Tailrace::run(&pipeline),
        lake.table(&database, "t"),
        vec!["a".to_owned()],
    );
    table.wait_until_mirrors(&shards);
    let mut untouched = 1000..;
    for round in 1..=if is_long { 60 } else { 8 } {
        let mut next = columns.clone();
        let migration = alter(&mut random, &mut next);
        for migrating in 0..2 {
            sessions[migrating].run(&migration);
            for _ in 0..40 {
                let shard = random.random_range(0..2);
                sessions[shard].run(&write(&mut random, if shard <= migrating { &next } else { &columns }));
                // Rows that stay, so that there are files to compact.
                sessions[shard].run(&format!(
                    "INSERT INTO t (id, part) VALUES ({}, 0)",
                    untouched.next().unwrap()
                ));
                std::thread::sleep(std::time::Duration::from_millis(8));
            }
            if random.random_bool(0.2) {
                tailrace.process.kill();
                tailrace.start_again();
            }
        }
        columns = next;
        eprintln!("{migration}");
        if round % 4 == 0 {
            table.wait_until_mirrors(&shards);
        }
    }
    while !table
        .summaries()
        .iter()
        .any(|summary| summary["operation"] == "replace")
    {
        let id = untouched.next().filter(|id| *id < 10_000).expect("files are compacted");
        sessions[0].run(&format!(
            "INSERT INTO t (id, part) VALUES ({id}, 0); {}",
            write(&mut random, &columns)
        ));
    }
    table.wait_until_mirrors(&shards);
    if is_long {
        let read = |row: &testbed::lake::Row| {
            ["id", "part", "_shard"]
                .map(|it| row[it].as_str().unwrap().to_owned())
                .to_vec()
        };
        let mut expected: Vec<_> = testbed::lake::source_rows(&shards, &database, "t")
            .iter()
            .map(read)
            .collect();
        expected.sort();
        assert_eq!(table.read_in_java(&["id", "part", "_shard"]), expected);
    }
}
