//! Tasks turn rows into files, and each interval their node submits those files as a plan.
//!
//! A node's tasks share their files, so they succeed or fail together. The cluster takes a plan together with every
//! task's checkpoint, and only if each task is still owned and goes on from the checkpoint that is stored. If a
//! submission fails or is refused, all of the tasks start again from what is stored. Nothing is ever resumed from
//! memory.

pub mod arrays;
mod bulk_folder;
mod clears;
mod columns;
mod folder_id;
mod gathering;
mod inheritance;
mod layout_cache;
mod mappings;
mod open_file;
mod partial_images;
mod partial_rows;
mod pending_files;
mod prefetch;
pub mod rows;
mod shared_writer;
mod splits;
mod stale;
mod state;
mod storing;
mod table_failures;
mod target_ids;
mod targets;
mod task_registry;
mod task_writer;

pub use pending_files::MOST_ROWS;
pub use shared_writer::{MOST_AHEAD, SharedWriter, uncancelled};
pub use splits::Split;
pub use state::ShardState;
#[cfg(test)]
pub use target_ids::TableId;
pub use task_writer::TaskWriter;
