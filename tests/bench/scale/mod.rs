//! Thousands of real tasks on three nodes: what each costs, and what a lost node or a rolling restart does to them.

mod debezium;
mod deliveries;
mod pacer;

use std::sync::Arc;
use std::thread::sleep;
use std::time::{Duration, Instant, SystemTime};

use clap::Args;
use deliveries::Deliveries;
use pacer::Pacer;
use testbed::cluster::{Tasks, ZONES, owned_by};
use testbed::owners::{History, Subject};
use testbed::process::Usage;
use testbed::{Cluster, Kafka, Load, wait};

use crate::{megabytes, shards};

const PATIENCE: Duration = Duration::from_secs(900);
const PROGRESS_EVERY: Duration = Duration::from_secs(90);
/// The clients that a task needs only to start are closed within this time.
const SETTLING: Duration = Duration::from_secs(10);

#[derive(Args)]
pub struct Options {
    /// MySQL servers, each a shard of every pipeline
    #[arg(long, default_value_t = 50)]
    servers: usize,
    /// Pipelines, each with an account of its own
    #[arg(long, default_value_t = 200)]
    pipelines: usize,
    /// The time between two changes of a shard, and for which the cost is measured
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = humantime::parse_duration)]
    every: Duration,
    /// Also freeze a follower, and restart every node in turn; the tasks must even out after each
    #[arg(long)]
    restarts: bool,
    /// Also measure what a connector of Debezium costs
    #[arg(long)]
    debezium: bool,
}

struct Run {
    cluster: Cluster,
    load: Arc<Load>,
    deliveries: Deliveries,
    history: History,
    servers: usize,
    count: usize,
}

pub fn run(options: &Options) {
    eprintln!("Starting Kafka, {} MySQL servers and three nodes", options.servers);
    let kafka = Kafka::start_at_full_speed();
    let servers = shards::start_servers(options.servers, options.pipelines);
    let servers: Vec<_> = servers.iter().collect();
    let load = Arc::new(Load::create("shop", &servers, 1));
    let pipelines = shards::pipelines(options.pipelines, &load, &servers, &kafka);
    let (history, count) = (History::start(&ZONES), options.servers * options.pipelines);
    let cluster = Cluster::start_at_distance(3, Duration::ZERO);
    let deliveries = Deliveries::start(&kafka, &pipelines);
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
    run.wait_for_copies();
    println!(
        "{count} tasks have copied their table {:.0} s after the first apply",
        start.elapsed().as_secs_f64()
    );
    run.settled();
    sleep(SETTLING);

    let pacer = Pacer::start(run.load.clone(), servers.len(), options.every);
    let title = format!("{count} tasks, each with a change in {:?}", options.every);
    run.cost(options.every).print(&title, Some((&empty, count)));
    let [median, high, longest] = run.deliveries.delays(count).map(|delay| delay.as_secs_f64());
    println!(
        "from commit to reader: {median:.2} s at the median, {high:.2} s at the 99th percentile, {longest:.2} s at most"
    );
    let connections = shards::count_binlog_connections(&servers, options.pipelines);
    println!("the servers count {connections} binlog connections");
    run.time_commands();

    let victim = run.kill_the_leader();
    if options.restarts {
        run.cluster.nodes[victim].start_again();
        run.freeze_a_follower();
        run.rolling_restart();
    }
    pacer.stop();
    run.verify();
    if options.debezium {
        let database = run.load.database().to_owned();
        drop(run);
        debezium::report(&kafka, &servers, &database);
    }
}

impl Run {
    /// This method tells of its progress, since it takes minutes, and gives up once there is none.
    fn wait_for_copies(&mut self) {
        let mut earlier = 0;
        loop {
            let since = Instant::now();
            while self.deliveries.copied() < self.count && since.elapsed() < PROGRESS_EVERY {
                sleep(Duration::from_millis(200));
            }
            let copied = self.deliveries.copied();
            if copied == self.count {
                return;
            }
            eprintln!("{copied} tasks have copied their table");
            assert!(
                copied > earlier,
                "no more do:\n{}",
                self.cluster.admin(&["status"]).stdout
            );
            earlier = copied;
        }
    }

    fn time_commands(&mut self) {
        for command in [&["status"][..], &["tasks", "--json"]] {
            let start = Instant::now();
            self.cluster.admin(command).succeeded();
            let seconds = start.elapsed().as_secs_f64();
            println!("tailrace {} takes {seconds:.2} s", command.join(" "));
        }
    }

    /// This method returns the node, which stays down.
    fn kill_the_leader(&mut self) -> usize {
        let (tasks, victim, since) = (self.settled(), self.cluster.leader(), self.history.now());
        self.cluster.nodes[victim].kill();
        self.history.died(victim);
        self.measure_failover("kill -9 of the leader", &tasks, victim);
        self.history.excuse(Subject::Node(victim), since..self.history.now());
        victim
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
                "{memory:>11.3}{:>16.2}",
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
