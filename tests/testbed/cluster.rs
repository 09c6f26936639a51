//! A cluster.
pub struct Cluster;
