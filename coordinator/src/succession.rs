//! A task is told this of the splits and merges in which its shard takes part. [`crate::state`] decides it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use tailrace_cluster_model::RowConditions;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Succession {
    /// This number rises with each change for which the task must start again.
    pub generation: u64,
    /// Without one, the key space has the shard's name.
    pub key_space: Option<String>,
    /// The task keeps to this filter. It is the earlier one until the task has handed over.
    pub filter: RowConditions,
    /// A shard with a filter has a number that no other shard of its key space has.
    pub index: Option<u32>,
    /// A shard that keeps its name through a split or a merge is among its own predecessors.
    pub predecessors: BTreeMap<String, Predecessor>,
    /// These are the hosts of each other shard of the same split.
    pub siblings: Vec<Vec<String>>,
    /// These are the filters of the key space's other listed shards.
    pub other_filters: Vec<RowConditions>,
    /// The shard's server has rows of other key spaces too, as after a merge of them.
    pub has_other_key_spaces: bool,
    /// A task hands over only once the filters of these successors fit its tables.
    pub successor_filters: BTreeMap<String, RowConditions>,
    /// The task must write nothing more, and give the cluster its checkpoint.
    pub hands_over: bool,
    /// The shard is no longer listed, and its task goes once it has handed over.
    pub leaves: bool,
}

impl Succession {
    /// This method says whether the task has yet to store a checkpoint that goes on from its predecessors'.
    pub fn is_taking_over(&self) -> bool {
        self.predecessors.values().any(|it| it.handover != Handover::Taken)
    }

    /// This method returns the predecessors that have yet to hand over.
    pub fn awaited(&self) -> impl Iterator<Item = &String> {
        let awaited = self
            .predecessors
            .iter()
            .filter(|(_, it)| it.handover == Handover::Awaited);
        awaited.map(|(name, _)| name)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Predecessor {
    pub handover: Handover,
    /// These were its hosts, and no shard lists them now.
    pub hosts: Vec<String>,
    /// A predecessor that stays listed goes on with this filter.
    pub next_filter: RowConditions,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Handover {
    #[default]
    Awaited,
    /// The predecessor has stopped for good at this checkpoint, or has never had one.
    Given(Option<String>),
    /// The successor's own checkpoint holds from now on.
    Taken,
}

/// A task reports each step with the [generation](Succession::generation) in which it took it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum HandoverStep {
    Gave {
        generation: u64,
        checkpoint: Option<String>,
    },
    Took {
        generation: u64,
    },
}
