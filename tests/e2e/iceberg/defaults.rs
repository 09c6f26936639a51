//! In format 3 a new column's default is stored with its field, so the rows that are older than the column stay put.

use testbed::lake::{Content, source_rows};
use testbed::mysql::numbers;
use testbed::{Tailrace, wait};

use super::format_3::files;
use super::{Fleet, Scene};
use crate::scene::wait_until_verified;

const CONSTANTS: [&str; 24] = [
    "TINYINT DEFAULT -7",
    "INT NOT NULL DEFAULT 42",
    "INT NOT NULL",
    "INT UNSIGNED DEFAULT 4294967295",
    "BIGINT DEFAULT -9223372036854775807",
    "BIGINT UNSIGNED DEFAULT 18446744073709551615",
    "BOOLEAN DEFAULT TRUE",
    "BIT(1) DEFAULT 1",
    "FLOAT DEFAULT 1.5",
    "DOUBLE DEFAULT -0.1",
    "DECIMAL(9, 2) DEFAULT 12.5",
    "DECIMAL(30, 10) DEFAULT '-0.25'",
    "VARCHAR(20) DEFAULT 'it''s \"grün\"'",
    "DECIMAL(20, 10) NOT NULL",
    "DECIMAL(20, 10) DEFAULT 0.00000001",
    "VARCHAR(20) NOT NULL DEFAULT ''",
    "VARCHAR(20) NOT NULL",
    "CHAR(3) DEFAULT 'EUR'",
    "ENUM('new', 'paid') DEFAULT 'paid'",
    "DATE DEFAULT '1969-12-31'",
    "DATETIME(6) DEFAULT '2024-02-29 12:34:56.789012'",
    "DATETIME DEFAULT '2024-01-01'",
    "YEAR DEFAULT 2024",
    "INT DEFAULT NULL",
];

/// The stored value may differ from the statement's text, or from row to row.
const OTHERS: [&str; 12] = [
    "TIMESTAMP DEFAULT '2024-06-01 12:00:00'",
    "DATETIME(3) DEFAULT CURRENT_TIMESTAMP(3)",
    "TIME DEFAULT '-01:02:03'",
    "INT DEFAULT 1.6",
    "DECIMAL(4, 1) DEFAULT 0.25",
    "CHAR(5) DEFAULT 'a  '",
    "ENUM('New', 'Paid') DEFAULT 'paid'",
    "SET('a', 'b') DEFAULT 'b,a'",
    "BINARY(3) DEFAULT 'a'",
    "VARBINARY(3) DEFAULT 0xFF00",
    "INT DEFAULT (id * 2)",
    "JSON DEFAULT (JSON_ARRAY())",
];

fn add(prefix: &str, columns: &[&str]) -> String {
    let clause = |(index, column)| format!("ADD {prefix}{index} {column}");
    format!(
        "ALTER TABLE t {}",
        Vec::from_iter(columns.iter().enumerate().map(clause)).join(", ")
    )
}

fn table() -> String {
    format!(
        "SET NAMES utf8mb4, time_zone = '+02:00'; CREATE TABLE t (id INT PRIMARY KEY, b BLOB);
         INSERT INTO t SELECT n, RANDOM_BYTES(500) FROM {}",
        numbers(30)
    )
}

#[test]
fn constant_defaults_send_no_row_and_rewrite_no_file() {
    for mode in ["upsert", "append"] {
        let mut scene = Scene::new(mode, &table()).in_format_3();
        let (mut tailrace, table) = (Tailrace::run(&scene.pipeline), scene.table("t"));
        scene.mirrors_in_format_3();
        let before = table.java().files();
        scene.session.run(&add("c", &CONSTANTS));
        scene.mirrors_in_format_3();
        wait_until_verified(|| tailrace.admin(&["verify", scene.pipeline.name()]));
        assert_eq!(table.java().files(), before, "{}", table.schema());
    }
}

#[test]
fn defaults_outlast_nulls_changes_of_their_column_and_compaction() {
    let mut scene = Scene::new("upsert", &table()).in_format_3();
    let (mut tailrace, table) = (Tailrace::run(&scene.pipeline), scene.table("t"));
    scene.mirrors_in_format_3();
    let original = files(&table, Content::Data).remove(0);
    for sql in [
        "ALTER TABLE t ADD n INT DEFAULT 5, ADD f FLOAT DEFAULT 0.1, ADD d DECIMAL(4, 2) DEFAULT 1.25, ADD s CHAR(1) DEFAULT 'a'",
        "INSERT INTO t (id, n, s) VALUES (31, NULL, NULL); UPDATE t SET n = NULL WHERE id = 1",
        "ALTER TABLE t ALTER n SET DEFAULT 6; INSERT INTO t (id) VALUES (32)",
        "ALTER TABLE t CHANGE n wide BIGINT, MODIFY f DOUBLE, MODIFY d DECIMAL(20, 2)",
        "ALTER TABLE t DROP s; ALTER TABLE t ADD s CHAR(1) DEFAULT 'b'",
    ] {
        scene.session.run(sql);
        scene.mirrors_in_format_3();
        wait_until_verified(|| tailrace.admin(&["verify", scene.pipeline.name()]));
    }
    scene.session.run("DELETE FROM t WHERE id BETWEEN 2 AND 12");
    wait::until("the first file is compacted", || {
        !files(&table, Content::Data).contains(&original)
    });
    scene.mirrors_in_format_3();
}

#[test]
fn defaults_that_the_server_rounds_pads_or_computes_end_equal_too() {
    let mut scene = Scene::new("upsert", &table()).in_format_3();
    let mut tailrace = Tailrace::run(&scene.pipeline);
    scene.mirrors_in_format_3();
    // Each goes alone, since a row that is sent for one column would mend the others too.
    for (index, column) in OTHERS.iter().enumerate() {
        scene.session.run(&add(&format!("c{index}_"), &[column]));
        scene.mirrors("t");
    }
    scene.mirrors_in_format_3();
    wait_until_verified(|| tailrace.admin(&["verify", scene.pipeline.name()]));
}

#[test]
fn shards_that_add_a_column_at_different_times_with_different_defaults_keep_their_own_values() {
    let mut fleet = Fleet::new("upsert", &table());
    fleet.pipeline = fleet.pipeline.set("sink", "format_version", 3);
    Tailrace::catch_up(&fleet.pipeline);
    let table = fleet.table("t");
    fleet.step(
        0,
        "ALTER TABLE t ADD same INT DEFAULT 1, ADD other INT DEFAULT 2, ADD absent INT DEFAULT 3",
    );
    // This row is written after the fields were added, by a shard that lacks their columns.
    fleet.step(1, "INSERT INTO t VALUES (31, '')");
    fleet.step(
        1,
        "ALTER TABLE t ADD same INT DEFAULT 1, ADD other INT DEFAULT 4, ADD absent INT",
    );
    table.wait_until_all_read(&source_rows(&fleet.shards, &fleet.database, "t"));
}

#[test]
fn where_tables_merge_one_s_default_does_not_show_in_the_other_s_rows() {
    let tables = "CREATE TABLE a (id INT PRIMARY KEY); CREATE TABLE b LIKE a; INSERT INTO a VALUES (1); INSERT INTO b VALUES (2)";
    let mut scene = Scene::new("upsert", tables).in_format_3();
    scene.pipeline = scene.pipeline.set("sink", "table", "merged.t");
    Tailrace::catch_up(&scene.pipeline);
    scene
        .session
        .run("ALTER TABLE a ADD c INT DEFAULT 5; INSERT INTO b VALUES (3)");
    Tailrace::catch_up(&scene.pipeline);
    let table = scene.lake.table("merged", "t");
    table.wait_for("SELECT id, c FROM t ORDER BY id", &["1 5", "2 NULL", "3 NULL"]);
}
