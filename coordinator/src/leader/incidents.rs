//! This module answers `skip` and `copy --where`. Each request stays in its task's assignment until a checkpoint shows that
//! it is used up.

use std::time::Duration;

use tailrace_proto::{
    Blocker, CopyWhereRequest, FindBlockersRequest, FindBlockersResponse, Notices, SkipRequest, Survey, TasksResponse,
};
use tailrace_supervision::contained;
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;
use tonic::Status;

use super::{LeaderState, operations::require_table_name, views::select};
use crate::{
    PartialCopy, TaskKey,
    model::unique_id,
    state::{ClusterState, Command, CommandError},
    version::INCIDENTS_FORMAT,
};

/// A condition is checked on the first of these shards that has the table. Each task checks it again.
const SHARDS_TRIED: usize = 16;
const CHECK_TIMEOUT: Duration = Duration::from_secs(20);

impl LeaderState {
    pub async fn find_blockers(&self, request: FindBlockersRequest) -> Result<FindBlockersResponse, Status> {
        let FindBlockersRequest { pipeline, shard } = request;
        self.survey(Survey {
            pipeline: Some(pipeline.clone()),
            shard: Some(shard.clone()),
            ..Survey::default()
        })
        .await;
        self.read(|state| {
            let mut response = FindBlockersResponse::default();
            for (key, task) in select(state, &pipeline, Some(&shard))? {
                let reported = self.with_report(key, task, |report| report.blockers.clone());
                response.blockers = reported.unwrap_or_default();
                response.pending = task.assignment.skips.iter().cloned().collect();
            }
            Ok(response)
        })
        .await?
    }

    pub async fn skip(&self, request: SkipRequest) -> Result<TasksResponse, Status> {
        let SkipRequest { pipeline, shard, id } = request;
        self.require_incidents_format("skip")?;
        let task = TaskKey::new(&pipeline, &shard);
        let search = FindBlockersRequest {
            pipeline: pipeline.clone(),
            shard: shard.clone(),
        };
        let FindBlockersResponse { blockers, pending } = Box::pin(self.find_blockers(search)).await?;
        match blockers.into_iter().find(|blocker| blocker.id == id) {
            Some(Blocker { extent, stops_task, .. }) => {
                // A parked table's records are replayed only at a start.
                let restarts = stops_task || extent == "record";
                self.propose(Command::Skip { task, id, restarts }).await?;
            }
            // A call that an election has interrupted is made again.
            None if pending.contains(&id) => {}
            None => {
                return Err(Status::failed_precondition(format!(
                    "no blocker of task {task} has the id {id:?}, so nothing was skipped; run the command again to see \
                     what blocks it now"
                )));
            }
        }
        Ok(TasksResponse {
            pipeline,
            shards: vec![shard],
        })
    }

    /// `tailrace run` ends when its tasks have failed, so its next start asks for a blocker that no task reports yet.
    pub async fn skip_when_met(&self, task: TaskKey, id: String) -> Result<(), Status> {
        self.require_incidents_format("--skip")?;
        self.read(|state| select(state, &task.pipeline, Some(&task.shard)).map(drop))
            .await??;
        let restarts = true;
        self.propose(Command::Skip { task, id, restarts }).await?;
        Ok(())
    }

    pub async fn copy_where(&self, request: CopyWhereRequest) -> Result<TasksResponse, Status> {
        require_table_name(&request.table)?;
        self.require_incidents_format("copy --where")?;
        let copy = PartialCopy {
            table: request.table.clone(),
            condition: request.condition.clone(),
        };
        let tasks = self.read(|state| self.tasks_to_copy(state, &request)).await??;
        self.check_partial_copy(&request.pipeline, &tasks, copy.clone()).await?;
        let shards = tasks.iter().map(|key| key.shard.clone()).collect();
        let id = unique_id();
        self.propose(Command::CopyWhere { tasks, copy, id }).await?;
        Ok(TasksResponse {
            pipeline: request.pipeline,
            shards,
        })
    }

    fn tasks_to_copy(&self, state: &ClusterState, request: &CopyWhereRequest) -> Result<Vec<TaskKey>, Status> {
        let table = &request.table;
        let is_parked = |notices: &Notices| notices.tables.iter().any(|it| it.table == *table && it.is_parked());
        let mut tasks = Vec::new();
        for (key, task) in select(state, &request.pipeline, request.shard.as_deref())? {
            if self.with_notices(key, task, is_parked) == Some(true) {
                return Err(Status::failed_precondition(format!(
                    "table {table} is parked in task {key}, so its rows would be left out; `tailrace tasks {}` says how \
                     to resume it",
                    key.pipeline
                )));
            }
            tasks.push(key.clone());
        }
        Ok(tasks)
    }

    async fn check_partial_copy(&self, pipeline: &str, tasks: &[TaskKey], copy: PartialCopy) -> Result<(), Status> {
        let (spec, former_names, shards) = {
            let state = self.context.replica.read();
            let found = state.pipelines().get(pipeline);
            let found = found.ok_or_else(|| CommandError::no_pipeline(pipeline))?;
            let shard = |key: &TaskKey| Some((key.shard.clone(), state.tasks().get(key)?.assignment.shard.clone()));
            let shards = Vec::from_iter(tasks.iter().take(SHARDS_TRIED).filter_map(shard));
            (found.spec.clone(), found.former_names.clone(), shards)
        };
        let advice = match tasks.len() > SHARDS_TRIED {
            true => format!("any of the first {SHARDS_TRIED} shards; name its shard with --shard"),
            false => "the chosen shards".to_owned(),
        };
        let absent = format!("pipeline {pipeline} captures no such table on {advice}");
        let table = copy.table.clone();
        let parser = self.context.parser.clone();
        let check = self.context.host_runtime.spawn(contained(async move {
            for (name, shard) in &shards {
                let checked = parser.check_partial_copy(&spec.definition, (name, shard), &former_names, &copy);
                if checked.await? {
                    return Ok(());
                }
            }
            Err(absent)
        }));
        let cause = match timeout(CHECK_TIMEOUT, AbortOnDropHandle::new(check)).await {
            Ok(Ok(Ok(()))) => return Ok(()),
            Ok(Ok(Err(cause))) => cause,
            Ok(Err(_)) => return Err(Status::aborted("the leader failed to check the condition")),
            Err(_) => format!("the source did not describe it in {CHECK_TIMEOUT:?}; try another shard with --shard"),
        };
        Err(Status::invalid_argument(format!(
            "cannot copy rows of table {table}: {cause}"
        )))
    }

    fn require_incidents_format(&self, command: &str) -> Result<(), Status> {
        if self.context.replica.read().format() >= INCIDENTS_FORMAT {
            return Ok(());
        }
        Err(Status::failed_precondition(format!(
            "{command} needs stored format {INCIDENTS_FORMAT}; upgrade the node that `tailrace status` names"
        )))
    }
}
