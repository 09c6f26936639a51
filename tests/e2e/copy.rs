//! These tests cover the copy of tables.

use std::collections::BTreeMap;

use testbed::machine::unique;
use testbed::mysql::numbers;
use testbed::{MySql, Pipeline, Tailrace};

/// This function copies the tables that `sql` makes, and gives each table's values of `v`, sorted.
fn copy(sql: &str, settings: impl Fn(Pipeline, &str) -> Pipeline) -> BTreeMap<String, Vec<i64>> {
    let (mysql, database) = (MySql::shared(), unique("copy"));
    mysql.create_database(&database).run(sql);
    let pipeline = settings(Pipeline::new("copy", &database).from(&[mysql]), &database);
    let mut tables = BTreeMap::<String, Vec<i64>>::new();
    for record in Tailrace::catch_up(&pipeline).records() {
        assert_eq!(
            (record["op"].as_str(), record["source"]["snapshot"].as_str()),
            (Some("r"), Some("true"))
        );
        let table = record["source"]["table"].as_str().unwrap();
        tables
            .entry(table.into())
            .or_default()
            .push(record["after"]["v"].as_i64().unwrap());
    }
    tables.values_mut().for_each(|values| values.sort());
    tables
}

#[test]
fn each_row_is_copied_once_in_small_chunks_whatever_the_key() {
    let keys = [
        (
            "caseless",
            "VARCHAR(9) COLLATE utf8mb4_0900_ai_ci",
            ["'ant'", "'Bee'", "'cow'", "'Élan'", "'Y\\'k\\\\'"],
        ),
        ("latin", "VARCHAR(9) CHARSET latin1", ["''", "'a'", "'z'", "'å'", "'ö'"]),
        (
            "sparse",
            "BIGINT",
            ["-9223372036854775808", "-1", "1", "900000000", "9223372036854775807"],
        ),
        ("huge", "BIGINT UNSIGNED", ["0", "1 << 63", "~2", "~1", "~0"]),
        ("bytes", "VARBINARY(4)", ["x''", "x'00'", "x'0000'", "x'27'", "x'FF'"]),
        (
            "amounts",
            "DECIMAL(30,20)",
            ["-1", "1", "1.00000000000000000001", "1.00000000000000000002", "2"],
        ),
        ("floats", "FLOAT", ["0.1", "0.2", "0.3", "1.2345678", "1.2345679"]),
        (
            "labels",
            "ENUM('z','y','x','b','a')",
            ["'z'", "'y'", "'x'", "'b'", "'a'"],
        ),
        ("bits", "BIT(9)", ["0", "1", "49", "256", "511"]),
        (
            "times",
            "TIME(1)",
            [
                "'-10:00:00'",
                "'-00:00:00.5'",
                "'00:00:00'",
                "'09:00:00'",
                "'100:00:00'",
            ],
        ),
        (
            "instants",
            "TIMESTAMP",
            [
                "241027000000",
                "241027003000",
                "241027010000",
                "241027013000",
                "241027020000",
            ],
        ),
    ];
    let mut sql = String::from("SET time_zone = '+00:00';");
    for (table, kind, values) in keys {
        sql += &format!("CREATE TABLE {table} (k {kind} PRIMARY KEY, v INT);");
        for (index, value) in values.iter().enumerate() {
            sql += &format!("INSERT INTO {table} VALUES ({value}, {});", index + 1);
        }
    }
    let five = numbers(5);
    sql += &format!(
        "CREATE TABLE pairs (v INT, a INT, b INT, PRIMARY KEY (b, a DESC));
         INSERT INTO pairs SELECT n, n, n % 2 FROM {five};
         CREATE TABLE only_unique (v INT NOT NULL UNIQUE); INSERT INTO only_unique SELECT n FROM {five};
         CREATE TABLE keyless (v INT); INSERT INTO keyless SELECT n FROM {five};
         CREATE TABLE `odd ``name` (`the key` INT PRIMARY KEY, v INT); INSERT INTO `odd ``name` SELECT n, n FROM {five};
         CREATE TABLE no_rows (v INT PRIMARY KEY);
         CREATE VIEW a_view AS SELECT v FROM pairs"
    );

    let copied = copy(&sql, |pipeline, _| pipeline.set("source.copy", "chunk_rows", 2));
    let tables = keys
        .iter()
        .map(|key| key.0)
        .chain(["pairs", "only_unique", "keyless", "odd `name"]);
    assert_eq!(
        copied,
        tables.map(|table| (table.to_string(), vec![1, 2, 3, 4, 5])).collect()
    );
}

#[test]
fn patterns_choose_the_tables() {
    let tables = ["orders", "orders_old", "order_lines", "users"];
    let sql = tables.map(|table| format!("CREATE TABLE {table} (v INT PRIMARY KEY); INSERT INTO {table} VALUES (1);"));
    let copied = copy(&sql.concat(), |pipeline, database| {
        pipeline
            .set("source", "tables", [format!("{database}.order*")])
            .set("source", "exclude_tables", ["*.*_old"])
    });
    assert_eq!(copied.keys().collect::<Vec<_>>(), ["order_lines", "orders"]);
}
