//! The Raft log holds these commands.

use std::{fmt, sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};
use tailrace_proto::Notices;

use super::{Advance, ClusterState, MoveReason, PurgeEnd, Spec};
use crate::{CheckpointRecord, NodeId, PartialCopy, Reset, SessionId, Shard, Shards, TaskKey};

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Command {
    /// This command changes nothing. Once a leader has applied its own, it has applied all that came before.
    Barrier,

    /// This command ends the node's previous session, if any, and keeps its tasks on it under a new epoch.
    OpenSession {
        node: NodeId,
        session: SessionId,
        address: String,
        zone: String,
        lease: Duration,
    },
    Leave {
        node: NodeId,
        session: SessionId,
    },
    EndSession {
        node: NodeId,
        session: SessionId,
        lost: bool,
    },
    SetDrained {
        node: NodeId,
        drained: bool,
    },
    StartRemoval {
        node: NodeId,
    },
    Forget {
        node: NodeId,
    },

    /// Without `shards`, those that the pipeline has are kept.
    PutPipeline {
        name: String,
        spec: Arc<Spec>,
        shards: Option<Shards>,
    },
    EditShards {
        pipeline: String,
        version: u64,
        put: Vec<(String, Shard)>,
        remove: Vec<String>,
    },
    SetPaused {
        pipeline: String,
        paused: bool,
    },
    /// This command pauses a pipeline, and may first put it as `PutPipeline` does. It needs format 2.
    StopPipeline {
        pipeline: String,
        put: Option<(Arc<Spec>, Option<Shards>)>,
    },
    DeletePipeline {
        pipeline: String,
    },
    /// This command deletes a pipeline that may be run again, and so leaves no tombstones. It needs format 2.
    AbandonPipeline {
        pipeline: String,
    },
    MarkFenced {
        pipeline: String,
        sessions: Vec<SessionId>,
    },

    /// This command gives owners to tasks that have none.
    Assign {
        tasks: Vec<(TaskKey, NodeId)>,
    },
    /// This command asks the owners, at these epochs, to stop.
    StartMoves {
        moves: Vec<(TaskKey, u64, NodeId, MoveReason)>,
    },
    Release {
        releases: Vec<Release>,
    },
    Restart {
        tasks: Vec<TaskKey>,
    },
    Reset {
        task: TaskKey,
        reset: Reset,
    },
    Copy {
        tasks: Vec<TaskKey>,
        table: String,
        id: String,
    },
    /// This command needs format 2.
    CopyWhere {
        tasks: Vec<TaskKey>,
        copy: PartialCopy,
        id: String,
    },
    /// With `restarts`, the task must start again to meet the blocker. The command needs format 2.
    Skip {
        task: TaskKey,
        id: String,
        restarts: bool,
    },
    /// Each task comes with the id of its request. The command needs format 2.
    Accept {
        tasks: Vec<(TaskKey, String)>,
        table: String,
    },
    /// Each task comes with the epoch at which it reported them. The command needs format 2.
    RecordNotices {
        tasks: Vec<(TaskKey, u64, Notices)>,
    },
    /// Each task comes with the epoch at which it is owned. The command needs format 2.
    RecordProgress {
        tasks: Vec<(TaskKey, u64, CheckpointRecord)>,
    },
    StoreCheckpoint {
        task: TaskKey,
        epoch: u64,
        position: String,
    },
    /// The plan comes with its series.
    SubmitPlan {
        pipeline: String,
        advances: Vec<Advance>,
        plan: Option<(String, Arc<str>)>,
    },
    DropPlans {
        pipeline: String,
        created: u64,
        through: u64,
    },

    /// Each task comes with its tombstone's id, here and in the next two commands. All three need format 2.
    ClaimTombstones {
        tombstones: Vec<(TaskKey, u64)>,
    },
    /// The sources have freed what they kept.
    ClearTombstones {
        tombstones: Vec<(TaskKey, u64)>,
    },
    /// The sources have failed, and will be asked again unless the tasks return.
    ReleaseTombstones {
        tombstones: Vec<(TaskKey, u64)>,
    },

    /// The node claims the purge of a deleted pipeline or a retired shard. This command and the next need format 2.
    BeginPurge {
        pipeline: String,
        shard: Option<String>,
        id: String,
        node: NodeId,
    },
    EndPurge(PurgeEnd),

    RaiseFormat {
        format: u32,
    },
}

// `Debug` is not derived, since a spec may spell out secrets and openraft logs what it handles.
impl fmt::Debug for Command {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Command({:?})", std::mem::discriminant(self))
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Release {
    pub task: TaskKey,
    pub epoch: u64,
    pub position: Option<String>,
    /// This field needs format 2.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub notices: Option<Notices>,
}

/// An outcome says whether a command changed anything, or why it was refused.
pub type Outcome = Result<bool, CommandError>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
pub enum CommandError {
    #[error("{0}")]
    NotFound(String),
    #[error("{0}")]
    Conflict(String),
    #[error("the leader changed")]
    Deposed,
}

impl CommandError {
    pub(crate) fn no_pipeline(name: &str) -> Self {
        Self::NotFound(format!(
            "there is no pipeline {name:?}; `tailrace pipelines` lists them"
        ))
    }

    pub(crate) fn being_deleted(name: &str) -> Self {
        Self::Conflict(format!(
            "pipeline {name} is being deleted; try again when its tasks have stopped"
        ))
    }

    pub(crate) fn no_node(name: &str) -> Self {
        Self::NotFound(format!("there is no node {name:?}; `tailrace nodes` lists them"))
    }
}

impl ClusterState {
    pub fn apply(&mut self, command: Command, unix_seconds: u64) -> Outcome {
        self.unix_seconds = unix_seconds;
        self.raise_revisions(&command);
        match command {
            Command::Barrier => Ok(false),
            Command::OpenSession {
                node,
                session,
                address,
                zone,
                lease,
            } => self.open_session(node, session, address, zone, lease),
            Command::Leave { node, session } => Ok(self.leave(node, &session)),
            Command::EndSession { node, session, lost } => Ok(self.end_session(node, &session, lost)),
            Command::SetDrained { node, drained } => self.set_drained(node, drained),
            Command::StartRemoval { node } => self.start_removal(node),
            Command::Forget { node } => Ok(self.forget(node)),
            Command::PutPipeline { name, spec, shards } => self.put_pipeline(&name, spec, shards),
            Command::EditShards {
                pipeline,
                version,
                put,
                remove,
            } => self.edit_shards(&pipeline, version, put, remove),
            Command::SetPaused { pipeline, paused } => self.set_paused(&pipeline, paused),
            Command::DeletePipeline { pipeline } => self.delete_pipeline(&pipeline),
            Command::StopPipeline { pipeline, put } => self.stop_pipeline(&pipeline, put),
            Command::AbandonPipeline { pipeline } => self.abandon_pipeline(&pipeline),
            Command::MarkFenced { pipeline, sessions } => {
                self.notify_all_nodes();
                Ok(self.fences.mark_fenced(&pipeline, &sessions))
            }
            Command::Assign { tasks } => Ok(self.assign_all(tasks)),
            Command::StartMoves { moves } => Ok(self.start_moves(moves)),
            Command::Release { releases } => Ok(self.release_all(releases)),
            Command::Restart { tasks } => Ok(self.edit_assignments(&tasks, |assignment| assignment.restarts += 1)),
            Command::Reset { task, reset } => Ok(self.reset(task, reset)),
            Command::Copy { tasks, table, id } => Ok(self.edit_assignments(&tasks, |assignment| {
                assignment.copies.insert(table.clone(), id.clone());
            })),
            Command::CopyWhere { tasks, copy, id } => Ok(self.edit_assignments(&tasks, |assignment| {
                assignment.partial_copies.insert(id.clone(), copy.clone());
            })),
            Command::Skip { task, id, restarts } => Ok(self.edit_assignments(&[task], |assignment| {
                assignment.skips.insert(id.clone());
                assignment.restarts += u64::from(restarts);
            })),
            Command::Accept { tasks, table } => Ok(self.accept(tasks, &table)),
            Command::RecordNotices { tasks } => Ok(self.record_notices(tasks)),
            Command::RecordProgress { tasks } => Ok(self.record_progress(tasks)),
            Command::StoreCheckpoint { task, epoch, position } => self.store_checkpoint(task, epoch, position),
            Command::SubmitPlan {
                pipeline,
                advances,
                plan,
            } => self.submit_plan(&pipeline, advances, plan),
            Command::DropPlans {
                pipeline,
                created,
                through,
            } => Ok(self.drop_plans(&pipeline, created, through)),
            Command::ClaimTombstones { tombstones } => Ok(self.claim_tombstones(&tombstones)),
            Command::ClearTombstones { tombstones } => Ok(self.end_claims(&tombstones, true)),
            Command::ReleaseTombstones { tombstones } => Ok(self.end_claims(&tombstones, false)),
            Command::BeginPurge {
                pipeline,
                shard,
                id,
                node,
            } => self.begin_purge(pipeline, shard, id, node),
            Command::EndPurge(end) => Ok(self.end_purge(end)),
            Command::RaiseFormat { format } => Ok(self.raise_format(format)),
        }
    }

    fn raise_revisions(&mut self, command: &Command) {
        match command {
            // Checkpoints and plans change nothing that a node is sent.
            Command::StoreCheckpoint { .. } | Command::SubmitPlan { .. } | Command::DropPlans { .. } => {}
            Command::MarkFenced { .. }
            | Command::RecordNotices { .. }
            | Command::RecordProgress { .. }
            | Command::ClaimTombstones { .. } => {
                self.index.revision += 1;
            }
            _ => {
                self.index.revision += 1;
                self.index.placement_changed = self.index.revision;
            }
        }
    }
}
