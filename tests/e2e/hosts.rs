//! These tests cover a host that goes quiet for another reason than that nothing is written.

use testbed::machine::unique;
use testbed::mysql::PASSWORD;
use testbed::{MySql, Proxy, Tailrace, wait};

use crate::scene::{brief, small_table};

#[track_caller]
fn comes_to_say(tailrace: &mut Tailrace, command: &str, phrase: &str) {
    wait::eventually(&format!("`{command}` says {phrase}"), || {
        let said = tailrace.admin(&[command]).stdout;
        if said.contains(phrase) { Ok(()) } else { Err(said) }
    });
}

#[test]
fn after_a_blue_green_switchover_the_retired_host_is_named_and_its_name_is_followed() {
    let blue = MySql::start();
    let (green, (mut session, pipeline)) = (blue.replica(), small_table(&blue));
    let name = Proxy::to(&blue.address());
    let mut tailrace = Tailrace::run(&pipeline.clone().shard("s1", &[name.address()]));
    tailrace.printed(1);
    session.run("INSERT INTO t VALUES (1, 1)");
    green.catch_up_with(&blue);

    blue.run("SET GLOBAL read_only = ON");
    green.promote();
    green.run(&format!("INSERT INTO {}.t VALUES (2, 1)", pipeline.database()));
    comes_to_say(&mut tailrace, "tasks", "is read-only and replicates from nowhere");

    name.lead_to(&green.address());
    assert_eq!(
        Vec::from_iter(tailrace.printed(3).iter().map(brief)),
        ["r0", "c1", "c2"]
    );
}

#[test]
fn on_mariadb_the_grant_that_shows_a_stopped_replica_is_asked_for() {
    let primary = MySql::start_mariadb(&[]);
    let (replica, (_, pipeline), user) = (primary.replica(), small_table(&primary), unique("u"));
    primary.run(&format!(
        "CREATE USER {user} IDENTIFIED BY '{PASSWORD}';
         GRANT SELECT, REPLICATION SLAVE, REPLICATION CLIENT ON *.* TO {user}"
    ));
    replica.catch_up_with(&primary);
    replica.run("STOP REPLICA");
    let pipeline = pipeline.shard("s1", &[replica.address()]).set("source", "user", &*user);
    Tailrace::check(&pipeline)
        .succeeded()
        .said(&["GRANT REPLICA MONITOR ON *.*"]);

    let mut tailrace = Tailrace::run(&pipeline);
    comes_to_say(&mut tailrace, "status", "may not read its replication status");
    replica.run(&format!("SET sql_log_bin = 0; GRANT REPLICA MONITOR ON *.* TO {user}"));
    comes_to_say(&mut tailrace, "tasks", "is a replica that is not replicating");
    assert!(!Tailrace::check(&pipeline).stdout.contains("REPLICA MONITOR"));
}
