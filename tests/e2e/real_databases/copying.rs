//! These tests cover schema changes during and after a copy, parallel ranges, and odd keys.

use std::collections::BTreeSet;

use serde_json::{Value, json};
use testbed::{Kafka, MySql, Reader, Record, Tailrace, machine, wait};

use super::stream::{Stream, assert_same_rows, counting, database, is_of, printed_until, replay, replayed_column};

const ROWS: u32 = 400;
const GHOST: &str = "CREATE TABLE _#_gho LIKE #; ALTER TABLE _#_gho ADD n INT FIRST;
    INSERT INTO _#_gho SELECT 8, id, v FROM #; RENAME TABLE # TO _#_del, _#_gho TO #; DROP TABLE _#_del";
const PERCONA: &str = "CREATE TABLE _#_new LIKE #; ALTER TABLE _#_new MODIFY id BIGINT;
    CREATE TRIGGER pt_osc_# AFTER INSERT ON # FOR EACH ROW REPLACE INTO _#_new VALUES (NEW.id, NEW.v);
    INSERT INTO # VALUES (-5, 5); INSERT IGNORE INTO _#_new SELECT * FROM #;
    RENAME TABLE # TO _#_old, _#_new TO #; DROP TABLE _#_old";

/// A table's name, and what is done to it (`#`).
const CHANGES: [(&str, &str); 11] = [
    (
        "reordered",
        "ALTER TABLE # ADD x INT FIRST, MODIFY v BIGINT UNSIGNED AFTER x",
    ),
    (
        "rekeyed",
        "ALTER TABLE # DROP PRIMARY KEY, ADD PRIMARY KEY (v DESC, id)",
    ),
    ("truncated", "TRUNCATE #; INSERT INTO # VALUES (1, 9), (390, 9)"),
    ("ghost", GHOST),
    ("percona", PERCONA),
    ("renamed", "RENAME TABLE # TO a_#"),
    ("dropped", "DROP TABLE #"),
    (
        "remade",
        "DROP TABLE #; CREATE TABLE # (v INT, id INT PRIMARY KEY) SELECT 9 v, 390 id",
    ),
    (
        "replaced",
        "CREATE TABLE _#_new LIKE #; INSERT INTO _#_new SELECT id, v + 1 FROM #; DROP TABLE #; RENAME TABLE _#_new TO #",
    ),
    (
        "cut",
        "ALTER TABLE # TRUNCATE PARTITION low; ALTER TABLE # DROP PARTITION middle",
    ),
    (
        "exchanged",
        "CREATE TABLE spare (id INT PRIMARY KEY, v INT); INSERT INTO spare SELECT id, 77 FROM # PARTITION (low);
        ALTER TABLE # EXCHANGE PARTITION low WITH TABLE spare",
    ),
];

fn tables_are_right_after_schema_changes(server: &MySql, during_the_copy: bool) {
    let partitions = "PARTITION BY RANGE (id) (PARTITION low VALUES LESS THAN (100),
        PARTITION middle VALUES LESS THAN (200), PARTITION high VALUES LESS THAN MAXVALUE)";
    let tables = CHANGES.map(|(table, change)| {
        let partitions = if change.contains("PARTITION") { partitions } else { "" };
        let rows = counting(ROWS);
        format!("CREATE TABLE {table} (id INT PRIMARY KEY, v INT) {partitions}; INSERT INTO {table} SELECT n, n FROM {rows} m;")
    });
    let (mut session, pipeline) = database(server, &tables.concat());
    let stream = Stream::new(pipeline.set("source.copy", "connections", CHANGES.len()).set(
        "source.copy",
        "chunk_rows",
        50,
    ));
    let slow = stream.with(|pipeline| {
        pipeline
            .set("limits", "rows_per_second", 50)
            .set("source.copy", "chunk_rows", 1)
    });
    let mut following = if during_the_copy {
        slow.follow()
    } else {
        stream.follow()
    };
    following.printed(CHANGES.len() * if during_the_copy { 2 } else { ROWS as usize });

    for (table, change) in CHANGES {
        session.run(&change.replace('#', table));
    }
    session.run("INSERT INTO ghost VALUES (8, -1, 1)");
    let so_far = printed_until(&mut following, |record| {
        record["after"] == json!({"n": 8, "id": -1, "v": 1})
    });
    assert_eq!(replay(&so_far, "reordered").len() < ROWS as usize, during_the_copy);
    let records = stream.finish(following);

    assert!(
        records
            .iter()
            .all(|record| !record["source"]["table"].as_str().unwrap().starts_with('_'))
    );
    for table in session.rows("SHOW TABLES").concat() {
        let expected = session.rows(&format!("SELECT id, v FROM {table} ORDER BY id"));
        assert_same_rows(&replayed_column(&records, &table, "v"), &expected, &table);
    }
}

#[test]
fn tables_are_right_after_schema_changes_in_the_middle_of_their_copy() {
    tables_are_right_after_schema_changes(MySql::shared(), true);
    tables_are_right_after_schema_changes(MySql::shared_mariadb(), true);
}

#[test]
fn tables_are_right_after_schema_changes_that_follow_their_copy() {
    tables_are_right_after_schema_changes(MySql::shared(), false);
}

#[test]
fn shards_on_different_schema_versions_each_give_their_own_columns() {
    let (old, new) = (MySql::shared(), MySql::shared_mariadb());
    let (mut on_old, pipeline) = database(
        old,
        "CREATE TABLE t (id INT PRIMARY KEY, v INT); INSERT INTO t VALUES (1, 1)",
    );
    let mut on_new = new.create_database(&on_old.database());
    on_new.run("CREATE TABLE t (n TEXT, id INT PRIMARY KEY); INSERT INTO t VALUES ('a', 2)");
    let stream = Stream::new(pipeline.from(&[old, new]));
    let mut records = stream.catch_up();
    on_old.run("INSERT INTO t VALUES (3, 1)");
    on_new.run("INSERT INTO t VALUES ('b', 4)");
    records.extend(stream.catch_up());
    let expected = json!([{"id": 1, "v": 1}, {"n": "a", "id": 2}, {"id": 3, "v": 1}, {"n": "b", "id": 4}]);
    assert_eq!(replay(&records, "t").into_values().collect::<Value>(), expected);
}

#[test]
fn a_table_that_is_added_to_a_running_pipeline_is_copied_while_the_others_stream() {
    let sql = format!(
        "CREATE TABLE t (id INT PRIMARY KEY); INSERT INTO t VALUES (0); CREATE TABLE added (id INT PRIMARY KEY) SELECT n id FROM {} m",
        counting(5000)
    );
    let (mut session, all) = database(MySql::shared(), &sql);
    let all = all.set("limits", "rows_per_second", 50);
    let first = all
        .clone()
        .set("source", "tables", [format!("{}.t", session.database())]);
    let folder = machine::scratch("data");
    let mut node = Tailrace::spawn(&[
        "node",
        "--data-dir",
        folder.to_str().unwrap(),
        "--listen",
        &machine::free_address(),
    ]);
    node.logged("holding a lease");
    node.admin(&["apply", &first.file()]).succeeded();
    node.printed(1);
    node.admin(&["apply", &all.file()]).succeeded();
    printed_until(&mut node, |record| is_of(record, "added"));
    session.run("INSERT INTO t VALUES (1)");
    let so_far = printed_until(&mut node, |record| record["op"] == "c");
    assert!(replay(&so_far, "added").len() < 5000);

    node.admin(&["apply", &all.set("limits", "rows_per_second", 1_000_000).file()])
        .succeeded();
    let records = node.printed(5002);
    assert_eq!(records.iter().filter(|record| is_of(record, "t")).count(), 2);
    assert_eq!(replay(&records, "added").len(), 5000);
}

#[test]
fn a_large_table_is_read_in_parallel_ranges_and_each_row_once_across_a_restart() {
    let keys = [
        ("k BIGINT", "IF(n = 0, 900000000, n)", "k"),
        (
            "k VARCHAR(40)",
            "IF(n % 2, UPPER(LEFT(SHA2(n, 256), 32)), LEFT(SHA2(n, 256), 32))",
            "k DESC",
        ),
        ("k ENUM('3', '1', '2')", "n % 4", "k, id"),
    ];
    for (column, value, key) in keys {
        let (mut session, pipeline) = database(
            MySql::shared(),
            &format!(
                "SET sql_mode = ''; CREATE TABLE t (id INT, {column}, PRIMARY KEY ({key})); INSERT INTO t SELECT n, {value} FROM {} m",
                counting(3000)
            ),
        );
        let stream = Stream::new(
            pipeline
                .set("source.copy", "chunk_rows", 10)
                .set("source.copy", "connections", 4),
        );
        let mut slow = stream
            .with(|pipeline| pipeline.set("limits", "rows_per_second", 400))
            .follow();
        slow.printed(1);
        let in_order = session.rows(&format!("SELECT id FROM t ORDER BY {key}")).concat();
        wait::until("a row comes ahead of its turn", || {
            slow.printed(0)
                .iter()
                .zip(&in_order)
                .any(|(record, id)| record["after"]["id"].as_u64() != id.parse().ok())
        });
        let mut ids: Vec<_> = stream
            .finish(slow)
            .iter()
            .map(|record| record["after"]["id"].as_u64().unwrap())
            .collect();
        ids.sort();
        assert!(ids.iter().copied().eq(0..3000), "{} records by {column}", ids.len());
    }
}

#[test]
fn prefix_keys_that_differ_only_after_a_kilobyte_are_all_copied() {
    for server in [MySql::shared(), MySql::shared_mariadb()] {
        let (_, pipeline) = database(
            server,
            &format!(
                "CREATE TABLE t (id INT, k TEXT, PRIMARY KEY (k(700) DESC)); CREATE TABLE b (id INT, k BLOB, PRIMARY KEY (k(3000)));
                 INSERT INTO t SELECT n, CONCAT(REPEAT('ß', 690), LEFT(SHA2(n, 256), 32)) FROM {0} m;
                 INSERT INTO b SELECT n, CONCAT(REPEAT('k', 2990), LEFT(SHA2(n, 256), 32)) FROM {0} m",
                counting(12)
            ),
        );
        let records = Stream::new(pipeline.set("source.copy", "chunk_rows", 4)).catch_up();
        assert_eq!(
            (records.len(), replay(&records, "t").len(), replay(&records, "b").len()),
            (24, 12, 12)
        );
    }
}

#[test]
fn keys_in_collations_that_the_server_sorts_otherwise_than_it_compares_are_all_copied() {
    let letters =
        "'a', 'A\t', 'a b', 'ch', 'ci', 'd', 'ß', 'ss', 'sz', '中', '文', '日', '本', '一', '龍', '?', '', '\t'";
    let collations = [
        "big5_chinese_ci",
        "gbk_chinese_ci",
        "latin2_czech_cs",
        "latin1_german2_ci",
        "latin7_estonian_cs",
        "utf8mb4_czech_ci",
    ];
    // A prefix makes the server sort, and by the key's other columns too.
    let keys = ["k(1), id", "k, id", "p(1), k DESC, id", "k, p(1), id"];
    let tables: Vec<_> = collations
        .iter()
        .flat_map(|collation| keys.map(|key| (collation, key)))
        .collect();
    let rows: Vec<_> = letters
        .split(", ")
        .enumerate()
        .map(|(id, letter)| format!("({id}, 'p', {letter})"))
        .collect();
    let sql = tables.iter().enumerate().map(|(number, (collation, key))| {
        format!(
            "CREATE TABLE t{number} (id INT, p TEXT, k VARCHAR(9) COLLATE {collation}, PRIMARY KEY ({key}));
             INSERT IGNORE INTO t{number} VALUES {};",
            rows.join(", ")
        )
    });
    let sql: String = sql.collect();
    for server in [MySql::shared(), MySql::shared_mariadb()] {
        let records = Stream::new(database(server, &sql).1.set("source.copy", "chunk_rows", 2)).catch_up();
        for (number, table) in tables.iter().enumerate() {
            let name = format!("t{number}");
            let sent = records.iter().filter(|record| is_of(record, &name)).count();
            assert_eq!(
                (sent, replay(&records, &name).len()),
                (rows.len(), rows.len()),
                "{table:?}"
            );
        }
    }
}

#[test]
fn keys_that_the_server_cannot_seek_rightly_are_all_copied() {
    let cases = [
        (MySql::shared(), "FLOAT(9,3)", "IF(n < 3, n / 7, 1e30)"),
        (MySql::shared_mariadb(), "FLOAT(9,3)", "IF(n < 3, n / 7, 1e30)"),
        (
            MySql::shared_mariadb(),
            "CHAR(3) COLLATE latin1_nopad_bin",
            "ELT(1 + n % 4, 'a', 'a\t', '', '\t')",
        ),
    ];
    for (server, kind, value) in cases {
        let sql = format!(
            "SET sql_mode = ''; CREATE TABLE t (id INT, k {kind}, PRIMARY KEY (k, id DESC));
             INSERT INTO t SELECT n, {value} FROM {} m",
            counting(12)
        );
        let records = Stream::new(database(server, &sql).1.set("source.copy", "chunk_rows", 2)).catch_up();
        assert_eq!((records.len(), replay(&records, "t").len()), (12, 12), "{kind}");
    }
}

#[test]
fn keys_with_a_prefix_and_a_full_set_are_all_copied() {
    let members = Vec::from_iter((1..=64).map(|member| format!("'m{member}'"))).join(", ");
    let sql = format!(
        "CREATE TABLE t (id INT, p TEXT, k SET({members}), PRIMARY KEY (p(1), k));
         INSERT INTO t SELECT n, 'p', CONCAT('m', n + 1, IF(n % 2, ',m64', '')) FROM {} m",
        counting(12)
    );
    for server in [MySql::shared(), MySql::shared_mariadb()] {
        let records = Stream::new(database(server, &sql).1.set("source.copy", "chunk_rows", 2)).catch_up();
        assert_eq!((records.len(), replay(&records, "t").len()), (12, 12));
    }
}

#[test]
fn keys_within_the_last_label_of_a_leading_enum_are_each_copied_once() {
    // The index tells these values apart, and a sort does not.
    for key in ["e, k, id", "e DESC, k, id", "e, f DESC, k, id"] {
        let sql = format!(
            "CREATE TABLE t (id INT, e ENUM('x', 'y'), f ENUM('x', 'y'), k VARCHAR(6) COLLATE geostd8_nopad_bin,
                 v INT, PRIMARY KEY ({key}));
             INSERT INTO t SELECT n, 'y', 'y', REPEAT('\\0', n % 3), n FROM {} m",
            counting(12)
        );
        let pipeline = database(MySql::shared_mariadb(), &sql)
            .1
            .set("source.copy", "chunk_rows", 2);
        let records = Stream::new(pipeline).catch_up();
        assert_eq!((records.len(), replay(&records, "t").len()), (12, 12), "{key}");
    }
}

#[test]
fn a_row_has_the_same_key_copied_and_streamed() {
    let either = [
        ", PRIMARY KEY (c(3), a DESC))",
        ", UNIQUE (b), UNIQUE (c(3)), UNIQUE (id, a))",
        ", UNIQUE (b))",
        ", UNIQUE (c(3)))",
        ", UNIQUE (s(9)))",
        ", UNIQUE (s), UNIQUE (a))",
        ", KEY (a))",
    ];
    let only_mariadb = [
        ", UNIQUE (c))",
        ", UNIQUE (a) USING HASH)",
        ", PRIMARY KEY (a)) WITH SYSTEM VERSIONING",
        ", UNIQUE (a)) WITH SYSTEM VERSIONING",
    ];
    for (server, keys) in [
        (MySql::shared(), either.to_vec()),
        (MySql::shared_mariadb(), [&either[..], &only_mariadb].concat()),
    ] {
        let tables = || keys.iter().enumerate().map(|(index, key)| (format!("t{index}"), key));
        let columns = "id INT NOT NULL, a INT NOT NULL, b INT, c TEXT NOT NULL, s VARCHAR(9) NOT NULL";
        let each = |sql: &str| {
            tables()
                .map(|(table, key)| sql.replace('#', &table).replace('@', key))
                .collect::<String>()
        };
        let (mut session, pipeline) = database(
            server,
            &each(&format!(
                "CREATE TABLE # ({columns}@; INSERT INTO # VALUES (1, 2, 3, 'c', 's');"
            )),
        );
        let pipeline = pipeline.to(Kafka::shared());
        Tailrace::catch_up(&pipeline);
        session.run(&each("UPDATE # SET b = 4;"));
        Tailrace::catch_up(&pipeline);
        let topics: Vec<_> = tables().map(|(table, _)| pipeline.topic(&table)).collect();
        let (mut reader, mut records) = (Reader::new(Kafka::shared(), &topics), Vec::<Record>::new());
        while records.iter().filter(|record| record.value["op"] == "u").count() < topics.len() {
            records.extend(reader.take(1));
        }
        for (table, key) in tables() {
            let of_table = records
                .iter()
                .filter(|record| is_of(&record.value, &table) && record.value["op"] != "c");
            let keys: Vec<_> = of_table.map(|record| &record.key).collect();
            assert_eq!(
                (keys.len(), BTreeSet::from_iter(&keys).len()),
                (2, 1),
                "{key}: {keys:?}"
            );
        }
    }
}
