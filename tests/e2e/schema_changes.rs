//! Each row has the columns that its table had when it was written.

use serde_json::{Value, json};
use testbed::MySql;

use crate::scene::Followed;

fn rows(followed: &mut Followed) -> Vec<Value> {
    followed
        .changes()
        .iter()
        .map(|change| change["after"].clone())
        .collect()
}

#[test]
fn added_dropped_and_renamed_columns_flow_through_even_if_they_changed_while_the_process_was_down() {
    let mut followed = Followed::start(MySql::shared());
    followed
        .session
        .run("ALTER TABLE t ADD note VARCHAR(9) DEFAULT 'new' AFTER id; INSERT INTO t (id, v) VALUES (1, 1)");
    assert_eq!(rows(&mut followed), [json!({"id": 1, "note": "new", "v": 1})]);

    followed.tailrace.process.kill();
    followed.session.run(
        "INSERT INTO t VALUES (2, 'old', 2);
         ALTER TABLE t DROP v; INSERT INTO t VALUES (3, 'less');
         ALTER TABLE t RENAME COLUMN note TO remark, ADD note BIGINT; INSERT INTO t VALUES (4, 'moved', 1 << 40);
         ALTER TABLE t /*!50100 ADD COLUMN (x INT, y INT) */, ENGINE = InnoDB; UPDATE t SET y = 5 WHERE id = 4",
    );
    followed.tailrace.start_again();
    let expected = [
        json!({"id": 2, "note": "old", "v": 2}),
        json!({"id": 3, "note": "less"}),
        json!({"id": 4, "remark": "moved", "note": 1u64 << 40}),
        json!({"id": 4, "remark": "moved", "note": 1u64 << 40, "x": null, "y": 5}),
    ];
    assert_eq!(rows(&mut followed), expected);
}

#[test]
fn a_table_swapped_in_by_an_online_migration_carries_on_in_the_same_topic() {
    let mut followed = Followed::start(MySql::shared());
    followed.session.run(
        "CREATE TABLE _t_gho LIKE t; ALTER TABLE _t_gho ADD n INT; INSERT INTO _t_gho SELECT id, v, NULL FROM t;
         RENAME TABLE t TO _t_del, _t_gho TO t; DROP TABLE _t_del; INSERT INTO t VALUES (1, 1, 8)",
    );
    let streamed: Vec<Value> = followed
        .changes()
        .into_iter()
        .filter(|change| change["op"] != "r")
        .collect();
    assert_eq!(streamed.len(), 1, "{streamed:?}");
    assert_eq!(streamed[0]["after"], json!({"id": 1, "v": 1, "n": 8}));
}

#[test]
fn statements_that_change_no_captured_row_do_not_stop_the_task() {
    let mut followed = Followed::start(MySql::shared());
    followed.session.run(
        "CREATE TABLE parts (id INT PRIMARY KEY) PARTITION BY HASH (id) PARTITIONS 2;
         CREATE PROCEDURE bump() UPDATE t SET v = v + 1 WHERE id = 1;
         CREATE TRIGGER doubler BEFORE INSERT ON t FOR EACH ROW SET NEW.v = NEW.v * 2;
         CREATE VIEW seen AS SELECT * FROM t; CREATE INDEX by_v ON t (v); ANALYZE TABLE t; OPTIMIZE TABLE t;
         SET binlog_rows_query_log_events = ON; INSERT INTO t VALUES (1, 1); CALL bump()",
    );
    assert_eq!(
        rows(&mut followed),
        [json!({"id": 1, "v": 2}), json!({"id": 1, "v": 3})]
    );
}
