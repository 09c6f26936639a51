//! A cluster loses its leader under load, and each change still arrives once.

use std::time::{Duration, Instant};

use testbed::Fleet;
use testbed::cluster::moved;

pub fn run() {
    step("Starting two MySQL shards, Kafka, and three Tailrace nodes in three zones");
    let mut fleet = Fleet::start();
    step("Three pipelines like this one now run, while a writer keeps each shard busy");
    print!("{}", fleet.pipelines[0].text());
    let before = fleet.settled();
    show(&mut fleet, "nodes");
    show(&mut fleet, "tasks");

    step(&format!("Records arrive in Kafka, in topics such as {}", fleet.pipelines[0].topic("accounts")));
    watch(&fleet);

    let leader = fleet.cluster.leader();
    let node = &mut fleet.cluster.nodes[leader];
    step(&format!("kill -9 of the leader, {} in zone {}", node.id, node.zone));
    let killed = Instant::now();
    node.kill();
    let after = fleet.settled();
    let moved = moved(&before, &after);
    for task in &moved {
        let pause = fleet.longest_pause(task, killed).as_secs_f64();
        println!(
            "{task} moved from {} to {}, and delivered again after {pause:.1} s",
            before[task].node, after[task].node
        );
    }
    println!("The other {} tasks stayed where they were.", before.len() - moved.len());
    show(&mut fleet, "nodes");
    show(&mut fleet, "tasks");
    watch(&fleet);

    step("Stopping the writers, and checking all that Kafka holds against MySQL");
    fleet.verify();
    for (pipeline, audit) in fleet.pipelines.iter().zip(&fleet.audits) {
        let (topic, copied, streamed) = (pipeline.topic("accounts"), audit.copied(), audit.streamed());
        println!("{topic}: {copied} rows copied and {streamed} changes streamed; none lost, repeated or out of order");
    }
    step("Each change arrived exactly once.");
}

pub fn step(text: &str) {
    println!("\n== {text}");
}

fn show(fleet: &mut Fleet, command: &str) {
    print!("\n$ tailrace {command}\n{}", fleet.cluster.admin(&[command]).succeeded().stdout);
}

/// Prints the newest change, a few times over.
fn watch(fleet: &Fleet) {
    println!();
    for _ in 0..5 {
        std::thread::sleep(Duration::from_millis(500));
        let audit = &fleet.audits[0];
        let record = audit.latest().expect("changes have arrived");
        let (op, shard, after) = (&record.value["op"], &record.value["source"]["shard"], &record.value["after"]);
        println!("{:>6} so far   shard={shard} op={op} key={} after={after}", audit.streamed(), record.key.unwrap());
    }
}
