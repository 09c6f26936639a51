//! Each committed row arrives once, through kills and beside a copy.

use std::collections::BTreeSet;

use testbed::{Kafka, Postgres, Tailrace, wait};

use super::{SMALL_TABLE, assert_equal, briefs, copied, published, wait_until_equal};

#[test]
fn rows_that_share_an_lsn_arrive_once_through_a_kill() {
    const ROWS: usize = 30_000;
    let (mut session, pipeline) = copied(Postgres::shared(), SMALL_TABLE);
    let file = testbed::machine::scratch("rows").join("rows");
    testbed::machine::write(&file, (1..=ROWS).map(|id| format!("{id}\t0\n")).collect::<String>());
    session.run(&format!("COPY t FROM '{}'", file.display()));
    let mut slow = Tailrace::run(&pipeline.clone().set("limits", "rows_per_second", 1234));
    slow.wait_for_metric("tailrace_rows_out_total", &[], |rows| rows > 0.0);
    slow.process.kill();
    Tailrace::catch_up(&pipeline);
    let briefs = briefs(&pipeline, "t");
    assert_eq!((briefs.len(), BTreeSet::from_iter(&briefs).len()), (ROWS + 1, ROWS + 1));
}

#[test]
fn only_what_is_committed_arrives_and_no_row_between_two_runs_is_skipped() {
    let (mut session, pipeline) = copied(Postgres::shared(), SMALL_TABLE);
    let mut early = Postgres::shared().session(&session.database);
    early.run("BEGIN; INSERT INTO t VALUES (9, 0)");
    for id in [1, 2] {
        session.run(&format!(
            "BEGIN; INSERT INTO t VALUES ({id}, 0); SAVEPOINT s; INSERT INTO t VALUES (7, 0); ROLLBACK TO s; COMMIT"
        ));
        session.run("BEGIN; INSERT INTO t VALUES (8, 0); ROLLBACK");
        Tailrace::catch_up(&pipeline);
    }
    early.run("COMMIT");
    Tailrace::catch_up(&pipeline);
    assert_eq!(briefs(&pipeline, "t"), ["r0", "c1", "c2", "c9"]);
}

#[test]
fn a_copy_under_writes_ends_equal_and_verifies_meanwhile() {
    let tables = "CREATE EXTENSION citext; CREATE TABLE t (name citext, id int, v int, PRIMARY KEY (name, id));
        INSERT INTO t SELECT (ARRAY['a', 'B', 'c''', 'D\\'])[n % 4 + 1], n, 0 FROM generate_series(1, 3000) n";
    let (mut session, pipeline) = published(Postgres::shared(), tables);
    let pipeline = pipeline.to(Kafka::shared()).set("source.copy", "chunk_rows", 50);
    let mut tailrace = Tailrace::run(&pipeline);
    let is_done = std::sync::atomic::AtomicBool::new(false);
    let database = session.database.clone();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let mut writer = Postgres::shared().session(&database);
            for step in (0..20_000).take_while(|_| !is_done.load(std::sync::atomic::Ordering::Relaxed)) {
                let id = step * 37 % 3000;
                writer.run(&format!("UPDATE t SET v = v + 1, id = -id WHERE id IN ({id}, -{id} - 1); DELETE FROM t WHERE id = {id} + 2 AND id % 50 = 0"));
                std::thread::sleep(std::time::Duration::from_millis(5));
            }
        });
        tailrace.logged("copied table");
        wait::until("the copy is committed", || {
            crate::folding::states(&mut tailrace).is_empty()
        });
        let verified = tailrace.admin(&["verify", pipeline.name()]);
        is_done.store(true, std::sync::atomic::Ordering::Relaxed);
        verified.succeeded();
    });
    wait_until_equal(&pipeline, &mut session, "t", "name, id, v");
}

#[test]
fn a_copy_waits_for_a_commit_that_is_streamed_before_it_is_visible() {
    let server = Postgres::start(&[]);
    let (mut session, pipeline) = copied(&server, SMALL_TABLE);
    server.configure("synchronous_standby_names", "absent");
    let mut writer = server.session(&session.database);
    wait::until("commits wait", || {
        writer.value("SHOW synchronous_standby_names") == "absent"
    });
    let waits = "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'SyncRep'";
    let writing = std::thread::spawn(move || writer.run("UPDATE t SET v = 1"));
    wait::until("the commit waits", || session.value(waits) == "1");
    Tailrace::run(&pipeline).wait_for_rows(1);

    // The task that sent the update is gone, so the next one must find out for itself that it is not visible.
    let mut tailrace = Tailrace::run(&pipeline);
    tailrace.logged("reading 127.0.0.1");
    tailrace.admin(&["copy", pipeline.name(), "public.t"]).succeeded();
    let asks = "SELECT count(*) FROM pg_stat_activity WHERE query = 'SELECT to_json(pg_current_snapshot())'";
    wait::until("the copy waits", || session.value(asks) != "0");
    server.configure("synchronous_standby_names", "");
    writing.join().unwrap();
    tailrace.logged("copied table");
    tailrace.stop();
    let values = Vec::from_iter(
        Kafka::shared()
            .read(&pipeline.topic("t"))
            .iter()
            .map(|record| record.value["after"]["v"].clone()),
    );
    assert_eq!(values, [0, 1, 1]);
    assert_equal(&pipeline, &mut session, "t", "id, v");
}

#[test]
fn a_stalled_sink_does_not_cost_the_connection() {
    let (mut session, pipeline) = published(Postgres::shared(), "CREATE TABLE t (id int PRIMARY KEY, v text)");
    let mut tailrace = Tailrace::run(
        &pipeline
            .set("source", "read_timeout", "3s")
            .set("limits", "rows_per_second", 1),
    );
    tailrace.logged("copied table");
    let reader = "SELECT active_pid FROM pg_replication_slots WHERE database = current_database()";
    let first = session.value(reader);
    session.run("INSERT INTO t SELECT n, repeat('x', 1000) FROM generate_series(1, 30000) n");
    tailrace.printed(7);
    assert_eq!(session.value(reader), first);
}
