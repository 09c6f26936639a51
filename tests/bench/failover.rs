//! This benchmark measures how long delivery pauses when something fails or is taken away, with default settings and
//! under load.
//!
//! A pause is the longest gap between two changes of a task, as a `read_committed` reader sees them.

use std::time::{Duration, Instant};

use testbed::cluster::{Node, Tasks, moved, owned_by};
use testbed::{Audit, Cluster, Fleet, Kafka, Load, MySql};

type Choice = fn(&mut Cluster) -> usize;

#[derive(clap::Args)]
pub struct Options {
    /// The round trip between the nodes, and from them to MySQL and Kafka, such as 10ms
    #[arg(long, value_name = "TIME", default_value = "0s", value_parser = humantime::parse_duration)]
    delay: Duration,
}

pub fn run(&Options { delay }: &Options) {
    eprintln!("Starting the servers and three nodes");
    let (servers, kafka) = (
        [(); 2].map(|()| MySql::start().at_distance(delay)),
        Kafka::start_at_distance(delay),
    );
    let mut fleet = Fleet::start_on(Cluster::start_at_distance(3, delay), servers.each_ref(), &kafka);
    println!(
        "{:28}{:>14}{:>14}{:>13}{:>14}",
        "longest pause, in s", "its tasks", "other tasks", "tasks moved", "others moved"
    );
    for (role, choose) in [
        ("a follower", Cluster::follower as Choice),
        ("the leader", Cluster::leader),
    ] {
        disturb(
            &mut fleet,
            &format!("kill -9 of {role}"),
            choose,
            Node::kill,
            Node::start_again,
        );
        disturb(
            &mut fleet,
            &format!("SIGSTOP of {role}"),
            choose,
            Node::freeze,
            Node::thaw,
        );
        drain(&mut fleet, &format!("drain of {role}"), choose);
    }
    rolling_restart(&mut fleet);
    fleet.verify();
    drop(fleet);
    promotion();
    println!("Each change arrived once and in order.");
}

fn disturb(fleet: &mut Fleet, title: &str, choose: Choice, harm: fn(&mut Node), mend: fn(&mut Node)) {
    let (before, victim) = (fleet.settled(), choose(&mut fleet.cluster));
    let start = Instant::now();
    harm(&mut fleet.cluster.nodes[victim]);
    let after = fleet.settled();
    report(fleet, title, start, victim, &before, &after);
    mend(&mut fleet.cluster.nodes[victim]);
}

fn drain(fleet: &mut Fleet, title: &str, choose: Choice) {
    let (before, victim) = (fleet.settled(), choose(&mut fleet.cluster));
    let (id, start) = (fleet.cluster.nodes[victim].id.clone(), Instant::now());
    fleet.cluster.admin(&["drain", &id]).succeeded();
    let after = fleet.cluster.wait_for_tasks("all tasks run elsewhere", |tasks| {
        tasks.values().all(|task| task.state == "running" && task.node != id)
    });
    fleet.wait_for_fresh_changes();
    report(fleet, title, start, victim, &before, &after);
    fleet.cluster.admin(&["undrain", &id]).succeeded();
}

fn rolling_restart(fleet: &mut Fleet) {
    let tasks = fleet.settled();
    let start = Instant::now();
    for index in 0..fleet.cluster.nodes.len() {
        fleet.cluster.nodes[index].tailrace.stop();
        fleet.cluster.nodes[index].start_again();
        fleet.settled();
    }
    println!(
        "{:28}{:>14.2}",
        "rolling restart",
        longest_pause(fleet, tasks.keys(), start)
    );
}

fn promotion() {
    let (mut primary, kafka) = (MySql::start(), Kafka::shared());
    let replica = primary.replica();
    let mut load = Load::create("promotion", &[&primary], 100);
    let pipeline = load
        .pipeline()
        .shard("s1", &[primary.address(), replica.address()])
        .to(kafka);
    let (mut cluster, audit) = (Cluster::start(3), Audit::start(kafka, &pipeline));
    cluster.apply(&pipeline);
    load.start();
    audit.wait_for_fresh_changes(&["s1"]);
    load.mark();
    let before = cluster.settled(1);

    primary.kill_once_replicated_to(&replica);
    // As long as a failover tool might take to decide, so that the task has begun to back off.
    std::thread::sleep(Duration::from_secs(10));
    replica.promote();
    let promoted = Instant::now();
    load.redirect(0, &replica);
    audit.wait_for_fresh_changes(&["s1"]);
    let pause = audit.longest_pause("s1", promoted).as_secs_f64();
    println!(
        "{:28}{pause:>14.2}{:>14}{:>13}",
        "from a replica's promotion",
        "",
        moved(&before, &cluster.settled(1)).len()
    );
    audit.verify(&mut load);
}

fn report(fleet: &Fleet, title: &str, start: Instant, victim: usize, before: &Tasks, after: &Tasks) {
    let (its, moved) = (owned_by(before, &fleet.cluster.nodes[victim].id), moved(before, after));
    println!(
        "{title:28}{:>14.2}{:>14.2}{:>13}{:>14}",
        longest_pause(fleet, its.iter(), start),
        longest_pause(fleet, before.keys().filter(|task| !its.contains(task)), start),
        moved.len(),
        moved.iter().filter(|task| !its.contains(task)).count()
    );
}

fn longest_pause<'a>(fleet: &Fleet, tasks: impl Iterator<Item = &'a String>, since: Instant) -> f64 {
    tasks
        .map(|task| fleet.longest_pause(task, since))
        .max()
        .unwrap_or_default()
        .as_secs_f64()
}
