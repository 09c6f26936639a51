//! The replicated state says what should be. Health and lag stay out of it.
//!
//! [`ClusterState::apply`] is deterministic, and checks each command against the state it meets, since the leader
//! decided on an earlier one. It keeps three invariants, on which fencing rests:
//!
//! - A task has one owner at most, and that node has a session.
//! - A task leaves its owner only by that owner's release, or by the end of its session. Either way its next
//!   owner gets an epoch greater than any before it.
//! - The step that ends a session also lists it as unfenced for every pipeline that it could have written to.

mod audit;
mod command;
mod fences;
mod nodes;
mod notices;
mod pipelines;
mod plans;
mod progress;
mod purges;
mod succession;
mod tasks;
#[cfg(test)]
pub(crate) mod tests;
mod tombstones;

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::Arc,
    time::Duration,
};

pub use command::{Command, CommandError, Outcome, Release};
pub(crate) use nodes::RECOVERY_EPOCH_GAP;
pub use plans::{Advance, Plans};
pub use purges::PurgeEnd;
use serde::{Deserialize, Serialize};
use tailrace_proto::Notices;

use crate::{Assignment, NodeId, SessionId, SinkHistory, TaskKey, version::FIRST_FORMAT};

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct ClusterState {
    nodes: BTreeMap<NodeId, Node>,
    /// An operator removed these nodes most recently. They may not return.
    removed: VecDeque<NodeId>,
    pipelines: BTreeMap<String, Pipeline>,
    tasks: BTreeMap<TaskKey, Task>,
    /// The sink history of a task outlives it, since a shard or a pipeline may return to its sink.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    former_tasks: BTreeMap<TaskKey, SinkHistory>,
    #[serde(default, skip_serializing_if = "tombstones::Tombstones::is_unused")]
    tombstones: tombstones::Tombstones,
    #[serde(default, skip_serializing_if = "audit::AuditList::is_unused")]
    audit: audit::AuditList,
    #[serde(default, skip_serializing_if = "purges::Purges::is_unused")]
    purges: purges::Purges,
    fences: fences::Fences,
    /// All tasks share one counter, so that no epoch recurs when a pipeline is deleted and made again.
    last_epoch: u64,
    recent_moves: VecDeque<Move>,
    move_totals: BTreeMap<MoveReason, u64>,
    /// The leader's wall clock showed this time at the last command. It is only ever displayed.
    unix_seconds: u64,
    /// The format is stored around the state, where any release can find it. It is 0 until it is first raised.
    #[serde(skip)]
    format: u32,
    #[serde(skip)]
    index: Index,
}

/// The index is derived from the rest and is not stored. With it, serving one node costs only as much as that node's
/// tasks.
#[derive(Clone, Default)]
struct Index {
    /// Each task maps to the revision at which it last changed.
    owned: BTreeMap<NodeId, BTreeMap<TaskKey, u64>>,
    /// This number rises with each command that may matter to placement or to a node.
    revision: u64,
    /// This is the revision of the last command that may matter to placement.
    placement_changed: u64,
    /// These are the revisions at which each node's tasks, and anything that all nodes see, last changed.
    node_changed: BTreeMap<NodeId, u64>,
    all_changed: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Node {
    pub address: String,
    pub zone: String,
    pub session: Option<Session>,
    /// The node's last session ran out, instead of being ended by the node.
    pub lost: bool,
    /// An operator sets this flag, and it outlives sessions.
    pub drained: bool,
    /// The node is to be forgotten for good, once Raft no longer needs it.
    pub removing: bool,
}

impl Node {
    pub fn takes_tasks(&self) -> bool {
        self.session.is_some() && !self.is_leaving() && !self.drained && !self.removing
    }

    pub fn is_leaving(&self) -> bool {
        self.session.as_ref().is_some_and(|session| session.leaving)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Session {
    pub id: SessionId,
    /// The length is stored, so that a new leader knows how long to wait.
    pub lease: Duration,
    /// The process is shutting down. The flag ends with the session, so a restarted node takes tasks again.
    pub leaving: bool,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Spec {
    /// The definition may spell out secrets.
    pub definition: String,
    pub shown: String,
    pub fingerprint: String,
    pub fences: bool,
    pub follows_topology: bool,
    /// The pipeline's removed tasks leave tombstones. This field needs format 2.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub keeps_server_state: bool,
    /// [`crate::ParsedPipeline::affinity`] explains this field. A release that ignores it only places tasks less well.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub affinity: Option<String>,
    pub warnings: Vec<String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Pipeline {
    pub spec: Arc<Spec>,
    /// The version names this spec, so that shards read for an earlier one are refused.
    pub version: u64,
    pub shard_count: usize,
    pub paused: bool,
    /// Kafka Connect's API tells a stopped pipeline from one that is only paused.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub stopped: bool,
    /// The pipeline goes when its last task is released.
    pub deleting: bool,
    /// The state holds each shard's checkpoint for sinks that hold none. Checkpoints outlive their tasks, since a shard
    /// may return.
    pub checkpoints: BTreeMap<String, String>,
    /// This is the pipeline's first version, which tells it from an earlier pipeline of the same name.
    #[serde(default)]
    pub created: u64,
    #[serde(default)]
    pub plans: Plans,
    /// The owner of this shard applies the plans.
    #[serde(default)]
    pub committer: String,
    /// [`crate::CheckpointRecord::former_names`] explains these names.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub former_names: BTreeSet<String>,
    #[serde(default, skip_serializing_if = "succession::PastShards::is_empty")]
    past_shards: succession::PastShards,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Task {
    pub owner: Option<NodeId>,
    /// The leader sends this part to the owner.
    pub assignment: Arc<Assignment>,
    /// The task's shard or pipeline is gone, and the task goes too once it is released.
    pub retired: bool,
    /// The task has begun to move to another node.
    pub departure: Option<Departure>,
    pub last_move: Option<MoveReason>,
    /// The task gave this position at its last release. No task starts from it.
    pub last_position: Option<String>,
    /// The task has neither run nor been reset since it gave that position.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub rests_at_last_position: bool,
    /// These are the task's table states and warnings as last recorded, if it had any. They are shown while no owner
    /// reports them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub notices: Option<Arc<Notices>>,
    /// The task leaves a tombstone with this version of its pipeline, under which it last ran or else was added. The
    /// field is `None` if the source keeps nothing on its server.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub version_to_retire: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Departure {
    pub from: NodeId,
    /// A planned move knows its destination ahead, so that one log entry both releases and assigns.
    pub to: Option<NodeId>,
    pub reason: MoveReason,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MoveReason {
    Balance,
    Drain,
    Shutdown,
    NodeLost,
    /// This reason needs format 2.
    Load,
}

impl MoveReason {
    pub const ALL: [Self; 5] = [Self::Balance, Self::Load, Self::Drain, Self::Shutdown, Self::NodeLost];

    pub fn name(self) -> &'static str {
        match self {
            Self::Balance => "balance",
            Self::Load => "load",
            Self::Drain => "drain",
            Self::Shutdown => "shutdown",
            Self::NodeLost => "node_lost",
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Move {
    pub task: TaskKey,
    pub from: NodeId,
    pub to: NodeId,
    pub reason: MoveReason,
    pub unix_seconds: u64,
}

impl ClusterState {
    pub fn nodes(&self) -> &BTreeMap<NodeId, Node> {
        &self.nodes
    }

    pub fn pipelines(&self) -> &BTreeMap<String, Pipeline> {
        &self.pipelines
    }

    pub fn tasks(&self) -> &BTreeMap<TaskKey, Task> {
        &self.tasks
    }

    pub fn tasks_of<'a>(&'a self, pipeline: &'a str) -> impl Iterator<Item = (&'a TaskKey, &'a Task)> {
        self.tasks
            .range(TaskKey::new(pipeline, "")..)
            .take_while(move |(key, _)| key.pipeline == pipeline)
    }

    pub fn tasks_on(&self, node: NodeId) -> impl Iterator<Item = (&TaskKey, &Task)> {
        self.tasks_changed_on(node, None)
    }

    /// This method returns the node's tasks that have changed since a revision.
    pub fn tasks_changed_on(&self, node: NodeId, since: Option<u64>) -> impl Iterator<Item = (&TaskKey, &Task)> {
        let changed = self
            .index
            .owned
            .get(&node)
            .into_iter()
            .flatten()
            .filter(move |(_, at)| Some(**at) > since);
        changed.filter_map(|(key, _)| self.tasks.get_key_value(key))
    }

    pub fn task_count_on(&self, node: NodeId) -> usize {
        self.index.owned.get(&node).map_or(0, BTreeMap::len)
    }

    pub fn should_run(&self, key: &TaskKey, task: &Task) -> bool {
        !task.retired
            && self
                .pipelines
                .get(&key.pipeline)
                .is_some_and(|pipeline| !pipeline.paused)
    }

    pub fn session_of(&self, node: NodeId) -> Option<&Session> {
        self.nodes.get(&node)?.session.as_ref()
    }

    pub fn is_live(&self, node: NodeId, session: &SessionId) -> bool {
        self.session_of(node).is_some_and(|current| current.id == *session)
    }

    pub fn was_removed(&self, node: NodeId) -> bool {
        self.removed.contains(&node)
    }

    pub fn owns(&self, session: &SessionId, key: &TaskKey, epoch: u64) -> bool {
        self.owner_at(key, epoch)
            .is_some_and(|owner| self.is_live(owner, session))
    }

    pub fn owner_at(&self, key: &TaskKey, epoch: u64) -> Option<NodeId> {
        self.tasks.get(key).filter(|task| task.assignment.epoch == epoch)?.owner
    }

    /// This method returns the ended sessions that may still have a writer for the pipeline.
    pub fn unfenced(&self, pipeline: &str) -> &[SessionId] {
        self.fences.unfenced(pipeline)
    }

    /// This method returns the stored format in use.
    pub fn format(&self) -> u32 {
        self.format.max(FIRST_FORMAT)
    }

    pub(crate) fn raise_format(&mut self, format: u32) -> bool {
        let is_newer = format > self.format();
        self.format = self.format.max(format);
        is_newer
    }

    pub fn last_epoch(&self) -> u64 {
        self.last_epoch
    }

    /// The oldest move comes first.
    pub fn recent_moves(&self) -> &VecDeque<Move> {
        &self.recent_moves
    }

    pub fn move_total(&self, reason: MoveReason) -> u64 {
        self.move_totals.get(&reason).copied().unwrap_or(0)
    }

    /// The revision changes with everything but checkpoints. It is local to this copy of the state.
    pub fn revision(&self) -> u64 {
        self.index.revision
    }

    /// This revision changes whenever tasks may have to be placed anew.
    pub fn placement_revision(&self) -> u64 {
        self.index.placement_changed
    }

    /// This revision changes whenever the node's assignments may have.
    pub fn revision_for(&self, node: NodeId) -> u64 {
        self.index
            .node_changed
            .get(&node)
            .copied()
            .unwrap_or(0)
            .max(self.index.all_changed)
    }

    /// The index must be rebuilt after the state is deserialized.
    pub(crate) fn rebuild_index(&mut self) {
        self.index = Index::default();
        for (key, task) in &self.tasks {
            if let Some(owner) = task.owner {
                self.index.owned.entry(owner).or_default().insert(key.clone(), 0);
            }
        }
    }

    fn notify_all_nodes(&mut self) {
        self.index.all_changed = self.index.revision;
    }
}
