//! The state remembers what a purge needs of deleted pipelines, and keeps tasks from starting while a purge runs.
//!
//! A node runs a purge under a claim, of which each pipeline has at most one. The claim ends with the purge or with the
//! node's session. While it holds, a deleted pipeline cannot be applied again and a retired shard gets no owner, so
//! the purge cannot remove what a new task has written. Its writer is then fenced as a session's is.
//!
//! A purge leaves each shard's list of earlier sinks. From that list a shard that starts again knows to remove the rows
//! that have gone meanwhile, and to number its records above the earlier ones.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
};

use serde::{Deserialize, Serialize};

use super::{ClusterState, CommandError, Outcome, Pipeline};
use crate::{NodeId, SessionId, TaskKey, node_name, version::PURGES_FORMAT};

const MAX_DELETED: usize = 1024;
const MAX_DELETED_BYTES: usize = 16 << 20;

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Purges {
    /// The oldest comes first. A name is listed once for each time that it was deleted.
    deleted: VecDeque<Arc<Deleted>>,
    /// A purge has taken these checkpoints from their pipelines. No task goes on from them, but they name its tables.
    withdrawn: BTreeMap<TaskKey, String>,
    /// The key is the pipeline.
    claims: BTreeMap<String, PurgeClaim>,
}

impl Purges {
    pub fn is_unused(&self) -> bool {
        self.deleted.is_empty() && self.withdrawn.is_empty() && self.claims.is_empty()
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Deleted {
    name: String,
    /// The definition may spell out secrets.
    pub definition: String,
    pub created: u64,
    fences: bool,
    pub checkpoints: BTreeMap<String, String>,
}

impl Deleted {
    fn bytes(&self) -> usize {
        self.definition.len() + self.checkpoints.values().map(String::len).sum::<usize>()
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct PurgeClaim {
    id: String,
    node: NodeId,
    pub session: SessionId,
    /// The purge removes the rows of this key space. Without one it is that of a deleted pipeline.
    key_space: Option<String>,
    /// No task of the pipeline had an owner when the claim began, and none gets one while it holds.
    pub holds_all: bool,
}

impl PurgeClaim {
    /// The purge writes to the sink under this name.
    pub fn writer(&self) -> SessionId {
        SessionId(format!("{}-{}", self.session, self.id))
    }
}

/// A purge ends with this result.
#[derive(Clone, Serialize, Deserialize)]
pub struct PurgeEnd {
    pub pipeline: String,
    pub id: String,
    /// Nothing is left for another purge to do, or the operator has given it up.
    pub is_finished: bool,
    /// No source is to be asked again for these shards.
    pub settled_tombstones: Vec<String>,
}

impl ClusterState {
    pub(crate) fn deleted<'a>(&'a self, pipeline: &'a str) -> impl Iterator<Item = &'a Deleted> {
        let all = self.purges.deleted.iter().map(Arc::as_ref);
        all.filter(move |deleted| deleted.name == pipeline)
    }

    pub(crate) fn deleted_names(&self) -> impl Iterator<Item = &String> {
        self.purges.deleted.iter().map(|deleted| &deleted.name)
    }

    pub(crate) fn purge_claim(&self, pipeline: &str) -> Option<&PurgeClaim> {
        let claim = self.purges.claims.get(pipeline);
        claim.filter(|claim| self.is_live(claim.node, &claim.session))
    }

    pub(crate) fn is_held_by_purge(&self, key: &TaskKey) -> bool {
        self.purge_claim(&key.pipeline).is_some_and(|claim| {
            claim.holds_all || claim.key_space.as_ref() == Some(&self.key_space_of(&key.pipeline, &key.shard))
        })
    }

    /// This method returns whether the pipeline is paused, and all of its tasks have stopped.
    pub(crate) fn is_at_rest(&self, name: &str) -> bool {
        self.pipelines.get(name).is_some_and(|pipeline| pipeline.paused)
            && self.tasks_of(name).all(|(_, task)| task.owner.is_none())
    }

    /// This method returns the shards that have run, and are no longer in the pipeline.
    pub(crate) fn former_shards<'a>(&'a self, pipeline: &'a str) -> impl Iterator<Item = &'a String> {
        let from_first = self.former_tasks.range(TaskKey::new(pipeline, "")..);
        let keys = from_first.map(|(key, _)| key);
        keys.take_while(move |key| key.pipeline == pipeline)
            .map(|key| &key.shard)
    }

    /// This method returns the shard, and the other former shards whose rows cannot be told from its own.
    pub(crate) fn purged_with(&self, pipeline: &str, shard: &str) -> Vec<String> {
        let key_space = self.key_space_of(pipeline, shard);
        let others = self.former_shards(pipeline).filter(|other| *other != shard);
        let others = others.filter(|other| self.key_space_of(pipeline, other) == key_space);
        [shard.to_owned()].into_iter().chain(others.cloned()).collect()
    }

    /// This method returns the checkpoint that the cluster keeps for a shard, whether or not a purge has withdrawn it.
    pub(crate) fn checkpoint_to_purge(&self, pipeline: &str, shard: &str) -> Option<&String> {
        let stored = self.pipelines.get(pipeline)?.checkpoints.get(shard);
        stored.or_else(|| self.purges.withdrawn.get(&TaskKey::new(pipeline, shard)))
    }

    /// This method refuses a purge of what is still in use.
    pub(crate) fn check_purge(&self, name: &str, shard: Option<&str>) -> Result<(), CommandError> {
        self.require_no_purge(name)?;
        let refuse = |cause: String| Err(CommandError::Conflict(cause));
        let shard = match (self.pipelines.get(name), shard) {
            (Some(pipeline), _) if pipeline.deleting => return Err(CommandError::being_deleted(name)),
            (None, None) => return Ok(()),
            (None, Some(_)) => return Err(CommandError::no_pipeline(name)),
            (Some(_), None) => {
                return refuse(format!(
                    "pipeline {name} exists; run `tailrace delete {name}` first, or name a retired shard with --shard"
                ));
            }
            (Some(_), Some(shard)) => shard,
        };
        let is_stopping = |shard: &str| self.tasks.get(&TaskKey::new(name, shard)).map(|task| task.retired);
        if is_stopping(shard) == Some(false) {
            return refuse(format!(
                "shard {shard} is still in pipeline {name}; take it out of the file or the topology first"
            ));
        }
        let heirs = self.heirs_of(name, shard);
        if let Some(heir) = heirs.iter().find(|heir| is_stopping(heir) == Some(false)) {
            return refuse(format!(
                "the rows of shard {shard} cannot be purged, since shard {heir} is still in the pipeline and has \
                 inherited them or their key space"
            ));
        }
        match heirs.first().map(String::as_str).or(is_stopping(shard).map(|_| shard)) {
            Some(shard) => refuse(format!("task {name}/{shard} is still stopping; try again when it has")),
            None => Ok(()),
        }
    }

    pub(super) fn require_no_purge(&self, name: &str) -> Result<(), CommandError> {
        self.purge_claim(name).map_or(Ok(()), |claim| {
            Err(CommandError::Conflict(format!(
                "node {} is running a purge of pipeline {name}; try again when that has ended",
                node_name(claim.node)
            )))
        })
    }

    pub(super) fn begin_purge(&mut self, name: String, shard: Option<String>, id: String, node: NodeId) -> Outcome {
        // A call may be repeated when its answer was lost.
        if self.purge_claim(&name).is_some_and(|claim| claim.id == id) {
            return Ok(false);
        }
        self.check_purge(&name, shard.as_deref())?;
        let no_session = || CommandError::Conflict(format!("node {} holds no lease", node_name(node)));
        let claim = PurgeClaim {
            id,
            node,
            session: self.session_of(node).ok_or_else(no_session)?.id.clone(),
            key_space: shard.as_ref().map(|shard| self.key_space_of(&name, shard)),
            holds_all: self.is_at_rest(&name),
        };
        let fences = match self.pipelines.get(&name) {
            Some(pipeline) => pipeline.spec.fences,
            None => self.deleted(&name).any(|deleted| deleted.fences),
        };
        if fences {
            self.fences.add_writer(&name, &claim.writer());
        }
        for shard in shard.map(|shard| self.purged_with(&name, &shard)).unwrap_or_default() {
            self.withdraw_checkpoint(TaskKey::new(&name, shard));
        }
        self.purges.claims.insert(name, claim);
        Ok(true)
    }

    /// From here on the shard may lack rows, so if it returns it must not go on from its checkpoint, nor miss that.
    fn withdraw_checkpoint(&mut self, key: TaskKey) {
        if let Some(history) = self.former_tasks.get_mut(&key) {
            history.leave_sink();
        }
        let Some(pipeline) = self.pipelines.get_mut(&key.pipeline) else {
            return;
        };
        pipeline.past_shards.withdraw_checkpoint(&key.shard);
        if let Some(checkpoint) = pipeline.checkpoints.remove(&key.shard) {
            self.purges.withdrawn.insert(key, checkpoint);
        }
    }

    pub(super) fn end_purge(&mut self, end: PurgeEnd) -> bool {
        let name = &end.pipeline;
        let Some(claim) = self.purge_claim(name).filter(|claim| claim.id == end.id).cloned() else {
            return false;
        };
        self.purges.claims.remove(name);
        self.fences.end_writer(name, &claim.writer());
        self.notify_all_nodes();
        self.settle_tombstones(name, &end.settled_tombstones);
        match claim.key_space {
            _ if !end.is_finished => {}
            None => self.purges.deleted.retain(|deleted| deleted.name != *name),
            Some(key_space) => {
                let mut withdrawn = std::mem::take(&mut self.purges.withdrawn);
                withdrawn.retain(|key, _| key.pipeline != *name || self.key_space_of(name, &key.shard) != key_space);
                self.purges.withdrawn = withdrawn;
            }
        }
        true
    }

    pub(super) fn remember_deleted(&mut self, name: &str, pipeline: Pipeline) {
        if self.format() < PURGES_FORMAT {
            return;
        }
        let Purges { deleted, withdrawn, .. } = &mut self.purges;
        let of_pipeline = withdrawn.extract_if(.., |key, _| key.pipeline == name);
        let withdrawn = of_pipeline.map(|(key, checkpoint)| (key.shard, checkpoint));
        deleted.push_back(Arc::new(Deleted {
            name: name.to_owned(),
            definition: pipeline.spec.definition.clone(),
            created: pipeline.created,
            fences: pipeline.spec.fences,
            checkpoints: withdrawn.chain(pipeline.checkpoints).collect(),
        }));
        let mut bytes: usize = deleted.iter().map(|it| it.bytes()).sum();
        while deleted.len() > MAX_DELETED || bytes > MAX_DELETED_BYTES && deleted.len() > 1 {
            bytes -= deleted.pop_front().map_or(0, |oldest| oldest.bytes());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        raft::{decode_state, encode_state},
        state::{
            Command,
            tests::{cluster, place, release_stopping, session},
        },
    };

    /// Two nodes run the shards s0 and s1 of pipeline p, and s1 has a checkpoint.
    fn running() -> ClusterState {
        let mut state = cluster(2, 2);
        state.raise_format(PURGES_FORMAT);
        place(&mut state);
        let task = TaskKey::new("p", "s1");
        let epoch = state.tasks()[&task].assignment.epoch;
        let position = "stored-position".into();
        apply(&mut state, Command::StoreCheckpoint { task, epoch, position }).unwrap();
        state
    }

    fn apply(state: &mut ClusterState, command: Command) -> Outcome {
        let outcome = state.apply(command, 0);
        release_stopping(state);
        place(state);
        outcome
    }

    fn put(state: &ClusterState, shards: &[&str]) -> Command {
        Command::PutPipeline {
            name: "p".into(),
            spec: state.pipelines()["p"].spec.clone(),
            shards: Some(shards.iter().map(|it| (it.to_string(), Default::default())).collect()),
        }
    }

    fn begin(shard: Option<&str>, id: &str) -> Command {
        Command::BeginPurge {
            pipeline: "p".into(),
            shard: shard.map(Into::into),
            id: id.into(),
            node: 1,
        }
    }

    fn end(id: &str, is_finished: bool) -> Command {
        Command::EndPurge(PurgeEnd {
            pipeline: "p".into(),
            id: id.into(),
            is_finished,
            settled_tombstones: Vec::new(),
        })
    }

    fn stored(state: &ClusterState) -> String {
        String::from_utf8(encode_state(state).unwrap()).unwrap()
    }

    #[test]
    fn a_deleted_pipeline_is_remembered_until_a_purge_finishes_and_cannot_be_applied_during_one() {
        let mut state = running();
        let put_again = put(&state, &["s0"]);
        assert!(apply(&mut state, begin(None, "a")).is_err(), "it exists");
        apply(&mut state, Command::DeletePipeline { pipeline: "p".into() }).unwrap();
        let mut state = decode_state(stored(&state).as_bytes(), state.format()).unwrap();
        for (id, is_finished) in [("a", false), ("b", true)] {
            assert!(stored(&state).contains("stored-position"));
            assert_eq!(apply(&mut state, begin(None, id)), Ok(true));
            assert_eq!(apply(&mut state, begin(None, id)), Ok(false));
            assert!(apply(&mut state, begin(None, "other")).is_err());
            assert_eq!(apply(&mut state, end("other", true)), Ok(false));
            assert!(apply(&mut state, put_again.clone()).is_err());
            assert_eq!(apply(&mut state, end(id, is_finished)), Ok(true));
        }
        assert!(state.purges.is_unused());
        assert_eq!(apply(&mut state, put_again), Ok(true));
    }

    #[test]
    fn a_shard_that_returns_during_its_purge_waits_until_the_purging_node_is_lost_and_has_no_checkpoint() {
        let mut state = running();
        let [without, with] = [put(&state, &["s0"]), put(&state, &["s0", "s1"])];
        assert!(apply(&mut state, begin(Some("s1"), "a")).is_err(), "it is present");
        apply(&mut state, without).unwrap();
        apply(&mut state, begin(Some("s1"), "a")).unwrap();
        let writer = state.purge_claim("p").unwrap().writer();
        apply(&mut state, with).unwrap();
        let owners = |state: &ClusterState| state.tasks().values().filter(|it| it.owner.is_some()).count();
        assert_eq!(owners(&state), 1);

        let (node, session, lost) = (1, session(1), true);
        apply(&mut state, Command::EndSession { node, session, lost }).unwrap();
        assert_eq!(owners(&state), 2);
        assert!(state.pipelines()["p"].checkpoints.is_empty());
        assert!(state.unfenced("p").contains(&writer));
    }

    #[test]
    fn a_pipeline_that_was_paused_for_a_purge_resumes_only_after_it() {
        let mut state = running();
        let pause = |paused| Command::SetPaused {
            pipeline: "p".into(),
            paused,
        };
        for command in [put(&state, &["s0"]), pause(true), begin(Some("s1"), "a"), pause(false)] {
            apply(&mut state, command).unwrap();
        }
        assert!(state.tasks().values().all(|task| task.owner.is_none()));
        apply(&mut state, end("a", true)).unwrap();
        assert!(state.tasks().values().all(|task| task.owner.is_some()));
        assert!(state.purges.is_unused());
    }
}
