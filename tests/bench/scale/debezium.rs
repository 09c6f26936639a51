//! This benchmark measures what one more connector costs a Kafka Connect worker.

use std::time::Duration;

use testbed::machine::{Jvm, unique};
use testbed::{Connect, Kafka, MySql};

use super::Cost;

const CONNECTORS: usize = 30;

pub fn report(kafka: &Kafka, servers: &[&MySql], database: &str) {
    let worker = Connect::start(kafka, Jvm::FullSpeed);
    let mut servers = servers.iter().cycle();
    let mut cost_with_more = |connectors| {
        for server in servers.by_ref().take(connectors) {
            worker.add_debezium(&unique("debezium"), server, database, &[]);
        }
        std::thread::sleep(Duration::from_secs(15));
        Cost::over(Duration::from_secs(15), || vec![worker.usage()])
    };
    // The first one loads the classes, which the rest share.
    let (first, all) = (cost_with_more(1), cost_with_more(CONNECTORS));
    first.print("Debezium, 1 idle connector", None);
    all.print(
        &format!("Debezium, {} idle connectors", CONNECTORS + 1),
        Some((&first, CONNECTORS)),
    );
}
