//! These tests cover what only MariaDB has.

use serde_json::{Value, json};
use testbed::{MySql, Tailrace};

use super::stream::{Stream, copied, database, is_of, printed_until, replay};
use crate::scene::brief;

#[test]
fn each_domain_of_gtids_is_resumed_across_rotation_and_purge_and_a_gap_stops_the_task() {
    let server = MySql::start_mariadb(&[]);
    let (mut session, stream) = copied(&server);
    Tailrace::check(&stream.pipeline).succeeded().said(&["MariaDB"]);
    session.run("INSERT INTO t VALUES (1, 1); FLUSH BINARY LOGS; SET gtid_domain_id = 7; INSERT INTO t VALUES (2, 1)");
    let records = stream.catch_up();
    assert_eq!(records.iter().map(brief).collect::<Vec<_>>(), ["c1", "c2"]);
    assert_eq!(records[0]["source"]["file"], "binlog.000001");
    assert_eq!(records[1]["source"]["gtid"], format!("7-{}-1", server.port()));

    server.purge_binlog();
    session.run("INSERT INTO t VALUES (3, 1); SET GLOBAL binlog_checksum = NONE, gtid_domain_id = 0; DELETE FROM t WHERE id = 1");
    assert_eq!(stream.briefs(), ["c3", "d1"]);
    assert_eq!(
        Stream::new(stream.pipeline.clone().start("earliest")).briefs(),
        ["c3", "d1"]
    );

    session.run("INSERT INTO t VALUES (4, 1)");
    server.purge_binlog();
    stream.run().failed().said(&["purged", "tailrace copy"]);
}

#[test]
fn a_promoted_replica_takes_over_and_one_that_lacks_published_transactions_stops_the_task() {
    let mut primary = MySql::start_mariadb(&[]);
    let (mut heir, laggard) = (primary.replica(), primary.replica());
    let (mut session, stream) = copied(&primary);
    let table = format!("{}.t", session.database());
    laggard.catch_up_with(&primary);
    laggard.run("STOP REPLICA");
    let stream = stream.with(|pipeline| pipeline.shard("s1", &[laggard.address(), heir.address(), primary.address()]));
    let mut following = stream.follow();
    session.run("INSERT INTO t VALUES (1, 1)");
    following.printed(1);

    heir.catch_up_with(&primary);
    primary.kill();
    heir.promote();
    heir.run(&format!("INSERT INTO {table} VALUES (2, 1)"));
    printed_until(&mut following, |record| record["after"]["id"] == 2);
    let mut briefs: Vec<_> = stream.finish(following).iter().map(brief).collect();
    briefs.dedup();
    assert_eq!(briefs, ["c1", "c2"]);

    // Its numbers overtake the position's, so that only the servers' ids show the fork.
    heir.kill();
    laggard.promote();
    (3..9).for_each(|id| laggard.run(&format!("INSERT INTO {table} VALUES ({id}, 1)")));
    let outcome = stream
        .run()
        .failed()
        .said(&[&laggard.address(), &format!("0-{}-", heir.port()), "tailrace copy"]);
    assert_eq!(outcome.records(), [] as [Value; 0]);
}

#[test]
fn compressed_events_are_read() {
    let server = MySql::start_mariadb(&["--log-bin-compress", "--log-bin-compress-min-len=10"]);
    let (mut session, stream) = copied(&server);
    session.run(
        "SET STATEMENT lock_wait_timeout = 3 FOR ALTER TABLE t ADD z TEXT; TRUNCATE TABLE t /* long enough */;
         INSERT INTO t VALUES (1, 1, REPEAT('z', 2000)), (2, 1, REPEAT('y', 2000));
         UPDATE t SET v = 2 WHERE id = 1; DELETE FROM t WHERE id = 2",
    );
    let events = session.rows("SHOW BINLOG EVENTS");
    for kind in [
        "Query_compressed",
        "Write_rows_compressed_v1",
        "Update_rows_compressed_v1",
        "Delete_rows_compressed_v1",
    ] {
        assert!(events.iter().any(|event| event[2] == kind), "no {kind} was logged");
    }
    let records = stream.catch_up();
    assert_eq!(
        records.iter().map(brief).collect::<Vec<_>>(),
        ["tnull", "c1", "c2", "u1", "d2"]
    );
    assert_eq!(records[3]["after"], json!({"id": 1, "v": 2, "z": "z".repeat(2000)}));
}

#[test]
fn addresses_are_text_and_the_hash_behind_a_long_unique_is_left_out_on_both_paths() {
    let row = |id| {
        format!(
            "INSERT INTO t (id, u, v7, four, six, raw, c, b) VALUES ({id}, '123e4567-e89b-12d3-a456-426655440000',
               '018f0000-0001-7002-8003-000000000400', '1.2.0.0', '2001:db8::', x'01', REPEAT('c', 500), {id})"
        )
    };
    let table = "CREATE TABLE t (id INT PRIMARY KEY, u UUID, v7 UUID, four INET4, six INET6, raw BINARY(4),
        c TEXT COMPRESSED, b TEXT, UNIQUE (b), twice INT AS (id * 2) VIRTUAL, j JSON DEFAULT '{\"a\": 1}')";
    let (mut session, pipeline) = database(MySql::shared_mariadb(), &format!("{table}; {}", row(1)));
    let stream = Stream::new(pipeline);
    let mut records = stream.catch_up();
    session.run(&format!("{}; DELETE FROM t WHERE id = 1", row(2)));
    records.extend(stream.catch_up());
    let expected = |id: u32| {
        json!({"id": id, "u": "123e4567-e89b-12d3-a456-426655440000", "v7": "018f0000-0001-7002-8003-000000000400",
            "four": "1.2.0.0", "six": "2001:db8::", "raw": "AQAAAA==", "c": "c".repeat(500), "b": id.to_string(),
            "twice": id * 2, "j": "{\"a\": 1}"})
    };
    assert_eq!(
        [&records[0]["after"], &records[1]["after"], &records[2]["before"]],
        [1, 2, 1].map(expected).each_ref()
    );
}

#[test]
fn a_sequence_is_no_table() {
    let (mut session, stream) = copied(MySql::shared_mariadb());
    session.run("CREATE SEQUENCE s NOCACHE; INSERT INTO t VALUES (NEXTVAL(s), 1); SELECT SETVAL(s, 9); ALTER SEQUENCE s RESTART");
    assert_eq!(stream.briefs(), ["c1"]);
    assert_eq!(Stream::new(stream.pipeline).briefs(), ["r0", "r1"]);
}

#[test]
fn a_system_versioned_table_is_captured_with_its_history_on_both_paths() {
    let (mut session, pipeline) = database(MySql::shared_mariadb(), "SET system_versioning_alter_history = KEEP");
    let streamed = Stream::new(pipeline.clone().start("latest"));
    streamed.catch_up();
    let period = ", s TIMESTAMP(6) AS ROW START, row_end TIMESTAMP(6) AS ROW END, PERIOD FOR SYSTEM_TIME (s, row_end)";
    for (table, period) in [("implicit", ""), ("explicit", period)] {
        session.run(&format!(
            "CREATE TABLE {table} (id INT PRIMARY KEY, v INT{period}) WITH SYSTEM VERSIONING; ALTER TABLE {table} ADD z INT;
             INSERT INTO {table} (id, v) VALUES (1, 1), (2, 1), (3, 1); DELETE FROM {table} WHERE id = 3; DELETE HISTORY FROM {table};
             UPDATE {table} SET v = 2; UPDATE {table} SET v = 3 WHERE id = 1; DELETE FROM {table} WHERE id = 2"
        ));
    }
    let versions = |records: &[Value], table: &str| {
        let mut rows = Vec::new();
        for record in records.iter().filter(|record| is_of(record, table)) {
            let before = record["before"].to_string();
            rows.retain(|row| *row != before);
            rows.extend(record["after"].is_object().then(|| record["after"].to_string()));
        }
        rows.sort();
        rows
    };
    let (streamed, copied) = (
        streamed.catch_up(),
        Stream::new(pipeline.set("source.copy", "chunk_rows", 1)).catch_up(),
    );
    for table in ["implicit", "explicit"] {
        assert_eq!(versions(&copied, table).len(), 5);
        assert_eq!(versions(&streamed, table), versions(&copied, table));
    }
}

#[test]
fn tables_that_are_replaced_or_filled_as_they_are_made_and_old_formats_have_an_answer() {
    let server = MySql::start_mariadb(&[]);
    let (mut session, stream) = copied(&server);
    session.run(
        "CREATE OR REPLACE TABLE t (id INT PRIMARY KEY) SELECT 5 id; CREATE TABLE aria (id INT PRIMARY KEY) ENGINE = Aria;
         INSERT INTO aria VALUES (6); SET binlog_alter_two_phase = ON; ALTER TABLE aria ADD n INT; UPDATE aria SET n = 1",
    );
    let records = stream.catch_up();
    assert_eq!(
        replay(&records, "t").into_values().collect::<Vec<_>>(),
        [json!({"id": 5})]
    );
    assert_eq!(replay(&records, "aria")[&6], json!({"id": 6, "n": 1}));

    session.run(
        "SET GLOBAL mysql56_temporal_format = OFF; CREATE TABLE old (at DATETIME(3)); INSERT INTO old VALUES (NOW())",
    );
    stream.run().failed().said(&[".old", "column at", "FORCE"]);
    let (_, pipeline) = database(&server, "CREATE TABLE short (y YEAR(2))");
    Stream::new(pipeline).run().failed().said(&[".short", "year(2)"]);
}
