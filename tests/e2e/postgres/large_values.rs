//! An update leaves out the large values that it does not change, and no sink may lose them.

use testbed::lake::Lake;
use testbed::{Kafka, Postgres, Tailrace};

use super::{assert_equal, assert_mirrored, briefs, copied, published};

const DOCUMENTS: &str = "CREATE TABLE t (id int PRIMARY KEY, v int, body text NOT NULL);
    INSERT INTO t SELECT id, 0, (SELECT string_agg(md5(id::text || n), '') FROM generate_series(1, 300) n) FROM generate_series(1, 40) id";
const UPDATES: [&str; 4] = [
    "UPDATE t SET v = v + 1",
    "UPDATE t SET id = -id WHERE id % 2 = 0",
    "UPDATE t SET body = reverse(body) WHERE id = 3; UPDATE t SET v = 7 WHERE id = 3",
    "UPDATE t SET v = 9 WHERE id = 5; DELETE FROM t WHERE id = 5",
];

#[test]
fn the_placeholder_is_never_the_last_word_on_a_topic_even_after_a_kill() {
    let (mut session, pipeline) = copied(Postgres::shared(), DOCUMENTS);
    UPDATES.iter().for_each(|sql| session.run(sql));
    // The lock keeps the look-ups from running, so the task is killed with all of them pending.
    let mut locker = Postgres::shared().session(&session.database);
    locker.run("BEGIN; LOCK t");
    let mut tailrace = Tailrace::run(&pipeline);
    tailrace.wait_for_rows(64);
    tailrace.process.kill();
    assert!(
        Kafka::shared()
            .read(&pipeline.topic("t"))
            .iter()
            .any(|record| record.value["after"]["body"] == "__debezium_unavailable_value")
    );
    locker.run("COMMIT");
    Tailrace::catch_up(&pipeline);
    assert_equal(&pipeline, &mut session, "t", "id, v, body");
    assert_eq!(
        briefs(&pipeline, "t")
            .iter()
            .filter(|brief| brief.starts_with('u'))
            .count(),
        43
    );
}

#[test]
fn a_mirror_keeps_large_values_also_across_a_change_of_key() {
    let (mut session, pipeline) = published(Postgres::shared(), DOCUMENTS);
    let lake = Lake::folder();
    let pipeline = lake.take(pipeline, "upsert");
    Tailrace::catch_up(&pipeline);
    UPDATES.iter().for_each(|sql| session.run(sql));
    Tailrace::catch_up(&pipeline);
    assert_mirrored(&lake, &mut session, "t", "id, v, body");
}

#[test]
fn with_whole_old_rows_each_record_is_whole() {
    let (mut session, pipeline) = copied(
        Postgres::shared(),
        &format!("{DOCUMENTS}; ALTER TABLE t REPLICA IDENTITY FULL"),
    );
    session.run("UPDATE t SET v = 1 WHERE id = 1");
    Tailrace::catch_up(&pipeline);
    let records = Kafka::shared().read(&pipeline.topic("t"));
    let (update, body) = (
        &records[records.len() - 1].value,
        session.value("SELECT body FROM t WHERE id = 1"),
    );
    assert_eq!(
        (records.len(), &update["before"]["body"], &update["after"]["body"]),
        (41, &body.clone().into(), &body.into())
    );
}
