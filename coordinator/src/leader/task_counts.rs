//! The metrics show how many of each pipeline's tasks and tables are in each state. Counting visits every task, so it
//! is done only after a change.

use std::{
    collections::BTreeMap,
    sync::{Arc, atomic::Ordering::SeqCst},
};

use tailrace_proto::{Notices, TABLE_STATES};

use super::{LeaderState, views::Condition};
use crate::{NodeId, blocking};

#[derive(Default)]
pub(crate) struct TaskCounts {
    /// The key is the pipeline's name.
    pub counts: BTreeMap<String, PipelineCounts>,
    count_inputs: Option<CountInputs>,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct PipelineCounts {
    pub intended: usize,
    /// The counts are in the order of [`Condition`].
    pub by_condition: [usize; Condition::NAMES.len()],
    /// The counts are in the order of [`TABLE_STATES`].
    pub tables: [u64; TABLE_STATES.len()],
}

impl PipelineCounts {
    fn add_tables(&mut self, notices: &Notices) {
        for (sum, state) in self.tables.iter_mut().zip(TABLE_STATES) {
            *sum += notices.table_counts.get(state).unwrap_or(&0);
        }
    }
}

/// The counts depend on nothing but these inputs.
#[derive(PartialEq)]
struct CountInputs {
    term: u64,
    placement: u64,
    reports: u64,
    responsive: Vec<NodeId>,
}

impl TaskCounts {
    pub async fn update(&mut self, leader_state: Option<Arc<LeaderState>>) {
        let Some(leader_state) = leader_state else {
            *self = Self::default();
            return;
        };
        let count_inputs = Some(leader_state.count_inputs());
        if count_inputs != self.count_inputs
            && let Ok(counts) = blocking::spawn(move || leader_state.count()).await
        {
            *self = Self { counts, count_inputs };
        }
    }
}

impl LeaderState {
    fn count_inputs(&self) -> CountInputs {
        let state = self.context.replica.read();
        CountInputs {
            term: self.term,
            placement: state.placement_revision(),
            reports: self.reports_revision.load(SeqCst),
            responsive: state
                .nodes()
                .keys()
                .copied()
                .filter(|node| self.is_responsive(*node))
                .collect(),
        }
    }

    fn count(&self) -> BTreeMap<String, PipelineCounts> {
        let names: Vec<_> = self.context.replica.read().pipelines().keys().cloned().collect();
        let count = |name: String| {
            // The state is locked for one pipeline at a time, since a write that waits holds up every renewal behind
            // it.
            let state = self.context.replica.read();
            let pipeline = state.pipelines().get(&name)?;

            let intended = if pipeline.paused || pipeline.deleting {
                0
            } else {
                pipeline.shard_count
            };
            let mut counts = PipelineCounts {
                intended,
                ..PipelineCounts::default()
            };
            for (key, task) in state.tasks_of(&name) {
                counts.by_condition[self.condition(&state, key, task) as usize] += 1;
                self.with_notices(key, task, |notices| counts.add_tables(notices));
            }
            Some((name, counts))
        };
        names.into_iter().filter_map(count).collect()
    }
}
