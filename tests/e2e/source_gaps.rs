//! What a MySQL source cannot see or count, it refuses or shows as a table's state.

use serde_json::json;
use testbed::machine::unique;
use testbed::mysql::numbers;
use testbed::{Kafka, MySql, Pipeline, Tailrace};

use crate::folding::{states, wait_for_state, wait_until_equal};
use crate::scene::{brief, small_table};
use crate::source_faults::{account, resuming};

#[test]
fn the_tables_below_a_hidden_parent_are_diverged_until_it_is_granted_and_they_are_copied() {
    for server in [MySql::shared_hiding_cascades(), MySql::shared_mariadb()] {
        let database = unique("between");
        let mut session = server.create_database(&database);
        session.run(
            "CREATE TABLE top (id INT PRIMARY KEY); INSERT INTO top VALUES (1), (2), (3);
             CREATE TABLE link (id INT PRIMARY KEY, top INT, FOREIGN KEY (top) REFERENCES top (id) ON DELETE CASCADE);
             CREATE TABLE leaf (id INT PRIMARY KEY, link INT, FOREIGN KEY (link) REFERENCES link (id) ON DELETE CASCADE);
             INSERT INTO link SELECT id, id FROM top; INSERT INTO leaf SELECT id, id FROM top",
        );
        let user = account(&mut session, "GRANT SELECT ON top TO #; GRANT SELECT ON leaf TO #");
        let pipeline = Pipeline::new(&unique("p"), &database)
            .from(&[server])
            .to(Kafka::shared());
        let tables = ["top", "leaf"].map(|table| format!("{database}.{table}"));
        let pipeline = pipeline.set("source", "user", &*user).set("source", "tables", tables);
        let grant = format!("GRANT SELECT ON `{database}`.`link` TO '{user}'@'%';");
        Tailrace::check(&pipeline).said(&[&grant]);

        let mut tailrace = Tailrace::run(&pipeline);
        wait_until_equal(&pipeline, &mut session, "leaf", "id, link");
        session.run("INSERT INTO top VALUES (4); UPDATE top SET id = 5 WHERE id = 4; INSERT INTO top VALUES (6)");
        wait_until_equal(&pipeline, &mut session, "top", "id");
        // No update can cascade to it.
        wait_for_state(&mut tailrace, "leaf", "streaming");
        session.run("DELETE FROM top WHERE id = 1");
        assert!(wait_for_state(&mut tailrace, "leaf", "diverged").contains("link"));
        assert!(states(&mut tailrace)["leaf"].to_string().contains(&grant));
        wait_for_state(&mut tailrace, "top", "streaming");

        session.run(&grant);
        tailrace
            .admin(&["copy", pipeline.name(), &format!("{database}.leaf")])
            .succeeded();
        wait_for_state(&mut tailrace, "leaf", "streaming");
        session.run("DELETE FROM top WHERE id = 2");
        wait_until_equal(&pipeline, &mut session, "leaf", "id, link");
        wait_for_state(&mut tailrace, "leaf", "streaming");
    }
}

#[test]
fn a_table_without_a_key_is_diverged_only_if_its_copy_has_repeated_rows() {
    let database = unique("repeats");
    let mut session = MySql::shared().create_database(&database);
    session.run(&format!(
        "CREATE TABLE a_restarted (v INT); INSERT INTO a_restarted SELECT n FROM {};
         CREATE TABLE b_written (v INT); CREATE TABLE c_undone (v INT);
         CREATE TABLE d_quiet (v INT); INSERT INTO d_quiet VALUES (1), (1)",
        numbers(400)
    ));
    let pipeline = Pipeline::new(&unique("p"), &database)
        .from(&[MySql::shared()])
        .to(Kafka::shared());
    let slow = pipeline
        .clone()
        .set("limits", "rows_per_second", 20)
        .set("source.copy", "connections", 1);
    let mut tailrace = Tailrace::run(&slow);
    tailrace.wait_for_metric("tailrace_rows_out_total", &[], |sent| sent > 0.0);
    tailrace.process.kill();
    session.run("INSERT INTO b_written VALUES (1); INSERT INTO c_undone VALUES (1); DELETE FROM c_undone");

    let mut tailrace = Tailrace::run(&pipeline);
    for table in ["a_restarted", "b_written"] {
        assert!(wait_for_state(&mut tailrace, table, "diverged").contains("twice"));
    }
    tailrace.logged(&format!("repaired table {database}.c_undone"));
    ["c_undone", "d_quiet"]
        .iter()
        .for_each(|table| drop(wait_for_state(&mut tailrace, table, "streaming")));
    assert!(
        !tailrace
            .process
            .log()
            .contains(&format!("repairing table {database}.d_quiet"))
    );

    for table in ["a_restarted", "b_written"] {
        tailrace
            .admin(&["copy", pipeline.name(), &format!("{database}.{table}")])
            .succeeded();
        wait_for_state(&mut tailrace, table, "streaming");
    }
    tailrace.admin(&["verify", pipeline.name()]).succeeded();
}

#[test]
fn patterns_ignore_case_where_the_server_folds_names() {
    let server = MySql::start_mariadb(&["--lower-case-table-names=1"]);
    let mut session = server.create_database("Shop");
    session.run(
        "CREATE TABLE Orders (id INT PRIMARY KEY); CREATE TABLE Secrets LIKE Orders;
         INSERT INTO Orders VALUES (1); INSERT INTO Secrets VALUES (7)",
    );
    let pipeline = Pipeline::new(&unique("p"), "Shop").from(&[&server]);
    let pipeline = pipeline.set("source", "exclude_tables", ["shop.Secret*"]);
    Tailrace::check(&pipeline).succeeded().said(&["tables to capture: 1"]);
    let run = resuming(&pipeline);
    let sent = || Vec::from_iter(run().succeeded().records().iter().map(brief));
    assert_eq!(sent(), ["r1"]);
    session.run("INSERT INTO Orders VALUES (2); INSERT INTO Secrets VALUES (8)");
    assert_eq!(sent(), ["c2"]);
}

#[test]
fn an_account_with_column_grants_must_see_the_name_of_every_table_that_a_pattern_matches() {
    for server in [MySql::shared(), MySql::shared_mariadb()] {
        let (mut session, pipeline) = small_table(server);
        session.run("CREATE TABLE quiet LIKE t; INSERT INTO quiet VALUES (1, 1)");
        let (user, database) = (
            account(&mut session, "GRANT SELECT (id), REFERENCES ON t TO #"),
            session.database(),
        );
        let pipeline = pipeline.set("source", "user", &*user);
        let pipeline = pipeline.set("format", "exclude_columns", [format!("{database}.t.v")]);
        let grant = format!("GRANT REFERENCES ON `{database}`.* TO '{user}'@'%';");
        Tailrace::check(&pipeline).failed().said(&[&grant]);
        assert!(
            Tailrace::try_catch_up(&pipeline)
                .failed()
                .said(&[&grant])
                .records()
                .is_empty()
        );

        session.run(&grant);
        let run = resuming(&pipeline);
        let records = run().failed().said(&["GRANT SELECT ON", "`quiet`"]).records();
        assert_eq!(
            Vec::from_iter(records.iter().map(|record| &record["after"])),
            [&json!({"id": 0})]
        );

        session.run("CREATE TABLE later LIKE t; INSERT INTO later VALUES (1, 1); INSERT INTO t VALUES (3, 3)");
        let records = run().failed().said(&["GRANT SELECT ON", "`later`"]).records();
        assert_eq!(Vec::from_iter(records.iter().map(brief)), ["c3"]);
    }
}

#[test]
fn a_single_gtid_is_refused_as_a_start_but_does_not_stop_a_shard_that_has_a_checkpoint() {
    let mysql = MySql::shared();
    let pipeline = small_table(mysql).1.to(Kafka::shared());
    let server = mysql.value("SELECT @@server_uuid");
    let single = pipeline
        .clone()
        .with(&format!("[source.start_at]\n'{}' = '{server}:2'", mysql.address()));
    Tailrace::try_catch_up(&single)
        .failed()
        .said(&["source.start_at", &format!("give {server}:1-2.")]);
    Tailrace::catch_up(&pipeline);
    Tailrace::catch_up(&single).said(&["is not used"]);
}
