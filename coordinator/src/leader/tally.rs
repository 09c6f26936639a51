//! How many of each pipeline's tasks run, for the metrics. Counting visits every task, so it is done only after a change.

use std::{
    collections::BTreeMap,
    sync::{Arc, atomic::Ordering::SeqCst},
};

use super::{Leadership, views::Condition};
use crate::{NodeId, blocking};

#[derive(Default)]
pub(crate) struct Tally {
    /// For each pipeline, how many tasks should run and how many do.
    pub counts: BTreeMap<String, (usize, usize)>,
    basis: Option<Basis>,
}

/// All that the counts depend on.
#[derive(PartialEq)]
struct Basis {
    term: u64,
    placement: u64,
    reports: u64,
    responsive: Vec<NodeId>,
}

impl Tally {
    pub async fn update(&mut self, leadership: Option<Arc<Leadership>>) {
        let Some(leadership) = leadership else { return *self = Self::default() };
        let basis = Some(leadership.basis());
        if basis != self.basis
            && let Ok(counts) = blocking::spawn(move || leadership.count()).await
        {
            *self = Self { counts, basis };
        }
    }
}

impl Leadership {
    fn basis(&self) -> Basis {
        let state = self.parts.replica.read();
        Basis {
            term: self.term,
            placement: state.placement_revision(),
            reports: self.reports_revision.load(SeqCst),
            responsive: state.nodes().keys().copied().filter(|node| self.is_responsive(*node)).collect(),
        }
    }

    fn count(&self) -> BTreeMap<String, (usize, usize)> {
        let names: Vec<_> = self.parts.replica.read().pipelines().keys().cloned().collect();
        let count = |name: String| {
            // Locked for one pipeline at a time, since a write that waits holds up every renewal behind it.
            let state = self.parts.replica.read();
            let pipeline = state.pipelines().get(&name)?;

            let running = state
                .tasks_of(&name)
                .filter(|(key, task)| self.condition(&state, key, task) == Condition::Running)
                .count();
            Some((name, (if pipeline.paused || pipeline.deleting { 0 } else { pipeline.shard_count }, running)))
        };
        names.into_iter().filter_map(count).collect()
    }
}
