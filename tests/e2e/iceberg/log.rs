use serde_json::json;
use testbed::lake::{Lake, LakeAudit, source_rows};
use testbed::{Cluster, Load, MySql, Tailrace, wait};

use super::{Scene, fold_query};

#[test]
fn a_log_has_the_connect_sink_s_columns_and_folds_into_its_source() {
    let mut scene = Scene::new(
        "append",
        "CREATE TABLE t (id INT PRIMARY KEY, v INT); CREATE TABLE loose (n INT); INSERT INTO t VALUES (1, 1)",
    );
    let mut tailrace = Tailrace::run(&scene.pipeline);
    let (table, source) = (scene.table("t"), format!("{}.t", scene.database));
    table.wait_for("SELECT id FROM t", &["1"]);
    let cdc = &table.scan("true").unwrap()[0]["_cdc"];
    assert_eq!(
        *cdc,
        json!({"op": "I", "ts": cdc["ts"], "offset": null, "source": source, "target": source, "key": {"id": "1"}})
    );

    scene.session.run(
        "UPDATE t SET v = 2; UPDATE t SET id = 5; TRUNCATE t; INSERT INTO t VALUES (6, 6), (7, 7), (8, 8);
         DELETE FROM t WHERE id = 6; INSERT INTO loose VALUES (1), (1)",
    );
    let expected = [
        "I 1 1",
        "U 1 2",
        "D 1 2",
        "I 5 2",
        "T NULL NULL",
        "I 6 6",
        "I 7 7",
        "I 8 8",
        "D 6 6",
    ];
    table.wait_for("SELECT _cdc.op, id, v FROM t ORDER BY _sequence", &expected);
    scene.table("loose").wait_for("SELECT n FROM t", &["1", "1"]);
    table.wait_for(&format!("SELECT id FROM ({}) ORDER BY id", fold_query()), &["7", "8"]);
    tailrace.admin(&["verify", scene.pipeline.name()]).succeeded();

    scene.session.run("SET sql_log_bin = 0; DELETE FROM t WHERE id = 7");
    tailrace
        .admin(&["verify", scene.pipeline.name()])
        .failed()
        .said(&["extra"]);
    tailrace.admin(&["copy", scene.pipeline.name(), &source]).succeeded();
    let rows = source_rows(&[MySql::shared()], &scene.database, "t");
    wait::eventually("the fold lacks the row that went unlogged", || {
        table.equals(&rows, &fold_query())
    });
}

#[test]
fn a_log_discards_no_change_when_a_column_or_its_key_changes_type() {
    let mut scene = Scene::new(
        "append",
        "CREATE TABLE t (id INT PRIMARY KEY, v INT); INSERT INTO t VALUES (1, 1)",
    );
    let (mut tailrace, table) = (Tailrace::run(&scene.pipeline), scene.table("t"));
    table.wait_for("SELECT v FROM t", &["1"]);
    scene
        .session
        .run("ALTER TABLE t MODIFY v VARCHAR(9); INSERT INTO t VALUES (2, 'two'); DELETE FROM t WHERE id = 2");
    table.wait_for(
        "SELECT _cdc.op, v FROM t WHERE id = 2 ORDER BY _sequence",
        &["I two", "D two"],
    );
    table.wait_for(
        "SELECT v__2, v FROM t WHERE id = 1 ORDER BY _sequence",
        &["1 NULL", "NULL 1"],
    );

    scene
        .session
        .run("ALTER TABLE t MODIFY id VARCHAR(9); INSERT INTO t VALUES ('k', 'three')");
    table.wait_for(
        &format!("SELECT id, v FROM ({}) ORDER BY id", fold_query()),
        &["1 1", "k three"],
    );
    table.wait_for("SELECT id__1, v__2 FROM t ORDER BY _sequence LIMIT 1", &["1 1"]);
    tailrace.admin(&["verify", scene.pipeline.name()]).succeeded();
}

#[test]
fn each_change_lands_once_through_a_lost_node_a_frozen_one_and_a_pause() {
    let (shards, mut cluster) = (MySql::shared_pair(), Cluster::start(3));
    let mut load = Load::create("lake", &shards, 100);
    let [log, mirror] = ["append", "upsert"].map(|mode| {
        let lake = Lake::folder();
        let pipeline = lake
            .take(load.pipeline().from(&shards), mode)
            .set("sink", "commit_interval", "1s");
        cluster.apply(&pipeline);
        (pipeline, LakeAudit::new(lake.table(load.database(), "accounts"), mode))
    });
    let commits_go_on = || {
        for (_, audit) in [&log, &mirror] {
            let before = audit.progress().0;
            wait::until("a commit follows", || audit.progress().0 > before);
        }
    };
    cluster.settled(4);
    load.start();
    commits_go_on();
    load.mark();

    let leader = cluster.leader();
    cluster.nodes[leader].kill();
    cluster.settled(4);
    cluster.nodes[leader].start_again();
    cluster.settled(4);
    let frozen = (leader + 1) % 3;
    cluster.nodes[frozen].freeze();
    cluster.settled(4);
    commits_go_on();
    cluster.nodes[frozen].thaw();
    cluster.admin(&["pause", log.0.name()]).succeeded();
    cluster.admin(&["resume", log.0.name()]).succeeded();
    commits_go_on();
    cluster.admin(&["verify", mirror.0.name()]).succeeded();

    load.stop();
    for (_, audit) in [&log, &mirror] {
        assert_eq!(audit.faults_once_settled(&load.truth(), wait::PATIENCE), []);
    }
}
