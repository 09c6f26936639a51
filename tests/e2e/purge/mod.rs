//! `tailrace purge` removes what a deleted pipeline or a retired shard has left, and nothing of anyone else's.

mod databases;
mod kafka;
mod lake;
mod slots;

use serde_json::Value;
use testbed::machine::unique;
use testbed::mysql::Session;
use testbed::tailrace::Outcome;
use testbed::{Cluster, MySql, Pipeline, Proxy, wait};

/// Each of two shards has a table `t (id, v)`, in which `v` is the shard's number.
struct Fleet {
    sessions: [Session; 2],
    /// The second shard is reached through this, so that its server can go.
    second: Proxy,
    /// The pipeline has only the first shard, and no sink yet.
    first_alone: Pipeline,
}

impl Fleet {
    fn new(ids: [&[u32]; 2]) -> Self {
        let (servers, database) = (MySql::shared_pair(), unique("db"));
        let mut sessions = servers.map(|server| server.create_database(&database));
        for (number, (session, ids)) in (1..).zip(sessions.iter_mut().zip(ids)) {
            let rows = Vec::from_iter(ids.iter().map(|id| format!("({id}, {number})"))).join(", ");
            session.run(&format!(
                "CREATE TABLE t (id INT PRIMARY KEY, v INT); INSERT INTO t VALUES {rows}"
            ));
        }
        Self {
            sessions,
            second: Proxy::to(&servers[1].address()),
            first_alone: Pipeline::new(&unique("p"), &database).from(&servers[..1]),
        }
    }

    fn with_second(&self, pipeline: &Pipeline) -> Pipeline {
        pipeline.clone().shard("s2", &[self.second.address()])
    }

    /// This method runs both shards until they have copied their tables, and then takes the second away with its server.
    #[track_caller]
    fn run_and_retire(&self, cluster: &mut Cluster, first_alone: &Pipeline) {
        cluster.apply(&self.with_second(first_alone));
        wait_until_streaming(cluster, first_alone, 2);
        cluster.apply(first_alone);
        wait_until_streaming(cluster, first_alone, 1);
        self.second.set_refusing(true);
        self.second.cut();
    }
}

/// This function waits until the pipeline has so many tasks, each with a checkpoint and with all of its tables streaming.
#[track_caller]
fn wait_until_streaming(cluster: &mut Cluster, pipeline: &Pipeline, count: usize) {
    wait::eventually("the tasks are streaming", || {
        let mut tasks = cluster.list("tasks")?;
        tasks.retain(|task| task["pipeline"] == pipeline.name());
        let is_streaming = |task: &Value| {
            task["state"] == "running" && task["copy"].is_null() && task["tables"].as_array().is_none_or(Vec::is_empty)
        };
        let positions = cluster
            .admin(&["position", pipeline.name(), "--json"])
            .succeeded()
            .json();
        let has_copied = |it: &Value| {
            let copy = it["position"]["copy"].as_object();
            it["position"].is_object() && copy.is_none_or(|copy| copy.keys().all(|key| key == "selection"))
        };
        let is_done = tasks.len() == count && tasks.iter().all(is_streaming);
        match is_done && positions.as_array().unwrap().iter().all(has_copied) {
            true => Ok(()),
            false => Err(format!("{tasks:?} {positions}")),
        }
    });
}

#[track_caller]
fn purge(cluster: &mut Cluster, pipeline: &Pipeline, options: &[&str]) -> Outcome {
    cluster.admin(&[&["purge", pipeline.name(), "--json"], options].concat())
}

/// This function returns the count or the reason of each item with this outcome whose name has the phrase.
#[track_caller]
fn items(purged: &Outcome, outcome: &str, phrase: &str) -> Vec<String> {
    let json = purged.json();
    let items = json["items"].as_array().unwrap().iter();
    let chosen = items.filter(|it| it["outcome"] == outcome && it["what"].as_str().unwrap().contains(phrase));
    let detail = |item: &Value| item["why"].as_str().map_or(item["count"].to_string(), String::from);
    chosen.map(detail).collect()
}

#[track_caller]
fn assert_is_as_previewed(purged: &Outcome, preview: &Outcome) {
    assert!(items(preview, "removed", "").is_empty(), "{preview}");
    let foretold = preview.json()["items"].to_string().replace("would_remove", "removed");
    assert_eq!(purged.json()["items"].to_string(), foretold);
}

#[track_caller]
fn assert_nothing_is_left(cluster: &mut Cluster, pipeline: &Pipeline, options: &[&str]) {
    let again = purge(cluster, pipeline, &[options, &["--yes"]].concat()).succeeded();
    assert!(items(&again, "removed", "").is_empty(), "{again}");
}

/// This function returns all that the cluster stores.
fn stored_state(cluster: &mut Cluster) -> String {
    let file = testbed::machine::scratch("backup").join("backup.json");
    cluster.admin(&["backup", &file.display().to_string()]).succeeded();
    std::fs::read_to_string(file).unwrap()
}

#[test]
fn a_sink_that_cannot_take_records_back_says_so_and_its_checkpoint_goes() {
    let (fleet, mut cluster) = (Fleet::new([&[1], &[1]]), Cluster::start(1));
    let pipeline = &fleet.first_alone;
    fleet.run_and_retire(&mut cluster, pipeline);
    let purged = purge(&mut cluster, pipeline, &["--shard", "s2", "--yes"]);
    assert_eq!(purged.status.code(), Some(4), "{purged}");
    assert!(items(&purged, "left", "rows")[0].contains("cannot be taken back"));
    assert_eq!(items(&purged, "removed", "checkpoints in the cluster"), ["1"]);
    let mistyped = purge(&mut cluster, pipeline, &["--shard", "s99", "--yes"]).failed();
    mistyped.said(&["knows no shard", "retired shards: s2; present shards: s1"]);
    let mistyped = cluster.admin(&["purge", "tow"]).failed();
    mistyped.said(&["knows no pipeline", pipeline.name()]);
    let again = purge(&mut cluster, pipeline, &["--shard", "s2", "--yes"]);
    let audit = cluster.admin(&["audit"]).succeeded();
    assert_eq!(audit.stdout.matches(" purge ").count(), 1, "{audit}");
    assert!(items(&again, "removed", "").is_empty(), "{again}");
}
