//! Record encodings. An [`Encoder`] turns a batch of changes into [`Records`] for any sink that carries bytes.

mod debezium;
mod json;
mod records;

pub use debezium::Debezium;
pub use records::{Record, Records, Route};
use tailrace_change::{Batch, Result};

/// Makes each task's encoder.
pub trait Format: Send + Sync {
    fn encoder(&self, shard: &str) -> Box<dyn Encoder>;
}

pub trait Encoder: Send {
    fn encode(&mut self, batch: &Batch) -> Result<Records>;
}
