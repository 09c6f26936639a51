//! Tasks turn rows into files, and each interval their node submits those files as a plan.
//!
//! A node's tasks share their files, so they succeed or fail together. The cluster takes a plan together with every
//! task's checkpoint, and only if each task is still owned and goes on from the checkpoint that is stored. If a
//! submission fails or is refused, all of the tasks start again from what is stored. Nothing is ever resumed from
//! memory.

pub mod arrays;
mod bindings;
mod clears;
mod columns;
mod mappings;
mod partial_images;
mod refusals;
mod roster;
mod round;
pub mod sorting;
mod shared_writer;
mod splits;
mod stale;
mod state;
mod target_ids;
mod targets;
mod warehouse;
mod writer;

pub use round::MOST_ROWS;
pub use shared_writer::{MOST_AHEAD, Station, uncancelled};
pub use splits::Split;
pub use state::ShardState;
#[cfg(test)]
pub use target_ids::TableId;
pub use writer::TaskWriter;
