//! Where a task starts, and where it resumes.

use testbed::{Audit, Kafka, Load, MySql, Tailrace, mysql};

use crate::scene::{Followed, brief, briefs, failed_task, small_table};

#[test]
fn latest_starts_after_what_exists_and_each_run_goes_on_from_the_last() {
    let kafka = Kafka::shared();
    let (mut session, pipeline) = small_table(MySql::shared());
    let pipeline = pipeline.to(kafka).start("latest");
    Tailrace::catch_up(&pipeline);
    session.run("INSERT INTO t VALUES (1, 1)");
    Tailrace::catch_up(&pipeline);
    assert_eq!(briefs(kafka, &pipeline.topic("t")), ["c1"]);
    session.run("DELETE FROM t WHERE id = 0");
    Tailrace::catch_up(&pipeline);
    assert_eq!(briefs(kafka, &pipeline.topic("t")), ["c1", "d0"]);
}

#[test]
fn earliest_starts_at_the_oldest_change_that_the_binlog_holds() {
    let mysql = MySql::start();
    let (mut session, pipeline) = small_table(&mysql);
    mysql.purge_binlog();
    session.run("INSERT INTO t VALUES (1, 1); FLUSH BINARY LOGS; UPDATE t SET v = 2 WHERE id = 0");
    let records = Tailrace::catch_up(&pipeline.start("earliest")).records();
    assert_eq!(records.iter().map(brief).collect::<Vec<_>>(), ["c1", "u0"]);
}

#[test]
fn holes_and_tags_in_the_gtid_set_survive_a_restart() {
    const SERVER: &str = "aaaaaaaa-bbbb-cccc-dddd-eeeeeeeeeeee";
    let mysql = MySql::start();
    let mut followed = Followed::start(&mysql);
    let insert = |gtid: &str, id: u32| {
        format!("SET gtid_next = '{SERVER}:{gtid}'; INSERT INTO t VALUES ({id}, 1); SET gtid_next = AUTOMATIC;")
    };
    // MySQL 8.0 has no tags.
    let tagged = if mysql::version() == "8.0" {
        ["501", "502"]
    } else {
        ["ops:1", "ops:2"]
    };
    followed
        .session
        .run(&[insert("1", 1), insert("900", 2), insert(tagged[0], 3)].concat());
    assert_eq!(followed.briefs(), ["c1", "c2", "c3"]);

    followed.tailrace.stop();
    followed.session.run(&[insert("41", 4), insert(tagged[1], 5)].concat());
    followed.tailrace.start_again();
    assert_eq!(followed.briefs(), ["c4", "c5"]);
}

#[test]
fn quiet_tables_do_not_pin_the_position_to_a_binlog_that_is_then_purged() {
    let (mysql, kafka) = (MySql::start(), Kafka::shared());
    let (mut session, pipeline) = small_table(&mysql);
    let pipeline = pipeline.to(kafka);
    Tailrace::catch_up(&pipeline);
    mysql
        .create_database("other")
        .run("CREATE TABLE busy (n INT); INSERT INTO busy VALUES (1)");
    Tailrace::catch_up(&pipeline);

    mysql.purge_binlog();
    session.run("INSERT INTO t VALUES (1, 1)");
    Tailrace::catch_up(&pipeline);
    assert_eq!(briefs(kafka, &pipeline.topic("t")), ["r0", "c1"]);
}

#[test]
fn a_purged_binlog_stops_only_that_task_with_the_cause_and_the_fix() {
    let (healthy, purged, kafka) = (MySql::shared(), MySql::start(), Kafka::shared());
    let mut load = Load::create("purge", &[healthy, &purged], 50);
    let pipeline = load.pipeline().from(&[healthy, &purged]).to(kafka);
    Tailrace::catch_up(&pipeline);
    load.update_all(1);
    let executed = purged.executed();
    let (server, missed) = (
        executed.split(':').next().unwrap(),
        executed.rsplit('-').next().unwrap(),
    );
    purged.purge_binlog();

    load.start();
    let (mut tailrace, audit) = (Tailrace::run(&pipeline), Audit::start(kafka, &pipeline));
    let task = failed_task(&mut tailrace, "s2");
    for phrase in ["purged", &format!("{server}:{missed}"), "tailrace copy"] {
        assert!(task.contains(phrase), "{phrase:?} is not in {task}");
    }
    audit.wait_for_fresh_changes(&["s1"]);
    assert_eq!(audit.streamed_from("s2"), 0, "the task went on across the gap");

    tailrace.stop();
    Tailrace::try_catch_up(&pipeline).failed().said(&["s2", "purged"]);
}
