//! End-to-end tests: the `tailrace` binary against real MySQL, Kafka, ZooKeeper and Debezium.
//!
//! They are one binary so that they link once and share servers.

mod check;
mod copy;
mod debezium;
mod faults;
mod kafka_sink;
mod positions;
mod run;
mod scene;
mod schema_changes;
mod source_tls;
mod transactions;
mod values;
