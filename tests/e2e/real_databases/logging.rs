//! The ways in which sessions can log, and can end a transaction.

use std::os::unix::fs::FileExt;

use serde_json::json;
use testbed::MySql;

use super::stream::{Stream, copied, counting, database};
use crate::scene::brief;

fn only_committed_work_is_published(server: &MySql) {
    let (mut session, stream) = copied(server);
    let table = format!("{}.t", session.database());
    let prepare =
        |xid: &str, work: &str| server.run(&format!("XA START {xid}; {work}; XA END {xid}; XA PREPARE {xid}"));
    prepare("'kept', 'branch', 7", &format!("INSERT INTO {table} VALUES (1, 1)"));
    prepare("'undone'", &format!("INSERT INTO {table} VALUES (2, 1)"));
    session.run(
        "XA START 'quick'; INSERT INTO t VALUES (3, 1); XA END 'quick'; XA COMMIT 'quick' ONE PHASE;
         XA START 'never'; INSERT INTO t VALUES (90, 1); XA END 'never'; XA ROLLBACK 'never';
         CREATE TABLE plain (id INT) ENGINE = MyISAM;
         BEGIN; SAVEPOINT first; INSERT INTO t VALUES (91, 1); INSERT INTO plain VALUES (4); ROLLBACK TO first;
           INSERT INTO t VALUES (5, 1); SAVEPOINT `é`; INSERT INTO t VALUES (92, 1); INSERT INTO plain VALUES (6);
           ROLLBACK TO `É`; COMMIT AND CHAIN; INSERT INTO t VALUES (93, 1); INSERT INTO plain VALUES (7); ROLLBACK;
         BEGIN; INSERT INTO t VALUES (8, 1); CREATE TABLE commits_implicitly (id INT PRIMARY KEY) SELECT 9 id",
    );
    assert!(session.try_run("INSERT INTO t VALUES (94, 1), (0, 1)").is_err());
    assert_eq!(stream.briefs(), ["c3", "c4", "c6", "c5", "c7", "c8", "c9"]);

    // This one starts after the transactions were prepared.
    let late = Stream::new(stream.pipeline.clone().start("latest"));
    late.catch_up();
    session.run("XA ROLLBACK 'undone'; XA COMMIT 'kept', 'branch', 7");
    assert_eq!([stream.briefs(), late.briefs()], [["c1"], ["c1"]]);

    // Many batches long, so that most of it would have been sent before its end.
    let many = counting(10_000);
    session.run(&format!(
        "BEGIN; INSERT INTO t VALUES (11, 1); SAVEPOINT a; INSERT INTO t SELECT n + 100, 1 FROM {many} m;
           INSERT INTO plain VALUES (12); ROLLBACK TO a; COMMIT;
         BEGIN; SAVEPOINT a; INSERT INTO t SELECT n + 100, 1 FROM {many} m; INSERT INTO plain VALUES (13); ROLLBACK TO a;
           INSERT INTO t VALUES (14, 1); COMMIT"
    ));
    assert_eq!(stream.briefs(), ["c12", "c11", "c13", "c14"]);
    session.run(&format!(
        "CREATE TRIGGER mixes AFTER INSERT ON t FOR EACH ROW IF NEW.id = 100 THEN INSERT INTO plain VALUES (15); END IF;
         BEGIN; INSERT INTO t SELECT n + 100, 1 FROM {many} m; ROLLBACK; DROP TRIGGER mixes;
         BEGIN; INSERT INTO t SELECT n + 100, 1 FROM {many} m; CREATE TEMPORARY TABLE scratch (n INT); ROLLBACK;
         INSERT INTO t SELECT n + 100, 1 FROM {many} m ORDER BY n"
    ));
    let expected: Vec<_> = [15].into_iter().chain(100..10_100).map(|id| format!("c{id}")).collect();
    assert!(stream.briefs() == expected);
}

#[test]
fn only_committed_work_is_published_from_mariadb() {
    only_committed_work_is_published(&MySql::start_mariadb(&[]));
}

#[test]
fn only_committed_work_is_published_from_mysql_without_gtids() {
    let server = MySql::start_with(&["--gtid-mode=OFF", "--enforce-gtid-consistency=OFF"]);
    server.run("GRANT PROCESS ON *.* TO cdc");
    only_committed_work_is_published(&server);
}

fn statements_stop_only_the_pipelines_of_their_tables(server: &MySql) {
    let (mut session, stream) = copied(server);
    let (mut other, _) = database(server, "CREATE TABLE t (id INT PRIMARY KEY, b BLOB, v INT)");
    other.run(
        "SET binlog_row_image = MINIMAL; INSERT INTO t (id) VALUES (1); SET binlog_format = STATEMENT;
         SET @v = 2; UPDATE t SET v = @v + RAND(); CREATE TABLE a (id INT AUTO_INCREMENT KEY); INSERT INTO a VALUES ()",
    );
    session.run(
        "SET binlog_format = STATEMENT; CREATE TABLE mysql.rds_heartbeat2 (id INT PRIMARY KEY, value BIGINT);
         INSERT INTO mysql.rds_heartbeat2(id, value) values (1,1700000000000) ON DUPLICATE KEY UPDATE value = 1700000000000;
         DELETE FROM mysql.rds_heartbeat2 where id = 1; FLUSH PRIVILEGES;
         SET binlog_format = ROW; INSERT INTO t VALUES (1, 1)",
    );
    assert_eq!(stream.briefs(), ["c1"]);

    let file = testbed::machine::scratch("load").join("rows");
    testbed::machine::write(&file, "5\t5\tx\n");
    let load = format!(
        "SET binlog_format = STATEMENT; LOAD DATA INFILE '{}' INTO TABLE t",
        file.display()
    );
    for (sql, phrases) in [
        (
            "SET binlog_row_image = NOBLOB; UPDATE t SET v = 1",
            [".t", "binlog_row_image"],
        ),
        ("SET binlog_format = MIXED; DELETE FROM t", [".t", "binlog_format"]),
        (
            "SET binlog_format = STATEMENT; SELECT bump()",
            ["stored function", "binlog_format"],
        ),
        (&load, [".t", "binlog_format"]),
    ] {
        let (mut session, pipeline) = database(
            server,
            "CREATE TABLE t (id INT PRIMARY KEY, v INT, b TEXT); INSERT INTO t VALUES (0, 0, 'b');
             CREATE FUNCTION bump() RETURNS INT DETERMINISTIC BEGIN UPDATE t SET v = v + 1; RETURN 1; END",
        );
        let stopped = Stream::new(pipeline.start("latest"));
        stopped.catch_up();
        session.run(sql);
        assert!(stopped.run().failed().said(&phrases).records().is_empty());
    }
    session.run("INSERT INTO t VALUES (2, 1)");
    assert_eq!(stream.briefs(), ["c2"]);
}

#[test]
fn statements_and_partial_rows_stop_only_the_pipelines_of_their_tables_on_mysql() {
    statements_stop_only_the_pipelines_of_their_tables(&MySql::start_with(&["--secure-file-priv="]));
}

#[test]
fn statements_and_partial_rows_stop_only_the_pipelines_of_their_tables_on_mariadb() {
    statements_stop_only_the_pipelines_of_their_tables(&MySql::start_mariadb(&[]));
}

#[test]
fn functional_indexes_add_no_column() {
    let (mut session, stream) = copied(MySql::shared());
    session.run(
        "ALTER TABLE t ADD INDEX ((v + 1)), ADD j JSON, ADD INDEX ((CAST(j AS UNSIGNED ARRAY))), ADD z VARCHAR(3) CHARSET latin1;
         INSERT INTO t VALUES (1, 1, '[1]', 'é')",
    );
    assert_eq!(
        stream.catch_up()[0]["after"],
        json!({"id": 1, "v": 1, "j": "[1]", "z": "é"})
    );
}

#[test]
fn a_corrupt_event_is_caught_by_its_checksum_and_read_once_it_is_mended() {
    for server in [
        MySql::start(),
        MySql::start_mariadb(&["--binlog-annotate-row-events=OFF"]),
    ] {
        let (mut session, stream) = copied(&server);
        session.run("ALTER TABLE t ADD note TEXT; INSERT INTO t VALUES (1, 1, 'sound')");
        let at = std::fs::read(server.binlog_file())
            .unwrap()
            .windows(5)
            .position(|bytes| bytes == b"sound")
            .unwrap();
        let file = std::fs::File::options().write(true).open(server.binlog_file()).unwrap();
        file.write_all_at(b"w", at as u64).unwrap();
        let mut following = stream.follow();
        following.logged("fails its checksum");
        assert_eq!(following.stdout(), "");

        file.write_all_at(b"s", at as u64).unwrap();
        let record = following.printed(1).remove(0);
        assert_eq!(
            (brief(&record), &record["after"]["note"]),
            ("c1".into(), &json!("sound"))
        );
    }
}
