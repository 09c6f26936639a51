//! This benchmark measures how long delivery pauses when something fails or is taken away, with default settings and
//! under load.
//!
//! A pause is the longest gap between two changes of a task, as a `read_committed` reader sees them.

mod full_cpu;

use std::time::{Duration, Instant};

use testbed::cluster::{Node, Tasks, moved, owned_by};
use testbed::pipeline::shard_name;
use testbed::{Audit, Cluster, Kafka, Load, MySql, Pipeline};

use crate::shards;

/// Each shard pauses this long between transactions, so a shorter gap cannot be seen.
const PAUSE: Duration = Duration::from_millis(250);

type Choice = fn(&mut Cluster) -> usize;

#[derive(clap::Args)]
pub struct Options {
    /// The round trip between the nodes, and from them to MySQL and Kafka, such as 10ms
    #[arg(long, value_name = "TIME", default_value = "0s", value_parser = humantime::parse_duration)]
    delay: Duration,
    /// MySQL servers, each a shard of every pipeline
    #[arg(long, default_value_t = 15)]
    servers: usize,
    /// Pipelines; each of the three nodes gets a third of the tasks
    #[arg(long, default_value_t = 6)]
    pipelines: usize,
    /// How often each kind of failure is tried
    #[arg(long, default_value_t = 2)]
    rounds: usize,
    /// How long every core is kept busy
    #[arg(long, value_name = "TIME", default_value = "45s", value_parser = humantime::parse_duration)]
    busy: Duration,
}

struct Run {
    cluster: Cluster,
    load: Load,
    shards: Vec<String>,
    pipelines: Vec<(Pipeline, Audit)>,
}

pub fn run(options: &Options) {
    eprintln!("Starting Kafka, {} MySQL servers and three nodes", options.servers);
    let kafka = Kafka::start_at_distance(options.delay);
    let servers = shards::start_servers(options.servers, options.pipelines);
    let servers = Vec::from_iter(servers.into_iter().map(|server| server.at_distance(options.delay)));
    let mut run = Run::start(options, &Vec::from_iter(&servers), &kafka);
    println!(
        "{:28}{:>14}{:>14}{:>13}{:>14}",
        "longest pause, in s", "its tasks", "other tasks", "tasks moved", "others moved"
    );
    for (role, choose) in [
        ("a follower", Cluster::follower as Choice),
        ("the leader", Cluster::leader),
    ] {
        for _ in 0..options.rounds {
            run.disturb(&format!("kill -9 of {role}"), choose, Node::kill, Node::start_again);
            run.disturb(&format!("SIGSTOP of {role}"), choose, Node::freeze, Node::thaw);
        }
        run.drain(&format!("drain of {role}"), choose);
    }
    run.rolling_restart();
    run.keep_cores_busy(options.busy);
    for (_, audit) in &run.pipelines {
        audit.verify(&mut run.load);
    }
    drop((run, servers, kafka));
    promotion();
    println!("Each change arrived once and in order.");
}

impl Run {
    fn start(options: &Options, servers: &[&MySql], kafka: &Kafka) -> Self {
        let (mut cluster, mut load) = (
            Cluster::start_at_distance(3, options.delay),
            Load::create("shop", servers, 100),
        );
        let mut pipelines = Vec::new();
        for pipeline in shards::pipelines(options.pipelines, &load, servers, kafka) {
            cluster.apply(&pipeline);
            let audit = Audit::start(kafka, &pipeline);
            pipelines.push((pipeline, audit));
        }
        load.start_paced(|_| PAUSE);
        let mut run = Self {
            cluster,
            load,
            shards: (0..servers.len()).map(shard_name).collect(),
            pipelines,
        };
        let tasks = run.settled().len();
        run.load.mark();
        let connections = shards::count_binlog_connections(servers, options.pipelines);
        println!("{tasks} tasks run on three nodes, with {connections} binlog connections");
        run
    }

    /// This method waits until the tasks are evenly spread over the nodes that are awake, and each delivers.
    fn settled(&mut self) -> Tasks {
        let tasks = self.cluster.settled(self.shards.len() * self.pipelines.len());
        self.wait_for_fresh_changes();
        tasks
    }

    fn wait_for_fresh_changes(&self) {
        let shards = Vec::from_iter(self.shards.iter().map(String::as_str));
        for (_, audit) in &self.pipelines {
            audit.wait_for_fresh_changes(&shards);
        }
    }

    fn disturb(&mut self, title: &str, choose: Choice, harm: fn(&mut Node), mend: fn(&mut Node)) {
        let (before, victim) = (self.settled(), choose(&mut self.cluster));
        let start = Instant::now();
        harm(&mut self.cluster.nodes[victim]);
        // Asking the cluster again and again would take time from the failover.
        self.wait_for_fresh_changes();
        let after = self.settled();
        self.report(title, start, victim, &before, &after);
        mend(&mut self.cluster.nodes[victim]);
    }

    fn drain(&mut self, title: &str, choose: Choice) {
        let (before, victim) = (self.settled(), choose(&mut self.cluster));
        let (id, start) = (self.cluster.nodes[victim].id.clone(), Instant::now());
        self.cluster.admin(&["drain", &id]).succeeded();
        let after = self.cluster.wait_for_tasks("all tasks run elsewhere", |tasks| {
            tasks.values().all(|task| task.state == "running" && task.node != id)
        });
        self.wait_for_fresh_changes();
        self.report(title, start, victim, &before, &after);
        self.cluster.admin(&["undrain", &id]).succeeded();
    }

    fn rolling_restart(&mut self) {
        let tasks = self.settled();
        let start = Instant::now();
        for index in 0..self.cluster.nodes.len() {
            self.cluster.nodes[index].tailrace.stop();
            self.cluster.nodes[index].start_again();
            self.settled();
        }
        let pause = self.longest_pause(tasks.keys(), start);
        println!("{:28}{pause:>14.2}", "rolling restart");
    }

    fn report(&self, title: &str, start: Instant, victim: usize, before: &Tasks, after: &Tasks) {
        let (its, moved) = (owned_by(before, &self.cluster.nodes[victim].id), moved(before, after));
        println!(
            "{title:28}{:>14.2}{:>14.2}{:>13}{:>14}",
            self.longest_pause(its.iter(), start),
            self.longest_pause(before.keys().filter(|task| !its.contains(task)), start),
            moved.len(),
            moved.iter().filter(|task| !its.contains(task)).count()
        );
    }

    fn longest_pause<'a>(&self, tasks: impl Iterator<Item = &'a String>, since: Instant) -> f64 {
        let pause = |task: &String| {
            let (name, shard) = task.split_once('/').expect("a task's name");
            let found = self.pipelines.iter().find(|(pipeline, _)| pipeline.name() == name);
            found.expect("one of the pipelines").1.longest_pause(shard, since)
        };
        tasks.map(pause).max().unwrap_or_default().as_secs_f64()
    }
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
