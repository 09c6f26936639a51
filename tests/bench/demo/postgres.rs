//! PostgreSQL goes through changes that it does not log whole and loses its primary, and Kafka ends equal to it.

use std::collections::BTreeMap;

use serde_json::Value;
use testbed::postgres::{Session, version};
use testbed::{Kafka, Pipeline, Postgres, Tailrace, wait};

use super::step;

const TABLE: &str = "CREATE TABLE notes (id int PRIMARY KEY, title text, body text);
    CREATE PUBLICATION tailrace FOR ALL TABLES";
const ROWS: &str = "INSERT INTO notes SELECT id, 'note ' || id, (SELECT string_agg(md5(id::text || n), '') \
                    FROM generate_series(1, 300) n) FROM generate_series(1, 3) id";

pub fn run() {
    assert!(version() >= 17, "the demo's failover needs PostgreSQL 17 or later");
    step("Starting PostgreSQL with a standby, and Kafka");
    let mut primary = Postgres::start(&[]);
    let mut session = primary.create_database("shop");
    session.run(&format!("{TABLE}; {ROWS}"));
    let standby = primary.standby("standby");
    primary.configure("synchronized_standby_slots", "standby");
    let hosts = [primary.address(), standby.address()];
    let pipeline = primary.pipeline("shop", "shop").shard("s1", &hosts).to(Kafka::shared());

    step("tailrace run shop.toml");
    print!("{}", pipeline.text());
    let mut tailrace = Tailrace::run(&pipeline);
    let mut topic = Topic {
        pipeline: &pipeline,
        shown: 0,
    };
    topic.show_until_equal(&mut session);

    step("An update leaves out a large value that it does not change. Tailrace reads the row, and sends it whole");
    topic.change(&mut session, "UPDATE notes SET title = 'renamed' WHERE id = 1");
    step("PostgreSQL logs no DDL. Tailrace finds the new column in the catalog, and sends the rows that it changed");
    topic.change(&mut session, "ALTER TABLE notes ADD stars int DEFAULT 3");
    step("A truncate names no rows. Tailrace finds those that are gone, and deletes them");
    topic.change(&mut session, "TRUNCATE notes");

    step("The primary crashes once the standby has the slot, and the standby is promoted");
    let mut promoted = standby.session("shop");
    wait::until("the standby has the slot", || {
        // The standby's copy becomes lasting only once the slot has passed a list of running transactions.
        session.run("SELECT pg_current_xact_id()");
        session.run("CHECKPOINT");
        promoted.value("SELECT count(*) FROM pg_replication_slots WHERE synced AND NOT temporary") == "1"
    });
    primary.crash();
    standby.promote();
    topic.change(
        &mut promoted,
        "INSERT INTO notes VALUES (4, 'after the failover', 'short')",
    );

    for command in [["tasks", "shop"], ["verify", "shop"]] {
        print!(
            "\n$ tailrace {}\n{}",
            command.join(" "),
            tailrace.admin(&command).succeeded().stdout
        );
    }
    tailrace.stop();
    step("The topic equals its table.");
}

struct Topic<'a> {
    pipeline: &'a Pipeline,
    shown: usize,
}

impl Topic<'_> {
    fn change(&mut self, session: &mut Session, sql: &str) {
        println!("{sql}");
        session.run(sql);
        self.show_until_equal(session);
    }

    /// This method prints the new records, until the last of each key gives the table.
    fn show_until_equal(&mut self, session: &mut Session) {
        let rows = session.rows("SELECT to_json(notes) FROM notes ORDER BY id");
        let rows = Vec::from_iter(rows.iter().map(|row| serde_json::from_str::<Value>(&row[0]).unwrap()));
        wait::until("the topic equals the table", || {
            let records = Kafka::shared().read(&self.pipeline.topic("notes"));
            for record in records[self.shown..].iter().filter(|record| !record.value.is_null()) {
                let mut after = record.value["after"].clone();
                if let Some(body) = after.get_mut("body").filter(|body| body.to_string().len() > 100) {
                    *body = format!("({} bytes)", body.as_str().unwrap().len()).into();
                }
                println!(
                    "  op={} key={} after={after}",
                    record.value["op"],
                    record.key.as_ref().unwrap()
                );
            }
            self.shown = records.len();
            let last = records.iter().map(|record| (&record.key, &record.value["after"]));
            BTreeMap::from_iter(last)
                .into_values()
                .filter(|row| !row.is_null())
                .eq(&rows)
        });
    }
}
