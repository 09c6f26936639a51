//! These tests cover what only a repair or a cascade can bring to a table.

use testbed::lake::Lake;
use testbed::machine::unique;
use testbed::mysql::numbers;
use testbed::{MySql, Pipeline, Tailrace};

use super::{Scene, fold_query};

#[test]
fn a_swap_sends_only_what_differs_to_a_log_and_to_routed_mirrors() {
    let rows = format!(
        "INSERT INTO t SELECT n, IF(n % 2, 'odd', 'even'), POINT(n, 1) FROM {}",
        numbers(20_000)
    );
    let mut scene = Scene::new(
        "append",
        &format!("CREATE TABLE t (id INT PRIMARY KEY, kind TEXT, at POINT); {rows}"),
    );
    let (mirrors, name) = (Lake::folder(), unique("p"));
    let routed = Pipeline::new(&name, &scene.database).from(&[MySql::shared()]);
    let routed = mirrors
        .take(routed, "upsert")
        .with("[[sink.routes]]\nfield = 'kind'\ntable = 'by.{value}'");
    // A repair must not wait for an interval to end.
    let pipelines = [scene.pipeline.clone(), routed].map(|it| it.set("sink", "commit_interval", "1h"));
    let pipelines = pipelines.map(|it| it.set("source", "tables", [format!("{}.t", scene.database)]));
    pipelines.iter().for_each(|pipeline| drop(Tailrace::catch_up(pipeline)));
    scene.session.run(
        "CREATE TABLE other LIKE t; INSERT INTO other SELECT * FROM t WHERE id NOT IN (3, 19998);
         UPDATE other SET kind = 'odd' WHERE id = 4; RENAME TABLE t TO former, other TO t",
    );
    pipelines.iter().for_each(|pipeline| drop(Tailrace::catch_up(pipeline)));

    let sent = "SELECT _cdc.op, id, _cdc.key.id AS key, kind, \"at\" IS NOT NULL AS placed
                FROM (SELECT * FROM t ORDER BY _sequence OFFSET 20000) ORDER BY id";
    scene
        .table("t")
        .wait_for(sent, &["D 3 3 odd 1", "I 4 4 odd 1", "D 19998 19998 even 1"]);
    scene
        .table("t")
        .wait_for(&format!("SELECT count(*) FROM ({})", fold_query()), &["19998"]);
    for kind in ["odd", "even"] {
        let expected = scene
            .session
            .rows(&format!("SELECT COUNT(*), SUM(id) FROM t WHERE kind = '{kind}'"));
        mirrors
            .table("by", kind)
            .wait_for("SELECT count(*), sum(id) FROM t", &[&expected[0].join(" ")]);
    }
}

#[test]
fn a_cascade_reaches_a_mirror_and_leaves_its_schema_alone() {
    let mut scene = Scene::new(
        "upsert",
        "CREATE TABLE parent (id INT PRIMARY KEY); INSERT INTO parent VALUES (1), (2);
         CREATE TABLE t (id INT PRIMARY KEY, parent INT NOT NULL, FOREIGN KEY (parent) REFERENCES parent (id) ON DELETE CASCADE);
         INSERT INTO t VALUES (1, 1), (2, 2)",
    );
    Tailrace::catch_up(&scene.pipeline);
    scene
        .table("t")
        .edit_metadata(|metadata| metadata["schemas"][0]["fields"][1]["required"] = true.into());
    let (schema, _tailrace) = (
        scene.table("t").schema(),
        Tailrace::spawn(&["run", &scene.pipeline.file()]),
    );
    // The first fills the index of children, and the second is found in it.
    scene.step("DELETE FROM parent WHERE id = 1");
    scene.step("DELETE FROM parent WHERE id = 2");
    assert_eq!(scene.table("t").schema(), schema);
}

#[test]
fn a_log_without_a_key_is_verified_as_a_multiset() {
    let mut scene = Scene::new(
        "append",
        "CREATE TABLE t (n INT); INSERT INTO t VALUES (1), (1), (2), (2)",
    );
    let mut tailrace = Tailrace::run(&scene.pipeline);
    scene.table("t").wait_for("SELECT count(*) FROM t", &["4"]);
    scene
        .session
        .run("UPDATE t SET n = 3 WHERE n = 1 LIMIT 1; DELETE FROM t WHERE n = 2 LIMIT 1");
    scene.table("t").wait_for(
        "SELECT _cdc.op, n FROM t ORDER BY _sequence OFFSET 4",
        &["D 1", "U 3", "D 2"],
    );
    tailrace.admin(&["verify", scene.pipeline.name()]).succeeded();
    scene.session.run("SET sql_log_bin = 0; INSERT INTO t VALUES (2)");
    tailrace
        .admin(&["verify", scene.pipeline.name()])
        .failed()
        .said(&["missing"]);
}
