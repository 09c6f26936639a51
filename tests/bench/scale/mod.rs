//! Thousands of real tasks on three nodes: what each costs, and what a lost node or a rolling restart does to them.

mod debezium;
mod deliveries;

use std::thread::sleep;
use std::time::{Duration, Instant, SystemTime};

use clap::Args;
use deliveries::Deliveries;
use testbed::cluster::{Tasks, ZONES, owned_by};
use testbed::owners::{History, Subject};
use testbed::process::Usage;
use testbed::{Cluster, Kafka, Load, MySql, connect, wait};

use crate::megabytes;

const PATIENCE: Duration = Duration::from_secs(400);
const WINDOW: Duration = Duration::from_secs(20);
/// The clients that a task needs only to start are closed within this time.
const SETTLING: Duration = Duration::from_secs(15);
/// Between a shard's transactions, of about four changes each. Every pipeline delivers each of them.
const PAUSE: Duration = Duration::from_secs(15);
const HOT_PAUSE: Duration = Duration::from_millis(500);

#[derive(Args)]
pub struct Options {
    /// MySQL servers, each a shard of every pipeline
    #[arg(long, default_value_t = 30)]
    servers: usize,
    #[arg(long, default_value_t = 100)]
    pipelines: usize,
    /// Leave Debezium out
    #[arg(long)]
    alone: bool,
}

struct Run {
    cluster: Cluster,
    load: Load,
    deliveries: Deliveries,
    history: History,
    servers: usize,
    count: usize,
}

pub fn run(options: &Options) {
    eprintln!("Starting Kafka, {} MySQL servers and three nodes", options.servers);
    let kafka = Kafka::start_at_full_speed();
    let start = |_| MySql::start_with(&["--innodb-buffer-pool-size=16M", connect::MYSQL_OPTION]);
    let servers: Vec<_> = (0..options.servers).map(start).collect();
    let servers: Vec<_> = servers.iter().collect();
    let load = Load::create("shop", &servers, 8);
    let pipelines: Vec<_> = (0..options.pipelines)
        .map(|_| load.pipeline().from(&servers).to(&kafka))
        .collect();
    let (history, count) = (History::start(&ZONES), options.servers * options.pipelines);
    let (cluster, deliveries) = (Cluster::start(3), Deliveries::start(&kafka, &pipelines));
    let mut run = Run {
        cluster,
        load,
        deliveries,
        history,
        servers: servers.len(),
        count,
    };

    println!(
        "{:44}{:>7}{:>8}{:>9}{:>11}{:>16}",
        "", "cores", "MB", "threads", "MB a task", "threads a task"
    );
    let empty = run.cost(Duration::from_secs(5));
    empty.print("three nodes, no task", None);
    let start = Instant::now();
    pipelines.iter().for_each(|pipeline| drop(run.cluster.apply(pipeline)));
    let tasks = run.settled();
    run.deliveries.wait_for_copies(count);
    println!(
        "{count} tasks have copied their table {:.0} s after the first apply",
        start.elapsed().as_secs_f64()
    );
    sleep(SETTLING);
    run.cost(WINDOW)
        .print(&format!("{count} idle tasks"), Some((&empty, count)));

    run.load.start_paced(|shard| if shard == 0 { HOT_PAUSE } else { PAUSE });
    run.deliveries
        .wait_for(&tasks.into_keys().collect::<Vec<_>>(), SystemTime::now());
    let before = run.deliveries.streamed();
    let cost = run.cost(WINDOW);
    let rate = (run.deliveries.streamed() - before) / WINDOW.as_secs();
    cost.print(
        &format!("{count} tasks, {rate} changes a second"),
        Some((&empty, count)),
    );

    run.kill_the_leader();
    run.freeze_a_follower();
    run.rolling_restart();
    run.verify();
    if !options.alone {
        let database = run.load.database().to_owned();
        drop(run);
        debezium::report(&kafka, &servers, &database);
    }
}

impl Run {
    fn kill_the_leader(&mut self) {
        let (tasks, victim, since) = (self.settled(), self.cluster.leader(), self.history.now());
        self.cluster.nodes[victim].kill();
        self.history.died(victim);
        self.measure_failover("kill -9 of the leader", &tasks, victim);
        self.history.excuse(Subject::Node(victim), since..self.history.now());
        self.cluster.nodes[victim].start_again();
    }

    fn freeze_a_follower(&mut self) {
        let (tasks, victim, since) = (self.settled(), self.cluster.follower(), self.history.now());
        self.cluster.nodes[victim].freeze();
        self.measure_failover("SIGSTOP of a follower", &tasks, victim);
        self.history.excuse(Subject::Node(victim), since..self.history.now());
        self.cluster.nodes[victim].thaw();
        self.history.thawed(victim, since);
    }

    fn measure_failover(&mut self, title: &str, tasks: &Tasks, victim: usize) {
        let (its, since) = (owned_by(tasks, &self.cluster.nodes[victim].id), SystemTime::now());
        // Otherwise a quiet shard would be timed by its next change, and not by its task.
        (0..self.servers).for_each(|shard| self.load.update_all(shard));
        let pause = self.deliveries.wait_for(&its, since).as_secs_f64();
        let survivors = self
            .cluster
            .nodes
            .iter()
            .enumerate()
            .filter(|(index, _)| *index != victim);
        let peak: u64 = survivors
            .map(|(_, node)| node.tailrace.process.usage().peak_bytes)
            .sum();
        println!(
            "{title}: its {} tasks all deliver again after {pause:.1} s; the other two have peaked at {:.0} MB",
            its.len(),
            megabytes(peak)
        );
    }

    fn rolling_restart(&mut self) {
        self.settled();
        let start = Instant::now();
        for (index, node) in self.cluster.nodes.iter_mut().enumerate() {
            let since = self.history.now();
            node.tailrace.stop();
            self.history.died(index);
            self.history.excuse(Subject::Node(index), since..self.history.now());
            node.start_again();
            wait::until("the node is ready", || node.tailrace.get("/readyz").0 == 200);
        }
        let restarted = start.elapsed().as_secs_f64();
        self.settled();
        println!(
            "rolling restart: {restarted:.0} s, and even again after {:.0} s",
            start.elapsed().as_secs_f64()
        );
    }

    fn verify(&mut self) {
        self.load.stop();
        self.deliveries.verify(&self.load.truth());
        let logs: Vec<_> = self
            .cluster
            .nodes
            .iter()
            .map(|node| node.tailrace.process.log())
            .collect();
        let tenures = self.history.tenures(&logs);
        assert_eq!(tenures.len(), self.count, "the nodes report every task");
        for faults in [self.history.overlaps(&tenures), self.history.needless_moves(&tenures)] {
            assert!(
                faults.is_empty(),
                "{} faults, first {:#?}",
                faults.len(),
                &faults[..faults.len().min(10)]
            );
        }
        println!(
            "{} changes each arrived once; in {} moves there was no second owner, and none was needless.",
            self.deliveries.streamed(),
            tenures.values().map(|of_task| of_task.len() - 1).sum::<usize>()
        );
    }

    /// This method asks seldom, since listing every task takes time from them.
    fn settled(&mut self) -> Tasks {
        let fair = (self.count / 3) as u64..=self.count.div_ceil(3) as u64;
        wait::eventually_within(PATIENCE, "the tasks are evenly spread, and run", || {
            sleep(Duration::from_secs(1));
            let nodes = self.cluster.list("nodes")?;
            let is_even = nodes
                .iter()
                .all(|node| node["tasks"].as_u64().is_some_and(|tasks| fair.contains(&tasks)));
            is_even.then_some(()).ok_or(format!("{nodes:?}"))?;
            let status = self.cluster.admin(&["status"]);
            status.status.success().then_some(()).ok_or(status.stdout)
        });
        self.cluster.settled(self.count)
    }

    fn cost(&self, window: Duration) -> Cost {
        Cost::over(window, || {
            self.cluster
                .nodes
                .iter()
                .map(|node| node.tailrace.process.usage())
                .collect()
        })
    }
}

/// This is the cost of some processes together.
struct Cost {
    cores: f64,
    resident_bytes: u64,
    threads: u64,
}

impl Cost {
    fn over(window: Duration, usage: impl Fn() -> Vec<Usage>) -> Self {
        let before: Duration = usage().iter().map(|usage| usage.cpu).sum();
        sleep(window);
        let after = usage();
        Self {
            cores: (after.iter().map(|usage| usage.cpu).sum::<Duration>() - before).div_duration_f64(window),
            resident_bytes: after.iter().map(|usage| usage.resident_bytes).sum(),
            threads: after.iter().map(|usage| usage.threads).sum(),
        }
    }

    /// `added` is the cost without some tasks, and their number.
    fn print(&self, title: &str, added: Option<(&Self, usize)>) {
        let each = added.map(|(without, tasks)| {
            let memory = (megabytes(self.resident_bytes) - megabytes(without.resident_bytes)) / tasks as f64;
            format!(
                "{memory:>11.2}{:>16.2}",
                (self.threads as f64 - without.threads as f64) / tasks as f64
            )
        });
        let Self {
            cores,
            resident_bytes,
            threads,
        } = self;
        println!(
            "{title:44}{cores:>7.2}{:>8.0}{threads:>9}{}",
            megabytes(*resident_bytes),
            each.unwrap_or_default()
        );
    }
}
