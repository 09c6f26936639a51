//! Writes records and checkpoints to Kafka in one transaction.
//!
//! A pipeline's tasks on one node share one transactional producer, driven by one thread ([`transactions`]). A batch
//! and the checkpoint after it always join the same transaction, so whichever way a transaction ends, the last
//! committed checkpoint describes exactly the committed records. After any failure the producer is destroyed and all
//! its tasks start again from what [`checkpoints`] reads; nothing is ever resumed from memory. [`admission`] holds the
//! order of steps that keeps former owners out, and [`takeover`] keeps other clusters out. [`losses`] finds the topics
//! that have gone since a task wrote to them.

mod admission;
mod check;
mod checkpoints;
mod client;
mod config;
mod congestion;
mod connector;
mod creation;
mod earlier_records;
mod fault;
mod layout;
mod lingering;
mod losses;
mod naming;
mod oversized;
mod pacing;
mod producer;
mod read_back;
mod reader;
mod shared_reader;
mod sink;
mod takeover;
mod topics;
mod transactions;
mod used_topics;
mod watch;
mod writer;

pub use config::KafkaConfig;
