//! A task follows a promotion only if the new primary holds all that has been sent, and the slot.

use testbed::postgres::version;
use testbed::{Kafka, Postgres, Tailrace, wait};

use super::{SMALL_TABLE, briefs, copied, published, slot, wait_until_equal};

#[test]
fn a_promotion_with_synchronised_slots_loses_and_repeats_nothing() {
    let mut primary = Postgres::start(&[]);
    let (mut session, pipeline) = published(&primary, SMALL_TABLE);
    let standby = primary.standby("standby");
    if version() >= 17 {
        primary.configure("synchronized_standby_slots", "standby");
    }
    let pipeline = pipeline
        .shard("s1", &[standby.address(), primary.address()])
        .to(Kafka::shared());
    let mut tailrace = Tailrace::run(&pipeline);
    wait_until_equal(&pipeline, &mut session, "t", "id, v");
    let (mut promoted, mut last) = (standby.session(&session.database), 0);
    wait::until("the standby has the slot", || {
        last += 1;
        session.run(&format!("INSERT INTO t VALUES ({last}, 0)"));
        // The copy becomes lasting only once the primary's slot has passed a list of running transactions.
        session.run("CHECKPOINT");
        version() < 17 || slot(&mut promoted, "slot_name").is_some()
    });
    wait_until_equal(&pipeline, &mut session, "t", "id, v");
    session.run(&format!("INSERT INTO t VALUES ({}, 0)", last + 1));
    wait::until("the standby has the last row", || {
        promoted.value("SELECT max(id) FROM t") == (last + 1).to_string()
    });
    primary.crash();
    standby.promote();
    promoted.run(&format!("INSERT INTO t VALUES ({}, 0)", last + 2));
    if version() < 17 {
        tailrace.finish().failed().said(&["is missing", "synchronise slots"]);
        return;
    }
    wait_until_equal(&pipeline, &mut promoted, "t", "id, v");
    assert_eq!(
        briefs(&pipeline, "t")[1..],
        Vec::from_iter((1..=last + 2).map(|id| format!("c{id}")))
    );
}

#[test]
fn a_standby_that_lacks_what_was_sent_stops_the_task_and_so_does_another_cluster() {
    let mut primary = Postgres::start(&[]);
    let (mut session, pipeline) = copied(&primary, SMALL_TABLE);
    let mut standby = primary.standby("standby");
    standby.stop();
    session.run("INSERT INTO t VALUES (1, 1)");
    Tailrace::catch_up(&pipeline);
    primary.crash();
    standby.start_again();
    standby.promote();
    let moved = pipeline.clone().shard("s1", &[standby.address()]);
    Tailrace::try_catch_up(&moved)
        .failed()
        .said(&["was promoted at", "lacks the changes"]);

    let other = Postgres::start_unrelated();
    other
        .create_database(&session.database)
        .run(&format!("{SMALL_TABLE}; CREATE PUBLICATION tailrace FOR ALL TABLES"));
    Tailrace::try_catch_up(&pipeline.shard("s1", &[other.address()]))
        .failed()
        .said(&["is another cluster"]);
}
