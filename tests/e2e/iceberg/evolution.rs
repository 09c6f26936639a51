use testbed::lake::Lake;
use testbed::machine::unique;
use testbed::{MySql, Pipeline, Tailrace};

use super::{Scene, fold_query, task_says};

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
    assert_eq!(
        tailrace.process.log().matches("copied table").count(),
        1,
        "none of that needs a second copy"
    );
    scene.step("UPDATE t SET n = 7 WHERE id = 1; ALTER TABLE t ADD a INT, MODIFY d DECIMAL(14,2), ADD tier INT NOT NULL DEFAULT 3");
    scene.table("t").wait_for_columns(&[
        "id: long",
        "b: int",
        "d: decimal(14, 2)",
        "n: int",
        "a: int",
        "tier: int",
    ]);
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
        scene.table("t").metadata()["properties"]["schema.name-mapping.default"]
            .as_str()
            .unwrap()
            .contains("tier")
    );

    scene.step("ALTER TABLE t DROP n; ALTER TABLE t ADD n INT");
    scene.step(
        "CREATE TABLE _t_gho LIKE t; ALTER TABLE _t_gho ADD g INT DEFAULT 8; INSERT INTO _t_gho SELECT *, 8 FROM t;
         RENAME TABLE t TO _t_del, _t_gho TO t",
    );
    tailrace.admin(&["verify", scene.pipeline.name()]).succeeded();
}

#[test]
fn a_mirror_takes_each_schema_with_no_row_to_carry_it() {
    let mut scene = Scene::new(
        "upsert",
        "CREATE TABLE t (id INT PRIMARY KEY, a INT, card INT); INSERT INTO t VALUES (1, 1, 4242)",
    );
    let _tailrace = Tailrace::run(&scene.pipeline);
    scene.mirrors("t");
    scene
        .session
        .run("ALTER TABLE t DROP card, RENAME COLUMN a TO b; CREATE TABLE bare (id BIGINT PRIMARY KEY)");
    scene.table("t").wait_for_columns(&["id: int", "b: int"]);
    scene.table("bare").wait_for_columns(&["id: long"]);
    scene.table("bare").wait_for("SELECT count(*) FROM t", &["0"]);

    scene
        .session
        .run("ALTER TABLE t ADD n INT; UPDATE t SET n = 5; ALTER TABLE t DROP b, RENAME COLUMN n TO b");
    scene
        .table("t")
        .wait_for("SELECT * EXCLUDE (_shard, _sequence) FROM t", &["1 5"]);
    assert_eq!(
        scene.table("t").summaries().len(),
        2,
        "only the copy and the update wrote rows"
    );
}

#[test]
fn a_mirror_rebuilds_each_column_whose_type_iceberg_cannot_promote() {
    let mut scene = Scene::new(
        "upsert",
        "CREATE TABLE t (id INT UNSIGNED PRIMARY KEY, c DECIMAL(12,2), u INT UNSIGNED, d DECIMAL(14,2), day INT);
         INSERT INTO t VALUES (1, 1.50, 7, 1.25, 20240229), (2, NULL, 8, 2, NULL), (3, 3, 9, 3, NULL)",
    );
    let mut tailrace = Tailrace::run(&scene.pipeline);
    scene.mirrors("t");
    scene.step("ALTER TABLE t MODIFY u BIGINT UNSIGNED");
    scene.step("ALTER TABLE t MODIFY c INT, MODIFY d DECIMAL(14,5), MODIFY day DATE");
    scene
        .table("t")
        .wait_for("SELECT c, day FROM t WHERE id = 1", &["2 2024-02-29"]);

    scene
        .session
        .run("ALTER TABLE t MODIFY id BIGINT UNSIGNED; UPDATE t SET c = 9 WHERE id = 2");
    tailrace.process.kill();
    tailrace.start_again();
    scene.step("DELETE FROM t WHERE id = 3; INSERT INTO t (id, u) VALUES (~0, ~0)");
    let columns = [
        "id: decimal(20, 0)",
        "c: int",
        "u: decimal(20, 0)",
        "d: decimal(14, 5)",
        "day: date",
    ];
    scene.table("t").wait_for_columns(&columns);
    tailrace.admin(&["verify", scene.pipeline.name()]).succeeded();
}

#[test]
fn a_partition_column_that_cannot_be_promoted_parks_one_table_until_it_is_resumed() {
    let mut scene = Scene::new(
        "upsert",
        "CREATE TABLE t (id INT PRIMARY KEY); CREATE TABLE p (id INT PRIMARY KEY, d DECIMAL(14,2)); INSERT INTO p VALUES (1, 1.25)",
    );
    scene.pipeline = scene
        .pipeline
        .with("[[sink.tables]]\nname = '*.p'\npartition_by = ['d']");
    let mut tailrace = Tailrace::run(&scene.pipeline);
    scene.mirrors("p");
    scene.step("ALTER TABLE p MODIFY d DECIMAL(14,5); INSERT INTO p VALUES (2, 0.00001); INSERT INTO t VALUES (1)");
    let said = task_says(&mut tailrace, "p is parked: column d needs decimal(14, 5)");
    assert!(
        said.contains(&format!("tailrace copy {} {}.p", scene.pipeline.name(), scene.database)),
        "{said}"
    );
    tailrace.stop();
    tailrace.start_again();
    scene.step("UPDATE p SET d = 7; INSERT INTO t VALUES (2)");
    tailrace.wait_for_metric("tailrace_parked_tables", &[], |count| count == 1.0);
    scene.table("p").wait_for("SELECT id, d FROM t", &["1 1.25"]);

    std::fs::remove_dir_all(scene.table("p").folder()).unwrap();
    tailrace
        .admin(&["copy", scene.pipeline.name(), &format!("{}.p", scene.database)])
        .succeeded();
    scene.mirrors("p");
    tailrace.wait_for_metric("tailrace_parked_tables", &[], |count| count == 0.0);
}

#[test]
fn columns_with_the_names_of_tailrace_s_own_fields_arrive() {
    let table = "CREATE TABLE t (id INT PRIMARY KEY, _source TEXT, _shard INT, _Sequence TEXT, _cdc INT);
                 INSERT INTO t VALUES (9, 'gone', 0, '', 0)";
    for (mode, is_routed, query) in [
        (
            "upsert",
            false,
            "SELECT _source, _shard_, _Sequence_, _cdc, _shard FROM t".to_owned(),
        ),
        (
            "upsert",
            true,
            "SELECT _source_, _shard_, _Sequence_, _cdc, _shard FROM t".to_owned(),
        ),
        (
            "append",
            false,
            format!(
                "SELECT _source, _shard_, _Sequence_, _cdc_, _shard FROM ({})",
                fold_query()
            ),
        ),
    ] {
        let mut scene = Scene::new(mode, table);
        if is_routed {
            scene.pipeline = scene.pipeline.set("sink", "table", "{database}.{table}");
        }
        Tailrace::catch_up(&scene.pipeline);
        scene
            .session
            .run("TRUNCATE t; INSERT INTO t VALUES (1, 'web', 2, 'x', 3); UPDATE t SET _source = 'app'");
        let mut tailrace = Tailrace::spawn(&["run", &scene.pipeline.file()]);
        scene.table("t").wait_for(&query, &["app 2 x 3 s1"]);
        tailrace.admin(&["verify", scene.pipeline.name()]).succeeded();
    }
}

#[test]
fn shards_that_change_their_key_within_one_commit_keep_their_newest_rows() {
    let (shards, database, lake) = (MySql::shared_pair(), unique("lake"), Lake::folder());
    let mut sessions = shards.map(|shard| shard.create_database(&database));
    sessions
        .iter_mut()
        .for_each(|it| it.run("CREATE TABLE t (a INT NOT NULL, b INT NOT NULL, v INT, UNIQUE (a))"));
    let pipeline = lake
        .take(Pipeline::new(&unique("p"), &database).from(&shards), "upsert")
        .set("sink", "commit_interval", "1h");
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
