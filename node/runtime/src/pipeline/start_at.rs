//! A checkpoint wins over `start_at`. Whoever gives a new one to a shard that has run is told so.

use std::collections::BTreeMap;

use tailrace_change::{Error, ErrorKind, Result, fill_in_task, shell_word};
use tailrace_connector::{CheckpointMetadata, Checkpointer, CommitQueue, Finding, SinkReader, Source};

use super::Pipeline;
use super::row_settings::checksum;

/// A shard has this entry in `start_at`, or none.
pub struct StartAt {
    position: Option<String>,
    /// A task would refuse to begin there for this reason.
    refusal: Option<Error>,
}

impl StartAt {
    pub const UNUSED: &str = "the shard has a checkpoint, which holds, so its source.start_at is not used";

    pub fn of(source: &dyn Source, hosts: &[String]) -> Self {
        Self {
            position: source.start_at(hosts),
            refusal: source.check_start_at(hosts).err(),
        }
    }

    pub fn checksum(&self) -> Option<u32> {
        self.position.as_deref().map(checksum)
    }

    /// This method returns a warning if the task with this checkpoint did not begin at the entry.
    pub fn ignored_by(&self, checkpoint: &CheckpointMetadata) -> Option<Error> {
        let position = self.position.as_ref()?;
        if self.checksum() == checkpoint.start_at {
            return None;
        }
        let fix = match &self.refusal {
            Some(refusal) => format!("Remove the entry. It is no place to go to: {refusal}."),
            None => format!(
                "Remove the entry, or go there with `tailrace position PIPELINE --shard SHARD --reset {}`.",
                shell_word(position)
            ),
        };
        Some(Error::new(ErrorKind::Blocked, Self::UNUSED, fix))
    }
}

/// This function finds the shards that would go on from a checkpoint, though `start_at` names another place, and those
/// that have none and would refuse their entry.
pub async fn check(
    pipeline: &Pipeline,
    reader: Option<&dyn SinkReader>,
    cluster: &dyn CommitQueue,
) -> Result<Vec<Finding>> {
    let mut entries = BTreeMap::new();
    for (name, shard) in pipeline.read_shards().await.unwrap_or_default() {
        let entry = StartAt::of(&*pipeline.source.build(&name), &shard.hosts);
        if entry.position.is_some() {
            entries.insert(name, entry);
        }
    }
    let mut checkpoints = BTreeMap::new();
    match reader {
        Some(reader) if !entries.is_empty() => {
            checkpoints.extend(reader.checkpoints(entries.keys().cloned().collect()).await?);
        }
        _ => {
            for shard in entries.keys() {
                if let Some(checkpoint) = cluster.checkpoint(shard).await? {
                    checkpoints.insert(shard.clone(), checkpoint);
                }
            }
        }
    }
    let finding = |(shard, entry): (&String, &StartAt)| {
        let Some(checkpoint) = checkpoints.get(shard) else {
            return entry
                .refusal
                .clone()
                .map(|refusal| Finding::fail(format!("shard {shard}"), refusal));
        };
        let resumed = Checkpointer::resume(Some(checkpoint), None).ok()?;
        let Error { cause, fix, .. } = entry.ignored_by(resumed.checkpointer.metadata())?;
        Some(Finding::warn(
            format!("shard {shard}"),
            cause,
            fill_in_task(&fix, &pipeline.name, shard),
        ))
    };
    Ok(entries.iter().filter_map(finding).collect())
}
