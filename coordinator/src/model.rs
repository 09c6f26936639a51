//! The coordinator and the data plane share these types.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    sync::Arc,
};

use async_trait::async_trait;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
pub use tailrace_cluster_model::{Shard, Shards};
use tailrace_proto::{Finding, Notices, PurgeItem, PurgeRequest, PurgeScope, VerifyRequest, VerifyResponse};
use tokio::sync::mpsc;

use crate::{HandoverStep, Succession};

pub const MAX_DEFINITION_BYTES: usize = 4 << 20;

/// A node's id is drawn at random for each new data folder.
pub type NodeId = u64;

/// This function returns a node's id as people and scripts see it.
pub fn node_name(node: NodeId) -> String {
    format!("{node:012x}")
}

pub(crate) fn new_node_id() -> NodeId {
    rand::random::<u64>() >> 16
}

pub(crate) fn unique_id() -> String {
    format!("{:016x}", rand::random::<u64>())
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TaskKey {
    pub pipeline: String,
    pub shard: String,
}

impl TaskKey {
    pub fn new(pipeline: impl Into<String>, shard: impl Into<String>) -> Self {
        Self {
            pipeline: pipeline.into(),
            shard: shard.into(),
        }
    }
}

impl fmt::Display for TaskKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.pipeline, self.shard)
    }
}

// A key is stored as text, so that it can be the key of a JSON object. No pipeline's name holds a slash.
impl Serialize for TaskKey {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for TaskKey {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = String::deserialize(deserializer)?;
        let (pipeline, shard) = text
            .split_once('/')
            .ok_or_else(|| de::Error::custom("expected pipeline/shard"))?;
        Ok(Self::new(pipeline, shard))
    }
}

#[derive(Clone, Debug)]
pub struct ParsedPipeline {
    pub name: String,
    /// The shards are `None` if they come from a topology.
    pub shards: Option<Shards>,
    /// The fingerprint changes exactly when running tasks must restart.
    pub fingerprint: String,
    /// This canonical text hides the secrets. No other form is ever shown.
    pub shown: String,
    /// The sink keeps writers that must be fenced when their session ends.
    pub fences: bool,
    /// The source's server keeps something for each task, which [`PipelineParser::retire`] must free.
    pub keeps_server_state: bool,
    /// Tasks on the same hosts are cheaper on one node if their pipelines have the same opaque text here.
    pub affinity: Option<String>,
    pub warnings: Vec<String>,
}

/// The coordinator learns what a pipeline file means only through this trait. Users see its errors as they are.
#[async_trait]
pub trait PipelineParser: Send + Sync + 'static {
    fn parse(&self, definition: &str) -> Result<ParsedPipeline, String>;
    /// This method refuses a definition that is sound by itself, but may not follow the earlier one.
    fn check_edit(&self, _definition: &str, _earlier: &str) -> Result<(), String> {
        Ok(())
    }
    /// This method returns the faults of the file that only its source can show, and for which it should not be
    /// applied. A source that does not answer soon gives none.
    async fn refusals(&self, _definition: &str) -> Result<Vec<Finding>, String> {
        Ok(Vec::new())
    }
    /// This method tries the source and the sink, within a time limit. Of many shards it tries some, and `first_shards`
    /// first.
    async fn check(&self, _definition: &str, _first_shards: &[String]) -> Result<Vec<Finding>, String> {
        Ok(Vec::new())
    }
    /// This method reads the pipeline's topology. The leader polls it.
    async fn shards(&self, definition: &str) -> Result<Shards, String>;
    /// This method checks what a user typed for a reset, and gives the form that the task will get.
    fn parse_position(&self, definition: &str, text: &str) -> Result<String, String>;
    /// This method says in sentences what a reset to `text` would skip or send again. `current` is the task's last
    /// known position.
    async fn preview_reset(
        &self,
        _definition: &str,
        _shard: (&str, &Shard),
        _current: Option<&str>,
        _text: &str,
    ) -> Result<Vec<String>, String> {
        Ok(Vec::new())
    }
    /// This method fails if the shard's table cannot be copied by that condition. It returns false if the shard captures no
    /// such table. `former_names` are the pipeline's [`CheckpointRecord::former_names`].
    async fn check_partial_copy(
        &self,
        _definition: &str,
        _shard: (&str, &Shard),
        _former_names: &BTreeSet<String>,
        _copy: &PartialCopy,
    ) -> Result<bool, String> {
        Ok(true)
    }
    /// This method returns true only if the shard's source has answered, and captures no such table.
    async fn lacks_table(&self, _definition: &str, _shard: (&str, &Shard), _table: &str) -> bool {
        false
    }
    /// This method frees what the source keeps for a shard whose task has been removed for good. The leader calls it
    /// only if the pipeline [keeps such state](ParsedPipeline::keeps_server_state), and again until it succeeds. It may
    /// repeat a call that has succeeded, and drops one that outlasts [`crate::Timing::retire_timeout`].
    async fn retire(&self, _definition: &str, _shard: (&str, &Shard), _cluster: &str) -> Result<(), String> {
        Ok(())
    }
    /// This method updates the metrics of what the source keeps for a shard whose task is not running.
    async fn meter_server_state(&self, _definition: &str, _shard: (&str, &Shard)) {}
    /// This method removes from the sink what a purge is for. `present` has the definition and the shards of a retired
    /// shard's pipeline. An error is a refusal.
    async fn purge(
        &self,
        _request: PurgeRequest,
        _scope: PurgeScope,
        _present: Option<(String, Shards)>,
        _progress: mpsc::Sender<String>,
    ) -> Result<Purged, String> {
        Ok(Purged::default())
    }
    /// This method compares these shards with the sink, saying on `progress` what it is doing. `all_shards` names the
    /// key space of every shard of the pipeline, chosen or not.
    async fn verify(
        &self,
        definition: &str,
        shards: Shards,
        all_shards: Vec<String>,
        request: VerifyRequest,
        progress: mpsc::Sender<VerifyResponse>,
    ) -> Result<VerifyResponse, String>;
}

/// A purge has done this in the sink.
#[derive(Default)]
pub struct Purged {
    pub items: Vec<PurgeItem>,
    /// Another purge may remove more.
    pub is_unfinished: bool,
    /// Another cluster or `run` writes these shards now.
    pub taken_over: BTreeSet<String>,
}

/// A session is one unbroken lease of one node. Its id is short, made of `[a-z0-9-]`, and unique across clusters.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct SessionId(pub(crate) String);

impl SessionId {
    pub(crate) fn generate(node: NodeId) -> Self {
        Self(format!("{}-{}", node_name(node), unique_id()))
    }
}

impl From<&str> for SessionId {
    fn from(text: &str) -> Self {
        Self(text.to_owned())
    }
}

impl fmt::Display for SessionId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// The assignments say what one node should be running.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Assignments {
    pub session: Option<SessionId>,
    /// These are the pipelines of `tasks`.
    pub pipelines: BTreeMap<String, Arc<AssignedPipeline>>,
    pub tasks: BTreeMap<TaskKey, Arc<Assignment>>,
}

#[derive(Clone, PartialEq)]
pub struct AssignedPipeline {
    pub definition: String,
    pub fingerprint: String,
    pub shard_count: usize,
    /// The list prompts the node to fence. Before it produces, a writer must ask [`crate::Worker::unfenced`], which is
    /// never out of date.
    pub unfenced: Vec<SessionId>,
    /// This node applies the pipeline's plans.
    pub commits: bool,
    /// The pipeline is paused, or being deleted.
    pub is_halting: bool,
    /// The pipeline's tasks have recorded these as [`CheckpointRecord::former_names`].
    pub former_names: BTreeSet<String>,
}

// The definition may spell out a secret.
impl fmt::Debug for AssignedPipeline {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AssignedPipeline")
            .field("shard_count", &self.shard_count)
            .field("unfenced", &self.unfenced)
            .finish_non_exhaustive()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Assignment {
    pub epoch: u64,
    pub shard: Shard,
    /// The owner must stop the task, checkpoint, and then call [`crate::Worker::released`]. The request is never
    /// withdrawn within an epoch.
    pub stop: bool,
    /// This number rises each time an operator asks for a restart.
    pub restarts: u64,
    /// A reset goes once it is recorded as used. Until then, its id in the checkpoint makes it take effect once.
    pub reset: Option<Reset>,
    /// Each table maps to the id of the latest request to copy it. A request goes as a reset does.
    pub copies: BTreeMap<String, String>,
    /// Each table maps to the id of the latest request to accept its difference. A request goes once that is done.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub accepts: BTreeMap<String, String>,
    /// The task is to pass the blockers with these ids. A request goes once it is recorded as used, or with a reset.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub skips: BTreeSet<String>,
    /// Each request is listed by its id, and goes once it is recorded as used.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub partial_copies: BTreeMap<String, PartialCopy>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub past: SinkHistory,
    #[serde(default, skip_serializing_if = "is_default")]
    pub succession: Succession,
}

/// An operator asks with this for the rows of a table that meet a condition.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PartialCopy {
    pub table: String,
    pub condition: String,
}

/// The history says where a task has written, which tells a lost checkpoint from a first start.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct SinkHistory {
    /// The task has a checkpoint for this sink.
    #[serde(skip_serializing_if = "is_default")]
    pub sink: Option<String>,
    /// These sinks hold rows of the shard, though its checkpoints for them may be gone. The oldest is first.
    #[serde(skip_serializing_if = "is_default")]
    pub earlier_sinks: Vec<String>,
    /// The cluster has been restored since the last record, so the task may have done more than this says.
    #[serde(skip_serializing_if = "is_default")]
    pub is_restored: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reset {
    pub id: String,
    /// The position comes from [`PipelineParser::parse_position`].
    pub position: String,
    /// The number rises with each reset in a cluster and in those restored from it. A reset of format 1 has 0.
    #[serde(default, skip_serializing_if = "is_default")]
    pub number: u64,
    /// The task copies again, and leaves its log only if that cannot be read.
    #[serde(default, skip_serializing_if = "is_default")]
    pub keeps_log: bool,
    /// The reset came with a backup, so it may have been used since, and others after it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_restored: bool,
}

/// A task records in the cluster what its durable checkpoint shows.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CheckpointRecord {
    pub sink: String,
    /// `reset` and `copies` hold the ids of the requests that the task has used up.
    pub reset: Option<String>,
    pub copies: BTreeMap<String, String>,
    /// The skips and the partial copies with these ids are used up too.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub requests: BTreeSet<String>,
    /// Hidden columns and their tables once had these names. The shards that are yet to come need them.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub former_names: BTreeSet<String>,
    /// A record that gives a checkpoint away says nothing else.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub handover: Option<HandoverStep>,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum TaskState {
    #[default]
    Starting,
    Running,
    Stalled,
    Retrying,
    Failed,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct TaskReport {
    pub state: TaskState,
    pub problem: Option<String>,
    pub fix: Option<String>,
    /// The data plane names the kind of the error behind `problem`, so that no reader has to search the text.
    pub error_kind: Option<String>,
    pub host: Option<String>,
    pub lag_seconds: Option<f64>,
    pub rows: u64,
    pub rows_per_second: f64,
    pub cores: f64,
    pub restarts: u64,
    /// This field holds the source's position in the last checkpoint, as JSON text.
    pub position: Option<String>,
    pub copy: Option<CopyProgress>,
    pub bottleneck: Option<tailrace_proto::Bottleneck>,
    pub moment: Option<tailrace_proto::Moment>,
    pub blockers: Vec<tailrace_proto::Blocker>,
    /// The notices list every table that is not streaming, in the order of `TABLE_STATES`. They are `None` until the
    /// checkpoint has been read.
    pub notices: Option<Arc<Notices>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CopyProgress {
    pub tables_done: u64,
    pub tables: u64,
    pub rows_done: u64,
    pub rows_estimated: u64,
    pub seconds_left: Option<u64>,
}
