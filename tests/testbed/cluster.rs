//! A cluster of `tailrace node` processes, seen through the admin commands.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use serde_json::Value;

use crate::link::DelayedLink;
use crate::pipeline::Pipeline;
use crate::process::Signal;
use crate::tailrace::{Outcome, Tailrace};
use crate::{machine, wait};

pub const ZONES: [&str; 3] = ["a", "b", "c"];

#[derive(Default)]
pub struct Cluster {
    pub nodes: Vec<Node>,
    /// Each node and each admin command gets these options.
    options: Vec<String>,
    /// New nodes run this binary, if not the build under test.
    binary: Option<PathBuf>,
    /// Nodes reach each other over links with this round trip.
    round_trip: Duration,
    /// Admin commands do not take these.
    node_options: Vec<String>,
    environment: Vec<(&'static str, &'static str)>,
}

pub struct Node {
    pub tailrace: Tailrace,
    pub id: String,
    pub address: String,
    pub zone: String,
    pub data_dir: String,
    frozen: bool,
    link: Option<DelayedLink>,
}

/// The keys are `pipeline/shard`.
pub type Tasks = BTreeMap<String, Task>;

#[derive(Clone, Debug, PartialEq)]
pub struct Task {
    /// The name is empty if the task has no owner.
    pub node: String,
    pub state: String,
    pub epoch: u64,
}

impl Cluster {
    /// This function starts `size` nodes, each in another zone, and all of them voters; of two, only one votes.
    pub fn start(size: usize) -> Self {
        Self::start_with(size, &[])
    }

    pub fn start_with(size: usize, options: &[&str]) -> Self {
        Self::start_binary(None, size, options)
    }

    pub fn start_binary(binary: Option<PathBuf>, size: usize, options: &[&str]) -> Self {
        let options = options.iter().map(|option| option.to_string()).collect();
        let cluster = Self {
            options,
            binary,
            ..Self::default()
        };
        cluster.with_nodes(size)
    }

    pub fn start_nodes_with(size: usize, options: &[&str]) -> Self {
        let node_options = options.iter().map(|option| option.to_string()).collect();
        Self {
            node_options,
            ..Self::default()
        }
        .with_nodes(size)
    }

    pub fn start_in(size: usize, environment: &[(&'static str, &'static str)]) -> Self {
        let cluster = Self {
            environment: environment.into(),
            ..Self::default()
        };
        cluster.with_nodes(size)
    }

    /// These nodes are for benchmarks, so they know their true size, and move tasks for load as they would by default.
    pub fn start_at_distance(size: usize, round_trip: Duration) -> Self {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let cluster = Self {
            round_trip,
            node_options: vec![format!("--cores={cores}")],
            ..Self::default()
        };
        cluster.with_nodes(size)
    }

    fn with_nodes(mut self, size: usize) -> Self {
        for zone in &ZONES[..size] {
            self.add(zone);
        }
        wait::until("the voters are chosen", || {
            let voters = |nodes: Vec<Value>| nodes.iter().filter(|node| node["voter"] == true).count();
            self.list("nodes")
                .is_ok_and(|nodes| voters(nodes) == if size == 2 { 1 } else { size })
        });
        self
    }

    /// This method starts a node that founds or joins the cluster, and gives its index.
    pub fn add(&mut self, zone: &str) -> usize {
        self.add_on(zone, machine::scratch("data").display().to_string())
    }

    pub fn add_on(&mut self, zone: &str, data_dir: String) -> usize {
        let address = machine::free_address();
        let peers = self
            .nodes
            .iter()
            .map(|node| &*node.address)
            .collect::<Vec<_>>()
            .join(",");
        let mut arguments = vec!["node", "--data-dir", &data_dir, "--listen", &address, "--zone", zone];
        let link = (!self.round_trip.is_zero()).then(|| DelayedLink::to(&address, self.round_trip));
        if let Some(link) = &link {
            arguments.extend(["--advertise", link.address()]);
        }
        if !peers.is_empty() {
            arguments.extend(["--join", &peers]);
        }
        arguments.extend(self.options.iter().chain(&self.node_options).map(String::as_str));
        let binary = self.binary.clone().unwrap_or_else(crate::tailrace::binary);
        let mut tailrace = Tailrace::spawn_binary(binary, &arguments, &self.environment);
        tailrace.address();
        let index = self.nodes.len();
        self.nodes.push(Node {
            tailrace,
            id: String::new(),
            address,
            zone: zone.into(),
            data_dir,
            frozen: false,
            link,
        });
        self.nodes[index].id = self.wait_for_node(index, "up")["id"].as_str().expect("an id").into();
        index
    }

    /// This method waits until `nodes --json` gives a node `state`, and returns its entry.
    #[track_caller]
    pub fn wait_for_node(&mut self, index: usize, state: &str) -> Value {
        wait::eventually(&format!("node {index} is {state}"), || {
            let nodes = self.list("nodes")?;
            let node = nodes
                .iter()
                .find(|node| node["address"] == self.nodes[index].advertised() && node["state"] == state);
            node.cloned().ok_or(format!("{nodes:?}"))
        })
    }

    /// This method runs an admin command through the first node that is neither dead nor frozen.
    #[track_caller]
    pub fn admin(&mut self, arguments: &[&str]) -> Outcome {
        let mut nodes = self.nodes.iter_mut();
        let address = nodes
            .find_map(|node| node.is_awake().then_some(&node.address))
            .expect("a node is awake");
        let options: Vec<&str> = self.options.iter().map(String::as_str).collect();
        Tailrace::command(&[arguments, &["--cluster", address], &options].concat())
    }

    /// This method applies a pipeline, and gives the command's JSON. It skips the checks, which would wait for services
    /// that a test has stopped.
    #[track_caller]
    pub fn apply(&mut self, pipeline: &Pipeline) -> Value {
        self.admin(&["apply", &pipeline.file(), "--json", "--no-check"])
            .succeeded()
            .json()
    }

    /// The entries of `nodes`, `tasks` or `pipelines`, unless the cluster cannot answer now.
    pub fn list(&mut self, what: &str) -> Result<Vec<Value>, String> {
        let outcome = self.admin(&[what, "--json"]);
        if outcome.status.success() {
            Ok(outcome.json().as_array().expect("an array").clone())
        } else {
            Err(outcome.stderr)
        }
    }

    #[track_caller]
    pub fn leader(&mut self) -> usize {
        wait::eventually("there is a leader", || {
            let nodes = self.list("nodes")?;
            let leader = nodes
                .iter()
                .find(|node| node["leader"] == true)
                .ok_or("there is none")?;
            Ok(self
                .nodes
                .iter()
                .position(|node| leader["id"] == node.id)
                .expect("the leader is one of ours"))
        })
    }

    #[track_caller]
    pub fn follower(&mut self) -> usize {
        (self.leader() + 1) % self.nodes.len()
    }

    #[track_caller]
    pub fn wait_for_tasks(&mut self, what: &str, wanted: impl Fn(&Tasks) -> bool) -> Tasks {
        wait::eventually(what, || {
            let tasks: Tasks = self.list("tasks")?.iter().map(Task::parse).collect();
            if wanted(&tasks) {
                Ok(tasks)
            } else {
                Err(format!("{tasks:#?}"))
            }
        })
    }

    /// This method waits until `count` tasks run, spread evenly over the nodes that are awake.
    #[track_caller]
    pub fn settled(&mut self, count: usize) -> Tasks {
        let awake = self
            .nodes
            .iter_mut()
            .filter_map(|node| node.is_awake().then(|| node.id.clone()));
        let awake: Vec<String> = awake.collect();
        self.wait_for_tasks(&format!("{count} tasks run, evenly spread over {awake:?}"), |tasks| {
            let fair = count / awake.len()..=count.div_ceil(awake.len());
            tasks.len() == count
                && tasks
                    .values()
                    .all(|task| task.state == "running" && awake.contains(&task.node))
                && awake
                    .iter()
                    .all(|id| fair.contains(&tasks.values().filter(|task| task.node == *id).count()))
        })
    }
}

impl Node {
    fn advertised(&self) -> &str {
        self.link.as_ref().map_or(&self.address, DelayedLink::address)
    }

    pub fn is_awake(&mut self) -> bool {
        !self.frozen && self.tailrace.process.exit_status().is_none()
    }

    pub fn kill(&mut self) {
        self.tailrace.process.kill();
    }

    pub fn freeze(&mut self) {
        self.tailrace.process.signal(Signal::SIGSTOP);
        self.frozen = true;
    }

    pub fn thaw(&mut self) {
        self.tailrace.process.signal(Signal::SIGCONT);
        self.frozen = false;
    }

    pub fn start_again(&mut self) {
        self.tailrace.start_again();
        self.tailrace.address();
    }
}

impl Task {
    fn parse(entry: &Value) -> (String, Self) {
        let text = |field: &str| entry[field].as_str().unwrap_or_default().to_string();
        let task = Self {
            node: text("node"),
            state: text("state"),
            epoch: entry["epoch"].as_u64().expect("an epoch"),
        };
        (format!("{}/{}", text("pipeline"), text("shard")), task)
    }
}

/// This function returns the tasks that changed owner or epoch, or came or went.
pub fn moved(before: &Tasks, after: &Tasks) -> Vec<String> {
    let owner = |tasks: &Tasks, name: &str| tasks.get(name).map(|task| (task.node.clone(), task.epoch));
    let names = before
        .keys()
        .chain(after.keys().filter(|name| !before.contains_key(*name)));
    names
        .filter(|name| owner(before, name) != owner(after, name))
        .cloned()
        .collect()
}

pub fn owned_by(tasks: &Tasks, node: &str) -> Vec<String> {
    tasks
        .iter()
        .filter(|(_, task)| task.node == node)
        .map(|(name, _)| name.clone())
        .collect()
}
