//! A plan is work that a pipeline's tasks have prepared. The state keeps it until the committer has applied it.

use std::{collections::VecDeque, sync::Arc};

use serde::{Deserialize, Serialize};

use super::{ClusterState, CommandError, Outcome};
use crate::TaskKey;

/// Sinks stop long before this limit, which guards the state against a sink that does not.
const MOST_BYTES: usize = 32 << 20;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Plans {
    pub last: u64,
    /// The oldest comes first.
    pub pending: VecDeque<Plan>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Plan {
    pub series: String,
    pub number: u64,
    pub body: Arc<str>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Advance {
    pub shard: String,
    pub epoch: u64,
    pub from: Option<String>,
    pub to: String,
}

impl Plans {
    pub fn applied(&self) -> u64 {
        self.pending.front().map_or(self.last, |first| first.number - 1)
    }
}

impl ClusterState {
    /// A restored cluster has a new id, so the numbers that it gives again are not taken for applied ones.
    pub fn series(&self, cluster: &str, pipeline: &str) -> Result<String, CommandError> {
        let created = self
            .pipelines
            .get(pipeline)
            .ok_or_else(|| CommandError::no_pipeline(pipeline))?
            .created;
        Ok(format!("{cluster}-{created}"))
    }

    pub(super) fn submit_plan(
        &mut self,
        name: &str,
        advances: Vec<Advance>,
        plan: Option<(String, Arc<str>)>,
    ) -> Outcome {
        let refuse = |cause: String| Err(CommandError::Conflict(cause));
        let stale = advances
            .iter()
            .find(|it| self.owner_at(&TaskKey::new(name, &it.shard), it.epoch).is_none());
        if let Some(Advance { shard, epoch, .. }) = stale {
            return refuse(format!("task {name}/{shard} is no longer owned at epoch {epoch}"));
        }
        let pipeline = self
            .pipelines
            .get_mut(name)
            .ok_or_else(|| CommandError::no_pipeline(name))?;
        // A call may be repeated when its answer was lost.
        if advances
            .iter()
            .all(|it| pipeline.checkpoints.get(&it.shard) == Some(&it.to))
        {
            return Ok(false);
        }
        if let Some(Advance { shard, .. }) = advances
            .iter()
            .find(|it| pipeline.checkpoints.get(&it.shard) != it.from.as_ref())
        {
            return refuse(format!("task {name}/{shard} does not go on from its stored checkpoint"));
        }
        if pipeline.paused || pipeline.deleting {
            return refuse(format!("pipeline {name} is stopping"));
        }
        let plans = &mut pipeline.plans;
        if let Some((series, body)) = plan {
            if plans.pending.iter().map(|it| it.body.len()).sum::<usize>() + body.len() > MOST_BYTES {
                return refuse(format!("pipeline {name} has too many plans that are not yet committed"));
            }
            plans.last += 1;
            plans.pending.push_back(Plan {
                series,
                number: plans.last,
                body,
            });
        }
        pipeline
            .checkpoints
            .extend(advances.into_iter().map(|it| (it.shard, it.to)));
        Ok(true)
    }

    pub(super) fn drop_plans(&mut self, name: &str, created: u64, through: u64) -> bool {
        let Some(pipeline) = self.pipelines.get_mut(name).filter(|it| it.created == created) else {
            return false;
        };
        let before = pipeline.plans.pending.len();
        pipeline.plans.pending.retain(|plan| plan.number > through);
        pipeline.plans.pending.len() < before
    }

    /// The committer goes wherever one chosen task goes, and stays with it for as long as that exists.
    pub(super) fn choose_committer(&mut self, name: &str) {
        let shards: Vec<_> = self
            .tasks_of(name)
            .filter(|(_, task)| !task.retired)
            .map(|(key, _)| key.shard.clone())
            .collect();
        let Some(pipeline) = self.pipelines.get_mut(name) else {
            return;
        };
        if !shards.is_empty() && !shards.contains(&pipeline.committer) {
            pipeline.committer = shards[pipeline.created as usize % shards.len()].clone();
        }
    }
}
