use testbed::kafka::AWS_SECRET;
use testbed::lake::{Gate, Glue, Seaweed};
use testbed::{Tailrace, machine, wait};

use super::{Scene, task_says};

const TABLE: &str = "CREATE TABLE t (id INT PRIMARY KEY, v INT); INSERT INTO t VALUES (1, 1), (2, 2)";

#[test]
fn glue_and_s3_hold_a_mirror() {
    let glue = Glue::start();
    let mut scene = Scene::in_lake(glue.lake.clone(), "upsert", TABLE);
    Tailrace::check(&scene.pipeline).succeeded();
    Tailrace::command(&["run", &scene.pipeline.file()])
        .failed()
        .said(&["--data-dir"]);
    let _tailrace = Tailrace::run(&scene.pipeline);
    scene.mirrors("t");
    scene.step("ALTER TABLE t ADD w INT; UPDATE t SET w = 5 WHERE id = 1; DELETE FROM t WHERE id = 2");
}

#[test]
fn a_rest_catalog_admits_each_kind_of_credential_and_its_refusal_is_explained() {
    for (way_in, key, value) in [
        ("token", "token", "${AWS_SECRET_ACCESS_KEY}"),
        ("oauth2", "client_secret", AWS_SECRET),
        ("sigv4", "sigv4", "glue"),
    ] {
        let (gate, scene) = (
            Gate::start(way_in, &[]),
            Scene::in_lake(Seaweed::shared().lake(), "upsert", TABLE),
        );
        let pipeline = scene.pipeline.clone().set("sink.catalog", "uri", &*gate.uri);
        let wrong = pipeline.clone().set("sink.catalog", key, "wrong");
        Tailrace::check(&wrong).failed().said(&["401", "[sink.catalog]"]);
        let (file, data_dir) = (
            pipeline.set("sink.catalog", key, value).file(),
            machine::scratch("data").display().to_string(),
        );
        let outcome = Tailrace::command(&["run", &file, "--data-dir", &data_dir, "--until-caught-up"]).succeeded();
        assert!(!outcome.stderr.contains(AWS_SECRET));
        scene.mirrors("t");
    }
}

#[test]
fn a_commit_whose_answer_is_lost_false_or_early_stands_once() {
    let faults = ["lost-reply", "false-conflict", "applied-late", "none"];
    let (gate, mut scene) = (
        Gate::start("token", &faults),
        Scene::in_lake(Seaweed::shared().lake(), "append", TABLE),
    );
    let pipeline =
        scene
            .pipeline
            .clone()
            .set("sink.catalog", "uri", &*gate.uri)
            .set("sink.catalog", "token", AWS_SECRET);
    let (mut tailrace, table) = (Tailrace::run(&pipeline), scene.table("t"));
    for count in 2..11 {
        wait::eventually(&format!("the table has {count} rows"), || {
            let rows = table.scan("true")?.len();
            assert!(rows <= count, "a row was repeated");
            if rows == count { Ok(()) } else { Err(rows.to_string()) }
        });
        if count % 3 == 2 {
            tailrace.process.kill();
            tailrace.start_again();
        }
        scene.session.run(&format!("INSERT INTO t VALUES ({count} + 1, 0)"));
    }
    tailrace.admin(&["verify", pipeline.name()]).succeeded();
    assert!(gate.process.log().contains("lost-reply") && gate.process.log().contains("false-conflict"));

    drop(gate);
    scene.session.run("DELETE FROM t");
    task_says(&mut tailrace, "cannot reach the catalog");
}

#[test]
fn a_table_that_a_user_made_keeps_its_rows_and_others_may_rewrite_and_expire_it() {
    let mut scene = Scene::in_lake(Seaweed::shared().lake(), "upsert", &TABLE.replace(" v ", " V "));
    let table = scene.table("t");
    let made = table.change(
        "catalog.create_namespace(name[0])
schema = pyarrow.schema([('note', pyarrow.string()), ('v', pyarrow.int64()), pyarrow.field('id', pyarrow.int64(), False)])
catalog.create_table(name, schema).append(pyarrow.Table.from_pylist([{'note': 'mine', 'v': 0, 'id': 1}], schema))",
    );
    assert_eq!(made, Ok(()));
    let data_dir = machine::scratch("data").display().to_string();
    let mut step = |sql: &str, expected: &[&str]| {
        scene.session.run(sql);
        Tailrace::command(&[
            "run",
            &scene.pipeline.file(),
            "--data-dir",
            &data_dir,
            "--until-caught-up",
        ])
        .succeeded();
        let brief =
            |row: &testbed::lake::Row| format!("{} {}", row["id"].as_str().unwrap(), row["v"].as_str().unwrap());
        let mut rows: Vec<_> = table.scan("true").unwrap().iter().map(brief).collect();
        rows.sort();
        assert_eq!(rows, expected);
    };
    step("DO 0", &["1 0", "1 1", "2 2"]);
    step("UPDATE t SET v = 3 WHERE id = 1", &["1 0", "1 3", "2 2"]);
    let rewritten = table.change(
        "table = catalog.load_table(name)
table.overwrite(table.scan().to_arrow())
old = [it.snapshot_id for it in table.snapshots() if it != table.current_snapshot()]
table.maintenance.expire_snapshots().by_ids(old).commit()",
    );
    assert_eq!(rewritten, Ok(()));
    step("DELETE FROM t WHERE id = 2; UPDATE t SET v = 4", &["1 0", "1 4"]);
}

#[test]
fn rows_of_a_large_file_that_the_store_refused_are_written_again() {
    let mut scene = Scene::new("append", "CREATE TABLE t (id INT PRIMARY KEY, b BLOB)");
    scene.pipeline = scene.pipeline.set("sink", "commit_interval", "1h");
    Tailrace::catch_up(&scene.pipeline);
    let (data, rows) = (scene.table("t").folder().join("data"), testbed::mysql::numbers(7000));
    std::fs::write(&data, "in the folder's way").unwrap();
    scene
        .session
        .run(&format!("INSERT INTO t SELECT n, RANDOM_BYTES(1000) FROM {rows}"));
    let mut tailrace = Tailrace::spawn(&["run", &scene.pipeline.file()]);
    task_says(&mut tailrace, "cannot write");
    std::fs::remove_file(data).unwrap();
    scene
        .table("t")
        .wait_for("SELECT count(*), count(DISTINCT id) FROM t", &["7000 7000"]);
}
