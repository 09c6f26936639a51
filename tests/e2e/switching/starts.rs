//! These tests cover `[source.start_at]`: a MySQL source that starts where an operator or another tool says.

use testbed::mysql::Session;
use testbed::{Kafka, MySql, Pipeline, Tailrace, wait};

use crate::scene::{brief, briefs, small_table};

/// The binlog's file and its end.
fn end(mysql: &MySql) -> (String, u64) {
    let last = mysql.session().rows("SHOW BINARY LOGS").pop().unwrap();
    (last[0].clone(), last[1].parse().unwrap())
}

fn starting_at(pipeline: &Pipeline, mysql: &MySql, position: &str) -> Pipeline {
    pipeline
        .clone()
        .with(&format!("[source.start_at]\n'{}' = {position}", mysql.address()))
}

#[track_caller]
fn sent_from(pipeline: &Pipeline, mysql: &MySql, position: &str) -> String {
    let records = Tailrace::catch_up(&starting_at(pipeline, mysql, position)).records();
    records.iter().map(brief).collect::<Vec<_>>().join(" ")
}

#[track_caller]
fn refused(pipeline: &Pipeline, mysql: &MySql, position: &str, phrase: &str) {
    let file = starting_at(pipeline, mysql, position).file();
    Tailrace::command(&["run", &file, "--until-caught-up"])
        .failed()
        .said(&[phrase]);
}

/// This function returns the start of a second that is later than all commits so far, and no later than any to come.
fn next_second(session: &mut Session) -> String {
    let mut now = || {
        session
            .rows("SELECT DATE_FORMAT(UTC_TIMESTAMP(), '%Y-%m-%dT%TZ')")
            .remove(0)
            .remove(0)
    };
    let first = now();
    wait::eventually("a second passes", || {
        Some(now()).filter(|now| *now != first).ok_or(first.clone())
    })
}

fn starts_at_places_and_times(mysql: &MySql) {
    let (mut session, pipeline) = small_table(mysql);
    let too_early = next_second(&mut session);
    next_second(&mut session);
    mysql.purge_binlog();
    session.run("INSERT INTO t VALUES (1, 1); FLUSH BINARY LOGS; INSERT INTO t VALUES (2, 2)");
    let ((file, between), gtids, time) = (end(mysql), mysql.executed(), next_second(&mut session));
    session.run("BEGIN; INSERT INTO t VALUES (3, 3); INSERT INTO t VALUES (4, 4); COMMIT");
    let after = end(mysql).1;
    session.run("FLUSH BINARY LOGS; INSERT INTO t VALUES (5, 5)");

    let inside = after - 40;
    let checkpoint = format!("'checkpoint:V1#9#{file}:{after}:-1:{after}:77:{file}:{inside}#0#0#*#0#3'");
    let mut positions = vec![format!("'{file}:{between}'"), checkpoint, time];
    positions.extend((!gtids.is_empty()).then(|| format!("'{gtids}'")));
    for position in positions {
        assert_eq!(sent_from(&pipeline, mysql, &position), "c3 c4 c5", "from {position}");
    }
    assert_eq!(sent_from(&pipeline, mysql, &format!("'{file}:{after}'")), "c5");
    refused(&pipeline, mysql, &too_early, "purged");
    refused(&pipeline, mysql, "2999-01-01T00:00:00Z", "not yet come");
    refused(&pipeline, mysql, &format!("'{file}:{}'", after + 1000), "has no");
}

#[test]
fn a_task_starts_at_a_gtid_set_a_place_a_dms_checkpoint_or_a_time() {
    starts_at_places_and_times(&MySql::start());
}

#[test]
fn it_does_so_without_gtids() {
    starts_at_places_and_times(&MySql::start_with(&[
        "--gtid-mode=OFF",
        "--enforce-gtid-consistency=OFF",
    ]));
}

#[test]
fn it_does_so_on_mariadb() {
    starts_at_places_and_times(&MySql::start_mariadb(&[]));
}

#[test]
fn a_task_that_starts_at_a_place_can_fail_over_and_does_not_start_there_twice() {
    let (primary, kafka) = (MySql::start(), Kafka::shared());
    let replica = primary.replica();
    let (mut session, pipeline) = small_table(&primary);
    let (file, offset) = end(&primary);
    session.run("INSERT INTO t VALUES (1, 1)");
    let pipeline = pipeline.to(kafka).shard("s1", &[replica.address(), primary.address()]);
    let pipeline = starting_at(&pipeline, &primary, &format!("'{file}:{offset}'"));
    Tailrace::catch_up(&pipeline);
    session.run("INSERT INTO t VALUES (2, 2)");
    let mut primary = primary;
    primary.kill_once_replicated_to(&replica);
    replica.promote();
    Tailrace::catch_up(&pipeline);
    assert_eq!(briefs(kafka, &pipeline.topic("t")), ["c1", "c2"]);
}

#[test]
fn debezium_s_offset_is_followed_to_the_row() {
    let mysql = MySql::start();
    for compression in ["OFF", "ON"] {
        let (mut session, pipeline) = small_table(&mysql);
        let ((file, start), gtids) = (end(&mysql), mysql.executed());
        session.run(&format!(
            "SET binlog_transaction_compression = {compression};
             BEGIN; INSERT INTO t VALUES (1, 1), (2, 2); UPDATE t SET v = 9; COMMIT; INSERT INTO t VALUES (3, 3)"
        ));
        // The events are the GTID, BEGIN (0), a table map, inserts (2), a table map, updates (4) and the commit (5).
        let begin = session.rows(&format!("SHOW BINLOG EVENTS IN '{file}' FROM {start} LIMIT 2"))[1][1].clone();
        let offset = |more: &str| format!("{{ file = '{file}', pos = {begin}, {more} }}");
        for (skip, expected) in [
            ("event = 2, row = 1", "c2 u0 u1 u2 c3"),
            ("event = 4, row = 2", "u2 c3"),
            ("event = 4, row = 3", "c3"),
            ("event = 5", "c3"),
        ] {
            assert_eq!(
                sent_from(&pipeline, &mysql, &offset(&format!("gtids = '{gtids}', {skip}"))),
                expected,
                "{skip}"
            );
        }
        assert_eq!(sent_from(&pipeline, &mysql, &offset("event = 4, row = 1")), "u1 u2 c3");
        refused(
            &pipeline,
            &mysql,
            &offset("event = 9, row = 1"),
            "in which Debezium stopped",
        );
        let elsewhere = format!("{{ file = 'other.000001', pos = {begin}, gtids = '{gtids}', event = 2, row = 1 }}");
        refused(&pipeline, &mysql, &elsewhere, "in which Debezium stopped");
    }
}

#[test]
fn a_truncate_that_debezium_has_sent_is_not_sent_again_though_its_gtids_lag() {
    let mysql = MySql::start();
    let (mut session, pipeline) = small_table(&mysql);
    let (pipeline, gtids) = (pipeline.set("format", "skip", ["delete"]), mysql.executed());
    session.run("TRUNCATE t");
    let (file, after) = end(&mysql);
    session.run("INSERT INTO t VALUES (1, 1)");
    assert_eq!(sent_from(&pipeline, &mysql, &format!("'{gtids}'")), "tnull c1");
    assert_eq!(
        sent_from(
            &pipeline,
            &mysql,
            &format!("{{ file = '{file}', pos = {after}, gtids = '{gtids}' }}")
        ),
        "c1"
    );
}

#[test]
fn a_time_before_the_binlog_of_a_restored_server_is_refused() {
    let mysql = MySql::start();
    let (mut session, pipeline) = small_table(&mysql);
    let (executed, is_old) = (
        mysql.executed(),
        session.rows("SELECT VERSION()")[0][0].starts_with("8.0"),
    );
    session.run(if is_old {
        "RESET MASTER"
    } else {
        "RESET BINARY LOGS AND GTIDS"
    });
    session.run(&format!("SET GLOBAL gtid_purged = '{executed}'"));
    refused(
        &pipeline,
        &mysql,
        "2020-01-01T00:00:00Z",
        "purged the binlogs of the time",
    );
}

#[test]
fn a_reset_to_a_place_must_name_one_of_several_hosts_and_spoils_an_export() {
    let mysql = MySql::shared();
    let (_, pipeline) = small_table(mysql);
    let same_host = mysql.address().replace("127.0.0.1", "localhost");
    let (pipeline, (file, offset)) = (pipeline.shard("s1", &[mysql.address(), same_host]), end(mysql));
    let (mut cluster, name) = (testbed::Cluster::start(1), pipeline.name());
    cluster.apply(&pipeline.clone().to(Kafka::shared()));
    cluster.nodes[0]
        .tailrace
        .wait_for_metric("tailrace_rows_out_total", &[], |sent| sent > 0.0);
    cluster.admin(&["pause", name]).succeeded();
    let mut reset = |place: String| cluster.admin(&["position", name, "--shard", "s1", "--reset", &place]);
    reset(format!("{file}:{offset}"))
        .failed()
        .said(&["does not say which of the shard's hosts"]);
    reset(format!("{}/{file}:{offset}", mysql.address())).succeeded();
    assert!(
        cluster
            .admin(&["export", name])
            .stderr
            .contains("did not stop at a checkpoint")
    );
}
