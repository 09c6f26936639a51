//! Two writers of one pipeline.

use testbed::{Cluster, Tailrace, wait};

use super::{Scene, changes, fold_query};

const TAKEN_OVER: &str = "has taken over this pipeline";

#[test]
fn a_run_and_a_cluster_do_not_both_write_a_log_and_the_later_one_goes_on() {
    let mut scene = Scene::new(
        "append",
        "CREATE TABLE t (id INT PRIMARY KEY); INSERT INTO t VALUES (1), (2)",
    );
    let (run, table) = (["run".to_owned(), scene.pipeline.file()], scene.table("t"));
    let fold = format!("SELECT id FROM ({}) ORDER BY id", fold_query());
    Tailrace::catch_up(&scene.pipeline);
    // Neither writer has seen this, so the cluster must not build on the old rows unchecked.
    scene.session.run("DELETE FROM t WHERE id = 1");
    let mut cluster = Cluster::start(1);
    cluster.apply(&scene.pipeline);
    table.wait_for(&fold, &["2"]);

    scene.session.run("INSERT INTO t VALUES (3)");
    table.wait_for(&fold, &["2", "3"]);
    let before = changes(&table).unwrap();
    Tailrace::command(&run).failed().said(&[TAKEN_OVER, "new data folder"]);
    assert_eq!(changes(&table).unwrap(), before);

    let _successor = Tailrace::run(&scene.pipeline);
    wait::eventually("the cluster's task has stopped", || {
        let tasks = serde_json::json!(cluster.list("tasks")?);
        let has_stopped = tasks[0]["state"] == "failed" && tasks.to_string().contains(TAKEN_OVER);
        if has_stopped { Ok(()) } else { Err(tasks.to_string()) }
    });
    scene
        .session
        .run("INSERT INTO t VALUES (4); DELETE FROM t WHERE id = 4; INSERT INTO t VALUES (5)");
    table.wait_for(&fold, &["2", "3", "5"]);
    table.wait_for("SELECT _cdc.op FROM t WHERE id = 4 ORDER BY _sequence", &["I", "D"]);
}

#[test]
fn a_pipeline_that_starts_at_the_latest_change_in_an_earlier_one_s_tables_does_not_pass_over_the_gap() {
    let mut scene = Scene::new(
        "upsert",
        "CREATE TABLE t (id INT PRIMARY KEY); INSERT INTO t VALUES (1), (2)",
    );
    Tailrace::catch_up(&scene.pipeline);
    scene.session.run("DELETE FROM t WHERE id = 1");
    let _successor = Tailrace::run(&scene.pipeline.clone().start("latest"));
    scene.mirrors("t");
}
