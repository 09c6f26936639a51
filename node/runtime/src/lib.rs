//! Runs a node's tasks.
