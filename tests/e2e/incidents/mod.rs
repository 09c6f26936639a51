//! These tests use `skip` and `copy --where` as an operator would, and read each sink with a reader of its own.

mod partial_copy;
mod skipped_rows;
mod skipped_transactions;

use serde_json::Value;
use testbed::machine::{self, unique};
use testbed::postgres::Session;
use testbed::{Cluster, Pipeline, Postgres, wait};

fn on_postgres(tables: &str) -> (Session, Pipeline) {
    let mut session = Postgres::shared().create_database(&unique("db"));
    session.run(&format!("{tables}; CREATE PUBLICATION tailrace FOR ALL TABLES"));
    let pipeline = Postgres::shared().pipeline(&unique("p"), &session.database);
    (session, pipeline)
}

/// An incident is a pipeline of one shard in a cluster of its own.
struct Incident {
    cluster: Cluster,
    pipeline: Pipeline,
    shard: &'static str,
}

impl Incident {
    fn start(nodes: usize, pipeline: Pipeline, shard: &'static str) -> Self {
        let mut cluster = Cluster::start(nodes);
        cluster.apply(&pipeline);
        Self {
            cluster,
            pipeline,
            shard,
        }
    }

    /// This function returns once the first copy is done.
    fn streaming(nodes: usize, pipeline: Pipeline) -> Self {
        let mut incident = Self::start(nodes, pipeline, "s1");
        incident.wait_for_task("the copy is done", |task| {
            task["state"] == "running" && task["rows"] != 0 && task["tables"][0].is_null()
        });
        incident
    }

    fn table(&self, name: &str) -> String {
        format!("{}.{name}", self.pipeline.database())
    }

    #[track_caller]
    fn admin(&mut self, command: &str, rest: &[&str]) -> testbed::tailrace::Outcome {
        let first = [command, self.pipeline.name(), "--shard", self.shard];
        self.cluster.admin(&[&first[..], rest].concat())
    }

    #[track_caller]
    fn wait_for_task(&mut self, what: &str, is_wanted: impl Fn(&Value) -> bool) -> Value {
        wait::eventually(what, || {
            let task = self.cluster.list("tasks")?.pop().unwrap_or_default();
            if is_wanted(&task) {
                Ok(task)
            } else {
                Err(task.to_string())
            }
        })
    }

    /// This method waits until `skip` shows a blocker, and requires the task's own advice to name the command.
    #[track_caller]
    fn blocker(&mut self) -> Value {
        let advice = format!("tailrace skip {} --shard {}", self.pipeline.name(), self.shard);
        self.wait_for_task("the task advises `skip`", |task| task.to_string().contains(&advice));
        let shown = self.admin("skip", &["--json"]).succeeded().json();
        assert_eq!(shown["state"], "blocked");
        shown["blocker"].clone()
    }

    #[track_caller]
    fn skip(&mut self, blocker: &Value) {
        let id = blocker["id"].as_str().unwrap();
        let done = self.admin("skip", &["--yes", "--id", id, "--json"]).succeeded().json();
        assert_eq!((&done["state"], &done["blocker"]), (&"skipped".into(), blocker));
    }

    /// This method waits until the task runs, and exactly these tables are diverged by a skip.
    #[track_caller]
    fn wait_until_diverged(&mut self, tables: &[&str]) {
        self.wait_for_task("the tables are diverged by the skip", |task| {
            let listed = task["tables"].as_array().cloned().unwrap_or_default();
            let is_skipped = |(table, name): (&Value, &&str)| {
                let text = |field: &str| table[field].as_str().unwrap_or_default();
                text("table").ends_with(name) && text("state") == "diverged" && text("cause").contains("has skipped")
            };
            task["state"] == "running" && listed.len() == tables.len() && listed.iter().zip(tables).all(is_skipped)
        });
    }

    /// This method returns all that the cluster stores and that its nodes have logged.
    fn stored_and_logged(&mut self) -> String {
        let path = machine::scratch("backup").join("backup.json");
        self.cluster.admin(&["backup", path.to_str().unwrap()]).succeeded();
        let logs = self.cluster.nodes.iter().map(|node| node.tailrace.process.log());
        std::fs::read_to_string(path).unwrap() + &String::from_iter(logs)
    }

    fn owner(&mut self) -> usize {
        let task = self.wait_for_task("the task has an owner", |task| task["node"].is_string());
        self.cluster
            .nodes
            .iter()
            .position(|node| task["node"] == node.id)
            .unwrap()
    }
}
