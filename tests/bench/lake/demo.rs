//! Two shards land in one table of a local warehouse, and DuckDB queries it.

use std::time::Duration;

use testbed::lake::{Lake, LakeAudit};
use testbed::{Load, MySql, Tailrace, wait};

use crate::demo::step;

const QUERY: &str = "SELECT _shard, count(*) AS accounts, sum(version) AS versions FROM t GROUP BY 1 ORDER BY 1";

pub fn run() {
    step("Starting two MySQL shards, and a writer on each");
    let (shards, lake) = (MySql::shared_pair(), Lake::folder());
    let mut load = Load::create("shop", &shards, 1000);
    load.start();
    let pipeline = lake
        .take(load.pipeline_named("lake").from(&shards), "upsert")
        .set("sink", "commit_interval", "1s");
    step("tailrace run lake.toml");
    print!("{}", pipeline.text());
    let mut tailrace = Tailrace::spawn(&["run", &pipeline.file()]);
    let audit = LakeAudit::new(lake.table(load.database(), "accounts"), "upsert");
    wait::until("the table has rows", || audit.progress().0 > 0);

    step(&format!(
        "DuckDB, where t is iceberg_scan('{}')\n{QUERY}",
        audit.table.folder().display()
    ));
    for round in 0..6 {
        if round == 3 {
            step("kill -9, and the same command again");
            tailrace.process.kill();
            tailrace.start_again();
        }
        std::thread::sleep(Duration::from_secs(1));
        println!("{}", serde_json::json!(audit.table.query(QUERY).unwrap()));
    }
    step("Stopping the writers, and comparing what pyiceberg and DuckDB read with MySQL");
    load.stop();
    assert_eq!(audit.faults_once_settled(&load.truth(), wait::PATIENCE), []);
    step("The table equals its shards.");
}
