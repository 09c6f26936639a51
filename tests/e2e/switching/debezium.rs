//! Under load, Debezium writes one topic, then Tailrace does, and then Debezium again.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use testbed::checker::Checker;
use testbed::machine::{Jvm, unique};
use testbed::{Connect, Kafka, Load, MySql, Proxy, Reader, Record, Tailrace, connect, mysql, wait};

use super::{catch_up, pipeline_from, saved};
use crate::scene::briefs;

const ROWS: u64 = 6000;
/// So many bytes of an update of every account lie past the ledger's rows and a batch of accounts, and short of the
/// end.
const PART_OF_THE_UPDATE: usize = 750_000;

struct Scene<'a> {
    connect: &'a Connect,
    name: String,
    mysql: MySql,
    proxy: Proxy,
    load: Load,
    topic: Topic,
}

struct Topic {
    reader: Reader,
    records: Vec<Record>,
}

fn is_tailrace_s(record: &Record) -> bool {
    record.value["source"]["shard"].is_string()
}

impl Topic {
    fn new(name: &str) -> Self {
        Self {
            reader: Reader::new(Kafka::shared(), &[name]),
            records: Vec::new(),
        }
    }

    #[track_caller]
    fn read_until(&mut self, what: &str, is_reached: impl Fn(&[Record]) -> bool) {
        wait::until(what, || {
            self.records.extend(std::iter::from_fn(|| self.reader.poll()).take(500));
            is_reached(&self.records)
        });
    }

    /// This method waits for a change that one of the two writes from now on.
    #[track_caller]
    fn wait_for_fresh_change(&mut self, is_by_tailrace: bool) {
        let now = std::time::UNIX_EPOCH.elapsed().unwrap().as_millis() as u64;
        self.read_until("a fresh change arrives", |records| {
            let is_fresh = |record: &Record| record.value["source"]["ts_ms"].as_u64() > Some(now);
            records
                .iter()
                .rev()
                .take(500)
                .any(|record| is_fresh(record) && is_tailrace_s(record) == is_by_tailrace)
        });
    }
}

impl<'a> Scene<'a> {
    fn start(connect: &'a Connect, options: &[&str]) -> Self {
        let (mysql, name) = (
            MySql::start_with(&[options, &[connect::MYSQL_OPTION]].concat()),
            unique("old"),
        );
        let (mut load, proxy) = (Load::create("switch", &[&mysql], ROWS), Proxy::to(&mysql.address()));
        let (table, address) = (format!(r"{}\.accounts", load.database()), proxy.address());
        let settings = [
            ("database.port", address.rsplit(':').next().unwrap()),
            ("database.ssl.mode", "disabled"),
            ("database.allowPublicKeyRetrieval", "true"),
            ("table.include.list", &table),
            ("topic.creation.default.partitions", "3"),
        ];
        connect.add_debezium(&name, &mysql, load.database(), &settings);
        load.start();
        let mut topic = Topic::new(&format!("{name}.{}.accounts", load.database()));
        topic.wait_for_fresh_change(false);
        Self {
            connect,
            name,
            mysql,
            proxy,
            load,
            topic,
        }
    }

    fn import(&self, more: &[&str]) -> Vec<String> {
        let url = format!("{}/connectors/{}", self.connect.url(), self.name);
        [&["import", &url, self.connect.worker_file()], more]
            .concat()
            .into_iter()
            .map(String::from)
            .collect()
    }

    /// This method leaves whoever reads the binlog in the middle of a large transaction, with some of it published.
    fn hold_inside_a_transaction(&mut self) {
        let before = self.topic.records.len();
        self.proxy.allow(PART_OF_THE_UPDATE);
        self.load.update_all(0);
        wait::until("the proxy holds back", || self.proxy.is_holding_back());
        self.topic.read_until("part of the update is published", |records| {
            records.len() > before + 1000
        });
    }

    fn take_over(&mut self) -> Tailrace {
        self.hold_inside_a_transaction();
        // The steps are those of the guide, with no wait between the two.
        self.connect
            .change("PUT", &format!("/connectors/{}/stop", self.name), &Value::Null);
        let imported = Tailrace::command(&self.import(&[])).succeeded();
        let offsets = self.connect.get(&format!("/connectors/{}/offsets", self.name));
        assert!(
            offsets["offsets"][0]["offset"]["event"].as_u64() > Some(20),
            "it is not inside the update: {offsets}"
        );
        self.proxy.allow_all();
        assert!(!format!("{imported}").contains(mysql::PASSWORD), "{imported}");
        let tailrace = Tailrace::spawn(&["run", &saved("taken.toml", &imported.stdout)]);
        self.topic.wait_for_fresh_change(true);
        tailrace
    }

    fn give_back(&mut self, mut tailrace: Tailrace, changed_settings: Value) {
        let name = self.name.clone();
        tailrace.admin(&["export", &name]).failed().said(&["tailrace pause"]);
        self.hold_inside_a_transaction();
        tailrace.admin(&["pause", &name]).succeeded();
        let offsets = tailrace.admin(&["export", &name]).succeeded().json();
        assert!(
            offsets["offsets"][0]["offset"]["event"].as_u64() > Some(20),
            "it is not inside the update: {offsets}"
        );
        tailrace.stop();
        self.proxy.allow_all();
        self.connect
            .change("PATCH", &format!("/connectors/{name}/offsets"), &offsets);
        self.connect
            .change("PATCH", &format!("/connectors/{name}/config"), &changed_settings);
        self.connect.resume(&name);
        self.topic.wait_for_fresh_change(false);
    }

    /// Each change comes once and in order, each key stays in one partition, and no row is copied twice.
    fn verify(&mut self) {
        self.load.stop();
        let (truth, mut checker, mut partitions) = (self.load.truth(), Checker::default(), BTreeMap::new());
        wait::eventually("every change has arrived", || {
            self.topic.records.extend(self.topic.reader.read_to_end());
            for mut record in self.topic.records.drain(..) {
                assert_eq!(
                    *partitions.entry(record.key.clone()).or_insert(record.partition),
                    record.partition
                );
                if !record.value.is_null() {
                    record.value["source"]["shard"] = "s1".into();
                }
                checker.observe(&record);
            }
            assert_eq!(checker.faults()[..checker.faults().len().min(10)], []);
            checker
                .verdict(&truth)
                .first()
                .map_or(Ok(()), |fault| Err(format!("{fault:?}")))
        });
        self.connect.stop(&self.name);
    }
}

/// Its records are the connector's, under another topic's name.
fn run_beside(scene: &mut Scene) {
    Tailrace::command(&scene.import(&[]))
        .failed()
        .said(&["not stopped", "--beside"]);
    let file = pipeline_from(
        &scene
            .import(&["--beside", "trial"])
            .iter()
            .map(String::as_str)
            .collect::<Vec<_>>(),
    );
    let mut tailrace = Tailrace::spawn(&["run", &file]);
    let mut trial = Topic::new(&format!("trial.{}.{}.accounts", scene.name, scene.load.database()));
    trial.read_until("the trial has changes", |records| records.len() > 50);
    tailrace.stop();
    scene.topic.wait_for_fresh_change(false);
    scene.topic.records.extend(scene.topic.reader.read_to_end());
    let essence = |record: &Record| {
        let (value, source) = (&record.value, &record.value["source"]);
        json!([
            record.key,
            record.partition,
            value["before"],
            value["after"],
            source["name"],
            source["gtid"]
        ])
    };
    let originals: Vec<_> = scene
        .topic
        .records
        .iter()
        .filter(|it| it.value["op"] != "r")
        .map(essence)
        .collect();
    for record in &trial.records {
        assert!(originals.contains(&essence(record)), "Debezium has no {record:?}");
    }
    assert!(
        !scene.topic.records.iter().any(is_tailrace_s),
        "the trial wrote to the connector's topic"
    );
}

/// The connector has sent nothing since its snapshot.
fn take_over_after_a_snapshot(connect: &Connect, mysql: &MySql) {
    let name = unique("quiet");
    let mut session = mysql.create_database(&name);
    session.run("CREATE TABLE t (id INT PRIMARY KEY); INSERT INTO t VALUES (1), (2)");
    connect.add_debezium(&name, mysql, &name, &[]);
    let topic = format!("{name}.{name}.t");
    Reader::new(Kafka::shared(), &[&topic]).take(2);
    connect.stop(&name);
    session.run("INSERT INTO t VALUES (3)");
    let save = |file, path: &str| saved(file, &connect.get(&format!("/connectors/{name}{path}")).to_string());
    let file = pipeline_from(&[
        "import",
        &save("quiet.json", ""),
        &save("offsets.json", "/offsets"),
        connect.worker_file(),
    ]);
    catch_up(&file);
    assert_eq!(briefs(Kafka::shared(), &topic), ["r1", "r2", "c3"]);
    // The connector's records name no shard, and still count as the one shard's rows.
    let verdicts = Tailrace::spawn(&["run", &file])
        .admin(&["verify", &name, "--json"])
        .succeeded()
        .json();
    assert_eq!(verdicts[0]["equal"], 3, "{verdicts}");
}

#[test]
fn a_topic_passes_to_tailrace_and_back_inside_transactions_with_each_change_once() {
    let connect = Connect::start(Kafka::shared(), Jvm::QuickStart);

    let mut scene = Scene::start(&connect, &["--binlog-rows-query-log-events=ON"]);
    run_beside(&mut scene);
    let tailrace = scene.take_over();
    // The connector's schema history misses this, so it must make a new one.
    scene.mysql.run(&format!(
        "ALTER TABLE {}.accounts ADD later INT INVISIBLE",
        scene.load.database()
    ));
    scene.give_back(
        tailrace,
        json!({"snapshot.mode": "recovery", "schema.history.internal.kafka.topic": unique("history")}),
    );
    scene.verify();
    take_over_after_a_snapshot(&connect, &scene.mysql);

    let mut scene = Scene::start(&connect, &["--gtid-mode=OFF", "--enforce-gtid-consistency=OFF"]);
    let tailrace = scene.take_over();
    scene.give_back(tailrace, json!({}));
    scene.verify();
}
