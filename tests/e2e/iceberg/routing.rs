use testbed::Tailrace;

use super::{Scene, task_says};

#[test]
fn a_pattern_merges_tables_whose_keys_and_truncates_stay_apart() {
    let mut scene = Scene::new(
        "upsert",
        "CREATE TABLE orders_1 (id INT PRIMARY KEY, v INT); CREATE TABLE orders_2 LIKE orders_1; CREATE TABLE other LIKE orders_1;
         INSERT INTO orders_1 VALUES (1, 1); INSERT INTO orders_2 VALUES (1, 2); INSERT INTO other VALUES (1, 3), (2, 3)",
    );
    scene.pipeline = scene
        .pipeline
        .with("[[sink.routes]]\nsource = 'lake\\d+\\.(\\w+)_\\d+'\ntable = 'all.${1}'");
    let (mut tailrace, orders) = (Tailrace::run(&scene.pipeline), scene.lake.table("all", "orders"));
    orders.wait_for(
        "SELECT id, v, right(_source, 8) FROM t ORDER BY v",
        &["1 1 orders_1", "1 2 orders_2"],
    );
    task_says(&mut tailrace, "other match no route");
    tailrace.wait_for_metric("tailrace_rows_left_out_total", &[], |count| count == 2.0);
    scene.session.run("TRUNCATE orders_1");
    orders.wait_for("SELECT v FROM t", &["2"]);
    tailrace.admin(&["verify", scene.pipeline.name()]).succeeded();
}

#[test]
fn a_field_s_value_chooses_the_table_and_a_row_follows_it() {
    let mut scene = Scene::new(
        "upsert",
        "CREATE TABLE t (id INT PRIMARY KEY, region VARCHAR(9)); INSERT INTO t VALUES (1, 'EU'), (2, 'us'), (3, NULL)",
    );
    scene.pipeline = (scene
        .pipeline
        .with("[[sink.routes]]\nfield = 'region'\ntable = 'by.{value}'"))
    .with("[[sink.routes]]\nfield = 'region'\nmatches = 'EU|uk'\ntable = 'by.europe'");
    let mut tailrace = Tailrace::run(&scene.pipeline);
    let holds = |lake: &testbed::lake::Lake, expected: [&[&str]; 3]| {
        for (name, ids) in ["eu", "us", "europe"].into_iter().zip(expected) {
            lake.table("by", name).wait_for("SELECT id FROM t ORDER BY id", ids);
        }
    };
    holds(&scene.lake, [&["1"], &["2"], &["1"]]);
    scene
        .session
        .run("UPDATE t SET region = 'us' WHERE id = 1; UPDATE t SET region = 'EU' WHERE id = 3");
    holds(&scene.lake, [&["3"], &["1", "2"], &["3"]]);
    tailrace.stop();
    scene.session.run("TRUNCATE t");
    tailrace.start_again();
    holds(&scene.lake, [&[], &[], &[]]);
}

#[test]
fn a_first_route_parks_a_mirror_and_does_not_double_its_rows() {
    let mut scene = Scene::new(
        "upsert",
        "CREATE TABLE t (id INT PRIMARY KEY, v INT); INSERT INTO t VALUES (1, 1)",
    );
    Tailrace::catch_up(&scene.pipeline);
    scene.session.run("UPDATE t SET v = 2");
    let routed = scene.pipeline.clone().set("sink", "table", "{database}.{table}");
    Tailrace::try_catch_up(&routed).failed().said(&["is parked", "_source"]);
    scene.table("t").wait_for("SELECT v FROM t", &["1"]);
}
