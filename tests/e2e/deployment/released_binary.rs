//! This module upgrades from the real binary of the last release, under load. `./dev long` builds that and runs these.

use std::collections::BTreeMap;
use std::path::PathBuf;

use testbed::lake::{Lake, LakeAudit};
use testbed::machine::{self, unique};
use testbed::{Audit, Cluster, Kafka, Load, MySql, Pipeline, Tailrace, tailrace, wait};

const SHARDS: [&str; 2] = ["s1", "s2"];
const ROWS: u64 = 200;

fn released() -> PathBuf {
    std::env::var_os("TAILRACE_RELEASED_BIN")
        .expect("TAILRACE_RELEASED_BIN names the last release's binary")
        .into()
}

/// Two shards go to Kafka, to a mirror and to a log, and the topic goes on to a second log.
struct Scene {
    load: Load,
    pipelines: [Pipeline; 4],
    topic: Audit,
    tables: [LakeAudit; 3],
}

impl Scene {
    fn new() -> Self {
        let (shards, kafka) = (MySql::shared_pair(), Kafka::shared());
        let load = Load::create("upgrade", &shards, ROWS);
        let published = load.pipeline().from(&shards).to(kafka);
        kafka.create_topic(&published.topic("accounts"), SHARDS.len() as i32, &[]);
        let land = |source: Pipeline, mode| {
            let lake = Lake::folder();
            let pipeline = lake.take(source, mode).set("sink", "commit_interval", "2s");
            (pipeline, LakeAudit::new(lake.table(load.database(), "accounts"), mode))
        };
        let types = "[source.types.'*']\nid = 'long'\nversion = 'long'\nnote = 'string'";
        let (mirror, mirrored) = land(load.pipeline().from(&shards), "upsert");
        let (log, logged) = land(load.pipeline().from(&shards), "append");
        let (relay, relayed) = land(
            Pipeline::of_topics(&unique("p"), kafka, &published.topic("accounts")).with(types),
            "append",
        );
        let topic = Audit::start(kafka, &published);
        Self {
            load,
            pipelines: [published, mirror, log, relay],
            topic,
            tables: [mirrored, logged, relayed],
        }
    }

    /// The load starts after the copies, so every one of its changes must be streamed.
    fn start_load(&mut self) {
        let rows = SHARDS.len() * ROWS as usize;
        wait::until("every table is copied", || {
            self.tables.iter().all(|table| table.progress().0 >= rows)
        });
        self.load.start_paced(|_| std::time::Duration::from_millis(50));
        self.wait_for_deliveries();
    }

    #[track_caller]
    fn wait_for_deliveries(&self) {
        self.topic.wait_for_fresh_changes(&SHARDS);
        for table in &self.tables {
            let before = table.progress().0;
            wait::until("a table takes another commit", || table.progress().0 > before);
        }
    }

    /// Each change is there once, no row was copied again, and each row has kept its key and its partition.
    fn verify(&mut self) {
        self.topic.verify(&mut self.load);
        for table in &self.tables {
            assert_eq!(table.faults_once_settled(&self.load.truth(), wait::PATIENCE), []);
        }
        assert_eq!(self.topic.copied(), SHARDS.len() * ROWS as usize);
        let mut places = BTreeMap::new();
        for record in Kafka::shared().read(&self.pipelines[0].topic("accounts")) {
            let key: serde_json::Value = serde_json::from_str(record.key.as_deref().unwrap()).unwrap();
            let place = (record.key, record.partition);
            assert_eq!(*places.entry(key["id"].as_u64()).or_insert(place.clone()), place);
        }
    }
}

#[test]
#[ignore = "it needs the last release's binary, which `./dev long` builds"]
fn a_run_carries_on_from_what_the_last_release_wrote() {
    let mut scene = Scene::new();
    let mut runs = scene.pipelines.each_ref().map(|pipeline| {
        let data_dir = machine::scratch("data").display().to_string();
        Tailrace::spawn_binary(released(), &["run", &pipeline.file(), "--data-dir", &data_dir], &[])
    });
    scene.start_load();
    for run in &mut runs {
        run.process.kill();
        run.binary = tailrace::binary();
        run.start_again();
    }
    // The second time it reads what it has written itself.
    scene.wait_for_deliveries();
    for run in &mut runs {
        run.stop();
        run.start_again();
    }
    scene.wait_for_deliveries();
    scene.verify();
    for (run, pipeline) in runs.iter_mut().zip(&scene.pipelines).take(3) {
        run.admin(&["verify", pipeline.name()]).succeeded();
    }
}

#[test]
#[ignore = "it needs the last release's binary, which `./dev long` builds"]
fn both_releases_share_a_cluster_during_a_rolling_upgrade() {
    let (mut scene, mut cluster) = (Scene::new(), Cluster::start_binary(Some(released()), 3, &[]));
    for pipeline in &scene.pipelines {
        let arguments = ["apply", &pipeline.file(), "--cluster", &cluster.nodes[0].address];
        Tailrace::spawn_binary(released(), &arguments, &[]).finish().succeeded();
    }
    let task_count = scene.pipelines.len() * SHARDS.len();
    cluster.settled(task_count);
    scene.start_load();

    let restart = |cluster: &mut Cluster, index: usize, binary: PathBuf| {
        let node = &mut cluster.nodes[index];
        node.tailrace.stop();
        node.tailrace.binary = binary;
        node.start_again();
        wait::until("the node is ready", || node.tailrace.get("/readyz").0 == 200);
        cluster.settled(task_count);
        scene.wait_for_deliveries();
    };
    let format = |cluster: &mut Cluster| cluster.admin(&["status", "--json"]).json()["format"].as_u64();
    // A leader of the old release makes way. Its node tries the new release and goes back, so the old one reads what
    // the new one has stored.
    let first = cluster.leader();
    restart(&mut cluster, first, tailrace::binary());
    restart(&mut cluster, first, released());
    restart(&mut cluster, first, tailrace::binary());
    let [second, last] = [1, 2].map(|step| (first + step) % 3);
    restart(&mut cluster, second, tailrace::binary());
    // While this node is away a new one leads. The old release follows it, and sees it make way.
    restart(&mut cluster, last, released());
    let leader = cluster.leader();
    assert_ne!(leader, last);
    restart(&mut cluster, leader, tailrace::binary());
    assert_eq!(format(&mut cluster), Some(1));
    restart(&mut cluster, last, tailrace::binary());
    wait::until("the newer format is in use", || format(&mut cluster) > Some(1));
    restart(&mut cluster, first, tailrace::binary());

    scene.verify();
    for pipeline in &scene.pipelines[..3] {
        cluster.admin(&["verify", pipeline.name()]).succeeded();
    }
    cluster.admin(&["status"]).succeeded();
    for node in &cluster.nodes {
        assert!(
            !node.tailrace.process.log().contains("panicked"),
            "{}",
            node.tailrace.process.log()
        );
    }
}
