//! This module sets up many pipelines on many servers, so that each task has a connection of its own.

use std::thread;

use testbed::mysql::{self, USER};
use testbed::{Kafka, Load, MySql, Pipeline, connect};

const STARTING_AT_ONCE: usize = 4;

pub fn start_servers(count: usize, pipelines: usize) -> Vec<MySql> {
    mysql::save_memory();
    // A task that starts or copies has a few more connections for a moment.
    let connections = format!("--max-connections={}", 4 * pipelines + 100);
    let options = ["--innodb-log-writer-threads=OFF", connect::MYSQL_OPTION, &connections];
    let mut servers = Vec::new();
    while servers.len() < count {
        thread::scope(|scope| {
            let more = STARTING_AT_ONCE.min(count - servers.len());
            let starting = Vec::from_iter((0..more).map(|_| scope.spawn(|| MySql::start_with(&options))));
            servers.extend(starting.into_iter().map(|it| it.join().expect("a server starts")));
        });
    }
    servers
}

/// Each pipeline reads all the servers. It has an account of its own, so that it shares no connection with another.
pub fn pipelines(count: usize, load: &Load, servers: &[&MySql], kafka: &Kafka) -> Vec<Pipeline> {
    let users = Vec::from_iter((0..count).map(|number| format!("reader{number}")));
    // A server would take 5 ms to hash the password for each account.
    let hash = servers[0].value(&format!(
        "SELECT HEX(authentication_string) FROM mysql.user WHERE user = '{USER}'"
    ));
    let account = |user| format!("{user} IDENTIFIED WITH caching_sha2_password AS 0x{hash}");
    let accounts = Vec::from_iter(users.iter().map(account));
    for server in servers {
        server.run(&format!(
            "CREATE USER {}; GRANT SELECT, REPLICATION SLAVE, REPLICATION CLIENT ON *.* TO {}",
            accounts.join(", "),
            users.join(", ")
        ));
    }
    let pipeline = |user| load.pipeline().set("source", "user", user).from(servers).to(kafka);
    users.into_iter().map(pipeline).collect()
}

/// This function requires each server to send its binlog to each pipeline's account, and returns the number of those
/// connections. An account counts once, since a server is slow to notice that a reader has gone.
pub fn count_binlog_connections(servers: &[&MySql], pipelines: usize) -> usize {
    let query = "SELECT COUNT(DISTINCT user) FROM information_schema.processlist WHERE command LIKE 'Binlog Dump%'";
    let of_server = |server: &&MySql| {
        let count: usize = server.value(query).parse().expect("a count");
        assert_eq!(count, pipelines, "{} has a dump thread for each task", server.address());
        count
    };
    servers.iter().map(of_server).sum()
}
