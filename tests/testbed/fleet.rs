//! Three nodes in three zones run three pipelines of two shards, under an audited load.

use std::time::{Duration, Instant};

use crate::cluster::Tasks;
use crate::{Audit, Cluster, Kafka, Load, MySql, Pipeline, machine};

pub const SHARDS: [&str; 2] = ["s1", "s2"];
pub const TASKS: usize = 6;

pub struct Fleet {
    pub cluster: Cluster,
    pub load: Load,
    pub pipelines: Vec<Pipeline>,
    pub audits: Vec<Audit>,
}

impl Fleet {
    /// The fleet uses the shared servers.
    pub fn start() -> Self {
        Self::start_on(Cluster::start(3), MySql::shared_pair(), Kafka::shared())
    }

    pub fn start_on(mut cluster: Cluster, servers: [&MySql; 2], kafka: &Kafka) -> Self {
        let mut load = Load::create("shop", &servers, 100);
        let names = ["billing", "search", "stats"].map(machine::unique);
        let pipelines = names
            .map(|name| load.pipeline_named(&name).from(&servers).to(kafka))
            .to_vec();
        for pipeline in &pipelines {
            cluster.apply(pipeline);
        }
        load.start();
        let audits = pipelines.iter().map(|pipeline| Audit::start(kafka, pipeline)).collect();
        let mut fleet = Self {
            cluster,
            load,
            pipelines,
            audits,
        };
        fleet.settled();
        fleet.load.mark();
        fleet
    }

    /// This method waits until the tasks are evenly spread over the nodes that are awake, and each delivers.
    #[track_caller]
    pub fn settled(&mut self) -> Tasks {
        let tasks = self.cluster.settled(TASKS);
        self.wait_for_fresh_changes();
        tasks
    }

    #[track_caller]
    pub fn wait_for_fresh_changes(&self) {
        for audit in &self.audits {
            audit.wait_for_fresh_changes(&SHARDS);
        }
    }

    /// This function returns the longest that a task, named `pipeline/shard`, has gone without delivering since a
    /// moment.
    pub fn longest_pause(&self, task: &str, since: Instant) -> Duration {
        let (name, shard) = task.split_once('/').expect("a task's name");
        let index = self
            .pipelines
            .iter()
            .position(|pipeline| pipeline.name() == name)
            .expect("one of the pipelines");
        self.audits[index].longest_pause(shard, since)
    }

    /// This method stops the load, and requires each change exactly once in each pipeline.
    #[track_caller]
    pub fn verify(&mut self) {
        for audit in &self.audits {
            audit.verify(&mut self.load);
        }
    }
}
