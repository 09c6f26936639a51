use testbed::lake::{Lake, source_rows};
use testbed::machine::unique;
use testbed::{MySql, Pipeline, Tailrace, wait};

use super::{Scene, task_says};

#[test]
fn columns_are_added_renamed_widened_and_dropped() {
    let mut scene = Scene::new(
        "upsert",
        "CREATE TABLE t (id INT PRIMARY KEY, a INT, d DECIMAL(9,2), x INT); INSERT INTO t VALUES (1, 1, 1.5, 9)",
    );
    let mut tailrace = Tailrace::run(&scene.pipeline);
    scene.mirrors("t");
    scene.step(
        "ALTER TABLE t MODIFY id BIGINT, DROP x, RENAME COLUMN a TO b; ALTER TABLE t ADD n INT;
         INSERT INTO t VALUES (1 << 40, 2, 2.5, 2)",
    );
    assert_eq!(tailrace.process.log().matches("copied table").count(), 1, "none of that needs a second copy");
    scene.step("UPDATE t SET n = 7 WHERE id = 1; ALTER TABLE t ADD a INT, MODIFY d DECIMAL(14,2), ADD tier INT NOT NULL DEFAULT 3");
    let expected = [
        "1 id: long",
        "2 b: int",
        "3 d: decimal(14, 2)",
        "7 n: int",
        "8 a: int",
        "9 tier: int",
        "5 _shard: string",
        "6 _sequence: long",
    ];
    assert_eq!(scene.table("t").fields(), expected);
    assert!(
        scene.table("t").metadata()["properties"]["schema.name-mapping.default"].as_str().unwrap().contains("tier")
    );

    scene.step("ALTER TABLE t DROP n; ALTER TABLE t ADD n INT");
    scene.step(
        "CREATE TABLE _t_gho LIKE t; ALTER TABLE _t_gho ADD g INT DEFAULT 8; INSERT INTO _t_gho SELECT *, 8 FROM t;
         RENAME TABLE t TO _t_del, _t_gho TO t",
    );
    tailrace.admin(&["verify", scene.pipeline.name()]).succeeded();
}

#[test]
fn a_shard_that_is_behind_in_a_migration_writes_to_the_right_fields() {
    let (shards, database, lake) = (MySql::shared_pair(), unique("lake"), Lake::folder());
    let mut sessions = shards.map(|shard| shard.create_database(&database));
    sessions
        .iter_mut()
        .for_each(|it| it.run("CREATE TABLE t (id INT PRIMARY KEY, a INT); INSERT INTO t VALUES (1, 10)"));
    let pipeline = lake.take(Pipeline::new(&unique("p"), &database).from(&shards), "append");
    let migration = "ALTER TABLE t RENAME COLUMN a TO b, ADD a INT";
    // Each step is a new process, so nothing rests on memory.
    for (shard, sql) in [
        (0, "DO 0"),
        (0, migration),
        (0, "INSERT INTO t VALUES (2, 20, 21)"),
        (1, "INSERT INTO t VALUES (3, 30)"),
        (1, migration),
        (1, "INSERT INTO t VALUES (4, 40, 41)"),
    ] {
        sessions[shard].run(sql);
        Tailrace::catch_up(&pipeline);
    }
    let expected = ["1 10 NULL", "1 10 NULL", "2 20 21", "3 30 NULL", "4 40 41"];
    lake.table(&database, "t").wait_for("SELECT id, b, a FROM t ORDER BY id", &expected);
}

#[test]
fn a_change_that_iceberg_cannot_hold_parks_one_table_until_it_is_resumed() {
    let mut scene = Scene::new(
        "upsert",
        "CREATE TABLE t (id INT PRIMARY KEY); CREATE TABLE p (id INT PRIMARY KEY, d DECIMAL(14,2)); INSERT INTO p VALUES (1, 1.25)",
    );
    let mut tailrace = Tailrace::run(&scene.pipeline);
    scene.mirrors("p");
    scene.step("ALTER TABLE p MODIFY d DECIMAL(14,5); INSERT INTO p VALUES (2, 0.00001); INSERT INTO t VALUES (1)");
    let said = task_says(&mut tailrace, "p is parked: column d needs decimal(14, 5)");
    assert!(said.contains(&format!("tailrace copy {} {}.p", scene.pipeline.name(), scene.database)), "{said}");
    tailrace.stop();
    tailrace.start_again();
    scene.step("UPDATE p SET d = 7; INSERT INTO t VALUES (2)");
    tailrace.wait_for_metric("tailrace_parked_tables", &[], |count| count == 1.0);
    scene.table("p").wait_for("SELECT id, d FROM t", &["1 1.25"]);

    std::fs::remove_dir_all(scene.table("p").folder()).unwrap();
    tailrace.admin(&["copy", scene.pipeline.name(), &format!("{}.p", scene.database)]).succeeded();
    scene.mirrors("p");
    tailrace.wait_for_metric("tailrace_parked_tables", &[], |count| count == 0.0);
}

#[test]
fn a_column_that_is_replaced_by_a_backfilled_one_is_right_on_every_shard() {
    let (shards, database, lake) = (MySql::shared_pair(), unique("lake"), Lake::folder());
    let mut sessions = shards.map(|shard| shard.create_database(&database));
    sessions
        .iter_mut()
        .for_each(|it| it.run("CREATE TABLE t (id INT PRIMARY KEY, a INT); INSERT INTO t VALUES (1, 1)"));
    let pipeline = lake.take(Pipeline::new(&unique("p"), &database).from(&shards), "upsert");
    let (_tailrace, table) = (Tailrace::run(&pipeline), lake.table(&database, "t"));
    table.wait_until_mirrors(&shards);
    for shard in [0, 1, 0, 1] {
        sessions[shard].run(
            "ALTER TABLE t ADD n INT; UPDATE t SET n = a * 10; ALTER TABLE t DROP a, RENAME COLUMN n TO a;
             INSERT INTO t SELECT MAX(id) + 1, 5 FROM t",
        );
        // The other shard's values went with the field that this one dropped, until it has migrated too.
        let rows = source_rows(&shards[..=shard], &database, "t");
        let migrated = format!("SELECT * FROM t WHERE _shard <= 's{}'", shard + 1);
        wait::eventually("the migrated shards are right", || table.equals(&rows, &migrated));
    }
}

#[test]
fn shards_that_change_their_key_within_one_commit_keep_their_newest_rows() {
    let (shards, database, lake) = (MySql::shared_pair(), unique("lake"), Lake::folder());
    let mut sessions = shards.map(|shard| shard.create_database(&database));
    sessions.iter_mut().for_each(|it| it.run("CREATE TABLE t (a INT NOT NULL, b INT NOT NULL, v INT, UNIQUE (a))"));
    let pipeline =
        lake.take(Pipeline::new(&unique("p"), &database).from(&shards), "upsert").set("sink", "commit_interval", "1h");
    Tailrace::catch_up(&pipeline);
    let mut tailrace = Tailrace::spawn(&["run", &pipeline.file()]);
    task_says(&mut tailrace, "\"running\"");
    let migration = "ALTER TABLE t ADD PRIMARY KEY (b)";
    sessions[0].run(&format!("{migration}; INSERT INTO t VALUES (1, 1, 1)"));
    tailrace.wait_for_metric("tailrace_rows_in_total", &[("shard", "s1")], |rows| rows == 1.0);
    sessions[1].run(&format!(
        "INSERT INTO t VALUES (1, 1, 1), (2, 2, 2); {migration}; UPDATE t SET v = 9; DELETE FROM t WHERE a = 2"
    ));
    tailrace.wait_for_metric("tailrace_rows_in_total", &[("shard", "s2")], |rows| rows == 5.0);
    tailrace.stop();
    lake.table(&database, "t").wait_until_mirrors(&shards);
}
