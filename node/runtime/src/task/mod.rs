//! One pipeline on one shard: a supervisor over a capture and an apply actor.
//!
//! Mailboxes are unbounded, so they carry only control. Batches go from capture to apply through a channel that is
//! bounded in bytes.

mod actors;
mod health;
mod notices;
mod record;
mod start;
mod supervisor;

use std::sync::Arc;

pub use health::{Health, Reporter, Status};
pub use record::Record;
pub use supervisor::{Control, Supervisor};
use tailrace_connector::{Sink, Source, TaskContext, WriterIdentity};
use tailrace_coordinator::TaskKey;

use crate::pipeline::RowSettings;

/// All that a task's actors share, across its restarts.
pub struct Task {
    pub key: TaskKey,
    pub epoch: u64,
    pub record: Record,
    pub writer: WriterIdentity,
    pub row_settings: Arc<RowSettings>,
    pub source: Arc<dyn Source>,
    pub sink: Arc<dyn Sink>,
    pub context: Arc<TaskContext>,
    pub repair: Arc<tailrace_repair::Setup>,
    pub health: Health,
}

impl Task {
    /// Names the task in what is logged under it.
    pub fn span(&self) -> tracing::Span {
        tracing::info_span!("task", pipeline = %self.key.pipeline, shard = %self.key.shard)
    }
}

/// Sources write the commands that they advise with placeholders, since they do not know their task's name.
pub fn spell_out(fix: &str, key: &TaskKey) -> String {
    fix.replace(" PIPELINE", &format!(" {}", key.pipeline)).replace(" SHARD", &format!(" {}", shell_word(&key.shard)))
}

/// The text as one word of a shell's command.
pub fn shell_word(text: &str) -> String {
    let is_plain = text.chars().all(|letter| letter.is_alphanumeric() || "_-.:/".contains(letter));
    if is_plain { text.to_owned() } else { format!("'{}'", text.replace('\'', r"'\''")) }
}
