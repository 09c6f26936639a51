//! A source and a sink that live in memory. Each is the other side of a connector under test, and an example of one.

mod directory;
mod fixtures;
mod sink;
mod source;

pub use fixtures::{MemorySinkFixture, MemorySourceFixture};
pub use sink::{MemorySinkConfig, Store};
pub use source::{Database, MemorySourceConfig};
