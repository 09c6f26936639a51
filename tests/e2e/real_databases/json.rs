//! MySQL's binary JSON comes out as the server prints it, less the spaces.

use rand::RngExt;
use testbed::mysql::Session;
use testbed::{MySql, machine};

use super::amount;
use super::columns::{document, double, pick, text};
use super::stream::{Stream, assert_same_rows, counting, database, replayed_column};

fn both_paths_print_as_the_server(fill: impl FnOnce(&mut Session)) {
    let table = "CREATE TABLE t (id INT AUTO_INCREMENT PRIMARY KEY, other JSON, n INT, doc JSON)";
    let (mut session, pipeline) = database(MySql::shared(), table);
    let streamed = Stream::new(pipeline.clone().start("latest"));
    streamed.catch_up();
    fill(&mut session);
    let unspaced = |rows: &[Vec<String>]| -> Vec<Vec<String>> {
        rows.iter()
            .map(|row| vec![row[0].clone(), row[1].replace(' ', "").replace('\n', "\\n")])
            .collect()
    };
    let (copied, streamed) = (Stream::new(pipeline).catch_up(), streamed.catch_up());
    for column in ["doc", "other"] {
        let expected = session.rows(&format!(
            "SELECT id, IFNULL(CAST({column} AS CHAR), 'null') FROM t ORDER BY id"
        ));
        let (copied, streamed) = (
            replayed_column(&copied, "t", column),
            replayed_column(&streamed, "t", column),
        );
        assert_same_rows(&unspaced(&streamed), &unspaced(&expected), "streamed");
        assert_same_rows(&copied, &streamed, "copied");
    }
}

#[test]
fn doubles_have_the_servers_digits() {
    let mut rng = machine::seeded();
    both_paths_print_as_the_server(|session| {
        let powers = (-323..=308)
            .flat_map(|power| ["1", "-1.5", "1.2345678901234567"].map(|digits| format!("{digits}e{power}")));
        let mut doubles: Vec<String> = powers.collect();
        doubles.extend(["0e0", "-0e0", "5e-324", "9007199254740993e0", "999999999999999.9e0"].map(String::from));
        for _ in 0..amount(5000, 200_000) {
            let any = Some(f64::from_bits(rng.random()))
                .filter(|any| any.is_finite())
                .unwrap_or(0.0);
            doubles.extend([double(&mut rng), format!("{any:e}")]);
        }
        for some in doubles.chunks(500) {
            session.run(&format!("INSERT INTO t (doc) VALUES (JSON_ARRAY({}))", some.join(", ")));
        }
    });
}

#[test]
fn opaque_values_and_large_and_deep_documents_are_whole() {
    let mut rng = machine::seeded();
    both_paths_print_as_the_server(|session| {
        let deep = format!("{}1{}", "[".repeat(99), "]".repeat(99));
        let many = counting(14_000);
        session.run(&format!(
            "CREATE TEMPORARY TABLE kinds (b BIT(9), y YEAR, e ENUM('x'), s SET('a', 'b'), v VARBINARY(99), l BLOB,
               ts TIMESTAMP(3), f FLOAT, g POINT, c CHAR(2) CHARSET latin1, u BIGINT UNSIGNED, z DECIMAL(9,2) ZEROFILL);
             INSERT INTO kinds VALUES (257, 2001, 'x', 'a,b', REPEAT('v', 99), REPEAT('l', 57), NOW(3), 1.1, POINT(1, 2), 'é', ~0, 1.5);
             INSERT INTO t (doc) SELECT JSON_ARRAY(b, y, e, s, v, l, ts, f, g, c, u, z, BINARY 'b', CONCAT(v, v)) FROM kinds;
             INSERT INTO t (doc) SELECT JSON_OBJECTAGG(CONCAT('k', n), JSON_ARRAY(n * 9, -n * 9, n / 7, TRUE)) FROM {many} m;
             INSERT INTO t (doc) SELECT JSON_ARRAYAGG(CAST(n * 200000 AS UNSIGNED)) FROM {many} m;
             INSERT INTO t (doc) VALUES ('{deep}'), (JSON_ARRAY(REPEAT('\\0', 70000))), ('\"\"'), ('{{\"\": {{}}}}')"
        ));
        for _ in 0..amount(5, 200) {
            let rows: Vec<_> = (0..50)
                .map(|_| format!("(JSON_ARRAY({}))", document(&mut rng, 4)))
                .collect();
            session.run(&format!("INSERT INTO t (doc) VALUES {}", rows.join(", ")));
        }
    });
}

#[test]
fn partial_updates_are_applied_to_the_old_value() {
    const START: &str = r#"{"a": [1, "some long text", {"b": 2.50, "c d": [3, 4, 5]}, 70000], "é\\"": "more long text", "z": {"y": 1e30}}"#;
    let paths = [
        "$.a[0]",
        "$.a[1]",
        "$.a[last]",
        "$.a[last-1]",
        "$.a[2].b",
        "$.a[2].\"c d\"[1]",
        "$.a[2].\"c d\"[9]",
        "$.a[9]",
        "$.\"é\\\\\"\"",
        "$.z",
        "$.z.y",
        "$.z.y[0]",
        "$.z[0].y",
        "$.z[last]",
        "$.z.x",
        "$.a",
        "$.\"\"",
        "$.a[last-9]",
    ];
    let mut rng = machine::seeded();
    both_paths_print_as_the_server(|session| {
        session.run("SET binlog_row_value_options = PARTIAL_JSON");
        let status = session.rows("SHOW BINARY LOGS").pop().unwrap();
        for id in 1..=amount(60, 2000) {
            let mut script = format!(
                "BEGIN; INSERT INTO t VALUES ({id}, {}, 0, '{START}');",
                pick(&mut rng, &["NULL", "'[1, 2]'"])
            );
            for _ in 0..5 {
                let edits = (0..rng.random_range(1..4)).fold("doc".to_owned(), |doc, _| {
                    let path = pick(&mut rng, &paths);
                    let value = if rng.random() {
                        text(&mut rng, 2)
                    } else {
                        document(&mut rng, 1)
                    };
                    match pick(&mut rng, &["SET", "REPLACE", "REMOVE"]) {
                        "REMOVE" => format!("JSON_REMOVE({doc}, '{path}')"),
                        edit => format!("JSON_{edit}({doc}, '{path}', {value})"),
                    }
                });
                let other = pick(&mut rng, &["other", "JSON_SET(other, '$[0]', n)", "JSON_ARRAY(n)"]);
                script += &format!("UPDATE t SET doc = {edits}, other = {other}, n = n + 1 WHERE id = {id};");
            }
            session.run(&(script + "COMMIT"));
        }
        let events = session.rows(&format!(
            "SHOW BINLOG EVENTS IN '{}' FROM {} LIMIT 50000",
            status[0], status[1]
        ));
        assert!(events.iter().any(|event| event[2] == "Update_rows_partial"));
    });
}
