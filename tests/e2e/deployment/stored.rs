//! What earlier releases stored opens in this one, and each pipeline carries on exactly where it was.
//!
//! `stored/format-N/` was recorded after a source's rows 1 and 2. Here the source also has row 3. From format 2 on,
//! checkpoints name Kafka's cluster and topics by their ids, so the fixture holds the broker's data.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{fs, os};

use serde_json::{Value, json};
use testbed::lake::Lake;
use testbed::{Cluster, Kafka, MySql, Pipeline, Tailrace, machine, wait};

use super::tools::{items, output, read, repository, text};
use crate::scene::{brief, briefs};

const FIXTURES: &str = "tests/e2e/deployment/stored";
/// Iceberg's files and the sink's checkpoints name their warehouse, so it is always here.
const WAREHOUSE: &str = "/tmp/tailrace-stored-lake";
/// This is in place of the servers' addresses, which mean nothing on another day.
const NOWHERE: &str = "127.0.0.1:1";
const FOR_EVER: (&str, &str) = ("retention.ms", "-1");

/// These are the same history in MySQL and in a topic, and the pipelines that read them.
struct Sources {
    mysql: MySql,
    kafka: Kafka,
    name: String,
    lake: Lake,
    _turn_at_the_warehouse: UnixListener,
}

impl Sources {
    fn start(format: &str, kafka: Kafka) -> Self {
        let (mysql, name, mut lake) = (MySql::start(), format!("stored-{format}"), Lake::folder());
        lake.warehouse = WAREHOUSE.into();
        let lock = SocketAddr::from_abstract_name(WAREHOUSE).unwrap();
        let turn = wait::eventually("the warehouse is free", || {
            UnixListener::bind_addr(&lock).map_err(|it| it.to_string())
        });
        let _ = fs::remove_dir_all(WAREHOUSE);
        if kafka.partitions(&name).is_none() {
            kafka.create_topic(&name, 1, &[FOR_EVER]);
        }
        let sources = Self {
            mysql,
            kafka,
            name,
            lake,
            _turn_at_the_warehouse: turn,
        };
        sources.commit(1, "CREATE DATABASE d");
        sources.commit(2, "CREATE TABLE d.t (id INT PRIMARY KEY)");
        sources
    }

    /// A checkpoint knows its last transaction by GTID and commit time, so both are the same in every run.
    fn commit(&self, number: u32, sql: &str) {
        let time = format!(
            "SET original_commit_timestamp = {}",
            1_700_000_000_000_000 + u64::from(number)
        );
        self.mysql.run(&format!(
            "{time}; SET gtid_next = '3e11fa47-71ca-11e1-9e33-c80aa9429562:{number}'; {sql}"
        ));
    }

    fn insert(&self, id: u32) {
        self.commit(2 + id, &format!("INSERT INTO d.t VALUES ({id})"));
        let record = json!({"before": null, "after": {"id": id}, "source": {"db": "d", "table": "t", "name": "s", "ts_ms": 1}, "op": "c"});
        if self.kafka.read(&self.name).len() < id as usize {
            self.kafka.write(&self.name, &[record.to_string()]);
        }
    }

    /// Its checkpoint is in Kafka.
    fn published(&self) -> Pipeline {
        Pipeline::new(&self.name, "d")
            .from(&[&self.mysql])
            .start("earliest")
            .to(&self.kafka)
    }

    /// Its checkpoint, with a MySQL position, is in the cluster's state.
    fn printed(&self) -> Pipeline {
        Pipeline::new("printed", "d").from(&[&self.mysql]).start("earliest")
    }

    /// Its checkpoint, with a Kafka position, is there too, and so is a plan with row 2 that is yet to be applied.
    fn landed(&self) -> Pipeline {
        let pipeline = Pipeline::of_topics("landed", &self.kafka, &self.name).set("source", "guess_types", true);
        self.lake.take(pipeline, "append")
    }

    #[track_caller]
    fn wait_for_lake(&self, ids: &[&str]) {
        self.lake.table("d", "t").wait_for("SELECT id FROM t ORDER BY id", ids);
    }
}

impl Drop for Sources {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(WAREHOUSE);
    }
}

fn unpack(archive: &Path, folder: &Path) {
    let _ = fs::remove_dir_all(folder);
    fs::create_dir(folder).unwrap();
    output(
        Command::new("tar")
            .args(["--no-same-owner", "-xzf"])
            .arg(archive)
            .arg("-C")
            .arg(folder),
    )
    .unwrap();
}

fn pack(folder: impl AsRef<Path>, archive: &Path) {
    output(
        Command::new("tar")
            .arg("-czSf")
            .arg(archive)
            .arg("-C")
            .arg(folder.as_ref())
            .arg("."),
    )
    .unwrap();
}

fn recorded_broker(fixture: &Path) -> Option<Kafka> {
    let (archive, folder) = (fixture.join("broker.tar.gz"), machine::scratch("broker"));
    archive.exists().then(|| {
        unpack(&archive, &folder);
        Kafka::start_on(&folder)
    })
}

fn carry_on(sources: &Sources, fixture: &Path, data_dir: &Path) {
    unpack(&fixture.join("warehouse.tar.gz"), Path::new(WAREHOUSE));
    let mut cluster = Cluster::default();
    cluster.add_on("a", data_dir.display().to_string());
    sources.wait_for_lake(&["1"]);
    for pipeline in [sources.printed(), sources.landed()] {
        assert_eq!(cluster.apply(&pipeline)["action"], "update");
        cluster.admin(&["resume", pipeline.name()]).succeeded();
    }
    assert_eq!(
        cluster.nodes[0]
            .tailrace
            .printed(1)
            .iter()
            .map(brief)
            .collect::<Vec<_>>(),
        ["c3"]
    );
    sources.wait_for_lake(&["1", "2", "3"]);
}

#[test]
fn data_folders_backups_checkpoints_and_plans_of_every_format_open() {
    let newest = Cluster::start(1).list("nodes").unwrap()[0]["newest_format"]
        .as_u64()
        .unwrap();
    for format in (1..=newest).map(|number| format!("format-{number}")) {
        let fixture = repository(FIXTURES).join(&format);
        let sources = Sources::start(&format, recorded_broker(&fixture).unwrap_or_else(Kafka::start));
        (1..=3).for_each(|id| sources.insert(id));

        let data_dir = machine::scratch("data");
        unpack(&fixture.join("data-folder.tar.gz"), &data_dir);
        carry_on(&sources, &fixture, &data_dir);

        let (backup, data_dir) = (fixture.join("backup.json"), machine::scratch("data"));
        Tailrace::command(&[
            "restore",
            backup.to_str().unwrap(),
            "--data-dir",
            data_dir.to_str().unwrap(),
        ])
        .succeeded();
        carry_on(&sources, &fixture, &data_dir);

        let (kafka, pipeline) = (&sources.kafka, sources.published());
        let (checkpoints, key) = (pipeline.checkpoint_topic(), format!("{}/s1", pipeline.name()));
        let mut expected = vec!["c1", "c2", "c3"];
        if format == "format-1" {
            kafka.create_topic(&checkpoints, 1, &[("cleanup.policy", "compact")]);
            let record: Value = serde_json::from_str(&read(fixture.join("kafka-checkpoint.json"))).unwrap();
            kafka.write_keyed(&checkpoints, text(&record["key"]), &record["value"].to_string());
            expected = vec!["c3"];
        }
        Tailrace::catch_up(&pipeline);
        assert_eq!(briefs(kafka, &pipeline.topic("t")), expected);

        let last = kafka
            .read(&checkpoints)
            .into_iter()
            .rfind(|record| record.key.as_ref() == Some(&key));
        let mut newer = last.unwrap().value;
        newer["version"] = 1000.into();
        kafka.write_keyed(&checkpoints, &key, &newer.to_string());
        Tailrace::try_catch_up(&pipeline)
            .failed()
            .said(&["format 1000", "upgrade"]);
    }
}

#[test]
fn a_backup_of_a_newer_format_is_refused_and_leaves_the_folder_free() {
    let (original, folder) = (
        repository(FIXTURES).join("format-1/backup.json"),
        machine::scratch("restore"),
    );
    let [newer, data_dir] = ["newer.json", "data"].map(|name| folder.join(name).display().to_string());
    fs::write(
        &newer,
        read(&original).replacen(r#""format":1,"#, r#""format":1000,"#, 1),
    )
    .unwrap();
    Tailrace::command(&["restore", &newer, "--data-dir", &data_dir])
        .failed()
        .said(&["format 1000", "upgrade"]);
    Tailrace::command(&["restore", original.to_str().unwrap(), "--data-dir", &data_dir]).succeeded();
}

#[test]
fn nodes_report_their_version() {
    let printed = Tailrace::command(&["--version"]).succeeded().stdout;
    let (version, mut cluster) = (printed.split_whitespace().last().unwrap(), Cluster::start(2));
    assert!(
        cluster
            .list("nodes")
            .unwrap()
            .iter()
            .all(|node| node["version"] == version)
    );
    cluster.admin(&["nodes"]).succeeded().said(&["VERSION", version]);
    cluster.nodes[1]
        .tailrace
        .wait_for_metric("tailrace_build_info", &[("version", version)], |it| it == 1.0);
}

fn backup(cluster: &mut Cluster) -> (PathBuf, Value) {
    let path = machine::scratch("backup").join("backup.json");
    cluster.admin(&["backup", path.to_str().unwrap()]).succeeded();
    let content = serde_json::from_str(&read(&path)).unwrap();
    (path, content)
}

#[test]
#[ignore = "it writes the fixtures of a new format: ./dev test --ignored record_the_format"]
fn record_the_format_in_use() {
    // A restored folder has a snapshot, and what follows adds a log.
    let mut first = Cluster::start(1);
    let newest = first.list("nodes").unwrap()[0]["newest_format"].clone();
    wait::until("the newest format is in use", || {
        backup(&mut first).1["format"] == newest
    });
    let (empty, content) = backup(&mut first);
    let (format, data_dir) = (
        format!("format-{}", content["format"]),
        machine::scratch("data").display().to_string(),
    );
    Tailrace::command(&["restore", empty.to_str().unwrap(), "--data-dir", &data_dir]).succeeded();
    let (fixture, mut sources) = (
        repository(FIXTURES).join(&format),
        Sources::start(&format, Kafka::start()),
    );
    assert!(
        !fixture.exists(),
        "{format} is released, and its fixtures stay as they are"
    );
    let mut cluster = Cluster::default();
    cluster.add_on("a", data_dir.clone());
    for pipeline in [sources.printed(), sources.landed()] {
        cluster.apply(&pipeline);
    }
    sources.insert(1);
    sources.wait_for_lake(&["1"]);

    // A link to nothing takes the next version's name, so the next plan cannot be applied.
    let metadata = sources.lake.table("d", "t").folder().join("metadata");
    let current: u64 = read(metadata.join("version-hint.text")).parse().unwrap();
    let obstacle = metadata.join(format!("v{}.metadata.json", current + 1));
    os::unix::fs::symlink("nothing", &obstacle).unwrap();
    sources.insert(2);
    cluster.nodes[0].tailrace.printed(2);
    wait::until("the second plan is stored", || {
        backup(&mut cluster).1["state"]["pipelines"]["landed"]["plans"]["last"] == 2
    });
    for pipeline in [
        sources.printed().shard("s1", &[NOWHERE.into()]),
        sources.landed().set("source", "brokers", NOWHERE),
    ] {
        cluster.admin(&["pause", pipeline.name()]).succeeded();
        cluster.apply(&pipeline);
    }
    let (backup, content) = backup(&mut cluster);
    assert_eq!(
        items(&content["state"]["pipelines"]["landed"]["plans"]["pending"]).len(),
        1
    );
    cluster.nodes[0].tailrace.stop();
    fs::remove_file(obstacle).unwrap();

    let published = sources.published();
    Tailrace::catch_up(&published);
    sources.kafka.set_topic_settings(&published.topic("t"), &[FOR_EVER]);
    sources.kafka.stop();

    fs::create_dir_all(&fixture).unwrap();
    pack(sources.kafka.data_folder(), &fixture.join("broker.tar.gz"));
    fs::write(fixture.join("backup.json"), read(backup)).unwrap();
    pack(data_dir, &fixture.join("data-folder.tar.gz"));
    pack(WAREHOUSE, &fixture.join("warehouse.tar.gz"));
}
