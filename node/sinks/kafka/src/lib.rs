//! This crate writes records and checkpoints to Kafka in one transaction.
//!
//! A pipeline's tasks on one node share one transactional producer, driven by one tokio task ([`transactions`]). A batch
//! and the checkpoint after it always join the same transaction, so whichever way a transaction ends, the last
//! committed checkpoint describes exactly the committed records. After any failure the producer is destroyed and all
//! its tasks start again from what [`checkpoints`] reads; nothing is ever resumed from memory. [`producer_manager`]
//! holds the order of steps that keeps former owners out, and [`takeover`] keeps other clusters out. [`losses`] finds
//! the topics that have gone since a task wrote to them.

mod check;
mod checkpoints;
mod chunk;
mod client;
mod client_cache;
mod coalescer;
mod commit_loop;
mod commit_pacing;
mod config;
mod connector;
mod creation;
mod earlier_records;
mod layout;
mod losses;
mod oversized;
mod producer;
mod producer_manager;
mod purge;
mod read_back;
mod reader;
mod shared_reader;
mod sink;
mod takeover;
mod topic;
mod topic_error;
mod topic_monitor;
mod topic_resolver;
mod topics;
mod transactions;
mod used_topics;
mod writer;

pub use config::KafkaConfig;
