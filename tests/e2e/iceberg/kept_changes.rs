//! A log that cannot take its changes for a while discards none of them.

use std::fs;
use std::path::Path;

use testbed::mysql::numbers;
use testbed::{Tailrace, machine, wait};

use super::{Scene, task_says};

const TABLES: &str = "CREATE TABLE t (id INT PRIMARY KEY); CREATE TABLE log LIKE t; INSERT INTO log VALUES (0)";
const CHANGES: &str = "SELECT _cdc.op, id FROM t ORDER BY _sequence";

/// The row comes and goes, so no repair could make up for its changes.
fn pass_through(id: u32) -> String {
    format!("INSERT INTO log VALUES ({id}); DELETE FROM log WHERE id = {id}; INSERT INTO t VALUES ({id})")
}

/// A link to itself can be neither read nor entered, even by root. The result undoes it.
fn obstruct(path: &Path) -> impl FnOnce() + use<> {
    let (path, aside) = (path.to_owned(), machine::scratch("aside").join("aside"));
    fs::rename(&path, &aside).unwrap();
    std::os::unix::fs::symlink(&path, &path).unwrap();
    move || fs::remove_file(&path).and_then(|()| fs::rename(aside, &path)).unwrap()
}

#[test]
fn a_log_that_another_engine_upgrades_to_format_3_goes_on_with_row_ids() {
    let mut scene = Scene::new("append", TABLES);
    Tailrace::catch_up(&scene.pipeline);
    let log = scene.table("log");
    log.edit_metadata(|it| (it["format-version"], it["next-row-id"]) = (3.into(), 0.into()));
    for sql in [
        pass_through(1),
        "ALTER TABLE log ADD v INT; INSERT INTO log VALUES (2, 7)".into(),
    ] {
        scene.session.run(&sql);
        Tailrace::catch_up(&scene.pipeline);
    }
    log.wait_for(CHANGES, &["I 0", "I 1", "D 1", "I 2"]);
    assert_eq!(log.read_in_java(&["id"]), [["0"], ["1"], ["1"], ["2"]]);
    log.wait_for("SELECT v FROM t WHERE id = 2", &["7"]);
    log.edit_metadata(|it| assert_eq!(it["next-row-id"], 4));
}

#[test]
fn a_log_whose_files_or_metadata_are_refused_gets_every_change_later() {
    let mut scene = Scene::new("append", TABLES);
    Tailrace::catch_up(&scene.pipeline);
    let log = scene.table("log");
    let mend = obstruct(&log.folder().join("data"));
    let mut tailrace = Tailrace::spawn(&["run", &scene.pipeline.file()]);
    scene.step(&pass_through(1));
    task_says(&mut tailrace, "log is parked");
    tailrace.process.kill();
    tailrace.start_again();
    scene.step(&pass_through(2));
    mend();
    log.wait_for(CHANGES, &["I 0", "I 1", "D 1", "I 2", "D 2"]);
    let holding = Path::new(&scene.lake.warehouse).join(".tailrace.held");
    wait::until("the files have left the holding folder", || {
        fs::read_dir(&holding).unwrap().count() == 0
    });

    let mend = obstruct(&log.folder().join("metadata/version-hint.text"));
    scene.step(&pass_through(3));
    // A new process does not know the log's fields, so it must wait.
    tailrace.process.kill();
    tailrace.start_again();
    scene.session.run(&pass_through(4));
    task_says(&mut tailrace, "and discards none");
    mend();
    log.wait_for(
        CHANGES,
        &["I 0", "I 1", "D 1", "I 2", "D 2", "I 3", "D 3", "I 4", "D 4"],
    );
    scene.mirrors("t");
}

#[test]
fn over_a_thousand_files_wait_for_a_log_outside_the_cluster_s_state() {
    let mut scene = Scene::new("append", TABLES);
    scene.pipeline = scene
        .pipeline
        .with("[[sink.tables]]\nname = '*.log'\npartition_by = ['id']");
    Tailrace::catch_up(&scene.pipeline);
    let (log, obstacle) = (scene.table("log"), machine::scratch("manifests").join("in-the-way"));
    fs::write(&obstacle, "").unwrap();
    log.edit_metadata(|it| it["properties"]["write.metadata.path"] = obstacle.display().to_string().into());
    let mut tailrace = Tailrace::spawn(&["run", &scene.pipeline.file()]);
    scene
        .session
        .run(&format!("INSERT INTO log SELECT n + 10 FROM {}", numbers(1001)));
    tailrace.logged("is held back");
    let backup = machine::scratch("backup").join("backup.json");
    wait::until("the cluster's state names a list, and not its files", || {
        let _ = fs::remove_file(&backup);
        tailrace.admin(&["backup", backup.to_str().unwrap()]).succeeded();
        let state = fs::read_to_string(&backup).unwrap();
        state.contains("-waiting-list") && state.matches(".parquet").count() < 10
    });

    scene.step(&pass_through(1));
    tailrace.process.kill();
    fs::remove_file(obstacle).unwrap();
    tailrace.start_again();
    log.wait_for("SELECT count(*), count(DISTINCT id) FROM t", &["1004 1003"]);
    log.wait_for("SELECT _cdc.op FROM t WHERE id = 1 ORDER BY _sequence", &["I", "D"]);
}

#[test]
fn a_waiting_file_that_another_tool_deletes_holds_the_log_back_until_the_operator_gives_it_up() {
    let mut scene = Scene::new("append", TABLES);
    Tailrace::catch_up(&scene.pipeline);
    let (log, obstacle) = (scene.table("log"), machine::scratch("manifests").join("in-the-way"));
    let files = || {
        Vec::from_iter(
            fs::read_dir(log.folder().join("data"))
                .unwrap()
                .map(|it| it.unwrap().path()),
        )
    };
    let committed = files();
    fs::write(&obstacle, "").unwrap();
    log.edit_metadata(|it| it["properties"]["write.metadata.path"] = obstacle.display().to_string().into());
    let mut tailrace = Tailrace::spawn(&["run", &scene.pipeline.file()]);
    scene.step(&pass_through(1));
    tailrace.logged("is held back");
    files()
        .iter()
        .filter(|file| !committed.contains(file))
        .for_each(|file| fs::remove_file(file).unwrap());
    fs::remove_file(obstacle).unwrap();

    scene.step(&pass_through(2));
    task_says(&mut tailrace, "If that file is lost");
    log.wait_for(CHANGES, &["I 0"]);
    tailrace
        .admin(&["accept", scene.pipeline.name(), &format!("{}.log", scene.database)])
        .succeeded();
    log.wait_for(CHANGES, &["I 0", "I 2", "D 2"]);
}
