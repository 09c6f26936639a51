//! This module answers the admin calls that change something. Each starts with a linearizable read, so one that fails
//! for want of a quorum leaves nothing in the log to take effect later.

use std::time::Duration;

use tailrace_proto::{
    BackupRequest, BackupResponse, CopyRequest, NodeRequest, NodeResponse, PipelineRequest, PipelineResponse,
    PreviewResetResponse, ResetPositionRequest, RestartTasksRequest, TaskSelector, TasksResponse,
};
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;
use tonic::Status;

use super::{
    LeaderState,
    views::{Condition, find_node, select},
};
use crate::{
    NodeId, Reset, TaskKey, blocking,
    model::unique_id,
    node_name,
    raft::encode_state,
    state::{Command, CommandError},
};

/// A reset must be possible while the source is away.
const PREVIEW_TIMEOUT: Duration = Duration::from_secs(3);

impl LeaderState {
    pub async fn pause_pipeline(&self, request: PipelineRequest) -> Result<PipelineResponse, Status> {
        self.change_pipeline(request, |pipeline| Command::SetPaused { pipeline, paused: true })
            .await
    }

    pub async fn resume_pipeline(&self, request: PipelineRequest) -> Result<PipelineResponse, Status> {
        self.change_pipeline(request, |pipeline| Command::SetPaused {
            pipeline,
            paused: false,
        })
        .await
    }

    pub async fn stop_pipeline(&self, request: PipelineRequest) -> Result<PipelineResponse, Status> {
        self.require_stops().await?;
        self.change_pipeline(request, |pipeline| Command::StopPipeline { pipeline, put: None })
            .await
    }

    pub async fn delete_pipeline(&self, request: PipelineRequest) -> Result<PipelineResponse, Status> {
        self.change_pipeline(request, |pipeline| Command::DeletePipeline { pipeline })
            .await
    }

    pub async fn drain_node(&self, request: NodeRequest) -> Result<NodeResponse, Status> {
        self.change_node(request, |node| Command::SetDrained { node, drained: true })
            .await
    }

    pub async fn undrain_node(&self, request: NodeRequest) -> Result<NodeResponse, Status> {
        self.change_node(request, |node| Command::SetDrained { node, drained: false })
            .await
    }

    pub async fn remove_node(&self, request: NodeRequest) -> Result<NodeResponse, Status> {
        self.change_node(request, |node| Command::StartRemoval { node }).await
    }

    pub async fn restart_tasks(&self, request: RestartTasksRequest) -> Result<TasksResponse, Status> {
        self.restart(&request.pipeline, request.shard.as_deref(), request.only_failed)
            .await
    }

    pub(super) async fn restart(
        &self,
        pipeline: &str,
        shard: Option<&str>,
        only_failed: bool,
    ) -> Result<TasksResponse, Status> {
        let chosen = self.read(|state| {
            let mut tasks = select(state, pipeline, shard)?;
            tasks.retain(|(key, task)| {
                task.owner.is_some() && (!only_failed || self.condition(state, key, task) == Condition::Failed)
            });
            Ok::<Vec<_>, Status>(tasks.into_iter().map(|(key, _)| key.clone()).collect())
        });
        self.change_tasks(pipeline, chosen.await??, |tasks| Command::Restart { tasks })
            .await
    }

    pub async fn reset_position(&self, request: ResetPositionRequest) -> Result<TasksResponse, Status> {
        let ResetPositionRequest {
            pipeline,
            shard,
            position,
            keep_log,
        } = request;
        let tasks = self.keys(&pipeline, Some(&shard)).await?;
        let spec = self
            .context
            .replica
            .read()
            .pipelines()
            .get(&pipeline)
            .map(|pipeline| pipeline.spec.clone());
        let spec = spec.ok_or_else(|| CommandError::no_pipeline(&pipeline))?;
        let position = self
            .ask_parser(move |parser| parser.parse_position(&spec.definition, &position))
            .await?;
        let task = TaskKey::new(&pipeline, shard);
        let reset = Reset {
            id: unique_id(),
            position,
            keeps_log: keep_log,
            ..Reset::default()
        };
        self.change_tasks(&pipeline, tasks, |_| Command::Reset { task, reset })
            .await
    }

    pub async fn preview_reset(&self, request: ResetPositionRequest) -> Result<PreviewResetResponse, Status> {
        let key = TaskKey::new(request.pipeline, request.shard);
        let selector = TaskSelector {
            pipeline: key.pipeline.clone(),
            shard: Some(key.shard.clone()),
        };
        let current = self
            .list_positions(selector)
            .await?
            .positions
            .pop()
            .and_then(|listed| listed.position);
        let found = self.read(|state| {
            let spec = state.pipelines().get(&key.pipeline)?.spec.clone();
            Some((spec, state.tasks().get(&key)?.assignment.shard.clone()))
        });
        let (spec, shard) = found.await?.ok_or_else(|| CommandError::no_pipeline(&key.pipeline))?;
        let parser = self.context.parser.clone();
        let preview = self.context.host_runtime.spawn(async move {
            parser
                .preview_reset(
                    &spec.definition,
                    (&key.shard, &shard),
                    current.as_deref(),
                    &request.position,
                )
                .await
        });
        let effects = match timeout(PREVIEW_TIMEOUT, AbortOnDropHandle::new(preview)).await {
            Ok(Ok(answer)) => answer.map_err(Status::invalid_argument)?,
            Ok(Err(_)) => return Err(Status::aborted("the leader failed to read the pipeline")),
            Err(_) => {
                vec![format!(
                    "It may skip or repeat changes: the source did not say which in {PREVIEW_TIMEOUT:?}."
                )]
            }
        };
        Ok(PreviewResetResponse { effects })
    }

    pub async fn copy(&self, request: CopyRequest) -> Result<TasksResponse, Status> {
        require_table_name(&request.table)?;
        let tasks = self.keys(&request.pipeline, request.shard.as_deref()).await?;
        Box::pin(self.refuse_unknown_table(&request, &tasks)).await?;
        let CopyRequest { pipeline, table, .. } = request;
        self.change_tasks(&pipeline, tasks, |tasks| Command::Copy {
            tasks,
            table,
            id: unique_id(),
        })
        .await
    }

    pub async fn backup(&self, _: BackupRequest) -> Result<BackupResponse, Status> {
        let state = self.read(Clone::clone).await?;
        let encoded = blocking::spawn(move || encode_state(&state))
            .await
            .map_err(|_| CommandError::Deposed)?;
        Ok(BackupResponse {
            backup: encoded.map_err(|error| Status::aborted(error.to_string()))?,
        })
    }

    async fn keys(&self, pipeline: &str, shard: Option<&str>) -> Result<Vec<TaskKey>, Status> {
        self.read(|state| {
            Ok(select(state, pipeline, shard)?
                .into_iter()
                .map(|(key, _)| key.clone())
                .collect())
        })
        .await?
    }

    async fn change_pipeline(
        &self,
        PipelineRequest { pipeline }: PipelineRequest,
        command: fn(String) -> Command,
    ) -> Result<PipelineResponse, Status> {
        if !self.read(|state| state.pipelines().contains_key(&pipeline)).await? {
            return Err(CommandError::no_pipeline(&pipeline).into());
        }
        let changed = self.propose(command(pipeline.clone())).await?;
        Ok(PipelineResponse { changed, pipeline })
    }

    async fn change_node(&self, request: NodeRequest, command: fn(NodeId) -> Command) -> Result<NodeResponse, Status> {
        let node = self.read(|state| find_node(state, &request.node)).await??;
        let address = self.context.peers.address_of(node);
        let place = address.map(|address| format!(" at {address}")).unwrap_or_default();
        super::audit::amend(|entry| entry.details = format!("node {}{place}", node_name(node)));
        Ok(NodeResponse {
            node: node_name(node),
            changed: self.propose(command(node)).await?,
        })
    }

    async fn change_tasks(
        &self,
        pipeline: &str,
        tasks: Vec<TaskKey>,
        command: impl FnOnce(Vec<TaskKey>) -> Command,
    ) -> Result<TasksResponse, Status> {
        let shards = tasks.iter().map(|key| key.shard.clone()).collect();
        if !tasks.is_empty() {
            self.propose(command(tasks)).await?;
        }
        Ok(TasksResponse {
            pipeline: pipeline.to_owned(),
            shards,
        })
    }
}

pub(super) fn require_table_name(table: &str) -> Result<(), Status> {
    let is_name = |name: &str| (1..=256).contains(&name.len());
    let is_whole = table
        .split_once('.')
        .is_some_and(|(database, table)| is_name(database) && is_name(table));
    if is_whole {
        Ok(())
    } else {
        Err(Status::invalid_argument("name the table as database.table"))
    }
}
