//! The slot is the user's disk. It moves on when it may, never further, and goes with its pipeline.

use testbed::lake::Lake;
use testbed::{Cluster, Kafka, Postgres, Tailrace, tailrace, wait};

use super::{SMALL_TABLE, assert_equal, copied, published, slot};

fn wait_until_free(session: &mut testbed::postgres::Session) {
    wait::until("the slot is free", || slot(session, "active").unwrap() == "f");
}

#[test]
fn the_slot_moves_on_after_a_short_run_and_while_only_another_database_is_written() {
    let (mut session, pipeline) = copied(Postgres::shared(), SMALL_TABLE);
    session.run("INSERT INTO t VALUES (1, 1)");
    let has_passed = |lsn: String| format!("confirmed_flush_lsn >= '{lsn}'");
    let inserted = has_passed(session.value("SELECT pg_current_wal_flush_lsn()"));
    Tailrace::catch_up(&pipeline);
    wait::until("the slot has moved", || slot(&mut session, &inserted).unwrap() == "t");

    let mut tailrace = Tailrace::run(&pipeline);
    tailrace.wait_for_metric("tailrace_retained_wal_bytes", &[("shard", "s1")], |bytes| bytes >= 0.0);
    published(Postgres::shared(), SMALL_TABLE);
    let written = has_passed(session.value("SELECT pg_current_wal_flush_lsn()"));
    wait::until("the slot has moved", || slot(&mut session, &written).unwrap() == "t");
}

#[test]
fn a_server_shuts_down_between_two_commits_of_the_sink_and_its_slot_is_behind_them() {
    let (mut server, lake) = (Postgres::start(&[]), Lake::folder());
    let (mut session, pipeline) = published(&server, SMALL_TABLE);
    let pipeline = lake.take(pipeline, "upsert").set("sink", "commit_interval", "1h");
    Tailrace::catch_up(&pipeline);
    let mut tailrace = Tailrace::spawn(&["run", &pipeline.file()]);
    tailrace.wait_for_metric("tailrace_task_up", &[], |up| up == 1.0);
    session.run("INSERT INTO t VALUES (1, 1)");
    tailrace.wait_for_metric("tailrace_rows_in_total", &[], |rows| rows == 1.0);
    server.stop();
    tailrace.process.kill();
    server.start_again();
    Tailrace::catch_up(&pipeline);
    super::assert_mirrored(&lake, &mut server.session(&session.database), "t", "id, v");
}

#[test]
fn a_slot_that_cannot_continue_the_checkpoint_stops_the_task_until_it_copies_again() {
    let server = Postgres::start(&["max_slot_wal_keep_size=16MB"]);
    let (mut session, pipeline) = copied(&server, SMALL_TABLE);
    let name = slot(&mut session, "slot_name").unwrap();
    let advance = format!("SELECT pg_replication_slot_advance('{name}', pg_current_wal_lsn())");
    let drop = format!("SELECT pg_drop_replication_slot('{name}')");
    let overflow = ["SELECT pg_logical_emit_message(false, '', ''), pg_switch_wal()"; 4];
    let cases = [
        (vec![&*advance], "past the task's position"),
        (vec![&*drop], "is missing"),
        ([&overflow[..], &["CHECKPOINT"]].concat(), "has lost its WAL"),
    ];
    for (id, (statements, cause)) in (1..).zip(cases) {
        wait_until_free(&mut session);
        session.run(&format!(
            "INSERT INTO t VALUES ({id}, 0); DELETE FROM t WHERE id = {id} - 1"
        ));
        statements.iter().for_each(|sql| session.run(sql));
        Tailrace::try_catch_up(&pipeline).failed().said(&[&name, cause]);
        Tailrace::command(&["run", &pipeline.file(), "--copy-again", "--until-caught-up"]).succeeded();
        assert_equal(&pipeline, &mut session, "t", "id, v");
    }
}

#[test]
fn a_dropped_publication_stops_the_task() {
    let (mut session, pipeline) = copied(Postgres::shared(), SMALL_TABLE);
    let mut tailrace = Tailrace::run(&pipeline);
    session.run("INSERT INTO t VALUES (1, 1)");
    tailrace.wait_for_rows(1);
    session.run("DROP PUBLICATION tailrace");
    session.run("INSERT INTO t VALUES (2, 1)");
    tailrace.finish().failed().said(&["publication", "tailrace"]);
}

#[test]
fn a_slot_follows_its_task_from_a_frozen_node_and_goes_with_its_pipeline() {
    let (mut session, pipeline) = published(Postgres::shared(), SMALL_TABLE);
    let pipeline = pipeline.to(Kafka::shared()).set("source", "read_timeout", "10m");
    let mut cluster = Cluster::start(3);
    cluster.apply(&pipeline);
    let tasks = cluster.settled(1);
    super::wait_until_equal(&pipeline, &mut session, "t", "id, v");
    let owner = cluster
        .nodes
        .iter_mut()
        .find(|node| !testbed::cluster::owned_by(&tasks, &node.id).is_empty());
    owner.unwrap().freeze();
    session.run("INSERT INTO t VALUES (1, 1)");
    super::wait_until_equal(&pipeline, &mut session, "t", "id, v");
    assert_eq!(super::briefs(&pipeline, "t"), ["r0", "c1"]);
    cluster.admin(&["delete", pipeline.name()]).succeeded();
    wait::until("the slot is gone", || slot(&mut session, "slot_name").is_none());
}

#[test]
fn a_slot_stays_when_its_pipeline_is_deleted_in_the_cluster_that_it_has_left() {
    let (mut session, pipeline) = published(Postgres::shared(), SMALL_TABLE);
    let pipeline = pipeline.to(Kafka::shared());
    let mut earlier = Tailrace::spawn(&["node", "--data-dir", &tailrace::data_dir(), "--listen", "127.0.0.1:0"]);
    earlier.admin(&["apply", &pipeline.file()]).succeeded();
    super::wait_until_equal(&pipeline, &mut session, "t", "id, v");
    earlier.admin(&["pause", pipeline.name()]).succeeded();
    wait_until_free(&mut session);

    let _later = Tailrace::run(&pipeline);
    session.run("INSERT INTO t VALUES (1, 1)");
    super::wait_until_equal(&pipeline, &mut session, "t", "id, v");
    let reader = slot(&mut session, "active_pid");
    earlier.admin(&["delete", pipeline.name()]).succeeded();
    earlier.logged("stays, since another cluster reads it");
    assert_eq!(slot(&mut session, "active_pid"), reader);
}
