//! Servers that are set up otherwise than the testbed's.

use serde_json::json;
use testbed::{MySql, Tailrace, wait};

use super::stream::{Stream, copied, counting, database, replay};
use crate::scene::brief;

#[test]
fn without_gtids_one_host_is_followed_by_file_and_position() {
    let mut server = MySql::start_with(&["--gtid-mode=OFF", "--enforce-gtid-consistency=OFF"]);
    let (_, pipeline) = database(&server, "DO 1");
    Tailrace::check(&pipeline).failed().said(&["GRANT PROCESS"]);
    server.run("GRANT PROCESS ON *.* TO cdc");
    Tailrace::check(&pipeline).succeeded().said(&["cannot fail over"]);

    let (mut session, stream) = copied(&server);
    let table = format!("{}.t", session.database());
    session.run(
        "INSERT INTO t VALUES (1, 1); FLUSH BINARY LOGS; SET binlog_transaction_compression = ON; INSERT INTO t VALUES (2, 1);
         SET GLOBAL binlog_checksum = NONE; INSERT INTO t VALUES (3, 1)",
    );
    assert_eq!(stream.briefs(), ["c1", "c2", "c3"]);
    session.run("INSERT INTO t VALUES (4, 1)");
    server.kill();
    server.start_again();
    server.run(&format!("INSERT INTO {table} VALUES (5, 1); FLUSH BINARY LOGS"));
    assert_eq!(stream.briefs(), ["c4", "c5"]);

    // A stop inside a transaction repeats and skips nothing.
    server.run(&format!(
        "INSERT INTO {table} SELECT n + 10, 1 FROM {} m ORDER BY n",
        counting(5000)
    ));
    let mut slow = stream
        .with(|pipeline| pipeline.set("limits", "rows_per_second", 100))
        .follow();
    slow.printed(1);
    let ids: Vec<_> = stream
        .finish(slow)
        .iter()
        .map(|record| record["after"]["id"].as_u64().unwrap())
        .collect();
    assert!(ids.iter().copied().eq(10..5010), "{} records", ids.len());

    stream
        .with(|pipeline| pipeline.shard("s1", &[MySql::shared().address()]))
        .run()
        .failed()
        .said(&["lacks"]);
    server.run(&format!("INSERT INTO {table} VALUES (6, 1)"));
    server.purge_binlog();
    stream.run().failed().said(&["purged"]);
}

#[test]
fn a_server_without_checksums_that_folds_names_and_hides_generated_keys_is_followed() {
    let server = MySql::initialize_with(&["--lower-case-table-names=1", "--binlog-checksum=NONE"]);
    server.run(
        "SET GLOBAL sql_generate_invisible_primary_key = ON, GLOBAL show_gipk_in_create_table_and_information_schema = OFF,
           GLOBAL init_connect = 'SET NAMES latin1', GLOBAL sql_mode = 'ANSI_QUOTES,PAD_CHAR_TO_FULL_LENGTH'",
    );
    let (mut session, pipeline) = database(
        &server,
        "CREATE TABLE Größe (id INT, é CHAR(3)); INSERT INTO GRÖßE VALUES (1, 'a')",
    );
    let stream = Stream::new(pipeline);
    let records = stream.catch_up();
    assert_eq!(records[0]["after"], json!({"my_row_id": 1, "id": 1, "é": "a"}));
    assert_eq!(records[0]["source"]["table"], "größe");

    session.run("TRUNCATE \"GRÖßE\"; FLUSH BINARY LOGS; INSERT INTO Größe VALUES (2, 'b')");
    let records = stream.catch_up();
    assert_eq!(records.iter().map(brief).collect::<Vec<_>>(), ["tnull", "c2"]);
    assert!(records.iter().all(|record| record["source"]["table"] == "größe"));
}

/// `semi_sync` makes commits wait, between the binlog and the table, for a replica that never comes.
fn a_copied_row_never_undoes_a_commit_that_is_logged_but_not_yet_visible(
    server: &MySql,
    semi_sync: &str,
    release: &str,
) {
    let rows = format!(
        "CREATE TABLE t (id INT PRIMARY KEY, v INT); INSERT INTO t SELECT n, 0 FROM {} m",
        counting(2000)
    );
    let (mut session, pipeline) = database(server, &rows);
    let table = format!("{}.t", session.database());
    server.run(semi_sync);
    let stream = Stream::new(pipeline);
    let following = std::thread::scope(|scope| {
        let _release = OnDrop(|| server.run(release));
        scope.spawn(|| server.run(&format!("UPDATE {table} SET v = 1 WHERE id = 1999")));
        let waiting =
            "SELECT COUNT(*) FROM information_schema.PROCESSLIST WHERE STATE LIKE 'Waiting for semi-sync ACK%'";
        wait::until("the commit waits", || server.value(waiting) == "1");
        let mut following = stream
            .with(|pipeline| pipeline.set("source", "read_timeout", "400ms"))
            .follow();
        following.logged("still not visible");
        // The binlog's connection and the copy's two are open together only once the task has accepted the host.
        let failed_at: u64 = server.value("SELECT CONNECTION_ID()").parse().unwrap();
        let copying =
            format!("SELECT COUNT(*) >= 3 FROM information_schema.PROCESSLIST WHERE USER = 'cdc' AND ID > {failed_at}");
        wait::until("the task reads the same host again", || {
            following.process.assert_running();
            server.value(&copying) == "1"
        });
        following
    });
    let records = stream.finish(following);
    assert_eq!(replay(&records, "t")[&1999]["v"], 1);
    assert!(
        records
            .iter()
            .all(|record| record["after"] != json!({"id": 1999, "v": 0}))
    );
}

struct OnDrop<F: FnMut()>(F);

impl<F: FnMut()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        self.0();
    }
}

#[test]
fn the_copy_waits_for_a_semi_synchronous_commit_on_mysql_with_and_without_gtids() {
    for gtids in ["--gtid-mode=ON", "--gtid-mode=OFF"] {
        let server = MySql::start_with(&[gtids, "--plugin-load=semisync_source.so"]);
        server.run("GRANT PROCESS ON *.* TO cdc");
        let semi_sync = "SET GLOBAL rpl_semi_sync_source_timeout = 1000000, GLOBAL rpl_semi_sync_source_enabled = ON";
        let release = "SET GLOBAL rpl_semi_sync_source_enabled = OFF";
        a_copied_row_never_undoes_a_commit_that_is_logged_but_not_yet_visible(&server, semi_sync, release);
    }
}

#[test]
fn the_copy_waits_for_a_semi_synchronous_commit_on_mariadb() {
    let server = MySql::start_mariadb(&["--rpl-semi-sync-master-wait-point=AFTER_SYNC"]);
    let semi_sync = "SET GLOBAL rpl_semi_sync_master_timeout = 1000000, GLOBAL rpl_semi_sync_master_enabled = ON";
    let release = "SET GLOBAL rpl_semi_sync_master_enabled = OFF";
    a_copied_row_never_undoes_a_commit_that_is_logged_but_not_yet_visible(&server, semi_sync, release);
}
