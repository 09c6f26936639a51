//! These tests cover `tailrace run` as a command: its forms, its ends, its data folder and its metrics.

use std::fs;
use std::path::Path;

use serde_json::json;
use testbed::machine::{self, unique};
use testbed::process::Signal;
use testbed::{Kafka, MySql, Tailrace, mysql};

use crate::scene::{brief, briefs, small_table};

#[test]
fn a_url_is_enough_to_print_a_database_and_its_changes() {
    let (mysql, database) = (MySql::shared(), unique("url"));
    let mut session = mysql.create_database(&database);
    session.run("CREATE TABLE t (id INT PRIMARY KEY, v INT); INSERT INTO t VALUES (0, 0)");
    let mut tailrace = Tailrace::spawn(&["run", &mysql.url(&database)]);
    tailrace.printed(1);
    session.run(
        "UPDATE t SET v = 1; DELETE FROM t; CREATE TABLE later (id INT PRIMARY KEY); INSERT INTO later VALUES (5)",
    );

    let records = tailrace.printed(4);
    assert_eq!(records.iter().map(brief).collect::<Vec<_>>(), ["r0", "u0", "d0", "c5"]);
    assert_eq!(
        (&records[1]["before"], &records[1]["after"]),
        (&json!({"id": 0, "v": 0}), &json!({"id": 0, "v": 1}))
    );
    let source = ["name", "shard", "db", "table"].map(|field| records[1]["source"][field].as_str().unwrap());
    assert_eq!(source, ["tailrace", "main", &database, "t"]);
    tailrace.stop();
    assert!(!tailrace.process.log().contains(mysql::PASSWORD));
}

#[test]
fn sigterm_and_ctrl_c_checkpoint_so_that_even_stdout_repeats_nothing() {
    let (mut session, pipeline) = small_table(MySql::shared());
    let mut tailrace = Tailrace::run(&pipeline);
    for (id, signal) in [(1, Signal::SIGTERM), (2, Signal::SIGINT)] {
        tailrace.printed(id);
        tailrace.process.signal(signal);
        tailrace.finish().succeeded();
        session.run(&format!("INSERT INTO t VALUES ({id}, 1)"));
        tailrace.start_again();
    }
    assert_eq!(
        tailrace.printed(3).iter().map(brief).collect::<Vec<_>>(),
        ["r0", "c1", "c2"]
    );
}

#[test]
fn a_second_run_on_the_same_data_folder_is_refused_and_harms_nothing() {
    let (mut session, pipeline) = small_table(MySql::shared());
    let (file, folder) = (pipeline.file(), machine::scratch("data"));
    let arguments = ["run", &file, "--data-dir", folder.to_str().unwrap()];
    let mut first = Tailrace::spawn(&arguments);
    first.printed(1);

    Tailrace::command(&arguments)
        .failed()
        .said(&[folder.to_str().unwrap(), "another"]);
    session.run("INSERT INTO t VALUES (1, 1)");
    assert_eq!(brief(&first.printed(2)[1]), "c1");
}

#[test]
fn metrics_count_each_task_and_an_idle_one_has_no_lag() {
    let (mut session, pipeline) = small_table(MySql::shared());
    let pipeline = pipeline.to(Kafka::shared());
    let address = machine::free_address();
    let mut tailrace = Tailrace::spawn(&["run", &pipeline.file(), "--listen", &address]);
    assert_eq!(tailrace.address(), address);
    let task = [("pipeline", pipeline.name()), ("shard", "s1")];
    tailrace.wait_for_metric("tailrace_rows_out_total", &task, |rows| rows == 1.0);
    // An hour-old statement time must not pass for lag once the task has caught up.
    session.run("SET timestamp = UNIX_TIMESTAMP() - 3600; INSERT INTO t VALUES (1, 1), (2, 1), (3, 1)");

    for name in ["tailrace_rows_in_total", "tailrace_rows_out_total"] {
        tailrace.wait_for_metric(name, &task, |rows| rows == 4.0);
    }
    for name in ["tailrace_bytes_in_total", "tailrace_bytes_out_total"] {
        tailrace.wait_for_metric(name, &task, |bytes| bytes > 0.0);
    }
    tailrace.wait_for_metric("tailrace_task_up", &task, |up| up == 1.0);
    tailrace.wait_for_metric("tailrace_buffered_bytes", &task, |bytes| bytes == 0.0);
    tailrace.wait_for_metric("tailrace_lag_seconds", &task, |lag| lag < 2.0);
    assert_eq!(tailrace.metric("tailrace_task_restarts_total", &task), Some(0.0));
    assert_eq!((tailrace.get("/healthz").0, tailrace.get("/readyz").0), (200, 200));
}

#[test]
fn a_password_reaches_neither_the_log_nor_the_data_folder_however_it_is_given() {
    let secret_file = machine::scratch("secret").join("password");
    machine::write(&secret_file, mysql::PASSWORD);
    for password in [
        mysql::PASSWORD,
        "${MYSQL_PASSWORD}",
        &format!("${{file:{}}}", secret_file.display()),
    ] {
        let (_, pipeline) = small_table(MySql::shared());
        let pipeline = pipeline.to(Kafka::shared()).set("source", "password", password);
        let folder = machine::scratch("data");
        let arguments = [
            "run",
            &pipeline.file(),
            "--until-caught-up",
            "--data-dir",
            folder.to_str().unwrap(),
        ];
        let run = Tailrace::command(&arguments).succeeded();
        let check = Tailrace::check(&pipeline).succeeded();
        assert_eq!(briefs(Kafka::shared(), &pipeline.topic("t")), ["r0"]);

        let stored = contents(&folder);
        assert!(stored.contains(pipeline.name()), "the search cannot see what is stored");
        for text in [stored, run.stdout, run.stderr, check.stdout, check.stderr] {
            assert!(
                !text.contains(mysql::PASSWORD),
                "given as {password}, the password leaked"
            );
        }
    }
}

/// This function returns all the files under `path`, as one text.
fn contents(path: &Path) -> String {
    match fs::read_dir(path) {
        Ok(entries) => entries.map(|entry| contents(&entry.unwrap().path())).collect(),
        Err(_) => String::from_utf8_lossy(&fs::read(path).unwrap()).into_owned(),
    }
}
