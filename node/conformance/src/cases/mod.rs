//! Each public function here is one case, and [`sink_suite!`](crate::sink_suite) and
//! [`source_suite!`](crate::source_suite) make tests of them.

pub mod common;
mod secrets;
pub mod sink;
pub mod source;

/// A node with this budget gives its task a quarter of it. Encoding may go beyond that, but never beyond the whole.
const SMALL_MEMORY: usize = 512 << 10;
/// These rows of a kilobyte are more than twice that budget.
const BACKLOG_ROWS: usize = 1200;
