//! This benchmark finds waits that cost a round trip for each table. It has many small tables, and times by the clock.

use std::time::Duration;

use testbed::lake::{Lake, Seaweed};
use testbed::machine::unique;
use testbed::mysql::numbers;
use testbed::{Pipeline, Reader, tailrace};

use crate::contenders::{Arena, Cost};

const TABLES: u64 = 100;
const ROWS: u64 = 100;

pub fn run(arena: &Arena, lake_delay: Duration) {
    let database = unique("small");
    let mut session = arena.mysql.create_database(&database);
    let mut for_each_table = |statement: &str| {
        session.run(&String::from_iter(
            (0..TABLES).map(|nth| statement.replace("TABLE_NAME", &format!("t{nth}"))),
        ));
    };
    for_each_table("CREATE TABLE TABLE_NAME (id INT PRIMARY KEY, v INT);");
    for_each_table(&format!("INSERT INTO TABLE_NAME SELECT n, 1 FROM {};", numbers(ROWS)));

    let source = || Pipeline::new(&unique("p"), &database).from(&[&arena.mysql]);
    let (lake, _links) = Seaweed::shared().lake_at_distance(lake_delay);
    let to_kafka = source().to(&arena.kafka);
    let to_lake = lake.take(source(), "upsert").set("sink", "commit_interval", "10s");
    let runs = [&to_kafka, &to_lake].map(|pipeline| (pipeline.file(), tailrace::data_dir()));
    let catch_up = |(file, folder): &(String, String)| {
        Cost::of_running(
            tailrace::binary(),
            &["run", file, "--until-caught-up", "--data-dir", folder],
        )
        .wall
    };
    let copies = runs.each_ref().map(catch_up);
    for_each_table("UPDATE TABLE_NAME SET v = 2;");
    let updates = runs.each_ref().map(catch_up);
    check(arena, &to_kafka, &lake);

    println!(
        "\n{TABLES} tables of {ROWS} rows, outputs checked{:>17}{:>20}",
        "copy, s", "an update of each"
    );
    for ((name, copy), update) in ["To Kafka", "To an Iceberg mirror on S3"]
        .iter()
        .zip(copies)
        .zip(updates)
    {
        println!("{name:44}{:>12.1}{:>20.1}", copy.as_secs_f64(), update.as_secs_f64());
    }
}

fn check(arena: &Arena, to_kafka: &Pipeline, lake: &Lake) {
    let topics = Vec::from_iter((0..TABLES).map(|nth| to_kafka.topic(&format!("t{nth}"))));
    let records = Reader::new(&arena.kafka, &topics).take((2 * TABLES * ROWS) as usize);
    let sum: u64 = records
        .iter()
        .map(|record| record.value["after"]["v"].as_u64().unwrap())
        .sum();
    assert_eq!(sum, 3 * TABLES * ROWS);
    for nth in 0..TABLES {
        let updated = lake
            .table(to_kafka.database(), &format!("t{nth}"))
            .scan("true")
            .unwrap();
        assert!(updated.len() as u64 == ROWS && updated.iter().all(|row| row["v"] == "2"));
    }
}
