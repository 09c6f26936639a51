//! These tests cover an Iceberg table that is dropped or replaced behind the pipeline's back.

use testbed::lake::{Lake, Seaweed};
use testbed::{Tailrace, wait};

use super::{Fleet, Scene, changes, task_says};

const TABLES: &str = "CREATE TABLE t (id INT PRIMARY KEY); INSERT INTO t VALUES (1), (2);
                      CREATE TABLE other LIKE t; INSERT INTO other VALUES (1)";
const ABSENT: &str = "the catalog does not show Iceberg table";

#[test]
fn a_table_that_is_dropped_under_a_running_pipeline_is_diverged_until_its_next_change_repairs_it() {
    for (lake, mode) in [(Lake::folder(), "append"), (Seaweed::shared().lake(), "upsert")] {
        let mut scene = Scene::in_lake(lake, mode, TABLES);
        let mut tailrace = Tailrace::run(&scene.pipeline);
        scene.mirrors("t");
        scene.mirrors("other");
        scene.table("t").drop_table();
        task_says(&mut tailrace, ABSENT);
        tailrace.admin(&["status"]).failed();

        scene.step("INSERT INTO t VALUES (3)");
        wait::until("the table streams", || tailrace.admin(&["status"]).status.success());
        assert_eq!(
            scene.table("other").summaries().len(),
            1,
            "the other table is left alone"
        );
    }
}

#[test]
fn a_table_that_is_lost_while_the_pipeline_is_stopped_gets_the_rows_of_every_shard_again() {
    let mut fleet = Fleet::new("upsert", TABLES);
    Tailrace::catch_up(&fleet.pipeline);
    fleet.table("t").drop_table();
    let outcome = Tailrace::try_catch_up(&fleet.pipeline).said(&[ABSENT]);
    assert_eq!(outcome.status.code(), Some(4));

    // The second shard stays quiet, and finds the table that the first one makes.
    let mut tailrace = Tailrace::spawn(&["run", &fleet.pipeline.file()]);
    task_says(&mut tailrace, ABSENT);
    fleet.sessions[0].run("INSERT INTO t VALUES (3)");
    fleet.table("t").wait_until_mirrors(&fleet.shards);
    tailrace.stop();

    fleet.table("other").drop_table();
    let without = fleet
        .pipeline
        .clone()
        .set("source", "exclude_tables", [format!("{}.other", fleet.database)]);
    Tailrace::catch_up(&without);
}

#[test]
fn a_table_that_its_owner_makes_again_or_that_a_new_route_names_is_filled() {
    let scene = Scene::in_lake(Seaweed::shared().lake(), "append", TABLES);
    let pipeline = scene
        .pipeline
        .clone()
        .set("source", "tables", [format!("{}.t", scene.database)]);
    let data_dir = testbed::machine::scratch("data").display().to_string();
    let catch_up = |file: String| Tailrace::command(&["run", &file, "--data-dir", &data_dir, "--until-caught-up"]);
    catch_up(pipeline.file()).succeeded();
    scene.table("t").drop_table();
    let made = scene
        .table("t")
        .change("catalog.create_table(name, pyarrow.schema([('id', pyarrow.int64())]))");
    assert_eq!(made, Ok(()));
    catch_up(pipeline.file()).succeeded();
    assert_eq!(changes(&scene.table("t")).unwrap(), ["I 1", "I 2"]);

    catch_up(
        pipeline
            .set("sink", "table", format!("{}.moved", scene.database))
            .file(),
    )
    .succeeded();
    assert_eq!(changes(&scene.table("moved")).unwrap(), ["I 1", "I 2"]);
}

#[test]
fn files_wait_for_a_dropped_table_until_the_operator_gives_it_up() {
    let mut lake = Seaweed::shared().lake();
    let proxy = lake.proxy_catalog();
    let mut scene = Scene::in_lake(lake, "append", TABLES);
    let (mut tailrace, name) = (Tailrace::run(&scene.pipeline), format!("{}.t", scene.database));
    scene.mirrors("t");
    proxy.answer(serde_json::json!({"status": 403, "only": "add-snapshot"}));
    scene.session.run("INSERT INTO t VALUES (3)");
    tailrace.logged("is held back");
    scene.table("t").drop_table();
    proxy.tell_the_truth();
    task_says(&mut tailrace, ABSENT);
    scene.session.run("INSERT INTO other VALUES (2)");
    scene.mirrors("other");

    tailrace.admin(&["accept", scene.pipeline.name(), &name]).succeeded();
    tailrace.logged("is gone, as the operator has agreed");
    wait::until("no table is diverged", || tailrace.admin(&["status"]).status.success());
}
