//! Only committed work is published, in commit order; what cannot be published rightly stops the task.

use testbed::MySql;

use crate::scene::Followed;

const NOTHING: [&str; 0] = [];

#[test]
fn work_that_is_rolled_back_is_not_published() {
    let mut followed = Followed::start(MySql::shared());
    followed.session.run(
        "BEGIN; INSERT INTO t VALUES (1, 1); ROLLBACK;
         BEGIN; INSERT INTO t VALUES (2, 1); SAVEPOINT a; INSERT INTO t VALUES (3, 1); ROLLBACK TO a;
           SAVEPOINT b; INSERT INTO t VALUES (4, 1); RELEASE SAVEPOINT b; COMMIT",
    );
    assert_eq!(followed.briefs(), ["c2", "c4"]);
}

#[test]
fn an_xa_transaction_is_published_at_its_commit_even_after_a_kill_and_never_if_rolled_back() {
    let mysql = MySql::start();
    let mut followed = Followed::start(&mysql);
    let database = followed.session.database();
    let prepare = |xid: &str, id: u32| {
        mysql.run(&format!(
            "XA START {xid}; INSERT INTO {database}.t VALUES ({id}, 1); XA END {xid}; XA PREPARE {xid}"
        ));
    };
    prepare("'kept', 'branch', 7", 1);
    prepare("'undone'", 2);
    followed
        .session
        .run("XA START 'quick'; INSERT INTO t VALUES (3, 1); XA END 'quick'; XA COMMIT 'quick' ONE PHASE");
    assert_eq!(followed.briefs(), ["c3"]);

    followed.tailrace.process.kill();
    followed.tailrace.start_again();
    assert_eq!(followed.briefs(), NOTHING);
    followed
        .session
        .run("INSERT INTO t VALUES (4, 1); XA ROLLBACK 'undone'; XA COMMIT 'kept', 'branch', 7");
    assert_eq!(followed.briefs(), ["c4", "c1"]);

    followed.tailrace.process.kill();
    followed.tailrace.start_again();
    assert_eq!(followed.briefs(), NOTHING);
}

#[test]
fn transactions_are_published_in_the_order_of_their_commits() {
    let mysql = MySql::shared();
    let mut followed = Followed::start(mysql);
    let database = followed.session.database();
    let mut slow = mysql.session();
    slow.run(&format!("BEGIN; INSERT INTO {database}.t VALUES (1, 1)"));
    followed.session.run("INSERT INTO t VALUES (2, 1)");
    assert_eq!(followed.briefs(), ["c2"]);
    slow.run("COMMIT");
    assert_eq!(followed.briefs(), ["c1"]);
}

#[test]
fn a_compressed_transaction_is_published() {
    let mut followed = Followed::start(MySql::shared());
    followed.session.run(
        "SET binlog_transaction_compression = ON; INSERT INTO t VALUES (1, 1), (2, 1); DELETE FROM t WHERE id = 1",
    );
    assert_eq!(followed.briefs(), ["c1", "c2", "d1"]);
}

#[test]
fn a_session_that_logs_less_than_whole_rows_stops_the_task_and_the_setting_is_named() {
    let mysql = MySql::start();
    for (setting, value) in [("binlog_row_image", "MINIMAL"), ("binlog_format", "STATEMENT")] {
        let mut followed = Followed::start(&mysql);
        followed
            .session
            .run(&format!("SET {setting} = {value}; UPDATE t SET v = v + 1"));
        followed.tailrace.finish().failed().said(&[setting]);
    }
}
