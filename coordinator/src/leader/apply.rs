//! This module works out what a pipeline file would change, and applies it.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use similar::TextDiff;
use tailrace_proto::{ApplyRequest, ApplyResponse};
use tokio::time::timeout;
use tonic::Status;

use super::{LeaderState, audit};
use crate::{
    MAX_DEFINITION_BYTES, ParsedPipeline, Shards, TaskKey,
    decide::topology::usable,
    state::{Command, CommandError, Spec},
    version::{STOPS_FORMAT, SUCCESSION_FORMAT, TOMBSTONES_FORMAT},
};

/// The topology is read only to show what will follow, so an answer is not worth a long wait.
const PREVIEW_TIMEOUT: Duration = Duration::from_secs(3);
/// A new cluster takes the newest format into use within moments of its start.
const FORMAT_TIMEOUT: Duration = Duration::from_secs(1);

impl LeaderState {
    pub async fn apply(&self, request: ApplyRequest) -> Result<ApplyResponse, Status> {
        self.apply_as(request, false).await
    }

    pub async fn apply_stopped(&self, request: ApplyRequest) -> Result<ApplyResponse, Status> {
        self.require_stops().await?;
        self.apply_as(request, true).await
    }

    async fn apply_as(&self, request: ApplyRequest, stops: bool) -> Result<ApplyResponse, Status> {
        let (name, spec, inline) = self.parse(request.definition).await?;
        let mut response = ApplyResponse {
            pipeline: name.clone(),
            warnings: spec.warnings.clone(),
            ..Default::default()
        };
        let (old, old_shards) = self
            .read(|state| (state.pipelines().get(&name).cloned(), state.shards_of(&name)))
            .await?;
        if old.as_ref().is_some_and(|old| old.deleting) {
            return Err(CommandError::being_deleted(&name).into());
        }
        response.action = match &old {
            None => "create",
            Some(old) if old.spec == spec => "none",
            Some(_) => "update",
        }
        .to_owned();
        if response.action == "none" && !stops {
            return Ok(response);
        }

        self.require_format(&name, &spec)
            .await
            .map_err(Status::failed_precondition)?;
        if let Some(old) = &old {
            self.check_edit(spec.clone(), old.spec.clone()).await?;
            self.refuse_renamed_shard(&name, inline.as_ref())?;
        }

        let new_shards = match &inline {
            Some(shards) => shards.clone(),
            None => usable(self.read_topology(spec.clone(), PREVIEW_TIMEOUT).await).unwrap_or_else(|warning| {
                response.warnings.push(warning);
                old_shards.clone()
            }),
        };
        match self.check_successions(&name, &new_shards).await {
            Err(refusal) if inline.is_some() => return Err(Status::failed_precondition(refusal)),
            checked => response.warnings.extend(checked.err()),
        }
        compare_shards(&old_shards, &new_shards, &mut response);
        let mut settings = Vec::new();
        if let Some(old) = old {
            if old.spec.fingerprint != spec.fingerprint && !old.paused {
                response.tasks_restarted = (old_shards.len() - response.shards_removed.len()) as u64;
            }
            let new = spec.clone();
            let compared = self.ask_parser(move |_| {
                let settings = audit::changed_settings(&old.spec.definition, &new.definition);
                Ok((diff(&old.spec.shown, &new.shown), settings))
            });
            (response.diff, settings) = compared.await?;
        } else {
            response.diff = spec.shown.lines().map(|line| format!("+{line}\n")).collect();
        }

        if !request.dry_run {
            audit::amend(|entry| {
                entry.pipeline = Some(name.clone());
                entry.details = audit::describe_apply(&response, &settings);
            });
            let command = match stops {
                true => Command::StopPipeline {
                    pipeline: name,
                    put: Some((spec, inline)),
                },
                false => Command::PutPipeline {
                    name,
                    spec,
                    shards: inline,
                },
            };
            response.applied = self.propose(command).await?;
        }
        Ok(response)
    }

    /// This method makes this the only pipeline of a cluster of one, and returns its name.
    pub async fn apply_only(&self, definition: String) -> Result<String, Status> {
        let (name, spec, shards) = self.parse(definition).await?;
        let (is_shared, pipelines) = self
            .read(|state| (state.any_other_node(self.node, |_| true), state.pipelines().clone()))
            .await?;
        if is_shared {
            return Err(Status::failed_precondition(
                "this data folder belongs to a cluster of several nodes; use `tailrace node`, or another --data-dir",
            ));
        }
        // No other node can hold the format back, so the caller tries again.
        self.require_format(&name, &spec).await.map_err(Status::unavailable)?;
        if shards.iter().flatten().any(|(_, shard)| !shard.is_plain()) && !self.has_format(SUCCESSION_FORMAT).await {
            return Err(Status::unavailable("the newest stored format is not yet in use"));
        }
        let old = pipelines.get(&name);
        if let Some(old) = old.filter(|old| !old.deleting) {
            self.check_edit(spec.clone(), old.spec.clone()).await?;
            self.refuse_renamed_shard(&name, shards.as_ref())?;
        }
        for other in pipelines.keys().filter(|other| **other != name) {
            // The user may run the other pipeline again, so its source must keep what it holds.
            let keeps_server_state = self.context.replica.read().keeps_server_state(other);
            let pipeline = other.clone();
            let removal = if keeps_server_state {
                Command::AbandonPipeline { pipeline }
            } else {
                Command::DeletePipeline { pipeline }
            };
            self.propose(removal).await?;
        }
        if old.is_none_or(|old| old.spec != spec || old.deleting) {
            self.propose(Command::PutPipeline {
                name: name.clone(),
                spec,
                shards,
            })
            .await?;
        }
        if old.is_some_and(|old| old.paused) {
            self.propose(Command::SetPaused {
                pipeline: name.clone(),
                paused: false,
            })
            .await?;
        }
        if self
            .context
            .replica
            .read()
            .nodes()
            .get(&self.node)
            .is_some_and(|node| node.drained)
        {
            self.propose(Command::SetDrained {
                node: self.node,
                drained: false,
            })
            .await?;
        }
        self.restart(&name, None, true).await?;
        Ok(name)
    }

    /// A node that reads only an earlier format would lose the pipeline's tombstones.
    async fn require_format(&self, name: &str, spec: &Spec) -> Result<(), String> {
        if !spec.keeps_server_state || self.has_format(TOMBSTONES_FORMAT).await {
            return Ok(());
        }
        Err(format!(
            "the source of pipeline {name} keeps state on its server, which needs stored format {TOMBSTONES_FORMAT}; \
             upgrade the node that `tailrace status` names"
        ))
    }

    pub(super) async fn check_successions(&self, pipeline: &str, shards: &Shards) -> Result<(), String> {
        if shards.values().any(|shard| !shard.is_plain()) {
            self.has_format(SUCCESSION_FORMAT).await;
        }
        self.context.replica.read().check_successions(pipeline, shards)
    }

    pub(super) async fn require_stops(&self) -> Result<(), Status> {
        let why = format!("a stop needs stored format {STOPS_FORMAT}; upgrade the node that `tailrace status` names");
        self.has_format(STOPS_FORMAT)
            .await
            .then_some(())
            .ok_or(Status::failed_precondition(why))
    }

    async fn has_format(&self, format: u32) -> bool {
        let replica = &self.context.replica;
        let mut changes = replica.changes();
        let is_in_use = || replica.read().format() >= format;
        let raised = async { while !is_in_use() && changes.changed().await.is_ok() {} };
        let _ = timeout(FORMAT_TIMEOUT, raised).await;
        is_in_use()
    }

    async fn check_edit(&self, new: Arc<Spec>, earlier: Arc<Spec>) -> Result<(), Status> {
        self.ask_parser(move |parser| parser.check_edit(&new.definition, &earlier.definition))
            .await
    }

    /// Checkpoints and rows go by a shard's name, so under another it would start afresh and leave its rows stale.
    fn refuse_renamed_shard(&self, pipeline: &str, shards: Option<&Shards>) -> Result<(), Status> {
        let Some(shards) = shards else { return Ok(()) };
        let state = self.context.replica.read();
        let added = shards
            .iter()
            .filter(|(name, _)| !state.tasks().contains_key(&TaskKey::new(pipeline, *name)));
        let by_host: HashMap<_, _> = added
            .flat_map(|(name, shard)| shard.hosts.iter().map(move |host| (host, name)))
            .collect();
        let replaced: HashSet<_> = shards.values().flat_map(|shard| &shard.replaces).collect();
        let removed = state
            .tasks_of(pipeline)
            .filter(|(key, _)| !replaced.contains(&key.shard))
            .filter(|(key, task)| !task.retired && !shards.contains_key(&key.shard));
        for (key, task) in removed.filter(|(_, task)| task.assignment.past.sink.is_some()) {
            if let Some((host, new)) = task
                .assignment
                .shard
                .hosts
                .iter()
                .find_map(|host| by_host.get_key_value(host))
            {
                let old = &key.shard;
                return Err(Status::failed_precondition(format!(
                    "shard {new} has the host {host} of shard {old}, whose checkpoint and rows would be left behind; \
                     keep the name {old}, or say that {new} `replaces` it, or if {new} is another shard, add it in an edit \
                     of its own"
                )));
            }
        }
        Ok(())
    }

    async fn parse(&self, definition: String) -> Result<(String, Arc<Spec>, Option<Shards>), Status> {
        if definition.len() > MAX_DEFINITION_BYTES {
            return Err(Status::invalid_argument(
                "the pipeline file is larger than 4 MiB; list its shards in a topology",
            ));
        }
        self.ask_parser(move |parser| {
            let ParsedPipeline {
                name,
                shards,
                fingerprint,
                shown,
                fences,
                keeps_server_state,
                affinity,
                warnings,
            } = parser.parse(&definition)?;
            if name.contains('/') {
                return Err(format!("the pipeline's name {name:?} may not hold a slash"));
            }
            let spec = Spec {
                definition,
                shown,
                fingerprint,
                fences,
                follows_topology: shards.is_none(),
                keeps_server_state,
                affinity,
                warnings,
            };
            Ok((name, Arc::new(spec), shards))
        })
        .await
    }
}

fn compare_shards(old: &Shards, new: &Shards, response: &mut ApplyResponse) {
    for (name, shard) in new {
        match old.get(name) {
            None => response.shards_added.push(name.clone()),
            Some(before) if before != shard => response.shards_changed.push(name.clone()),
            Some(_) => {}
        }
    }
    response.shards_removed = old.keys().filter(|name| !new.contains_key(*name)).cloned().collect();
}

fn diff(old: &str, new: &str) -> String {
    let diff = TextDiff::configure()
        .timeout(Duration::from_secs(1))
        .diff_lines(old, new);
    diff.unified_diff()
        .context_radius(2)
        .missing_newline_hint(false)
        .to_string()
}
