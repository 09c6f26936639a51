//! A source that cannot give all changes or all rows says so.

use serde_json::{Value, json};
use testbed::machine::{self, unique};
use testbed::mysql::{PASSWORD, Session};
use testbed::tailrace::Outcome;
use testbed::{MySql, Pipeline, Tailrace, wait};

use crate::scene::{brief, small_table};

/// This function runs a pipeline until it has caught up, each time from its last checkpoint.
pub fn resuming(pipeline: &Pipeline) -> impl Fn() -> Outcome + use<> {
    let (file, folder) = (pipeline.file(), machine::scratch("data"));
    move || {
        Tailrace::command(&[
            "run",
            &file,
            "--data-dir",
            folder.to_str().unwrap(),
            "--until-caught-up",
        ])
    }
}

fn rows(outcome: &Outcome) -> Vec<Value> {
    outcome.records().iter().map(|record| record["after"].clone()).collect()
}

#[test]
fn a_filter_that_leaves_captured_tables_out_is_refused_by_name() {
    let primary = MySql::start_with(&["--binlog-do-db=logged"]);
    primary
        .create_database("logged")
        .run("CREATE TABLE t (id INT PRIMARY KEY); CREATE TABLE u LIKE t");
    let (_, unlogged) = small_table(&primary);
    Tailrace::try_catch_up(&unlogged)
        .failed()
        .said(&["binlog-do-db=logged"]);
    Tailrace::check(&unlogged).failed().said(&["binlog-do-db=logged"]);
    let logged = Pipeline::new(&unique("p"), "logged").from(&[&primary]);
    Tailrace::catch_up(&logged);
    Tailrace::try_catch_up(&logged.clone().set("source", "tables", ["*.t"]))
        .failed()
        .said(&["binlog-do-db=logged"]);

    let replica = primary.replica();
    replica.catch_up_with(&primary);
    let on_replica = logged.from(&[&replica]);
    let mut following = Tailrace::run(&on_replica);
    following.wait_for_metric("tailrace_task_up", &[], |up| up == 1.0);
    replica.run("STOP REPLICA; CHANGE REPLICATION FILTER REPLICATE_WILD_IGNORE_TABLE = ('log%.u'); START REPLICA");
    following
        .finish()
        .failed()
        .said(&["replicate-wild-ignore-table=log%.u", "logged.u"]);
    Tailrace::catch_up(&on_replica.set("source", "tables", ["logged.t"]));

    let mariadb = MySql::start_mariadb(&["--binlog-ignore-db=quiet", "--replicate-ignore-db=far", "--read-only"]);
    for (database, option) in [("quiet", "binlog-ignore-db=quiet"), ("far", "replicate-ignore-db=far")] {
        Tailrace::try_catch_up(&Pipeline::new(&unique("p"), database).from(&[&mariadb]))
            .failed()
            .said(&[option]);
    }
}

/// This function makes an account that may read the binlog, and what `grants` give it, with `#` for its name.
pub fn account(session: &mut Session, grants: &str) -> String {
    let user = unique("some");
    session.run(&format!(
        "CREATE USER {user} IDENTIFIED BY '{PASSWORD}'; GRANT REPLICATION SLAVE, REPLICATION CLIENT ON *.* TO {user}; {}",
        grants.replace('#', &user)
    ));
    user
}

#[test]
fn an_account_that_may_read_only_some_matching_tables_is_told_the_grant() {
    for server in [MySql::shared(), MySql::shared_mariadb()] {
        let (mut session, pipeline) = small_table(server);
        session.run("CREATE TABLE hidden LIKE t; INSERT INTO hidden VALUES (1, 1)");
        let (user, database) = (account(&mut session, "GRANT SELECT ON t TO #"), session.database());
        let pipeline = pipeline.set("source", "user", &*user);
        let grant = format!("GRANT SELECT ON `{database}`.* TO '{user}'@'%';");
        Tailrace::check(&pipeline).failed().said(&[&grant]);
        Tailrace::try_catch_up(&pipeline).failed().said(&[&grant]);
        let named = pipeline.clone().set("source", "tables", [format!("{database}.t")]);
        assert_eq!(Tailrace::catch_up(&named).records().len(), 1);

        session.run(&grant);
        assert_eq!(Tailrace::catch_up(&pipeline).records().len(), 2);
    }
}

#[test]
fn an_account_needs_only_the_columns_that_are_not_excluded() {
    for server in [MySql::shared(), MySql::shared_mariadb()] {
        let database = unique("columns");
        let mut session = server.create_database(&database);
        session.run(
            "CREATE TABLE t (ssn INT NOT NULL, id INT PRIMARY KEY, card INT NOT NULL, v INT); INSERT INTO t VALUES (7, 1, 7, 1)",
        );
        let user = account(&mut session, "GRANT SELECT (id, v), REFERENCES (card) ON t TO #");
        let whole = Pipeline::new(&unique("p"), &database)
            .from(&[server])
            .set("source", "user", &*user);
        let whole = whole.set("source", "tables", [format!("{database}.t")]);
        assert!(
            Tailrace::try_catch_up(&whole)
                .failed()
                .said(&["GRANT SELECT ON", ".t"])
                .records()
                .is_empty()
        );

        let excluded = ["ssn", "card"].map(|column| format!("{database}.t.{column}"));
        let pipeline = whole.set("format", "exclude_columns", excluded);
        let grant = format!("GRANT REFERENCES ON `{database}`.`t` TO '{user}'@'%';");
        Tailrace::check(&pipeline).failed().said(&[&grant]);
        assert!(
            Tailrace::try_catch_up(&pipeline)
                .failed()
                .said(&[&grant])
                .records()
                .is_empty()
        );
        session.run(&grant);

        let lacking = pipeline
            .clone()
            .set("format", "exclude_columns", [format!("{database}.t.card")]);
        Tailrace::check(&lacking)
            .failed()
            .said(&["may not read its column ssn"]);
        assert!(
            Tailrace::try_catch_up(&lacking)
                .failed()
                .said(&["may not read its column ssn"])
                .records()
                .is_empty()
        );

        Tailrace::check(&pipeline).succeeded();
        let run = resuming(&pipeline);
        assert_eq!(rows(&run().succeeded()), [json!({"id": 1, "v": 1})]);
        session.run("INSERT INTO t VALUES (7, 2, 7, 2); DELETE FROM t WHERE id = 1");
        assert_eq!(
            run().succeeded().records().iter().map(brief).collect::<Vec<_>>(),
            ["c2", "d1"]
        );
    }
}

#[test]
fn a_column_that_cannot_be_copied_or_decoded_holds_back_only_its_table() {
    let server = MySql::start_mariadb(&["--mysql56-temporal-format=OFF"]);
    let (mut session, pipeline) = small_table(&server);
    session.run("CREATE TABLE a_year (id INT PRIMARY KEY, y YEAR(2)); INSERT INTO a_year VALUES (1, 26)");
    let run = resuming(&pipeline);
    assert_eq!(
        rows(&run().failed().said(&["a_year", "year(2)"])),
        [json!({"id": 0, "v": 0})]
    );

    session.run(
        "CREATE TABLE a_time (id INT PRIMARY KEY, at DATETIME(3)); INSERT INTO a_time VALUES (1, NOW());
         INSERT INTO t VALUES (1, 1)",
    );
    assert_eq!(
        rows(&run().failed().said(&["a_time", "FORCE"])),
        [json!({"id": 1, "v": 1})]
    );
    Tailrace::check(&pipeline)
        .failed()
        .said(&["a_year", "a_time", "its binlog holds full rows"]);
}

/// A binlog file says only in which second it was begun.
fn wait_for_next_second(server: &MySql) {
    let now = server.value("SELECT UNIX_TIMESTAMP()");
    wait::until("a second has passed", || server.value("SELECT UNIX_TIMESTAMP()") != now);
}

pub fn reset_statement(server: &MySql) -> &'static str {
    let is_old = server.is_mariadb() || testbed::mysql::version() == "8.0";
    if is_old {
        "RESET MASTER"
    } else {
        "RESET BINARY LOGS AND GTIDS"
    }
}

fn write_rows(session: &mut Session, ids: std::ops::Range<u32>) {
    ids.for_each(|id| session.run(&format!("INSERT INTO t VALUES ({id}, 1)")));
}

fn a_reset_binlog_stops_the_task(server: &MySql) {
    let (mut session, pipeline) = small_table(server);
    let (quiet, busy) = (resuming(&pipeline), resuming(&pipeline));
    quiet().succeeded();
    busy().succeeded();
    session.run("FLUSH BINARY LOGS; INSERT INTO t VALUES (1, 1); FLUSH BINARY LOGS");
    assert_eq!(busy().succeeded().records().len(), 1);

    wait_for_next_second(server);
    session.run(reset_statement(server));
    for file in 1..6 {
        write_rows(&mut session, file * 10..file * 10 + 10);
        session.run("FLUSH BINARY LOGS");
    }
    for run in [quiet, busy] {
        assert!(
            run()
                .failed()
                .said(&["binlog was reset", "tailrace copy"])
                .records()
                .is_empty()
        );
    }
}

#[test]
fn a_reset_binlog_stops_the_task_on_mysql_also_while_it_reads() {
    let server = MySql::start();
    a_reset_binlog_stops_the_task(&server);

    // The file that is being read keeps its name, so the server does not hang up.
    server.run(reset_statement(&server));
    let (mut session, pipeline) = small_table(&server);
    session
        .run("ALTER TABLE t ADD padding TEXT; UPDATE t SET padding = REPEAT('x', 50000); ALTER TABLE t DROP padding");
    let mut following = Tailrace::run(&pipeline);
    following.wait_for_rows(1);
    wait_for_next_second(&server);
    session.run(reset_statement(&server));
    write_rows(&mut session, 1..20);
    assert_eq!(
        following
            .finish()
            .failed()
            .said(&["reset", "tailrace copy"])
            .records()
            .len(),
        1
    );
}

#[test]
fn a_reset_binlog_stops_the_task_without_gtids_and_on_mariadb() {
    let server = MySql::start_with(&["--gtid-mode=OFF", "--enforce-gtid-consistency=OFF"]);
    server.run("GRANT PROCESS ON *.* TO cdc");
    a_reset_binlog_stops_the_task(&server);
    a_reset_binlog_stops_the_task(&MySql::start_mariadb(&[]));
}

#[test]
fn a_task_that_read_a_replica_goes_on_at_the_primary_unless_that_was_reset() {
    let primary = MySql::start();
    let (replica, (mut session, pipeline)) = (primary.replica(), small_table(&primary));
    let folder = machine::scratch("data");
    let run_on = |server: &MySql| {
        let file = pipeline.clone().from(&[server]).file();
        Tailrace::command(&[
            "run",
            &file,
            "--data-dir",
            folder.to_str().unwrap(),
            "--until-caught-up",
        ])
    };
    for (id, server) in (1..).zip([&replica, &replica, &primary, &replica]) {
        write_rows(&mut session, id..id + 1);
        replica.catch_up_with(&primary);
        assert!(rows(&run_on(server).succeeded()).contains(&json!({"id": id, "v": 1})));
    }
    replica.run("STOP REPLICA");
    session.run(reset_statement(&primary));
    write_rows(&mut session, 10..40);
    assert!(
        run_on(&primary)
            .failed()
            .said(&["binlog was reset"])
            .records()
            .is_empty()
    );
}
