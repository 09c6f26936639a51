//! The leader polls each pipeline's topology in a job of its own, so that one that hangs delays no other.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use tailrace_supervision::contained;
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;
use tracing::{info, warn};

use super::LeaderState;
use crate::{
    Shards,
    decide::topology::{ShardEdit, TopologyTracker},
    state::{Command, Spec},
    supervisor::{Job, Supervisor},
};

const READ_TIMEOUT: Duration = Duration::from_secs(25);

impl LeaderState {
    pub(super) async fn follow_topologies(self: Arc<Self>, supervisor: Supervisor) {
        let mut changes = self.context.replica.changes();
        let mut pollers = BTreeMap::new();
        loop {
            {
                let state = self.context.replica.read();
                let wanted = state
                    .pipelines()
                    .iter()
                    .filter(|(_, it)| it.spec.follows_topology && !it.deleting);
                let wanted: BTreeMap<_, _> = wanted.map(|(name, it)| (it.version, (name, &it.spec))).collect();
                pollers.retain(|version, _| wanted.contains_key(version));
                self.topology_warnings
                    .lock()
                    .retain(|version, _| wanted.contains_key(version));
                for (version, (name, spec)) in wanted {
                    pollers.entry(version).or_insert_with(|| {
                        let (leader_state, name, spec) = (self.clone(), name.clone(), spec.clone());
                        let poll = move || leader_state.clone().poll(name.clone(), version, spec.clone());
                        supervisor.start_restartable(Job::TopologyPoll, poll).stop_on_drop()
                    });
                }
            }
            if changes.changed().await.is_err() {
                return;
            }
        }
    }

    async fn poll(self: Arc<Self>, pipeline: String, version: u64, spec: Arc<Spec>) {
        let timing = &self.context.timing;
        let mut tracker = TopologyTracker::default();
        loop {
            let reading = self.read_topology(spec.clone(), READ_TIMEOUT).await;
            let current = self.context.replica.read().shards_of(&pipeline);
            let (mut edit, mut warning) = match tracker.observe(&current, reading, timing.topology_debounce, self.now())
            {
                Ok(edit) => (edit, None),
                Err(warning) => (ShardEdit::default(), Some(warning)),
            };
            if edit != ShardEdit::default() {
                let listed = self
                    .context
                    .replica
                    .read()
                    .shards_after(&pipeline, &edit.put, &edit.remove);
                if let Err(refusal) = self.check_successions(&pipeline, &listed).await {
                    warning = Some(format!("no shard is split, merged or removed, since {refusal}"));
                    edit.keep_harmless(&current);
                }
            }
            match warning {
                None => drop(self.topology_warnings.lock().remove(&version)),
                Some(warning) => {
                    if self.topology_warnings.lock().insert(version, warning.clone()).as_ref() != Some(&warning) {
                        warn!(pipeline, "{warning}");
                    }
                }
            }
            if edit != ShardEdit::default() {
                let ShardEdit { put, remove } = edit;
                info!(
                    pipeline,
                    added_or_changed = put.len(),
                    removed = remove.len(),
                    "the shards changed"
                );
                let edit = Command::EditShards {
                    pipeline: pipeline.clone(),
                    version,
                    put,
                    remove,
                };
                // The next reading makes up for a failure.
                let _ = self.propose(edit).await;
            }
            sleep(timing.topology_poll).await;
        }
    }

    pub(super) async fn read_topology(&self, spec: Arc<Spec>, time_limit: Duration) -> Result<Shards, String> {
        let parser = self.context.parser.clone();
        let read = self
            .context
            .host_runtime
            .spawn(contained(async move { parser.shards(&spec.definition).await }));
        match timeout(time_limit, AbortOnDropHandle::new(read)).await {
            Ok(reading) => reading.map_err(|error| error.to_string())?,
            Err(_) => Err(format!("no answer in {time_limit:?}")),
        }
    }
}
