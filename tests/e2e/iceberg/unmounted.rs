//! These tests cover a node that finds another folder at the warehouse's path, as when a mount is missing.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use testbed::{MySql, Tailrace, machine, wait};

use super::{Scene, task_says};

const TABLE: &str = "CREATE TABLE t (id INT PRIMARY KEY); INSERT INTO t VALUES (1)";
const REFUSAL: &str = "is not the folder that this task has been writing to";

/// The warehouse becomes a link, so that it can lead elsewhere in one step. The result is where it leads now.
fn mounted(scene: &Scene) -> PathBuf {
    let disk = machine::scratch("disk");
    fs::remove_dir(&scene.lake.warehouse).unwrap();
    mount(scene, &disk);
    disk
}

fn mount(scene: &Scene, disk: &Path) {
    let link = machine::scratch("link").join("link");
    symlink(disk, &link)
        .and_then(|()| fs::rename(link, &scene.lake.warehouse))
        .unwrap();
}

#[test]
fn a_committer_in_another_folder_keeps_the_plans_that_wait() {
    let (mut scene, obstacle) = (
        Scene::new("append", TABLE),
        machine::scratch("manifests").join("in-the-way"),
    );
    let disk = mounted(&scene);
    // No manifest can be written, so the plan waits.
    fs::write(&obstacle, "").unwrap();
    scene.pipeline = scene
        .pipeline
        .set("sink.properties", "write.metadata.path", obstacle.display().to_string());
    let mut tailrace = Tailrace::run(&scene.pipeline);
    tailrace.logged("a commit will be tried again");
    tailrace.process.kill();
    fs::remove_file(obstacle).unwrap();

    mount(&scene, &machine::scratch("empty"));
    tailrace.start_again();
    tailrace.logged("a node wrote to another warehouse");
    mount(&scene, &disk);
    scene.table("t").wait_for("SELECT id FROM t", &["1"]);
}

#[test]
fn a_task_in_another_folder_waits_and_its_own_folder_misses_nothing() {
    let mut scene = Scene::new("upsert", TABLE);
    let disk = mounted(&scene);
    let mut tailrace = Tailrace::run(&scene.pipeline);
    scene.mirrors("t");

    mount(&scene, &machine::scratch("empty"));
    scene.session.run("TRUNCATE t");
    task_says(&mut tailrace, REFUSAL);
    tailrace.process.kill();
    scene.session.run("INSERT INTO t VALUES (2)");
    tailrace.start_again();
    task_says(&mut tailrace, REFUSAL);
    mount(&scene, &disk);
    scene.mirrors("t");
}

#[test]
fn a_new_shard_does_not_adopt_another_folder_than_the_others_have() {
    let scene = Scene::new("upsert", TABLE);
    let (disk, empty, data_dir) = (mounted(&scene), machine::scratch("empty"), machine::scratch("data"));
    let run = |file: String| {
        [
            "run".to_owned(),
            file,
            "--data-dir".into(),
            data_dir.display().to_string(),
        ]
    };
    Tailrace::command(&[&run(scene.pipeline.file())[..], &["--until-caught-up".into()]].concat()).succeeded();

    mount(&scene, &empty);
    let grown = scene.pipeline.clone().shard("added", &[MySql::shared().address()]);
    let mut tailrace = Tailrace::spawn(&run(grown.file()));
    wait::until("both tasks refuse the folder", || {
        let tasks = tailrace.admin(&["tasks", "--json"]).succeeded().json();
        tasks
            .as_array()
            .unwrap()
            .iter()
            .filter(|task| task.to_string().contains(REFUSAL))
            .count()
            == 2
    });
    assert!(!empty.join(&scene.database).exists());
    mount(&scene, &disk);
    scene
        .table("t")
        .wait_for("SELECT count(DISTINCT _shard) FROM t", &["2"]);
}

#[test]
fn a_task_goes_on_in_a_folder_that_is_given_the_id_which_it_names() {
    let mut scene = Scene::new("append", TABLE);
    let mut tailrace = Tailrace::run(&scene.pipeline);
    scene.table("t").wait_for("SELECT id FROM t", &["1"]);
    tailrace.stop();
    let id_file = Path::new(&scene.lake.warehouse).join(".tailrace-id");
    fs::remove_file(&id_file).unwrap();

    scene.session.run("INSERT INTO t VALUES (2)");
    tailrace.start_again();
    let said = task_says(&mut tailrace, REFUSAL);
    let id = said
        .split_once(" to its file .tailrace-id")
        .unwrap()
        .0
        .rsplit(' ')
        .next()
        .unwrap();
    machine::write(&id_file, format!("\u{feff}{id}\r\n"));
    scene.table("t").wait_for("SELECT id FROM t ORDER BY id", &["1", "2"]);
}

#[test]
fn a_warehouse_that_is_deleted_with_its_data_folder_is_filled_anew() {
    let mut scene = Scene::new("append", TABLE);
    Tailrace::catch_up(&scene.pipeline);
    fs::remove_dir_all(&scene.lake.warehouse).unwrap();
    scene.session.run("INSERT INTO t VALUES (2)");
    Tailrace::catch_up(&scene.pipeline);
    scene.table("t").wait_for("SELECT id FROM t ORDER BY id", &["1", "2"]);
}
