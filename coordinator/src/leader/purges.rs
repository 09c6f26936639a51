//! The leader records the beginning and the end of a purge, and tells the node that runs it what there is to remove.

use std::collections::{BTreeMap, BTreeSet};

use tailrace_proto::{
    BeginPurgeRequest, EndPurgeRequest, GetPipelineResponse, PurgeScope, PurgedCheckpoint, PurgedFile, ShardHosts,
};
use tonic::Status;

use super::LeaderState;
use crate::{
    NodeId, TaskKey,
    state::{ClusterState, Command, CommandError, PurgeEnd},
    version::PURGES_FORMAT,
    wire,
};

impl LeaderState {
    /// A dry run claims nothing.
    pub async fn begin_purge(&self, node: NodeId, request: BeginPurgeRequest) -> Result<PurgeScope, Status> {
        let (pipeline, shard) = (&request.pipeline, request.shard.as_deref());
        if self.read(ClusterState::format).await? < PURGES_FORMAT {
            return Err(Status::failed_precondition(format!(
                "a purge needs stored format {PURGES_FORMAT}; upgrade the node that `tailrace status` names"
            )));
        }
        if !request.dry_run {
            let command = Command::BeginPurge {
                pipeline: pipeline.clone(),
                shard: request.shard.clone(),
                id: request.id,
                node,
            };
            self.propose(command).await?;
        }
        let cluster = self.context.peers.cluster().unwrap_or_default();
        let scope = self.read(|state| {
            let mut scope = match shard {
                Some(shard) => of_shard(state, pipeline, shard)?,
                None => of_pipeline(state, pipeline, cluster),
            };
            if request.dry_run {
                state.check_purge(pipeline, shard)?;
                scope.is_paused = state.is_at_rest(pipeline);
                scope.unknown_name = unknown_name(state, pipeline, shard, &scope);
            } else {
                let lapsed = || CommandError::Conflict("the node has lost its lease; run the purge again".into());
                let claim = state.purge_claim(pipeline).ok_or_else(lapsed)?;
                scope.is_paused = claim.holds_all;
                scope.session = claim.session.to_string();
                scope.writer = claim.writer().to_string();
            }
            Ok::<_, CommandError>(scope)
        });
        Ok(scope.await??)
    }

    pub async fn end_purge(&self, request: EndPurgeRequest) -> Result<(), Status> {
        // A purge that was refused for its format must leave no command of that format either.
        if self
            .read(|state| state.purge_claim(&request.pipeline).is_some())
            .await?
        {
            let end = PurgeEnd {
                pipeline: request.pipeline,
                id: request.id,
                is_finished: request.is_finished,
                settled_tombstones: request.settled_tombstones,
            };
            self.propose(Command::EndPurge(end)).await?;
        }
        Ok(())
    }
}

fn unknown_name(state: &ClusterState, pipeline: &str, shard: Option<&str>, scope: &PurgeScope) -> Option<String> {
    let has_checkpoints = !scope.checkpoints.is_empty() || !scope.earlier_checkpoints.is_empty();
    let has_run = state
        .former_shards(pipeline)
        .any(|it| shard.is_none_or(|shard| shard == it));
    if has_run || has_checkpoints || !scope.files.is_empty() || !scope.tombstones.is_empty() {
        return None;
    }
    Some(match shard {
        Some(shard) => format!(
            "the cluster knows no shard {shard:?} of pipeline {pipeline} (retired shards: {}; present shards: {})",
            some_of(state.former_shards(pipeline)),
            some_of(state.tasks_of(pipeline).map(|(key, _)| &key.shard)),
        ),
        None => format!(
            "the cluster knows no pipeline {pipeline:?} (deleted pipelines: {}; present pipelines: {})",
            some_of(state.deleted_names()),
            some_of(state.pipelines().keys()),
        ),
    })
}

fn some_of<'a>(names: impl Iterator<Item = &'a String>) -> String {
    const SHOWN: usize = 10;
    let names = BTreeSet::from_iter(names.map(String::as_str));
    let shown = Vec::from_iter(names.iter().copied().take(SHOWN)).join(", ");
    match names.len() {
        0 => "none".to_owned(),
        1..=SHOWN => shown,
        count => format!("{shown} and {} more", count - SHOWN),
    }
}

fn checkpoint(shard: &str, text: &str) -> PurgedCheckpoint {
    PurgedCheckpoint {
        shard: shard.to_owned(),
        text: text.to_owned(),
    }
}

fn of_pipeline(state: &ClusterState, pipeline: &str, cluster: &str) -> PurgeScope {
    let mut files = BTreeMap::<&str, PurgedFile>::new();
    for deleted in state.deleted(pipeline) {
        let file = files.entry(&deleted.definition).or_default();
        file.definition.clone_from(&deleted.definition);
        file.series.push(format!("{cluster}-{}", deleted.created));
        let checkpoints = deleted.checkpoints.iter();
        file.checkpoints
            .extend(checkpoints.map(|(shard, text)| checkpoint(shard, text)));
    }
    PurgeScope {
        files: files.into_values().collect(),
        shards: state.former_shards(pipeline).cloned().collect(),
        tombstones: tombstones(state, pipeline, |_| true),
        ..PurgeScope::default()
    }
}

fn of_shard(state: &ClusterState, pipeline: &str, shard: &str) -> Result<PurgeScope, CommandError> {
    let shards = state.purged_with(pipeline, shard);
    let key_space = state.key_space_of(pipeline, shard);
    let mut scope = PurgeScope {
        present: Some(wire::encode_pipeline(state, pipeline)?),
        tombstones: tombstones(state, pipeline, |it| shards.iter().any(|shard| shard == it)),
        ..PurgeScope::default()
    };
    for shard in &shards {
        let stored = state.checkpoint_to_purge(pipeline, shard);
        scope.checkpoints.extend(stored.cloned());
        // The shard may have left when the pipeline was deleted and made again.
        let earlier = state.deleted(pipeline).filter_map(|it| it.checkpoints.get(shard));
        scope.earlier_checkpoints.extend(earlier.cloned());
    }
    let is_namesake =
        |key: &&TaskKey| key.pipeline != pipeline && state.key_space_of(&key.pipeline, &key.shard) == key_space;
    let namesakes = state.tasks().keys().filter(is_namesake).map(|key| key.pipeline.clone());
    scope.namesakes = Vec::from_iter(namesakes.collect::<BTreeSet<_>>());
    scope.shards = shards;
    scope.key_space = key_space;
    Ok(scope)
}

/// The shards are grouped by the definition under which they last ran.
fn tombstones(state: &ClusterState, pipeline: &str, is_wanted: impl Fn(&str) -> bool) -> Vec<GetPipelineResponse> {
    let mut groups = Vec::<GetPipelineResponse>::new();
    for (definition, name, shard) in state.tombstones_of(pipeline).filter(|(_, name, _)| is_wanted(name)) {
        let known = groups.iter().position(|group| group.definition == definition);
        let index = known.unwrap_or_else(|| {
            groups.push(GetPipelineResponse {
                definition: definition.to_owned(),
                ..Default::default()
            });
            groups.len() - 1
        });
        let hosts = ShardHosts {
            hosts: shard.hosts.clone(),
            ..Default::default()
        };
        groups[index].shards.insert(name.to_owned(), hosts);
    }
    groups
}
