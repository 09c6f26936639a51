//! The pipelines of a node that read one MySQL server share a connection to its binlog.

use std::collections::BTreeSet;

use testbed::mysql::{PASSWORD, USER};
use testbed::{Audit, Cluster, Kafka, Load, MySql, Pipeline, wait};

use crate::source_faults::{account, reset_statement};

const ROWS: u64 = 3000;
const RESTARTS: &str = "tailrace_task_restarts_total";

/// One node runs three pipelines of one load. The first is the one that a test troubles.
struct Scene {
    cluster: Cluster,
    load: Load,
    pipelines: [Pipeline; 3],
    audits: [Audit; 3],
}

impl Scene {
    fn start(hosts: &[&MySql], kafka_of_first: &Kafka, node_options: &[&str]) -> Self {
        let mut load = Load::create("shared", &hosts[..1], ROWS);
        let addresses = Vec::from_iter(hosts.iter().map(|host| host.address()));
        let sinks = [kafka_of_first, Kafka::shared(), Kafka::shared()];
        let pipelines = sinks.map(|kafka| load.pipeline().shard("s1", &addresses).to(kafka));
        let audits = std::array::from_fn(|index| Audit::start(sinks[index], &pipelines[index]));
        let mut cluster = Cluster::start_nodes_with(1, node_options);
        load.start();
        pipelines.iter().for_each(|pipeline| drop(cluster.apply(pipeline)));
        for audit in &audits {
            audit.wait_for_fresh_changes(&["s1"]);
        }
        let mut scene = Self {
            cluster,
            load,
            pipelines,
            audits,
        };
        scene.wait_for_sharing([2, 2, 2]);
        scene.load.mark();
        scene
    }

    fn metric(&mut self, name: &str, pipeline: usize) -> u64 {
        let labels = [("pipeline", self.pipelines[pipeline].name())];
        self.cluster.nodes[0].tailrace.metric(name, &labels).unwrap_or(0.0) as u64
    }

    #[track_caller]
    fn wait_for_sharing(&mut self, expected: [u64; 3]) {
        wait::eventually("each task shares with so many others", || {
            let found = [0, 1, 2].map(|pipeline| self.metric("tailrace_log_shared_with", pipeline));
            (found == expected).then_some(()).ok_or(format!("{found:?}"))
        });
    }

    #[track_caller]
    fn wait_for_fresh_changes(&self, first: usize) {
        for audit in &self.audits[first..] {
            audit.wait_for_fresh_changes(&["s1"]);
        }
    }

    /// This method writes more than any queue holds to a table that is not captured.
    fn flood(&self, server: &MySql) {
        server.run(&format!(
            "USE {}; CREATE TABLE flood (body TEXT); INSERT INTO flood SELECT REPEAT('x', 10000) FROM {}",
            self.load.database(),
            server.numbers(1200)
        ));
    }

    #[track_caller]
    fn verify(mut self) {
        for audit in &self.audits {
            audit.verify(&mut self.load);
        }
    }
}

/// This function waits until the server has so many threads that send the account its binlog, and returns their ids.
#[track_caller]
fn dump_threads(server: &MySql, user: &str, count: usize) -> BTreeSet<String> {
    let query =
        format!("SELECT id FROM information_schema.processlist WHERE command LIKE 'Binlog Dump%' AND user = '{user}'");
    wait::eventually(&format!("{user} has {count} dump threads"), || {
        let threads = BTreeSet::from_iter(server.session().rows(&query).concat());
        if threads.len() == count {
            Ok(threads)
        } else {
            Err(format!("{threads:?}"))
        }
    })
}

/// The limit stops the first task inside a transaction, so that is where its own connection must go on.
fn a_slow_task_leaves_and_joins_again_with_no_restart(server: &MySql) {
    let mut scene = Scene::start(&[server], Kafka::shared(), &[]);
    let shared = dump_threads(server, USER, 1);
    scene.load.stop();
    scene.audits[0].verify(&mut scene.load);

    let slow = scene.pipelines[0].clone().set("limits", "rows_per_second", 10);
    scene.cluster.apply(&slow);
    // The limit reaches the node a moment after the command has returned.
    wait::until("the first task is held back", || {
        scene.load.update_all(0);
        scene.audits[1].verify(&mut scene.load);
        scene.audits[0].streamed() as u64 + ROWS / 2 < scene.audits[1].streamed() as u64
    });
    server.run("FLUSH BINARY LOGS");
    scene.flood(server);
    scene.load.start();
    scene.wait_for_sharing([0, 1, 1]);
    assert!(dump_threads(server, USER, 2).is_superset(&shared));
    scene.wait_for_fresh_changes(1);

    scene.cluster.apply(&scene.pipelines[0]);
    scene.wait_for_sharing([2, 2, 2]);
    assert_eq!(dump_threads(server, USER, 1), shared);
    server.run("FLUSH BINARY LOGS");
    scene.wait_for_fresh_changes(0);
    assert_eq!([0, 1, 2].map(|pipeline| scene.metric(RESTARTS, pipeline)), [0; 3]);
    scene.verify();
}

#[test]
fn a_slow_task_leaves_inside_a_compressed_transaction_and_joins_again_with_no_restart() {
    a_slow_task_leaves_and_joins_again_with_no_restart(&MySql::start_with(&["--binlog-transaction-compression=ON"]));
}

#[test]
fn a_slow_task_leaves_and_joins_again_with_no_restart_without_gtids() {
    let server = MySql::start_with(&["--gtid-mode=OFF", "--enforce-gtid-consistency=OFF"]);
    server.run("GRANT PROCESS ON *.* TO cdc");
    a_slow_task_leaves_and_joins_again_with_no_restart(&server);
}

#[test]
fn a_slow_task_leaves_and_joins_again_with_no_restart_on_mariadb() {
    a_slow_task_leaves_and_joins_again_with_no_restart(&MySql::start_mariadb(&[]));
}

#[test]
fn neither_a_stalled_sink_nor_a_pause_disturbs_the_others_and_all_outlast_a_killed_connection_and_a_failover() {
    let (mut primary, mut kafka) = (MySql::start(), Kafka::start());
    let replica = primary.replica();
    let mut scene = Scene::start(&[&primary, &replica], &kafka, &["--memory", "4MiB"]);
    // The replica signs in with the same account.
    let threads = dump_threads(&primary, USER, 2);

    kafka.freeze();
    (0..3).for_each(|_| scene.load.update_all(0));
    scene.flood(&primary);
    scene.wait_for_sharing([0, 1, 1]);
    scene.wait_for_fresh_changes(1);
    kafka.thaw();
    scene.wait_for_sharing([2, 2, 2]);
    assert_eq!(dump_threads(&primary, USER, 2), threads);

    for pipeline in scene.pipelines.clone() {
        scene.cluster.admin(&["pause", pipeline.name()]).succeeded();
        let is_paused = |index: usize| scene.pipelines[index].name() == pipeline.name();
        scene.wait_for_sharing([0, 1, 2].map(|index| u64::from(!is_paused(index))));
        scene.cluster.admin(&["resume", pipeline.name()]).succeeded();
        scene.wait_for_sharing([2, 2, 2]);
    }
    assert_eq!(dump_threads(&primary, USER, 2), threads);

    threads.iter().for_each(|id| primary.run(&format!("KILL {id}")));
    scene.wait_for_fresh_changes(0);
    assert!(dump_threads(&primary, USER, 2).is_disjoint(&threads));

    primary.kill_once_replicated_to(&replica);
    replica.promote();
    scene.load.redirect(0, &replica);
    scene.wait_for_fresh_changes(0);
    dump_threads(&replica, USER, 1);
    scene.verify();
}

#[test]
fn a_reset_binlog_stops_every_task_that_shared_it() {
    let server = MySql::start();
    let mut scene = Scene::start(&[&server], Kafka::shared(), &[]);
    scene.load.stop();
    scene.audits.iter().for_each(|audit| audit.verify(&mut scene.load));
    server.run(reset_statement(&server));
    scene.load.start();
    let tasks = scene.cluster.wait_for_tasks("all have failed", |tasks| {
        tasks.values().all(|task| task.state == "failed")
    });
    assert_eq!(tasks.len(), 3);
    for task in scene.cluster.list("tasks").unwrap() {
        assert!(task.to_string().contains("reset"), "{task}");
    }
    dump_threads(&server, USER, 0);
}

#[test]
fn a_cluster_puts_the_tasks_of_one_account_and_shard_on_one_node_and_reads_once_for_each_account() {
    let servers = MySql::shared_pair();
    let load = Load::create("placed", &servers, 8);
    // The servers are those of other tests too, so the threads are counted by accounts that only this test has.
    let users = [(); 2].map(|()| {
        let user = account(&mut servers[0].session(), "GRANT SELECT ON *.* TO #");
        servers[1].run(&format!(
            "CREATE USER {user} IDENTIFIED BY '{PASSWORD}';
             GRANT SELECT, REPLICATION SLAVE, REPLICATION CLIENT ON *.* TO {user}"
        ));
        user
    });
    let mut cluster = Cluster::start(2);
    // Without affinity, a shard would follow its place in the pipeline, which every other one has reversed.
    for index in 0..6 {
        let order = [servers[index % 2], servers[1 - index % 2]];
        let pipeline = load.pipeline().from(&order).to(Kafka::shared());
        cluster.apply(&pipeline.set("source", "user", &*users[index / 3]));
    }
    cluster.settled(12);
    wait::until("each task shares with the two others of its account", || {
        let nodes = cluster.nodes.iter_mut();
        let shared = nodes.filter_map(|node| node.tailrace.metric("tailrace_log_shared_with", &[]));
        shared.sum::<f64>() == 12.0 * 2.0
    });
    for server in servers {
        users.iter().for_each(|user| drop(dump_threads(server, user, 1)));
    }
}
