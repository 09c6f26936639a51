//! This module converts between the model and gRPC's messages.

use std::error::Error;

use tailrace_proto as proto;
use tonic::{Code, Status};

use crate::{
    Assignment, CopyProgress, PartialCopy, Reset, Shard, Shards, SinkHistory, Succession, TaskKey, TaskReport,
    TaskState,
    state::{ClusterState, CommandError},
};

/// A message between nodes may carry several whole pipeline files. Callers are authenticated first.
pub(crate) const MAX_NODE_MESSAGE_BYTES: usize = 256 << 20;

pub(crate) fn owned_task(key: &TaskKey, epoch: u64) -> proto::OwnedTask {
    proto::OwnedTask {
        pipeline: key.pipeline.clone(),
        shard: key.shard.clone(),
        epoch,
    }
}

pub(crate) fn key_and_epoch(task: impl Into<Option<proto::OwnedTask>>) -> (TaskKey, u64) {
    let task = task.into().unwrap_or_default();
    (TaskKey::new(task.pipeline, task.shard), task.epoch)
}

pub(crate) fn encode_assignment(key: &TaskKey, assignment: &Assignment) -> proto::Assignment {
    let Assignment {
        epoch,
        shard: Shard { hosts, zone, .. },
        succession,
        stop,
        restarts,
        reset,
        copies,
        accepts,
        past,
        skips,
        partial_copies,
    } = assignment.clone();
    let encode_copy = |(id, PartialCopy { table, condition })| (id, proto::PartialCopy { table, condition });
    let reset = reset.map(
        |Reset {
             id,
             position,
             number,
             keeps_log,
             is_restored,
         }| proto::Reset {
            id,
            position,
            number,
            keep_log: keeps_log,
            restored: is_restored,
        },
    );
    let past = Some(proto::Past {
        sink: past.sink,
        earlier_sinks: past.earlier_sinks,
        restored: past.is_restored,
    });
    proto::Assignment {
        task: Some(owned_task(key, epoch)),
        succession: (succession != Succession::default()).then(|| serde_json::json!(succession).to_string()),
        hosts,
        zone,
        stop,
        restarts,
        reset,
        copies,
        accepts,
        past,
        skips: skips.into_iter().collect(),
        partial_copies: partial_copies.into_iter().map(encode_copy).collect(),
    }
}

pub(crate) fn decode_assignment(message: proto::Assignment) -> (TaskKey, Assignment) {
    let proto::Assignment {
        task,
        succession,
        hosts,
        zone,
        stop,
        restarts,
        reset,
        copies,
        accepts,
        past,
        skips,
        partial_copies,
    } = message;
    let decode_copy = |(id, proto::PartialCopy { table, condition })| (id, PartialCopy { table, condition });
    let (key, epoch) = key_and_epoch(task);
    // A task that cannot tell which rows are its own must not run.
    let succession = succession.map_or(Ok(Succession::default()), |json| serde_json::from_str(&json));
    let stop = stop || succession.is_err();
    let reset = reset.map(
        |proto::Reset {
             id,
             position,
             number,
             keep_log,
             restored,
         }| Reset {
            id,
            position,
            number,
            keeps_log: keep_log,
            is_restored: restored,
        },
    );
    let proto::Past {
        sink,
        earlier_sinks,
        restored,
    } = past.unwrap_or_default();
    let past = SinkHistory {
        sink,
        earlier_sinks,
        is_restored: restored,
    };
    (
        key,
        Assignment {
            epoch,
            shard: Shard::on(hosts, zone),
            succession: succession.unwrap_or_default(),
            stop,
            restarts,
            reset,
            copies,
            accepts,
            past,
            skips: skips.into_iter().collect(),
            partial_copies: partial_copies.into_iter().map(decode_copy).collect(),
        },
    )
}

pub(crate) fn encode_pipeline(state: &ClusterState, name: &str) -> Result<proto::GetPipelineResponse, CommandError> {
    let definition = state
        .pipelines()
        .get(name)
        .ok_or_else(|| CommandError::no_pipeline(name))?
        .spec
        .definition
        .clone();
    let encode = |(shard, listed): (String, Shard)| {
        let hosts = proto::ShardHosts {
            hosts: listed.hosts,
            zone: listed.zone,
            key_space: Some(state.key_space_of(name, &shard)),
            filter: listed.filter,
        };
        (shard, hosts)
    };
    Ok(proto::GetPipelineResponse {
        definition,
        shards: state.shards_of(name).into_iter().map(encode).collect(),
    })
}

pub(crate) fn decode_pipeline(message: proto::GetPipelineResponse) -> (String, Shards) {
    let decode = |(name, shard): (String, proto::ShardHosts)| {
        let shard = Shard {
            key_space: shard.key_space,
            filter: shard.filter,
            ..Shard::on(shard.hosts, shard.zone)
        };
        (name, shard)
    };
    (message.definition, message.shards.into_iter().map(decode).collect())
}

/// The notices are left to the caller, which knows how much room they have.
pub(crate) fn encode_report(key: &TaskKey, epoch: u64, report: &TaskReport, with_position: bool) -> proto::Report {
    let state = match report.state {
        TaskState::Starting => proto::TaskState::Starting,
        TaskState::Running => proto::TaskState::Running,
        TaskState::Stalled => proto::TaskState::Stalled,
        TaskState::Retrying => proto::TaskState::Retrying,
        TaskState::Failed => proto::TaskState::Failed,
    };
    proto::Report {
        task: Some(owned_task(key, epoch)),
        state: state.into(),
        problem: report.problem.clone(),
        fix: report.fix.clone(),
        error_kind: report.error_kind.clone(),
        host: report.host.clone(),
        lag_seconds: report.lag_seconds,
        rows: report.rows,
        rows_per_second: report.rows_per_second,
        cores: report.cores,
        restarts: report.restarts,
        bottleneck: report.bottleneck.clone(),
        moment: report.moment.clone(),
        blockers: report.blockers.clone(),
        notices: None,
        position: if with_position { report.position.clone() } else { None },
        copy: report.copy.map(
            |CopyProgress {
                 tables_done,
                 tables,
                 rows_done,
                 rows_estimated,
                 seconds_left,
             }| {
                proto::CopyProgress {
                    tables_done,
                    tables,
                    rows_done,
                    rows_estimated,
                    seconds_left,
                }
            },
        ),
    }
}

pub(crate) fn encode_panics(panics: tailrace_supervision::Panics) -> proto::Panics {
    let seconds_since_last = panics.age().as_secs();
    proto::Panics {
        place: panics.place,
        ended_node: panics.ended_node,
        count: panics.count,
        seconds_since_last,
    }
}

impl From<CommandError> for Status {
    fn from(error: CommandError) -> Self {
        let code = match error {
            CommandError::NotFound(_) => Code::NotFound,
            CommandError::Conflict(_) => Code::FailedPrecondition,
            CommandError::Deposed => Code::Unavailable,
        };
        Self::new(code, error.to_string())
    }
}

/// This function returns whether the call may succeed if made again, perhaps to another node. A broken connection comes
/// in several codes.
pub(crate) fn is_retryable(status: &Status) -> bool {
    matches!(
        status.code(),
        Code::Unavailable | Code::Unknown | Code::Cancelled | Code::Internal
    )
}

/// This function returns the message, with the cause that tonic leaves out of a transport error's.
pub fn describe(status: &Status) -> String {
    match std::iter::successors(status.source(), |&error| error.source())
        .last()
        .map(ToString::to_string)
    {
        Some(cause) if cause != status.message() => format!("{}: {cause}", status.message()),
        _ => status.message().to_owned(),
    }
}
