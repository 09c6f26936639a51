//! The servers, the cluster and the pipelines that the operator looks after.

use std::time::Duration;

use serde_json::Value;
use testbed::cluster::ZONES;
use testbed::lake::{Lake, LyingProxy, Seaweed};
use testbed::mysql::numbers;
use testbed::{Cluster, Kafka, Load, MySql, Pipeline, machine, wait};

use super::sinks::Sink;
use crate::stage::PATIENCE;

pub const SHARDS: [&str; 2] = ["s1", "s2"];
/// The load changes the first two. Nothing changes the last, so only Tailrace itself can notice that it is lost.
pub const TABLES: [&str; 3] = ["accounts", "ledger", "quiet"];
/// With these, a key changes about once a minute, so a later change seldom hides a lost one.
const ROWS: u64 = 500;
const PAUSE: Duration = Duration::from_millis(200);

pub struct Site {
    pub cluster: Cluster,
    pub shards: [&'static MySql; 2],
    pub load: Load,
    /// This field holds each pipeline as it was last applied, with its sink.
    pub pipelines: [(Pipeline, Sink); 3],
    /// It stands before the mirror's catalog.
    pub proxy: LyingProxy,
    /// Since the last comparison, the checkpoints of the pipeline to Kafka were deleted.
    pub has_lost_checkpoints: bool,
    /// The logs of the clusters that have been lost.
    earlier_logs: Vec<String>,
}

impl Site {
    pub fn start(seed: u64) -> Self {
        let (shards, kafka) = (MySql::shared_pair(), Kafka::shared());
        let load = Load::create("shop", &shards, ROWS).seeded(seed);
        for shard in shards {
            shard.run(&format!(
                "CREATE TABLE {0}.quiet (id INT PRIMARY KEY, note TEXT); INSERT INTO {0}.quiet SELECT n, UUID() FROM {1}",
                load.database(),
                numbers(20)
            ));
        }
        let (mut catalogued, folder) = (Seaweed::shared().lake(), Lake::folder());
        let proxy = catalogued.proxy_catalog();
        let source = |name| Pipeline::new(name, load.database()).from(&shards);
        let to_lake = |name, lake: &Lake, mode| lake.take(source(name), mode).set("sink", "commit_interval", "1s");
        let pipelines = [
            (source("topics").to(kafka), Sink::Topics),
            (to_lake("mirror", &catalogued, "upsert"), Sink::Mirror(catalogued)),
            (to_lake("log", &folder, "append"), Sink::Log(folder)),
        ];
        let cluster = Cluster::start(ZONES.len());
        let mut site = Self {
            cluster,
            shards,
            load,
            pipelines,
            proxy,
            has_lost_checkpoints: false,
            earlier_logs: Vec::new(),
        };
        (0..site.pipelines.len()).for_each(|index| site.apply(index));
        site
    }

    pub fn start_load(&mut self) {
        self.load.start_paced(|_| PAUSE);
    }

    pub fn name(&self, index: usize) -> String {
        self.pipelines[index].0.name().to_owned()
    }

    /// The name has the form `DATABASE.TABLE`.
    pub fn qualified(&self, table: &str) -> String {
        format!("{}.{table}", self.load.database())
    }

    pub fn apply(&mut self, index: usize) {
        self.insist(&["apply", &self.pipelines[index].0.file()]);
    }

    pub fn edit(&mut self, index: usize, section: &str, key: &str, value: impl Into<Value>) {
        let (pipeline, _) = &mut self.pipelines[index];
        *pipeline = pipeline.clone().set(section, key, value);
        self.apply(index);
    }

    /// This method repeats a command until the cluster takes it.
    pub fn insist(&mut self, arguments: &[&str]) {
        wait::eventually_within(
            PATIENCE,
            &format!("`tailrace {}` succeeds", arguments.join(" ")),
            || {
                let outcome = self.cluster.admin(arguments);
                if outcome.status.success() {
                    Ok(())
                } else {
                    Err(outcome.stderr)
                }
            },
        );
    }

    /// The answer may be lost in an election, and a second try is then refused.
    pub fn delete(&mut self, pipeline: &str) {
        wait::eventually_within(PATIENCE, &format!("pipeline {pipeline} is deleted"), || {
            let outcome = self.cluster.admin(&["delete", pipeline]);
            let is_listed = self
                .cluster
                .list("pipelines")?
                .iter()
                .any(|listed| listed["name"] == pipeline);
            if is_listed { Err(outcome.stderr) } else { Ok(()) }
        });
    }

    /// This method kills every node, and forms a new cluster from the backup.
    pub fn restore(&mut self, backup: &str) {
        self.cluster.nodes.iter_mut().for_each(|node| node.kill());
        self.earlier_logs = self.logs();
        let data_dir = machine::scratch("restored").join("data").display().to_string();
        testbed::Tailrace::command(&["restore", backup, "--data-dir", &data_dir]).succeeded();
        self.cluster = Cluster::default();
        self.cluster.add_on(ZONES[0], data_dir);
        for zone in &ZONES[1..] {
            self.cluster.add(zone);
        }
    }

    pub fn change_a_row_unlogged(&self) {
        let table = self.qualified("quiet");
        self.shards[0].run(&format!(
            "SET sql_log_bin = 0; UPDATE {table} SET note = 'unlogged' WHERE id = 1"
        ));
    }

    pub fn logs(&self) -> Vec<String> {
        let present = self.cluster.nodes.iter().map(|node| node.tailrace.process.log());
        self.earlier_logs.iter().cloned().chain(present).collect()
    }
}
