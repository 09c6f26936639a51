//! The rows that foreign keys change reach the sink, though the server does not log them.

use rdkafka::producer::{BaseProducer, Producer};
use testbed::lake::Lake;
use testbed::machine::unique;
use testbed::mysql::{Session, numbers};
use testbed::{Kafka, MySql, Pipeline, Tailrace, wait};

use crate::folding::{assert_equal, wait_for_state, wait_until_equal};
use crate::scene::briefs;

/// `link` is not captured, `tag` has the parent's key within its own, and `node` refers to itself.
const TABLES: &str = "
    CREATE TABLE parent (id INT PRIMARY KEY, name VARCHAR(20) COLLATE utf8mb4_general_ci UNIQUE) CHARSET utf8mb4;
    CREATE TABLE child (id INT PRIMARY KEY, parent INT, v INT NOT NULL DEFAULT 1,
        FOREIGN KEY (parent) REFERENCES parent (id) ON DELETE CASCADE ON UPDATE CASCADE);
    CREATE TABLE link (id INT PRIMARY KEY, child INT, FOREIGN KEY (child) REFERENCES child (id) ON DELETE CASCADE);
    CREATE TABLE leaf (id INT PRIMARY KEY, link INT, FOREIGN KEY (link) REFERENCES link (id) ON DELETE SET NULL);
    CREATE TABLE tag (name VARCHAR(20) COLLATE utf8mb4_general_ci, id INT, PRIMARY KEY (name, id),
        FOREIGN KEY (name) REFERENCES parent (name) ON DELETE CASCADE ON UPDATE CASCADE) CHARSET utf8mb4;
    CREATE TABLE node (id INT PRIMARY KEY, up INT, FOREIGN KEY (up) REFERENCES node (id) ON DELETE CASCADE);";
const ROWS: &str = "
    INSERT INTO parent VALUES (1, 'Zoë'), (2, 'ann'), (3, 'bob'), (4, 'cy'), (5, 'di');
    INSERT INTO child (id, parent) VALUES (10, 1), (11, 1), (20, 2), (30, 3), (40, 4), (50, 5);
    INSERT INTO link VALUES (100, 10), (200, 20), (300, 30); INSERT INTO leaf VALUES (1, 100), (2, 200), (3, 300);
    INSERT INTO tag VALUES ('ZOE ', 1), ('ann', 2), ('Bob', 3);
    INSERT INTO node VALUES (1, NULL), (2, 1), (3, 2), (4, 3), (5, NULL)";
const CHANGES: &str = "
    DELETE FROM parent WHERE id = 1; UPDATE parent SET id = 22, name = 'anne' WHERE id = 2;
    BEGIN; UPDATE parent SET id = 33 WHERE id = 3; DELETE FROM parent WHERE id = 33;
    INSERT INTO child (id, parent) VALUES (30, 22); COMMIT;
    DELETE FROM node WHERE id = 1;
    SET foreign_key_checks = 0; DELETE FROM parent WHERE id = 4; SET foreign_key_checks = 1";
const CAPTURED: [(&str, &str); 4] = [
    ("child", "id, parent"),
    ("leaf", "id, link"),
    ("tag", "name, id"),
    ("node", "id, up"),
];

fn family(mysql: &MySql, sql: &str) -> (Session, Pipeline) {
    let database = unique("family");
    let mut session = mysql.create_database(&database);
    session.run(sql);
    let pipeline = Pipeline::new(&unique("p"), &database).from(&[mysql]);
    (
        session,
        pipeline.set(
            "source",
            "exclude_tables",
            [format!("{database}.link"), format!("{database}.parent")],
        ),
    )
}

fn wait_for_all(pipeline: &Pipeline, session: &mut Session) {
    CAPTURED
        .iter()
        .for_each(|(table, columns)| wait_until_equal(pipeline, session, table, columns));
}

#[test]
fn cascades_reach_kafka_at_any_depth_with_no_pass_over_a_table() {
    for mysql in [MySql::shared_hiding_cascades(), MySql::shared_mariadb()] {
        let (mut session, pipeline) = family(mysql, &format!("{TABLES} {ROWS}"));
        let pipeline = pipeline.to(Kafka::shared());
        let mut tailrace = Tailrace::run(&pipeline);
        wait_for_all(&pipeline, &mut session);
        wait_for_state(&mut tailrace, "tag", "streaming");
        tailrace.logged("indexed table");

        session.run("CREATE TABLE IF NOT EXISTS child (id INT PRIMARY KEY)");
        session.run(CHANGES);
        wait_for_all(&pipeline, &mut session);
        let mut sent = briefs(Kafka::shared(), &pipeline.topic("child")).split_off(6);
        sent.sort();
        assert_eq!(sent, ["c30", "d10", "d11", "r20"]);
        assert!(!tailrace.process.log().contains("repairing table"));
    }
}

#[test]
fn cascades_that_the_index_does_not_cover_cause_one_repair_which_fills_it() {
    let (mut session, pipeline) = family(MySql::shared_hiding_cascades(), &format!("{TABLES} {ROWS}"));
    let pipeline = pipeline.to(Kafka::shared());
    Tailrace::catch_up(&pipeline);
    session.run(CHANGES);
    let mut tailrace = Tailrace::run(&pipeline);
    wait_for_all(&pipeline, &mut session);
    CAPTURED
        .iter()
        .for_each(|(table, _)| drop(wait_for_state(&mut tailrace, table, "streaming")));

    session.run("DELETE FROM parent WHERE id = 22");
    wait_for_all(&pipeline, &mut session);
    let repairs = format!("repaired table {}.child", session.database());
    assert_eq!(tailrace.process.log().matches(&repairs).count(), 1);
}

#[test]
fn tables_made_while_the_task_runs_cascade_into_a_mirror() {
    let (mut session, pipeline) = family(MySql::shared(), "CREATE TABLE first (id INT PRIMARY KEY)");
    let (lake, database) = (Lake::folder(), session.database());
    let mut tailrace = Tailrace::run(&lake.take(pipeline, "upsert"));
    tailrace.logged("copied table");
    session.run(&format!("{TABLES} {ROWS}"));
    lake.table(&database, "node").wait_until_mirrors(&[MySql::shared()]);
    session.run(CHANGES);
    for (table, _) in CAPTURED {
        lake.table(&database, table).wait_until_mirrors(&[MySql::shared()]);
    }
    assert!(!tailrace.process.log().contains("repairing table"));
}

#[test]
fn no_cascade_is_lost_to_a_copy_under_way_or_a_kill() {
    let rows = format!(
        "INSERT INTO parent SELECT n, n FROM {0}; INSERT INTO child (id, parent) SELECT n, n FROM {0};
         INSERT INTO link SELECT n, n FROM {0}; INSERT INTO leaf SELECT n, n FROM {0}; INSERT INTO tag SELECT n, n FROM {0}",
        numbers(600)
    );
    let (mut session, pipeline) = family(MySql::shared_hiding_cascades(), &format!("{TABLES} {rows}"));
    let pipeline = pipeline.to(Kafka::shared()).set("source.copy", "chunk_rows", 20);
    let (mut tailrace, mut next) = (Tailrace::run(&pipeline), 0);
    for phrase in ["copied table", "repaired table"] {
        wait::until(phrase, || {
            next += 1;
            let (deleted, moved) = (next * 7 % 601, next * 11 % 601);
            session.run(&format!("DELETE FROM parent WHERE id = {deleted} AND id > 300"));
            session.run(&format!("UPDATE parent SET id = id + 1000 WHERE id = {moved}"));
            tailrace.process.log().contains(phrase)
        });
        session.run(&format!("DELETE FROM parent WHERE id % 50 = {}", next % 50));
        tailrace.process.kill();
        tailrace.start_again();
    }
    tailrace.process.kill();
    Tailrace::catch_up(&pipeline);
    CAPTURED[..3]
        .iter()
        .for_each(|(table, columns)| assert_equal(&pipeline, &mut session, table, columns));
}

#[test]
fn a_repair_ends_though_new_keys_of_parents_keep_moving_rows_past_the_fill() {
    let tables = format!(
        "CREATE TABLE parent (id INT PRIMARY KEY);
         CREATE TABLE line (parent INT, n INT, PRIMARY KEY (parent, n),
            FOREIGN KEY (parent) REFERENCES parent (id) ON DELETE CASCADE ON UPDATE CASCADE);
         CREATE TABLE part (id INT PRIMARY KEY, parent INT, n INT,
            FOREIGN KEY (parent, n) REFERENCES line (parent, n) ON DELETE CASCADE ON UPDATE CASCADE);
         INSERT INTO parent SELECT n FROM {0}; INSERT INTO line SELECT n, 1 FROM {0};
         INSERT INTO part SELECT n, n, 1 FROM {0}",
        numbers(1000)
    );
    let (mut session, pipeline) = family(MySql::shared_hiding_cascades(), &tables);
    let pipeline = pipeline.to(Kafka::shared()).set("source.copy", "chunk_rows", 20);
    Tailrace::catch_up(&pipeline);
    let (mut tailrace, database) = (Tailrace::run(&pipeline), session.database());
    // Each update takes the rows that a fill would read last to the start, which it has passed.
    let mut moves = 0;
    wait::until("both tables are repaired", || {
        moves += 1;
        session.run(&format!("UPDATE parent SET id = -{moves} ORDER BY id DESC LIMIT 1"));
        ["line", "part"].iter().all(|it| {
            tailrace
                .process
                .log()
                .contains(&format!("repaired table {database}.{it}"))
        })
    });
    ["line", "part"]
        .iter()
        .for_each(|table| drop(wait_for_state(&mut tailrace, table, "streaming")));

    let repairs = tailrace.process.log().matches("repairing table").count();
    session.run("DELETE FROM parent WHERE id < 0");
    wait_until_equal(&pipeline, &mut session, "line", "parent, n");
    wait_until_equal(&pipeline, &mut session, "part", "id, parent");
    assert_eq!(tailrace.process.log().matches("repairing table").count(), repairs);
}

#[test]
fn a_child_with_a_custom_key_is_repaired_and_one_with_none_is_diverged_only_once_it_is_hit() {
    let tables = "CREATE TABLE parent (id INT PRIMARY KEY); INSERT INTO parent VALUES (1), (2), (3);
        CREATE TABLE child (id INT PRIMARY KEY, parent INT, v INT, FOREIGN KEY (parent) REFERENCES parent (id) ON DELETE CASCADE);
        CREATE TABLE loose (id INT, parent INT, FOREIGN KEY (parent) REFERENCES parent (id) ON DELETE CASCADE);
        INSERT INTO child VALUES (1, 1, 7), (3, 3, 9); INSERT INTO loose VALUES (2, 2)";
    let (mut session, pipeline) = family(MySql::shared_hiding_cascades(), tables);
    let rule = format!(
        "[[format.keys]]\ntables = [\"{}.child\"]\ncolumns = [\"v\"]",
        session.database()
    );
    let pipeline = pipeline.to(Kafka::shared()).with(&rule);
    let mut tailrace = Tailrace::run(&pipeline);
    tailrace.logged(&format!("copied table {}.loose", session.database()));
    wait_until_equal(&pipeline, &mut session, "child", "id, v");

    session.run("DELETE FROM parent WHERE id = 1");
    wait_until_equal(&pipeline, &mut session, "child", "id, v");
    wait_for_state(&mut tailrace, "loose", "streaming");
    session.run("DELETE FROM parent WHERE id = 2");
    assert!(wait_for_state(&mut tailrace, "loose", "diverged").contains("no key"));
}

#[test]
fn with_manual_repair_a_cascade_sends_nothing_and_its_children_are_diverged() {
    let (mut session, pipeline) = family(MySql::shared_hiding_cascades(), &format!("{TABLES} {ROWS}"));
    let pipeline = pipeline.to(Kafka::shared()).set("", "repair", "manual");
    Tailrace::catch_up(&pipeline);
    session.run("UPDATE parent SET id = 55 WHERE id = 5");
    let mut tailrace = Tailrace::run(&pipeline);
    assert!(wait_for_state(&mut tailrace, "child", "diverged").contains("foreign key"));
    assert_eq!(
        crate::folding::states(&mut tailrace).len(),
        1,
        "an update of the id reaches no other table"
    );
    assert_eq!(briefs(Kafka::shared(), &pipeline.topic("child")).len(), 6);
}

#[test]
fn a_cascade_is_found_though_its_foreign_key_was_dropped_before_the_task_read_that_far() {
    let (mut session, pipeline) = family(MySql::shared(), &format!("{TABLES} {ROWS}"));
    let pipeline = pipeline.to(Kafka::shared());
    Tailrace::catch_up(&pipeline);
    session.run("DELETE FROM parent WHERE id = 3; ALTER TABLE child DROP FOREIGN KEY child_ibfk_1");
    Tailrace::catch_up(&pipeline);
    CAPTURED[..3]
        .iter()
        .for_each(|(table, columns)| assert_equal(&pipeline, &mut session, table, columns));
}

#[test]
fn a_large_cascade_is_whole_though_the_sink_fails_in_the_middle_of_it() {
    let children = format!(
        "INSERT INTO child (id, parent) SELECT n + 1000, 5 FROM {}",
        numbers(400)
    );
    let (mut session, pipeline) = family(MySql::shared(), &format!("{TABLES} {ROWS}; {children}"));
    let pipeline = pipeline.to(Kafka::shared()).set("limits", "rows_per_second", 200);
    let mut tailrace = Tailrace::run(&pipeline);
    wait_for_all(&pipeline, &mut session);
    wait_for_state(&mut tailrace, "tag", "streaming");
    session.run("DELETE FROM parent WHERE id = 5");
    wait::until("the deletes have begun", || {
        briefs(Kafka::shared(), &pipeline.topic("child")).len() > 406
    });
    // A producer with the same id fences the task's, which loses its open transaction and starts again.
    let mut config = Kafka::shared().client_config();
    config.set("transactional.id", format!("tailrace-{}-run", pipeline.name()));
    config
        .create::<BaseProducer>()
        .unwrap()
        .init_transactions(wait::PATIENCE)
        .unwrap();
    wait_for_all(&pipeline, &mut session);
}
