//! This module makes sure that all of a pipeline's tasks write to the same local folder.

use std::time::{Duration, Instant};

use tailrace_change::{Error, ErrorKind, Result};

use super::{ShardState, SharedWriter};

const WAIT_FOR_ID: Duration = Duration::from_secs(10);

impl SharedWriter {
    /// This method returns the id of a local warehouse. `recorded` is the one in the task's checkpoint.
    pub(super) async fn agreed_folder(&self, recorded: Option<String>) -> Result<Option<String>> {
        if self.warehouse.config.local_folder().is_none() {
            return Ok(None);
        }
        let expected = match recorded {
            Some(id) => Some(id),
            None => self.folder_of_other_shards().await?,
        };
        if expected.is_none() {
            self.wait_for_id().await?;
        }
        let found = self.warehouse.folder_id().await?;
        self.warehouse.require_folder(expected.as_deref(), found.as_deref())?;
        Ok(found)
    }

    async fn folder_of_other_shards(&self) -> Result<Option<String>> {
        // Tasks that start together share one search.
        let mut searched = self.folder_search.lock().await;
        if let Some(id) = self.tasks.any_folder() {
            return Ok(Some(id));
        }
        if searched.is_some_and(|in_vain| in_vain.elapsed() < WAIT_FOR_ID) {
            return Ok(None);
        }
        for shard in self.plans.pending(true).await?.shards {
            let stored = self.plans.checkpoint(&shard).await?;
            if let Some(id) = ShardState::resume(&self.warehouse.config, stored)?.0.folder {
                return Ok(Some(id));
            }
        }
        *searched = Some(Instant::now());
        Ok(None)
    }

    /// Only the committer gives a new folder its id, so a node that has a folder of its own at that path finds none.
    async fn wait_for_id(&self) -> Result<()> {
        let started = Instant::now();
        while !self.plans.committer_role().commits && !self.warehouse.has_folder_id().await? {
            if started.elapsed() > WAIT_FOR_ID {
                return Err(Error::new(
                    ErrorKind::Blocked,
                    format!(
                        "sink.warehouse {} is not the folder that the committer has",
                        self.warehouse.config.warehouse
                    ),
                    "Mount one shared folder on every node.",
                ));
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        Ok(())
    }
}
