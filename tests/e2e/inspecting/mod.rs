//! These tests run `tables`, `tail` and `audit` as an operator would.

mod audit;
mod tables;
mod tail;

use testbed::machine::unique;
use testbed::mysql::{Session, numbers};
use testbed::{Cluster, MySql, Pipeline, Tailrace, machine, wait};

use crate::scene::small_table;

const UNHEALTHY: i32 = 4;
const DENIED: i32 = 5;

/// This function makes the same database on the shards `s1` and `s2`, and a pipeline of it to stdout.
fn two_shards(sql: &str) -> ([Session; 2], Pipeline) {
    let database = unique("fleet");
    let sessions = MySql::shared_pair().map(|server| {
        let mut session = server.create_database(&database);
        session.run(sql);
        session
    });
    let pipeline = Pipeline::new(&unique("p"), &database).from(&MySql::shared_pair());
    (sessions, pipeline)
}

fn make_certificates() -> String {
    let folder = machine::scratch("certs").join("tls").display().to_string();
    Tailrace::command(&["certs", &folder]).succeeded();
    folder
}

#[test]
fn a_reader_sees_tables_and_the_audit_list_but_no_record() {
    let tls = make_certificates();
    let mut cluster = Cluster::start_with(2, &["--tls-dir", &tls]);
    let (mut session, pipeline) = small_table(MySql::shared());
    cluster.apply(&pipeline);
    cluster.settled(1);
    let credentials = |role| {
        [
            format!("--tls-ca {tls}/ca.pem --token-file {tls}/{role}.token"),
            format!("--tls-ca {tls}/ca.pem --tls-cert {tls}/{role}.pem --tls-key {tls}/{role}.key"),
        ]
    };
    for node in &mut cluster.nodes {
        let line =
            |command, options: &str| format!("{command} {} --cluster {} {options}", pipeline.name(), node.address);
        let spawn = |line: String| Tailrace::spawn(&Vec::from_iter(line.split_whitespace()));
        for options in credentials("reader") {
            spawn(line("tables", &options))
                .finish()
                .succeeded()
                .said(&["streaming"]);
            spawn(line("audit", &options)).finish().succeeded().said(&["apply"]);
            let refused = spawn(line("tail", &options)).finish();
            assert_eq!((refused.status.code(), &*refused.stdout), (Some(DENIED), ""));
        }
        for command in ["tables", "audit", "tail"] {
            let refused = spawn(line(command, &format!("--tls-ca {tls}/ca.pem"))).finish();
            assert_eq!(refused.status.code(), Some(DENIED), "{refused}");
        }
        for options in credentials("admin") {
            let mut tail = spawn(line("tail -n 1", &options));
            tail.logged("Waiting for records");
            session.run("UPDATE t SET v = v + 1");
            tail.finish().succeeded().said(&["s1", ".t  update  {\"id\":0,"]);
        }
    }
    let entries = cluster.admin(&["audit", "--json"]).succeeded().json()["entries"].take();
    let is_tail = |entry: &&serde_json::Value| entry["action"] == "tail";
    let tails = entries.as_array().unwrap().iter().filter(is_tail);
    let callers = std::collections::BTreeSet::from_iter(tails.map(|entry| entry["who"].as_str().unwrap()));
    assert_eq!(
        Vec::from_iter(callers),
        ["admin token", "certificate CN=admin, OU=tailrace-admin"]
    );

    // The limit keeps the first partial copy running, and the second waiting.
    session.run(&format!("INSERT INTO t SELECT n + 1, 0 FROM {}", numbers(2000)));
    let (name, table) = (pipeline.name(), format!("{}.t", pipeline.database()));
    wait::until("the rows are sent", || {
        let listed = cluster.admin(&["tables", name, "--json"]).json();
        listed["tables"][0]["rows"].as_u64() > Some(2000)
    });
    cluster.apply(&pipeline.clone().set("limits", "rows_per_second", 20));
    for condition in ["v != 424242", "v != 434343"] {
        cluster.admin(&["copy", name, &table, "--where", condition]).succeeded();
    }
    wait::until("an admin sees both conditions", || {
        let shown = cluster.admin(&["position", name]).stdout;
        shown.contains("v != 424242") && shown.contains("v != 434343")
    });
    for node in &cluster.nodes {
        let line = format!(
            "position {name} --cluster {} {}",
            node.address,
            credentials("reader")[0]
        );
        let shown = Tailrace::command(&Vec::from_iter(line.split_whitespace())).succeeded();
        assert_eq!(shown.stdout.matches("(hidden)").count(), 2, "{shown}");
        assert!(!shown.stdout.contains("v !="), "{shown}");
    }
}
