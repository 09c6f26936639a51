//! End-to-end tests: the `tailrace` binary against real MySQL, Kafka, ZooKeeper and Debezium.
//!
//! They are one binary so that they link once and share servers.

mod admin;
mod bootstrap;
mod check;
mod copy;
mod database_failover;
mod debezium;
mod debezium_options;
mod deployment;
mod faults;
mod iceberg;
mod kafka_sink;
mod kinesis;
mod membership;
mod mending;
mod node_failures;
mod positions;
mod real_databases;
mod recovery;
mod run;
mod scene;
mod schema_changes;
mod security;
mod source_tls;
mod switching;
mod topology;
mod transactions;
mod values;
