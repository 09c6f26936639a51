//! A cluster goes through changes that MySQL does not log and loses its leader, under load, and ends equal to MySQL.

pub mod postgres;
mod store;

use std::time::{Duration, Instant};

use store::Store;
use testbed::Fleet;
use testbed::cluster::{Tasks, moved};
use testbed::fleet::{SHARDS, TASKS};

pub fn run() {
    step("Starting two MySQL shards, Kafka, and three Tailrace nodes in three zones");
    let mut fleet = Fleet::start();
    step("Three pipelines like this one now run, while a writer keeps each shard busy");
    print!("{}", fleet.pipelines[0].text());
    step("A fourth reads a store, whose two shards use the same ids");
    let store = Store::open(&mut fleet.cluster);
    let before = settled(&mut fleet);
    show(&mut fleet, "nodes");
    show(&mut fleet, "tasks");

    step(&format!(
        "Records arrive in Kafka, in topics such as {}",
        fleet.pipelines[0].topic("accounts")
    ));
    watch(&fleet);

    step("A truncate has no row events. Tailrace finds the rows that are gone, and deletes them");
    store.change(&[0], "TRUNCATE carts", "carts");
    step("Nor has a cascade: MySQL logs the customer's delete, and not those of the orders");
    store.change(&[1], "DELETE FROM customers WHERE id = 1", "orders");
    step("Nor has a new column, though its default changes every row");
    store.change(
        &[0, 1],
        "ALTER TABLE customers ADD tier INT NOT NULL DEFAULT 3",
        "customers",
    );

    let leader = fleet.cluster.leader();
    let node = &mut fleet.cluster.nodes[leader];
    step(&format!("kill -9 of the leader, {} in zone {}", node.id, node.zone));
    let killed = Instant::now();
    node.kill();
    let after = settled(&mut fleet);
    let moved = moved(&before, &after);
    for task in &moved {
        print!("{task} moved from {} to {}", before[task].node, after[task].node);
        if !task.starts_with(store.name()) {
            print!(
                ", and delivered again after {:.1} s",
                fleet.longest_pause(task, killed).as_secs_f64()
            );
        }
        println!();
    }
    println!("The other {} tasks stayed where they were.", before.len() - moved.len());
    show(&mut fleet, "nodes");
    show(&mut fleet, "tasks");
    watch(&fleet);

    step("Cascades go on after the loss");
    store.change(&[0, 1], "DELETE FROM customers WHERE id = 2", "orders");

    step("Stopping the writers, and checking all that Kafka holds against MySQL");
    fleet.verify();
    for (pipeline, audit) in fleet.pipelines.iter().zip(&fleet.audits) {
        let (topic, copied, streamed) = (pipeline.topic("accounts"), audit.copied(), audit.streamed());
        println!("{topic}: {copied} rows copied and {streamed} changes streamed; none lost, repeated or out of order");
    }
    let names: Vec<_> = fleet
        .pipelines
        .iter()
        .map(|pipeline| pipeline.name().to_owned())
        .collect();
    for name in names.iter().map(String::as_str).chain([store.name()]) {
        show(&mut fleet, &format!("verify {name}"));
    }
    step("Each change arrived exactly once, and every table in Kafka equals its source.");
}

/// This function waits until the tasks, with those of the store, are evenly spread and deliver.
fn settled(fleet: &mut Fleet) -> Tasks {
    let tasks = fleet.cluster.settled(TASKS + SHARDS.len());
    fleet.wait_for_fresh_changes();
    tasks
}

pub fn step(text: &str) {
    println!("\n== {text}");
}

fn show(fleet: &mut Fleet, command: &str) {
    let arguments: Vec<_> = command.split(' ').collect();
    print!(
        "\n$ tailrace {command}\n{}",
        fleet.cluster.admin(&arguments).succeeded().stdout
    );
}

/// This function prints the newest change, a few times over.
fn watch(fleet: &Fleet) {
    println!();
    for _ in 0..5 {
        std::thread::sleep(Duration::from_millis(500));
        let audit = &fleet.audits[0];
        let record = audit.latest().expect("changes have arrived");
        let (op, shard, after) = (
            &record.value["op"],
            &record.value["source"]["shard"],
            &record.value["after"],
        );
        println!(
            "{:>6} so far   shard={shard} op={op} key={} after={after}",
            audit.streamed(),
            record.key.unwrap()
        );
    }
}
