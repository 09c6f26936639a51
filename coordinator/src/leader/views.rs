//! This module shows tasks, nodes and positions to operators. It joins what is intended with what is reported.

use std::collections::BTreeSet;

use tailrace_proto::{
    self as proto, ListNodesRequest, ListNodesResponse, ListPositionsResponse, ListTasksRequest, ListTasksResponse,
    Report, Survey, TaskSelector, TaskState,
};
use tonic::Status;

use super::LeaderState;
use crate::{
    NodeId, TaskKey, node_name, raft,
    state::{ClusterState, CommandError, Node, Task},
};

/// Operators see one of these as a task's state.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Condition {
    Running,
    Starting,
    Stalled,
    Retrying,
    Failed,
    Moving,
    Stopping,
    Paused,
    Unassigned,
    Unknown,
}

impl Condition {
    pub const NAMES: [&str; 10] = [
        "running",
        "starting",
        "stalled",
        "retrying",
        "failed",
        "moving",
        "stopping",
        "paused",
        "unassigned",
        "unknown",
    ];

    pub fn name(self) -> &'static str {
        Self::NAMES[self as usize]
    }
}

impl LeaderState {
    pub async fn list_tasks(&self, request: ListTasksRequest) -> Result<ListTasksResponse, Status> {
        if let Some(unknown) = request
            .states
            .iter()
            .find(|state| !Condition::NAMES.contains(&state.as_str()))
        {
            let known = Condition::NAMES.join(", ");
            return Err(Status::invalid_argument(format!(
                "no task is ever {unknown:?}; the states are {known}"
            )));
        }
        self.settle().await?;
        self.survey(Survey {
            pipeline: request.pipeline.clone(),
            shard: request.shard.clone(),
            ..Survey::default()
        })
        .await;
        self.read(|state| {
            let node = request.node.as_deref().map(|node| find_node(state, node)).transpose()?;
            let selected = match &request.pipeline {
                Some(pipeline) => select(state, pipeline, None)?,
                None => state.tasks().iter().collect(),
            };
            let tasks = selected
                .into_iter()
                .filter(|(key, _)| request.shard.as_ref().is_none_or(|shard| *shard == key.shard))
                .filter(|(_, task)| node.is_none() || task.owner == node)
                .map(|(key, task)| self.view_task(state, key, task))
                .filter(|task| request.zone.is_none() || task.zone == request.zone)
                .filter(|task| request.states.is_empty() || request.states.contains(&task.state));
            Ok(ListTasksResponse { tasks: tasks.collect() })
        })
        .await?
    }

    pub async fn list_positions(&self, request: TaskSelector) -> Result<ListPositionsResponse, Status> {
        self.survey(Survey {
            pipeline: Some(request.pipeline.clone()),
            positions: true,
            ..Survey::default()
        })
        .await;
        self.read(|state| {
            let tasks = select(state, &request.pipeline, request.shard.as_deref())?;
            let positions = tasks.into_iter().map(|(key, task)| {
                let reported = self.with_report(key, task, |report| report.position.clone()).flatten();
                let TaskKey { pipeline, shard } = key.clone();
                let position = reported.or_else(|| task.last_position.clone());
                proto::Position {
                    pipeline,
                    shard,
                    position,
                    is_final: state.is_at_last_position(key, task),
                }
            });
            Ok(ListPositionsResponse {
                positions: positions.collect(),
            })
        })
        .await?
    }

    pub async fn list_nodes(&self, _: ListNodesRequest) -> Result<ListNodesResponse, Status> {
        self.settle().await?;
        self.read(|state| ListNodesResponse {
            nodes: self.view_nodes(state),
        })
        .await
    }

    pub(super) fn view_nodes(&self, state: &ClusterState) -> Vec<proto::Node> {
        let voters: BTreeSet<_> = raft::metrics(&self.context.raft)
            .membership_config
            .voter_ids()
            .collect();
        let view = |(&id, node): (&NodeId, &Node)| proto::Node {
            id: node_name(id),
            address: node.address.clone(),
            zone: node.zone.clone(),
            leader: id == self.node,
            voter: voters.contains(&id),
            state: self.node_state(state, id, node).to_owned(),
            tasks: state.task_count_on(id) as u64,
            version: self
                .link(id)
                .map(|link| link.version.name.clone())
                .filter(|name| !name.is_empty()),
            newest_format: self.link(id).map(|link| link.version.format),
            cores: self.link(id).and_then(|link| Some(link.load.lock().as_ref()?.size)),
            used_cores: self.link(id).and_then(|link| Some(link.load.lock().as_ref()?.used)),
        };
        let mut nodes: Vec<_> = state.nodes().iter().map(view).collect();
        nodes.sort_by(|a, b| (&a.zone, &a.address).cmp(&(&b.zone, &b.address)));
        nodes
    }

    fn node_state(&self, state: &ClusterState, id: NodeId, node: &Node) -> &'static str {
        match node {
            Node { removing: true, .. } => "removing",
            Node {
                session: None,
                lost: true,
                ..
            } => "lost",
            Node { session: None, .. } => "stopped",
            _ if !self.is_responsive(id) => "unreachable",
            _ if node.is_leaving() => "leaving",
            Node { drained: true, .. } if state.task_count_on(id) > 0 => "draining",
            Node { drained: true, .. } => "drained",
            _ => "up",
        }
    }

    pub(super) fn condition(&self, state: &ClusterState, key: &TaskKey, task: &Task) -> Condition {
        let should_run = state.should_run(key, task);
        match task.owner {
            None if should_run => Condition::Unassigned,
            None => Condition::Paused,
            Some(owner) if !self.is_responsive(owner) => Condition::Unknown,
            Some(_) if task.assignment.stop && should_run => Condition::Moving,
            Some(_) if task.assignment.stop => Condition::Stopping,
            Some(_) => match self.with_report(key, task, Report::state).unwrap_or_default() {
                TaskState::Starting => Condition::Starting,
                TaskState::Running => Condition::Running,
                TaskState::Stalled => Condition::Stalled,
                TaskState::Retrying => Condition::Retrying,
                TaskState::Failed => Condition::Failed,
            },
        }
    }

    pub(super) fn view_task(&self, state: &ClusterState, key: &TaskKey, task: &Task) -> proto::Task {
        let condition = self.condition(state, key, task);
        let report = match condition {
            Condition::Unknown => Report {
                problem: Some("its node is not answering".into()),
                ..Report::default()
            },
            Condition::Unassigned if !state.nodes().values().any(Node::takes_tasks) => Report {
                problem: Some("no node can take it".into()),
                fix: Some("start or undrain a node".into()),
                ..Report::default()
            },
            Condition::Unassigned if state.is_held_by_purge(key) => Report {
                problem: Some("it waits for the end of a purge".into()),
                ..Report::default()
            },
            Condition::Unassigned if state.has_claimed_tombstone(key) => Report {
                problem: Some("it waits while its source frees what the server kept from before its removal".into()),
                ..Report::default()
            },
            _ => self.with_report(key, task, Report::clone).unwrap_or_default(),
        };
        let notices = report
            .notices
            .or_else(|| self.with_notices(key, task, Clone::clone))
            .unwrap_or_default();
        proto::Task {
            pipeline: key.pipeline.clone(),
            shard: key.shard.clone(),
            node: task.owner.map(node_name),
            zone: task
                .owner
                .and_then(|owner| Some(state.nodes().get(&owner)?.zone.clone())),
            state: condition.name().to_owned(),
            epoch: task.assignment.epoch,
            host: report.host,
            hosts: task.assignment.shard.hosts.clone(),
            lag_seconds: report.lag_seconds,
            rows: report.rows,
            rows_per_second: report.rows_per_second,
            cores: report.cores,
            restarts: report.restarts,
            problem: report.problem,
            fix: report.fix,
            error_kind: report.error_kind,
            copy: report.copy,
            tables: notices.tables,
            table_counts: notices.table_counts,
            warnings: notices.warnings,
            bottleneck: report.bottleneck,
            moment: report.moment,
            move_reason: task
                .departure
                .map(|it| it.reason)
                .or(task.last_move)
                .map(|reason| reason.name().to_owned()),
        }
    }

    /// Only the owner's report for the current epoch counts.
    pub(super) fn with_report<T>(&self, key: &TaskKey, task: &Task, look: impl FnOnce(&Report) -> T) -> Option<T> {
        let link = self.link(task.owner?)?;
        let reports = link.reports.lock();
        let is_current = |report: &&Report| report.task.as_ref().is_some_and(|it| it.epoch == task.assignment.epoch);
        reports.get(key).filter(is_current).map(look)
    }
}

pub(super) fn select<'a>(
    state: &'a ClusterState,
    pipeline: &'a str,
    shard: Option<&str>,
) -> Result<Vec<(&'a TaskKey, &'a Task)>, Status> {
    if !state.pipelines().contains_key(pipeline) {
        return Err(CommandError::no_pipeline(pipeline).into());
    }
    let Some(shard) = shard else {
        return Ok(state.tasks_of(pipeline).collect());
    };
    let task = state
        .tasks()
        .get_key_value(&TaskKey::new(pipeline, shard))
        .ok_or_else(|| {
            Status::not_found(format!(
                "pipeline {pipeline} has no shard {shard:?}; `tailrace tasks {pipeline}` lists them"
            ))
        })?;
    Ok(vec![task])
}

/// This function finds a node by its id, the start of its id, or its address.
pub(super) fn find_node(state: &ClusterState, text: &str) -> Result<NodeId, Status> {
    let matches = |id, node: &Node| node.address == text || (!text.is_empty() && node_name(id).starts_with(text));
    let found: Vec<_> = state
        .nodes()
        .iter()
        .filter(|(id, node)| matches(**id, node))
        .map(|(id, _)| *id)
        .collect();
    match found[..] {
        [] => Err(CommandError::no_node(text).into()),
        [node] => Ok(node),
        _ => {
            let names = found.into_iter().map(node_name).collect::<Vec<_>>().join(", ");
            Err(Status::invalid_argument(format!(
                "{text:?} could be any of the nodes {names}; give the whole id"
            )))
        }
    }
}
